//! The temporary Volumes and Snapshots of a Transfer or a Backup.

use std::sync::Arc;

use super::cause::waiting_on;
use super::draft::{Draft, Topic};
use super::halt::Halt;
use super::volume::{has_usable_disk, sub_dir};
use super::worker;
use crate::api::{
    AccessMode, Code, ConditionType, Key, Kind, Limit, Method, Name, OwnerReference, Reason, Reclaim, Record, Ref,
    Snapshot, Spec, Volume, VolumeSpec, Wait, fitted,
};

/// The key of what `owner` makes of `volume` for this purpose.
pub fn key<S: Spec>(owner: &Record<S>, volume: &Name, purpose: &str) -> Key {
    let mark: String = owner.uid().to_string().chars().take(6).collect();
    owner.key().sibling(&fitted(volume, &format!("{purpose}-{mark}")))
}

/// An empty disk like that of `volume`, which may be made anywhere, and which a worker can write to.
pub fn like(volume: &Volume) -> VolumeSpec {
    let only_reads = volume.spec.access_mode.access().writers == Limit::None;
    VolumeSpec {
        external_id: None,
        capacity: volume.spec.capacity.max(volume.status.capacity).max(volume.status.growing_to),
        access_mode: if only_reads { AccessMode::SingleNodeWriter } else { volume.spec.access_mode },
        reclaim: Reclaim::Delete,
        create_on: None,
        source: None,
        snapshots: None,
        backups: None,
        context: Default::default(),
        topology: Vec::new(),
        owner: None,
        ..VolumeSpec::clone(&volume.spec)
    }
}

/// The owner's record under `key`. If there is none, this step makes it.
pub fn ensure<'a, O: Spec, S: Spec>(
    draft: &mut Draft<'a>,
    owner: &Record<O>,
    key: &Key,
    spec: impl FnOnce(&mut Draft<'a>) -> Result<S, Halt>,
) -> Result<Arc<Record<S>>, Halt> {
    let record = Ref::new(S::KIND, key);
    draft.watch(Topic::Record(record.clone()));
    match draft.view.object(&record).as_ref().and_then(S::find_in) {
        Some(found) if !found.metadata.is_owned_by(owner.uid()) => {
            Err(Halt::refused(format!("{record} is in the way")))
        }
        Some(found) if found.is_deleting() => Err(Halt::refused(format!("its temporary {record} was deleted"))),
        Some(found) => Ok(found.clone()),
        None => {
            let spec = spec(draft)?;
            let mut made = draft.make(key, spec);
            made.metadata.owner_references = vec![OwnerReference::new(O::KIND, &owner.metadata)].into();
            // A step that was planned before the owner's deletion must not leave anything behind.
            if let Some(stored) = draft.latest(&owner.reference()) {
                draft.write(stored);
            }
            draft.write(made);
            Err(Wait::new(Reason::Working, format!("{record} is being made")).on(record).into())
        }
    }
}

/// As [`ensure`], and succeeds once the Volume has a whole disk.
pub fn volume<'a, O: Spec>(
    draft: &mut Draft<'a>,
    owner: &Record<O>,
    key: &Key,
    spec: impl FnOnce(&mut Draft<'a>) -> Result<VolumeSpec, Halt>,
) -> Result<&'a Volume, Halt> {
    let view = draft.view;
    let made = ensure(draft, owner, key, |draft| spec(draft).and_then(|spec| check_own_folder(draft, spec)))?;
    let is_misplaced = made.status.conditions.reason() == Some(Reason::WrongPlace);
    if let Some(volume) = view.volumes.get(key).filter(|it| has_usable_disk(view, it) && !is_misplaced) {
        return Ok(volume);
    }
    let call = &made.status.call;
    let lacks_room = matches!(call.error_of(Method::CreateVolume), Some(Code::ResourceExhausted | Code::OutOfRange));
    let has_one_place = made.spec.topology.len() == 1;
    match made.status.conditions.unmet(ConditionType::Ready) {
        Some(cause) if cause.reason.is_failure_of_work() => Err(Halt::Fail(cause)),
        Some(cause) if lacks_room && (has_one_place || call.keeps_failing(Method::CreateVolume)) => Err(Halt::Fail(
            Wait::new(Reason::NoSpace, format!("the storage has no room for a new disk: {}", cause.message)),
        )),
        Some(cause)
            if matches!(cause.reason, Reason::Refused | Reason::DiskTaken | Reason::WrongPlace)
                || call.keeps_failing(Method::CreateVolume) =>
        {
            Err(Halt::refused(format!("a new disk cannot be made: {}", cause.message)))
        }
        _ => Err(waiting_on(draft, &made, Reason::Working, "is being made").into()),
    }
}

