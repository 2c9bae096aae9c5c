//! Turns a launch into the engine's request to create a container. It does no I/O.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use bollard::models::{
    ContainerCreateBody, DeviceMapping, HealthConfig, HostConfig, HostConfigLogConfig, Mount, MountBindOptions,
    MountBindOptionsPropagationEnum as Spread, MountType, PortBinding, PortMap,
};

use super::engine::Brand;
use crate::workload::folder::{LOG_SEGMENT_BYTES, LOG_SEGMENTS};
use crate::workload::{CPU_PERIOD_MICROS, Launch, Propagation, cpu_quota_micros};

/// Carries the name that all of one task's containers begin with.
pub const TASK_LABEL: &str = "berth.dev/runs-of";
/// Carries the task's full id, by which its containers are found if its record is lost.
pub const ID_LABEL: &str = "berth.dev/task-id";

/// Carries the signal with which Berth stops the container, where the engine is given another.
pub const SIGNAL_LABEL: &str = "berth.dev/stop-signal";

/// What a node plugin may open: disks, and the devices that control FUSE, the device mapper and loop devices.
const NODE_PLUGIN_DEVICES: [&str; 4] = ["b *:* rwm", "c 10:229 rwm", "c 10:236 rwm", "c 10:237 rwm"];

/// A host path that is ready to be mounted.
pub struct Bind {
    pub source: PathBuf,
    pub target: PathBuf,
    pub read_only: bool,
    pub propagation: Propagation,
    /// The major and minor numbers, if it is a block device that the container may open.
    pub device: Option<(u32, u32)>,
    /// Berth provides it for containers, so it may be given their SELinux label. A path of the host never is.
    pub may_relabel: bool,
}

/// What a container is made from, beside its launch.
pub struct Setting<'a> {
    pub brand: Brand,
    /// The value of [`TASK_LABEL`].
    pub name: &'a str,
    /// The value of [`ID_LABEL`].
    pub full_id: &'a str,
    pub image: &'a str,
    /// The stop signal that the image names.
    pub image_signal: Option<&'a str>,
    /// The `PATH` that the image sets.
    pub image_path: Option<&'a str>,
    /// Relative paths in the task start from here.
    pub working_dir: &'a Path,
    pub binds: &'a [Bind],
}

pub fn build(launch: &Launch, setting: &Setting) -> ContainerCreateBody {
    let options = &launch.container;
    let own_labels = [(TASK_LABEL.into(), setting.name.into()), (ID_LABEL.into(), setting.full_id.into())];
    let mut labels: HashMap<_, _> = options.labels.clone().into_iter().chain(own_labels).collect();
    let mut stop_signal = launch.stop_signal.clone();
    // Podman keeps no trace of a `podman stop`, so a task that answered one with the code 0 would seem to be done.
    if setting.brand == Brand::Podman && launch.runs_to_end {
        let own = stop_signal.replace("SIGKILL".into()).or(setting.image_signal.map(Into::into));
        labels.insert(SIGNAL_LABEL.into(), own.unwrap_or_else(|| "SIGTERM".into()));
    }
    let mut env = launch.env.clone();
    env.extend(launch.path(setting.image_path).map(|path| ("PATH".into(), path)));
    let host_config = host_config(launch, setting);
    ContainerCreateBody {
        image: Some(setting.image.into()),
        entrypoint: unless_empty(launch.command.clone()),
        cmd: unless_empty(launch.args.clone()),
        env: Some(env.iter().map(|(name, value)| format!("{name}={value}")).collect()),
        working_dir: launch.working_dir.as_deref().map(text),
        user: launch.user.clone(),
        hostname: options.hostname.clone(),
        labels: Some(labels),
        stop_signal,
        stop_timeout: launch
            .stop_timeout
            .map(|timeout| signed(timeout.as_secs() + u64::from(timeout.subsec_nanos() > 0))),
        exposed_ports: host_config.port_bindings.as_ref().map(|ports| ports.keys().cloned().collect()),
        // The task's own checks take the place of the image's.
        healthcheck: Some(HealthConfig { test: Some(vec!["NONE".into()]), ..HealthConfig::default() }),
        host_config: Some(host_config),
        ..ContainerCreateBody::default()
    }
}

