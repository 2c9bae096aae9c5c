//! gRPC's framing over HTTP/2 bodies.
//!
//! Each of tonic's streams holds two buffers that never shrink, and has a size limit that cannot change. A link instead
//! holds no buffer between messages, and is allowed larger messages once it has been welcomed.

use std::convert::Infallible;
use std::fmt::Display;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Response};
use http_body_util::BodyExt;
use hyper::body::Body;
use prost::Message;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tonic::Status;

use super::{Frame, encoding};
use crate::grpc_frame::{self, HEADER_BYTES};
use crate::proto::link::Envelope;

pub const OPEN_PATH: &str = "/berth.link.v1.Link/Open";
pub const TUNNEL_PATH: &str = "/berth.link.v1.Link/Tunnel";
pub const LEADER_HEADER: &str = "berth-leader";
pub const TICKET_HEADER: &str = "berth-ticket";
pub(super) const GRPC: HeaderValue = HeaderValue::from_static("application/grpc");
/// This number must not change, because release 1 refuses any other. Peers tell each other their features instead.
pub(super) const PROTOCOL: u32 = 1;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum WireError {
    #[error("the connection broke: {0}")]
    Broken(String),
    #[error("a message of {size} bytes is over the limit of {limit}")]
    TooLarge { size: usize, limit: usize },
    #[error("a message cannot be read: {0}")]
    Malformed(String),
    #[error("the other end speaks link protocol {0} and this berth speaks {PROTOCOL}; upgrade the older of the two")]
    Protocol(u32),
}

impl WireError {
    pub(super) fn malformed(why: impl Display) -> Self {
        Self::Malformed(why.to_string())
    }
}

pub(super) fn enclose(message: &impl Serialize) -> Bytes {
    grpc_frame::encode(&Envelope { protocol: PROTOCOL, json: encoding::encode(message) })
}

/// A body that sends delimited messages as they come.
pub struct Outgoing {
    messages: Option<BoxStream<'static, Bytes>>,
    ends_with_status: bool,
}

impl Outgoing {
    pub(super) fn new(messages: impl Stream<Item = Bytes> + Send + 'static) -> Self {
        Self { messages: Some(messages.boxed()), ends_with_status: false }
    }

    pub(super) fn into_response(self) -> Response<Self> {
        let mut response = Response::new(Self { ends_with_status: self.messages.is_some(), ..self });
        response.headers_mut().insert(CONTENT_TYPE, GRPC);
        response
    }

    /// Builds a response that refuses the call with `status` and has no messages.
    pub(super) fn refusal(status: Status) -> Response<Self> {
        let mut response = Self { messages: None, ends_with_status: false }.into_response();
        // It fails only on details and metadata, and there are none.
        let _ = status.add_header(response.headers_mut());
        response
    }
}

impl Body for Outgoing {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<hyper::body::Frame<Bytes>, Infallible>>> {
        let Some(messages) = &mut self.messages else { return Poll::Ready(None) };
        if let Some(message) = ready!(messages.poll_next_unpin(context)) {
            return Poll::Ready(Some(Ok(hyper::body::Frame::data(message))));
        }
        self.messages = None;
        let ok = HeaderMap::from_iter([(Status::GRPC_STATUS, HeaderValue::from_static("0"))]);
        Poll::Ready(self.ends_with_status.then(|| Ok(hyper::body::Frame::trailers(ok))))
    }

    fn is_end_stream(&self) -> bool {
        self.messages.is_none()
    }
}

/// Takes delimited messages from a body. Every method is cancel safe.
pub struct Reader<B> {
    body: B,
    buffer: BytesMut,
}

impl<B: Body<Data = Bytes, Error: Display> + Unpin> Reader<B> {
    pub fn new(body: B) -> Self {
        Self { body, buffer: BytesMut::new() }
    }

    pub async fn frame(&mut self) -> Result<Option<Frame>, WireError> {
        // Protobuf adds a tag and a length.
        self.next(Frame::MAX_DATA + 16).await?.map(Frame::decode).transpose()
    }

    /// Reads a link's first message, which must be readable. The protocol number is used only to explain a failure.
    pub(super) async fn greeting<T: DeserializeOwned>(&mut self, limit: usize) -> Result<Option<T>, WireError> {
        let Some(envelope) = self.envelope(limit).await? else { return Ok(None) };
        match encoding::decode(&envelope.json) {
            Ok(message) => Ok(Some(message)),
            Err(_) if envelope.protocol != PROTOCOL => Err(WireError::Protocol(envelope.protocol)),
            // serde's own message may quote a value, and some are secrets.
            Err(error) => Err(WireError::malformed(format_args!(
                "unexpected JSON at byte {}; is the other end newer?",
                error.column()
            ))),
        }
    }

    pub(super) async fn envelope(&mut self, limit: usize) -> Result<Option<Envelope>, WireError> {
        let Some(bytes) = self.next(limit).await? else { return Ok(None) };
        Envelope::decode(bytes).map(Some).map_err(WireError::malformed)
    }

    /// Reads to the end, and keeps nothing.
    pub(super) async fn discard(&mut self) {
        while let Some(Ok(_)) = self.body.frame().await {}
    }

    /// How long the next message says that it is.
    pub(super) async fn next_size(&mut self) -> Result<Option<usize>, WireError> {
        if !self.fill(HEADER_BYTES).await? {
            return Ok(None);
        }
        let size = grpc_frame::message_length(&self.buffer).ok_or_else(|| WireError::malformed("it is compressed"))?;
        Ok(Some(size))
    }

    async fn next(&mut self, limit: usize) -> Result<Option<Bytes>, WireError> {
        let Some(size) = self.next_size().await? else { return Ok(None) };
        if size > limit {
            return Err(WireError::TooLarge { size, limit });
        }
        self.fill(HEADER_BYTES + size).await?;
        self.buffer.advance(HEADER_BYTES);
        let message =
            if self.buffer.len() == size { std::mem::take(&mut self.buffer) } else { self.buffer.split_to(size) };
        Ok(Some(message.freeze()))
    }

    /// False if the body has ended between two messages.
    async fn fill(&mut self, wanted: usize) -> Result<bool, WireError> {
        while self.buffer.len() < wanted {
            match self.body.frame().await {
                Some(Ok(frame)) => self.buffer.extend_from_slice(&frame.into_data().unwrap_or_default()),
                Some(Err(error)) => return Err(WireError::Broken(error.to_string())),
                None if self.buffer.is_empty() => return Ok(false),
                None => return Err(WireError::Broken("it ended inside a message".into())),
            }
        }
        Ok(true)
    }
}
