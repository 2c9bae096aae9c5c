//! Runs tasks as processes on the host, each under a small supervisor that outlives the agent.
//!
//! The supervisor is this binary, started again. It holds the task's output and adopts any of its processes that are
//! orphaned, so "the supervisor has exited" means "nothing is left". The agent signals the task directly.

mod cgroup;
mod cgroup_guard;
mod cgroup_home;
mod evidence;
mod exec;
mod layout;
mod logs;
mod orders;
pub(super) mod pids;
mod rebuild;
mod record;
mod start;
mod supervisor;
mod usage;
mod user;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use rustix::process::Signal;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

pub use self::cgroup_guard::CgroupGuard;
use self::cgroup_home::Controller;
pub(super) use self::exec::exec;
pub(super) use self::logs::logs;
pub(super) use self::rebuild::{check_records, rebuild};
use self::record::{Record, Remains};
pub use self::supervisor::{mark_volumes_folder, run_helper_if_asked};
pub(super) use self::usage::{disk_usage, usage};
use super::folder::{Stored, TaskFolder};
use super::{Context, Drivers, Error, Launch, Result, State, blocking, not_running};

/// How long a supervisor gets to clear up after a killed task, before it is taken to be stuck and is killed too.
const SUPERVISOR_GRACE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct ProcessDriver {
    pub binary: PathBuf,
    pub volumes: PathBuf,
}

impl ProcessDriver {
    pub async fn start(&self, folder: TaskFolder, launch: &Launch, interrupt: &CancellationToken) -> Result<Timestamp> {
        let driver = self.clone();
        let (own_folder, launch, own_interrupt) = (folder.clone(), launch.clone(), interrupt.clone());
        let start = blocking(move || driver.start_blocking(&own_folder, &launch, &own_interrupt));
        if let Some(started) = interrupt.run_until_cancelled(start).await {
            return started;
        }
        // The thread may go on. It looks at `interrupt` after it has written the record, so either it starts nothing, or
        // its supervisor is killed here.
        with_record(&folder, |record| kill_members(record)).await?;
        Err(Error::interrupted())
    }
}

pub fn abilities() -> Drivers {
    Drivers {
        container_engine: None,
        root: rustix::process::geteuid().is_root(),
        cpu_unenforced: Controller::Cpu.obstacle(),
        memory_unenforced: Controller::Memory.obstacle(),
    }
}

/// Whether the task has a record that can be read. Blocks.
pub fn read_record(folder: &TaskFolder) -> Result<Stored<()>> {
    Ok(Record::read(folder)?.map(drop))
}

/// Runs `look` on the task's record, off the async threads. `None` if there is no record.
async fn with_record<T: Send + 'static>(
    folder: &TaskFolder,
    look: impl FnOnce(&mut Record) -> Result<T> + Send + 'static,
) -> Result<Option<T>> {
    let folder = folder.clone();
    blocking(move || Record::load(&folder)?.as_mut().map(look).transpose()).await
}

pub async fn inspect(folder: &TaskFolder) -> Result<State> {
    Ok(with_record(folder, Record::state).await?.unwrap_or(State::Absent))
}

pub async fn wait(folder: &TaskFolder) -> Result<State> {
    let folder = folder.clone();
    let adopt = move || Ok(Record::load(&folder)?.inspect(|record| record.header.cgroups.restore()));
    match blocking(adopt).await? {
        Some(record) => wait_for_run(record).await,
        None => Ok(State::Absent),
    }
}

async fn wait_for_run(mut record: Record) -> Result<State> {
    loop {
        let (handed_back, remains) = blocking(move || {
            let remains = record.remains()?;
            // The supervisor would have done this when the main process ended.
            if let Remains::Stray(_) = remains {
                kill_members(&record)?;
            }
            Ok((record, remains))
        })
        .await?;
        record = handed_back;
        match remains {
            Remains::Nothing(exit) => return Ok(State::Exited(exit)),
            Remains::Leader(process) | Remains::Stray(process) => {
                process.exited().await.context(|| "cannot watch the task's process".into())?;
            }
        }
    }
}

pub async fn stop(folder: &TaskFolder, grace: Duration) -> Result<State> {
    let state = end(folder, grace).await?;
    // A supervisor that was killed, or lost in a reboot, leaves its cgroups and secret files behind.
    let folder = folder.clone();
    blocking(move || {
        if let Some(record) = Record::load(&folder)? {
            record.header.cgroups.remove();
        }
        folder.remove_secrets()
    })
    .await?;
    Ok(state)
}

async fn end(folder: &TaskFolder, grace: Duration) -> Result<State> {
    with_record(folder, |record| {
        let signal = Signal::from_named_raw(record.header.stop_signal).unwrap_or(Signal::TERM);
        // A process that has been paused acts on no signal until it is continued.
        signal_main(record, &[signal, Signal::CONT])
    })
    .await?;
    if let Ok(state) = timeout(grace, wait(folder)).await {
        return state;
    }
    with_record(folder, |record| signal_main(record, &[Signal::KILL])).await?;
    loop {
        if let Ok(state) = timeout(SUPERVISOR_GRACE, wait(folder)).await {
            return state;
        }
        with_record(folder, |record| kill_members(record)).await?;
    }
}

fn signal_main(record: &mut Record, signals: &[Signal]) -> Result<()> {
    let send = |main: pids::Process| signals.iter().try_for_each(|signal| main.signal(*signal));
    record.main().and_then(|main| main.map_or(Ok(()), send)).context(|| "cannot signal the task".into())
}

fn kill_members(record: &Record) -> Result<()> {
    let kill = |member: pids::Identity| member.open()?.map_or(Ok(()), |process| process.signal(Signal::KILL));
    record.members().and_then(|all| all.into_iter().try_for_each(kill)).context(|| "cannot kill the task".into())
}

/// Clears what a finished run holds outside its folder.
pub async fn release(folder: &TaskFolder) -> Result<()> {
    with_record(folder, |record| {
        record.header.cgroups.remove();
        Ok(())
    })
    .await
    .map(drop)
}

pub async fn check_address(folder: &TaskFolder, port: u16) -> Result<SocketAddr> {
    with_record(folder, move |record| Ok(SocketAddr::new(record.header.address, port))).await?.ok_or_else(not_running)
}
