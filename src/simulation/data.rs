//! What is on the disks and in the repository, and the checks that none of it is lost.
//!
//! A disk's data is one number. Each write makes a number that has never been used, and a copy carries it over, so two
//! disks have the same number only if one is a true and current copy of the other.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use bytes::Bytes;

use super::world::{Check, Milestone, World};
use crate::api::{Backup, BackupLabel, Kind, Name, Snapshot, Transfer, Uid, Volume};
use crate::cache::prefix_of;

pub type Content = u64;

/// The Backups that users apply. A schedule has made any other.
pub const BACKUPS: [&str; 2] = ["b0", "b1"];

#[derive(Default)]
pub struct Data {
    writes: Content,
    /// By the id of a disk, a snapshot or a backup. Nothing is removed, so that a copy can be judged after its source.
    pub contents: BTreeMap<Name, Content>,
    pub repository: BTreeMap<Name, BackupLabel>,
    /// Every backup that has ever been stored, the oldest first.
    pub stored: Vec<(Name, BackupLabel)>,
    /// No upload ends meanwhile.
    pub is_repository_slow: bool,
    /// The Backups that users have deleted, or that have failed.
    pub given_up: BTreeSet<Name>,
    /// The uids of the temporary Volumes and Snapshots of Transfers and Backups.
    temporary: BTreeSet<Uid>,
    /// The disks that a switch has given to a user's Volume.
    promoted: BTreeSet<Name>,
    transfers: BTreeMap<String, Bytes>,
}

impl Data {
    pub fn write(&mut self, id: &Name) {
        self.writes += 1;
        self.contents.insert(id.clone(), self.writes);
    }

    pub fn copy(&mut self, from: &Name, to: &Name) {
        self.contents.insert(to.clone(), self.contents[from]);
    }

    /// Whether Berth may delete the disk or snapshot unasked.
    pub fn is_temporary(&self, id: &Name, name: &str) -> bool {
        !self.promoted.contains(id) && self.temporary.iter().any(|uid| name.ends_with(&uid.to_string()))
    }
}

impl World {
    /// A job's task writes when it starts, and again with its last breath.
    pub fn write_through(&mut self, node: &str, mounts: &[(PathBuf, bool)]) {
        for (path, _) in mounts.iter().filter(|(_, writes)| *writes) {
            if let Some(mount) = self.machines[node].mounts.get(path).filter(|it| !it.is_severed && !it.read_only) {
                self.data.write(&mount.disk);
            }
        }
    }

    /// Is told of each record that is stored, before the ledger has it.
    pub fn judge_data(&mut self, key: &str, record: &Bytes) {
        if key.starts_with(&prefix_of(Kind::Transfer)) {
            self.data.transfers.insert(key.into(), record.clone());
        } else if key.starts_with(&prefix_of(Kind::Backup)) {
            let backup: Backup = serde_json::from_slice(record).unwrap();
            self.data.given_up.extend(backup.status.failure.is_some().then(|| backup.name().clone()));
        } else if key.starts_with(&prefix_of(Kind::Snapshot)) {
            let snapshot: Snapshot = serde_json::from_slice(record).unwrap();
            self.data.temporary.extend(
                snapshot.metadata.owner_references.iter().find(|it| it.kind == Kind::Backup).map(|_| snapshot.uid()),
            );
        } else if key.starts_with(&prefix_of(Kind::Volume)) {
            let new: Volume = serde_json::from_slice(record).unwrap();
            self.data.temporary.extend(new.scratch_owner().map(|_| new.disk_uid()));
            if let Some(old) = self.ledger.get(key).map(|old| serde_json::from_slice::<Volume>(old).unwrap()) {
                self.judge_switch(&old, &new);
            }
        }
    }

    fn judge_switch(&mut self, old: &Volume, new: &Volume) {
        let Some(to) = new.disk().filter(|_| new.status.transferred && new.disk() != old.disk()) else { return };
        let (from, to) = (old.disk().map(|id| id.as_name()), to.as_name());
        self.data.promoted.insert(to.clone());
        if let Some(from) = from {
            self.storage.carry_on_schedule(from, to);
        }
        let turn =
            old.status.transfer.as_ref().map(|turn| format!("{}default/{}", prefix_of(Kind::Transfer), turn.name));
        let Some(transfer) = turn.and_then(|key| self.data.transfers.get(&key)) else {
            return self
                .violate(Check::SwitchLosesNothing, format_args!("{} gets {to} with no Transfer", new.reference()));
        };
        let transfer: Transfer = serde_json::from_slice(transfer).unwrap();

        let data = &self.data;
        let is_copy_of = |id: &Name| data.contents.get(id) == data.contents.get(to);
        let is_true = match &transfer.spec.from.backup {
            _ if transfer.is_move() => from.is_some_and(is_copy_of),
            Some(name) => {
                data.stored.iter().any(|(id, label)| name.starts_with(label.backup.name.as_str()) && is_copy_of(id))
            }
            None => data.contents.keys().any(|id| id.starts_with("snap") && is_copy_of(id)),
        };
        let writer = from.into_iter().chain([to]).flat_map(|id| self.users_of(id)).find(|user| user.writes);
        if !is_true || writer.is_some() {
            let what = format!(
                "{} gives {to} for {from:?}; a true copy: {is_true}; in use by {writer:?}",
                transfer.reference()
            );
            self.violate(Check::SwitchLosesNothing, what);
        }
        self.count("", if transfer.is_move() { Milestone::SwitchedAfterMove } else { Milestone::SwitchedAfterRestore });
    }

    pub fn forget_backup(&mut self, id: &Name) {
        let Some(label) = self.data.repository.remove(id) else { return };
        let name = &label.backup.name;
        if self.data.given_up.iter().any(|deleted| deleted.starts_with(name.as_str())) {
            return;
        }
        let mut later = self.data.stored.iter().skip_while(|(other, _)| other != id).skip(1);
        let has_successor = later.any(|(_, other)| other.origin.volume_uid == label.origin.volume_uid);
        if BACKUPS.contains(&name.as_str()) || !has_successor {
            self.violate(Check::LastBackupKept, format_args!("{id} of backup/{name} is removed"));
        }
        self.count("", Milestone::BackupPruned);
    }
}
