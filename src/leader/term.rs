//! One term of leadership: the loop that drives it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{Instant, sleep, sleep_until};

use super::pacing::Haste;
use super::state::Leader;
use super::sweep::SweepSettings;
use super::{liveness, session, steps};
use crate::api::{Change, Kind, Term};
use crate::cache::{Cluster, Observation, Update};
use crate::link::Arrival;
use crate::reconcile::{self, Cost, TxnLimit};
use crate::store::Leadership;

/// Larger transactions would gain little, and make a small job wait behind a large one's.
const MOST_RECORDS_PER_TXN: usize = 256;

/// Starts from the view as it is, and follows it from there.
fn follow(leader: &Arc<Leader>) -> Observation {
    leader.update(|view, state| {
        let store = leader.cluster.store();
        let records = store.max_operations().saturating_sub(2).min(MOST_RECORDS_PER_TXN);
        state.facts.term = leader.term;
        state.facts.node_timeout = leader.node_timeout;
        state.facts.txn_limit = TxnLimit(Cost { records, bytes: store.max_bytes() });
        for object in [Kind::Node, Kind::Allocation].into_iter().flat_map(|kind| view.list(kind, None, None)) {
            state.remember(&Change { old: None, new: Some(object) });
        }
        state.agenda.inherit(view);
        let weak = Arc::downgrade(leader);
        leader.cluster.observe(move |update| {
            if let Some(leader) = weak.upgrade() {
                observe(&leader, update);
            }
        })
    })
}

/// Wakes the records that a change bears on, and marks the orders that it has made stale.
fn observe(leader: &Leader, update: &Update) {
    let state = &mut *leader.state();
    for change in update.changes {
        state.remember(change);
        state.facts.moments.observe(change, state.facts.uptime);
        reconcile::affected(update.view, change, &mut state.agenda);
        let haste = if reconcile::awaits_attach(change) { Haste::Soon } else { Haste::Now };
        reconcile::stale_orders(update.view, change, &mut |audience, item| {
            state.links.tell(update.view, audience, item, haste, state.facts.uptime)
        });
    }
    state.give_turns_to_links();
    leader.nudge.notify_one();
}

/// Returns when the store says that another controller leads. Dropping it ends everything that it started.
pub async fn lead(
    cluster: &Arc<Cluster>,
    node_timeout: Duration,
    sweep: &SweepSettings,
    leadership: &Leadership,
    accept_links: impl Fn() -> mpsc::Receiver<Arrival>,
) {
    // The view must have every write of the previous leader before anything is planned or any order is sent.
    while let Err(error) = cluster.reach_head().await {
        tracing::warn!(%error, "cannot catch up with the store; trying again");
        sleep(Duration::from_millis(250)).await;
    }
    let epoch = cluster.view().epoch_number();
    let term = Term { epoch, leadership: leadership.term() };
    let leader = Arc::new(Leader::new(cluster.clone(), leadership.fence(), term, node_timeout));
    let _observation = follow(&leader);
    let mut arrivals = accept_links();
    let mut submissions = cluster.intake.open();
    let mut tasks = JoinSet::new();
    loop {
        while let Some(ended) = tasks.try_join_next() {
            pass_on_panic(ended);
        }
        let next_watch = leader.began + liveness::check(&leader);
        let next_step = steps::plan_due(&leader, sweep, &mut tasks);
        cluster.intake.set_busy(leader.state().is_busy());
        let next_orders = leader.state().give_turns_to_links().map(|uptime| leader.began + uptime);
        let wake = [next_step, next_orders].into_iter().flatten().fold(next_watch, Instant::min);
        tokio::select! {
            biased;
            () = leader.deposed.cancelled() => return,
            Some(arrival) = arrivals.recv() => {
                tasks.spawn(session::serve(leader.clone(), arrival));
            }
            Some(submission) = submissions.recv() => steps::plan_submitted(&leader, submission, &mut tasks),
            () = tokio::task::yield_now(), if wake <= Instant::now() => {}
            () = leader.nudge.notified() => {}
            () = sleep_until(wake) => {}
        }
    }
}

fn pass_on_panic(ended: Result<(), JoinError>) {
    if let Err(error) = ended
        && let Ok(panic) = error.try_into_panic()
    {
        std::panic::resume_unwind(panic);
    }
}
