//! The real [`Host`].

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use bytes::Bytes;
use http_body_util::Empty;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use tokio::net::TcpStream;
use tokio::task::spawn_blocking;

use super::{dns, facts, mount_check};
use crate::agent::decide::MountCheck;
use crate::agent::host::{Host, OwnProgram};
use crate::agent::resolver::Resolver;
use crate::credentials::PrivateFile;
use crate::workload::Dns;

const OFFLINE_KIT: &str = "offline";

pub(super) struct LocalHost {
    _lock: File,
    boot_id: String,
    journal_path: PathBuf,
    /// Open for appending, once it has been written afresh.
    journal: Mutex<Option<Arc<File>>>,
    sockets: PathBuf,
    names: Option<dns::Server>,
}

impl LocalHost {
    pub fn new(data_dir: &Path, lock: File, sockets: PathBuf, names: Option<dns::Server>) -> anyhow::Result<Self> {
        let boot_id = facts::boot_id().context("cannot read the machine's boot id; is /proc mounted?")?;
        Ok(Self {
            _lock: lock,
            boot_id,
            journal_path: data_dir.join("journal"),
            journal: Mutex::default(),
            sockets,
            names,
        })
    }
}

impl Drop for LocalHost {
    /// Removes the socket folders, because they may be outside the data folder, where nobody would look for leftovers.
    fn drop(&mut self) {
        for instance in fs::read_dir(&self.sockets).into_iter().flatten().flatten() {
            // Only an empty folder is removed, so a plugin that still runs keeps its socket.
            let _ = fs::remove_dir(instance.path());
        }
        let _ = fs::remove_dir(&self.sockets);
    }
}

/// Runs `work` on a blocking thread. Any access at or under a mount point can hang on its storage,
/// and that must not hold up the agent.
async fn on_blocking_thread<T: Send + 'static>(
    path: &Path,
    work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let path = path.to_owned();
    spawn_blocking(move || work(&path)).await?
}

#[async_trait]
impl Host for LocalHost {
    fn boot_id(&self) -> String {
        self.boot_id.clone()
    }

    fn uptime(&self) -> Option<Duration> {
        clock_gettime(ClockId::Monotonic).try_into().ok()
    }

    fn own_program(&self) -> io::Result<OwnProgram> {
        super::own_program::find()
    }

    async fn consumption(&self, folder: &Path) -> io::Result<crate::api::MachineConsumption> {
        let folder = folder.to_owned();
        tokio::task::spawn_blocking(move || super::consumption::read(&folder)).await?
    }

    async fn read_journal(&self) -> io::Result<Vec<u8>> {
        read_if_there(&self.journal_path)
    }

    async fn read_offline_kit(&self) -> io::Result<Vec<u8>> {
        read_if_there(&self.journal_path.with_file_name(OFFLINE_KIT))
    }

    async fn replace_offline_kit(&self, bytes: Vec<u8>) -> io::Result<()> {
        let replace = move |path: &Path| {
            if bytes.is_empty() {
                fs::remove_file(path).or_else(|error| ignore_kind(error, io::ErrorKind::NotFound))?;
                return File::open(path.parent().unwrap_or(path))?.sync_all();
            }
            let mut file = PrivateFile::create(path)?;
            file.append(&bytes)?;
            file.commit()
        };
        on_blocking_thread(&self.journal_path.with_file_name(OFFLINE_KIT), replace).await
    }

    async fn append_journal(&self, bytes: Vec<u8>, sync: bool) -> io::Result<()> {
        let file = self.journal.lock().clone().ok_or(io::ErrorKind::NotFound)?;
        // Even a write to the page cache blocks while the file system hangs, and the heartbeats must go on.
        let append = move || {
            file.as_ref().write_all(&bytes)?;
            if sync { file.sync_data() } else { Ok(()) }
        };
        spawn_blocking(append).await?
    }

    async fn replace_journal(&self, bytes: Vec<u8>) -> io::Result<()> {
        let replace = move |path: &Path| {
            let mut file = PrivateFile::create(path)?;
            file.append(&bytes)?;
            file.commit()?;
            File::options().append(true).open(path)
        };
        let file = on_blocking_thread(&self.journal_path, replace).await?;
        *self.journal.lock() = Some(Arc::new(file));
        Ok(())
    }

