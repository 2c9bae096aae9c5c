//! The agent's end of the link.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use http::Uri;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{OnceCell, mpsc};
use tokio::time::{Instant, sleep, timeout};

use super::opening::{self, Listener, Opening};
use super::round::find_leader;
use super::wire::TICKET_HEADER;
use super::{Dialer, Frame, Link, Pass, Reader, TUNNEL_PATH, Tunnel, WireError, encoding, hub};
use crate::api::{AllocationId, Down, Hello, Key, Sensitive, Uid};
use crate::credentials::DialError::{self, Misconfigured, Unreachable};
use crate::credentials::{Connector, Digest, JoinToken, write_private};

const NOTE_FILE: &str = "cluster.json";
const NOTE_FORMAT: u32 = 1;
const DEFAULT_PORT: u16 = 7443;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// A link's first orders hold every allocation on the node.
const MAX_DOWN_BYTES: usize = 64 << 20;
const QUEUE: usize = 64;

/// What a node that has joined keeps of its cluster.
#[derive(Clone, Serialize, Deserialize)]
struct Note {
    format: u32,
    pin: String,
    /// While the cluster's CA is being replaced, the one that does not sign.
    #[serde(default, rename = "otherPin", skip_serializing_if = "Option::is_none")]
    other_pin: Option<String>,
    controllers: Vec<String>,
}

/// The digests of the CAs to trust.
#[derive(Clone, Copy)]
struct Pins {
    signing: Digest,
    other: Option<Digest>,
}

impl Pins {
    fn parse(header: &str) -> Option<Self> {
        let mut pins = header.split(',').map(Digest::parse);
        Some(Self { signing: pins.next()??, other: pins.next().flatten() })
    }

    fn all(self) -> Vec<Digest> {
        [self.signing].into_iter().chain(self.other).collect()
    }
}

struct Memory {
    path: PathBuf,
    known: Mutex<Option<(Pins, Vec<String>)>>,
}

impl Memory {
    fn read(path: PathBuf) -> Result<Self, String> {
        let bytes = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Self { path, known: Mutex::default() }),
            read => read.map_err(|error| error.to_string())?,
        };
        let damaged = "it is damaged; delete it, and the join token will replace it";
        let json: serde_json::Value = serde_json::from_slice(&bytes).map_err(|_| damaged)?;
        if let Some(format) = json["format"].as_u64().filter(|format| *format > NOTE_FORMAT.into()) {
            return Err(format!("it has format {format}, and this berth reads {NOTE_FORMAT}; use a newer berth"));
        }
        let note: Note = serde_json::from_value(json).map_err(|_| damaged)?;
        let pins = Pins {
            signing: Digest::parse(&note.pin).ok_or(damaged)?,
            other: note.other_pin.as_deref().and_then(Digest::parse),
        };
        let known = (pins, note.controllers);
        Ok(Self { path, known: Mutex::new(Some(known)) })
    }

    async fn learn(&self, pins: Pins, controllers: Vec<String>) {
        let (pin, other_pin) = (pins.signing.to_string(), pins.other.map(|pin| pin.to_string()));
        let note = Note { format: NOTE_FORMAT, pin, other_pin, controllers: controllers.clone() };
        *self.known.lock() = Some((pins, controllers));
        if let Err(error) = write_private(&self.path, serde_json::to_string(&note).unwrap_or_default()).await {
            tracing::warn!("cannot note the controllers in {}: {error}", self.path.display());
        }
    }
}

#[derive(Clone)]
struct Leader {
    address: String,
    connector: Connector,
    pins: Pins,
    node_key: Sensitive,
}

pub struct TlsDialer {
    servers: Vec<String>,
    token_file: PathBuf,
    memory: Arc<Memory>,
    leader: Mutex<Option<Leader>>,
}

impl TlsDialer {
    /// Each server is `https://HOST:PORT`; the scheme and the port may be left out.
    pub fn new(servers: &[String], token_file: PathBuf, data_dir: &Path) -> Result<Self, DialError> {
        let servers = servers.iter().map(|server| address_of(server)).collect::<Result<_, _>>()?;
        let path = data_dir.join(NOTE_FILE);
        let memory = Memory::read(path.clone()).map_err(|why| Misconfigured(format!("{}: {why}", path.display())))?;
        Ok(Self { servers, token_file, memory: Arc::new(memory), leader: Mutex::default() })
    }

