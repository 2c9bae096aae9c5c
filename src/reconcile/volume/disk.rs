//! Creating and adopting the disk behind a Volume.

use super::{check_open, conventions, deletion, growth, place, restore, shape};
use crate::api::{
    Attempts, CallError, Capability, Code, Creation, DiskId, DiskState, MAY_REMAIN, Method, Name, Plugin,
    PluginKnowledge, Reason, Record, Ref, Reply, Request, Retained, SKIP_VALIDATION_ANNOTATION, Shared, Size, Snapshot,
    Spec, Volume, Wait,
};
use crate::reconcile::call::{self, Attempt, WantedCall};
use crate::reconcile::cause::waiting_on;
use crate::reconcile::draft::Draft;
use crate::reconcile::route::{Route, is_node_local, place_of};
use crate::reconcile::{Call, Cost, Topic, needs, retained};
use crate::view::{Table, View, disk_key};
use crate::words::pairs;

/// Records how the Volume's own call ended.
pub fn take_outcome(draft: &mut Draft, volume: &mut Volume) {
    let Some((call, result)) = call::outcome(draft, volume.uid(), &mut volume.status.call) else { return };
    match (&call.call.request, result) {
        (Request::CreateVolume(asked), Ok(Reply::Volume { disk, capacity, context, topology, has_source })) => {
            let status = &mut volume.status;
            status.external_id = Some(disk.clone());
            status.creation = None;
            status.context = context.clone().into();
            status.mutable_parameters = asked.mutable_parameters.clone().into();
            status.topology = topology.clone().into();
            status.capacity = capacity.or(asked.capacity);
            status.not_a_copy = !has_source && (asked.from_disk.is_some() || asked.from_snapshot.is_some());
            status.names_sent = conventions::has_names(&asked.parameters);
            status.refused_in = Shared::default();
            // The same name in the same place is the same disk.
            status.may_remain =
                status.may_remain.iter().filter(|disk| **disk != asked.description()).cloned().collect();
            invalidate_rivals(draft, volume);
            draft.note(volume, "Created", format!("created disk {disk}"));
        }
        (Request::CreateVolume(asked), Err(error)) => {
            call::warn_of_failure(draft, volume, call, error);
            creation_has_failed(draft, volume, call, asked, error);
        }
        // Some drivers do not implement this mandatory call. The disk is then adopted unchecked, and the first attach
        // shows whether it exists.
        (Request::ValidateVolume { disk, .. }, Ok(_) | Err(CallError::Answered(Code::Unimplemented, _))) => {
            if volume.spec.external_id.as_ref() == Some(disk) && rival(draft.view, volume).is_none() {
                volume.status.call = Attempts::default();
                bind(draft, volume);
                if result.is_ok() && volume.spec.topology.is_empty() {
                    volume.status.topology = place_of(draft.view, call).into();
                }
            }
        }
        (Request::DeleteVolume { disk }, Ok(_)) => deletion::disk_is_deleted(draft, volume, disk),
        (Request::Grow { .. }, Ok(Reply::Grown { capacity, node_must_grow })) => {
            growth::disk_has_grown(draft, volume, grown_to(call, *capacity), *node_must_grow);
        }
        (Request::Modify { parameters, .. }, Ok(_)) => {
            volume.status.mutable_parameters.extend(parameters.clone());
            draft.note(volume, "Modified", format!("set {}", pairs(parameters)));
        }
        (_, Err(error)) => call::warn_of_failure(draft, volume, call, error),
        (_, Ok(_)) => {}
    }
}

fn creation_has_failed(draft: &mut Draft, volume: &mut Volume, call: &Call, asked: &Creation, error: &CallError) {
    let refusing = asked.requisite.first().filter(|_| place::is_refused_here(draft.view, volume));
    let is_lasting = volume.can_give_up_creation() && volume.status.call.keeps_failing(Method::CreateVolume);
    if call::made_nothing(call, error) && !call.is_replay {
        volume.status.creation = None;
    } else if call::made_nothing(call, error) || is_lasting && refusing.is_some() {
        // The outcome of an earlier attempt is unknown, so only the driver's answers say that nothing was made.
        give_up_creation(draft, volume);
    } else {
        return;
    }
    if let Some(place) = refusing {
        place::note_refusal(volume, place);
    }
}

fn give_up_creation(draft: &mut Draft, volume: &mut Volume) {
    if let Some(warning) = volume.give_up_creation() {
        draft.warn(volume, MAY_REMAIN, warning);
    }
}

