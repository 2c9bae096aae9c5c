//! What must be true of every step. `plan` asserts it in unit tests and in the simulation.
//!
//! These rules are stated apart from the code that keeps them, and look only at the view and at the finished step.

use super::liveness::is_off;
use super::{Call, Facts, Step, Verdict};
use crate::api::{
    Allocation, Attachment, AttachmentPhase, AttachmentSpec, Attempts, Claim, CsiMethod, DiskState, Effect, Kind,
    LastCall, Object, OnNodeLoss, Reclaim, Ref, Request, Spec, Volume, VolumeSpec, Write,
};
use crate::view::{View, disk_key, global};

type Checked = Result<(), &'static str>;

pub fn assert_hold(view: &View, facts: &Facts, subject: &Ref, step: &Step) {
    if let Err(rule) = check(view, facts, step).and_then(|()| check_outcome(view, facts, subject, step)) {
        panic!("a step breaks the rule that {rule}: {step:?}");
    }
}

/// The first rule that `step` breaks.
pub fn check(view: &View, facts: &Facts, step: &Step) -> Checked {
    fits_in_a_transaction(facts, step)?;
    for write in &step.txn.writes {
        match write {
            Write::Put(Object::Allocation(new)) => check_allocation(view, new)?,
            Write::Put(Object::Attachment(new)) => check_attachment(view, step, new)?,
            Write::Put(Object::Volume(new)) => check_disk(view, facts, step, new)?,
            Write::Delete(gone) if gone.kind == Kind::Volume => {
                require(view.attachments_of_volume(&gone.key()).is_empty(), "a Volume outlasts its Attachments")?;
            }
            _ => {}
        }
    }
    step.call.as_ref().map_or(Ok(()), |call| check_call(view, facts, step, call))
}

fn require(holds: bool, rule: &'static str) -> Checked {
    if holds { Ok(()) } else { Err(rule) }
}

fn fits_in_a_transaction(facts: &Facts, step: &Step) -> Checked {
    let limit = facts.txn_limit.0;
    let bytes: usize = step.txn.puts().map(|object| serde_json::to_vec(object).unwrap().len()).sum();
    let records = step.txn.guards.len().max(step.txn.writes.len());
    require(records <= limit.records && bytes <= limit.bytes, "a step fits in one transaction")
}

/// A lost outcome makes an undo wait for the whole landing window. Recovery takes none in, since it trusts no record.
fn check_outcome(view: &View, facts: &Facts, subject: &Ref, step: &Step) -> Checked {
    let ended = facts.calls.get(subject).filter(|state| state.result.is_some());
    let Some(ended) = ended.filter(|_| !step.leaves_outcome && !view.is_recovering()) else { return Ok(()) };
    let key = subject.key();
    let attachments = view.attachments_of_volume(&key).iter().map(|it| Object::Attachment(it.clone()));
    let caller = view.object(subject).into_iter().chain(attachments).find(|it| it.metadata().uid == ended.call.subject);
    let method = ended.call.method();
    // A transaction whose answer was lost may have stored the outcome already.
    let is_under_way = |it: &Attempts| {
        [LastCall::Unconfirmed(method), LastCall::Refused(method)].contains(&it.last) && it.retry.at.is_none()
    };
    let Some(caller) = caller.filter(|it| it.attempts().is_some_and(is_under_way)) else { return Ok(()) };
    let is_stored = step.txn.writes.iter().any(|write| match write {
        Write::Put(new) => new.reference() == caller.reference() && new.attempts() != caller.attempts(),
        Write::Delete(gone) => *gone == caller.reference(),
    });
    require(is_stored, "the outcome of a call is stored before it is forgotten")
}

fn check_allocation(view: &View, new: &Allocation) -> Checked {
    let Some(old) = view.allocations.get(&new.key()) else { return Ok(()) };
    require(
        !old.status.phase.is_finished() || new.status.phase == old.status.phase,
        "a finished allocation stays finished",
    )?;
    require(!old.is_deleting() || new.is_deleting(), "a stop is never taken back")
}

fn check_disk(view: &View, facts: &Facts, step: &Step, new: &Volume) -> Checked {
    let Some(old) = view.volumes.get(&new.key()) else { return Ok(()) };
    let Some((old_disk, _)) = old.disk_state().id().zip(new.disk_state().id()).filter(|(old, new)| old != new) else {
        return Ok(());
    };
    require(old.is_closed(), "only a closed volume gets another disk")?;
    let is_kept =
        step.txn.puts().filter_map(VolumeSpec::find_in).any(|it| it.disk() == Some(old_disk) && !it.is_deleting());
    require(is_kept, "the disk from before a switch keeps a Volume")?;
    let is_off = |it: &Attachment| view.node(&it.spec.node).is_some_and(|node| is_off(facts, node));
    require(view.attachments_of_volume(&old.key()).iter().all(|it| is_off(it)), "no disk is switched under a live node")
}

