//! Which nodes are silent.

use std::time::Duration;

use super::{Contender, Facts};
use crate::api::{AllocationId, Change, HeldVolume, Machine, Name, Node, Object, Standing};
use crate::view::View;

/// What the leader has heard from one node.
#[derive(Clone, Debug, Default)]
pub struct Presence {
    pub linked: bool,
    /// The leader's uptime at the last message, or when it began to listen.
    pub heard: Duration,
    /// The same, but of messages on its link alone. An agent that waits to be admitted does not count.
    pub link_heard: Duration,
    /// Of the agent that last had the link.
    pub boot: Name,
    pub contenders: Vec<Contender>,
    pub verdict: Verdict,
    /// What the agent has said of its machine, once it has linked to this leader.
    pub machine: Option<Machine>,
    /// What its journal held then. Kept only while a restore is recovering.
    pub journal: Option<Journal>,
}

#[derive(Clone, Debug, Default)]
pub struct Journal {
    pub volumes: Vec<HeldVolume>,
    pub allocations: Vec<AllocationId>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Verdict {
    #[default]
    Alive,
    Lost,
    /// Lost by an earlier leader's word. This one has not yet listened for a whole node timeout.
    PresumedLost,
    /// Silent along with most others.
    Held,
}

impl Presence {
    /// It is one of a crowd that is expected back: after a mass silence, or at a new leader.
    pub fn is_awaited(&self) -> bool {
        self.verdict == Verdict::Held || self.machine.is_none()
    }

    /// When a moved data folder has taken the name, what was heard of the machine before it no longer counts.
    pub fn forget_if_replaced(&mut self, change: &Change) {
        let (Some(Object::Node(old)), Some(Object::Node(new))) = (&change.old, &change.new) else { return };
        let has_moved = old.status.machine.place != new.status.machine.place
            || old.status.refused_copies.len() > new.status.refused_copies.len();
        if has_moved && old.spec.fenced && !new.spec.fenced {
            self.machine = Some(new.status.machine.clone());
            self.contenders.clear();
        }
    }

    /// A new leader takes over the old one's verdict, and starts the clock again.
    pub fn inherited(node: &Node, uptime: Duration) -> Self {
        let verdict = match node.standing() {
            Standing::InMassSilence => Verdict::Held,
            // A fenced node is not welcomed until its record says that it is heard, so this is still true.
            _ if is_recorded_as_off(node) && node.status.silent_since.is_some() => Verdict::Lost,
            _ if node.status.silent_since.is_some() => Verdict::PresumedLost,
            _ => Verdict::Alive,
        };
        Self { heard: uptime, verdict, ..Self::default() }
    }
}

/// Whether the stored status says that the node is both fenced and silent.
pub fn is_recorded_as_off(node: &Node) -> bool {
    node.spec.fenced && !node.status.heartbeating && node.standing() == Standing::Fenced
}

/// Whether the fence stands in for the node's word. Anyone who can write a Node can fence it, so the fence counts only
/// once this leader has found the node silent and the record agrees.
pub fn is_off(facts: &Facts, node: &Node) -> bool {
    if !node.spec.fenced || node.status.heartbeating || facts.is_linked(node.name()) {
        return false;
    }
    let is_silent = facts.nodes.get(node.name()).is_some_and(|presence| presence.verdict == Verdict::Lost);
    is_silent || node.status.identity.is_empty()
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
    let may_be_held = |node: &Node, presence: &Presence| !node.spec.fenced && presence.verdict != Verdict::PresumedLost;
    let unfenced = || undecided.iter().filter(|(node, presence)| may_be_held(node, presence));
    // Nodes that vanish together time out a heartbeat apart, so the ones that are about to count too.
    let quiet = unfenced().filter(|(_, p)| p.verdict == Verdict::Held || silence(p) >= timeout / 2).count();
    let is_mass = quiet >= 2 && quiet * 2 > unfenced().count();

    let mut changes = Vec::new();
    let mut next = facts.uptime + timeout;
    for (node, presence) in &undecided {
        if silence(presence) < timeout {
            next = next.min(since(presence) + timeout);
            continue;
        }
        let verdict = if is_mass && may_be_held(node, presence) { Verdict::Held } else { Verdict::Lost };
        if verdict != presence.verdict {
            changes.push((node.name().clone(), verdict));
        }
    }
    (changes, next)
}
