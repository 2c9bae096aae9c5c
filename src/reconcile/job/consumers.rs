//! Paces the upgrade of a plugin whose mounts die with it. Replacing an instance restarts every task on the node that
//! uses the plugin, so each of their jobs must be able to spare its copies there.

use std::time::Duration;

use super::allocations::JobAllocations;
use crate::api::{Allocation, JobType, Name, Reason, Wait};
use crate::reconcile::draft::Draft;
use crate::reconcile::moments;
use crate::view::global;

/// The wait depends on every copy of several jobs, so it is looked at again by the clock.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(1);

/// Succeeds if `instance` may be replaced now. `instances` are those of its job.
pub fn check_can_spare(draft: &mut Draft, instances: &JobAllocations, instance: &Allocation) -> Result<(), Wait> {
    let view = draft.view;
    let Some(role) = instance.spec.plugin().filter(|role| role.r#type.serves_node()) else { return Ok(()) };
    if !view.plugin(&role.name).is_some_and(|plugin| plugin.spec.restart_consumers) {
        return Ok(());
    }
    let node = &instance.spec.node;
    // On these nodes the consumers are about to be stopped, though they may still read ready.
    let leaving = instances.all.iter().filter(|it| !instances.is_wanted(it) && !it.status.phase.is_finished());
    let restarting: Vec<&Name> = leaving.map(|it| &it.spec.node).collect();
    let uses_plugin = |allocation: &Allocation| allocation.spec.volumes.iter().any(|used| used.plugin == role.name);
    for consumer in view.allocations_on_node(&global(node)).iter().filter(|it| it.is_ready() && uses_plugin(it)) {
        let Some(job) = view.jobs.get(&consumer.key().sibling(&consumer.spec.job)) else { continue };
        let peers = view.allocations_of_job(&job.key());
        draft.count_reads(peers.len());
        let is_down = |peer: &Allocation| {
            let is_steady =
                peer.is_ready() && moments::since_readiness_changed(draft, peer) >= job.spec.update.min_ready.0;
            let is_elsewhere = peer.spec.node != *node && view.node(&peer.spec.node).is_some_and(|it| it.is_heard());
            peer.is_wanted() && is_elsewhere && (!is_steady || restarting.contains(&&peer.spec.node))
        };
        let down: Vec<_> = peers.iter().filter(|peer| is_down(peer)).collect();
        let (awaited, until) = match down.first() {
            _ if job.spec.r#type == JobType::Batch => (consumer, "has finished"),
            Some(peer) if down.len() >= job.spec.update.max_unavailable as usize => {
                (*peer, "has been ready for minReady")
            }
            _ => continue,
        };
        moments::wake_after(draft, LOOK_AGAIN_AFTER);
        let awaited = awaited.reference();
        let message = format!(
            "replacing the instance on node {node} restarts {}, which waits until {awaited} {until}",
            job.reference()
        );
        return Err(Wait::new(Reason::WaitingForConsumers, message).on(awaited));
    }
    Ok(())
}
