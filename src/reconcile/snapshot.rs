//! Taking, adopting and deleting a Snapshot.

use super::call::{self, Attempt, WantedCall};
use super::cause::waiting_on;
use super::draft::{Draft, Topic, release};
use super::route::{Route, is_node_local, place_of};
use super::volume::{has_usable_disk, promised_copy};
use super::{needs, pause, reach, retained};
use crate::api::{
    CallError, Capability, Kind, MAY_REMAIN, Method, Name, Reason, Reclaim, Ref, Reply, Request, Retained, Snapshot,
    SnapshotDefaults, SnapshotId, SnapshotOrigin, Wait,
};
use crate::view::{View, snapshot_key};

pub fn plan(draft: &mut Draft, stored: &Snapshot) {
    let mut snapshot = stored.clone();
    take_outcome(draft, &mut snapshot);
    let plugin = snapshot.plugin().cloned().unwrap_or_default();
    call::follow_window(draft, &mut snapshot.status.call, &plugin);
    if let Some(origin) = &mut snapshot.status.origin {
        origin.local |= !origin.topology.is_empty() && is_node_local(draft.view, &plugin);
    }
    let verdict = if snapshot.is_deleting() {
        snapshot.status.pauses.clear();
        retire(draft, &mut snapshot)
    } else {
        let paused = pause::follow(draft, &mut snapshot);
        provide(draft, &mut snapshot).and(paused)
    };
    draft.set_ready(&mut snapshot, verdict);
    draft.save(stored, snapshot);
}

fn take_outcome(draft: &mut Draft, snapshot: &mut Snapshot) {
    let Some((call, result)) = call::outcome(draft, snapshot.uid(), &mut snapshot.status.call) else { return };
    let status = &mut snapshot.status;
    match (&call.call.request, result) {
        (Request::FindSnapshot { snapshot: asked }, _) if snapshot.spec.external_id.as_ref() != Some(asked) => {}
        (_, Ok(Reply::Snapshot { snapshot: id, .. }))
            if status.external_id.as_ref().is_some_and(|known| known != id) =>
        {
            let known = status.external_id.clone().unwrap_or_default();
            let error = CallError::unusable(&format!("it names snapshot {id}, where an earlier reply named {known}"));
            call::fail(draft, &mut status.call, call.method(), &error);
            call::warn_of_failure(draft, snapshot, call, &error);
        }
        (_, Ok(Reply::Snapshot { snapshot: id, size, ready })) => {
            status.external_id = Some(id.clone());
            status.size = *size;
            status.ready_to_use = *ready;
            if status.origin.is_none() {
                let topology = place_of(draft.view, call);
                snapshot.status.origin =
                    Some(SnapshotOrigin { topology, ..adopted_from(draft, snapshot, &call.plugin) });
                retained::forget(draft, Retained::of_snapshot(snapshot));
            }
            if *ready {
                draft.note(snapshot, "Ready", format!("snapshot {id} is ready to use"));
            }
        }
        (Request::DeleteSnapshot { .. }, Ok(_)) => {
            status.external_id = None;
            status.origin = None;
        }
        (_, Err(error)) => {
            if status.external_id.is_none() && call::made_nothing(call, error) {
                status.origin = None;
                // A refusal ends a creation even if the outcome of an earlier attempt is unknown.
                if call.is_replay && call.method() == Method::CreateSnapshot {
                    give_up(draft, snapshot);
                }
                pause::leave(snapshot);
            }
            call::warn_of_failure(draft, snapshot, call, error);
        }
        (_, Ok(_)) => {}
    }
}

fn give_up(draft: &mut Draft, snapshot: &mut Snapshot) {
    let warning = snapshot.give_up_creation();
    draft.warn(snapshot, MAY_REMAIN, warning);
}

fn adopted_from(draft: &Draft, snapshot: &Snapshot, plugin: &Name) -> SnapshotOrigin {
    let settings = draft.view.plugin(plugin).map(|plugin| &plugin.spec);
    let secret = settings.and_then(|it| it.snapshot_defaults.secret.as_ref().or(it.volume_defaults.secret.as_ref()));
    SnapshotOrigin {
        plugin: plugin.clone(),
        disk: None,
        secret: secret.map(|secret| snapshot.key().resolve(secret)),
        topology: Vec::new(),
        local: false,
        capacity: None,
        defaults: SnapshotDefaults::default(),
    }
}

/// A failing snapshot takes up corrected `snapshotDefaults`.
fn follow_defaults(draft: &mut Draft, snapshot: &mut Snapshot) {
    let Some(origin) = snapshot.status.origin.as_ref().filter(|_| snapshot.can_give_up_creation()) else { return };
    let Some(plugin) = draft.view.plugin(&origin.plugin) else { return };
    draft.watch(Topic::Record(plugin.reference()));
    if plugin.spec.snapshot_defaults != origin.defaults {
        give_up(draft, snapshot);
    }
}

