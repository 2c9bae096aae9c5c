//! A Volume and its Attachments. They are planned together, so one decision sees every allocation that wants the
//! volume, and at most one controller call is in flight for a disk.

mod attach;
mod attachment;
mod backups;
mod conventions;
mod deletion;
mod detach;
mod disk;
mod drift;
mod folder;
mod grant;
mod growth;
mod health;
mod late_detach;
mod modification;
mod place;
mod restore;
mod schedule;

pub use conventions::{mixes_namespaces, sub_dir};
pub use disk::{has_usable_disk, promised_copy};
pub use drift::{sightings, survey};
pub use folder::folder_of;
pub use grant::{attachment_key, check_open, claim_of, is_meant_for, wait_for_volume};
pub use place::source_topology;
#[cfg(test)]
pub use schedule::take_snapshots;

use super::call;
use super::draft::{Draft, release};
use crate::api::{Capability, Key, Kind, Plugin, PluginKnowledge, Reason, Ref, Shape, Usage, Volume, VolumeMode, Wait};
use crate::words::counted;

/// How many names `status.nodes` and `status.allocations` hold, so that a record's size does not grow with the cluster.
const LISTED: usize = 16;

pub fn plan(draft: &mut Draft, key: &Key) {
    let stored = draft.view.volumes.get(key);
    let mut volume = stored.map(|volume| Volume::clone(volume));
    let mut attachments = attachment::Attachments::load(draft, key);

    if let Some(volume) = &mut volume {
        disk::take_outcome(draft, volume);
        call::follow_window(draft, &mut volume.status.call, &volume.spec.plugin);
        drift::compare(draft, volume, &mut attachments);
    }
    attachments.take_in_endings(draft, volume.as_mut());
    let (Some(stored), Some(mut volume)) = (stored, volume) else {
        attachments.advance(draft, None);
        return attachments.save(draft);
    };

    late_detach::follow(draft, &mut volume);
    let ready = if volume.is_deleting() {
        restore::give_up(draft, &volume);
        Ok(())
    } else {
        disk::provide(draft, &mut volume).and_then(|()| restore::fill(draft, &mut volume))
    };
    let must_grow_first = growth::holds_back_grants(draft, &mut volume, &attachments);
    let has_granted = !must_grow_first && grant::grant(draft, &volume, &mut attachments);
    attachments.advance(draft, Some(&volume));
    growth::grow(draft, &mut volume, &attachments);
    modification::modify(draft, &mut volume);
    let ready = if volume.is_deleting() {
        retire(draft, &mut volume, &attachments)
    } else {
        ready.and_then(|()| health::check(draft, &volume, attachments.staying()))
    };
    health::pass_on_warning(draft, &mut volume, attachments.staying());
    schedule::take_snapshots(draft, &mut volume);
    backups::plan(draft, &mut volume);
    forget_stops(draft, &mut volume);
    warn_of_cost(draft, stored, &volume);
    expire_with_owner(draft, &mut volume);
    summarise(draft, &mut volume, &attachments);
    draft.set_ready(&mut volume, ready);

    attachments.save(draft);
    if has_granted {
        // Every grant writes the Volume, so of two that were planned on the same state only one can land.
        draft.write(Volume::clone(stored));
    }
    draft.save(stored, volume);
}

/// Completes a deletion, once nothing holds the volume.
fn retire(draft: &mut Draft, volume: &mut Volume, attachments: &attachment::Attachments) -> Result<(), Wait> {
    let claims: Vec<_> = attachments.iter().flat_map(|attachment| &attachment.status.claims).collect();
    if let Some(first) = claims.first() {
        let others =
            if claims.len() > 1 { format!(" and {}", counted(claims.len() - 1, "other")) } else { String::new() };
        let allocation = Ref::new(Kind::Allocation, &volume.key().sibling(&first.allocation));
        return Err(Wait::new(Reason::StillNeeded, format!("deletion waits: it is held by {allocation}{others}"))
            .on(allocation));
    }
    if let Some(attachment) = attachments.iter().next() {
        let message = format!("deletion waits: it is still attached to node {}", attachment.spec.node);
        return Err(Wait::new(Reason::StillNeeded, message).on(attachment.reference()));
    }
    deletion::reclaim(draft, volume)?;
    Err(release(volume))
}

