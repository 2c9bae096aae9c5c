//! The controller's end of every link.

use std::collections::HashMap;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::{join, maybe_done, pending};
use futures::{FutureExt, Stream, StreamExt, stream};
use http::{HeaderValue, Request, Response};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::plain::{self, Door, Knock, LinkReader, MAX_OPENING_BYTES, TurnedAway};
use super::wire::{LEADER_HEADER, TICKET_HEADER, enclose};
use super::{Arrival, Frame, Outgoing, Pulse, Reader, Tunnel, WireError, encoding};
use crate::api::{Down, Hello, Name, Sensitive, TunnelRequest, Uid, Up};
use crate::credentials::{Digest, random};

const ARRIVAL_QUEUE: usize = 256;
const DOWN_QUEUE: usize = 256;
const UP_QUEUE: usize = 16;
const MAX_UP_BYTES: usize = 16 << 20;
/// Anyone may send a hello, so only a few large ones are kept in memory at a time.
const MAX_HELLO_BYTES: usize = 4 << 20;
const SMALL_HELLO_BYTES: usize = 8 << 10;
const LARGE_HELLOS: usize = 16;
const MAX_UNWELCOMED: usize = 2048;
const WELCOME_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the last messages of a link that has ended may take.
const PARTING_TIMEOUT: Duration = Duration::from_secs(1);
const TUNNEL_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a caller is kept waiting for an election that is under way.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum TunnelError {
    #[error("node/{0} has no link to the leader; check that its agent runs")]
    NoLink(Name),
    #[error("the agent of node/{0} did not open the stream in time; try again")]
    NoAnswer(Name),
    #[error(transparent)]
    Random(#[from] std::io::Error),
}

/// A link that the leader has welcomed.
struct Welcomed {
    key: Sensitive,
    /// The sender is weak, so that the link ends when the leader drops its own.
    down: mpsc::WeakSender<Box<Down>>,
    pulse: Pulse,
}

impl Welcomed {
    /// Returns none if the leader has ended the link.
    async fn take_in(&self, message: Up, up: &mpsc::Sender<Box<Up>>) -> Option<()> {
        match (message, self.pulse.get()) {
            (Up::Heartbeat, Some(is_heard)) => {
                self.down.upgrade().filter(|_| is_heard())?.send(Down::Heartbeat.into()).await.ok()
            }
            (message, _) => up.send(message.into()).await.ok(),
        }
    }
}

/// What a link holds until the leader has welcomed it.
struct Entrance {
    arrival_sender: mpsc::Sender<Arrival>,
    down: mpsc::Sender<Box<Down>>,
    welcome: oneshot::Receiver<()>,
    _unwelcomed: OwnedSemaphorePermit,
}

pub struct Hub {
    address: String,
    controllers: watch::Receiver<Vec<String>>,
    arrival_sender: watch::Sender<Option<mpsc::Sender<Arrival>>>,
    links: Mutex<HashMap<Name, Arc<Welcomed>>>,
    /// The callers that wait for an agent to open a tunnel, by ticket.
    awaited: Mutex<HashMap<Digest, oneshot::Sender<Tunnel>>>,
    unwelcomed: Arc<Semaphore>,
    large_hellos: Semaphore,
}

/// A ticket proves who opens a tunnel, because only the node that was asked knows both the id and the node's key.
pub(super) fn ticket(id: Uid, node_key: &Sensitive) -> Digest {
    Digest::of(format!("{id}{}", node_key.expose()))
}

impl Hub {
    /// `address` is this controller's entry in `controllers`, which lists the leader first.
    pub fn new(address: String, controllers: watch::Receiver<Vec<String>>) -> Self {
        let (links, awaited) = Default::default();
        let unwelcomed = Semaphore::new(MAX_UNWELCOMED).into();
        let large_hellos = Semaphore::new(LARGE_HELLOS);
        Self {
            address,
            controllers,
            arrival_sender: watch::Sender::new(None),
            links,
            awaited,
            unwelcomed,
            large_hellos,
        }
    }

    /// While the receiver lives, this controller takes links. Otherwise it points agents to the leader.
    pub fn open(&self) -> mpsc::Receiver<Arrival> {
        let (sender, arrivals) = mpsc::channel(ARRIVAL_QUEUE);
        self.arrival_sender.send_replace(Some(sender));
        arrivals
    }

    pub fn is_linked(&self, node: &Name) -> bool {
        self.links.lock().get(node).is_some_and(|link| link.down.upgrade().is_some())
    }

    pub fn is_open(&self) -> bool {
        self.arrival_sender.borrow().as_ref().is_some_and(|sender| !sender.is_closed())
    }

    /// The controller that leads instead of this one. If none is known to lead, it waits a little for one.
    pub async fn leader_elsewhere(&self) -> Option<String> {
        let mut arrival_sender = self.arrival_sender.subscribe();
        let mut controllers = self.controllers.clone();
        let elected = async {
            while !self.is_open() {
                let first = controllers.borrow_and_update().first().cloned();
                if let Some(leader) = first.filter(|first| *first != self.address) {
                    return Some(leader);
                }
                tokio::select! {
                    changed = arrival_sender.changed() => changed.ok()?,
                    changed = controllers.changed() => changed.ok()?,
                }
            }
            None
        };
        timeout(ELECTION_TIMEOUT, elected).await.ok().flatten()
    }

    /// Tells the agents whenever the controllers change, for as long as it is polled.
    pub async fn announce(&self) {
        let mut controllers = self.controllers.clone();
        while controllers.changed().await.is_ok() {
            self.links.lock().values().for_each(|link| self.send_controllers(link));
        }
        std::future::pending().await
    }

    /// Sends the list of controllers. If the link's queue is full, the link is about to end, and
    /// the next link gets the list.
    fn send_controllers(&self, link: &Welcomed) {
        if let Some(down) = link.down.upgrade() {
            let _ = down.try_send(Down::Controllers(self.controllers.borrow().clone()).into());
        }
    }

    /// Serves the `Open` call. `on_welcome` runs if the leader accepts the node.
    pub async fn serve_link(
        self: &Arc<Self>,
        body: Incoming,
        invited: bool,
        on_welcome: impl FnOnce() + Send + 'static,
    ) -> Response<Outgoing> {
        let away = match self.enter().await {
            Ok((entrance, orders)) => {
                let hub = self.clone();
                tokio::spawn(
                    async move { hub.listen(entrance, &mut plain::read_body(body), invited, on_welcome).await },
                );
                return Outgoing::new(orders).into_response();
            }
            Err(away) => away,
        };
        let TurnedAway::NotLeading(leader) = &away else {
            return Outgoing::refusal(Status::resource_exhausted(away.reason()));
        };
        let mut response = Outgoing::refusal(Status::unavailable(away.reason()));
        if let Some(leader) = leader.as_ref().and_then(|leader| HeaderValue::try_from(leader).ok()) {
            response.headers_mut().insert(LEADER_HEADER, leader);
        }
        response
    }

    /// As [`Self::serve_link`], without HTTP. It returns when the link has ended.
    pub async fn serve_plain_link<Verdict: Future<Output = bool>>(
        &self,
        socket: impl AsyncRead + AsyncWrite + Send + 'static,
        pins: String,
        is_invited: impl FnOnce(Option<Sensitive>) -> Verdict,
        on_welcome: impl FnOnce(),
    ) {
        let (input, output) = tokio::io::split(socket);
        let mut reader = plain::read_socket(input);
        let Ok(Some(Knock { bearer })) = reader.greeting(MAX_OPENING_BYTES).await else { return };
        let (invited, entered) = Box::pin(async { (is_invited(bearer).await, self.enter().await) }).await;
        let (door, entrance, orders) = match entered {
            Ok((entrance, orders)) => (Door::Open { pins }, Some(entrance), Some(orders)),
            Err(away) => (Door::Shut(away), None, None),
        };
        let messages = stream::iter([enclose(&door)]).chain(stream::iter(orders).flatten());
        let mut sending = pin!(maybe_done(plain::send_all(output, messages)));
        if let Some(entrance) = entrance {
            tokio::select! {
                biased;
                () = self.listen(entrance, &mut reader, invited, on_welcome) => {}
                never = sending.as_mut().then(|()| pending::<Infallible>()) => match never {},
            }
        }
        // Closing with unread input would reset the connection, and the agent might not get to read a refusal.
        let _ = timeout(PARTING_TIMEOUT, join(sending, reader.discard())).await;
    }

    /// Makes room for a link, if this controller leads. The stream has the messages for the agent.
    async fn enter(&self) -> Result<(Entrance, impl Stream<Item = Bytes> + use<>), TurnedAway> {
        let leader = self.leader_elsewhere().await;
        let arrival_sender = self.arrival_sender.borrow().clone().filter(|sender| !sender.is_closed());
        let arrival_sender = arrival_sender.ok_or(TurnedAway::NotLeading(leader))?;
        let unwelcomed = self.unwelcomed.clone().try_acquire_owned().map_err(|_| TurnedAway::Crowded)?;
        let (down, orders) = mpsc::channel(DOWN_QUEUE);
        let (verdict, welcome) = oneshot::channel();
        let mut verdict = Some(verdict);
        let orders = ReceiverStream::new(orders).map(move |order: Box<Down>| {
            if let Some(verdict) = verdict.take().filter(|_| matches!(*order, Down::Welcome { .. })) {
                let _ = verdict.send(());
            }
            enclose(&*order)
        });
        Ok((Entrance { arrival_sender, down, welcome, _unwelcomed: unwelcomed }, orders))
    }

    /// Passes the agent's messages to the leader, until either ends the link.
    async fn listen(&self, entrance: Entrance, reader: &mut LinkReader, invited: bool, on_welcome: impl FnOnce()) {
        // The future is boxed, so that the task does not reserve memory for a hello for as long as it lives.
        let admitted = Box::pin(timeout(WELCOME_TIMEOUT, self.admit(entrance, reader, invited))).await;
        if let Ok(Some((node, link, up))) = admitted {
            on_welcome();
            self.carry(node, link, reader, up).await;
        }
    }

    /// Hands the hello to the leader, and returns the link if the leader's first message is a welcome.
    async fn admit(
        &self,
        entrance: Entrance,
        reader: &mut LinkReader,
        invited: bool,
    ) -> Option<(Name, Arc<Welcomed>, mpsc::Sender<Box<Up>>)> {
        let Entrance { arrival_sender, down, welcome, _unwelcomed } = entrance;
        let large = reader.next_size().await.ok()?? > SMALL_HELLO_BYTES;
        let _turn = if large { Some(self.large_hellos.acquire().await.ok()?) } else { None };
        let hello: Box<Hello> = match reader.greeting(MAX_HELLO_BYTES).await {
            Ok(hello) => hello?,
            Err(error) => {
                let _ = down.try_send(Down::Refused(format!("the leader cannot take this hello: {error}")).into());
                return None;
            }
        };
        let (up, reports) = mpsc::channel(UP_QUEUE);
        let node = hello.node.clone();
        let pulse = Pulse::default();
        let link = Welcomed { key: hello.key.clone(), down: down.downgrade(), pulse: pulse.clone() };
        arrival_sender.send(Arrival { hello, invited, up: reports, down, pulse }).await.ok()?;
        welcome.await.ok()?;
        Some((node, Arc::new(link), up))
    }

    async fn carry(&self, node: Name, link: Arc<Welcomed>, reader: &mut LinkReader, up: mpsc::Sender<Box<Up>>) {
        self.links.lock().insert(node.clone(), link.clone());
        self.send_controllers(&link);
        let pump = async {
            let mut has_warned = false;
            // Nothing is read until there is room for it.
            while up.reserve().await.is_ok() {
                let messages = match reader.envelope(MAX_UP_BYTES).await {
                    Ok(Some(envelope)) => encoding::decode_up(&envelope.json),
                    Ok(None) | Err(WireError::Broken(_)) => return,
                    Err(error) => return tracing::warn!("hanging up on node/{node}: {error}"),
                };
                if messages.is_empty() && !has_warned {
                    has_warned = true;
                    tracing::warn!("passing over messages of node/{node} that this release cannot read");
                }
                for message in messages {
                    if link.take_in(message, &up).await.is_none() {
                        return;
                    }
                }
            }
        };
        tokio::select! {
            biased;
            () = pump => {}
            () = up.closed() => {}
        }
        let mut links = self.links.lock();
        if links.get(&node).is_some_and(|current| Arc::ptr_eq(current, &link)) {
            links.remove(&node);
        }
    }

    /// Asks a node for a stream to one of its tasks.
    pub async fn tunnel(&self, node: &Name, request: TunnelRequest) -> Result<Tunnel, TunnelError> {
        let no_link = || TunnelError::NoLink(node.clone());
        let link = self.links.lock().get(node).cloned().ok_or_else(no_link)?;
        let id = Uid::from_random(u128::from_ne_bytes(random()?));
        let (sender, tunnel) = oneshot::channel();
        {
            let mut awaited = self.awaited.lock();
            awaited.retain(|_, caller| !caller.is_closed());
            awaited.insert(ticket(id, &link.key), sender);
        }
        let opened = async {
            link.down.upgrade()?.send(Down::Tunnel { id, request: request.into() }.into()).await.ok()?;
            tunnel.await.ok()
        };
        timeout(TUNNEL_TIMEOUT, opened).await.map_err(|_| TunnelError::NoAnswer(node.clone()))?.ok_or_else(no_link)
    }

    /// Whether `shown` is the ticket that the agent of `node` gives its worker `uid`. Nobody can tell while the node has no
    /// link.
    pub fn is_ticket_of(&self, node: &Name, uid: Uid, shown: &str) -> bool {
        let link = self.links.lock().get(node).cloned();
        // Digests are compared, so that the time taken says nothing of the ticket.
        link.is_some_and(|link| Digest::of(ticket(uid, &link.key).to_string()) == Digest::of(shown))
    }

    /// Serves the `Tunnel` call. `on_welcome` runs if this is a tunnel that was asked for.
    pub fn serve_tunnel(&self, request: Request<Incoming>, on_welcome: impl FnOnce()) -> Response<Outgoing> {
        let ticket = request.headers().get(TICKET_HEADER).and_then(|ticket| Digest::parse(ticket.to_str().ok()?));
        let caller = ticket.and_then(|ticket| self.awaited.lock().remove(&ticket));
        let (theirs, Tunnel { outgoing, incoming }) = Tunnel::pair();
        if caller.is_none_or(|caller| caller.send(theirs).is_err()) {
            return Outgoing::refusal(Status::permission_denied("nobody waits for this tunnel from this node"));
        }
        on_welcome();
        let mut reader = Reader::new(request.into_body());
        tokio::spawn(async move {
            let pump = async {
                while let Ok(Some(frame)) = reader.frame().await {
                    let _ = outgoing.send(frame).await;
                }
            };
            tokio::select! {
                () = outgoing.closed() => {}
                () = pump => {}
            }
        });
        Frame::body_from(incoming).into_response()
    }
}
