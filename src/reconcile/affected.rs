//! Which records must be planned again after a change. A change that matters only to waiting records is published as a
//! [`Topic`].

use std::sync::Arc;

use super::events::{EVENTS_KEPT, EVENTS_SLACK};
use super::{Topic, reach};
use crate::api::{
    Allocation, AllocationPhase, Attachment, AttachmentSpec, BackupSpec, Change, ConditionType, Epoch, FencePolicy,
    JOB_LABEL, Job, JobSpec, Key, Kind, Name, Node, NodeSpec, Object, Plugin, Record, Ref, RepositorySpec,
    SCHEDULE_LABEL, Snapshot, SnapshotSpec, Spec, Topology, Volume, VolumeSpec, plugin_of, reaches,
};
use crate::view::{View, global, segment_key, storage_node_key, uid_key};

pub trait Wakes {
    fn plan(&mut self, subject: Ref);
    /// As `plan`, for a change that somebody waits on: the record does not rest first.
    fn hurry(&mut self, subject: Ref);
    fn publish(&mut self, topic: Topic);

    fn plan_all<S: Spec>(&mut self, records: &[Arc<Record<S>>]) {
        records.iter().for_each(|record| self.plan(record.reference()));
    }
}

/// The record that is planned on `object`'s behalf.
fn subject_of(object: &Object) -> Ref {
    match object {
        Object::Attachment(attachment) => Ref::new(Kind::Volume, &attachment.volume_key()),
        Object::Event(_) => Ref::new(Kind::Event, &Key::default()),
        _ => object.reference(),
    }
}

/// The records to plan for `object` when it is not known what has changed. For a Job that runs a plugin they include
/// the Plugin, which may have to be created.
pub fn subjects_of(object: &Object) -> impl Iterator<Item = Ref> + use<> {
    let role = JobSpec::find_in(object).and_then(|job| plugin_of(&job.spec.tasks));
    [Some(subject_of(object)), role.map(|role| plugin(&role.name))].into_iter().flatten()
}

/// Plans every record.
pub fn everything(view: &View, wakes: &mut impl Wakes) {
    for object in Kind::ALL.iter().flat_map(|kind| view.list(*kind, None, None)) {
        for subject in subjects_of(&object) {
            wakes.plan(subject);
        }
    }
}

pub fn affected(view: &View, change: &Change, wakes: &mut impl Wakes) {
    let Some(object) = change.new.as_ref().or(change.old.as_ref()) else { return };
    if let Object::Event(_) = object {
        if view.count_passing_events() >= EVENTS_KEPT + EVENTS_SLACK {
            wakes.plan(subject_of(object));
        }
        return;
    }
    wakes.plan(subject_of(object));
    wakes.publish(Topic::Record(object.reference()));
    if let Some(old) = change.old.as_ref().map(Object::metadata)
        && change.new.as_ref().is_none_or(|new| new.metadata().uid != old.uid)
    {
        view.dependents(old.uid).for_each(|dependent| wakes.plan(dependent.clone()));
        wakes.plan_all(view.workers_of(&uid_key(old.uid)));
    }
    match object {
        Object::Job(_) => job(view, change, wakes),
        Object::Allocation(record) => allocation(view, change, record, wakes),
        Object::Node(record) => node(view, change, record, wakes),
        Object::Plugin(record)
            if change.alters(|p: &Plugin| (&p.status.provider, p.status.knowledge(), p.spec.attach_required)) =>
        {
            wakes.plan_all(view.instances_of_plugin(&record.key()));
            wakes.publish(Topic::Controllers(record.name().clone()));
        }
        Object::Volume(record) => volume(view, change, record, wakes),
        Object::Attachment(record) => attachment(view, change, record, wakes),
        Object::Snapshot(record) => snapshot(change, record, wakes),
        Object::Backup(_) => backup(view, change, wakes),
        Object::Repository(record) => {
            if change.old.is_none() || change.new.is_none() {
                let names_it = |volume: &&Arc<Volume>| {
                    volume.spec.backups.as_ref().is_some_and(|it| it.repository == *record.name())
                };
                view.volumes.iter().filter(names_it).for_each(|volume| wakes.plan(volume.reference()));
            }
            // A Secret that is being deleted stays for the Repositories that still need it.
            let repositories = change.sides().filter_map(RepositorySpec::find_in);
            repositories.for_each(|repository| wakes.plan(Ref::new(Kind::Secret, &repository.secret())));
        }
        Object::FencePolicy(_) if change.alters(|policy: &FencePolicy| (&policy.spec, policy.is_deleting())) => {
            fencing(view, wakes)
        }
        Object::Secret(secret) if !view.fence_policies_using_secret(&secret.key()).is_empty() => fencing(view, wakes),
        Object::Epoch(_) if change.alters(|epoch: &Epoch| epoch.spec.recovering) => everything(view, wakes),
        _ => {}
    }
}

