//! Runs the commands that the agent asks for beside the task.

use std::fs::{self, Permissions};
use std::io::{self, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::process::{Pid, Signal};

use super::spawn::Spawner;
use crate::file_tree;
use crate::workload::folder::TaskFolder;
use crate::workload::process::orders::{self, ExecOrders, Reply};
use crate::workload::{Context, Error, Result};

const MAX_AT_ONCE: usize = 64;
const ORDERS_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Commands {
    listener: UnixListener,
    /// These commands have not been waited for, so their pids cannot have been reused.
    running: Vec<(Pid, UnixStream)>,
}

impl Commands {
    pub fn listen(folder: &TaskFolder) -> io::Result<Self> {
        let path = folder.exec_socket();
        file_tree::ignore_missing(fs::remove_file(&path))?;
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, running: Vec::new() })
    }

    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.running.iter().map(|(_, socket)| socket.as_fd()).chain([self.listener.as_fd()])
    }

    /// Kills the commands whose caller has gone, and starts a new one if one is asked for.
    pub fn serve(&mut self, spawner: &Spawner) {
        let is_open =
            |socket: &mut UnixStream| socket.read(&mut [0]).is_err_and(|e| e.kind() == io::ErrorKind::WouldBlock);
        for (pid, _) in self.running.extract_if(.., |(_, socket)| !is_open(socket)) {
            let _ = rustix::process::kill_process_group(pid, Signal::KILL);
        }
        let Ok((socket, _)) = self.listener.accept() else { return };
        let started = self.start(&socket, spawner);
        let _ = orders::send(&socket, &(started.as_ref().map(drop).map_err(ToString::to_string) as Reply));
        self.running.extend(started.map(|pid| (pid, socket)));
    }

    fn start(&self, socket: &UnixStream, spawner: &Spawner) -> Result<Pid> {
        let (orders, stdio) = receive(socket).context(|| "cannot read the command".into())?;
        if self.running.len() >= MAX_AT_ONCE {
            return Err(Error::Failed(format!("{MAX_AT_ONCE} commands are running in this task already")));
        }
        spawner.spawn(&orders.command, stdio, orders.tty)
    }

    pub fn ended(&mut self, child: Pid, code: i32) {
        for (_, socket) in self.running.extract_if(.., |(pid, _)| *pid == child) {
            let _ = orders::send(&socket, &code);
        }
    }
}

fn receive(socket: &UnixStream) -> io::Result<(ExecOrders, [OwnedFd; 3])> {
    // The socket's mode also keeps other users out, but it is set only a moment after the socket is bound.
    if rustix::net::sockopt::socket_peercred(socket)?.uid != rustix::process::geteuid() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    socket.set_read_timeout(Some(ORDERS_TIMEOUT))?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut ancillary, RecvFlags::CMSG_CLOEXEC)?;
    let stdio: Vec<OwnedFd> = match ancillary.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(fds)) => fds.collect(),
        _ => Vec::new(),
    };
    let stdio = stdio.try_into().map_err(|_| io::Error::other("its standard streams are missing"))?;
    let orders = orders::receive(socket)?;
    socket.set_nonblocking(true)?;
    Ok((orders, stdio))
}
