//! Service and System jobs: one copy in each slot, replaced within the budget of `maxUnavailable`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::copies::{self, Copies, Vacancy, not_ready};
use crate::api::*;
use crate::reconcile::draft::{Draft, tally, waiting_on};
use crate::reconcile::moments;

/// A task that fails this often in a row is tried on another node.
const FAILURES_BEFORE_MOVING: u32 = 4;
/// After this many nodes, the fault is taken to be the job's.
const MOST_MOVES: usize = 3;
/// A copy that has just crashed must stay ready this long before it counts as available.
const STEADY_AFTER_CRASH: Duration = Duration::from_secs(10);
/// How many copies one step tries to place in vain. Their reasons are much alike.
const MOST_REFUSALS: usize = 16;

/// One index of a Service job, or one node of a System job.
struct Slot<'a> {
    vacancy: Vacancy,
    /// The oldest first. There are two while a plugin instance's successor prepares.
    copies: Vec<&'a Arc<Allocation>>,
}

struct Rollout<'a, 'b> {
    copies: &'b mut Copies<'a>,
    /// The slots that count against `maxUnavailable`.
    unavailable: usize,
    refusals: usize,
}

pub fn plan<'a>(draft: &mut Draft<'a>, copies: &mut Copies<'a>, status: &mut JobStatus) -> Result<(), Wait> {
    let slots = slots(draft, copies);
    status.desired = tally(slots.len());
    let may_need_budget =
        slots.iter().flat_map(|slot| &slot.copies).any(|copy| reason_to_move(draft, copies, copy).is_some());
    let unavailable =
        if may_need_budget { slots.iter().filter(|slot| !is_available(draft, copies, slot)).count() } else { 0 };
    let outdated =
        slots.iter().filter(|slot| slot.copies.iter().any(|copy| copy.spec.version != copies.version)).count();

    let mut rollout = Rollout { copies, unavailable, refusals: 0 };
    let mut verdict = Ok(());
    for slot in &slots {
        // The first wait is shown, unless a later one names a cause and it does not.
        if let Err(wait) = rollout.tend(draft, slot)
            && verdict.as_ref().err().is_none_or(|first| urgency(&wait) > urgency(first))
        {
            verdict = Err(wait);
        }
    }
    if slots.is_empty() && copies.job.spec.r#type == JobType::System {
        verdict = Err(Wait::new(Reason::Unplaceable, "no node that is in service matches the job"));
    }
    let updated = progress(draft, copies, status, &slots, outdated, &verdict);
    status.conditions.set(ConditionType::Updated, updated.clone(), draft.now);
    match updated {
        Err(wait) if wait.reason == Reason::RolloutStalled => Err(wait),
        _ if outdated == 0 => verdict,
        updated => verdict.and(updated),
    }
}

fn urgency(wait: &Wait) -> u8 {
    match wait.reason {
        Reason::AllocationNotReady => u8::from(wait.message.contains(':')),
        _ => 2,
    }
}