fn fencing(view: &View, wakes: &mut impl Wakes) {
    view.nodes.iter().for_each(|node| wakes.plan(node.reference()));
    view.fence_policies.iter().for_each(|policy| wakes.plan(policy.reference()));
}

fn plugin(name: &Name) -> Ref {
    Ref::new(Kind::Plugin, &global(name))
}

fn volume(view: &View, change: &Change, volume: &Volume, wakes: &mut impl Wakes) {
    if change.old.is_some()
        && change.alters(|volume: &Volume| (volume.is_deleting(), &volume.status.refused_in, volume.topology()))
    {
        view.allocations_using_volume(&volume.key()).iter().for_each(|allocation| wakes.plan(job_of(allocation)));
    }
    for volume in change.sides().filter_map(VolumeSpec::find_in) {
        if let Some(job) = volume.metadata.labels.get(JOB_LABEL)
            && change.alters(|volume: &Volume| (volume.is_deleting(), &volume.spec, &volume.metadata.labels))
        {
            wakes.plan(Ref::new(Kind::Job, &volume.key().sibling(job)));
        }
        if change.alters(|volume: &Volume| volume.disk_state().may_exist()) {
            wakes.publish(Topic::Holdings(volume.spec.plugin.clone()));
        }
    }
}

fn attachment(view: &View, change: &Change, attachment: &Attachment, wakes: &mut impl Wakes) {
    if change.old.is_none() || change.new.is_none() {
        plan_if_draining(view, &attachment.spec.node, wakes);
        if view.count(Kind::FencePolicy) > 0 {
            wakes.plan(Ref::new(Kind::Node, &global(&attachment.spec.node)));
        }
        let jobs = view.allocations_using_volume(&attachment.volume_key()).iter().map(|user| job_of(user));
        jobs.filter(|job| view.jobs.get(&job.key()).is_some_and(|job| job.spec.start_offline))
            .for_each(|job| wakes.plan(job));
        wakes.publish(Topic::Holdings(attachment.spec.plugin.clone()));
    }
    if change.new.is_none() {
        wakes.publish(Topic::Capacity);
    }
    // A Job quotes its allocation's wait for an Attachment only while that wait has a lasting cause.
    let has_cause = |side: &Option<Object>| {
        side.as_ref().and_then(|side| side.conditions().reason()).is_some_and(|reason| !reason.is_short_lived())
    };
    let is_refused = |side: &Option<Object>| {
        side.as_ref().and_then(AttachmentSpec::find_in).is_some_and(|side| side.is_refused_on_node())
    };
    if has_cause(&change.old) != has_cause(&change.new) || is_refused(&change.old) != is_refused(&change.new) {
        for allocation in view.allocations_on_node(&global(&attachment.spec.node)) {
            let borrows_it =
                allocation.spec.borrowed().is_some_and(|borrowed| borrowed.volume == attachment.spec.volume);
            if borrows_it || allocation.spec.volumes.iter().any(|used| used.name == attachment.spec.volume) {
                wakes.plan(job_of(allocation));
            }
        }
    }
}

fn snapshot(change: &Change, snapshot: &Snapshot, wakes: &mut impl Wakes) {
    if let Some(volume) = &snapshot.spec.volume
        && snapshot.metadata.labels.contains_key(SCHEDULE_LABEL)
    {
        wakes.plan(Ref::new(Kind::Volume, &snapshot.key().sibling(volume)));
    }
    if change.alters(|snapshot: &Snapshot| snapshot.status.origin.is_some()) {
        for plugin in change.sides().filter_map(SnapshotSpec::find_in).filter_map(|side| side.plugin()) {
            wakes.publish(Topic::Holdings(plugin.clone()));
        }
    }
}

