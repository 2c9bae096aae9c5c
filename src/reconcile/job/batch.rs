//! Batch jobs: runs that never overlap, each of `count` allocations that must succeed within a retry limit.

use crate::api::Timer;
use std::sync::Arc;
use std::time::Duration;

use super::allocations::{JobAllocations, Vacancy, not_ready};
use super::refusal::{self, Refusal};
use super::volumes;
use crate::api::{Allocation, AllocationPhase, ConditionType, JobStatus, Name, Reason, Run, RunPhase, Wait, backoff};
use crate::reconcile::cause::waiting_on;
use crate::reconcile::draft::{Draft, as_count};
use crate::reconcile::moments;
use crate::reconcile::timetable::Timetable;
use crate::words::counted;

const DEFAULT_RETRIES: u32 = 3;
/// The runs whose Allocations are kept, for their logs.
const RUNS_KEPT: u64 = 3;

pub fn plan<'a>(
    draft: &mut Draft<'a>,
    allocations: &mut JobAllocations<'a>,
    status: &mut JobStatus,
) -> Result<(), Wait> {
    status.desired = allocations.job.spec.count;
    begin_if_asked(draft, allocations, status);
    let Some(run) = &mut status.run else {
        status.conditions.remove(ConditionType::OnSchedule);
        let waiting =
            Wait { retry_at: status.next_run_time, ..Wait::new(Reason::NotRunYet, "the job waits for its schedule") };
        status.conditions.set(ConditionType::Complete, Err(waiting), draft.now);
        return Ok(());
    };
    for old in allocations.all.clone().into_iter().filter(|old| !old.is_deleting() && old.spec.run < run.number) {
        if (old.is_wanted() || old.spec.run + RUNS_KEPT <= run.number) && allocations.has_room(draft) {
            allocations.stop(draft, old, "a newer run has begun");
        }
    }
    keep_deadline(draft, allocations, run);
    let progress = if run.phase == RunPhase::Running { advance(draft, allocations, run) } else { Ok(()) };
    let verdict = match run.phase {
        RunPhase::Running => progress,
        RunPhase::Succeeded => {
            status.last_success_time = run.finished_at;
            Ok(())
        }
        RunPhase::Failed => Err(failure(draft, allocations, run)),
    };
    if run.phase != RunPhase::Running {
        status.skipped_runs = 0;
    }
    let on_schedule = match &verdict {
        Err(wait) if status.skipped_runs > 0 => {
            let skipped = counted(status.skipped_runs as usize, "scheduled run");
            let message = format!("{skipped} skipped, as run {} has not ended: {}", run.number, wait.message);
            Err(Wait { reason: Reason::RunsSkipped, message, ..wait.clone() })
        }
        _ => Ok(()),
    };
    status.conditions.set_if_waiting(ConditionType::OnSchedule, on_schedule, draft.now);
    status.conditions.set(ConditionType::Complete, verdict.clone(), draft.now);
    verdict
}

fn begin_if_asked(draft: &mut Draft, allocations: &JobAllocations, status: &mut JobStatus) {
    let job = allocations.job;
    let last = status.run.clone();
    let is_scheduled_now = match &job.spec.schedule {
        Some(schedule) => {
            let last_served = last.as_ref().map(|last| last.started_at);
            let timetable = Timetable { cron: &schedule.cron, time_zone: schedule.time_zone.as_deref(), last_served };
            timetable.is_due(draft, &mut status.next_run_time)
        }
        None => status.next_run_time.take().is_some() && last.is_none(),
    };
    let is_new_version = last.as_ref().is_none_or(|last| last.version != allocations.version);
    let is_requested = job.spec.run_requested_at.is_some()
        && last.as_ref().is_none_or(|last| last.requested_at != job.spec.run_requested_at);
    let begins = match &last {
        Some(last) if last.phase == RunPhase::Running => {
            if is_scheduled_now {
                status.skipped_runs = status.skipped_runs.saturating_add(1);
                draft.warn(
                    job,
                    "RunSkipped",
                    format!("run {} is still under way, so a scheduled one is skipped", last.number),
                );
            }
            // A run in which no allocation has started begins again with the new version. Any other run is left to
            // finish.
            let is_at_work = |allocation: &&Arc<Allocation>| {
                allocation.spec.run == last.number
                    && matches!(
                        allocation.status.phase,
                        AllocationPhase::Running | AllocationPhase::Succeeded | AllocationPhase::Lost
                    )
            };
            is_new_version && !allocations.all.iter().any(is_at_work)
        }
        _ => is_scheduled_now || is_requested || is_new_version && job.spec.schedule.is_none(),
    };
    if begins {
        let number = last.map_or(1, |last| last.number + 1);
        draft.note(job, "RunStarted", format!("run {number} has begun"));
        status.run = Some(Run {
            number,
            phase: RunPhase::Running,
            version: allocations.version.clone(),
            requested_at: job.spec.run_requested_at,
            started_at: draft.now,
            finished_at: None,
            succeeded: 0,
            failed: 0,
            refused_on: Vec::new(),
            deadline: None,
            timed_out: false,
        });
        status.skipped_runs = 0;
    }
}

