//! `berth controller`: wires the store, the API and the reconcilers together.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use tokio::net::TcpSocket;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::store::Backend;
use crate::api::{Kind, Span};
use crate::link::{Connector, Hub};
use crate::reconcile::{self, Clock, Cluster};
use crate::server::access::{self, Authority, CredentialFiles, Gate, Tokens};
use crate::store::{Key, Sealed};
use crate::{control, server};

const BACKLOG: u32 = 4096;
/// Resigning needs the store, which may be what is wrong.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// Run a controller: the API and, while it leads, the reconcilers
#[derive(Clone, Debug, clap::Parser)]
#[command(mut_arg("data_dir", |arg| arg.required(true)))]
#[command(after_help = "Examples:
  berth controller --data-dir /var/lib/berth --listen 0.0.0.0:7443 --advertise 10.0.0.1:7443
  berth controller --data-dir /var/lib/berth --listen 10.0.0.2:7443 --etcd http://e1:2379,http://e2:2379")]
pub struct Options {
    #[command(flatten)]
    backend: Backend,
    /// Where the API and the agents' links are served
    #[arg(long, default_value = "127.0.0.1:7443", value_name = "IP:PORT", value_parser = listen_address)]
    listen: SocketAddr,
    /// Where agents and other controllers reach this one [default: --listen, with the host's name for 0.0.0.0]
    #[arg(long, value_name = "HOST:PORT", value_parser = advertised_address)]
    advertise: Option<String>,
    /// Another DNS name or IP address for the certificate; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    tls_san: Vec<String>,
    /// How long a node may be silent before it is lost
    #[arg(long, default_value = "10s", value_name = "DURATION", value_parser = node_timeout)]
    node_timeout: Span,
    /// Encrypt Secrets and the CA's key, in the store and in backups, with the 32 bytes in this file
    #[arg(long, value_name = "FILE")]
    secrets_key_file: Option<PathBuf>,
}

fn listen_address(text: &str) -> Result<SocketAddr, &'static str> {
    let text = text.replacen("localhost:", "127.0.0.1:", 1);
    let text = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text };
    text.parse().map_err(|_| "write an IP address and a port, like 127.0.0.1:7443 or [::]:7443")
}

fn advertised_address(text: &str) -> Result<String, &'static str> {
    let address =
        text.parse::<http::uri::Authority>().ok().filter(|address| address.port_u16().is_some_and(|port| port > 0));
    let usable =
        address.is_some_and(|address| !["", "0.0.0.0", "[::]"].contains(&address.host())) && !text.contains('@');
    usable.then(|| text.to_owned()).ok_or("write a host that others can reach and a port, like 10.0.0.1:7443")
}

fn node_timeout(text: &str) -> Result<Span, String> {
    let span: Span = text.parse()?;
    (span.0 >= Duration::from_millis(100)).then_some(span).ok_or_else(|| "the least is 100ms".into())
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut told_to_stop = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let mut running = tokio::select! {
        started = start(options) => started?,
        () = told_to_stop() => return Ok(()),
    };
    tracing::info!("serving on https://{}; the kubeconfig is {}", running.address, running.kubeconfig.display());
    let outcome = tokio::select! {
        error = running.wait() => Err(error),
        () = told_to_stop() => Ok(()),
    };
    running.stop().await;
    outcome
}

/// A controller in this process. Dropping it stops it without waiting.
pub struct Running {
    pub address: SocketAddr,
    pub kubeconfig: PathBuf,
    pub join_token: PathBuf,
    /// The election and the port, which end by themselves after `shutdown`.
    orderly: JoinSet<anyhow::Result<()>>,
    /// What those need until their end.
    background: JoinSet<anyhow::Result<()>>,
    shutdown: CancellationToken,
    _lock: Option<std::fs::File>,
}

impl Running {
    /// Resolves only if the controller fails. Cancel safe.
    pub async fn wait(&mut self) -> anyhow::Error {
        let ended = tokio::select! {
            ended = self.orderly.join_next() => ended,
            ended = self.background.join_next() => ended,
        };
        match ended {
            Some(Ok(Err(error))) => error,
            Some(Err(crash)) => crash.into(),
            Some(Ok(Ok(()))) | None => anyhow!("the controller has stopped"),
        }
    }

