//! Links, tunnels and tokens through a real port. The test plays the leader and the agent.

use crate::server::audit::Trail;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::*;
use crate::api;
use crate::api::{
    Allocation, AllocationId, Down, Features, Hello, Key, Kind, Machine, Name, Ref, Sensitive, Span, Term,
    TunnelPurpose, TunnelRequest, Uid, Up,
};
use crate::cache::{Clock, Cluster};
use crate::client::{Call, Client, Config};
use crate::credentials::{Connector, DialError};
use crate::link::{Arrival, Dialer, Frame, Hub, Link, TlsDialer, Tunnel};
use crate::proto::link::Envelope;
use crate::server::desk::Desk;
use crate::server::streams;
use crate::store::Memory;

const WELCOME: Down = Down::Welcome {
    term: Term { epoch: 0, leadership: 1 },
    heartbeat: Span::seconds(3),
    tick: Span::seconds(0),
    features: Features::NONE,
};
const TASK: &str = "/apis/berth.dev/v1/namespaces/default/allocations/db-0";

async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future).await.expect("it took too long")
}

struct Controller {
    address: String,
    hub: Arc<Hub>,
    cluster: Arc<Cluster>,
    tokens: Arc<Tokens>,
    files: Arc<CredentialFiles>,
    _folder: TempDir,
    _stop: DropGuard,
}

#[derive(Default)]
struct Site {
    controllers: watch::Sender<Vec<String>>,
}

impl Site {
    /// Starts a controller, and adds it to the end of the list of controllers.
    async fn controller(&self, store: &Memory) -> Controller {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        self.controllers.send_modify(|all| all.push(address.clone()));
        let authority = Arc::new(Authority::open(store).await.unwrap());
        let (cluster, follow) = Cluster::open(Arc::new(store.clone()), Clock::system()).await.unwrap();
        tokio::spawn(follow);
        let tokens = Arc::new(Tokens::new(cluster.clone(), authority.clone()));
        let folder = tempfile::tempdir().unwrap();
        let files = CredentialFiles::new(folder.path(), address.clone(), tokens.clone(), self.controllers.subscribe());
        files.write().await.unwrap();
        let files = Arc::new(files);
        let hub = Arc::new(Hub::new(address.clone(), self.controllers.subscribe()));
        let api = streams::routes(streams::Streams::new(
            cluster.clone(),
            hub.clone(),
            Connector::new(authority.pin()).unwrap(),
        ));
        let api = api.merge(routes(tokens.clone(), files.clone(), cluster.store().clone()));
        let tls = tls_config(authority, Vec::new(), Clock::system()).unwrap();
        let stop = CancellationToken::new();
        let desk = Desk::new(cluster.clone(), hub.clone(), cluster.store().clone());
        tokio::spawn(serve(
            listener,
            tls,
            Gate { api, hub: hub.clone(), desk, tokens: tokens.clone(), trail: Trail::new(cluster.clone()) },
            stop.clone(),
        ));
        let announcer = hub.clone();
        tokio::spawn(async move { announcer.announce().await });
        Controller { address, hub, cluster, tokens, files, _folder: folder, _stop: stop.drop_guard() }
    }
}

impl Controller {
    async fn alone() -> Self {
        Site::default().controller(&Memory::new()).await
    }

    fn dialer(&self, folder: &Path) -> TlsDialer {
        TlsDialer::new(std::slice::from_ref(&self.address), self.files.join_token.clone(), folder).unwrap()
    }

    fn client(&self) -> Client {
        Client::new(&Config::load(&self.files.kubeconfig).unwrap()).unwrap()
    }

    async fn commit(&self, write: api::Write) {
        let _ = self.cluster.commit(api::Txn { guards: Vec::new(), writes: vec![write] }, None).await.unwrap();
    }

    async fn place_allocation(&self) {
        let spec = serde_json::json!({"job": "db", "index": 0, "node": "a", "type": "Service", "version": "1",
            "tasks": [{"name": "setup", "init": true, "command": ["x"]}, {"name": "main", "command": ["x"]}]});
        let allocation = Allocation::new(&Key::new("default", "db-0"), serde_json::from_value(spec).unwrap());
        self.commit(api::Write::Put(allocation.into())).await;
    }
}

