//! What the node tells the leader, and when.

use std::time::Duration;

use super::allocation_state::AllocationState;
use super::index::Subject;
use super::mount_step::MountStep;
use super::node_state::{NodeState, OrdersReceived};
use super::outbox::Outbox;
use super::task::{CUT_SHORT, Doing, Fault, TrackedTask};
use super::unreadable;
use super::volume_state::VolumeState;
use crate::api::{
    AllocationId, AllocationPhase, AllocationReport, AttachmentId, AttachmentPhase, Kind, PluginHealth, Reason, Ref,
    Task, TaskState, Timestamp, Up, VolumeReport, Wait,
};

/// A wait that is usually over in moments is reported only if it lasts this long. Each report costs a store write.
const FLEETING: Duration = Duration::from_millis(50);
/// Keeps a message far below the link's limit.
const MAX_REPORTS: usize = 256;

impl NodeState {
    pub fn has_reports(&self) -> bool {
        self.received != OrdersReceived::Nothing && !self.winding_down && !self.unreported.is_empty()
    }

    /// Takes a batch of the reports that have changed. A report that an allocation has finished or a volume is
    /// unmounted must stay true, so it is left out unless the journal holds every plan so far.
    pub fn take_reports(&mut self, is_journalled: bool, now: Timestamp) -> Option<Up> {
        let mut allocations = Vec::new();
        let mut volumes = Vec::new();
        while self.has_reports() && allocations.len() + volumes.len() < MAX_REPORTS {
            match self.unreported.pop_first()? {
                Subject::Allocation(uid) => {
                    let Some(state) = self.allocations.get_mut(&uid) else {
                        allocations.extend(self.report_of_unread_allocation(uid));
                        continue;
                    };
                    let report = state.report(uid).filter(|report| is_journalled || !report.phase.is_finished());
                    allocations.extend(report.and_then(|report| state.outbox.pass(report)));
                }
                Subject::Volume(uid) => {
                    volumes.extend(self.report_of_unread_volume(uid));
                    let report = self.volume_report(uid, now).filter(|report| is_journalled || !report.unmounted);
                    volumes.extend(report.and_then(|report| self.volumes.get_mut(&uid)?.outbox.pass(report)));
                }
            }
        }
        (!allocations.is_empty() || !volumes.is_empty()).then_some(Up::Reports { allocations, volumes })
    }

    /// Takes a batch of the only reports that a wind-down sends: that an allocation has stopped, so that no record shows
    /// it as ready, or that it has finished, so that a Batch run that was cut short is not run again elsewhere.
    pub fn take_wind_down_reports(&mut self, is_journalled: bool) -> Option<Up> {
        let ended = self.allocations.iter_mut().filter(|(_, state)| !state.is_live());
        let reports = ended.filter_map(|(uid, state)| {
            let mut report = state.report(*uid)?;
            if !state.stopping {
                let message = "the node has been shut down";
                report.phase = AllocationPhase::Pending;
                report.waiting = Some(Wait::new(Reason::WaitingForAgent, message).into());
                report.tasks.iter_mut().for_each(|task| task.state = TaskState::Waiting);
                report.plugin.iter_mut().for_each(|plugin| plugin.message = message.into());
            } else if report.phase.is_finished() && !is_journalled {
                return None;
            }
            state.outbox.pass(report)
        });
        let allocations: Vec<_> = reports.take(MAX_REPORTS).collect();
        (!allocations.is_empty()).then_some(Up::Reports { allocations, volumes: Vec::new() })
    }

    pub fn report_all_again(&mut self) {
        self.allocations.values_mut().for_each(|state| state.outbox = Outbox::default());
        self.unreported.extend(self.subjects());
        self.report_volumes_again();
    }

    /// The leader may know of a fault that has ended since, so even an empty report is sent.
    pub(super) fn report_volumes_again(&mut self) {
        for (uid, volume) in &mut self.volumes {
            volume.outbox = Outbox::default();
            volume.outbox.supersede(VolumeReport::default());
            self.unreported.insert(Subject::Volume(*uid));
        }
    }

