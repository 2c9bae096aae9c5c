//! Sends a planned call to the node that serves it, and hands its outcome back to the planner.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::leader::{Leader, State};
use crate::api::*;
use crate::metrics;
use crate::plan::{self, Call, CallState, Topic, Wakes};
use crate::view::View;

/// The agent enforces the deadline and reports it. This is for an agent that does not.
const ANSWER_GRACE: Duration = Duration::from_secs(1);

/// Takes a call slot and the disk, from the moment that the call is planned.
pub fn reserve(state: &mut State, subject: &Ref, call: &Call) {
    *state.facts.calls_in_flight.entry(call.plugin.clone()).or_default() += 1;
    state.facts.busy_disks.extend(call.disk().map(|disk| (disk, subject.clone())));
}

pub fn release(state: &mut State, subject: &Ref, call: &Call) {
    if let Some(calls) = state.facts.calls_in_flight.get_mut(&call.plugin) {
        *calls -= 1;
        if *calls == 0 {
            state.facts.calls_in_flight.remove(&call.plugin);
        }
    }
    call.disk().inspect(|disk| drop(state.facts.busy_disks.remove(disk)));
    state.agenda.publish(Topic::Disk(subject.clone()));
    state.agenda.offer_slots(&call.plugin, 1);
}

/// A record that was offered a slot may no longer have wanted it, or the limit may have been raised.
pub fn offer_free_slots(view: &View, state: &mut State) {
    for plugin in state.agenda.plugins_short_of_slots() {
        let limit = view.plugin(&plugin).map_or(u32::MAX, |plugin| plugin.spec.max_concurrent_calls);
        let free = limit.saturating_sub(state.facts.calls_in_flight.get(&plugin).copied().unwrap_or(0));
        state.agenda.offer_slots(&plugin, free as usize);
    }
}

pub fn mark_in_flight(state: &mut State, subject: &Ref, call: &Call) {
    state.facts.calls.insert(subject.clone(), CallState { call: call.clone(), result: None });
}

pub async fn make(leader: &Leader, subject: Ref, call: Call) {
    let (began, method) = (Instant::now(), call.call.request.method());
    let result = send(leader, &call).await;
    let code = match &result {
        Ok(_) => "OK".into(),
        Err(CallError::NotSent(_)) => "NotSent".into(),
        Err(CallError::NoAnswer(_)) => "NoAnswer".into(),
        Err(CallError::Answered(code, _)) => code.to_string(),
    };
    metrics::csi_call(&call.plugin, &method.to_string(), &code, began.elapsed());
    if let Err(error) = &result {
        tracing::warn!(record = %subject, namespace = %subject.namespace, %method, %error, "a call failed");
    }
    leader.update(|view, state| {
        release(state, &subject, &call);
        if method == Method::ListVolumes {
            state.facts.calls.remove(&subject);
            take_page(view, state, &call, result);
        } else {
            state.facts.calls.insert(subject.clone(), CallState { call, result: Some(result) });
        }
        state.agenda.publish(Topic::Record(subject.clone()));
        state.agenda.plan(subject);
    });
}

async fn send(leader: &Leader, call: &Call) -> Result<Reply, CallError> {
    let remaining = call.deadline.since(leader.cluster.clock().now()).min(call.call.timeout.0);
    if remaining.is_zero() {
        return Err(CallError::NotSent("storing the intent took longer than the call's timeout".into()));
    }
    let outgoing = ControllerCall { timeout: Span(remaining), ..call.call.clone() };
    let sent = leader.state().links.call(&call.node, outgoing);
    let (id, answer) = sent.ok_or_else(|| CallError::NotSent(format!("node {} has no link", call.node)))?;
    match timeout(remaining + ANSWER_GRACE, answer).await {
        Ok(Ok(result)) => result,
        Ok(Err(_)) => Err(CallError::NoAnswer(format!("the link to node {} broke", call.node))),
        Err(_) => {
            leader.state().links.give_up(&call.node, id);
            Err(CallError::NoAnswer(format!("node {} said nothing within {}", call.node, call.call.timeout)))
        }
    }
}

fn take_page(view: &View, state: &mut State, call: &Call, result: Result<Reply, CallError>) {
    let (disks, next) = match result {
        Ok(Reply::Published { disks, next }) => (disks, next),
        _ => Default::default(),
    };
    let survey = state.facts.surveys.entry(call.plugin.clone()).or_default();
    // A plugin that repeats its token would be asked for ever.
    survey.token = if next == survey.token { String::new() } else { next };
    if survey.token.is_empty() {
        (survey.ended, survey.round) = (state.facts.uptime, survey.round + 1);
    }
    for (volume, sighting) in plan::sightings(view, &call.plugin, disks, call.planned_at) {
        state.agenda.plan(Ref::new(Kind::Volume, &volume));
        state.facts.sightings.insert(volume, sighting);
    }
}
