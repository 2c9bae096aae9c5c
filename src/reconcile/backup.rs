//! A Backup: snapshot the volume, restore the snapshot to a temporary volume, upload that, and clean up. Later it may be
//! verified, and in the end forgotten.

use super::cause::waiting_on;
use super::draft::{Draft, Topic, release};
use super::halt::{Halt, lasting};
use super::volume::{check_open, has_usable_disk};
use super::worker::{self, Disk, Order, Post, disk_in_use, use_repository};
use super::{repository, scratch};
use crate::api::{
    Assignment, Backup, BackupLabel, BackupMethod, BackupOrigin, BackupPhase, ConditionType, Kind, Name, Object,
    Reason, Reclaim, Ref, Repository, SnapshotSpec, StoredBackup, Upload, Volume, VolumeSource, VolumeSpec, Wait,
    WorkerRole,
};
use crate::view::global;

pub fn plan(draft: &mut Draft, stored: &Backup) {
    let mut backup = stored.clone();
    let verdict = if stored.is_deleting() {
        retire(draft, &mut backup)
    } else if stored.is_being_taken() {
        Err(take_further(draft, &mut backup))
    } else {
        keep(draft, &mut backup)
    };
    draft.set_ready(&mut backup, verdict);
    draft.save(stored, backup);
}

fn take_further(draft: &mut Draft, backup: &mut Backup) -> Wait {
    let wait = match take(draft, backup) {
        Err(Halt::Wait(wait)) => return wait,
        Err(Halt::Fail(cause)) => {
            draft.warn(backup, "Failed", cause.message.clone());
            if worker::current(draft.view, backup.uid(), WorkerRole::Upload).is_some() {
                repository::doubt(draft, &backup.spec.repository, &cause);
            }
            backup.status.failure = Some(lasting(cause.clone()));
            lasting(cause)
        }
        Ok(()) => {
            draft.note(backup, "Uploaded", format!("uploaded to repository {}", backup.spec.repository));
            Wait::new(Reason::Working, "it is cleaning up")
        }
    };
    let worker = worker::current(draft.view, backup.uid(), WorkerRole::Upload);
    if let Some(StoredBackup { id, size, added, .. }) = worker.and_then(|it| worker::final_report(it)?.backups.first())
    {
        backup.status.id = Some(id.clone());
        backup.status.size = *size;
        backup.status.added = *added;
    }
    backup.status.phase = BackupPhase::CleaningUp;
    wait
}

fn take(draft: &mut Draft, backup: &mut Backup) -> Result<(), Halt> {
    if backup.status.phase == BackupPhase::Pending {
        begin(draft, backup)?;
    }
    let copy = match backup.spec.method {
        BackupMethod::Snapshot => Some(temporary_copy(draft, backup)?),
        BackupMethod::Live => None,
    };
    backup.status.phase = BackupPhase::Uploading;
    let backup = &*backup;
    if worker::yield_to_job(draft, backup.uid(), WorkerRole::Upload, &backup.volume_key()) {
        return Err(Wait::new(Reason::Working, "it makes way for a job, and goes on through that job's mount").into());
    }
    let uploaded = worker::run(draft, Post::new(backup, WorkerRole::Upload, Name::default()), |draft| {
        let (repository, access) = use_repository(draft, &backup.spec.repository)?;
        repository::await_upkeep(draft, repository)?;
        let disk = match copy {
            Some(copy) => Disk::Claimed(copy),
            None => {
                let volume = own_volume(draft, backup)?;
                check_open(volume)?;
                disk_in_use(draft, volume)?
            }
        };
        let upload = Upload {
            repository: access,
            label: label(backup),
            parent: parent(draft, backup),
            is_live: copy.is_none(),
            is_repeat: draft
                .view
                .workers_of(&crate::view::uid_key(backup.uid()))
                .iter()
                .any(|it| it.has_role(WorkerRole::Upload)),
        };
        Ok(Order { assignment: Assignment::BackUp(upload.into()), disk: Some(disk), repository: Some(repository) })
    });
    match uploaded?.backups.as_slice() {
        [] => Err(Halt::Fail(Wait::new(Reason::WorkFailed, "its worker has not said which snapshot it made"))),
        _ => Ok(()),
    }
}

