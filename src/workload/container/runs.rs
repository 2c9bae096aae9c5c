//! Tracks which container is a task's latest run. Each run has its own container, so that the
//! previous run keeps its log.

use std::fs;
use std::net::IpAddr;

use bollard::Docker;
use bollard::errors::Error as ApiError;
use bollard::models::{ContainerInspectResponse, ContainerState, ContainerStateStatusEnum};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::engine::{Answer, QUICK, call, found};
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
            let exit =
                Exit { code: None, signal: None, out_of_memory: false, cut_short: false, started, finished: started };
            let number = self.run;
            let container = self.container(self.run);
            Run { number, container, state: State::Exited(exit), details: Box::default() }
        })))
    }

    pub async fn look_up(&self, docker: &Docker, number: u64) -> Result<Option<Run>> {
        let container = self.container(number);
        let details = found(inspect(docker, &container).await);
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

pub async fn inspect(docker: &Docker, container: &str) -> Answer<ContainerInspectResponse> {
    call(QUICK, async { with_known_states(docker.inspect_container(container, None).await) }).await
}

/// Reads an inspection or a listing again if it has one of Podman's own states, such as `stopped`. The name of the
/// state is left out, since the fields beside it say whether the container runs.
pub fn with_known_states<T: DeserializeOwned>(
    answer: std::result::Result<T, ApiError>,
) -> std::result::Result<T, ApiError> {
    let Err(ApiError::JsonDataError { contents, .. }) = &answer else { return answer };
    let mut reply: Value = serde_json::from_str(contents)?;
    match &mut reply {
        Value::Array(listed) => listed.iter_mut().filter_map(|it| it.get_mut("State")).for_each(|it| drop(it.take())),
        inspected => drop(inspected.pointer_mut("/State/Status").map(Value::take)),
    }
    Ok(T::deserialize(reply)?)
}

/// `None` for a container that was created but never ran.
fn read_state(state: &ContainerState) -> Option<State> {
    // "Never" is written as the year 1.
    let time = |text: &Option<String>| text.as_ref()?.parse().ok().filter(|time| *time > Timestamp::UNIX_EPOCH);
    let started = time(&state.started_at);
    // Podman does not count a paused or stopping container as running.
    let is_stopping = state.status == Some(ContainerStateStatusEnum::STOPPING);
    if is_stopping || [state.running, state.paused].contains(&Some(true)) {
        return Some(State::Running { since: started.unwrap_or_default() });
    }
    // After a loss of power, Podman gives the code 0 for a container whose end it has not seen.
    let finished = time(&state.finished_at);
    let code = state.exit_code.filter(|_| finished.is_some()).and_then(|code| i32::try_from(code).ok());
    Some(State::Exited(Exit {
        code,
        // The engine reports only the code, so a program that exits with 137 reads as killed.
        signal: code.filter(|code| (129..=192).contains(code)).map(|code| code - 128),
        out_of_memory: state.oom_killed == Some(true) && code != Some(0),
        cut_short: false,
        started: started?,
        finished: finished.or(started)?,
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

    #[test]
    fn podmans_own_state_is_read_and_an_end_that_it_has_not_seen_has_no_code() {
        let code = |finished: &str| {
            let state = serde_json::json!({
                "Status": "stopped", "Running": false, "ExitCode": 0,
                "StartedAt": "2026-01-01T00:00:00Z", "FinishedAt": finished,
            });
            let contents = serde_json::json!({"State": state}).to_string();
            assert!(serde_json::from_str::<ContainerInspectResponse>(&contents).is_err());
            let failure = ApiError::JsonDataError { message: String::new(), contents, column: 0 };
            let details: ContainerInspectResponse = with_known_states(Err(failure)).unwrap();
            let Some(State::Exited(exit)) = read_state(&details.state.unwrap()) else { panic!("it has exited") };
            exit.code
        };
        assert_eq!(code("2026-01-01T00:00:01Z"), Some(0));
        assert_eq!(code("0001-01-01T00:00:00Z"), None);
    }
}
