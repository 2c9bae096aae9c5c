//! Runs a CSI plugin by itself, with the test in Berth's place.

use std::path::Path;
use std::time::{Duration, Instant};

use tokio::process::{Child, Command};
use tonic::transport::{Channel, Endpoint};

/// Killed when dropped.
pub struct LonePlugin {
    pub process: Child,
    pub endpoint: String,
    pub channel: Channel,
}

impl LonePlugin {
    /// Returns once its socket, which goes in `dir`, answers.
    pub async fn start(command: &mut Command, dir: &Path, node: &str) -> anyhow::Result<LonePlugin> {
        let endpoint = format!("unix://{}/{node}.sock", dir.display());
        let mut process = command.env("CSI_ENDPOINT", &endpoint).env("BERTH_NODE", node).kill_on_drop(true).spawn()?;
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            if let Ok(channel) = Endpoint::from_shared(endpoint.clone())?.connect().await {
                return Ok(LonePlugin { process, endpoint, channel });
            }
            anyhow::ensure!(process.try_wait()?.is_none(), "the plugin exited");
            anyhow::ensure!(Instant::now() < deadline, "the plugin never opened its socket");
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}
