//! Workers: the allocations that copy, back up and restore data. The leader gives each an assignment, and the worker
//! stores its report in its own Allocation.

use serde::{Deserialize, Serialize};

use super::{
    Allocation, AllocationId, BackupOrigin, Keep, Key, Name, Size, Timestamp, Uid, VolumeMode, Wait, is_default,
};

/// The name of a worker's one task.
pub const WORKER_TASK: &str = "worker";
/// The environment variable that holds a worker's [`Work`].
pub const WORK_VARIABLE: &str = "BERTH_WORK";
/// Where a worker that is a process finds its volume, within its working folder.
pub const WORKER_MOUNT: &str = "volume";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Work {
    pub assignment: Assignment,
    /// The path of its volume, as the worker sees it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    #[serde(default)]
    pub mode: VolumeMode,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub borrowed: Option<Borrowed>,
}

/// A worker that has no claim of its own, and uses the mount of an allocation on the same node. CSI lets most volumes be
/// published only once. The node stops the worker when that allocation stops, and only then unpublishes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Borrowed {
    pub volume: Name,
    pub plugin: Name,
    pub from: AllocationId,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Assignment {
    /// Serve the volume to the receiver of the same Transfer. Unless `is_live`, nobody else can write to the volume.
    Send {
        transfer: Uid,
        is_live: bool,
    },
    /// Make the volume equal to the sender's.
    Receive {
        transfer: Uid,
    },
    BackUp(Box<Upload>),
    Restore {
        repository: RepositoryAccess,
        id: Name,
    },
    Upkeep(Box<Upkeep>),
    /// Keep the volume mounted for as long as `berth cp` or `berth exec` uses it.
    Visit,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RepositoryAccess {
    pub name: Name,
    /// Marks the locks that this cluster takes.
    pub uid: Uid,
    pub url: String,
    /// The environment variables that come from the Secret.
    pub secrets: Vec<String>,
}

impl RepositoryAccess {
    /// The host name under which this cluster's workers lock the repository.
    pub fn lock_host(&self) -> String {
        format!("berth-{}", self.uid)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Upload {
    pub repository: RepositoryAccess,
    pub label: BackupLabel,
    /// The volume's previous backup, whose unchanged files need not be read again.
    pub parent: Option<Name>,
    /// Files may vanish while they are read.
    pub is_live: bool,
    /// An earlier worker may have finished the upload without saying so.
    pub is_repeat: bool,
}

/// What the repository keeps beside a backup's files, so that another cluster can make its record again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackupLabel {
    pub backup: Key,
    pub uid: Uid,
    pub volume: Name,
    pub taken_at: Timestamp,
    pub origin: BackupOrigin,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub consistent: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Upkeep {
    pub repository: RepositoryAccess,
    pub may_initialise: bool,
    pub is_read_only: bool,
    /// No other worker of this cluster can be using the repository, so each of its locks is stale.
    pub is_alone: bool,
    /// The snapshots to remove.
    pub forget: Vec<Name>,
    /// Remove the data that no snapshot needs, even if there is none to forget.
    pub prunes: bool,
    pub saves_records: bool,
    pub records_kept: Option<Keep>,
    /// List the backups whose ids come after this.
    pub list_after: Option<Name>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct WorkReport {
    /// What the worker is doing, for people.
    #[serde(skip_serializing_if = "is_default")]
    pub progress: String,
    /// A receiver lacks only what has changed in the last moments.
    #[serde(skip_serializing_if = "is_default")]
    pub caught_up: bool,
    /// The worker has ended, with success unless there is a `failure`. Such a report is final.
    #[serde(skip_serializing_if = "is_default")]
    pub is_final: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<Wait>,
    /// The backup that was made, even if it is incomplete, or those that were listed, in the order of their ids.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub backups: Vec<StoredBackup>,
    /// The listing goes on after the last of `backups`.
    #[serde(skip_serializing_if = "is_default")]
    pub has_more: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredBackup {
    pub id: Name,
    pub label: BackupLabel,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size: Option<Size>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub added: Option<Size>,
}

impl Assignment {
    /// Tells apart the workers of one record.
    pub fn role(&self) -> WorkerRole {
        match self {
            Self::Send { .. } => WorkerRole::Send,
            Self::Receive { .. } => WorkerRole::Receive,
            Self::BackUp(_) => WorkerRole::Upload,
            Self::Restore { .. } => WorkerRole::Restore,
            Self::Upkeep(_) => WorkerRole::Upkeep,
            Self::Visit => WorkerRole::Visit,
        }
    }

    pub fn repository(&self) -> Option<&RepositoryAccess> {
        match self {
            Self::BackUp(upload) => Some(&upload.repository),
            Self::Restore { repository, .. } => Some(repository),
            Self::Upkeep(upkeep) => Some(&upkeep.repository),
            Self::Send { .. } | Self::Receive { .. } | Self::Visit => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkerRole {
    Send,
    Receive,
    Upload,
    Restore,
    Upkeep,
    Visit,
}

impl std::fmt::Display for WorkerRole {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl Allocation {
    /// What it is to do, if it is a worker.
    pub fn assignment(&self) -> Option<&Assignment> {
        self.spec.work.as_ref().map(|work| &work.assignment)
    }

    pub fn is_worker(&self) -> bool {
        self.spec.work.is_some()
    }

    pub fn has_role(&self, role: WorkerRole) -> bool {
        self.assignment().is_some_and(|assignment| assignment.role() == role)
    }
}
