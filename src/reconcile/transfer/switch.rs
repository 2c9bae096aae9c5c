//! Swapping the disks of a Volume and of its Transfer's target. This is the only place that gives a Volume another disk.

use crate::api::{
    Attachment, AttachmentPhase, Conditions, DiskState, PREVIOUS_DISK_ANNOTATION, Reason, SHARED_FOLDER_ANNOTATION,
    Transfer, Volume, VolumeSpec, VolumeStatus, Wait,
};
use crate::reconcile::cause::waiting_on;
use crate::reconcile::draft::{Draft, Topic};
use crate::reconcile::liveness::is_off;
use crate::reconcile::scratch;
use crate::reconcile::volume::attachment_key;

/// Succeeds if the volume is on no node, and no call about its disk can still land.
pub fn await_rest(draft: &mut Draft, volume: &Volume) -> Result<(), Wait> {
    match draft.view.attachments_of_volume(&volume.key()).first() {
        Some(attachment) => Err(coming_off(draft, attachment)),
        None => await_calls(draft, volume),
    }
}

fn coming_off(draft: &Draft, attachment: &Attachment) -> Wait {
    waiting_on(draft, attachment, Reason::Working, &format!("is coming off node {}", attachment.spec.node))
}

fn await_calls(draft: &Draft, volume: &Volume) -> Result<(), Wait> {
    if volume.status.call.window.is_some() || matches!(volume.disk_state(), DiskState::Creating(_)) {
        return Err(waiting_on(draft, volume, Reason::Settling, "has a call under way"));
    }
    Ok(())
}

/// Whether the Attachment can be undone only by a plugin on its own node, which is off. It then follows the old disk to
/// the Volume that keeps it, and is undone when the node returns.
fn is_stranded(draft: &Draft, attachment: &Attachment) -> bool {
    attachment.status.phase == AttachmentPhase::Detaching
        && attachment.status.conditions.reason() == Some(Reason::NoController)
        && attachment.status.call.window.is_none()
        && draft.view.node(&attachment.spec.node).is_some_and(|node| is_off(draft.facts, node))
}

/// Succeeds if nothing stands in the way of swapping the two disks.
pub fn await_both(draft: &mut Draft, volume: &Volume, target: &Volume) -> Result<(), Wait> {
    await_rest(draft, target)?;
    await_calls(draft, volume)?;
    let mut attachments = draft.view.attachments_of_volume(&volume.key()).iter();
    attachments
        .find(|attachment| !is_stranded(draft, attachment))
        .map_or(Ok(()), |attachment| Err(coming_off(draft, attachment)))
}

/// Gives `volume` the disk of `target`, and a new Volume the old disk.
///
/// **Guarantee.** All of it is one transaction. No task has either disk, unless on a node that is off, and the old disk
/// stays until a user deletes its Volume.
///
/// **Assumptions.**
///
/// - The caller has proof that `target` holds what was asked for, and `volume` has been closed ever since.
/// - Every grant rewrites its Volume, so one that was planned before this step cannot land after it.
pub fn switch(draft: &mut Draft, transfer: &mut Transfer, volume: &Volume, target: &Volume) -> Result<(), Wait> {
    await_both(draft, volume, target)?;
    let attachments = draft.view.attachments_of_volume(&volume.key());
    let mut message =
        format!("{} has given it disk {}", transfer.reference(), target.disk().cloned().unwrap_or_default());
    if volume.has_disk() {
        let previous = keeper_of_old_disk(draft, transfer, volume)?;
        for attachment in attachments {
            hand_over(draft, attachment, &previous);
        }
        message += &format!(", and {} keeps the old one", previous.reference());
        transfer.status.previous = Some(previous.name().clone());
        draft.write(previous);
    }
    draft.write(with_disk_of(volume, target, transfer));
    let mut emptied = target.clone();
    emptied.metadata.deletion_timestamp = Some(draft.now);
    emptied.metadata.finalizers.clear();
    draft.write(emptied);

    transfer.status.target = None;
    transfer.status.switched_at = Some(draft.now);
    draft.note(volume, "Switched", message);
    Ok(())
}