    /// Resigns, and closes the port. No task on any node is affected.
    pub async fn stop(mut self) {
        self.shutdown.cancel();
        let _ = tokio::time::timeout(STOP_TIMEOUT, async { while self.orderly.join_next().await.is_some() {} }).await;
        self.orderly.shutdown().await;
        self.background.shutdown().await;
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.shutdown.cancel();
    }
}

/// Returns once the credentials are written and the port is open. It waits for an etcd that is still starting.
pub async fn start(options: Options) -> anyhow::Result<Running> {
    let Options { backend, listen, advertise, tls_san: mut hosts, node_timeout, secrets_key_file } = options;
    let folder = backend.data_dir.clone().context("a controller needs --data-dir")?;
    let key = secrets_key_file.as_deref().map(Key::read).transpose()?;
    let (location, _lock) = backend.claim()?;
    // Bound now, so that a busy port fails at once; opened last, so that callers move on rather than hang.
    let busy = || format!("cannot listen on {listen}; stop what uses that address, or choose another with --listen");
    let socket = bind(listen).with_context(busy)?;
    let address = socket.local_addr()?;
    let (server, advertise) = advertise.map_or_else(|| default_addresses(address), |given| (given.clone(), given));

    let raw = location.open().await?;
    let sealed = Sealed::new(raw.clone(), key, &[access::ACCESS_KEYS, &reconcile::prefix_of(Kind::Secret)]);
    sealed.seal_existing().await?;
    let authority = Arc::new(Authority::open(&sealed).await?);
    let (cluster, follow) = Cluster::open(Arc::new(sealed), Clock::system()).await?;
    let mut background = JoinSet::new();
    background.spawn(async { Err(follow.await.into()) });

    hosts.extend(advertise.rsplit_once(':').map(|(host, _)| host.trim_matches(['[', ']']).to_owned()));
    hosts.extend(Some(address.ip()).filter(|ip| !ip.is_unspecified()).map(|ip| ip.to_string()));
    let tls = access::tls_config(authority.clone(), hosts, cluster.clock().clone())?;
    let tokens = Arc::new(Tokens::new(cluster.clone(), authority.clone()));
    let files = Arc::new(CredentialFiles::new(&folder, server, tokens.clone(), raw.candidates()));
    let hub = Arc::new(Hub::new(advertise.clone(), raw.candidates()));
    let api = server::router(cluster.clone())
        .merge(server::streams::routes(cluster.clone(), hub.clone(), Connector::new(authority.pin())?))
        .merge(access::routes(tokens.clone(), files.clone(), raw));
    files.write().await?;
    let listener = socket.listen(BACKLOG).with_context(busy)?;

    let (kubeconfig, join_token) = (files.kubeconfig.clone(), files.join_token.clone());
    let (shutdown, mut orderly) = (CancellationToken::new(), JoinSet::new());
    let serving = access::serve(listener, tls, Gate { api, hub: hub.clone(), tokens }, shutdown.clone());
    orderly.spawn(futures::FutureExt::map(serving, Ok));
    let (settings, door) = (control::Settings { advertise, node_timeout: node_timeout.0 }, hub.clone());
    let leading = control::run(cluster.clone(), settings, move || door.open(), shutdown.clone());
    orderly.spawn(async { Ok(leading.await?) });
    background.spawn(async move {
        tokio::join!(hub.announce(), files.keep_current());
        Ok(())
    });
    Ok(Running { address, kubeconfig, join_token, orderly, background, shutdown, _lock })
}

fn bind(address: SocketAddr) -> std::io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address).map(|()| socket)
}

/// Where the controller is reached from this machine, and from others.
fn default_addresses(bound: SocketAddr) -> (String, String) {
    if !bound.ip().is_unspecified() {
        return (bound.to_string(), bound.to_string());
    }
    let loopback = if bound.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    let advertised = format!("{}:{}", rustix::system::uname().nodename().to_string_lossy(), bound.port());
    tracing::info!("advertising {advertised}; if other machines cannot reach that, give --advertise");
    (SocketAddr::new(loopback, bound.port()).to_string(), advertised)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_address_that_others_can_dial_is_advertised() {
        for good in ["10.0.0.1:7443", "[fd00::1]:7443", "c1.example:443"] {
            assert_eq!(advertised_address(good).as_deref(), Ok(good));
        }
        for bad in ["c1", "c1:0", ":7443", "0.0.0.0:7443", "[::]:7443", "https://c1:7443", "me@c1:7443"] {
            assert!(advertised_address(bad).is_err(), "{bad}");
        }
    }
}
