//! Task: one process or container of a job.

use super::{HostPort, Port, Ulimit};
use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Cpu, Name, Quiesce, Size, Span, Strings, is_default, shown_by_name, spelled_as_text};

/// A container if it has an `image`, otherwise a process on the host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Task {
    /// Unique within the job.
    pub name: Name,
    /// Runs to completion, in the order listed, before the other tasks start.
    #[serde(default, skip_serializing_if = "is_default")]
    pub init: bool,
    /// The container image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// When to pull the image. The default is `IfAbsent`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pull_policy: PullPolicy,
    /// A Secret with the keys `username` and `password`, or `.dockerconfigjson`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pull_secret: Option<Name>,
    /// The program and its first arguments. It replaces an image's entrypoint.
    #[serde(default, skip_serializing_if = "is_default")]
    pub command: Vec<String>,
    /// Further arguments. `$(NAME)` here, in `command` and in `env` is replaced where `NAME` is a variable of the task.
    #[serde(default, skip_serializing_if = "is_default")]
    pub args: Vec<String>,
    /// Environment variables.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: Strings,
    /// Environment variables whose values come from Secrets.
    #[serde(default, skip_serializing_if = "is_default")]
    pub secret_env: BTreeMap<String, SecretKey>,
    /// Secrets whose keys all become variables. `env` and `secretEnv` win over them, and a later one over an earlier.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env_from: Vec<EnvSource>,
    /// The folder in which the task starts. In a container it is absolute, and the default is the image's. For a process it
    /// may be relative to the task's own folder, which is the default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub working_dir: Option<String>,
    /// Limits such as `nofile: 65536`. A value is a number, `unlimited`, or `SOFT:HARD`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ulimits: BTreeMap<String, Ulimit>,
    /// `name`, `uid` or `uid:gid`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// Reserved when the task is placed, and enforced as its limits.
    #[serde(default, skip_serializing_if = "is_default")]
    pub resources: Resources,
    /// How long the task has between `stopSignal` and SIGKILL. The default is 30s.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop_timeout: Option<Span>,
    /// The default is the image's, else SIGTERM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop_signal: Option<String>,
    /// A command that is run inside the task before it gets `stopSignal`. Its time counts towards `stopTimeout`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pre_stop: Vec<String>,
    /// Published on the node's address.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ports: Vec<Port>,
    /// The task is ready only while this passes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub readiness: Option<Check>,
    /// The task is restarted when this fails.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub liveness: Option<Check>,
    /// Commands that run around each snapshot of the task's volumes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quiesce: Option<Quiesce>,
    /// Files written before the task starts.
    #[serde(default, skip_serializing_if = "is_default")]
    pub files: Vec<ConfigFile>,
    /// Volumes, and where they appear.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mounts: Vec<Mount>,
    /// Marks the task as a CSI plugin. One task of a job may have it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub csi_plugin: Option<CsiPlugin>,
    /// Containers only. The default is `Bridge`, or `Host` for a node plugin.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<Network>,
    /// Containers only: all capabilities and devices.
    #[serde(default, skip_serializing_if = "is_default")]
    pub privileged: bool,
    /// Containers only: Linux capabilities to add, such as `SYS_ADMIN`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub capabilities: Vec<String>,
    /// Containers only: Linux capabilities to take away, or `ALL`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub drop_capabilities: Vec<String>,
    /// Containers only: the image's file system cannot be written.
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only_root: bool,
    /// Containers only: settings of the container's own kernel namespaces, such as `net.core.somaxconn`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sysctls: Strings,
    /// Containers only: see the host's processes.
    #[serde(default, skip_serializing_if = "is_default", rename = "hostPID")]
    pub host_pid: bool,
    /// Containers only: share the host's IPC namespace.
    #[serde(default, skip_serializing_if = "is_default", rename = "hostIPC")]
    pub host_ipc: bool,
    /// Containers only: paths of the host.
    #[serde(default, skip_serializing_if = "is_default")]
    pub host_mounts: Vec<HostMount>,
    /// Containers only: devices of the host, such as `/dev/fuse`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub devices: Vec<String>,
    /// Containers only: paths that get an empty file system in memory.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tmpfs: Vec<String>,
    /// Containers only: the size of `/dev/shm`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shm_size: Option<Size>,
}

impl Task {
    pub fn driver(&self) -> Driver {
        if self.image.is_some() { Driver::Container } else { Driver::Process }
    }

    pub fn stop_timeout(&self) -> Span {
        self.stop_timeout.unwrap_or(Span::seconds(30))
    }

