//! Service and System jobs: one allocation in each slot, replaced within the budget of `maxUnavailable`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::allocations::{self, JobAllocations, Vacancy, not_ready};
use super::refusal::{self, Refusal};
use super::{backlog, consumers, volumes};
use crate::api::{Allocation, ConditionType, JobStatus, JobType, Kind, Node, Reason, Standing, Wait};
use crate::reconcile::cause::{has_cause, waiting_on};
use crate::reconcile::draft::{Draft, as_count};
use crate::reconcile::{moments, retirement};

/// A task that fails this often in a row is tried on another node.
const FAILURES_BEFORE_MOVING: u32 = 4;
/// After this many moves, the fault is taken to lie with the job and not with its nodes.
const MOST_MOVES: usize = 3;
/// An allocation that has just crashed must stay ready this long before it counts as available.
const STEADY_AFTER_CRASH: Duration = Duration::from_secs(10);
/// How many failed placements one step makes before it stops trying. Further ones would mostly fail for the same
/// reasons.
const MOST_REFUSALS: usize = 16;

/// One index of a Service job, or one node of a System job.
struct Slot<'a> {
    vacancy: Vacancy,
    /// The oldest first. There are two while a plugin instance's successor prepares.
    allocations: Vec<&'a Arc<Allocation>>,
}

struct Rollout<'a, 'b> {
    allocations: &'b mut JobAllocations<'a>,
    /// The slots that count against `maxUnavailable`.
    unavailable: usize,
    /// Those of them that are down with a dead node, and that no other node can take. An update does not wait for them.
    stranded: usize,
    refusals: usize,
}

pub fn plan<'a>(
    draft: &mut Draft<'a>,
    allocations: &mut JobAllocations<'a>,
    status: &mut JobStatus,
) -> Result<(), Wait> {
    let slots = slots(draft, allocations);
    status.desired = as_count(slots.len());
    let may_need_budget = slots
        .iter()
        .flat_map(|slot| &slot.allocations)
        .any(|allocation| reason_to_move(draft, allocations, allocation).is_some());
    let unavailable =
        if may_need_budget { slots.iter().filter(|slot| !is_available(draft, allocations, slot)).count() } else { 0 };
    let outdated = slots
        .iter()
        .filter(|slot| slot.allocations.iter().any(|allocation| allocation.spec.version != allocations.version))
        .count();

    let stranded = if unavailable > 0 && outdated > 0 { count_stranded(draft, allocations, &slots) } else { 0 };
    let mut rollout = Rollout { allocations, unavailable, stranded, refusals: 0 };
    let mut verdict = Ok(());
    let mut highest_urgency = None;
    for slot in &slots {
        let Err(wait) = rollout.tend(draft, slot) else { continue };
        let urgency = Some(urgency(draft, &wait));
        if urgency > highest_urgency {
            highest_urgency = urgency;
            verdict = Err(wait);
        }
    }
    if slots.is_empty() && allocations.job.spec.r#type == JobType::System {
        verdict = Err(Wait::new(Reason::Unplaceable, "no node that is in service matches the job"));
    }
    let updated = progress(draft, allocations, status, &slots, outdated, &verdict);
    status.conditions.set(ConditionType::Updated, updated.clone(), draft.now);
    match updated {
        Err(wait) if wait.reason == Reason::RolloutStalled => Err(wait),
        _ if outdated == 0 => verdict,
        updated => verdict.and(updated),
    }
}

/// How useful a wait is to a user. A Job shows the first of the waits that rank highest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    AllocationIsStarting,
    AllocationHasCause,
    JobIsHeldUp,
}

fn urgency(draft: &Draft, wait: &Wait) -> Urgency {
    match wait.reason {
        Reason::AllocationNotReady if has_cause(draft, wait) => Urgency::AllocationHasCause,
        Reason::AllocationNotReady => Urgency::AllocationIsStarting,
        _ => Urgency::JobIsHeldUp,
    }
}

