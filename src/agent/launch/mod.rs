//! Turns an ordered task into all that the runtime needs to start it. Pure.

mod registry;
mod secrets;

pub(super) mod worker;

use std::collections::BTreeMap;
use std::path::PathBuf;

pub(super) use self::secrets::LaunchSecrets;
use super::context::Config;
use super::decide::{NodeState, TaskRef};
use super::layout::{SOCKET_NAME, task_id};
use crate::api::{
    self, AllocationId, AllocationOrder, AttachmentId, Labels, Name, Sensitive, Strings, Task, variables,
};
use crate::workload::{self, Error, Launch, Result};

/// How much of a job's name goes into the names of its containers.
const MAX_TITLE_JOB: usize = 63;

pub(super) struct Blueprint<'a> {
    config: &'a Config,
    labels: &'a Labels,
    uid: AllocationId,
    pub order: &'a AllocationOrder,
    pub task: &'a Task,
}

impl<'a> Blueprint<'a> {
    pub fn of(config: &'a Config, node: &'a NodeState, task: TaskRef) -> Option<Self> {
        let order = node.order(task.allocation)?;
        Some(Self {
            config,
            labels: node.labels(),
            uid: task.allocation,
            order,
            task: order.spec.tasks.get(task.index)?,
        })
    }

    pub fn for_pull(&self) -> Result<Launch> {
        Ok(Launch { image: self.image()?, ..Launch::new(task_id(self.uid, &self.task.name)) })
    }

    pub fn for_start(&self, attachments: &BTreeMap<Name, AttachmentId>) -> Result<Launch> {
        let task = self.task;
        let layout = &self.config.layout;
        let env = variables::resolve(self.fixed_variables()?, &task.env).map_err(Error::Failed)?;
        let expand = |words: &[String]| variables::expand_all(words, &env).map_err(Error::Failed);
        Ok(Launch {
            command: expand(&task.command)?,
            args: expand(&task.args)?,
            user: task.user.clone(),
            working_dir: task.working_dir.clone().map(PathBuf::from),
            ulimits: task
                .ulimits
                .iter()
                .map(|(name, limit)| workload::Ulimit { name: name.clone(), soft: limit.soft, hard: limit.hard })
                .collect(),
            limits: workload::Limits {
                cpu_millis: task.resources.cpu.map(|cpu| cpu.0.into()),
                memory_bytes: task.resources.memory.map(api::Size::bytes),
            },
            mounts: task.mounts.iter().map(|mount| self.mount(mount, attachments)).collect::<Result<_>>()?,
            files: task.files.iter().map(|file| self.file(file)).collect::<Result<_>>()?,
            plugin: plugin_for(task, self.order.spec.plugin()).map(|plugin| workload::PluginPaths {
                socket_dir: layout.socket_folder(self.uid),
                staging_tree: plugin.r#type.serves_node().then(|| layout.plugin_tree(&plugin.name)),
            }),
            host_mounts: task.host_mounts.iter().map(host_mount).collect(),
            tmpfs: task.tmpfs.iter().map(|path| workload::Tmpfs { target: path.into(), size_bytes: None }).collect(),
            address: self.config.address,
            stop_signal: task.stop_signal.clone(),
            stop_timeout: Some(task.stop_timeout().0),
            runs_to_end: task.init || self.order.spec.r#type == api::JobType::Batch,
            container: self.container(),
            env,
            ..self.for_pull()?
        })
    }

    fn image(&self) -> Result<Option<workload::Image>> {
        let Some(reference) = self.task.image.clone() else { return Ok(None) };
        let secret = self.task.pull_secret.as_ref().and_then(|name| self.order.secrets.get_key_value(name));
        let credentials = secret.map(|(name, data)| {
            registry::credentials(data, &reference).map_err(|why| Error::Image(format!("secret/{name} {why}")))
        });
        let pull = match self.task.pull_policy {
            api::PullPolicy::IfAbsent => workload::PullPolicy::IfAbsent,
            api::PullPolicy::Always => workload::PullPolicy::Always,
            api::PullPolicy::Never => workload::PullPolicy::Never,
        };
        Ok(Some(workload::Image { credentials: credentials.transpose()?, reference, pull }))
    }

    fn secret(&self, name: &Name, key: &str) -> Result<&str> {
        let value = self.order.secrets.get(name).and_then(|data| data.get(key)).map(Sensitive::expose);
        value.ok_or_else(|| Error::Failed(format!("secret/{name} has no key {key:?}")))
    }

    /// The variables whose values are taken as they are: secrets, and those that Berth sets.
    fn fixed_variables(&self) -> Result<Strings> {
        let config = self.config;
        let key = &self.order.key;
        let spec = &self.order.spec;
        let mut variables = Strings::new();
        for source in &self.task.env_from {
            let data = self.order.secrets.get(&source.secret).into_iter().flatten();
            let named = data.map(|(key, value)| (format!("{}{key}", source.prefix), value.expose().to_owned()));
            variables.extend(named.filter(|(name, _)| !self.task.env.contains_key(name)));
        }
        for (name, source) in &self.task.secret_env {
            variables.insert(name.clone(), self.secret(&source.secret, &source.key)?.into());
        }
        variables.extend(self.labels.iter().map(|(name, value)| (variables::of_label(name), value.to_string())));
        let mut set = |name: &str, value: &dyn std::fmt::Display| variables.insert(name.into(), value.to_string());
        set("BERTH_NODE", &config.name);
        set("BERTH_NODE_IP", &config.address);
        set("BERTH_NAMESPACE", &key.namespace);
        set("BERTH_JOB", &spec.job);
        set("BERTH_ALLOC", &key.name);
        set("BERTH_INDEX", &spec.index);
        let socket = if self.task.image.is_some() {
            PathBuf::from(workload::CONTAINER_SOCKET_DIR).join(SOCKET_NAME)
        } else {
            set("BERTH_DATA_DIR", &config.layout.shared.display());
            config.layout.socket(self.uid)
        };
        if self.task.csi_plugin.is_some() {
            set("CSI_ENDPOINT", &format_args!("unix://{}", socket.display()));
        }
        Ok(variables)
    }

