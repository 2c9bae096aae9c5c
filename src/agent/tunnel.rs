//! Logs, exec, forwarded ports and measurements, each over a stream of its own.

use crate::workload::Error;
use std::sync::Arc;
use tokio::net::TcpStream;

use bytes::Bytes;
use futures::stream::TryReadyChunksError;
use futures::{StreamExt, TryStreamExt};
use tokio::io::AsyncWriteExt;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;
use tracing::warn;

use super::context::Context;
use super::layout::task_id;
use crate::api::{AllocationOrder, TunnelPurpose, TunnelRequest, Uid};
use crate::link::{Frame, Tunnel};
use crate::workload::{Exec, ExecOutput, ExecRequest, LogOptions, Result, Runtime, TaskId, TerminalSize};

const MAX_TUNNELS: usize = 512;
const CONNECT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);
const FRAME_BYTES: usize = 64 << 10;
/// A container engine sends each line of a log separately, so up to this many chunks are merged.
const CHUNKS_MERGED: usize = 64;
/// The terminal's size until the client sends its own.
const TERMINAL: TerminalSize = TerminalSize { columns: 80, rows: 24 };

pub(super) struct Tunnels {
    context: Context,
    room: Arc<Semaphore>,
}

impl Tunnels {
    pub fn new(context: Context) -> Self {
        Self { context, room: Arc::new(Semaphore::new(MAX_TUNNELS)) }
    }

    pub fn open(&self, jobs: &mut JoinSet<()>, id: Uid, order: Option<&AllocationOrder>, request: TunnelRequest) {
        let is_of_node = matches!(request.purpose, TunnelPurpose::Measure { .. } | TunnelPurpose::LastLogs { .. });
        let is_known =
            is_of_node || order.is_some_and(|order| order.spec.tasks.iter().any(|task| task.name == request.task));
        let admission = match self.room.clone().try_acquire_owned() {
            _ if !is_known => Err(format!("the node does not have task {} of this allocation", request.task)),
            Ok(permit) => Ok(permit),
            Err(_) => Err(format!("the node has its limit of {MAX_TUNNELS} log and exec streams open")),
        };
        let context = self.context.clone();
        jobs.spawn(async move {
            let Tunnel { outgoing, incoming } = match context.parts.dialer.tunnel(id).await {
                Ok(tunnel) => tunnel,
                Err(error) => return warn!(node = %context.config.name, "cannot open a stream to the leader: {error}"),
            };
            let last = match admission {
                Err(why) => Frame::Error(why),
                Ok(_permit) => tokio::select! {
                    biased;
                    () = outgoing.closed() => return,
                    end = serve(&context, request, &outgoing, incoming) => match end {
                        Ok(Some(code)) => Frame::Exit(code),
                        Ok(None) => return,
                        Err(error) => Frame::Error(error.to_string()),
                    },
                },
            };
            send(&outgoing, last).await;
        });
    }
}

/// Gives the exit code, or nothing if the reader has left.
async fn serve(
    context: &Context,
    request: TunnelRequest,
    outgoing: &mpsc::Sender<Frame>,
    mut incoming: mpsc::Receiver<Frame>,
) -> Result<Option<i32>> {
    let (runtime, id) = (&*context.parts.runtime, task_id(request.allocation, &request.task));
    match request.purpose {
        TunnelPurpose::Logs { follow, tail, previous } => tokio::select! {
            biased;
            sent = logs(runtime, &id, LogOptions { follow, tail, previous }, outgoing) => sent.map(|()| Some(0)),
            () = async { while incoming.recv().await.is_some() {} } => Ok(None),
        },
        TunnelPurpose::Exec { command, tty, stdin } => {
            let started = runtime.exec(&id, ExecRequest { command, stdin, tty: tty.then_some(TERMINAL) }).await?;
            send(outgoing, Frame::Opened).await;
            exec(started, outgoing, incoming).await
        }
        TunnelPurpose::Connect { port } => {
            let address = runtime.check_address(&id, port).await?;
            let failed = |error| Error::Failed(format!("the connection to {address} has failed: {error}"));
            let socket = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await;
            let socket = socket.unwrap_or_else(|late| Err(late.into())).map_err(failed)?;
            send(outgoing, Frame::Opened).await;
            forward(socket, outgoing, incoming).await.map_err(failed)
        }
        TunnelPurpose::Measure { tasks } => {
            let tasks = tasks.iter().map(|(allocation, task)| task_id(*allocation, task)).collect();
            answer(outgoing, &super::measure::measure(context, tasks).await?).await
        }
        TunnelPurpose::LastLogs { of } => {
            let logs = context.last_logs.lock().of(&of);
            answer(outgoing, &logs).await
        }
    }
}

