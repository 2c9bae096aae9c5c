//! Decides which allocations may use an attachment on this node, and when it is given up or forgotten.

use std::time::Duration;

use super::allocation_state::AllocationState;
use super::entry::{Entry, Landing, MountPoint, MountState};
use super::index::{Group, Subject};
use super::mount_check::MountCheck;
use super::mount_step::MountStep;
use super::node_state::NodeState;
use super::task::TrackedTask;
use super::volume_state::VolumeState;
use crate::api::{AllocationId, AttachmentId, Key, Kind, Reason, Ref, Timestamp, Wait};

/// How long other work waits for a withdrawn volume whose undo does not succeed.
const PATIENCE: Duration = Duration::from_secs(120);

impl NodeState {
    /// The attachment that gives the allocation this volume.
    pub(super) fn granted(&self, allocation: AllocationId, volume: &Key) -> Result<AttachmentId, Wait> {
        let wait = |message, record| Err(Wait::new(Reason::WaitingForAttachment, message).on(record));
        let name = &volume.name;
        let group = Group::Volume(volume.clone());
        match self.volumes_in(&group).find(|(_, state)| state.claim(allocation).is_some()) {
            Some((uid, state)) if state.is_attached() => Ok(uid),
            Some((_, state)) => {
                wait(format!("waiting for volume/{name} to be attached"), Ref::new(Kind::Attachment, &state.entry.key))
            }
            None => wait(format!("waiting to be granted volume/{name}"), Ref::new(Kind::Volume, volume)),
        }
    }

    pub(super) fn check_mounted(
        &self,
        attachment: AttachmentId,
        allocation: AllocationId,
        now: Timestamp,
    ) -> Result<(), Wait> {
        let Some(VolumeState { entry, faults, .. }) = self.volumes.get(&attachment) else { return Ok(()) };
        if let Some((MountCheck::Dead(_) | MountCheck::Gone | MountCheck::Hung, fault)) = faults.get(&allocation) {
            return Err(fault.clone());
        }
        let target = entry.targets.get(&allocation).copied().unwrap_or_default();
        let step = match entry.remount {
            false if target.is_mounted() && !self.may_have_died(entry) => return Ok(()),
            true if target.owes_undo() => MountStep::Unpublish(allocation),
            true => MountStep::Unstage,
            false if entry.stage.state == MountState::Unsure => MountStep::Stage,
            false => MountStep::Publish(allocation),
        };
        Err(self.why_not(attachment, step, now))
    }

    pub(super) fn publish_again(&mut self, uid: AttachmentId, allocation: AllocationId) {
        let target = self.volumes.get_mut(&uid).and_then(|volume| volume.entry.targets.get_mut(&allocation));
        target.filter(|target| target.is_mounted()).into_iter().for_each(|target| target.state = MountState::Unsure);
        self.touch(Subject::Volume(uid));
    }

    fn published_for(&self, uid: AllocationId, state: &AllocationState) -> Vec<(AttachmentId, &VolumeState)> {
        let attachments = self.volumes_of(state).into_iter();
        attachments.filter(|(_, volume)| volume.entry.targets.get(&uid).is_some_and(MountPoint::owes_undo)).collect()
    }

    /// Returns an attachment that must be unpublished before the allocation can finish.
    pub(super) fn still_published(&self, uid: AllocationId, state: &AllocationState) -> Option<AttachmentId> {
        self.published_for(uid, state).into_iter().find(|(_, volume)| !volume.lapsed).map(|(uid, _)| uid)
    }

    /// Whether the allocation has a mount that must be unpublished, so that its tasks must stop.
    pub(super) fn has_lost_a_volume(&self, uid: AllocationId, state: &AllocationState) -> bool {
        self.published_for(uid, state).iter().any(|(_, volume)| volume.is_taken_from(uid))
    }

    pub(super) fn is_in_use_by(&self, allocation: AllocationId) -> bool {
        self.allocations
            .get(&allocation)
            .is_some_and(|state| state.is_live() || self.has_live_borrower(allocation, state))
    }

    pub(super) fn is_in_use(&self, volume: &VolumeState) -> bool {
        volume.entry.targets.iter().any(|(allocation, target)| target.owes_undo() && self.is_in_use_by(*allocation))
    }

    /// Whether the volume stays mounted for a task whose record cannot be read.
    pub(super) fn is_held_by_unreadable_task(&self, volume: &VolumeState) -> bool {
        let mut allocations = volume.entry.targets.keys().filter_map(|allocation| self.allocations.get(allocation));
        allocations.any(AllocationState::has_unreadable_task)
    }

    pub(super) fn plan_volume(&mut self, uid: AttachmentId, now: Timestamp) {
        let subject = Subject::Volume(uid);
        if self.volumes.get(&uid).is_some_and(|volume| volume.calling.is_none()) {
            self.settle(uid, now);
            self.consider_remount(uid);
            self.consider_giving_up(uid, now);
            if !self.paused {
                self.make_next_call(uid, now);
            }
        }
        let Some(volume) = self.volumes.get_mut(&uid) else { return };
        if volume.entry != volume.journalled {
            self.next.sync |= volume.entry.must_outlast(&volume.journalled);
            self.next.entries.push(Entry::Volume(uid, volume.entry.clone().into()));
            volume.journalled = volume.entry.clone();
        }
        let is_idle = volume.calling.is_none() && volume.entry.points().all(|point| *point == MountPoint::default());
        if volume.entry.withdrawn && is_idle {
            return self.forget_volume(uid);
        }
        // A volume that cannot be unmounted leaves the backlog, so that it holds up only attachments of the same disk.
        let is_settling = volume.calling.is_none() && volume.entry.points().any(|point| point.landing.is_some());
        if !volume.holds_on() || volume.undo_has_failed() || is_settling || !volume.entry.withdrawn {
            self.clear_from_backlog(subject);
        }
        if let Some(stale_at) = self.volumes.get(&uid).and_then(VolumeState::stale_at) {
            self.timers.reached(subject, stale_at, now);
        }
        self.consider_volume_report(uid, now);
    }

