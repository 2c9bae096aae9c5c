//! Snapshots on a schedule, with a number to keep.

use std::sync::Arc;

use crate::api::{
    ConditionType, Key, Kind, Method, Name, Object, Reason, Reclaim, Ref, SCHEDULE_LABEL, Snapshot, SnapshotSchedule,
    SnapshotSpec, Volume, Wait, fitted,
};
use crate::reconcile::cause::waiting_on;
use crate::reconcile::draft::Draft;
use crate::reconcile::timetable::Timetable;

/// On a scheduled Snapshot: its number among its Volume's scheduled snapshots, counted from 1. Unlike a time, the
/// number keeps their order when the clock is set, and unlike a revision it survives a restore.
pub const SEQUENCE_ANNOTATION: &str = "berth.dev/sequence";
const SNAPSHOTS_PER_STEP: usize = 16;
/// How many scheduled times are skipped for a snapshot that is not ready, before the next is taken regardless.
const MOST_SKIPPED: u32 = 2;
/// No more are taken while this many are unfinished, counting those whose deletion has not succeeded either.
const MOST_UNFINISHED: usize = 32;

pub fn take_snapshots(draft: &mut Draft, volume: &mut Volume) {
    let is_usable = volume.has_disk() && !volume.is_unrestored() && !volume.is_deleting();
    let Some(schedule) = volume.spec.snapshots.clone().filter(|_| is_usable) else {
        return end_schedule(draft, volume);
    };
    let own = oldest_first(draft, volume);
    let last_sequence = own.iter().filter_map(|snapshot| sequence_of(snapshot)).max().unwrap_or(0);
    if own.iter().any(|snapshot| sequence_of(snapshot).is_none()) {
        // The Volume is planned again once the numbers are stored.
        return number_the_rest(draft, &own, last_sequence);
    }

    let ready = own.iter().rev().filter(|snapshot| snapshot.status.ready_to_use);
    delete(draft, ready.skip(schedule.keep as usize));
    let newest_ready = own.iter().rposition(|snapshot| snapshot.status.ready_to_use);
    let (settled, pending) = own.split_at(newest_ready.map_or(0, |position| position + 1));
    // A snapshot that a newer one has overtaken is no longer needed.
    delete(draft, settled.iter().filter(|snapshot| !snapshot.status.ready_to_use));
    volume.status.last_snapshot_time = settled.last().and_then(|newest| newest.metadata.creation_timestamp);
    let last_served = own.last().and_then(|newest| newest.metadata.creation_timestamp);
    let timetable = Timetable { cron: &schedule.cron, time_zone: schedule.time_zone.as_deref(), last_served };
    if pending.is_empty() && !is_backed_up(draft, volume) {
        volume.status.skipped_snapshots = 0;
    }
    if timetable.is_due(draft, &mut volume.status.next_snapshot_time) {
        if let Some(why) = reason_to_skip(draft, volume, pending.last().copied()) {
            volume.status.skipped_snapshots = volume.status.skipped_snapshots.saturating_add(1);
            draft.warn(volume, "SnapshotSkipped", why);
        } else {
            // The oldest is kept, since the storage may only be slow, and so is the newest.
            delete(draft, pending.iter().rev().skip(1).rev().skip(1));
            volume.status.skipped_snapshots = 0;
            take(draft, volume, *schedule, last_sequence.saturating_add(1));
        }
    }
    let verdict = check_on_schedule(draft, volume, pending);
    volume.status.conditions.set_if_waiting(ConditionType::OnSchedule, verdict, draft.now);
}

fn end_schedule(draft: &mut Draft, volume: &mut Volume) {
    let status = &mut volume.status;
    status.next_snapshot_time = None;
    status.last_snapshot_time = None;
    status.skipped_snapshots = 0;
    status.conditions.remove(ConditionType::OnSchedule);
    // Nobody asked for these by name, so they must not hold up the volume's deletion.
    if volume.is_deleting() {
        let own = oldest_first(draft, volume);
        delete(draft, own.iter().filter(|snapshot| has_failed(snapshot)));
    }
}

fn delete<'a>(draft: &mut Draft, snapshots: impl Iterator<Item = &'a &'a Arc<Snapshot>>) {
    for snapshot in snapshots.take(SNAPSHOTS_PER_STEP) {
        if !draft.try_delete(Object::Snapshot(Arc::clone(snapshot))) {
            break;
        }
    }
}

fn has_failed(snapshot: &Snapshot) -> bool {
    let call = &snapshot.status.call;
    !snapshot.status.ready_to_use && (call.last.is_refused() || call.keeps_failing(Method::CreateSnapshot))
}

/// Whether so many of the volume's scheduled snapshots are unfinished that no more may be taken.
fn is_backed_up(draft: &Draft, volume: &Volume) -> bool {
    let all = draft.view.snapshots_of_volume(&volume.key()).iter();
    let unfinished = all.filter(|it| it.metadata.labels.contains_key(SCHEDULE_LABEL) && !it.status.ready_to_use);
    unfinished.count() >= MOST_UNFINISHED
}

