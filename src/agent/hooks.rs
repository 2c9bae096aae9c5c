//! Runs the `quiesce` commands of an allocation's tasks.

use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::checks::run_command;
use super::context::Context;
use super::decide::Hook;
use super::inputs::Input;
use super::layout::task_id;
use crate::api::{AllocationId, AllocationOrder, Name, Quiesce, Span};

/// A task that is left paused is down, so an `after` that fails is tried again.
const AFTER_ATTEMPTS: u32 = 3;
const AFTER_RETRY: Duration = Duration::from_millis(500);

pub(super) fn run(context: &Context, jobs: &mut JoinSet<()>, uid: AllocationId, order: &AllocationOrder, hook: Hook) {
    let tasks = order.spec.tasks.iter().filter_map(|task| Some((task.name.clone(), task.quiesce.clone()?)));
    let (context, tasks): (_, Vec<_>) = (context.clone(), tasks.collect());
    jobs.spawn(async move {
        let result = match hook {
            Hook::Before(limit) => before(&context, uid, &tasks, limit).await,
            Hook::After => after(&context, uid, &tasks).await,
        };
        context.inbox.tell(Input::Hook(uid, result)).await;
    });
}

async fn before(context: &Context, uid: AllocationId, tasks: &[(Name, Quiesce)], limit: Span) -> Result<(), String> {
    let each = async {
        for (name, hooks) in tasks {
            let ran = run_command(context, &task_id(uid, name), &hooks.before).await;
            ran.map_err(|why| format!("quiesce.before of task {name} has failed: {why}"))?;
        }
        Ok(())
    };
    timeout(limit.0, each).await.unwrap_or_else(|_| Err(format!("quiesce.before has not ended within {limit}")))
}

/// Every task is resumed, whichever fails.
async fn after(context: &Context, uid: AllocationId, tasks: &[(Name, Quiesce)]) -> Result<(), String> {
    let resume = async |(name, hooks): &(Name, Quiesce)| {
        let mut result = Ok(());
        for attempt in 0..AFTER_ATTEMPTS {
            sleep(AFTER_RETRY * attempt).await;
            let limit = hooks.timeout();
            let ran = timeout(limit.0, run_command(context, &task_id(uid, name), &hooks.after)).await;
            result = ran.unwrap_or_else(|_| Err(format!("it has not ended within {limit}")));
            if result.is_ok() {
                break;
            }
        }
        result.map_err(|why| format!("quiesce.after of task {name} has failed, so it may still be paused: {why}"))
    };
    let mut resumed = Vec::new();
    for task in tasks.iter().filter(|(_, hooks)| !hooks.after.is_empty()) {
        resumed.push(resume(task));
    }
    futures::future::join_all(resumed).await.into_iter().collect()
}
