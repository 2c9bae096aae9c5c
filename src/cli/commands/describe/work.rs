//! Jobs, allocations and nodes.

use super::Sheet;
use crate::api::{
    Allocation, Check, ConditionType, Cpu, Job, JobStatus, JobType, JobVersionSpec, Mount, Node, NodePlugin, Port,
    Protocol, Resources, Run, Schedule, Size, Spread, Task, TaskStatus, UpdatePolicy, VolumeUse,
};
use crate::cli::terminal::time::from_now;
use crate::words::{cause, listed, pairs, quoted};

pub fn job(sheet: &mut Sheet, job: &Job, of_job: Vec<Allocation>) {
    let spec = &job.spec;
    let status = &job.status;
    let JobStatus { desired, running, ready, updated, .. } = status;
    sheet.field("Type", spec.r#type);
    sheet.field("Copies", format_args!("{desired} desired, {running} running, {ready} ready, {updated} updated"));
    sheet.field("Version", format_args!("{} (revision {})", spec.version(), status.revision));
    sheet.field("Node selector", pairs(&spec.node_selector));
    if spec.spread != Spread::default() {
        sheet.field(
            "Spread",
            format_args!("by {}{}", spec.spread.by, if spec.spread.required { ", required" } else { "" }),
        );
    }
    if spec.r#type != JobType::Batch {
        let UpdatePolicy { max_unavailable, min_ready } = &spec.update;
        sheet.field("Updates", format_args!("{max_unavailable} down at a time, each ready for {min_ready}"));
    }
    let schedule =
        |schedule: &Schedule| format!("{} ({})", schedule.cron, schedule.time_zone.as_deref().unwrap_or("UTC"));
    sheet.optional("Schedule", spec.schedule.as_ref().map(schedule));
    if let Some(Run { number, phase, started_at, succeeded, failed, .. }) = &status.run {
        let started = from_now(*started_at);
        sheet.field(
            "Latest run",
            format_args!("{number}: {phase}, started {started}, {succeeded} succeeded, {failed} failed"),
        );
    }
    sheet.optional("Last success", status.last_success_time.map(from_now));
    sheet.optional("Next run", status.next_run_time.map(from_now));
    for template in &spec.volume_templates {
        let size = template.spec.capacity.map(|size| format!("{size} ")).unwrap_or_default();
        let life = if template.ephemeral { ", ephemeral" } else { "" };
        sheet.field(
            "Volume template",
            format_args!("{}: {size}from plugin/{}{life}", template.name, template.spec.plugin),
        );
    }
    tasks(sheet, &spec.tasks, &[]);
    allocations(sheet, "NODE", of_job, |allocation| (allocation.name().to_string(), allocation.spec.node.to_string()));
}

pub fn version(sheet: &mut Sheet, spec: &JobVersionSpec) {
    sheet.field("Job", &spec.job);
    sheet.field("Version", format_args!("{} (revision {})", spec.version, spec.revision));
    tasks(sheet, &spec.tasks, &[]);
}

