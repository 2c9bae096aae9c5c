//! Growing a volume: the disk through the controller, then its file system on the node.

use super::attachment::Attachments;
use super::{disk, shape};
use crate::api::{
    AttachmentPhase, Capability, ConditionType, LastCall, LastError, Method, Plugin, Reason, Request, Size, Volume,
    Wait,
};
use crate::reconcile::call::{self, Attempt};
use crate::reconcile::draft::Draft;
use crate::reconcile::needs;

/// The size that the disk has yet to be given.
fn shortfall(volume: &Volume) -> Option<Size> {
    let has = volume.status.growing_to.or(volume.status.capacity);
    volume.spec.capacity.filter(|wanted| volume.has_disk() && !volume.is_deleting() && Some(*wanted) > has)
}

pub fn needs_offline(draft: &Draft, volume: &Volume) -> bool {
    let only_offline = |plugin: &std::sync::Arc<Plugin>| {
        plugin.can(Capability::ControllerGrow)
            && plugin.can(Capability::GrowOffline)
            && !plugin.can(Capability::GrowOnline)
    };
    shortfall(volume).is_some() && draft.view.plugin(&volume.spec.plugin).is_some_and(only_offline)
}

/// Whether a growth has the Volume's call to itself. One that waits for a detach does not.
pub fn is_asked_of_disk(draft: &Draft, volume: &Volume) -> bool {
    let awaits_detach =
        volume.status.conditions.get(ConditionType::Resized).is_some_and(|it| it.reason == Reason::GrowsOffline);
    shortfall(volume).is_some() && has_controller_growth(draft, volume) && !awaits_detach
}

fn has_controller_growth(draft: &Draft, volume: &Volume) -> bool {
    draft.view.plugin(&volume.spec.plugin).is_some_and(|plugin| plugin.can(Capability::ControllerGrow))
}

/// Whether grants wait for an offline growth. A growth that keeps failing does not delay them.
pub fn holds_back_grants(draft: &mut Draft, volume: &mut Volume, attachments: &Attachments) -> bool {
    if !needs_offline(draft, volume) || attachments.iter().next().is_some() {
        return false;
    }
    let verdict = grow_disk(draft, volume, attachments);
    call::is_busy(draft) || matches!(verdict, Err(Attempt::Queued(_)))
}

pub fn disk_has_grown(draft: &mut Draft, volume: &mut Volume, size: Size, node_must_grow: bool) {
    if node_must_grow || volume.status.growing_to.is_some() {
        volume.status.growing_to = Some(size);
    } else {
        finish(draft, volume, size);
    }
}

fn finish(draft: &mut Draft, volume: &mut Volume, size: Size) {
    volume.status.capacity = Some(size);
    volume.status.growing_to = None;
    draft.note(volume, "Grown", format!("grown to {size}"));
}

pub fn grow(draft: &mut Draft, volume: &mut Volume, attachments: &Attachments) {
    // Where only the node grows volumes, a lowered capacity takes back what was asked of it.
    let is_only_asked =
        !volume.status.call.last.is_of(Method::ControllerExpandVolume) && !has_controller_growth(draft, volume);
    if is_only_asked && volume.status.growing_to > volume.spec.capacity {
        volume.status.growing_to = None;
    }
    let verdict = grow_disk(draft, volume, attachments)
        .map_err(Attempt::wait)
        .and_then(|()| grow_file_system(draft, volume, attachments));
    draft.follow(&verdict);
    volume.status.conditions.set_if_waiting(ConditionType::Resized, verdict, draft.now);
}

fn refusal(volume: &Volume) -> Option<&LastError> {
    let call = &volume.status.call;
    call.retry.last_error.as_ref().filter(|_| call.last == LastCall::Refused(Method::ControllerExpandVolume))
}

fn grow_disk(draft: &mut Draft, volume: &mut Volume, attachments: &Attachments) -> Result<(), Attempt> {
    let (Some(capacity), Some(disk)) = (shortfall(volume), volume.status.external_id.clone()) else { return Ok(()) };
    let plugin = needs::plugin(draft, &volume.spec.plugin)?;
    if !plugin.can(Capability::ControllerGrow)
        && plugin.can(Capability::NodeGrow)
        && plugin.status.knowledge().is_complete()
    {
        volume.status.growing_to = Some(capacity);
        return Ok(());
    }
    needs::capability(plugin, Capability::ControllerGrow, "spec.capacity", "grow volumes")?;
    if let Some(attachment) = attachments.iter().next().filter(|_| needs_offline(draft, volume)) {
        // Another restart would only meet the same refusal.
        if let Some(error) = refusal(volume) {
            let message = format!("the plugin refused ControllerExpandVolume: {}; check spec.capacity", error.text);
            return Err(Wait::new(Reason::Refused, message).into());
        }
        let message = format!("plugin {} grows a volume only while it is detached; restart its job", plugin.name());
        return Err(Wait::new(Reason::GrowsOffline, message).on(attachment.reference()).into());
    }
    let request = Request::Grow { disk, capacity, shape: shape(volume, plugin) };
    Err(disk::ask(draft, volume, request, false))
}

fn grow_file_system(draft: &mut Draft, volume: &mut Volume, attachments: &Attachments) -> Result<(), Wait> {
    let Some(size) = volume.status.growing_to else { return Ok(()) };
    let mounted = attachments.iter().filter(|attachment| attachment.status.phase != AttachmentPhase::Detaching);
    let reports: Vec<_> = mounted.map(|attachment| (attachment, draft.facts.volumes.get(&attachment.id()))).collect();
    if reports.is_empty() {
        if has_controller_growth(draft, volume) {
            volume.status.capacity = Some(size);
        }
        return Err(Wait::new(Reason::GrowsOnNode, format!("the file system grows to {size} at the next mount")));
    }
    match reports.iter().find(|(_, report)| report.is_none_or(|report| report.grown_to < Some(size))) {
        Some((attachment, report)) => {
            Err(report.and_then(|report| report.waiting.as_deref().cloned()).unwrap_or_else(|| {
                Wait::new(
                    Reason::GrowsOnNode,
                    format!("the file system grows to {size} on node {}", attachment.spec.node),
                )
                .on(attachment.reference())
            }))
        }
        None => {
            finish(draft, volume, size);
            Ok(())
        }
    }
}