async fn answer(outgoing: &mpsc::Sender<Frame>, value: &impl serde::Serialize) -> Result<Option<i32>> {
    send_data(outgoing, Frame::Stdout, serde_json::to_vec(value).unwrap_or_default().into()).await;
    Ok(Some(0))
}

/// The connection ends when the task has closed its side.
async fn forward(
    socket: TcpStream,
    outgoing: &mpsc::Sender<Frame>,
    mut incoming: mpsc::Receiver<Frame>,
) -> std::io::Result<Option<i32>> {
    socket.set_nodelay(true)?;
    let (reader, mut writer) = socket.into_split();
    let from_task = async {
        let mut chunks = tokio_util::io::ReaderStream::with_capacity(reader, FRAME_BYTES);
        while let Some(chunk) = chunks.try_next().await? {
            send(outgoing, Frame::Stdout(chunk)).await;
        }
        Ok(Some(0))
    };
    let to_task = async {
        // Errors are ignored, because a task that reads no more may still have an answer on its way.
        while let Some(frame) = incoming.recv().await {
            match frame {
                Frame::Stdin(data) => drop(writer.write_all(&data).await),
                Frame::StdinClosed => drop(writer.shutdown().await),
                _ => {}
            }
        }
        Ok(None)
    };
    tokio::select! {
    ended = from_task => ended,
    ended = to_task => ended,
    }
}

async fn logs(runtime: &dyn Runtime, id: &TaskId, options: LogOptions, outgoing: &mpsc::Sender<Frame>) -> Result<()> {
    let mut batches = runtime.logs(id, options).await?.try_ready_chunks(CHUNKS_MERGED);
    send(outgoing, Frame::Opened).await;
    while let Some(batch) = batches.next().await {
        let (chunks, end) =
            batch.map_or_else(|TryReadyChunksError(chunks, error)| (chunks, Err(error)), |chunks| (chunks, Ok(())));
        send_data(outgoing, Frame::Stdout, chunks.concat().into()).await;
        end?;
    }
    Ok(())
}

async fn exec(exec: Exec, outgoing: &mpsc::Sender<Frame>, mut incoming: mpsc::Receiver<Frame>) -> Result<Option<i32>> {
    let Exec { mut stdin, mut output, mut control } = exec;
    let relay_output = async {
        while let Some(chunk) = output.next().await {
            match chunk? {
                ExecOutput::Stdout(data) => send_data(outgoing, Frame::Stdout, data).await,
                ExecOutput::Stderr(data) => send_data(outgoing, Frame::Stderr, data).await,
            }
        }
        Ok(())
    };
    let mut relay_output = std::pin::pin!(relay_output);
    let mut has_output = true;
    loop {
        let frame = tokio::select! {
            biased;
            frame = incoming.recv() => frame,
            end = &mut relay_output, if has_output => {
                has_output = end.map(|()| false)?;
                continue;
            }
            code = control.wait(), if !has_output => return code.map(Some),
        };
        // Errors are ignored, because a command that has closed its input or has no terminal may still write output.
        let relay_input = async {
            match (frame?, &mut stdin) {
                (Frame::Stdin(data), Some(pipe)) => drop(pipe.write_all(&data).await.and(pipe.flush().await)),
                (Frame::StdinClosed, Some(pipe)) => drop((pipe.shutdown().await, stdin.take())),
                (Frame::Resize { rows, columns }, _) => drop(control.resize(TerminalSize { columns, rows }).await),
                _ => {}
            }
            Some(())
        };
        let mut relay_input = std::pin::pin!(relay_input);
        // Output is relayed meanwhile, because the command may not read more input until its output has been taken.
        let relayed = tokio::select! {
            biased;
            relayed = &mut relay_input => relayed,
            end = &mut relay_output, if has_output => {
                has_output = end.map(|()| false)?;
                relay_input.await
            }
        };
        if relayed.is_none() {
            return Ok(None);
        }
    }
}

async fn send_data(outgoing: &mpsc::Sender<Frame>, frame: fn(Bytes) -> Frame, mut data: Bytes) {
    while !data.is_empty() {
        send(outgoing, frame(data.split_to(data.len().min(FRAME_BYTES)))).await;
    }
}

async fn send(outgoing: &mpsc::Sender<Frame>, frame: Frame) {
    // The error is ignored, because the wait on `closed` notices a reader that has left.
    let _ = outgoing.send(frame).await;
}