/// A failing creation takes up corrected `volumeDefaults`.
fn follow_defaults(draft: &mut Draft, volume: &mut Volume) {
    let Some(plugin) = draft.view.plugin(&volume.spec.plugin).filter(|_| volume.can_give_up_creation()) else { return };
    draft.watch(Topic::Record(plugin.reference()));
    if plugin.spec.volume_defaults != volume.status.defaults.as_deref().cloned().unwrap_or_default()
        && let Some(warning) = volume.start_afresh()
    {
        draft.warn(volume, MAY_REMAIN, warning);
    }
}

/// Whether the Volume has a whole disk of its own. It may still be out of reach, or have a bad mount.
pub fn has_usable_disk(view: &View, volume: &Volume) -> bool {
    volume.can_be_copied() && rival(view, volume).is_none()
}

fn grown_to(call: &Call, reported: Size) -> Size {
    match &call.call.request {
        Request::Grow { capacity, .. } => reported.max(*capacity),
        _ => reported,
    }
}

/// Succeeds once the Volume has a disk that can be used.
pub fn provide(draft: &mut Draft, volume: &mut Volume) -> Result<(), Wait> {
    follow_defaults(draft, volume);
    if volume.disk_state() == DiskState::Absent {
        // A Transfer is about to give it one.
        check_open(volume)?;
    }
    match volume.disk_state() {
        DiskState::Absent => create_or_adopt(draft, volume),
        DiskState::Creating(creation) => {
            let creation = creation.clone();
            Err(repeat_creation(draft, volume, creation))
        }
        DiskState::Present(_) => check_unrivalled(draft.view, volume),
        DiskState::NotACopy(disk) => {
            let message = format!("spec.source: the plugin made disk {disk} without saying that it is a copy");
            Err(Wait::new(Reason::Refused, message))
        }
        // Only a record that is being deleted gets this far, and by then the deletion cannot be taken back.
        DiskState::Deleting(_) | DiskState::Deleted => Err(Wait::new(Reason::Refused, "its disk has been deleted")),
    }
}

fn create_or_adopt(draft: &mut Draft, volume: &mut Volume) -> Result<(), Wait> {
    // A disk to adopt is assumed to have the smallest capacity that the spec has stated. Raising the capacity while the
    // adoption waits therefore still grows the disk.
    let stated = volume.spec.capacity.filter(|_| volume.spec.external_id.is_some());
    volume.status.capacity = stated.map(|stated| volume.status.capacity.map_or(stated, |earlier| earlier.min(stated)));
    let for_backup = restore::prepare(draft, volume)?;
    let plugin = needs::plugin(draft, &volume.spec.plugin)?;
    draft.watch(Topic::Record(plugin.reference()));
    volume.status.defaults = Some(Box::new(plugin.spec.volume_defaults.clone())).filter(|d| **d != Default::default());
    match volume.spec.external_id.clone() {
        Some(disk) => adopt(draft, volume, plugin, disk),
        None => {
            let creation = creation(draft, volume, plugin, for_backup)?;
            Err(create(draft, volume, creation, false))
        }
    }
}

fn adopt(draft: &mut Draft, volume: &mut Volume, plugin: &Plugin, disk: DiskId) -> Result<(), Wait> {
    check_unrivalled(draft.view, volume)?;
    let runs_without_controller = plugin.is_deployed_without_controller() && plugin.status.controllers_expected == 0;
    let can_be_asked = match plugin.status.knowledge() {
        PluginKnowledge::Nothing => return Err(needs::answer_of(plugin)),
        PluginKnowledge::NodeOnly => false,
        PluginKnowledge::AwaitingController | PluginKnowledge::Controller { .. } => !runs_without_controller,
    };
    let skips_validation =
        volume.metadata.annotations.get(SKIP_VALIDATION_ANNOTATION).is_some_and(|value| value == "true");
    if skips_validation && volume.spec.topology.is_empty() && is_node_local(draft.view, plugin.name()) {
        let message = "spec.topology must say which node has the disk, since the plugin is not asked to find it";
        return Err(Wait::new(Reason::Refused, message));
    }
    if !can_be_asked || skips_validation {
        bind(draft, volume);
        return Ok(());
    }
    let context = volume.spec.context.clone();
    let parameters = volume.parameters();
    let request = Request::ValidateVolume { disk, shape: shape(volume, plugin), context, parameters };
    Err(ask(draft, volume, request, false).wait())
}

