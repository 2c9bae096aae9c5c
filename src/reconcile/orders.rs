//! What a node is told. An order carries the secrets that it needs, so a node learns no others.

use super::facts::Facts;
use crate::api::EndpointPort;
use crate::api::{
    Allocation, AllocationId, AllocationOrder, Attachment, AttachmentId, AttachmentPhase, Change, CsiPlugin, Endpoint,
    Epoch, Job, Key, Labels, Name, Node, Object, Orders, Plugin, Secret, SecretData, Task, Volume, VolumeOrder,
    WatchdogOrder,
};
use crate::view::{View, global};

/// Something in a node's orders that may have changed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Item {
    Allocation(Key, AllocationId),
    Volume(Key, AttachmentId),
    Labels,
    Watchdog,
    Endpoints(Key),
    /// Every allocation and volume on the node, and its labels.
    Everything,
}

pub fn orders(view: &View, facts: &Facts, node: &Name, items: impl IntoIterator<Item = Item>) -> Orders {
    let mut orders = Orders::default();
    let labels = || view.node(node).map(|node| Labels::clone(&node.metadata.labels));
    let watchdog = || view.node(node).map(|node| node.status.watchdog.clone());
    // During recovery a node is sent no volume, and only the allocations that it has or that are free of storage. That
    // lets it report on them, and starts nothing that could harm a disk.
    let journal = facts.nodes.get(node).and_then(|presence| presence.journal.as_ref());
    let may_send = |allocation: &Allocation| {
        !view.is_recovering()
            || allocation.spec.is_free_of_storage()
            || journal.is_some_and(|journal| journal.allocations.contains(&allocation.id()))
    };
    for item in items {
        match item {
            Item::Endpoints(job) => orders.endpoints.push((job.clone(), endpoints(view, &job))),
            Item::Volume(..) if view.is_recovering() => {}
            Item::Allocation(key, uid) => {
                let allocation = view.allocations.get(&key).filter(|found| found.id() == uid);
                if allocation.is_none_or(|allocation| may_send(allocation)) {
                    orders.allocations.push((uid, allocation.map(|allocation| allocation_order(view, allocation))));
                }
            }
            Item::Volume(key, uid) => {
                let attachment = view.attachments.get(&key).filter(|found| found.id() == uid);
                orders.volumes.push((uid, attachment.map(|attachment| volume_order(view, attachment))));
            }
            Item::Labels => orders.labels = labels(),
            Item::Watchdog => orders.watchdog = watchdog(),
            Item::Everything => {
                let allocations = view.allocations_on_node(&global(node)).iter().filter(|it| may_send(it));
                orders.labels = labels();
                orders.watchdog = watchdog().filter(|order| *order != WatchdogOrder::default() || view.is_recovering());
                orders.allocations = allocations.map(|a| (a.id(), Some(allocation_order(view, a)))).collect();
                if view.is_recovering() {
                    orders.complete_without_storage = true;
                } else {
                    let attachments = view.attachments_on_node(&global(node));
                    orders.complete = true;
                    orders.volumes = attachments.iter().map(|a| (a.id(), Some(volume_order(view, a)))).collect();
                }
            }
        }
    }
    orders
}

fn allocation_order(view: &View, allocation: &Allocation) -> AllocationOrder {
    let key = allocation.key();
    let secrets = allocation.spec.tasks.iter().flat_map(Task::secrets);
    let secrets =
        secrets.filter_map(|name| Some((name.clone(), view.secrets.get(&key.resolve(name))?.spec.data.clone())));
    let settings = |role: &CsiPlugin| {
        let mut settings = view.plugin(&role.name).map(|plugin| plugin.spec.clone()).unwrap_or_default();
        // An agent has no use for these, and one of release 1 could not read them.
        settings.volume_defaults.node_secret = None;
        settings.snapshot_defaults = Default::default();
        settings.timeouts.create = None;
        Box::new(settings)
    };
    let job = view.jobs.get(&key.sibling(&allocation.spec.job));
    AllocationOrder {
        spec: allocation.spec.clone(),
        stop: allocation.must_stop(),
        retiring: allocation.is_deleting() && allocation.spec.plugin().is_some(),
        plugin: allocation.spec.plugin().map(settings),
        secrets: secrets.collect(),
        pause: allocation.wanted_pause(),
        start_offline: job.is_some_and(|job| job.spec.start_offline && allocation.metadata.is_owned_by(job.uid())),
        key,
    }
}

fn volume_order(view: &View, attachment: &Attachment) -> VolumeOrder {
    let volume = view.volumes.get(&attachment.volume_key()).filter(|volume| volume.uid() == attachment.spec.volume_uid);
    let node_secret = volume.and_then(|volume| volume.node_secret());
    let secret = match node_secret.as_ref().or(attachment.spec.secret.as_ref()) {
        // Only the Volume can say which Secret the node may see. Without one the node only unmounts, which needs none.
        _ if volume.is_none() => Some(SecretData::new()),
        Some(key) => view.secrets.get(key).map(|secret| secret.spec.data.clone()),
        None => Some(SecretData::new()),
    };
    // A fenced node's volumes are detached without its confirmation. It is sent no claims, so that it does not mount
    // them if it is turned on again.
    let is_fenced = view.node(&attachment.spec.node).is_some_and(|node| node.spec.fenced);
    VolumeOrder {
        key: attachment.key(),
        spec: attachment.spec.clone(),
        phase: attachment.status.phase,
        claims: if is_fenced { Vec::new() } else { attachment.status.claims.clone() },
        local: volume.is_some_and(|volume| attachment.is_local(&volume.status.topology)),
        provider: view.plugin(&attachment.spec.plugin).map(|plugin| plugin.status.provider.clone()).unwrap_or_default(),
        context: volume.map(|volume| volume.status.context.clone().into_inner()).unwrap_or_default(),
        publish_context: attachment.status.publish_context.clone().into_inner(),
        owner: volume.and_then(|volume| volume.spec.owner.clone()),
        grow_to: volume.and_then(|volume| volume.status.growing_to),
        mount_flags: volume.map(|volume| volume.spec.mount_flags.clone()).unwrap_or_default(),
        node_secret,
        secret,
    }
}