    /// Waits up to `patience` for the token file, because a controller that starts beside the agent
    /// writes it within moments.
    async fn join_token(&self, patience: Duration) -> Result<JoinToken, DialError> {
        let give_up = Instant::now() + patience;
        let token = loop {
            match tokio::fs::read_to_string(&self.token_file).await {
                Ok(text) => break text.parse().map_err(str::to_owned),
                Err(error) if error.kind() != ErrorKind::NotFound => break Err(error.to_string()),
                Err(_) if Instant::now() >= give_up => break Err("waiting for it to appear".into()),
                Err(_) => sleep(Duration::from_millis(20)).await,
            }
        };
        token.map_err(|why| Misconfigured(format!("the token file {}: {why}", self.token_file.display())))
    }
}

#[async_trait]
impl Dialer for TlsDialer {
    async fn dial(&self, hello: Hello) -> Result<Link, DialError> {
        let known = self.memory.known.lock().clone();
        // A node stays with its cluster whatever the token says, because another cluster would
        // order all its tasks stopped.
        let (pins, token, learnt) = match known {
            Some((pins, controllers)) => (pins, OnceCell::new(), controllers),
            None => self
                .join_token(Duration::from_secs(1))
                .await
                .map(|token| (Pins { signing: token.pin, other: None }, Some(token).into(), Vec::new()))?,
        };
        let latest = self.leader.lock().as_ref().map(|leader| leader.address.clone());
        let addresses = latest.into_iter().chain(self.servers.iter().cloned()).chain(learnt).collect();
        // Most rounds during an outage reach nobody, so the file is read only once a controller has answered.
        let token = || token.get_or_init(|| async { self.join_token(Duration::ZERO).await.ok() });
        let is_ours = |token: &JoinToken| pins.all().contains(&token.pin);
        let bearer = || async {
            token().await.as_ref().filter(|token| is_ours(token)).map(|token| Sensitive::new(token.bearer.expose()))
        };
        let connector = Connector::for_any_of(pins.all())?;

        let found = find_leader(addresses, |address| opening::open(&connector, address, bearer())).await;
        let foreign = matches!(found, Err(Misconfigured(_))) && token().await.as_ref().is_some_and(|it| !is_ours(it));
        let (address, Opening { greeting, up, mut listener, pins: announced }) =
            found.map_err(|error| match error {
                Misconfigured(why) if foreign => Misconfigured(format!(
                    "{why}; the token is not of the cluster that this node joined. To move the node, which stops its \
                 tasks, delete {} and restart the agent",
                    self.memory.path.display()
                )),
                error => error,
            })?;

        let node_key = hello.key.clone();
        let _ = greeting.send(hello);
        let answer = match timeout(ANSWER_TIMEOUT, listener.reader.greeting::<Down>(MAX_DOWN_BYTES)).await {
            Ok(Ok(Some(answer))) => answer,
            Ok(Err(error @ WireError::Protocol(_))) => return Err(Misconfigured(format!("{address}: {error}"))),
            Ok(Err(error)) => return Err(Unreachable(format!("{address}: {error}"))),
            Ok(Ok(None)) | Err(_) => return Err(Unreachable(format!("{address} did not answer the hello"))),
        };
        let pins = announced.as_deref().and_then(Pins::parse).unwrap_or(pins);
        *self.leader.lock() = Some(Leader { address, connector, pins, node_key });
        let (sender, down) = mpsc::channel(QUEUE);
        tokio::spawn(receive(answer, listener, sender, self.memory.clone(), pins));
        Ok(Link { up, down })
    }

    async fn tunnel(&self, id: Uid) -> Result<Tunnel, DialError> {
        let Leader { address, connector, node_key, .. } =
            self.leader.lock().clone().ok_or_else(|| Unreachable("there is no link".into()))?;
        let (ours, Tunnel { outgoing, incoming }) = Tunnel::pair();
        let ticket = hub::ticket(id, &node_key).to_string();
        // A tunnel gets its own connection, so that a stalled reader cannot hold up orders.
        let call = async {
            let connection = connector.open(&address).await?;
            opening::call(connection, &address, TUNNEL_PATH, Some((TICKET_HEADER, &ticket)), Frame::body_from(incoming))
                .await
        };
        let late = |_| Unreachable(format!("{address} does not answer"));
        let mut reader = Reader::new(opening::accepted(&address, timeout(ANSWER_TIMEOUT, call).await.map_err(late)??)?);
        tokio::spawn(async move {
            // Reading to the end keeps the connection open until the last frames sent have arrived.
            while let Ok(Some(frame)) = reader.frame().await {
                let _ = outgoing.send(frame).await;
            }
        });
        Ok(ours)
    }

