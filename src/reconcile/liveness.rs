//! Which nodes are silent.

use std::time::Duration;

use super::{Contender, Facts};
use crate::api::{AllocationId, Change, HeldVolume, Machine, Name, Node, Object, Rhythm, Standing};
use crate::view::View;

/// What the leader has heard from one node.
#[derive(Clone, Debug, Default)]
pub struct Presence {
    pub linked: bool,
    /// The leader's uptime at the last message, or when it began to listen.
    pub heard: Duration,
    /// As `heard`, but only for messages on the link. An agent that waits to be admitted does not count.
    pub link_heard: Duration,
    /// The time between heartbeats on the latest link.
    pub heartbeat: Duration,
    /// How many links have opened since the last message on any of them.
    pub mute_links: u32,
    /// The boot id of the agent that last had the link.
    pub boot: Name,
    pub contenders: Vec<Contender>,
    pub verdict: Verdict,
    /// What the agent has said of its machine, once it has linked to this leader.
    pub machine: Option<Machine>,
    /// What the agent's journal held when it linked. It is kept only while the cluster is recovering from a restore.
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
    /// An earlier leader found the node lost. This leader has not yet listened for a whole node timeout.
    PresumedLost,
    /// The node is part of a mass silence.
    Held,
}

impl Presence {
    /// Whether the agent is heard only through its hellos, which carry no reports.
    pub fn is_mute(&self) -> bool {
        /// An agent that hangs up at once takes about three seconds to dial this often.
        const MOST_MUTE_LINKS: u32 = 10;
        self.mute_links >= MOST_MUTE_LINKS
    }

    /// Why the agent cannot do its work, although it is heard.
    pub fn fault(&self) -> Option<&str> {
        let reported = self.machine.as_ref().and_then(|machine| machine.fault.as_deref());
        let never_links = "the agent keeps dialling, and no link lasts; its log says why";
        reported.or(self.is_mute().then_some(never_links))
    }

    /// Whether the node is one of many that are expected to link again, after a mass silence or after an election.
    pub fn is_awaited(&self) -> bool {
        self.verdict == Verdict::Held || self.machine.is_none()
    }

    /// When a moved data folder has taken the name, what was heard from the previous machine no longer counts.
    pub fn forget_if_replaced(&mut self, change: &Change) {
        let (Some(Object::Node(old)), Some(Object::Node(new))) = (&change.old, &change.new) else { return };
        let has_moved = old.status.machine.place != new.status.machine.place
            || old.status.refused_copies.len() > new.status.refused_copies.len();
        let has_taken_name = old.spec.fenced && !new.spec.fenced;
        let is_on_another_disk =
            !self.linked && self.machine.as_ref().is_some_and(|it| it.place != new.status.machine.place);
        if has_moved && (has_taken_name || is_on_another_disk) {
            self.machine = Some(new.status.machine.clone());
            self.contenders.clear();
        }
    }

    /// The presence that a new leader starts with. It keeps the previous leader's verdict, and counts the silence
    /// afresh.
    pub fn inherited(node: &Node, uptime: Duration) -> Self {
        let verdict = match node.standing() {
            Standing::InMassSilence => Verdict::Held,
            // A fenced node is not welcomed until its record says that it is heard, so a record that says it is silent
            // is still right.
            _ if is_recorded_as_off(node) && node.status.silent_since.is_some() => Verdict::Lost,
            _ if node.status.silent_since.is_some() => Verdict::PresumedLost,
            _ => Verdict::Alive,
        };
        Self { heard: uptime, verdict, ..Self::default() }
    }
}

/// The heartbeats of a link that opens in a cluster of this size. Answering them is all that a settled leader does, so a
/// large cluster has fewer, and they come in bunches. Two must fit in the timeout with room to spare: an agent dials again
/// after two go unanswered, and [`judge`] counts a node as quiet after half of the timeout.
pub fn heartbeat(timeout: Duration, nodes: usize) -> Rhythm {
    const LARGE_CLUSTER: usize = 500;
    /// With fewer nodes, hardly two heartbeats would share a tick.
    const WORTH_BUNCHING: usize = 100;
    let in_millis = |time: Duration| Duration::from_millis(u64::try_from(time.as_millis()).unwrap_or(u64::MAX).max(1));
    Rhythm {
        interval: in_millis(if nodes > LARGE_CLUSTER { timeout * 2 / 5 } else { timeout / 4 }),
        // Other work waits for a bunch, which takes about a millisecond at 5,000 nodes.
        tick: if nodes > WORTH_BUNCHING { in_millis(timeout / 400) } else { Duration::ZERO },
    }
}

/// Whether the stored status says that the node is both fenced and silent.
pub fn is_recorded_as_off(node: &Node) -> bool {
    node.spec.fenced && !node.status.heartbeating && node.standing() == Standing::Fenced
}

/// Whether the node may be treated as off, so that its confirmation is not needed. Anyone who can write a Node can
/// fence it, so the fence counts only once this leader has found the node silent and the record agrees.
pub fn is_off(facts: &Facts, node: &Node) -> bool {
    if !node.spec.fenced || node.status.heartbeating || facts.is_linked(node.name()) {
        return false;
    }
    let is_silent = facts.nodes.get(node.name()).is_some_and(|presence| presence.verdict == Verdict::Lost);
    // No agent has ever joined as a node without an identity, so there is no silence to wait for.
    is_silent || node.status.identity.is_empty()
}

/// Returns the verdicts that must change, and the uptime at which to judge again. No verdict can change before then,
/// unless a node is heard or fenced.
pub fn judge(view: &View, facts: &Facts, timeout: Duration) -> (Vec<(Name, Verdict)>, Duration) {
    // Awaited nodes come back one by one, so each return restarts the timeout of those that are still awaited.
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
    // Nodes that fall silent together time out up to a heartbeat apart, so those that are close to the timeout are
    // counted too.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_cluster_beats_less_often_and_an_agent_still_dials_again_in_time() {
        let timeout = Duration::from_secs(10);
        assert_eq!([3, 500, 501].map(|nodes| heartbeat(timeout, nodes).interval.as_millis()), [2500, 2500, 4000]);
        assert_eq!([100, 101].map(|nodes| heartbeat(timeout, nodes).tick.as_millis()), [0, 25]);
        assert!(heartbeat(timeout, usize::MAX).interval * 2 + Duration::from_secs(1) < timeout);
    }
}
