//! Taking back the deletion of a Volume while it waits.
//!
//! The intent to delete a disk is stored in its Volume before the call is made, and this write is guarded by the
//! Volume's revision. So either the deletion is taken back, or the disk is deleted, and never both.

use crate::api::{DiskState, FINALIZER, FieldError, Object, UNDELETE_ANNOTATION, Volume};
use crate::reconcile;
use crate::view::View;

/// Acts on [`UNDELETE_ANNOTATION`], and removes it so that it cannot undo a later deletion.
pub fn apply(view: &View, new: &mut Object) -> Result<(), FieldError> {
    let Some(value) = new.metadata().annotations.get(UNDELETE_ANNOTATION) else { return Ok(()) };
    let refuse = |why: &str| FieldError::new(format_args!("metadata.annotations.{UNDELETE_ANNOTATION}"), why);
    if value != "true" {
        return Err(refuse("must be \"true\""));
    }
    let Object::Volume(volume) = &*new else { return Err(refuse("only the deletion of a volume can be taken back")) };
    if volume.is_deleting() {
        check(view, volume).map_err(refuse)?;
    }
    let metadata = new.metadata_mut();
    metadata.annotations.remove(UNDELETE_ANNOTATION);
    metadata.deletion_timestamp = None;
    Ok(())
}

fn check(view: &View, volume: &Volume) -> Result<(), &'static str> {
    let metadata = &volume.metadata;
    let is_attached = !view.attachments_of_volume(&volume.key()).is_empty();
    if !metadata.finalizers.iter().any(|finalizer| finalizer == FINALIZER) || metadata.is_abandoned() {
        Err("it is too late, as Berth has already let go of the disk")
    } else if matches!(volume.disk_state(), DiskState::Deleting(_) | DiskState::Deleted) {
        Err(
            "it is too late, as the plugin has been asked to delete the disk; if the disk is still there, set reclaim to \
             Retain and adopt it",
        )
    } else if !metadata.owner_references.is_empty() {
        Err("the volume goes with its owner; remove metadata.ownerReferences to keep it")
    } else if !is_attached && reconcile::folder_of(volume).is_some() {
        // A folder is kept for a volume that is being deleted only while that volume is attached.
        Err("its folder may have been deleted with another volume's; set reclaim to Retain and adopt the disk")
    } else {
        Ok(())
    }
}
