//! The one table of calls about a disk or snapshot: each call's timeout, its undo, and what each error proves.
//!
//! No match on a method or a code here has a catch-all arm, so the compiler lists what a new one needs.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CallError, Code, Span, Timeouts};

/// The CSI method behind a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Method {
    CreateVolume,
    ValidateVolumeCapabilities,
    DeleteVolume,
    ControllerPublishVolume,
    ControllerUnpublishVolume,
    ControllerExpandVolume,
    CreateSnapshot,
    ListSnapshots,
    DeleteSnapshot,
    ListVolumes,
    GetCapacity,
    ControllerModifyVolume,
}

/// A call to a driver's node service. An agent makes these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeMethod {
    NodeStageVolume,
    NodeUnstageVolume,
    NodePublishVolume,
    NodeUnpublishVolume,
    NodeExpandVolume,
    NodeGetVolumeStats,
}

super::shown_by_name!(Method, NodeMethod);

/// The longest timeout of NodeGetVolumeStats and GetCapacity. Other calls may have to wait for these, and their figures
/// are not worth a long delay.
const LONGEST_MEASUREMENT: Span = Span::seconds(10);

/// What a call does to the storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect<M> {
    /// The call changes nothing.
    Reads,
    /// The call makes something. Once it has been tried, `undo` is owed.
    Makes { undo: M },
    /// The call changes a disk for good.
    Alters,
    /// The call is the undo of another call.
    Undoes,
}

/// What a failed call shows about the storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proof {
    /// The plugin never takes these arguments, so no attempt with them has done anything.
    NoAttemptActed,
    /// This attempt did nothing. An earlier one may have acted, since drivers check for room and for the source before
    /// they look for what an earlier attempt made.
    ThisAttemptDidNothing,
    /// The attempt is over, and what it asked for may exist, in whole or in part.
    MayHaveActed,
    /// The work may still be going on.
    MayStillLand,
}

/// One row of the table.
pub struct Row<M> {
    timeout: fn(&Timeouts) -> Span,
    effect: Effect<M>,
    proof: fn(Code) -> Proof,
}

/// What the table says of a call.
pub trait CsiMethod: Copy + PartialEq {
    fn row(self) -> Row<Self>;

    fn timeout(self, timeouts: &Timeouts) -> Span {
        (self.row().timeout)(timeouts)
    }

    fn effect(self) -> Effect<Self> {
        self.row().effect
    }

    fn is_undo(self) -> bool {
        self.effect() == Effect::Undoes
    }

    fn proof(self, error: &CallError) -> Proof {
        match error {
            CallError::NotSent(_) => Proof::ThisAttemptDidNothing,
            CallError::NoAnswer(_) => Proof::MayStillLand,
            CallError::Answered(code, _) => (self.row().proof)(*code),
        }
    }
}

impl CsiMethod for Method {
    fn row(self) -> Row<Self> {
        let default = |timeouts: &Timeouts| timeouts.default;
        match self {
            Self::CreateVolume => Row {
                timeout: Timeouts::of_creation,
                effect: Effect::Makes { undo: Self::DeleteVolume },
                proof: after_create,
            },
            Self::CreateSnapshot => Row {
                timeout: Timeouts::of_creation,
                effect: Effect::Makes { undo: Self::DeleteSnapshot },
                proof: after_create,
            },
            Self::DeleteVolume | Self::DeleteSnapshot => {
                Row { timeout: default, effect: Effect::Undoes, proof: after_delete }
            }
            Self::ControllerPublishVolume => Row {
                timeout: |timeouts| timeouts.attach,
                effect: Effect::Makes { undo: Self::ControllerUnpublishVolume },
                proof: after_change,
            },
            Self::ControllerUnpublishVolume => {
                Row { timeout: |timeouts| timeouts.detach, effect: Effect::Undoes, proof: after_change }
            }
            Self::GetCapacity => Row {
                timeout: |timeouts| timeouts.default.min(LONGEST_MEASUREMENT),
                effect: Effect::Reads,
                proof: |_| Proof::NoAttemptActed,
            },
            Self::ControllerExpandVolume | Self::ControllerModifyVolume => {
                Row { timeout: default, effect: Effect::Alters, proof: after_change }
            }
            Self::ValidateVolumeCapabilities | Self::ListSnapshots | Self::ListVolumes => {
                Row { timeout: default, effect: Effect::Reads, proof: |_| Proof::NoAttemptActed }
            }
        }
    }
}

