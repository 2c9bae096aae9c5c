//! Takes, lists and deletes snapshots. Each is a copy of its own, and outlives its volume.

use std::time::SystemTime;

use tonic::Status;

use super::Driver;
use super::error::Result;
use super::pool::{Id, Kind, Snapshot, Volume};
use super::request::{only_parameters, required, signed};
use crate::proto::csi;

impl Driver {
    pub(super) fn create_snapshot(&self, request: csi::CreateSnapshotRequest) -> Result<csi::CreateSnapshotResponse> {
        let name = required("name", &request.name)?;
        let volume_id = required("source_volume_id", &request.source_volume_id)?;
        only_parameters(&request.parameters, &[])?;
        let held = self.pool.hold(self.pool.id_for(Kind::Snapshot, name))?;
        let snapshot = match held.read::<Snapshot>()? {
            Some(found) if found.name == name && found.volume == volume_id => found,
            Some(found) => return Err(Status::already_exists(format!("{name:?} is a snapshot of {}", found.volume))),
            None => held.create(|| {
                let (source, volume) = self.pool.hold_existing::<Volume>(volume_id)?;
                let _claim = self.claim(self.cost_of_copy(&source, volume.backing, !volume.allocated, &held)?)?;
                let taken = SystemTime::now();
                self.copy_volume(&source, &volume, &held)?;
                self.check_reserve()?;
                self.room.note_change();
                tracing::info!(id = %held.id, name, volume = volume_id, "took a snapshot");
                let Volume { capacity, backing, allocated, .. } = volume;
                Ok(Snapshot {
                    name: name.to_owned(),
                    volume: volume_id.to_owned(),
                    capacity,
                    backing,
                    allocated,
                    taken,
                })
            })?,
        };
        Ok(csi::CreateSnapshotResponse { snapshot: Some(describe(held.id, snapshot)) })
    }

    pub(super) fn delete_snapshot(&self, request: csi::DeleteSnapshotRequest) -> Result<csi::DeleteSnapshotResponse> {
        if let Some(id) = self.pool.parse(Kind::Snapshot, required("snapshot_id", &request.snapshot_id)?)? {
            self.pool.hold(id)?.delete()?;
            self.room.note_change();
            tracing::info!(%id, "deleted a snapshot");
        }
        Ok(csi::DeleteSnapshotResponse {})
    }

    pub(super) fn list_snapshots(&self, request: csi::ListSnapshotsRequest) -> Result<csi::ListSnapshotsResponse> {
        let passes = |filter: &str, value: &str| filter.is_empty() || filter == value;
        let (page, next_token) =
            self.pool.page(&request.starting_token, request.max_entries, |id, snapshot: &Snapshot| {
                passes(&request.snapshot_id, &id.to_string()) && passes(&request.source_volume_id, &snapshot.volume)
            })?;
        let entry = |(id, snapshot)| csi::list_snapshots_response::Entry { snapshot: Some(describe(id, snapshot)) };
        Ok(csi::ListSnapshotsResponse { entries: page.into_iter().map(entry).collect(), next_token })
    }
}

fn describe(id: Id, snapshot: Snapshot) -> csi::Snapshot {
    csi::Snapshot {
        size_bytes: signed(snapshot.capacity),
        snapshot_id: id.to_string(),
        source_volume_id: snapshot.volume,
        creation_time: Some(snapshot.taken.into()),
        ready_to_use: true,
    }
}
