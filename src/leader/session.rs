//! One agent's link: admits it, sends its orders, and records what it reports.

use std::convert::Infallible;
use std::sync::Arc;

use futures::future::{BoxFuture, OptionFuture};
use tokio::sync::mpsc;

use super::leases;
use super::links::Ticket;
use super::state::{Leader, State};
use crate::api::{Down, Feature, Features, Hello, Key, Kind, Name, Object, Ref, Renewal, Span, Txn, Up};
use crate::link::{Arrival, Pulse};
use crate::reconcile::{self, Journal, Notice, Recognition, Refusal, Verdict, Wakes};
use crate::store::Outcome;
use crate::view::{View, global};

const JOIN_ATTEMPTS: usize = 5;
/// How many of an agent's events may wait for one allocation's next step.
const NOTICES_HELD: usize = 8;

pub async fn serve(leader: Arc<Leader>, arrival: Arrival) {
    let Arrival { hello, invited, mut up, down, pulse } = arrival;
    let node = hello.node.clone();
    let can_stand_down = hello.machine.features.has(Feature::StandDown);
    // The future is boxed, because its size would otherwise add to this task's memory for the whole life of the link.
    let ticket = match Box::pin(join(&leader, hello, invited)).await {
        Ok(ticket) => ticket,
        Err(Refusal { message, must_stand_down }) => {
            tracing::debug!(%node, reason = message, "refused an agent");
            let stand_down = must_stand_down && can_stand_down;
            let refusal = if stand_down { Down::StandDown(message) } else { Down::Refused(message) };
            let _ = down.try_send(refusal.into());
            return;
        }
    };
    tracing::debug!(%node, "linked");
    ticket.closed.run_until_cancelled(exchange_messages(&leader, &node, &ticket, &mut up, &down, &pulse)).await;
    leader.update(|view, state| {
        if state.links.is_current(&node, ticket.id) {
            state.unlink(view, &node);
        }
    });
}

async fn join(leader: &Leader, hello: Box<Hello>, invited: bool) -> Result<Ticket, Refusal> {
    let cluster = &leader.cluster;
    // Catch up with the store first, so that a machine that was fenced while it was off does not get orders from before
    // the fence.
    tokio::select! {
        biased;
        never = keep_hearing(leader, &hello) => match never {},
        caught_up = cluster.catch_up() => caught_up.map_err(|error| error.to_string())?,
    }
    for _ in 0..JOIN_ATTEMPTS {
        let admission = leader.update(|view, state| -> Result<_, Refusal> {
            let recognition = identify(view, state, &hello);
            Ok(match reconcile::admit(view, &hello, recognition, invited, cluster.clock().now(), cluster.new_uid())? {
                Some(node) => Admission::StoreFirst(node.into()),
                None => Admission::Linked(link(view, state, &hello)),
            })
        })?;
        let mut txn = Txn::default();
        match admission {
            Admission::Linked(ticket) => return Ok(ticket),
            Admission::StoreFirst(node) => txn.put(node),
        }
        match cluster.commit(txn, Some(leader.fence)).await {
            Ok(Outcome::Committed(_) | Outcome::Conflict) => {}
            Ok(Outcome::Deposed) => {
                leader.deposed.cancel();
                break;
            }
            Err(error) => return Err(format!("cannot store node {}: {error}", hello.node).into()),
        }
    }
    Err(format!("cannot store node {} just now", hello.node).into())
}

enum Admission {
    Linked(Ticket),
    StoreFirst(Object),
}

/// Decides whether the agent is the node's own or a cloned one. Returns none unless it has the Node's key.
fn identify(view: &View, state: &mut State, hello: &Hello) -> Option<Recognition> {
    let node = reconcile::node_with_key(view, hello)?;
    let presence = state.facts.nodes.entry(hello.node.clone()).or_default();
    let knew_of_clone = presence.contenders.iter().any(reconcile::Contender::is_proven_clone);
    let now = reconcile::Circumstances {
        uptime: state.facts.uptime,
        heartbeat: presence.heartbeat,
        is_recovering: view.is_recovering(),
        holds_volumes: !view.attachments_on_node(&node.key()).is_empty(),
    };
    let recognition = reconcile::identify(node, presence, hello, now);
    if matches!(recognition, Recognition::Clone { .. }) {
        if !knew_of_clone {
            tracing::warn!(node = %hello.node, address = %hello.machine.address, "refused a second agent");
        }
        state.agenda.plan(node.reference());
    }
    Some(recognition)
}

