//! `berth agent`.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Barrier, oneshot};
use tokio_util::task::AbortOnDropHandle;

use crate::agent::{self, JournalError, Shutdown, machine};
use crate::api::{Cpu, Kind, Name, Resources, Size, check_label, check_name};

/// Run a node: its tasks, its plugins and its mounts
///
/// Stopping the agent stops no task and unmounts nothing. The next agent on the same data folder adopts them.
#[derive(clap::Parser)]
pub struct Options {
    /// A controller, or several. The others are learnt from any one
    #[arg(long, value_name = "URL", required = true, value_delimiter = ',')]
    server: Vec<String>,
    /// A copy of the controller's join-token
    #[arg(long, value_name = "FILE")]
    token_file: PathBuf,
    /// The Node's name
    #[arg(long, value_parser = node_name)]
    name: Name,
    /// Holds the node's identity, its journal, its tasks and its mounts
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// Where others reach this node's tasks [default: this machine's address on the way to the controller]
    #[arg(long, value_name = "IP")]
    address: Option<IpAddr>,
    /// A label for the Node; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(Name, Name)>,
    /// The cores that tasks may reserve [default: all]
    #[arg(long)]
    cpu: Option<Cpu>,
    /// The memory that tasks may reserve [default: all]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// A lasting folder that process tasks find in BERTH_DATA_DIR [default: shared, in the data folder]
    #[arg(long, value_name = "DIR")]
    shared_dir: Option<PathBuf>,
    /// Where this machine can look up .berth names. With off, containers cannot either
    #[arg(long, value_name = "ADDR|off", default_value = "127.0.0.153:53", value_parser = dns)]
    dns: Dns,
    /// A name server for all other names; may be repeated [default: those in /etc/resolv.conf]
    #[arg(long, value_name = "ADDR", value_delimiter = ',', value_parser = name_server)]
    dns_upstream: Vec<SocketAddr>,
}

#[derive(Clone)]
struct Dns(Option<SocketAddr>);

fn dns(text: &str) -> Result<Dns, String> {
    (text != "off").then(|| name_server(text)).transpose().map(Dns)
}

fn name_server(text: &str) -> Result<SocketAddr, String> {
    let address = text.parse().or_else(|_| text.parse().map(|ip| SocketAddr::new(ip, 53)));
    address.map_err(|_| "write an IP address, with a port if that is not 53".into())
}

fn node_name(text: &str) -> Result<Name, String> {
    check_name(Kind::Node, text).map(|()| text.into())
}

fn label(text: &str) -> Result<(Name, Name), String> {
    let (key, value) = text.split_once('=').ok_or("write a label as KEY=VALUE")?;
    check_label(key, value).map(|()| (key.into(), value.into()))
}

/// An agent in this process. Dropping it is a crash, which leaves its tasks running.
pub struct Running {
    shutdown: oneshot::Sender<Shutdown>,
    agent: AbortOnDropHandle<Result<Vec<String>, JournalError>>,
}

impl Running {
    /// Ends only if the agent fails. Safe to cancel.
    pub async fn wait(&mut self) -> anyhow::Result<()> {
        Ok((&mut self.agent).await?.map(drop)?)
    }

    /// Stops the consumers, unmounts, waits for `peers`, then stops the plugins. Names what is left when the time is up.
    pub async fn wind_down(self, within: Duration, peers: Arc<Barrier>) -> Vec<String> {
        self.stop(Shutdown::WindDown { within, peers }).await
    }

    async fn stop(self, mode: Shutdown) -> Vec<String> {
        match self.shutdown.send(mode) {
            Ok(()) => self.agent.await.ok().and_then(Result::ok).unwrap_or_default(),
            Err(_) => Vec::new(),
        }
    }
}

/// Returns once the data folder is taken. It installs no signal handler.
pub async fn start(options: Options) -> anyhow::Result<Running> {
    let setup = machine::Setup {
        name: options.name,
        data_dir: options.data_dir,
        shared_dir: options.shared_dir,
        servers: options.server,
        token_file: options.token_file,
        address: options.address,
        capacity: Resources { cpu: options.cpu, memory: options.memory },
        labels: options.label.into_iter().collect(),
        dns: options.dns.0,
        dns_upstreams: options.dns_upstream,
    };
    let (config, parts) = machine::open(setup).await?;
    let (shutdown, mode) = oneshot::channel();
    let agent = tokio::spawn(agent::run(config, parts, async { mode.await.unwrap_or(Shutdown::Leave) }));
    Ok(Running { shutdown, agent: AbortOnDropHandle::new(agent) })
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let mut running = start(options).await?;
    let listen = |kind| signal(kind).context("cannot listen for signals");
    let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    tokio::select! {
        failure = running.wait() => return failure,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    running.stop(Shutdown::Leave).await;
    Ok(())
}
