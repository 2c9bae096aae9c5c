//! What the agent and a supervisor say to each other, as JSON lines over a UNIX socket.
//!
//! [`Orders`] go to a supervisor of the agent's own build. The rest may reach one from before an upgrade, so a
//! change to them must stay compatible.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::cgroup::Cgroups;
use super::user::User;

/// These orders are never stored, because the environment and arguments may hold secrets.
#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub folder: PathBuf,
    pub run: u64,
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub user: Option<User>,
    pub working_dir: Option<PathBuf>,
    pub ulimits: Vec<crate::workload::Ulimit>,
    pub cgroups: Cgroups,
    pub layout: Layout,
}

/// How mounts and files reach the paths where the task expects them.
#[derive(Serialize, Deserialize)]
pub enum Layout {
    /// As symlinks in the working folder.
    Links(Vec<Placement>),
    /// As mounts in a private namespace, which drops all others below `volumes`.
    Namespace { placements: Vec<Placement>, volumes: PathBuf },
}

#[derive(Serialize, Deserialize)]
pub struct Placement {
    pub source: Source,
    /// Absolute, or relative to the working folder.
    pub target: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub enum Source {
    Path { path: PathBuf, sub_path: Option<PathBuf>, read_only: bool },
    Tmpfs { size_bytes: Option<u64> },
}

/// This message follows a single byte that carries the descriptors of the command's standard input, output and error.
#[derive(Serialize, Deserialize)]
pub struct ExecOrders {
    pub command: Vec<String>,
    pub tty: bool,
}

/// The answer to either kind of orders. For a command, its exit code follows on a line of its own.
pub type Reply = Result<(), String>;

pub fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    socket.write_all(&line)
}

/// Use this only for the last message on a socket, since it may read past the end of the line.
pub fn receive<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<T> {
    let mut line = Vec::new();
    BufReader::new(socket).read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}
