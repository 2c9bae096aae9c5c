//! Runs one task as a process or a container.
//!
//! Holds the [`Runtime`] trait and its real adapter. May touch processes, mounts, cgroups and the container engine.
//! Stays away from cluster state and from retry or restart policy: the agent decides, and this folder acts once.

mod container;
mod folder;
mod host;
mod launch;
mod mount_source;
mod mount_table;
mod ports;
mod process;
mod records;
mod signal;
mod streams;

use std::net::{IpAddr, SocketAddr};

use async_trait::async_trait;
pub use host::HostRuntime;
use jiff::Timestamp;
pub use launch::{
    CONTAINER_SOCKET_DIR, ConfigFile, ContainerOptions, Credentials, Dns, HostMount, Image, Launch, Limits, Mount,
    PluginPaths, Port, Propagation, PullPolicy, TaskId, Tmpfs, Ulimit,
};
pub use mount_table::mount_points;
pub use process::{CgroupGuard, run_helper_if_asked};
pub use streams::{Exec, ExecControl, ExecOutput, ExecRequest, LogOptions, LogStream, TerminalSize};

pub use crate::file_tree::remove_tree;

/// Runs the tasks of one node. All its state is on disk or in the engine, so a new runtime adopts the last one's tasks.
///
/// Calls for different tasks may overlap, as may `wait`, `logs` and `exec` with anything. The caller keeps `start`,
/// `stop` and `remove` of one task from overlapping each other, and lets a `start` run to its end.
#[async_trait]
pub trait Runtime: Send + Sync {
    /// What this node can run now. Quick when no engine is there.
    async fn drivers(&self) -> Drivers;

    /// Fetches the image, as the pull policy says. Does nothing for a process. Dropping the future abandons the pull.
    async fn prepare(&self, launch: &Launch, progress: &(dyn Fn(PullProgress) + Send + Sync)) -> Result<()>;

    /// Starts a run, after `prepare`, and returns when it began. A task that is already running is left alone.
    /// Starting an exited task keeps its working folder, and its log becomes the previous one. After an error nothing
    /// runs, unless the error is [`Error::Engine`], where only `inspect` can tell.
    async fn start(&self, launch: &Launch) -> Result<Timestamp>;

    /// Makes a `start` of the task that is under way fail soon. It may have begun the task all the same, so only
    /// `inspect` says what is left.
    fn interrupt_start(&self, _: &TaskId) {}

    /// Says what the caller knows of a task, which lets the runtime find its run if its own record of it is lost.
    fn expect(&self, _id: &TaskId, _expected: Expected) {}

    /// Never reports a task as exited or absent while a process of it is alive. An error means "unknown".
    async fn inspect(&self, id: &TaskId) -> Result<State>;

    /// Sleeps until the task is not running, and returns that state. Safe to cancel. An error, as when the engine
    /// restarts, means "unknown".
    async fn wait(&self, id: &TaskId) -> Result<State>;

    /// Sends the stop signal, and SIGKILL after `grace`. Returns once no process of the task is left. Safe to repeat
    /// and to cancel; a second call with a shorter grace hastens the first. Call it for a task that has exited too,
    /// before unmounting its volumes: it clears what a crash may have left.
    async fn stop(&self, id: &TaskId, grace: std::time::Duration) -> Result<State>;

    /// Deletes the task's working folder, logs, exit record and container. Refuses while it runs. Safe to repeat.
    async fn remove(&self, id: &TaskId) -> Result<()>;

    /// Every task that has been started and not removed, so that the caller can find the ones it no longer wants.
    async fn list(&self) -> Result<Vec<TaskId>>;

    /// Standard output and error, interleaved. A followed stream ends when the run does.
    async fn logs(&self, id: &TaskId, options: LogOptions) -> Result<LogStream>;

    /// Runs a command beside a running task, with its user, environment, mounts and limits.
    async fn exec(&self, id: &TaskId, request: ExecRequest) -> Result<Exec>;

    /// What a running task uses.
    async fn usage(&self, _: &TaskId) -> Result<Usage> {
        Err(not_running())
    }

    /// The bytes that a task has written outside its volumes. It may take as long as a walk through those files.
    async fn disk_usage(&self, _: &TaskId) -> Result<u64> {
        Err(not_running())
    }

