//! One task's rules.

use crate::api::{HostPort, Ulimit};
use std::collections::BTreeSet;
use std::fmt;
use std::fmt::Display;

use super::{Faults, Verdict, at_least, at_most, names, nearest, within};
use crate::api::{
    Check, ConfigFile, Cpu, Driver, JobSpec, Mount, Network, PortRef, PullPolicy, Quiesce, Resources, Size, Task,
    VolumeMode, limits,
};

const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM CHLD CONT TSTP TTIN TTOU \
                       URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
/// Below this, the kernel kills a task before it has started.
const LEAST_MEMORY: u64 = 6 << 20;

pub(super) fn check(faults: &mut Faults, at: &str, task: &Task, job: &JobSpec) {
    faults.check(format_args!("{at}.name"), names::dns_label(&task.name));
    faults.check_set(format_args!("{at}.user"), &task.user, user);
    faults.check_set(format_args!("{at}.stopSignal"), &task.stop_signal, signal);
    let Resources { cpu, memory } = task.resources;
    faults.unless(
        cpu != Some(Cpu(0)),
        format_args!("{at}.resources.cpu"),
        "must be above 0; leave it out for no limit",
    );
    faults.unless(
        memory.is_none_or(|memory| memory.bytes() >= LEAST_MEMORY),
        format_args!("{at}.resources.memory"),
        "must be at least 6Mi; a number without a unit counts bytes",
    );
    program(faults, at, task);
    environment(faults, at, task);
    ports(faults, at, task);
    for (field, check) in [("readiness", &task.readiness), ("liveness", &task.liveness)] {
        if let Some(check) = check {
            health_check(faults, &format!("{at}.{field}"), check, task);
        }
    }
    arguments(faults, format_args!("{at}.preStop"), &task.pre_stop);
    faults.check_set(format_args!("{at}.workingDir"), &task.working_dir, |path| match task.driver() {
        Driver::Container => names::absolute_path(path),
        Driver::Process => names::line(path, limits::PATH_BYTES),
    });
    for name in task.ulimits.keys().filter(|name| !Ulimit::NAMES.contains(&name.as_str())) {
        faults.add(format_args!("{at}.ulimits.{name}"), format_args!("is not one of {}", Ulimit::NAMES.join(", ")));
    }
    if let Some(hooks) = &task.quiesce {
        quiesce(faults, &format!("{at}.quiesce"), hooks, task);
    }
    for (index, file) in task.files.iter().enumerate() {
        config_file(faults, &format!("{at}.files[{index}]"), file);
    }
    for (index, mounted) in task.mounts.iter().enumerate() {
        mount(faults, &format!("{at}.mounts[{index}]"), mounted, job);
    }
    targets(faults, at, task);
    match task.driver() {
        Driver::Container => container(faults, at, task),
        Driver::Process => process(faults, at, task),
    }
}

fn quiesce(faults: &mut Faults, at: &str, hooks: &Quiesce, task: &Task) {
    faults.unless(!hooks.before.is_empty(), format_args!("{at}.before"), "needs a command");
    faults.unless(!task.init, at, "an init task has ended before any snapshot is paused for");
    faults.unless(!task.mounts.is_empty(), at, "runs around snapshots of the task's volumes, and it mounts none");
    arguments(faults, format_args!("{at}.before"), &hooks.before);
    arguments(faults, format_args!("{at}.after"), &hooks.after);
    faults.check(format_args!("{at}.timeout"), super::at_least(hooks.timeout(), 100));
}

fn program(faults: &mut Faults, at: &str, task: &Task) {
    match task.command.first() {
        None if task.image.is_none() => faults.add(format_args!("{at}.command"), "is required without an `image`"),
        Some(program) if program.is_empty() => faults.add(format_args!("{at}.command[0]"), "must not be empty"),
        _ => {}
    }
    arguments(faults, format_args!("{at}.command"), &task.command);
    arguments(faults, format_args!("{at}.args"), &task.args);
}

fn arguments(faults: &mut Faults, at: impl Display, arguments: &[String]) {
    for (index, argument) in arguments.iter().enumerate() {
        faults.check(format_args!("{at}[{index}]"), passable(argument));
    }
}

