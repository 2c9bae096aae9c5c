//! Keeps the end of each removed task's log in memory, so that it can still be read after a rollout or a deletion.

use std::collections::VecDeque;
use std::time::Duration;

use futures::TryStreamExt;
use tokio::time::{Instant, timeout};

use crate::api::{AllocationOrder, Key, LastLog, Timestamp};
use crate::workload::{LogOptions, Runtime, TaskId};
use parking_lot::Mutex;

const KEPT_FOR: Duration = Duration::from_secs(3600);
const MOST_LOGS: usize = 256;
const LINES: u64 = 500;
const BYTES: usize = 32 << 10;
/// The task's removal waits for this.
const READ_TIMEOUT: Duration = Duration::from_secs(2);

/// The oldest comes first.
#[derive(Default)]
pub(super) struct LastLogs(VecDeque<(Instant, LastLog)>);

impl LastLogs {
    /// Those of the job or the allocation with this key.
    pub fn of(&self, key: &Key) -> Vec<LastLog> {
        let fresh = self.0.iter().filter(|(since, _)| since.elapsed() < KEPT_FOR).map(|(_, log)| log);
        fresh
            .filter(|log| log.namespace == key.namespace && [&log.job, &log.allocation].contains(&&key.name))
            .cloned()
            .collect()
    }

    fn add(&mut self, log: LastLog) {
        // A removal that fails is repeated.
        let is_same = |old: &LastLog| {
            (&old.namespace, &old.allocation, &old.task) == (&log.namespace, &log.allocation, &log.task)
        };
        self.0.retain(|(since, old)| since.elapsed() < KEPT_FOR && !is_same(old));
        self.0.drain(..self.0.len().saturating_sub(MOST_LOGS - 1));
        self.0.push_back((Instant::now(), log));
    }
}

/// Says whose log it is.
pub(super) fn heading(order: &AllocationOrder, task: usize, removed: Timestamp) -> Option<LastLog> {
    Some(LastLog {
        namespace: order.key.namespace.clone(),
        job: order.spec.job.clone(),
        allocation: order.key.name.clone(),
        index: order.spec.index,
        task: order.spec.tasks.get(task)?.name.clone(),
        removed,
        text: String::new(),
    })
}

pub(super) async fn keep(kept: &Mutex<LastLogs>, runtime: &dyn Runtime, id: &TaskId, heading: LastLog) {
    let read = async {
        let chunks = runtime.logs(id, LogOptions { follow: false, tail: Some(LINES), previous: false }).await?;
        chunks
            .try_fold(Vec::new(), async |mut end, chunk| {
                end.extend_from_slice(&chunk);
                end.drain(..end.len().saturating_sub(BYTES));
                Ok(end)
            })
            .await
    };
    if let Ok(Ok(end)) = timeout(READ_TIMEOUT, read).await
        && !end.is_empty()
    {
        let text = String::from_utf8_lossy(&end).into_owned();
        kept.lock().add(LastLog { text, ..heading });
    }
}