    fn mount(&self, mount: &api::Mount, attachments: &BTreeMap<Name, AttachmentId>) -> Result<workload::Mount> {
        let spec = &self.order.spec;
        let own = spec.volume_of(mount).map(|used| (&used.name, &used.plugin, self.uid, used.read_only));
        let volume = own.or(spec.borrowed().map(|borrowed| (&borrowed.volume, &borrowed.plugin, borrowed.from, false)));
        let missing = || Error::Failed(format!("the mount at {} has no volume", mount.path));
        let (name, plugin, published_for, read_only) = volume.ok_or_else(missing)?;
        Ok(workload::Mount {
            source: self.config.layout.target(plugin, *attachments.get(name).ok_or_else(missing)?, published_for),
            target: mount.path.clone().into(),
            read_only: mount.read_only || read_only,
            sub_path: mount.sub_path.clone().map(PathBuf::from),
        })
    }

    fn file(&self, file: &api::ConfigFile) -> Result<workload::ConfigFile> {
        let (content, default_mode) = match &file.secret {
            Some(name) => (self.secret(name, file.key.as_deref().unwrap_or_default())?, 0o600),
            None => (file.text.as_deref().unwrap_or_default(), 0o644),
        };
        let mode = file.mode.as_deref().map_or(Ok(default_mode), |mode| u32::from_str_radix(mode, 8));
        Ok(workload::ConfigFile {
            path: file.path.clone().into(),
            content: content.into(),
            mode: mode.map_err(|_| Error::Failed(format!("the mode of {} is not an octal number", file.path)))?,
            secret: file.secret.is_some(),
        })
    }

    fn container(&self) -> workload::ContainerOptions {
        let task = self.task;
        let key = &self.order.key;
        let spec = &self.order.spec;
        let host_network = task.network() == api::Network::Host;
        let port = |port: &api::Port| workload::Port {
            task: port.port,
            host: port.on_node().unwrap_or(port.port),
            address: port.host_ip,
            udp: port.protocol == api::Protocol::Udp,
        };
        let labels =
            [("namespace", &key.namespace), ("job", &spec.job), ("allocation", &key.name), ("task", &task.name)];
        // The kernel refuses a longer host name, so in that case the engine's default is used.
        let hostname = Some(format!("{}-{}", spec.job, spec.index)).filter(|name| !host_network && name.len() < 64);
        let job = spec.job.as_str();
        workload::ContainerOptions {
            host_network,
            ports: task.ports.iter().map(port).collect(),
            dns: workload::Dns::default(),
            hostname,
            title: Some(format!("{}_{job:.MAX_TITLE_JOB$}-{}_{}", key.namespace, spec.index, task.name)),
            labels: labels.iter().map(|(name, value)| (format!("{}/{name}", api::GROUP), value.to_string())).collect(),
            privileged: task.privileged,
            capabilities: task.capabilities.clone(),
            dropped_capabilities: task.drop_capabilities.clone(),
            read_only_root: task.read_only_root,
            sysctls: task.sysctls.clone(),
            host_pid: task.host_pid,
            host_ipc: task.host_ipc,
            devices: task.devices.iter().map(PathBuf::from).collect(),
            shm_bytes: task.shm_size.map(api::Size::bytes),
        }
    }
}

/// The plugin whose folders the task gets. Some drivers mount through a second container, which needs them too. A
/// privileged one could reach them anyway.
fn plugin_for<'a>(task: &'a Task, of_job: Option<&'a api::CsiPlugin>) -> Option<&'a api::CsiPlugin> {
    let has_own_mount = |path: &String| path == workload::CONTAINER_SOCKET_DIR;
    let is_helper = task.privileged && !task.targets().any(has_own_mount);
    task.csi_plugin.as_ref().or(of_job.filter(|_| is_helper))
}

fn host_mount(mount: &api::HostMount) -> workload::HostMount {
    workload::HostMount {
        source: mount.source.clone().into(),
        target: mount.path.as_ref().unwrap_or(&mount.source).into(),
        read_only: mount.read_only,
        propagation: match mount.propagation {
            api::Propagation::None => workload::Propagation::None,
            api::Propagation::HostToContainer => workload::Propagation::HostToTask,
            api::Propagation::Bidirectional => workload::Propagation::Bidirectional,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_privileged_helper_gets_the_folders_of_its_jobs_plugin() {
        let plugin = serde_json::from_str(r#"{"name": "disks", "type": "Node"}"#).unwrap();
        let helper = Task { privileged: true, ..Task::default() };
        assert!(plugin_for(&helper, Some(&plugin)).is_some());
        assert!(plugin_for(&helper, None).is_none());
        assert!(plugin_for(&Task::default(), Some(&plugin)).is_none());
        let with_own_folder = Task { tmpfs: vec![workload::CONTAINER_SOCKET_DIR.into()], ..helper };
        assert!(plugin_for(&with_own_folder, Some(&plugin)).is_none());
    }
}
