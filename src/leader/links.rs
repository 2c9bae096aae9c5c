//! What each linked node has yet to be sent. Only a mark is kept for an order that is out of date, and the order is
//! built when it is sent. A slow node therefore costs at most one mark for each of its records.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::pacing::{Haste, Pacing};
use crate::api::{AllocationId, CallError, ControllerCall, Down, Hello, Key, Kind, Name, Orders, Reply, Rhythm, Up};
use crate::reconcile::{self, Audience, Facts, Item};
use crate::view::View;

/// In a cluster within these two limits, every node is sent the endpoints of every job. A node can then resolve any
/// job's name even while it cannot reach the leader.
const BROADCAST_NODES: usize = 64;
/// The limit on the number of nodes multiplied by the number of jobs and allocations.
const BROADCAST_LIMIT: usize = 20_000;
const MOST_FOLLOWED: usize = 10_000;

type Answer = Result<Reply, CallError>;

/// What waits to go down one node's link.
struct Outbox {
    id: u64,
    stale: BTreeSet<Item>,
    /// The allocations whose specs the node has, until the link's first orders.
    known: BTreeSet<AllocationId>,
    /// The most urgent of the turns that the link waits for in [`Links::pacing`]. Without one, what is stale is about to go.
    turn: Option<Haste>,
    calls: Vec<Down>,
    answers: BTreeMap<u64, oneshot::Sender<Answer>>,
    /// Those who wait for an answer about a fence agent.
    questions: BTreeMap<u64, oneshot::Sender<Up>>,
    follows: BTreeSet<Key>,
    has_mail: Arc<Notify>,
    _ends_the_session: DropGuard,
}

impl Outbox {
    fn mark(&mut self, item: Item) {
        self.stale.insert(item);
        self.take_turn();
    }

    fn take_turn(&mut self) {
        self.turn = None;
        if !self.stale.is_empty() {
            self.has_mail.notify_one();
        }
    }
}

/// What the task that serves a link uses to identify the link, to wait for messages to send, and to learn that it is
/// closed.
pub struct Ticket {
    pub id: u64,
    pub heartbeat: Rhythm,
    pub has_mail: Arc<Notify>,
    pub closed: CancellationToken,
}

#[derive(Default)]
pub struct Links {
    by_node: HashMap<Name, Box<Outbox>>,
    /// Only orders wait here. Whatever else is sent to a node goes at once, and takes the node's urgent orders with it.
    pacing: Pacing<Name>,
    followers: HashMap<Key, BTreeSet<Name>>,
    last_id: u64,
}

fn is_small(view: &View) -> bool {
    let nodes = view.count(Kind::Node);
    nodes <= BROADCAST_NODES && nodes * (view.count(Kind::Job) + view.count(Kind::Allocation)) <= BROADCAST_LIMIT
}

impl Drop for Links {
    /// The links end in a fixed order.
    fn drop(&mut self) {
        self.nodes().iter().for_each(|node| self.close(node));
    }
}

impl Links {
    /// Opens a link for the node, and ends any earlier one.
    pub fn open(&mut self, view: &View, hello: &Hello, heartbeat: Rhythm) -> Ticket {
        let node = &hello.node;
        self.close(node);
        self.last_id += 1;
        let ticket = Ticket { id: self.last_id, heartbeat, has_mail: Arc::default(), closed: CancellationToken::new() };
        let mut link = Outbox {
            id: ticket.id,
            stale: BTreeSet::new(),
            known: hello.allocations.iter().copied().filter(|_| hello.keeps_specs).collect(),
            turn: None,
            calls: Vec::new(),
            answers: BTreeMap::new(),
            questions: BTreeMap::new(),
            follows: BTreeSet::new(),
            has_mail: ticket.has_mail.clone(),
            _ends_the_session: ticket.closed.clone().drop_guard(),
        };
        link.mark(Item::Everything);
        self.by_node.insert(node.clone(), Box::new(link));
        view.jobs.iter().take_while(|_| is_small(view)).for_each(|job| self.follow(node, job.key()));
        ticket
    }

    pub fn is_current(&self, node: &Name, id: u64) -> bool {
        self.by_node.get(node).is_some_and(|link| link.id == id)
    }

    pub fn close(&mut self, node: &Name) {
        for job in self.by_node.remove(node).into_iter().flat_map(|link| link.follows) {
            if self.followers.get_mut(&job).is_some_and(|rest| rest.remove(node) && rest.is_empty()) {
                self.followers.remove(&job);
            }
        }
    }

