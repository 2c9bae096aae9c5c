//! Finds out whether the agent's own disk takes writes, before a task has to fail for it.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::context::Context;
use super::inputs::Input;
use super::journal::WRITE_DEADLINE;

const INTERVAL: Duration = Duration::from_secs(60);
/// The pause while the disk fails, and the least pause at any time.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(2);

pub(super) async fn run(context: Context) {
    let mut told = None;
    let mut tell = async |fault: Option<String>| {
        if told != fault {
            told = fault.clone();
            context.inbox.tell(Input::DiskFault(fault)).await;
        }
    };
    let mut is_failing = false;
    loop {
        sleep(SHORTEST_INTERVAL).await;
        if !is_failing {
            let _ = timeout(INTERVAL, context.disk_in_doubt.notified()).await;
        }
        let mut write = pin!(context.parts.host.try_disk());
        let Ok(written) = timeout(WRITE_DEADLINE, &mut write).await else {
            tell(Some(format!("the agent's disk has not answered for {} s", WRITE_DEADLINE.as_secs()))).await;
            is_failing = true;
            let _ = write.await;
            continue;
        };
        is_failing = written.is_err();
        tell(written.err().map(|error| format!("the agent cannot write to its data folder: {error}"))).await;
    }
}
