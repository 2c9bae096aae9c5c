//! Plans what is due, and carries each step out: the transaction, then the call.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::state::{Leader, State};
use super::sweep::SweepSettings;
use super::{calls, switches};
use crate::api::{Allocation, AllocationSpec, Kind, Ref, Spec, Timestamp, Txn};
use crate::cache::{Next, Note, Receipt, Submission};
use crate::metrics;
use crate::reconcile::{self, Call, Step, SwitchCall, Topic, Wakes};
use crate::store::{Outcome, StoreError};
use crate::view::View;

/// While this many turns are being stored, planning waits, unless they are so small that together they would make one.
/// The next turn then has more steps, so the slower the store is, the fewer transactions it gets.
const MOST_TURNS_IN_FLIGHT: usize = 12;
/// The steps of one turn are stored together. Between turns, links and commits get to run.
const PLANS_PER_TURN: usize = 64;
/// A turn ends early with this many writes, so that the store works on them while the next turn is planned.
const WRITES_PER_TURN: usize = 128;
/// A store that is shared takes longer to answer, so it needs more in flight to stay busy. That costs memory.
const WRITES_PER_TURN_IF_SHARED: usize = 1024;
const RETRY_AFTER_STORE_ERROR: Duration = Duration::from_millis(500);
/// How soon to look again, while the inherited records wait for nodes to return.
const WALK_PAUSE: Duration = Duration::from_millis(5);
/// A step's own transaction wakes its record. While the call that follows is likely to end within this time, one
/// planning serves for both.
const AWAIT_QUICK_CALL: Duration = Duration::from_millis(100);
/// A shorter rest is not worth a timer.
const SHORTEST_REST: Duration = Duration::from_millis(2);

/// Returns when there may next be something to plan, unless the loop is woken first.
pub fn plan_due(leader: &Arc<Leader>, sweep: &SweepSettings, tasks: &mut JoinSet<()>) -> Option<Instant> {
    let mut turn = Vec::new();
    let next = plan_turn(leader, sweep, &mut turn);
    let (unstored, turn): (Vec<_>, Vec<_>) = turn.into_iter().partition(|work| work.txn.is_empty());
    for work in unstored {
        let (sequel, leader) = (work.finish(&mut leader.state(), &Ok(Outcome::Committed(0))), leader.clone());
        leader.nudge.notify_one();
        if let Some(sequel) = sequel {
            tasks.spawn(async move { sequel.make(&leader).await });
        }
    }
    if !turn.is_empty() {
        leader.state().turns_in_flight += 1;
        tasks.spawn(carry_out(leader.clone(), turn));
    }
    next
}

fn plan_turn(leader: &Leader, sweep: &SweepSettings, turn: &mut Vec<Work>) -> Option<Instant> {
    let walk_waits = {
        let view = leader.cluster.view();
        let state = &mut *leader.state();
        if state.turns_in_flight >= MOST_TURNS_IN_FLIGHT && state.steps_in_flight >= PLANS_PER_TURN {
            return None;
        }
        state.agenda.take_up_inherited(&view, state.facts.are_nodes_returning())
    };
    let most_writes = if leader.cluster.store().shared() { WRITES_PER_TURN_IF_SHARED } else { WRITES_PER_TURN };
    let mut writes = 0;
    for _ in 0..PLANS_PER_TURN {
        let view = leader.cluster.view();
        let state = &mut *leader.state();

        let began = Instant::now();
        let due = state.agenda.queue.pop(began).or_else(|| {
            calls::offer_free_slots(&view, state);
            state.agenda.queue.pop(began)
        });
        metrics::queue_depth(state.agenda.queue.depth());
        let is_swept = due.is_none();
        let Some(subject) = due.or_else(|| next_to_sweep(&view, state, sweep)) else {
            if state.agenda.has_inherited() {
                return Some(Instant::now() + if walk_waits { WALK_PAUSE } else { Duration::ZERO });
            }
            let sweep_resumes = leader.began + state.sweep.resumes_at;
            return Some(state.agenda.queue.next_due().map_or(sweep_resumes, |due| due.min(sweep_resumes)));
        };
        state.facts.backlog = state.agenda.queue.depth() + state.steps_in_flight + calls::backlog(state);
        let now = leader.cluster.clock().now();
        let step = reconcile::plan(&view, &state.facts, &subject, now, leader.cluster.new_uid());
        metrics::reconcile(subject.kind.singular(), began.elapsed());
        if is_swept && !step.is_idle() {
            (sweep.on_missed_wake_up)(&subject, &step);
        }
        let Some(mut work) = begin(&view, state, subject, step, now) else { continue };
        add_first_grant(&view, state, &mut work, now);
        writes += work.txn.writes.len();
        turn.push(work);
        if writes >= most_writes {
            break;
        }
    }
    Some(Instant::now())
}

