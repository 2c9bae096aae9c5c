//! Who bears on whom, and who is due when.

use std::collections::{BTreeMap, BTreeSet};

use super::entry::VolumeEntry;
use crate::api::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Subject {
    Allocation(Uid),
    /// By its attachment's uid.
    Volume(Uid),
}

/// Something that allocations and volumes can have in common.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Topic {
    /// The allocations that are one copy of a job. A System job has one copy on a node, whatever its index.
    Copy(Key, Option<u32>),
    /// The allocations that take a port of the node.
    Port(Protocol, u16),
    /// The instances that serve a plugin's node role.
    NodeRole(Name),
    /// All instances of a plugin.
    Instances(Name),
    /// A plugin's attachments, and the allocations that mount its volumes.
    Dependants(Name),
    /// A Volume's attachments, and the allocations that mount it.
    Volume(Key),
    /// The attachments of one plugin's disk.
    Disk(Name, Name),
}

/// The topics in which one allocation at a time may have live tasks.
pub(super) fn exclusive(order: &AllocationOrder) -> Vec<Topic> {
    let spec = &order.spec;
    let copy = Topic::Copy(order.key.sibling(&spec.job), (spec.r#type != JobType::System).then_some(spec.index));
    let ports = spec.tasks.iter().flat_map(|task| &task.ports).map(|port| Topic::Port(port.protocol, port.on_node()));
    let node_role = spec.plugin().filter(|plugin| plugin.r#type.serves_node());
    [copy].into_iter().chain(ports).chain(node_role.map(|plugin| Topic::NodeRole(plugin.name.clone()))).collect()
}

fn exclusive_and_volumes(order: &AllocationOrder) -> Vec<Topic> {
    let mut topics = exclusive(order);
    topics.extend(order.spec.volumes.iter().map(|used| Topic::Volume(order.key.sibling(&used.name))));
    topics
}

pub(super) fn joined_by_allocation(order: &AllocationOrder) -> Vec<Topic> {
    let mut topics = exclusive_and_volumes(order);
    topics.extend(order.spec.volumes.iter().map(|used| Topic::Dependants(used.plugin.clone())));
    topics.extend(order.spec.plugin().map(|plugin| Topic::Instances(plugin.name.clone())));
    topics
}

pub(super) fn told_by_allocation(order: &AllocationOrder) -> Vec<Topic> {
    let mut topics = exclusive_and_volumes(order);
    topics.extend(order.spec.plugin().map(|plugin| Topic::Dependants(plugin.name.clone())));
    topics
}

pub(super) fn disk(entry: &VolumeEntry) -> Topic {
    Topic::Disk(entry.spec.plugin.clone(), entry.spec.external_id.clone())
}

pub(super) fn joined_by_volume(entry: &VolumeEntry) -> Vec<Topic> {
    vec![
        Topic::Volume(entry.key.sibling(&entry.spec.volume)),
        disk(entry),
        Topic::Dependants(entry.spec.plugin.clone()),
    ]
}

pub(super) fn told_by_volume(entry: &VolumeEntry) -> Vec<Topic> {
    vec![Topic::Volume(entry.key.sibling(&entry.spec.volume)), disk(entry), Topic::Instances(entry.spec.plugin.clone())]
}

#[derive(Default)]
pub(super) struct Index(BTreeMap<Topic, BTreeSet<Subject>>);

impl Index {
    pub fn join(&mut self, subject: Subject, topics: Vec<Topic>) {
        for topic in topics {
            self.0.entry(topic).or_default().insert(subject);
        }
    }

    pub fn leave(&mut self, subject: Subject, topics: Vec<Topic>) {
        for topic in topics {
            if self.0.get_mut(&topic).is_some_and(|members| members.remove(&subject) && members.is_empty()) {
                self.0.remove(&topic);
            }
        }
    }

    pub fn members(&self, topic: &Topic) -> impl Iterator<Item = Subject> + use<'_> {
        self.0.get(topic).into_iter().flatten().copied()
    }
}

/// At most one for each subject: the earliest asked for.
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
