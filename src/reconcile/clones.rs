//! Distinguishes a node's agent from a cloned agent, which presents the same key.
//!
//! Either of two things proves that an agent is cloned: its data folder is in another place than the Node remembers, or
//! it keeps dialling while the node's link is still heard. Neither is true of an agent that has only restarted, since
//! its old link is dead.

use std::time::Duration;

use super::Presence;
use super::draft::Draft;
use crate::api::{ConditionType, Hello, Name, Node, Reason, Wait, short_digest};

/// An agent that is refused dials twice a second, so one that has been quiet for this long has gone.
const FORGET_AFTER: Duration = Duration::from_secs(5);
/// How many contenders and refused clones are remembered for one node.
const MOST_REMEMBERED: usize = 8;

/// An agent that has shown a node's key and was not given the link. Times are the leader's uptime.
#[derive(Clone, Debug)]
pub struct Contender {
    mark: Name,
    address: Name,
    first_dialled: Duration,
    last_dialled: Duration,
    is_proven_clone: bool,
    /// Its [`mark`] differs from that of the node's agent, so the mark can be stored to refuse it later.
    has_mark_of_its_own: bool,
}

/// What an agent that shows a node's key is taken for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recognition {
    Owner,
    /// The owner's data folder has been moved to another disk of the same machine.
    Moved,
    /// The node's link may still be alive. The next few heartbeats will tell.
    Undecided,
    Clone {
        /// The clone is on another machine, so it can be told to stop its tasks. A clone on the same machine would stop
        /// the original's tasks.
        runs_elsewhere: bool,
    },
}

/// What the leader knows when an agent dials. Times are its uptime.
#[derive(Clone, Copy)]
pub struct Circumstances {
    pub uptime: Duration,
    pub heartbeat: Duration,
    /// The records were restored from a backup, which may have been taken before the data folder was moved.
    pub is_recovering: bool,
    /// The node has an Attachment.
    pub holds_volumes: bool,
}

/// Judges an agent that has the key of `node`, and notes it in `presence` unless it is the owner.
pub fn identify(node: &Node, presence: &mut Presence, hello: &Hello, now: Circumstances) -> Recognition {
    presence.contenders.retain(|contender| now.uptime < contender.last_dialled + FORGET_AFTER);
    let earlier = presence.contenders.iter().position(|contender| contender.is(hello));
    let earlier = earlier.map(|position| presence.contenders.remove(position));
    let first_dialled = earlier.as_ref().map_or(now.uptime, |earlier| earlier.first_dialled);
    let owner = presence.machine.as_ref().unwrap_or(&node.status.machine);
    let mark = mark_of(hello);
    let has_mark_of_its_own = !mark.is_empty() && mark != self::mark(&owner.place, &presence.boot);
    let is_known_clone = is_known_clone(node, presence, hello, now.is_recovering);

    // An agent of release 1 cannot show that it is in the right place, so an agent that can show this takes the link
    // from it.
    let shows_known_place = !hello.machine.place.is_empty() && hello.machine.place == node.status.machine.place;
    if shows_known_place && owner.place.is_empty() && !is_known_clone {
        return Recognition::Owner;
    }

    // The folder could be an old copy, whose journal lacks a mount. That can harm no disk on a node that has none.
    let has_no_disk_at_stake = !now.holds_volumes && !now.is_recovering && hello.held.is_empty();
    if is_known_clone && hello.replaced_in_place && !presence.linked && has_no_disk_at_stake {
        return Recognition::Moved;
    }
    // An agent hangs up after two heartbeats without an answer, so a link that is quiet for longer is dead.
    let link_may_be_alive = presence.linked && now.uptime < presence.link_heard + now.heartbeat * 2;
    // A dead link may still deliver messages that were in transit, but not a whole heartbeat after the other agent
    // first dialled.
    let link_outlives_dialling = link_may_be_alive && presence.link_heard > first_dialled + now.heartbeat;
    // An earlier proof holds only if this agent cannot be the owner itself, dialling again.
    let is_distinct = has_mark_of_its_own || hello.machine.address != owner.address;
    let was_proven_clone = is_distinct && earlier.is_some_and(|earlier| earlier.is_proven_clone);
    let is_proven_clone = is_known_clone || was_proven_clone || link_outlives_dialling;
    if !is_proven_clone && !link_may_be_alive {
        return Recognition::Owner;
    }

    if presence.contenders.len() < MOST_REMEMBERED {
        presence.contenders.push(Contender {
            mark,
            address: hello.machine.address.clone(),
            first_dialled,
            last_dialled: now.uptime,
            is_proven_clone,
            has_mark_of_its_own,
        });
    }
    if is_proven_clone {
        Recognition::Clone { runs_elsewhere: differs(&hello.boot, &presence.boot) }
    } else {
        Recognition::Undecided
    }
}

