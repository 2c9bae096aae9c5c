//! Tells a node's agent from a copy of its data folder, which shows the same key.
//!
//! There are two proofs of a copy. It is in another place than the Node remembers, or it goes on dialling while the
//! node's link goes on being heard. An agent that has only restarted gives neither, since its old link is dead.

use std::time::Duration;

use super::Presence;
use super::draft::Draft;
use crate::api::{ConditionType, Hello, Name, Node, Reason, Wait};

/// An agent that is refused dials twice a second, so one that has been quiet for this long has gone.
const FORGET_AFTER: Duration = Duration::from_secs(5);
/// How many contenders and refused boots are remembered for one node.
const MOST_REMEMBERED: usize = 8;

/// An agent that has shown a node's key and was not given the link. Times are the leader's uptime.
#[derive(Clone, Debug)]
pub struct Contender {
    boot: Name,
    address: Name,
    first_dialled: Duration,
    last_dialled: Duration,
    is_proven_copy: bool,
    /// It runs on another machine than the node's agent, or on a later start of it.
    has_boot_of_its_own: bool,
}

/// What an agent that shows a node's key is taken for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claimant {
    Owner,
    /// The node's link may still be alive. The next few heartbeats will tell.
    Undecided,
    Copy {
        /// What it runs is its own to stop. A copy on the same machine would stop the original's tasks.
        runs_elsewhere: bool,
    },
}

/// Judges an agent that has the key of `node`, and notes it in `presence` unless it is the owner.
pub fn identify(
    node: &Node,
    presence: &mut Presence,
    hello: &Hello,
    uptime: Duration,
    heartbeat: Duration,
) -> Claimant {
    presence.contenders.retain(|contender| uptime < contender.last_dialled + FORGET_AFTER);
    let earlier = presence.contenders.iter().position(|contender| contender.is(hello));
    let earlier = earlier.map(|position| presence.contenders.remove(position));
    let first_dialled = earlier.as_ref().map_or(uptime, |earlier| earlier.first_dialled);

    // An agent hangs up after two heartbeats without an answer, so a link that is quiet for longer is dead.
    let link_may_be_alive = presence.linked && uptime < presence.link_heard + heartbeat * 2;
    // A dead link may still deliver what was on its way, but not a whole heartbeat later.
    let link_outlives_dialling = link_may_be_alive && presence.link_heard > first_dialled + heartbeat;
    let was_proven_copy = earlier.is_some_and(|earlier| earlier.is_proven_copy && earlier.has_boot_of_its_own);
    let is_proven_copy = is_known_copy(node, presence, hello) || was_proven_copy || link_outlives_dialling;
    if !is_proven_copy && !link_may_be_alive {
        return Claimant::Owner;
    }

    let has_boot_of_its_own = !hello.boot.is_empty() && !presence.boot.is_empty() && hello.boot != presence.boot;
    if presence.contenders.len() < MOST_REMEMBERED {
        presence.contenders.push(Contender {
            boot: hello.boot.clone(),
            address: hello.machine.address.clone(),
            first_dialled,
            last_dialled: uptime,
            is_proven_copy,
            has_boot_of_its_own,
        });
    }
    if is_proven_copy { Claimant::Copy { runs_elsewhere: has_boot_of_its_own } } else { Claimant::Undecided }
}

/// Whether the records alone show that the agent is a copy. An agent of release 1 names no place and no boot.
pub fn is_known_copy(node: &Node, presence: &Presence, hello: &Hello) -> bool {
    let known_place = &presence.machine.as_ref().unwrap_or(&node.status.machine).place;
    let place = &hello.machine.place;
    let is_elsewhere = !place.is_empty() && !known_place.is_empty() && place != known_place;
    is_elsewhere || node.status.refused_boots.contains(&hello.boot)
}

impl Contender {
    fn is(&self, hello: &Hello) -> bool {
        self.boot == hello.boot && self.address == hello.machine.address
    }

    pub fn is_proven_copy(&self) -> bool {
        self.is_proven_copy
    }
}

