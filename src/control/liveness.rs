//! Notices nodes that have fallen silent, and does not mistake the leader's own absence for theirs.

use std::time::Duration;

use super::leader::{Leader, State};
use super::session::unlink;
use crate::api::{Kind, Ref};
use crate::plan::{self, Wakes};
use crate::view::global;

/// Judging reads every node, so in a storm it is not done more often than this.
const LEAST_BETWEEN_JUDGEMENTS: Duration = Duration::from_millis(100);

/// All times are the leader's uptime.
#[derive(Default)]
pub struct Vigil {
    last_awake: Duration,
    last_judged: Duration,
    judge_at: Duration,
}

impl Vigil {
    /// Something other than time may have changed a verdict.
    pub fn reconsider(&mut self) {
        self.judge_at = self.judge_at.min(self.last_judged + LEAST_BETWEEN_JUDGEMENTS);
    }

    /// Returns the uptime at which it must next be called.
    pub fn keep(leader: &Leader) -> Duration {
        let view = leader.cluster.view();
        let state: &mut State = &mut leader.state();
        let (uptime, timeout) = (state.facts.uptime, leader.node_timeout);
        let pulse = timeout / 8;
        if uptime > state.vigil.last_awake + pulse * 3 {
            tracing::warn!("this controller was held up, so every node's silence is counted afresh");
            state.facts.nodes.values_mut().for_each(|presence| presence.heard = uptime);
        }
        state.vigil.last_awake = uptime;
        if uptime >= state.vigil.judge_at {
            let (changes, next) = plan::judge(&view, &state.facts, timeout);
            (state.vigil.last_judged, state.vigil.judge_at) = (uptime, next.max(uptime + LEAST_BETWEEN_JUDGEMENTS));
            for (node, verdict) in changes {
                tracing::warn!(%node, ?verdict, "the node is silent");
                state.facts.nodes.entry(node.clone()).and_modify(|presence| presence.verdict = verdict);
                // It comes back through a new link, which brings its whole state.
                unlink(&view, state, &node);
                for allocation in view.allocations_on_node(&global(&node)) {
                    state.facts.allocations.remove(&allocation.uid());
                }
                state.agenda.plan(Ref::new(Kind::Node, &global(&node)));
            }
        }
        state.vigil.judge_at.min(uptime + pulse)
    }
}
