//! Transfer: gives a Volume another disk.

use std::fmt::{self, Display, Formatter};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Conditions, Key, Name, Size, Strings, Timestamp, Transfer, Uid, Wait, is_default, shown_by_name};

/// Gives a Volume another disk: on another node, of another plugin, or with older data. The Volume keeps its name, its
/// uid and its users. Deleting the Transfer before the switch cancels it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct TransferSpec {
    /// The Volume that gets the new disk.
    pub volume: Name,
    /// What the new disk holds. The default is what the volume holds now.
    #[serde(default, skip_serializing_if = "is_default")]
    pub from: TransferSource,
    /// Where and how the new disk is made. What is left out stays as it is.
    #[serde(default, skip_serializing_if = "is_default")]
    pub to: TransferTarget,
}

/// At most one of `backup` and `snapshot`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct TransferSource {
    /// A Backup in the same namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backup: Option<Name>,
    /// A Snapshot in the same namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<Name>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct TransferTarget {
    /// The new disk is made within reach of this Node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<Name>,
    /// The Plugin that makes it. Settings that belong to the old plugin are then dropped from the Volume.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plugin: Option<Name>,
    /// They are laid over the Volume's `parameters`.
    #[serde(skip_serializing_if = "is_default")]
    pub parameters: Strings,
    /// It may be less than the old disk has, if the files fit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity: Option<Size>,
}

/// As commands spell it: `backup/nightly`. It is empty for a move.
impl Display for TransferSource {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match (&self.backup, &self.snapshot) {
            (Some(backup), _) => write!(f, "backup/{backup}"),
            (None, Some(snapshot)) => write!(f, "snapshot/{snapshot}"),
            (None, None) => Ok(()),
        }
    }
}

/// Leaves out the parameters, which may hold passwords.
impl Display for TransferTarget {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let node = self.node.as_ref().map(|node| format!("node/{node}"));
        let plugin = self.plugin.as_ref().map(|plugin| format!("plugin/{plugin}"));
        let parts: Vec<_> = [node, plugin, self.capacity.map(|size| size.to_string())].into_iter().flatten().collect();
        f.write_str(&parts.join(","))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct TransferStatus {
    pub observed_generation: u64,
    pub phase: TransferPhase,
    /// The Volume that has the new disk until the switch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<Name>,
    /// The Volume that keeps the old disk after the switch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous: Option<Name>,
    /// The Transfers of the stopped allocations' other volumes, without which they could run nowhere.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub companions: Vec<Name>,
    /// The cluster's epoch when the new disk was asked for.
    #[serde(skip_serializing_if = "is_default")]
    pub epoch: u64,
    /// When the Volume got its new disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub switched_at: Option<Timestamp>,
    /// Why the Transfer has failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<super::Opaque>")]
    pub failure: Option<Wait>,
    pub conditions: Conditions,
}

/// The Volume's users run in `Pending`, `Copying` and `CaughtUp`, and are held back in `Finishing` and `Switching`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum TransferPhase {
    #[default]
    Pending,
    Copying,
    CaughtUp,
    Finishing,
    Switching,
    CleaningUp,
    Done,
    Failed,
}

shown_by_name!(TransferPhase);

/// On a Volume: the one Transfer whose turn it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Turn {
    pub name: Name,
    pub uid: Uid,
    /// The volume is granted to nobody but this Transfer's workers.
    #[serde(default, skip_serializing_if = "is_default")]
    pub closed: bool,
}

impl Transfer {
    pub fn volume_key(&self) -> Key {
        self.key().sibling(&self.spec.volume)
    }

    /// Whether it carries over what the volume holds now.
    pub fn is_move(&self) -> bool {
        self.spec.from == TransferSource::default()
    }

    /// Whether it may still switch.
    pub fn is_under_way(&self) -> bool {
        self.status.phase < TransferPhase::CleaningUp && !self.is_deleting()
    }
}
