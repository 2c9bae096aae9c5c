//! A controller in this process: the store, the API and the election, wired together.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures::future::OptionFuture;
use tokio::net::TcpSocket;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::member::{self, Etcd, Member};
use super::own_thread::OwnThread;
use super::{data_folder, sealing};
use crate::api::Span;
use crate::cache::{Clock, Cluster};
use crate::credentials::Connector;
use crate::link::Hub;
use crate::server::access::{self, Authority, Controllers, CredentialFiles, Gate, Tokens};
use crate::store::{Key, Location};
use crate::{leader, server};

pub const DEFAULT_NODE_TIMEOUT: Span = Span::seconds(10);
const BACKLOG: u32 = 4096;
/// Stopping has a time limit, because resigning needs the store, and the store may be failing.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Setup {
    /// Holds the kubeconfig and the join token.
    pub data_dir: PathBuf,
    pub location: Location,
    /// For a controller that runs its own etcd member, which then takes the place of the embedded store.
    pub member: member::Options,
    /// Encrypts Secrets and the CA's key in the store.
    pub secrets_key: Option<Key>,
    pub listen: SocketAddr,
    /// Where others reach this controller. The default is derived from `listen`.
    pub advertise: Option<String>,
    /// Further DNS names and IP addresses for the certificate.
    pub other_hosts: Vec<String>,
    pub node_timeout: Span,
}

/// A running controller. Dropping it stops the controller without waiting.
pub struct Running {
    pub address: SocketAddr,
    pub kubeconfig: PathBuf,
    pub join_token: PathBuf,
    /// The tasks that run the election and serve the port. They end by themselves after `shutdown`.
    orderly: JoinSet<anyhow::Result<()>>,
    /// The tasks that those in `orderly` depend on, which are therefore stopped last.
    background: JoinSet<anyhow::Result<()>>,
    shutdown: CancellationToken,
    etcd: Option<Etcd>,
    _planner: OwnThread,
    _lock: std::fs::File,
}