/// Succeeds once there is a volume to read and a repository to write to, so that nothing temporary is made in vain.
fn begin(draft: &mut Draft, backup: &mut Backup) -> Result<(), Halt> {
    let (repository, _) = use_repository(draft, &backup.spec.repository)?;
    if repository.spec.read_only || repository.is_deleting() {
        return Err(Halt::refused(format!("{} is readOnly, or is being deleted", repository.reference())));
    }
    await_opening(draft, backup, repository)?;
    let record = Ref::new(Kind::Volume, &backup.volume_key());
    let Some(volume) = draft.view.volumes.get(&record.key()) else {
        return Err(Wait::new(Reason::VolumeMissing, format!("{record} does not exist")).on(record).into());
    };
    if let Some(owner) = volume.scratch_owner() {
        let owner = owner.target(&volume.metadata.namespace);
        let why = format!("spec.volume: {record} is a temporary volume of {owner}, and may hold only part of the data");
        return Err(Halt::refused(why));
    }
    if !has_usable_disk(draft.view, volume) || volume.is_deleting() {
        return Err(waiting_on(draft, volume, Reason::VolumeNotReady, "is not ready").into());
    }
    let capacity = volume.status.capacity.or(volume.spec.capacity);
    backup.status.origin = Some(BackupOrigin { volume_uid: volume.uid(), mode: volume.spec.mode, capacity });
    backup.status.taken_at = Some(draft.now);
    backup.status.awaited_round = None;
    backup.status.phase = BackupPhase::Snapshotting;
    drop_older_logs(draft, backup);
    Ok(())
}

/// A Repository that has never been opened is tried once more for this Backup, which fails if that does.
fn await_opening(draft: &mut Draft, backup: &mut Backup, repository: &Repository) -> Result<(), Halt> {
    let status = &repository.status;
    if status.opened == repository.spec.url {
        return Ok(());
    }
    match (&status.failure, backup.status.awaited_round) {
        _ if status.in_upkeep => backup.status.awaited_round = Some(status.rounds),
        (Some(cause), Some(round)) if status.rounds >= round => {
            return Err(Halt::Fail(Wait::new(cause.reason, format!("{}: {}", repository.reference(), cause.message))));
        }
        (Some(_), None) => {
            backup.status.awaited_round = Some(status.rounds + 1);
            repository::try_again(draft, repository);
        }
        _ => {}
    }
    Err(waiting_on(draft, repository, Reason::RepositoryNotReady, "has not been opened yet").into())
}

/// Of a volume's backups, only the newest and those that have failed keep their workers.
fn drop_older_logs(draft: &mut Draft, backup: &Backup) {
    let view = draft.view;
    let older = view.backups_of_volume(&backup.volume_key()).iter().filter(|it| it.status.phase == BackupPhase::Done);
    for worker in older.filter_map(|it| worker::current(view, it.uid(), WorkerRole::Upload)).take(4) {
        draft.try_delete(Object::Allocation(worker.clone()));
    }
}

/// The Volume that the Backup began on.
fn own_volume<'a>(draft: &mut Draft<'a>, backup: &Backup) -> Result<&'a Volume, Halt> {
    draft.watch(Topic::Record(Ref::new(Kind::Volume, &backup.volume_key())));
    let is_own = |volume: &Volume| backup.status.origin.as_ref().is_some_and(|it| it.volume_uid == volume.uid());
    let volume = draft.view.volumes.get(&backup.volume_key()).filter(|it| is_own(it) && !it.is_deleting());
    volume.map(AsRef::as_ref).ok_or_else(|| Halt::refused(format!("volume/{} was deleted", backup.spec.volume)))
}

fn temporary_copy<'a>(draft: &mut Draft<'a>, backup: &mut Backup) -> Result<&'a Volume, Halt> {
    let key = scratch::key(backup, &backup.spec.volume, "backup");
    let volume = Some(backup.spec.volume.clone());
    let spec = SnapshotSpec { volume, reclaim: Reclaim::Delete, ..SnapshotSpec::default() };
    let snapshot = scratch::ensure(draft, backup, &key, |_| Ok(spec))?;
    if snapshot.status.origin.is_none() {
        own_volume(draft, backup)?;
    }
    scratch::await_snapshot(draft, &snapshot)?;
    backup.status.consistent = snapshot.status.consistent;
    let paused = snapshot.status.conditions.unmet(ConditionType::Consistent).map_or(Ok(()), Err);
    backup.status.conditions.set_if_waiting(ConditionType::Consistent, paused, draft.now);

    let backup = &*backup;
    scratch::volume(draft, backup, &key, |draft| {
        let volume = own_volume(draft, backup)?;
        let origin = snapshot.status.origin.as_ref().filter(|origin| origin.plugin == volume.spec.plugin);
        let origin =
            origin.ok_or_else(|| Halt::refused("the volume has moved to another plugin since its snapshot"))?;
        let source = Some(VolumeSource { snapshot: Some(key.name.clone()), ..VolumeSource::default() });
        Ok(VolumeSpec { source, topology: origin.topology.clone(), ..scratch::like(volume) })
    })
}

