//! A task with every reference resolved: all that a driver needs to start it.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use secrecy::SecretString;
use serde::{Deserialize, Serialize};

/// Where a plugin in a container finds [`PluginPaths::socket_dir`].
pub const CONTAINER_SOCKET_DIR: &str = "/csi";

/// A process's `PATH`, and that of a container whose image sets none.
pub(super) const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Names one task of one allocation. Safe as a file name and as part of a container's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId(String);

impl TaskId {
    pub fn new(allocation_uid: &str, task: &str) -> Self {
        Self(format!("{}.{}", escape(allocation_uid), escape(task)))
    }

    /// Reads back what [`as_str`](Self::as_str) gave.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let is_escaped = |part: &str| !part.is_empty() && part.bytes().all(|byte| is_plain(byte) || byte == b'_');
        text.split_once('.').filter(|(uid, task)| is_escaped(uid) && is_escaped(task)).map(|_| Self(text.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn belongs_to(&self, allocation_uid: &str) -> bool {
        self.0.split_once('.').is_some_and(|(uid, _)| uid == escape(allocation_uid))
    }
}

fn is_plain(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'-'
}

fn escape(text: &str) -> String {
    if text.is_empty() {
        return "_".into();
    }
    text.bytes()
        .map(|byte| if is_plain(byte) { char::from(byte).to_string() } else { format!("_{byte:02x}") })
        .collect()
}

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Not `Debug`: the environment, arguments and files may hold secrets. Fill it in over [`Launch::new`].
#[derive(Clone)]
pub struct Launch {
    pub id: TaskId,
    /// With an image the task is a container; without, a process.
    pub image: Option<Image>,
    /// Replaces the image's entrypoint and its default arguments. `$(NAME)` is already expanded, here and below.
    pub command: Vec<String>,
    pub args: Vec<String>,
    /// A process gets these, `BERTH_RUN`, and defaults for `PATH` and `HOME`; nothing of the agent's own.
    pub env: BTreeMap<String, String>,
    /// `user` or `user:group`, each a name or a number.
    pub user: Option<String>,
    /// For a process, a relative one starts from its working folder.
    pub working_dir: Option<PathBuf>,
    pub ulimits: Vec<Ulimit>,
    pub limits: Limits,
    pub mounts: Vec<Mount>,
    pub files: Vec<ConfigFile>,
    pub plugin: Option<PluginPaths>,
    pub host_mounts: Vec<HostMount>,
    pub tmpfs: Vec<Tmpfs>,
    /// The node's address, on which ports are published.
    pub address: IpAddr,
    /// `SIGINT` or `INT`. The default is the image's, else SIGTERM.
    pub stop_signal: Option<String>,
    /// How long the task gets when its engine stops it, as at the engine's own restart.
    pub stop_timeout: Option<Duration>,
    /// It is a Batch or init task, for which the exit code 0 says that its work is done.
    pub runs_to_end: bool,
    /// A process uses only the ports, to check that they are free. It has the host's network,
    /// devices and namespaces anyway.
    pub container: ContainerOptions,
}

impl Launch {
    pub fn new(id: TaskId) -> Self {
        Self {
            id,
            image: None,
            command: Vec::new(),
            args: Vec::new(),
            env: BTreeMap::new(),
            user: None,
            working_dir: None,
            ulimits: Vec::new(),
            limits: Limits::default(),
            mounts: Vec::new(),
            files: Vec::new(),
            plugin: None,
            host_mounts: Vec::new(),
            tmpfs: Vec::new(),
            address: std::net::Ipv4Addr::LOCALHOST.into(),
            stop_signal: None,
            stop_timeout: None,
            runs_to_end: false,
            container: ContainerOptions::default(),
        }
    }

    /// The task's own `PATH`, with `usual` in place of `$(PATH)`.
    pub(super) fn path(&self, usual: Option<&str>) -> Option<String> {
        Some(self.env.get("PATH")?.replace("$(PATH)", usual.unwrap_or(DEFAULT_PATH)))
    }
}

#[derive(Clone, Debug)]
pub struct Image {
    pub reference: String,
    pub pull: PullPolicy,
    pub credentials: Option<Credentials>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PullPolicy {
    Always,
    #[default]
    IfAbsent,
    Never,
}

/// For the registry that the image's reference names.
#[derive(Clone, Debug)]
pub struct Credentials {
    pub username: String,
    pub password: SecretString,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub cpu_millis: Option<u64>,
    pub memory_bytes: Option<u64>,
}

/// An absent bound means no limit.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ulimit {
    pub name: String,
    pub soft: Option<u64>,
    pub hard: Option<u64>,
}

/// A published volume.
#[derive(Clone, Debug)]
pub struct Mount {
    /// The CSI target path: a folder, a device file in Block mode, or a symlink to either. It must exist.
    pub source: PathBuf,
    /// A relative path appears in the task's working folder. For a process, an absolute one needs root.
    pub target: PathBuf,
    /// For a process this needs root, unless the source is mounted read-only already.
    pub read_only: bool,
    /// A path inside the volume, made as a folder if it is missing. It cannot lead out of the volume.
    pub sub_path: Option<PathBuf>,
}

#[derive(Clone)]
pub struct ConfigFile {
    /// Relative or absolute, as in [`Mount::target`].
    pub path: PathBuf,
    pub content: Vec<u8>,
    pub mode: u32,
    /// A secret file is deleted when the run ends.
    pub secret: bool,
}

/// Marks the task as a CSI plugin, or as a plugin's helper. As a process it stays in the agent's mount namespace, where
/// its mounts must land. The caller sets `CSI_ENDPOINT`.
#[derive(Clone, Debug)]
pub struct PluginPaths {
    /// Made if missing, and handed to the task's user.
    pub socket_dir: PathBuf,
    /// For a node plugin, the folder that holds its staging and target paths. A container sees it at the same path,
    /// with shared propagation, and gets the host's `/dev`, the use of its disks, and `CAP_SYS_ADMIN`.
    pub staging_tree: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub struct HostMount {
    pub source: PathBuf,
    pub target: PathBuf,
    pub read_only: bool,
    pub propagation: Propagation,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Propagation {
    #[default]
    None,
    HostToTask,
    Bidirectional,
}

#[derive(Clone, Debug)]
pub struct Tmpfs {
    pub target: PathBuf,
    pub size_bytes: Option<u64>,
}

#[derive(Clone, Debug, Default)]
pub struct ContainerOptions {
    pub host_network: bool,
    /// Published on [`Launch::address`], unless the container is on the host's network.
    pub ports: Vec<Port>,
    pub dns: Dns,
    pub hostname: Option<String>,
    /// What the container's name begins with, for people who list the engine's containers.
    pub title: Option<String>,
    /// Shown by the engine's own tools.
    pub labels: BTreeMap<String, String>,
    pub privileged: bool,
    /// Added to the engine's default set.
    pub capabilities: Vec<String>,
    pub dropped_capabilities: Vec<String>,
    pub read_only_root: bool,
    pub sysctls: BTreeMap<String, String>,
    pub host_pid: bool,
    pub host_ipc: bool,
    /// Host devices, each shown at its own path.
    pub devices: Vec<PathBuf>,
    pub shm_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    pub task: u16,
    pub host: u16,
    /// Where it is published, if not on [`Launch::address`].
    pub address: Option<IpAddr>,
    pub udp: bool,
}

/// Empty lists leave the engine's defaults.
#[derive(Clone, Debug, Default)]
pub struct Dns {
    pub servers: Vec<IpAddr>,
    pub search: Vec<String>,
}