/// The slots that should be filled, with their allocations. Allocations that belong in no slot are stopped.
fn slots<'a>(draft: &mut Draft<'a>, allocations: &mut JobAllocations<'a>) -> Vec<Slot<'a>> {
    let job = allocations.job;
    let view = draft.view;
    let is_system = job.spec.r#type == JobType::System;
    let mut slots: Vec<_> = if is_system {
        draft.count_reads(view.count(Kind::Node));
        let expects_one = |node: &Node| node.expects_system_jobs() || retirement::lacks_instance(draft, job, node);
        let nodes = view.nodes.iter().filter(|node| job.spec.selects(&node.metadata.labels) && expects_one(node));
        nodes.map(|node| Vacancy { only_on: Some(node.name().clone()), ..Vacancy::default() }).collect()
    } else {
        (0..job.spec.count).map(|index| Vacancy { index, ..Vacancy::default() }).collect::<Vec<_>>()
    }
    .into_iter()
    .map(|vacancy| Slot { vacancy, allocations: Vec::new() })
    .collect();

    let by_node: BTreeMap<_, _> =
        slots.iter().enumerate().filter_map(|(at, slot)| Some((slot.vacancy.only_on.clone()?, at))).collect();
    for allocation in allocations.all.clone().into_iter().filter(|allocation| !allocation.is_deleting()) {
        let at =
            if is_system { by_node.get(&allocation.spec.node).copied() } else { Some(allocation.spec.index as usize) };
        match at.and_then(|at| slots.get_mut(at)).filter(|_| allocation.is_wanted()) {
            Some(slot) => slot.allocations.push(allocation),
            None if allocations.has_room(draft) => allocations.stop(draft, allocation, "the job no longer wants it"),
            None => {}
        }
    }
    let taken: BTreeSet<_> = if is_system {
        allocations.wanted().map(|allocation| allocation.spec.index).collect()
    } else {
        BTreeSet::new()
    };
    let mut free = (0..).filter(|index| !taken.contains(index));
    for slot in &mut slots {
        if slot.allocations.len() > 1 {
            let peers = slot.allocations.clone();
            slot.allocations.sort_by_key(|allocation| {
                (
                    peers.iter().any(|peer| allocations::succeeds(allocation, peer)),
                    draft.facts.moments.creation_order(allocation),
                )
            });
        }
        if is_system {
            slot.vacancy.index =
                slot.allocations.first().map(|allocation| allocation.spec.index).or_else(|| free.next()).unwrap_or(0);
        }
    }
    slots
}

fn is_available(draft: &mut Draft, allocations: &JobAllocations, slot: &Slot) -> bool {
    let [allocation] = slot.allocations.as_slice() else { return is_out_of_service(draft, slot) };
    if !allocation.is_ready() {
        return is_out_of_service(draft, slot);
    }
    let trial = if allocation.spec.version == allocations.version {
        allocations.job.spec.update.min_ready.0
    } else {
        Duration::ZERO
    };
    let steady_after = trial.max(if has_crashed(allocation) { STEADY_AFTER_CRASH } else { Duration::ZERO });
    let remaining = steady_after.saturating_sub(moments::since_readiness_changed(draft, allocation));
    if !remaining.is_zero() {
        moments::wake_after(draft, remaining);
    }
    remaining.is_zero()
}

/// Whether a task has failed lately. The agent resets `failures` once the task has run steadily.
fn has_crashed(allocation: &Allocation) -> bool {
    allocation.status.tasks.iter().any(|task| task.failures > 0)
}

/// A System job's slot on a dead or failing node cannot be filled elsewhere, so it does not use up the budget.
fn is_out_of_service(draft: &Draft, slot: &Slot) -> bool {
    slot.vacancy
        .only_on
        .as_ref()
        .and_then(|node| draft.view.node(node))
        .is_some_and(|node| matches!(node.standing(), Standing::Lost | Standing::Failing))
}

