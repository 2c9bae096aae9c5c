//! The agent's first exchange with one controller, which shows whether that one leads.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use http::header::{AUTHORIZATION, CONTENT_TYPE, TE};
use http::{Request, Response};
use hyper::body::Incoming;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::plain::{self, Door, Knock, LinkReader, MAX_OPENING_BYTES, TurnedAway};
use super::round::Answer;
use super::wire::{GRPC, LEADER_HEADER, enclose};
use super::{OPEN_PATH, Outgoing, PINS_HEADER};
use crate::api::{Hello, Sensitive, Up};
use crate::credentials::DialError::{self, Misconfigured, Unreachable};
use crate::credentials::{Connection, Connector, SERVER_NAME};

const QUEUE: usize = 64;
/// How long the last messages may take, once nobody listens to the link any more.
const PARTING_TIMEOUT: Duration = Duration::from_secs(5);

/// A link that a leader has taken, and that waits for the hello.
pub(super) struct Opening {
    pub greeting: oneshot::Sender<Hello>,
    pub up: mpsc::Sender<Up>,
    pub listener: Listener,
    /// Absent from the answer of release 1.
    pub pins: Option<String>,
}

pub(super) struct Listener {
    pub reader: LinkReader,
    /// Dropping it bounds the life of the task that sends, which could otherwise wait on a dead peer.
    _sending: Option<oneshot::Sender<()>>,
}

/// Opens the link without sending the hello yet. Two addresses may reach the same leader, and a second hello would end
/// the link that the first had opened.
pub(super) async fn open(
    connector: &Connector,
    address: String,
    bearer: impl Future<Output = Option<Sensitive>>,
) -> Result<Answer<Opening>, DialError> {
    let connection = connector.open_for_link(&address).await?;
    let (greeting, hello) = oneshot::channel::<Hello>();
    let (up, reports) = mpsc::channel(QUEUE);
    let hello = stream::once(hello).flat_map(|hello| stream::iter(hello.ok().as_ref().map(enclose)));
    let messages = hello.chain(ReceiverStream::new(reports).map(|report: Up| enclose(&report)));
    let answer = match connection.is_plain_link() {
        true => knock(connection, &address, bearer.await, messages).await?,
        false => call_open(connection, &address, bearer.await, messages).await?,
    };
    Ok(match answer {
        Answer::Leads((listener, pins)) => Answer::Leads(Opening { greeting, up, listener, pins }),
        Answer::Follows(leader) => Answer::Follows(leader),
    })
}

async fn knock(
    connection: Connection,
    address: &str,
    bearer: Option<Sensitive>,
    messages: impl Stream<Item = Bytes> + Send + 'static,
) -> Result<Answer<(Listener, Option<String>)>, DialError> {
    let (input, output) = tokio::io::split(connection.into_stream());
    let (sending, abandoned) = oneshot::channel();
    let messages = stream::iter([enclose(&Knock { bearer })]).chain(messages);
    tokio::spawn(async move {
        let mut sent = pin!(plain::send_all(output, messages));
        tokio::select! {
            _ = &mut sent => {}
            _ = abandoned => drop(tokio::time::timeout(PARTING_TIMEOUT, sent).await),
        }
    });
    let mut reader = plain::read_socket(input);
    match reader.greeting(MAX_OPENING_BYTES).await {
        Ok(Some(Door::Open { pins })) => Ok(Answer::Leads((Listener { reader, _sending: Some(sending) }, Some(pins)))),
        Ok(Some(Door::Shut(TurnedAway::NotLeading(Some(leader))))) => Ok(Answer::Follows(leader)),
        Ok(Some(Door::Shut(away))) => Err(Unreachable(format!("{address}: {}", away.reason()))),
        Ok(None) => Err(Unreachable(format!("{address} hung up"))),
        Err(error) => Err(Unreachable(format!("{address}: {error}"))),
    }
}

async fn call_open(
    connection: Connection,
    address: &str,
    bearer: Option<Sensitive>,
    messages: impl Stream<Item = Bytes> + Send + 'static,
) -> Result<Answer<(Listener, Option<String>)>, DialError> {
    let bearer = bearer.map(|bearer| format!("Bearer {}", bearer.expose()));
    let authorization = AUTHORIZATION;
    let header = bearer.as_deref().map(|bearer| (authorization.as_str(), bearer));
    let response = call(connection, address, OPEN_PATH, header, Outgoing::new(messages)).await?;
    let text_of = |name| Some(response.headers().get(name)?.to_str().ok()?.to_owned());
    if let Some(leader) = text_of(LEADER_HEADER) {
        return Ok(Answer::Follows(leader));
    }
    let pins = text_of(PINS_HEADER);
    let reader = plain::read_body(accepted(address, response)?);
    Ok(Answer::Leads((Listener { reader, _sending: None }, pins)))
}

pub(super) async fn call(
    connection: Connection,
    address: &str,
    path: &str,
    header: Option<(&str, &str)>,
    body: Outgoing,
) -> Result<Response<Incoming>, DialError> {
    let request = Request::post(format!("https://{SERVER_NAME}{path}")).header(CONTENT_TYPE, GRPC);
    let request = header.into_iter().fold(request, |request, (name, value)| request.header(name, value));
    let request = request.header(TE, "trailers").body(body).map_err(|error| Misconfigured(error.to_string()))?;
    let response = async { connection.into_http2().await?.send_request(request).await };
    response.await.map_err(|error| Unreachable(format!("{address}: {error}")))
}

pub(super) fn accepted(address: &str, response: Response<Incoming>) -> Result<Incoming, DialError> {
    match Status::from_header_map(response.headers()) {
        Some(status) => Err(Unreachable(format!("{address}: {}", status.message()))),
        None if response.status().is_success() => Ok(response.into_body()),
        None => Err(Unreachable(format!("{address} answered {}", response.status()))),
    }
}