/// Whether the kernel passes `text` to a program.
fn passable(text: &str) -> Verdict {
    if text.contains('\0') { Err("must not contain a NUL".into()) } else { at_most(text.len(), 127 << 10, "bytes") }
}

fn environment(faults: &mut Faults, at: &str, task: &Task) {
    for (name, value) in &task.env {
        faults.check(format_args!("{at}.env.{name}"), variable(name).and(passable(value)));
    }
    for (index, source) in task.env_from.iter().enumerate() {
        faults.check(format_args!("{at}.envFrom[{index}].secret"), names::dns_name(&source.secret));
        if !source.prefix.is_empty() {
            faults.check(format_args!("{at}.envFrom[{index}].prefix"), variable(&source.prefix));
        }
    }
    for (name, source) in &task.secret_env {
        let at = format_args!("{at}.secretEnv.{name}");
        faults.check(at, variable(name));
        faults.unless(!task.env.contains_key(name), at, "is also set in `env`");
        faults.check(format_args!("{at}.secret"), names::dns_name(&source.secret));
        faults.check(format_args!("{at}.key"), names::secret_key(&source.key));
    }
}

fn variable(name: &str) -> Verdict {
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'=') {
        return Err(format!("{name:?} is not a variable's name; use printable ASCII without spaces or '='"));
    }
    Ok(())
}

fn user(user: &str) -> Verdict {
    let is_id = |part: &str| {
        if part.bytes().all(|byte| byte.is_ascii_digit()) {
            return part.parse::<u32>().is_ok_and(|id| id != u32::MAX);
        }
        !part.starts_with('-')
            && part.len() <= 64
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.$".contains(c))
    };
    if user.splitn(2, ':').all(is_id) { Ok(()) } else { Err(format!("{user:?} is not a name, a uid or uid:gid")) }
}

fn signal(signal: &str) -> Verdict {
    let name = signal.strip_prefix("SIG").unwrap_or(signal);
    if SIGNALS.split(' ').any(|known| known == name) {
        return Ok(());
    }
    Err(format!("{signal:?} is not a signal; write a name such as SIGTERM or SIGINT"))
}

fn ports(faults: &mut Faults, at: &str, task: &Task) {
    let mut seen = BTreeSet::new();
    for (index, port) in task.ports.iter().enumerate() {
        let at = format_args!("{at}.ports[{index}]");
        let name = &port.name;
        let is_bridged = task.network() == Network::Bridge;
        let is_auto = port.host_port == Some(HostPort::Auto);
        match port.port {
            0 if is_auto => {
                faults.unless(!name.is_empty(), at, "needs a `port`, or a `name` under which the task is told its port")
            }
            0 => faults.add(format_args!("{at}.port"), "is required, from 1 to 65535"),
            _ => faults.unless(
                !is_auto || is_bridged,
                format_args!("{at}.port"),
                "must be left out, since off the Bridge network the task listens on the port that `auto` gives it",
            ),
        }
        if let Some(HostPort::Fixed(host_port)) = port.host_port {
            faults.check(format_args!("{at}.hostPort"), within(host_port.into(), 1, 65535));
            faults.unless(
                host_port == port.port || is_bridged,
                format_args!("{at}.hostPort"),
                "can differ from `port` only for a container on the Bridge network",
            );
        }
        faults.unless(
            port.host_ip.is_none() || is_bridged,
            format_args!("{at}.hostIP"),
            "is only for a container on the Bridge network; any other task chooses its own address",
        );
        if !name.is_empty() {
            let at = format_args!("{at}.name");
            faults.check(at, names::dns_label(name));
            faults.unless(name.contains(|c: char| c.is_ascii_lowercase()), at, "must contain a letter");
            faults.unless(seen.insert(name), at, format_args!("another port is called {name:?}"));
        }
    }
}

