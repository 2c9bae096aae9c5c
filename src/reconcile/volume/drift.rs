//! Compares Attachments with the storage's own list: a disk that should be attached is attached again, and an unknown
//! attachment is reported.

use std::time::Duration;

use super::attachment::Attachments;
use crate::api::{
    AttachmentPhase, Attempts, Capability, ConditionType, DiskId, Key, Metadata, Name, Plugin, Reason, Request,
    Revision, StorageNodeId, Volume, Wait,
};
use crate::reconcile::Sighting;
use crate::reconcile::call::{self, WantedCall};
use crate::reconcile::draft::Draft;
use crate::reconcile::route::Route;
use crate::view::{View, disk_key, global};

/// Asks for the next page of the list when it is due.
pub fn survey(draft: &mut Draft, plugin: &Plugin) {
    let is_listed = plugin.can(Capability::ListPublishedNodes) && plugin.can(Capability::Attach);
    if !is_listed || plugin.is_deployed_without_controller() {
        return;
    }
    let survey = draft.facts.surveys.get(plugin.name()).cloned().unwrap_or_default();
    let interval = plugin.spec.drift_interval.0;
    let remaining = (survey.ended + interval).saturating_sub(draft.facts.uptime);
    if survey.token.is_empty() && !remaining.is_zero() {
        return draft.wake_at(draft.now + remaining + Duration::from_millis(1));
    }
    if draft.view.volumes_of_plugin(&global(plugin.name())).is_empty() {
        return draft.wake_at(draft.now + interval);
    }
    // Instances take turns, since one whose disks are local to its node lists only those.
    let route = Route { node: None, spread: survey.round.into(), topology: &[], is_undo: false };
    let request = Request::ListPublished { token: survey.token };
    let wanted = WantedCall {
        subject: plugin.uid(),
        plugin: plugin.name(),
        request,
        secret: None,
        mount_flags: &[],
        route,
        is_replay: false,
    };
    call::attempt(draft, &mut Attempts::default(), wanted);
}

/// The volumes on one page of the list whose Attachments disagree with it, or whose `InSync` condition reports an
/// earlier disagreement. A disk that is not listed proves nothing, since pages can miss entries.
pub fn sightings(
    view: &View,
    plugin: &Name,
    disks: Vec<(DiskId, Vec<StorageNodeId>)>,
    asked_at: Revision,
) -> Vec<(Key, Sighting)> {
    let sighting = |(disk, mut storage_nodes): (DiskId, Vec<StorageNodeId>)| {
        let volume = view.volumes_with_disk(&disk_key(plugin, &disk)).iter().find(|volume| volume.has_disk())?;
        let mut expected: Vec<_> =
            view.attachments_of_volume(&volume.key()).iter().map(|a| &a.spec.storage_node).collect();
        expected.sort();
        storage_nodes.sort();
        let agrees = storage_nodes.iter().eq(expected) && volume.status.conditions.get(ConditionType::InSync).is_none();
        (!agrees).then(|| (volume.key(), Sighting { storage_nodes, asked_at }))
    };
    disks.into_iter().filter_map(sighting).collect()
}

pub fn compare(draft: &mut Draft, volume: &mut Volume, attachments: &mut Attachments) {
    let Some(sighting) = draft.facts.sightings.get(&volume.key()) else { return };
    let is_unchanged = |metadata: &Metadata| metadata.resource_version <= sighting.asked_at;
    if !is_unchanged(&volume.metadata) || !attachments.iter().all(|attachment| is_unchanged(&attachment.metadata)) {
        return;
    }
    let unknown = sighting.storage_nodes.iter().find(|id| attachments.iter().all(|a| a.spec.storage_node != **id));
    let verdict = unknown.map_or(Ok(()), |id| {
        Err(Wait::new(
            Reason::UnknownAttachment,
            format!("the storage has the disk attached to {id}, which Berth did not ask for"),
        ))
    });
    if let (Err(wait), None) = (&verdict, volume.status.conditions.get(ConditionType::InSync)) {
        draft.warn(volume, "Drift", wait.message.clone());
    }
    volume.status.conditions.set_if_waiting(ConditionType::InSync, verdict, draft.now);

    let attached = attachments.iter_mut().filter(|a| a.spec.attach && a.status.phase == AttachmentPhase::Attached);
    for attachment in
        attached.filter(|attachment| !sighting.storage_nodes.contains(&attachment.spec.storage_node)).take(4)
    {
        attachment.status.phase = AttachmentPhase::Attaching;
        draft.warn(
            volume,
            "Drift",
            format!("the storage has lost the attachment to node {}; attaching again", attachment.spec.node),
        );
    }
}