/// Another Volume with a better right to the disk: it has it already, or asked first.
fn rival<'a>(view: &'a View, volume: &Volume) -> Option<&'a Volume> {
    let rank = |volume: &Volume| (!volume.has_disk(), volume.metadata.creation_timestamp, volume.uid());
    others_with_same_id(view, volume).find(|other| rank(other) < rank(volume))
}

/// Even a Volume that has its disk can have a rival: after a restore, CreateVolume may return a disk that another
/// Volume has adopted.
pub fn check_unrivalled(view: &View, volume: &Volume) -> Result<(), Wait> {
    let Some((rival, disk)) = rival(view, volume).zip(volume.disk()) else { return Ok(()) };
    let message = format!("spec.externalId: disk {disk} belongs to volume {}", rival.key());
    Err(Wait::new(Reason::DiskTaken, message).on(rival.reference()))
}

pub fn others_with_same_id<'a>(view: &'a View, volume: &Volume) -> impl Iterator<Item = &'a Volume> + use<'a> {
    let disk = volume.disk().map(|disk| disk_key(&volume.spec.plugin, disk));
    let uid = volume.uid();
    let with_same_id = disk.map_or(&[][..], |disk| view.volumes_with_disk(&disk));
    with_same_id.iter().map(AsRef::as_ref).filter(move |other| other.uid() != uid)
}

/// Rewrites the other Volumes that name this disk. Any adoption or grant of theirs that was planned before this Volume
/// had the disk then fails.
fn invalidate_rivals(draft: &mut Draft, volume: &Volume) {
    for other in others_with_same_id(draft.view, volume) {
        // Their bytes are not checked against the budget, since a transaction that the store refuses is safer than one
        // that leaves a rival out.
        if draft.has_room(Cost::GUARD) {
            draft.write(other.clone());
        }
    }
}

fn bind(draft: &mut Draft, volume: &mut Volume) {
    let Some(disk) = volume.spec.external_id.clone() else { return };
    invalidate_rivals(draft, volume);
    draft.note(volume, "Adopted", format!("adopted disk {disk}"));
    let spec = &volume.spec;
    let status = &mut volume.status;
    status.external_id = Some(disk);
    status.capacity = status.capacity.or(spec.capacity);
    status.context = spec.context.clone().into();
    status.topology = spec.topology.clone().into();
    retained::forget(draft, Retained::of_volume(volume));
}

fn creation(draft: &mut Draft, volume: &Volume, plugin: &Plugin, for_backup: Option<Size>) -> Result<Creation, Wait> {
    needs::capability(plugin, Capability::CreateDelete, "spec.externalId is not set", "create disks")?;
    let mut creation = Creation {
        name: conventions::disk_name(volume),
        capacity: volume.spec.capacity,
        shape: shape(volume, plugin),
        parameters: conventions::creation_parameters(volume, plugin)?,
        mutable_parameters: volume.spec.mutable_parameters.clone(),
        from_snapshot: None,
        from_disk: None,
        requisite: Vec::new(),
    };
    let source = volume.spec.source.clone().unwrap_or_default();
    let (copied_plugin, least) = if let Some(name) = &source.snapshot {
        needs::capability(plugin, Capability::Snapshot, "spec.source.snapshot", "restore snapshots")?;
        let snapshot = usable(draft, &draft.view.snapshots, Snapshot::can_be_copied, volume, name)?;
        creation.from_snapshot = snapshot.status.external_id.clone();
        (snapshot.plugin(), snapshot.least_capacity())
    } else if let Some(name) = &source.volume {
        needs::capability(plugin, Capability::Clone, "spec.source.volume", "clone volumes")?;
        let original = usable(draft, &draft.view.volumes, Volume::can_be_copied, volume, name)?;
        creation.from_disk = original.status.external_id.clone();
        (Some(&original.spec.plugin), original.status.capacity.max(original.status.growing_to))
    } else {
        (None, for_backup)
    };
    if let Some(other) = copied_plugin.filter(|other| **other != volume.spec.plugin) {
        return Err(Wait::new(
            Reason::Refused,
            format!("spec.source belongs to plugin {other}, not {}", plugin.name()),
        ));
    }
    // Drivers round sizes up, so even the manifest of the source may ask for less than the source has.
    creation.capacity = creation.capacity.max(least);
    creation.requisite = place::requisite(draft, volume, plugin, &creation)?;
    Ok(creation)
}

