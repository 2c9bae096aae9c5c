//! Backups on a schedule: taking them, verifying them, and deleting those that `keep` does not keep.

use std::sync::Arc;

use super::schedule::{SEQUENCE_ANNOTATION, free_key, mark_of};
use crate::api::{
    Backup, BackupPhase, BackupSchedule, BackupSpec, BackupTimes, ConditionType, Kind, Name, Object, Reason, Reclaim,
    Ref, SCHEDULE_LABEL, Volume, Wait,
};
use crate::reconcile::cause::waiting_on;
use crate::reconcile::draft::{Draft, Topic};
use crate::reconcile::timetable::Timetable;
use crate::view::global;

const DELETIONS_PER_STEP: usize = 16;

pub fn plan(draft: &mut Draft, volume: &mut Volume) {
    let all = draft.view.backups_of_volume(&volume.key());
    draft.count_reads(all.len());
    let is_of_volume = |it: &&Arc<Backup>| it.status.origin.as_ref().is_some_and(|it| it.volume_uid == volume.uid());
    let taken = all.iter().filter(is_of_volume).filter(|backup| !backup.is_deleting());
    let mut times = BackupTimes {
        last_good: taken.clone().filter(|it| it.good_id().is_some()).filter_map(|it| it.status.taken_at).max(),
        last_verified: taken.filter_map(|it| it.status.verified_at).max(),
        ..BackupTimes::default()
    };
    let verdict = match volume.spec.backups.as_deref().filter(|_| volume.can_be_copied() && !volume.is_deleting()) {
        Some(schedule) => {
            let before = volume.status.backups.as_deref().cloned().unwrap_or_default();
            let last_verified = times.last_verified.max(before.last_verified);
            times = BackupTimes { last_good: times.last_good, last_verified, ..before };
            follow(draft, volume, schedule, &mut times)
        }
        None => Ok(()),
    };
    volume.status.backups = (times != BackupTimes::default()).then(|| times.into());
    volume.status.conditions.set_if_waiting(ConditionType::BackedUp, verdict, draft.now);
}

fn sequence_of(backup: &Backup) -> u64 {
    backup.metadata.annotations.get(SEQUENCE_ANNOTATION).and_then(|number| number.parse().ok()).unwrap_or(0)
}

fn follow(draft: &mut Draft, volume: &Volume, schedule: &BackupSchedule, times: &mut BackupTimes) -> Result<(), Wait> {
    let mark = mark_of(volume);
    let all = draft.view.backups_of_volume(&volume.key()).iter();
    let mut own: Vec<_> = all.filter(|it| it.metadata.labels.get(SCHEDULE_LABEL) == Some(&mark)).collect();
    let last_sequence = own.iter().map(|backup| sequence_of(backup)).max().unwrap_or(0);
    // What the schedule has made in a repository that it no longer names is left to the user.
    own.retain(|backup| !backup.is_deleting() && backup.spec.repository == schedule.repository);
    own.sort_by_key(|backup| std::cmp::Reverse(sequence_of(backup)));
    let newest_first = own;
    prune(draft, schedule, &newest_first);

    let time_zone = schedule.time_zone.as_deref();
    let newest = newest_first.first();
    let under_way = newest.filter(|it| it.is_being_taken());
    let last_served = newest.and_then(|newest| newest.metadata.creation_timestamp);
    if under_way.is_none() {
        times.skipped = 0;
    }
    if (Timetable { cron: &schedule.cron, time_zone, last_served }).is_due(draft, &mut times.next) {
        match under_way {
            Some(_) => times.skipped = times.skipped.saturating_add(1),
            None => take(draft, volume, schedule, last_sequence.saturating_add(1)),
        }
    }
    times.first_due = times.first_due.into_iter().chain(times.next).min();

    match &schedule.verify {
        Some(cron) => {
            if (Timetable { cron, time_zone, last_served: None }).is_due(draft, &mut times.next_verification) {
                verify(draft, &newest_first);
            }
        }
        None => times.next_verification = None,
    }
    check_repository(draft, schedule).and_then(|()| check(draft, &newest_first, times))
}

/// A mistyped name is said now, and not only at the first scheduled time.
fn check_repository(draft: &Draft, schedule: &BackupSchedule) -> Result<(), Wait> {
    let record = Ref::new(Kind::Repository, &global(&schedule.repository));
    if draft.view.repositories.get(&record.key()).is_some() {
        return Ok(());
    }
    Err(Wait::new(Reason::RepositoryNotReady, format!("spec.backups.repository: {record} does not exist")).on(record))
}

fn take(draft: &mut Draft, volume: &Volume, schedule: &BackupSchedule, sequence: u64) {
    let Some(key) = free_key(draft, Kind::Backup, volume, sequence) else { return };
    let BackupSchedule { repository, method, .. } = schedule.clone();
    let mut backup =
        draft.make(&key, BackupSpec { volume: volume.name().clone(), repository, reclaim: Reclaim::Delete, method });
    backup.metadata.labels.insert(Name::new_static(SCHEDULE_LABEL), mark_of(volume));
    backup.metadata.annotations.insert(SEQUENCE_ANNOTATION.into(), sequence.to_string());
    draft.write(backup);
}