fn health_check(faults: &mut Faults, at: &str, check: &Check, task: &Task) {
    faults.unless(!task.init, at, "an init task runs to completion, and cannot be checked");
    let ways = [check.tcp.is_some(), check.http.is_some(), !check.command.is_empty()];
    faults.unless(ways.iter().filter(|way| **way).count() == 1, at, "needs exactly one of `tcp`, `http` and `command`");
    if let Some(port) = &check.tcp {
        faults.check(format_args!("{at}.tcp"), checked_port(port, task));
    }
    if let Some(http) = &check.http {
        faults.check(format_args!("{at}.http.port"), checked_port(&http.port, task));
        faults.check_set(format_args!("{at}.http.path"), &http.path, |path| {
            names::word(path, limits::PATH_BYTES)?;
            if path.starts_with('/') { Ok(()) } else { Err(format!("{path:?} must start with '/'")) }
        });
    }
    arguments(faults, format_args!("{at}.command"), &check.command);
    for (field, span) in [("interval", check.interval), ("timeout", check.timeout)] {
        faults.check(format_args!("{at}.{field}"), span.map_or(Ok(()), |span| at_least(span, 10)));
    }
    faults.unless(check.failures != Some(0), format_args!("{at}.failures"), "must be at least 1");
}

fn checked_port(port: &PortRef, task: &Task) -> Verdict {
    match port.resolve(&task.ports) {
        // A named port is checked where it is declared.
        Some(_) if matches!(port, PortRef::Name(_)) => Ok(()),
        Some(number) => within(number.into(), 1, 65535),
        None => Err(format!("{:?} is neither a port's number nor a name in this task's `ports`", port.to_string())),
    }
}

fn config_file(faults: &mut Faults, at: &str, file: &ConfigFile) {
    let has_one_source =
        matches!((&file.text, &file.secret, &file.key), (Some(_), None, None) | (None, Some(_), Some(_)));
    faults.unless(has_one_source, at, "needs either `text`, or both `secret` and `key`");
    faults.check_set(format_args!("{at}.secret"), &file.secret, names::dns_name);
    faults.check_set(format_args!("{at}.key"), &file.key, names::secret_key);
    faults.check_set(format_args!("{at}.mode"), &file.mode, |mode| match u32::from_str_radix(mode, 8) {
        Ok(bits) if bits <= 0o777 && !mode.starts_with('+') => Ok(()),
        _ => Err(format!("{mode:?} is not a mode; write octal digits up to 0777, such as \"0644\"")),
    });
}

fn mount(faults: &mut Faults, at: &str, mount: &Mount, job: &JobSpec) {
    faults.unless(
        mount.volume.is_some() != mount.template.is_some(),
        at,
        "needs exactly one of `volume` and `template`",
    );
    faults.check_set(format_args!("{at}.volume"), &mount.volume, names::dns_name);
    faults.check_set(format_args!("{at}.subPath"), &mount.sub_path, names::sub_path);
    let Some(name) = &mount.template else { return };
    let Some(template) = job.template(name) else {
        let meant = nearest(name, job.volume_templates.iter().take(limits::VOLUME_TEMPLATES).map(|t| t.name.as_str()));
        let hint = meant.map(|meant| format!("; did you mean {meant:?}?")).unwrap_or_default();
        return faults.add(format_args!("{at}.template"), format_args!("{name:?} is not in `volumeTemplates`{hint}"));
    };
    faults.unless(
        mount.sub_path.is_none() || template.spec.mode != VolumeMode::Block,
        format_args!("{at}.subPath"),
        "a Block volume has no folders",
    );
}

/// No two things may be put in one place.
fn targets(faults: &mut Faults, at: &str, task: &Task) {
    let mut taken = BTreeSet::new();
    let mut claim = |at: fmt::Arguments, path| {
        faults.check(at, names::target_path(path));
        faults.unless(taken.insert(names::parts(path)), at, format_args!("something else is already put at {path:?}"));
    };
    for (index, mount) in task.mounts.iter().enumerate() {
        claim(format_args!("{at}.mounts[{index}].path"), &mount.path);
    }
    for (index, file) in task.files.iter().enumerate() {
        claim(format_args!("{at}.files[{index}].path"), &file.path);
    }
    for (index, mount) in task.host_mounts.iter().enumerate() {
        let (field, path) = mount.path.as_ref().map_or(("source", &mount.source), |path| ("path", path));
        claim(format_args!("{at}.hostMounts[{index}].{field}"), path);
    }
    for (index, path) in task.tmpfs.iter().enumerate() {
        claim(format_args!("{at}.tmpfs[{index}]"), path);
    }
}