fn usable<'a, S: Spec>(
    draft: &mut Draft,
    sources: &'a Table<S>,
    can_be_copied: impl Fn(&Record<S>) -> bool,
    volume: &Volume,
    name: &Name,
) -> Result<&'a Record<S>, Wait> {
    let record = Ref::new(S::KIND, &volume.key().sibling(name));
    draft.watch(Topic::Record(record.clone()));
    match sources.get(&record.key()) {
        Some(source) if can_be_copied(source) && is_promised(source, volume) => Ok(source),
        Some(source) => Err(waiting_on(draft, source, Reason::SourceNotReady, "is not ready")),
        None => Err(Wait::new(Reason::SourceNotReady, format!("spec.source: {record} does not exist")).on(record)),
    }
}

/// Whether `copy` may still be made from `source`. A source that is being deleted stays for the copies that were asked
/// for before its deletion.
fn is_promised<S: Spec>(source: &Record<S>, copy: &Volume) -> bool {
    source.metadata.deletion_timestamp.is_none_or(|deleted| copy.metadata.creation_timestamp <= Some(deleted))
}

/// The first of `copies` that a deletion of `source` waits for.
pub fn promised_copy<S: Spec>(source: &Record<S>, plugin: &Name, copies: &[std::sync::Arc<Volume>]) -> Option<Ref> {
    copies.iter().find(|copy| copy.spec.plugin == *plugin && is_promised(source, copy)).map(|copy| copy.reference())
}

/// Guards the volume's source, so that this step and a concurrent removal of the source cannot both commit.
fn hold_source(draft: &mut Draft, volume: &Volume) {
    let Some(source) = &volume.spec.source else { return };
    if let Some(name) = &source.snapshot
        && let Some(snapshot) = draft.view.snapshots.get(&volume.key().sibling(name))
    {
        draft.hold(snapshot);
    }
    if let Some(name) = &source.volume
        && let Some(original) = draft.view.volumes.get(&volume.key().sibling(name))
    {
        draft.hold(original);
    }
}

fn create(draft: &mut Draft, volume: &mut Volume, creation: Creation, is_replay: bool) -> Wait {
    let attempt = ask(draft, volume, Request::CreateVolume(creation.clone()), is_replay);
    if let Attempt::Made(_) = attempt {
        volume.status.creation = Some(Box::new(creation));
        hold_secret(draft, volume);
        if !is_replay {
            hold_source(draft, volume);
        }
    }
    attempt.wait()
}

/// Repeats CreateVolume with the stored arguments, which returns the same disk if an earlier attempt made one.
pub fn repeat_creation(draft: &mut Draft, volume: &mut Volume, creation: Creation) -> Wait {
    create(draft, volume, creation, true)
}

pub fn hold_secret(draft: &mut Draft, volume: &Volume) {
    if let Some(secret) = volume.secret().and_then(|key| draft.view.secrets.get(&key)) {
        draft.hold(secret);
    }
}

/// Attempts one of the Volume's own calls.
pub fn ask(draft: &mut Draft, volume: &mut Volume, request: Request, is_replay: bool) -> Attempt {
    let topology = match &request {
        Request::CreateVolume(creation) => creation.requisite.clone(),
        _ => volume.topology().to_vec(),
    };
    let route = Route { node: None, spread: volume.uid().bits(), topology: &topology, is_undo: volume.is_deleting() };
    let subject = volume.uid();
    let secret = volume.secret();
    let plugin = &volume.spec.plugin;
    let mount_flags = &volume.spec.mount_flags;
    call::attempt(
        draft,
        &mut volume.status.call,
        WantedCall { subject, plugin, request, secret, mount_flags, route, is_replay },
    )
}

/// Succeeds unless the disk is on a node for another Volume, as it can be when a restored backup lacks that Volume.
pub fn check_not_attached_for_another(draft: &Draft, volume: &Volume, disk: &DiskId) -> Result<(), Wait> {
    let attachments = draft.view.attachments_with_disk(&disk_key(&volume.spec.plugin, disk));
    match attachments.iter().find(|attachment| attachment.volume_key() != volume.key()) {
        Some(other) => Err(waiting_on(
            draft,
            other,
            Reason::VolumeInUse,
            &format!("has the same disk on node {}", other.spec.node),
        )),
        None => Ok(()),
    }
}
