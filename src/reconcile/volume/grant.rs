//! Who may use a volume. A grant is a claim on an Attachment, and the access mode is enforced where it is written.

use super::attachment::{Attachments, attachment_key};
use super::{disk, shape};
use crate::api::*;
use crate::reconcile::call;
use crate::reconcile::draft::{Draft, waiting_on};
use crate::view::{View, global};

/// The Attachment through which `allocation` holds `volume`.
pub fn claim_of<'a>(view: &'a View, allocation: &Allocation, volume: &Name) -> Option<&'a Attachment> {
    let on_node = view.attachments_on_node(&global(&allocation.spec.node));
    let of_volume = view.attachments_of_volume(&allocation.key().sibling(volume));
    let mut candidates = if of_volume.len() < on_node.len() { of_volume.iter() } else { on_node.iter() };
    candidates.find(|found| found.spec.volume == *volume && found.is_claimed_by(allocation.uid())).map(AsRef::as_ref)
}

/// An ephemeral volume is for its owner alone, though the next copy will have one of the same name.
pub fn is_meant_for(volume: &Volume, allocation: &Allocation) -> bool {
    let mut owners = volume.metadata.owner_references.iter().filter(|owner| owner.kind == Kind::Allocation);
    owners.all(|owner| owner.uid == allocation.uid())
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
    let users = draft.view.allocations_using_volume(&volume.key()).iter();
    let mut waiting = users.filter(|user| user.is_wanted() && user.spec.node == attachment.spec.node);
    waiting.any(|user| terms(draft, volume, user).is_ok_and(|terms| terms.storage_node == attachment.spec.storage_node))
}

/// Grants the volume to those who wait for it, longest first. Whether there was any.
pub fn grant(draft: &mut Draft, volume: &Volume, attachments: &mut Attachments) -> bool {
    let users = draft.view.allocations_using_volume(&volume.key());
    draft.spend(users.len());
    let holders: std::collections::HashSet<_> =
        attachments.iter().flat_map(|a| &a.status.claims).map(|c| c.uid).collect();
    let mut waiting: Vec<_> = users.iter().filter(|user| user.is_wanted() && !holders.contains(&user.uid())).collect();
    let is_attached = |user: &Allocation| attachments.iter().any(|attachment| attachment.spec.node == user.spec.node);
    waiting.sort_by_cached_key(|user| (!is_attached(user), draft.facts.moments.seniority(user)));

    let (mut granted, room) = (0, draft.room() / 4);
    for user in waiting {
        let verdict =
            terms(draft, volume, user).and_then(|terms| admit(volume, user, attachments.iter()).map(|()| terms));
        draft.follow(&verdict);
        let Ok(terms) = verdict else { continue };
        if !attachments.iter().any(|attachment| attachment.spec.node == user.spec.node) {
            let mut attachment = draft.make(&attachment_key(&volume.key(), &user.spec.node), terms);
            if !attachment.spec.attach {
                attachment.status.phase = AttachmentPhase::Attached;
            }
            attachments.add(attachment);
        }
        let claim = Claim { allocation: user.name().clone(), uid: user.uid(), read_only: only_reads(volume, user) };
        let attachment = attachments.iter_mut().find(|attachment| attachment.spec.node == user.spec.node);
        attachment.into_iter().for_each(|attachment| attachment.status.claims.push(claim.clone()));
        granted += 1;
        if granted >= room {
            break;
        }
    }
    if granted > 0 {
        disk::hold_secret(draft, volume);
    }
    granted > 0
}

fn only_reads(volume: &Volume, user: &Allocation) -> bool {
    volume.spec.access_mode.access().writers == Limit::None
        || user.spec.volume(volume.name()).is_some_and(|used| used.read_only)
}

