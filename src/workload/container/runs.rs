//! Tracks which container is a task's latest run. Each run has its own container, so that the
//! previous run keeps its log.

use std::fs;
use std::net::IpAddr;

use bollard::Docker;
use bollard::models::{ContainerInspectResponse, ContainerState};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::engine::{QUICK, call, found};
use crate::workload::folder::{Stored, TaskFolder, replace_file};
use crate::workload::{Context, Error, Exit, Result, State};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    /// The prefix of each container's name. It differs between agents that share an engine.
    pub name: String,
    /// The last run known to have begun, counted from 1.
    pub run: u64,
    pub started_micros: i64,
    /// Set before the engine is asked for the next run, and until its answer is known.
    pub starting: bool,
    pub address: IpAddr,
    /// The address of the engine that was asked for the last run. Older records lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub engine: Option<String>,
}

impl Record {
    pub fn read(folder: &TaskFolder) -> Result<Stored<Self>> {
        let path = folder.container_record();
        match fs::read(&path) {
            Ok(text) => Stored::parse(&path, &text),
            Err(error) => Stored::from_failure(&path, error),
        }
    }

    pub fn load(folder: &TaskFolder) -> Result<Option<Self>> {
        Self::read(folder)?.unless_damaged()
    }

    /// Synced, unlike a process's record, because containers are still there after a loss of power.
    pub fn store(&self, folder: &TaskFolder) -> Result<()> {
        let text = serde_json::to_vec(self).context(|| "cannot record the task".into())?;
        replace_file(&folder.container_record(), &text, true)
    }

    pub fn container(&self, run: u64) -> String {
        format!("{}-{run}", self.name)
    }

    pub async fn latest(&self, docker: &Docker) -> Result<Option<Run>> {
        if self.starting
            && let Some(run) = self.look_up(docker, self.run + 1).await?
        {
            return Ok(Some(run));
        }
        if self.run == 0 {
            return Ok(None);
        }
        Ok(Some(self.look_up(docker, self.run).await?.unwrap_or_else(|| {
            // Someone deleted the container, which the engine allows only once it is dead.
            let started = Timestamp::from_microsecond(self.started_micros).unwrap_or_default();
            let exit = Exit { code: None, signal: None, out_of_memory: false, started, finished: started };
            let number = self.run;
            let container = self.container(self.run);
            Run { number, container, state: State::Exited(exit), details: Box::default() }
        })))
    }

    pub async fn look_up(&self, docker: &Docker, number: u64) -> Result<Option<Run>> {
        let container = self.container(number);
        let details = found(call(QUICK, docker.inspect_container(&container, None)).await);
        let Some(details) = details.map_err(|failure| failure.during("inspect the container"))? else {
            return Ok(None);
        };
        let Some(state) = &details.state else {
            return Err(Error::Engine(format!("the container engine does not say whether {container} runs")));
        };
        let state = read_state(state);
        Ok(state.map(|state| Run { number, container, state, details: Box::new(details) }))
    }
}

pub struct Run {
    pub number: u64,
    pub container: String,
    pub state: State,
    pub details: Box<ContainerInspectResponse>,
}

impl Run {
    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running { .. })
    }
}

/// `None` for a container that was created but never ran.
fn read_state(state: &ContainerState) -> Option<State> {
    // "Never" is written as the year 1.
    let time = |text: &Option<String>| text.as_ref()?.parse().ok().filter(|time| *time > Timestamp::UNIX_EPOCH);
    let started = time(&state.started_at);
    // Podman does not count a paused or stopping container as running.
    let is_stopping = state.status == Some(bollard::models::ContainerStateStatusEnum::STOPPING);
    if is_stopping || [state.running, state.paused].contains(&Some(true)) {
        return Some(State::Running { since: started.unwrap_or_default() });
    }
    let code = state.exit_code.and_then(|code| i32::try_from(code).ok());
    Some(State::Exited(Exit {
        code,
        // The engine reports only the code, so a program that exits with 137 reads as killed.
        signal: code.filter(|code| (129..=192).contains(code)).map(|code| code - 128),
        out_of_memory: state.oom_killed == Some(true) && code != Some(0),
        started: started?,
        finished: time(&state.finished_at).or(started)?,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_record_of_format_1_still_names_its_container() {
        let stored = include_bytes!("format-1.record");
        let dir = tempfile::tempdir().unwrap();
        let folder = TaskFolder(dir.path().into());
        fs::write(folder.container_record(), stored).unwrap();

        let record = Record::load(&folder).unwrap().unwrap();
        let container = record.container(record.run);
        assert!(container.starts_with("berth-") && container.ends_with(".c-1"), "{container}");
        assert!(!record.starting);
        record.store(&folder).unwrap();
        assert_eq!(fs::read(folder.container_record()).unwrap(), stored);
    }
}
