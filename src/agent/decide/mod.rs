//! Every decision of one node's agent.
//!
//! [`Node`] is a state machine without I/O. Orders and observations go in; [`Node::plan`] gives journal entries and the
//! actions to take once those are written. Each input marks only the allocations and volumes that it bears on.

mod allocation;
mod entry;
mod index;
mod orders;
mod plugin;
mod report;
mod task;
#[cfg(test)]
mod tests;
mod unreadable;
mod volume;
mod volume_calls;

use std::collections::{BTreeMap, BTreeSet};

use allocation::AllocationState;
pub use entry::Entry;
use entry::*;
use index::{Index, Subject, Timers, Topic};
pub use plugin::Health;
pub use task::{Exit, Seen, TaskNews, TaskRef};
use volume::VolumeState;
pub use volume_calls::{CallFailure, Findings, Step, VolumeCall};

use crate::api::*;

#[derive(Default)]
pub struct Node {
    entry: NodeEntry,
    allocations: BTreeMap<Uid, AllocationState>,
    volumes: BTreeMap<Uid, VolumeState>,
    index: Index,
    timers: Timers,
    /// To be planned afresh.
    woken: BTreeSet<Subject>,
    /// Their reports may differ from the last ones sent.
    unreported: BTreeSet<Subject>,
    /// Their latest orders could not be read. Each has its record's key.
    unreadable: BTreeMap<Subject, Key>,
    /// This process has had complete orders.
    heard: bool,
    link: Link,
    /// What complete orders showed to have been replaced while the node was away, and is not cleaned up yet.
    backlog: BTreeSet<Subject>,
    /// Allocations that wait for the backlog.
    behind_backlog: BTreeSet<Uid>,
    /// By plugin.
    slots: BTreeMap<Name, Slots>,
    winding_down: bool,
    /// Winding down, with plugins still running for the sake of other nodes.
    keeps_plugins: bool,
    /// The process is about to end, and begins nothing that it would not see through.
    paused: bool,
    /// An allocation's order is in the journal but perhaps not on the disk.
    has_unsynced_order: bool,
    next: Plan,
}

/// What the current link has brought.
#[derive(Clone, Copy, Default, PartialEq)]
enum Link {
    #[default]
    Nothing,
    SomeOrders,
    CompleteOrders,
}

/// A node plugin's calls in flight, and the volumes that wait for one to end.
#[derive(Default)]
struct Slots {
    taken: u32,
    queue: BTreeSet<Uid>,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// To be written, all or none, before the actions are taken or a report is sent.
    pub entries: Vec<Entry>,
    /// The journal must then survive a power cut, and not only this process's end.
    pub sync: bool,
    pub actions: Vec<Action>,
}

/// An action on a task is answered by [`Node::observe_task`], and a call by [`Node::observe_call`].
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Inspect(TaskRef),
    Pull(TaskRef),
    /// Has no answer, and neither has the pull.
    CancelPull(TaskRef),
    /// `attachments` gives the attachment behind each of the allocation's volumes.
    Start {
        task: TaskRef,
        attachments: BTreeMap<Name, Uid>,
    },
    /// Tell of the running task's checks and plugin health, and at last of its exit.
    Watch(TaskRef),
    Stop(TaskRef),
    /// Delete all that the task has left.
    Remove(TaskRef),
    /// A plugin instance's settings have changed. Has no answer.
    Retune(Uid),
    Call(Box<VolumeCall>),
    /// Has no answer.
    Event {
        allocation: Key,
        r#type: EventType,
        reason: &'static str,
        message: String,
    },
}

impl Node {
    /// Does all that is due. With no input in between, a second call gives nothing.
    pub fn plan(&mut self, now: Timestamp) -> Plan {
        self.woken.extend(self.timers.take_due(now));
        while let Some(subject) = self.woken.pop_first().or_else(|| self.next_in_queue()) {
            self.timers.clear(subject);
            match subject {
                Subject::Allocation(uid) => self.plan_allocation(uid, now),
                Subject::Volume(uid) => self.plan_volume(uid, now),
            }
        }
        self.has_unsynced_order &= !self.next.sync;
        std::mem::take(&mut self.next)
    }

    /// When [`Node::plan`] next has something to do without any input.
    pub fn next_due(&self) -> Option<Timestamp> {
        if self.woken.is_empty() { self.timers.first() } else { Some(Timestamp::default()) }
    }