/// How many of a Service job's slots stay down for as long as a dead node does.
fn count_stranded<'a>(draft: &mut Draft<'a>, allocations: &mut JobAllocations<'a>, slots: &[Slot<'a>]) -> usize {
    let view = draft.view;
    let is_dead = |node: &Node| matches!(node.standing(), Standing::Lost | Standing::Failing) || node.spec.fenced;
    if allocations.job.spec.r#type == JobType::System || !view.nodes.iter().any(|node| is_dead(node)) {
        return 0;
    }
    let is_on_dead_node = |it: &&Arc<Allocation>| view.node(&it.spec.node).is_some_and(|node| is_dead(node));
    let suspects = slots.iter().filter(|slot| slot.allocations.iter().all(is_on_dead_node)).take(MOST_REFUSALS);
    let is_stranded = |slot: &&Slot<'a>| match slot.allocations.first() {
        // Until the allocation reads unready, it is not counted as unavailable in the first place.
        Some(lost) if lost.is_ready() => false,
        Some(lost) if volumes::can_be_given_up(draft, lost).is_err() => true,
        lost => {
            let placed = allocations.place(draft, &slot.vacancy, lost.map(|lost| &***lost));
            placed.is_err_and(|wait| wait.reason == Reason::Unplaceable)
        }
    };
    suspects.filter(is_stranded).count()
}

/// Why the allocation should be replaced, if the reason is one that can wait for `maxUnavailable` to allow it.
fn reason_to_move(draft: &Draft, allocations: &JobAllocations, allocation: &Allocation) -> Option<&'static str> {
    let node = draft.view.node(&allocation.spec.node)?;
    if node.is_draining() {
        Some("its node is draining")
    } else if !allocations.job.spec.selects(&node.metadata.labels) {
        Some("its node no longer matches nodeSelector")
    } else {
        (allocation.spec.version != allocations.version).then_some("the job has changed")
    }
}

