//! Whether a node holds anything that a fence would let go on elsewhere.

use crate::api::{Allocation, Attachment, JobType, Node, why_stranded};
use crate::reconcile::cut_off::detach_after;
use crate::reconcile::draft::Draft;
use crate::reconcile::job::{could_run_elsewhere, exclusive_claims};
use crate::reconcile::volume::claim_of;

/// Whether something waits for the lost node's fence, and could go on at once after it.
pub fn holds_up_work(draft: &mut Draft, node: &Node) -> bool {
    let view = draft.view;
    is_awaited_elsewhere(draft, node)
        || view.allocations_on_node(&node.key()).iter().filter(|allocation| allocation.is_wanted()).any(|allocation| {
            // A Batch run is never started twice on a guess, even if it has no volume.
            let is_plain_run =
                allocation.spec.r#type == JobType::Batch && exclusive_claims(draft, allocation).is_empty();
            (is_plain_run || has_exclusive_volume(draft, allocation)) && could_run_elsewhere(draft, allocation)
        })
}

/// Whether the node holds an exclusive volume that another node could take over. This goes by what lasts, such as
/// topology and selectors, so that the watchdog is not disarmed whenever other nodes are briefly busy.
pub fn holds_movable_volume(draft: &mut Draft, node: &Node) -> bool {
    let view = draft.view;
    is_awaited_elsewhere(draft, node)
        || view.allocations_on_node(&node.key()).iter().any(|allocation| {
            let key = allocation.key();
            let job =
                view.jobs.get(&key.sibling(&allocation.spec.job)).filter(|_| has_exclusive_volume(draft, allocation));
            let kept = allocation.spec.volumes.iter().filter(|used| !used.ephemeral);
            let volumes = kept.filter_map(|used| view.volumes.get(&key.sibling(&used.name))).map(AsRef::as_ref);
            job.is_some_and(|job| {
                view.nodes.iter().filter(|other| other.name() != node.name()).any(|other| {
                    draft.count_reads(1);
                    job.spec.selects(&other.metadata.labels)
                        && other.is_ready()
                        && why_stranded(job, volumes.clone(), vec![other]).is_none()
                })
            })
        })
}

/// A System job's allocation belongs to its node, and a worker is replaced without a fence.
fn has_exclusive_volume(draft: &Draft, allocation: &Allocation) -> bool {
    allocation.spec.r#type != JobType::System
        && !allocation.is_worker()
        && exclusive_claims(draft, allocation).into_iter().any(|attachment| needs_fence(draft, attachment))
}

/// Whether an allocation on another node already waits for a volume that this node has been told to give up.
fn is_awaited_elsewhere(draft: &Draft, node: &Node) -> bool {
    let view = draft.view;
    view.attachments_on_node(&node.key()).iter().filter(|attachment| needs_fence(draft, attachment)).any(|attachment| {
        let volume = attachment.volume_key();
        let users = view.allocations_using_volume(&volume);
        let is_kept_here = users.iter().any(|user| user.is_wanted() && attachment.is_claimed_by(user.id()));
        let waits = |user: &Allocation| {
            user.is_wanted() && user.spec.node != *node.name() && claim_of(view, user, &volume.name).is_none()
        };
        let is_exclusive = view.volumes.get(&volume).is_some_and(|it| it.spec.access_mode.is_exclusive(false));
        is_exclusive && !is_kept_here && users.iter().any(|user| waits(user))
    })
}

fn needs_fence(draft: &Draft, attachment: &Attachment) -> bool {
    !attachment.is_released_by_node() && detach_after(draft.view, attachment).is_none()
}
