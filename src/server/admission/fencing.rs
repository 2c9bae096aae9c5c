//! The rules for fences and FencePolicies that need more than the record itself.

use std::sync::Arc;

use crate::api::{FencePolicySpec, NodeSpec, OWN_FENCE_ANNOTATION, Object, Spec, Watchdog};
use crate::cache::Cluster;
use crate::server::error::{ApiError, Result};

/// Drops the note of who has fenced a Node when a person sets, lifts or takes over the fence. The leader then notes it as
/// that person's, and never lifts it.
pub fn hand_over(old: Option<&Object>, new: &mut Object) {
    let Object::Node(node) = new else { return };
    let node = Arc::make_mut(node);
    let takes_over = node.metadata.annotations.remove(OWN_FENCE_ANNOTATION).is_some() && node.is_fenced_by_policy();
    if takes_over || old.and_then(NodeSpec::find_in).is_some_and(|old| old.spec.fenced != node.spec.fenced) {
        node.status.fence = None;
    }
}

/// Refuses to arm watchdogs under a single controller, and otherwise says what they cost.
pub async fn check_watchdog(cluster: &Cluster, old: Option<&Object>, new: &Object) -> Result<Vec<String>> {
    let Object::FencePolicy(policy) = new else { return Ok(Vec::new()) };
    let old = old.and_then(FencePolicySpec::find_in).map(|old| &old.spec);
    let is_changed = policy.spec.arms_watchdogs() && old != Some(&policy.spec);
    let Some(Watchdog { lease, .. }) = policy.spec.watchdog.as_ref().filter(|_| is_changed) else {
        return Ok(Vec::new());
    };
    let controllers = cluster.store().controllers().await?.len();
    if !old.is_some_and(FencePolicySpec::arms_watchdogs) && controllers < 2 {
        let why = "needs several controllers, or the loss of this one would stop every task that the watchdogs guard; \
                   add two with `berth controller --join`, or use `power`";
        return Err(ApiError::invalid_field(&policy.reference(), "spec.watchdog", why));
    }
    let mut warnings = vec![format!(
        "{}: an armed node that is without a leader for most of {lease} stops its tasks that use volumes, or is reset. \
         That includes the loss of every controller, or of their quorum, so run `berth disarm` before such maintenance",
        policy.reference()
    )];
    if controllers == 2 {
        warnings.push("only two controllers serve, and the loss of either may stop both; add a third".into());
    }
    if *lease < Watchdog::USUAL_LEASE {
        warnings
            .push(format!("a lease under {} may run out during an ordinary change of leader", Watchdog::USUAL_LEASE));
    }
    Ok(warnings)
}