    /// Forgets landing windows that have passed, and the setup of a volume that is completely unmounted.
    fn settle(&mut self, uid: AttachmentId, now: Timestamp) {
        let Some(volume) = self.volumes.get_mut(&uid) else { return };
        let entry = &mut volume.entry;
        let mut changed = false;
        let is_off = !entry.owes_undo();
        for point in entry.points_mut() {
            let has_passed = |landing: &mut Landing| self.timers.reached(Subject::Volume(uid), landing.until, now);
            changed |= point.landing.take_if(has_passed).is_some();
            if is_off {
                point.forget();
            }
        }
        entry.targets.retain(|_, target| *target != MountPoint::default());
        volume.faults.retain(|allocation, _| entry.targets.get(allocation).is_some_and(MountPoint::owes_undo));
        if is_off && entry.setup.take().is_some() {
            entry.remount = false;
            volume.mount_flags = None;
            volume.context = None;
            volume.abnormal = None;
            volume.measure_error = None;
            volume.measure_at = None;
            changed = true;
            volume.retries.clear();
        }
        if changed {
            self.touch(Subject::Volume(uid));
        }
    }

    fn consider_remount(&mut self, uid: AttachmentId) {
        let Some(volume) = self.volumes.get(&uid).filter(|volume| volume.holds_on() && !volume.entry.remount) else {
            return;
        };
        let is_plugin_leaving = self.goes_with_leaving_plugin(&volume.entry);
        let can_mount = self.instance(&volume.entry.spec.plugin).is_some_and(|instance| !instance.retiring);
        let order = volume.order.as_ref().filter(|_| can_mount);
        let has_new_flags =
            order.zip(volume.mount_flags.as_ref()).is_some_and(|(order, flags)| *flags != order.mount_flags);
        let has_new_context = order.is_some() && volume.has_new_context();
        // All of a volume's mounts share one stage, so new settings wait until no allocation uses the old ones.
        let mut targets = volume.entry.targets.iter();
        let is_unused = !targets.any(|(allocation, target)| target.is_mounted() || self.is_running(*allocation));
        let has_died = order.is_some() && (volume.has_dead_mount() || self.may_have_died(&volume.entry));
        if is_plugin_leaving || has_died || (has_new_flags || has_new_context) && is_unused {
            self.volumes.entry(uid).and_modify(|volume| {
                volume.entry.remount = true;
                // The new flags may ask for a read-only mount.
                volume.entry.was_writable &= !has_new_flags;
            });
            self.touch(Subject::Volume(uid));
        }
    }

    /// Whether the volume is to be staged afresh, now that `leaver` has been unpublished. An operator who restarts a job
    /// or deletes an allocation may know of a fault that no check finds, so only an update keeps the stage.
    pub(super) fn needs_fresh_stage(&self, volume: &VolumeState, leaver: AllocationId) -> bool {
        if !volume.faults.is_empty() || volume.has_new_context() {
            return true;
        }
        let is_shared = volume.entry.targets.iter().any(|(other, target)| *other != leaver && target.owes_undo());
        let Some(old) = self.order(leaver).map(|order| &order.spec).filter(|_| !is_shared) else { return false };
        let mut others = self.allocations_in(&Group::Volume(volume.volume_key()));
        let is_update =
            others.any(|(_, new)| !new.stopping && new.order.spec.job == old.job && new.order.spec.tasks != old.tasks);
        !is_update || volume.abnormal.is_some()
    }

    fn is_running(&self, allocation: AllocationId) -> bool {
        self.allocations.get(&allocation).is_some_and(|state| state.tasks.iter().any(TrackedTask::is_running))
    }

    fn consider_giving_up(&mut self, uid: AttachmentId, now: Timestamp) {
        let Some(volume) = self.volumes.get(&uid) else { return };
        let entry = &volume.entry;
        let is_orphan = (entry.withdrawn || entry.spec.abandoned) && entry.owes_undo() && !self.is_in_use(volume);
        let is_stuck = volume.undo_has_failed() || self.instance(&entry.spec.plugin).is_none();

        let Some(volume) = self.volumes.get_mut(&uid) else { return };
        volume.orphaned_at = is_orphan.then(|| volume.orphaned_at.unwrap_or(now));
        let Some(since) = volume.orphaned_at else {
            volume.lapsed = false;
            return;
        };
        if is_stuck && volume.entry.spec.abandoned {
            self.write_off(uid);
        } else if is_stuck && !volume.lapsed && self.timers.reached(Subject::Volume(uid), since + PATIENCE, now) {
            volume.lapsed = true;
            self.touch(Subject::Volume(uid));
        }
    }

    /// Treats the volume as unmounted, although the plugin has not confirmed that.
    pub(super) fn write_off(&mut self, uid: AttachmentId) {
        let Some(volume) = self.volumes.get_mut(&uid) else { return };
        for point in volume.entry.points_mut() {
            point.forget();
        }
        self.touch(Subject::Volume(uid));
    }
}
