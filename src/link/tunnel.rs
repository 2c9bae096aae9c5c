//! The streams of one task, as frames.

use bytes::Bytes;
use tokio::sync::mpsc;

/// Few, so that a reader that stalls soon holds up the writer.
const QUEUE: usize = 4;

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
}

/// One end of a tunnel. `incoming` closes, and `outgoing` fails, once the other end has gone.
pub struct Tunnel {
    pub outgoing: mpsc::Sender<Frame>,
    pub incoming: mpsc::Receiver<Frame>,
}

impl Tunnel {
    /// Both ends.
    pub fn pair() -> (Self, Self) {
        let (there, from_here) = mpsc::channel(QUEUE);
        let (back, from_there) = mpsc::channel(QUEUE);
        (Self { outgoing: there, incoming: from_there }, Self { outgoing: back, incoming: from_here })
    }
}
