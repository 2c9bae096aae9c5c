//! Records about the cluster itself: its tokens and its epoch.

use super::{Name, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::shown_by_name;

/// A bearer token. Deleting the record revokes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct TokenSpec {
    pub role: Role,
    /// The SHA-256 of the token, in hex. The token itself is stored nowhere.
    pub hash: String,
    /// The one namespace that the token is for. Without it, the token is for the whole cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<Name>,
    /// When the token stops working.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Role {
    Admin,
    /// Runs containers with volumes in one namespace.
    Editor,
    ReadOnly,
    /// Lets an agent join, and nothing else.
    Join,
    /// Lets a controller join, which gives it everything that the store holds.
    Controller,
}

shown_by_name!(Role);

/// Written when the records go into another store. A cluster without such a record is in epoch 0.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EpochSpec {
    /// The number of the epoch. It is higher than any that an agent has seen.
    pub number: u64,
    /// The restored records may be out of date. Nothing is granted, detached or deleted until the nodes have reported.
    pub recovering: bool,
}

impl EpochSpec {
    pub const NAME: &str = "current";
}

/// Says which of two leaders is the later. An agent refuses a term that is older than the newest it has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Term {
    pub epoch: u64,
    pub leadership: u64,
}
