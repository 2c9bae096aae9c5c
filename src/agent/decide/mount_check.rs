//! What the agent finds when it looks at a mount itself.

use crate::api::{AllocationId, AttachmentId, Name};

/// One allocation's mount of a volume.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub plugin: Name,
    pub attachment: AttachmentId,
    pub allocation: AllocationId,
    /// Tells the publishes of this mount apart, so that a late finding is not taken for one about a fresh mount.
    pub publish: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum MountCheck {
    Writable,
    ReadOnly,
    /// It answers with this error, which no task could get past.
    Dead(String),
    /// Nothing is mounted there any more.
    Gone,
    /// It has not answered by the deadline.
    Hung,
    /// The check shows nothing either way.
    Unknown,
}