fn hello(node: &str) -> Hello {
    let key = Sensitive::new(format!("key of {node}"));
    Hello {
        node: node.into(),
        key,
        boot: Name::default(),
        displaced: false,
        replaced_in_place: false,
        keeps_specs: false,
        promise: None,
        machine: Machine::default(),
        held: Vec::new(),
        allocations: Vec::new(),
    }
}

/// Links an agent. It waits for a report to arrive, because the hub registers a link before it passes on any report.
async fn join(dialer: &TlsDialer, node: &str, arrivals: &mut mpsc::Receiver<Arrival>) -> (Link, Arrival) {
    let welcome = async {
        let arrival = arrivals.recv().await.unwrap();
        arrival.down.send(WELCOME.into()).await.unwrap();
        arrival
    };
    let (mut link, mut arrival) =
        soon(async { tokio::join!(async { dialer.dial(hello(node)).await.unwrap() }, welcome) }).await;
    assert_eq!(link.down.recv().await, Some(WELCOME));
    link.up.send(Up::Heartbeat).await.unwrap();
    assert_eq!(soon(arrival.up.recv()).await, Some(Up::Heartbeat.into()));
    // The agent has noted the controllers by the time this arrives.
    arrival.down.send(Down::Heartbeat.into()).await.unwrap();
    assert_eq!(soon(link.down.recv()).await, Some(Down::Heartbeat));
    (link, arrival)
}

async fn asked(link: &mut Link) -> (Uid, TunnelRequest) {
    match soon(link.down.recv()).await {
        Some(Down::Tunnel { id, request }) => (id, *request),
        other => panic!("expected a tunnel, got {other:?}"),
    }
}

#[tokio::test]
async fn a_link_answers_heartbeats_only_while_the_leader_hears_them() {
    let controller = Controller::alone().await;
    let folder = tempfile::tempdir().unwrap();
    let mut arrivals = controller.hub.open();
    let (mut link, mut arrival) = join(&controller.dialer(folder.path()), "a", &mut arrivals).await;
    let verdicts = parking_lot::Mutex::new(vec![false, true]);
    arrival.pulse.get_or_init(|| Box::new(move || verdicts.lock().pop().unwrap()));

    link.up.send(Up::Heartbeat).await.unwrap();
    assert_eq!(soon(link.down.recv()).await, Some(Down::Heartbeat));
    link.up.send(Up::Heartbeat).await.unwrap();
    assert_eq!(soon(arrival.up.recv()).await, None);
    assert_eq!(soon(link.down.recv()).await, None);
}

#[tokio::test]
async fn a_link_carries_large_messages_and_ends_when_either_side_lets_go() {
    let controller = Controller::alone().await;
    let folder = tempfile::tempdir().unwrap();
    let dialer = controller.dialer(folder.path());
    let mut arrivals = controller.hub.open();
    let (mut link, mut arrival) = join(&dialer, "a", &mut arrivals).await;
    assert!(arrival.invited && *arrival.hello == hello("a"));
    let large = Up::Follow(Key::global("x".repeat(2 << 20)));
    link.up.send(large.clone()).await.unwrap();
    assert!(soon(arrival.up.recv()).await == Some(large.into()));
    drop(arrival);
    assert_eq!(soon(link.down.recv()).await, None);

    let (link, mut arrival) = join(&dialer, "a", &mut arrivals).await;
    drop(link);
    assert_eq!(soon(arrival.up.recv()).await, None);
}

#[tokio::test]
async fn a_plain_link_that_opens_with_anything_but_a_knock_is_closed_without_a_word() {
    let controller = Controller::alone().await;
    let mut arrivals = controller.hub.open();
    let connector = Connector::new(controller.tokens.authority().pin()).unwrap();
    // The second says that a message of 1 MiB follows.
    for opening in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0, 0, 16, 0, 0]] {
        let connection = connector.open_for_link(&controller.address).await.unwrap();
        assert!(connection.is_plain_link());
        let mut socket = connection.into_stream();
        socket.write_all(opening).await.unwrap();
        let mut answer = Vec::new();
        let _ = soon(socket.read_to_end(&mut answer)).await;
        assert_eq!(answer, b"");
    }
    assert!(arrivals.try_recv().is_err());
}

