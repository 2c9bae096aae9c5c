//! Applies the leader's orders to the node's state.

use std::collections::{BTreeMap, BTreeSet};

use super::action::Action;
use super::allocation_state::AllocationState;
use super::entry::{Entry, MountPoint, VolumeEntry, order_entry};
use super::index;
use super::index::Subject;
use super::node_state::{NodeState, OrdersReceived};
use super::task::TrackedTask;
use super::volume_state::VolumeState;
use crate::api::{AllocationId, AllocationOrder, AttachmentId, Orders, Term, UnreadableOrder, VolumeOrder};

impl NodeState {
    /// Notes that a link has opened. Returns false if its leader has an older term than one seen
    /// before, and so must not be obeyed.
    pub fn welcome(&mut self, term: Term) -> bool {
        if term < self.entry.term {
            return false;
        }
        if term > self.entry.term {
            self.entry.term = term;
            self.next.entries.push(Entry::Node(self.entry.clone()));
            self.next.sync = true;
        }
        self.received = OrdersReceived::Nothing;
        true
    }

    /// Whether every allocation stays known until further orders come. Only one that is withdrawn is ever forgotten.
    pub fn keeps_specs(&self) -> bool {
        self.allocations.values().all(|state| !state.withdrawn)
    }

    /// Applies everything in the orders except the endpoints, which are for the name server.
    pub fn obey(&mut self, orders: Orders) {
        if self.winding_down {
            return;
        }
        // A leader that is recovering drops reports about records that it does not have yet, so all are sent again.
        if self.received == OrdersReceived::Nothing || orders.complete {
            self.received = OrdersReceived::SomeOrders;
            self.report_all_again();
        }
        if let Some(labels) = orders.labels.filter(|labels| *labels != self.entry.labels) {
            self.entry.labels = labels;
            self.next.entries.push(Entry::Node(self.entry.clone()));
        }
        let mut allocations = orders.allocations;
        // An allocation's key and spec never change.
        let bare = |known: &AllocationOrder| Some(AllocationOrder::bare(known.key.clone(), known.spec.clone()));
        allocations.extend(orders.bare.iter().filter_map(|uid| Some((*uid, bare(self.order(*uid)?)))));
        let mut volumes = orders.volumes;
        if orders.complete {
            withdraw_the_rest(&mut allocations, &orders.unreadable_allocations, &self.allocations);
            withdraw_the_rest(&mut volumes, &orders.unreadable_volumes, &self.volumes);
            self.unreadable.retain(|subject, _| match subject {
                Subject::Allocation(uid) => allocations.iter().any(|(listed, _)| listed == uid),
                Subject::Volume(uid) => volumes.iter().any(|(listed, _)| listed == uid),
            });
            self.note_backlog(&allocations, &volumes);
            self.heard = true;
            self.received = OrdersReceived::CompleteOrders;
            self.woken.extend(self.subjects());
        }
        if orders.complete_without_storage {
            let mut free_of_storage: BTreeMap<_, _> =
                self.allocations.iter().map(|(uid, state)| (*uid, state)).collect();
            free_of_storage.retain(|_, state| state.order.spec.is_free_of_storage());
            withdraw_the_rest(&mut allocations, &orders.unreadable_allocations, &free_of_storage);
        }
        for (uid, order) in allocations {
            self.order_allocation(uid, order);
            self.end_hold(Subject::Allocation(uid));
        }
        for order in orders.unreadable_allocations {
            self.hold_allocation(order);
        }
        for order in orders.unreadable_volumes {
            self.hold_volume(order);
        }
        // Before the orders are complete, the leader's records may come from a backup, whose claims do not show which
        // allocation has a volume now.
        if self.received == OrdersReceived::CompleteOrders {
            for (uid, order) in volumes {
                self.order_volume(uid, order);
                self.end_hold(Subject::Volume(uid));
            }
        }
        // These orders may have added volumes that an earlier process reported on, and could not write to its journal.
        if orders.complete {
            self.report_volumes_again();
        }
    }

    fn note_backlog(
        &mut self,
        allocations: &[(AllocationId, Option<AllocationOrder>)],
        volumes: &[(AttachmentId, Option<VolumeOrder>)],
    ) {
        for (uid, order) in allocations {
            let uses_volumes = |state: &AllocationState| !state.order.spec.volumes.is_empty() && !state.stopping;
            if order.as_ref().is_none_or(|order| order.stop) && self.allocations.get(uid).is_some_and(uses_volumes) {
                self.backlog.insert(Subject::Allocation(*uid));
            }
        }
        for (uid, order) in volumes {
            if order.is_none() && self.volumes.contains_key(uid) {
                self.backlog.insert(Subject::Volume(*uid));
            }
        }
    }

