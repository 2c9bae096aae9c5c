//! Which nodes are silent, and when that lets Berth take a volume without the node's word.

use std::time::Duration;

use super::draft::Draft;
use super::{Facts, Topic};
use crate::api::*;
use crate::view::View;

/// What the leader has heard from one node.
#[derive(Clone, Debug, Default)]
pub struct Presence {
    pub linked: bool,
    /// The leader's uptime at the last message, or when it began to listen.
    pub heard: Duration,
    pub verdict: Verdict,
    /// What the agent has said of its machine, once it has linked to this leader.
    pub machine: Option<Machine>,
    /// What its journal held then. Kept only while a restore is recovering.
    pub journal: Option<Journal>,
}

#[derive(Clone, Debug, Default)]
pub struct Journal {
    pub volumes: Vec<HeldVolume>,
    pub allocations: Vec<Uid>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Verdict {
    #[default]
    Alive,
    Lost,
    /// Silent along with most others.
    Held,
}

impl Presence {
    /// It is one of a crowd that is expected back: after a mass silence, or at a new leader.
    pub fn is_awaited(&self) -> bool {
        self.verdict == Verdict::Held || self.machine.is_none()
    }

    /// A new leader takes over the old one's verdict, and starts the clock again.
    pub fn inherited(node: &Node, uptime: Duration) -> Self {
        let verdict = match node.status.conditions.reason() {
            Some(Reason::MassSilence) => Verdict::Held,
            _ if node.status.silent_since.is_some() => Verdict::Lost,
            _ => Verdict::Alive,
        };
        Self { heard: uptime, verdict, ..Self::default() }
    }
}

/// The verdicts that must change, and the uptime before which no other can unless a node is heard or fenced.
pub fn judge(view: &View, facts: &Facts, timeout: Duration) -> (Vec<(Name, Verdict)>, Duration) {
    // A crowd comes back one by one, so each return gives those still awaited a new timeout.
    let since = |p: &Presence| if p.is_awaited() { p.heard.max(facts.last_return) } else { p.heard };
    let silence = |presence: &Presence| facts.uptime.saturating_sub(since(presence));
    let undecided: Vec<_> = view
        .nodes
        .iter()
        .filter(|node| !node.status.identity.is_empty())
        .filter_map(|node| Some((node, facts.nodes.get(node.name())?)))
        .filter(|(_, presence)| presence.verdict != Verdict::Lost)
        .collect();
    let unfenced = || undecided.iter().filter(|(node, _)| !node.spec.fenced);
    // Nodes that vanish together time out a heartbeat apart, so the ones that are about to count too.
    let quiet = unfenced().filter(|(_, p)| p.verdict == Verdict::Held || silence(p) >= timeout / 2).count();
    let is_mass = quiet >= 2 && quiet * 2 > unfenced().count();

    let (mut changes, mut next) = (Vec::new(), facts.uptime + timeout);
    for (node, presence) in &undecided {
        if silence(presence) < timeout {
            next = next.min(since(presence) + timeout);
            continue;
        }
        let verdict = if is_mass && !node.spec.fenced { Verdict::Held } else { Verdict::Lost };
        if verdict != presence.verdict {
            changes.push((node.name().clone(), verdict));
        }
    }
    (changes, next)
}

/// Whether `attachment` may be undone without its node's word: the node is fenced, or it has been silent for
/// `detachAfter` and a detach really cuts it off.
pub fn excuse(draft: &mut Draft, attachment: &Attachment) -> Result<(), Wait> {
    let name = &attachment.spec.node;
    let wait =
        |reason, message: String| Wait::new(reason, message).on(Ref::new(Kind::Node, &Key::global(name.clone())));
    let Some(node) = draft.view.node(name) else {
        return Err(wait(
            Reason::NeverJoined,
            format!("node {name} has no record, and may still have the volume mounted"),
        ));
    };
    if node.spec.fenced {
        return Ok(());
    }
    let lost = draft.facts.nodes.get(name).filter(|presence| presence.verdict == Verdict::Lost && node.is_lost());
    let Some(presence) = lost else {
        return Err(wait(Reason::WaitingForUnmount, format!("node {name} has not unmounted the volume yet")));
    };
    let plugin = &attachment.spec.plugin;
    draft.watch(Topic::Record(Ref::new(Kind::Plugin, &Key::global(plugin.clone()))));
    let policy = draft.view.plugin(plugin).map(|plugin| &plugin.spec);
    let volume = &attachment.spec.volume;
    let Some(policy) = policy.filter(|policy| policy.on_node_loss == OnNodeLoss::Detach && attachment.spec.attach)
    else {
        let message =
            format!("node {name} is lost and may still write to volume {volume}; it must return or be fenced");
        return Err(wait(Reason::NodeLost, message));
    };
    let remaining = policy.detach_after.0.saturating_sub(draft.facts.uptime.saturating_sub(presence.heard));
    if remaining.is_zero() {
        return Ok(());
    }
    draft.wake_at(draft.now + remaining + Duration::from_millis(1));
    let message =
        format!("node {name} is lost; volume {volume} is taken from it after {} of silence", policy.detach_after);
    Err(wait(Reason::NodeLost, message))
}
