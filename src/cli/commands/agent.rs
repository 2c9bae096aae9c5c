//! `berth agent`.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};

use crate::agent::machine;
use crate::api::{Cpu, Kind, Name, Resources, Size, check_label, check_name};
use crate::roles::agent::DEFAULT_DNS;
use crate::roles::{self, systemd};

/// Run a node: its tasks, its plugins and its mounts
///
/// Stopping the agent stops no task and unmounts nothing. The next agent on the same data folder adopts them.
/// When systemd shuts the machine down, or on SIGUSR1, the agent first stops its tasks, unmounts and stops its plugins.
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
    #[arg(long, value_name = "ADDR|off", default_value_t = Dns(Some(DEFAULT_DNS)), value_parser = dns)]
    dns: Dns,
    /// A name server for all other names; may be repeated [default: those in /etc/resolv.conf]
    #[arg(long, value_name = "ADDR", value_delimiter = ',', value_parser = name_server)]
    dns_upstream: Vec<SocketAddr>,
}

#[derive(Clone)]
struct Dns(Option<SocketAddr>);

impl fmt::Display for Dns {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            Some(address) => address.fmt(f),
            None => f.write_str("off"),
        }
    }
}

fn dns(text: &str) -> Result<Dns, String> {
    if text == "off" {
        return Ok(Dns(None));
    }
    Ok(Dns(Some(name_server(text)?)))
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

pub async fn run(options: Options) -> anyhow::Result<()> {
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
    let mut running = roles::agent::start(setup).await?;
    let listen = |kind| signal(kind).context("cannot listen for signals");
    let mut terminate = listen(SignalKind::terminate())?;
    let mut interrupt = listen(SignalKind::interrupt())?;
    let mut going_down = listen(SignalKind::user_defined1())?;
    systemd::say_ready();
    let with_machine = tokio::select! {
        failure = running.wait() => return failure,
        _ = terminate.recv() => systemd::is_machine_going_down().await,
        _ = interrupt.recv() => false,
        _ = going_down.recv() => true,
    };
    if with_machine {
        running.stop_with_machine().await
    } else {
        running.leave().await
    }
    Ok(())
}