    pub fn term(&self) -> Term {
        self.entry.term
    }

    pub fn labels(&self) -> &Labels {
        &self.entry.labels
    }

    pub fn order(&self, allocation: Uid) -> Option<&AllocationOrder> {
        self.allocations.get(&allocation).map(|state| &state.order)
    }

    pub fn allocations(&self) -> impl Iterator<Item = Uid> {
        self.allocations.keys().copied()
    }

    pub fn held(&self) -> Vec<HeldVolume> {
        let held = |(uid, volume): (&Uid, &VolumeState)| HeldVolume {
            uid: *uid,
            key: volume.entry.key.clone(),
            spec: volume.entry.spec.clone(),
        };
        self.volumes.iter().map(held).collect()
    }

    pub fn has_heard(&self) -> bool {
        self.heard
    }

    /// Takes everything down in order, and finishes nothing, so that the next start brings it all back.
    pub fn wind_down(&mut self) {
        (self.winding_down, self.keeps_plugins) = (true, true);
        self.woken.extend(self.subjects());
    }

    /// Ends a wind-down. Its volumes may have moved on meanwhile, so none is mounted until complete orders have come.
    pub fn resume(&mut self) {
        self.winding_down = false;
        self.heard = false;
        for volume in self.volumes.values_mut() {
            volume.order = None;
        }
        self.release_plugins();
    }

    /// Whether a wind-down has got as far as it goes before [`Node::release_plugins`].
    pub fn has_only_plugins_left(&self) -> bool {
        self.keeps_plugins
            && !self.volumes.values().any(VolumeState::holds_on)
            && self.allocations.values().all(|state| state.order.spec.plugin().is_some() || !state.is_live())
    }

    pub fn release_plugins(&mut self) {
        self.keeps_plugins = false;
        self.woken.extend(self.subjects());
    }

    pub fn pause(&mut self) {
        self.paused = true;
    }

    /// Whether a start or a call is under way, or a wind-down waits for its release.
    pub fn is_busy(&self) -> bool {
        let mut tasks = self.allocations.values().flat_map(|state| &state.tasks);
        self.keeps_plugins
            || self.slots.values().any(|slots| slots.taken > 0)
            || tasks.any(|task| task.doing == Some(task::Doing::Start))
    }

    /// What is still running or mounted.
    pub fn remaining(&self) -> Vec<String> {
        let running = self.allocations.values().filter(|state| state.is_live());
        let mounted = self.volumes.values().filter(|volume| volume.entry.owes_undo());
        (running.map(|state| format!("allocation {}", state.order.key)))
            .chain(mounted.map(|volume| format!("volume {}", volume.volume_key())))
            .collect()
    }

    fn subjects(&self) -> Vec<Subject> {
        self.allocations().map(Subject::Allocation).chain(self.volumes.keys().copied().map(Subject::Volume)).collect()
    }

    /// Wakes the subject, and all whose plans may rest on it.
    fn touch(&mut self, subject: Subject) {
        let topics = match subject {
            Subject::Allocation(uid) => self.allocations.get(&uid).map(|state| index::told_by_allocation(&state.order)),
            Subject::Volume(uid) => self.volumes.get(&uid).map(|volume| index::told_by_volume(&volume.entry)),
        };
        self.woken.insert(subject);
        for topic in topics.into_iter().flatten() {
            self.woken.extend(self.index.members(&topic));
        }
    }

    fn allocations_in(&self, topic: &Topic) -> impl Iterator<Item = (Uid, &AllocationState)> + use<'_> {
        self.index.members(topic).filter_map(|subject| match subject {
            Subject::Allocation(uid) => Some((uid, self.allocations.get(&uid)?)),
            Subject::Volume(_) => None,
        })
    }

    fn volumes_in(&self, topic: &Topic) -> impl Iterator<Item = (Uid, &VolumeState)> + use<'_> {
        self.index.members(topic).filter_map(|subject| match subject {
            Subject::Volume(uid) => Some((uid, self.volumes.get(&uid)?)),
            Subject::Allocation(_) => None,
        })
    }

    fn clear_from_backlog(&mut self, subject: Subject) {
        if self.backlog.remove(&subject) {
            self.woken.extend(std::mem::take(&mut self.behind_backlog).into_iter().map(Subject::Allocation));
        }
    }
}