/// Sets the Node's `Unique` condition, and stores the boots of copies so that the next leader refuses them too.
pub fn report(draft: &mut Draft, node: &mut Node, presence: Option<&Presence>) {
    let uptime = draft.facts.uptime;
    let contenders = presence.into_iter().flat_map(|presence| &presence.contenders);
    let copies: Vec<_> =
        contenders.filter(|copy| copy.is_proven_copy && uptime < copy.last_dialled + FORGET_AFTER).collect();
    let Some(copy) = copies.iter().min_by_key(|copy| &copy.address) else {
        node.status.conditions.remove(ConditionType::Unique);
        return;
    };
    let refused = &mut node.status.refused_boots;
    for copy in copies.iter().filter(|copy| copy.has_boot_of_its_own) {
        if !refused.contains(&copy.boot) {
            refused.push(copy.boot.clone());
        }
    }
    refused.drain(..refused.len().saturating_sub(MOST_REMEMBERED));

    let message = format!(
        "an agent at {} has a data folder that was copied from node {}, and is refused",
        copy.address,
        node.name()
    );
    if node.status.conditions.get(ConditionType::Unique).is_none() {
        draft.warn(node, "ClonedAgent", message.clone());
    }
    node.status.conditions.set(ConditionType::Unique, Err(Wait::new(Reason::ClonedAgent, message)), draft.now);
    draft.wake_at(draft.now + FORGET_AFTER);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{Key, Machine, NodeSpec, Sensitive};

    const HEARTBEAT: Duration = Duration::from_secs(2);

    fn hello(place: &str, boot: &str) -> Hello {
        let machine = Machine { place: place.into(), ..Machine::default() };
        Hello {
            node: "a".into(),
            key: Sensitive::new("k"),
            boot: boot.into(),
            machine,
            held: vec![],
            allocations: vec![],
        }
    }

    /// A node whose agent is in the place `here`, and was last heard at uptime 0 from boot 1.
    struct Leader {
        node: Node,
        presence: Presence,
    }

    impl Leader {
        fn new(linked: bool) -> Self {
            let mut node = Node::new(&Key::global("a"), NodeSpec::default());
            node.status.machine.place = "here".into();
            Self { node, presence: Presence { linked, boot: "1".into(), ..Presence::default() } }
        }

        fn dialled(&mut self, second: u64, place: &str, boot: &str) -> Claimant {
            identify(&self.node, &mut self.presence, &hello(place, boot), Duration::from_secs(second), HEARTBEAT)
        }
    }

    #[test]
    fn an_agent_that_restarts_or_reboots_is_the_owner_at_once() {
        assert_eq!(Leader::new(false).dialled(0, "here", "1"), Claimant::Owner);
        assert_eq!(Leader::new(false).dialled(0, "here", "2"), Claimant::Owner);
        assert_eq!(Leader::new(false).dialled(0, "", ""), Claimant::Owner);
    }

    #[test]
    fn a_link_that_died_unseen_is_replaced_after_two_heartbeats() {
        let mut leader = Leader::new(true);
        assert_eq!(leader.dialled(1, "here", "2"), Claimant::Undecided);
        assert_eq!(leader.dialled(3, "here", "2"), Claimant::Undecided);
        assert_eq!(leader.dialled(4, "here", "2"), Claimant::Owner);
    }

    #[test]
    fn a_copy_in_another_place_is_refused_while_the_original_is_away() {
        assert_eq!(Leader::new(false).dialled(60, "there", "1"), Claimant::Copy { runs_elsewhere: false });
        assert_eq!(Leader::new(false).dialled(60, "there", "2"), Claimant::Copy { runs_elsewhere: true });
    }

    #[test]
    fn an_exact_image_is_found_by_the_heartbeats_of_the_original_and_stays_refused() {
        let mut leader = Leader::new(true);
        assert_eq!(leader.dialled(1, "here", "2"), Claimant::Undecided);
        leader.presence.link_heard = Duration::from_secs(4);
        assert_eq!(leader.dialled(4, "here", "2"), Claimant::Copy { runs_elsewhere: true });
        leader.presence.linked = false;
        assert_eq!(leader.dialled(5, "here", "2"), Claimant::Copy { runs_elsewhere: true });
        assert_eq!(leader.dialled(5, "here", "1"), Claimant::Owner);
    }
}
