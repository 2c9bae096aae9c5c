//! Finds a task's run among the machine's processes, without its record.
//!
//! A supervisor has the run's marker as its argument, and holds the task's folder open. Every other process of the run
//! inherits the marker in its environment, and in the name of its cgroup if it has limits. Every release has left
//! these traces, so a run is found whichever release started it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::pids::{self, Identity, unless_gone};
use super::record::MARKER_VARIABLE;
use super::supervisor::PROCESS_NAME;
use crate::workload::TaskId;
use crate::workload::folder::TaskFolder;

/// A run that has a live process.
pub struct LiveRun {
    pub marker: Marker,
    /// This is `None` if the supervisor has been killed.
    pub supervisor: Option<Identity>,
    pub main: Option<Identity>,
}

/// Names one run of one task.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Marker {
    pub task: TaskId,
    pub started_micros: i64,
}

impl Marker {
    fn parse(text: &str) -> Option<Self> {
        let (task, started) = text.rsplit_once('.')?;
        Some(Self { task: TaskId::parse(task)?, started_micros: started.parse().ok()? })
    }
}

impl std::fmt::Display for Marker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.task, self.started_micros)
    }
}

pub enum Evidence {
    Run(LiveRun),
    /// This process works in the task's folder and bears no marker. It may be the task's, or someone's shell.
    Unmarked(u32),
    Nothing,
}

/// Finds the runs whose supervisors hold a folder in `tasks` open.
pub fn supervised_runs(tasks: &Path) -> io::Result<Vec<(Marker, Identity)>> {
    let mut runs = Vec::new();
    for process in pids::all()? {
        let pid = process.identity.pid;
        if let Some(marker) = supervisor_marker(pid)?
            && holds_open(pid, &tasks.join(marker.task.as_str()))?
        {
            runs.push((marker, process.identity));
        }
    }
    // Between its fork and its exec, a supervisor's child looks like the supervisor.
    runs.sort_by_key(|(marker, process)| (marker.clone(), process.age_order()));
    runs.dedup_by(|later, earlier| later.0 == earlier.0);
    Ok(runs)
}

pub fn look_for(task: &TaskId, folder: &TaskFolder) -> io::Result<Evidence> {
    let tasks = folder.0.parent().unwrap_or(&folder.0);
    if let Some((marker, supervisor)) = supervised_runs(tasks)?.into_iter().find(|(marker, _)| marker.task == *task) {
        let main = pids::oldest_child(supervisor)?;
        return Ok(Evidence::Run(LiveRun { marker, supervisor: Some(supervisor), main }));
    }
    // The scan is made twice, since it can miss a process that forks and exits meanwhile.
    match look_for_orphans(task, folder)? {
        Evidence::Nothing => look_for_orphans(task, folder),
        evidence => Ok(evidence),
    }
}

fn look_for_orphans(task: &TaskId, folder: &TaskFolder) -> io::Result<Evidence> {
    let mut runs: BTreeMap<Marker, Vec<Identity>> = BTreeMap::new();
    // Another agent on this machine may have a task of the same id, if its data folder is a copy of this one.
    let mut foreign = Vec::new();
    let mut unmarked = None;
    for process in pids::all()? {
        let pid = process.identity.pid;
        if let Some(marker) = supervisor_marker(pid)? {
            if !holds_open(pid, &folder.0)? {
                foreign.push(marker);
            }
            continue;
        }
        let environment = read_words(pid, "environ")?;
        let inherited = variable(&environment, MARKER_VARIABLE).and_then(Marker::parse);
        let marker = match inherited {
            Some(marker) => Some(marker),
            None => cgroup_marker(pid)?,
        };
        match marker.filter(|marker| marker.task == *task) {
            Some(marker) if has_path_of_another_folder(&environment, task, folder) => foreign.push(marker),
            Some(marker) => runs.entry(marker).or_default().push(process.identity),
            None if works_in(pid, &folder.work())? => unmarked = Some(pid),
            None => {}
        }
    }
    runs.retain(|marker, _| !foreign.contains(marker));
    if let Some((marker, members)) = runs.pop_last() {
        let main = members.into_iter().min_by_key(|member| member.age_order());
        return Ok(Evidence::Run(LiveRun { marker, supervisor: None, main }));
    }
    Ok(unmarked.map_or(Evidence::Nothing, Evidence::Unmarked))
}

/// The inode of the pipe that is the process's standard output, if it is one.
pub fn output_pipe(process: Identity) -> Option<u64> {
    let target = fs::read_link(format!("/proc/{}/fd/1", process.pid)).ok()?;
    target.to_str()?.strip_prefix("pipe:[")?.strip_suffix(']')?.parse().ok()
}

fn read_words(pid: u32, file: &str) -> io::Result<Vec<String>> {
    let bytes = unless_gone(fs::read(format!("/proc/{pid}/{file}")))?.unwrap_or_default();
    Ok(bytes.split(|byte| *byte == 0).map(|word| String::from_utf8_lossy(word).into_owned()).collect())
}

fn variable<'a>(environment: &'a [String], name: &str) -> Option<&'a str> {
    environment.iter().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
}

fn supervisor_marker(pid: u32) -> io::Result<Option<Marker>> {
    Ok(match read_words(pid, "cmdline")?.as_slice() {
        [name, marker, ..] if name == PROCESS_NAME => Marker::parse(marker),
        _ => None,
    })
}

fn cgroup_marker(pid: u32) -> io::Result<Option<Marker>> {
    let memberships = read_words(pid, "cgroup")?.concat();
    Ok(memberships.lines().find_map(|line| Marker::parse(line.rsplit_once("/berth-")?.1)))
}

fn has_path_of_another_folder(environment: &[String], task: &TaskId, folder: &TaskFolder) -> bool {
    let any_bin = Path::new(task.as_str()).join("bin");
    let mut entries = variable(environment, "PATH").unwrap_or_default().split(':').map(Path::new);
    entries.any(|entry| entry.ends_with(&any_bin) && entry != folder.bin())
}

/// Only a process of the agent's own user counts, since any user can give a program the supervisor's name.
fn holds_open(pid: u32, folder: &Path) -> io::Result<bool> {
    let owner = unless_gone(fs::metadata(format!("/proc/{pid}")))?.map(|process| process.uid());
    if owner != Some(rustix::process::geteuid().as_raw()) {
        return Ok(false);
    }
    let Some(descriptors) = unless_gone(fs::read_dir(format!("/proc/{pid}/fd")))? else { return Ok(false) };
    for descriptor in descriptors {
        let target = unless_gone(descriptor.and_then(|descriptor| fs::read_link(descriptor.path())))?;
        if target.is_some_and(|target| target == folder || target == once_deleted(folder)) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn works_in(pid: u32, folder: &Path) -> io::Result<bool> {
    let current = unless_gone(fs::read_link(format!("/proc/{pid}/cwd")))?;
    Ok(current.is_some_and(|current| current.starts_with(folder) || current == once_deleted(folder)))
}

/// How the kernel shows the path of something that has been deleted.
fn once_deleted(path: &Path) -> PathBuf {
    let mut text = OsString::from(path);
    text.push(" (deleted)");
    text.into()
}