impl CsiMethod for NodeMethod {
    fn row(self) -> Row<Self> {
        let default = |timeouts: &Timeouts| timeouts.default;
        match self {
            Self::NodeStageVolume => Row {
                timeout: default,
                effect: Effect::Makes { undo: Self::NodeUnstageVolume },
                proof: after_node_call,
            },
            Self::NodePublishVolume => Row {
                timeout: default,
                effect: Effect::Makes { undo: Self::NodeUnpublishVolume },
                proof: after_node_call,
            },
            Self::NodeUnstageVolume | Self::NodeUnpublishVolume => {
                Row { timeout: default, effect: Effect::Undoes, proof: after_node_call }
            }
            Self::NodeExpandVolume => Row { timeout: default, effect: Effect::Alters, proof: after_node_call },
            Self::NodeGetVolumeStats => Row {
                timeout: |timeouts| timeouts.default.min(LONGEST_MEASUREMENT),
                effect: Effect::Reads,
                proof: |_| Proof::NoAttemptActed,
            },
        }
    }
}

/// What an error from CreateVolume or CreateSnapshot proves. The requested name holds the record's uid, so a disk or
/// snapshot that already has that name is the record's own.
fn after_create(code: Code) -> Proof {
    match code {
        Code::InvalidArgument | Code::OutOfRange => Proof::NoAttemptActed,
        Code::NotFound
        | Code::ResourceExhausted
        | Code::FailedPrecondition
        | Code::Unimplemented
        | Code::PermissionDenied
        | Code::Unauthenticated => Proof::ThisAttemptDidNothing,
        Code::AlreadyExists | Code::Unknown | Code::Internal | Code::Unavailable | Code::DataLoss => {
            Proof::MayHaveActed
        }
        Code::Aborted | Code::Cancelled | Code::DeadlineExceeded => Proof::MayStillLand,
    }
}

/// What an error from DeleteVolume or DeleteSnapshot proves. A driver answers OK if the disk or snapshot is already
/// gone, so no error proves that it is gone, not even NOT_FOUND. UNAVAILABLE may come from a proxy in front of the
/// storage, and a late delete destroys data, so that code counts as no answer.
fn after_delete(code: Code) -> Proof {
    match code {
        Code::InvalidArgument
        | Code::FailedPrecondition
        | Code::Unimplemented
        | Code::PermissionDenied
        | Code::Unauthenticated => Proof::ThisAttemptDidNothing,
        Code::NotFound
        | Code::AlreadyExists
        | Code::OutOfRange
        | Code::ResourceExhausted
        | Code::Unknown
        | Code::Internal
        | Code::DataLoss => Proof::MayHaveActed,
        Code::Aborted | Code::Cancelled | Code::DeadlineExceeded | Code::Unavailable => Proof::MayStillLand,
    }
}

/// What an error from an attach, a detach or a change to a disk proves. Drivers can fail these half way with any code, so
/// no code is taken to mean that nothing happened. ABORTED says that another call on the disk is still running.
fn after_change(code: Code) -> Proof {
    match code {
        Code::InvalidArgument
        | Code::OutOfRange
        | Code::NotFound
        | Code::AlreadyExists
        | Code::ResourceExhausted
        | Code::FailedPrecondition
        | Code::Unimplemented
        | Code::PermissionDenied
        | Code::Unauthenticated
        | Code::Unknown
        | Code::Internal
        | Code::Unavailable
        | Code::DataLoss => Proof::MayHaveActed,
        Code::Aborted | Code::Cancelled | Code::DeadlineExceeded => Proof::MayStillLand,
    }
}

/// What an error from a mount, an unmount or the growth of a file system proves. These too can fail half way with any
/// code. A driver that is busy or overloaded may have left a mount command running.
fn after_node_call(code: Code) -> Proof {
    match code {
        Code::InvalidArgument
        | Code::OutOfRange
        | Code::NotFound
        | Code::AlreadyExists
        | Code::FailedPrecondition
        | Code::Unimplemented
        | Code::PermissionDenied
        | Code::Unauthenticated
        | Code::Unknown
        | Code::Internal
        | Code::DataLoss => Proof::MayHaveActed,
        Code::Aborted | Code::Cancelled | Code::DeadlineExceeded | Code::Unavailable | Code::ResourceExhausted => {
            Proof::MayStillLand
        }
    }
}
