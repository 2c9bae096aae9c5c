//! When a volume may come off a node. This is the only place that plans a detach.

use super::attach::{ask, volume_of_disk};
use super::{grant, growth};
use crate::api::{Attachment, Kind, Node, OwedUndo, Reason, Ref, Request, Volume, Wait};
use crate::reconcile::Topic;
use crate::reconcile::call::{self, Attempt};
use crate::reconcile::cut_off::check_cut_off;
use crate::reconcile::draft::Draft;
use crate::view::{disk_key, global};

/// Takes a `Detaching` Attachment one step further. Succeeds when nothing is left to undo, so that the record may go.
///
/// **Guarantee.** A disk is never detached from under a task that may write to it, and the Attachment, which keeps the
/// next writer out, never goes before that is so. Either the node has reported that it has released the volume, or it
/// is cut off.
///
/// **Assumptions.**
///
/// - An agent reports a volume unmounted only after its tasks have exited, and never mounts a `Detaching` one. An
///   Attachment never returns from `Detaching`, so that report stays true however late it arrives.
/// - A node that [`check_cut_off`] accepts cannot write.
/// - A call lands within its landing window or never. [`call::attempt`] holds the detach back until an attach that got
///   no answer can no longer land.
///
/// The one way round this is `berth abandon`, with which an operator takes the risk. See `attachment::is_given_up`.
pub fn detach(draft: &mut Draft, attachment: &mut Attachment, volume: Option<&Volume>) -> Result<(), Wait> {
    match attachment.owed_undo() {
        OwedUndo::Nothing => Ok(()),
        OwedUndo::Unmount => {
            let node = await_cut_off(draft, attachment)?;
            draft.rest_on(node);
            Ok(())
        }
        OwedUndo::UnmountThenDetach => {
            let node = await_cut_off(draft, attachment)?;
            call_detach(draft, attachment, volume, vec![node])
        }
        OwedUndo::Detach => call_detach(draft, attachment, volume, Vec::new()),
    }
}

/// Succeeds if the node is cut off. Otherwise the wait is for its unmount, whose report changes what is owed.
fn await_cut_off<'a>(draft: &mut Draft<'a>, attachment: &Attachment) -> Result<&'a Node, Wait> {
    let wait = match check_cut_off(draft, attachment) {
        Ok(node) => return Ok(node),
        Err(wait) => wait,
    };
    draft.follow_wait(&wait);
    // An agent that is still heard can say better what keeps the volume mounted.
    let report = draft.facts.volumes.get(&attachment.id());
    match report.and_then(|report| report.waiting.as_deref()) {
        Some(agents_wait) if wait.reason == Reason::WaitingForUnmount => Err(agents_wait.clone()),
        _ => Err(wait),
    }
}

/// Plans ControllerUnpublishVolume, and so always waits: only the driver's answer removes the Attachment. `cut_off`
/// lists the nodes that are cut off, and whose confirmation is therefore not awaited.
fn call_detach<'a>(
    draft: &mut Draft<'a>,
    attachment: &mut Attachment,
    volume: Option<&Volume>,
    mut cut_off: Vec<&'a Node>,
) -> Result<(), Wait> {
    for twin in mounted_twins(draft, attachment) {
        let node = check_cut_off(draft, twin).map_err(|wait| wait.on(twin.reference()))?;
        if cut_off.iter().all(|known| known.name() != node.name()) {
            cut_off.push(node);
        }
    }
    let spec = &attachment.spec;
    if volume_of_disk(spec, volume).is_none() && !call::is_busy(draft) {
        // With no Volume to remember a detach that may still land, this record has to stay until the landing window has
        // closed.
        call::await_window(draft, *attachment.status.call.window, "an earlier call got no answer and may still land")?;
    }
    let request = Request::Detach { disk: spec.external_id.clone(), storage_node: spec.storage_node.clone() };
    let attempt = ask(draft, attachment, request, volume);
    if let Attempt::Made(_) = attempt {
        for node in cut_off {
            draft.rest_on(node);
        }
    }
    Err(attempt.wait())
}

/// The other Attachments that this detach would undo as well, and whose nodes have not released the volume. A restore
/// can leave two records of one disk on one node, and a driver can give two nodes one id.
fn mounted_twins<'a>(draft: &Draft<'a>, attachment: &Attachment) -> Vec<&'a Attachment> {
    let spec = &attachment.spec;
    let is_mounted_twin = |other: &&Attachment| {
        let is_same_place = other.spec.node == spec.node || other.spec.storage_node == spec.storage_node;
        is_same_place && other.id() != attachment.id() && !other.is_released_by_node()
    };
    let of_disk = draft.view.attachments_with_disk(&disk_key(&spec.plugin, &spec.external_id));
    of_disk.iter().map(AsRef::as_ref).filter(is_mounted_twin).collect()
}

/// Whether the Attachment is to become `Detaching`, which tells its node to unmount and is never taken back.
pub fn should_begin(draft: &mut Draft, attachment: &Attachment, volume: Option<&Volume>) -> bool {
    let claims = &attachment.status.claims;
    if claims.is_empty() {
        return !volume.is_some_and(|volume| is_kept_for_successor(draft, attachment, volume));
    }
    // Claims normally end when their allocations finish, but a node that is cut off never reports that. They then stay
    // on the record until the detach is confirmed, because until then their tasks may still write.
    let is_told_to_stop =
        |claim| grant::allocation_of(draft.view, attachment, claim).is_none_or(|allocation| allocation.is_deleting());
    if !claims.iter().all(is_told_to_stop) {
        return false;
    }
    draft.watch(Topic::Record(Ref::new(Kind::Node, &global(&attachment.spec.node))));
    check_cut_off(draft, attachment).is_ok()
}

/// An allocation that is next in line on the same node can use the Attachment, unless it needs a fresh mount.
fn is_kept_for_successor(draft: &Draft, attachment: &Attachment, volume: &Volume) -> bool {
    grant::is_current(attachment, volume)
        && !growth::needs_offline(draft, volume)
        && grant::is_next_in_line(draft, volume, attachment)
}
