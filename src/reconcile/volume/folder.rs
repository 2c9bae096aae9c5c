//! Disks that are folders named by their parameters, as with NFS and SMB. Two Volumes can then have different ids and
//! the same data, and deleting one disk deletes both.

use std::path::PathBuf;

use super::conventions::{sent_parameters, setting, sub_dir, unfilled};
use super::deletion::reader_of;
use crate::api::{Reason, Reclaim, SHARED_FOLDER_ANNOTATION, Strings, Volume, Wait};
use crate::reconcile::Cost;
use crate::reconcile::draft::Draft;
use crate::view::View;

/// The settings that say on which share the folder is: `server` and `share` for NFS, and `source` for SMB.
const SHARE_KEYS: [&str; 3] = ["server", "share", "source"];

/// The settings that locate the volume's folder. The context that the driver returned is preferred to the parameters,
/// since its placeholders are filled in.
fn settings(volume: &Volume) -> Strings {
    match &volume.status.creation {
        Some(creation) => creation.parameters.clone(),
        None if setting(&volume.status.context, "subDir").is_some() => volume.status.context.clone().into_inner(),
        None => sent_parameters(volume),
    }
}

/// The share and the folder as one path, if the volume has or may have a disk in a folder that its user named.
pub fn folder_of(volume: &Volume) -> Option<PathBuf> {
    if !volume.disk_state().may_exist() {
        return None;
    }
    let settings = settings(volume);
    let folder = sub_dir(&settings)?;
    let parts = SHARE_KEYS.iter().filter_map(|key| setting(&settings, key)).chain([folder.as_str()]);
    Some(parts.flat_map(|part| part.split('/')).collect())
}

/// The other Volumes whose folder is the same, or lies within or around this one's. Two plugins can reach one share.
fn sharers<'a>(view: &'a View, volume: &Volume) -> Vec<&'a Volume> {
    let Some(own) = folder_of(volume) else { return Vec::new() };
    let overlaps = |theirs: PathBuf| theirs.starts_with(&own) || own.starts_with(&theirs);
    let others = view.volumes.iter().map(AsRef::as_ref).filter(|other| other.uid() != volume.uid());
    others.filter(|other| folder_of(other).is_some_and(overlaps)).collect()
}

/// Succeeds if deleting the volume's disk can take no other volume's data with it.
pub fn check_unshared(draft: &mut Draft, volume: &Volume) -> Result<(), Wait> {
    let held = |cause: String| {
        let message = format!("deletion waits: {cause}, and deleting the disk would delete the whole folder");
        Wait::new(Reason::SharedFolder, message)
    };
    if let Some(other) = volume.metadata.annotations.get(SHARED_FOLDER_ANNOTATION) {
        return Err(held(format!("its folder also holds the retained data of volume {other}")));
    }
    if let Some(placeholder) = unfilled(&settings(volume)) {
        return Err(held(format!("{placeholder} was never filled in, so every volume made so has the same folder")));
    }
    let view = draft.view;
    for other in sharers(view, volume) {
        let is_given_up = other.is_deleting() && other.spec.reclaim == Reclaim::Delete;
        let is_being_copied = other.disk_state().id().is_some_and(|disk| reader_of(view, other, disk).is_some());
        if !is_given_up || is_being_copied || !view.attachments_of_volume(&other.key()).is_empty() {
            return Err(held(format!("volume {} is in the same folder", other.key())).on(other.reference()));
        }
        if draft.has_room(Cost::GUARD) {
            draft.rest_on(other);
        }
    }
    Ok(())
}

/// Annotates the Volumes that share the folder of one that is removed with its disk kept, so that deleting them does
/// not destroy the kept data. Succeeds once all are annotated.
pub fn mark_sharers(draft: &mut Draft, volume: &Volume) -> Result<(), Wait> {
    for other in sharers(draft.view, volume) {
        if other.metadata.annotations.contains_key(SHARED_FOLDER_ANNOTATION) {
            continue;
        }
        let mut marked = other.clone();
        marked.metadata.annotations.insert(SHARED_FOLDER_ANNOTATION.into(), volume.key().to_string());
        if !draft.try_write(marked) {
            let message = "deletion waits: the volumes in the same folder are being marked";
            draft.wake_at(draft.now);
            return Err(Wait::new(Reason::StillNeeded, message));
        }
    }
    Ok(())
}