    pub(super) fn consider_report(&mut self, uid: AllocationId, now: Timestamp) {
        use Reason::{Mounting, PullingImage, Starting, Stopping, WaitingForAttachment};
        let subject = Subject::Allocation(uid);
        let Some(state) = self.allocations.get_mut(&uid) else { return };
        let Some(report) = state.report(uid).filter(|report| state.outbox.sent.as_ref() != Some(report)) else {
            state.outbox.held_until = None;
            return;
        };
        let is_fleeting = report.plugin.is_none()
            && report.waiting.is_some_and(|wait| {
                matches!(wait.reason, WaitingForAttachment | Mounting | PullingImage | Starting | Stopping)
            });
        if !is_fleeting || self.timers.reached(subject, *state.outbox.held_until.get_or_insert(now + FLEETING), now) {
            self.unreported.insert(subject);
        }
    }

    pub(super) fn consider_volume_report(&mut self, uid: AttachmentId, now: Timestamp) {
        let subject = Subject::Volume(uid);
        let report = self.volume_report(uid, now);
        let Some(VolumeState { outbox, .. }) = self.volumes.get_mut(&uid) else { return };
        let Some(report) = report.filter(|report| outbox.sent.as_ref() != Some(report)) else { return };
        let is_fleeting = report.waiting.is_some_and(|wait| wait.reason == Reason::Mounting);
        if !is_fleeting || self.timers.reached(subject, *outbox.held_until.get_or_insert(now + FLEETING), now) {
            self.unreported.insert(subject);
        }
    }

    fn volume_report(&self, uid: AttachmentId, now: Timestamp) -> Option<VolumeReport> {
        let volume = self.volumes.get(&uid)?;
        let order = volume.order.as_ref()?;
        let is_detaching = order.phase == AttachmentPhase::Detaching && !volume.entry.spec.abandoned;
        let waiting = match self
            .wanted_steps(volume)
            .into_iter()
            .find(|step| is_detaching || matches!(step, MountStep::Grow(..)))
        {
            Some(step) => {
                Some(self.why_not(uid, step, now)).filter(|wait| is_detaching || wait.reason != Reason::Mounting)
            }
            None if is_detaching => {
                volume.entry.targets.keys().find(|allocation| self.is_in_use_by(**allocation)).and_then(|allocation| {
                    let allocation = Ref::new(Kind::Allocation, &self.order(*allocation)?.key);
                    Some(Wait::new(Reason::Stopping, format!("waiting for {allocation} to exit")).on(allocation))
                })
            }
            None => None,
        };
        let nothing = VolumeReport { uid, key: order.key.clone(), ..VolumeReport::default() };
        let unmounted = is_detaching && !volume.entry.owes_undo();
        let report = VolumeReport {
            unmounted,
            abandoned: volume.entry.spec.abandoned,
            waiting: waiting.filter(|_| !unmounted).map(Box::new),
            grown_to: volume.grown_to,
            usage: volume.usage,
            mount_fault: volume.mount_fault().map(Box::new),
            warning: volume.warning(now).map(Box::new),
            ..nothing.clone()
        };
        (report != nothing || volume.outbox.sent.is_some()).then_some(report)
    }
}

impl AllocationState {
    /// Returns `None` while a restarted agent is still inspecting the tasks, so that the leader keeps the last report.
    fn report(&self, uid: AllocationId) -> Option<AllocationReport> {
        let is_unseen = |task: &TrackedTask| !task.is_known() && task.stuck.is_none() && task.trouble.is_none();
        let is_unprobed = self.plugin_task().is_some_and(|task| task.is_adopted()) && self.plugin.health.is_none();
        if !self.ordered || self.tasks.iter().any(is_unseen) || is_unprobed && !self.stopping {
            return None;
        }
        let waiting = self.verdict().err();
        let is_plugin = self.order.spec.plugin().is_some();
        let plugin = is_plugin.then(|| {
            let healthy = self.healthy_fingerprint().is_some();
            let message = waiting.as_ref().filter(|_| !healthy).map(|wait| wait.message.clone()).unwrap_or_default();
            Box::new(PluginHealth { healthy, message, fingerprint: self.plugin.fingerprint.clone() })
        });
        Some(AllocationReport {
            uid,
            key: self.order.key.clone(),
            phase: self.phase(),
            waiting: waiting.map(Box::new),
            tasks: self.tasks.iter().map(|task| task.entry.status.clone()).collect(),
            plugin,
            prepared: is_plugin && self.is_prepared(),
            mount_refused: self.mount_refused,
            pause: self.pause_report().map(Box::new),
        })
    }