/// Whether the records alone show that the agent is a clone.
pub fn is_known_clone(node: &Node, presence: &Presence, hello: &Hello, is_recovering: bool) -> bool {
    let has_moved_since_backup = is_recovering && presence.machine.is_none() && !hello.displaced;
    let heard_place = presence.machine.as_ref().map(|machine| &machine.place).filter(|place| !place.is_empty());
    let is_elsewhere = differs(&hello.machine.place, heard_place.unwrap_or(&node.status.machine.place));
    is_elsewhere && !has_moved_since_backup || node.status.refused_copies.contains(&mark_of(hello))
}

/// Identifies one data folder during one boot of a machine. It is empty for an agent of release 1.
fn mark(place: &Name, boot: &Name) -> Name {
    if boot.is_empty() { Name::default() } else { short_digest(&(place, boot), 16) }
}

fn mark_of(hello: &Hello) -> Name {
    mark(&hello.machine.place, &hello.boot)
}

/// Whether both values are known and differ. An agent of release 1 sends no place and no boot, and an empty value
/// proves nothing.
fn differs(one: &Name, other: &Name) -> bool {
    !one.is_empty() && !other.is_empty() && one != other
}

impl Contender {
    fn is(&self, hello: &Hello) -> bool {
        self.mark == mark_of(hello) && self.address == hello.machine.address
    }

    pub fn is_proven_clone(&self) -> bool {
        self.is_proven_clone
    }
}

