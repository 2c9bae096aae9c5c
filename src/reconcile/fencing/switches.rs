//! The runs of fence agents: which node makes one, what its answer means, and what the leader remembers of it.

use std::time::Duration;

use foldhash::HashMap;

use super::settings::Switch;
use crate::api::{Feature, Name, Node, SwitchAction, SwitchAnswer, SwitchOrder, Timer, Uid, backoff, digest};
use crate::reconcile::draft::Draft;
use crate::view::View;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Off,
    On,
    Check,
}

/// One order to a node to run a fence agent for another.
#[derive(Clone, Debug)]
pub struct SwitchCall {
    pub id: Uid,
    pub purpose: Purpose,
    pub node: Name,
    pub through: Name,
    /// Its deadline is filled in once the clock of `through` has been read.
    pub order: SwitchOrder,
    /// The leader's uptime at which the time is up.
    pub ends: Duration,
    pub(super) policy: Name,
    pub(super) settings: Name,
    /// The node's boot, if it had a link when this was planned.
    pub(super) heard_in: Option<Name>,
    /// Until when an `off` from before this call may land.
    pub(super) earlier: Option<Timer>,
}

/// What a call has shown.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Reading {
    On,
    Off,
    Failed(String),
    NoAnswer(NoAnswer),
}

/// Why a call has no answer.
#[derive(Clone, Debug, PartialEq)]
pub enum NoAnswer {
    NotSent(String),
    /// The fence agent may still be running.
    Lost(String),
}

pub(super) struct Ended {
    pub call: SwitchCall,
    pub reading: Reading,
    /// The leader's uptime.
    pub at: Duration,
    /// How many calls for the same purpose and with the same settings have failed in a row.
    failures: u32,
}

impl Ended {
    pub fn error(&self) -> Option<&String> {
        match &self.reading {
            Reading::Failed(error) | Reading::NoAnswer(NoAnswer::NotSent(error) | NoAnswer::Lost(error)) => Some(error),
            Reading::On | Reading::Off => None,
        }
    }

    pub fn retry_at(&self, first: Duration, longest: Duration) -> Duration {
        self.at + backoff(self.failures, first, longest)
    }
}

#[derive(Default)]
struct Calls {
    under_way: Option<(Uid, Purpose)>,
    last: Option<Ended>,
    /// Rises with each failure, so that the next call goes through another node.
    turn: usize,
}

/// The calls for each node's switch.
#[derive(Default)]
pub struct Switches {
    by_node: HashMap<Name, Calls>,
    pub(super) checks_under_way: usize,
}

impl Switches {
    /// The call takes the place of any other for its node, whose answer is then ignored.
    pub fn begin(&mut self, call: &SwitchCall) {
        self.checks_under_way += usize::from(call.purpose == Purpose::Check);
        self.by_node.entry(call.node.clone()).or_default().under_way = Some((call.id, call.purpose));
    }

    /// Notes that the call is over, and returns whether it was still its node's current one.
    pub fn release(&mut self, call: &SwitchCall) -> bool {
        self.checks_under_way -= usize::from(call.purpose == Purpose::Check);
        let calls = self.by_node.get_mut(&call.node);
        calls.is_some_and(|calls| calls.under_way.take_if(|(id, _)| *id == call.id).is_some())
    }

    pub fn end(&mut self, call: SwitchCall, answer: Result<SwitchAnswer, NoAnswer>, uptime: Duration) {
        if !self.release(&call) {
            return;
        }
        let earlier = self.last(&call.node, call.purpose, &call.settings).map_or(0, |last| last.failures);
        let calls = self.by_node.entry(call.node.clone()).or_default();
        let mut ended = Ended { reading: read(&call, answer), call, at: uptime, failures: 0 };
        if ended.error().is_some() {
            ended.failures = earlier.saturating_add(1);
            calls.turn = calls.turn.wrapping_add(1);
        }
        calls.last = Some(ended);
    }