impl Running {
    /// Resolves only if the controller fails. Cancel safe.
    pub async fn wait(&mut self) -> anyhow::Error {
        let ended = tokio::select! {
            ended = self.orderly.join_next() => ended,
            ended = self.background.join_next() => ended,
            Some(error) = OptionFuture::from(self.etcd.as_mut().map(Etcd::failure)) => return error,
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
        OptionFuture::from(self.etcd.take().map(Etcd::stop)).await;
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.shutdown.cancel();
    }
}

/// Returns once the credentials are written and the port is open. It waits for an etcd that is still starting.
pub async fn start(mut setup: Setup) -> anyhow::Result<Running> {
    let lock = data_folder::lock(&setup.data_dir)?;
    let port = Port::bind(setup.listen, setup.advertise.clone())?;
    let place = member::Place { data_dir: &setup.data_dir, listen: port.address, advertise: &port.advertise };
    let member = match setup.location {
        Location::Embedded(_) => member::start(&setup.member, &place, setup.secrets_key.as_ref()).await?,
        Location::Etcd(_) => None,
    };
    let Some(Member { mut etcd, connection, upkeep }) = member else { return serve(setup, port, None, lock).await };
    setup.location = Location::Etcd(connection);
    let mut running = etcd.during(serve(setup, port, Some(upkeep), lock)).await?;
    running.etcd = Some(etcd);
    Ok(running)
}

/// It is bound at once, so that a busy port fails at once. It listens only once the controller can serve, so that until
/// then callers are refused and move on rather than hang.
struct Port {
    socket: TcpSocket,
    address: SocketAddr,
    /// Where the controller is reached from this machine.
    server: String,
    /// Where it is reached from others.
    advertise: String,
}

impl Port {
    fn bind(listen: SocketAddr, advertise: Option<String>) -> anyhow::Result<Self> {
        let socket = bind(listen).with_context(|| busy(listen))?;
        let address = socket.local_addr()?;
        let (server, advertise) = advertise.map_or_else(|| default_addresses(address), |given| (given.clone(), given));
        Ok(Self { socket, address, server, advertise })
    }
}

fn busy(listen: SocketAddr) -> String {
    format!("cannot listen on {listen}; stop what uses that address, or choose another with --listen")
}

async fn serve(
    setup: Setup,
    port: Port,
    upkeep: Option<member::Upkeep>,
    _lock: std::fs::File,
) -> anyhow::Result<Running> {
    let Setup { data_dir, location, secrets_key, other_hosts: mut hosts, node_timeout, .. } = setup;
    let Port { socket, address, server, advertise } = port;
    let raw = location.open().await?;
    let key_fingerprint = secrets_key.as_ref().map(Key::fingerprint);
    let sealed = sealing::open(raw.clone(), secrets_key).await?;
    let authority = Arc::new(Authority::open(&sealed).await?);
    let (cluster, follow) = Cluster::open(Arc::new(sealed), Clock::system()).await?;
    let mut background = JoinSet::new();
    // The view and the leader take turns at the same locks, so on several threads they would mostly wait for each other.
    let planner = OwnThread::start("planner").context("cannot start the planner's thread")?;
    background.spawn_on(async { Err(follow.await.into()) }, &planner.handle);

    hosts.extend(advertise.rsplit_once(':').map(|(host, _)| host.trim_matches(['[', ']']).to_owned()));
    hosts.extend(Some(address.ip()).filter(|ip| !ip.is_unspecified()).map(|ip| ip.to_string()));
    let tls = access::tls_config(authority.clone(), hosts, cluster.clock().clone())?;
    let tokens = Arc::new(Tokens::new(cluster.clone(), authority.clone()));
    let files = Arc::new(CredentialFiles::new(&data_dir, server, tokens.clone(), raw.candidates()));
    let hub = Arc::new(Hub::new(advertise.clone(), raw.candidates()));
    let members = upkeep.as_ref().map(|upkeep| upkeep.members.clone());
    let controllers =
        Controllers { cluster: cluster.clone(), authority: authority.clone(), members, secrets_key: key_fingerprint };
    if let Some(upkeep) = upkeep {
        background.spawn(futures::FutureExt::map(upkeep.run(raw.clone(), authority.clone()), Ok));
    }
    let streams =
        server::streams::Streams::new(cluster.clone(), hub.clone(), Connector::for_any_of(authority.pins.clone())?);
    let trail = server::audit::Trail::new(cluster.clone());
    let api = server::router(cluster.clone())
        .merge(server::streams::routes(streams.clone()))
        .merge(access::replacement::routes(streams))
        .merge(access::routes(tokens.clone(), files.clone(), raw.clone()))
        .merge(controllers.routes())
        .merge(trail.clone().routes());
    files.write().await?;
    access::replacement::note_start(&*raw, &advertise, &authority).await?;
    let listener = socket.listen(BACKLOG).with_context(|| busy(address))?;

    let kubeconfig = files.kubeconfig.clone();
    let join_token = files.join_token.clone();
    let shutdown = CancellationToken::new();
    let mut orderly = JoinSet::new();
    let desk = server::desk::Desk::new(cluster.clone(), hub.clone(), raw);
    let serving = access::serve(
        listener,
        tls,
        Gate { api, hub: hub.clone(), desk, tokens, trail: trail.clone() },
        shutdown.clone(),
    );
    orderly.spawn(futures::FutureExt::map(serving, Ok));
    let settings =
        leader::Settings { advertise, node_timeout: node_timeout.0, sweep: leader::SweepSettings::default() };
    let links = hub.clone();
    let leading = leader::run(cluster.clone(), settings, move || links.open(), shutdown.clone());
    orderly.spawn_on(async { Ok(leading.await?) }, &planner.handle);
    background.spawn(async move {
        tokio::join!(hub.announce(), files.keep_current(), trail.keep_bounded());
        Ok(())
    });
    Ok(Running { address, kubeconfig, join_token, orderly, background, shutdown, etcd: None, _planner: planner, _lock })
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
