//! An agent in this process.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Barrier, oneshot};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::systemd;
use crate::agent::{self, JournalError, Shutdown, machine};
use crate::workload::CgroupGuard;

/// Where a node answers for `.berth` names unless it is told otherwise.
pub const DEFAULT_DNS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 153)), 53);

/// systemd cuts the power 30 minutes into a shutdown, whatever is left.
const LONGEST_SHUTDOWN: Duration = Duration::from_secs(25 * 60);
/// Well below the time that systemd gives a unit to stop.
const LONGEST_PLAIN_STOP: Duration = Duration::from_secs(10);

/// A running agent. Dropping it has the effect of a crash, so the agent's tasks keep running.
pub struct Running {
    shutdown: oneshot::Sender<Shutdown>,
    agent: AbortOnDropHandle<Result<Vec<String>, JournalError>>,
    _cgroups: Option<CgroupGuard>,
}

impl Running {
    /// Ends only if the agent fails. Safe to cancel.
    pub async fn wait(&mut self) -> anyhow::Result<()> {
        Ok((&mut self.agent).await?.map(drop)?)
    }

    /// Stops the tasks that are not plugins, unmounts the volumes, waits for `peers`, and then stops the plugins.
    /// Returns what is still running or mounted when the time is up.
    pub async fn wind_down(self, within: Duration, peers: Arc<Barrier>) -> Vec<String> {
        self.stop(Shutdown::WindDown { within, peers }).await
    }

    /// Takes everything down in order before the machine goes down. The next start brings it all back.
    pub async fn stop_with_machine(self) {
        info!("the machine is going down: stopping tasks, then unmounting volumes, then stopping plugins");
        let stop = self.stop(Shutdown::WithMachine { at_most: LONGEST_SHUTDOWN });
        match systemd::with_more_time(timeout(LONGEST_SHUTDOWN + Duration::from_secs(10), stop)).await {
            Ok(remaining) if remaining.is_empty() => info!("everything is stopped and unmounted"),
            Ok(remaining) => warn!("the time is up, and these are left: {}", remaining.join(", ")),
            Err(_) => warn!("the time is up, and the agent hangs; check the disk of its data folder"),
        }
    }

    /// Stops the agent alone. Its tasks and mounts stay for the next one to adopt.
    pub async fn leave(self) {
        let mut stopping = pin!(timeout(LONGEST_SHUTDOWN, self.stop(Shutdown::Leave)));
        // Disarming a watchdog without a leader can take a whole lease.
        if timeout(LONGEST_PLAIN_STOP, &mut stopping).await.is_err() {
            systemd::with_more_time(stopping).await.ok();
        }
    }

    async fn stop(self, mode: Shutdown) -> Vec<String> {
        match self.shutdown.send(mode) {
            Ok(()) => self.agent.await.ok().and_then(Result::ok).unwrap_or_default(),
            Err(_) => Vec::new(),
        }
    }
}

/// Starts an agent, and returns once it has taken its data folder.
pub async fn start(setup: machine::Setup) -> anyhow::Result<Running> {
    let _cgroups = CgroupGuard::start();
    let (config, parts) = machine::open(setup).await?;
    let (shutdown, mode) = oneshot::channel();
    let agent = tokio::spawn(agent::run(config, parts, async { mode.await.unwrap_or(Shutdown::Leave) }));
    Ok(Running { shutdown, agent: AbortOnDropHandle::new(agent), _cgroups })
}
