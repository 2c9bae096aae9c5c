//! Reads a busy socket in large pieces. rustls asks for 4 KiB at a time, and a volume's data then spends more time in
//! system calls than in encryption.
//!
//! A `BufReader` would keep its buffer on each of thousands of quiet links. This one has a buffer only while data flows.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

const AHEAD_BYTES: usize = 128 << 10;

pub struct ReadAhead {
    socket: TcpStream,
    ahead: BytesMut,
    /// The last read has filled its caller's buffer, so there is likely more.
    is_busy: bool,
}

impl ReadAhead {
    pub fn new(socket: TcpStream) -> Self {
        Self { socket, ahead: BytesMut::new(), is_busy: false }
    }
}

impl AsyncRead for ReadAhead {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, wanted: &mut ReadBuf) -> Poll<io::Result<()>> {
        let Self { socket, ahead, is_busy } = self.get_mut();
        if ahead.is_empty() && std::mem::take(is_busy) {
            ahead.reserve(AHEAD_BYTES);
            match socket.try_read_buf(ahead) {
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Poll::Ready(Err(error)),
                _ => {}
            }
        }
        if ahead.is_empty() {
            *ahead = BytesMut::new();
            ready!(Pin::new(socket).poll_read(context, wanted))?;
        } else {
            let length = ahead.len().min(wanted.remaining());
            wanted.put_slice(&ahead[..length]);
            ahead.advance(length);
        }
        *is_busy = wanted.remaining() == 0;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ReadAhead {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn every_byte_arrives_in_order_and_a_socket_that_has_gone_quiet_keeps_no_buffer() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut writer = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let mut reader = ReadAhead::new(listener.accept().await.unwrap().0);
        let mut dice = fastrand::Rng::with_seed(1);
        let sent: Vec<u8> = std::iter::repeat_with(|| dice.u8(..)).take(1 << 20).collect();

        let mut received = vec![0; sent.len()];
        let reading = async {
            for piece in received.chunks_mut(1000) {
                reader.read_exact(piece).await.unwrap();
            }
        };
        tokio::join!(reading, async { writer.write_all(&sent).await.unwrap() });
        assert!(received == sent);
        assert!(futures::FutureExt::now_or_never(reader.read_u8()).is_none());
        assert_eq!(reader.ahead.capacity(), 0);
    }
}
