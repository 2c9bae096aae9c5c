//! Who may use a volume. A grant is a claim on an Attachment, and the access mode is enforced where it is written.

use crate::api::Assignment;
use std::collections::HashSet;
use std::sync::Arc;

use super::attachment::{Attachments, CHANGE_OF_ATTACHMENT};
use super::{disk, shape};
use crate::api::{
    AccessMode, Allocation, Attachment, AttachmentPhase, AttachmentSpec, Claim, DiskState, Key, Kind, Limit, Name,
    Reason, Ref, Volume, Wait, WorkerRole, fitted, reaches, short_digest,
};
use crate::reconcile::cause::waiting_on;
use crate::reconcile::draft::Draft;
use crate::reconcile::needs;
use crate::view::{View, global};

/// The Attachment through which `allocation` holds `volume`.
pub fn claim_of<'a>(view: &'a View, allocation: &Allocation, volume: &Name) -> Option<&'a Attachment> {
    let on_node = view.attachments_on_node(&global(&allocation.spec.node));
    let of_volume = view.attachments_of_volume(&allocation.key().sibling(volume));
    let mut candidates = if of_volume.len() < on_node.len() { of_volume.iter() } else { on_node.iter() };
    candidates.find(|found| found.spec.volume == *volume && found.is_claimed_by(allocation.id())).map(AsRef::as_ref)
}

/// The key is derived from the volume and the node, so that there is only ever one Attachment for the pair.
pub fn attachment_key(volume: &Key, node: &Name) -> Key {
    let stem = format!("{}-{node}", volume.name);
    volume.sibling(&fitted(&stem, &short_digest(&(&volume.name, node), 6)))
}

/// The Allocation that a claim was granted to, if its record still exists.
pub fn allocation_of<'a>(view: &'a View, attachment: &Attachment, claim: &Claim) -> Option<&'a Arc<Allocation>> {
    view.allocations.get(&attachment.key().sibling(&claim.allocation)).filter(|found| found.id() == claim.uid)
}

/// An ephemeral volume is for its owner alone, though the owner's successor will have one of the same name.
pub fn is_meant_for(volume: &Volume, allocation: &Allocation) -> bool {
    let mut owners = volume.metadata.owner_references.iter().filter(|owner| owner.kind == Kind::Allocation);
    owners.all(|owner| owner.uid == allocation.uid())
}

/// Succeeds unless a Transfer holds back the volume's users.
pub fn check_open(volume: &Volume) -> Result<(), Wait> {
    let Some(turn) = volume.status.transfer.as_ref().filter(|turn| turn.closed) else { return Ok(()) };
    let transfer = Ref::new(Kind::Transfer, &volume.key().sibling(&turn.name));
    Err(Wait::new(Reason::Transferring, format!("{transfer} is giving {} another disk", volume.reference()))
        .on(transfer))
}

/// Whether the volume is for one worker at a time, whatever its access mode. A copy is proven only if nobody else has it.
fn is_reserved(volume: &Volume) -> bool {
    volume.is_closed() || volume.is_unrestored() || volume.scratch_owner().is_some()
}

/// Succeeds unless the volume is reserved for a worker that `allocation` is not.
fn check_reservation(draft: &Draft, volume: &Volume, allocation: &Allocation) -> Result<(), Wait> {
    let works_for = |owner| allocation.is_worker() && allocation.metadata.is_owned_by(owner);
    if volume.status.transfer.as_ref().is_some_and(|turn| !works_for(turn.uid)) {
        check_open(volume)?;
    }
    if volume.is_unrestored() && !allocation.has_role(WorkerRole::Restore) {
        return Err(waiting_on(draft, volume, Reason::VolumeNotReady, "is being restored"));
    }
    match volume.scratch_owner().filter(|owner| !works_for(owner.uid)) {
        Some(owner) => {
            let owner = owner.target(&volume.metadata.namespace);
            Err(Wait::new(Reason::VolumeInUse, format!("{} is a temporary volume of {owner}", volume.reference()))
                .on(owner))
        }
        None => Ok(()),
    }
}

/// Whether a mount made through `attachment` is what `volume` asks for now.
pub fn is_current(attachment: &Attachment, volume: &Volume) -> bool {
    attachment.spec.volume_uid == volume.uid() && attachment.spec.mount_flags_digest == flags_digest(volume)
}

fn flags_digest(volume: &Volume) -> Name {
    let flags = &volume.spec.mount_flags;
    if flags.is_empty() { Name::default() } else { short_digest(&(volume.uid(), flags), 8) }
}

/// Whether an allocation on the attachment's node could be granted the volume through it.
pub fn is_next_in_line(draft: &Draft, volume: &Volume, attachment: &Attachment) -> bool {
    draft.view.allocations_using_volume(&volume.key()).iter().any(|allocation| {
        allocation.is_wanted()
            && allocation.spec.node == attachment.spec.node
            && needed_attachment(draft, volume, allocation)
                .is_ok_and(|needed| needed.storage_node == attachment.spec.storage_node)
    })
}