    async fn make_folder(&self, path: &Path) -> io::Result<()> {
        // A dead mount cannot be examined, but its folder exists. Repairing the mount is left to the plugin.
        on_blocking_thread(path, |path| {
            make_folder(path).or_else(|error| ignore_kind(error, io::ErrorKind::AlreadyExists))
        })
        .await
    }

    async fn remove(&self, path: &Path) -> io::Result<()> {
        let remove = |path: &Path| match fs::remove_dir(path) {
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => fs::remove_file(path),
            removed => removed,
        };
        on_blocking_thread(path, remove).await.or_else(|error| ignore_kind(error, io::ErrorKind::NotFound))
    }

    async fn is_mounted(&self, path: &Path) -> bool {
        let path = path.to_owned();
        spawn_blocking(move || mount_check::is_mounted(&path)).await.unwrap_or(true)
    }

    async fn examine(&self, path: &Path) -> MountCheck {
        let path = path.to_owned();
        spawn_blocking(move || mount_check::examine(&path)).await.unwrap_or(MountCheck::Unknown)
    }

    async fn try_disk(&self) -> io::Result<()> {
        /// About what starting a task writes.
        const BYTES: usize = 32 << 10;
        let write = |path: &Path| {
            let written = File::create(path).and_then(|mut file| {
                file.write_all(&[1; BYTES])?;
                file.sync_data()
            });
            let removed = fs::remove_file(path);
            written.and(removed)
        };
        on_blocking_thread(&self.journal_path.with_file_name("disk-check"), write).await
    }

    async fn set_owner(&self, path: &Path, user: u32, group: Option<u32>) -> io::Result<()> {
        let change = move |path: &Path| {
            let now = path.metadata()?;
            // Storage that squashes root refuses a chown even if the owner would stay the same.
            if now.uid() == user && group.is_none_or(|group| now.gid() == group) {
                return Ok(());
            }
            std::os::unix::fs::chown(path, Some(user), group)
        };
        on_blocking_thread(path, change).await
    }

    async fn check(&self, address: SocketAddr, http_path: Option<&str>) -> Result<(), String> {
        let stream = TcpStream::connect(address).await.map_err(|error| format!("{address}: {error}"))?;
        let Some(path) = http_path else { return Ok(()) };
        match get(stream, address, path).await {
            Ok(status) if status.is_success() || status.is_redirection() => Ok(()),
            Ok(status) => Err(format!("GET {path} answered {status}")),
            Err(error) => Err(format!("GET {path}: {error}")),
        }
    }

    async fn serve_names(&self, resolver: Resolver) {
        if let Some(server) = &self.names {
            server.serve(resolver).await;
        }
    }

    async fn container_dns(&self, namespace: &str, host_network: bool) -> Dns {
        match &self.names {
            Some(server) => server.for_container(namespace, host_network).await,
            None => Dns::default(),
        }
    }
}

fn read_if_there(path: &Path) -> io::Result<Vec<u8>> {
    fs::read(path).or_else(|error| ignore_kind(error, io::ErrorKind::NotFound).map(|()| Vec::new()))
}

fn ignore_kind(error: io::Error, kind: io::ErrorKind) -> io::Result<()> {
    if error.kind() == kind { Ok(()) } else { Err(error) }
}

async fn get(stream: TcpStream, address: SocketAddr, path: &str) -> anyhow::Result<http::StatusCode> {
    let request = http::Request::get(path).header("host", address.to_string()).header("connection", "close");
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let mut response = std::pin::pin!(sender.send_request(request.body(Empty::<Bytes>::new())?));
    let response = tokio::select! {
        response = &mut response => response,
        _ = connection => response.await,
    };
    Ok(response?.status())
}

/// Tasks that run as other users must be able to pass through these folders, but need not list them.
const FOLDER_MODE: u32 = 0o711;

pub fn make_folder(path: &Path) -> io::Result<()> {
    std::fs::DirBuilder::new().recursive(true).mode(FOLDER_MODE).create(path)
}