    /// Sends the job's endpoints to the node, now and whenever they change.
    pub fn follow(&mut self, node: &Name, job: Key) {
        if let Some(link) = self.add_follower(node, &job) {
            link.mark(Item::Endpoints(job));
        }
    }

    /// Returns the node's link, if that has room for one more job's endpoints.
    fn add_follower(&mut self, node: &Name, job: &Key) -> Option<&mut Outbox> {
        let link = self.by_node.get_mut(node).filter(|link| link.stale.len() < MOST_FOLLOWED)?;
        if link.follows.len() < MOST_FOLLOWED && link.follows.insert(job.clone()) {
            self.followers.entry(job.clone()).or_default().insert(node.clone());
        }
        Some(link)
    }

    /// Marks an order as out of date. It is sent after [`Self::give_turns`].
    pub fn tell(&mut self, view: &View, audience: Audience, item: Item, haste: Haste, uptime: Duration) {
        let nodes = match (audience, &item) {
            (Audience::Node(node), _) => return self.tell_node(node, item, haste, uptime),
            (Audience::Followers, Item::Endpoints(job)) if is_small(view) => {
                self.nodes().into_iter().filter(|node| self.add_follower(node, job).is_some()).collect()
            }
            (Audience::Followers, Item::Endpoints(job)) => {
                self.followers.get(job).into_iter().flatten().cloned().collect()
            }
            _ => self.nodes(),
        };
        nodes.iter().for_each(|node| self.tell_node(node, item.clone(), haste, uptime));
    }

    fn tell_node(&mut self, node: &Name, item: Item, haste: Haste, uptime: Duration) {
        let Some(link) = self.by_node.get_mut(node) else { return };
        let is_about_to_send = link.turn.is_none() && !link.stale.is_empty();
        let needs_turn = !is_about_to_send && link.turn < Some(haste);
        link.stale.insert(item);
        self.pacing.note_order(needs_turn.then(|| (node.clone(), haste)), uptime);
        if needs_turn {
            link.turn = Some(haste);
        }
    }

    /// In a fixed order, which the simulation needs.
    fn nodes(&self) -> Vec<Name> {
        let mut nodes: Vec<_> = self.by_node.keys().cloned().collect();
        nodes.sort();
        nodes
    }

    /// Lets the links whose turn has come send their orders. Returns the uptime at which to call it again, if any wait.
    pub fn give_turns(&mut self, uptime: Duration) -> Option<Duration> {
        while let Some(node) = self.pacing.pop_put_off(uptime) {
            if let Some(link) = self.by_node.get_mut(&node).filter(|link| link.turn == Some(Haste::Soon)) {
                link.turn = Some(Haste::Now);
                self.pacing.note_order(Some((node, Haste::Now)), uptime);
            }
        }
        while let Some(node) = self.pacing.pop(uptime) {
            if let Some(link) = self.by_node.get_mut(&node) {
                link.take_turn();
            }
        }
        self.pacing.next_turn(uptime)
    }

    /// Queues a call for the node, if it has a link. The answer never comes if the link breaks first.
    pub fn call(&mut self, node: &Name, call: ControllerCall) -> Option<(u64, oneshot::Receiver<Answer>)> {
        let link = self.by_node.get_mut(node)?;
        self.last_id += 1;
        let (sender, answer) = oneshot::channel();
        link.answers.insert(self.last_id, sender);
        link.calls.push(Down::Call { id: self.last_id, call: Box::new(call) });
        link.has_mail.notify_one();
        Some((self.last_id, answer))
    }

    pub fn answer(&mut self, node: &Name, id: u64, answer: Answer) {
        if let Some(caller) = self.by_node.get_mut(node).and_then(|link| link.answers.remove(&id)) {
            let _ = caller.send(answer);
        }
    }

    /// As [`Self::call`], for a message that carries its own deadline or needs none.
    pub fn ask(&mut self, node: &Name, question: impl FnOnce(u64) -> Down) -> Option<oneshot::Receiver<Up>> {
        let link = self.by_node.get_mut(node)?;
        self.last_id += 1;
        let (sender, answer) = oneshot::channel();
        link.questions.retain(|_, asker| !asker.is_closed());
        link.questions.insert(self.last_id, sender);
        link.calls.push(question(self.last_id));
        link.has_mail.notify_one();
        Some(answer)
    }

    pub fn reply(&mut self, node: &Name, id: u64, answer: Up) {
        if let Some(asker) = self.by_node.get_mut(node).and_then(|link| link.questions.remove(&id)) {
            let _ = asker.send(answer);
        }
    }