/// Grants the volume to the allocations that wait for it. Returns whether there was any grant.
///
/// **Guarantee.** The claims on a volume never exceed its access mode, and nobody is granted a volume while an
/// allocation that the mode rules out may still have it mounted.
///
/// **Assumptions.**
///
/// - An agent mounts a volume only for an allocation that has a claim.
/// - A claim ends only when its allocation has finished, or with its Attachment, which goes only as `detach` allows.
/// - `attachments` has all of the volume's Attachments. The caller rewrites the Volume with every grant, so of two
///   steps that were planned on the same state only one lands.
pub fn grant(draft: &mut Draft, volume: &Volume, attachments: &mut Attachments) -> bool {
    let mut has_granted = false;
    for allocation in waiting_in_order(draft, volume, attachments) {
        if !draft.has_room(CHANGE_OF_ATTACHMENT) {
            break;
        }
        let claim = Claim {
            allocation: allocation.name().clone(),
            uid: allocation.id(),
            read_only: only_reads(volume, allocation),
        };
        match (admit(draft, volume, allocation, attachments.iter()), attachments.on_node(&allocation.spec.node)) {
            (Err(wait), _) => {
                draft.follow_wait(&wait);
                continue;
            }
            (Ok(_), Some(attachment)) => attachment.status.claims.push(claim),
            (Ok(spec), None) => {
                let mut attachment = draft.make(&attachment_key(&volume.key(), &allocation.spec.node), spec);
                if !attachment.spec.attach {
                    attachment.status.phase = AttachmentPhase::Attached;
                }
                attachment.status.claims.push(claim);
                attachments.add(attachment);
            }
        }
        draft.reserve(CHANGE_OF_ATTACHMENT);
        has_granted = true;
    }
    if has_granted {
        disk::hold_secret(draft, volume);
    }
    has_granted
}

/// The allocations that wait for the volume. Those on a node that already has it come first, and then those that have
/// waited longest.
fn waiting_in_order<'a>(draft: &mut Draft<'a>, volume: &Volume, attachments: &Attachments) -> Vec<&'a Arc<Allocation>> {
    let all = draft.view.allocations_using_volume(&volume.key());
    draft.count_reads(all.len());
    let claims = attachments.iter().flat_map(|attachment| &attachment.status.claims);
    let granted: HashSet<_> = claims.map(|claim| claim.uid).collect();
    let mut waiting: Vec<_> =
        all.iter().filter(|allocation| allocation.is_wanted() && !granted.contains(&allocation.id())).collect();
    let has_volume = |node: &Name| attachments.iter().any(|attachment| attachment.spec.node == *node);
    waiting.sort_by_cached_key(|allocation| {
        (!has_volume(&allocation.spec.node), draft.facts.moments.creation_order(allocation))
    });
    waiting.extend(draft.newcomer);
    waiting
}

/// The Attachment through which `allocation` may be granted the volume now.
fn admit<'a>(
    draft: &Draft,
    volume: &Volume,
    allocation: &Allocation,
    attachments: impl Iterator<Item = &'a Attachment>,
) -> Result<AttachmentSpec, Wait> {
    let spec = needed_attachment(draft, volume, allocation)?;
    for attachment in attachments {
        check_access_mode(draft, volume, allocation, attachment)?;
    }
    Ok(spec)
}

fn only_reads(volume: &Volume, allocation: &Allocation) -> bool {
    volume.spec.access_mode.access().writers == Limit::None
        || allocation.spec.volume(volume.name()).is_some_and(|used| used.read_only)
}