/// Counts the node as heard while its agent waits to be admitted, so that a slow or unreachable store does not make the
/// node look silent.
async fn keep_hearing(leader: &Leader, hello: &Hello) -> Infallible {
    let heartbeat = reconcile::heartbeat(leader.node_timeout, leader.cluster.view().count(Kind::Node));
    loop {
        note_waiting(&leader.cluster.view(), leader, hello);
        tokio::time::sleep(heartbeat.interval).await;
    }
}

fn note_waiting(view: &View, leader: &Leader, hello: &Hello) {
    let State { facts, agenda, .. } = &mut *leader.state();
    if let Some(node) = reconcile::node_with_key(view, hello)
        && let Some(presence) = facts.nodes.get_mut(&hello.node)
        && !reconcile::is_known_clone(node, presence, hello, view.is_recovering())
    {
        presence.heard = facts.uptime;
        // The wait for `detachAfter` begins again.
        if presence.verdict != Verdict::Alive {
            reconcile::everything_on_node(view, &hello.node, agenda);
        }
    }
}

fn link(view: &View, state: &mut State, hello: &Hello) -> Ticket {
    let heartbeat = reconcile::heartbeat(state.facts.node_timeout, view.count(Kind::Node));
    let presence = state.facts.nodes.entry(hello.node.clone()).or_default();
    if presence.is_awaited() {
        state.facts.last_return = state.facts.uptime;
        state.silence_timer.judge_soon();
    }
    if presence.verdict != Verdict::Alive {
        reconcile::everything_on_node(view, &hello.node, &mut state.agenda);
    }
    presence.linked = true;
    presence.heartbeat = heartbeat.interval;
    presence.mute_links = presence.mute_links.saturating_add(1);
    presence.heard = state.facts.uptime;
    presence.verdict = Verdict::Alive;
    presence.machine = Some(hello.machine.clone());
    presence.link_heard = state.facts.uptime;
    presence.boot = hello.boot.clone();
    // An unproven contender was being compared with the previous link, so that comparison is void.
    presence.contenders.retain(reconcile::Contender::is_proven_clone);
    if let Some(epoch) = view.epoch().filter(|epoch| epoch.spec.recovering) {
        presence.journal = Some(Journal { volumes: hello.held.clone(), allocations: hello.allocations.clone() });
        state.agenda.plan(epoch.reference());
    }
    state.agenda.plan(Ref::new(Kind::Node, &global(&hello.node)));
    state.reachability_changed(view, &hello.node);
    forget_unreadable_orders(view, state, &hello.node);
    state.links.open(view, hello, heartbeat)
}

/// Drops the node's reports that a volume's order is unreadable. The agent may have been replaced since, and an
/// older one sends no report for a volume that is fine. An agent that still cannot read an order reports that again.
fn forget_unreadable_orders(view: &View, state: &mut State, node: &Name) {
    for attachment in view.attachments_on_node(&global(node)) {
        if state.facts.volumes.get(&attachment.id()).is_some_and(|report| report.unreadable_order().is_some()) {
            state.facts.volumes.remove(&attachment.id());
            state.agenda.plan(Ref::new(Kind::Volume, &attachment.volume_key()));
        }
    }
}