/// Stores a user's new Job with its first step, unless other work is waiting. The Job would otherwise pass that work.
pub fn plan_submitted(leader: &Arc<Leader>, Submission { job, note, receipt }: Submission, tasks: &mut JoinSet<()>) {
    let view = leader.cluster.view();
    let state = &mut *leader.state();
    if state.is_busy() {
        return receipt.decline();
    }
    let (subject, now, began) = (job.reference(), leader.cluster.clock().now(), Instant::now());
    let work = reconcile::first_step(&view, &state.facts, &job, now, leader.cluster.new_uid())
        .filter(|_| state.agenda.queue.start_if_idle(&subject))
        .and_then(|step| begin(&view, state, subject, step, now));
    let Some(mut work) = work else { return receipt.decline() };
    metrics::reconcile(Kind::Job.singular(), began.elapsed());
    add_first_grant(&view, state, &mut work, now);
    state.turns_in_flight += 1;
    tasks.spawn(carry_out(leader.clone(), vec![Work { note, receipt: Some(receipt), ..work }]));
}

fn add_first_grant(view: &View, state: &mut State, work: &mut Work, now: Timestamp) {
    if let Some((volume, step)) = reconcile::first_grant(view, &state.facts, &work.txn, now)
        && state.agenda.queue.start_if_idle(&volume)
        && let Some(grant) = begin(view, state, volume, step, now)
    {
        work.take_along(grant);
    }
}

/// The sweep goes on only while nothing else is due. It passes over a record that is about to be planned anyway.
fn next_to_sweep(view: &View, state: &mut State, sweep: &SweepSettings) -> Option<Ref> {
    // If the view does not show a committed step yet, the sweep would plan that step a second time.
    if view.revision() < state.last_committed || state.agenda.has_inherited() {
        state.sweep.hold_back(state.facts.uptime);
        return None;
    }
    loop {
        let subject = state.sweep.next(view, state.facts.uptime, sweep.rest)?;
        if state.agenda.queue.start_if_idle(&subject) {
            return Some(subject);
        }
    }
}

/// A step that has something to store or to call.
struct Work {
    subject: Ref,
    txn: Txn,
    call: Option<Call>,
    switch: Option<Box<SwitchCall>>,
    /// Allocations that count as placed until the transaction has ended.
    assumed: Vec<Arc<Allocation>>,
    /// The step has taken in the outcome of a call, so the outcome can be forgotten once the step is stored.
    has_outcome: bool,
    next: Next,
    /// Another record's step, whose writes are in `txn`.
    rider: Option<Box<Work>>,
    /// Those of a [`Submission`], if the step also creates its subject.
    note: Option<Note>,
    receipt: Option<Receipt>,
}

/// Registers the step's subscriptions and reservations. This must happen before the view advances, so that no wake-up
/// and no reservation is missed.
fn begin(view: &View, state: &mut State, subject: Ref, step: Step, now: Timestamp) -> Option<Work> {
    let Step { mut txn, mut notices, call, switch, topics, wake_at, rest, leaves_outcome } = step;
    state.agenda.subscribe(view, &subject, topics);
    let next = Next {
        at: wake_at.map(|time| Instant::now() + time.since(now)),
        not_before: (rest >= SHORTEST_REST).then(|| Instant::now() + rest),
    };
    if subject.kind == Kind::Volume {
        state.facts.sightings.remove(&subject.key());
    }
    notices.extend(state.notices.remove(&subject).into_iter().flatten());
    let room = state.facts.txn_limit.0.records.saturating_sub(txn.writes.len());
    for notice in notices.into_iter().take(room).filter(|notice| state.event_budget.spend(notice, state.facts.uptime)) {
        notice.record(view, &mut txn, now);
    }

    if call.is_none() {
        calls::make_deferred_offer(state, &subject);
    }
    let has_outcome = !leaves_outcome && state.facts.calls.get(&subject).is_some_and(|call| call.result.is_some());
    if txn.is_empty() && call.is_none() && switch.is_none() {
        if has_outcome {
            state.facts.calls.remove(&subject);
        }
        state.agenda.queue.finish(subject, next);
        return None;
    }
    let assumed: Vec<_> = txn
        .puts()
        .filter_map(AllocationSpec::find_in)
        .filter(|it| it.metadata.resource_version == 0)
        .cloned()
        .collect();
    assumed.iter().for_each(|allocation| state.facts.loads.assume(allocation.clone()));
    if let Some(call) = &call {
        calls::reserve(state, &subject, call);
    }
    if let Some(switch) = &switch {
        state.facts.switches.begin(switch);
    }
    state.steps_in_flight += 1;
    Some(Work { subject, txn, call, switch, assumed, has_outcome, next, rider: None, note: None, receipt: None })
}

