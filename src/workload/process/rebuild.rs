//! Writes a lost or damaged record afresh, from the processes that are alive. Blocks.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::path::Path;

use rustix::process::Signal;
use tracing::warn;

use super::cgroup::Cgroups;
use super::evidence::{self, Evidence, LiveRun, Marker};
use super::pids::{self, Identity};
use super::record::{Entry, Header, Record, Started};
use crate::workload::folder::{FORMAT, Stored, TaskFolder, make_folder, replace_file, set_aside};
use crate::workload::{Context, Error, Expected, Limits, Result, TaskId, signal};

/// Afterwards the record names the task's live run, or there is no record and no process of the task.
pub fn rebuild(id: &TaskId, folder: &TaskFolder, expected: Option<&Expected>) -> Result<()> {
    let path = folder.process_record();
    let evidence = evidence::look_for(id, folder).context(|| "cannot search the machine's processes".into())?;
    let run = match evidence {
        Evidence::Run(run) => run,
        Evidence::Nothing => return set_aside(&path),
        Evidence::Unmarked(pid) => {
            return Err(Error::Failed(format!(
                "process {pid}, which works in the task's folder, may be the task; end that process"
            )));
        }
    };
    let text = record_of(&run, folder, expected).context(|| "cannot describe the task's run".into())?;
    make_folder(&folder.0, 0o711, None)?;
    if overwrite(&path, &text).is_err() {
        set_aside(&path)?;
        replace_file(&path, &text, false)?;
    }
    warn!(task = %id, "{path:?} was lost or damaged, and has been written afresh from the task's processes");
    Ok(())
}

/// Gives each supervised run a folder, and sets aside a record that names another run, so that it is rebuilt.
pub fn check_records(tasks: &Path) -> Result<()> {
    let failed = || "cannot search the machine's processes".into();
    let boot = pids::boot_id().context(failed)?;
    for (marker, supervisor) in evidence::supervised_runs(tasks).context(failed)? {
        let folder = TaskFolder(tasks.join(marker.task.as_str()));
        let checked = match Record::read(&folder) {
            Ok(Stored::Missing) => make_folder(&folder.0, 0o711, None),
            Ok(Stored::Intact(record)) if record.header.supervisor != supervisor || record.header.boot != boot => {
                set_aside(&folder.process_record())
            }
            // Anything else that is wrong shows when the task is inspected.
            _ => Ok(()),
        };
        if let Err(error) = checked {
            warn!(task = %marker.task, "the task runs, and its record does not say so: {error}");
        }
    }
    Ok(())
}

/// Rewrites the file in place, since the supervisor will append the exit code to the file that it has open.
fn overwrite(path: &Path, text: &[u8]) -> io::Result<()> {
    let mut file = OpenOptions::new().read(true).append(true).open(path)?;
    file.set_len(0)?;
    file.write_all(text)
}

fn record_of(run: &LiveRun, folder: &TaskFolder, expected: Option<&Expected>) -> io::Result<Vec<u8>> {
    let marker = run.marker.to_string();
    let stop_signal = expected.and_then(|expected| signal::parse(expected.stop_signal.as_deref()?).ok());
    // Only the paths of the cgroups are used from here on.
    let any_limits = Limits { cpu_millis: Some(0), memory_bytes: Some(0) };
    let header = Header {
        format: FORMAT,
        run: number_of(&run.marker, folder),
        boot: pids::boot_id()?,
        cgroups: Cgroups::plan(&marker, any_limits),
        marker,
        supervisor: run.supervisor.unwrap_or(Identity::NOBODY),
        started_micros: run.marker.started_micros,
        stop_signal: stop_signal.unwrap_or(Signal::TERM).as_raw(),
        address: expected.map_or(Ipv4Addr::LOCALHOST.into(), |expected| expected.address),
    };
    let mut text = serde_json::to_vec(&header)?;
    if let Some(main) = run.main {
        let pipe = evidence::output_pipe(main).unwrap_or_default();
        text.push(b'\n');
        text.extend(serde_json::to_vec(&Entry::Started(Started { main, pipe }))?);
    }
    Ok(text)
}

/// The number of the newest log, or the next if that log was last written before the run began.
fn number_of(marker: &Marker, folder: &TaskFolder) -> u64 {
    // A file's time comes from a coarser clock than the marker's, and may lag by a tick.
    const TICK_MICROS: i64 = 10_000;
    let Some((run, segment)) = folder.log_segments().unwrap_or_default().pop() else { return 1 };
    let written = fs::metadata(folder.log_segment(run, segment)).and_then(|log| log.modified());
    match written.ok().and_then(|time| jiff::Timestamp::try_from(time).ok()) {
        Some(written) if written.as_microsecond() + TICK_MICROS < marker.started_micros => run.saturating_add(1),
        _ => run,
    }
}