    /// Forgets a call whose deadline has passed. If it is still queued, it must not be sent late.
    pub fn give_up(&mut self, node: &Name, id: u64) {
        if let Some(link) = self.by_node.get_mut(node) {
            link.answers.remove(&id);
            link.calls.retain(|call| !matches!(call, Down::Call { id: queued, .. } if *queued == id));
        }
    }

    /// The calls that are waiting for the node, and its orders as of `view` unless those can all wait.
    pub fn collect(&mut self, view: &View, facts: &Facts, node: &Name, id: u64) -> Vec<Down> {
        let Some(link) = self.by_node.get_mut(node).filter(|link| link.id == id) else { return Vec::new() };
        if link.turn == Some(Haste::Soon) {
            return std::mem::take(&mut link.calls);
        }
        let mut orders = reconcile::orders(view, facts, node, std::mem::take(&mut link.stale));
        orders.abridge(&std::mem::take(&mut link.known));
        let orders = (orders != Orders::default()).then(|| Down::Orders(orders.into()));
        orders.into_iter().chain(std::mem::take(&mut link.calls)).collect()
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;
    use crate::api::Machine;

    fn open(links: &mut Links, node: &str) -> Ticket {
        let hello =
            serde_json::json!({"node": node, "key": "", "machine": Machine::default(), "held": [], "allocations": []});
        let ticket = links.open(&View::default(), &serde_json::from_value(hello).unwrap(), Rhythm::default());
        assert!(has_mail(&ticket));
        links.collect(&View::default(), &Facts::default(), &node.into(), ticket.id);
        ticket
    }

    fn has_mail(ticket: &Ticket) -> bool {
        ticket.has_mail.notified().now_or_never().is_some()
    }

    #[test]
    fn an_order_that_can_wait_goes_with_the_next_urgent_one_or_soon_by_itself() {
        let mut links = Links::default();
        let tickets = ["a", "b"].map(|node| open(&mut links, node));
        let mut tell = |node: &str, haste, millis| {
            links.tell_node(&node.into(), Item::Labels, haste, Duration::from_millis(millis));
            links.give_turns(Duration::from_millis(millis))
        };
        tell("a", Haste::Soon, 0);
        tell("b", Haste::Soon, 0);
        assert_eq!(tickets.each_ref().map(has_mail), [false, false]);
        let next_turn = tell("a", Haste::Now, 1).unwrap();
        assert_eq!(tickets.each_ref().map(has_mail), [true, false]);
        assert_eq!((next_turn, links.give_turns(next_turn)), (Duration::from_millis(20), None));
        assert_eq!(tickets.each_ref().map(has_mail), [false, true]);
    }

    #[test]
    fn an_order_that_can_wait_does_not_hold_back_one_whose_turn_has_come() {
        let mut links = Links::default();
        let node = Name::from("a");
        let id = open(&mut links, &node).id;
        links.tell_node(&node, Item::Everything, Haste::Now, Duration::ZERO);
        links.give_turns(Duration::ZERO);
        links.tell_node(&node, Item::Labels, Haste::Soon, Duration::ZERO);
        assert_eq!(links.collect(&View::default(), &Facts::default(), &node, id).len(), 1);
    }

    #[test]
    fn endpoints_reach_every_follower_in_a_burst_within_the_pace() {
        let mut links = Links::default();
        let job = Key::new("default", "db");
        let nodes: Vec<Name> = (0..2000).map(|number| format!("n{number}").into()).collect();
        let tickets: Vec<_> = nodes.iter().map(|node| open(&mut links, node)).collect();
        nodes.iter().for_each(|node| assert!(links.add_follower(node, &job).is_some()));
        links.tell(&View::default(), Audience::Followers, Item::Endpoints(job), Haste::Now, Duration::ZERO);
        let mut told_by = |millis| {
            links.give_turns(Duration::from_millis(millis));
            tickets.iter().filter(|ticket| has_mail(ticket)).count()
        };
        assert_eq!([0, 100, 200].map(&mut told_by), [1000, 400, 600]);
    }

    #[test]
    fn a_question_takes_urgent_orders_along_and_leaves_those_that_can_wait() {
        let mut links = Links::default();
        let (node, view, facts) = (Name::from("a"), View::default(), Facts::default());
        let id = open(&mut links, &node).id;
        let mut messages_after = |hastes: &[Haste]| {
            hastes.iter().for_each(|haste| links.tell_node(&node, Item::Everything, *haste, Duration::ZERO));
            links.ask(&node, |id| Down::ReadClock { id });
            links.collect(&view, &facts, &node, id).len()
        };
        assert_eq!([&[Haste::Soon][..], &[Haste::Now], &[Haste::Now, Haste::Soon]].map(&mut messages_after), [1, 2, 2]);
    }
}
