//! What an agent needs of its machine, other than tasks and plugins.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;

use super::decide::MountCheck;
use super::resolver::Resolver;
use crate::api::{Sensitive, Span};
use crate::workload::Dns;

/// The running `berth`, as a worker needs it.
#[derive(Default)]
pub struct OwnProgram {
    pub path: PathBuf,
    /// Absent if it is linked statically.
    pub loader: Option<PathBuf>,
    pub library_folders: Vec<PathBuf>,
    /// The agent's `PATH`, on which restic and rsync are looked for.
    pub search_path: Option<String>,
}

#[async_trait]
pub trait Host: Send + Sync {
    /// Differs after every restart of the machine.
    fn boot_id(&self) -> String;

    /// A monotonic clock that every process of this boot reads alike. Without one, a restarted agent cannot tell how
    /// much of a wait has passed, and begins it again.
    fn uptime(&self) -> Option<Duration> {
        None
    }

    fn own_program(&self) -> io::Result<OwnProgram> {
        Ok(OwnProgram::default())
    }

    /// What the machine uses, with the disk that has `folder`.
    async fn consumption(&self, _folder: &Path) -> io::Result<crate::api::MachineConsumption> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Returns no bytes if there is no journal yet.
    async fn read_journal(&self) -> io::Result<Vec<u8>>;

    /// What is appended outlives the process. It is sure to outlive a power cut only once a call with `sync` returns.
    async fn append_journal(&self, bytes: Vec<u8>, sync: bool) -> io::Result<()>;

    /// Replaces the journal atomically. The new one is on disk when this returns.
    async fn replace_journal(&self, bytes: Vec<u8>) -> io::Result<()>;

    /// What `startOffline` needs, secrets included. Returns no bytes if there is nothing.
    async fn read_offline_kit(&self) -> io::Result<Vec<u8>>;

    /// Replaces it atomically, or removes it if there are no bytes. Only the agent's user may read it.
    async fn replace_offline_kit(&self, bytes: Vec<u8>) -> io::Result<()>;

    /// Makes the folder and any missing parents.
    async fn make_folder(&self, path: &Path) -> io::Result<()>;

    /// Removes one file, link or empty folder, if it is there. A mount point fails with `ResourceBusy`.
    async fn remove(&self, path: &Path) -> io::Result<()>;

    /// Whether a mount, a link or a device is there, rather than nothing or a plain file or folder.
    async fn is_mounted(&self, path: &Path) -> bool;

    /// Asks the file system that is mounted there how it is. It may never return, so the caller sets the time limit.
    async fn examine(&self, path: &Path) -> MountCheck;
    /// Writes and syncs a small file in the data folder. It may never return, so the caller sets the time limit.
    async fn try_disk(&self) -> io::Result<()>;
    /// Changes that one folder, and nothing in it.
    async fn set_owner(&self, path: &Path, user: u32, group: Option<u32>) -> io::Result<()>;

    /// Connects, and with `http_path` also asks for that page. The caller sets the time limit.
    async fn check(&self, address: SocketAddr, http_path: Option<&str>) -> Result<(), String>;

    /// Answers DNS queries for as long as it is polled. A host that serves no names may return at once.
    async fn serve_names(&self, resolver: Resolver);

    /// How a container of the namespace that is about to start resolves names.
    async fn container_dns(&self, namespace: &str, host_network: bool) -> Dns;
}

/// How a fence agent has ended by itself.
pub struct FenceAgentRun {
    pub code: i32,
    pub output: String,
}

/// The machine's watchdog, and the fence agents that it runs for other machines.
#[async_trait]
pub trait Fencing: Send + Sync {
    /// A monotonic clock that every process of this boot reads alike, and that goes on while the machine is suspended.
    fn lease_clock(&self) -> Duration;

    /// Finds what it can without opening the device, since opening arms it.
    async fn check_watchdog(&self, device: &str) -> io::Result<()>;

    /// Arms the device, and returns the timeout that it has taken. It stays armed when this process ends.
    async fn arm_watchdog(&self, device: &str, timeout: Span) -> io::Result<Span>;

    /// Does nothing unless this process has the device open.
    async fn feed_watchdog(&self) -> io::Result<()>;

    /// Disarms the device, whichever process has armed it.
    async fn disarm_watchdog(&self, device: &str) -> io::Result<()>;

    /// Runs the command with `input` on its standard input. It is killed at `until` on [`Self::lease_clock`], even if
    /// this process is paused or dead by then, and also if the future is dropped.
    async fn run_fence_agent(&self, command: &[String], input: Sensitive, until: Duration)
    -> io::Result<FenceAgentRun>;
}
