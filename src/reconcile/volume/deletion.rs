//! What becomes of the disk of a Volume that is being deleted.

use super::disk::{ask, check_not_attached_for_another, others_with_same_id, promised_copy, repeat_creation};
use super::{conventions, folder};
use crate::api::{
    Capability, DiskId, DiskState, MAY_REMAIN, Method, Reason, Reclaim, Ref, Request, Retained, Volume, Wait,
};
use crate::reconcile::draft::Draft;
use crate::reconcile::{call, needs, retained};
use crate::view::{View, disk_key};

/// What the user wants done with the disk.
#[derive(Clone, Copy)]
enum Intent {
    Retain,
    Delete,
    /// An operator has given up on the storage, and takes the risk that a disk stays behind.
    Abandon,
}

fn intent(volume: &Volume) -> Intent {
    match volume.spec.reclaim {
        _ if volume.metadata.is_abandoned() => Intent::Abandon,
        Reclaim::Retain => Intent::Retain,
        Reclaim::Delete => Intent::Delete,
    }
}

/// Takes the deletion of a Volume one step further. Succeeds once the disk is dealt with, so that the record may go.
/// This is the only place that plans a DeleteVolume.
///
/// **Guarantee.** A disk is deleted only under `reclaim: Delete`, and only when no other record needs it or its data.
/// The record outlasts every disk that it may have made, unless it is retained or abandoned, and every call that could
/// still harm the disk's next Volume. The one exception is a CreateVolume that keeps failing, which is given up with a
/// warning that names the disk.
///
/// **Assumptions.**
///
/// - The Volume has no Attachments, which the caller has checked. A Volume that is being deleted is granted to nobody.
/// - CreateVolume returns the same disk for the same name.
/// - A call lands within its landing window or never.
pub fn reclaim(draft: &mut Draft, volume: &mut Volume) -> Result<(), Wait> {
    if call::is_busy(draft) {
        return Err(Wait::new(Reason::CallInProgress, "deletion waits for a call that is under way"));
    }
    if volume.can_give_up_creation() && volume.status.call.keeps_failing(Method::CreateVolume) {
        volume.give_up_creation();
    }
    deal_with_disk(draft, volume)?;
    for disk in std::mem::take(&mut volume.status.may_remain).into_inner() {
        draft.warn(volume, MAY_REMAIN, format!("{disk} may remain in the storage, from a CreateVolume that failed"));
    }
    Ok(())
}

fn deal_with_disk(draft: &mut Draft, volume: &mut Volume) -> Result<(), Wait> {
    match (volume.disk_state(), intent(volume)) {
        (_, Intent::Abandon) => abandon(draft, volume),
        (DiskState::Absent, Intent::Retain) => Ok(()),
        (DiskState::Absent, Intent::Delete) => {
            if let Some(disk) = &volume.spec.external_id {
                draft.warn(volume, MAY_REMAIN, format!("disk {disk} was never adopted, so it is not deleted"));
            }
            Ok(())
        }
        // Only the answer to a repeated CreateVolume says whether there is a disk, and what its id is.
        (DiskState::Creating(creation), _) => {
            let creation = creation.clone();
            Err(repeat_creation(draft, volume, creation))
        }
        (DiskState::Present(disk) | DiskState::NotACopy(disk) | DiskState::Deleting(disk), intent) => {
            let disk = disk.clone();
            match (keeper_of_disk(draft.view, volume), intent) {
                (Some(keeper), _) => leave_to(keeper, draft, volume, &disk),
                (None, Intent::Delete) => delete(draft, volume, disk),
                (None, _) => retain(draft, volume, &disk),
            }
        }
        // The next Volume of this name may get the same folder, which a late delete would destroy.
        (DiskState::Deleted, _) if conventions::sub_dir(&volume.parameters()).is_some() => {
            await_late_calls(draft, volume)
        }
        (DiskState::Deleted, _) => Ok(()),
    }
}

/// Another Volume that has the same disk, and either is not being deleted, or would retain the disk where this one
/// would delete it.
fn keeper_of_disk<'a>(view: &'a View, volume: &Volume) -> Option<&'a Volume> {
    others_with_same_id(view, volume).find(|other| {
        let is_more_careful = volume.spec.reclaim == Reclaim::Delete && other.spec.reclaim == Reclaim::Retain;
        other.has_disk() && (!other.is_deleting() || is_more_careful)
    })
}

fn leave_to(keeper: &Volume, draft: &mut Draft, volume: &Volume, disk: &DiskId) -> Result<(), Wait> {
    await_late_calls(draft, volume)?;
    draft.note(volume, "Retained", format!("disk {disk} is kept, as volume {} has it too", keeper.key()));
    Ok(())
}

