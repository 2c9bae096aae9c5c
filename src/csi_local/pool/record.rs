//! What the pool remembers about each volume and snapshot.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Kind;

pub trait Record: Serialize + DeserializeOwned {
    const KIND: Kind;
}

/// How the data is kept. It never changes, whoever opens the pool later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Backing {
    Folder,
    /// An image with a file system, which spans `formatted` bytes and so may lag behind a grown volume.
    Ext4 {
        formatted: u64,
    },
    /// An image handed out as a block device.
    Raw,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Volume {
    pub name: String,
    pub capacity: u64,
    pub backing: Backing,
    /// Whether the image has blocks for all of its capacity.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allocated: bool,
    /// The id of the snapshot or volume that this one began as a copy of.
    pub source: Option<String>,
    /// The attachments, by node name.
    pub attachments: BTreeMap<String, Attachment>,
}

impl Record for Volume {
    const KIND: Kind = Kind::Volume;
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    /// Whether the attachment was made in a multi-node access mode, and so allows other such attachments.
    pub shared: bool,
    pub staged: Option<PathBuf>,
    /// The boot in which it was last staged.
    #[serde(default)]
    pub boot: String,
    pub targets: BTreeMap<PathBuf, Target>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Target {
    pub read_only: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    pub name: String,
    pub volume: String,
    pub capacity: u64,
    pub backing: Backing,
    /// Whether its volume was allocated in full. The snapshot itself never is.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allocated: bool,
    pub taken: SystemTime,
}

impl Record for Snapshot {
    const KIND: Kind = Kind::Snapshot;
}