/// Fails a run whose time is up, and stops its allocations. The next run waits for those, as for any that are stopping.
fn keep_deadline<'a>(draft: &mut Draft<'a>, allocations: &mut JobAllocations<'a>, run: &mut Run) {
    let (term, uptime) = (draft.facts.term, draft.facts.uptime);
    let limit = allocations.job.spec.deadline.filter(|_| run.phase == RunPhase::Running);
    // A changed deadline counts from the change.
    let timer = limit.map(|limit| Timer::start(term, uptime, limit.0));
    run.deadline = timer.map(|new| run.deadline.filter(|old| old.length_millis == new.length_millis).unwrap_or(new));
    match run.deadline.map(|timer| timer.remaining(term, uptime)) {
        Some(Duration::ZERO) => {
            (run.phase, run.finished_at, run.timed_out, run.deadline) = (RunPhase::Failed, Some(draft.now), true, None);
            draft.warn(allocations.job, "RunFailed", failure(draft, allocations, run).message);
        }
        Some(left) => moments::wake_after(draft, left),
        None => {}
    }
    for allocation in allocations.all.clone().into_iter().filter(|allocation| run.timed_out && allocation.is_wanted()) {
        if allocations.has_room(draft) {
            allocations.stop(draft, allocation, "the run has passed its deadline");
        }
    }
}

/// How far one index of a run has come.
enum Progress {
    Succeeded,
    Failed,
    Waiting(Wait),
}

fn advance<'a>(draft: &mut Draft<'a>, allocations: &mut JobAllocations<'a>, run: &mut Run) -> Result<(), Wait> {
    let mut tries: Vec<Vec<&Arc<Allocation>>> = vec![Vec::new(); allocations.job.spec.count as usize];
    for allocation in allocations.all.clone() {
        match tries.get_mut(allocation.spec.index as usize) {
            Some(tries) if allocation.spec.run == run.number || !allocation.status.phase.is_finished() => {
                tries.push(allocation)
            }
            None if allocation.is_wanted() && allocations.has_room(draft) => {
                allocations.stop(draft, allocation, "the job no longer wants it")
            }
            _ => {}
        }
    }
    let ended = |phase| {
        as_count(
            tries
                .iter()
                .flatten()
                .filter(|allocation| !allocation.is_deleting() && allocation.status.phase == phase)
                .count(),
        )
    };
    run.succeeded = ended(AllocationPhase::Succeeded);
    run.failed = ended(AllocationPhase::Failed);

    let mut has_failed = false;
    let mut waiting = None;
    for (index, tries) in (0..).zip(&tries) {
        let may_place = allocations.has_room(draft)
            && waiting.as_ref().is_none_or(|wait: &Wait| wait.reason != Reason::Unplaceable);
        let vacancy = Vacancy { index, run: run.number, ..Vacancy::default() };
        match tend(draft, allocations, vacancy, tries, may_place, &mut run.refused_on) {
            Progress::Succeeded => {}
            Progress::Failed => has_failed = true,
            Progress::Waiting(wait) => {
                draft.follow_wait(&wait);
                waiting = waiting.filter(|_| wait.reason != Reason::Unplaceable).or(Some(wait));
            }
        }
    }
    if let Some(wait) = waiting {
        return Err(wait);
    }
    run.phase = if has_failed { RunPhase::Failed } else { RunPhase::Succeeded };
    run.finished_at = Some(draft.now);
    if has_failed {
        let message = failure(draft, allocations, run).message;
        draft.warn(allocations.job, "RunFailed", message);
    } else {
        draft.note(allocations.job, "RunSucceeded", format!("run {} has succeeded", run.number));
    }
    Ok(())
}

