//! One task's runs: what has been seen of them, and when the next may begin.

use std::time::Duration;

use super::entry::TaskEntry;
use super::plugin_state::Health;
use crate::api::{
    AllocationId, AttachmentId, EventType, Name, PullPolicy, Reason, Task, TaskState, Timestamp, Wait, backoff,
};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// A Batch task that cannot be pulled or started this often in a row, which takes about 13 s, has failed.
const BATCH_START_ATTEMPTS: u32 = 8;
/// A run that lasts this long clears the task's failures.
pub(super) const STEADY: Duration = Duration::from_secs(10);

/// What is said of a task that should run to its end, and that exited with code 0 once it had been told to stop.
pub(super) const CUT_SHORT: &str = "was cut short, as by a shutdown or a restart of its engine";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TaskRef {
    pub allocation: AllocationId,
    /// Its place among the allocation's tasks.
    pub index: usize,
    /// Counts the task's runs, so that late news of an earlier run is not taken for news of this one.
    pub run: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Seen {
    Absent,
    Running { since: Timestamp },
    Exited(Exit),
}

/// If both `code` and `signal` are missing, the end of the run was not observed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Exit {
    pub code: Option<i32>,
    pub signal: Option<i32>,
    pub out_of_memory: bool,
    /// Something other than the agent has told the task to stop, or may have.
    pub cut_short: bool,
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
    /// `Inspect`, `Start`, `Stop`, `Pull` or `Remove` has failed.
    Failed(String),
    /// As `Failed`, where the cause is that the runtime cannot read its record of the task.
    Unreadable(String),
    /// `Start` was not carried out, because the volume of this attachment is no longer mounted.
    Unmounted(AttachmentId, Name),
    /// A `Watch` has ended. It holds `None` if the runtime could not tell the task's state.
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

/// What the agent knows of a task's present run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Run {
    /// The runtime must be asked, and until it answers the task may be running. This holds what was last known to run.
    Unknown(Option<LiveRun>),
    /// It has never started, or it has exited and the runtime has let go of it.
    Idle,
    Running(LiveRun),
    /// It has exited, but the runtime lets go of its mounts only once it is told to stop.
    Lingering,
    /// All that it left has been deleted.
    Removed,
}