/// The slots that should be filled, with their copies. Copies that belong in none are stopped.
fn slots<'a>(draft: &mut Draft<'a>, copies: &mut Copies<'a>) -> Vec<Slot<'a>> {
    let (job, view) = (copies.job, draft.view);
    let is_system = job.spec.r#type == JobType::System;
    let mut slots: Vec<_> = if is_system {
        draft.spend(view.count(Kind::Node));
        let nodes =
            view.nodes.iter().filter(|node| job.spec.selects(&node.metadata.labels) && node.expects_system_jobs());
        nodes.map(|node| Vacancy { only_on: Some(node.name().clone()), ..Vacancy::default() }).collect()
    } else {
        (0..job.spec.count).map(|index| Vacancy { index, ..Vacancy::default() }).collect::<Vec<_>>()
    }
    .into_iter()
    .map(|vacancy| Slot { vacancy, copies: Vec::new() })
    .collect();

    let by_node: BTreeMap<_, _> =
        slots.iter().enumerate().filter_map(|(at, slot)| Some((slot.vacancy.only_on.clone()?, at))).collect();
    for copy in copies.all.clone().into_iter().filter(|copy| !copy.is_deleting()) {
        let at = if is_system { by_node.get(&copy.spec.node).copied() } else { Some(copy.spec.index as usize) };
        match at.and_then(|at| slots.get_mut(at)).filter(|_| copy.is_wanted()) {
            Some(slot) => slot.copies.push(copy),
            None if copies.has_room(draft) => copies.stop(draft, copy, "the job no longer wants it"),
            None => {}
        }
    }
    let taken: BTreeSet<_> =
        if is_system { copies.wanted().map(|copy| copy.spec.index).collect() } else { BTreeSet::new() };
    let mut free = (0..).filter(|index| !taken.contains(index));
    for slot in &mut slots {
        if slot.copies.len() > 1 {
            let peers = slot.copies.clone();
            slot.copies.sort_by_key(|copy| {
                (peers.iter().any(|peer| copies::succeeds(copy, peer)), draft.facts.moments.seniority(copy))
            });
        }
        if is_system {
            slot.vacancy.index = slot.copies.first().map(|copy| copy.spec.index).or_else(|| free.next()).unwrap_or(0);
        }
    }
    slots
}

fn is_available(draft: &mut Draft, copies: &Copies, slot: &Slot) -> bool {
    let [copy] = slot.copies.as_slice() else { return is_out_of_service(draft, slot) };
    if !copy.is_ready() {
        return is_out_of_service(draft, slot);
    }
    let trial = if copy.spec.version == copies.version { copies.job.spec.update.min_ready.0 } else { Duration::ZERO };
    let steady_after = trial.max(if has_crashed(copy) { STEADY_AFTER_CRASH } else { Duration::ZERO });
    let remaining = steady_after.saturating_sub(moments::since_readiness_changed(draft, copy));
    if !remaining.is_zero() {
        moments::wake_after(draft, remaining);
    }
    remaining.is_zero()
}

/// The agent forgives a task once it has run steadily.
fn has_crashed(copy: &Allocation) -> bool {
    copy.status.tasks.iter().any(|task| task.failures > 0)
}

/// A System job's slot on a dead node cannot be filled elsewhere, so it does not use up the budget.
fn is_out_of_service(draft: &Draft, slot: &Slot) -> bool {
    slot.vacancy.only_on.as_ref().and_then(|node| draft.view.node(node)).is_some_and(|node| node.is_lost())
}

/// A reason to replace the copy that can wait for the budget.
fn reason_to_move(draft: &Draft, copies: &Copies, copy: &Allocation) -> Option<&'static str> {
    let node = draft.view.node(&copy.spec.node)?;
    if node.is_draining() {
        Some("its node is draining")
    } else if !copies.job.spec.selects(&node.metadata.labels) {
        Some("its node no longer matches nodeSelector")
    } else {
        (copy.spec.version != copies.version).then_some("the job has changed")
    }
}