    /// The tasks that have yet to start, or to start again.
    fn pending_tasks(&self) -> impl Iterator<Item = (&Task, &TrackedTask)> {
        self.each_task().filter(|(spec, task)| task.entry.succeeded.is_none() && (spec.init || !task.is_running()))
    }

    fn phase(&self) -> AllocationPhase {
        let is_queueing =
            |wait: &Wait| matches!(wait.reason, Reason::WaitingForAttachment | Reason::WaitingForPredecessor);
        match self.finished {
            Some(phase) => phase,
            None if self.stopping => AllocationPhase::Stopping,
            None if self.pending_tasks().next().is_none() => AllocationPhase::Running,
            None if self.obstacle.as_ref().is_some_and(is_queueing) && !self.is_live() => AllocationPhase::Pending,
            None => AllocationPhase::Starting,
        }
    }

    fn verdict(&self) -> Result<(), Wait> {
        let wait = |reason, message: String| Err(Wait::new(reason, message));
        if self.finished.is_some() {
            let mut troubles = self.tasks.iter().filter(|task| task.entry.succeeded == Some(false));
            let message = troubles.find_map(|task| {
                Some(match (task.entry.status.exit_code, task.entry.status.oom_killed) {
                    (_, true) => format!("task {} ran out of memory", task.entry.status.name),
                    (Some(0), false) => format!("task {} {CUT_SHORT}", task.entry.status.name),
                    (Some(code), false) => format!("task {} exited with code {code}", task.entry.status.name),
                    (None, false) => task.trouble.as_ref()?.message.clone(),
                })
            });
            return wait(Reason::Finished, message.unwrap_or_else(|| "its tasks have exited".into()));
        }
        if self.is_order_unreadable {
            return Err(unreadable::wait());
        }
        if let Some(ailment) = self.ailment.clone().filter(|_| !self.has_unreadable_task()) {
            return Err(ailment);
        }
        if let Some(stuck) = self.tasks.iter().find_map(|task| task.stuck.as_ref()) {
            let reason = match stuck.fault {
                Fault::RecordUnreadable => Reason::TaskRecordUnreadable,
                Fault::RuntimeFailed if self.stopping => Reason::Stopping,
                Fault::RuntimeFailed => Reason::StartFailed,
            };
            return wait(reason, stuck.message.clone());
        }
        if self.stopping {
            return self.obstacle.clone().map_or(wait(Reason::Stopping, "waiting for its tasks to exit".into()), Err);
        }
        if let Some((spec, task)) = self.pending_tasks().min_by_key(|(spec, _)| !spec.init) {
            // A fault that only a user can fix is reported in preference to a wait that may end by itself.
            let faults = self.pending_tasks().find_map(|(spec, task)| {
                let trouble =
                    task.trouble.clone().filter(|wait| self.obstacle.is_none() || wait.reason != Reason::CrashLoop);
                self.missing_secret(spec).filter(|_| !task.is_running()).or(trouble)
            });
            return match (faults.or(self.obstacle.clone()), &spec.image) {
                (Some(wait), _) => Err(wait),
                (None, Some(image)) if task.doing == Some(Doing::Pull) => {
                    wait(Reason::PullingImage, format!("pulling {image}"))
                }
                _ if task.is_running() => {
                    wait(Reason::Starting, format!("waiting for init task {} to finish", spec.name))
                }
                _ => wait(Reason::Starting, format!("starting task {}", spec.name)),
            };
        }
        if let Some((spec, task)) = self.each_task().find(|(_, task)| task.is_running() && !task.entry.status.ready) {
            let reason = task.trouble.clone().or(self.obstacle.clone().filter(|_| task.entry.interrupted));
            return reason.map_or(wait(Reason::Starting, format!("task {} is not ready yet", spec.name)), Err);
        }
        self.plugin_verdict()
    }
}