fn label(backup: &Backup) -> BackupLabel {
    BackupLabel {
        backup: backup.key(),
        uid: backup.uid(),
        volume: backup.spec.volume.clone(),
        taken_at: backup.status.taken_at.unwrap_or_default(),
        origin: backup.status.origin.clone().unwrap_or_default(),
        consistent: backup.status.consistent,
    }
}

fn parent(draft: &Draft, backup: &Backup) -> Option<Name> {
    let volume_of = |it: &Backup| it.status.origin.as_ref().map(|origin| origin.volume_uid);
    let all = draft.view.backups_of_volume(&backup.volume_key()).iter();
    let earlier = all.filter(|it| {
        it.spec.repository == backup.spec.repository && volume_of(it) == volume_of(backup) && !it.is_deleting()
    });
    earlier.filter_map(|it| Some((it.status.taken_at, it.good_id()?))).max().map(|(_, id)| id.clone())
}

/// Cleans up after the upload and after each verification, and says whether the Backup can be restored.
fn keep(draft: &mut Draft, backup: &mut Backup) -> Result<(), Wait> {
    let cleaned = if backup.status.verifying { verify(draft, backup) } else { scratch::remove_all(draft, backup) };
    let status = &mut backup.status;
    if cleaned.is_ok() {
        status.phase = if status.failure.is_some() { BackupPhase::Failed } else { BackupPhase::Done };
    }
    match (status.failure.clone(), cleaned) {
        (Some(failure), Err(wait)) => {
            Err(Wait { message: format!("{}; {}", failure.message, wait.message), reason: failure.reason, ..wait })
        }
        (Some(failure), Ok(())) => Err(failure),
        (None, Err(wait)) if status.phase == BackupPhase::CleaningUp => Err(wait),
        (None, _) if status.missing => {
            Err(Wait::new(Reason::BackupDamaged, format!("repository {} no longer has it", backup.spec.repository)))
        }
        (None, _) => backup.status.verification_failure.clone().filter(|_| backup.is_damaged()).map_or(Ok(()), Err),
    }
}

/// Restores the Backup to a scratch volume. A restore compares each file with what the repository says of it.
fn verify(draft: &mut Draft, backup: &mut Backup) -> Result<(), Wait> {
    let key = scratch::key(backup, &backup.spec.volume, "verify");
    let restored = scratch::volume(draft, backup, &key, |draft| {
        let source = Some(VolumeSource { backup: Some(backup.name().clone()), ..VolumeSource::default() });
        Ok(VolumeSpec { source, ..scratch::like(own_volume(draft, backup)?) })
    });
    match restored {
        Err(Halt::Wait(wait)) => {
            draft.follow_wait(&wait);
            return Err(wait);
        }
        Err(Halt::Fail(cause)) => {
            draft.warn(backup, "VerificationFailed", cause.message.clone());
            backup.status.verification_failure = Some(lasting(cause));
        }
        Ok(_) => {
            draft.note(backup, "Verified", "it was restored and found whole");
            backup.status.verification_failure = None;
            backup.status.verified_at = Some(draft.now);
        }
    }
    backup.status.verifying = false;
    Ok(())
}

fn retire(draft: &mut Draft, backup: &mut Backup) -> Result<(), Wait> {
    let worker = worker::current(draft.view, backup.uid(), WorkerRole::Upload)
        .filter(|_| backup.status.phase == BackupPhase::Uploading);
    if let Some(stored) = worker.and_then(|it| worker::final_report(it)?.backups.first()) {
        backup.status.id = Some(stored.id.clone());
        backup.status.phase = BackupPhase::CleaningUp;
    }
    scratch::remove_all(draft, backup)?;
    if !backup.is_to_be_forgotten() {
        return Err(release(backup));
    }
    let record = Ref::new(Kind::Repository, &global(&backup.spec.repository));
    Err(match draft.view.repositories.get(&record.key()) {
        Some(repository) if !repository.spec.read_only => {
            waiting_on(draft, repository, Reason::StillNeeded, "has yet to remove its data")
        }
        _ => {
            let message = format!("deletion waits: {record} is readOnly or does not exist; set spec.reclaim to Retain");
            Wait::new(Reason::StillNeeded, message).on(record)
        }
    })
}
