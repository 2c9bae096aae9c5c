//! Snapshot: a copy of a volume at one moment.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Attempts, Conditions, DiskId, Key, Method, Name, PauseShare, Reclaim, Size, Snapshot, SnapshotId, Strings,
    Topology, is_default,
};
use crate::api::SnapshotDefaults;

/// A copy of a Volume at one moment. It outlives the Volume.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct SnapshotSpec {
    /// The Volume to copy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume: Option<Name>,
    /// With `externalId`: adopt a snapshot of this plugin.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plugin: Option<Name>,
    /// The snapshot to adopt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub external_id: Option<SnapshotId>,
    /// Passed to the plugin.
    #[serde(skip_serializing_if = "is_default")]
    pub parameters: Strings,
    /// `Delete` removes the snapshot from the storage with the record.
    pub reclaim: Reclaim,
    /// `name` or `namespace/name`. The default is that of the Plugin's `snapshotDefaults`, or else the Volume's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<Name>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct SnapshotStatus {
    pub observed_generation: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub external_id: Option<SnapshotId>,
    /// The least capacity that a Volume restored from it needs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<Size>,
    pub ready_to_use: bool,
    /// What Berth needs to know of the Volume. It is kept here because the Volume may be deleted first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<SnapshotOrigin>,
    /// An attempt that was given up may have left a snapshot in the storage.
    #[serde(skip_serializing_if = "is_default")]
    pub may_remain: bool,
    /// Whether the tasks that have `quiesce` were paused when it was taken. Absent if no such task was running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub consistent: Option<bool>,
    /// The pauses that it takes part in, until it is known whether they have held.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pauses: Vec<PauseShare>,
    #[serde(flatten)]
    pub call: Attempts,
    pub conditions: Conditions,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotOrigin {
    pub plugin: Name,
    /// The disk that was copied; unknown for an adopted snapshot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk: Option<DiskId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<Key>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub topology: Vec<Topology>,
    /// The snapshot is on a node's own storage, so it can be reached only within `topology`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub local: bool,
    /// The size of the disk that was copied.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity: Option<Size>,
    /// The Plugin's `snapshotDefaults` when the snapshot was first asked for.
    #[serde(default, skip_serializing_if = "is_default")]
    pub defaults: SnapshotDefaults,
}

impl Snapshot {
    /// Whether the snapshot is ready, and no call to delete it has been made.
    pub fn can_be_copied(&self) -> bool {
        self.status.ready_to_use && !self.has_tried_to_delete()
    }

    /// The name under which the snapshot is asked for.
    pub fn name_in_storage(&self) -> String {
        format!("berth-{}", self.uid())
    }

    /// The least capacity of a Volume that is restored from it. Some drivers report the size of the packed data, or
    /// none, so the size of the copied disk counts too.
    pub fn least_capacity(&self) -> Option<Size> {
        self.status.size.max(self.status.origin.as_ref().and_then(|origin| origin.capacity))
    }

    pub fn has_tried_to_delete(&self) -> bool {
        self.status.call.last.is_of(Method::DeleteSnapshot)
    }

    pub fn plugin(&self) -> Option<&Name> {
        self.status.origin.as_ref().map(|origin| &origin.plugin).or(self.spec.plugin.as_ref())
    }

    pub fn secret(&self) -> Option<Key> {
        let own = self.spec.secret.as_ref().map(|secret| self.key().resolve(secret));
        own.or_else(|| self.status.origin.as_ref()?.secret.clone())
    }
}