    fn order_allocation(&mut self, uid: AllocationId, order: Option<AllocationOrder>) {
        let is_ordered = order.is_some();
        if let Some(order) = order.filter(|order| self.order(uid) != Some(order)) {
            self.admit_allocation(uid, order);
        }
        if let Some(state) = self.allocations.get_mut(&uid) {
            state.ordered = is_ordered;
            state.withdrawn = !is_ordered;
            self.touch(Subject::Allocation(uid));
        }
    }

    pub(super) fn admit_allocation(&mut self, uid: AllocationId, order: AllocationOrder) {
        self.woken.insert(Subject::Allocation(uid));
        let Some(state) = self.allocations.get_mut(&uid) else {
            self.index.join(Subject::Allocation(uid), index::joined_by_allocation(&order));
            self.next.entries.push(order_entry(uid, &order));
            self.has_unsynced_order = true;
            self.allocations.insert(uid, AllocationState::new(order));
            return;
        };
        // The first spec is kept, because its tasks may be running. An order to stop is never reversed.
        let order = AllocationOrder { spec: state.order.spec.clone(), stop: order.stop || state.order.stop, ..order };
        let old = std::mem::replace(&mut state.order, order);
        state.tasks.iter_mut().for_each(TrackedTask::end_backoff);
        let entry = order_entry(uid, &state.order);
        if entry != order_entry(uid, &old) {
            self.next.entries.push(entry);
        }
        if state.order.plugin != old.plugin {
            self.next.actions.push(Action::Retune(uid));
            self.end_backoffs_for(uid);
        }
    }

    pub(super) fn forget_allocation(&mut self, uid: AllocationId) {
        self.touch(Subject::Allocation(uid));
        if let Some(state) = self.allocations.remove(&uid) {
            self.index.leave(Subject::Allocation(uid), index::joined_by_allocation(&state.order));
            self.next.entries.push(Entry::ForgetAllocation(uid));
        }
    }

    fn order_volume(&mut self, uid: AttachmentId, order: Option<VolumeOrder>) {
        if let Some(order) = order.as_ref().filter(|_| !self.volumes.contains_key(&uid)) {
            let entry = VolumeEntry {
                key: order.key.clone(),
                spec: order.spec.clone(),
                withdrawn: false,
                remount: false,
                was_writable: false,
                setup: None,
                stage: MountPoint::default(),
                targets: BTreeMap::new(),
            };
            self.next.entries.push(Entry::Volume(uid, entry.clone().into()));
            self.admit_volume(uid, entry);
        }
        let Some(volume) = self.volumes.get_mut(&uid) else { return };
        volume.entry.withdrawn = order.is_none();
        volume.entry.spec.abandoned |= order.as_ref().is_some_and(|order| order.spec.abandoned);
        if volume.order != order {
            volume.order = order;
            volume.end_backoffs();
        }
        self.touch(Subject::Volume(uid));
    }

    pub(super) fn admit_volume(&mut self, uid: AttachmentId, entry: VolumeEntry) {
        self.index.join(Subject::Volume(uid), index::joined_by_volume(&entry));
        self.volumes.insert(uid, VolumeState::new(entry));
        self.woken.insert(Subject::Volume(uid));
    }

    pub(super) fn forget_volume(&mut self, uid: AttachmentId) {
        self.touch(Subject::Volume(uid));
        self.clear_from_backlog(Subject::Volume(uid));
        if let Some(volume) = self.volumes.remove(&uid) {
            self.index.leave(Subject::Volume(uid), index::joined_by_volume(&volume.entry));
            self.next.entries.push(Entry::ForgetVolume(uid));
        }
    }
}

/// Complete orders withdraw whatever the node holds and they do not name.
fn withdraw_the_rest<Id: Copy + Ord, Order, State>(
    orders: &mut Vec<(Id, Option<Order>)>,
    unreadable: &[UnreadableOrder<Id>],
    held: &BTreeMap<Id, State>,
) {
    let mut listed: BTreeSet<_> = orders.iter().map(|(uid, _)| *uid).collect();
    listed.extend(unreadable.iter().map(|order| order.uid));
    orders.extend(held.keys().filter(|uid| !listed.contains(uid)).map(|uid| (*uid, None)));
}
