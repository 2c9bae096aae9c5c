//! Finds a switch or a watchdog that is broken before it is needed.

use std::time::Duration;

use super::settings::{Methods, Switch};
use super::switches::{Ended, NO_OTHER_NODE, Purpose, Reading, helpers, new_call};
use crate::api::{Feature, Fencer, Need, Node, Reason, SwitchCheck, Wait, Watchdog, limits};
use crate::reconcile::draft::Draft;
use crate::reconcile::moments;
use crate::view::View;

const CHECK_EVERY: Duration = Duration::from_secs(300);
const FIRST_RETRY: Duration = Duration::from_secs(2);
/// Some devices lock an account after many wrong passwords.
const LONGEST_RETRY: Duration = Duration::from_secs(60);
const WAIT_FOR_TURN: Duration = Duration::from_secs(1);

/// Stores what the last check of the node's switch has found, and begins the next when it is due.
pub fn plan(draft: &mut Draft, node: &mut Node, methods: &Methods) {
    let Some(method) = methods.power else { return node.status.switch = None };
    let Ok(switch) = Switch::of(draft.view, node, method) else { return };
    let facts = draft.facts;
    let last = facts.switches.last(node.name(), Purpose::Check, &switch.digest);
    if let Some(last) = last {
        take_in(draft, node, last);
    }
    let is_being_switched = node.status.power_off.is_some()
        || !node.status.heartbeating
            && switch.power.power_on
            && node.status.fence.as_ref().is_some_and(|fence| fence.by == Fencer::Power && !fence.powered_on);
    if is_being_switched || draft.has_switch() || facts.switches.under_way(node.name()).is_some() {
        return;
    }
    let due = last.map_or(Duration::ZERO, |last| match last.reading {
        Reading::Failed(_) | Reading::NoAnswer(_) => last.retry_at(FIRST_RETRY, LONGEST_RETRY),
        Reading::Off if node.status.heartbeating => last.at + facts.node_timeout * 2,
        Reading::On | Reading::Off => last.at + CHECK_EVERY,
    });
    if due > facts.uptime || facts.switches.checks_under_way >= limits::SWITCH_CHECKS {
        return moments::wake_after(draft, due.saturating_sub(facts.uptime).max(WAIT_FOR_TURN));
    }
    match new_call(draft, node, &switch, Purpose::Check) {
        Ok(call) => draft.set_switch(call),
        // A new leader waits for the nodes to link. `verdict` says so if there is no other node at all.
        Err(why) if why == NO_OTHER_NODE => moments::wake_after(draft, WAIT_FOR_TURN),
        Err(error) => store(node, SwitchCheck { settings: switch.digest, reads_off: false, error }),
    }
}

fn take_in(draft: &mut Draft, node: &mut Node, last: &Ended) {
    let found = SwitchCheck { settings: last.call.settings.clone(), ..SwitchCheck::default() };
    match &last.reading {
        Reading::On => node.status.switch = Some(found.into()),
        Reading::Failed(error) => store(node, SwitchCheck { error: error.clone(), ..found }),
        // This says more about the node that was asked than about the switch, and the next try asks another.
        Reading::NoAnswer(_) => {}
        Reading::Off if !node.status.heartbeating => store(node, found),
        // The machine may have died a moment ago, so only a later message from the same boot shows the switch wrong.
        Reading::Off => {
            let presence = draft.facts.nodes.get(node.name());
            let has_outlived = presence.is_some_and(|presence| {
                last.call.heard_in.as_ref() == Some(&presence.boot)
                    && presence.link_heard > last.at + draft.facts.node_timeout / 2
            });
            match has_outlived {
                true => store(node, SwitchCheck { reads_off: true, ..found }),
                false => moments::wake_after(draft, WAIT_FOR_TURN),
            }
        }
    }
}

/// Only a switch that reads on, or other settings, clear the suspicion on one that has read off wrongly.
fn store(node: &mut Node, mut found: SwitchCheck) {
    found.reads_off |= node.status.switch.as_ref().is_some_and(|old| old.reads_off && old.settings == found.settings);
    node.status.switch = Some(found.into());
}

/// Fails if one of the node's methods could not fence it. Otherwise says whether each has been checked yet.
pub fn verdict(view: &View, node: &Node, methods: &Methods) -> Result<bool, Wait> {
    let switch = methods.power.map_or(Ok(true), |method| of_switch(view, node, &Switch::of(view, node, method)?))?;
    let watchdog = methods.watchdog.map_or(Ok(true), |(_, watchdog)| of_watchdog(node, watchdog))?;
    Ok(switch && watchdog)
}

fn of_switch(view: &View, node: &Node, switch: &Switch) -> Result<bool, Wait> {
    let failed = |why: &str| {
        Err(Wait::new(
            Reason::SwitchFailed,
            format!("node {} could not be switched off if it were lost: {why}", node.name()),
        ))
    };
    match node.status.switch.as_deref().filter(|check| check.settings == switch.digest) {
        Some(check) if check.reads_off => Err(Wait::new(
            Reason::SwitchReadsOff,
            format!(
                "the switch that {} gives for node {} read off while it was running",
                switch.policy.reference(),
                node.name()
            ),
        )),
        Some(check) if !check.error.is_empty() => failed(&check.error),
        _ if helpers(view, node).next().is_none() => failed(NO_OTHER_NODE),
        check => Ok(check.is_some()),
    }
}

fn of_watchdog(node: &Node, watchdog: &Watchdog) -> Result<bool, Wait> {
    let need = Need { feature: Feature::Fencing, action: "a watchdog".into() };
    need.check_agent(node).map_err(|wait| Wait::new(wait.reason, wait.message))?;
    match node.status.machine.watchdog_check.as_deref().filter(|check| check.device == watchdog.device) {
        Some(check) if !check.error.is_empty() => Err(Wait::new(
            Reason::WatchdogUnusable,
            format!("node {} cannot use the watchdog {}: {}", node.name(), check.device, check.error),
        )),
        // Only a node that is heard can check its device.
        check => {
            Ok(!node.status.heartbeating
                || check.is_some() && node.status.watchdog.wanted <= node.status.armed.is_some())
        }
    }
}
