//! The node's name server: it answers for `.berth`, forwards the rest, and serves nobody but this machine.

mod forward;
mod system;
mod zone;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use hickory_proto::op::{Message, MessageType, ResponseCode};
use parking_lot::Mutex;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use self::forward::{MAX_DATAGRAM_BYTES, PORT, Transport};
use self::zone::Question;
use super::facts;
use crate::agent::resolver::Resolver;
use crate::workload::{Dns, Runtime};

/// These limits apply to each socket. Beyond them, queries and connections wait in the kernel's queue.
const MAX_QUERIES: usize = 512;
const MAX_CONNECTIONS: usize = 64;
const BACKLOG: i32 = 128;
const CONNECTION_IDLE: Duration = Duration::from_secs(10);
/// The pause after an error on a socket, such as running out of file descriptors.
const ERROR_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Server {
    address: SocketAddr,
    upstreams: Vec<SocketAddr>,
    runtime: Arc<dyn Runtime>,
    /// Whether it has been able to listen on `address`.
    serves_host: AtomicBool,
    /// The engine's bridge address, once this server listens there.
    gateway: Mutex<Option<IpAddr>>,
    opened: mpsc::Sender<Listener>,
    to_serve: Mutex<Option<mpsc::Receiver<Listener>>>,
}

struct Listener {
    udp: UdpSocket,
    tcp: TcpListener,
    /// This is set for the listener on the engine's bridge, which also serves the containers there.
    gateway: Option<IpAddr>,
}

impl Listener {
    async fn for_host(address: SocketAddr) -> io::Result<Self> {
        let tcp = TcpListener::bind(address).await?;
        Ok(Self { udp: UdpSocket::bind(tcp.local_addr()?).await?, tcp, gateway: None })
    }

    /// The machine need not have the address yet. Podman makes its bridge only as the first container starts.
    fn for_bridge(address: SocketAddr) -> io::Result<Self> {
        let bind = |kind| -> io::Result<OwnedFd> {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = rustix::net::socket_with(AddressFamily::INET, kind, flags, None)?;
            sockopt::set_ip_freebind(&socket, true)?;
            // For UDP, this would let two agents share the address.
            sockopt::set_socket_reuseaddr(&socket, kind == SocketType::STREAM)?;
            rustix::net::bind(&socket, &address)?;
            Ok(socket)
        };
        let tcp = bind(SocketType::STREAM)?;
        rustix::net::listen(&tcp, BACKLOG)?;
        let udp = UdpSocket::from_std(bind(SocketType::DGRAM)?.into())?;
        Ok(Self { udp, tcp: TcpListener::from_std(tcp.into())?, gateway: Some(address.ip()) })
    }

    /// Whether the peer is this machine or one of its containers. The route to one of the machine's own addresses has
    /// that same address as its source, and the route to a container has the bridge's address.
    fn admits(&self, peer: SocketAddr) -> bool {
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        peer.ip().is_loopback()
            || facts::source_for(peer).is_ok_and(|source| source == peer.ip() || Some(source) == self.gateway)
    }
}

impl Server {
    pub fn new(address: SocketAddr, upstreams: Vec<SocketAddr>, runtime: Arc<dyn Runtime>) -> Self {
        let (opened, to_serve) = mpsc::channel(1);
        let to_serve = Mutex::new(Some(to_serve));
        Self { address, upstreams, runtime, serves_host: false.into(), gateway: Mutex::default(), opened, to_serve }
    }

    pub async fn serve(&self, resolver: Resolver) {
        let Some(mut to_serve) = self.to_serve.lock().take() else { return };
        let own = Listener::for_host(self.address).await.inspect_err(|error| {
            info!("not answering .berth names at {}: {error}; give --dns another address, or off", self.address);
        });
        self.serves_host.store(own.is_ok(), Ordering::Relaxed);
        let serving = async {
            let mut listeners: FuturesUnordered<_> = own.into_iter().map(|own| self.listen(own, &resolver)).collect();
            loop {
                tokio::select! {
                    Some(listener) = to_serve.recv() => listeners.push(self.listen(listener, &resolver)),
                    Some(()) = listeners.next() => {}
                    else => break,
                }
            }
        };
        // Containers that an earlier agent started already send queries to the bridge. A failure to listen there is
        // logged when the next container starts.
        let ((), _) = futures::join!(serving, self.open_bridge());
    }

    /// Lists this server first, and then the machine's own, which still resolve other names while the agent restarts.
    /// The machine's search domains follow the namespace's.
    pub async fn for_container(&self, namespace: &str, host_network: bool) -> Dns {
        let Some(own) = self.address_for_container(host_network).await else { return Dns::default() };
        let others = self.upstreams().into_iter().filter(|server| server.port() == PORT && !server.ip().is_loopback());
        Dns {
            servers: [own].into_iter().chain(others.map(|server| server.ip()).take(2)).collect(),
            search: [format!("{namespace}.berth")].into_iter().chain(system::Settings::read().search).collect(),
        }
    }

