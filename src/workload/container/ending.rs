//! Waits for a container's end, and finds out what the engine's record of the container leaves out about it.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::pin::pin;
use std::time::Duration;

use bollard::Docker;
use bollard::errors::Error as ApiError;
use bollard::query_parameters::EventsOptions;
use futures::{Stream, StreamExt, TryStreamExt};
use jiff::Timestamp;
use tokio::time::timeout;

use super::engine::{Brand, QUICK, call};
use super::runs::Run;
use crate::workload::{Exit, Result, State, blocking};

/// Podman may be set to keep no events, so a wait on them ends this often to look at the container.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(30);
const KILLED: i32 = 128 + libc::SIGKILL;

/// Returns when the container may have ended. It was last seen running at `seen`.
pub async fn await_end(docker: &Docker, brand: Brand, run: &Run, seen: Timestamp) {
    match brand {
        Brand::Docker => drop(pin!(docker.wait_container(&run.container, None)).next().await),
        // Podman 4 serves a wait by looking at the container every nanosecond, which takes a whole core.
        Brand::Podman => {
            let mut events = pin!(events(docker, run, seen, None).try_skip_while(|event| {
                std::future::ready(Ok(!["die", "died", "cleanup", "remove"].contains(&event.as_str())))
            }));
            let _ = timeout(LOOK_AGAIN_AFTER, events.next()).await;
        }
    }
}

/// The run's state, with the cause of its end where that changes what the exit code means.
pub async fn explained(docker: &Docker, brand: Brand, run: &Run) -> Result<State> {
    let State::Exited(mut exit) = run.state else { return Ok(run.state) };
    let has_limit = run.details.host_config.as_ref().is_some_and(|config| config.memory > Some(0));
    match (exit.code, run.details.id.clone()) {
        (Some(0), _) if brand == Brand::Docker => exit.cut_short = was_stopped(docker, run, exit).await?,
        // Podman 4 does not notice a kill for memory, but the kernel logs it.
        (Some(KILLED), Some(id)) if has_limit && !exit.out_of_memory => {
            exit.out_of_memory = blocking(move || Ok(names_memory_kill(&kernel_log(), &id))).await?;
        }
        _ => {}
    }
    Ok(State::Exited(exit))
}

/// Whether Docker has signalled the container, or can no longer tell. It forgets its events when it restarts, and it
/// stops every container before that.
async fn was_stopped(docker: &Docker, run: &Run, exit: Exit) -> Result<bool> {
    let past = events(docker, run, exit.started, Some(Timestamp::now())).try_collect::<BTreeSet<_>>();
    let seen = call(QUICK, past).await.map_err(|failure| failure.during("read the container's events"))?;
    Ok(seen.contains("kill") || !seen.contains("die"))
}

/// The names of the container's events.
fn events(
    docker: &Docker,
    run: &Run,
    since: Timestamp,
    until: Option<Timestamp>,
) -> impl Stream<Item = std::result::Result<String, ApiError>> + use<> {
    let spelled = |time: Timestamp| format!("{}.{:09}", time.as_second(), time.subsec_nanosecond());
    let container = run.details.id.clone().unwrap_or_else(|| run.container.clone());
    // A container that exits at once may log that before the time which the engine gives as its start.
    let since = Timestamp::from_second(since.as_second() - 1).unwrap_or_default();
    let filters = Some([("container".to_owned(), vec![container])].into());
    let options = EventsOptions { since: Some(spelled(since)), until: until.map(spelled), filters };
    docker.events(Some(options)).map_ok(|event| event.action.unwrap_or_default())
}

/// What the kernel still has of its log. It is empty for an agent that may not read it.
fn kernel_log() -> String {
    let mut log = Vec::new();
    let Ok(mut device) = std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg") else {
        return String::new();
    };
    // Each read gives one whole record, and fails if the buffer is too small for it.
    let mut record = [0; 8192];
    loop {
        match device.read(&mut record) {
            Ok(length @ 1..) => log.extend(&record[..length]),
            // The next record has been overwritten meanwhile.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            _ => return String::from_utf8_lossy(&log).into_owned(),
        }
    }
}

fn names_memory_kill(kernel_log: &str, container_id: &str) -> bool {
    let groups = kernel_log.lines().filter_map(|line| line.split_once("oom-kill:")?.1.split_once("task_memcg="));
    groups.into_iter().any(|(_, group)| group.contains(container_id))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_container_that_the_kernel_names_has_run_out_of_memory() {
        let log = "6,9,1,-;eth0: link up for def\n\
                   6,10,2,-;oom-kill:constraint=CONSTRAINT_MEMCG,task_memcg=/machine.slice/libpod-abc.scope,task=sh\n";
        assert!(names_memory_kill(log, "abc") && !names_memory_kill(log, "def"));
    }
}
