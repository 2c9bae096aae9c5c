//! An agent in this process.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Barrier, oneshot};
use tokio_util::task::AbortOnDropHandle;

use crate::agent::{self, JournalError, Shutdown, machine};

/// Where a node answers for `.berth` names unless it is told otherwise.
pub const DEFAULT_DNS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 153)), 53);

/// A running agent. Dropping it has the effect of a crash, so the agent's tasks keep running.
pub struct Running {
    shutdown: oneshot::Sender<Shutdown>,
    agent: AbortOnDropHandle<Result<Vec<String>, JournalError>>,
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

    /// Stops the agent alone. Its tasks and mounts stay for the next one to adopt.
    pub async fn leave(self) {
        self.stop(Shutdown::Leave).await;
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
    let (config, parts) = machine::open(setup).await?;
    let (shutdown, mode) = oneshot::channel();
    let agent = tokio::spawn(agent::run(config, parts, async { mode.await.unwrap_or(Shutdown::Leave) }));
    Ok(Running { shutdown, agent: AbortOnDropHandle::new(agent) })
}
