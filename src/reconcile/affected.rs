//! Which records must be planned again after a change. What only a waiting record cares about goes by [`Topic`].

use std::sync::Arc;

use super::Topic;
use super::events::{EVENTS_KEPT, EVENTS_SLACK};
use crate::api::*;
use crate::view::{View, global, storage_node_key};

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
pub fn subject_of(object: &Object) -> Ref {
    match object {
        Object::Attachment(attachment) => Ref::new(Kind::Volume, &attachment.volume_key()),
        Object::Event(_) => Ref::new(Kind::Event, &Key::default()),
        _ => object.reference(),
    }
}

/// Start-up is the ordinary reconcile, of everything.
pub fn everything(view: &View, wakes: &mut impl Wakes) {
    for object in Kind::ALL.iter().flat_map(|kind| view.list(*kind, None, None)) {
        wakes.plan(subject_of(&object));
        if let Object::Job(job) = &object {
            plugin_of(&job.spec.tasks).inspect(|role| wakes.plan(plugin(&role.name)));
        }
    }
}

pub fn affected(view: &View, change: &Change, wakes: &mut impl Wakes) {
    let Some(object) = change.new.as_ref().or(change.old.as_ref()) else { return };
    if let Object::Event(_) = object {
        if view.count(Kind::Event) >= EVENTS_KEPT + EVENTS_SLACK {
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
    }
    match object {
        Object::Job(_) => job(view, change, wakes),
        Object::Allocation(record) => allocation(view, change, record, wakes),
        Object::Node(record) => node(view, change, record, wakes),
        Object::Plugin(record)
            if change.alters(|p: &Plugin| (&p.status.provider, p.status.attach_required, p.spec.attach_required)) =>
        {
            wakes.plan_all(view.instances_of_plugin(&record.key()));
            wakes.publish(Topic::Controllers(record.name().clone()));
        }
        Object::Volume(_) => {
            let jobs = change
                .sides()
                .filter_map(|side| Some(side.metadata().key().sibling(side.metadata().labels.get(JOB_LABEL)?)));
            if change.alters(|volume: &Volume| (volume.is_deleting(), &volume.spec, &volume.metadata.labels)) {
                jobs.for_each(|job| wakes.plan(Ref::new(Kind::Job, &job)));
            }
        }
        Object::Attachment(attachment) if change.old.is_none() || change.new.is_none() => {
            plan_if_draining(view, &attachment.spec.node, wakes);
            if change.new.is_none() {
                wakes.publish(Topic::Capacity);
            }
        }
        Object::Snapshot(snapshot) if snapshot.metadata.labels.contains_key(SCHEDULE_LABEL) => {
            snapshot
                .spec
                .volume
                .as_ref()
                .inspect(|name| wakes.plan(Ref::new(Kind::Volume, &snapshot.key().sibling(name))));
        }
        Object::Epoch(_) if change.alters(|epoch: &Epoch| epoch.spec.recovering) => everything(view, wakes),
        _ => {}
    }
}

fn plugin(name: &Name) -> Ref {
    Ref::new(Kind::Plugin, &global(name))
}

fn plan_if_draining(view: &View, node: &Name, wakes: &mut impl Wakes) {
    view.node(node).filter(|node| node.is_draining()).inspect(|node| wakes.plan(node.reference()));
}

fn job(view: &View, change: &Change, wakes: &mut impl Wakes) {
    if !change.alters(|job: &Job| (job.uid(), job.metadata.generation, job.is_deleting())) {
        return;
    }
    for job in change.sides().filter_map(JobSpec::find_in) {
        wakes.hurry(job.reference());
        plugin_of(&job.spec.tasks).inspect(|role| wakes.plan(plugin(&role.name)));
    }
    if let Some(old) = change.old.as_ref().filter(|_| change.alters(|job: &Job| (job.uid(), job.is_deleting()))) {
        wakes.plan_all(view.allocations_of_job(&old.metadata().key()));
        wakes.plan_all(view.versions_of_job(&old.metadata().key()));
    }
}

fn allocation(view: &View, change: &Change, allocation: &Allocation, wakes: &mut impl Wakes) {
    let (key, node) = (allocation.key(), global(&allocation.spec.node));
    wakes.plan(Ref::new(Kind::Job, &key.sibling(&allocation.spec.job)));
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
        plan_namesakes(view, allocation, wakes);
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

/// The healthy instances that have the same id for their node as `instance`. The others already wait for a rival.
fn plan_namesakes(view: &View, instance: &Allocation, wakes: &mut impl Wakes) {
    let Some(id) = storage_node_key(instance) else { return };
    for other in view.instances_with_storage_node(&id) {
        if other.spec.node != instance.spec.node && other.is_healthy_plugin() {
            wakes.plan(other.reference());
        }
    }
}

fn node(view: &View, change: &Change, node: &Node, wakes: &mut impl Wakes) {
    let allocations = view.allocations_on_node(&node.key());
    if change.alters(|n: &Node| {
        (&n.spec, n.is_deleting(), &n.metadata.labels, n.status.conditions.reason(), &n.status.machine)
    }) {
        wakes.plan_all(allocations);
        allocations.iter().for_each(|instance| plan_namesakes(view, instance, wakes));
        allocations.iter().for_each(|a| wakes.plan(Ref::new(Kind::Job, &a.key().sibling(&a.spec.job))));
        let attachments = view.attachments_on_node(&node.key()).iter();
        attachments.for_each(|attachment| wakes.plan(Ref::new(Kind::Volume, &attachment.volume_key())));
        for job in view.system_jobs() {
            wakes.plan(job.reference());
            plugin_of(&job.spec.tasks).inspect(|role| wakes.plan(plugin(&role.name)));
        }
        wakes.publish(Topic::Capacity);
    } else if change.alters(|node: &Node| &node.status.plugins) {
        wakes.publish(Topic::Capacity);
    }
}
