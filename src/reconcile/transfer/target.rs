//! The second disk of a Transfer, and where its data comes from.

use crate::api::{
    Kind, Name, Reason, Ref, Snapshot, Strings, Topology, Transfer, TransferPhase, Volume, VolumeMode, VolumeSource,
    VolumeSpec, Wait, overlap, reaches,
};
use crate::reconcile::cause::waiting_on;
use crate::reconcile::draft::{Draft, Topic};
use crate::reconcile::halt::Halt;
use crate::reconcile::{needs, scratch};
use crate::view::global;

fn plugin_of<'a>(transfer: &'a Transfer, volume: &'a Volume) -> &'a Name {
    transfer.spec.to.plugin.as_ref().unwrap_or(&volume.spec.plugin)
}

/// Whether a move would change nothing.
pub fn is_as_asked(draft: &mut Draft, transfer: &Transfer, volume: &Volume) -> Result<bool, Halt> {
    let to = &transfer.spec.to;
    let parameters = volume.parameters();
    let is_alike = transfer.is_move()
        && *plugin_of(transfer, volume) == volume.spec.plugin
        && to.parameters.iter().all(|(key, value)| parameters.get(key) == Some(value))
        && to.capacity.is_none_or(|capacity| Some(capacity) == volume.status.capacity);
    match &to.node {
        Some(node) if is_alike => Ok(reaches(&place_of(draft, node, &volume.spec.plugin)?, volume.topology())),
        _ => Ok(is_alike),
    }
}

/// The topology of the plugin on a node that can be given a disk.
fn place_of(draft: &mut Draft, name: &Name, plugin: &Name) -> Result<Topology, Halt> {
    let record = Ref::new(Kind::Node, &global(name));
    draft.watch(Topic::Record(record.clone()));
    let Some(node) = draft.view.node(name) else {
        return Err(Wait::new(Reason::NeverJoined, format!("spec.to.node: {record} does not exist")).on(record).into());
    };
    if node.is_draining() || node.spec.fenced {
        return Err(Halt::refused(format!("spec.to.node: {record} is draining or fenced")));
    }
    let lacking =
        || Wait::new(Reason::NodePluginUnavailable, format!("{record} does not run plugin {plugin}")).on(record);
    Ok(node.plugin(plugin).ok_or_else(lacking)?.storage.topology.clone())
}

/// The Volume with the second disk, once that is made. It is empty if [`origin`] names a volume to copy.
pub fn provide<'a>(draft: &mut Draft<'a>, transfer: &mut Transfer, volume: &Volume) -> Result<&'a Volume, Halt> {
    let key = scratch::key(transfer, volume.name(), "next");
    let has_begun = transfer.status.target.is_some();
    let target = scratch::volume(draft, transfer, &key, |draft| {
        if has_begun {
            return Err(Halt::refused(format!("its temporary volume/{} was deleted", key.name)));
        }
        spec(draft, transfer, volume)
    });
    if !has_begun
        && draft.latest(&Ref::new(Kind::Volume, &key)).is_some_and(|it| it.metadata().is_owned_by(transfer.uid()))
    {
        transfer.status.target = Some(key.name);
        transfer.status.epoch = draft.view.epoch_number();
        transfer.status.phase = TransferPhase::Copying;
    }
    target
}

fn spec(draft: &mut Draft, transfer: &Transfer, volume: &Volume) -> Result<VolumeSpec, Halt> {
    let to = &transfer.spec.to;
    let plugin = needs::plugin(draft, plugin_of(transfer, volume))?.name();
    let mut spec = scratch::like(volume);
    if *plugin != spec.plugin {
        let VolumeSpec { capacity, access_mode, mode, reclaim, .. } = spec;
        spec = VolumeSpec { plugin: plugin.clone(), capacity, access_mode, mode, reclaim, ..VolumeSpec::default() };
    }
    spec.parameters.extend(Strings::clone(&to.parameters));
    if spec.mode == VolumeMode::Block && transfer.is_move() && to.capacity.is_some() && to.capacity < spec.capacity {
        return Err(Halt::Fail(Wait::new(Reason::NoSpace, "spec.to.capacity: a Block volume cannot shrink")));
    }
    spec.capacity = to.capacity.or(spec.capacity);
    spec.topology = match &to.node {
        Some(node) => Some(place_of(draft, node, plugin)?).filter(|place| !place.is_empty()).into_iter().collect(),
        None if *plugin == volume.spec.plugin => volume.topology().to_vec(),
        None => {
            // Another plugin's disk is made where the old one is, so that the job need not leave its node.
            let view = draft.view;
            let holders = view.attachments_of_volume(&volume.key()).iter().filter_map(|it| view.node(&it.spec.node));
            let mut near = holders.chain(view.nodes_within(&volume.spec.plugin, volume.topology()));
            let place = near.find_map(|node| Some(&node.plugin(plugin)?.storage.topology).filter(|_| node.is_ready()));
            place.filter(|place| !place.is_empty()).cloned().into_iter().collect()
        }
    };

    let backup = transfer.spec.from.backup.clone();
    let snapshot = snapshot(draft, transfer)?.filter(|snapshot| {
        snapshot
            .status
            .origin
            .as_ref()
            .is_some_and(|it| it.plugin == *plugin && (!it.local || overlap(&it.topology, &spec.topology)))
    });
    if backup.is_some() || snapshot.is_some() {
        spec.source = Some(VolumeSource { backup, snapshot: snapshot.map(|it| it.name().clone()), volume: None });
    }
    Ok(spec)
}

fn snapshot<'a>(draft: &mut Draft<'a>, transfer: &Transfer) -> Result<Option<&'a Snapshot>, Wait> {
    let Some(name) = &transfer.spec.from.snapshot else { return Ok(None) };
    let record = Ref::new(Kind::Snapshot, &transfer.key().sibling(name));
    match draft.view.snapshots.get(&record.key()) {
        Some(snapshot) if snapshot.can_be_copied() && !snapshot.is_deleting() => Ok(Some(snapshot)),
        Some(snapshot) => Err(waiting_on(draft, snapshot, Reason::SourceNotReady, "is not ready")),
        None => Err(Wait::new(Reason::SourceNotReady, format!("spec.from: {record} does not exist")).on(record)),
    }
}

/// The volume to copy to `target`, unless that was made with its data. A snapshot that cannot be restored where the
/// disk is wanted is restored beside itself first.
pub fn origin<'a>(
    draft: &mut Draft<'a>,
    transfer: &Transfer,
    volume: &'a Volume,
    target: &Volume,
) -> Result<Option<&'a Volume>, Halt> {
    if transfer.is_move() || target.spec.source.is_some() {
        return Ok(transfer.is_move().then_some(volume));
    }
    let restored = scratch::volume(draft, transfer, &scratch::key(transfer, volume.name(), "from"), |draft| {
        let source = Some(VolumeSource { snapshot: transfer.spec.from.snapshot.clone(), ..VolumeSource::default() });
        Ok(
            match snapshot(draft, transfer)?.and_then(Snapshot::plugin).filter(|plugin| **plugin != volume.spec.plugin)
            {
                Some(plugin) => {
                    let VolumeSpec { mode, reclaim, .. } = scratch::like(volume);
                    VolumeSpec { plugin: plugin.clone(), mode, reclaim, source, ..VolumeSpec::default() }
                }
                None => VolumeSpec { source, ..scratch::like(volume) },
            },
        )
    });
    restored.map(Some)
}