#[tokio::test]
async fn a_joined_node_needs_neither_its_token_nor_the_controller_it_was_given() {
    let site = Site::default();
    let store = Memory::new();
    let folder = tempfile::tempdir().unwrap();
    let leader = site.controller(&store).await;
    let follower = site.controller(&store).await;
    let mut arrivals = leader.hub.open();
    assert!(join(&follower.dialer(folder.path()), "a", &mut arrivals).await.1.invited);

    leader.tokens.rotate_join().await.unwrap();
    assert!(!join(&follower.dialer(folder.path()), "a", &mut arrivals).await.1.invited);

    let restarted = TlsDialer::new(&[], folder.path().join("gone"), folder.path()).unwrap();
    assert!(!join(&restarted, "a", &mut arrivals).await.1.invited);
}

#[tokio::test]
async fn a_node_shows_nothing_to_another_cluster_even_with_its_token() {
    let home = Controller::alone().await;
    let other = Controller::alone().await;
    let folder = tempfile::tempdir().unwrap();
    let mut arrivals = home.hub.open();
    let mut elsewhere = other.hub.open();
    join(&home.dialer(folder.path()), "a", &mut arrivals).await;
    drop(home);
    let error = other.dialer(folder.path()).dial(hello("a")).await.err().unwrap();
    assert!(
        matches!(&error, DialError::Misconfigured(why) if why.contains("another CA") && why.contains("cluster.json"))
    );
    assert!(elsewhere.try_recv().is_err());
}

#[tokio::test]
async fn a_refused_node_hears_why_and_nothing_else() {
    let controller = Controller::alone().await;
    let folder = tempfile::tempdir().unwrap();
    let dialer = controller.dialer(folder.path());
    let mut arrivals = controller.hub.open();
    let refuse = async { arrivals.recv().await.unwrap().down.send(Down::Refused("no".into()).into()).await.unwrap() };
    let mut link = soon(async { tokio::join!(dialer.dial(hello("a")), refuse) }).await.0.unwrap();
    assert_eq!(link.down.recv().await, Some(Down::Refused("no".into())));
    assert_eq!(soon(link.down.recv()).await, None);

    let mut link = dialer.dial(Hello { node: "x".repeat(5 << 20).into(), ..hello("a") }).await.unwrap();
    assert!(matches!(link.down.recv().await, Some(Down::Refused(why)) if why.contains("over the limit")));
}

