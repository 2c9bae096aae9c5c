//! Snapshots on a schedule, with a number to keep.

use crate::api::*;
use crate::plan::draft::{Draft, fitted};
use crate::plan::timetable::is_due;

pub fn take_snapshots(draft: &mut Draft, volume: &mut Volume) {
    let is_usable = volume.status.external_id.is_some() && !volume.is_deleting();
    let Some(schedule) = volume.spec.snapshots.clone().filter(|_| is_usable) else {
        volume.status.next_snapshot_time = None;
        return;
    };
    let mark: Name = volume.uid().to_string().into();
    let all = draft.view.snapshots_of_volume(&volume.key()).iter();
    let own =
        all.filter(|snapshot| snapshot.metadata.labels.get(SCHEDULE_LABEL) == Some(&mark) && !snapshot.is_deleting());
    let (mut ready, pending): (Vec<_>, Vec<_>) = own.partition(|snapshot| snapshot.status.ready_to_use);

    ready.sort_by_key(|snapshot| std::cmp::Reverse(snapshot.metadata.creation_timestamp));
    for surplus in ready.into_iter().skip(schedule.keep as usize).take(draft.room().min(16)) {
        draft.delete(Object::Snapshot(surplus.clone()));
    }

    if !is_due(draft, &schedule.cron, schedule.time_zone.as_deref(), &mut volume.status.next_snapshot_time) {
        return;
    }
    if let Some(pending) = pending.first() {
        return draft.warn(
            volume,
            "SnapshotSkipped",
            format!("{} is not ready, so no other is taken", pending.reference()),
        );
    }
    let spec = SnapshotSpec {
        volume: Some(volume.name().clone()),
        parameters: schedule.parameters,
        reclaim: Reclaim::Delete,
        ..SnapshotSpec::default()
    };
    let digits: String = draft.now.to_string().chars().filter(char::is_ascii_digit).take(14).collect();
    let key = volume.key().sibling(&fitted(volume.name(), &digits));
    if draft.view.snapshots.get(&key).is_none() {
        let mut snapshot = draft.make(&key, spec);
        snapshot.metadata.labels.insert(Name::new_static(SCHEDULE_LABEL), mark);
        draft.write(snapshot);
    }
}