    async fn address_for_container(&self, host_network: bool) -> Option<IpAddr> {
        // Without a bridged container, Podman's bridge does not exist, and nothing reaches its address.
        let is_usable = self.address.port() == PORT && !self.address.ip().is_unspecified();
        if host_network && is_usable && self.serves_host.load(Ordering::Relaxed) {
            return Some(self.address.ip());
        }
        self.open_bridge().await.unwrap_or_else(|error| {
            warn!(
                "containers cannot resolve .berth names: cannot listen on port {PORT} of the engine's bridge: {error}"
            );
            None
        })
    }

    /// Makes sure that an agent listens on the bridge, and returns its address. Returns `None` if there is no bridge.
    async fn open_bridge(&self) -> io::Result<Option<IpAddr>> {
        let Ok(Some(gateway)) = self.runtime.container_gateway().await else { return Ok(None) };
        if *self.gateway.lock() != Some(gateway) {
            match Listener::for_bridge((gateway, PORT).into()) {
                Ok(listener) => {
                    *self.gateway.lock() = Some(gateway);
                    self.opened.send(listener).await.map_err(|_| io::ErrorKind::BrokenPipe)?;
                }
                // Another agent on this engine answers there.
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Some(gateway))
    }

    fn upstreams(&self) -> Vec<SocketAddr> {
        let mut servers = self.upstreams.clone();
        if servers.is_empty() {
            servers.extend(system::Settings::read().servers.into_iter().map(|server| SocketAddr::new(server, PORT)));
        }
        // The machine's resolver may point at this server, which must not forward to itself.
        let bridge = self.gateway.lock().map(|gateway| SocketAddr::new(gateway, PORT));
        servers.retain(|server| *server != self.address && Some(*server) != bridge);
        servers
    }

    async fn listen(&self, listener: Listener, resolver: &Resolver) {
        futures::join!(self.serve_udp(&listener, resolver), self.serve_tcp(&listener, resolver));
    }

    async fn serve_udp(&self, listener: &Listener, resolver: &Resolver) {
        let (mut queries, mut buffer) = (FuturesUnordered::new(), vec![0; MAX_DATAGRAM_BYTES]);
        loop {
            let received = tokio::select! {
                Some(_) = queries.next() => continue,
                received = listener.udp.recv_from(&mut buffer), if queries.len() < MAX_QUERIES => received,
            };
            match received {
                Ok((length, peer)) if listener.admits(peer) => {
                    let query = buffer[..length].to_vec();
                    queries.push(async move {
                        listener.udp.send_to(&self.answer(&query, Transport::Udp, resolver).await?, peer).await.ok()
                    });
                }
                Ok(_) => {}
                Err(_) => sleep(ERROR_PAUSE).await,
            }
        }
    }

    async fn serve_tcp(&self, listener: &Listener, resolver: &Resolver) {
        let mut connections = FuturesUnordered::new();
        loop {
            let accepted = tokio::select! {
                Some(_) = connections.next() => continue,
                accepted = listener.tcp.accept(), if connections.len() < MAX_CONNECTIONS => accepted,
            };
            match accepted {
                Ok((stream, peer)) if listener.admits(peer) => {
                    connections.push(self.serve_connection(stream, resolver))
                }
                Ok(_) => {}
                Err(_) => sleep(ERROR_PAUSE).await,
            }
        }
    }

    async fn serve_connection(&self, mut stream: TcpStream, resolver: &Resolver) -> Option<()> {
        loop {
            let query = timeout(CONNECTION_IDLE, forward::read_message(&mut stream)).await.ok()?.ok()?;
            let answer = self.answer(&query, Transport::Tcp, resolver).await?;
            timeout(CONNECTION_IDLE, forward::write_message(&mut stream, &answer)).await.ok()?.ok()?;
        }
    }

    /// A message that is not a query gets no answer.
    async fn answer(&self, bytes: &[u8], transport: Transport, resolver: &Resolver) -> Option<Vec<u8>> {
        let query = Message::from_vec(bytes).ok().filter(|query| query.metadata.message_type == MessageType::Query)?;
        let reply = match zone::question(&query) {
            Question::Elsewhere => match forward::ask(&self.upstreams(), bytes, transport).await {
                Some(answer) => return Some(answer),
                None => zone::reply(&query, ResponseCode::ServFail),
            },
            Question::Settled(code) => zone::reply(&query, code),
            Question::Port { job, port, protocol } => {
                zone::answer_port(&query, &job, &port, protocol, resolver.endpoints(&job).await)
            }
            Question::Job { job, index } => zone::answer(&query, index, resolver.endpoints(&job).await),
        };
        let room = if transport == Transport::Udp { query.max_payload() } else { u16::MAX };
        zone::encode(reply, room.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_bridge_is_listened_on_before_it_exists() {
        let absent = SocketAddr::from(([192, 0, 2, 1], 0));
        assert!(Listener::for_host(absent).await.is_err());
        assert_eq!(Listener::for_bridge(absent).unwrap().udp.local_addr().unwrap().ip(), absent.ip());
    }
}