fn check_attachment(view: &View, step: &Step, new: &Attachment) -> Checked {
    let old = view.attachments.get(&new.key());
    let is_detaching = |attachment: &Attachment| attachment.status.phase == AttachmentPhase::Detaching;
    require(
        old.is_none_or(|old| !is_detaching(old)) || is_detaching(new),
        "an Attachment never returns from Detaching",
    )?;
    let had_call = old.is_some_and(|old| old.status.call.last != LastCall::NeverCalled);
    require(!had_call || new.status.call.last != LastCall::NeverCalled, "an undo that is owed is never forgotten")?;

    // A Transfer hands an Attachment over to the Volume that keeps the old disk, under another name.
    let old = old.or_else(|| view.attachments_on_node(&global(&new.spec.node)).iter().find(|it| it.uid() == new.uid()));
    let mut new_claims = new.status.claims.iter().filter(|claim| old.is_none_or(|old| !old.is_claimed_by(claim.uid)));
    if new_claims.next().is_none() {
        return Ok(());
    }
    require(!is_detaching(new), "nobody is granted an Attachment that is leaving")?;
    let volume = step.txn.puts().filter_map(VolumeSpec::find_in).find(|volume| volume.key() == new.volume_key());
    let volume = volume.ok_or("every grant rewrites its Volume")?;
    require(matches!(volume.disk_state(), DiskState::Present(_)), "only a whole disk is granted")?;
    check_access_mode(view, step, volume)
}

fn check_access_mode(view: &View, step: &Step, volume: &Volume) -> Checked {
    let changed: Vec<_> = step.txn.puts().filter_map(AttachmentSpec::find_in).collect();
    let stored = view.attachments_of_volume(&volume.key()).iter();
    let unchanged = stored.filter(|stored| changed.iter().all(|new| new.key() != stored.key()));
    let all: Vec<_> = unchanged.chain(changed.iter().copied()).collect();
    let claims = || all.iter().flat_map(|attachment| &attachment.status.claims);
    let access = volume.spec.access_mode.access();
    let is_admitted = access.nodes.admits(all.len()) && access.allocations.admits(claims().count());
    // A restore can leave two writers, of which one is being stopped. A reader may still be granted beside them.
    let is_new =
        |claim: &&Claim| view.attachments_of_volume(&volume.key()).iter().all(|old| !old.is_claimed_by(claim.uid));
    let writers = || claims().filter(|claim| !claim.read_only);
    let adds_writer = writers().any(|claim| is_new(&claim));
    require(
        is_admitted && (!adds_writer || access.writers.admits(writers().count())),
        "a grant keeps to the access mode",
    )
}

fn check_call(view: &View, facts: &Facts, step: &Step, call: &Call) -> Checked {
    if call.method().effect() == Effect::Reads {
        return Ok(());
    }
    let subject = step.txn.puts().find(|object| object.metadata().uid == call.subject);
    let attempts = subject.and_then(Object::attempts);
    let has_intent = attempts.is_some_and(|attempts| attempts.last.is_of(call.method()) && attempts.window.is_some());
    require(has_intent, "a call's intent is stored with it")?;
    match (&call.call.request, subject) {
        (Request::Detach { .. }, Some(Object::Attachment(attachment))) => {
            require(attachment.status.phase == AttachmentPhase::Detaching, "only a Detaching Attachment is detached")?;
            let is_safe = attachment.is_released_by_node() || rests_on_silent_node(view, facts, step, attachment);
            require(is_safe, "a disk is detached only once its node has let go or is cut off")
        }
        (Request::DeleteVolume { disk }, Some(Object::Volume(volume))) => {
            require(
                volume.is_deleting() && volume.spec.reclaim == Reclaim::Delete,
                "a disk is deleted only when asked",
            )?;
            require(
                view.attachments_with_disk(&disk_key(&call.plugin, disk)).is_empty(),
                "an attached disk is not deleted",
            )
        }
        (Request::DeleteSnapshot { .. }, Some(Object::Snapshot(snapshot))) => require(
            snapshot.is_deleting() && snapshot.spec.reclaim == Reclaim::Delete,
            "a snapshot is deleted only when asked",
        ),
        _ => Ok(()),
    }
}

fn rests_on_silent_node(view: &View, facts: &Facts, step: &Step, attachment: &Attachment) -> bool {
    let Some(node) = view.node(&attachment.spec.node) else { return false };
    let has_been_silent_for_long_enough = || {
        let plugin =
            view.plugin(&attachment.spec.plugin).filter(|plugin| plugin.spec.on_node_loss == OnNodeLoss::Detach);
        plugin.zip(facts.nodes.get(node.name())).is_some_and(|(plugin, presence)| {
            presence.verdict != Verdict::Alive && facts.uptime >= presence.heard + plugin.spec.detach_after.0
        })
    };
    let is_guarded = step.txn.guards.contains(&(node.reference(), node.metadata.resource_version));
    is_guarded && (is_off(facts, node) || has_been_silent_for_long_enough())
}
