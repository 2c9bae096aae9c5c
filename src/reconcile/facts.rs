//! What the leader knows beside the records. None of it is stored: a new leader starts with none, and waits to be told.

use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::pools::Pools;
use super::{Call, Loads, Moments, Presence, Switches, TxnLimit};
use crate::api::{
    AllocationId, AllocationPhase, AllocationReport, AttachmentId, Blank, CallError, Key, Method, Name, PauseReport,
    PluginHealth, Ref, Reply, Revision, Shared, StorageNodeId, TaskStatuses, Term, VolumeReport, Wait,
};

#[derive(Default)]
pub struct Facts {
    /// How long this leader has led. Silence is measured on it, since the wall clock can jump.
    pub uptime: Duration,
    /// The term that `uptime` belongs to. The uptimes of different terms cannot be compared.
    pub term: Term,
    /// How long a node may be silent before it is lost.
    pub node_timeout: Duration,
    pub txn_limit: TxnLimit,
    /// How many records wait for their turn, for the store or for a call slot.
    pub backlog: usize,
    pub nodes: HashMap<Name, Presence>,
    /// The `uptime` at which a node that was [awaited](Presence::is_awaited) last linked.
    pub last_return: Duration,
    /// The latest report on each Allocation. It is kept even once the status shows it: an agent does not repeat a
    /// report, and the status may yet be overwritten by a late write, or while the node seems absent.
    pub allocations: HashMap<AllocationId, Reported>,
    /// The latest report on each Attachment.
    pub volumes: HashMap<AttachmentId, VolumeReport>,
    pub loads: Loads,
    pub moments: Moments,
    pub pools: Pools,
    pub switches: Switches,
    /// The call of each planned record, which has at most one. An Attachment's call is listed under its Volume.
    pub calls: HashMap<Ref, CallState>,
    /// The call slots of each plugin.
    pub call_slots: HashMap<Name, CallSlots>,
    /// The record whose call is in flight for each plugin's disk.
    pub busy_disks: HashMap<Key, Ref>,
    /// The survey of each plugin's attachments.
    pub surveys: HashMap<Name, Survey>,
    /// By volume: the attachments that the storage listed, where they may change the volume's status.
    pub sightings: HashMap<Key, Sighting>,
}

/// An [`AllocationReport`] without the record's name and uid, which would take most of its room.
#[derive(Clone, PartialEq)]
pub struct Reported {
    pub phase: AllocationPhase,
    pub tasks: TaskStatuses,
    pub prepared: bool,
    pub mount_refused: bool,
    pub details: Shared<Details>,
}

/// What the report on an ordinary allocation that runs does not have.
#[derive(Clone, Default, PartialEq)]
pub struct Details {
    pub waiting: Option<Box<Wait>>,
    pub plugin: Option<Box<PluginHealth>>,
    pub pause: Option<Box<PauseReport>>,
}

impl Blank for Details {
    fn blank() -> &'static Self {
        const { &Self { waiting: None, plugin: None, pause: None } }
    }
}

impl From<AllocationReport> for Reported {
    fn from(report: AllocationReport) -> Self {
        let AllocationReport { uid: _, key: _, phase, waiting, tasks, plugin, prepared, mount_refused, pause } = report;
        Self { phase, tasks, prepared, mount_refused, details: Details { waiting, plugin, pause }.into() }
    }
}

/// A call takes a slot when it is planned, and keeps it while its intent is stored and it is made.
#[derive(Default)]
pub struct CallSlots {
    taken: HashMap<Method, u32>,
    /// The methods whose last call was answered at once.
    quick: HashSet<Method>,
}

impl CallSlots {
    pub const AHEAD: u32 = 8;

    pub fn take(&mut self, method: Method) {
        *self.taken.entry(method).or_default() += 1;
    }

    pub fn give_back(&mut self, method: Method) {
        self.taken.entry(method).and_modify(|taken| *taken -= 1);
        self.taken.retain(|_, taken| *taken > 0);
    }

    pub fn note_speed(&mut self, method: Method, is_quick: bool) {
        if is_quick {
            self.quick.insert(method);
        } else {
            self.quick.remove(&method);
        }
    }

    /// Whether every call under way is likely to be answered at once. The plugin would then sit idle while intents are
    /// being stored, so [`Self::AHEAD`] times as many calls are planned. Those are sent in the order of their planning,
    /// so slow ones among them would make a small job wait behind a large one.
    pub fn is_quick(&self) -> bool {
        !self.taken.is_empty() && self.taken.keys().all(|method| self.quick.contains(method))
    }

    pub fn free(&self, max_concurrent_calls: u32) -> u32 {
        let slots = max_concurrent_calls.saturating_mul(if self.is_quick() { Self::AHEAD } else { 1 });
        slots.saturating_sub(self.taken.values().sum())
    }
}

pub struct CallState {
    pub call: Call,
    /// Absent while the call is in flight. Kept until a transaction has recorded it.
    pub result: Option<Result<Reply, CallError>>,
}

/// The progress of comparing a plugin's attachments with the storage's own list.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// The `uptime` at which the last round ended.
    pub ended: Duration,
    pub round: u64,
    /// How many pages of this round have been read.
    pub pages: u32,
    /// The token of the next page, while a round is under way.
    pub token: String,
}

#[derive(Clone, Debug)]
pub struct Sighting {
    pub storage_nodes: Vec<StorageNodeId>,
    /// The view's revision when the storage was asked. The sighting says nothing of records that have changed since.
    pub asked_at: Revision,
}

impl Facts {
    /// A rough guess at how long the backlog will take.
    pub fn lag(&self) -> Duration {
        Duration::from_millis(self.backlog as u64)
    }

    /// Whether awaited nodes are linking in close succession after an election. That counts for one node timeout at most.
    pub fn are_nodes_returning(&self) -> bool {
        self.uptime < self.node_timeout.min(self.last_return + Duration::from_millis(100))
    }

    pub fn is_failing(&self, node: &Name) -> bool {
        self.nodes.get(node).is_some_and(|presence| presence.fault().is_some())
    }

    pub fn is_linked(&self, node: &Name) -> bool {
        self.nodes.get(node).is_some_and(|presence| presence.linked)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_that_keep_arriving_count_as_returning_for_one_timeout_only() {
        let are_returning = |last_return, uptime| {
            let [last_return, uptime, node_timeout] = [last_return, uptime, 10_000].map(Duration::from_millis);
            Facts { last_return, uptime, node_timeout, ..Facts::default() }.are_nodes_returning()
        };
        assert!(are_returning(5000, 5050));
        assert!(!are_returning(5000, 5200));
        assert!(!are_returning(10_000, 10_050));
    }

    #[test]
    fn a_quick_attach_does_not_let_slow_creations_be_planned_ahead() {
        let mut slots = CallSlots::default();
        slots.note_speed(Method::ControllerPublishVolume, true);
        slots.take(Method::ControllerPublishVolume);
        assert_eq!(slots.free(4), 31);
        slots.take(Method::CreateVolume);
        assert_eq!(slots.free(4), 2);
        slots.give_back(Method::CreateVolume);
        assert_eq!(slots.free(4), 31);
    }
}