fn provide(draft: &mut Draft, snapshot: &mut Snapshot) -> Result<(), Wait> {
    match (snapshot.spec.plugin.clone(), snapshot.spec.external_id.clone()) {
        _ if snapshot.status.ready_to_use => {
            check_unrivalled(draft.view, snapshot)?;
            reach::of_snapshot(draft, snapshot)
        }
        (Some(plugin), Some(id)) => adopt(draft, snapshot, &plugin, id),
        _ => {
            follow_defaults(draft, snapshot);
            let origin = snapshot.status.origin.clone().map_or_else(|| origin(draft, snapshot), Ok)?;
            Err(take(draft, snapshot, origin))
        }
    }
}

/// The other Snapshots that have this one's id, or ask to adopt it.
fn others_with_same_id<'a>(view: &'a View, snapshot: &Snapshot) -> Vec<&'a Snapshot> {
    let id = snapshot.status.external_id.as_ref().or(snapshot.spec.external_id.as_ref());
    let Some((plugin, id)) = snapshot.plugin().zip(id) else { return Vec::new() };
    let with_same_id = view.snapshots_with_id(&snapshot_key(plugin, id)).iter().map(AsRef::as_ref);
    with_same_id.filter(|other| other.uid() != snapshot.uid()).collect()
}

/// Succeeds unless another Snapshot has a better right to this one's id: it has the id already, or asked for it first.
/// Two Snapshots can also clash because a driver gave both the same id.
fn check_unrivalled(view: &View, snapshot: &Snapshot) -> Result<(), Wait> {
    let rank =
        |record: &Snapshot| (record.status.external_id.is_none(), record.metadata.creation_timestamp, record.uid());
    let Some(rival) = others_with_same_id(view, snapshot).into_iter().find(|other| rank(other) < rank(snapshot)) else {
        return Ok(());
    };
    let message = match &snapshot.spec.external_id {
        Some(id) => format!("spec.externalId: {id} belongs to snapshot {}", rival.key()),
        None => format!("the plugin returned the id of snapshot {}", rival.key()),
    };
    Err(Wait::new(Reason::DiskTaken, message).on(rival.reference()))
}

fn adopt(draft: &mut Draft, snapshot: &mut Snapshot, plugin: &Name, id: SnapshotId) -> Result<(), Wait> {
    check_unrivalled(draft.view, snapshot)?;
    let record = needs::plugin(draft, plugin)?;
    needs::capability(record, Capability::Snapshot, "spec.plugin", "keep snapshots")?;
    if record.can(Capability::ListSnapshots) {
        let origin = snapshot.status.origin.clone().unwrap_or_else(|| adopted_from(draft, snapshot, plugin));
        return Err(ask(draft, snapshot, &origin, Request::FindSnapshot { snapshot: id }).wait());
    }
    // The driver cannot list snapshots, so only the first restore will show whether this one exists.
    snapshot.status.origin = Some(adopted_from(draft, snapshot, plugin));
    snapshot.status.external_id = Some(id);
    snapshot.status.ready_to_use = true;
    retained::forget(draft, Retained::of_snapshot(snapshot));
    Ok(())
}

fn origin(draft: &mut Draft, snapshot: &Snapshot) -> Result<SnapshotOrigin, Wait> {
    let key = snapshot.key().sibling(&snapshot.spec.volume.clone().unwrap_or_default());
    draft.watch(Topic::Record(Ref::new(Kind::Volume, &key)));
    let volume = draft.view.volumes.get(&key).ok_or_else(|| {
        Wait::new(Reason::VolumeMissing, format!("spec.volume: volume {} does not exist", key.name))
            .on(Ref::new(Kind::Volume, &key))
    })?;
    if !has_usable_disk(draft.view, volume) || volume.is_deleting() {
        return Err(waiting_on(draft, volume, Reason::VolumeNotReady, "is not ready"));
    }
    let plugin = needs::plugin(draft, &volume.spec.plugin)?;
    needs::capability(plugin, Capability::Snapshot, "spec.volume", "take snapshots")?;
    draft.rest_on(volume);
    let defaults = plugin.spec.snapshot_defaults.clone();
    Ok(SnapshotOrigin {
        plugin: plugin.name().clone(),
        disk: volume.status.external_id.clone(),
        secret: defaults.secret.as_ref().map(|secret| snapshot.key().resolve(secret)).or_else(|| volume.secret()),
        topology: volume.topology().to_vec(),
        local: !volume.topology().is_empty() && is_node_local(draft.view, plugin.name()),
        capacity: volume.status.capacity.max(volume.status.growing_to),
        defaults,
    })
}

/// Plans CreateSnapshot. In CSI, the way to learn whether a snapshot is ready is to repeat that call.
fn take(draft: &mut Draft, snapshot: &mut Snapshot, origin: SnapshotOrigin) -> Wait {
    let name = snapshot.name_in_storage();
    let parameters = origin.defaults.parameters.clone().into_iter().chain(snapshot.spec.parameters.clone()).collect();
    let request = Request::CreateSnapshot { name, disk: origin.disk.clone().unwrap_or_default(), parameters };
    let attempt = ask(draft, snapshot, &origin, request);
    if let Attempt::Made(_) = attempt {
        snapshot.status.origin = Some(origin);
        if let Some(secret) = snapshot.secret().and_then(|key| draft.view.secrets.get(&key)) {
            draft.hold(secret);
        }
    }
    attempt.wait()
}