fn host_config(launch: &Launch, setting: &Setting) -> HostConfig {
    let Setting { working_dir, binds, .. } = *setting;
    let options = &launch.container;
    let host_if = |shared: bool| shared.then(|| "host".to_string());
    let is_node_plugin = launch.plugin.as_ref().is_some_and(|plugin| plugin.staging_tree.is_some());
    let for_node_plugin =
        |grants: &[&str]| grants.iter().filter(|_| is_node_plugin).map(ToString::to_string).collect::<Vec<_>>();
    let device = |path: &PathBuf| DeviceMapping {
        path_on_host: Some(text(path)),
        path_in_container: Some(text(path)),
        cgroup_permissions: Some("rwm".into()),
    };
    let access = |bind: &Bind| if bind.read_only { "r" } else { "rw" };
    let device_rule = |bind: &Bind| bind.device.map(|(major, minor)| format!("b {major}:{minor} {}", access(bind)));
    // Podman 4 drops device rules, but makes one for each device that it is given.
    let device_for_rule = |bind: &Bind| {
        let (major, minor) = bind.device.filter(|_| setting.brand == Brand::Podman)?;
        Some(DeviceMapping {
            path_on_host: Some(text(&bind.source)),
            path_in_container: Some(format!("/dev/berth-{major}-{minor}")),
            cgroup_permissions: Some(access(bind).into()),
        })
    };
    let tmpfs = launch.tmpfs.iter().map(|tmpfs| {
        let size = tmpfs.size_bytes.map(|size| format!(",size={size}")).unwrap_or_default();
        (text(&working_dir.join(&tmpfs.target)), format!("exec,mode=1777{size}"))
    });
    let rotation = match setting.brand {
        Brand::Docker => vec![("max-size", LOG_SEGMENT_BYTES), ("max-file", LOG_SEGMENTS)],
        // Podman keeps one file, and empties it when it is full.
        Brand::Podman => vec![("max-size", LOG_SEGMENT_BYTES * LOG_SEGMENTS)],
    };
    let rotation = rotation.into_iter().map(|(name, value)| (name.to_string(), value.to_string()));
    HostConfig {
        memory: launch.limits.memory_bytes.map(signed),
        memory_swap: launch.limits.memory_bytes.map(signed),
        cpu_period: launch.limits.cpu_millis.map(|_| signed(CPU_PERIOD_MICROS)),
        cpu_quota: launch.limits.cpu_millis.map(cpu_quota_micros).map(signed),
        mounts: Some(binds.iter().map(|bind| mount(bind, working_dir)).collect()),
        tmpfs: Some(tmpfs.collect()),
        shm_size: options.shm_bytes.map(signed),
        devices: Some(options.devices.iter().map(device).chain(binds.iter().filter_map(device_for_rule)).collect()),
        device_cgroup_rules: unless_empty(
            binds.iter().filter_map(device_rule).chain(for_node_plugin(&NODE_PLUGIN_DEVICES)).collect(),
        ),
        network_mode: Some(if options.host_network { "host" } else { "bridge" }.into()),
        port_bindings: (!options.host_network).then(|| ports(launch)),
        dns: unless_empty(options.dns.servers.iter().map(ToString::to_string).collect()),
        dns_search: unless_empty(options.dns.search.clone()),
        // musl tries the search domains only for a name with fewer dots than this, and `db-0.db` has one.
        dns_options: (!options.dns.search.is_empty()).then(|| vec!["ndots:2".into()]),
        privileged: Some(options.privileged),
        cap_add: unless_empty([options.capabilities.clone(), for_node_plugin(&["SYS_ADMIN"])].concat()),
        cap_drop: unless_empty(options.dropped_capabilities.clone()),
        readonly_rootfs: Some(options.read_only_root),
        sysctls: Some(options.sysctls.clone().into_iter().collect()),
        ulimits: (!launch.ulimits.is_empty()).then(|| launch.ulimits.iter().map(ulimit).collect()),
        // The engine's default AppArmor and SELinux policies forbid mounting, whatever the capabilities.
        security_opt: unless_empty(for_node_plugin(&["apparmor=unconfined", "label=disable"])),
        pid_mode: host_if(options.host_pid),
        ipc_mode: host_if(options.host_ipc),
        log_config: Some(HostConfigLogConfig { typ: Some("json-file".into()), config: Some(rotation.collect()) }),
        ..HostConfig::default()
    }
}