/// Sets the Node's `Unique` condition, and stores the marks of clones so that the next leader refuses them too.
pub fn report(draft: &mut Draft, node: &mut Node, presence: Option<&Presence>) {
    let uptime = draft.facts.uptime;
    let contenders = presence.into_iter().flat_map(|presence| &presence.contenders);
    let clones: Vec<_> =
        contenders.filter(|clone| clone.is_proven_clone && uptime < clone.last_dialled + FORGET_AFTER).collect();
    let Some(clone) = clones.iter().min_by_key(|clone| &clone.address) else {
        node.status.conditions.remove(ConditionType::Unique);
        return;
    };
    let refused = &mut node.status.refused_copies;
    for clone in clones.iter().filter(|clone| clone.has_mark_of_its_own) {
        if !refused.contains(&clone.mark) {
            refused.push(clone.mark.clone());
        }
    }
    refused.drain(..refused.len().saturating_sub(MOST_REMEMBERED));

    let message = format!(
        "an agent at {} has a data folder that was copied from node {}, and is refused",
        clone.address,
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
            displaced: false,
            replaced_in_place: false,
            keeps_specs: false,
            promise: None,
            machine,
            held: vec![],
            allocations: vec![],
        }
    }

    /// A node whose agent is in the place `here`, and was last heard at uptime 0 from boot 1.
    struct Leader {
        node: Node,
        presence: Presence,
        is_recovering: bool,
        holds_volumes: bool,
    }

    impl Leader {
        fn new(linked: bool) -> Self {
            let mut node = Node::new(&Key::global("a"), NodeSpec::default());
            node.status.machine.place = "here".into();
            Self {
                node,
                is_recovering: false,
                holds_volumes: false,
                presence: Presence { linked, boot: "1".into(), ..Presence::default() },
            }
        }

        fn dialled(&mut self, second: u64, place: &str, boot: &str) -> Recognition {
            self.greeted(second, &hello(place, boot))
        }

        fn greeted(&mut self, second: u64, hello: &Hello) -> Recognition {
            let uptime = Duration::from_secs(second);
            let is_recovering = self.is_recovering;
            identify(
                &self.node,
                &mut self.presence,
                hello,
                Circumstances { uptime, heartbeat: HEARTBEAT, is_recovering, holds_volumes: self.holds_volumes },
            )
        }
    }

    #[test]
    fn a_copy_of_release_1_stays_refused_while_the_original_restarts() {
        let mut leader = Leader::new(true);
        let mut clone = hello("", "");
        clone.machine.address = "10.0.0.9".into();
        leader.greeted(1, &clone);
        leader.presence.link_heard = Duration::from_secs(4);
        leader.greeted(4, &clone);
        leader.presence.linked = false;
        assert_eq!(leader.greeted(5, &clone), Recognition::Clone { runs_elsewhere: false });
        assert_eq!(leader.dialled(5, "", ""), Recognition::Owner);
    }

    #[test]
    fn a_copy_found_beside_an_agent_of_release_1_stays_refused_when_that_is_upgraded() {
        let mut leader = Leader::new(true);
        leader.node.status.machine.place = Name::default();
        leader.presence.boot = Name::default();
        leader.dialled(1, "there", "1");
        leader.presence.link_heard = Duration::from_secs(4);
        leader.dialled(4, "there", "1");
        leader.presence.linked = false;
        assert_eq!(leader.dialled(5, "there", "1"), Recognition::Clone { runs_elsewhere: false });
        assert_eq!(leader.dialled(5, "here", "1"), Recognition::Owner);
    }

    #[test]
    fn the_folder_that_the_node_remembers_takes_the_link_back_from_an_agent_of_release_1() {
        let mut leader = Leader::new(true);
        leader.presence.machine = Some(Machine::default());
        leader.presence.boot = Name::default();
        assert!(matches!(leader.dialled(1, "there", "1"), Recognition::Clone { .. }));
        assert_eq!(leader.dialled(1, "here", "1"), Recognition::Owner);
    }

    #[test]
    fn a_copy_beside_the_original_does_not_get_their_boot_refused() {
        let mut leader = Leader::new(false);
        leader.dialled(1, "there", "2");
        leader.node.status.refused_copies.push(leader.presence.contenders[0].mark.clone());
        assert_eq!(leader.dialled(1, "here", "2"), Recognition::Owner);
    }

    #[test]
    fn a_backup_from_before_a_move_refuses_only_a_folder_that_was_never_welcomed_in_its_place() {
        let mut leader = Leader { is_recovering: true, ..Leader::new(false) };
        let clone = Hello { displaced: true, ..hello("yonder", "3") };
        assert!(matches!(leader.greeted(1, &clone), Recognition::Clone { .. }));
        assert_eq!(leader.dialled(1, "there", "2"), Recognition::Owner);
    }

    #[test]
    fn an_agent_that_restarts_or_reboots_is_the_owner_at_once() {
        assert_eq!(Leader::new(false).dialled(0, "here", "1"), Recognition::Owner);
        assert_eq!(Leader::new(false).dialled(0, "here", "2"), Recognition::Owner);
        assert_eq!(Leader::new(false).dialled(0, "", ""), Recognition::Owner);
    }

    #[test]
    fn a_link_that_died_unseen_is_replaced_after_two_heartbeats() {
        let mut leader = Leader::new(true);
        assert_eq!(leader.dialled(1, "here", "2"), Recognition::Undecided);
        assert_eq!(leader.dialled(3, "here", "2"), Recognition::Undecided);
        assert_eq!(leader.dialled(4, "here", "2"), Recognition::Owner);
    }

    #[test]
    fn a_copy_in_another_place_is_refused_while_the_original_is_away() {
        assert_eq!(Leader::new(false).dialled(60, "there", "1"), Recognition::Clone { runs_elsewhere: false });
        assert_eq!(Leader::new(false).dialled(60, "there", "2"), Recognition::Clone { runs_elsewhere: true });
    }

    #[test]
    fn an_exact_image_is_found_by_the_heartbeats_of_the_original_and_stays_refused() {
        let mut leader = Leader::new(true);
        assert_eq!(leader.dialled(1, "here", "2"), Recognition::Undecided);
        leader.presence.link_heard = Duration::from_secs(4);
        assert_eq!(leader.dialled(4, "here", "2"), Recognition::Clone { runs_elsewhere: true });
        leader.presence.linked = false;
        assert_eq!(leader.dialled(5, "here", "2"), Recognition::Clone { runs_elsewhere: true });
        assert_eq!(leader.dialled(5, "here", "1"), Recognition::Owner);
    }

    #[test]
    fn a_folder_that_was_replaced_in_place_keeps_its_node_only_if_no_link_and_no_volume_is_at_stake() {
        let moved = Hello { displaced: true, replaced_in_place: true, ..hello("new disk", "1") };
        for (linked, holds_volumes) in [(false, false), (true, false), (false, true)] {
            let mut leader = Leader { holds_volumes, ..Leader::new(linked) };
            let is_accepted = leader.greeted(1, &moved) == Recognition::Moved;
            assert_eq!(is_accepted, !linked && !holds_volumes);
        }
    }
}