/// With the NFS and SMB drivers, the `subDir` that a new disk would have, unless one of `unique` makes it its own.
pub fn shared_folder(draft: &Draft, spec: &VolumeSpec, unique: &[&str]) -> Option<String> {
    let defaults = draft.view.plugin(&spec.plugin).map(|plugin| plugin.spec.volume_defaults.parameters.clone());
    let parameters = defaults.into_iter().flatten().chain(spec.parameters.clone()).collect();
    sub_dir(&parameters).filter(|folder| !unique.iter().any(|placeholder| folder.contains(placeholder)))
}

/// A second disk with the same `subDir` would be the first one's data. No temporary Volume has the name of an earlier one.
fn check_own_folder(draft: &Draft, spec: VolumeSpec) -> Result<VolumeSpec, Halt> {
    match shared_folder(draft, &spec, &["${pv.metadata.name}", "${pvc.metadata.name}"]) {
        Some(folder) => Err(Halt::refused(format!(
            "a new disk would be in the fixed folder subDir={folder:?}, which may hold another's data; a Backup needs \
             `method: Live`, and a Transfer a `subDir` with ${{pv.metadata.name}} in `to.parameters`"
        ))),
        None => Ok(spec),
    }
}

/// Succeeds once the Snapshot can be copied, and it is known whether its pauses have held.
pub fn await_snapshot(draft: &Draft, snapshot: &Snapshot) -> Result<(), Halt> {
    if snapshot.can_be_copied() && snapshot.status.pauses.is_empty() {
        return Ok(());
    }
    match snapshot.status.conditions.unmet(ConditionType::Ready) {
        Some(cause)
            if cause.reason == Reason::Refused || snapshot.status.call.keeps_failing(Method::CreateSnapshot) =>
        {
            Err(Halt::refused(format!("no snapshot can be taken, and `method: Live` needs none: {}", cause.message)))
        }
        _ => Err(waiting_on(draft, snapshot, Reason::Working, "is being taken").into()),
    }
}

/// Stops the owner's workers, and deletes its temporary records. Succeeds once all are gone.
pub fn remove_all<O: Spec>(draft: &mut Draft, owner: &Record<O>) -> Result<(), Wait> {
    let view = draft.view;
    let workers = worker::stop_all(draft, owner.uid());
    // Some drivers cannot delete a snapshot while a disk that was made from it exists.
    for kind in [Kind::Volume, Kind::Snapshot] {
        let mut remaining = None;
        for object in view.dependents(owner.uid()).filter(|it| it.kind == kind).filter_map(|it| view.object(it)) {
            let cause = object.conditions().unmet(ConditionType::Ready).filter(|it| !it.reason.is_short_lived());
            let cause = cause.map(|cause| format!(": {}", cause.message)).unwrap_or_default();
            let record = object.reference();
            draft.watch(Topic::Record(record.clone()));
            remaining =
                Some(Wait::new(Reason::Working, format!("its temporary {record} is being removed{cause}")).on(record));
            draft.try_delete(object);
        }
        remaining.map_or(Ok(()), Err)?;
    }
    workers
}