    pub fn network(&self) -> Network {
        let is_node_plugin = self.csi_plugin.as_ref().is_some_and(|plugin| plugin.r#type.serves_node());
        match self.driver() {
            Driver::Process => Network::Host,
            Driver::Container => self.network.unwrap_or(if is_node_plugin { Network::Host } else { Network::Bridge }),
        }
    }

    /// The paths at which the task is given a volume, a file, a path of the host or a tmpfs.
    pub fn targets(&self) -> impl Iterator<Item = &String> {
        let of_host = self.host_mounts.iter().map(|mount| mount.path.as_ref().unwrap_or(&mount.source));
        let files = self.files.iter().map(|file| &file.path);
        self.mounts.iter().map(|mount| &mount.path).chain(files).chain(of_host).chain(&self.tmpfs)
    }

    /// The Secrets that the task reads. Only a worker can name one in another namespace.
    pub fn secrets(&self) -> impl Iterator<Item = &Name> {
        let in_env = self.secret_env.values().map(|source| &source.secret);
        let whole = self.env_from.iter().map(|source| &source.secret);
        in_env.chain(whole).chain(self.files.iter().filter_map(|file| file.secret.as_ref())).chain(&self.pull_secret)
    }

    /// The first field that it sets of those that need [`Feature::TaskOptions`](super::Feature::TaskOptions).
    pub fn later_option(&self) -> Option<&'static str> {
        let options = [
            ("envFrom", !self.env_from.is_empty()),
            ("workingDir", self.working_dir.is_some()),
            ("ulimits", !self.ulimits.is_empty()),
            ("preStop", !self.pre_stop.is_empty()),
            ("dropCapabilities", !self.drop_capabilities.is_empty()),
            ("readOnlyRoot", self.read_only_root),
            ("sysctls", !self.sysctls.is_empty()),
            ("hostIP", self.ports.iter().any(|port| port.host_ip.is_some())),
            ("hostPort: auto", self.ports.iter().any(|port| port.host_port == Some(HostPort::Auto))),
        ];
        options.into_iter().find_map(|(field, is_set)| is_set.then_some(field))
    }
}

/// The plugin that a job with these tasks runs.
pub fn plugin_of(tasks: &[Task]) -> Option<&CsiPlugin> {
    tasks.iter().find_map(|task| task.csi_plugin.as_ref())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Driver {
    Process,
    Container,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PullPolicy {
    #[default]
    #[serde(alias = "IfNotPresent")]
    IfAbsent,
    Always,
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Network {
    Bridge,
    Host,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SecretKey {
    /// A Secret in the job's namespace.
    pub secret: Name,
    /// A key of its `data`.
    pub key: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EnvSource {
    /// A Secret in the job's namespace.
    pub secret: Name,
    /// Put before each key.
    #[serde(default, skip_serializing_if = "is_default")]
    pub prefix: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Resources {
    /// Cores, such as `2` or `500m`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Cpu>,
    /// Such as `1Gi`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<Size>,
}

/// One of the task's ports by name, or a number.
#[derive(Clone, Debug, PartialEq)]
pub enum PortRef {
    Number(u16),
    Name(Name),
}

impl PortRef {
    /// The port on which the task listens.
    pub fn resolve(&self, ports: &[Port]) -> Option<u16> {
        match self {
            Self::Number(number) => Some(*number),
            Self::Name(name) => ports.iter().find(|port| port.name == *name).map(|port| port.port),
        }
    }
}

impl std::fmt::Display for PortRef {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Name(name) => f.write_str(name),
        }
    }
}

impl std::str::FromStr for PortRef {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(text.parse().map_or_else(|_| Self::Name(text.into()), Self::Number))
    }
}

spelled_as_text!(PortRef, "a port's name or number");

/// Exactly one of `tcp`, `http` and `command`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Check {
    /// Passes if this port accepts a connection.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tcp: Option<PortRef>,
    /// Passes if a GET is answered with a status from 200 to 399.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub http: Option<HttpCheck>,
    /// Passes if this command, run inside the task, exits with 0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub command: Vec<String>,
    /// The wait before the first check. The default is none for readiness, and 10s for liveness.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delay: Option<Span>,
    /// The time between checks. The default is 5s. A task that has not been ready yet is checked more often.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interval: Option<Span>,
    /// How long each check may take. The default is 3s.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Span>,
    /// How many checks in a row must fail before the task counts as failing. The default is 3.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failures: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct HttpCheck {
    /// A port's name or number.
    pub port: PortRef,
    /// The default is `/`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
}

/// Either `text`, or `secret` and `key`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ConfigFile {
    /// Relative to the task's working folder, or absolute in a container or under a root agent.
    pub path: String,
    /// The content.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    /// A Secret in the job's namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<Name>,
    /// A key of its `data`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// Permissions in octal, such as `0755`. The default is `0644`, or `0600` for a Secret. The file is owned by the
    /// task's `user`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<String>,
}

/// Either `volume` or `template`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Mount {
    /// A Volume in the job's namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volume: Option<Name>,
    /// One of the job's `volumeTemplates`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub template: Option<Name>,
    /// Relative to the task's working folder, or absolute in a container or under a root agent.
    pub path: String,
    /// Mount only this folder of the volume. It is made if it is missing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sub_path: Option<String>,
    /// The task cannot write to it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct HostMount {
    /// The path on the host.
    pub source: String,
    /// Where it appears. The default is the same path.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The task cannot write to it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
    /// Whether mounts that are later made beneath this path are shared with the host, and in which direction. The
    /// default is `None`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub propagation: Propagation,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Propagation {
    #[default]
    None,
    HostToContainer,
    Bidirectional,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct CsiPlugin {
    /// The Plugin's name, which Volumes refer to.
    pub name: Name,
    /// Which services the task offers. `Monolith` is both.
    pub r#type: PluginType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum PluginType {
    Controller,
    Node,
    Monolith,
}

impl PluginType {
    pub fn serves_controller(self) -> bool {
        self != Self::Node
    }

    pub fn serves_node(self) -> bool {
        self != Self::Controller
    }
}

shown_by_name!(Driver, PluginType);
