//! Brings the Backups of a Repository in line with what a round of its upkeep has done and found.

use std::collections::BTreeSet;

use crate::api::{
    Backup, BackupPhase, BackupSpec, Key, Name, Reason, Repository, StoredBackup, Upkeep, Wait, WorkReport, fitted,
    limits, validate,
};
use crate::reconcile::draft::Draft;
use crate::reconcile::volume::has_usable_disk;

/// Succeeds once nothing is left to write.
pub fn take_in(draft: &mut Draft, repository: &Repository, round: &Upkeep, report: &WorkReport) -> Result<(), Wait> {
    let known = draft.view.backups_in_repository(&repository.key());
    draft.count_reads(known.len());
    let listed: BTreeSet<_> = report.backups.iter().map(|stored| &stored.id).collect();
    let page_end = report.backups.last().filter(|_| report.has_more).map(|last| &last.id);
    let is_on_page =
        |id: &Name| round.list_after.as_ref().is_some_and(|after| id > after) && page_end.is_none_or(|end| id <= end);
    let more = || Wait::new(Reason::Working, "the backups that were found are being recorded");

    for stored in known {
        let mut backup = Backup::clone(stored);
        match &stored.status.id {
            Some(id) if round.forget.contains(id) && stored.is_to_be_forgotten() => backup.status.id = None,
            Some(id) if round.forget.contains(id) || is_on_page(id) => backup.status.missing = !listed.contains(id),
            _ => {}
        }
        if backup != **stored && !draft.try_write(backup) {
            return Err(more());
        }
    }

    let ids: BTreeSet<_> = known.iter().filter_map(|backup| backup.status.id.as_ref()).collect();
    // The worker of such a Backup has uploaded it, and may have yet to say so.
    let unreported: BTreeSet<_> =
        known.iter().filter(|it| it.status.phase == BackupPhase::Uploading).map(|it| it.uid()).collect();
    let new = report.backups.iter().filter(|it| !ids.contains(&it.id) && !unreported.contains(&it.label.uid));
    let mut newest_first: Vec<_> = new.take(limits::BACKUPS_PER_REPOSITORY.saturating_sub(known.len())).collect();
    newest_first.sort_by_key(|stored| std::cmp::Reverse(stored.label.taken_at));
    for stored in newest_first {
        if let Some(backup) = record_of(draft, repository, stored).filter(|it| validate(&it.clone().into()).is_ok())
            && !draft.try_write(backup)
        {
            return Err(more());
        }
    }
    Ok(())
}

/// The Backup for a snapshot that has none. It gets its old name, with a part of its id if that is taken.
fn record_of(draft: &mut Draft, repository: &Repository, stored: &StoredBackup) -> Option<Backup> {
    let label = &stored.label;
    let spec =
        BackupSpec { volume: label.volume.clone(), repository: repository.name().clone(), ..BackupSpec::default() };
    let holder = |draft: &Draft, key: &Key| draft.latest(&crate::api::Ref::new(crate::api::Kind::Backup, key));
    let mut backup = match holder(draft, &label.backup) {
        None => draft.make(&label.backup, spec),
        Some(crate::api::Object::Backup(waiting)) if is_waiting_for(draft, &waiting, repository, &spec) => {
            Backup::clone(&waiting)
        }
        Some(_) => {
            let key = label.backup.sibling(&fitted(&label.backup.name, stored.id.get(..8)?));
            holder(draft, &key).is_none().then(|| draft.make(&key, spec))?
        }
    };
    let status = &mut backup.status;
    status.phase = BackupPhase::Done;
    status.id = Some(stored.id.clone());
    status.taken_at = Some(label.taken_at);
    status.size = stored.size;
    status.added = stored.added;
    status.origin = Some(label.origin.clone());
    status.consistent = label.consistent;
    status.awaited_round = None;
    Some(backup)
}

/// Whether the Backup is the same one, applied from its old manifest to a new cluster. With no data in its volume, it
/// cannot be meant as a new backup.
fn is_waiting_for(draft: &Draft, backup: &Backup, repository: &Repository, found: &BackupSpec) -> bool {
    let has_data = draft.view.volumes.get(&backup.volume_key()).is_some_and(|it| has_usable_disk(draft.view, it));
    repository.status.listed.is_empty()
        && backup.status.phase == BackupPhase::Pending
        && !backup.is_deleting()
        && (&backup.spec.volume, &backup.spec.repository) == (&found.volume, &found.repository)
        && !has_data
}
