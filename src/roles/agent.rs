//! An agent in this process.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Barrier, oneshot};
use tokio_util::task::AbortOnDropHandle;

use crate::agent::{self, JournalError, Shutdown, machine};

/// Where a node answers for `.berth` names unless it is told otherwise.
pub const DEFAULT_DNS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 153)), 53);

/// Dropping it is a crash, which leaves its tasks running.
pub struct Running {
    shutdown: oneshot::Sender<Shutdown>,
    agent: AbortOnDropHandle<Result<Vec<String>, JournalError>>,
}

impl Running {
    /// Ends only if the agent fails. Safe to cancel.
    pub async fn wait(&mut self) -> anyhow::Result<()> {
        Ok((&mut self.agent).await?.map(drop)?)
    }

    /// Stops the consumers, unmounts, waits for `peers`, then stops the plugins. Names what is left when the time is up.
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

/// Returns once the data folder is taken.
pub async fn start(setup: machine::Setup) -> anyhow::Result<Running> {
    let (config, parts) = machine::open(setup).await?;
    let (shutdown, mode) = oneshot::channel();
    let agent = tokio::spawn(agent::run(config, parts, async { mode.await.unwrap_or(Shutdown::Leave) }));
    Ok(Running { shutdown, agent: AbortOnDropHandle::new(agent) })
}
