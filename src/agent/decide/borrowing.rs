//! Workers that use the mount of another allocation. The lender comes first: when it stops or its volume is taken from
//! it, the worker is stopped, and the volume is unpublished only once both have exited.

use super::allocation_state::AllocationState;
use super::index::{Group, Subject, told_by_allocation};
use super::mount_check::MountCheck;
use super::node_state::NodeState;
use crate::api::{AllocationId, AttachmentId, Borrowed, Key, Timestamp, Wait};

impl NodeState {
    /// The attachment through which the lender has the volume mounted.
    pub(super) fn lent(&self, worker: &Key, borrowed: &Borrowed, now: Timestamp) -> Result<AttachmentId, Wait> {
        let attachment = self.granted(borrowed.from, &worker.sibling(&borrowed.volume))?;
        self.check_mounted(attachment, borrowed.from, now).map(|()| attachment)
    }

    /// Whether the allocation borrows a mount that is going away.
    pub(super) fn has_lost_its_lender(&self, state: &AllocationState) -> bool {
        let Some(borrowed) = state.order.spec.borrowed() else { return false };
        let lender = self.allocations.get(&borrowed.from).filter(|lender| !lender.stopping);
        lender.is_none_or(|lender| self.has_lost_a_volume(borrowed.from, lender))
    }

    /// A borrower keeps all of its lender's volumes mounted, and not only the one that it uses.
    pub(super) fn told_by_lender_of(&self, subject: Subject) -> Vec<Group> {
        let Subject::Allocation(uid) = subject else { return Vec::new() };
        let lender = self.order(uid).and_then(|order| self.order(order.spec.borrowed()?.from));
        lender.map(told_by_allocation).unwrap_or_default()
    }

    /// What is wrong with the mount that the allocation borrows.
    pub(super) fn borrowed_fault(&self, state: &AllocationState) -> Option<&(MountCheck, Wait)> {
        let borrowed = state.order.spec.borrowed()?;
        let mut attachments = self.volumes_in(&Group::Volume(state.order.key.sibling(&borrowed.volume)));
        attachments.find_map(|(_, volume)| volume.faults.get(&borrowed.from))
    }

    pub(super) fn has_live_borrower(&self, uid: AllocationId, lender: &AllocationState) -> bool {
        lender.order.spec.volumes.iter().any(|used| {
            let mut users = self.allocations_in(&Group::Volume(lender.order.key.sibling(&used.name)));
            users.any(|(_, user)| user.order.spec.borrowed().is_some_and(|it| it.from == uid) && user.is_live())
        })
    }
}
