//! The two writes about workers that the leader does not plan: a worker's report, and the start of a visit.
//!
//! It knows nothing of HTTP, so the simulation runs the same code as the API.

use super::error::{ApiError, Result};
use crate::api::{Allocation, Feature, Need, Ref, Txn, WorkReport};
use crate::cache::Cluster;
use crate::reconcile;
use crate::store::Outcome;

const TRIES: usize = 32;
const LONGEST_TEXT: usize = 1024;

/// Stores the report in the worker's Allocation, unless a final one is there.
pub async fn store_report(cluster: &Cluster, worker: &Allocation, mut report: WorkReport) -> Result<()> {
    for text in [&mut report.progress].into_iter().chain(report.failure.as_mut().map(|failure| &mut failure.message)) {
        text.truncate(text.floor_char_boundary(LONGEST_TEXT));
    }
    for _ in 0..TRIES {
        let stored = cluster.view().allocations.get(&worker.key()).filter(|it| it.uid() == worker.uid()).cloned();
        let mut allocation = Allocation::clone(&*stored.ok_or_else(|| ApiError::not_found(&worker.reference()))?);
        if allocation.status.work.as_deref().is_some_and(|earlier| earlier.is_final || *earlier == report) {
            return Ok(());
        }
        allocation.status.work = Some(report.clone().into());
        if commit(cluster, allocation).await? {
            return Ok(());
        }
    }
    Err(ApiError::conflict(format_args!("{} is changing too often; try again", worker.reference())))
}

/// The worker in which commands can reach the volume. It is placed if there is none.
pub async fn begin_visit(cluster: &Cluster, volume: &Ref) -> Result<Allocation> {
    let need = Need { feature: Feature::Workers, action: format!("a command in {volume}") };
    need.check_controllers(&cluster.store().controllers().await?)
        .map_err(|wait| ApiError::unprocessable(wait.message))?;
    cluster.catch_up().await?;
    let worker = {
        let view = cluster.view();
        let stored = view.volumes.get(&volume.key()).ok_or_else(|| ApiError::not_found(volume))?;
        reconcile::visit(&view, stored, cluster.clock().now(), cluster.new_uid())
            .map_err(|wait| ApiError::conflict(wait.message))?
    };
    if worker.metadata.resource_version == 0 && !commit(cluster, worker.clone()).await? {
        return Err(ApiError::conflict("its worker could not be stored; try again"));
    }
    Ok(worker)
}

/// Returns whether no other write came first.
async fn commit(cluster: &Cluster, allocation: Allocation) -> Result<bool> {
    let mut txn = Txn::default();
    txn.put(allocation.into());
    let is_stored = matches!(cluster.commit(txn, None).await?, Outcome::Committed(_));
    if !is_stored {
        cluster.catch_up().await?;
    }
    Ok(is_stored)
}