/// Stores the steps together, and then makes the calls of those that were stored.
async fn carry_out(leader: Arc<Leader>, mut turn: Vec<Work>) {
    let txns = turn.iter_mut().map(|work| (std::mem::take(&mut work.txn), work.note.take())).collect();
    let outcomes = leader.cluster.commit_each(txns, leader.fence).await;
    for (work, outcome) in turn.iter_mut().zip(&outcomes) {
        work.receipt.take().into_iter().for_each(|receipt| receipt.settle(outcome));
    }
    if outcomes.contains(&Ok(Outcome::Deposed)) {
        return leader.deposed.cancel();
    }
    let sequels: Vec<_> = {
        let state = &mut *leader.state();
        state.turns_in_flight -= 1;
        let steps = turn.into_iter().zip(&outcomes).flat_map(|(mut work, outcome)| {
            let rider = work.rider.take().map(|rider| (*rider, outcome));
            [(work, outcome)].into_iter().chain(rider)
        });
        steps.filter_map(|(work, outcome)| work.finish(state, outcome)).collect()
    };
    leader.nudge.notify_one();
    stream::iter(sequels).for_each_concurrent(None, |sequel| sequel.make(&leader)).await;
}

/// What follows a step that is stored.
struct Sequel {
    subject: Ref,
    call: Option<Call>,
    /// The record rests only until the call has ended.
    is_awaited: bool,
    switch: Option<Box<SwitchCall>>,
}

impl Work {
    /// Makes the two steps land together or not at all.
    fn take_along(&mut self, mut rider: Self) {
        self.txn.guards.append(&mut rider.txn.guards);
        self.txn.writes.append(&mut rider.txn.writes);
        self.rider = Some(rider.into());
    }

    fn finish(self, state: &mut State, outcome: &Result<Outcome, StoreError>) -> Option<Sequel> {
        let Self { subject, call, switch, assumed, has_outcome, mut next, .. } = self;
        state.steps_in_flight -= 1;
        assumed.iter().for_each(|allocation| state.facts.loads.forget(allocation));
        let Ok(Outcome::Committed(revision)) = outcome else {
            if let Err(error) = outcome {
                warn(state, &subject, error);
                next.not_before = Some(Instant::now() + RETRY_AFTER_STORE_ERROR);
            }
            if let Some(call) = &call {
                calls::release(state, &subject, call);
            }
            if let Some(switch) = &switch {
                state.facts.switches.release(switch);
            }
            if !assumed.is_empty() {
                state.agenda.publish(Topic::Capacity);
            }
            state.agenda.plan(subject.clone());
            state.agenda.queue.finish(subject, next);
            return None;
        };
        state.last_committed = state.last_committed.max(*revision);
        if has_outcome {
            state.facts.calls.remove(&subject);
        }
        let is_awaited =
            next.not_before.is_none() && call.as_ref().is_some_and(|call| calls::is_quick(state, &call.plugin));
        if is_awaited {
            next.not_before = Some(Instant::now() + AWAIT_QUICK_CALL);
        }
        if let Some(call) = &call {
            calls::mark_in_flight(state, &subject, call);
        }
        state.agenda.queue.finish(subject.clone(), next);
        (call.is_some() || switch.is_some()).then_some(Sequel { subject, call, is_awaited, switch })
    }
}

impl Sequel {
    async fn make(self, leader: &Leader) {
        if let Some(call) = self.call {
            calls::make(leader, self.subject, call, self.is_awaited).await;
        }
        if let Some(switch) = self.switch {
            switches::make(leader, *switch).await;
        }
    }
}

/// Logs at most one line a second, because every step fails in the same way while the store is down.
fn warn(state: &mut State, subject: &Ref, error: &StoreError) {
    if state.store_warned_at.is_none_or(|last| state.facts.uptime >= last + Duration::from_secs(1)) {
        state.store_warned_at = Some(state.facts.uptime);
        tracing::warn!(record = %subject, namespace = %subject.namespace, %error, "cannot store a step");
    }
}
