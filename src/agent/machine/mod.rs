//! The agent on a real machine: its data folder, and the real adapter behind each of its [`Parts`].

mod consumption;
mod dns;
mod facts;
mod fencing;
mod local_host;
mod lost_journal;
mod mount_check;
mod own_program;
mod watchdog;

use std::fs::{self, File, TryLockError};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};

use self::local_host::make_folder;
use super::context::{Config, Parts};
use super::decide::NodeState;
use super::host::Host;
use super::journal;
use super::layout::Layout;
use crate::api::{Labels, Name, Resources, Sensitive, short_digest};
use crate::cache::Clock;
use crate::{credentials, csi, link, workload};

const KEY_BYTES: usize = 32;

pub struct Setup {
    pub name: Name,
    pub data_dir: PathBuf,
    /// The default is `shared` in the data folder.
    pub shared_dir: Option<PathBuf>,
    pub servers: Vec<String>,
    pub token_file: PathBuf,
    /// The default is this machine's address on the way to the controllers.
    pub address: Option<IpAddr>,
    /// Any resource that is not given here is measured on the machine.
    pub capacity: Resources,
    pub labels: Labels,
    /// The name server's address. Without one no names are served, not even to containers.
    pub dns: Option<SocketAddr>,
    /// The default is the machine's own resolvers.
    pub dns_upstreams: Vec<SocketAddr>,
}

/// Takes the data folder, which stays locked for as long as the parts exist.
pub async fn open(setup: Setup) -> anyhow::Result<(Config, Parts)> {
    let data_dir = real_folder(&setup.data_dir)?;
    let lock = lock(&data_dir)?;
    let key = identity(&data_dir, &setup.name).await?;
    let dialer = link::TlsDialer::new(&setup.servers, setup.token_file, &data_dir)?;
    let mut layout = Layout {
        volumes: real_folder(&data_dir.join("volumes"))?,
        sockets: data_dir.join("sockets"),
        shared: real_folder(&setup.shared_dir.unwrap_or_else(|| data_dir.join("shared")))?,
    };
    if !layout.sockets_fit() {
        layout.sockets = short_folder(&data_dir, &key)?;
    }
    let runtime = Arc::new(workload::HostRuntime::open(data_dir.join("tasks"), &layout.volumes)?);
    let names = setup.dns.map(|address| dns::Server::new(address, setup.dns_upstreams, runtime.clone()));
    let host = local_host::LocalHost::new(&data_dir, lock, layout.sockets.clone(), names)?;
    // The agent's loop would refuse a bad journal too, but only after start-up had been reported as successful.
    let in_folder = || format!("in {}", data_dir.display());
    let stored = host.read_journal().await.map_err(journal::JournalError::from).with_context(in_folder)?;
    let entries = journal::parse(&stored, &host.boot_id()).with_context(in_folder)?;
    if entries.is_empty() {
        lost_journal::refuse_if_volumes_are_in_use(&layout.volumes, &*runtime).await.with_context(in_folder)?;
    }
    let place = facts::place(&data_dir).context("cannot read the machine's firmware id, or the data folder's age")?;
    let node = NodeState::from_journal(entries, &host.boot_id());
    if !node.is_from_elsewhere(&place) {
        refuse_if_renamed(&node, &layout.volumes)?;
    }

    let address = match setup.address {
        Some(address) => address,
        None => facts::address_towards(&setup.servers, &data_dir.join("address")).await,
    };
    let capacity = facts::capacity(setup.capacity);
    let config = Config { name: setup.name, key, place, address, capacity, labels: setup.labels, layout };
    let connector = Arc::new(csi::UnixConnector);
    let dialer = Arc::new(dialer);
    let host = Arc::new(host);
    let fencing = Arc::new(fencing::LocalFencing::default());
    Ok((config, Parts { runtime, connector, dialer, host, fencing, clock: Clock::system() }))
}

/// A plugin undoes a mount only at the path that it was given.
fn refuse_if_renamed(node: &NodeState, volumes: &Path) -> anyhow::Result<()> {
    match node.folder_of_mounts() {
        Some(old) if Path::new(old) != volumes => bail!(
            "the data folder has been renamed while volumes were mounted under {old}; give it its old name again, \
             start the agent, and drain the node before you rename it"
        ),
        _ => Ok(()),
    }
}

/// Makes the folder and resolves its symlinks. Plugins are sent paths as text, and compare them with the mount table.
fn real_folder(path: &Path) -> anyhow::Result<PathBuf> {
    let real = make_folder(path).and_then(|()| path.canonicalize());
    let real = real.with_context(|| format!("cannot use the folder {}", path.display()))?;
    ensure!(real.to_str().is_some(), "the path {} is not UTF-8; choose another folder", real.display());
    Ok(real)
}

fn lock(data_dir: &Path) -> anyhow::Result<File> {
    let failed = || format!("cannot lock the data folder {}", data_dir.display());
    let file =
        File::options().create(true).append(true).mode(0o600).open(data_dir.join("agent.lock")).with_context(failed)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            bail!(
                "the data folder {} is in use by another agent; stop it, or give another --data-dir",
                data_dir.display()
            )
        }
        locked => locked.map(|()| file).with_context(failed),
    }
}

/// The file holds the node's name and its key, and is made on the first start.
async fn identity(data_dir: &Path, name: &Name) -> anyhow::Result<Sensitive> {
    let path = data_dir.join("identity");
    let text = match fs::read_to_string(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let key = hex::encode(credentials::random::<KEY_BYTES>()?);
            let text = format!("{name} {key}\n");
            credentials::write_private(&path, text.clone()).await.map(|()| text)
        }
        read => read,
    };
    let text = text.with_context(|| format!("cannot use {}", path.display()))?;
    let is_whole = |key: &str| key.len() == 2 * KEY_BYTES && key.bytes().all(|digit| digit.is_ascii_hexdigit());
    let Some((owner, key)) = text.trim().split_once(' ').filter(|(_, key)| is_whole(key)) else {
        bail!(
            "{} is damaged; put back a copy of it, or else remove it, restart the machine so that no task is left, \
             and fence node {name} so that it can join afresh",
            path.display()
        )
    };
    // Under another name, the node's tasks would be taken for orphans while the leader still counts on them.
    ensure!(
        owner == name,
        "the data folder {} belongs to node {owner}; give --name {owner}, or another --data-dir",
        data_dir.display()
    );
    Ok(Sensitive::new(key))
}

/// Makes a folder for sockets when the data folder's path is too long. Its name is the same at
/// every start, and hard to guess.
fn short_folder(data_dir: &Path, key: &Sensitive) -> anyhow::Result<PathBuf> {
    let user = rustix::process::geteuid();
    let parent = Path::new(if user.is_root() { "/run" } else { "/tmp" });
    let path = parent.join(format!("berth-{}", short_digest(&(data_dir, key), 16)));
    let found = make_folder(&path).and_then(|()| path.symlink_metadata());
    let found = found.with_context(|| format!("cannot make {} for the plugins' sockets", path.display()))?;
    ensure!(found.is_dir() && found.uid() == user.as_raw(), "{} belongs to someone else; remove it", path.display());
    Ok(path)
}
