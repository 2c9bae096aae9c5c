//! Asks a supervisor to run a command, so that the command shares the task's environment and ends with the task.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use async_trait::async_trait;
use bytes::{Bytes, BytesMut};
use futures::stream::{self, BoxStream, StreamExt};
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, Lines};
use tokio::net::unix::pipe::{Receiver, Sender};

use super::orders::{self, ExecOrders, Reply};
use crate::file_tree;
use crate::workload::folder::TaskFolder;
use crate::workload::{
    Context, Error, Exec, ExecControl, ExecOutput, ExecRequest, Result, TerminalSize, blocking, not_running,
};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn exec(folder: TaskFolder, request: ExecRequest) -> Result<Exec> {
    let failed = || "cannot run the command".into();
    let (ours, theirs) = request.tty.map_or_else(pipes, terminal).context(failed)?;
    let orders = ExecOrders { command: request.command, tty: request.tty.is_some() };
    let socket = blocking(move || match hand_over(&folder, &orders, theirs) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
            Err(not_running())
        }
        other => other.context(failed),
    });
    let socket = tokio::net::UnixStream::from_std(socket.await?).context(failed)?;
    let mut control = Control { replies: BufReader::new(socket).lines(), terminal: ours.terminal, code: None };
    let reply = tokio::time::timeout(ANSWER_TIMEOUT, control.receive::<Reply>()).await.context(failed)?;
    reply?.map_err(Error::Failed)?;
    let stdin = request.stdin.then(|| Box::pin(ours.stdin) as _);
    Ok(Exec { stdin, output: ours.output, control: Box::new(control) })
}

fn hand_over(folder: &TaskFolder, orders: &ExecOrders, stdio: [OwnedFd; 3]) -> io::Result<UnixStream> {
    // The real path may be too long for a socket's address.
    let socket = UnixStream::connect(file_tree::path_of(&file_tree::handle(&folder.exec_socket())?))?;
    socket.set_write_timeout(Some(ANSWER_TIMEOUT))?;
    let fds = stdio.each_ref().map(AsFd::as_fd);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(&fds));
    rustix::net::sendmsg(&socket, &[IoSlice::new(&[0])], &mut ancillary, SendFlags::NOSIGNAL)?;
    orders::send(&socket, orders)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// The agent's ends of the command's standard streams.
struct Ends {
    stdin: Sender,
    output: BoxStream<'static, Result<ExecOutput>>,
    terminal: Option<OwnedFd>,
}

fn pipes() -> io::Result<(Ends, [OwnedFd; 3])> {
    let stdin = io::pipe()?;
    let stdout = io::pipe()?;
    let stderr = io::pipe()?;
    let output = stream::select(
        chunks(Receiver::from_owned_fd(stdout.0.into())?, ExecOutput::Stdout),
        chunks(Receiver::from_owned_fd(stderr.0.into())?, ExecOutput::Stderr),
    );
    let ours = Ends { stdin: Sender::from_owned_fd(stdin.1.into())?, output: output.boxed(), terminal: None };
    Ok((ours, [stdin.0.into(), stdout.1.into(), stderr.1.into()]))
}

fn terminal(size: TerminalSize) -> io::Result<(Ends, [OwnedFd; 3])> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&ours)?;
    let theirs = rustix::pty::ioctl_tiocgptpeer(&ours, flags)?;
    set_size(&ours, size)?;
    rustix::io::ioctl_fionbio(&ours, true)?;
    let stdin = Sender::from_owned_fd_unchecked(ours.try_clone()?)?;
    let output = chunks(Receiver::from_owned_fd_unchecked(ours.try_clone()?)?, ExecOutput::Stdout);
    Ok((Ends { stdin, output, terminal: Some(ours) }, [theirs.try_clone()?, theirs.try_clone()?, theirs]))
}

fn set_size(terminal: &OwnedFd, size: TerminalSize) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(rustix::termios::tcsetwinsize(terminal, size)?)
}

fn chunks(source: Receiver, wrap: fn(Bytes) -> ExecOutput) -> BoxStream<'static, Result<ExecOutput>> {
    let next = move |mut source: Receiver| async move {
        let mut chunk = BytesMut::with_capacity(16 << 10);
        match source.read_buf(&mut chunk).await {
            // This is how a terminal says that its other end has closed.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::IO) => Ok(None),
            read => {
                let length = read.context(|| "cannot read the command's output".into())?;
                Ok((length > 0).then(|| (wrap(chunk.freeze()), source)))
            }
        }
    };
    stream::try_unfold(source, next).boxed()
}

/// The supervisor kills the command when this socket closes.
struct Control {
    replies: Lines<BufReader<tokio::net::UnixStream>>,
    terminal: Option<OwnedFd>,
    code: Option<i32>,
}

impl Control {
    async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let line = self.replies.next_line().await.ok().flatten().ok_or_else(not_running)?;
        serde_json::from_str(&line).context(|| "cannot understand the task's supervisor".into())
    }
}

#[async_trait]
impl ExecControl for Control {
    async fn resize(&mut self, size: TerminalSize) -> Result<()> {
        let resized = self.terminal.as_ref().map_or(Ok(()), |terminal| set_size(terminal, size));
        resized.context(|| "cannot resize the terminal".into())
    }

    async fn wait(&mut self) -> Result<i32> {
        let code = match self.code {
            Some(code) => code,
            None => self.receive().await?,
        };
        Ok(*self.code.insert(code))
    }
}
