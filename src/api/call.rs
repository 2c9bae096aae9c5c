//! Calls to a plugin's controller service, and the stored trace that each leaves.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::*;

/// CSI's volume capability, less the mount flags, which are looked up at call time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Shape {
    pub access_mode: CsiAccessMode,
    pub mode: VolumeMode,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fs_type: Option<Name>,
}

/// The arguments of CreateVolume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Creation {
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity: Option<Size>,
    pub shape: Shape,
    #[serde(default, skip_serializing_if = "is_default")]
    pub parameters: Strings,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from_snapshot: Option<Name>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from_disk: Option<Name>,
    /// Sent as both the requisite and the preferred topologies.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requisite: Vec<Topology>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    CreateVolume(Creation),
    ValidateVolume {
        disk: Name,
        shape: Shape,
        context: Strings,
        parameters: Strings,
    },
    DeleteVolume {
        disk: Name,
    },
    Attach {
        disk: Name,
        storage_node: Name,
        shape: Shape,
        read_only: bool,
        context: Strings,
    },
    Detach {
        disk: Name,
        storage_node: Name,
    },
    Grow {
        disk: Name,
        capacity: Size,
        shape: Shape,
    },
    CreateSnapshot {
        name: String,
        disk: Name,
        parameters: Strings,
    },
    /// ListSnapshots for one id. A snapshot that is not listed is a `NotFound` failure.
    FindSnapshot {
        snapshot: Name,
    },
    DeleteSnapshot {
        snapshot: Name,
    },
    /// One page of ListVolumes.
    ListPublished {
        token: String,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    /// For calls that return nothing. A ValidateVolume that is not confirmed is an `InvalidArgument` failure.
    Done,
    /// `capacity` is absent where the plugin does not know it. `has_source` says that it echoed a content source.
    Volume {
        disk: Name,
        capacity: Option<Size>,
        context: Strings,
        topology: Vec<Topology>,
        has_source: bool,
    },
    Attached {
        publish_context: Strings,
    },
    Grown {
        capacity: Size,
        node_must_grow: bool,
    },
    Snapshot {
        snapshot: Name,
        size: Option<Size>,
        ready: bool,
    },
    /// Each disk with the storage nodes that it is attached to. `next` is empty on the last page.
    Published {
        disks: Vec<(Name, Vec<Name>)>,
        next: String,
    },
}

impl Reply {
    /// Refuses an id that is too long to be stored, or adopted later.
    pub fn within_limits(self) -> Result<Self, CallError> {
        match &self {
            Self::Volume { disk: id, .. } | Self::Snapshot { snapshot: id, .. }
                if id.len() > limits::EXTERNAL_ID_BYTES =>
            {
                let (length, limit) = (id.len(), limits::EXTERNAL_ID_BYTES);
                Err(CallError::unusable(&format!("its id has {length} bytes, and the limit is {limit}")))
            }
            _ => Ok(self),
        }
    }
}

impl Request {
    pub fn method(&self) -> Method {
        match self {
            Self::CreateVolume(_) => Method::CreateVolume,
            Self::ValidateVolume { .. } => Method::ValidateVolumeCapabilities,
            Self::DeleteVolume { .. } => Method::DeleteVolume,
            Self::Attach { .. } => Method::ControllerPublishVolume,
            Self::Detach { .. } => Method::ControllerUnpublishVolume,
            Self::Grow { .. } => Method::ControllerExpandVolume,
            Self::CreateSnapshot { .. } => Method::CreateSnapshot,
            Self::FindSnapshot { .. } => Method::ListSnapshots,
            Self::DeleteSnapshot { .. } => Method::DeleteSnapshot,
            Self::ListPublished { .. } => Method::ListVolumes,
        }
    }

    /// The existing disk that the call is about. At most one call is in flight for each.
    pub fn disk(&self) -> Option<&Name> {
        match self {
            Self::ValidateVolume { disk, .. }
            | Self::DeleteVolume { disk }
            | Self::Attach { disk, .. }
            | Self::Detach { disk, .. }
            | Self::Grow { disk, .. }
            | Self::CreateSnapshot { disk, .. } => Some(disk),
            _ => None,
        }
    }
}

/// A request with all that the agent needs to make it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ControllerCall {
    /// The plugin's Allocation.
    pub instance: Uid,
    pub request: Request,
    pub secret: SecretData,
    pub mount_flags: MountFlags,
    /// Counted from when the agent receives the call, and put on the wire.
    pub timeout: Span,
}

/// gRPC's status codes, other than OK.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Code {
    Cancelled,
    Unknown,
    InvalidArgument,
    DeadlineExceeded,
    NotFound,
    AlreadyExists,
    PermissionDenied,
    ResourceExhausted,
    FailedPrecondition,
    Aborted,
    OutOfRange,
    Unimplemented,
    Internal,
    Unavailable,
    DataLoss,
    Unauthenticated,
}

shown_by_name!(Code);

/// How a call to a plugin failed. The messages are bounded, and hold no secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum CallError {
    /// It never reached the plugin.
    #[error("not sent: {0}")]
    NotSent(String),
    /// It timed out or its connection broke, so it may still land.
    #[error("no answer: {0}")]
    NoAnswer(String),
    /// The plugin answered with an error. The call may have taken effect all the same.
    #[error("{0}: {1}")]
    Answered(Code, String),
}

impl CallError {
    /// The plugin said OK, so the call has probably taken effect.
    pub fn unusable(why: &str) -> Self {
        Self::Answered(Code::Internal, format!("the plugin's reply cannot be used: {why}"))
    }

    /// Repeating the request unchanged is pointless.
    pub fn is_refusal(&self) -> bool {
        use Code::{AlreadyExists, InvalidArgument, OutOfRange, Unimplemented};
        matches!(self, Self::Answered(InvalidArgument | AlreadyExists | OutOfRange | Unimplemented, _))
    }
}

/// How long after it was sent a call with no answer is taken to be able to land: its deadline, and a grace.
pub fn landing_window(timeout: Span) -> Duration {
    timeout.0 + timeout.0.min(Duration::from_secs(5))
}

/// The calls made so far for one step. It is stored before each, so that a crash forgets none.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Attempts {
    /// The CSI call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<Method>,
    /// How often it has been made without success.
    #[serde(skip_serializing_if = "is_default")]
    pub attempts: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_error: Option<String>,
    /// The plugin refused the request as it stands.
    #[serde(skip_serializing_if = "is_default")]
    pub refused: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_timer: Option<Timer>,
    /// A digest of what the last attempt rested on. When that changes, the back-off ends.
    #[serde(skip_serializing_if = "is_default")]
    pub inputs: Name,
    /// An attempt has had no answer, and may land until then.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub may_land_until: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub landing_timer: Option<Timer>,
}

impl Attempts {
    /// The end of the back-off.
    pub fn retry(&self) -> Option<Deadline> {
        // A back-off without a timer is over: trying early does no harm.
        Some(Deadline { at: self.retry_at?, timer: Some(self.retry_timer?) })
    }

    pub fn set_retry(&mut self, retry: Deadline) {
        self.retry_at = Some(retry.at);
        self.retry_timer = retry.timer;
    }

    /// The end of the time in which an attempt may still land.
    pub fn window(&self) -> Option<Deadline> {
        Some(Deadline { at: self.may_land_until?, timer: self.landing_timer })
    }

    pub fn set_window(&mut self, window: Option<Deadline>) {
        self.may_land_until = window.map(|window| window.at);
        self.landing_timer = window.and_then(|window| window.timer);
    }
}
