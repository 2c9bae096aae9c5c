//! The life of a volume's Attachments. Each step down waits until the one before was seen to finish.

use std::sync::Arc;

use super::{grant, growth};
use crate::api::*;
use crate::reconcile::call::{self, Wish};
use crate::reconcile::draft::{Draft, fitted};
use crate::reconcile::liveness::{excuse, has_returned_with_volume};
use crate::reconcile::route::{Route, is_node_local};
use crate::reconcile::{Topic, deadline};
use crate::view::{disk_key, global};

/// Predictable, so that there is only ever one for a volume and a node.
pub fn attachment_key(volume: &Key, node: &Name) -> Key {
    let stem = format!("{}-{node}", volume.name);
    volume.sibling(&fitted(&stem, &short_digest(&(&volume.name, node), 6)))
}

struct Entry<'a> {
    stored: Option<&'a Attachment>,
    planned: Attachment,
    is_gone: bool,
}

/// Working copies of one volume's Attachments.
pub struct Attachments<'a>(Vec<Entry<'a>>);

impl<'a> Attachments<'a> {
    pub fn load(draft: &mut Draft<'a>, volume: &Key) -> Self {
        let stored = draft.view.attachments_of_volume(volume);
        draft.spend(stored.len());
        let entry = |stored: &'a Arc<Attachment>| Entry {
            stored: Some(stored),
            planned: Attachment::clone(stored),
            is_gone: false,
        };
        Self(stored.iter().map(entry).collect())
    }

    /// Those that go in this step count too: what follows from that waits until it is stored.
    pub fn iter(&self) -> impl Iterator<Item = &Attachment> + Clone {
        self.0.iter().map(|entry| &entry.planned)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Attachment> {
        self.0.iter_mut().map(|entry| &mut entry.planned)
    }

    pub fn add(&mut self, planned: Attachment) {
        self.0.push(Entry { stored: None, planned, is_gone: false });
    }

    /// Takes in what has finished: calls, allocations and unmounts.
    pub fn let_go(&mut self, draft: &mut Draft, mut volume: Option<&mut Volume>) {
        let mut room = share_of_room(draft);
        self.0.sort_by_key(|entry| {
            draft.facts.calls.get(draft.subject).is_none_or(|s| s.call.subject != entry.planned.uid())
        });
        for entry in &mut self.0 {
            if room == 0 {
                break;
            }
            let attachment = &mut entry.planned;
            let is_detached = take_outcome(draft, attachment, volume.as_deref_mut());
            call::follow_window(draft, &mut attachment.status.call, &attachment.spec.plugin);
            drop_finished_claims(draft, attachment);
            if is_unwanted(draft, attachment, volume.as_deref()) {
                attachment.status.phase = AttachmentPhase::Detaching;
            }
            let unmounted = draft.facts.volumes.get(&attachment.uid()).is_some_and(|report| report.unmounted);
            attachment.status.unmounted |= unmounted && attachment.status.phase == AttachmentPhase::Detaching;
            let is_done = is_detached && !has_returned_with_volume(draft, attachment);
            entry.is_gone = is_done || is_abandoned(draft, attachment, volume.as_deref_mut());
            room -= usize::from(entry.is_gone || entry.stored != Some(&entry.planned));
        }
        self.0.sort_by(|a, b| a.planned.name().cmp(b.planned.name()));
    }

    /// Makes the next call, and says of each Attachment what it waits for.
    pub fn advance(&mut self, draft: &mut Draft, volume: Option<&Volume>) {
        let leaving =
            self.iter().find(|other| other.status.phase == AttachmentPhase::Detaching).map(Attachment::reference);
        let mut room = share_of_room(draft);
        for entry in self.0.iter_mut().filter(|entry| !entry.is_gone) {
            let attachment = &mut entry.planned;
            if room == 0 && entry.stored == Some(attachment) {
                continue;
            }
            let verdict = match (attachment.status.phase, volume) {
                (AttachmentPhase::Attached, _) => {
                    let report = draft.facts.volumes.get(&attachment.uid());
                    report.and_then(VolumeReport::unreadable_order).cloned().map_or(Ok(()), Err)
                }
                (AttachmentPhase::Attaching, Some(volume)) => Err(attach(draft, attachment, volume, leaving.as_ref())),
                _ => match detach(draft, attachment, volume) {
                    Ok(()) => {
                        entry.is_gone = true;
                        Ok(())
                    }
                    Err(wait) => Err(wait),
                },
            };
            draft.set_ready(attachment, verdict);
            room = room.saturating_sub(usize::from(entry.is_gone || entry.stored != Some(attachment)));
        }
    }

    pub fn save(self, draft: &mut Draft) {
        for Entry { stored, mut planned, is_gone } in self.0 {
            planned.status.observed_generation = planned.metadata.generation;
            if is_gone {
                planned.metadata.deletion_timestamp = Some(draft.now);
                planned.metadata.finalizers.clear();
            }
            if stored != Some(&planned) {
                draft.write(planned);
            }
        }
    }
}

