//! What the parts of the leader share. All of it belongs to one term.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::agenda::Agenda;
use super::call_limits::CallLimits;
use super::event_budget::EventBudget;
use super::links::Links;
use super::sweep::Sweep;
use crate::api::{Change, Name, Node, Object, Ref, Revision, Term};
use crate::cache::Cluster;
use crate::reconcile::{Facts, Notice, Presence, Topic, Wakes};
use crate::store::{Fence, Guard, Outcome, Txn};
use crate::view::{View, global};

pub struct Leader {
    pub cluster: Arc<Cluster>,
    pub fence: Fence,
    pub term: Term,
    pub node_timeout: Duration,
    /// Tells the loop that the agenda may have something new.
    pub nudge: Notify,
    pub deposed: CancellationToken,
    pub began: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    pub facts: Facts,
    pub agenda: Agenda,
    pub sweep: Sweep,
    pub links: Links,
    pub silence_timer: SilenceTimer,
    pub call_limits: CallLimits,
    /// The steps that are being stored, and the turns that they belong to.
    pub steps_in_flight: usize,
    pub turns_in_flight: usize,
    /// The revision of this leader's latest step. The view can be behind it while the store's watch lags.
    pub last_committed: Revision,
    pub event_budget: EventBudget,
    /// The uptime at which a failure of the store was last logged.
    pub store_warned_at: Option<Duration>,
    /// The events that agents have sent for each allocation, to be stored with its next step.
    pub notices: HashMap<Ref, Vec<Notice>>,
}

impl Leader {
    pub fn new(cluster: Arc<Cluster>, fence: Fence, term: Term, node_timeout: Duration) -> Self {
        Self {
            cluster,
            fence,
            term,
            node_timeout,
            nudge: Notify::new(),
            deposed: CancellationToken::new(),
            began: Instant::now(),
            state: Mutex::default(),
        }
    }

    /// A caller that also needs the view must lock that first, or the two locks could deadlock.
    pub fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        state.facts.uptime = self.began.elapsed();
        state
    }

    /// Asks the store, and writes nothing. If this is true, any later leader is elected after the call began.
    pub async fn still_leads(&self) -> bool {
        let question = Txn { guards: vec![Guard::Leader(self.fence)], writes: Vec::new() };
        matches!(self.cluster.store().commit(question).await, Ok(Outcome::Committed(_)))
    }

    /// Changes the state, and wakes the leader's loop.
    pub fn update<T>(&self, change: impl FnOnce(&View, &mut State) -> T) -> T {
        let result = change(&self.cluster.view(), &mut self.state());
        self.nudge.notify_one();
        result
    }
}

impl State {
    /// Keeps the facts in step with the records that they are about.
    pub fn remember(&mut self, change: &Change) {
        let facts = &mut self.facts;
        facts.loads.observe(change);
        match (&change.old, &change.new) {
            (_, Some(Object::Node(node))) => {
                facts.nodes.entry(node.name().clone()).or_insert_with(|| Presence::inherited(node, facts.uptime));
                if let Some(presence) = facts.nodes.get_mut(node.name()) {
                    presence.forget_if_replaced(change);
                }
                if change.alters(|node: &Node| node.spec.fenced) {
                    self.silence_timer.judge_soon();
                }
            }
            (Some(Object::Node(node)), None) => {
                facts.nodes.remove(node.name());
                facts.switches.forget(node.name());
                self.links.close(node.name());
            }
            (Some(Object::Allocation(allocation)), None) => drop(facts.allocations.remove(&allocation.id())),
            (Some(Object::Attachment(attachment)), None) => drop(facts.volumes.remove(&attachment.id())),
            (Some(Object::Plugin(plugin)), None) => {
                facts.surveys.remove(plugin.name());
                facts.pools.forget(plugin.name());
                facts.call_slots.remove(plugin.name());
                self.call_limits.forget(plugin.name());
            }
            (_, Some(Object::Epoch(epoch))) if !epoch.spec.recovering => {
                facts.nodes.values_mut().for_each(|presence| presence.journal = None);
            }
            _ => {}
        }
    }

    pub fn is_busy(&self) -> bool {
        self.agenda.queue.depth() > 0 || self.turns_in_flight > 0
    }

    pub fn give_turns_to_links(&mut self) -> Option<Duration> {
        self.links.give_turns(self.facts.uptime)
    }

    pub fn unlink(&mut self, view: &View, node: &Name) {
        self.links.close(node);
        if let Some(presence) = self.facts.nodes.get_mut(node) {
            presence.linked = false;
        }
        self.reachability_changed(view, node);
    }

    /// Wakes the records that wait for a controller instance on this node.
    pub fn reachability_changed(&mut self, view: &View, node: &Name) {
        let roles = view.allocations_on_node(&global(node)).iter().filter_map(|allocation| allocation.spec.plugin());
        for role in roles.filter(|role| role.r#type.serves_controller()) {
            self.agenda.publish(Topic::Controllers(role.name.clone()));
        }
    }
}

/// When the leader looks for silent nodes. The times are its uptime.
#[derive(Default)]
pub struct SilenceTimer {
    /// When the leader's loop last ran, which shows whether the leader itself was held up.
    pub last_awake: Duration,
    pub last_judged: Duration,
    pub judge_at: Duration,
}

impl SilenceTimer {
    /// Judging reads every node, so it is not done more often than this.
    pub const LEAST_INTERVAL: Duration = Duration::from_millis(100);

    /// Brings the next check forward, because something other than the passing of time may have changed a verdict.
    pub fn judge_soon(&mut self) {
        self.judge_at = self.judge_at.min(self.last_judged + Self::LEAST_INTERVAL);
    }
}
