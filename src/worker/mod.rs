//! `berth worker`: the program that a worker's task runs. It does its one assignment, reports, and exits.
//!
//! It drives rsync and restic, speaks to the leader's desk, and touches only its own volume. It decides nothing about the
//! cluster, and may be killed at any moment.

mod backup;
mod copy;
mod failure;
mod jail;
mod office;
mod visit;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use failure::{Failure, Result};
use office::Office;
pub use visit::{Errand, GREETING};

use crate::api::{Assignment, VolumeMode, WORK_VARIABLE, Work};

/// The volume that an assignment is about.
#[derive(Clone, Copy)]
struct Volume<'a> {
    path: &'a Path,
    mode: VolumeMode,
}

/// Gives an exit code if this process was started as `berth worker`. It must be called before any thread is started.
pub fn run_if_asked() -> Option<ExitCode> {
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    let (_, words) = words.split_first().filter(|(first, _)| *first == "worker")?;
    Some(match run(words) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            eprintln!("error: {}", failure.message);
            ExitCode::FAILURE
        }
    })
}

fn run(words: &[OsString]) -> Result<()> {
    let work = std::env::var(WORK_VARIABLE).map_err(|_| Failure::new("only Berth runs this command"))?;
    let work: Work =
        serde_json::from_str(&work).map_err(|error| Failure::new(format!("cannot read the assignment: {error}")))?;
    let volume = Volume { path: Path::new(work.path.as_deref().unwrap_or_default()), mode: work.mode };
    match (&work.assignment, words) {
        (Assignment::Visit, []) => visit::wait_for_visitors(),
        (Assignment::Visit, errand) => visit::run(volume, errand),
        (Assignment::Receive { .. }, [_, ..]) => copy::act_as_remote_shell(&Office::open()?, words),
        (assignment, _) => {
            if let Some(repository) = assignment.repository() {
                backup::take_host_name(repository);
            }
            let office = Office::open()?;
            let outcome = carry_out(&office, assignment, volume);
            office.conclude(&outcome);
            outcome
        }
    }
}

fn carry_out(office: &Office, assignment: &Assignment, volume: Volume) -> Result<()> {
    match assignment {
        Assignment::Send { is_live, .. } => copy::send(office, volume, *is_live),
        Assignment::Receive { .. } => copy::receive(office, volume),
        Assignment::BackUp(upload) => backup::upload(office, upload, volume),
        Assignment::Restore { repository, id } => backup::restore(office, repository, id, volume),
        Assignment::Upkeep(upkeep) => backup::keep_up(office, upkeep),
        Assignment::Visit => Ok(()),
    }
}

impl Volume<'_> {
    /// Returns once all that was written to it would survive a power cut.
    fn sync(self) -> std::io::Result<()> {
        let opened = std::fs::File::open(self.path)?;
        match self.mode {
            VolumeMode::Filesystem => Ok(rustix::fs::syncfs(&opened)?),
            VolumeMode::Block => opened.sync_all(),
        }
    }
}
