//! Pausing the tasks that have `quiesce` while a Snapshot of their volume is taken.
//!
//! A Snapshot asks an allocation for a numbered pause, or joins the one that it has. The allocation releases the pause
//! once all who have joined are taken, and its node then says whether the tasks were paused until that moment. The
//! release comes after the driver's answer, so that proves the order with no clock.

use std::sync::Arc;
use std::time::Duration;

use super::cause::waiting_on;
use super::draft::{Draft, Topic};
use super::reach;
use super::volume::claim_of;
use crate::api::{
    Allocation, AllocationPhase, ConditionType, Kind, Pause, PauseReport, PauseShare, Reason, Ref, Snapshot, Wait,
};
use crate::view::View;

/// How long a Snapshot waits for those of its allocation's other volumes, so that one pause covers them all.
const GATHERING: Duration = Duration::from_millis(500);
/// The pauses of one Snapshot begin in one transaction.
const MOST_PAUSED: usize = 16;

/// Succeeds once CreateSnapshot may be called.
pub fn await_pauses(draft: &mut Draft, snapshot: &mut Snapshot) -> Result<(), Wait> {
    let status = &snapshot.status;
    if status.pauses.is_empty() {
        // An earlier call may have taken the snapshot already.
        let is_too_late = status.consistent.is_some() || status.origin.is_some() || snapshot.is_deleting();
        return if is_too_late { Ok(()) } else { ask(draft, snapshot) };
    }
    match status.pauses.iter().find(|share| report_of(draft.view, snapshot, share).is_none()) {
        Some(share) => Err(pausing(snapshot, share, "quiesce.before")),
        None => Ok(()),
    }
}

fn pausing(snapshot: &Snapshot, share: &PauseShare, hook: &str) -> Wait {
    let allocation = Ref::new(Kind::Allocation, &snapshot.key().sibling(&share.allocation));
    Wait::new(Reason::Pausing, format!("{allocation} is running {hook}")).on(allocation)
}

fn to_pause<'a>(view: &'a View, snapshot: &Snapshot) -> Vec<&'a Arc<Allocation>> {
    let Some(volume) = &snapshot.spec.volume else { return Vec::new() };
    let has_hooks = |allocation: &Allocation| {
        let tasks = allocation.spec.tasks.iter().filter(|task| task.quiesce.is_some());
        tasks
            .flat_map(|task| &task.mounts)
            .any(|mount| allocation.spec.volume_of(mount).is_some_and(|it| it.name == *volume))
    };
    let users = view.allocations_using_volume(&snapshot.key().sibling(volume)).iter();
    users
        .filter(|user| matches!(user.status.phase, AllocationPhase::Running | AllocationPhase::Lost) && has_hooks(user))
        .filter(|user| claim_of(view, user, volume).is_some())
        .collect()
}

fn ask(draft: &mut Draft, snapshot: &mut Snapshot) -> Result<(), Wait> {
    let allocations = to_pause(draft.view, snapshot);
    if allocations.len() > MOST_PAUSED {
        conclude(draft, snapshot, Some(format!("more than {MOST_PAUSED} allocations would have had to pause")));
        return Ok(());
    }
    let asked_at = snapshot.metadata.creation_timestamp.unwrap_or_default();
    let has_other_volumes = allocations.iter().any(|it| it.spec.volumes.len() > 1 && it.wanted_pause().is_none());
    if has_other_volumes && (asked_at..asked_at + GATHERING).contains(&draft.now) {
        draft.wake_at(asked_at + GATHERING);
        return Err(Wait::new(Reason::Pausing, "it waits a moment for snapshots of its job's other volumes"));
    }
    for allocation in &allocations {
        let Some(pause) = allocation.status.pause.as_deref() else { continue };
        let is_over = pause.released || pause.report.as_ref().is_some_and(|report| report.ended);
        if let Some(earlier) = sharers(draft.view, allocation, pause.number).next().filter(|_| is_over) {
            return Err(waiting_on(draft, earlier, Reason::Pausing, "is ending its pause"));
        }
    }
    for allocation in allocations {
        let mut asked = Allocation::clone(allocation);
        let last = asked.status.pause.take().unwrap_or_default();
        let is_open = last.number > 0 && !last.released && last.report.as_ref().is_none_or(|report| !report.ended);
        let pause = if is_open { *last } else { Pause { number: last.number + 1, ..Pause::default() } };
        snapshot.status.pauses.push(PauseShare {
            allocation: asked.name().clone(),
            uid: asked.id(),
            number: pause.number,
        });
        asked.status.pause = Some(pause.into());
        // Joining rewrites the Allocation too, so that it cannot cross with the release.
        draft.write(asked);
    }
    snapshot.status.pauses.first().map_or(Ok(()), |share| Err(pausing(snapshot, share, "quiesce.before")))
}