/// How many Attachments one part of a step may change. Each can bring a guard or a stop with it.
fn share_of_room(draft: &Draft) -> usize {
    draft.room() / 8
}

/// Whether the detach is confirmed.
fn take_outcome(draft: &mut Draft, attachment: &mut Attachment, volume: Option<&mut Volume>) -> bool {
    let Some((call, result)) = call::outcome(draft, attachment.uid(), &mut attachment.status.call) else {
        return false;
    };
    let node = &attachment.spec.node;
    match (result, volume) {
        (Ok(Reply::Attached { publish_context }), volume) => {
            attachment.status.publish_context = publish_context.clone();
            if attachment.status.phase == AttachmentPhase::Attaching {
                attachment.status.phase = AttachmentPhase::Attached;
                volume.inspect(|volume| draft.note(volume, "Attached", format!("attached to node {node}")));
            }
            false
        }
        (Ok(_), volume) => {
            if let Some(volume) = volume {
                draft.note(volume, "Detached", format!("detached from node {node}"));
                remember_late_detach(draft, attachment, volume);
            }
            matches!(call.call.request, Request::Detach { .. })
        }
        (Err(error), volume) => {
            volume.inspect(|volume| call::warn_of_failure(draft, volume, call, error));
            false
        }
    }
}

/// A detach that got no answer could undo the next attach to the same node.
fn remember_late_detach(draft: &Draft, attachment: &Attachment, volume: &mut Volume) {
    let node = &attachment.spec.node;
    // After a restore, another Attachment on that node may have left one already.
    let window = deadline::later(draft, late_detach_from(volume, node), attachment.status.call.window());
    volume.status.late_detaches.retain(|late| late.node != *node);
    if let Some(window) = window.and_then(|window| deadline::carry_on(draft, window, &volume.spec.plugin)) {
        volume.status.late_detaches.push(LateDetach::new(node.clone(), window));
    }
}

fn late_detach_from(volume: &Volume, node: &Name) -> Option<Deadline> {
    volume.status.late_detaches.iter().find(|late| late.node == *node).map(LateDetach::window)
}

/// Keeps the windows of late detaches on this leader's clock, and drops those that have closed.
pub fn follow_late_detaches(draft: &mut Draft, volume: &mut Volume) {
    for late in std::mem::take(&mut volume.status.late_detaches) {
        if let Some(window) = deadline::carry_on(draft, late.window(), &volume.spec.plugin) {
            deadline::wake_after(draft, window);
            volume.status.late_detaches.push(LateDetach::new(late.node, window));
        }
    }
}

fn claimant<'a>(draft: &Draft<'a>, attachment: &Attachment, claim: &Claim) -> Option<&'a Arc<Allocation>> {
    draft.view.allocations.get(&attachment.key().sibling(&claim.allocation)).filter(|found| found.uid() == claim.uid)
}

/// An Allocation's record outlasts its claims, so a missing one never got to use the volume.
fn drop_finished_claims(draft: &Draft, attachment: &mut Attachment) {
    let mut claims = std::mem::take(&mut attachment.status.claims);
    claims.retain(|claim| claimant(draft, attachment, claim).is_some_and(|holder| !holder.status.phase.is_finished()));
    attachment.status.claims = claims;
}

fn is_unwanted(draft: &mut Draft, attachment: &Attachment, volume: Option<&Volume>) -> bool {
    let claims = &attachment.status.claims;
    if claims.is_empty() {
        // It stays for a user that is next in line on the same node, unless that user needs a fresh mount.
        let reusable =
            volume.filter(|volume| grant::is_current(attachment, volume) && !growth::needs_offline(draft, volume));
        return !reusable.is_some_and(|volume| grant::is_next_in_line(draft, volume, attachment));
    }
    // The claims stay until the detach is confirmed: until then, their holders may still write.
    let all_told_to_stop =
        claims.iter().all(|claim| claimant(draft, attachment, claim).is_none_or(|held| held.is_deleting()));
    if all_told_to_stop {
        draft.watch(Topic::Record(Ref::new(Kind::Node, &global(&attachment.spec.node))));
    }
    all_told_to_stop && excuse(draft, attachment).is_ok()
}

fn is_abandoned(draft: &mut Draft, attachment: &Attachment, volume: Option<&mut Volume>) -> bool {
    if !attachment.spec.abandoned {
        return false;
    }
    let holders = attachment.status.claims.iter().filter_map(|claim| claimant(draft, attachment, claim));
    let running: Vec<_> = holders.filter(|holder| !holder.is_deleting()).take(draft.room() / 2).cloned().collect();
    if !running.is_empty() {
        running.into_iter().for_each(|holder| draft.delete(Object::Allocation(holder)));
        return false;
    }
    let AttachmentSpec { external_id, node, .. } = &attachment.spec;
    // An agent that only saw its order withdrawn would hold on to the mount, and with it the task and the plugin.
    let is_told = draft.facts.volumes.get(&attachment.uid()).is_some_and(|report| report.abandoned);
    if !is_told && draft.view.node(node).is_some_and(|node| node.status.heartbeating) {
        return false;
    }
    let message =
        format!("an operator gave up on detaching disk {external_id}; it may still be attached to node {node}");
    draft.warn(attachment, "Abandoned", message.clone());
    if let Some(volume) = volume {
        draft.warn(volume, "Abandoned", message);
        remember_late_detach(draft, attachment, volume);
    }
    true
}