impl Default for Run {
    fn default() -> Self {
        Self::Unknown(None)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct LiveRun {
    /// When this process first saw the run. The journal's times come from the wall clock, so they cannot time a wait.
    pub first_seen: Option<Timestamp>,
    /// It was already running when the runtime was asked, so this process may not have seen it begin.
    pub is_adopted: bool,
    /// Its checks and its exit are being watched.
    pub is_watched: bool,
    /// The run has failed its liveness check or its plugin probes, and must be stopped.
    pub is_condemned: bool,
}

impl Run {
    /// The run that is, or was last known to be, under way.
    fn live(self) -> Option<LiveRun> {
        match self {
            Self::Running(run) | Self::Unknown(Some(run)) => Some(run),
            Self::Unknown(None) | Self::Idle | Self::Lingering | Self::Removed => None,
        }
    }
}

#[derive(Default)]
pub(super) struct TrackedTask {
    pub entry: TaskEntry,
    pub run: Run,
    /// See [`TaskRef::run`].
    pub run_number: u32,
    /// The action whose answer is awaited.
    pub doing: Option<Doing>,
    /// When the start that is under way began, or was last interrupted.
    pub starting_since: Option<Timestamp>,
    /// When the present run was first told to stop.
    pub stopping_since: Option<Timestamp>,
    /// The run has outlasted being killed.
    pub is_blocked: bool,
    /// Its image is on the node.
    pub pulled: bool,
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

impl TrackedTask {
    /// Restores the task from the journal. Unless its allocation has finished, the entry may be out of date, so the
    /// runtime must be asked.
    pub fn resume(&mut self, entry: TaskEntry, has_finished: bool) {
        let was_running = entry.status.state == TaskState::Running;
        self.run = if has_finished { Run::Idle } else { Run::Unknown(was_running.then(LiveRun::default)) };
        self.entry = entry;
    }

    pub fn is_known(&self) -> bool {
        !matches!(self.run, Run::Unknown(_))
    }

    /// Whether the task was running when it was last seen.
    pub fn is_running(&self) -> bool {
        self.run.live().is_some()
    }

    pub fn is_watched(&self) -> bool {
        self.run.live().is_some_and(|run| run.is_watched)
    }

    pub fn is_adopted(&self) -> bool {
        self.run.live().is_some_and(|run| run.is_adopted)
    }

    /// Whether a process of it may exist.
    pub fn is_live(&self) -> bool {
        match self.run {
            Run::Unknown(_) | Run::Running(_) | Run::Lingering => true,
            Run::Idle | Run::Removed => matches!(self.doing, Some(Doing::Start | Doing::Stop)),
        }
    }

    pub fn is_unreadable(&self) -> bool {
        self.stuck.as_ref().is_some_and(|stuck| stuck.fault == Fault::RecordUnreadable)
    }

    pub fn end_backoff(&mut self) {
        self.trouble.iter_mut().for_each(|trouble| trouble.retry_at = None);
    }

    /// Applies any news of the task except a plugin's health.
    pub fn observe(&mut self, spec: &Task, batch: bool, news: TaskNews, now: Timestamp) -> Option<Note> {
        let name = &spec.name;
        match news {
            TaskNews::Found(seen) => {
                let doing = self.doing.take();
                if let Run::Unknown(Some(run)) = &mut self.run
                    && doing == Some(Doing::Inspect)
                {
                    run.is_adopted = true;
                }
                self.stuck = None;
                let note = self.see(spec, batch, seen, now);
                if matches!(seen, Seen::Exited(_)) && doing != Some(Doing::Stop) {
                    self.run = Run::Lingering;
                }
                return note;
            }
            TaskNews::Pulled => {
                self.doing = None;
                self.pulled = true;
                self.trouble.take_if(|trouble| trouble.reason == Reason::ImagePullFailed);
            }
            TaskNews::Removed => {
                self.doing = None;
                self.run = Run::Removed;
                self.stuck = None;
            }
            TaskNews::Failed(error) => return self.fail(spec, batch, error, now),
            TaskNews::Unreadable(error) => {
                let is_new = !self.is_unreadable();
                let message = format!("task {name} may still run: {error}");
                self.doing = None;
                self.run = Run::Unknown(self.run.live());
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
                let note = self.see(spec, batch, seen, now);
                self.run = Run::Lingering;
                return note;
            }
            TaskNews::Ended(_) => {
                self.run = Run::Unknown(self.run.live().map(|run| LiveRun { is_watched: false, ..run }));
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
        let (Run::Running(run) | Run::Unknown(Some(run))) = &mut self.run else { return None };
        let is_new = !run.is_condemned;
        run.is_condemned = true;
        self.entry.status.ready = false;
        self.trouble = Some(Wait::new(Reason::CheckFailing, &why));
        is_new.then_some((EventType::Warning, "Killing", why))
    }

    fn fail(&mut self, spec: &Task, batch: bool, error: String, now: Timestamp) -> Option<Note> {
        let name = &spec.name;
        let (reason, event, message) = match self.doing.take()? {
            Doing::Pull => (Reason::ImagePullFailed, "PullFailed", format!("task {name}: {error}")),
            Doing::Start => {
                // The task may have started despite the error. The cause may also be that its image has been removed,
                // so the image is pulled again.
                self.run = Run::Unknown(self.run.live());
                self.pulled = false;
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

    /// Applies the state that the runtime reports, which leaves the task `Running` or `Idle`.
    fn see(&mut self, spec: &Task, batch: bool, seen: Seen, now: Timestamp) -> Option<Note> {
        let known_run = self.run.live();
        self.run = Run::Idle;
        match (seen, known_run) {
            (Seen::Running { .. }, Some(run)) => {
                self.pulled = true;
                self.run = Run::Running(LiveRun { first_seen: run.first_seen.or(Some(now)), ..run });
                None
            }
            (Seen::Running { since }, None) => {
                self.pulled = true;
                self.run = Run::Running(LiveRun { first_seen: Some(now), ..LiveRun::default() });
                self.begin_run(since);
                self.entry.status.ready = !spec.init && spec.readiness.is_none();
                Some((EventType::Normal, "Started", format!("started task {}", spec.name)))
            }
            (Seen::Exited(exit), Some(run)) => self.end_run(run, spec, batch, exit, now),
            // A whole run has passed that the journal does not know of. The clock may have been set since, so any start
            // time other than the last known one shows that.
            (Seen::Exited(exit), None)
                if self.entry.succeeded.is_none() && self.entry.status.started_at != Some(exit.started) =>
            {
                self.begin_run(exit.started);
                self.end_run(LiveRun::default(), spec, batch, exit, now)
            }
            (Seen::Absent, Some(run)) => {
                let started = self.entry.status.started_at.unwrap_or(now);
                self.end_run(run, spec, batch, Exit { started, finished: now, ..Exit::default() }, now)
            }
            (Seen::Exited(_) | Seen::Absent, None) => {
                self.entry.interrupted = false;
                None
            }
        }
    }

    fn begin_run(&mut self, since: Timestamp) {
        let status = &mut self.entry.status;
        if status.started_at.is_some() {
            status.restarts = status.restarts.saturating_add(1);
        }
        status.started_at = Some(since);
        status.state = TaskState::Running;
        self.trouble = None;
    }

    fn end_run(&mut self, run: LiveRun, spec: &Task, batch: bool, exit: Exit, now: Timestamp) -> Option<Note> {
        let interrupted = std::mem::take(&mut self.entry.interrupted);
        let length = match run.first_seen {
            Some(start) if !run.is_adopted => now.since(start),
            // This process did not see the run begin, so only the wall clock can give its whole length.
            seen => exit.finished.since(exit.started).max(seen.map_or(Duration::ZERO, |seen| now.since(seen))),
        };
        self.trouble = None;
        self.run_number = self.run_number.wrapping_add(1);
        self.pulled &= spec.pull_policy != PullPolicy::Always;
        let status = &mut self.entry.status;
        status.state = TaskState::Exited;
        status.ready = false;
        status.finished_at = Some(exit.finished);
        status.exit_code = exit.code;
        status.signal = exit.signal;
        status.oom_killed = exit.out_of_memory;
        status.started_at = Some(exit.started);

        let looks_done = (spec.init || batch) && exit.code == Some(0);
        let succeeded = looks_done && !interrupted && !exit.cut_short && !run.is_condemned;
        let ending = if looks_done && !succeeded { CUT_SHORT.into() } else { describe(&exit) };
        let message = format!("task {} {ending}", spec.name);
        self.entry.succeeded = (succeeded || batch).then_some(succeeded);
        if succeeded || interrupted {
            status.failures = 0;
            return Some((EventType::Normal, if succeeded { "Completed" } else { "Stopped" }, message));
        }
        let was_seen = exit.code.is_some() || exit.signal.is_some();
        if was_seen {
            let was_steady = !spec.init && !run.is_condemned && length >= STEADY;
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