impl<'a> Rollout<'a, '_> {
    /// Succeeds if the slot has a ready copy that is left alone.
    fn tend(&mut self, draft: &mut Draft<'a>, slot: &Slot<'a>) -> Result<(), Wait> {
        let is_vacant_anywhere = slot.copies.is_empty() && slot.vacancy.only_on.is_none();
        let is_hopeless = is_vacant_anywhere && self.refusals >= MOST_REFUSALS && !self.copies.may_differ();
        let has_room = self.copies.has_room(draft) && !is_hopeless;
        let result = match slot.copies.as_slice() {
            [] if has_room => Err(self.copies.fill(draft, &slot.vacancy)),
            [] => Err(Wait::new(Reason::AllocationNotReady, "copies are being placed")),
            [copy] if has_room => self.keep_or_replace(draft, slot, copy),
            [old, .., new] if has_room => Err(self.hand_over(draft, old, new)),
            [.., copy] => readiness(copy),
        };
        self.refusals += usize::from(result.as_ref().is_err_and(|wait| wait.reason == Reason::Unplaceable));
        result
    }

    fn keep_or_replace(
        &mut self,
        draft: &mut Draft<'a>,
        slot: &Slot<'a>,
        copy: &'a Arc<Allocation>,
    ) -> Result<(), Wait> {
        let Some(node) = draft.view.node(&copy.spec.node).filter(|node| !node.spec.fenced) else {
            return self.replace(draft, &slot.vacancy, copy, "its node is fenced or gone");
        };
        if !node.is_ready() {
            if !node.is_lost() || slot.vacancy.only_on.is_some() {
                return Err(not_ready(copy));
            }
            copies::can_be_given_up(draft, copy).inspect_err(|wait| draft.follow(&Err::<(), _>(wait.clone())))?;
            // Without another place to go, a node that returns should find its copy still wanted.
            let placed = self.copies.place(draft, &slot.vacancy, Some(copy)).map_err(|_| not_ready(copy))?;
            self.copies.stop(draft, copy, "its node is lost");
            return Err(self.copies.start(draft, &slot.vacancy, placed));
        }
        if self.copies.is_misplaced(draft, copy) {
            return self.replace(draft, &slot.vacancy, copy, "its volumes cannot be used on its node");
        }
        let Some(why) = reason_to_move(draft, self.copies, copy) else {
            self.copies.supply(draft, copy);
            return self.move_if_failing(draft, slot, copy);
        };
        let is_plugin = copy.spec.plugin().is_some();
        // A retiring plugin instance goes on serving, and those that share a node's volume can only leave together.
        let is_free = !copy.is_ready() || node.is_draining() && (is_plugin || copies::moves_in_company(draft, copy));
        if !is_free {
            // A copy that has only just become ready is counted already.
            let unavailable = self.unavailable + usize::from(is_available(draft, self.copies, slot));
            if unavailable > self.copies.job.spec.update.max_unavailable as usize {
                return readiness(copy);
            }
            self.unavailable = unavailable;
        }
        // A failing copy may have been moved in beside another, so its place is not worth keeping.
        let rather_on = copies::failed_on(copy).is_empty().then(|| copy.spec.node.clone());
        let mut vacancy = Vacancy { rather_on, ..slot.vacancy.clone() };
        if node.is_draining() || !copy.is_ready() {
            return self.replace(draft, &vacancy, copy, why);
        }
        // A working copy is not given up for a version that has nowhere to run.
        let placed = self.copies.place(draft, &vacancy, Some(copy))?;
        if is_plugin {
            vacancy.succeeds = Some(copy.uid());
        } else {
            self.copies.stop(draft, copy, why);
        }
        Err(self.copies.start(draft, &vacancy, placed))
    }

    fn replace(
        &mut self,
        draft: &mut Draft<'a>,
        vacancy: &Vacancy,
        copy: &Arc<Allocation>,
        why: &str,
    ) -> Result<(), Wait> {
        self.copies.stop(draft, copy, why);
        Err(self.copies.fill(draft, vacancy))
    }

    /// A plugin instance serves on until its successor has its image, so a bad tag breaks no mount.
    fn hand_over(&mut self, draft: &mut Draft<'a>, old: &Arc<Allocation>, new: &Arc<Allocation>) -> Wait {
        let is_in_service = draft
            .view
            .node(&new.spec.node)
            .is_some_and(|node| !node.is_draining() && !node.spec.fenced && !node.is_lost());
        if new.spec.version != self.copies.version || !is_in_service {
            self.copies.stop(draft, new, "it is no longer the successor");
        } else if new.status.prepared || !old.is_ready() {
            self.copies.stop(draft, old, "its successor is prepared");
        }
        not_ready(new)
    }

    fn move_if_failing(&mut self, draft: &mut Draft<'a>, slot: &Slot<'a>, copy: &Arc<Allocation>) -> Result<(), Wait> {
        let keeps_failing =
            !copy.is_ready() && copy.status.tasks.iter().any(|task| task.failures >= FAILURES_BEFORE_MOVING);
        if keeps_failing && slot.vacancy.only_on.is_none() && copies::exclusive_claims(draft, copy).is_empty() {
            let mut vacancy = Vacancy { failed_on: copies::failed_on(copy), ..slot.vacancy.clone() };
            vacancy.failed_on.push(copy.spec.node.clone());
            if let Some(placed) = (vacancy.failed_on.len() <= MOST_MOVES)
                .then(|| self.copies.place(draft, &vacancy, Some(copy)).ok())
                .flatten()
            {
                self.copies.stop(draft, copy, "it keeps failing on its node");
                return Err(self.copies.start(draft, &vacancy, placed));
            }
        }
        readiness(copy)
    }
}