    fn pass(&self, worker: Key, uid: AllocationId) -> Option<Pass> {
        let leader = self.leader.lock().clone()?;
        let others = self.memory.known.lock().clone().map(|(_, controllers)| controllers).unwrap_or_default();
        let controllers = [leader.address].into_iter().chain(self.servers.iter().cloned()).chain(others).collect();
        let ticket = Sensitive::new(hub::ticket(uid.uid(), &leader.node_key).to_string());
        Some(Pass { worker, ticket, pin: leader.pins.signing.to_string(), controllers })
    }
}

async fn receive(first: Down, mut listener: Listener, down: mpsc::Sender<Down>, memory: Arc<Memory>, pins: Pins) {
    let mut message = Some(first);
    let mut has_warned = false;
    loop {
        match message {
            Some(Down::Controllers(controllers)) => memory.learn(pins, controllers).await,
            Some(message) => drop(down.send(message).await),
            None if has_warned => {}
            None => {
                has_warned = true;
                tracing::warn!("passing over messages of the leader that this release cannot read; upgrade this agent");
            }
        }
        let next = tokio::select! {
            biased;
            () = down.closed() => return,
            next = listener.reader.envelope(MAX_DOWN_BYTES) => next,
        };
        message = match next {
            Ok(Some(envelope)) => encoding::decode_down(&envelope.json),
            Ok(None) | Err(WireError::Broken(_)) => return,
            Err(error) => return tracing::warn!("hanging up on the leader: {error}"),
        };
    }
}

/// The `host:port` of a controller that is given as a URL.
pub fn address_of(server: &str) -> Result<String, DialError> {
    let plain = |uri: &Uri| matches!(uri.scheme_str(), None | Some("https")) && matches!(uri.path(), "" | "/");
    let uri = server.parse().ok().filter(plain);
    let address = uri.as_ref().and_then(Uri::authority).and_then(|authority| match authority.port_u16() {
        _ if authority.host().is_empty() || authority.as_str().contains('@') => None,
        Some(_) => Some(authority.to_string()),
        None => (authority.as_str() == authority.host()).then(|| format!("{authority}:{DEFAULT_PORT}")),
    });
    address.ok_or_else(|| Misconfigured(format!("{server:?} is not a controller's address; write https://HOST:PORT")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn servers_may_leave_out_the_scheme_and_the_port() {
        for (server, address) in
            [("https://a:1/", "a:1"), ("a:1", "a:1"), ("a", "a:7443"), ("https://[::1]", "[::1]:7443")]
        {
            assert_eq!(address_of(server).as_deref(), Ok(address));
        }
        for bad in ["", "http://a:1", "https://a:1/path", "a:port", "a:99999", "https://me@a:1", "a b"] {
            assert!(address_of(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_stored_note_of_format_1_still_names_the_cluster_and_its_controllers() {
        let stored = include_str!("format-1.cluster.json");
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(NOTE_FILE), stored).unwrap();
        let dialer = TlsDialer::new(&[], PathBuf::new(), folder.path()).unwrap();
        let (Pins { signing: pin, .. }, controllers) = dialer.memory.known.lock().clone().unwrap();
        assert!(stored.contains(&format!(r#""pin":"{pin}""#)));
        assert_eq!(controllers, ["127.0.0.1:17651"]);
    }

    #[test]
    fn a_newer_or_damaged_note_is_refused_by_name() {
        let folder = tempfile::tempdir().unwrap();
        for (content, why) in [(r#"{"format": 2}"#, "use a newer berth"), ("{", "damaged")] {
            std::fs::write(folder.path().join(NOTE_FILE), content).unwrap();
            let error = TlsDialer::new(&[], PathBuf::new(), folder.path()).err().unwrap().to_string();
            assert!(error.contains(NOTE_FILE) && error.contains(why), "{error}");
        }
    }
}