fn backup(view: &View, change: &Change, wakes: &mut impl Wakes) {
    for backup in change.sides().filter_map(BackupSpec::find_in) {
        wakes.plan(Ref::new(Kind::Volume, &backup.volume_key()));
        let repository = view.repositories.get(&global(&backup.spec.repository));
        if let Some(repository) = repository.filter(|it| it.is_deleting() || backup.is_to_be_forgotten()) {
            wakes.plan(repository.reference());
        }
    }
}

/// The record that has placed the allocation: its Job, or the owner of a worker.
fn job_of(allocation: &Allocation) -> Ref {
    match allocation.metadata.owner_references.first().filter(|_| allocation.is_worker()) {
        Some(owner) => owner.target(&allocation.metadata.namespace),
        None => Ref::new(Kind::Job, &allocation.key().sibling(&allocation.spec.job)),
    }
}

/// Plans the other records that a worker's progress bears on.
fn worker(change: &Change, worker: &Allocation, wakes: &mut impl Wakes) {
    for owner in worker.metadata.owner_references.iter().skip(1) {
        wakes.plan(owner.target(&worker.metadata.namespace));
    }
    if let Some(repository) = worker.assignment().and_then(|assignment| assignment.repository())
        && change.alters(|worker: &Allocation| (worker.status.phase, worker.status.conditions.reason()))
    {
        wakes.plan(Ref::new(Kind::Repository, &global(&repository.name)));
    }
}

/// Plans the allocation with its Job and its Volumes.
fn plan_around(allocation: &Allocation, wakes: &mut impl Wakes) {
    wakes.plan(allocation.reference());
    wakes.plan(job_of(allocation));
    for used in &allocation.spec.volumes {
        wakes.plan(Ref::new(Kind::Volume, &allocation.key().sibling(&used.name)));
    }
}

/// Plans every record whose step depends on whether the node is heard.
pub fn everything_on_node(view: &View, node: &Name, wakes: &mut impl Wakes) {
    wakes.plan(Ref::new(Kind::Node, &global(node)));
    for allocation in view.allocations_on_node(&global(node)) {
        plan_around(allocation, wakes);
    }
    for attachment in view.attachments_on_node(&global(node)) {
        wakes.plan(Ref::new(Kind::Volume, &attachment.volume_key()));
    }
}

fn plan_plugin_of(job: &Job, wakes: &mut impl Wakes) {
    if let Some(role) = plugin_of(&job.spec.tasks) {
        wakes.plan(plugin(&role.name));
    }
}

fn plan_if_draining(view: &View, node: &Name, wakes: &mut impl Wakes) {
    if let Some(node) = view.node(node).filter(|node| node.is_draining()) {
        wakes.plan(node.reference());
    }
}

fn job(view: &View, change: &Change, wakes: &mut impl Wakes) {
    if !change.alters(|job: &Job| (job.uid(), job.metadata.generation, job.is_deleting())) {
        return;
    }
    for job in change.sides().filter_map(JobSpec::find_in) {
        wakes.hurry(job.reference());
        plan_plugin_of(job, wakes);
    }
    if let Some(old) = change.old.as_ref().filter(|_| change.alters(|job: &Job| (job.uid(), job.is_deleting()))) {
        wakes.plan_all(view.allocations_of_job(&old.metadata().key()));
        wakes.plan_all(view.versions_of_job(&old.metadata().key()));
    }
}

fn allocation(view: &View, change: &Change, allocation: &Allocation, wakes: &mut impl Wakes) {
    let key = allocation.key();
    let node = global(&allocation.spec.node);
    wakes.plan(job_of(allocation));
    if allocation.is_worker() {
        worker(change, allocation, wakes);
    }
    if view.count(Kind::Transfer) > 0 && change.alters(|a: &Allocation| (a.is_wanted(), a.is_ready())) {
        for used in &allocation.spec.volumes {
            wakes.plan_all(view.transfers_of_volume(&key.sibling(&used.name)));
        }
    }
    if view.count(Kind::Backup) > 0 && change.old.is_none() {
        let backups = allocation.spec.volumes.iter().flat_map(|used| view.backups_of_volume(&key.sibling(&used.name)));
        backups.filter(|backup| backup.is_being_taken()).for_each(|backup| wakes.plan(backup.reference()));
    }
    if change.alters(|a: &Allocation| (a.is_deleting(), a.status.phase.is_finished())) {
        allocation.spec.volumes.iter().for_each(|used| wakes.plan(Ref::new(Kind::Volume, &key.sibling(&used.name))));
        plan_if_draining(view, &allocation.spec.node, wakes);
        if change.old.is_some() {
            wakes.publish(Topic::Capacity);
        }
    }
    let Some(role) = allocation.spec.plugin() else { return };
    wakes.plan(plugin(&role.name));
    if change.alters(storage_node_key) {
        plan_instances_with_same_id(view, allocation, wakes);
    }
    if change.alters(|a: &Allocation| (a.is_wanted(), a.status.prepared, &a.status.plugin)) {
        wakes.plan(Ref::new(Kind::Node, &node));
        let retiring = view.allocations_on_node(&node).iter().filter(|a| a.is_deleting() && a.spec.plugin().is_some());
        retiring.for_each(|instance| wakes.plan(instance.reference()));
        if role.r#type.serves_controller() {
            wakes.publish(Topic::Controllers(role.name.clone()));
        }
    }
}

