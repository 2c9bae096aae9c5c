//! When a volume may be taken from a node that has not confirmed that it has released the volume.

use std::time::Duration;

use super::draft::Draft;
use super::liveness::is_off;
use super::{Facts, Topic, Verdict, moments};
use crate::api::{Attachment, AttachmentSpec, Kind, Node, OnNodeLoss, Reason, Ref, Span, Wait};
use crate::view::{View, global};

/// Succeeds if the node of `attachment` is cut off from the disk, so that the Attachment may be undone without the
/// node's confirmation.
///
/// There are exactly two ways:
///
/// - The node is fenced, and this leader has found it silent. `fencing` sets a fence only on proof, while an operator's is
///   taken on trust.
/// - The node is lost, it has been silent for `detachAfter`, and the Plugin says `onNodeLoss: Detach`. This assumes
///   that the storage refuses the node's writes once the disk is detached, so it holds only where there is an attach
///   step.
///
/// A step that acts on the answer must guard the returned Node with [`Draft::rest_on`]. The step then fails if the node
/// comes back first.
pub fn check_cut_off<'a>(draft: &mut Draft<'a>, attachment: &Attachment) -> Result<&'a Node, Wait> {
    let AttachmentSpec { node: name, volume, plugin, .. } = &attachment.spec;
    let wait = |reason, message: String| Err(Wait::new(reason, message).on(Ref::new(Kind::Node, &global(name))));
    let Some(node) = draft.view.node(name) else {
        return wait(Reason::NeverJoined, format!("node {name} has no record, and may still have the volume mounted"));
    };
    if is_off(draft.facts, node) {
        return Ok(node);
    }
    let Some(silence) = silence_if_lost(draft.facts, node) else {
        return wait(Reason::WaitingForUnmount, format!("node {name} has not unmounted the volume yet"));
    };
    draft.watch(Topic::Record(Ref::new(Kind::Plugin, &global(plugin))));
    let Some(detach_after) = detach_after(draft.view, attachment) else {
        let message =
            format!("node {name} is lost and may still write to volume {volume}; it must return or be fenced");
        return wait(Reason::NodeLost, message);
    };
    if silence >= detach_after.0 {
        return Ok(node);
    }
    moments::wake_after(draft, detach_after.0 - silence);
    let message = format!("node {name} is lost; volume {volume} is taken from it after {detach_after} of silence");
    wait(Reason::NodeLost, message)
}

/// After how much silence the volume is taken from its node without a fence, if it ever is.
pub fn detach_after(view: &View, attachment: &Attachment) -> Option<Span> {
    let plugin = view.plugin(&attachment.spec.plugin)?;
    (attachment.spec.attach && plugin.spec.on_node_loss == OnNodeLoss::Detach).then_some(plugin.spec.detach_after)
}

/// How long the node has been silent, if both this leader and the stored record say that it is lost.
pub fn silence_if_lost(facts: &Facts, node: &Node) -> Option<Duration> {
    let presence = facts.nodes.get(node.name())?;
    let is_lost = matches!(presence.verdict, Verdict::Lost | Verdict::PresumedLost) && node.is_lost();
    is_lost.then(|| facts.uptime.saturating_sub(presence.heard))
}

/// Whether an Attachment must still wait for its node although the detach has succeeded. The detach may have begun
/// while the node was silent. If the node has come back since, its tasks may write until it reports the volume
/// released, unless the Plugin promises that a detach stops their writes.
pub fn has_returned_with_volume(draft: &Draft, attachment: &Attachment) -> bool {
    let policy = draft.view.plugin(&attachment.spec.plugin).map(|plugin| plugin.spec.on_node_loss);
    !attachment.is_released_by_node()
        && draft.facts.is_linked(&attachment.spec.node)
        && policy != Some(OnNodeLoss::Detach)
}
