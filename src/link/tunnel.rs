//! The streams of one task, as frames.

use bytes::Bytes;
use futures::StreamExt;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::wire::{Outgoing, WireError};
use crate::grpc_frame;
use crate::proto::link as proto;

/// The queue is short, so that a stalled reader soon makes the writer wait.
const QUEUE: usize = 4;
/// Frames are padded to this size. h2 hangs up on a peer when smaller frames pile up, as the lines
/// of a log do when its reader has stalled.
pub(super) const LEAST_FRAME_BYTES: usize = 256;

/// The agent sends `Opened` or `Error` first, and `Exit` or `Error` last. Logs that were sent whole end in `Exit(0)`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    Opened,
    Stdout(Bytes),
    Stderr(Bytes),
    Stdin(Bytes),
    StdinClosed,
    Resize { rows: u16, columns: u16 },
    Exit(i32),
    Error(String),
}

impl Frame {
    /// The most bytes that one frame may carry.
    pub const MAX_DATA: usize = 1 << 20;

    /// Returns a sender of frames, and the HTTP body that carries them.
    pub fn body() -> (mpsc::Sender<Frame>, Outgoing) {
        let (sender, frames) = mpsc::channel(QUEUE);
        (sender, Self::body_from(frames))
    }

    pub(super) fn body_from(frames: mpsc::Receiver<Frame>) -> Outgoing {
        Outgoing::new(ReceiverStream::new(frames).map(Self::encode))
    }

    pub fn encode(self) -> Bytes {
        use proto::frame::{Kind, Signal, Size};
        let kind = match self {
            Self::Opened => Kind::Opened(Signal {}),
            Self::Stdout(data) => Kind::Stdout(data.into()),
            Self::Stderr(data) => Kind::Stderr(data.into()),
            Self::Stdin(data) => Kind::Stdin(data.into()),
            Self::StdinClosed => Kind::StdinClosed(Signal {}),
            Self::Resize { rows, columns } => Kind::Resize(Size { rows: rows.into(), columns: columns.into() }),
            Self::Exit(code) => Kind::Exit(code),
            Self::Error(message) => Kind::Error(message),
        };
        let padding = vec![0; LEAST_FRAME_BYTES.saturating_sub(kind.encoded_len())];
        grpc_frame::encode(&proto::Frame { kind: Some(kind), padding })
    }

    pub(super) fn decode(message: Bytes) -> Result<Self, WireError> {
        use proto::frame::{Kind, Size};
        let clamp = |cells| u16::try_from(cells).unwrap_or(u16::MAX);
        let frame: proto::Frame = prost::Message::decode(message).map_err(WireError::malformed)?;
        Ok(match frame.kind.ok_or_else(|| WireError::malformed("a frame of an unknown kind"))? {
            Kind::Opened(_) => Self::Opened,
            Kind::Stdout(data) => Self::Stdout(data.into()),
            Kind::Stderr(data) => Self::Stderr(data.into()),
            Kind::Stdin(data) => Self::Stdin(data.into()),
            Kind::StdinClosed(_) => Self::StdinClosed,
            Kind::Resize(Size { rows, columns }) => Self::Resize { rows: clamp(rows), columns: clamp(columns) },
            Kind::Exit(code) => Self::Exit(code),
            Kind::Error(message) => Self::Error(message),
        })
    }
}

/// One end of a tunnel. `incoming` closes, and `outgoing` fails, once the other end has gone.
pub struct Tunnel {
    pub outgoing: mpsc::Sender<Frame>,
    pub incoming: mpsc::Receiver<Frame>,
}

impl Tunnel {
    /// Makes both ends of a tunnel.
    pub fn pair() -> (Self, Self) {
        let (there, from_here) = mpsc::channel(QUEUE);
        let (back, from_there) = mpsc::channel(QUEUE);
        (Self { outgoing: there, incoming: from_there }, Self { outgoing: back, incoming: from_here })
    }
}
