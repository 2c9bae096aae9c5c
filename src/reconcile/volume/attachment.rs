//! A volume's Attachments during one step. Each goes from `Attaching` to `Attached` to `Detaching`, and then away.

use std::sync::Arc;

use super::attach::attach;
use super::{detach, grant, health, late_detach};
use crate::api::{
    Attachment, AttachmentPhase, AttachmentSpec, CallError, Code, Key, Method, Name, Object, Reply, Request, Volume,
};
use crate::reconcile::Cost;
use crate::reconcile::call::{self};
use crate::reconcile::cut_off::has_returned_with_volume;
use crate::reconcile::draft::Draft;

/// What a change to one Attachment may add to the transaction: its record, and a guard on its Node.
pub const CHANGE_OF_ATTACHMENT: Cost = Cost { records: 2, bytes: Cost::SMALL_RECORD.bytes };

/// One Attachment, as it is stored and as this step leaves it.
struct Entry<'a> {
    stored: Option<&'a Attachment>,
    planned: Attachment,
    is_gone: bool,
}

impl Entry<'_> {
    fn has_changed(&self) -> bool {
        self.is_gone || self.stored != Some(&self.planned)
    }
}

/// Working copies of one volume's Attachments.
pub struct Attachments<'a>(Vec<Entry<'a>>);

impl<'a> Attachments<'a> {
    pub fn load(draft: &mut Draft<'a>, volume: &Key) -> Self {
        let stored = draft.view.attachments_of_volume(volume);
        draft.count_reads(stored.len());
        let entry = |stored: &'a Arc<Attachment>| Entry {
            stored: Some(stored),
            planned: Attachment::clone(stored),
            is_gone: false,
        };
        Self(stored.iter().map(entry).collect())
    }

    /// Includes the Attachments that this step removes, so that nothing relies on a removal before it is stored.
    pub fn iter(&self) -> impl Iterator<Item = &Attachment> + Clone {
        self.0.iter().map(|entry| &entry.planned)
    }

    /// The Attachments that this step does not remove.
    pub fn staying(&self) -> impl Iterator<Item = &Attachment> + Clone {
        self.0.iter().filter(|entry| !entry.is_gone).map(|entry| &entry.planned)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Attachment> {
        self.0.iter_mut().map(|entry| &mut entry.planned)
    }

    pub fn on_node(&mut self, node: &Name) -> Option<&mut Attachment> {
        self.iter_mut().find(|attachment| attachment.spec.node == *node)
    }

    pub fn add(&mut self, planned: Attachment) {
        self.0.push(Entry { stored: None, planned, is_gone: false });
    }

    /// Takes in what has finished: calls, allocations and unmounts.
    pub fn take_in_endings(&mut self, draft: &mut Draft, mut volume: Option<&mut Volume>) {
        // The Attachment whose call has ended comes first, so that the transaction always has room for the outcome.
        self.0.sort_by_key(|entry| {
            draft.facts.calls.get(draft.subject).is_none_or(|s| s.call.subject != entry.planned.uid())
        });
        for entry in &mut self.0 {
            if !draft.has_room(CHANGE_OF_ATTACHMENT) {
                break;
            }
            let attachment = &mut entry.planned;
            let is_detached = take_outcome(draft, attachment, volume.as_deref_mut());
            call::follow_window(draft, &mut attachment.status.call, &attachment.spec.plugin);
            health::take_report(draft, attachment);
            drop_finished_claims(draft, attachment);
            if detach::should_begin(draft, attachment, volume.as_deref()) {
                attachment.status.phase = AttachmentPhase::Detaching;
            }
            let unmounted = draft.facts.volumes.get(&attachment.id()).is_some_and(|report| report.unmounted);
            attachment.status.unmounted |= unmounted && attachment.status.phase == AttachmentPhase::Detaching;
            let is_done = is_detached && !has_returned_with_volume(draft, attachment);
            entry.is_gone = is_done || is_given_up(draft, attachment, volume.as_deref_mut());
            if entry.has_changed() {
                draft.reserve(CHANGE_OF_ATTACHMENT);
            }
        }
        self.0.sort_by(|a, b| a.planned.name().cmp(b.planned.name()));
    }

    /// Makes the next call, and says of each Attachment what it waits for.
    pub fn advance(&mut self, draft: &mut Draft, volume: Option<&Volume>) {
        let leaving =
            self.iter().find(|other| other.status.phase == AttachmentPhase::Detaching).map(Attachment::reference);
        for entry in self.0.iter_mut().filter(|entry| !entry.is_gone) {
            let is_counted = entry.has_changed();
            if !is_counted && !draft.has_room(CHANGE_OF_ATTACHMENT) {
                continue;
            }
            let attachment = &mut entry.planned;
            let verdict = match (attachment.status.phase, volume) {
                (AttachmentPhase::Attached, _) => health::of_attachment(draft, attachment),
                (AttachmentPhase::Attaching, Some(volume)) => Err(attach(draft, attachment, volume, leaving.as_ref())),
                _ => match detach::detach(draft, attachment, volume) {
                    Ok(()) => {
                        entry.is_gone = true;
                        Ok(())
                    }
                    Err(wait) => Err(wait),
                },
            };
            draft.set_ready(attachment, verdict);
            if !is_counted && entry.has_changed() {
                draft.reserve(CHANGE_OF_ATTACHMENT);
            }
        }
    }

    pub fn save(self, draft: &mut Draft) {
        for Entry { stored, mut planned, is_gone } in self.0 {
            planned.status.observed_generation = planned.metadata.generation;
            if is_gone {
                planned.metadata.deletion_timestamp = Some(draft.now);
                planned.metadata.finalizers.clear();
            }
            if stored != Some(&planned) {
                draft.write(planned);
            }
        }
    }
}