fn container(faults: &mut Faults, at: &str, task: &Task) {
    faults.check_set(format_args!("{at}.image"), &task.image, |image| {
        names::word(image, 512)?;
        let is_reference = image.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '[')
            && image.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/@[]".contains(c))
            && !image.split('/').any(|part| matches!(part, "" | "." | ".."));
        if is_reference { Ok(()) } else { Err(format!("{image:?} is not an image; write it like postgres:17")) }
    });
    faults.check_set(format_args!("{at}.pullSecret"), &task.pull_secret, names::dns_name);
    for (field, names) in [("capabilities", &task.capabilities), ("dropCapabilities", &task.drop_capabilities)] {
        for (index, name) in names.iter().enumerate() {
            faults.unless(
                !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_'),
                format_args!("{at}.{field}[{index}]"),
                format_args!("{name:?} is not a capability; write it like SYS_ADMIN"),
            );
        }
    }
    for (name, value) in &task.sysctls {
        let is_own =
            ["kernel.shm", "kernel.msg", "kernel.sem", "fs.mqueue."].iter().any(|start| name.starts_with(start))
                && !task.host_ipc
                || name.starts_with("net.") && task.network() == Network::Bridge;
        faults.unless(
            is_own,
            format_args!("{at}.sysctls.{name}"),
            "is not a setting of this container's own namespaces; set it on the node",
        );
        faults.check(format_args!("{at}.sysctls.{name}"), names::line(value, limits::PATH_BYTES));
    }
    for (index, mount) in task.host_mounts.iter().enumerate() {
        faults.check(format_args!("{at}.hostMounts[{index}].source"), names::absolute_path(&mount.source));
        faults.check_set(format_args!("{at}.hostMounts[{index}].path"), &mount.path, names::absolute_path);
    }
    for (field, paths) in [("devices", &task.devices), ("tmpfs", &task.tmpfs)] {
        for (index, path) in paths.iter().enumerate() {
            faults.check(format_args!("{at}.{field}[{index}]"), names::absolute_path(path));
        }
    }
    faults.unless(task.shm_size != Some(Size::default()), format_args!("{at}.shmSize"), "must be above 0");
}

fn process(faults: &mut Faults, at: &str, task: &Task) {
    let container_fields = [
        ("pullPolicy", task.pull_policy != PullPolicy::default()),
        ("pullSecret", task.pull_secret.is_some()),
        ("network", task.network == Some(Network::Bridge)),
        ("privileged", task.privileged),
        ("capabilities", !task.capabilities.is_empty()),
        ("dropCapabilities", !task.drop_capabilities.is_empty()),
        ("readOnlyRoot", task.read_only_root),
        ("sysctls", !task.sysctls.is_empty()),
        ("hostPID", task.host_pid),
        ("hostIPC", task.host_ipc),
        ("hostMounts", !task.host_mounts.is_empty()),
        ("devices", !task.devices.is_empty()),
        ("tmpfs", !task.tmpfs.is_empty()),
        ("shmSize", task.shm_size.is_some()),
    ];
    for (field, is_set) in container_fields {
        faults.unless(!is_set, format_args!("{at}.{field}"), "is only for containers, and this task has no `image`");
    }
    if task.csi_plugin.is_some() {
        process_plugin(faults, at, task);
    }
}

/// A plugin's mounts must land on the host, so as a process it has no mount namespace in which to be given a path.
fn process_plugin(faults: &mut Faults, at: &str, task: &Task) {
    let mounts = task.mounts.iter().enumerate().map(|(index, mount)| ("mounts", index, &mount.path));
    let files = task.files.iter().enumerate().map(|(index, file)| ("files", index, &file.path));
    let all: BTreeSet<_> = task.targets().map(|path| names::parts(path)).collect();
    for (field, index, path) in mounts.chain(files) {
        let parts = names::parts(path);
        let what = match () {
            () if path.starts_with('/') => "is absolute",
            () if (1..parts.len()).any(|length| all.contains(&parts[..length])) => "lies inside another mount",
            () => continue,
        };
        let message = format_args!(
            "{path:?} {what}, which cannot work for a plugin that runs as a process; give it a relative path of its \
             own, or give the task an `image`"
        );
        faults.add(format_args!("{at}.{field}[{index}].path"), message);
    }
}
