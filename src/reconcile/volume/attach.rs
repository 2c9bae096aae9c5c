//! Attaching a disk to a node, and sending the calls of an Attachment.

use super::late_detach;
use crate::api::{
    Attachment, AttachmentSpec, Capability, CsiMethod, Kind, Limit, Reason, Ref, Request, Sensitive, Topology, Volume,
    Wait,
};
use crate::reconcile::call::{self, Attempt, WantedCall};
use crate::reconcile::draft::Draft;
use crate::reconcile::route::{Route, is_node_local};
use crate::view::global;

/// `leaving` is another Attachment of the volume that is still being undone.
pub fn attach(draft: &mut Draft, attachment: &mut Attachment, volume: &Volume, leaving: Option<&Ref>) -> Wait {
    let spec = &attachment.spec;
    if let Some(leaving) = leaving.filter(|_| volume.spec.access_mode.access().nodes == Limit::One) {
        return Wait::new(Reason::VolumeInUse, "the volume is still attached to another node").on(leaving.clone());
    }
    let message = "an earlier detach from this node got no answer and may still land, so the attach waits";
    if let Err(wait) = call::await_window(draft, late_detach::window_on(volume, &spec.node), message) {
        return wait;
    }
    let only_reads = volume.spec.access_mode.access().writers == Limit::None;
    let request = Request::Attach {
        disk: spec.external_id.clone(),
        storage_node: spec.storage_node.clone(),
        shape: spec.shape.clone(),
        read_only: only_reads && draft.view.plugin(&spec.plugin).is_some_and(|p| p.can(Capability::AttachReadOnly)),
        context: volume.status.context.clone().into_inner(),
    };
    ask(draft, attachment, request, Some(volume)).wait()
}

pub fn ask(draft: &mut Draft, attachment: &mut Attachment, request: Request, volume: Option<&Volume>) -> Attempt {
    let spec = &attachment.spec;
    let subject = attachment.uid();
    let is_undo = request.method().is_undo();
    let topology = match place_of_disk(draft, spec, volume) {
        Ok(topology) => topology,
        Err(wait) => return Attempt::Postponed(wait),
    };
    let route = Route { node: Some(&spec.node), spread: subject.bits(), topology, is_undo };
    let mount_flags: &[Sensitive] = match volume {
        Some(volume) if !is_undo => &volume.spec.mount_flags,
        _ => &[],
    };
    let wanted = WantedCall {
        subject,
        plugin: &spec.plugin,
        request,
        secret: spec.secret.clone().into_inner(),
        mount_flags,
        route,
        is_replay: false,
    };
    call::attempt(draft, &mut attachment.status.call, wanted)
}

/// After a restore, the Volume of an Attachment's name may be missing, or have another disk or none.
pub fn volume_of_disk<'a>(spec: &AttachmentSpec, volume: Option<&'a Volume>) -> Option<&'a Volume> {
    volume.filter(|volume| volume.disk_state().id() == Some(&spec.external_id))
}

/// The topology of the Attachment's disk. If no Volume has that disk, all that is known is that the Attachment's node
/// could reach it.
fn place_of_disk<'a>(
    draft: &Draft<'a>,
    spec: &AttachmentSpec,
    volume: Option<&'a Volume>,
) -> Result<&'a [Topology], Wait> {
    if let Some(volume) = volume_of_disk(spec, volume) {
        return Ok(volume.topology());
    }
    if !is_node_local(draft.view, &spec.plugin) {
        return Ok(&[]);
    }
    let instance = draft.view.node(&spec.node).and_then(|node| node.plugin(&spec.plugin));
    instance.map(|instance| std::slice::from_ref(&instance.storage.topology)).ok_or_else(|| {
        let message = format!("plugin {} has not said where node {} and its disks are", spec.plugin, spec.node);
        Wait::new(Reason::NodePluginUnavailable, message).on(Ref::new(Kind::Node, &global(&spec.node)))
    })
}