fn ask(draft: &mut Draft, snapshot: &mut Snapshot, origin: &SnapshotOrigin, request: Request) -> Attempt {
    let subject = snapshot.uid();
    let is_replay = snapshot.status.origin.is_some();
    let route =
        Route { node: None, spread: subject.bits(), topology: &origin.topology, is_undo: snapshot.is_deleting() };
    let secret = snapshot.secret().or(origin.secret.clone());
    let wanted = WantedCall { subject, plugin: &origin.plugin, request, secret, mount_flags: &[], route, is_replay };
    let is_creation = wanted.request.method() == Method::CreateSnapshot;
    let mut attempts = std::mem::take(&mut snapshot.status.call);
    let attempt = call::attempt_after(draft, &mut attempts, wanted, |draft| {
        if is_creation { pause::await_pauses(draft, snapshot) } else { Ok(()) }
    });
    snapshot.status.call = attempts;
    attempt
}

fn retire(draft: &mut Draft, snapshot: &mut Snapshot) -> Result<(), Wait> {
    if call::is_busy(draft) {
        return Err(Wait::new(Reason::CallInProgress, "deletion waits for a call that is under way"));
    }
    match (snapshot.status.origin.clone(), snapshot.status.external_id.clone()) {
        (None, _) if snapshot.status.may_remain && !snapshot.has_tried_to_delete() => give_up(draft, snapshot),
        (None, _) => {}
        _ if snapshot.metadata.is_abandoned() => {
            await_late_delete(draft, snapshot)?;
            draft.warn(snapshot, "Abandoned", "given up by an operator; the snapshot may remain in the storage");
        }
        (Some(_), None)
            if snapshot.can_give_up_creation() && snapshot.status.call.keeps_failing(Method::CreateSnapshot) =>
        {
            give_up(draft, snapshot);
        }
        (Some(origin), None) => return Err(take(draft, snapshot, origin)),
        (Some(origin), Some(id)) => {
            let under_way = draft.view.volumes_being_restored(&snapshot_key(&origin.plugin, &id)).first();
            let promised = || {
                let copies = draft.view.volumes_to_restore(&snapshot.key());
                promised_copy(snapshot, &origin.plugin, copies).filter(|_| snapshot.can_be_copied())
            };
            if let Some(copy) = under_way.map(|copy| copy.reference()).or_else(promised) {
                let message = format!("deletion waits: {copy} has yet to be restored from it");
                return Err(Wait::new(Reason::StillNeeded, message).on(copy));
            }
            reclaim(draft, snapshot, &origin, id)?;
        }
    }
    Err(release(snapshot))
}

/// Succeeds if the snapshot is to stay in the storage, and the record may go.
fn reclaim(draft: &mut Draft, snapshot: &mut Snapshot, origin: &SnapshotOrigin, id: SnapshotId) -> Result<(), Wait> {
    let keeps_it = |other: &&Snapshot| {
        let is_more_careful = snapshot.spec.reclaim == Reclaim::Delete && other.spec.reclaim == Reclaim::Retain;
        other.status.external_id.is_some() && (!other.is_deleting() || is_more_careful)
    };
    let keeper = others_with_same_id(draft.view, snapshot).into_iter().find(keeps_it);
    if keeper.is_none() && snapshot.spec.reclaim == Reclaim::Delete {
        return Err(ask(draft, snapshot, origin, Request::DeleteSnapshot { snapshot: id }).wait());
    }
    await_late_delete(draft, snapshot)?;
    if let Some(keeper) = keeper {
        draft.note(snapshot, "Retained", format!("snapshot {id} is kept, as {} has it too", keeper.reference()));
    } else if snapshot.has_tried_to_delete() {
        let message = format!("DeleteSnapshot was tried before reclaim became Retain, so snapshot {id} may be gone");
        draft.warn(snapshot, "Retained", message);
    } else {
        retained::remember(draft, snapshot, Retained::of_snapshot(snapshot), "snapshot");
    }
    Ok(())
}

/// Succeeds once no DeleteSnapshot can still land. While the record stays, no other Snapshot can adopt what a late
/// delete would destroy.
fn await_late_delete(draft: &mut Draft, snapshot: &Snapshot) -> Result<(), Wait> {
    let window = snapshot.status.call.window.filter(|_| snapshot.has_tried_to_delete());
    call::await_window(draft, window, "deletion waits: a DeleteSnapshot got no answer, and may still land")
}

/// Whether a call to the plugin is owed if this Snapshot is deleted.
pub fn owes_deletion(snapshot: &Snapshot) -> bool {
    snapshot.status.origin.is_some()
        && (snapshot.spec.reclaim == Reclaim::Delete || snapshot.status.external_id.is_none())
}
