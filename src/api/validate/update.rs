//! What may change once a record is stored.

use super::{Faults, FieldError, Verdict};
use crate::api::{
    Attempts, BackupPhase, ConditionType, LastCall, Method, Object, Size, Snapshot, SnapshotSpec, TransferPhase,
    Volume, VolumeSpec, VolumeTemplate, overlap,
};

/// Checks a change from `old`, whose status says what already exists in the storage. It does not repeat [`validate`].
pub fn validate_update(old: &Object, new: &Object) -> Result<(), Vec<FieldError>> {
    let mut faults = Faults::default();
    match (old, new) {
        (Object::Job(old), Object::Job(new)) => faults.unless(
            old.spec.r#type == new.spec.r#type,
            "spec.type",
            format_args!("cannot be changed from {}; delete the job and apply it again", old.spec.r#type),
        ),
        (Object::Volume(old), Object::Volume(new)) if may_have_disk(old) && !old.can_give_up_creation() => {
            volume(&mut faults, old, &new.spec)
        }
        (Object::Snapshot(old), Object::Snapshot(new)) if may_be_taken(old) && !old.can_give_up_creation() => {
            snapshot(&mut faults, old, &new.spec)
        }
        (Object::Transfer(old), Object::Transfer(new)) if old.status.phase != TransferPhase::Pending => {
            faults.unless(
                old.spec == new.spec,
                "spec",
                "cannot be changed once it has begun; delete it and make another",
            );
        }
        (Object::Backup(old), Object::Backup(new)) if old.status.phase != BackupPhase::Pending => {
            let fields = [
                ("volume", old.spec.volume != new.spec.volume),
                ("repository", old.spec.repository != new.spec.repository),
            ];
            let method = ("method", old.is_being_taken() && old.spec.method != new.spec.method);
            for field in changed(fields).chain(changed([method])) {
                faults.add(format_args!("spec.{field}"), "cannot be changed once the backup has begun");
            }
        }
        (Object::Token(old), Object::Token(new)) => {
            faults.unless(old.spec == new.spec, "spec", "cannot be changed; revoke the token and make another");
        }
        _ => {}
    }
    faults.finish()
}

/// Checks a change to a job's template number `index` against a Volume that was made from it. Fields that only affect
/// the location and the source of future disks may change.
pub fn validate_template_update(
    index: usize,
    old: &VolumeTemplate,
    new: &VolumeTemplate,
    made: &Volume,
) -> Result<(), Vec<FieldError>> {
    let mut faults = Faults::default();
    // A creation that has failed is given up once no attempt is under way, so the change need not wait for that moment.
    let is_failing = !made.has_disk() && made.status.call.error_of(Method::CreateVolume).is_some();
    if !old.ephemeral && may_have_disk(made) && !is_failing {
        let at = format!("spec.volumeTemplates[{index}].spec");
        // A template may always be brought in line with its volume.
        let differing: Vec<_> = fixed_changes(&made.spec, &new.spec).collect();
        for field in fixed_changes(&old.spec, &new.spec).filter(|field| differing.contains(field)) {
            faults
                .add(format_args!("{at}.{field}"), format_args!("cannot be changed: {} has a disk", made.reference()));
        }
        if old.spec.context != new.spec.context && made.spec.context != new.spec.context {
            let message = format_args!("cannot be changed in a template; change it in {}", made.reference());
            faults.add(format_args!("{at}.context"), message);
        }
        if new.spec.capacity < old.spec.capacity && new.spec.capacity < made.spec.capacity {
            faults.check(format_args!("{at}.capacity"), lowered(made, new.spec.capacity));
        }
    }
    faults.finish()
}

/// Until a disk may exist, a mistake can be corrected freely.
fn may_have_disk(volume: &Volume) -> bool {
    volume.disk_state().may_exist() || volume.status.call.window.is_some()
}

/// A Snapshot's origin is stored before the first call, and is cleared once that call is known to have made nothing.
fn may_be_taken(snapshot: &Snapshot) -> bool {
    snapshot.status.external_id.is_some() || snapshot.status.origin.is_some()
}

/// Whether a growth is under way that the driver has not failed.
fn is_growing(call: &Attempts) -> bool {
    let grow = Method::ControllerExpandVolume;
    call.last == LastCall::Unconfirmed(grow) && call.error_of(grow).is_none()
}

fn changed<const N: usize>(fields: [(&'static str, bool); N]) -> impl Iterator<Item = &'static str> {
    fields.into_iter().filter(|(_, differs)| *differs).map(|(field, _)| field)
}

/// The changed fields, among those that are fixed once there is a disk. The pattern names every field, so that adding
/// one fails to compile until someone decides whether it may change.
fn fixed_changes(old: &VolumeSpec, new: &VolumeSpec) -> impl Iterator<Item = &'static str> + use<> {
    let VolumeSpec {
        plugin,
        access_mode,
        mode,
        fs_type,
        parameters,
        // These have rules of their own, in `volume`.
        external_id: _,
        source: _,
        topology: _,
        capacity: _,
        // These may change at any time.
        reclaim: _,
        create_on: _,
        secret: _,
        node_secret: _,
        mutable_parameters: _,
        context: _,
        snapshots: _,
        backups: _,
        mount_flags: _,
        owner: _,
    } = new;
    changed([
        ("plugin", old.plugin != *plugin),
        ("accessMode", old.access_mode != *access_mode),
        ("mode", old.mode != *mode),
        ("fsType", old.fs_type != *fs_type),
        ("parameters", old.parameters != *parameters),
    ])
}

fn volume(faults: &mut Faults, volume: &Volume, new: &VolumeSpec) {
    let old = &volume.spec;
    // Writing down the id of the disk that Berth made turns the manifest into one that adopts it.
    let pins_disk = new.external_id.is_some() && new.external_id == volume.status.external_id;
    // A disk that was made in the wrong place can be accepted there.
    let accepts_place = volume.has_disk()
        && !overlap(&old.topology, &volume.status.topology)
        && overlap(&new.topology, &volume.status.topology);
    // What described the disk from before a Transfer may be dropped, or brought up to date.
    let is_outdated = volume.status.transferred;
    let accepts_place = accepts_place || is_outdated && overlap(&new.topology, &volume.status.topology);
    let corrects_backup = volume.is_unrestored() && new.source.as_ref().is_some_and(|source| source.backup.is_some());
    let drops_source = new.source.is_none() && !volume.is_unrestored() && (pins_disk || is_outdated);
    let origin = changed([
        ("externalId", old.external_id != new.external_id && !pins_disk && !(is_outdated && new.external_id.is_none())),
        ("source", old.source != new.source && !drops_source && !corrects_backup),
        ("topology", old.topology != new.topology && !accepts_place),
    ]);
    let message = match volume.status.external_id {
        Some(_) => "cannot be changed once the volume has a disk",
        None => "cannot be changed while a call that may make the disk is unanswered; try again once it has failed",
    };
    for field in fixed_changes(old, new).chain(origin) {
        faults.add(format_args!("spec.{field}"), message);
    }
    if new.capacity < old.capacity {
        faults.check("spec.capacity", lowered(volume, new.capacity));
    }
}

/// Checks a lowered capacity. A request to grow can be withdrawn once it is held up or has failed. The disk may have
/// grown all the same, which does no harm, since the capacity is the least that the disk must have.
pub fn lowered(volume: &Volume, capacity: Option<Size>) -> Verdict {
    let status = &volume.status;
    let name = volume.reference();
    let Some(capacity) = capacity else { return Err(format!("cannot be unset once {name} has a disk")) };
    let is_held_up = status.call.last.is_refused() || status.conditions.get(ConditionType::Resized).is_some();
    let can_take_back = is_held_up && !is_growing(&status.call);
    // Where only the node grows volumes, `growingTo` is what was asked of it, and not yet the disk's size.
    let grown_to = status.growing_to.filter(|_| status.call.last.is_of(Method::ControllerExpandVolume));
    let real = status.capacity.max(grown_to).filter(|_| can_take_back);
    match real.or(volume.spec.capacity) {
        Some(least) if capacity < least => Err(format!("{name} cannot shrink from {least} to {capacity}")),
        _ => Ok(()),
    }
}

fn snapshot(faults: &mut Faults, snapshot: &Snapshot, new: &SnapshotSpec) {
    let old = &snapshot.spec;
    let fields = changed([
        ("volume", old.volume != new.volume),
        ("plugin", old.plugin != new.plugin),
        ("externalId", old.external_id != new.external_id),
        ("parameters", old.parameters != new.parameters),
    ]);
    for field in fields {
        faults.add(format_args!("spec.{field}"), "cannot be changed once the snapshot may have been taken");
    }
}
