//! Which nodes are to arm their watchdogs, and fencing one whose lease has run out.

use std::time::Duration;

use super::settings::Methods;
use super::{holdings, note, set_fence};
use crate::api::{Feature, FenceNote, Fencer, Node, Span, WatchdogOrder};
use crate::reconcile::draft::Draft;
use crate::reconcile::moments;

pub fn order(draft: &mut Draft, node: &mut Node, methods: &Methods) {
    let method = methods.watchdog.filter(|_| node.status.machine.features.has(Feature::Fencing));
    node.status.watchdog = method.map_or_else(WatchdogOrder::default, |(policy, watchdog)| WatchdogOrder {
        settings: Some(watchdog.clone()),
        wanted: !policy.spec.disarmed && holdings::holds_movable_volume(draft, node),
    });
}

/// Fences the node if it has promised to have stopped writing by now. Otherwise returns how things stand.
///
/// `silence` is counted from the node's last message, or from this leader's election if that came later. No leader
/// grants a lease that begins after either: each makes sure that it still leads after the node has asked.
pub fn fence(draft: &mut Draft, node: &mut Node, methods: &Methods, silence: Duration) -> Option<String> {
    let (policy, _) = methods.watchdog?;
    if policy.spec.disarmed {
        return Some(format!("its watchdog is not relied on, as {} is disarmed", policy.reference()));
    }
    let Some(promise) = node.status.armed else {
        return Some("it had not confirmed that its watchdog is armed".into());
    };
    let certain_after = promise.certain_after();
    if silence < certain_after {
        moments::wake_after(draft, certain_after - silence);
        let seconds = Span::seconds(certain_after.as_secs().saturating_add(1));
        return Some(format!(
            "it is fenced after {seconds} of silence, when its watchdog's lease has certainly run out"
        ));
    }
    set_fence(node, FenceNote { policy: policy.name().clone(), ..note(draft, node, Fencer::Watchdog) });
    None
}
