//! When a plugin instance that was told to stop may exit: once nothing depends on it, or a peer can take over.

use std::collections::BTreeSet;

use super::draft::Draft;
use super::route::{can_reach, confinement};
use super::{Topic, identity, snapshot};
use crate::api::{
    Allocation, CsiPlugin, Job, JobType, Kind, Name, Node, Object, PluginType, Reason, Ref, Wait, plugin_of,
};
use crate::view::global;

pub fn may_exit(draft: &mut Draft, instance: &Allocation) -> Result<(), Wait> {
    let Some(role) = instance.spec.plugin() else { return Ok(()) };
    // An instance may exit only once its retirement is stored. Until then a peer may rely on it, and a call may be
    // planned for it.
    if draft.view.allocations.get(&instance.key()).is_some_and(|stored| !stored.is_deleting()) {
        return Err(Wait::new(Reason::Retiring, "it has been told to stop"));
    }
    // An instance of another driver cannot undo anything for this plugin, so nothing depends on it.
    if draft.view.plugin(&role.name).is_some_and(|plugin| !identity::is_of_driver(instance, &plugin.status.provider)) {
        return await_correction(draft, instance);
    }
    let here = draft.view.allocations_on_node(&global(&instance.spec.node));
    // A successor on the same node cannot answer until this instance has exited, so it is enough that the successor is
    // prepared.
    let has_successor = |serves: fn(PluginType) -> bool| {
        let succeeds = |next: &CsiPlugin| next.name == role.name && serves(next.r#type);
        here.iter().any(|next| next.is_wanted() && next.status.prepared && next.spec.plugin().is_some_and(succeeds))
    };
    let mut dependents = Vec::new();
    if role.r#type.serves_node() && !has_successor(PluginType::serves_node) {
        let attachments = draft.view.attachments_on_node(&global(&instance.spec.node)).iter();
        let own = attachments.filter(|attachment| attachment.spec.plugin == role.name);
        dependents.extend(own.map(|attachment| attachment.reference()));
    }
    if role.r#type.serves_controller() {
        draft.watch(Topic::Controllers(role.name.clone()));
        let is_relieved = has_successor(PluginType::serves_controller) || has_peer(draft, instance, &role.name);
        dependents.extend(callers(draft, instance));
        if !is_relieved {
            dependents.extend(owed_undos(draft, instance, &role.name));
        }
    }
    draft.count_reads(dependents.len());
    let Some(record) = draft.one_awaited(dependents.into_iter()) else { return Ok(()) };
    if let Some(Object::Attachment(attachment)) = draft.view.object(&record) {
        // Once the disk's place is known, it may turn out to be beyond this instance's reach.
        draft.watch(Topic::Record(Ref::new(Kind::Volume, &attachment.volume_key())));
    }
    Err(Wait::new(Reason::Retiring, format!("it stays until {record} no longer needs it")).on(record))
}

/// Whether a draining node has volumes of the job's plugin and no instance to take them off, as when the last one was of
/// another driver. Such a node gets one more instance, which retires at once.
pub fn lacks_instance(draft: &Draft, job: &Job, node: &Node) -> bool {
    let Some(plugin) = plugin_with_volumes_on(draft, job, node).filter(|_| node.is_ready()) else { return false };
    let mut unfinished = draft.view.allocations_on_node(&node.key()).iter().filter(|it| !it.status.phase.is_finished());
    !unfinished.any(|it| it.spec.plugin().is_some_and(|role| role.name == *plugin && role.r#type.serves_node()))
}

/// The job's plugin, if the job runs its node instances and the node is draining with some of its volumes.
fn plugin_with_volumes_on<'a>(draft: &Draft, job: &'a Job, node: &Node) -> Option<&'a Name> {
    let is_system = job.spec.r#type == JobType::System;
    let role =
        plugin_of(&job.spec.tasks).filter(|role| is_system && role.r#type.serves_node() && node.is_draining())?;
    draft.view.attachments_on_node(&node.key()).iter().any(|it| it.spec.plugin == role.name).then_some(&role.name)
}

/// On such a node, an instance of another driver stays until its job has changed. Its replacement would be no better.
fn await_correction(draft: &mut Draft, instance: &Allocation) -> Result<(), Wait> {
    let job = draft.view.jobs.get(&instance.key().sibling(&instance.spec.job)).filter(|job| !job.is_deleting());
    let (Some(job), Some(node)) = (job, draft.view.node(&instance.spec.node)) else { return Ok(()) };
    let is_current = job.status.version == instance.spec.version;
    let Some(plugin) = plugin_with_volumes_on(draft, job, node).filter(|_| is_current) else { return Ok(()) };
    draft.watch(Topic::Holdings(plugin.clone()));
    draft.watch(Topic::Record(job.reference()));
    draft.watch(Topic::Record(node.reference()));
    let message = format!("it is another driver, and stays until {} is corrected", job.reference());
    Err(Wait::new(Reason::IdentityMismatch, message))
}

/// The records whose calls the instance is serving. If it exited, such a call would get no answer, and its undo would
/// have to wait for the landing window.
fn callers(draft: &Draft, instance: &Allocation) -> BTreeSet<Ref> {
    let in_flight = draft.facts.calls.iter().filter(|(_, state)| state.result.is_none());
    in_flight
        .filter(|(_, state)| state.call.call.instance == instance.id())
        .map(|(subject, _)| subject.clone())
        .collect()
}

fn has_peer(draft: &Draft, instance: &Allocation, plugin: &Name) -> bool {
    draft.view.controllers_of_plugin(&global(plugin)).iter().any(|peer| {
        let is_serving = peer.is_wanted() && peer.is_healthy_plugin() && draft.facts.is_linked(&peer.spec.node);
        is_serving && confinement(peer).is_none_or(|place| confinement(instance) == Some(place))
    })
}

/// The records whose undo needs a controller instance. A drain does not wait for deletions that nobody has asked for.
fn owed_undos(draft: &mut Draft, instance: &Allocation, plugin: &Name) -> Vec<Ref> {
    let view = draft.view;
    let key = global(plugin);
    let is_draining = view.node(&instance.spec.node).is_some_and(|node| node.is_draining());
    let attachments = view.attachments_of_plugin(&key);
    let volumes = view.volumes_owing_deletion(&key);
    if confinement(instance).is_some() {
        draft.count_reads(attachments.len() + volumes.len());
    }
    let attachments = attachments.iter().filter(|attachment| {
        let volume = view.volumes.get(&attachment.volume_key());
        attachment.spec.attach && volume.is_none_or(|volume| can_reach(instance, volume.topology()))
    });
    let volumes = volumes
        .iter()
        .filter(|volume| (volume.is_deleting() || !is_draining) && can_reach(instance, volume.topology()));
    let snapshots = view.snapshots_of_plugin(&key).iter().filter(|record| {
        let is_in_reach = record.status.origin.as_ref().is_some_and(|origin| can_reach(instance, &origin.topology));
        snapshot::owes_deletion(record) && (record.is_deleting() || !is_draining) && is_in_reach
    });
    let attachments = attachments.map(|attachment| attachment.reference());
    attachments
        .chain(volumes.map(|volume| volume.reference()))
        .chain(snapshots.map(|record| record.reference()))
        .collect()
}
