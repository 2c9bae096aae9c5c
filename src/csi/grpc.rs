//! Unary gRPC calls over one HTTP/2 connection.
//!
//! tonic's client reports its own timeouts, broken connections and oversized replies under the codes that a plugin also
//! uses. Whether a call may still land depends on which side reported the error, so the framing is done here.

use bytes::Bytes;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::client::conn::http2::SendRequest;
use prost::Message;

use super::Result;
use crate::api::{CallError, Code, MountFlags, REDACTED, SecretData, Span};
use crate::grpc_frame::{self, HEADER_BYTES};

/// This is sixteen times the size that CSI allows for the largest map in a reply.
const MAX_REPLY_BYTES: usize = 64 << 10;
/// The larger limit for ListVolumes, because a plugin may ignore the page size.
const MAX_LIST_BYTES: usize = 16 << 20;
pub(super) const MAX_ERROR_BYTES: usize = 1024;
/// Hiding anything shorter, such as the flag `ro`, would garble the text and protect nothing.
const MIN_HIDDEN_BYTES: usize = 3;

pub(super) struct Channel(pub SendRequest<Full<Bytes>>);

impl Channel {
    pub fn with(&self, timeout: Span) -> Caller<'_> {
        Caller { channel: self, timeout, hidden: Vec::new(), max_reply_bytes: MAX_REPLY_BYTES }
    }
}

pub(super) struct Caller<'a> {
    channel: &'a Channel,
    timeout: Span,
    /// The texts to hide, longest first, so that hiding a short one cannot leave part of a longer one visible.
    hidden: Vec<&'a str>,
    max_reply_bytes: usize,
}

impl<'a> Caller<'a> {
    /// Keeps the secret and the flags out of error messages, in which plugins often quote a whole mount command.
    pub fn hiding(mut self, secret: &'a SecretData, mount_flags: &'a MountFlags) -> Self {
        let flags = mount_flags.iter().flat_map(|flags| flags.expose().split(','));
        let flag_values = flags.clone().filter_map(|flag| Some(flag.split_once('=')?.1));
        self.hidden = secret.values().map(|value| value.expose().trim()).chain(flags).chain(flag_values).collect();
        self.hidden.retain(|text| text.len() >= MIN_HIDDEN_BYTES);
        self.hidden.sort_by_key(|text| std::cmp::Reverse(text.len()));
        self
    }

    pub fn expecting_a_list(self) -> Self {
        Self { max_reply_bytes: MAX_LIST_BYTES, ..self }
    }

    /// `method` is spelled `Service/Method`.
    pub async fn call<R: Message + Default>(&self, method: &str, request: impl Message) -> Result<R> {
        let late = || CallError::NoAnswer(format!("timed out after {}", self.timeout));
        let body = tokio::time::timeout(self.timeout.0, self.exchange(method, request)).await.map_err(|_| late())??;
        if grpc_frame::message_length(&body).is_none_or(|length| length != body.len() - HEADER_BYTES) {
            return Err(CallError::unusable("it is not one uncompressed message"));
        }
        R::decode(body.slice(HEADER_BYTES..)).map_err(|error| CallError::unusable(&error.to_string()))
    }

    async fn exchange(&self, method: &str, message: impl Message) -> Result<Bytes> {
        // Some servers refuse any other authority.
        let request = http::Request::post(format!("http://localhost/csi.v1.{method}"))
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .header("grpc-timeout", grpc_timeout(self.timeout))
            .body(Full::new(grpc_frame::encode(&message)))
            .map_err(not_sent)?;

        let response =
            self.channel.0.clone().try_send_request(request).await.map_err(|mut error| match error.take_message() {
                Some(_) => not_sent("the connection to the plugin has closed"),
                None => broken(&error.into_error()),
            })?;
        let (head, body) = response.into_parts();
        let limit = self.max_reply_bytes;
        let body = Limited::new(body, limit).collect().await.map_err(|error| match error.is::<LengthLimitError>() {
            true => CallError::unusable(&format!("it is longer than the limit of {limit} bytes")),
            false => broken(&*error),
        })?;
        let status = tonic::Status::from_header_map(body.trailers().unwrap_or(&head.headers));
        let status =
            status.ok_or_else(|| CallError::NoAnswer(format!("HTTP {} without a gRPC status", head.status)))?;
        match code(status.code()) {
            None => Ok(body.to_bytes()),
            // The plugin's server gave up on the handler, which may be running still.
            Some(code @ (Code::Cancelled | Code::DeadlineExceeded)) => {
                Err(CallError::NoAnswer(format!("{code}: {}", self.quote(status.message()))))
            }
            Some(code) => Err(CallError::Answered(code, self.quote(status.message()))),
        }
    }

    /// Makes a plugin's text fit for a condition: it hides secrets, limits the length and removes control characters.
    pub fn quote(&self, text: &str) -> String {
        let mut text = self.hidden.iter().fold(text.to_owned(), |text, hidden| text.replace(hidden, "\0"));
        if text.len() > MAX_ERROR_BYTES {
            text.truncate(text.floor_char_boundary(MAX_ERROR_BYTES));
            text.push('…');
        }
        text.replace('\0', REDACTED).replace(char::is_control, " ").trim().into()
    }
}

/// The `grpc-timeout` header allows at most eight digits.
fn grpc_timeout(timeout: Span) -> String {
    match timeout.0.as_millis() {
        millis @ ..100_000_000 => format!("{millis}m"),
        _ => format!("{}S", timeout.0.as_secs()),
    }
}

fn not_sent(why: impl ToString) -> CallError {
    CallError::NotSent(why.to_string())
}

fn broken(error: &dyn std::error::Error) -> CallError {
    CallError::NoAnswer(format!("the connection to the plugin broke: {error}"))
}

fn code(code: tonic::Code) -> Option<Code> {
    macro_rules! by_name {
        ($($name:ident)+) => {
            match code {
                tonic::Code::Ok => None,
                $(tonic::Code::$name => Some(Code::$name),)+
            }
        };
    }
    by_name! {
        Cancelled Unknown InvalidArgument DeadlineExceeded NotFound AlreadyExists PermissionDenied ResourceExhausted
        FailedPrecondition Aborted OutOfRange Unimplemented Internal Unavailable DataLoss Unauthenticated
    }
}
