//! The calls that an agent makes to a driver's node service, and how they end.

use super::entry::{MountPoint, VolumeEntry};
use crate::api::{
    AllocationId, AttachmentId, CallError, CsiMethod, DiskId, MountFlags, Name, NodeMethod, SecretData, Shape, Size,
    Span, Strings, Timestamp, Usage,
};

/// One call about an attachment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MountStep {
    Stage,
    Publish(AllocationId),
    Unpublish(AllocationId),
    Unstage,
    /// Grows the volume through this allocation's mount.
    Grow(AllocationId, Size),
    Measure(AllocationId),
}

impl MountStep {
    pub fn method(self) -> NodeMethod {
        match self {
            Self::Stage => NodeMethod::NodeStageVolume,
            Self::Publish(_) => NodeMethod::NodePublishVolume,
            Self::Unpublish(_) => NodeMethod::NodeUnpublishVolume,
            Self::Unstage => NodeMethod::NodeUnstageVolume,
            Self::Grow(..) => NodeMethod::NodeExpandVolume,
            Self::Measure(_) => NodeMethod::NodeGetVolumeStats,
        }
    }

    pub(super) fn is_undo(self) -> bool {
        self.method().is_undo()
    }

    pub(super) fn point(self, entry: &mut VolumeEntry) -> Option<&mut MountPoint> {
        match self {
            Self::Stage | Self::Unstage => Some(&mut entry.stage),
            Self::Publish(allocation) | Self::Unpublish(allocation) => {
                Some(entry.targets.entry(allocation).or_default())
            }
            Self::Grow(..) | Self::Measure(_) => None,
        }
    }
}

/// A step with all that is needed to take it.
#[derive(Clone, Debug, PartialEq)]
pub struct VolumeCall {
    pub attachment: AttachmentId,
    pub step: MountStep,
    /// The plugin instance that takes the call.
    pub instance: AllocationId,
    pub timeout: Span,
    /// The call's landing window in the journal is counted from this time.
    pub planned_at: Timestamp,
    pub plugin: Name,
    pub disk: DiskId,
    pub shape: Shape,
    pub has_stage: bool,
    /// Staging left a visible mount, link or device, so that must still be there before a publish.
    pub is_stage_visible: bool,
    pub read_only: bool,
    /// A path with nothing mounted shows that there is nothing to undo there.
    pub can_see_undo: bool,
    /// The driver gives the volume to the owner's group by itself.
    pub applies_group: bool,
    pub owner: Option<Name>,
    pub mount_flags: MountFlags,
    pub secret: SecretData,
    pub context: Strings,
    pub publish_context: Strings,
}

/// What a successful step has found.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Findings {
    pub usage: Option<Usage>,
    /// The driver's message, if it calls the volume abnormal.
    pub abnormal: Option<String>,
    /// A stage or publish has left a mount, link or device at its path.
    pub is_visible: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CallFailure {
    Plugin {
        error: CallError,
        may_land_until: Timestamp,
    },
    /// The agent's own part of the step has failed: a folder, an owner, the journal.
    Host(String),
    /// The publish was not tried, because the staging mount has gone and the task would be given an empty folder.
    StageLost,
}

impl std::fmt::Display for CallFailure {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Plugin { error, .. } => error.fmt(f),
            Self::Host(error) => f.write_str(error),
            Self::StageLost => f.write_str("it had lost its staging mount, and is staged again"),
        }
    }
}
