//! Passes a query on to other name servers, unread.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};

use crate::agent::machine::facts;

pub const PORT: u16 = 53;
pub const MAX_DATAGRAM_BYTES: usize = 4096;
/// The timeout for each server. It lets a second server be asked before the client's usual five seconds are up.
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transport {
    Udp,
    Tcp,
}

pub(super) async fn ask(servers: &[SocketAddr], query: &[u8], transport: Transport) -> Option<Vec<u8>> {
    for server in servers {
        if let Ok(Ok(answer)) = tokio::time::timeout(TIMEOUT, exchange(*server, query, transport)).await {
            return Some(answer);
        }
    }
    None
}

async fn exchange(server: SocketAddr, query: &[u8], transport: Transport) -> io::Result<Vec<u8>> {
    if transport == Transport::Tcp {
        let mut stream = TcpStream::connect(server).await?;
        write_message(&mut stream, query).await?;
        return read_message(&mut stream).await;
    }
    // A port of its own for each query makes an answer hard to forge.
    let socket = UdpSocket::bind(facts::any_address_for(server)).await?;
    socket.connect(server).await?;
    socket.send(query).await?;
    loop {
        let mut answer = Vec::with_capacity(MAX_DATAGRAM_BYTES);
        socket.recv_buf(&mut answer).await?;
        let has_same_id = answer.get(..2) == query.get(..2);
        if has_same_id {
            return Ok(answer);
        }
    }
}

pub(super) async fn read_message(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub(super) async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}
