//! Event: something that happened to a record. The API serves these as core `v1` Events.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Name, Ref, Timestamp, Uid, shown_by_name};

/// Events about cluster-wide records are kept in the default namespace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EventSpec {
    pub about: Ref,
    pub about_uid: Uid,
    pub r#type: EventType,
    pub reason: Name,
    pub message: String,
    /// How often it has happened since the record's `creationTimestamp`.
    pub count: u32,
    pub last_seen: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum EventType {
    Normal,
    // A type that a later release adds reads as this.
    #[serde(other)]
    Warning,
}

shown_by_name!(EventType);

/// The reason of the events that follow an image's pull.
pub const PULLING: &str = "Pulling";
/// The reason of the warning that a creation was given up, and may have left something in the storage.
pub const MAY_REMAIN: &str = "MayRemain";
