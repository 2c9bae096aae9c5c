//! Runs a command in a container.

use std::fs;
use std::time::Duration;

use async_trait::async_trait;
use bollard::Docker;
use bollard::container::LogOutput;
use bollard::exec::{StartExecOptions, StartExecResults};
use bollard::models::{ExecConfig, ExecInspectResponse};
use bollard::query_parameters::ResizeExecOptions;
use futures::StreamExt;
use rustix::process::Signal;

use super::engine::{Failure, QUICK, SLOW, call};
use crate::workload::process::pids::{self, Identity};
use crate::workload::{Exec, ExecControl, ExecOutput, ExecRequest, Result, TerminalSize, blocking, not_running};

/// The engine has no call that waits for a command, so it is polled at intervals that grow to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(5);

pub async fn exec(docker: &Docker, container: &str, request: ExecRequest) -> Result<Exec> {
    let failed = |failure: Failure| failure.during("run the command");
    let config = ExecConfig {
        cmd: Some(request.command),
        attach_stdin: Some(request.stdin),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        tty: Some(request.tty.is_some()),
        ..ExecConfig::default()
    };
    let id = call(QUICK, docker.create_exec(container, config)).await.map_err(failed)?.id;
    let mut control = Control { command: Command { docker: docker.clone(), id }, ended: false };
    let options = StartExecOptions { tty: request.tty.is_some(), ..StartExecOptions::default() };
    let started = call(SLOW, docker.start_exec(&control.command.id, Some(options))).await.map_err(failed)?;
    let StartExecResults::Attached { output, input } = started else { return Err(not_running()) };
    if let Some(size) = request.tty {
        // Fails if the command has ended already.
        let _ = control.resize(size).await;
    }
    let output = output.map(|chunk| match chunk {
        Ok(LogOutput::StdErr { message }) => Ok(ExecOutput::Stderr(message)),
        Ok(other) => Ok(ExecOutput::Stdout(other.into_bytes())),
        Err(error) => Err(Failure::from(error).during("read the command's output")),
    });
    Ok(Exec { stdin: request.stdin.then_some(input), output: output.boxed(), control: Box::new(control) })
}

#[derive(Clone)]
struct Command {
    docker: Docker,
    id: String,
}

impl Command {
    /// Asks about the command until `pick` finds what it wants.
    async fn watch<T>(&self, pick: impl Fn(ExecInspectResponse) -> Option<T>) -> Result<T> {
        let mut pause = FIRST_PAUSE;
        loop {
            let state = call(QUICK, self.docker.inspect_exec(&self.id)).await;
            if let Some(picked) = pick(state.map_err(|failure| failure.during("check on the command"))?) {
                return Ok(picked);
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Kills the command. The engine has no call for that, but it gives the command's pid on the host.
    async fn kill(self) -> Option<()> {
        let begun = |state: ExecInspectResponse| (state.pid > Some(0) || exit_code(&state).is_some()).then_some(state);
        let state = tokio::time::timeout(QUICK, self.watch(begun)).await.ok()?.ok()?;
        let pid = u32::try_from(state.pid?).ok().filter(|_| state.running == Some(true))?;
        let container = state.container_id?;
        let own = container.clone();
        let out_of_reach = blocking(move || Ok(kill_family(pid, &own))).await.ok()??;
        if !out_of_reach.is_empty() {
            let command = ["kill", "-9"].map(String::from).into_iter().chain(out_of_reach).collect();
            let config = ExecConfig { cmd: Some(command), ..ExecConfig::default() };
            let id = call(QUICK, self.docker.create_exec(&container, config)).await.ok()?.id;
            let options = StartExecOptions { detach: true, ..StartExecOptions::default() };
            call(SLOW, self.docker.start_exec(&id, Some(options))).await.ok()?;
        }
        Some(())
    }
}

fn exit_code(state: &ExecInspectResponse) -> Option<i32> {
    state.exit_code.filter(|_| state.running != Some(true))?.try_into().ok()
}

/// Kills `pid` and its descendants. Returns the pids, inside the container, of those that the agent may not signal.
fn kill_family(pid: u32, container: &str) -> Option<Vec<String>> {
    let leader = Identity::of(pid).ok()?;
    // The pid may have been reused, or be one of another machine or namespace.
    if !fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?.contains(container) {
        return None;
    }
    let survivor = |member: Identity| {
        member.open().ok()??.signal(Signal::KILL).err()?;
        let status = fs::read_to_string(format!("/proc/{}/status", member.pid)).ok()?;
        Some(status.lines().find_map(|line| line.strip_prefix("NSpid:"))?.split_whitespace().last()?.into())
    };
    Some(pids::family(|process| process == leader).ok()?.into_iter().filter_map(survivor).collect())
}

struct Control {
    command: Command,
    ended: bool,
}

#[async_trait]
impl ExecControl for Control {
    async fn resize(&mut self, size: TerminalSize) -> Result<()> {
        let options = ResizeExecOptions { h: size.rows.into(), w: size.columns.into() };
        let resized = call(QUICK, self.command.docker.resize_exec(&self.command.id, options)).await;
        resized.map_err(|failure| failure.during("resize the terminal"))
    }

    async fn wait(&mut self) -> Result<i32> {
        let code = self.command.watch(|state| exit_code(&state)).await?;
        self.ended = true;
        Ok(code)
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        if let (false, Ok(executor)) = (self.ended, tokio::runtime::Handle::try_current()) {
            executor.spawn(self.command.clone().kill());
        }
    }
}