fn allocation_of<'a>(view: &'a View, snapshot: &Snapshot, share: &PauseShare) -> Option<&'a Arc<Allocation>> {
    view.allocations.get(&snapshot.key().sibling(&share.allocation)).filter(|found| found.id() == share.uid)
}

fn report_of<'a>(view: &'a View, snapshot: &Snapshot, share: &PauseShare) -> Option<&'a PauseReport> {
    allocation_of(view, snapshot, share)?.status.pause.as_ref()?.report.as_ref().filter(|it| it.number == share.number)
}

/// The Snapshots that take part in this pause of the allocation.
fn sharers<'a>(view: &'a View, allocation: &'a Allocation, number: u64) -> impl Iterator<Item = &'a Arc<Snapshot>> {
    let all =
        allocation.spec.volumes.iter().flat_map(|used| view.snapshots_of_volume(&allocation.key().sibling(&used.name)));
    all.filter(move |it| it.status.pauses.iter().any(|share| share.uid == allocation.id() && share.number == number))
}

/// Decides `consistent` as soon as that can be done. Fails while a snapshot that has been taken waits for the word.
pub fn follow(draft: &mut Draft, snapshot: &mut Snapshot) -> Result<(), Wait> {
    let is_taken = snapshot.status.external_id.is_some();
    let mut awaited = None;
    for share in snapshot.status.pauses.clone() {
        let record = Ref::new(Kind::Allocation, &snapshot.key().sibling(&share.allocation));
        draft.watch(Topic::Record(record.clone()));
        let can_report = allocation_of(draft.view, snapshot, &share).is_some_and(|allocation| {
            !allocation.status.phase.is_finished()
                && allocation.status.conditions.reason() != Some(Reason::AgentFailing)
                && is_present(draft, allocation)
        });
        let fault = match report_of(draft.view, snapshot, &share).filter(|report| report.ended) {
            Some(PauseReport { fault: None, .. }) if is_taken => continue,
            Some(report) => report.fault.clone().unwrap_or_else(|| "its pause ended early".into()),
            None if !can_report => "it has stopped, or its node is out of service".into(),
            None => {
                awaited = Some(pausing(snapshot, &share, "quiesce.after"));
                continue;
            }
        };
        conclude(draft, snapshot, Some(format!("{record}: {fault}")));
        return Ok(());
    }
    match awaited {
        Some(wait) if is_taken => return Err(wait),
        None if !snapshot.status.pauses.is_empty() => conclude(draft, snapshot, None),
        _ => {}
    }
    Ok(())
}

fn is_present(draft: &mut Draft, allocation: &Allocation) -> bool {
    draft.watch(Topic::Record(Ref::new(Kind::Node, &crate::view::global(&allocation.spec.node))));
    reach::absence(draft.view, &allocation.spec.node).is_none()
}

fn conclude(draft: &mut Draft, snapshot: &mut Snapshot, fault: Option<String>) {
    snapshot.status.pauses.clear();
    snapshot.status.consistent = Some(fault.is_none());
    if let Some(fault) = fault {
        let message = format!("{fault}; the snapshot is as after a power cut");
        draft.warn(snapshot, "NotPaused", message.clone());
        snapshot.status.conditions.set(
            ConditionType::Consistent,
            Err(Wait::new(Reason::NotPaused, message)),
            draft.now,
        );
    }
}

/// Leaves the pauses of a snapshot that was not taken, so that no task is paused while its call backs off.
pub fn leave(snapshot: &mut Snapshot) {
    snapshot.status.pauses.clear();
    snapshot.status.consistent = None;
    snapshot.status.conditions.remove(ConditionType::Consistent);
}

/// Takes in the node's report, and releases the allocation's pause once no Snapshot has yet to be taken in it.
pub fn tend(draft: &mut Draft, stored: &Allocation, allocation: &mut Allocation) {
    let Some(pause) = allocation.status.pause.as_deref_mut() else { return };
    let report = draft.facts.allocations.get(&stored.id()).and_then(|report| report.details.pause.as_deref());
    if let Some(report) = report.filter(|report| report.number == pause.number) {
        pause.report = Some(report.clone());
    }
    match sharers(draft.view, stored, pause.number).find(|snapshot| snapshot.status.external_id.is_none()) {
        Some(untaken) if !pause.released => draft.watch(Topic::Record(untaken.reference())),
        _ => pause.released = true,
    }
}
