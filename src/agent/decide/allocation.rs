//! Decides what an allocation does next: pull, wait, start, watch, stop, finish or be forgotten.

use std::collections::BTreeMap;

use super::action::Action;
use super::allocation_state::AllocationState;
use super::entry::Entry;
use super::index::Subject;
use super::mount_step::MountStep;
use super::node_state::NodeState;
use super::plugin_state::PluginState;
use super::task::{Doing, Note, Run, TaskNews, TaskRef};
use super::task_actions::Aim;
use super::volume_state::VolumeState;
use super::{index, unreadable};
use crate::api::{
    AllocationId, AllocationOrder, AllocationPhase, AttachmentId, Key, Kind, Name, Reason, Ref, Timestamp, VolumeUse,
    Wait,
};

impl NodeState {
    pub fn observe_task(&mut self, task: TaskRef, news: TaskNews, now: Timestamp) {
        let uid = task.allocation;
        let Some(state) = self.allocations.get_mut(&uid) else { return };
        let batch = state.is_batch();
        let (Some(spec), Some(own)) = (state.order.spec.tasks.get(task.index), state.tasks.get_mut(task.index)) else {
            return;
        };
        let is_answer = matches!(
            news,
            TaskNews::Found(_)
                | TaskNews::Pulled
                | TaskNews::Removed
                | TaskNews::Failed(_)
                | TaskNews::Unreadable(_)
                | TaskNews::Unmounted(..)
        );
        let is_cancelled = is_answer && own.doing.is_none_or(|doing| news == TaskNews::Pulled && doing != Doing::Pull);
        if is_cancelled || task.run != own.run_number && !(is_answer && own.doing == Some(Doing::Stop)) {
            return;
        }
        if let TaskNews::Plugin(health) = news {
            self.observe_health(uid, health, now);
        } else {
            let lost = if let TaskNews::Unmounted(attachment, _) = news { Some(attachment) } else { None };
            let note = own.observe(spec, batch, news, now);
            if own.is_unreadable() {
                self.woken.extend(self.behind_backlog.iter().copied().map(Subject::Allocation));
            }
            if spec.csi_plugin.is_some() && !own.is_watched() {
                state.plugin = PluginState { fingerprint: state.plugin.fingerprint.take(), ..PluginState::default() };
            }
            self.note(uid, note);
            if let Some(attachment) = lost {
                self.publish_again(attachment, uid);
            }
        }
        self.touch(Subject::Allocation(uid));
    }

    /// Whether the journal knows of a run of the task.
    pub fn has_started(&self, task: TaskRef) -> bool {
        let task = self.allocations.get(&task.allocation).and_then(|state| state.tasks.get(task.index));
        task.is_some_and(|task| task.entry.status.started_at.is_some())
    }