/// The Attachment that `user` needs, once every fact that goes into it is known.
fn terms(draft: &Draft, volume: &Volume, user: &Allocation) -> Result<AttachmentSpec, Wait> {
    let not_ready = |state| waiting_on(volume, Reason::VolumeNotReady, state);
    if !is_meant_for(volume, user) {
        return Err(not_ready("still belongs to the previous copy"));
    }
    if volume.is_deleting() {
        return Err(not_ready("is being deleted"));
    }
    let disk = volume.status.external_id.as_ref().filter(|_| !volume.status.not_a_copy);
    let external_id = disk.ok_or_else(|| not_ready("is not ready"))?.clone();

    disk::is_unrivalled(draft.view, volume)?;
    disk::await_strangers(draft.view, volume, &external_id)?;
    let plugin = call::plugin(draft, &volume.spec.plugin)?;
    let attach = match (plugin.spec.attach_required, plugin.status.attach_required) {
        (Some(false), _) => false,
        (_, Some(required)) => required,
        (_, None) => return Err(call::unheard(plugin)),
    };
    let secret = volume.secret();
    secret.as_ref().map(|key| call::secret(draft, key)).transpose()?;

    let node = draft.view.node(&user.spec.node).filter(|node| node.is_ready());
    let same_plugin = user.spec.volume(volume.name()).is_some_and(|used| used.plugin == volume.spec.plugin);
    let storage = node.and_then(|node| node.plugin(plugin.name())).filter(|instance| instance.healthy && same_plugin);
    let Some(storage) = storage.map(|instance| &instance.storage).filter(|at| reaches(&at.topology, volume.topology()))
    else {
        let message = format!("node {} has no healthy plugin {} that reaches the disk", user.spec.node, plugin.name());
        return Err(
            Wait::new(Reason::NodePluginUnavailable, message).on(Ref::new(Kind::Node, &global(&user.spec.node)))
        );
    };
    Ok(AttachmentSpec {
        volume: volume.name().clone(),
        node: user.spec.node.clone(),
        volume_uid: volume.uid(),
        plugin: plugin.name().clone(),
        external_id,
        storage_node: storage.id.clone(),
        attach,
        secret,
        shape: shape(volume, plugin),
        mount_flags_digest: flags_digest(volume),
        abandoned: false,
    })
}

/// The access mode's table, applied to one more user.
fn admit<'a>(
    volume: &Volume,
    user: &Allocation,
    attachments: impl Iterator<Item = &'a Attachment>,
) -> Result<(), Wait> {
    let (mode, writes) = (volume.spec.access_mode, !only_reads(volume, user));
    let access = mode.access();
    let is_sole_writer = writes && access.writers == Limit::One;
    for attachment in attachments {
        let (node, status) = (&attachment.spec.node, &attachment.status);
        let is_elsewhere = *node != user.spec.node;
        let excludes = |claim: &&Claim| {
            access.allocations == Limit::One
                || is_elsewhere && access.nodes == Limit::One
                || is_sole_writer && !claim.read_only
        };
        if let Some(claim) = status.claims.iter().find(excludes).filter(|_| status.phase != AttachmentPhase::Detaching)
        {
            let holder = Ref::new(Kind::Allocation, &volume.key().sibling(&claim.allocation));
            let message = format!("{} ({mode}) is held by {holder} on node {node}", volume.reference());
            return Err(Wait::new(Reason::VolumeInUse, message).on(holder));
        }
        // After a restore, a leaving Attachment may have a writer that no claim names.
        let is_leaving = status.phase == AttachmentPhase::Detaching || attachment.spec.abandoned;
        if is_leaving && (!is_elsewhere || is_sole_writer) || is_elsewhere && access.nodes == Limit::One {
            return Err(waiting_on(attachment, Reason::VolumeInUse, &format!("must first leave node {node}")));
        }
    }
    Ok(())
}

/// Succeeds once `allocation` holds `volume` and it is attached to the allocation's node.
pub fn wait_for_volume(draft: &Draft, allocation: &Allocation, volume: &Name) -> Result<(), Wait> {
    let key = allocation.key().sibling(volume);
    let pending = |attachment: Ref| {
        Wait::new(Reason::WaitingForAttachment, format!("{attachment} is not attached yet")).on(attachment)
    };
    match claim_of(draft.view, allocation, volume) {
        Some(attachment) if attachment.status.phase == AttachmentPhase::Attached => Ok(()),
        Some(attachment) => Err(waiting_on(attachment, Reason::WaitingForAttachment, "is not attached yet")),
        None => {
            let volume = draft.view.volumes.get(&key).ok_or_else(|| {
                Wait::new(Reason::VolumeMissing, format!("volume {volume} does not exist"))
                    .on(Ref::new(Kind::Volume, &key))
            })?;
            terms(draft, volume, allocation)?;
            admit(volume, allocation, draft.view.attachments_of_volume(&key).iter().map(AsRef::as_ref))?;
            Err(pending(Ref::new(Kind::Attachment, &attachment_key(&key, &allocation.spec.node))))
        }
    }
}
