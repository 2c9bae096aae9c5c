//! Ties a slot or a deadline to a reply, until its last byte has gone to the socket.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use tokio_util::sync::CancellationToken;

/// A response extension that says how long the client may take to read it. Logs, commands and backups have no limit.
#[derive(Clone, Copy)]
pub struct SendWithin(pub Duration);

/// Keeps `held` until the reply has been sent, or its connection has closed.
pub fn holding<T: Send + Sync + 'static>(response: Response, held: T) -> Response {
    response.map(|body| Body::new(Holding { body, held: Arc::new(held) }))
}

/// Cancels `hang_up` if the reply is not sent in time. The body of a reply that nobody reads is not polled, so it
/// cannot end itself.
pub fn enforce_deadline(response: Response, hang_up: CancellationToken) -> Response {
    let Some(SendWithin(time)) = response.extensions().get().copied() else { return response };
    let sent = CancellationToken::new();
    let on_sent = sent.clone().drop_guard();
    tokio::spawn(async move {
        if tokio::time::timeout(time, sent.cancelled()).await.is_err() {
            hang_up.cancel();
        }
    });
    holding(response, on_sent)
}

struct Holding<T> {
    body: Body,
    held: Arc<T>,
}

/// One piece of a body. hyper drops a body as soon as it has queued the last piece, so each piece also keeps the held
/// value alive.
struct Piece<T> {
    bytes: Bytes,
    _held: Arc<T>,
}

impl<T> AsRef<[u8]> for Piece<T> {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl<T: Send + Sync + 'static> hyper::body::Body for Holding<T> {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let polled = Pin::new(&mut self.body).poll_frame(context);
        polled.map_ok(|frame| frame.map_data(|bytes| Bytes::from_owner(Piece { bytes, _held: self.held.clone() })))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