/// Plans the healthy instances on other nodes that report the same storage node id as `instance`. One that is unhealthy
/// because of a shared id already subscribes to the instance that it shares the id with.
fn plan_instances_with_same_id(view: &View, instance: &Allocation, wakes: &mut impl Wakes) {
    let Some(id) = storage_node_key(instance) else { return };
    for other in view.instances_with_storage_node(&id) {
        if other.spec.node != instance.spec.node && other.is_healthy_plugin() {
            wakes.plan(other.reference());
        }
    }
}

fn node(view: &View, change: &Change, node: &Node, wakes: &mut impl Wakes) {
    view.fence_policies.iter().for_each(|policy| wakes.plan(policy.reference()));
    if change.alters(|n: &Node| (n.is_heard(), n.is_draining(), &n.status.plugins)) {
        reach_changed(view, change, wakes);
    }
    let allocations = view.allocations_on_node(&node.key());
    if change.alters(|n: &Node| {
        // The records on a node that is not ready quote its message.
        let message = n.status.conditions.get(ConditionType::Ready).map(|ready| &ready.message);
        (&n.spec, n.is_deleting(), &n.metadata.labels, n.standing(), message, n.status.mute, &n.status.machine)
    }) {
        everything_on_node(view, node.name(), wakes);
        if let Some(epoch) = view.epoch().filter(|_| view.is_recovering()) {
            wakes.plan(epoch.reference());
        }
        for instance in allocations {
            plan_instances_with_same_id(view, instance, wakes);
        }
        for job in view.system_jobs() {
            wakes.plan(job.reference());
            plan_plugin_of(job, wakes);
        }
        wakes.publish(Topic::Capacity);
    } else if change.alters(|node: &Node| &node.status.plugins) {
        // Whether pending allocations may be granted their volumes depends on the node's plugins.
        let pending = allocations.iter().filter(|allocation| allocation.status.phase == AllocationPhase::Pending);
        for allocation in pending.filter(|allocation| !allocation.spec.volumes.is_empty()) {
            plan_around(allocation, wakes);
        }
        wakes.publish(Topic::Capacity);
    }
}

/// Plans the disks and snapshots that a change to a Node has put out of reach. Those that were out of reach before
/// subscribe to [`Topic::Reach`].
fn reach_changed(view: &View, change: &Change, wakes: &mut impl Wakes) {
    for plugin in change.sides().filter_map(NodeSpec::find_in).flat_map(|node| &node.status.plugins) {
        for segment in &plugin.storage.topology {
            wakes.publish(Topic::Reach(segment_key(&plugin.name, segment)));
        }
    }
    let Some(old) = change.old.as_ref().and_then(NodeSpec::find_in) else { return };
    for plugin in old.status.plugins.iter().filter(|plugin| reach::serves(old, &plugin.name)) {
        let place = &plugin.storage.topology;
        if reach::is_reached(view, &plugin.name, std::slice::from_ref(place)) {
            continue;
        }
        let is_cut_off = |places: &[Topology]| reaches(place, places) && !reach::is_reached(view, &plugin.name, places);
        for key in place.iter().map(|segment| segment_key(&plugin.name, segment)) {
            for volume in view.volumes_in_place(&key).iter().filter(|volume| is_cut_off(&volume.status.topology)) {
                wakes.plan(volume.reference());
            }
            for snapshot in view.snapshots_in_place(&key) {
                if snapshot.status.origin.as_ref().is_some_and(|origin| is_cut_off(&origin.topology)) {
                    wakes.plan(snapshot.reference());
                }
            }
        }
    }
}
