//! Orders that this release cannot read.
//!
//! Such an order may say anything, so the agent does not act on it. Nothing is stopped or unmounted, and nothing is
//! started or mounted under the previous order. The agent reports the reason to the leader.

use super::index::Subject;
use super::node_state::NodeState;
use crate::api::{
    AllocationId, AllocationPhase, AllocationReport, AttachmentId, Key, Reason, UnreadableOrder, VolumeReport, Wait,
};

pub(super) fn wait() -> Wait {
    let message = "the node's agent cannot read its order, and leaves things as they are; upgrade the agent";
    Wait::new(Reason::OrderUnreadable, message)
}

impl NodeState {
    /// Whether the leader has ordered the allocation or the journal has it, so that its tasks are not strays.
    pub fn knows_of(&self, allocation: AllocationId) -> bool {
        self.allocations.contains_key(&allocation) || self.unreadable.contains_key(&Subject::Allocation(allocation))
    }

    pub(super) fn hold_allocation(&mut self, order: UnreadableOrder<AllocationId>) {
        if let Some(state) = self.allocations.get_mut(&order.uid) {
            state.ordered = true;
            state.is_order_unreadable = true;
        }
        self.hold(Subject::Allocation(order.uid), order.key);
    }

    pub(super) fn hold_volume(&mut self, order: UnreadableOrder<AttachmentId>) {
        // Without an order a volume stays as it is, as it does after the agent's restart.
        if let Some(volume) = self.volumes.get_mut(&order.uid) {
            volume.order = None;
        }
        self.hold(Subject::Volume(order.uid), order.key);
    }

    fn hold(&mut self, subject: Subject, key: Key) {
        self.unreadable.insert(subject, key);
        self.unreported.insert(subject);
        self.touch(subject);
    }

    /// The subject's order has been withdrawn, or replaced by one that can be read.
    pub(super) fn end_hold(&mut self, subject: Subject) {
        if self.unreadable.remove(&subject).is_none() {
            return;
        }
        match subject {
            Subject::Allocation(uid) => {
                if let Some(state) = self.allocations.get_mut(&uid) {
                    state.is_order_unreadable = false;
                }
            }
            Subject::Volume(uid) => {
                if let Some(volume) = self.volumes.get_mut(&uid) {
                    volume.outbox.supersede(VolumeReport::default());
                }
            }
        }
    }

    /// Builds the report for an allocation for which the node has never had a readable order.
    pub(super) fn report_of_unread_allocation(&self, uid: AllocationId) -> Option<AllocationReport> {
        Some(AllocationReport {
            pause: None,
            uid,
            key: self.unreadable.get(&Subject::Allocation(uid))?.clone(),
            phase: AllocationPhase::Pending,
            waiting: Some(Box::new(wait())),
            tasks: Default::default(),
            plugin: None,
            prepared: false,
            mount_refused: false,
        })
    }

    pub(super) fn report_of_unread_volume(&self, uid: AttachmentId) -> Option<VolumeReport> {
        let key = self.unreadable.get(&Subject::Volume(uid))?.clone();
        Some(VolumeReport { uid, key, waiting: Some(Box::new(wait())), ..VolumeReport::default() })
    }
}
