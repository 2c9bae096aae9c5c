//! `berth port-forward`.

use std::net::IpAddr;

use anyhow::{Context, bail};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};

use super::channel;
use super::logs::Selection;
use crate::api::{Name, PortRef, Ref, TaskState};
use crate::cli::connect::{Cluster, Session};
use crate::cli::terminal::exit::bad_input;
use crate::cli::terminal::out::{self, say};
use crate::client::{Call, path_of};
use crate::link::Frame;

/// Further connections to one port wait in the kernel's queue.
const MOST_CONNECTIONS: usize = 128;

/// Reach a task's TCP port from this machine, through the controller
///
/// Each connection goes to an allocation that runs at that moment, so the command outlasts restarts and moves.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth port-forward job/db 5432
  berth port-forward job/web 8080:http --index 1
  berth port-forward job/web :80    # any free port")]
pub struct Options {
    /// job/NAME or allocation/NAME, or just the name
    record: String,
    /// PORT is the task's own number or name for it
    #[arg(value_name = "[LOCAL:]PORT", required = true)]
    ports: Vec<String>,
    /// The index of the allocation
    #[arg(long, value_name = "N")]
    index: Option<u32>,
    /// The task [default: the one that declares the port]
    #[arg(short = 'c', long, alias = "container")]
    task: Option<Name>,
    /// The address to listen on. Whoever can reach it can reach the task
    #[arg(long, default_value = "127.0.0.1")]
    address: IpAddr,
    #[command(flatten)]
    cluster: Cluster,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let session = options.cluster.session()?;
    let mut listeners = Vec::new();
    for typed in &options.ports {
        let (local, remote) = typed.split_once(':').map_or((None, &**typed), |(local, remote)| (Some(local), remote));
        let Ok(remote) = remote.parse();
        let (_, _, number) = choose(&session, &options, &remote).await?;
        let local = match local {
            None => number,
            Some("") => 0,
            Some(local) => local.parse().map_err(|_| bad_input(format!("{local:?} is not a port's number")))?,
        };
        let listener = TcpListener::bind((options.address, local)).await;
        let listener =
            listener.with_context(|| format!("cannot listen on port {local}; choose another, as in 8080:{remote}"))?;
        say!("Forwarding from {} -> {remote}", listener.local_addr()?);
        listeners.push(serve(&session, &options, listener, remote));
    }
    futures::future::try_join_all(listeners).await.map(drop)
}

async fn serve(session: &Session, options: &Options, listener: TcpListener, port: PortRef) -> anyhow::Result<()> {
    let mut open = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if open.len() < MOST_CONNECTIONS => {
                open.push(forward(session, options, accepted.context("cannot accept a connection")?.0, &port));
            }
            Some(ended) = open.next() => ended.unwrap_or_else(|error| out::warn(format_args!("{error:#}"))),
        }
    }
}

/// The allocation, the task and the port's number. A ready allocation is preferred.
async fn choose(session: &Session, options: &Options, port: &PortRef) -> anyhow::Result<(Ref, Name, u16)> {
    let selected = Selection::find(session, std::slice::from_ref(&options.record), options.index).await?;
    selected.check_task(options.task.as_ref())?;
    let running =
        selected.allocations.iter().filter(|it| it.status.tasks.iter().any(|task| task.state == TaskState::Running));
    let Some(allocation) = running.min_by_key(|it| (!it.is_ready(), it.is_deleting())) else {
        return Err(selected.lacks(session, "running task").await);
    };
    let tasks =
        allocation.spec.tasks.iter().filter(|task| options.task.as_ref().map_or(!task.init, |name| task.name == *name));
    let offers = tasks.filter_map(|task| Some((task, port.resolve(&task.ports)?)));
    let best = offers.min_by_key(|(task, number)| task.ports.iter().all(|declared| declared.port != *number));
    let (task, number) =
        best.ok_or_else(|| bad_input(format!("{} has no port named {:?}", selected.record, port.to_string())))?;
    Ok((allocation.reference(), task.name.clone(), number))
}

async fn forward(session: &Session, options: &Options, socket: TcpStream, port: &PortRef) -> anyhow::Result<()> {
    let (allocation, task, number) = choose(session, options, port).await?;
    let call = Call::post(path_of(&allocation) + "/port-forward").with("task", task).with("port", number);
    let (frames, mut answers) = session.client.tunnel(call).await?;
    socket.set_nodelay(true)?;
    let (reader, mut writer) = socket.into_split();
    let receive = async {
        loop {
            match answers.frame().await? {
                // A client that has hung up is no fault.
                Some(Frame::Stdout(bytes)) if writer.write_all(&bytes).await.is_err() => return Ok(()),
                Some(Frame::Exit(_)) => return Ok(()),
                Some(Frame::Error(why)) => bail!("{allocation}: {why}"),
                None => bail!("the stream to {allocation} broke"),
                Some(_) => {}
            }
        }
    };
    tokio::select! {
        ended = receive => ended,
        Err(_) = channel::feed(reader, &frames) => Ok(()),
    }
}
