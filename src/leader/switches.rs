//! Has a node run a fence agent, and hands the answer back to the reconciler.

use crate::reconcile::NoAnswer;
use std::time::Duration;

use tokio::time::timeout;

use super::state::Leader;
use crate::api::{Down, Kind, Name, Ref, SwitchAnswer, SwitchOrder, Up, whole_millis};
use crate::reconcile::{Purpose, SwitchCall, Wakes};
use crate::view::global;

/// An agent that takes longer to read its clock is not one to wait for.
const CLOCK_TIMEOUT: Duration = Duration::from_secs(3);
const ANSWER_GRACE: Duration = Duration::from_secs(1);

pub async fn make(leader: &Leader, call: SwitchCall) {
    let answer = send(leader, &call).await;
    leader.update(|_, state| {
        state.agenda.plan(Ref::new(Kind::Node, &global(&call.node)));
        state.facts.switches.end(call, answer, state.facts.uptime);
    });
}

async fn send(leader: &Leader, call: &SwitchCall) -> Result<SwitchAnswer, NoAnswer> {
    let (order, left) = prepare(leader, call).await.map_err(NoAnswer::NotSent)?;
    match ask(leader, &call.through, left + ANSWER_GRACE, |id| Down::Switch { id, order: order.into() }).await {
        Ok(Up::Switched { answer, .. }) => Ok(*answer),
        Ok(_) => Err(NoAnswer::Lost(unreadable(&call.through))),
        Err(why) => Err(NoAnswer::Lost(why)),
    }
}

fn unreadable(node: &Name) -> String {
    format!("node {node} answered something else")
}

/// Returns the order with its deadline, and the time until then.
///
/// The deadline is given on the clock of the agent, as it read before this controller last made sure that it leads.
/// However long either of them is paused, the run therefore ends within the timeout of any later leader's election.
async fn prepare(leader: &Leader, call: &SwitchCall) -> Result<(SwitchOrder, Duration), String> {
    let through = &call.through;

    let Up::Clock { millis, .. } = ask(leader, through, CLOCK_TIMEOUT, |id| Down::ReadClock { id }).await? else {
        return Err(unreadable(through));
    };
    let left = call.ends.saturating_sub(leader.state().facts.uptime);
    if call.purpose == Purpose::Off {
        if timeout(left, leader.still_leads()).await != Ok(true) {
            return Err("the leader could not make sure that it still leads".into());
        }
        let facts = &leader.state().facts;
        if facts.nodes.get(&call.node).is_none_or(|it| facts.uptime.saturating_sub(it.heard) < facts.node_timeout) {
            return Err("the node was heard again, so it was left on".into());
        }
    }
    // The agent's clock may run slower than this one.
    let until_millis = millis.saturating_add(whole_millis(left - left / 20));
    Ok((SwitchOrder { until_millis, ..call.order.clone() }, left))
}

async fn ask(leader: &Leader, node: &Name, limit: Duration, question: impl FnOnce(u64) -> Down) -> Result<Up, String> {
    let answer = leader.state().links.ask(node, question).ok_or_else(|| format!("node {node} has no link"))?;
    match timeout(limit, answer).await {
        Ok(answer) => answer.map_err(|_| format!("the link to node {node} broke")),
        Err(_) => Err(format!("node {node} did not answer in time")),
    }
}
