//! Plans what is due, and carries each step out: the transaction, then the call.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::Instant;

use super::state::{Leader, State};
use super::sweep::SweepSettings;
use super::{calls, switches};
use crate::api::{Allocation, Kind, Object, Ref, Timestamp, Txn, Write};
use crate::cache::Next;
use crate::metrics;
use crate::reconcile::{self, Call, Step, SwitchCall, Topic, Wakes};
use crate::store::{Outcome, StoreError};
use crate::view::View;

/// Enough to fill the store's group commits, and few enough that a new transaction does not wait long behind the
/// others.
const MOST_COMMITS_IN_FLIGHT: usize = 512;
/// After this many plans, links and commits get a turn.
const PLANS_PER_TURN: usize = 64;
const RETRY_AFTER_STORE_ERROR: Duration = Duration::from_millis(500);
/// A shorter rest is not worth a timer.
const SHORTEST_REST: Duration = Duration::from_millis(2);

/// Returns when there may next be something to plan, unless the loop is woken first.
pub fn plan_due(leader: &Arc<Leader>, sweep: &SweepSettings, tasks: &mut JoinSet<()>) -> Option<Instant> {
    for _ in 0..PLANS_PER_TURN {
        let view = leader.cluster.view();
        let state = &mut *leader.state();
        if state.commits_in_flight >= MOST_COMMITS_IN_FLIGHT {
            return None;
        }
        let began = Instant::now();
        let due = state.agenda.queue.pop(began).or_else(|| {
            calls::offer_free_slots(&view, state);
            state.agenda.queue.pop(began)
        });
        metrics::queue_depth(state.agenda.queue.depth());
        let is_swept = due.is_none();
        let Some(subject) = due.or_else(|| next_to_sweep(&view, state, sweep)) else {
            let sweep_resumes = leader.began + state.sweep.resumes_at;
            return Some(state.agenda.queue.next_due().map_or(sweep_resumes, |due| due.min(sweep_resumes)));
        };
        state.facts.backlog = state.agenda.queue.depth() + state.commits_in_flight + calls::backlog(state);
        let now = leader.cluster.clock().now();
        let step = reconcile::plan(&view, &state.facts, &subject, now, leader.cluster.new_uid());
        metrics::reconcile(subject.kind.singular(), began.elapsed());
        if is_swept && !step.is_idle() {
            (sweep.on_missed_wake_up)(&subject, &step);
        }
        if let Some(work) = begin(&view, state, subject, step, now) {
            tasks.spawn(work.carry_out(leader.clone()));
        }
    }
    Some(Instant::now())
}

/// The sweep goes on only while nothing else is due. It passes over a record that is about to be planned anyway.
fn next_to_sweep(view: &View, state: &mut State, sweep: &SweepSettings) -> Option<Ref> {
    // If the view does not show a committed step yet, the sweep would plan that step a second time.
    if view.revision() < state.last_committed {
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
}

/// Registers the step's subscriptions and reservations. This must happen before the view advances, so that no wake-up
/// and no reservation is missed.
fn begin(view: &View, state: &mut State, subject: Ref, step: Step, now: Timestamp) -> Option<Work> {
    let Step { mut txn, mut notices, call, switch, topics, wake_at, rest } = step;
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

    let has_outcome = state.facts.calls.get(&subject).is_some_and(|call| call.result.is_some());
    if txn.is_empty() && call.is_none() && switch.is_none() {
        if has_outcome {
            state.facts.calls.remove(&subject);
        }
        state.agenda.queue.finish(subject, next);
        return None;
    }
    let assumed: Vec<_> = txn.writes.iter().filter_map(new_allocation).cloned().collect();
    assumed.iter().for_each(|allocation| state.facts.loads.assume(allocation.clone()));
    if let Some(call) = &call {
        calls::reserve(state, &subject, call);
    }
    if let Some(switch) = &switch {
        state.facts.switches.begin(switch);
    }
    state.commits_in_flight += 1;
    Some(Work { subject, txn, call, switch, assumed, has_outcome, next })
}

fn new_allocation(write: &Write) -> Option<&Arc<Allocation>> {
    match write {
        Write::Put(Object::Allocation(allocation)) if allocation.metadata.resource_version == 0 => Some(allocation),
        _ => None,
    }
}

impl Work {
    async fn carry_out(self, leader: Arc<Leader>) {
        let Self { subject, txn, call, switch, assumed, has_outcome, mut next } = self;
        let outcome = if txn.is_empty() {
            Ok(Outcome::Committed(0))
        } else {
            leader.cluster.commit(txn, Some(leader.fence)).await
        };
        let committed = if let Ok(Outcome::Committed(revision)) = outcome { Some(revision) } else { None };
        let is_stored = committed.is_some();
        match outcome {
            Ok(Outcome::Committed(_) | Outcome::Conflict) => {}
            Ok(Outcome::Deposed) => return leader.deposed.cancel(),
            Err(error) => {
                warn(&leader, &subject, &error);
                next.not_before = Some(Instant::now() + RETRY_AFTER_STORE_ERROR);
            }
        }
        let call = {
            let state = &mut *leader.state();
            state.commits_in_flight -= 1;
            state.last_committed = state.last_committed.max(committed.unwrap_or(0));
            assumed.iter().for_each(|allocation| state.facts.loads.forget(allocation));
            if is_stored && has_outcome {
                state.facts.calls.remove(&subject);
            }
            if !is_stored {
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
            }
            let call = call.filter(|_| is_stored);
            if let Some(call) = &call {
                calls::mark_in_flight(state, &subject, call);
            }
            state.agenda.queue.finish(subject.clone(), next);
            call
        };
        leader.nudge.notify_one();
        if let Some(call) = call {
            calls::make(&leader, subject, call).await;
        }
        if let Some(switch) = switch.filter(|_| is_stored) {
            switches::make(&leader, *switch).await;
        }
    }
}

/// Logs at most one line a second, because every step fails in the same way while the store is down.
fn warn(leader: &Leader, subject: &Ref, error: &StoreError) {
    let state = &mut *leader.state();
    if state.store_warned_at.is_none_or(|last| state.facts.uptime >= last + Duration::from_secs(1)) {
        state.store_warned_at = Some(state.facts.uptime);
        tracing::warn!(record = %subject, namespace = %subject.namespace, %error, "cannot store a step; trying again");
    }
}
