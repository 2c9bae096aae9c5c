//! The watchdog's lease, and stopping what a fence would let go on elsewhere when it runs out.
//!
//! A fence frees everything on the node, so every allocation that uses storage or runs to completion is guarded. Only
//! one that may start without a leader is not.

use std::time::Duration;

use super::allocation_state::AllocationState;
use super::entry::{Entry, Lease};
use super::node_state::{NodeState, OrdersReceived};
use super::volume_state::VolumeState;
use crate::api::{AllocationId, Promise, Reason, Span, Wait};

impl Lease {
    pub fn promise(&self) -> Option<Promise> {
        Some(Promise { lease: self.settings.lease, timeout: self.timeout? })
    }

    /// The device is fed until this time on the lease's clock.
    pub fn ends(&self) -> Duration {
        Duration::from_millis(self.ends_millis)
    }

    /// The last quarter is for stopping and unmounting.
    pub fn halts_at(&self) -> Duration {
        self.ends().saturating_sub(self.settings.lease.0 / 4)
    }

    /// A crashed agent has this long to come back, and the leader waits three times this beyond the lease.
    pub fn wanted_timeout(&self) -> Span {
        Span::seconds(self.settings.lease.0.as_secs() / 4)
    }

    /// How often the lease is renewed, and how long a task is given to stop once it has lapsed.
    pub fn beat(&self) -> Duration {
        self.settings.lease.0 / 8
    }
}

impl NodeState {
    pub fn lease(&self) -> Option<&Lease> {
        self.entry.lease.as_ref()
    }

    /// A promise must outlast a power cut. The end of a lease need not, since an earlier end is always safe.
    pub fn set_lease(&mut self, lease: Option<Lease>) {
        self.next.sync |= lease.as_ref().and_then(Lease::promise) != self.lease().and_then(Lease::promise);
        self.entry.lease = lease;
        self.next.entries.push(Entry::Node(self.entry.clone()));
    }

    /// Stops the guarded tasks and unmounts their volumes. Returns whether that is news.
    pub fn halt(&mut self) -> bool {
        let is_news = !std::mem::replace(&mut self.is_halted, true);
        if is_news {
            self.woken.extend(self.subjects());
        }
        is_news
    }

    /// Lets them start again, once the present link has said which volumes the node still has.
    pub fn end_halt(&mut self) {
        if self.is_halted && self.received == OrdersReceived::CompleteOrders {
            self.is_halted = false;
            self.woken.extend(self.subjects());
        }
    }

    pub fn is_halted(&self) -> bool {
        self.is_halted
    }

    /// Whether the allocation must stop when the lease lapses.
    pub fn is_bound_by_lease(&self, uid: AllocationId) -> bool {
        self.allocations.get(&uid).is_none_or(|state| self.is_guarded(uid, state))
    }

    fn is_guarded(&self, uid: AllocationId, state: &AllocationState) -> bool {
        let spec = &state.order.spec;
        (!spec.volumes.is_empty() || spec.work.is_some() || state.is_batch()) && !self.may_run_offline(uid, state)
    }

    pub(super) fn is_held_by_lease(&self, uid: AllocationId) -> bool {
        self.is_halted && self.is_bound_by_lease(uid)
    }

    pub(super) fn lease_wait(&self, uid: AllocationId) -> Option<Wait> {
        let message = "the node could not renew its watchdog's lease, so it has stopped these tasks until it can";
        self.is_held_by_lease(uid).then(|| Wait::new(Reason::LeaseLapsed, message))
    }

    /// Whether the volume must come off the node altogether.
    pub(super) fn is_unmounted_by_lease(&self, volume: &VolumeState) -> bool {
        let mut claims = volume.order.iter().flat_map(|order| &order.claims);
        self.is_halted && claims.all(|claim| self.is_held_by_lease(claim.uid))
    }

    /// Whether nothing is left that a reset would have to end. It stays so for as long as the node is halted.
    pub fn needs_no_reset(&self) -> bool {
        let is_off = |volume: &VolumeState| match self.is_unmounted_by_lease(volume) {
            true => !volume.entry.owes_undo(),
            false => {
                volume.entry.targets.iter().all(|(uid, target)| !target.owes_undo() || !self.is_held_by_lease(*uid))
            }
        };
        self.is_halted
            && self.allocations.iter().all(|(uid, state)| !state.is_live() || !self.is_guarded(*uid, state))
            && self.volumes.values().all(is_off)
    }
}