/// Records how the call of this Attachment ended, if it has. Returns whether that confirmed a detach.
fn take_outcome(draft: &mut Draft, attachment: &mut Attachment, volume: Option<&mut Volume>) -> bool {
    let Some((call, result)) = call::outcome(draft, attachment.uid(), &mut attachment.status.call) else {
        return false;
    };
    let is_not_found = result.is_err_and(|error| error.code() == Some(Code::NotFound));
    if call.method() == Method::ControllerPublishVolume && !matches!(result, Err(CallError::NotSent(_))) {
        attachment.status.not_found = is_not_found;
    }
    // NOT_FOUND from a detach is no proof that the disk is detached. It is enough where the attach got the same answer,
    // and the node has itself released the volume, so that nothing rests on the detach.
    let has_nothing_to_undo = is_not_found
        && call.method() == Method::ControllerUnpublishVolume
        && attachment.status.not_found
        && attachment.is_released_by_node();
    let node = &attachment.spec.node;
    match (result, volume) {
        (Err(_), volume) if has_nothing_to_undo => {
            if let Some(volume) = volume {
                let message = format!(
                    "the storage does not know disk {} on node {node}, so there is nothing to detach",
                    attachment.spec.external_id
                );
                draft.warn(volume, "Detached", message);
                late_detach::remember(draft, attachment, volume);
            }
            true
        }
        (Ok(Reply::Attached { publish_context }), volume) => {
            attachment.status.publish_context = publish_context.clone().into();
            if attachment.status.phase == AttachmentPhase::Attaching {
                attachment.status.phase = AttachmentPhase::Attached;
                if let Some(volume) = volume {
                    draft.note(volume, "Attached", format!("attached to node {node}"));
                }
            }
            false
        }
        (Ok(_), volume) => {
            if let Some(volume) = volume {
                draft.note(volume, "Detached", format!("detached from node {node}"));
                late_detach::remember(draft, attachment, volume);
            }
            matches!(call.call.request, Request::Detach { .. })
        }
        (Err(error), volume) => {
            if let Some(volume) = volume {
                call::warn_of_failure(draft, volume, call, error);
            }
            false
        }
    }
}

/// Drops the claims of allocations that have finished or have no record. An Allocation's record is kept while it has a
/// claim, so an allocation whose record is missing never used the volume.
fn drop_finished_claims(draft: &Draft, attachment: &mut Attachment) {
    let mut claims = std::mem::take(&mut attachment.status.claims);
    claims.retain(|claim| {
        grant::allocation_of(draft.view, attachment, claim)
            .is_some_and(|allocation| !allocation.status.phase.is_finished())
    });
    attachment.status.claims = claims;
}

/// Whether an operator has abandoned the Attachment and it may now go. Its allocations are stopped first.
fn is_given_up(draft: &mut Draft, attachment: &Attachment, volume: Option<&mut Volume>) -> bool {
    if !attachment.spec.abandoned {
        return false;
    }
    let claimed =
        attachment.status.claims.iter().filter_map(|claim| grant::allocation_of(draft.view, attachment, claim));
    let running: Vec<_> = claimed.filter(|allocation| !allocation.is_deleting()).cloned().collect();
    if !running.is_empty() {
        for allocation in running {
            draft.try_delete(Object::Allocation(allocation));
        }
        return false;
    }
    let AttachmentSpec { external_id, node, .. } = &attachment.spec;
    // Wait until a heard agent has noted the abandonment. If it only saw its order withdrawn, it would keep the mount,
    // and with it the task and the plugin instance.
    let is_told = draft.facts.volumes.get(&attachment.id()).is_some_and(|report| report.abandoned);
    if !is_told && draft.view.node(node).is_some_and(|node| node.status.heartbeating) {
        return false;
    }
    let message =
        format!("an operator gave up on detaching disk {external_id}; it may still be attached to node {node}");
    draft.warn(attachment, "Abandoned", message.clone());
    if let Some(volume) = volume {
        draft.warn(volume, "Abandoned", message);
        late_detach::remember(draft, attachment, volume);
    }
    true
}
