//! A stream of bytes between two workers, which the leader relays as it comes.
//!
//! Each piece is its length in four bytes and then its data, padded as a tunnel's frames are and for the same reason.

use std::io;

use bytes::{BufMut, Bytes, BytesMut};
use futures::TryStreamExt;
use http_body_util::BodyDataStream;
use hyper::body::Incoming;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio_util::io::StreamReader;

use super::tunnel::LEAST_FRAME_BYTES;
use crate::credentials::FRAME_BYTES;

const HEADER_BYTES: usize = 4;
const PIECE_BYTES: usize = FRAME_BYTES as usize;

pub struct Line {
    pub(super) outgoing: mpsc::Sender<Bytes>,
    pub(super) incoming: Incoming,
}

impl Line {
    /// Sends what `input` gives, and writes what arrives to `output`. Returns once the other end has closed the line.
    pub async fn carry(self, input: impl AsyncRead + Unpin, output: impl AsyncWrite + Unpin) -> io::Result<()> {
        let sending = async {
            // The other end sees an error as the end of the stream, and says what it lacks.
            let _ = send(input, self.outgoing).await;
            std::future::pending().await
        };
        tokio::select! {
            received = receive(self.incoming, output) => received,
            never = sending => never,
        }
    }
}

async fn send(mut input: impl AsyncRead + Unpin, outgoing: mpsc::Sender<Bytes>) -> io::Result<()> {
    let mut piece = BytesMut::new();
    loop {
        piece.reserve(PIECE_BYTES);
        piece.put_u32(0);
        let length = input.read_buf(&mut piece).await?;
        if length == 0 {
            return Ok(());
        }
        piece[..HEADER_BYTES].copy_from_slice(&u32::try_from(length).map_err(io::Error::other)?.to_be_bytes());
        piece.resize(piece.len().max(LEAST_FRAME_BYTES), 0);
        outgoing.send(piece.split().freeze()).await.map_err(io::Error::other)?;
    }
}

async fn receive(incoming: Incoming, mut output: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut pieces = StreamReader::new(BodyDataStream::new(incoming).map_err(io::Error::other));
    while !pieces.fill_buf().await?.is_empty() {
        let length = u64::from(pieces.read_u32().await?);
        tokio::io::copy_buf(&mut (&mut pieces).take(length), &mut output).await?;
        let padding = ((LEAST_FRAME_BYTES - HEADER_BYTES) as u64).saturating_sub(length);
        tokio::io::copy_buf(&mut (&mut pieces).take(padding), &mut tokio::io::sink()).await?;
    }
    output.shutdown().await
}