/// An ephemeral volume goes when its allocation has finished, though a Batch job keeps the Allocation's record for its
/// logs.
fn expire_with_owner(draft: &Draft, volume: &mut Volume) {
    let allocations = draft.view.allocations_using_volume(&volume.key());
    let owner = allocations.iter().find(|allocation| volume.metadata.is_owned_by(allocation.uid()));
    if owner.is_some_and(|owner| owner.status.phase.is_finished()) {
        let time = draft.view.deletion_time(&volume.reference(), draft.now);
        volume.metadata.deletion_timestamp.get_or_insert(time);
    }
}

/// Admission says this too, unless the plugin had not answered yet when the schedule was applied.
fn warn_of_cost(draft: &mut Draft, stored: &Volume, volume: &Volume) {
    let is_scheduled =
        |it: &Volume| it.status.next_snapshot_time.or(it.status.backups.as_ref().and_then(|it| it.next)).is_some();
    if is_scheduled(volume)
        && !is_scheduled(stored)
        && volume.spec.schedules_snapshots()
        && let Some(cost) = draft.view.snapshot_cost(&volume.spec.plugin)
    {
        draft.warn(volume, "SnapshotCost", format!("plugin {} says: {cost}", volume.spec.plugin));
    }
}

/// The exception from a cordon ends once the volume has a job again.
fn forget_stops(draft: &Draft, volume: &mut Volume) {
    let mut users = draft.view.allocations_using_volume(&volume.key()).iter();
    if !volume.status.stopped_on.is_empty() && !volume.is_closed() && users.any(|it| it.is_wanted() && !it.is_worker())
    {
        volume.status.stopped_on.clear();
    }
}

fn summarise(draft: &mut Draft, volume: &mut Volume, attachments: &attachment::Attachments) {
    let status = &mut volume.status;
    status.nodes = attachments.iter().map(|attachment| attachment.spec.node.clone()).take(LISTED).collect();
    let claims = attachments.iter().flat_map(|attachment| &attachment.status.claims);
    status.allocations = claims.map(|claim| claim.allocation.clone()).take(LISTED).collect();
    let usage = attachments.iter().find_map(|attachment| draft.facts.volumes.get(&attachment.id())?.usage);
    if let Some(usage) = usage.filter(|usage| status.usage.is_none_or(|shown| is_worth_storing(&shown, usage))) {
        status.usage = Some(usage);
    }
}

/// Whether usage has changed enough to be stored. It changes all the time, so a write needs a change of 1% of the
/// volume or a quarter of the stored figure, whichever is less. Very small changes never count.
fn is_worth_storing(shown: &Usage, measured: &Usage) -> bool {
    let moved = |shown: u64, measured: u64, total: u64, noise: u64| {
        let step = if total == 0 { shown / 4 } else { (total / 100).min(shown / 4) };
        shown.abs_diff(measured) > step.max(noise)
    };
    shown.total_bytes.abs_diff(measured.total_bytes) > shown.total_bytes / 100
        || moved(shown.used_bytes, measured.used_bytes, measured.total_bytes, 64 << 10)
        || moved(shown.used_inodes, measured.used_inodes, measured.total_inodes, 100)
}

fn shape(volume: &Volume, plugin: &Plugin) -> Shape {
    // The service that gets the first call about a disk says which access modes the driver knows.
    let multi_writer = match plugin.status.knowledge() {
        PluginKnowledge::Controller { .. } => Capability::ControllerMultiWriter,
        PluginKnowledge::Nothing | PluginKnowledge::AwaitingController | PluginKnowledge::NodeOnly => {
            Capability::NodeMultiWriter
        }
    };
    let fs_type = volume.fs_type().filter(|_| volume.spec.mode == VolumeMode::Filesystem);
    Shape { access_mode: volume.spec.access_mode.for_csi(plugin.can(multi_writer)), mode: volume.spec.mode, fs_type }
}
