//! Putting the data of `spec.source.backup` on a Volume's new disk.

use std::time::Duration;

use crate::api::{
    Assignment, Backup, Kind, Name, Object, Reason, Ref, Size, Volume, VolumeMode, Wait, WorkerRole, short_digest,
};
use crate::reconcile::cause::waiting_on;
use crate::reconcile::draft::{Draft, Topic};
use crate::reconcile::halt::Halt;
use crate::reconcile::worker::{self, Disk, Order, Post, use_repository};
use crate::reconcile::{moments, repository, scratch};

/// A restore that has failed is tried again after this long, or as soon as one of its inputs changes.
const RETRY_AFTER: Duration = Duration::from_secs(600);

/// The Backup that the volume is to be restored from, and its id, once that can be done.
fn backup_of<'a>(draft: &mut Draft<'a>, volume: &Volume) -> Result<Option<(&'a Backup, &'a Name)>, Wait> {
    let Some(name) = volume.spec.source.as_ref().and_then(|source| source.backup.as_ref()) else { return Ok(None) };
    let record = Ref::new(Kind::Backup, &volume.key().sibling(name));
    draft.watch(Topic::Record(record.clone()));
    let Some(backup) = draft.view.backups.get(&record.key()) else {
        return Err(Wait::new(Reason::SourceNotReady, format!("spec.source: {record} does not exist")).on(record));
    };
    if backup.status.failure.is_some() || backup.status.missing {
        return Err(waiting_on(draft, backup, Reason::BackupDamaged, "cannot be restored"));
    }
    let Some((id, origin)) = backup.status.id.as_ref().zip(backup.status.origin.as_ref()) else {
        return Err(waiting_on(draft, backup, Reason::SourceNotReady, "is not ready"));
    };
    if origin.mode != volume.spec.mode {
        return Err(Wait::new(Reason::Refused, format!("spec.mode: {record} is of a {} volume", origin.mode)));
    }
    Ok(Some((backup, id)))
}

/// Notes that the disk will need restoring, and gives the least capacity that it must be made with. Files may fit on a
/// smaller disk than they came from, so a stated capacity stands.
pub fn prepare(draft: &mut Draft, volume: &mut Volume) -> Result<Option<Size>, Wait> {
    let is_of_backup = volume.spec.source.as_ref().is_some_and(|source| source.backup.is_some());
    volume.status.restore_epoch =
        is_of_backup.then(|| volume.status.restore_epoch.unwrap_or(draft.view.epoch_number()));
    let Some((backup, _)) = backup_of(draft, volume)? else { return Ok(None) };
    check_epoch(draft, volume)?;
    check_own_folder(draft, volume)?;
    let had = backup.status.origin.as_ref().and_then(|origin| origin.capacity);
    Ok(match volume.spec.mode {
        VolumeMode::Block => had.max(backup.status.size),
        VolumeMode::Filesystem => had.filter(|_| volume.spec.capacity.is_none()),
    })
}

/// A restore empties the disk first, and a folder that is named after the Volume may hold what an earlier one left.
fn check_own_folder(draft: &Draft, volume: &Volume) -> Result<(), Wait> {
    match scratch::shared_folder(draft, &volume.spec, &["${pv.metadata.name}"])
        .filter(|_| volume.scratch_owner().is_none())
    {
        Some(folder) => Err(Wait::new(
            Reason::Refused,
            format!(
                "spec.source.backup: a restore would empty the folder subDir={folder:?}, which may hold other data; put ${{pv.metadata.name}} in `subDir`"
            ),
        )),
        None => Ok(()),
    }
}

/// A restore empties the disk first. Restored records do not show whether it has been filled and used since.
fn check_epoch(draft: &Draft, volume: &Volume) -> Result<(), Wait> {
    if volume.status.restore_epoch == Some(draft.view.epoch_number()) {
        return Ok(());
    }
    let message = format!(
        "the cluster's records were saved before this volume was filled, so its disk, named {} in the storage, may \
         hold newer data than the backup; delete the Volume with reclaim Retain, and adopt that disk or apply it again",
        super::conventions::disk_name(volume)
    );
    Err(Wait::new(Reason::Refused, message))
}

/// Succeeds once the disk holds the backup's data.
pub fn fill(draft: &mut Draft, volume: &mut Volume) -> Result<(), Wait> {
    if !volume.is_unrestored() {
        return Ok(());
    }
    check_epoch(draft, volume)?;
    let view = draft.view;
    let stored = view.volumes.get(&volume.key()).filter(|stored| stored.has_disk());
    let (Some((backup, id)), Some(stored)) = (backup_of(draft, volume)?, stored) else {
        return Err(Wait::new(Reason::Working, "its disk is made, and is filled next"));
    };
    let (repository, access) = use_repository(draft, &backup.spec.repository)?;
    let inputs = short_digest(&(id, repository::settings(view, repository), volume.spec.capacity), 10);
    let mut post = Post::new(volume, WorkerRole::Restore, inputs);
    // The log of a failed restore outlasts a temporary volume.
    post.owners.extend(volume.scratch_owner().cloned());
    let restored = worker::run(draft, post, |draft| {
        repository::await_upkeep(draft, repository)?;
        let assignment = Assignment::Restore { repository: access, id: id.clone() };
        Ok(Order { assignment, disk: Some(Disk::Claimed(stored)), repository: Some(repository) })
    });
    match restored {
        Ok(_) => {
            volume.status.restore_epoch = None;
            draft.note(volume, "Restored", format!("restored {}", backup.reference()));
            Ok(())
        }
        Err(Halt::Wait(wait)) => Err(wait),
        Err(Halt::Fail(cause)) => {
            if volume.scratch_owner().is_none() {
                retry_later(draft, volume);
            }
            Err(Wait::new(cause.reason, format!("{} cannot be restored: {}", backup.reference(), cause.message)))
        }
    }
}

fn retry_later(draft: &mut Draft, volume: &Volume) {
    let Some(failed) = worker::current(draft.view, volume.uid(), WorkerRole::Restore) else { return };
    let waited = if failed.status.phase.is_finished() {
        moments::since_finished(draft, failed)
    } else {
        moments::since_placed(draft, failed)
    };
    match RETRY_AFTER.checked_sub(waited) {
        Some(remaining) => moments::wake_after(draft, remaining),
        None => draft.delete(Object::Allocation(failed.clone())),
    }
}

/// A volume that is being deleted need not be filled.
pub fn give_up(draft: &mut Draft, volume: &Volume) {
    let restoring = worker::current(draft.view, volume.uid(), WorkerRole::Restore);
    if let Some(worker) = restoring.filter(|it| it.is_wanted() && worker::final_report(it).is_none()) {
        draft.delete(Object::Allocation(worker.clone()));
    }
}