fn keeper_of_old_disk(draft: &mut Draft, transfer: &Transfer, volume: &Volume) -> Result<Volume, Wait> {
    let key = scratch::key(transfer, volume.name(), "before");
    if let Some(other) = draft.view.volumes.get(&key) {
        return Err(waiting_on(draft, other, Reason::VolumeNameTaken, "is in the way"));
    }
    let spec = VolumeSpec {
        external_id: volume.disk().cloned(),
        capacity: volume.status.capacity,
        create_on: None,
        source: None,
        snapshots: None,
        backups: None,
        topology: volume.status.topology.to_vec(),
        mutable_parameters: volume.status.mutable_parameters.clone().into_inner(),
        ..VolumeSpec::clone(&volume.spec)
    };
    let mut previous = draft.make(&key, spec);
    previous.metadata.annotations.insert(PREVIOUS_DISK_ANNOTATION.into(), volume.name().to_string());
    // It marks a disk that must not be deleted.
    let shared = volume.metadata.annotations.get_key_value(SHARED_FOLDER_ANNOTATION);
    previous.metadata.annotations.extend(shared.map(|(key, value)| (key.clone(), value.clone())));
    previous.status = VolumeStatus {
        observed_generation: 0,
        transfer: None,
        stopped_on: Default::default(),
        backups: None,
        conditions: Conditions::default(),
        ..volume.status.clone()
    };
    Ok(previous)
}

/// The node knows the Attachment by its uid, which stays.
fn hand_over(draft: &mut Draft, attachment: &Attachment, previous: &Volume) {
    let mut moved = attachment.clone();
    moved.metadata.name = attachment_key(&previous.key(), &attachment.spec.node).name;
    moved.metadata.resource_version = 0;
    moved.spec.volume = previous.name().clone();
    moved.spec.volume_uid = previous.uid();
    draft.write(moved);

    let mut gone = attachment.clone();
    gone.metadata.deletion_timestamp = Some(draft.now);
    gone.metadata.finalizers.clear();
    draft.write(gone);
    if let Some(node) = draft.view.node(&attachment.spec.node) {
        draft.rest_on(node);
        draft.watch(Topic::Record(node.reference()));
    }
}

/// The spec changes only where the Transfer has asked for something else, so that a manifest still applies.
fn with_disk_of(volume: &Volume, target: &Volume, transfer: &Transfer) -> Volume {
    let mut switched = volume.clone();
    let spec = &mut *switched.spec;
    if spec.plugin != target.spec.plugin {
        let VolumeSpec { access_mode, reclaim, create_on, source, snapshots, backups, owner, capacity, .. } =
            spec.clone();
        let topology = Vec::new();
        *spec = VolumeSpec {
            access_mode,
            reclaim,
            create_on,
            source,
            snapshots,
            backups,
            owner,
            capacity,
            topology,
            ..VolumeSpec::clone(&target.spec)
        };
    }
    spec.parameters = target.spec.parameters.clone();
    if transfer.spec.to.capacity.is_some() {
        spec.capacity = spec.capacity.min(transfer.spec.to.capacity);
    }
    switched.metadata.generation += u64::from(switched.spec != volume.spec);
    switched.metadata.annotations.remove(SHARED_FOLDER_ANNOTATION);

    let old = &volume.status;
    switched.status = VolumeStatus {
        observed_generation: old.observed_generation,
        transferred: true,
        stopped_on: old.stopped_on.clone(),
        next_snapshot_time: old.next_snapshot_time,
        last_snapshot_time: old.last_snapshot_time,
        skipped_snapshots: old.skipped_snapshots,
        backups: old.backups.clone(),
        conditions: old.conditions.clone(),
        ..target.status.clone()
    };
    switched
}
