//! Trying another node for an allocation that its node or the storage there has turned down.

use std::time::Duration;

use super::allocations::{JobAllocations, Placed, Vacancy};
use super::volumes;
use crate::api::{Allocation, AllocationPhase, Name, Node, Standing};
use crate::reconcile::draft::Draft;
use crate::reconcile::moments;
use crate::reconcile::volume::claim_of;

/// After this many nodes, the fault is taken to lie with the volume and not with its nodes.
const MOST_MOVES: usize = 8;
/// How long an allocation that has run out of nodes stays, before those that have refused it are tried again.
const NEXT_ROUND_AFTER: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq)]
pub enum Refusal {
    /// The storage will not make the disk there. The Volume remembers such places itself.
    Creation,
    /// As `Creation`, for a Volume that goes with the allocation, and so remembers nothing.
    EphemeralCreation,
    Attach,
    Mount,
    FailingAgent,
}

impl Refusal {
    pub fn of(draft: &Draft, allocation: &Allocation, node: &Node) -> Option<Self> {
        // A move would cost an allocation that has run what it has written to an ephemeral disk.
        let has_run = allocation.status.tasks.iter().any(|task| task.started_at.is_some());
        if allocation.is_ready() || has_run && allocation.spec.volumes.iter().any(|used| used.ephemeral) {
            return None;
        }
        if node.standing() == Standing::Failing {
            // Such an agent cannot confirm that it has let go of a volume, so the replacement could not have it.
            return volumes::exclusive_claims(draft, allocation).is_empty().then_some(Self::FailingAgent);
        }
        if allocation.status.mount_refused {
            return Some(Self::Mount);
        }
        let mut awaited =
            allocation.spec.volumes.iter().filter(|_| allocation.status.phase == AllocationPhase::Pending);
        awaited.find_map(|used| {
            if let Some(attachment) = claim_of(draft.view, allocation, &used.name) {
                return attachment.is_refused_on_node().then_some(Self::Attach);
            }
            let volume = draft.view.volumes.get(&allocation.key().sibling(&used.name))?;
            let has_refused = volume.status.refused_in.contains(&node.plugin(&used.plugin)?.storage.topology)
                && crate::reconcile::volume::is_meant_for(volume, allocation);
            has_refused.then_some(if used.ephemeral { Self::EphemeralCreation } else { Self::Creation })
        })
    }

    pub fn why(self) -> &'static str {
        match self {
            Self::Creation | Self::EphemeralCreation => "the storage will not make its disk on its node",
            Self::Attach => "the storage will not attach its volume to its node",
            Self::Mount => "its node cannot mount its volume",
            Self::FailingAgent => "its node's agent cannot do its work",
        }
    }
}

/// Another node for the allocation, if nothing ties it to its own. `vacancy.failed_on` has the nodes tried so far, and
/// the returned vacancy has this one too.
pub fn place_elsewhere<'a>(
    draft: &mut Draft<'a>,
    allocations: &mut JobAllocations<'a>,
    allocation: &Allocation,
    refusal: Refusal,
    vacancy: &Vacancy,
) -> Option<(Vacancy, Placed<'a>)> {
    let own_node = allocation.spec.node.clone();
    let mut try_avoiding = |draft: &mut Draft<'a>, failed_on: Vec<Name>| {
        let vacancy = Vacancy { failed_on, is_fleeing_refusal: true, ..vacancy.clone() };
        allocations.place(draft, &vacancy, Some(allocation)).ok().map(|placed| (vacancy, placed))
    };
    if refusal == Refusal::Creation && !has_waited_its_turn(draft, allocation) {
        return None;
    }
    if let Refusal::Creation | Refusal::FailingAgent = refusal {
        let (_, placed) = try_avoiding(draft, vec![own_node])?;
        return Some((vacancy.clone(), placed));
    }
    let tried: Vec<_> = vacancy.failed_on.iter().cloned().chain([own_node.clone()]).collect();
    if tried.len() <= MOST_MOVES
        && let Some(found) = try_avoiding(draft, tried)
    {
        return Some(found);
    }
    let remaining = NEXT_ROUND_AFTER.saturating_sub(moments::since_placed(draft, allocation));
    if remaining.is_zero() {
        return try_avoiding(draft, vec![own_node]);
    }
    moments::wake_after(draft, remaining);
    None
}

/// Slows down an allocation whose disk many places have refused, so that a full cluster is not toured at full speed.
fn has_waited_its_turn(draft: &mut Draft, allocation: &Allocation) -> bool {
    const PAUSE: Duration = Duration::from_secs(10);
    let view = draft.view;
    let mut volumes =
        allocation.spec.volumes.iter().filter_map(|used| view.volumes.get(&allocation.key().sibling(&used.name)));
    let remaining = PAUSE.saturating_sub(moments::since_placed(draft, allocation));
    if remaining.is_zero() || volumes.all(|volume| volume.status.refused_in.len() <= MOST_MOVES) {
        return true;
    }
    moments::wake_after(draft, remaining);
    false
}
