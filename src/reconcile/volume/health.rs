//! Whether a volume that has its disk can really be used, going by what its nodes report.

use crate::api::{Attachment, AttachmentPhase, ConditionType, LastCall, Method, Reason, Volume, Wait, overlap};
use crate::reconcile::draft::Draft;
use crate::reconcile::reach;

/// Copies the agent's findings into the Attachment's conditions. Without a report the stored findings stand, as they do
/// under a new leader.
pub fn take_report(draft: &Draft, attachment: &mut Attachment) {
    let Some(report) = draft.facts.volumes.get(&attachment.id()) else { return };
    for (r#type, finding) in [(ConditionType::Mounted, &report.mount_fault), (ConditionType::Healthy, &report.warning)]
    {
        let verdict = finding.as_deref().cloned().map_or(Ok(()), Err);
        attachment.status.conditions.set_if_waiting(r#type, verdict, draft.now);
    }
}

/// Whether an `Attached` Attachment is ready.
pub fn of_attachment(draft: &Draft, attachment: &Attachment) -> Result<(), Wait> {
    if let Some(absence) = reach::absence(draft.view, &attachment.spec.node) {
        return Err(absence.wait);
    }
    let unreadable = draft.facts.volumes.get(&attachment.id()).and_then(|report| report.unreadable_order());
    unreadable.cloned().or_else(|| attachment.status.conditions.unmet(ConditionType::Mounted)).map_or(Ok(()), Err)
}

/// Succeeds if the disk is where it was asked for, some node can reach it, and its mounts answer.
pub fn check<'a>(
    draft: &mut Draft,
    volume: &Volume,
    attachments: impl Iterator<Item = &'a Attachment> + Clone,
) -> Result<(), Wait> {
    reach::of_volume(draft, volume, attachments.clone())?;
    if let Some(fault) = first_finding(draft, attachments.clone(), ConditionType::Mounted) {
        return Err(fault);
    }
    if let Some(first) = attachments.clone().next().filter(|_| attachments.clone().all(cannot_attach)) {
        let error = first.status.call.retry.last_error.as_ref().map_or("", |error| &error.text);
        let message = format!("it cannot be attached to node {}: {error}", first.spec.node);
        return Err(Wait::new(Reason::CallFailed, message).on(first.reference()));
    }
    if !volume.status.transferred && !overlap(&volume.spec.topology, &volume.status.topology) {
        let [asked, made] = [&volume.spec.topology, &volume.status.topology].map(|places| reach::spelled(places));
        let message = format!("spec.topology asks for {asked}, and the plugin made the disk in {made}");
        return Err(Wait::new(Reason::WrongPlace, message));
    }
    Ok(())
}

fn cannot_attach(attachment: &Attachment) -> bool {
    let attach = Method::ControllerPublishVolume;
    let call = &attachment.status.call;
    attachment.status.phase == AttachmentPhase::Attaching
        && (call.keeps_failing(attach) || call.last == LastCall::Refused(attach))
}

/// Shows on the Volume what the driver says of it on any node.
pub fn pass_on_warning<'a>(draft: &mut Draft, volume: &mut Volume, attachments: impl Iterator<Item = &'a Attachment>) {
    let attached = attachments.filter(|attachment| attachment.status.phase == AttachmentPhase::Attached);
    let warning = first_finding(draft, attached, ConditionType::Healthy);
    if let Some(warning) = warning.as_ref().filter(|_| volume.status.conditions.get(ConditionType::Healthy).is_none()) {
        draft.warn(volume, &warning.reason.to_string(), warning.message.clone());
    }
    volume.status.conditions.set_if_waiting(ConditionType::Healthy, warning.map_or(Ok(()), Err), draft.now);
}

/// What an absent node last found is out of date, and is left out.
fn first_finding<'a>(
    draft: &Draft,
    mut attachments: impl Iterator<Item = &'a Attachment>,
    r#type: ConditionType,
) -> Option<Wait> {
    attachments.find_map(|attachment| {
        let node = &attachment.spec.node;
        let wait = attachment.status.conditions.unmet(r#type).filter(|_| reach::absence(draft.view, node).is_none())?;
        Some(Wait::new(wait.reason, format!("on node {node}: {}", wait.message)).on(attachment.reference()))
    })
}