fn readiness(copy: &Allocation) -> Result<(), Wait> {
    if copy.is_ready() { Ok(()) } else { Err(not_ready(copy)) }
}

/// The `Updated` condition. A rollout lasts until the last new copy has been ready for `minReady`.
fn progress(
    draft: &mut Draft,
    copies: &Copies,
    status: &JobStatus,
    slots: &[Slot],
    outdated: usize,
    verdict: &Result<(), Wait>,
) -> Result<(), Wait> {
    let before = status.conditions.get(ConditionType::Updated).map(|updated| updated.reason);
    let was_rolling = before.is_some_and(|reason| reason != Reason::AsWanted);
    if outdated == 0 && (!was_rolling || verdict.is_ok() && slots.iter().all(|slot| is_available(draft, copies, slot)))
    {
        if was_rolling {
            draft.note(copies.job, "RolledOut", format!("revision {} is rolled out", status.revision));
        }
        return Ok(());
    }
    let is_failing = |copy: &&Arc<Allocation>| {
        let reason = copy.status.conditions.reason();
        copy.spec.version == copies.version
            && !copy.is_ready()
            && (reason.is_some_and(Reason::is_failure) || is_overdue(draft, copy))
    };
    let has_crashed_lately = |copy: &Arc<Allocation>| copy.spec.version == copies.version && has_crashed(copy);
    let wait = match (copies.wanted().find(is_failing), verdict) {
        (Some(copy), _) => waiting_on(copy, Reason::RolloutStalled, "of the new version is failing"),
        (None, Err(wait)) if wait.reason == Reason::Unplaceable => {
            Wait { reason: Reason::RolloutStalled, ..wait.clone() }
        }
        // A copy that keeps crashing is ready between its crashes.
        (None, _) if before == Some(Reason::RolloutStalled) && copies.wanted().any(has_crashed_lately) => {
            return status.conditions.verdict(ConditionType::Updated);
        }
        (None, _) => {
            draft.wake_at(draft.now + OVERDUE_AFTER / 4);
            let (new, all) = (status.desired.saturating_sub(tally(outdated)), status.desired);
            let mut message = format!("{new} of {all} copies are of the new version");
            if verdict.is_ok() {
                message += &format!(", and each must stay ready for {}", copies.job.spec.update.min_ready);
            }
            let waiting_for = verdict.as_ref().err().and_then(|wait| wait.waiting_for.clone());
            return Err(Wait { waiting_for, ..Wait::new(Reason::RollingOut, message) });
        }
    };
    if before != Some(Reason::RolloutStalled) {
        draft.warn(copies.job, "RolloutStalled", wait.message.clone());
    }
    Err(wait)
}

/// A new copy whose readiness check has not passed for this long stalls the rollout, until it does.
const OVERDUE_AFTER: Duration = Duration::from_secs(30);

fn is_overdue(draft: &Draft, copy: &Allocation) -> bool {
    copy.status.conditions.reason() == Some(Reason::CheckFailing)
        && moments::since_readiness_changed(draft, copy) >= OVERDUE_AFTER
}
