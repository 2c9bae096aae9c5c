//! Volume: a disk of a plugin.

use std::sync::LazyLock;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    AccessMode, Attempts, BackupMethod, BackupSchedule, Blank, Conditions, Creation, Deadline, DiskId, Key, Kind,
    MountFlags, Name, OwnerReference, Shared, Size, Strings, Timer, Timestamp, Topology, Turn, Volume, VolumeDefaults,
    is_default, shown_by_name,
};

/// A disk, which Berth creates or adopts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct VolumeSpec {
    /// The Plugin that provides it.
    pub plugin: Name,
    /// Adopt this disk. Without it, Berth creates one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub external_id: Option<DiskId>,
    /// Raise it to grow the volume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity: Option<Size>,
    /// Who may use the volume at once. The default admits one allocation at a time.
    #[serde(default)]
    pub access_mode: AccessMode,
    /// `Block` hands tasks the raw device.
    #[serde(default)]
    pub mode: VolumeMode,
    /// `Delete` removes the disk with the record.
    #[serde(default)]
    pub reclaim: Reclaim,
    /// `Apply`, the default, creates the disk at once. `FirstUse` waits until an allocation that mounts it is placed,
    /// and creates it within reach of that node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub create_on: Option<CreateOn>,
    /// The Secret sent with calls to the plugin: `name`, or `namespace/name`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<Name>,
    /// The Secret sent with the calls that mount and grow the volume on a node, in place of `secret`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_secret: Option<Name>,
    /// What the new disk is a copy of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<VolumeSource>,
    /// Take snapshots on a schedule.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshots: Option<Box<SnapshotSchedule>>,
    /// Take backups on a schedule.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backups: Option<Box<BackupSchedule>>,
    /// The file system, such as `ext4`. The default is the plugin's choice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fs_type: Option<Name>,
    /// Options for mounting the file system. A change takes effect at the next mount.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mount_flags: MountFlags,
    /// Passed to the plugin when it creates the disk.
    #[serde(default, skip_serializing_if = "is_default")]
    pub parameters: Strings,
    /// Settings of the disk that may be changed while it is in use, such as its IOPS, if the plugin has any. A key that
    /// is removed keeps its last value in the storage.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mutable_parameters: Strings,
    /// CSI's volume context, for an adopted disk. A later change, such as a server's new address, is laid over
    /// `status.context` and takes effect at the next mount.
    #[serde(default, skip_serializing_if = "is_default")]
    pub context: Strings,
    /// Where the disk is, or may be made: a list of alternatives such as `{zone: a}`.
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "one_or_several")]
    pub topology: Vec<Topology>,
    /// `uid:gid`, given to the volume's root folder when it is mounted. Never recursive.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<Name>,
}

impl VolumeSpec {
    /// Whether snapshots are taken on a schedule, to keep or for backups.
    pub fn schedules_snapshots(&self) -> bool {
        self.snapshots.is_some() || self.backups.as_ref().is_some_and(|it| it.method == BackupMethod::Snapshot)
    }
}

impl Blank for VolumeSpec {
    fn blank() -> &'static Self {
        static BLANK: LazyLock<VolumeSpec> = LazyLock::new(VolumeSpec::default);
        &BLANK
    }
}

