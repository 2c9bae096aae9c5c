//! How users move, back up and restore volumes, and which of those requests could never be satisfied.

use serde_json::json;

use super::data::BACKUPS;
use super::manifests::{REPOSITORY, record, repository, target};
use super::site::Request;
use super::storage::Reach;
use super::users::is_amiss;
use super::world::{NODES, World};
use crate::api::{Backup, BackupPhase, Kind, Name, Reason, Reclaim, Ref, Transfer, Volume};
use crate::view::View;

impl World {
    /// Usually one that has a disk and is not temporary.
    pub fn some_volume(&mut self, view: &View) -> Option<Name> {
        let is_aimed = self.chance(0.9);
        let fit =
            view.volumes.iter().filter(|it| !is_aimed || it.has_disk() && it.metadata.owner_references.is_empty());
        self.pick(fit).map(|volume| volume.name().clone())
    }

    pub fn transfer(&mut self, view: &View, is_move: bool) -> Option<Request> {
        let volume = self.some_volume(view)?;
        let mut spec = json!({"volume": volume, "to": {}});
        // A System job's volume is of no use on another node.
        if self.chance(0.7) && !NODES.iter().any(|node| volume.ends_with(node)) {
            spec["to"]["node"] = self.pick(NODES)?.into();
        }
        if is_move {
            spec["to"]["parameters"] = json!({"tier": self.dice.u8(..).to_string()});
        } else {
            let sources = [Kind::Backup, Kind::Snapshot].into_iter().flat_map(|kind| view.list(kind, None, None));
            let source = self.pick(sources)?;
            spec["from"] = json!({source.kind().singular(): source.metadata().name});
        }
        Some(Request::Apply(record(Kind::Transfer, &format!("t{}", self.dice.u16(..)), spec)))
    }

    pub fn backup(&mut self, view: &View) -> Option<Request> {
        let name = self.pick(BACKUPS.into_iter().filter(|name| view.object(&target(Kind::Backup, name)).is_none()))?;
        let method = if self.chance(0.3) { "Live" } else { "Snapshot" };
        let reclaim = self.pick([Reclaim::Retain, Reclaim::Delete]);
        let spec =
            json!({"volume": self.some_volume(view)?, "repository": REPOSITORY, "method": method, "reclaim": reclaim});
        Some(Request::Apply(record(Kind::Backup, name, spec)))
    }

    pub fn backup_schedule(&mut self, view: &View) -> Option<Request> {
        let schedule =
            json!({"repository": REPOSITORY, "cron": "*/20 * * * * *", "keep": {"last": 1}, "verify": "10 * * * * *"});
        Some(Request::Patch(target(Kind::Volume, &self.some_volume(view)?), json!({"backups": schedule})))
    }

    /// Applies the Repository again if it is needed and a request for it was lost, or deletes something hopeless.
    pub fn next_data_correction(&self, view: &View) -> Option<Request> {
        let is_needed = view.count(Kind::Backup) + view.count(Kind::Repository) > 0;
        let missing = repository().into_iter().find(|part| is_needed && is_amiss(view, part));
        missing.map(Request::Apply).or_else(|| self.hopeless_data(view).map(Request::Delete))
    }

    fn hopeless_data(&self, view: &View) -> Option<Ref> {
        let volume = |name: &Name| view.volumes.get(&target(Kind::Volume, name).key());
        let lacks_disk = |name: &Name| {
            volume(name).is_none_or(|it| it.is_deleting() || it.conditions_say(Reason::WaitingForFirstUse))
        };
        let lacks_backup = |name: &Name| {
            let backup = view.backups.get(&target(Kind::Backup, name).key());
            backup.is_none_or(|it| {
                it.status.failure.is_some()
                    || it.status.missing
                    || it.status.id.as_ref().is_some_and(|id| !self.data.repository.contains_key(id))
            })
        };
        let is_stuck = |transfer: &&std::sync::Arc<Transfer>| {
            let from = &transfer.spec.from;
            let lacks_snapshot =
                from.snapshot.as_ref().is_some_and(|name| view.object(&target(Kind::Snapshot, name)).is_none());
            let job_cannot_follow = self.storage.traits.reach != Reach::Anywhere
                && transfer.status.conditions.reason() == Some(Reason::Unplaceable);
            let lacks_volume = if transfer.is_move() {
                lacks_disk(&transfer.spec.volume)
            } else {
                volume(&transfer.spec.volume).is_none()
            };
            transfer.is_under_way()
                && (lacks_volume
                    || lacks_snapshot
                    || job_cannot_follow
                    || from.backup.as_ref().is_some_and(lacks_backup))
        };
        let has_nothing_to_read = |backup: &&std::sync::Arc<Backup>| {
            backup.status.phase == BackupPhase::Pending && !backup.is_deleting() && lacks_disk(&backup.spec.volume)
        };
        let cannot_be_filled = |volume: &&std::sync::Arc<Volume>| {
            let backup = volume.spec.source.as_ref().and_then(|source| source.backup.as_ref());
            let is_refused = self.storage.was_restored && volume.conditions_say(Reason::Refused);
            let is_waiting = !volume.is_deleting()
                && volume.scratch_owner().is_none()
                && (!volume.has_disk() || volume.is_unrestored());
            is_waiting && backup.is_some_and(|backup| lacks_backup(backup) || is_refused)
        };
        (view.transfers.iter().find(is_stuck).map(|it| it.reference()))
            .or_else(|| view.backups.iter().find(has_nothing_to_read).map(|it| it.reference()))
            .or_else(|| view.volumes.iter().find(cannot_be_filled).map(|it| it.reference()))
    }
}

impl Volume {
    fn conditions_say(&self, reason: Reason) -> bool {
        self.status.conditions.reason() == Some(reason)
    }
}