pub fn allocation(sheet: &mut Sheet, allocation: &Allocation) {
    let spec = &allocation.spec;
    let status = &allocation.status;
    match allocation.assignment() {
        Some(assignment) => sheet.field("Worker", assignment.role()),
        None => sheet.field(
            "Job",
            format_args!("{} ({}, copy {}, version {})", spec.job, spec.r#type, spec.index, spec.version),
        ),
    }
    sheet.optional("Doing", status.work.as_ref().map(|report| &report.progress));
    sheet.field("Node", &spec.node);
    sheet.field("Address", &status.address);
    sheet.field("Phase", status.phase);
    let volume = |used: &VolumeUse| format!("{}{}", used.name, if used.read_only { " (read-only)" } else { "" });
    sheet.field("Volumes", listed(spec.volumes.iter().map(volume)));
    sheet.optional("Plugin health", spec.plugin().map(|_| super::storage::health(allocation)));
    sheet.optional("Driver", allocation.fingerprint().map(|print| format!("{} {}", print.provider, print.version)));
    tasks(sheet, &spec.tasks, &status.tasks);
}

pub fn node(sheet: &mut Sheet, node: &Node, here: Vec<Allocation>) {
    let spec = &node.spec;
    let status = &node.status;
    let machine = &node.status.machine;
    let marks = [(spec.unschedulable, "cordoned"), (node.is_draining(), "draining"), (spec.fenced, "fenced")];
    sheet.field("Marked", listed(marks.into_iter().filter_map(|(is_set, mark)| is_set.then_some(mark))));
    sheet.field("Address", &machine.address);
    sheet.field("Agent", &machine.agent_version);
    let lacking = machine.features.lacking();
    if !lacking.is_empty() && !machine.agent_version.is_empty() {
        sheet.field("Agent lacks", listed(&lacking));
    }
    sheet.field("Heartbeats", if status.heartbeating { "heard" } else { "not heard" });
    sheet.optional("Last heard", status.silent_since.map(from_now));
    sheet.field("Drivers", listed(&machine.drivers));
    sheet.field("Capacity", resources(&machine.capacity));
    let running = here.iter().filter(|allocation| !allocation.status.phase.is_finished());
    let asked = || running.clone().flat_map(|allocation| allocation.spec.tasks.iter()).filter(|task| !task.init);
    let cpu = asked().filter_map(|task| task.resources.cpu).reduce(|a, b| Cpu(a.0.saturating_add(b.0)));
    let memory =
        asked().filter_map(|task| task.resources.memory).reduce(|a, b| Size::from_bytes(a.bytes() + b.bytes()));
    sheet.field("Reserved", resources(&Resources { cpu, memory }));
    machine.limitations.iter().for_each(|limitation| sheet.field("Limitation", limitation));
    let plugin = |NodePlugin { name, healthy, storage }: &NodePlugin| {
        let limit = if storage.max_volumes == 0 { "none".into() } else { storage.max_volumes.to_string() };
        [name.to_string(), healthy.to_string(), storage.id.to_string(), limit, pairs(&storage.topology)]
    };
    sheet.table(
        "Plugins",
        ["NAME", "HEALTHY", "NODE ID", "VOLUME LIMIT", "TOPOLOGY"],
        status.plugins.iter().map(plugin),
    );
    allocations(sheet, "JOB", here, |allocation| (allocation.key().to_string(), allocation.spec.job.to_string()));
}

/// Adds a table of allocations. `names` returns the first two cells of a row, and `second` is the second heading.
fn allocations(
    sheet: &mut Sheet,
    second: &str,
    mut all: Vec<Allocation>,
    names: impl Fn(&Allocation) -> (String, String),
) {
    // Allocations that are not ready come first, because a long list is cut short.
    all.sort_by_key(|allocation| (allocation.is_ready(), allocation.status.phase.is_finished(), allocation.spec.index));
    let row = |allocation: &Allocation| {
        let ((name, second), status) = (names(allocation), &allocation.status);
        let restarts: u64 = status.tasks.iter().map(|task| u64::from(task.restarts)).sum();
        let ready = if allocation.is_ready() {
            Some("yes".into())
        } else {
            status.conditions.get(ConditionType::Ready).map(cause)
        };
        [name, second, status.phase.to_string(), restarts.to_string(), ready.unwrap_or_default()]
    };
    sheet.table("Allocations", ["NAME", second, "PHASE", "RESTARTS", "READY"], all.iter().map(row));
}

fn tasks(sheet: &mut Sheet, tasks: &[Task], statuses: &[TaskStatus]) {
    for task in tasks {
        let mut inner = Sheet::default();
        if let Some(status) = statuses.iter().find(|status| status.name == task.name) {
            task_status(&mut inner, status);
        }
        inner.optional("Image", task.image.as_ref());
        inner.field("Command", command(task.command.iter().chain(&task.args)));
        inner.optional("User", task.user.as_ref());
        inner.optional("Plugin", task.csi_plugin.as_ref().map(|plugin| format!("{} ({})", plugin.name, plugin.r#type)));
        inner.field("Resources", resources(&task.resources));
        inner.field("Ports", listed(task.ports.iter().map(port)));
        inner.optional("Readiness", task.readiness.as_ref().map(check));
        inner.optional("Liveness", task.liveness.as_ref().map(check));
        inner.optional("Before snapshots", task.quiesce.as_ref().map(|it| command(it.before.iter())));
        inner.optional("After snapshots", task.quiesce.as_ref().map(|it| command(it.after.iter())));
        inner.field("Variables", listed(task.env.keys().chain(task.secret_env.keys())));
        inner.field("Secrets", listed(task.secrets().collect::<std::collections::BTreeSet<_>>()));
        inner.field("Files", listed(task.files.iter().map(|file| &file.path)));
        task.mounts.iter().for_each(|written| inner.field("Mount", mount(written)));
        sheet.section(format!("{} {}", if task.init { "Init task" } else { "Task" }, task.name), inner);
    }
}

fn task_status(sheet: &mut Sheet, status: &TaskStatus) {
    sheet.field("State", format_args!("{}{}", status.state, if status.ready { ", ready" } else { "" }));
    sheet.optional("Started", status.started_at.map(from_now));
    sheet.field("Restarts", status.restarts);
    let exit = [
        status.exit_code.map(|code| format!("code {code}")),
        status.signal.map(|signal| format!("signal {signal}")),
        status.oom_killed.then(|| "out of memory".into()),
        status.finished_at.map(from_now),
    ];
    sheet.field("Last exit", listed(exit.into_iter().flatten()));
}

/// Joins the words of a command. A word of several lines, such as a script, is cut to its first line; `get -o yaml`
/// shows all of it.
fn command<'a>(words: impl Iterator<Item = &'a String>) -> String {
    let word = |word: &String| {
        word.split_once('\n').map_or_else(|| quoted(word), |(first, _)| quoted(&format!("{first} ...")))
    };
    words.map(word).collect::<Vec<_>>().join(" ")
}

fn resources(resources: &Resources) -> String {
    let parts = [
        resources.cpu.map(|cpu| format!("cpu {cpu}")),
        resources.memory.map(|size| format!("memory {}", size.rounded())),
    ];
    listed(parts.into_iter().flatten())
}

fn port(port: &Port) -> String {
    let protocol = if port.protocol == Protocol::Udp { "udp" } else { "tcp" };
    let mut on_node = port.host_port.map(|on_node| format!(" on the node's {on_node}")).unwrap_or_default();
    on_node.extend(port.host_ip.map(|address| format!(" at {address}")));
    format!("{} {}/{protocol}{on_node}", port.name, port.port).trim_start().into()
}

fn check(check: &Check) -> String {
    match (&check.tcp, &check.http) {
        (Some(port), _) => format!("connect to {port}"),
        (_, Some(http)) => format!("GET {} on {}", http.path.as_deref().unwrap_or("/"), http.port),
        _ => format!("run {}", command(check.command.iter())),
    }
}

fn mount(mount: &Mount) -> String {
    let source = match (&mount.volume, &mount.template) {
        (Some(volume), _) => format!("volume/{volume}"),
        (_, template) => format!("template {}", template.as_deref().unwrap_or_default()),
    };
    let folder = mount.sub_path.as_ref().map(|folder| format!(", folder {folder}")).unwrap_or_default();
    format!("{} from {source}{folder}{}", mount.path, if mount.read_only { ", read-only" } else { "" })
}