fn reason_to_skip(draft: &Draft, volume: &Volume, newest: Option<&Arc<Snapshot>>) -> Option<String> {
    if is_backed_up(draft, volume) {
        return Some(format!("{MOST_UNFINISHED} scheduled snapshots are unfinished, so no other is taken"));
    }
    let awaited = newest.filter(|newest| volume.status.skipped_snapshots < MOST_SKIPPED && !has_failed(newest))?;
    Some(format!("{} is not ready, so no other is taken", awaited.reference()))
}

/// `pending` are the snapshots since the newest that is ready.
fn check_on_schedule(draft: &Draft, volume: &Volume, pending: &[&Arc<Snapshot>]) -> Result<(), Wait> {
    let has_skipped = volume.status.skipped_snapshots > 0;
    let was_overdue = volume.status.conditions.get(ConditionType::OnSchedule).is_some();
    let since = match volume.status.last_snapshot_time {
        Some(time) => format!("the last good snapshot is from {time}"),
        None => "the schedule has taken no good snapshot".into(),
    };
    match pending.last() {
        Some(newest) if has_skipped || was_overdue || pending.len() > 1 || has_failed(newest) => {
            let wait = waiting_on(draft, newest, Reason::SnapshotsOverdue, "is not ready");
            Err(Wait { message: format!("{since}, and {}", wait.message), ..wait })
        }
        None if has_skipped => {
            let message = format!("{since}, and {MOST_UNFINISHED} unfinished ones are still being deleted");
            Err(Wait::new(Reason::SnapshotsOverdue, message))
        }
        _ => Ok(()),
    }
}

pub fn mark_of(volume: &Volume) -> Name {
    volume.uid().to_string().into()
}

fn sequence_of(snapshot: &Snapshot) -> Option<u64> {
    snapshot.metadata.annotations.get(SEQUENCE_ANNOTATION)?.parse().ok()
}

/// The snapshots that the volume's schedule took. A snapshot without a number was taken by release 1. It is newer than
/// all numbered ones, because this release takes no snapshot until all are numbered.
fn oldest_first<'a>(draft: &Draft<'a>, volume: &Volume) -> Vec<&'a Arc<Snapshot>> {
    let mark = mark_of(volume);
    let all = draft.view.snapshots_of_volume(&volume.key()).iter();
    let mut own: Vec<_> = all
        .filter(|snapshot| snapshot.metadata.labels.get(SCHEDULE_LABEL) == Some(&mark) && !snapshot.is_deleting())
        .collect();
    own.sort_by_cached_key(|snapshot| {
        (sequence_of(snapshot).unwrap_or(u64::MAX), snapshot.metadata.creation_timestamp)
    });
    own
}

fn number_the_rest(draft: &mut Draft, oldest_first: &[&Arc<Snapshot>], mut sequence: u64) {
    let unnumbered = oldest_first.iter().filter(|snapshot| sequence_of(snapshot).is_none());
    for stored in unnumbered.take(SNAPSHOTS_PER_STEP) {
        sequence = sequence.saturating_add(1);
        let mut snapshot = Snapshot::clone(stored);
        snapshot.metadata.annotations.insert(SEQUENCE_ANNOTATION.into(), sequence.to_string());
        if !draft.try_write(snapshot) {
            break;
        }
    }
}

fn take(draft: &mut Draft, volume: &Volume, schedule: SnapshotSchedule, sequence: u64) {
    let Some(key) = free_key(draft, Kind::Snapshot, volume, sequence) else { return };
    let spec = SnapshotSpec {
        volume: Some(volume.name().clone()),
        parameters: schedule.parameters,
        reclaim: Reclaim::Delete,
        ..SnapshotSpec::default()
    };
    let mut snapshot = draft.make(&key, spec);
    snapshot.metadata.labels.insert(Name::new_static(SCHEDULE_LABEL), mark_of(volume));
    snapshot.metadata.annotations.insert(SEQUENCE_ANNOTATION.into(), sequence.to_string());
    draft.write(snapshot);
}

/// An unused key for a new Snapshot or Backup, which is named for its time. A clock that was set back can reach the same time
/// twice, and the sequence number is then appended.
pub fn free_key(draft: &Draft, kind: Kind, volume: &Volume, sequence: u64) -> Option<Key> {
    let time: String = draft.now.to_string().chars().filter(char::is_ascii_digit).take(14).collect();
    let suffixes = [time.clone(), format!("{time}-{sequence}")];
    let mut keys = suffixes.iter().map(|suffix| volume.key().sibling(&fitted(volume.name(), suffix)));
    keys.find(|key| draft.view.object(&Ref::new(kind, key)).is_none())
}