/// The Attachment that `allocation` needs, once every fact that goes into it is known.
fn needed_attachment(draft: &Draft, volume: &Volume, allocation: &Allocation) -> Result<AttachmentSpec, Wait> {
    let not_ready = |state| waiting_on(draft, volume, Reason::VolumeNotReady, state);
    if !is_meant_for(volume, allocation) {
        return Err(not_ready("still belongs to the previous copy"));
    }
    if volume.is_deleting() {
        return Err(not_ready("is being deleted"));
    }
    let DiskState::Present(disk) = volume.disk_state() else { return Err(not_ready("is not ready")) };
    check_reservation(draft, volume, allocation)?;
    disk::check_unrivalled(draft.view, volume)?;
    disk::check_not_attached_for_another(draft, volume, disk)?;
    let plugin = needs::plugin(draft, &volume.spec.plugin)?;
    let attach = plugin.attaches().ok_or_else(|| needs::answer_of(plugin))?;
    let secret = volume.secret();
    for key in secret.iter().chain(&volume.node_secret()) {
        needs::secret(draft, key)?;
    }

    let node = draft.view.node(&allocation.spec.node).filter(|node| node.is_ready());
    let same_plugin = allocation.spec.volume(volume.name()).is_some_and(|used| used.plugin == volume.spec.plugin);
    let storage = node.and_then(|node| node.plugin(plugin.name())).filter(|instance| instance.healthy && same_plugin);
    let Some(storage) = storage.map(|instance| &instance.storage).filter(|at| reaches(&at.topology, volume.topology()))
    else {
        let message =
            format!("node {} has no healthy plugin {} that reaches the disk", allocation.spec.node, plugin.name());
        return Err(
            Wait::new(Reason::NodePluginUnavailable, message).on(Ref::new(Kind::Node, &global(&allocation.spec.node)))
        );
    };
    Ok(AttachmentSpec {
        volume: volume.name().clone(),
        node: allocation.spec.node.clone(),
        volume_uid: volume.uid(),
        plugin: plugin.name().clone(),
        external_id: disk.clone(),
        storage_node: storage.id.clone(),
        attach,
        secret: secret.into(),
        shape: shape(volume, plugin),
        mount_flags_digest: flags_digest(volume),
        abandoned: false,
    })
}

/// Succeeds if the volume's access mode admits `allocation` beside the Attachment `existing` and its claims.
fn check_access_mode(
    draft: &Draft,
    volume: &Volume,
    allocation: &Allocation,
    existing: &Attachment,
) -> Result<(), Wait> {
    // A worker that has reported the disk filled keeps it to itself until it has exited.
    let fills = |claim: &Claim| {
        let holder = draft.view.allocations.get(&volume.key().sibling(&claim.allocation));
        let work = holder.and_then(|holder| holder.spec.work.as_ref());
        work.is_some_and(|work| matches!(work.assignment, Assignment::Restore { .. } | Assignment::Receive { .. }))
    };
    let mode = if is_reserved(volume) || existing.status.claims.iter().any(fills) {
        AccessMode::SingleNodeWriter
    } else {
        volume.spec.access_mode
    };
    let access = mode.access();
    let node = &existing.spec.node;
    let is_same_node = *node == allocation.spec.node;
    let is_one_node_too_many = !is_same_node && access.nodes == Limit::One;
    let must_write_alone = !only_reads(volume, allocation) && access.writers == Limit::One;
    let rules_it_out = |claim: &&Claim| {
        access.allocations == Limit::One || is_one_node_too_many || (must_write_alone && !claim.read_only)
    };
    let is_detaching = existing.status.phase == AttachmentPhase::Detaching;
    let is_leaving = is_detaching || existing.spec.abandoned;
    let must_leave_first =
        || Err(waiting_on(draft, existing, Reason::VolumeInUse, &format!("must first leave node {node}")));

    match existing.status.claims.iter().find(rules_it_out) {
        Some(claim) if !is_detaching => {
            let rival = Ref::new(Kind::Allocation, &volume.key().sibling(&claim.allocation));
            let message = format!("{} ({mode}) is held by {rival} on node {node}", volume.reference());
            Err(Wait::new(Reason::VolumeInUse, message).on(rival))
        }
        // Even without a claim, the disk may still be attached to that node.
        _ if is_one_node_too_many => must_leave_first(),
        // A node has one Attachment of a volume, and one that is leaving never comes back.
        _ if is_leaving && is_same_node => must_leave_first(),
        // After a restore, a leaving Attachment may have a writer that no claim names.
        _ if is_leaving && must_write_alone => must_leave_first(),
        _ => Ok(()),
    }
}

/// Succeeds once `allocation` holds `volume` and it is attached to the allocation's node.
pub fn wait_for_volume(draft: &Draft, allocation: &Allocation, volume: &Name) -> Result<(), Wait> {
    let key = allocation.key().sibling(volume);
    let pending = |attachment: Ref| {
        Wait::new(Reason::WaitingForAttachment, format!("{attachment} is not attached yet")).on(attachment)
    };
    match claim_of(draft.view, allocation, volume) {
        Some(attachment) if attachment.status.phase == AttachmentPhase::Attached => Ok(()),
        Some(attachment) => Err(waiting_on(draft, attachment, Reason::WaitingForAttachment, "is not attached yet")),
        None => {
            let volume = draft.view.volumes.get(&key).ok_or_else(|| {
                Wait::new(Reason::VolumeMissing, format!("volume {volume} does not exist"))
                    .on(Ref::new(Kind::Volume, &key))
            })?;
            admit(draft, volume, allocation, draft.view.attachments_of_volume(&key).iter().map(AsRef::as_ref))?;
            Err(pending(Ref::new(Kind::Attachment, &attachment_key(&key, &allocation.spec.node))))
        }
    }
}