fn tend<'a>(
    draft: &mut Draft<'a>,
    allocations: &mut JobAllocations<'a>,
    vacancy: Vacancy,
    tries: &[&'a Arc<Allocation>],
    may_place: bool,
    refused_on: &mut Vec<Name>,
) -> Progress {
    let kept =
        |phase| tries.iter().filter(move |allocation| !allocation.is_deleting() && allocation.status.phase == phase);
    if kept(AllocationPhase::Succeeded).next().is_some() {
        return Progress::Succeeded;
    }
    // An allocation that was told to stop counts until it has finished, so that no index runs twice at once.
    if let Some(allocation) = tries.iter().find(|allocation| !allocation.status.phase.is_finished()) {
        stop_if_refused(draft, allocations, allocation, &vacancy, refused_on);
        return Progress::Waiting(keep_or_stop(draft, allocations, allocation));
    }
    let failures = as_count(kept(AllocationPhase::Failed).count());
    if failures > allocations.job.spec.retries.unwrap_or(DEFAULT_RETRIES) {
        return Progress::Failed;
    }
    if let Some(last) =
        kept(AllocationPhase::Failed).min_by_key(|allocation| moments::since_finished(draft, allocation))
    {
        let pause = backoff(failures, Duration::from_secs(1), Duration::from_secs(60));
        let remaining = pause.saturating_sub(moments::since_finished(draft, last));
        if !remaining.is_zero() {
            moments::wake_after(draft, remaining);
            // This time is only for display. It is derived from the record and not from the clock, so that planning
            // again changes nothing.
            let shown = moments::recorded_finish(last).unwrap_or_default() + pause;
            let wait = waiting_on(draft, last, Reason::RunInProgress, "has failed, and is tried again");
            return Progress::Waiting(wait.until(shown));
        }
    }
    if !may_place {
        return Progress::Waiting(Wait::new(Reason::RunInProgress, "copies are being placed"));
    }
    // A node on which an earlier try could not even start may lack the program, so other nodes are tried first.
    let failed_on = kept(AllocationPhase::Failed)
        .filter(|allocation| !has_begun(allocation))
        .map(|allocation| allocation.spec.node.clone());
    let elsewhere = Vacancy { failed_on: failed_on.chain(refused_on.iter().cloned()).collect(), ..vacancy.clone() };
    let placed = (!elsewhere.failed_on.is_empty()).then(|| allocations.place(draft, &elsewhere, None).ok()).flatten();
    Progress::Waiting(match placed {
        Some(placed) => allocations.start(draft, &vacancy, placed),
        None => allocations.fill(draft, &vacancy),
    })
}

/// Stops an allocation that has not begun, if the storage has turned its node down and another node would do. The next
/// try is placed once this one has finished, so the run remembers which nodes to avoid.
fn stop_if_refused<'a>(
    draft: &mut Draft<'a>,
    allocations: &mut JobAllocations<'a>,
    allocation: &Arc<Allocation>,
    vacancy: &Vacancy,
    refused_on: &mut Vec<Name>,
) {
    if has_begun(allocation) || !allocations.is_wanted(allocation) || !allocations.has_room(draft) {
        return;
    }
    let Some(node) = draft.view.node(&allocation.spec.node).filter(|node| node.is_ready()) else { return };
    let Some(refusal) = Refusal::of(draft, allocation, node) else { return };
    let vacancy = Vacancy { failed_on: refused_on.clone(), ..vacancy.clone() };
    if let Some((vacancy, _)) = refusal::place_elsewhere(draft, allocations, allocation, refusal, &vacancy) {
        *refused_on = vacancy.failed_on;
        allocations.stop(draft, allocation, refusal.why());
    }
}

fn has_begun(allocation: &Allocation) -> bool {
    allocation.status.phase == AllocationPhase::Running
        || allocation.status.tasks.iter().any(|task| task.started_at.is_some())
}

/// Stops an unfinished allocation if it cannot stay on its node, and returns what the job waits for. A drain lets a
/// running allocation finish. An allocation on a lost node may still be running, so it is given up only when the node
/// is fenced or its volumes can be taken from it.
fn keep_or_stop<'a>(
    draft: &mut Draft<'a>,
    allocations: &mut JobAllocations<'a>,
    allocation: &'a Arc<Allocation>,
) -> Wait {
    let node = draft.view.node(&allocation.spec.node);
    let why = match node {
        _ if !allocations.is_wanted(allocation) || !allocations.has_room(draft) => None,
        None => Some("its node is gone"),
        Some(node) if node.spec.fenced => Some("its node is fenced"),
        Some(node) if node.is_lost() => {
            let is_cut_off = !volumes::exclusive_claims(draft, allocation).is_empty()
                && volumes::can_be_given_up(draft, allocation).is_ok();
            is_cut_off.then_some("its node is lost")
        }
        Some(node) if node.is_draining() && !has_begun(allocation) => Some("its node is draining"),
        Some(_) => allocations.is_misplaced(draft, allocation).then_some("its volumes cannot be used on its node"),
    };
    match why {
        Some(why) => allocations.stop(draft, allocation, why),
        None if allocations.is_wanted(allocation) => allocations.supply(draft, allocation),
        None => {}
    }
    if allocation.is_ready() {
        Wait::new(Reason::RunInProgress, format!("{} is running", allocation.reference())).on(allocation.reference())
    } else {
        not_ready(draft, allocation)
    }
}

fn failure(draft: &Draft, allocations: &JobAllocations, run: &Run) -> Wait {
    if run.timed_out {
        let advice = "`berth logs` with `--stopped` has its last lines";
        return Wait::new(Reason::RunFailed, format!("run {} was stopped at the job's deadline; {advice}", run.number));
    }
    let failed = allocations
        .all
        .iter()
        .filter(|allocation| allocation.spec.run == run.number && allocation.status.phase == AllocationPhase::Failed);
    match failed.max_by_key(|allocation| draft.facts.moments.creation_order(allocation)) {
        Some(allocation) => {
            waiting_on(draft, allocation, Reason::RunFailed, &format!("was the last try of run {}", run.number))
        }
        None => Wait::new(Reason::RunFailed, format!("run {} has used up its retries", run.number)),
    }
}
