//! What a worker is given beyond what any task gets: its assignment, its way to the leader, and this program.

use std::path::{Path, PathBuf};

use crate::agent::host::OwnProgram;
use crate::api::{Assignment, WORK_VARIABLE, Work};
use crate::link::{PASS_VARIABLE, Pass};
use crate::workload::{Error, HostMount, Launch, Propagation, Result};

/// Where a worker that is a container finds this program and its libraries.
const LENT: &str = "/.berth";

pub fn equip(launch: &mut Launch, work: &Work, pass: Option<Pass>, own: &OwnProgram) -> Result<()> {
    let unwritable = |error| Error::Failed(format!("cannot pass on the worker's assignment: {error}"));
    launch.env.insert(WORK_VARIABLE.into(), serde_json::to_string(work).map_err(unwritable)?);
    if let Some(pass) = pass.filter(|_| work.assignment != Assignment::Visit) {
        launch.env.insert(PASS_VARIABLE.into(), serde_json::to_string(&pass).map_err(unwritable)?);
    }
    if launch.image.is_none() {
        launch.env.extend(own.search_path.clone().map(|path| ("PATH".into(), path)));
        return Ok(());
    }
    launch.container.hostname = work.assignment.repository().map(|repository| repository.lock_host());
    lend_program(launch, own);
    Ok(())
}

/// The image may have another C library, or none, so the program is started by this machine's own loader.
fn lend_program(launch: &mut Launch, own: &OwnProgram) {
    let mut lend = |source: &Path, name: &str| {
        let target = PathBuf::from(LENT).join(name);
        let text = target.display().to_string();
        launch.host_mounts.push(HostMount {
            source: source.into(),
            target,
            read_only: true,
            propagation: Propagation::None,
        });
        text
    };
    let mut command = Vec::new();
    if let Some(loader) = &own.loader {
        let folders =
            own.library_folders.iter().enumerate().map(|(index, folder)| lend(folder, &format!("lib{index}")));
        let search = folders.collect::<Vec<_>>().join(":");
        command.extend([lend(loader, "loader"), "--library-path".into(), search]);
    }
    command.push(lend(&own.path, "berth"));
    launch.command.splice(..1.min(launch.command.len()), command);
}