/// Succeeds once the disk is on no node, and nothing has yet to be copied from it.
fn check_unused(draft: &Draft, volume: &Volume, disk: &DiskId) -> Result<(), Wait> {
    check_not_attached_for_another(draft, volume, disk)?;
    let Some(reader) = reader_of(draft.view, volume, disk) else { return Ok(()) };
    Err(Wait::new(Reason::StillNeeded, format!("deletion waits: {reader} has yet to be copied from it")).on(reader))
}

/// Always waits, because only the driver's answer makes the disk `Deleted`.
fn delete(draft: &mut Draft, volume: &mut Volume, disk: DiskId) -> Result<(), Wait> {
    check_unused(draft, volume, &disk)?;
    let plugin = needs::plugin(draft, &volume.spec.plugin)?;
    needs::capability(plugin, Capability::CreateDelete, "spec.reclaim", "delete disks; set it to Retain")?;
    folder::check_unshared(draft, volume)?;
    Err(ask(draft, volume, Request::DeleteVolume { disk }, false).wait())
}

/// The plugin has answered DeleteVolume with OK.
pub fn disk_is_deleted(draft: &mut Draft, volume: &mut Volume, disk: &DiskId) {
    volume.status.external_id = None;
    let plugin = draft.view.plugin(&volume.spec.plugin);
    if plugin.is_some_and(|plugin| conventions::ignores_delete(&plugin.status.provider, disk)) {
        let message = format!("this driver deletes only disks named pvc-UUID, so {disk} remains; remove it by hand");
        draft.warn(volume, MAY_REMAIN, message);
    } else {
        draft.note(volume, "Deleted", format!("deleted disk {disk}"));
    }
}

/// Succeeds once no earlier call can still land. While the record stays, no other Volume can adopt the disk, so a late
/// call cannot harm the Volume that has it next.
fn await_late_calls(draft: &mut Draft, volume: &Volume) -> Result<(), Wait> {
    let message = "deletion waits: a call got no answer, and could hit the volume that has the disk next";
    call::await_window(draft, *volume.status.call.window, message)?;
    let message = "deletion waits: a detach got no answer, and could hit the volume that adopts the disk";
    volume.status.late_detaches.iter().try_for_each(|late| call::await_window(draft, Some(late.window()), message))
}

fn retain(draft: &mut Draft, volume: &Volume, disk: &DiskId) -> Result<(), Wait> {
    check_unused(draft, volume, disk)?;
    await_late_calls(draft, volume)?;
    folder::mark_sharers(draft, volume)?;
    if let DiskState::Deleting(_) = volume.disk_state() {
        let message = format!(
            "DeleteVolume was tried before reclaim became Retain, so disk {disk} may be gone; if it is still there, \
             adopt it with spec.externalId: {disk}"
        );
        draft.warn(volume, "Retained", message);
    } else {
        retained::remember(draft, volume, Retained::of_volume(volume), "disk");
    }
    Ok(())
}

fn abandon(draft: &mut Draft, volume: &mut Volume) -> Result<(), Wait> {
    if let DiskState::Deleting(_) | DiskState::Deleted = volume.disk_state() {
        await_late_calls(draft, volume)?;
    }
    folder::mark_sharers(draft, volume)?;
    if !volume.disk_state().may_exist() {
        return Ok(());
    }
    let named = volume.status.creation.take().map(|creation| format!("named {}", creation.name));
    let disk = volume.status.external_id.take().map(|id| id.to_string()).or(named).unwrap_or_default();
    draft.warn(volume, "Abandoned", format!("given up by an operator; a disk {disk} may remain"));
    Ok(())
}

/// A snapshot or a clone that has yet to be made from the disk.
pub fn reader_of(view: &View, volume: &Volume, disk: &DiskId) -> Option<Ref> {
    let snapshots = view.snapshots_of_volume(&volume.key()).iter();
    let mut unfinished = snapshots.filter(|snapshot| snapshot.status.origin.is_some() && !snapshot.status.ready_to_use);
    let clone = view.volumes_being_cloned(&disk_key(&volume.spec.plugin, disk)).first();
    let reader = unfinished.next().map(|snapshot| snapshot.reference()).or(clone.map(|clone| clone.reference()));
    let promised = promised_copy(volume, &volume.spec.plugin, view.volumes_to_clone(&volume.key()));
    reader.or(promised.filter(|_| volume.can_be_copied()))
}