    pub(super) fn note(&mut self, uid: AllocationId, note: Option<Note>) {
        if let (Some((r#type, reason, message)), Some(state)) = (note, self.allocations.get(&uid))
            && !state.withdrawn
        {
            self.next.actions.push(Action::Event { allocation: state.order.key.clone(), r#type, reason, message });
        }
    }

    pub(super) fn plan_allocation(&mut self, uid: AllocationId, now: Timestamp) {
        let subject = Subject::Allocation(uid);
        self.consider_lingering(uid, now);
        self.advance(uid);
        self.plan_pause(uid, now);
        let Some(state) = self.allocations.get(&uid) else { return };
        let (aim, obstacle) = self.aim(uid, state, now);
        if obstacle.is_some() && !self.backlog.is_empty() {
            self.behind_backlog.insert(uid);
        }
        for index in 0..state.tasks.len() {
            self.plan_task(uid, index, &aim, now);
        }

        let Some(state) = self.allocations.get(&uid) else { return };
        let ailment = self.ailment(uid, state);
        let mount_refused = self.is_mount_refused(uid, state);
        let progress = state.progress();
        let has_exited = !state.is_live() && progress != state.journalled;
        if ailment != state.ailment || has_exited {
            // A plugin instance that is to stop waits for the tasks on its mounts, but not for one that is blocked.
            let volumes: Vec<_> = self.volumes_of(state).into_iter().map(|(volume, _)| volume).collect();
            volumes.into_iter().for_each(|volume| self.touch(Subject::Volume(volume)));
        }
        let Some(state) = self.allocations.get_mut(&uid) else { return };
        state.obstacle = obstacle;
        state.ailment = ailment;
        state.mount_refused = mount_refused;
        if progress != state.journalled {
            self.next.sync |= progress.finished != state.journalled.finished;
            self.next.entries.push(Entry::Progress(uid, progress.clone()));
            state.journalled = progress;
        }
        let is_gone = matches!(aim, Aim::Remove) && state.tasks.iter().all(|task| task.run == Run::Removed);
        if !state.is_live() {
            self.clear_from_backlog(subject);
        }
        if is_gone { self.forget_allocation(uid) } else { self.consider_report(uid, now) }
    }

    /// Moves the allocation to stopping, and then to finished. Neither change is ever reversed.
    fn advance(&mut self, uid: AllocationId) {
        let Some(state) = self.allocations.get(&uid).filter(|state| state.finished.is_none()) else { return };
        let stopping = state.stopping
            || state.batch_success().is_some()
            || self.has_lost_its_lender(state)
            || state.is_dismissed() && !self.is_needed(uid, state);
        let is_over = stopping && !state.is_live() && self.still_published(uid, state).is_none();
        let has_failed = state.is_batch() && state.batch_success() != Some(true);
        let finished = is_over.then_some(if has_failed { AllocationPhase::Failed } else { AllocationPhase::Succeeded });
        if stopping != state.stopping || is_over {
            if let Some(state) = self.allocations.get_mut(&uid) {
                state.stopping = stopping;
                state.finished = finished;
            }
            self.touch(Subject::Allocation(uid));
        }
    }

    fn aim(&self, uid: AllocationId, state: &AllocationState, now: Timestamp) -> (Aim, Option<Wait>) {
        if state.finished.is_some() && state.withdrawn {
            return (Aim::Remove, None);
        }
        // A task that is paused may not be able to exit.
        if state.is_paused() && state.is_live() {
            return (Aim::Hold, None);
        }
        // A plugin instance that mounts another plugin's volumes is stopped with the ordinary allocations.
        let is_kept = self.keeps_plugins && state.order.spec.plugin().is_some() && state.order.spec.volumes.is_empty();
        if state.stopping || self.winding_down && !is_kept && !self.is_needed(uid, state) {
            let published = self.still_published(uid, state).filter(|_| !state.is_live());
            return (Aim::Halt, published.map(|volume| self.why_not(volume, MountStep::Unpublish(uid), now)));
        }
        if let Some(wait) = self.lease_wait(uid) {
            return (Aim::Halt, Some(wait));
        }
        match self.check_may_start(uid, state, now) {
            Ok(attachments) => (Aim::Run(attachments), None),
            Err(wait) if self.has_lost_a_volume(uid, state) => (Aim::Halt, Some(wait)),
            Err(wait) => (Aim::Hold, Some(wait)),
        }
    }

    /// Returns the attachment behind each volume if the tasks may start, and otherwise what they wait for.
    fn check_may_start(
        &self,
        uid: AllocationId,
        state: &AllocationState,
        now: Timestamp,
    ) -> Result<BTreeMap<Name, AttachmentId>, Wait> {
        if state.is_order_unreadable {
            return Err(unreadable::wait());
        }
        let order = &state.order;
        let mut attachments = BTreeMap::new();
        for used in &order.spec.volumes {
            attachments.insert(used.name.clone(), self.granted(uid, &order.key.sibling(&used.name))?);
        }
        for attachment in attachments.values() {
            self.check_mounted(*attachment, uid, now)?;
        }
        if let Some(borrowed) = order.spec.borrowed() {
            attachments.insert(borrowed.volume.clone(), self.lent(&order.key, borrowed, now)?);
        }
        let wait_for = |record: Ref, what: &str| {
            Err(Wait::new(Reason::WaitingForPredecessor, format!("waiting for {record} {what}")).on(record))
        };
        let predecessor = index::exclusive(order)
            .iter()
            .find_map(|group| self.allocations_in(group).find(|(peer, other)| *peer != uid && other.is_live()));
        if let Some((_, predecessor)) = predecessor {
            return wait_for(Ref::new(Kind::Allocation, &predecessor.order.key), "to exit");
        }
        let backlog = self.backlog.iter().filter(|subject| !self.may_pass(order, **subject));
        for subject in backlog.filter(|_| !attachments.is_empty()) {
            match subject {
                Subject::Allocation(replaced) => {
                    if let Some(replaced) = self.order(*replaced).filter(|replaced| replaced.spec.plugin().is_none()) {
                        return wait_for(Ref::new(Kind::Allocation, &replaced.key), "to exit, as it was replaced");
                    }
                }
                Subject::Volume(old) => {
                    let is_of = |old: &VolumeState, used: &VolumeUse| used.plugin == old.entry.spec.plugin;
                    let old =
                        self.volumes.get(old).filter(|old| order.spec.volumes.iter().any(|used| is_of(old, used)));
                    if let Some(old) = old {
                        return wait_for(Ref::new(Kind::Volume, &old.volume_key()), "to come off this node");
                    }
                }
            }
        }
        Ok(attachments)
    }

    /// Whether `order` may start ahead of this backlog entry. A task whose record cannot be read may never be cleaned
    /// up, so it holds up only the allocations that use the same volumes.
    fn may_pass(&self, order: &AllocationOrder, in_backlog: Subject) -> bool {
        let is_needed = |volume: Key| order.spec.volumes.iter().any(|used| order.key.sibling(&used.name) == volume);
        match in_backlog {
            Subject::Allocation(uid) => self.allocations.get(&uid).is_some_and(|old| {
                let mut volumes = old.order.spec.volumes.iter().map(|used| old.order.key.sibling(&used.name));
                old.has_unreadable_task() && !volumes.any(is_needed)
            }),
            Subject::Volume(uid) => {
                let old = self.volumes.get(&uid);
                old.is_some_and(|old| self.is_held_by_unreadable_task(old) && !is_needed(old.volume_key()))
            }
        }
    }
}