fn endpoints(view: &View, job: &Key) -> Vec<Endpoint> {
    let wanted = view.allocations_of_job(job).iter().filter(|allocation| allocation.is_wanted());
    let endpoint = |allocation: &std::sync::Arc<Allocation>| {
        let address = view.node(&allocation.spec.node)?.status.machine.address.clone();
        let all = allocation.spec.tasks.iter().filter(|task| !task.init).flat_map(|task| &task.ports);
        let named = all.filter(|port| !port.name.is_empty() && port.is_on(&address));
        let ports = named
            .filter_map(|port| {
                Some(EndpointPort { name: port.name.clone(), protocol: port.protocol, on_node: port.on_node()? })
            })
            .collect();
        Some(Endpoint { index: allocation.spec.index, address, ready: allocation.is_ready(), ports })
    };
    wanted.filter_map(endpoint).collect()
}

/// Who is to hear of an item.
pub enum Audience<'a> {
    Node(&'a Name),
    /// The nodes that follow the item's job.
    Followers,
    AllNodes,
}

/// Whether `change` only announces work that cannot start before a further order says that its volume is attached.
pub fn awaits_attach(change: &Change) -> bool {
    match (&change.old, &change.new) {
        (None, Some(Object::Allocation(allocation))) => !allocation.spec.volumes.is_empty(),
        (None, Some(Object::Attachment(attachment))) => attachment.status.phase == AttachmentPhase::Attaching,
        _ => false,
    }
}

/// The orders that `change` may have altered.
pub fn stale_orders(view: &View, change: &Change, tell: &mut impl FnMut(Audience, Item)) {
    fn allocations(records: &[std::sync::Arc<Allocation>], tell: &mut impl FnMut(Audience, Item)) {
        records.iter().for_each(|a| tell(Audience::Node(&a.spec.node), Item::Allocation(a.key(), a.id())));
    }
    fn attachments<'a>(
        records: impl IntoIterator<Item = &'a std::sync::Arc<Attachment>>,
        tell: &mut impl FnMut(Audience, Item),
    ) {
        records.into_iter().for_each(|a| tell(Audience::Node(&a.spec.node), Item::Volume(a.key(), a.id())));
    }
    let job_of = |allocation: &Allocation| Item::Endpoints(allocation.key().sibling(&allocation.spec.job));
    for side in change.sides() {
        match side {
            Object::Allocation(allocation) => {
                if change.alters(|a: &Allocation| (a.id(), a.is_deleting(), a.must_stop(), a.wanted_pause())) {
                    allocations(std::slice::from_ref(allocation), tell);
                }
                if !allocation.is_worker() && change.alters(|a: &Allocation| (a.is_wanted(), a.is_ready())) {
                    tell(Audience::Followers, job_of(allocation));
                }
            }
            Object::Attachment(attachment)
                if change.alters(|a: &Attachment| {
                    (a.id(), a.spec.abandoned, a.status.phase, &a.status.claims, &a.status.publish_context)
                }) =>
            {
                attachments(std::slice::from_ref(attachment), tell);
            }
            Object::Volume(volume)
                if change.alters(|v: &Volume| {
                    (
                        v.status.growing_to,
                        &v.status.context,
                        &v.spec.owner,
                        &v.spec.mount_flags,
                        v.node_secret(),
                        &v.status.topology,
                    )
                }) =>
            {
                attachments(view.attachments_of_volume(&volume.key()), tell);
            }
            Object::Job(job) if job.spec.start_offline && change.alters(|job: &Job| job.spec.start_offline) => {
                allocations(view.allocations_of_job(&job.key()), tell);
            }
            Object::Secret(secret) if change.alters(|secret: &Secret| &secret.spec) => {
                allocations(view.allocations_using_secret(&secret.key()), tell);
                attachments(view.attachments_using_secret(&secret.key()), tell);
                for volume in view.volumes_using_node_secret(&secret.key()) {
                    attachments(view.attachments_of_volume(&volume.key()), tell);
                }
            }
            Object::Plugin(plugin) => {
                if change.alters(|plugin: &Plugin| &plugin.spec) {
                    allocations(view.instances_of_plugin(&plugin.key()), tell);
                }
                if change.alters(|plugin: &Plugin| &plugin.status.provider) {
                    attachments(view.attachments_of_plugin(&plugin.key()).iter(), tell);
                }
            }
            Object::Node(node) => {
                if change.alters(|node: &Node| &node.metadata.labels) {
                    tell(Audience::Node(node.name()), Item::Labels);
                }
                if change.alters(|node: &Node| &node.status.watchdog) {
                    tell(Audience::Node(node.name()), Item::Watchdog);
                }
                if change.alters(|node: &Node| node.spec.fenced) {
                    attachments(view.attachments_on_node(&node.key()), tell);
                }
                if change.alters(|node: &Node| &node.status.machine.address) {
                    let of_jobs = view.allocations_on_node(&node.key()).iter().filter(|a| !a.is_worker());
                    of_jobs.for_each(|a| tell(Audience::Followers, job_of(a)));
                }
            }
            Object::Epoch(_) if change.alters(|epoch: &Epoch| epoch.spec.recovering) => {
                tell(Audience::AllNodes, Item::Everything)
            }
            _ => {}
        }
    }
}
