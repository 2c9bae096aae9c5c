//! What is done next about one task: inspect, pull, start, watch, stop or remove it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::action::Action;
use super::index::Subject;
use super::node_state::NodeState;
use super::task::{Doing, Run, STEADY, TaskRef};
use crate::api::{AllocationId, AttachmentId, Name, Timestamp};

/// A start that has taken this long is interrupted if its allocation is to stop.
const START_PATIENCE: Duration = Duration::from_secs(2);
/// A task that is still there this long after it was killed counts as blocked.
const KILL_PATIENCE: Duration = Duration::from_secs(5);

/// What is asked of all of an allocation's tasks.
pub(super) enum Aim {
    /// Run the tasks. The map gives the attachment behind each volume.
    Run(BTreeMap<Name, AttachmentId>),
    /// Start nothing, and leave what runs.
    Hold,
    /// Stop what runs.
    Halt,
    Remove,
}

impl NodeState {
    pub(super) fn plan_task(&mut self, uid: AllocationId, index: usize, aim: &Aim, now: Timestamp) {
        let subject = Subject::Allocation(uid);
        let Some(state) = self.allocations.get(&uid) else { return };
        let Some((spec, task)) = state.each_task().nth(index) else { return };
        let task_ref = TaskRef { allocation: uid, index, run: task.run_number };
        let needs_pull = spec.image.is_some() && !task.pulled;
        let is_init = spec.init;
        let is_stopping = state.stopping;
        let longest_stop = spec.stop_timeout().0 + KILL_PATIENCE;
        let can_pull = spec.pull_secret.as_ref().is_none_or(|name| state.order.secrets.contains_key(name));
        let can_start = !self.paused && state.has_turn(index) && state.missing_secret(spec).is_none();
        let is_halting = matches!(aim, Aim::Halt | Aim::Remove);
        if spec.csi_plugin.is_some() && matches!(task.run, Run::Running(_)) && !is_halting {
            self.supervise(task_ref, now);
        }

        let Some(task) = self.allocations.get_mut(&uid).and_then(|state| state.tasks.get_mut(index)) else { return };
        if is_halting && task.doing == Some(Doing::Pull) {
            task.doing = None;
            task.run_number = task.run_number.wrapping_add(1);
            self.next.actions.push(Action::CancelPull(task_ref));
            self.woken.insert(subject);
            return;
        }
        let mut has_come = |time: Option<Timestamp>| time.is_none_or(|time| self.timers.reached(subject, time, now));
        if !task.is_live() {
            task.stopping_since = None;
        }
        task.is_blocked = task.stopping_since.is_some_and(|since| has_come(Some(since + longest_stop)));
        let is_starting_in_vain = is_stopping && task.doing == Some(Doing::Start);
        // An interrupt that comes before the runtime has the start is lost, so it is repeated.
        if is_starting_in_vain && has_come(task.starting_since.map(|since| since + START_PATIENCE)) {
            task.starting_since = Some(now);
            has_come(Some(now + START_PATIENCE));
            self.next.actions.push(Action::InterruptStart(task_ref));
        }
        if task.doing.is_some() || !has_come(task.stuck.as_ref().map(|stuck| stuck.retry_at)) {
            return;
        }
        let (doing, action) = match (&mut task.run, aim) {
            (Run::Unknown(_), _) => (Doing::Inspect, Action::Inspect(task_ref)),
            (Run::Lingering, _) => (Doing::Stop, Action::Stop(task_ref)),
            (Run::Running(run), _) if is_halting || run.is_condemned || task.entry.interrupted => {
                task.entry.interrupted |= !run.is_condemned;
                task.entry.status.ready = false;
                (Doing::Stop, Action::Stop(task_ref))
            }
            (Run::Running(run), _) => {
                let status = &mut task.entry.status;
                if status.failures > 0 && status.ready && !is_init && has_come(run.first_seen.map(|at| at + STEADY)) {
                    status.failures = 0;
                }
                if !run.is_watched {
                    run.is_watched = true;
                    self.next.actions.push(Action::Watch(task_ref));
                }
                return;
            }
            (Run::Idle, Aim::Remove) => (Doing::Remove, Action::Remove(task_ref)),
            (Run::Removed, Aim::Remove) | (Run::Idle | Run::Removed, Aim::Halt) => return,
            (Run::Idle | Run::Removed, Aim::Run(_) | Aim::Hold) => {
                let retry_at = task.trouble.as_ref().and_then(|trouble| trouble.retry_at);
                if task.entry.succeeded.is_some() || !has_come(retry_at) {
                    return;
                }
                match aim {
                    _ if needs_pull && can_pull => (Doing::Pull, Action::Pull(task_ref)),
                    Aim::Run(attachments) if !needs_pull && can_start => {
                        // The order must be on disk before the start, so that after a power cut the
                        // node knows what it ran.
                        self.next.sync |= self.has_unsynced_order;
                        (Doing::Start, Action::Start { task: task_ref, attachments: attachments.clone() })
                    }
                    _ => return,
                }
            }
        };
        match doing {
            Doing::Start => task.starting_since = Some(now),
            Doing::Stop => self
                .timers
                .set(subject, (*task.stopping_since.get_or_insert(now) + longest_stop).max(now + KILL_PATIENCE)),
            Doing::Inspect | Doing::Pull | Doing::Remove => {}
        }
        task.doing = Some(doing);
        self.next.actions.push(action);
    }
}
