//! The TLS port, and the bounds on the connections that it takes.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use rustix::process::{Resource, getrlimit, setrlimit};
use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::Gate;
use super::visit::Visit;
use crate::api::limits;
use crate::credentials::{FRAME_BYTES, HTTP2, PLAIN_LINK, ReadAhead, tune_socket};
use crate::server::reply::enforce_deadline;
use crate::server::shares::Pool;

const MAX_CONNECTIONS: u64 = 32_768;
/// File descriptors kept back for the store, the data folder and connections to other controllers.
const SPARE_FILES: u64 = 256;
/// The most connections that have shown no credential yet. Further ones wait in the kernel's queue.
const MAX_ANONYMOUS: usize = 2048;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const ANONYMOUS_TIMEOUT: Duration = Duration::from_secs(30);
/// The time limit for a request's headers, which is also how long an HTTP/1.1 connection may be idle.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_STREAMS: u32 = 1024;
const STREAM_WINDOW: u32 = 256 << 10;
/// How long a closing connection may stay open. It is enough to answer a write that is under way, and there must be a
/// limit because a watch would never finish.
const CLOSING_TIMEOUT: Duration = Duration::from_millis(200);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10);

struct Port {
    tls: TlsAcceptor,
    http1: Builder<TokioExecutor>,
    http2: Builder<TokioExecutor>,
    gate: Gate,
    /// The connections of clients with tokens. They are limited to half of all, so that agents can always link.
    clients: Arc<Pool>,
    shutdown: CancellationToken,
}

/// Returns after `shutdown`, once every connection has closed.
pub async fn serve(listener: TcpListener, tls: Arc<ServerConfig>, gate: Gate, shutdown: CancellationToken) {
    let mut http = Builder::new(TokioExecutor::new());
    http.http1().timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).max_buf_size(limits::HEADER_BYTES);
    http.http2()
        .max_header_list_size(limits::HEADER_BYTES as u32)
        .max_concurrent_streams(MAX_STREAMS)
        .max_frame_size(FRAME_BYTES)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(2 * STREAM_WINDOW);
    let http1 = http.clone().http1_only();
    let http2 = http.http2_only();
    let limit = connection_limit();
    let clients = Pool::new(limit / 2, "connections of clients");
    let port = Arc::new(Port { tls: tls.into(), http1, http2, gate, clients, shutdown });
    let connections = TaskTracker::new();
    port.shutdown.run_until_cancelled(accept(listener, limit, &port, &connections)).await;
    connections.close();
    connections.wait().await;
}

async fn accept(listener: TcpListener, limit: usize, port: &Arc<Port>, connections: &TaskTracker) {
    let anonymous_slots = Arc::new(Semaphore::new(MAX_ANONYMOUS));
    let mut quiet_until = Instant::now();
    while let Ok(anonymous_slot) = anonymous_slots.clone().acquire_owned().await {
        let trouble = match listener.accept().await {
            Ok((socket, _)) if connections.len() < limit => {
                connections.spawn(port.clone().converse(socket, anonymous_slot));
                continue;
            }
            Ok(_) => format!("{limit} are open, which is the limit"),
            Err(error) => {
                sleep(Duration::from_millis(50)).await;
                error.to_string()
            }
        };
        if Instant::now() >= quiet_until {
            tracing::warn!("refusing connections: {trouble}");
            quiet_until = Instant::now() + COMPLAINT_INTERVAL;
        }
    }
}

/// Raises the limit on open files, and returns how many connections it allows. Each node's link takes one file, and the
/// usual soft limit is only 1,024.
fn connection_limit() -> usize {
    let mut files = getrlimit(Resource::Nofile);
    let wanted = files.maximum.unwrap_or(u64::MAX).min(MAX_CONNECTIONS + SPARE_FILES);
    files.current = files.current.map(|current| current.max(wanted));
    let _ = setrlimit(Resource::Nofile, files);
    let allowed = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (allowed - SPARE_FILES.min(allowed / 2)).min(MAX_CONNECTIONS) as usize
}

impl Port {
    async fn converse(self: Arc<Self>, socket: TcpStream, anonymous_slot: OwnedSemaphorePermit) {
        let visit = Arc::new(Visit::new(anonymous_slot, self.clients.clone()));
        // Each stage is boxed, so that the task keeps only the memory of the one that it is in.
        let greeting = Box::pin(async {
            tune_socket(&socket).ok()?;
            let handshake = timeout(HANDSHAKE_TIMEOUT, self.tls.accept(ReadAhead::new(socket)));
            Some(Box::new(self.shutdown.run_until_cancelled(handshake).await?.ok()?.ok()?))
        });
        let Some(stream) = greeting.await else { return };
        match stream.get_ref().1.alpn_protocol() {
            Some(PLAIN_LINK) => tokio::select! {
                () = Box::pin(self.gate.pass_link(stream, &visit)) => {}
                () = self.closing_time(&visit) => {}
            },
            Some(HTTP2) => Box::pin(self.serve_http(&self.http2, stream, &visit)).await,
            _ => Box::pin(self.serve_http(&self.http1, stream, &visit)).await,
        }
    }

    async fn serve_http(
        self: &Arc<Self>,
        http: &Builder<TokioExecutor>,
        stream: Box<TlsStream<ReadAhead>>,
        visit: &Arc<Visit>,
    ) {
        let service = service_fn(|request| {
            let port = self.clone();
            let visit = visit.clone();
            let hang_up = visit.hang_up.clone();
            async move { Ok::<_, Infallible>(enforce_deadline(port.gate.pass(request, visit).await, hang_up)) }.boxed()
        });
        let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            _ = &mut connection => return,
            () = self.closing_time(visit) => {}
        }
        connection.as_mut().graceful_shutdown();
        let _ = timeout(CLOSING_TIMEOUT, connection).await;
    }

    /// Resolves when the connection is to be closed from this end.
    async fn closing_time(&self, visit: &Visit) {
        let overstayed = async {
            sleep(ANONYMOUS_TIMEOUT).await;
            if !visit.is_anonymous() {
                std::future::pending::<()>().await;
            }
        };
        tokio::select! {
            () = overstayed => {}
            () = visit.hang_up.cancelled() => {}
            () = self.shutdown.cancelled() => {}
        }
    }
}
