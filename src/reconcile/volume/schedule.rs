//! Snapshots on a schedule, with a number to keep.

use std::sync::Arc;

use crate::api::{Key, Name, Object, Reclaim, SCHEDULE_LABEL, Snapshot, SnapshotSchedule, SnapshotSpec, Volume};
use crate::reconcile::draft::{Draft, fitted};
use crate::reconcile::timetable::Timetable;

/// On a scheduled Snapshot: its number among its Volume's scheduled snapshots, counted from 1. Unlike a time, the
/// number keeps their order when the clock is set, and unlike a revision it survives a restore.
const SEQUENCE_ANNOTATION: &str = "berth.dev/sequence";
const SNAPSHOTS_PER_STEP: usize = 16;

pub fn take_snapshots(draft: &mut Draft, volume: &mut Volume) {
    let is_usable = volume.has_disk() && !volume.is_deleting();
    let Some(schedule) = volume.spec.snapshots.clone().filter(|_| is_usable) else {
        volume.status.next_snapshot_time = None;
        return;
    };
    let own = oldest_first(draft, volume);
    let last_sequence = own.iter().filter_map(|snapshot| sequence_of(snapshot)).max().unwrap_or(0);
    if own.iter().any(|snapshot| sequence_of(snapshot).is_none()) {
        // The Volume is planned again once the numbers are stored.
        return number_the_rest(draft, &own, last_sequence);
    }

    let ready = own.iter().rev().filter(|snapshot| snapshot.status.ready_to_use);
    for surplus in ready.skip(schedule.keep as usize).take(SNAPSHOTS_PER_STEP) {
        if !draft.try_delete(Object::Snapshot(Arc::clone(surplus))) {
            break;
        }
    }

    let last_served = own.last().and_then(|newest| newest.metadata.creation_timestamp);
    let timetable = Timetable { cron: &schedule.cron, time_zone: schedule.time_zone.as_deref(), last_served };
    if !timetable.is_due(draft, &mut volume.status.next_snapshot_time) {
        return;
    }
    match own.iter().find(|snapshot| !snapshot.status.ready_to_use) {
        Some(pending) => {
            let message = format!("{} is not ready, so no other is taken", pending.reference());
            draft.warn(volume, "SnapshotSkipped", message);
        }
        None => take(draft, volume, *schedule, last_sequence.saturating_add(1)),
    }
}

fn mark_of(volume: &Volume) -> Name {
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
    let Some(key) = free_key(draft, volume, sequence) else { return };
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

/// An unused key for a new snapshot, which is named for its time. A clock that was set back can reach the same time
/// twice, and the sequence number is then appended.
fn free_key(draft: &Draft, volume: &Volume, sequence: u64) -> Option<Key> {
    let time: String = draft.now.to_string().chars().filter(char::is_ascii_digit).take(14).collect();
    let suffixes = [time.clone(), format!("{time}-{sequence}")];
    let mut keys = suffixes.iter().map(|suffix| volume.key().sibling(&fitted(volume.name(), suffix)));
    keys.find(|key| draft.view.snapshots.get(key).is_none())
}
