//! All that an agent knows of its node, and how a change to one part wakes the others.

use std::collections::{BTreeMap, BTreeSet};

use super::action::Plan;
use super::allocation_state::AllocationState;
use super::entry::NodeEntry;
use super::index;
use super::index::{Group, Index, Subject, Timers};
use super::volume_state::VolumeState;
use crate::api::{AllocationId, AllocationOrder, AttachmentId, HeldVolume, Key, Labels, Name, Term, Timestamp};
use crate::fair_queue::FairQueue;

#[derive(Default)]
pub struct NodeState {
    pub(super) entry: NodeEntry,
    pub(super) allocations: BTreeMap<AllocationId, AllocationState>,
    pub(super) volumes: BTreeMap<AttachmentId, VolumeState>,
    pub(super) index: Index,
    pub(super) timers: Timers,
    /// The subjects that must be planned again.
    pub(super) woken: BTreeSet<Subject>,
    /// The subjects whose reports may differ from the last ones sent.
    pub(super) unreported: BTreeSet<Subject>,
    /// The subjects whose latest orders could not be read, each with its record's key.
    pub(super) unreadable: BTreeMap<Subject, Key>,
    /// The journal that this process began with was written since the machine last started.
    pub(super) is_of_this_boot: bool,
    /// This process has received complete orders from a leader.
    pub(super) heard: bool,
    pub(super) received: OrdersReceived,
    /// The allocations and volumes that complete orders showed to have been replaced while the node was away, and that
    /// are not cleaned up yet.
    pub(super) backlog: BTreeSet<Subject>,
    /// Allocations that wait for the backlog.
    pub(super) behind_backlog: BTreeSet<AllocationId>,
    /// The call slots of each plugin.
    pub(super) slots: BTreeMap<Name, Slots>,
    pub(super) winding_down: bool,
    /// The watchdog's lease has lapsed, so the tasks that it guards must not run.
    pub(super) is_halted: bool,
    /// The node is winding down, but keeps its plugins running because other nodes may still need them.
    pub(super) keeps_plugins: bool,
    /// The process is about to end, so it begins no start or call that it could not finish.
    pub(super) paused: bool,
    /// An allocation's order is in the journal but perhaps not on the disk.
    pub(super) has_unsynced_order: bool,
    pub(super) next: Plan,
}

/// Which orders have arrived on the current link.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum OrdersReceived {
    #[default]
    Nothing,
    SomeOrders,
    CompleteOrders,
}

/// A node plugin's calls in flight, and the volumes that wait for one to end.
#[derive(Default)]
pub(super) struct Slots {
    pub(super) taken: u32,
    pub(super) queue: FairQueue<AttachmentId>,
    /// When an undo last succeeded.
    pub(super) last_undo: Option<Timestamp>,
}

impl NodeState {
    pub fn term(&self) -> Term {
        self.entry.term
    }

    pub fn labels(&self) -> &Labels {
        &self.entry.labels
    }

    pub fn order(&self, allocation: AllocationId) -> Option<&AllocationOrder> {
        self.allocations.get(&allocation).map(|state| &state.order)
    }

    pub fn allocations(&self) -> impl Iterator<Item = AllocationId> {
        self.allocations.keys().copied()
    }

    pub fn held(&self) -> Vec<HeldVolume> {
        let held = |(uid, volume): (&AttachmentId, &VolumeState)| HeldVolume {
            uid: *uid,
            key: volume.entry.key.clone(),
            spec: volume.entry.spec.clone(),
        };
        self.volumes.iter().map(held).collect()
    }

    pub fn is_of_this_boot(&self) -> bool {
        self.is_of_this_boot
    }

    pub fn has_heard(&self) -> bool {
        self.heard
    }

    pub(super) fn subjects(&self) -> Vec<Subject> {
        self.allocations().map(Subject::Allocation).chain(self.volumes.keys().copied().map(Subject::Volume)).collect()
    }

    /// Wakes the subject, and every other subject whose plan may depend on it.
    pub(super) fn touch(&mut self, subject: Subject) {
        let groups = match subject {
            Subject::Allocation(uid) => self.allocations.get(&uid).map(|state| index::told_by_allocation(&state.order)),
            Subject::Volume(uid) => self.volumes.get(&uid).map(|volume| index::told_by_volume(&volume.entry)),
        };
        self.woken.insert(subject);
        for group in groups.into_iter().flatten().chain(self.told_by_lender_of(subject)) {
            self.woken.extend(self.index.members(&group));
        }
    }

    pub(super) fn allocations_in(
        &self,
        group: &Group,
    ) -> impl Iterator<Item = (AllocationId, &AllocationState)> + use<'_> {
        self.index.members(group).filter_map(|subject| match subject {
            Subject::Allocation(uid) => Some((uid, self.allocations.get(&uid)?)),
            Subject::Volume(_) => None,
        })
    }

    pub(super) fn volumes_in(&self, group: &Group) -> impl Iterator<Item = (AttachmentId, &VolumeState)> + use<'_> {
        self.index.members(group).filter_map(|subject| match subject {
            Subject::Volume(uid) => Some((uid, self.volumes.get(&uid)?)),
            Subject::Allocation(_) => None,
        })
    }

    pub(super) fn clear_from_backlog(&mut self, subject: Subject) {
        if self.backlog.remove(&subject) {
            self.woken.extend(std::mem::take(&mut self.behind_backlog).into_iter().map(Subject::Allocation));
        }
    }
}
