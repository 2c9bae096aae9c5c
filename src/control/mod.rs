//! The leader: wins the election, runs the planners over the live view, and carries out their steps.
//!
//! It uses `plan`, `reconcile` and the link's channels, and stays away from store back ends, CSI sockets and processes.
//! All of its memory belongs to one term, so nothing is trusted from before an election.

mod agenda;
mod calls;
mod leader;
mod links;
mod liveness;
mod restore;
mod session;
mod steps;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

pub use self::restore::Restoration;
use crate::link::Arrival;
use crate::metrics;
use crate::reconcile::Cluster;
use crate::store::StoreError;

#[derive(Clone, Debug)]
pub struct Settings {
    /// Where agents and other controllers reach this one, as `host:port`.
    pub advertise: String,
    /// How long a node may be silent before it is lost.
    pub node_timeout: Duration,
}

/// Campaigns, leads, and campaigns again, until `shutdown`. `open_door` starts taking links for one term.
pub async fn run(
    cluster: Arc<Cluster>,
    settings: Settings,
    open_door: impl Fn() -> mpsc::Receiver<Arrival>,
    shutdown: CancellationToken,
) -> Result<(), StoreError> {
    while let Some(leadership) = shutdown.run_until_cancelled(cluster.store().campaign(&settings.advertise)).await {
        let leadership = leadership?;
        tracing::info!(term = leadership.term(), "leading");
        metrics::leading(true);
        tokio::select! {
            biased;
            () = shutdown.cancelled() => {}
            () = leadership.lost() => tracing::warn!("no longer leading: the lease was not renewed in time"),
            () = leader::lead(&cluster, &settings, &leadership, &open_door) => {
                tracing::warn!("no longer leading: another controller has been elected");
            }
        }
        metrics::leading(false);
        leadership.resign().await;
    }
    Ok(())
}
