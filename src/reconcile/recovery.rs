//! After a restore the records may be out of date. Before anything moves, they are made to agree with what the nodes
//! hold, so that an old backup cannot start a second writer.

use std::collections::HashSet;
use std::time::Duration;

use super::draft::Draft;
use super::liveness::is_off;
use super::{Cost, Journal, Topic};
use crate::api::{
    AccessMode, Attachment, AttachmentPhase, Epoch, HeldVolume, Name, Node, Object, Reason, Wait, fitted, short_digest,
};
use crate::view::{View, disk_key, global};

/// Agents redial once a second, so those that joined after the backup have been heard by then, if they are up.
pub const LISTEN_FOR: Duration = Duration::from_secs(3);

pub fn plan(draft: &mut Draft, stored: &Epoch) {
    if !stored.spec.recovering {
        return;
    }
    if stored.status.observed_generation == 0 && lift_fences(draft) {
        return draft.write(stored.clone());
    }
    let mut epoch = stored.clone();
    epoch.status.observed_generation = epoch.metadata.generation;
    let verdict = match draft.view.nodes.iter().find(|node| is_awaited(draft, node)) {
        Some(node) => {
            let state = if node.spec.fenced { "been found silent" } else { "been fenced" };
            let message = format!("a backup was restored, and node {} has neither reported nor {state}", node.name());
            Err(Wait::new(Reason::Recovering, message).on(node.reference()))
        }
        None if draft.facts.uptime < LISTEN_FOR => {
            draft.wake_at(draft.now + (LISTEN_FOR - draft.facts.uptime) + Duration::from_millis(1));
            Err(repairing())
        }
        None => {
            repair(draft);
            draft.watch(Topic::Record(stored.reference()));
            if draft.has_writes() { Err(repairing()) } else { Ok(()) }
        }
    };
    epoch.spec.recovering = verdict.is_err();
    draft.set_ready(&mut epoch, verdict);
    if draft.has_writes() {
        draft.write(epoch);
    } else {
        draft.save(stored, epoch);
    }
}

/// Lifts the fences in the restored records, and returns whether it lifted any. A fence says that a machine is off now,
/// and a machine that was fenced in the backup may have been turned on since.
fn lift_fences(draft: &mut Draft) -> bool {
    for fenced in draft.view.nodes.iter().filter(|node| node.spec.fenced) {
        let mut node = Node::clone(fenced);
        node.spec.fenced = false;
        node.metadata.generation += 1;
        // Reserve room for the node's event too.
        draft.reserve(Cost::GUARD);
        if !draft.try_write(node) {
            break;
        }
        draft.warn(fenced, "Unfenced", "a backup was restored; if the machine is still off, fence it again");
    }
    draft.has_writes()
}

pub fn repairing() -> Wait {
    Wait::new(Reason::Recovering, "a backup was restored, and is being compared with what the nodes hold")
}

fn is_awaited(draft: &Draft, node: &Node) -> bool {
    !is_off(draft.facts, node) && !node.status.identity.is_empty() && journal(draft, node.name()).is_none()
}

pub fn journal<'a>(draft: &Draft<'a>, node: &Name) -> Option<&'a Journal> {
    draft.facts.nodes.get(node)?.journal.as_ref()
}

/// Whether the record is planned as usual during recovery, because nothing that it does can harm a disk.
pub fn leaves_alone(view: &View, object: &Object) -> bool {
    match object {
        Object::Allocation(allocation) => allocation.spec.is_free_of_storage(),
        Object::Job(job) => {
            job.spec.tasks.iter().all(|task| task.mounts.is_empty() && task.csi_plugin.is_none())
                && job.spec.volume_templates.is_empty()
                && view.allocations_of_job(&job.key()).iter().all(|allocation| allocation.spec.is_free_of_storage())
        }
        _ => false,
    }
}

/// Repairs as much as fits in one transaction. Whatever is in doubt is stopped and detached, and starts afresh after
/// recovery.
fn repair(draft: &mut Draft) {
    let view = draft.view;
    for node in view.nodes.iter() {
        let Some(journal) = journal(draft, node.name()) else { continue };
        for held in journal.volumes.iter().filter(|held| held.spec.node == *node.name()) {
            let is_known = view.attachments_on_node(&node.key()).iter().any(|known| known.id() == held.uid);
            if !is_known {
                adopt(draft, held);
            }
        }
    }
    if draft.has_writes() {
        return;
    }
    let mut to_stop = HashSet::new();
    for attachment in view.attachments.iter() {
        let mut repaired = Attachment::clone(attachment);
        if is_in_doubt(draft, attachment) {
            repaired.status.phase = AttachmentPhase::Detaching;
            to_stop.extend(attachment.status.claims.iter().map(|claim| claim.uid));
        }
        // The attach may have been made, or undone, since the backup. So the detach is owed, and the attach is
        // repeated.
        repaired.assume_attached();
        if repaired.spec.attach && repaired.status.phase == AttachmentPhase::Attached {
            repaired.status.phase = AttachmentPhase::Attaching;
        }
        if repaired != **attachment {
            draft.try_write(repaired);
        }
    }
    // An allocation that is free of storage has been ordered already, so its node starts it again if it has to.
    for allocation in view.allocations.iter().filter(|it| it.is_wanted() && !it.spec.is_free_of_storage()) {
        let is_gone = journal(draft, &allocation.spec.node).is_some_and(|j| !j.allocations.contains(&allocation.id()));
        if is_gone || to_stop.contains(&allocation.id()) {
            draft.try_delete(Object::Allocation(allocation.clone()));
        }
    }
}

/// Creates a record for an attachment that a node holds and the backup lacks, so that it is unmounted and detached in
/// the usual order.
fn adopt(draft: &mut Draft, held: &HeldVolume) {
    // Its name may be that of an earlier attachment, which has an undo of its own.
    let key = held.key.sibling(&fitted(&held.key.name, &short_digest(&held.uid, 6)));
    let mut attachment = draft.make(&key, held.spec.clone());
    attachment.metadata.uid = held.uid.uid();
    attachment.status.phase = AttachmentPhase::Detaching;
    attachment.assume_attached();
    draft.try_write(attachment);
}

fn is_in_doubt(draft: &Draft, attachment: &Attachment) -> bool {
    let Some(journal) = journal(draft, &attachment.spec.node) else { return false };
    let view = draft.view;
    let is_held = journal.volumes.iter().any(|held| held.uid == attachment.id());
    let has_its_allocations = attachment.status.claims.iter().all(|claim| journal.allocations.contains(&claim.uid));
    let mode = view.volumes.get(&attachment.volume_key()).map(|volume| volume.spec.access_mode);
    let disk = disk_key(&attachment.spec.plugin, &attachment.spec.external_id);
    let has_moved_on = view.attachments_with_disk(&disk).iter().any(|other| {
        let excludes = other.spec.node == attachment.spec.node || mode.is_none_or(|mode| mode.is_exclusive(false));
        other.status.phase == AttachmentPhase::Detaching && excludes
    });
    let may_hide_a_writer = mode == Some(AccessMode::MultiNodeSingleWriter)
        && runs_unknown_allocations(view, &attachment.spec.node, journal);
    !is_held || !has_its_allocations || has_moved_on || may_hide_a_writer
}

fn runs_unknown_allocations(view: &View, node: &Name, journal: &Journal) -> bool {
    let known = view.allocations_on_node(&global(node));
    journal.allocations.iter().any(|uid| known.iter().all(|allocation| allocation.id() != *uid))
}
