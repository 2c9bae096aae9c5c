//! Fencing a lost node with nobody's help, and lifting that fence when the node is back.
//!
//! **Guarantee.** Berth sets a fence only on proof that the node no longer writes: its switch has read off, or its
//! watchdog's lease has certainly run out. The node is not let back in between the proof and the fence.
//!
//! Both rest on the Node's revision. A step that acts on a node's silence is planned on a record that says `NodeLost`,
//! and a node that comes back has that record rewritten before it is welcomed (see `join`). Only one of the two commits.

mod check;
mod holdings;
pub mod policy;
mod power;
mod settings;
mod switches;
mod watchdog;

use crate::api::{Allocation, AllocationPhase, TaskState};
use std::time::Duration;

pub use switches::{NoAnswer, Purpose, SwitchCall, Switches};

use self::settings::Methods;
use super::draft::Draft;
use super::{Verdict, moments};
use crate::api::{ConditionType, FenceNote, Fencer, Name, Node};

/// A node under a policy is planned again this often, since what it waits for may be on any other node.
const LOOK_AGAIN: Duration = Duration::from_secs(10);
const LOOK_AGAIN_WHILE_BUSY: Duration = Duration::from_millis(500);

/// Takes the next step for `node`, which began as `stored`. Returns what its `Ready` condition should add about that.
pub fn plan(draft: &mut Draft, stored: &Node, node: &mut Node) -> Option<String> {
    power::take_outcome(draft, node);
    let methods = Methods::of(draft.view, node);
    let news = match node.spec.fenced {
        false => fence_if_proven(draft, stored, node, &methods),
        true => power::turn_on(draft, node, &methods),
    };
    keep_note(draft, node);
    lift_if_back(draft, node);
    power::forget_if_over(node, news.is_some());
    watchdog::order(draft, node, &methods);
    check::plan(draft, node, &methods);
    let verdict = check::verdict(draft.view, node, &methods).map(drop);
    if let Err(wait) = &verdict
        && stored.status.conditions.get(ConditionType::Fenceable).is_none_or(|before| before.reason != wait.reason)
    {
        draft.warn(stored, &wait.reason.to_string(), wait.message.clone());
    }
    node.status.conditions.set_if_waiting(ConditionType::Fenceable, verdict, draft.now);
    if methods.policies().next().is_some() || node.is_fenced_by_policy() {
        let is_busy = stored.is_lost() || node.is_fenced_by_policy();
        moments::wake_after(draft, if is_busy { LOOK_AGAIN_WHILE_BUSY } else { LOOK_AGAIN });
    }
    news
}

fn fence_if_proven(draft: &mut Draft, stored: &Node, node: &mut Node, methods: &Methods) -> Option<String> {
    if methods.policies().next().is_none() || draft.view.is_recovering() {
        return None;
    }
    let silence = silence(draft, stored)?;
    if !holdings::holds_up_work(draft, stored) {
        return None;
    }
    if draft.facts.nodes.values().any(|other| other.verdict == Verdict::Held) {
        return Some("most nodes are silent, so it is not fenced".into());
    }
    let by_watchdog = watchdog::fence(draft, node, methods, silence);
    if node.spec.fenced {
        return None;
    }
    let news: Vec<_> = power::switch_off(draft, node, methods).into_iter().chain(by_watchdog).collect();
    Some(news.join("; "))
}

/// How long the node has been silent, if the record says that it is lost and this leader has itself listened for a whole
/// node timeout. A new leader, and one that was held up, begin to count afresh.
fn silence(draft: &Draft, stored: &Node) -> Option<Duration> {
    let presence = draft.facts.nodes.get(stored.name())?;
    let silence = draft.facts.uptime.saturating_sub(presence.heard);
    let is_lost = stored.is_lost() && !stored.status.heartbeating && presence.verdict == Verdict::Lost;
    (is_lost && !presence.linked && silence >= draft.facts.node_timeout).then_some(silence)
}

fn note(draft: &Draft, node: &Node, by: Fencer) -> FenceNote {
    let boot = node.status.boot.clone();
    FenceNote { by, at: draft.now, boot, policy: Name::default(), through: Name::default(), powered_on: false }
}

fn set_fence(node: &mut Node, note: FenceNote) {
    node.spec.fenced = true;
    node.metadata.generation += 1;
    node.status.fence = Some(note.into());
}

/// Admission drops the note whenever a person sets or lifts the fence, so a fence without one is a person's.
fn keep_note(draft: &Draft, node: &mut Node) {
    if !node.spec.fenced {
        node.status.fence = None;
    } else if node.status.fence.is_none() {
        node.status.fence = Some(note(draft, node, Fencer::Person).into());
    }
}

/// Lifts Berth's own fence once the node is heard, and has ended what it ran. Its plugins and its unmounts are not
/// waited for, since an unmount may need a plugin that is placed only on a node in service.
fn lift_if_back(draft: &mut Draft, node: &mut Node) {
    if !node.is_fenced_by_policy() || !node.status.heartbeating || !draft.facts.is_linked(node.name()) {
        return;
    }
    let here = draft.view.allocations_on_node(&node.key());
    let has_ended = |it: &Allocation| {
        let only_unmounts = it.is_deleting()
            && it.status.phase == AllocationPhase::Stopping
            && it.status.tasks.iter().all(|task| task.state != TaskState::Running);
        it.status.phase.is_finished() || only_unmounts
    };
    if here.iter().all(|allocation| allocation.spec.plugin().is_some() || has_ended(allocation)) {
        node.spec.fenced = false;
        node.metadata.generation += 1;
        node.status.fence = None;
        draft.note(node, "Unfenced", "the node is back, and what it ran before the fence has ended");
    }
}