    /// Where a TCP or HTTP check reaches `port`, as the task itself numbers it.
    async fn check_address(&self, id: &TaskId, port: u16) -> Result<SocketAddr>;

    /// This machine's address on the engine's bridge. Containers on the bridge and on the host's network both reach
    /// it, so a DNS server on its port 53 can go first in [`Dns::servers`]. `None` if the engine has no bridge.
    async fn container_gateway(&self) -> Result<Option<IpAddr>>;
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Since the run began.
    pub cpu: std::time::Duration,
    pub memory_bytes: u64,
}

/// What is known of a task apart from the runtime's record of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Expected {
    pub kind: TaskKind,
    /// A run has begun, so a missing record has been lost.
    pub has_started: bool,
    /// As in [`Launch`].
    pub stop_signal: Option<String>,
    pub address: IpAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskKind {
    Process,
    Container,
}

/// The process driver is always there; this says what else is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Drivers {
    /// The container engine's name and version, if one answers.
    pub container_engine: Option<String>,
    /// Whether processes can have another user, and absolute or read-only mounts.
    pub root: bool,
    /// Why processes' CPU limits are not enforced, as a sentence. Such tasks still start.
    pub cpu_unenforced: Option<String>,
    /// Likewise for memory limits.
    pub memory_unenforced: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Never started, or removed.
    Absent,
    Running {
        since: Timestamp,
    },
    Exited(Exit),
}

/// How a run ended. If both `code` and `signal` are missing, its end was not observed, as when the machine restarted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit {
    /// 128 plus the signal's number if a signal ended it, as in a shell.
    pub code: Option<i32>,
    pub signal: Option<i32>,
    pub out_of_memory: bool,
    /// Something outside the task told it to stop, or may have, so a code of 0 does not show that its work is done.
    pub cut_short: bool,
    pub started: Timestamp,
    pub finished: Timestamp,
}

/// Sums over the image's layers seen so far. Reported at most once a second, and only when a pull takes place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PullProgress {
    pub bytes_done: u64,
    pub bytes_total: u64,
    pub layers_done: usize,
    pub layers_total: usize,
}

/// Each message names its cause. One from `prepare` or `start` may quote the [`Launch`], with any secret in it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The container engine is absent or did not answer. The call may have taken effect.
    #[error("{0}")]
    Engine(String),
    /// The image is absent, or could not be pulled.
    #[error("{0}")]
    Image(String),
    /// The task's record cannot be read, and nothing else shows whether the task runs, so it may still be running.
    #[error("{0}")]
    Unreadable(String),
    /// Anything else: a missing binary or user, a taken port, a mount that needs root, a full disk.
    #[error("{0}")]
    Failed(String),
}

pub type Result<T> = std::result::Result<T, Error>;

const CPU_PERIOD_MICROS: u64 = 100_000;

/// The CPU time allowed in each period. The kernel takes no less than a millisecond.
fn cpu_quota_micros(cpu_millis: u64) -> u64 {
    cpu_millis.saturating_mul(CPU_PERIOD_MICROS / 1000).max(1000)
}

trait Context<T> {
    /// Turns an error into [`Error::Failed`], led by what was being attempted.
    fn context(self, attempt: impl FnOnce() -> String) -> Result<T>;
}

impl<T, E: std::fmt::Display> Context<T> for std::result::Result<T, E> {
    fn context(self, attempt: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|cause| Error::Failed(format!("{}: {cause}", attempt())))
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.context(|| "the agent is shutting down".into())?
}

fn not_running() -> Error {
    Error::Failed("the task is not running".into())
}

/// The number of the run whose log is asked for.
fn run_to_read(latest: Option<u64>, options: LogOptions) -> Result<u64> {
    match latest {
        None => Err(Error::Failed("the task has not started, so it has no log".into())),
        Some(..=1) if options.previous => {
            Err(Error::Failed("the task has not restarted, so it has no previous log".into()))
        }
        Some(run) => Ok(run - u64::from(options.previous)),
    }
}

impl Error {
    fn interrupted() -> Self {
        Self::Failed("the start hung, and was interrupted because the task is to stop".into())
    }
}
