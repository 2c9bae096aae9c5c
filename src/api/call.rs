//! Calls to a driver's controller service: their arguments, their replies and how they fail.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    AllocationId, CsiAccessMode, DiskId, Method, MountFlags, Name, SecretData, Size, SnapshotId, Span, StorageNodeId,
    Strings, Topology, VolumeMode, is_default, limits, shown_by_name,
};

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
    #[serde(default, skip_serializing_if = "is_default")]
    pub mutable_parameters: Strings,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from_snapshot: Option<SnapshotId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from_disk: Option<DiskId>,
    /// Sent as both the requisite and the preferred topologies.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requisite: Vec<Topology>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    CreateVolume(Creation),
    ValidateVolume {
        disk: DiskId,
        shape: Shape,
        context: Strings,
        parameters: Strings,
    },
    DeleteVolume {
        disk: DiskId,
    },
    Attach {
        disk: DiskId,
        storage_node: StorageNodeId,
        shape: Shape,
        read_only: bool,
        context: Strings,
    },
    Detach {
        disk: DiskId,
        storage_node: StorageNodeId,
    },
    Grow {
        disk: DiskId,
        capacity: Size,
        shape: Shape,
    },
    Modify {
        disk: DiskId,
        parameters: Strings,
    },
    CreateSnapshot {
        name: String,
        disk: DiskId,
        parameters: Strings,
    },
    /// ListSnapshots for one id. A snapshot that is not listed is a `NotFound` failure.
    FindSnapshot {
        snapshot: SnapshotId,
    },
    DeleteSnapshot {
        snapshot: SnapshotId,
    },
    /// One page of ListVolumes.
    ListPublished {
        token: String,
    },
    /// GetCapacity. An empty `place` asks about the whole storage.
    FreeSpace {
        place: Topology,
        parameters: Strings,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    /// For calls that return nothing. A ValidateVolume that is not confirmed is an `InvalidArgument` failure.
    Done,
    /// `capacity` is absent where the plugin does not know it. `has_source` says whether the reply named the disk's
    /// source.
    Volume {
        disk: DiskId,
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
        snapshot: SnapshotId,
        size: Option<Size>,
        ready: bool,
    },
    /// Each disk with the storage nodes that it is attached to. `next` is empty on the last page.
    Published {
        disks: Vec<(DiskId, Vec<StorageNodeId>)>,
        next: String,
    },
    /// `largest` is the largest disk that could be made, where the driver says.
    FreeSpace {
        free: Size,
        largest: Option<Size>,
    },
}

impl Reply {
    /// Refuses an id that is too long to be stored, or adopted later.
    pub fn within_limits(self) -> Result<Self, CallError> {
        let length = match &self {
            Self::Volume { disk, .. } => disk.len(),
            Self::Snapshot { snapshot, .. } => snapshot.len(),
            Self::Done
            | Self::Attached { .. }
            | Self::Grown { .. }
            | Self::Published { .. }
            | Self::FreeSpace { .. } => return Ok(self),
        };
        let limit = limits::EXTERNAL_ID_BYTES;
        if length > limit {
            return Err(CallError::unusable(&format!("its id has {length} bytes, and the limit is {limit}")));
        }
        Ok(self)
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
            Self::Modify { .. } => Method::ControllerModifyVolume,
            Self::CreateSnapshot { .. } => Method::CreateSnapshot,
            Self::FindSnapshot { .. } => Method::ListSnapshots,
            Self::DeleteSnapshot { .. } => Method::DeleteSnapshot,
            Self::ListPublished { .. } => Method::ListVolumes,
            Self::FreeSpace { .. } => Method::GetCapacity,
        }
    }

    /// Whether the request checks that a disk or snapshot that a user has named exists.
    pub fn is_adoption(&self) -> bool {
        matches!(self, Self::ValidateVolume { .. } | Self::FindSnapshot { .. })
    }

    /// Whether it has mutable parameters, which may be sent only to a driver that offers to modify disks.
    pub fn modifies(&self) -> bool {
        match self {
            Self::CreateVolume(creation) => !creation.mutable_parameters.is_empty(),
            other => matches!(other, Self::Modify { .. }),
        }
    }

    /// The existing disk that the call is about. At most one call is in flight for each disk.
    pub fn disk(&self) -> Option<&DiskId> {
        match self {
            Self::ValidateVolume { disk, .. }
            | Self::DeleteVolume { disk }
            | Self::Attach { disk, .. }
            | Self::Detach { disk, .. }
            | Self::Grow { disk, .. }
            | Self::Modify { disk, .. }
            | Self::CreateSnapshot { disk, .. } => Some(disk),
            Self::CreateVolume(_)
            | Self::FindSnapshot { .. }
            | Self::DeleteSnapshot { .. }
            | Self::ListPublished { .. }
            | Self::FreeSpace { .. } => None,
        }
    }
}

/// A request with all that the agent needs to make it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ControllerCall {
    pub instance: AllocationId,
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

impl Code {
    /// Whether the code says that the storage is busy, away or closed to the caller, and so says nothing of the request.
    pub fn is_about_access(self) -> bool {
        use Code::{Aborted, Cancelled, DeadlineExceeded, PermissionDenied, Unauthenticated, Unavailable};
        matches!(self, Aborted | Cancelled | DeadlineExceeded | Unavailable | PermissionDenied | Unauthenticated)
    }
}

/// How a call to a plugin failed. The messages are bounded, and hold no secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum CallError {
    /// The call never reached the plugin.
    #[error("not sent: {0}")]
    NotSent(String),
    /// The call timed out or its connection broke, so it may still land.
    #[error("no answer: {0}")]
    NoAnswer(String),
    /// The plugin answered with an error. The call may have taken effect all the same.
    #[error("{0}: {1}")]
    Answered(Code, String),
}

impl CallError {
    /// The error for an OK reply that Berth cannot use. The call has probably taken effect.
    pub fn unusable(why: &str) -> Self {
        Self::Answered(Code::Internal, format!("the plugin's reply cannot be used: {why}"))
    }

    pub fn code(&self) -> Option<Code> {
        match self {
            Self::Answered(code, _) => Some(*code),
            Self::NotSent(_) | Self::NoAnswer(_) => None,
        }
    }

    /// Whether it is pointless to repeat the request unchanged.
    pub fn is_refusal(&self) -> bool {
        use Code::{AlreadyExists, InvalidArgument, OutOfRange, Unimplemented};
        matches!(self, Self::Answered(InvalidArgument | AlreadyExists | OutOfRange | Unimplemented, _))
    }
}

/// How long after it was sent an unanswered call may still land: its timeout, plus a short grace.
pub fn landing_window(timeout: Span) -> Duration {
    timeout.0 + timeout.0.min(Duration::from_secs(5))
}
