//! The tags of restic's snapshots, from which a new cluster makes its Backups again.

use std::fmt::Display;
use std::str::FromStr;

use serde::Deserialize;

use crate::api::{BackupLabel, BackupOrigin, Key, Name, Size, StoredBackup, VolumeMode};

/// restic keeps nothing of the folder that it is run in, and a database may insist on its owner and mode.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Root {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
    /// restic refuses a snapshot of nothing, so this one holds a stand-in file.
    pub is_empty: bool,
}

/// One entry of `restic snapshots --json`.
#[derive(Deserialize)]
pub struct Listed {
    pub id: Name,
    #[serde(default)]
    tags: Option<Vec<String>>,
    /// Kept since restic 0.17.
    summary: Option<Summary>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Summary {
    pub snapshot_id: Name,
    pub total_bytes_processed: u64,
    pub data_added: u64,
    pub files_new: u64,
}

pub fn tag(name: &str, value: impl Display) -> String {
    format!("berth.{name}={value}")
}

pub fn tags(label: &BackupLabel, root: Option<Root>) -> Vec<String> {
    let BackupOrigin { volume_uid, mode, capacity } = &label.origin;
    let always = [
        tag("namespace", &label.backup.namespace),
        tag("volume", &label.volume),
        tag("backup", &label.backup.name),
        tag("uid", label.uid),
        tag("taken", label.taken_at),
        tag("volume-uid", volume_uid),
        tag("mode", mode),
    ];
    let sometimes = [
        capacity.map(|capacity| tag("capacity", capacity)),
        label.consistent.map(|consistent| tag("consistent", consistent)),
        root.map(|root| tag("root", format_args!("{}:{}:{:o}", root.uid, root.gid, root.mode))),
        root.filter(|root| root.is_empty).map(|_| tag("empty", true)),
    ];
    always.into_iter().chain(sometimes.into_iter().flatten()).collect()
}

impl Listed {
    fn get<T: FromStr>(&self, name: &str) -> Option<T> {
        let prefix = tag(name, "");
        self.tags.iter().flatten().find_map(|tag| tag.strip_prefix(&prefix))?.parse().ok()
    }

    /// Gives nothing for a snapshot that is not of a volume.
    pub fn backup(&self) -> Option<StoredBackup> {
        let mode = if self.get::<String>("mode")? == VolumeMode::Block.to_string() {
            VolumeMode::Block
        } else {
            VolumeMode::Filesystem
        };
        let label = BackupLabel {
            backup: Key::new(self.get::<Name>("namespace")?, self.get::<Name>("backup")?),
            uid: self.get("uid")?,
            volume: self.get("volume")?,
            taken_at: self.get("taken")?,
            origin: BackupOrigin { volume_uid: self.get("volume-uid")?, mode, capacity: self.get("capacity") },
            consistent: self.get("consistent"),
        };
        Some(stored(self.id.clone(), label, self.summary.as_ref()))
    }

    pub fn root(&self) -> Option<Root> {
        let root: String = self.get("root")?;
        let [uid, gid, mode] = root.split(':').collect::<Vec<_>>().try_into().ok()?;
        let is_empty = self.get("empty").unwrap_or(false);
        Some(Root {
            uid: uid.parse().ok()?,
            gid: gid.parse().ok()?,
            mode: u32::from_str_radix(mode, 8).ok()?,
            is_empty,
        })
    }
}

pub fn stored(id: Name, label: BackupLabel, summary: Option<&Summary>) -> StoredBackup {
    let size = summary.map(|summary| Size::from_bytes(summary.total_bytes_processed));
    StoredBackup { id, label, size, added: summary.map(|summary| Size::from_bytes(summary.data_added)) }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::{Timestamp, Uid};

    /// Repositories hold these tags, so they must be read by every later release.
    const STORED: [&str; 10] = [
        "berth.namespace=shop",
        "berth.volume=db-data-0",
        "berth.backup=nightly",
        "berth.uid=00000000-0000-4000-8000-000000000001",
        "berth.taken=2027-01-05T03:00:02Z",
        "berth.volume-uid=00000000-0000-4000-8000-000000000002",
        "berth.mode=Filesystem",
        "berth.capacity=20Gi",
        "berth.consistent=true",
        "berth.root=999:998:2750",
    ];

    #[test]
    fn a_backup_is_made_again_from_its_tags() {
        let origin = BackupOrigin {
            volume_uid: Uid::from_random(2),
            mode: VolumeMode::Filesystem,
            capacity: "20Gi".parse().ok(),
        };
        let label = BackupLabel {
            backup: Key::new("shop", "nightly"),
            uid: Uid::from_random(1),
            volume: "db-data-0".into(),
            taken_at: Timestamp::from_str("2027-01-05T03:00:02Z").unwrap(),
            origin,
            consistent: Some(true),
        };
        let root = Root { uid: 999, gid: 998, mode: 0o2750, is_empty: false };
        assert_eq!(tags(&label, Some(root)), STORED);
        let listed: Listed = serde_json::from_value(json!({"id": "4f2a", "tags": STORED})).unwrap();
        assert_eq!((listed.backup().unwrap().label, listed.root()), (label, Some(root)));
        let foreign: Listed = serde_json::from_value(json!({"id": "4f2a", "tags": null})).unwrap();
        assert!(foreign.backup().is_none());
    }
}
