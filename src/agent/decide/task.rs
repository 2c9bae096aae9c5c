//! One task's runs: what has been seen of them, and when the next may begin.

use std::time::Duration;

use super::*;
use crate::api;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// A Batch task that cannot be pulled or started this often in a row, which takes about 13 s, has failed.
const BATCH_START_ATTEMPTS: u32 = 8;
/// A run that lasts this long clears the task's failures.
pub(super) const STEADY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TaskRef {
    pub allocation: Uid,
    /// Its place among the allocation's tasks.
    pub index: usize,
    /// Tells news of this run from late news of an earlier one.
    pub run: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Seen {
    Absent,
    Running { since: Timestamp },
    Exited(Exit),
}

/// With neither `code` nor `signal`, nobody saw it end.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Exit {
    pub code: Option<i32>,
    pub signal: Option<i32>,
    pub out_of_memory: bool,
    pub started: Timestamp,
    pub finished: Timestamp,
}

#[derive(Clone, Debug, PartialEq)]
pub enum TaskNews {
    /// The answer to `Inspect`, `Start` or `Stop`.
    Found(Seen),
    /// The answer to `Pull`.
    Pulled,
    /// The answer to `Remove`.
    Removed,
    /// The other answer to any of those.
    Failed(String),
    /// As `Failed`, where the cause is that the runtime cannot read its record of the task.
    Unreadable(String),
    /// Yet another answer to `Start`: the volume of this attachment is no longer mounted.
    Unmounted(Uid, Name),
    /// The end of a `Watch`, with nothing if the runtime could not say.
    Ended(Option<Seen>),
    Readiness(Result<(), String>),
    /// Its liveness check has failed too often.
    Dead(String),
    Plugin(Health),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Doing {
    Inspect,
    Pull,
    Start,
    Stop,
    Remove,
}

#[derive(Default)]
pub(super) struct TaskState {
    pub entry: TaskEntry,
    /// `entry` is known to be true. Until then the task may be running.
    pub known: bool,
    pub doing: Option<Doing>,
    pub run: u32,
    pub watched: bool,
    /// This process found it running.
    pub adopted: bool,
    /// When this process first knew of the present run. The times in `entry` are the wall clock's, and time no wait.
    pub seen_running_at: Option<Timestamp>,
    pub pulled: bool,
    /// This run is at fault, and is to be ended.
    pub condemned: bool,
    /// It has exited, but the runtime lets go of its mounts only once it is told to stop.
    pub lingers: bool,
    pub removed: bool,
    /// Why it is not running or not ready. The next start or pull waits for its `retry_at`.
    pub trouble: Option<Wait>,
    /// The runtime has failed to inspect, stop or remove it.
    pub stuck: Option<Stuck>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fault {
    RuntimeFailed,
    RecordUnreadable,
}

pub(super) struct Stuck {
    pub fault: Fault,
    pub message: String,
    pub failures: u32,
    pub retry_at: Timestamp,
}

/// Becomes an Event on the allocation.
pub(super) type Note = (EventType, &'static str, String);

impl TaskState {
    pub fn is_running(&self) -> bool {
        self.entry.status.state == api::TaskState::Running
    }

    /// Whether a process of it may exist.
    pub fn is_live(&self) -> bool {
        !self.known || self.is_running() || self.lingers || matches!(self.doing, Some(Doing::Start | Doing::Stop))
    }

    pub fn is_unreadable(&self) -> bool {
        self.stuck.as_ref().is_some_and(|stuck| stuck.fault == Fault::RecordUnreadable)
    }

    pub fn end_backoff(&mut self) {
        self.trouble.iter_mut().for_each(|trouble| trouble.retry_at = None);
    }

    /// Takes in all but a plugin's health.
    pub fn observe(&mut self, spec: &Task, batch: bool, news: TaskNews, now: Timestamp) -> Option<Note> {
        let name = &spec.name;
        match news {
            TaskNews::Found(seen) => {
                let doing = self.doing.take();
                self.adopted |= doing == Some(Doing::Inspect) && self.is_running();
                self.stuck = None;
                self.lingers = doing != Some(Doing::Stop) && matches!(seen, Seen::Exited(_));
                return self.see(spec, batch, seen, now);
            }
            TaskNews::Pulled => {
                (self.doing, self.pulled) = (None, true);
                self.trouble.take_if(|trouble| trouble.reason == Reason::ImagePullFailed);
            }
            TaskNews::Removed => (self.doing, self.removed, self.stuck) = (None, true, None),
            TaskNews::Failed(error) => return self.fail(spec, batch, error, now),
            TaskNews::Unreadable(error) => {
                let is_new = !self.is_unreadable();
                let message = format!("task {name} may still run: {error}");
                self.doing = None;
                self.known = false;
                self.get_stuck(Fault::RecordUnreadable, message.clone(), now);
                return is_new.then_some((EventType::Warning, "TaskRecordUnreadable", message));
            }
            TaskNews::Unmounted(_, volume) => {
                return self.fail(
                    spec,
                    batch,
                    format!("volume/{volume} had lost its mount, and is mounted again"),
                    now,
                );
            }
            TaskNews::Ended(Some(seen @ (Seen::Absent | Seen::Exited(_)))) => {
                self.lingers = true;
                return self.see(spec, batch, seen, now);
            }
            TaskNews::Ended(_) => {
                (self.known, self.watched) = (false, false);
                self.get_stuck(Fault::RuntimeFailed, format!("task {name} could not be watched"), now);
            }
            TaskNews::Readiness(_) | TaskNews::Dead(_) if self.doing == Some(Doing::Stop) => {}
            TaskNews::Readiness(verdict) => {
                let was_ready = std::mem::replace(&mut self.entry.status.ready, verdict.is_ok());
                let message = verdict.err().map(|why| format!("the readiness check of task {name} fails: {why}"));
                self.trouble = message.clone().map(|message| Wait::new(Reason::CheckFailing, message));
                return message.filter(|_| was_ready).map(|message| (EventType::Warning, "Unhealthy", message));
            }
            TaskNews::Dead(why) => return self.condemn(format!("the liveness check of task {name} fails: {why}")),
            TaskNews::Plugin(_) => {}
        }
        None
    }

    pub fn condemn(&mut self, why: String) -> Option<Note> {
        let is_new = !std::mem::replace(&mut self.condemned, true);
        self.entry.status.ready = false;
        self.trouble = Some(Wait::new(Reason::CheckFailing, &why));
        is_new.then_some((EventType::Warning, "Killing", why))
    }

    fn fail(&mut self, spec: &Task, batch: bool, error: String, now: Timestamp) -> Option<Note> {
        let name = &spec.name;
        let (reason, event, message) = match self.doing.take()? {
            Doing::Pull => (Reason::ImagePullFailed, "PullFailed", format!("task {name}: {error}")),
            Doing::Start => {
                // It may have started all the same, and it may have failed for an image that has since been removed.
                (self.known, self.pulled) = (false, false);
                (Reason::StartFailed, "StartFailed", format!("task {name} could not be started: {error}"))
            }
            Doing::Inspect | Doing::Stop | Doing::Remove => {
                self.get_stuck(Fault::RuntimeFailed, format!("task {name}: {error}"), now);
                return None;
            }
        };
        self.entry.status.failures = self.entry.status.failures.saturating_add(1);
        if batch && self.entry.status.failures >= BATCH_START_ATTEMPTS {
            self.entry.succeeded = Some(false);
        }
        self.back_off(reason, &message, now);
        Some((EventType::Warning, event, message))
    }

    fn get_stuck(&mut self, fault: Fault, message: String, now: Timestamp) {
        let failures = self.stuck.as_ref().map_or(0, |stuck| stuck.failures).saturating_add(1);
        let retry_at = now + backoff(failures, FIRST_RETRY * 2, STEADY);
        self.stuck = Some(Stuck { fault, message, failures, retry_at });
    }

    fn back_off(&mut self, reason: Reason, message: &str, now: Timestamp) {
        let pause = backoff(self.entry.status.failures, FIRST_RETRY, LONGEST_RETRY);
        self.trouble = Some(Wait::new(reason, message).until(now + pause));
    }

    fn see(&mut self, spec: &Task, batch: bool, seen: Seen, now: Timestamp) -> Option<Note> {
        self.known = true;
        let was_running = self.is_running();
        match seen {
            Seen::Running { since } => {
                self.pulled = true;
                self.seen_running_at.get_or_insert(now);
                (!was_running).then(|| {
                    self.begin_run(since);
                    self.entry.status.ready = !spec.init && spec.readiness.is_none();
                    (EventType::Normal, "Started", format!("started task {}", spec.name))
                })
            }
            Seen::Exited(exit) if was_running => self.end_run(spec, batch, exit, now),
            // A whole run has passed between the start and the journal's word of it. Its time need not be the later.
            Seen::Exited(exit)
                if self.entry.succeeded.is_none() && self.entry.status.started_at != Some(exit.started) =>
            {
                self.begin_run(exit.started);
                self.end_run(spec, batch, exit, now)
            }
            Seen::Absent if was_running => {
                let started = self.entry.status.started_at.unwrap_or(now);
                self.end_run(spec, batch, Exit { started, finished: now, ..Exit::default() }, now)
            }
            Seen::Exited(_) | Seen::Absent => None,
        }
    }

    fn begin_run(&mut self, since: Timestamp) {
        let status = &mut self.entry.status;
        status.restarts = status.restarts.saturating_add(status.started_at.replace(since).is_some().into());
        status.state = api::TaskState::Running;
        self.trouble = None;
    }

    fn end_run(&mut self, spec: &Task, batch: bool, exit: Exit, now: Timestamp) -> Option<Note> {
        let interrupted = std::mem::take(&mut self.entry.interrupted);
        let condemned = std::mem::take(&mut self.condemned);
        let length = match self.seen_running_at.take() {
            Some(start) if !self.adopted => now.since(start),
            // Only the wall clock saw the run begin.
            seen => exit.finished.since(exit.started).max(seen.map_or(Duration::ZERO, |seen| now.since(seen))),
        };
        (self.watched, self.adopted, self.trouble) = (false, false, None);
        self.run = self.run.wrapping_add(1);
        self.pulled &= spec.pull_policy != PullPolicy::Always;
        let status = &mut self.entry.status;
        (status.state, status.ready, status.finished_at) = (api::TaskState::Exited, false, Some(exit.finished));
        (status.exit_code, status.signal, status.oom_killed) = (exit.code, exit.signal, exit.out_of_memory);
        status.started_at = Some(exit.started);

        let message = format!("task {} {}", spec.name, describe(&exit));
        let succeeded = (spec.init || batch) && exit.code == Some(0) && !interrupted && !condemned;
        self.entry.succeeded = (succeeded || batch).then_some(succeeded);
        if succeeded || interrupted {
            status.failures = 0;
            return Some((EventType::Normal, if succeeded { "Completed" } else { "Stopped" }, message));
        }
        let was_seen = exit.code.is_some() || exit.signal.is_some();
        if was_seen {
            let was_steady = !spec.init && !condemned && length >= STEADY;
            status.failures = if was_steady { 0 } else { status.failures.saturating_add(1) };
        }
        self.back_off(Reason::CrashLoop, &message, now);
        Some((EventType::Warning, "Exited", message))
    }
}

fn describe(exit: &Exit) -> String {
    match (exit.signal, exit.code) {
        _ if exit.out_of_memory => "ran out of memory".into(),
        (Some(signal), _) => format!("was ended by signal {signal}"),
        (None, Some(code)) => format!("exited with code {code}"),
        (None, None) => "ended unseen, as when its machine restarts".into(),
    }
}
