//! A link that is nothing but its messages, inside TLS.
//!
//! A connection carries one link, so HTTP/2 has nothing to multiplex, and its buffers take most of a link's memory. An
//! agent offers both in the TLS handshake, and release 1 at either end chooses HTTP/2. [`Knock`] and [`Door`] take the
//! place of the headers, and the messages that follow are the same.

use std::io;
use std::mem::MaybeUninit;
use std::pin::{Pin, pin};
use std::task::{Poll, ready};

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

use super::Reader;
use crate::api::Sensitive;

/// The limit for a [`Knock`] or a [`Door`].
pub(super) const MAX_OPENING_BYTES: usize = 8 << 10;
/// The most that one TLS record holds.
const PIECE_BYTES: usize = 16 << 10;
const MESSAGES_PER_WRITE: usize = 64;

/// The agent's first message.
#[derive(Serialize, Deserialize)]
pub(super) struct Knock {
    /// From the join token. A node that is already known needs none.
    pub bearer: Option<Sensitive>,
}

/// The answer to a knock. The agent sends its hello only through an open door.
#[derive(Serialize, Deserialize)]
pub(super) enum Door {
    /// `pins` are the digests of the CAs to trust from now on, with commas between them.
    Open {
        pins: String,
    },
    Shut(TurnedAway),
}

#[derive(Serialize, Deserialize)]
pub(super) enum TurnedAway {
    /// This controller does not lead. It names the leader, if it knows one.
    NotLeading(Option<String>),
    Crowded,
}

impl TurnedAway {
    pub fn reason(&self) -> &'static str {
        match self {
            Self::NotLeading(_) => "no controller leads yet",
            Self::Crowded => "too many nodes are joining at once",
        }
    }
}

/// Reads a link's messages, whichever way they travel.
pub(super) type LinkReader = Reader<UnsyncBoxBody<Bytes, io::Error>>;

pub(super) fn read_body(body: hyper::body::Incoming) -> LinkReader {
    Reader::new(body.map_err(io::Error::other).boxed_unsync())
}

/// It reads through the stack, so a quiet link has no buffer.
pub(super) fn read_socket(mut socket: impl AsyncRead + Send + Unpin + 'static) -> LinkReader {
    let pieces = stream::poll_fn(move |context| {
        let mut room = [MaybeUninit::uninit(); PIECE_BYTES];
        let mut piece = ReadBuf::uninit(&mut room);
        ready!(Pin::new(&mut socket).poll_read(context, &mut piece))?;
        Poll::Ready((!piece.filled().is_empty()).then(|| Ok(Frame::data(Bytes::copy_from_slice(piece.filled())))))
    });
    Reader::new(StreamBody::new(pieces).boxed_unsync())
}

/// Sends the messages as they come, and then closes this direction. Those that are ready together share a write.
pub(super) async fn send_all(
    mut socket: impl AsyncWrite + Unpin,
    messages: impl Stream<Item = Bytes>,
) -> io::Result<()> {
    let mut batches = pin!(messages.ready_chunks(MESSAGES_PER_WRITE));
    while let Some(batch) = batches.next().await {
        socket.write_all(&batch.concat()).await?;
        socket.flush().await?;
    }
    socket.shutdown().await
}