#[tokio::test]
async fn neither_a_higher_protocol_nor_an_unknown_message_ends_the_leaders_end_of_a_link() {
    let controller = Controller::alone().await;
    let mut arrivals = controller.hub.open();
    let sender =
        Connector::new(controller.tokens.authority().pin()).unwrap().connect(&controller.address).await.unwrap();
    let transport = tower::service_fn(move |request| sender.clone().send_request(request));
    let mut client =
        crate::proto::link::link_client::LinkClient::with_origin(transport, "https://any".parse().unwrap());
    let messages = [serde_json::to_vec(&hello("a")).unwrap(), br#"{"Weather":{}}"#.into(), br#""Heartbeat""#.into()];
    let envelopes = messages.map(|json| Envelope { protocol: 2, json });
    let _answers = client.open(tokio_stream::iter(envelopes)).await.unwrap();
    let mut arrival = soon(arrivals.recv()).await.unwrap();
    arrival.down.send(WELCOME.into()).await.unwrap();
    assert_eq!(soon(arrival.up.recv()).await, Some(Up::Heartbeat.into()));
}

#[tokio::test]
async fn a_stock_grpc_client_with_a_newer_protocol_is_told_which_end_to_upgrade() {
    let controller = Controller::alone().await;
    let _arrivals = controller.hub.open();
    let sender =
        Connector::new(controller.tokens.authority().pin()).unwrap().connect(&controller.address).await.unwrap();
    let transport = tower::service_fn(move |request| sender.clone().send_request(request));
    let mut client =
        crate::proto::link::link_client::LinkClient::with_origin(transport, "https://any".parse().unwrap());
    let mut answers =
        client.open(tokio_stream::once(Envelope { protocol: 2, json: b"?".to_vec() })).await.unwrap().into_inner();
    let answer: Down = serde_json::from_slice(&answers.message().await.unwrap().unwrap().json).unwrap();
    assert!(matches!(answer, Down::Refused(why) if why.contains("protocol 2") && why.contains("upgrade")));
    assert_eq!(answers.message().await.unwrap(), None);
}

#[tokio::test]
async fn only_the_node_that_was_asked_may_open_a_tunnel_and_only_once() {
    let controller = Controller::alone().await;
    let folder = tempfile::tempdir().unwrap();
    let a = controller.dialer(folder.path());
    let b = controller.dialer(folder.path());
    let mut arrivals = controller.hub.open();
    let mut linked = join(&a, "a", &mut arrivals).await;
    let _other = join(&b, "b", &mut arrivals).await;
    let purpose = TunnelPurpose::Logs { follow: false, tail: None, previous: false };
    let node = "a".into();
    let request = TunnelRequest { allocation: AllocationId::default(), task: "main".into(), purpose };
    let agents = async {
        let (id, _) = asked(&mut linked.0).await;
        [b.tunnel(id).await.is_ok(), a.tunnel(id).await.is_ok(), a.tunnel(id).await.is_ok()]
    };
    let (tunnel, opened) = tokio::join!(controller.hub.tunnel(&node, request), agents);
    assert!(tunnel.is_ok());
    assert_eq!(opened, [false, true, false]);
}

/// A leader that holds the link of the node with `db-0`, and a client of another controller.
struct Streaming {
    client: Client,
    dialer: TlsDialer,
    link: Link,
    leader: Controller,
    _rest: (Controller, Arrival, mpsc::Receiver<Arrival>, TempDir),
}

impl Streaming {
    async fn new() -> Self {
        let site = Site::default();
        let store = Memory::new();
        let folder = tempfile::tempdir().unwrap();
        let leader = site.controller(&store).await;
        let follower = site.controller(&store).await;
        leader.place_allocation().await;
        let dialer = leader.dialer(folder.path());
        let mut arrivals = leader.hub.open();
        let (link, arrival) = join(&dialer, "a", &mut arrivals).await;
        Self { client: follower.client(), dialer, link, leader, _rest: (follower, arrival, arrivals, folder) }
    }

    /// Makes the request, and answers it as the agent with `first`.
    async fn open<T>(&mut self, request: impl AsyncFnOnce(&Client) -> T, first: Frame) -> (T, TunnelRequest, Tunnel) {
        let agent = async {
            let (id, request) = asked(&mut self.link).await;
            let tunnel = self.dialer.tunnel(id).await.unwrap();
            tunnel.outgoing.send(first).await.unwrap();
            (request, tunnel)
        };
        let (answer, (request, tunnel)) = soon(async { tokio::join!(request(&self.client), agent) }).await;
        (answer, request, tunnel)
    }

    async fn log(&mut self) -> (crate::client::Download, TunnelRequest, Tunnel) {
        let call = Call::get(format!("{TASK}/log")).with("tail", 7).with("follow", true);
        self.open(async |client| client.stream(call).await.unwrap(), Frame::Opened).await
    }
}

#[tokio::test]
async fn logs_arrive_whole_through_a_controller_that_does_not_lead() {
    let mut streaming = Streaming::new().await;
    let (mut download, request, tunnel) = streaming.log().await;
    assert_eq!(request.task, "main");
    assert_eq!(request.purpose, TunnelPurpose::Logs { follow: true, tail: Some(7), previous: false });
    let text = Bytes::from_iter((0..4_000_000u32).map(|count| (count % 251) as u8));
    let frames: Vec<_> = text.chunks(60_000).map(|chunk| Frame::Stdout(text.slice_ref(chunk))).collect();
    tokio::spawn(async move {
        for frame in frames.into_iter().chain([Frame::Exit(0)]) {
            tunnel.outgoing.send(frame).await.unwrap();
        }
        drop(tunnel);
    });
    let mut received = Vec::new();
    while let Some(chunk) = soon(download.chunk()).await.unwrap() {
        received.extend(chunk);
    }
    assert!(received == text);
}

/// Sends `lines` as a frame each and then the end. Returns once all are sent, or the reader holds the sender up.
async fn trickle(tunnel: Tunnel, lines: usize) {
    let (sent, mut progress) = watch::channel(());
    tokio::spawn(async move {
        for frame in std::iter::repeat_n(Frame::Stdout("y\n".into()), lines).chain([Frame::Exit(0)]) {
            tunnel.outgoing.send(frame).await.unwrap();
            sent.send_replace(());
        }
        drop(tunnel);
    });
    while let Ok(Ok(())) = tokio::time::timeout(Duration::from_millis(200), progress.changed()).await {}
}

#[tokio::test]
async fn short_lines_wait_for_a_client_that_has_stalled() {
    let mut streaming = Streaming::new().await;
    let (mut download, _, tunnel) = streaming.log().await;
    trickle(tunnel, 15_000).await;
    let mut received = 0;
    while let Some(chunk) = soon(download.chunk()).await.unwrap() {
        received += chunk.len();
    }
    assert_eq!(received, 30_000);
}

#[tokio::test]
async fn short_lines_wait_for_a_controller_that_has_stalled() {
    let mut streaming = Streaming::new().await;
    let purpose = TunnelPurpose::Logs { follow: true, tail: None, previous: false };
    let hub = streaming.leader.hub.clone();
    let request = TunnelRequest { allocation: AllocationId::default(), task: "main".into(), purpose };
    let (mut ours, _, theirs) =
        streaming.open(async |_| hub.tunnel(&"a".into(), request).await.unwrap(), Frame::Opened).await;
    trickle(theirs, 3000).await;
    let mut frames = 0;
    while soon(ours.incoming.recv()).await.unwrap() != Frame::Exit(0) {
        frames += 1;
    }
    assert_eq!(frames, 3001);
}

#[tokio::test]
async fn each_end_of_a_log_notices_when_the_other_goes() {
    let mut streaming = Streaming::new().await;
    let (download, _, mut tunnel) = streaming.log().await;
    drop(download);
    soon(tunnel.outgoing.closed()).await;
    assert_eq!(soon(tunnel.incoming.recv()).await, None);

    let (mut download, _, tunnel) = streaming.log().await;
    drop(tunnel);
    assert!(soon(download.chunk()).await.is_err());
}

#[tokio::test]
async fn revoking_a_token_ends_its_open_streams() {
    let mut streaming = Streaming::new().await;
    let (mut download, _, tunnel) = streaming.log().await;
    streaming.leader.commit(api::Write::Delete(Ref::new(Kind::Token, &Key::global("admin")))).await;
    assert!(soon(download.chunk()).await.is_err());
    soon(tunnel.outgoing.closed()).await;
}

#[tokio::test]
async fn exec_carries_frames_both_ways_and_the_agents_refusal() {
    let mut streaming = Streaming::new().await;
    let call = Call::post(format!("{TASK}/exec")).with("command", "sh -c").with("command", "").with("stdin", true);
    let exec = async |client: &Client| client.tunnel(call.clone()).await;
    let (opened, request, mut tunnel) = streaming.open(exec, Frame::Opened).await;
    assert_eq!(
        request.purpose,
        TunnelPurpose::Exec { command: vec!["sh -c".into(), "".into()], tty: false, stdin: true }
    );
    let (input, mut output) = opened.unwrap();
    for frame in [Frame::Stdin("in".into()), Frame::Resize { rows: 24, columns: 80 }] {
        input.send(frame.clone()).await.unwrap();
        assert_eq!(soon(tunnel.incoming.recv()).await, Some(frame));
    }
    drop(input);
    assert_eq!(soon(tunnel.incoming.recv()).await, Some(Frame::StdinClosed));
    for frame in [Frame::Stdout("out".into()), Frame::Stderr("err".into()), Frame::Exit(-3)] {
        tunnel.outgoing.send(frame.clone()).await.unwrap();
        assert_eq!(soon(output.frame()).await, Ok(Some(frame)));
    }
    assert_eq!(soon(output.frame()).await, Ok(None));

    let (refused, ..) = streaming.open(exec, Frame::Error("it is not running".into())).await;
    assert!(refused.err().unwrap().to_string().contains("allocation/db-0: it is not running"));
}
