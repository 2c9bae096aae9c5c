//! `berth dev`: a controller and several agents in one process, and a view of what they do.
//!
//! `roles::dev` starts and stops the roles. The files here see them only through the API, as any client does.

mod display;
mod hints;
mod story;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::Instant;

use self::display::Display;
use super::apply;
use super::controller::listen_address;
use crate::api::{JobSpec, Kind, PluginSpec, Span};
use crate::cli::connect::warn_once;
use crate::cli::select::Files;
use crate::cli::terminal::exit;
use crate::cli::terminal::out::{self, Line, Tone, say};
use crate::client::{self, Client, Config, Mirror, Query};
use crate::manifest::{Manifest, Namespace};
use crate::roles::dev::DevCluster;
use crate::words::counted;

const DEFAULT_NODES: u8 = 3;
/// How long the controller may keep running after the agents have stopped, to store their last reports.
const LAST_REPORTS_TIMEOUT: Duration = Duration::from_secs(5);

/// Run a whole cluster on this machine, without root
///
/// It applies the manifests and shows their status converging. Ctrl-C stops the jobs, unmounts their volumes and then
/// stops the plugins. The data stays, and the next start resumes.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth dev -f manifests/demo
  berth dev --nodes 1 --data-dir ./cluster --listen 127.0.0.1:0")]
pub struct Options {
    #[command(flatten)]
    files: Files,
    /// How many agents to run [default: as many as last time, else 3]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=100))]
    nodes: Option<u8>,
    /// Holds the records, the nodes and the volumes [default: ~/.local/share/berth/dev]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Where the API is served; port 0 picks a free one
    #[arg(long, default_value = "127.0.0.1:7443", value_name = "IP:PORT", value_parser = listen_address)]
    listen: SocketAddr,
    /// How long stopping may take before it names what remains and exits
    #[arg(long, default_value = "1m", value_name = "DURATION")]
    stop_timeout: Span,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let started = Instant::now();
    let manifests = options.files.read(&Namespace::new(None, None))?;
    let folder = options.data_dir.or_else(client::default_data_dir).context("HOME is not set; give --data-dir")?;
    let mut signals = signals().context("cannot listen for signals")?;
    let mut local = DevCluster::open(&folder, options.listen).await?;
    let client = Client::new(&Config::load(local.kubeconfig())?)?.with_warnings(warn_once);
    let mut display = Display::open(&client, started).await?;

    let outcome = tokio::select! {
        Err(error) = serve(&mut local, options.nodes, &client, &manifests, &mut display) => Err(error),
        _ = signals.next() => Ok(()),
    };
    drop(display);
    let mut stopped = Ok(());
    if local.has_nodes() {
        stopped = tokio::select! {
            stopped = wind_down(&mut local, &client, options.stop_timeout) => stopped,
            () = second_signal(&mut signals) => Err(anyhow!(
                "stopped in haste; tasks and mounts may remain, and the next start takes them over"
            )),
        };
    }
    local.stop().await;
    if let (Err(_), Err(also)) = (&outcome, &stopped) {
        exit::complain(also);
    }
    outcome.and(stopped)
}

async fn wind_down(local: &mut DevCluster, client: &Client, within: Span) -> anyhow::Result<()> {
    say!("\nStopping jobs, then unmounting volumes, then stopping plugins.");
    let remaining = local.stop_nodes(within).await;
    if !remaining.is_empty() {
        bail!(
            "still running or mounted after {within}, for the next start to take over:\n  {}",
            remaining.join("\n  ")
        );
    }
    // Otherwise the next start would begin with a status that says all is running.
    let _ = tokio::time::timeout(LAST_REPORTS_TIMEOUT, status_shows_stop(client)).await;
    say!("Stopped. The data stays in {}, and the next start resumes.", local.folder().display());
    Ok(())
}

async fn status_shows_stop(client: &Client) -> client::Result<()> {
    let mut mirror = Mirror::open(client, &[Kind::Job, Kind::Plugin].map(Query::all)).await?;
    while mirror.all::<JobSpec>().any(|job| job.status.running > 0)
        || mirror.all::<PluginSpec>().any(|plugin| plugin.status.nodes_healthy + plugin.status.controllers_healthy > 0)
    {
        mirror.changed().await?;
    }
    Ok(())
}

fn signals() -> std::io::Result<BoxStream<'static, ()>> {
    let mut kinds = Vec::new();
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
        let mut signal = signal(kind)?;
        kinds.push(futures::stream::poll_fn(move |context| signal.poll_recv(context)));
    }
    Ok(futures::stream::select_all(kinds).boxed())
}

/// Waits for a second request to stop. Signals in the first second are ignored, because a signal to the process group
/// often arrives twice, as when a parent also passes it on.
async fn second_signal(signals: &mut BoxStream<'static, ()>) {
    let first = Instant::now();
    while signals.next().await.is_some() && first.elapsed() < Duration::from_secs(1) {}
}

async fn serve(
    local: &mut DevCluster,
    nodes: Option<u8>,
    client: &Client,
    manifests: &[Manifest],
    display: &mut Display,
) -> anyhow::Result<Infallible> {
    // The manifests are checked before the agents start, so that no task starts if the cluster refuses a manifest.
    let changes = apply::rehearse(client, manifests).await?;
    let earlier = local.earlier_nodes();
    let count = nodes.or(earlier).unwrap_or(DEFAULT_NODES);
    if let Some(earlier) = earlier
        && earlier > count
    {
        out::warn(format_args!(
            "this cluster has had {earlier} nodes; what was on the others waits until they are fenced"
        ));
    }
    let mut expected: Vec<_> = local.start_nodes(count).await?.into_iter().map(|node| (node, 0)).collect();
    let nodes = counted(expected.len(), "node");
    let place =
        format!(" with {nodes} at https://{}, keeping its data in {}\n", local.address(), local.folder().display());
    out::print(&Line::new(Tone::Strong, concat!("Berth ", env!("CARGO_PKG_VERSION"))).and(Tone::Plain, place));
    let kubeconfig = local.kubeconfig().to_owned();
    let show = async {
        display.await_nodes(&expected).await?;
        let written = apply::commit(client, changes, |change| display.stamp(story::applied(change))).await?;
        expected.extend(written.iter().map(|object| (object.reference(), object.metadata().resource_version)));
        Ok(display.run(&expected, &kubeconfig).await?)
    };
    tokio::select! {
        outcome = show => outcome,
        failure = local.failure() => Err(failure),
    }
}
