//! The connection to a command that runs on a node: in a task, or in the worker that visits a volume.

use std::time::Duration;

use anyhow::{Context, bail};
use hyper::body::Incoming;
use tokio::sync::mpsc;

use crate::api::{Allocation, AllocationSpec, ConditionType, Kind, Name, Ref, Span, TaskState, WORKER_TASK};
use crate::cli::terminal::progress::{self, Progress, Standing};
use crate::client::{self, Call, Client, Mirror, Query, path_of};
use crate::link::{Frame, Reader};
use crate::worker::{Errand, GREETING};

/// A worker ends once its last command has, so a command may meet one that is ending.
const VISITS: u32 = 20;
const PAUSE_BETWEEN_VISITS: Duration = Duration::from_millis(150);
const MOUNTED_WITHIN: Span = Span::seconds(300);

#[derive(Clone, Copy)]
pub struct Streams {
    pub stdin: bool,
    pub tty: bool,
}

pub struct Channel {
    pub input: mpsc::Sender<Frame>,
    output: Reader<Incoming>,
    /// What came in one frame with the greeting.
    unread: Option<Frame>,
    allocation: Ref,
}

impl Channel {
    pub async fn to_task(
        client: &Client,
        allocation: Ref,
        task: &Name,
        command: &[String],
        streams: Streams,
    ) -> client::Result<Self> {
        let call = Call::post(path_of(&allocation) + "/exec")
            .with("task", task)
            .with_any("tty", streams.tty.then_some(true))
            .with_any("stdin", streams.stdin.then_some(true));
        let (input, output) = client.tunnel(command.iter().fold(call, |call, word| call.with("command", word))).await?;
        Ok(Self { input, output, unread: None, allocation })
    }

    /// Returns once the errand has begun. Until its greeting it has done nothing, and can be tried again.
    pub async fn to_volume(client: &Client, volume: &Ref, errand: Errand, streams: Streams) -> anyhow::Result<Self> {
        let command = errand.command();
        let mut progress = Progress::quiet(MOUNTED_WITHIN);
        let mut failure = anyhow::anyhow!("its worker keeps ending");
        for _ in 0..VISITS {
            let visit = Call::post(path_of(volume) + "/visit");
            let worker = client::decode(Kind::Allocation, client.json(visit).await?)?.reference();
            if await_start(client, &worker, &mut progress).await? {
                match Self::greet(client, worker, &command, streams).await {
                    Ok(channel) => return Ok(channel),
                    Err(error) => failure = error,
                }
            }
            tokio::time::sleep(PAUSE_BETWEEN_VISITS).await;
        }
        Err(failure).with_context(|| format!("cannot run a command in {volume}"))
    }

    async fn greet(client: &Client, worker: Ref, command: &[String], streams: Streams) -> anyhow::Result<Self> {
        let mut channel = Self::to_task(client, worker, &Name::new_static(WORKER_TASK), command, streams).await?;
        match channel.next().await? {
            Frame::Stdout(bytes) if bytes.starts_with(GREETING) => {
                channel.unread = Some(Frame::Stdout(bytes.slice(GREETING.len()..)));
                Ok(channel)
            }
            Frame::Stdout(bytes) | Frame::Stderr(bytes) => bail!("{}", String::from_utf8_lossy(&bytes).trim()),
            _ => bail!("{} has ended", channel.allocation),
        }
    }

    /// The next piece of output, or the command's exit.
    pub async fn next(&mut self) -> anyhow::Result<Frame> {
        if let Some(frame) = self.unread.take() {
            return Ok(frame);
        }
        loop {
            match self.output.frame().await?.context("the connection closed before the command had ended")? {
                Frame::Error(message) => bail!("{}: {message}", self.allocation),
                frame @ (Frame::Stdout(_) | Frame::Stderr(_) | Frame::Exit(_)) => return Ok(frame),
                _ => {}
            }
        }
    }
}

/// Returns whether the worker runs, and has not ended or gone.
async fn await_start(client: &Client, worker: &Ref, progress: &mut Progress) -> anyhow::Result<bool> {
    let mut mirror = Mirror::open(client, &[Query::one(worker)]).await?;
    let is_running = |it: &Allocation| it.status.tasks.iter().any(|task| task.state == TaskState::Running);
    let find = |mirror: &Mirror| mirror.get::<AllocationSpec>(&worker.key()).filter(|it| it.is_wanted()).cloned();
    let judge = |mirror: &Mirror| {
        let starting = find(mirror).filter(|it| !is_running(it));
        let why = |it: Allocation| progress::unmet(&it.into(), ConditionType::Ready).unwrap_or_default();
        starting.map(|it| (worker.clone(), Standing::Waiting(why(it)))).into_iter().collect()
    };
    progress.follow(&mut mirror, judge).await?;
    Ok(find(&mirror).is_some())
}

/// Sends what `source` gives as the command's standard input, and then closes that.
pub async fn feed(mut source: impl tokio::io::AsyncRead + Unpin, input: &mpsc::Sender<Frame>) -> std::io::Result<()> {
    use tokio::io::AsyncReadExt;
    loop {
        let mut bytes = Vec::with_capacity(32 << 10);
        let is_end = source.read_buf(&mut bytes).await? == 0;
        let frame = if is_end { Frame::StdinClosed } else { Frame::Stdin(bytes.into()) };
        if input.send(frame).await.is_err() || is_end {
            return Ok(());
        }
    }
}