/// Exchanges messages with the agent until the link breaks.
async fn exchange_messages(
    leader: &Arc<Leader>,
    node: &Name,
    ticket: &Ticket,
    up: &mut mpsc::Receiver<Box<Up>>,
    down: &mpsc::Sender<Box<Down>>,
    pulse: &Pulse,
) -> Option<()> {
    let send = |message: Down| down.send(Box::new(message));
    let (heartbeat, tick) = (Span(ticket.heartbeat.interval), Span(ticket.heartbeat.tick));
    send(Down::Welcome { term: leader.term, heartbeat, tick, features: Features::ours() }).await.ok()?;
    // One renewal at a time waits for the store, while the link goes on. Others are dropped, and the agent asks again.
    let mut renewing: Option<BoxFuture<Option<Renewal>>> = None;
    loop {
        let message = tokio::select! {
            biased;
            () = ticket.has_mail.notified() => {
                for message in collect_mail(leader, node, ticket) {
                    send(message).await.ok()?;
                }
                continue;
            }
            Some(granted) = OptionFuture::from(renewing.as_mut()) => {
                renewing = None;
                if let Some(renewal) = granted {
                    send(Down::Renewed(renewal)).await.ok()?;
                }
                continue;
            }
            message = up.recv() => *message?,
        };
        match message {
            // Only the first message on a link can end a fault, so the link may answer later heartbeats by itself.
            Up::Heartbeat => {
                if pulse.get().is_none() {
                    leader.update(|view, state| hear(view, state, node, ticket.id))?;
                }
                let is_heard = pulse.get_or_init(|| {
                    let (leader, node, link) = (Arc::downgrade(leader), node.clone(), ticket.id);
                    Box::new(move || leader.upgrade().and_then(|it| note_heard(&mut it.state(), &node, link)).is_some())
                });
                is_heard().then_some(())?;
                send(Down::Heartbeat).await.ok()?;
            }
            Up::Renew(renewal) => {
                note_heard(&mut leader.state(), node, ticket.id)?;
                renewing.get_or_insert_with(|| Box::pin(leases::renew(leader, node, ticket.id, renewal)));
            }
            message => leader.update(|view, state| {
                hear(view, state, node, ticket.id).map(|()| take_in(view, state, node, message))
            })?,
        }
    }
}

fn collect_mail(leader: &Leader, node: &Name, ticket: &Ticket) -> Vec<Down> {
    let view = leader.cluster.view();
    let state = &mut *leader.state();
    state.links.collect(&view, &state.facts, node, ticket.id)
}

/// Notes that the node was heard. Returns none if this link has been replaced, so that its messages are ignored.
fn note_heard(state: &mut State, node: &Name, link: u64) -> Option<()> {
    let presence = state.facts.nodes.get_mut(node).filter(|_| state.links.is_current(node, link))?;
    presence.heard = state.facts.uptime;
    presence.link_heard = state.facts.uptime;
    Some(())
}

/// As [`note_heard`]. A message also shows that the agent's links last.
fn hear(view: &View, state: &mut State, node: &Name, link: u64) -> Option<()> {
    note_heard(state, node, link)?;
    let presence = state.facts.nodes.get_mut(node)?;
    let was_mute = presence.is_mute();
    presence.mute_links = 0;
    if was_mute {
        state.agenda.plan(Ref::new(Kind::Node, &global(node)));
        state.reachability_changed(view, node);
    }
    Some(())
}

/// Takes in one message. Reports and events about the records of another node are ignored.
fn take_in(view: &View, state: &mut State, node: &Name, message: Up) {
    let own_allocation = |key: &Key| view.allocations.get(key).filter(|allocation| allocation.spec.node == *node);
    match message {
        Up::Heartbeat | Up::Renew(_) => {}
        Up::Clock { id, .. } | Up::Switched { id, .. } => state.links.reply(node, id, message),
        Up::Machine(machine) => {
            state.facts.nodes.entry(node.clone()).and_modify(|presence| presence.machine = Some(*machine));
            state.reachability_changed(view, node);
            state.agenda.plan(Ref::new(Kind::Node, &global(node)));
        }
        Up::Reports { allocations, volumes } => {
            for mut report in allocations {
                if let Some(allocation) = own_allocation(&report.key).filter(|allocation| allocation.id() == report.uid)
                {
                    report.tasks.share_with(&allocation.status.tasks);
                    let report = report.into();
                    if !reconcile::confirms_status(&report, allocation) {
                        state.agenda.plan(allocation.reference());
                    }
                    state.facts.allocations.insert(allocation.id(), report);
                }
            }
            for report in volumes {
                let attachment =
                    view.attachments.get(&report.key).filter(|a| a.id() == report.uid && a.spec.node == *node);
                if let Some(attachment) = attachment {
                    state.agenda.plan(Ref::new(Kind::Volume, &attachment.volume_key()));
                    state.facts.volumes.insert(report.uid, report);
                }
            }
        }
        Up::Event { allocation, r#type, reason, message } => {
            let Some(allocation) = own_allocation(&allocation) else { return };
            let notices = state.notices.entry(allocation.reference()).or_default();
            if notices.len() < NOTICES_HELD {
                notices.push(Notice::new(allocation, r#type, &reason, message));
            }
            state.agenda.plan(allocation.reference());
        }
        Up::Answer { id, result } => state.links.answer(node, id, *result),
        Up::Follow(job) => state.links.follow(node, job),
    }
}