impl<'a> Rollout<'a, '_> {
    /// Succeeds if the slot has a ready allocation that is left alone.
    fn tend(&mut self, draft: &mut Draft<'a>, slot: &Slot<'a>) -> Result<(), Wait> {
        let is_vacant_anywhere = slot.allocations.is_empty() && slot.vacancy.only_on.is_none();
        let is_hopeless = is_vacant_anywhere && self.refusals >= MOST_REFUSALS && !self.allocations.may_differ();
        let has_room = self.allocations.has_room(draft) && !is_hopeless;
        let result = match slot.allocations.as_slice() {
            [] if self.allocations.is_held_back && backlog::is_new(draft, self.allocations.job, slot.vacancy.index) => {
                Err(backlog::wait(draft))
            }
            [] if has_room => Err(self.allocations.fill(draft, &slot.vacancy)),
            [] => Err(Wait::new(Reason::AllocationNotReady, "copies are being placed")),
            [allocation] if has_room => self.keep_or_replace(draft, slot, allocation),
            [old, .., new] if has_room => Err(self.hand_over(draft, old, new)),
            [.., allocation] => readiness(draft, allocation),
        };
        self.refusals += usize::from(result.as_ref().is_err_and(|wait| wait.reason == Reason::Unplaceable));
        result
    }

    fn keep_or_replace(
        &mut self,
        draft: &mut Draft<'a>,
        slot: &Slot<'a>,
        allocation: &'a Arc<Allocation>,
    ) -> Result<(), Wait> {
        let Some(node) = draft.view.node(&allocation.spec.node).filter(|node| !node.spec.fenced) else {
            return self.replace(draft, &slot.vacancy, allocation, "its node is fenced or gone");
        };
        // A failing agent cannot confirm that it has let go of a volume, so stopping the allocation would only end it.
        let is_held_by_failing_agent = node.standing() == Standing::Failing
            && !node.is_draining()
            && (slot.vacancy.only_on.is_some() || !volumes::exclusive_claims(draft, allocation).is_empty());
        if is_held_by_failing_agent {
            return match reason_to_move(draft, self.allocations, allocation) {
                Some(_) => Err(waiting_on(draft, node, Reason::AgentFailing, "cannot replace its copy")),
                None => readiness(draft, allocation),
            };
        }
        if !node.is_heard() {
            if !node.is_lost() || slot.vacancy.only_on.is_some() {
                return Err(not_ready(draft, allocation));
            }
            volumes::can_be_given_up(draft, allocation).inspect_err(|wait| draft.follow_wait(wait))?;
            // The allocation is stopped only if its replacement has a node. Otherwise it stays wanted, and runs on if
            // its node returns.
            let placed = self
                .allocations
                .place(draft, &slot.vacancy, Some(allocation))
                .map_err(|_| not_ready(draft, allocation))?;
            self.allocations.stop(draft, allocation, "its node is lost");
            return Err(self.allocations.start(draft, &slot.vacancy, placed));
        }
        if self.allocations.is_misplaced(draft, allocation) {
            return self.replace(draft, &slot.vacancy, allocation, "its volumes cannot be used on its node");
        }
        let Some(why) = reason_to_move(draft, self.allocations, allocation) else {
            if let Some(wait) = self.move_if_refused(draft, slot, allocation, node) {
                return Err(wait);
            }
            self.allocations.supply(draft, allocation);
            return self.move_if_failing(draft, slot, allocation);
        };
        let is_plugin = allocation.spec.plugin().is_some();
        // Some replacements do not count against `maxUnavailable`. An allocation that is not ready is down already. In
        // a drain, a retiring plugin instance keeps serving, and allocations that share a volume on the node can only
        // leave together.
        let is_exempt = !allocation.is_ready()
            || node.is_draining() && (is_plugin || volumes::must_move_with_others(draft, allocation));
        if !is_exempt {
            // An allocation that has only just become ready is still counted in `self.unavailable`.
            let unavailable = self.unavailable + usize::from(is_available(draft, self.allocations, slot));
            let excused = if node.is_draining() { 0 } else { self.stranded };
            if unavailable > self.allocations.job.spec.update.max_unavailable as usize + excused {
                return readiness(draft, allocation);
            }
            self.unavailable = unavailable;
        }
        // The replacement prefers the same node, unless this allocation was moved there after failures. That move may
        // have put it beside another allocation of the job.
        let rather_on = allocations::failed_on(allocation).is_empty().then(|| allocation.spec.node.clone());
        let mut vacancy = Vacancy { rather_on, ..slot.vacancy.clone() };
        if node.is_draining() || !allocation.is_ready() {
            return self.replace(draft, &vacancy, allocation, why);
        }
        // A working allocation is not given up for a version that has nowhere to run.
        let placed = self.allocations.place(draft, &vacancy, Some(allocation))?;
        if is_plugin {
            vacancy.succeeds = Some(allocation.uid());
        } else {
            self.allocations.stop(draft, allocation, why);
        }
        Err(self.allocations.start(draft, &vacancy, placed))
    }

    fn replace(
        &mut self,
        draft: &mut Draft<'a>,
        vacancy: &Vacancy,
        allocation: &Arc<Allocation>,
        why: &str,
    ) -> Result<(), Wait> {
        self.allocations.stop(draft, allocation, why);
        Err(self.allocations.fill(draft, vacancy))
    }

    /// A plugin instance keeps serving until its successor has its image, so a bad tag breaks no mount.
    fn hand_over(&mut self, draft: &mut Draft<'a>, old: &Arc<Allocation>, new: &Arc<Allocation>) -> Wait {
        let is_in_service = draft
            .view
            .node(&new.spec.node)
            .is_some_and(|node| !node.is_draining() && !node.spec.fenced && !node.is_lost());
        if new.spec.version != self.allocations.version || !is_in_service {
            self.allocations.stop(draft, new, "it is no longer the successor");
        } else if new.status.prepared || !old.is_ready() {
            if old.is_ready()
                && let Err(wait) = consumers::check_can_spare(draft, self.allocations, old)
            {
                return wait;
            }
            self.allocations.stop(draft, old, "its successor is prepared");
        }
        not_ready(draft, new)
    }

    /// Returns what the job then waits for, if the allocation was moved.
    fn move_if_refused(
        &mut self,
        draft: &mut Draft<'a>,
        slot: &Slot<'a>,
        allocation: &Arc<Allocation>,
        node: &Node,
    ) -> Option<Wait> {
        let refusal = Refusal::of(draft, allocation, node).filter(|_| slot.vacancy.only_on.is_none())?;
        let vacancy = Vacancy { failed_on: allocations::failed_on(allocation), ..slot.vacancy.clone() };
        let (vacancy, placed) = refusal::place_elsewhere(draft, self.allocations, allocation, refusal, &vacancy)?;
        self.allocations.stop(draft, allocation, refusal.why());
        Some(self.allocations.start(draft, &vacancy, placed))
    }

    fn move_if_failing(
        &mut self,
        draft: &mut Draft<'a>,
        slot: &Slot<'a>,
        allocation: &Arc<Allocation>,
    ) -> Result<(), Wait> {
        let keeps_failing = !allocation.is_ready()
            && allocation.status.tasks.iter().any(|task| task.failures >= FAILURES_BEFORE_MOVING);
        if keeps_failing && slot.vacancy.only_on.is_none() && volumes::exclusive_claims(draft, allocation).is_empty() {
            let mut vacancy = Vacancy { failed_on: allocations::failed_on(allocation), ..slot.vacancy.clone() };
            vacancy.failed_on.push(allocation.spec.node.clone());
            if let Some(placed) = (vacancy.failed_on.len() <= MOST_MOVES)
                .then(|| self.allocations.place(draft, &vacancy, Some(allocation)).ok())
                .flatten()
            {
                self.allocations.stop(draft, allocation, "it keeps failing on its node");
                return Err(self.allocations.start(draft, &vacancy, placed));
            }
        }
        readiness(draft, allocation)
    }
}

