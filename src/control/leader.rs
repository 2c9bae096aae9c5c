//! One term of leadership: its shared state, and the loop that drives it.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::agenda::Agenda;
use super::calls::Wires;
use super::links::Links;
use super::liveness::Vigil;
use super::steps::{self, EventBudget};
use super::{Settings, session};
use crate::api::*;
use crate::link::Arrival;
use crate::plan::{self, Facts, Notice, Presence, TxnLimit};
use crate::reconcile::{Cluster, Observation, Update};
use crate::store::{Fence, Leadership};
use crate::view::View;

/// Larger transactions would gain little, and make a small job wait behind a large one's.
const MOST_RECORDS_PER_TXN: usize = 256;

pub struct Leader {
    pub cluster: Arc<Cluster>,
    pub fence: Fence,
    pub term: Term,
    pub node_timeout: Duration,
    /// Tells the loop that the agenda may have something new.
    pub nudge: Notify,
    pub deposed: CancellationToken,
    began: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    pub facts: Facts,
    pub agenda: Agenda,
    pub links: Links,
    pub vigil: Vigil,
    pub wires: Wires,
    pub commits_in_flight: usize,
    pub event_budget: EventBudget,
    /// What agents have said of each allocation, to be stored with its next step.
    pub notices: HashMap<Ref, Vec<Notice>>,
}

impl Leader {
    /// Whoever needs the view as well takes that first.
    pub fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        state.facts.uptime = self.began.elapsed();
        state
    }

    /// Changes the state, and has the loop look at it.
    pub fn update<T>(&self, change: impl FnOnce(&View, &mut State) -> T) -> T {
        let result = change(&self.cluster.view(), &mut self.state());
        self.nudge.notify_one();
        result
    }

    /// Starts from the view as it is, and follows it from there.
    fn follow(self: &Arc<Self>) -> Observation {
        self.update(|view, state| {
            let store = self.cluster.store();
            let records = store.max_operations().saturating_sub(2).min(MOST_RECORDS_PER_TXN);
            state.facts.term = self.term;
            state.facts.txn_limit = TxnLimit { records, bytes: store.max_bytes() };
            for object in [Kind::Node, Kind::Allocation].into_iter().flat_map(|kind| view.list(kind, None, None)) {
                state.remember(&Change { old: None, new: Some(object) });
            }
            plan::everything(view, &mut state.agenda);
            let leader = Arc::downgrade(self);
            self.cluster.observe(move |update| {
                leader.upgrade().inspect(|leader| leader.observe(update));
            })
        })
    }

    fn observe(&self, update: &Update) {
        let state = &mut *self.state();
        for change in update.changes {
            state.remember(change);
            state.facts.moments.observe(change, state.facts.uptime);
            plan::affected(update.view, change, &mut state.agenda);
            plan::stale_orders(update.view, change, &mut |audience, item| {
                state.links.tell(update.view, audience, item)
            });
        }
        self.nudge.notify_one();
    }
}

impl State {
    /// Keeps the facts in step with the records that they are about.
    fn remember(&mut self, change: &Change) {
        let facts = &mut self.facts;
        facts.loads.observe(change);
        match (&change.old, &change.new) {
            (_, Some(Object::Node(node))) => {
                facts.nodes.entry(node.name().clone()).or_insert_with(|| Presence::inherited(node, facts.uptime));
                if let Some(presence) = facts.nodes.get_mut(node.name()) {
                    presence.forget_if_replaced(change);
                }
                if change.alters(|node: &Node| node.spec.fenced) {
                    self.vigil.reconsider();
                }
            }
            (Some(Object::Node(node)), None) => {
                facts.nodes.remove(node.name());
                self.links.close(node.name());
            }
            (Some(Object::Allocation(allocation)), None) => drop(facts.allocations.remove(&allocation.uid())),
            (Some(Object::Attachment(attachment)), None) => drop(facts.volumes.remove(&attachment.uid())),
            (Some(Object::Plugin(plugin)), None) => {
                facts.surveys.remove(plugin.name());
                facts.call_slots.remove(plugin.name());
                self.wires.forget(plugin.name());
            }
            (_, Some(Object::Epoch(epoch))) if !epoch.spec.recovering => {
                facts.nodes.values_mut().for_each(|presence| presence.journal = None);
            }
            _ => {}
        }
    }
}

/// Returns when the store says that another controller leads. Dropping it ends everything that it started.
pub async fn lead(
    cluster: &Arc<Cluster>,
    settings: &Settings,
    leadership: &Leadership,
    open_door: impl Fn() -> mpsc::Receiver<Arrival>,
) {
    // Nothing is planned, and no order is given, on less than the last leader knew.
    while let Err(error) = cluster.reach_head().await {
        tracing::warn!(%error, "cannot catch up with the store; trying again");
        sleep(Duration::from_millis(250)).await;
    }
    let epoch = cluster.view().epoch().map_or(0, |epoch| epoch.spec.number);
    let leader = Arc::new(Leader {
        cluster: cluster.clone(),
        fence: leadership.fence(),
        term: Term { epoch, leadership: leadership.term() },
        node_timeout: settings.node_timeout,
        nudge: Notify::new(),
        deposed: CancellationToken::new(),
        began: Instant::now(),
        state: Mutex::default(),
    });
    let _observation = leader.follow();
    let (mut door, mut tasks) = (open_door(), JoinSet::new());
    loop {
        while let Some(ended) = tasks.try_join_next() {
            ended.unwrap_or_else(|error| error.try_into_panic().map_or((), |panic| std::panic::resume_unwind(panic)));
        }
        let next_watch = leader.began + Vigil::keep(&leader);
        let next_step = steps::plan_due(&leader, &mut tasks);
        let wake = next_step.map_or(next_watch, |step| step.min(next_watch));
        tokio::select! {
            biased;
            () = leader.deposed.cancelled() => return,
            Some(arrival) = door.recv() => drop(tasks.spawn(session::serve(leader.clone(), arrival))),
            () = tokio::task::yield_now(), if wake <= Instant::now() => {}
            () = leader.nudge.notified() => {}
            () = sleep_until(wake) => {}
        }
    }
}
