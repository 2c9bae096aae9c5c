//! A worker's end of the leader's desk, where it reports, meets its peer, and fetches the cluster's records.
//!
//! A worker has connections of its own to the API's port, so its data never passes through an agent or a link.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures::stream;
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::client::conn::http2::SendRequest;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, mpsc};
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;

use super::round::{Answer, find_leader};
use super::{LEADER_HEADER, Line, Outgoing, TICKET_HEADER};
use crate::api::{Key, Sensitive, WorkReport};
use crate::credentials::{Connector, DialError, Digest, SERVER_NAME};

/// The environment variable that holds a worker's [`Pass`].
pub const PASS_VARIABLE: &str = "BERTH_WORK_PASS";
/// Below this are `hello`, `report`, `meet` and `records`.
pub const DESK_PATH: &str = "/berth/v1/work/";
/// The key of the worker's Allocation.
pub const WORKER_HEADER: &str = "berth-worker";
/// What a receiver asks of its sender. The leader passes it on unread.
pub const ASK_HEADER: &str = "berth-ask";
/// Whether others can write to the sender's volume. The leader sets it, and a receiver may insist on one value.
pub const LIVE_HEADER: &str = "berth-live";
/// The leader answers within this time that no peer has come.
pub const MEETING_TIME: Duration = Duration::from_secs(20);
const ANSWER_TIME: Duration = Duration::from_secs(45);
const QUEUE: usize = 2;

#[derive(Clone, Serialize, Deserialize)]
pub struct Pass {
    pub worker: Key,
    /// Good for this one worker, and for as long as its record exists.
    pub ticket: Sensitive,
    pub pin: String,
    pub controllers: Vec<String>,
}

pub struct Desk {
    pass: Pass,
    connector: Connector,
    leader: Mutex<Option<SendRequest<Outgoing>>>,
}

pub struct Meeting {
    pub line: Line,
    pub ask: Vec<u8>,
    pub is_live: bool,
}

impl Desk {
    pub fn new(pass: Pass) -> io::Result<Self> {
        let pin = Digest::parse(&pass.pin).ok_or_else(|| io::Error::other("the pass names no cluster"))?;
        Ok(Self { pass, connector: Connector::new(pin).map_err(io::Error::other)?, leader: Mutex::default() })
    }

    /// Returns once the report is stored.
    pub async fn report(&self, report: &WorkReport) -> io::Result<()> {
        let body = Outgoing::new(stream::iter([Bytes::from(serde_json::to_vec(report)?)]));
        self.call("report", &[], body).await.map(drop)
    }

    /// A backup of the cluster's records.
    pub async fn records(&self) -> io::Result<Incoming> {
        Ok(self.call("records", &[], nothing()).await?.into_body())
    }

    /// Waits for the other worker of the Transfer. Gives nothing if it has not come in a while.
    pub async fn meet(&self, ask: &[u8], only_if_live_is: Option<bool>) -> io::Result<Option<Meeting>> {
        let (outgoing, pieces) = mpsc::channel(QUEUE);
        let mut headers = vec![(ASK_HEADER, hex::encode(ask))];
        headers.extend(only_if_live_is.map(|is_live| (LIVE_HEADER, is_live.to_string())));
        let response = self.call("meet", &headers, Outgoing::new(ReceiverStream::new(pieces))).await?;
        if response.status() == StatusCode::NO_CONTENT {
            return Ok(None);
        }
        let header = |name| response.headers().get(name).map_or(&[][..], |value| value.as_bytes());
        let ask = hex::decode(header(ASK_HEADER)).map_err(io::Error::other)?;
        let is_live = header(LIVE_HEADER) != b"false";
        Ok(Some(Meeting { line: Line { outgoing, incoming: response.into_body() }, ask, is_live }))
    }

    async fn call(&self, what: &str, headers: &[(&str, String)], body: Outgoing) -> io::Result<Response<Incoming>> {
        let mut leader = self.leader().await?;
        let answer = timeout(ANSWER_TIME, leader.send_request(self.request(what, headers, body)?)).await;
        let failure = match answer {
            Ok(Ok(response)) if response.status().is_success() => return Ok(response),
            Ok(Ok(response)) => format!("the leader answers {}", response.status()),
            Ok(Err(error)) => format!("the connection to the leader broke: {error}"),
            Err(_) => "the leader does not answer".into(),
        };
        *self.leader.lock().await = None;
        Err(io::Error::other(failure))
    }

    async fn leader(&self) -> io::Result<SendRequest<Outgoing>> {
        let mut known = self.leader.lock().await;
        if let Some(leader) = known.as_ref().filter(|leader| !leader.is_closed()) {
            return Ok(leader.clone());
        }
        let found = find_leader(self.pass.controllers.clone(), |address| self.greet(address)).await;
        Ok(known.insert(found.map_err(io::Error::other)?.1).clone())
    }

    async fn greet(&self, address: String) -> Result<Answer<SendRequest<Outgoing>>, DialError> {
        let failed = |why: &dyn std::fmt::Display| DialError::Unreachable(format!("{address}: {why}"));
        let mut controller = self.connector.connect(&address).await?;
        let hello = self.request("hello", &[], nothing()).map_err(|error| failed(&error))?;
        let response = controller.send_request(hello).await.map_err(|error| failed(&error))?;
        match response.headers().get(LEADER_HEADER).and_then(|leader| leader.to_str().ok()) {
            Some(leader) => Ok(Answer::Follows(leader.to_owned())),
            None if response.status().is_success() => Ok(Answer::Leads(controller)),
            None => Err(failed(&"it does not lead, or this node's agent has no link to it")),
        }
    }

    fn request(&self, what: &str, headers: &[(&str, String)], body: Outgoing) -> io::Result<Request<Outgoing>> {
        let request = Request::post(format!("https://{SERVER_NAME}{DESK_PATH}{what}"))
            .header(WORKER_HEADER, self.pass.worker.to_string())
            .header(TICKET_HEADER, self.pass.ticket.expose());
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, value));
        request.body(body).map_err(io::Error::other)
    }
}

fn nothing() -> Outgoing {
    Outgoing::new(stream::empty())
}
