//! `berth exec`.

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, bail};
use rustix::termios::{self, OptionalActions, Termios};

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::channel::{self, Channel, Streams};
use super::logs::Selection;
use crate::api::{Allocation, AllocationPhase, Kind, Name, Ref, TaskState, TaskStatus};
use crate::cli::connect::{Cluster, Session};
use crate::cli::select;
use crate::cli::terminal::exit::Exit;
use crate::cli::terminal::out;
use crate::link::Frame;
use crate::worker::Errand;

/// Run a command inside a running task, or in a volume
///
/// For a job, it takes the first running allocation, and in it the first task. For a volume, it runs one of the
/// node's programs in /volume, where nothing else can be written. It exits with the command's code.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth exec job/db -- df -h /data
  berth exec -it job/db -- psql -U postgres
  berth exec -i job/db -- psql -U postgres < dump.sql
  berth exec volume/db-data-0 -- du -sh .")]
pub struct Options {
    /// job/NAME, allocation/NAME or volume/NAME, or just the name of a job or an allocation
    record: String,
    /// The task to enter
    #[arg(short = 'c', long, alias = "container")]
    task: Option<Name>,
    /// The index of the allocation to enter
    #[arg(long, value_name = "N")]
    index: Option<u32>,
    /// Pass standard input to the command
    #[arg(short = 'i', long)]
    stdin: bool,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    #[command(flatten)]
    cluster: Cluster,
    /// The program and its arguments
    #[arg(required = true, last = true)]
    command: Vec<String>,
}

/// The allocation and the task to enter.
async fn choose_task(session: &Session, options: &Options) -> anyhow::Result<(Ref, Name)> {
    let selected = Selection::find(session, std::slice::from_ref(&options.record), options.index).await?;
    selected.check_task(options.task.as_ref())?;
    let is_wanted = |task: &&TaskStatus| {
        task.state == TaskState::Running && options.task.as_ref().is_none_or(|name| *name == task.name)
    };
    let running = selected
        .allocations
        .iter()
        .filter_map(|allocation| Some((allocation, allocation.status.tasks.iter().find(is_wanted)?)));
    let unfit = |allocation: &Allocation| (allocation.status.phase == AllocationPhase::Lost, allocation.is_deleting());
    match running.min_by_key(|(allocation, _)| unfit(allocation)) {
        Some((allocation, task)) => Ok((allocation.reference(), task.name.clone())),
        None => Err(selected.lacks(session, "running task").await),
    }
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let session = options.cluster.session()?;
    let has_tty = options.tty && (!options.stdin || io::stdin().is_terminal());
    if has_tty != options.tty {
        out::warn("standard input is not a terminal, so the command gets none");
    }
    let streams = Streams { stdin: options.stdin, tty: has_tty };
    let kinds = [Kind::Job, Kind::Allocation, Kind::Volume];
    let record = select::one(std::slice::from_ref(&options.record), &kinds, &session.namespace)?;
    let mut channel = if record.kind == Kind::Volume {
        Channel::to_volume(&session.client, &record, Errand::Run(options.command.clone()), streams).await?
    } else {
        let (allocation, task) = choose_task(&session, &options).await?;
        Channel::to_task(&session.client, allocation, &task, &options.command, streams).await?
    };
    let frames = channel.input.clone();
    let _raw_mode =
        (has_tty && options.stdin).then(RawMode::enter).transpose().context("cannot set up the terminal")?;

    let receive = async {
        loop {
            match channel.next().await? {
                Frame::Stdout(bytes) if has_tty || !io::stdout().is_terminal() => out::raw(&bytes),
                Frame::Stdout(bytes) => out::raw(out::filtered(&bytes).as_bytes()),
                Frame::Stderr(bytes) if io::stderr().is_terminal() => {
                    drop(io::stderr().write_all(out::filtered(&bytes).as_bytes()))
                }
                Frame::Stderr(bytes) => drop(io::stderr().write_all(&bytes)),
                Frame::Exit(0) => return Ok(()),
                Frame::Exit(code) => bail!(Exit::Silent(u8::try_from(code).unwrap_or(u8::MAX))),

                _ => {}
            }
            if out::is_closed() {
                return Ok(());
            }
        }
    };
    // SIGTERM is handled so that the function returns, which restores the terminal's settings.
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        outcome = receive => outcome,
        Err(error) = channel::feed(tokio::io::stdin(), &frames), if options.stdin => Err(error).context("cannot read standard input"),
        Err(error) = send_sizes(&frames), if has_tty => Err(error).context("cannot follow the terminal's size"),
        _ = terminate.recv() => Err(Exit::Silent(128 + 15).into()),
    }
}

async fn send_sizes(frames: &mpsc::Sender<Frame>) -> io::Result<()> {
    let mut resized = signal(SignalKind::window_change())?;
    loop {
        if let Ok(size) = termios::tcgetwinsize(io::stdout()).or_else(|_| termios::tcgetwinsize(io::stdin())) {
            let _ = frames.send(Frame::Resize { rows: size.ws_row, columns: size.ws_col }).await;
        }
        resized.recv().await;
    }
}

/// Keeps the terminal in raw mode until it is dropped, so that every key goes to the command, Ctrl-C included.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}
