//! Tracks which allocations and volumes affect each other, and when each is next due to be planned.

use std::collections::{BTreeMap, BTreeSet};

use super::entry::VolumeEntry;
use crate::api::{AllocationId, AllocationOrder, AttachmentId, DiskId, JobType, Key, Name, Protocol, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Subject {
    Allocation(AllocationId),
    Volume(AttachmentId),
}

/// A set of allocations and volumes that have something in common, so that a change to one may affect the others.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Group {
    /// The allocations with one index of a job. Those of a System job on one node count as one, whatever their indexes.
    JobIndex(Key, Option<u32>),
    /// The allocations that take a port of the node.
    Port(Protocol, u16),
    /// The instances that serve a plugin's node role.
    NodeRole(Name),
    /// All instances of a plugin.
    Instances(Name),
    /// A plugin's attachments, and the allocations that mount or borrow its volumes.
    Dependants(Name),
    /// A Volume's attachments, and the allocations that mount it.
    Volume(Key),
    /// The attachments of one plugin's disk.
    Disk(Name, DiskId),
}

/// The groups in which one allocation at a time may have live tasks.
pub(super) fn exclusive(order: &AllocationOrder) -> Vec<Group> {
    let spec = &order.spec;
    if spec.work.is_some() {
        return Vec::new();
    }
    let job_index =
        Group::JobIndex(order.key.sibling(&spec.job), (spec.r#type != JobType::System).then_some(spec.index));
    let ports = spec
        .tasks
        .iter()
        .flat_map(|task| &task.ports)
        .filter_map(|port| Some(Group::Port(port.protocol, port.on_node()?)));
    let node_role = spec.plugin().filter(|plugin| plugin.r#type.serves_node());
    [job_index].into_iter().chain(ports).chain(node_role.map(|plugin| Group::NodeRole(plugin.name.clone()))).collect()
}

fn exclusive_and_volumes(order: &AllocationOrder) -> Vec<Group> {
    let mut groups = exclusive(order);
    groups.extend(order.spec.volumes.iter().map(|used| Group::Volume(order.key.sibling(&used.name))));
    groups.extend(order.spec.borrowed().map(|borrowed| Group::Volume(order.key.sibling(&borrowed.volume))));
    groups
}

pub(super) fn joined_by_allocation(order: &AllocationOrder) -> Vec<Group> {
    let mut groups = exclusive_and_volumes(order);
    groups.extend(order.spec.volumes.iter().map(|used| Group::Dependants(used.plugin.clone())));
    groups.extend(order.spec.borrowed().map(|borrowed| Group::Dependants(borrowed.plugin.clone())));
    groups.extend(order.spec.plugin().map(|plugin| Group::Instances(plugin.name.clone())));
    groups
}

pub(super) fn told_by_allocation(order: &AllocationOrder) -> Vec<Group> {
    let mut groups = exclusive_and_volumes(order);
    groups.extend(order.spec.plugin().map(|plugin| Group::Dependants(plugin.name.clone())));
    groups
}

pub(super) fn disk(entry: &VolumeEntry) -> Group {
    Group::Disk(entry.spec.plugin.clone(), entry.spec.external_id.clone())
}

pub(super) fn joined_by_volume(entry: &VolumeEntry) -> Vec<Group> {
    vec![
        Group::Volume(entry.key.sibling(&entry.spec.volume)),
        disk(entry),
        Group::Dependants(entry.spec.plugin.clone()),
    ]
}

pub(super) fn told_by_volume(entry: &VolumeEntry) -> Vec<Group> {
    vec![Group::Volume(entry.key.sibling(&entry.spec.volume)), disk(entry), Group::Instances(entry.spec.plugin.clone())]
}

#[derive(Default)]
pub(super) struct Index(BTreeMap<Group, BTreeSet<Subject>>);

impl Index {
    pub fn join(&mut self, subject: Subject, groups: Vec<Group>) {
        for group in groups {
            self.0.entry(group).or_default().insert(subject);
        }
    }

    pub fn leave(&mut self, subject: Subject, groups: Vec<Group>) {
        for group in groups {
            if self.0.get_mut(&group).is_some_and(|members| members.remove(&subject) && members.is_empty()) {
                self.0.remove(&group);
            }
        }
    }

    pub fn members(&self, group: &Group) -> impl Iterator<Item = Subject> + use<'_> {
        self.0.get(group).into_iter().flatten().copied()
    }
}

/// Keeps at most one timer for each subject, which is the earliest that was asked for.
#[derive(Default)]
pub(super) struct Timers {
    by_time: BTreeSet<(Timestamp, Subject)>,
    by_subject: BTreeMap<Subject, Timestamp>,
}

impl Timers {
    pub fn set(&mut self, subject: Subject, at: Timestamp) {
        if self.by_subject.get(&subject).is_none_or(|earlier| at < *earlier) {
            self.clear(subject);
            self.by_subject.insert(subject, at);
            self.by_time.insert((at, subject));
        }
    }

    /// Whether `at` has come. If not, the subject is woken when it does.
    pub fn reached(&mut self, subject: Subject, at: Timestamp, now: Timestamp) -> bool {
        if now < at {
            self.set(subject, at);
        }
        now >= at
    }

    pub fn clear(&mut self, subject: Subject) {
        if let Some(at) = self.by_subject.remove(&subject) {
            self.by_time.remove(&(at, subject));
        }
    }

    pub fn first(&self) -> Option<Timestamp> {
        self.by_time.first().map(|(at, _)| *at)
    }

    pub fn take_due(&mut self, now: Timestamp) -> Vec<Subject> {
        let due: Vec<_> = self.by_time.iter().take_while(|(at, _)| *at <= now).map(|(_, subject)| *subject).collect();
        due.iter().for_each(|subject| self.clear(*subject));
        due
    }
}
