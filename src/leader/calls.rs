//! Sends a planned call to the node that serves it, and hands its outcome back to the reconciler.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::state::{Leader, State};
use crate::api::{CallError, ControllerCall, Kind, Method, Name, Ref, Reply, Span};
use crate::metrics;
use crate::reconcile::{self, Call, CallSlots, CallState, Topic, Wakes};
use crate::view::{View, global};

/// The agent enforces a call's deadline and reports the timeout. The leader waits this much longer, in case the agent
/// fails to.
const ANSWER_GRACE: Duration = Duration::from_secs(1);

const MOST_PAGES: u32 = 1000;
const QUICK: Duration = Duration::from_millis(100);

/// Takes a call slot and marks the disk as busy, from the moment that the call is planned.
pub fn reserve(state: &mut State, subject: &Ref, call: &Call) {
    state.facts.pools.reserve(call);
    state.facts.call_slots.entry(call.plugin.clone()).or_default().take(call.method());
    state.facts.busy_disks.extend(call.disk().map(|disk| (disk, subject.clone())));
}

pub fn release(state: &mut State, subject: &Ref, call: &Call) {
    give_back(state, subject, call);
    offer_slots(state, &call.plugin, 1);
}

fn give_back(state: &mut State, subject: &Ref, call: &Call) {
    state.facts.pools.release(call);
    state.facts.call_slots.entry(call.plugin.clone()).and_modify(|slots| slots.give_back(call.method()));
    if let Some(disk) = call.disk() {
        state.facts.busy_disks.remove(&disk);
    }
    state.agenda.publish(Topic::Disk(subject.clone()));
}

pub fn is_quick(state: &State, plugin: &Name) -> bool {
    state.facts.call_slots.get(plugin).is_some_and(CallSlots::is_quick)
}

fn offer_slots(state: &mut State, plugin: &Name, count: usize) {
    state.agenda.offer_slots(plugin, count, is_quick(state, plugin));
}

/// A new disk is mostly attached next, so no waiting record is woken for its slot until its Volume has been planned. One
/// transaction then mostly stores the disk, the grant and the intent to attach, and a started volume is finished first.
fn defers_offer(call: &Call, result: &Result<Reply, CallError>) -> bool {
    call.method() == Method::CreateVolume && result.is_ok()
}

/// Offers the slot of the call that `subject` has ended, since its next step has no use for it.
pub fn make_deferred_offer(state: &mut State, subject: &Ref) {
    if let Some(CallState { call, result: Some(result) }) = state.facts.calls.get(subject)
        && defers_offer(call, result)
    {
        offer_slots(state, &call.plugin.clone(), 1);
    }
}

/// Wakes a waiting record for each free call slot. A slot can be free while records wait, because the record that was
/// offered it no longer wanted it, or because the limit was raised.
pub fn offer_free_slots(view: &View, state: &mut State) {
    let plugins: Vec<_> = state.agenda.slot_lines().map(|(plugin, _)| plugin.clone()).collect();
    for plugin in plugins {
        let limit = view.plugin(&plugin).map_or(u32::MAX, |plugin| plugin.spec.max_concurrent_calls);
        let free = state.facts.call_slots.get(&plugin).map_or(limit, |slots| slots.free(limit));
        offer_slots(state, &plugin, free as usize);
    }
}

/// How many records wait for a call slot of a plugin that answers quickly. The queue of a slow plugin says nothing of
/// how busy the leader is.
pub fn backlog(state: &State) -> usize {
    state.agenda.slot_lines().filter(|(plugin, _)| is_quick(state, plugin)).map(|(_, length)| length).sum()
}

pub fn mark_in_flight(state: &mut State, subject: &Ref, call: &Call) {
    state.facts.calls.insert(subject.clone(), CallState { call: call.clone(), result: None });
}

pub async fn make(leader: &Leader, subject: Ref, call: Call, ends_rest: bool) {
    // The wait for a permit counts against the call's timeout, so it may take only a small part of that.
    let patience = call.call.timeout.0 / 10;
    let turns = leader.state().call_limits.turns_for(&call);
    let turn = timeout(patience, turns.acquire()).await;
    let began = Instant::now();
    let method = call.call.request.method();
    let result = match turn {
        Ok(_turn) => send(leader, &call).await,
        Err(_) => Err(CallError::NotSent("the plugin has maxConcurrentCalls under way".into())),
    };
    let is_quick = result.is_ok() && began.elapsed() < QUICK.min(patience / (2 * CallSlots::AHEAD));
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
        state.facts.call_slots.entry(call.plugin.clone()).and_modify(|slots| slots.note_speed(method, is_quick));
        give_back(state, &subject, &call);
        if !defers_offer(&call, &result) {
            offer_slots(state, &call.plugin, 1);
        }
        if state.facts.pools.take_in(&call, &result, state.facts.uptime) {
            state.agenda.plan(Ref::new(Kind::Plugin, &global(&call.plugin)));
        }
        if method == Method::ListVolumes {
            state.facts.calls.remove(&subject);
            take_page(view, state, &call, result);
        } else if method == Method::GetCapacity {
            state.facts.calls.remove(&subject);
        } else {
            state.facts.calls.insert(subject.clone(), CallState { call, result: Some(result) });
        }
        state.agenda.publish(Topic::Record(subject.clone()));
        if ends_rest { state.agenda.hurry(subject) } else { state.agenda.plan(subject) }
    });
}

async fn send(leader: &Leader, call: &Call) -> Result<Reply, CallError> {
    // The monotonic clock stands still while the machine is suspended, so the wall clock may shorten the time as well.
    let by_uptime = call.deadline_uptime.saturating_sub(leader.state().facts.uptime);
    let remaining = by_uptime.min(call.deadline.since(leader.cluster.clock().now()));
    if remaining.is_zero() {
        return Err(CallError::NotSent("storing the intent took longer than the call's timeout".into()));
    }
    let outgoing = ControllerCall { timeout: Span(remaining), ..call.call.clone() };
    let sent = leader.state().links.call(&call.node, outgoing);
    let (id, answer) = sent.ok_or_else(|| CallError::NotSent(format!("node {} has no link", call.node)))?;
    match timeout(remaining + ANSWER_GRACE, answer).await {
        Ok(Ok(result)) => result.and_then(Reply::within_limits),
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
    // The pages are counted, because a driver whose page tokens form a cycle would otherwise be asked for ever.
    survey.pages += 1;
    survey.token = if next == survey.token || survey.pages >= MOST_PAGES { String::new() } else { next };
    if survey.token.is_empty() {
        survey.ended = state.facts.uptime;
        survey.round += 1;
        survey.pages = 0;
    }
    for (volume, sighting) in reconcile::sightings(view, &call.plugin, disks, call.planned_at) {
        state.agenda.plan(Ref::new(Kind::Volume, &volume));
        state.facts.sightings.insert(volume, sighting);
    }
}