fn verify(draft: &mut Draft, newest_first: &[&Arc<Backup>]) {
    let is_whole = |it: &&&Arc<Backup>| it.status.id.is_some() && it.status.failure.is_none() && !it.status.missing;
    let is_busy = |it: &&Arc<Backup>| {
        it.status.verifying || draft.view.dependents(it.uid()).next().is_some() && it.status.phase == BackupPhase::Done
    };
    if let Some(newest) = newest_first.iter().find(is_whole).filter(|_| !newest_first.iter().any(is_busy)) {
        let mut chosen = Backup::clone(newest);
        chosen.status.verifying = true;
        draft.write(chosen);
    }
}

/// The Backup whose verification is the latest word on the data.
fn last_tried<'a>(newest_first: &[&'a Arc<Backup>]) -> Option<&'a Arc<Backup>> {
    newest_first.iter().copied().find(|it| it.status.verified_at.is_some() || it.status.verification_failure.is_some())
}

/// Backups that are no good do not count towards `keep`. One stays only while it shows what is wrong now.
fn prune(draft: &mut Draft, schedule: &BackupSchedule, newest_first: &[&Arc<Backup>]) {
    let (good, others): (Vec<_>, Vec<_>) = newest_first.iter().copied().partition(|it| it.good_id().is_some());
    let times: Vec<_> = good.iter().map(|backup| backup.status.taken_at.unwrap_or_default()).collect();
    let kept = schedule.keep.map_or(vec![true; good.len()], |keep| keep.choose(&times, schedule.time_zone.as_deref()));
    let expired = good.iter().zip(kept).filter(|(_, stays)| !stays).map(|(backup, _)| *backup);

    let newest_ended = newest_first.iter().find(|backup| !backup.is_being_taken());
    let is_overtaken = |backup: &Arc<Backup>| match backup.is_damaged() {
        // With no good one, what is left of a damaged one may be all there is.
        true => good.first().is_some_and(|newest| sequence_of(newest) > sequence_of(backup)),
        false => newest_ended.is_some_and(|newest| sequence_of(newest) > sequence_of(backup)),
    };
    let failed_verification = last_tried(newest_first).filter(|it| it.status.verification_failure.is_some());
    let is_evidence = |backup: &Arc<Backup>| {
        failed_verification.is_some_and(|it| it.uid() == backup.uid()) && schedule.verify.is_some()
    };
    let unwanted = expired.chain(others.into_iter().filter(|backup| is_overtaken(backup) && !backup.status.missing));
    for backup in unwanted.filter(|it| !is_evidence(it) && !it.status.verifying).take(DELETIONS_PER_STEP) {
        match restorer_of(draft, backup) {
            Some(restorer) => draft.watch(Topic::Record(restorer)),
            None => _ = draft.try_delete(Object::Backup(backup.clone())),
        }
    }
}

/// A Transfer or a Volume that has yet to get the Backup's data.
fn restorer_of(draft: &mut Draft, backup: &Backup) -> Option<Ref> {
    let (view, namespace) = (draft.view, Some(backup.metadata.namespace.as_str()));
    draft.count_reads(view.volumes.len());
    let is_it = |name: &Option<Name>| name.as_ref() == Some(backup.name());
    let transfer = view.transfers.range(namespace, None).find(|it| it.is_under_way() && is_it(&it.spec.from.backup));
    let mut unfilled =
        view.volumes.range(namespace, None).filter(|it| !it.is_deleting() && (it.is_unrestored() || !it.has_disk()));
    let volume = || {
        unfilled.find(|it| it.spec.source.as_ref().is_some_and(|source| is_it(&source.backup))).map(|it| it.reference())
    };
    transfer.map(|it| it.reference()).or_else(volume)
}

/// The `BackedUp` condition.
fn check(draft: &Draft, newest_first: &[&Arc<Backup>], times: &BackupTimes) -> Result<(), Wait> {
    let since = match times.last_good {
        Some(time) => format!("the last good backup is from {time}"),
        None => "it has no good backup".into(),
    };
    let about = |backup: &Backup, cause: &Wait, state: &str| {
        let message = format!("{since}, and {} {state}: {}", backup.reference(), cause.message);
        Err(Wait::new(cause.reason, message).on(backup.reference()))
    };
    if let Some(slow) = newest_first.first().filter(|_| times.skipped > 0) {
        let wait = waiting_on(draft, slow, Reason::BackupsOverdue, "is still being taken");
        return Err(Wait { message: format!("{since}, and {}", wait.message), ..wait });
    }
    let ended = newest_first.iter().find(|backup| !backup.is_being_taken());
    if let Some((backup, cause)) = ended.and_then(|it| Some((it, it.status.failure.as_ref()?))) {
        return about(backup, cause, "has failed");
    }
    match last_tried(newest_first).and_then(|it| Some((it, it.status.verification_failure.as_ref()?))) {
        Some((backup, cause)) => about(backup, cause, "has failed its verification"),
        None => Ok(()),
    }
}
