//! What becomes of the disk of a Volume that is being deleted.

use super::disk::{ask, await_strangers, other_claimants, promised_copy, replay};
use super::{conventions, folder};
use crate::api::{Capability, Method, Name, Reason, Reclaim, Ref, Request, Volume, Wait};
use crate::reconcile::call;
use crate::reconcile::draft::Draft;
use crate::view::{View, disk_key};

/// Succeeds once the disk is dealt with as `reclaim` says, so that the record may go. The Volume has no Attachments.
pub fn reclaim(draft: &mut Draft, volume: &mut Volume) -> Result<(), Wait> {
    if call::is_busy(draft) {
        return Err(Wait::new(Reason::CallInProgress, "deletion waits for a call that is under way"));
    }
    if volume.metadata.is_abandoned() {
        return abandon(draft, volume);
    }
    if volume.status.creation.is_some() {
        // Only the answer to a repeat says whether there is a disk, and what its id is.
        return Err(replay(draft, volume));
    }
    let Some(disk) = volume.status.external_id.clone() else { return finish_without_disk(draft, volume) };
    let keeps_it = |other: &&Volume| {
        let is_more_careful = volume.spec.reclaim == Reclaim::Delete && other.spec.reclaim == Reclaim::Retain;
        other.status.external_id.is_some() && (!other.is_deleting() || is_more_careful)
    };
    if let Some(other) = other_claimants(draft.view, volume).find(keeps_it) {
        await_late_calls(draft, volume)?;
        draft.note(volume, "Retained", format!("disk {disk} is kept, as volume {} has it too", other.key()));
        return Ok(());
    }
    await_strangers(draft.view, volume, &disk)?;
    if let Some(reader) = reader_of(draft.view, volume, &disk) {
        let message = format!("deletion waits: {reader} has yet to be copied from it");
        return Err(Wait::new(Reason::StillNeeded, message).on(reader));
    }
    match volume.spec.reclaim {
        Reclaim::Retain => retain(draft, volume, &disk),
        Reclaim::Delete => {
            let plugin = call::plugin(draft, &volume.spec.plugin)?;
            call::require(plugin, Capability::CreateDelete, "spec.reclaim", "delete disks; set it to Retain")?;
            folder::check_unshared(draft, volume)?;
            Err(ask(draft, volume, Request::DeleteVolume { disk }, false).wait())
        }
    }
}

/// The plugin has answered DeleteVolume with OK.
pub fn disk_is_deleted(draft: &mut Draft, volume: &mut Volume, disk: &Name) {
    volume.status.external_id = None;
    let plugin = draft.view.plugin(&volume.spec.plugin);
    if plugin.is_some_and(|plugin| conventions::ignores_delete(&plugin.status.provider, disk)) {
        let message = format!("this driver deletes only disks named pvc-UUID, so {disk} remains; remove it by hand");
        draft.warn(volume, "MayRemain", message);
    } else {
        draft.note(volume, "Deleted", format!("deleted disk {disk}"));
    }
}

fn has_tried_to_delete(volume: &Volume) -> bool {
    volume.status.call.method == Some(Method::DeleteVolume)
}

/// While the record stays, no other Volume can adopt the disk, so no late call can hit its next user.
fn await_late_calls(draft: &mut Draft, volume: &Volume) -> Result<(), Wait> {
    let message = "deletion waits: a call got no answer, and could hit the volume that has the disk next";
    call::await_window(draft, volume.status.call.window(), message)?;
    let message = "deletion waits: a detach got no answer, and could hit the volume that adopts the disk";
    volume.status.late_detaches.iter().try_for_each(|late| call::await_window(draft, Some(late.window()), message))
}

fn retain(draft: &mut Draft, volume: &Volume, disk: &Name) -> Result<(), Wait> {
    await_late_calls(draft, volume)?;
    folder::mark_sharers(draft, volume)?;
    if has_tried_to_delete(volume) {
        let message = format!(
            "DeleteVolume was tried before reclaim became Retain, so disk {disk} may be gone; if it is still there, \
             adopt it with spec.externalId: {disk}"
        );
        draft.warn(volume, "Retained", message);
    } else {
        draft.note(volume, "Retained", format!("disk {disk} is kept; adopt it with spec.externalId: {disk}"));
    }
    Ok(())
}

fn abandon(draft: &mut Draft, volume: &mut Volume) -> Result<(), Wait> {
    if has_tried_to_delete(volume) {
        await_late_calls(draft, volume)?;
    }
    folder::mark_sharers(draft, volume)?;
    let disk = match (volume.status.external_id.take(), volume.status.creation.take()) {
        (Some(id), _) => id.to_string(),
        (None, Some(creation)) => format!("named {}", creation.name),
        (None, None) => format!("named {}", conventions::disk_name(volume)),
    };
    draft.warn(volume, "Abandoned", format!("given up by an operator; a disk {disk} may remain"));
    Ok(())
}

/// The disk is deleted, or the Volume never had one.
fn finish_without_disk(draft: &mut Draft, volume: &Volume) -> Result<(), Wait> {
    if has_tried_to_delete(volume) {
        // The next Volume of this name may get the same folder.
        let is_folder = conventions::sub_dir(&volume.parameters()).is_some();
        return if is_folder { await_late_calls(draft, volume) } else { Ok(()) };
    }
    if let (Some(disk), Reclaim::Delete) = (&volume.spec.external_id, volume.spec.reclaim) {
        draft.warn(volume, "MayRemain", format!("disk {disk} was never adopted, so it is not deleted"));
    }
    Ok(())
}

/// A snapshot or a clone that has yet to be made from the disk.
pub fn reader_of(view: &View, volume: &Volume, disk: &Name) -> Option<Ref> {
    let snapshots = view.snapshots_of_volume(&volume.key()).iter();
    let mut unfinished = snapshots.filter(|snapshot| snapshot.status.origin.is_some() && !snapshot.status.ready_to_use);
    let clone = view.volumes_copying(&disk_key(&volume.spec.plugin, disk)).first();
    let reader = unfinished.next().map(|snapshot| snapshot.reference()).or(clone.map(|clone| clone.reference()));
    let promised = promised_copy(volume, &volume.spec.plugin, view.volumes_to_clone(&volume.key()));
    reader.or(promised.filter(|_| volume.can_be_copied()))
}
