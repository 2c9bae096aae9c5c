//! Switching a lost node off, and on again.

use super::NoAnswer;
use std::time::Duration;

use super::settings::{Methods, Switch};
use super::switches::{Purpose, Reading, new_call};
use super::{note, set_fence};
use crate::api::{FenceNote, Fencer, Node, Timer};
use crate::reconcile::draft::Draft;
use crate::reconcile::moments;

/// How long after a fence agent has ended its `off` may still land.
const GRACE: Duration = Duration::from_secs(5);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

fn timer(draft: &Draft, length: Duration) -> Timer {
    Timer::start(draft.facts.term, draft.facts.uptime, length)
}

fn left(draft: &Draft, timer: Option<Timer>) -> Duration {
    timer.map_or(Duration::ZERO, |timer| timer.remaining(draft.facts.term, draft.facts.uptime))
}

/// Takes in how the awaited attempt has ended, and fences the node if its switch has read off. An attempt is awaited only
/// while `may_land` keeps the node out, so the machine cannot have been given work since it read off.
pub fn take_outcome(draft: &mut Draft, node: &mut Node) {
    let Some(mut intent) = node.status.power_off.take() else { return };
    let ended = draft.facts.switches.latest(node.name()).filter(|ended| Some(ended.call.id) == intent.attempt);
    if let Some(ended) = ended {
        let call = &ended.call;
        intent.attempt = None;
        intent.error = ended.error().cloned().unwrap_or_default();
        match &ended.reading {
            Reading::Off | Reading::NoAnswer(NoAnswer::NotSent(_)) => intent.may_land = call.earlier,
            Reading::NoAnswer(NoAnswer::Lost(_)) => {}
            Reading::On | Reading::Failed(_) => {
                intent.may_land = Some(timer(draft, GRACE.max(left(draft, call.earlier))))
            }
        }
        if let Some(error) = ended.error() {
            draft.warn(node, "SwitchFailed", error.clone());
        } else if ended.reading == Reading::Off && !node.spec.fenced {
            let (policy, through) = (call.policy.clone(), call.through.clone());
            set_fence(node, FenceNote { policy, through, ..note(draft, node, Fencer::Power) });
        }
    }
    match left(draft, intent.may_land) {
        Duration::ZERO => (intent.may_land, intent.attempt) = (None, None),
        left => moments::wake_after(draft, left),
    }
    node.status.power_off = Some(intent);
}

pub fn forget_if_over(node: &mut Node, is_still_wanted: bool) {
    let is_over = !is_still_wanted || node.spec.fenced;
    node.status.power_off.take_if(|intent| is_over && intent.may_land.is_none());
}

/// Stores the intent and makes the next attempt, if one is due. Returns how things stand.
pub fn switch_off(draft: &mut Draft, node: &mut Node, methods: &Methods) -> Option<String> {
    let (policy, power) = methods.power?;
    if policy.spec.disarmed {
        return Some(format!("it is not switched off, as {} is disarmed", policy.reference()));
    }
    let switch = Switch::of(draft.view, node, (policy, power)).map_err(|wait| wait.message);
    if let Err(why) = switch.and_then(|switch| attempt(draft, node, &switch)) {
        return Some(format!("it cannot be switched off: {why}"));
    }
    Some(match node.status.power_off.as_deref() {
        Some(intent) if !intent.error.is_empty() => format!("switching it off is tried again after {}", intent.error),
        _ => "it is being switched off".into(),
    })
}

fn attempt(draft: &mut Draft, node: &mut Node, switch: &Switch) -> Result<(), String> {
    if node.status.switch.as_ref().is_some_and(|check| check.reads_off && check.settings == switch.digest) {
        return Err("its switch read off while it was running, so that would prove nothing".into());
    }
    if !is_due(draft, node, switch, Purpose::Off) {
        return Ok(());
    }
    let call = new_call(draft, node, switch, Purpose::Off)?;
    let intent = node.status.power_off.get_or_insert_default();
    intent.through = call.through.clone();
    intent.attempt = Some(call.id);
    intent.may_land = Some(timer(draft, (switch.power.timeout.0 + GRACE).max(left(draft, call.earlier))));
    if intent.error.is_empty() {
        draft.warn(
            node,
            "SwitchingOff",
            format!("node {} switches it off, for {}", call.through, switch.policy.reference()),
        );
    }
    draft.rest_on(switch.policy);
    draft.set_switch(call);
    Ok(())
}

/// A check that is under way holds nothing up.
fn is_due(draft: &Draft, node: &Node, switch: &Switch, purpose: Purpose) -> bool {
    let switches = &draft.facts.switches;
    let last = switches.last(node.name(), purpose, &switch.digest);
    switches.under_way(node.name()).is_none_or(|purpose| purpose == Purpose::Check)
        && last.is_none_or(|last| draft.facts.uptime >= last.retry_at(FIRST_RETRY, LONGEST_RETRY))
}

/// With `powerOn`, turns on a machine that Berth has switched off, once its volumes have left. Returns what has gone
/// wrong with that.
pub fn turn_on(draft: &mut Draft, node: &mut Node, methods: &Methods) -> Option<String> {
    let method = methods.power.filter(|(policy, power)| power.power_on && !policy.spec.disarmed)?;
    node.status.fence.as_ref().filter(|fence| fence.by == Fencer::Power && !fence.powered_on)?;
    let may_go_off = node.status.power_off.as_ref().is_some_and(|intent| intent.may_land.is_some());
    if node.status.heartbeating || may_go_off || !have_volumes_left(draft, node) {
        return None;
    }
    let switch = Switch::of(draft.view, node, method).ok()?;
    let last = draft.facts.switches.last(node.name(), Purpose::On, &switch.digest);
    if last.is_some_and(|last| last.reading == Reading::On) {
        node.status.fence.as_mut()?.powered_on = true;
        draft.note(node, "SwitchedOn", "its volumes have left, so it was turned on again");
        return None;
    }
    let mut error = last.and_then(|last| last.error().cloned());
    if is_due(draft, node, &switch, Purpose::On) {
        match new_call(draft, node, &switch, Purpose::On) {
            Ok(call) => draft.set_switch(call),
            Err(why) => error = Some(why),
        }
    }
    error.map(|error| format!("it cannot be turned on again: {error}"))
}

/// A local disk never leaves, and its detach may need the node.
fn have_volumes_left(draft: &Draft, node: &Node) -> bool {
    draft.view.attachments_on_node(&node.key()).iter().all(|attachment| {
        draft
            .view
            .volumes
            .get(&attachment.volume_key())
            .is_some_and(|volume| attachment.is_local(&volume.status.topology))
    })
}