fn one_or_several<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<Topology>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected topology segments such as {zone: a}, or a list of them")]
    enum Written {
        One(Topology),
        Several(Vec<Topology>),
    }
    Ok(match Written::deserialize(deserializer)? {
        Written::One(segments) => vec![segments],
        Written::Several(alternatives) => alternatives,
    })
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum VolumeMode {
    #[default]
    Filesystem,
    Block,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Reclaim {
    #[default]
    Retain,
    Delete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum CreateOn {
    Apply,
    FirstUse,
}

shown_by_name!(VolumeMode, Reclaim, CreateOn);

/// One of these, in the same namespace. A snapshot or a volume must be of the same plugin.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct VolumeSource {
    /// Restore this Snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<Name>,
    /// Clone this Volume.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume: Option<Name>,
    /// Restore this Backup.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backup: Option<Name>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SnapshotSchedule {
    /// Five cron fields, such as `0 2 * * *`, or six with seconds first.
    pub cron: String,
    /// An IANA name such as `Europe/Berlin`. The default is UTC.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_zone: Option<String>,
    /// How many ready snapshots to keep; at least 1. An old one is deleted only once a newer one is ready.
    pub keep: u32,
    /// Passed to the plugin for each snapshot.
    #[serde(default, skip_serializing_if = "is_default")]
    pub parameters: Strings,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct VolumeStatus {
    pub observed_generation: u64,
    /// The disk's id, once it is created or adopted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub external_id: Option<DiskId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity: Option<Size>,
    /// What the plugin returned, and is sent back with each attach and mount.
    #[serde(skip_serializing_if = "is_default")]
    pub context: Shared<Strings>,
    /// The entries of `context` that a change to `spec.context` has replaced. They return if it is undone.
    #[serde(skip_serializing_if = "is_default")]
    pub replaced_context: Shared<Strings>,
    /// The `mutableParameters` that the plugin has confirmed.
    #[serde(skip_serializing_if = "is_default")]
    pub mutable_parameters: Shared<Strings>,
    /// From where the disk can be reached; none means anywhere.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub topology: Shared<Vec<Topology>>,
    /// The Plugin's `volumeDefaults` when the disk was created or adopted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub defaults: Option<Box<VolumeDefaults>>,
    /// A creation that may have taken effect. It is repeated exactly until the plugin answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub creation: Option<Box<Creation>>,
    /// Where the storage has refused to make the disk. Other places are tried first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub refused_in: Shared<Vec<Topology>>,
    /// The disks that attempts which were given up may have left in the storage.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub may_remain: Shared<Vec<String>>,
    /// How many failed creations have been given up for a correction. The disk is asked for under a new name after each.
    #[serde(skip_serializing_if = "is_default")]
    pub corrections: u32,
    /// The disk has this size, and its file system has yet to be grown to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub growing_to: Option<Size>,
    /// The nodes that have an Attachment. Long lists here are cut short.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<Name>,
    /// The allocations that the volume is granted to.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allocations: Vec<Name>,
    /// How full the volume is. It is updated only when it has changed noticeably.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    /// Nodes from which a detach that got no answer may still land.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub late_detaches: Shared<Vec<LateDetach>>,
    /// The plugin made the disk without confirming `spec.source`. It may be empty, so it is never mounted.
    #[serde(skip_serializing_if = "is_default")]
    pub not_a_copy: bool,
    /// The disk was made with the volume's names among its parameters, so the driver could fill in placeholders.
    #[serde(skip_serializing_if = "is_default")]
    pub names_sent: bool,
    /// When the snapshot schedule next takes one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_snapshot_time: Option<Timestamp>,
    /// When the newest scheduled snapshot that is ready was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_snapshot_time: Option<Timestamp>,
    /// How many scheduled times have gone by while the newest snapshot was not ready.
    #[serde(skip_serializing_if = "is_default")]
    pub skipped_snapshots: u32,
    /// Present until the disk holds the data of `spec.source.backup`: the cluster's epoch when that was first asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restore_epoch: Option<u64>,
    /// The Transfer that is giving the volume another disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transfer: Option<Box<Turn>>,
    /// The disk comes from a Transfer, so the spec's `externalId`, `source` and `topology` describe an earlier one.
    #[serde(skip_serializing_if = "is_default")]
    pub transferred: bool,
    /// The nodes on which a Transfer has stopped the volume's users. They may return there even if it is cordoned.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stopped_on: Shared<Vec<Name>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backups: Option<Box<BackupTimes>>,
    #[serde(flatten)]
    pub call: Attempts,
    pub conditions: Conditions,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct BackupTimes {
    /// The moment that the newest good Backup is from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_good: Option<Timestamp>,
    /// When a Backup was last restored and found whole.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_verified: Option<Timestamp>,
    /// When the schedule first asked for a backup, or will.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_due: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_verification: Option<Timestamp>,
    /// How many scheduled times have gone by while the newest Backup was still being taken.
    #[serde(skip_serializing_if = "is_default")]
    pub skipped: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Usage {
    pub used_bytes: u64,
    pub total_bytes: u64,
    pub used_inodes: u64,
    pub total_inodes: u64,
}

impl Usage {
    /// Whether these can be the figures of a disk of that size, and not those of the storage that it shares with others.
    /// The shipped alerts draw the same line.
    pub fn is_of_disk_sized(&self, capacity: Size) -> bool {
        self.total_bytes / 2 <= capacity.bytes()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LateDetach {
    pub node: Name,
    pub until: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timer: Option<Timer>,
}

impl LateDetach {
    pub fn new(node: Name, window: Deadline) -> Self {
        Self { node, until: window.at, timer: window.timer }
    }

    pub fn window(&self) -> Deadline {
        Deadline { at: self.until, timer: self.timer }
    }
}

impl Volume {
    fn defaults(&self) -> Option<&VolumeDefaults> {
        self.status.defaults.as_deref()
    }

    pub fn secret(&self) -> Option<Key> {
        Some(self.key().resolve(self.spec.secret.as_ref().or_else(|| self.defaults()?.secret.as_ref())?))
    }

    /// The Secret for a node's calls, where that is not [`Self::secret`].
    pub fn node_secret(&self) -> Option<Key> {
        let default = || self.defaults().filter(|_| self.spec.secret.is_none())?.node_secret.as_ref();
        Some(self.key().resolve(self.spec.node_secret.as_ref().or_else(default)?))
    }

    pub fn fs_type(&self) -> Option<Name> {
        self.spec.fs_type.clone().or_else(|| self.defaults()?.fs_type.clone())
    }

    pub fn parameters(&self) -> Strings {
        let defaults = self.defaults().into_iter().flat_map(|defaults| defaults.parameters.clone());
        defaults.chain(self.spec.parameters.clone()).collect()
    }

    /// Whether the data of `spec.source.backup` has yet to be put on the disk.
    pub fn is_unrestored(&self) -> bool {
        self.status.restore_epoch.is_some()
    }

    /// Whether a Transfer holds back the volume's users.
    pub fn is_closed(&self) -> bool {
        self.status.transfer.as_ref().is_some_and(|turn| turn.closed)
    }

    /// The Transfer or Backup for which the volume was made, and with which it goes.
    pub fn scratch_owner(&self) -> Option<&OwnerReference> {
        self.metadata.owner_references.iter().find(|owner| matches!(owner.kind, Kind::Transfer | Kind::Backup))
    }

    pub fn last_good_backup(&self) -> Option<Timestamp> {
        self.status.backups.as_ref()?.last_good
    }

    /// The source that the disk is to be copied from, while the Volume still waits for its disk.
    pub fn awaited_source(&self) -> Option<&VolumeSource> {
        self.spec.source.as_ref().filter(|_| self.disk().is_none() && !self.is_deleting())
    }
}
