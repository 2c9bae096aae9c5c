//! Notices nodes that have fallen silent. A pause of the leader itself is not counted as their silence.

use std::time::Duration;

use super::state::{Leader, SilenceTimer, State};
use crate::api::Name;
use crate::reconcile::{self, Verdict};
use crate::view::{View, global};

/// Checks for silent nodes, and returns the uptime at which it must next be called.
pub fn check(leader: &Leader) -> Duration {
    let view = leader.cluster.view();
    let state: &mut State = &mut leader.state();
    let uptime = state.facts.uptime;
    let interval = leader.node_timeout / 8;
    if uptime > state.silence_timer.last_awake + interval * 3 {
        tracing::warn!("this controller was held up, so every node's silence is counted afresh");
        for (node, presence) in &mut state.facts.nodes {
            presence.heard = uptime;
            if presence.verdict != Verdict::Alive {
                reconcile::everything_on_node(&view, node, &mut state.agenda);
            }
        }
    }
    state.silence_timer.last_awake = uptime;
    if uptime >= state.silence_timer.judge_at {
        let (changes, next) = reconcile::judge(&view, &state.facts, leader.node_timeout);
        state.silence_timer.last_judged = uptime;
        state.silence_timer.judge_at = next.max(uptime + SilenceTimer::LEAST_INTERVAL);
        for (node, verdict) in changes {
            mark_silent(&view, state, &node, verdict);
        }
    }
    state.silence_timer.judge_at.min(uptime + interval)
}

fn mark_silent(view: &View, state: &mut State, node: &Name, verdict: Verdict) {
    tracing::warn!(%node, ?verdict, "the node is silent");
    if let Some(presence) = state.facts.nodes.get_mut(node) {
        presence.verdict = verdict;
    }
    // The node comes back through a new link, which brings its whole state again.
    state.unlink(view, node);
    for allocation in view.allocations_on_node(&global(node)) {
        state.facts.allocations.remove(&allocation.id());
    }
    reconcile::everything_on_node(view, node, &mut state.agenda);
}
