//! The leader: wins the election, runs the reconcilers over the live view, and carries out their steps.
//!
//! It uses `reconcile`, `cache` and the link's channels, and stays away from store back ends, CSI sockets and
//! processes. All of its memory belongs to one term, so nothing is trusted from before an election.

mod agenda;
mod allowance;
mod call_limits;
mod calls;
mod event_budget;
mod leases;
mod links;
mod liveness;
mod pacing;
mod session;
mod state;
mod steps;
mod subscriptions;
mod sweep;
mod switches;
mod term;
mod walk;

use std::sync::Arc;
use std::time::Duration;

pub use sweep::SweepSettings;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::cache::Cluster;
use crate::link::Arrival;
use crate::metrics;
use crate::store::StoreError;

#[derive(Clone)]
pub struct Settings {
    /// Where agents and other controllers reach this one, as `host:port`.
    pub advertise: String,
    /// How long a node may be silent before it is lost.
    pub node_timeout: Duration,
    pub sweep: SweepSettings,
}

/// Stands for election, leads, and stands again, until `shutdown`. `accept_links` starts taking links for one term.
pub async fn run(
    cluster: Arc<Cluster>,
    settings: Settings,
    accept_links: impl Fn() -> mpsc::Receiver<Arrival>,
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
            () = term::lead(&cluster, settings.node_timeout, &settings.sweep, &leadership, &accept_links) => {
                tracing::warn!("no longer leading: another controller has been elected");
            }
        }
        metrics::leading(false);
        leadership.resign().await;
    }
    Ok(())
}
