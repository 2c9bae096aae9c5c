//! Pausing a task around the snapshots of its volumes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{AllocationId, Name, Span, is_default};

/// Commands that run inside the task around each snapshot of its volumes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Quiesce {
    /// Runs first. The snapshot is taken once it has exited with 0.
    #[serde(skip_serializing_if = "is_default")]
    pub before: Vec<String>,
    /// Runs after the snapshot, or at the timeout. It also runs when `before` has failed.
    #[serde(skip_serializing_if = "is_default")]
    pub after: Vec<String>,
    /// The longest pause, from the start of `before`. The default is 30s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Span>,
}

impl Quiesce {
    pub fn timeout(&self) -> Span {
        self.timeout.unwrap_or(Span::seconds(30))
    }
}

/// The latest pause that was asked of an allocation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Pause {
    /// Counts from 1.
    pub number: u64,
    /// No Snapshot needs it any more. That is never taken back.
    #[serde(skip_serializing_if = "is_default")]
    pub released: bool,
    /// What the node has said of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub report: Option<PauseReport>,
}

/// Sent once every `before` has succeeded, and again when the pause has ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PauseReport {
    pub number: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub ended: bool,
    /// Why the tasks were not paused until the release.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
}

/// The pause of one allocation that a Snapshot takes part in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PauseShare {
    pub allocation: Name,
    pub uid: AllocationId,
    pub number: u64,
}