    pub fn forget(&mut self, node: &Name) {
        self.by_node.remove(node);
    }

    pub(super) fn under_way(&self, node: &Name) -> Option<Purpose> {
        Some(self.by_node.get(node)?.under_way?.1)
    }

    pub(super) fn latest(&self, node: &Name) -> Option<&Ended> {
        self.by_node.get(node)?.last.as_ref()
    }

    /// The node's latest call, if that was for this purpose and with these settings.
    pub(super) fn last(&self, node: &Name, purpose: Purpose, settings: &Name) -> Option<&Ended> {
        self.latest(node).filter(|last| last.call.purpose == purpose && last.call.settings == *settings)
    }
}

/// Only `status` says whether a machine is off, with the code 2. From any other action, 2 means bad arguments.
fn read(call: &SwitchCall, answer: Result<SwitchAnswer, NoAnswer>) -> Reading {
    let through = &call.through;
    let SwitchAnswer { action, code, output } = match answer {
        Ok(answer) => answer,
        Err(why) => return Reading::NoAnswer(why),
    };
    let program = call.order.command.last().map_or("", String::as_str);
    let what = match (call.purpose, action, code) {
        (Purpose::Off | Purpose::Check, SwitchAction::Status, Some(2)) => return Reading::Off,
        (Purpose::Check, SwitchAction::Status, Some(0)) | (Purpose::On, _, Some(0)) => return Reading::On,
        (Purpose::Off, SwitchAction::Status, Some(0)) => "says that the machine is still on".into(),
        (_, _, Some(code)) => format!("exited with code {code}"),
        (_, _, None) => "failed".into(),
    };
    let colon = if output.is_empty() { "" } else { ": " };
    Reading::Failed(format!("`{action}` of {program} on node {through} {what}{colon}{output}"))
}

pub(super) const NO_OTHER_NODE: &str = "no other node is ready to run the fence agent";

/// The nodes that could run a fence agent for `node`.
pub(super) fn helpers<'a>(view: &'a View, node: &Node) -> impl Iterator<Item = &'a Name> {
    let can_help = |other: &Node| other.is_ready() && other.status.machine.features.has(Feature::Fencing);
    view.nodes.iter().filter(move |other| other.name() != node.name() && can_help(other)).map(|other| other.name())
}

/// Builds a call, which goes through the same node as the last one unless that has failed.
pub(super) fn new_call(
    draft: &mut Draft,
    node: &Node,
    switch: &Switch,
    purpose: Purpose,
) -> Result<SwitchCall, String> {
    let (view, facts) = (draft.view, draft.facts);
    draft.count_reads(view.nodes.len());
    switch.check_own(view, node)?;
    let helpers: Vec<_> = helpers(view, node).filter(|helper| facts.is_linked(helper)).collect();
    let turn = facts.switches.by_node.get(node.name()).map_or(0, |calls| calls.turn);
    let place = (digest(node.name()) as usize).wrapping_add(turn).checked_rem(helpers.len()).ok_or(NO_OTHER_NODE)?;
    let actions = match purpose {
        Purpose::Off => vec![SwitchAction::Off, SwitchAction::Status],
        Purpose::On => vec![SwitchAction::On],
        Purpose::Check => vec![SwitchAction::Monitor, SwitchAction::Status],
    };
    let order = SwitchOrder {
        command: switch.power.command.clone(),
        options: switch.options.clone(),
        secret: switch.secret.clone(),
        actions,
        until_millis: 0,
    };
    Ok(SwitchCall {
        id: draft.new_uid(),
        purpose,
        node: node.name().clone(),
        through: helpers[place].clone(),
        order,
        ends: facts.uptime + switch.power.timeout.0,
        policy: switch.policy.name().clone(),
        settings: switch.digest.clone(),
        heard_in: facts.nodes.get(node.name()).filter(|presence| presence.linked).map(|presence| presence.boot.clone()),
        earlier: node.status.power_off.as_ref().and_then(|intent| intent.may_land),
    })
}
