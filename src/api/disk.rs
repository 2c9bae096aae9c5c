//! The life of the disk behind a Volume.

use super::{Creation, DiskId, Method, Reclaim, Topology, Volume};

/// How far a Volume's disk has come. A disk is created or adopted, and later deleted or left behind:
///
/// ```text
/// Absent ──► Creating ──► Present or NotACopy ──► Deleting ──► Deleted
///    └──── adopted ─────► Present
/// ```
///
/// The only way back is from `Creating` to `Absent`: when an answer proves that no attempt made anything, or when a
/// failed creation is given up with a warning (see `correction.rs`).
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DiskState<'a> {
    Absent,
    /// CreateVolume has been tried with these arguments, so a disk may exist whose id Berth does not know.
    Creating(&'a Creation),
    Present(&'a DiskId),
    /// The driver created the disk without confirming `spec.source`. The disk may be empty, so it is never mounted.
    NotACopy(&'a DiskId),
    /// DeleteVolume has been tried, so the disk may be gone.
    Deleting(&'a DiskId),
    /// The driver has confirmed DeleteVolume.
    Deleted,
}

impl<'a> DiskState<'a> {
    pub fn id(self) -> Option<&'a DiskId> {
        match self {
            Self::Present(id) | Self::NotACopy(id) | Self::Deleting(id) => Some(id),
            Self::Absent | Self::Creating(_) | Self::Deleted => None,
        }
    }

    pub fn may_exist(self) -> bool {
        !matches!(self, Self::Absent | Self::Deleted)
    }
}

impl Volume {
    /// Derives the state from the stored status. No other function should interpret those fields.
    pub fn disk_state(&self) -> DiskState<'_> {
        let status = &self.status;
        let has_tried_to_delete = status.call.last.is_of(Method::DeleteVolume);
        match (&status.external_id, &status.creation) {
            (Some(id), _) if has_tried_to_delete => DiskState::Deleting(id),
            (Some(id), _) if status.not_a_copy => DiskState::NotACopy(id),
            (Some(id), _) => DiskState::Present(id),
            (None, Some(creation)) => DiskState::Creating(creation),
            (None, None) if has_tried_to_delete => DiskState::Deleted,
            (None, None) => DiskState::Absent,
        }
    }

    /// Whether the Volume has created or adopted a disk, and still has it.
    pub fn has_disk(&self) -> bool {
        self.disk_state().id().is_some()
    }

    /// The disk that the Volume has, or asks to adopt.
    pub fn disk(&self) -> Option<&DiskId> {
        self.disk_state().id().or(self.spec.external_id.as_ref())
    }

    /// Whether a call to the driver is owed if the record is deleted.
    pub fn owes_deletion(&self) -> bool {
        match self.disk_state() {
            DiskState::Absent | DiskState::Deleted => false,
            DiskState::Creating(_) => true,
            DiskState::Present(_) | DiskState::NotACopy(_) | DiskState::Deleting(_) => {
                self.spec.reclaim == Reclaim::Delete
            }
        }
    }

    pub fn can_be_copied(&self) -> bool {
        matches!(self.disk_state(), DiskState::Present(_)) && !self.is_unrestored()
    }

    /// From where the disk can be reached, or may be made.
    pub fn topology(&self) -> &[Topology] {
        match self.disk_state() {
            DiskState::Present(_) | DiskState::NotACopy(_) | DiskState::Deleting(_) => &self.status.topology,
            DiskState::Creating(creation) if !creation.requisite.is_empty() => &creation.requisite,
            DiskState::Absent | DiskState::Creating(_) | DiskState::Deleted => &self.spec.topology,
        }
    }
}
