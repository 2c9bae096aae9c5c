//! Measures what the machine and its tasks use, when the leader asks.

use std::time::Duration;

use futures::StreamExt;
use tokio::time::{Instant, sleep, timeout_at};

use super::context::Context;
use crate::api::{Consumption, MachineConsumption, Measurement};
use crate::workload::{self, TaskId};

/// CPU rates are taken over this time. The kernel counts in hundredths of a second, so they are exact to 2% of a core.
const WINDOW: Duration = Duration::from_millis(500);
/// Measuring a task's disk means walking its files, and one that is not done by then is left out.
const DISK_TIMEOUT: Duration = Duration::from_secs(3);
const AT_ONCE: usize = 8;

pub(super) async fn measure(context: &Context, tasks: Vec<TaskId>) -> workload::Result<Measurement> {
    let of_machine = async {
        let failed = |error| workload::Error::Failed(format!("cannot measure the machine: {error}"));
        let read = async || context.parts.host.consumption(&context.config.layout.volumes).await.map_err(failed);
        let (before, began) = (read().await?, Instant::now());
        sleep(WINDOW).await;
        let after = read().await?;
        Ok(MachineConsumption { used: with_rate(before.used, after.used, began.elapsed()), ..after })
    };
    let (machine, tasks) = tokio::join!(of_machine, of_tasks(context, tasks));
    Ok(Measurement { machine: machine?, tasks })
}

async fn of_tasks(context: &Context, tasks: Vec<TaskId>) -> Vec<Option<Consumption>> {
    let runtime = &context.parts.runtime;
    let read = |id: TaskId| async move {
        let workload::Usage { cpu, memory_bytes } = runtime.usage(&id).await.ok()?;
        Some((Instant::now(), Consumption { cpu_seconds: cpu.as_secs_f64(), memory_bytes, ..Consumption::default() }))
    };
    let all = || futures::stream::iter(tasks.clone());
    let before: Vec<_> = all().map(read).buffered(AT_ONCE).collect().await;
    sleep(WINDOW).await;
    let after: Vec<_> = all().map(read).buffered(AT_ONCE).collect().await;
    let give_up = Instant::now() + DISK_TIMEOUT;
    let read_disk = |id: TaskId| async move { timeout_at(give_up, runtime.disk_usage(&id)).await.ok()?.ok() };
    let disks: Vec<_> = all().map(read_disk).buffered(AT_ONCE).collect().await;
    let combined = before.into_iter().zip(after).zip(disks).map(|((before, after), disk_bytes)| {
        let ((began, before), (ended, after)) = before.zip(after)?;
        Some(Consumption { disk_bytes, ..with_rate(before, after, ended - began) })
    });
    combined.collect()
}

fn with_rate(before: Consumption, after: Consumption, between: Duration) -> Consumption {
    let cores = (after.cpu_seconds - before.cpu_seconds) / between.as_secs_f64();
    Consumption { cpu_millis: (cores * 1000.0).round() as u64, ..after }
}
