//! Readiness and liveness checks of one run of a task.

use std::time::Duration;

use futures::StreamExt;
use tokio::time::{sleep, timeout};

use super::context::Context;
use super::decide::{TaskNews, TaskRef};
use super::inputs::Input;
use super::layout::task_id;
use crate::api::{Check, Span, Task, backoff};
use crate::workload::{ExecRequest, TaskId};

const LIVENESS_DELAY: Span = Span::seconds(10);
const INTERVAL: Span = Span::seconds(5);
const TIMEOUT: Span = Span::seconds(3);
const FAILURES: u32 = 3;
/// Until a task is first ready, the pause between its checks starts at this and grows to `EAGER_LIMIT`.
const EAGER_FIRST: Duration = Duration::from_millis(20);
const EAGER_LIMIT: Duration = Duration::from_millis(500);
/// This many failures of those early, frequent checks count as one ordinary failure.
const EAGER_PER_FAILURE: u32 = 3;

struct Checker {
    context: Context,
    task: TaskRef,
    id: TaskId,
    spec: Task,
}

pub(super) async fn run(context: Context, task: TaskRef, spec: Task) {
    let checker = Checker { context, task, id: task_id(task.allocation, &spec.name), spec };
    futures::join!(checker.readiness(), checker.liveness());
}

impl Checker {
    async fn readiness(&self) {
        let Some(check) = &self.spec.readiness else { return };
        let (interval, allowed) = interval_and_failure_limit(check);
        sleep(check.delay.unwrap_or_default().0).await;
        let mut failures = 0;
        let mut was_ready = false;
        let mut told = None;
        loop {
            let verdict = self.check(check).await;
            failures = if verdict.is_ok() { 0 } else { u32::saturating_add(failures, 1) };
            was_ready |= verdict.is_ok();
            let counts = verdict.is_ok() || failures / if was_ready { 1 } else { EAGER_PER_FAILURE } >= allowed;
            if counts && told.replace(verdict.clone()).as_ref() != Some(&verdict) {
                self.tell(TaskNews::Readiness(verdict)).await;
            }
            sleep(if was_ready { interval } else { backoff(failures, EAGER_FIRST, EAGER_LIMIT.min(interval)) }).await;
        }
    }

    async fn liveness(&self) {
        let Some(check) = &self.spec.liveness else { return };
        let (interval, allowed) = interval_and_failure_limit(check);
        sleep(check.delay.unwrap_or(LIVENESS_DELAY).0).await;
        let mut failures = 0;
        loop {
            match self.check(check).await {
                Ok(()) => failures = 0,
                Err(why) if failures + 1 >= allowed => return self.tell(TaskNews::Dead(why)).await,
                Err(_) => failures += 1,
            }
            sleep(interval).await;
        }
    }

    async fn tell(&self, news: TaskNews) {
        self.context.inbox.tell(Input::Task(self.task, news)).await;
    }

    async fn check(&self, check: &Check) -> Result<(), String> {
        let limit = check.timeout.unwrap_or(TIMEOUT);
        let attempt = async {
            let (port, path) = match (&check.tcp, &check.http) {
                (Some(port), _) => (port, None),
                (None, Some(http)) => (&http.port, Some(http.path.as_deref().unwrap_or("/"))),
                (None, None) => return run_command(&self.context, &self.id, &check.command).await,
            };
            let port = port.resolve(&self.spec.ports).ok_or_else(|| format!("the task has no port named {port}"))?;
            let address = self.context.parts.runtime.check_address(&self.id, port).await;
            self.context.parts.host.check(address.map_err(|error| error.to_string())?, path).await
        };
        timeout(limit.0, attempt).await.unwrap_or_else(|_| Err(format!("no answer within {limit}")))
    }
}

/// Succeeds if the command, run inside the task, exits with 0. Dropping the future kills it.
pub(super) async fn run_command(context: &Context, id: &TaskId, command: &[String]) -> Result<(), String> {
    let request = ExecRequest { command: command.to_vec(), ..ExecRequest::default() };
    let mut exec = context.parts.runtime.exec(id, request).await.map_err(|error| error.to_string())?;
    // The command's output is not quoted, because it may show the task's secrets to anyone who can read a status.
    while let Some(Ok(_)) = exec.output.next().await {}
    match exec.control.wait().await.map_err(|error| error.to_string())? {
        0 => Ok(()),
        code => Err(format!("the command exited with code {code}")),
    }
}

/// Returns the interval between checks, and how many must fail in a row for the check to count as failing.
fn interval_and_failure_limit(check: &Check) -> (Duration, u32) {
    (check.interval.unwrap_or(INTERVAL).0.max(EAGER_FIRST), check.failures.unwrap_or(FAILURES).max(1))
}