fn mount(bind: &Bind, working_dir: &Path) -> Mount {
    let propagation = match bind.propagation {
        // The engine's default is private, except for a source that holds the engine's own data,
        // which must not be private.
        Propagation::None => None,
        Propagation::HostToTask => Some(Spread::RSLAVE),
        Propagation::Bidirectional => Some(Spread::RSHARED),
    };
    Mount {
        typ: Some(MountType::BIND),
        source: Some(text(&bind.source)),
        target: Some(text(&working_dir.join(&bind.target))),
        read_only: Some(bind.read_only),
        bind_options: Some(MountBindOptions { propagation, ..MountBindOptions::default() }),
        ..Mount::default()
    }
}

fn ulimit(limit: &crate::workload::Ulimit) -> bollard::models::ResourcesUlimits {
    let [soft, hard] = [limit.soft, limit.hard].map(|bound| Some(bound.map_or(-1, signed)));
    bollard::models::ResourcesUlimits { name: Some(limit.name.clone()), soft, hard }
}

fn ports(launch: &Launch) -> PortMap {
    let mut ports: PortMap = HashMap::new();
    for port in &launch.container.ports {
        let binding = PortBinding {
            host_ip: Some(port.address.unwrap_or(launch.address).to_string()),
            host_port: Some(port.host.to_string()),
        };
        let key = format!("{}/{}", port.task, if port.udp { "udp" } else { "tcp" });
        ports.entry(key).or_default().get_or_insert_default().push(binding);
    }
    ports
}

fn unless_empty(list: Vec<String>) -> Option<Vec<String>> {
    (!list.is_empty()).then_some(list)
}

fn signed(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workload::{PluginPaths, TaskId};

    fn built(launch: &Launch, brand: Brand) -> ContainerCreateBody {
        build(
            launch,
            &Setting {
                brand,
                name: "n",
                full_id: "i",
                image: "m",
                image_signal: None,
                image_path: None,
                working_dir: "/".as_ref(),
                binds: &[],
            },
        )
    }

    #[test]
    fn each_engine_gets_the_stop_timeout_and_the_whole_allowance_for_logs() {
        let mut launch = Launch::new(TaskId::new("a", "b"));
        launch.stop_timeout = Some(std::time::Duration::from_millis(90_500));
        for brand in [Brand::Docker, Brand::Podman] {
            let body = built(&launch, brand);
            assert_eq!(body.stop_timeout, Some(91));
            let log = body.host_config.unwrap().log_config.unwrap().config.unwrap();
            assert_eq!(log.contains_key("max-file"), brand == Brand::Docker);
            let bytes: u64 = log.values().map(|number| number.parse::<u64>().unwrap()).product();
            assert_eq!(bytes, LOG_SEGMENT_BYTES * LOG_SEGMENTS);
        }
    }

    #[test]
    fn only_a_node_plugin_may_mount_unasked_and_nothing_is_privileged_unasked() {
        let grants = |launch: &Launch| {
            let config = built(launch, Brand::Docker).host_config.unwrap();
            (config.privileged, config.cap_add, config.security_opt.is_some(), config.device_cgroup_rules.is_some())
        };
        let mut launch = Launch::new(TaskId::new("a", "b"));
        launch.plugin = Some(PluginPaths { socket_dir: "/s".into(), staging_tree: None });
        assert_eq!(grants(&launch), (Some(false), None, false, false));
        launch.plugin = Some(PluginPaths { socket_dir: "/s".into(), staging_tree: Some("/v".into()) });
        assert_eq!(grants(&launch), (Some(false), Some(vec!["SYS_ADMIN".into()]), true, true));
        launch.container.privileged = true;
        assert_eq!(grants(&launch).0, Some(true));
    }
}