fn readiness(draft: &Draft, allocation: &Allocation) -> Result<(), Wait> {
    if allocation.is_ready() { Ok(()) } else { Err(not_ready(draft, allocation)) }
}

/// The `Updated` condition. A rollout lasts until the last new allocation has been ready for `minReady`.
fn progress(
    draft: &mut Draft,
    allocations: &JobAllocations,
    status: &JobStatus,
    slots: &[Slot],
    outdated: usize,
    verdict: &Result<(), Wait>,
) -> Result<(), Wait> {
    let before = status.conditions.get(ConditionType::Updated).map(|updated| updated.reason);
    let was_rolling = before.is_some_and(|reason| reason != Reason::AsWanted);
    if outdated == 0
        && (!was_rolling || verdict.is_ok() && slots.iter().all(|slot| is_available(draft, allocations, slot)))
    {
        if was_rolling {
            draft.note(allocations.job, "RolledOut", format!("revision {} is rolled out", status.revision));
        }
        return Ok(());
    }
    let is_failing = |allocation: &&Arc<Allocation>| {
        let reason = allocation.status.conditions.reason();
        allocation.spec.version == allocations.version
            && !allocation.is_ready()
            && (reason.is_some_and(Reason::is_failure) || is_overdue(draft, allocation))
    };
    let has_crashed_lately =
        |allocation: &Arc<Allocation>| allocation.spec.version == allocations.version && has_crashed(allocation);
    let wait = match (allocations.wanted().find(is_failing), verdict) {
        (Some(allocation), _) => waiting_on(draft, allocation, Reason::RolloutStalled, "of the new version is failing"),
        (None, Err(wait)) if wait.reason == Reason::Unplaceable => {
            Wait { reason: Reason::RolloutStalled, ..wait.clone() }
        }
        // An allocation that keeps crashing is ready between its crashes.
        (None, _) if before == Some(Reason::RolloutStalled) && allocations.wanted().any(has_crashed_lately) => {
            return status.conditions.verdict(ConditionType::Updated);
        }
        (None, _) => {
            draft.wake_at(draft.now + OVERDUE_AFTER / 4);
            let new = status.desired.saturating_sub(as_count(outdated));
            let all = status.desired;
            let mut message = format!("{new} of {all} copies are of the new version");
            if verdict.is_ok() {
                message += &format!(", and each must stay ready for {}", allocations.job.spec.update.min_ready);
            }
            let waiting_for = verdict.as_ref().err().and_then(|wait| wait.waiting_for.clone());
            return Err(Wait { waiting_for, ..Wait::new(Reason::RollingOut, message) });
        }
    };
    if before != Some(Reason::RolloutStalled) {
        draft.warn(allocations.job, "RolloutStalled", wait.message.clone());
    }
    Err(wait)
}

/// A new allocation whose readiness check has not passed for this long stalls the rollout, until the check passes.
const OVERDUE_AFTER: Duration = Duration::from_secs(30);

fn is_overdue(draft: &Draft, allocation: &Allocation) -> bool {
    allocation.status.conditions.reason() == Some(Reason::CheckFailing)
        && moments::since_readiness_changed(draft, allocation) >= OVERDUE_AFTER
}