fn attach(draft: &mut Draft, attachment: &mut Attachment, volume: &Volume, leaving: Option<&Ref>) -> Wait {
    let spec = &attachment.spec;
    if let Some(leaving) = leaving.filter(|_| volume.spec.access_mode.access().nodes == Limit::One) {
        return Wait::new(Reason::VolumeInUse, "the volume is still attached to another node").on(leaving.clone());
    }
    let message = "an earlier detach from this node got no answer and may still land, so the attach waits";
    if let Err(wait) = call::await_window(draft, late_detach_from(volume, &spec.node), message) {
        return wait;
    }
    let only_reads = volume.spec.access_mode.access().writers == Limit::None;
    let request = Request::Attach {
        disk: spec.external_id.clone(),
        storage_node: spec.storage_node.clone(),
        shape: spec.shape.clone(),
        read_only: only_reads && draft.view.plugin(&spec.plugin).is_some_and(|p| p.can(Capability::AttachReadOnly)),
        context: volume.status.context.clone(),
    };
    ask(draft, attachment, request, Some(volume))
}

fn is_off(attachment: &Attachment) -> bool {
    attachment.status.unmounted && attachment.status.claims.is_empty()
}

/// Succeeds when there is nothing to undo.
fn detach(draft: &mut Draft, attachment: &mut Attachment, volume: Option<&Volume>) -> Result<(), Wait> {
    let spec = &attachment.spec;
    let was_never_attached = spec.attach && attachment.status.call.method.is_none();
    if was_never_attached {
        return Ok(());
    }
    let mut is_excused = !is_off(attachment);
    if is_excused && let Err(wait) = excuse(draft, attachment) {
        let trouble = draft.facts.volumes.get(&attachment.uid()).and_then(|report| report.waiting.as_deref());
        draft.follow(&Err::<(), _>(wait.clone()));
        return Err(trouble.filter(|_| wait.reason == Reason::WaitingForUnmount).cloned().unwrap_or(wait));
    }
    let (node, uid) = (draft.view.node(&spec.node), attachment.uid());
    let verdict = if spec.attach {
        // A restore can leave two records of one disk on one node, and a driver can give two nodes one id. A detach
        // undoes both.
        let twins = draft.view.attachments_with_disk(&disk_key(&spec.plugin, &spec.external_id)).iter();
        let is_same_place = |other: &AttachmentSpec| other.node == spec.node || other.storage_node == spec.storage_node;
        for twin in twins.filter(|other| is_same_place(&other.spec) && other.uid() != uid && !is_off(other)) {
            excuse(draft, twin).map_err(|wait| wait.on(twin.reference()))?;
            is_excused = true;
        }
        // With no Volume to remember a detach that may still land, this record has to.
        if holder_of_disk(spec, volume).is_none() && !call::is_busy(draft) {
            call::await_window(
                draft,
                attachment.status.call.window(),
                "an earlier call got no answer and may still land",
            )?;
        }
        let request = Request::Detach { disk: spec.external_id.clone(), storage_node: spec.storage_node.clone() };
        Err(ask(draft, attachment, request, volume))
    } else {
        Ok(())
    };
    let acts = verdict.is_ok() || draft.planned_call().as_ref().is_some_and(|call| call.subject == uid);
    node.filter(|_| is_excused && acts).inspect(|node| draft.rest_on(node));
    verdict
}

fn ask(draft: &mut Draft, attachment: &mut Attachment, request: Request, volume: Option<&Volume>) -> Wait {
    let (spec, subject, is_undo) = (&attachment.spec, attachment.metadata.uid, request.method().is_undo());
    let topology = match place_of_disk(draft, spec, volume) {
        Ok(topology) => topology,
        Err(wait) => return wait,
    };
    let route = Route { node: Some(&spec.node), spread: subject.bits(), topology, is_undo };
    let mount_flags = volume.filter(|_| !is_undo).map_or(&[][..], |volume| &volume.spec.mount_flags);
    let wish = Wish {
        subject,
        plugin: &spec.plugin,
        request,
        secret: spec.secret.clone(),
        mount_flags,
        route,
        is_replay: false,
    };
    call::attempt(draft, &mut attachment.status.call, wish).wait()
}

/// After a restore, the Volume of an Attachment's name may be missing, or have another disk or none.
fn holder_of_disk<'a>(spec: &AttachmentSpec, volume: Option<&'a Volume>) -> Option<&'a Volume> {
    volume.filter(|volume| volume.status.external_id.as_ref() == Some(&spec.external_id))
}

/// If no Volume knows the disk, all that is sure is that its node could reach it.
fn place_of_disk<'a>(
    draft: &Draft<'a>,
    spec: &AttachmentSpec,
    volume: Option<&'a Volume>,
) -> Result<&'a [Topology], Wait> {
    if let Some(volume) = holder_of_disk(spec, volume) {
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
