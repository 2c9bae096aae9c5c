//! The tables that `kubectl get` and `berth get` print.

use std::collections::BTreeSet;
use std::fmt::Display;

use serde_json::{Value, json};

use crate::api::{
    AttachmentSpec, Condition, ConditionStatus, ConditionType, Kind, Machine, Node, Object, Pool, Port, Size, Task,
    Timestamp, Topology, Volume, reaches,
};
use crate::words::roughly;

const NONE: &str = "<none>";
/// The most names that one cell lists.
const LISTED: usize = 3;
/// The most characters of one topology that a cell shows.
const PLACE_WIDTH: usize = 40;
/// A record can be Ready while one of these is false.
const BESIDE_READY: [ConditionType; 7] = [
    ConditionType::Fenceable,
    ConditionType::StartsOffline,
    ConditionType::BackedUp,
    ConditionType::Consistent,
    ConditionType::Healthy,
    ConditionType::OnSchedule,
    ConditionType::VolumesKept,
];

/// The columns of every table, and those that `-o wide` adds. [`cells`] follows the same order.
fn headings(kind: Kind) -> (&'static [&'static str], &'static [&'static str]) {
    match kind {
        Kind::Job => {
            (&["Name", "Type", "Ready", "Updated", "Status", "Age"], &["Version", "Schedule", "Runs", "Message"])
        }
        Kind::JobVersion => (&["Name", "Job", "Revision", "Version", "Age"], &["Runs"]),
        Kind::Allocation => (
            &["Name", "Job", "Node", "Phase", "Status", "Restarts", "Age"],
            &["Address", "Ports", "Volumes", "Version", "Message"],
        ),
        Kind::Plugin => {
            (&["Name", "Provider", "Controllers", "Nodes", "Status", "Age"], &["Version", "Attach", "Message"])
        }
        Kind::Volume => (
            &["Name", "Plugin", "Capacity", "Used", "Nodes", "Status", "Age"],
            &["Access", "Mode", "Reclaim", "Inodes", "Disk", "Allocations", "Message"],
        ),
        Kind::Attachment => {
            (&["Name", "Volume", "Node", "Phase", "Status", "Age"], &["Plugin", "Disk", "Attempts", "Message"])
        }
        Kind::Snapshot => (&["Name", "Volume", "Size", "Status", "Age"], &["Plugin", "Reclaim", "ID", "Message"]),
        Kind::Transfer => (&["Name", "Volume", "From", "To", "Phase", "Status", "Age"], &["Previous", "Message"]),
        Kind::Backup => (
            &["Name", "Volume", "Repository", "Taken", "Size", "Verified", "Status"],
            &["Added", "Reclaim", "ID", "Message"],
        ),
        Kind::Repository => (&["Name", "URL", "Records", "Status", "Age"], &["Secret", "Message"]),
        Kind::FencePolicy => (&["Name", "Power", "Watchdog", "Nodes", "Armed", "Status", "Age"], &["Message"]),
        Kind::Secret => (&["Name", "Keys", "Age"], &[]),
        Kind::Node => {
            (&["Name", "Status", "Address", "Plugins", "Age"], &["CPU", "Memory", "Drivers", "Version", "Message"])
        }
        Kind::Event => (&["Last Seen", "Type", "Reason", "Object", "Message"], &["Count", "Name"]),
        Kind::Token => (&["Name", "Role", "Age"], &[]),
        Kind::Epoch => (&["Name", "Age"], &[]),
    }
}

/// Columns of every table that come after those of `-o wide`, so that scripts find the columns of release 1 in place.
fn later_headings(kind: Kind) -> &'static [&'static str] {
    match kind {
        Kind::Plugin => &["Free"],
        Kind::Volume => &["Where", "Last Backup"],
        _ => &[],
    }
}

pub fn definitions(kind: Kind) -> Value {
    let (always, wide) = headings(kind);
    let prioritised = always.iter().map(|name| (name, 0)).chain(wide.iter().map(|name| (name, 1)));
    let prioritised = prioritised.chain(later_headings(kind).iter().map(|name| (name, 0)));
    let definition = |(name, priority): (&&str, u8)| {
        let format = if *name == "Name" { "name" } else { "" };
        json!({"name": name, "type": "string", "format": format, "description": "", "priority": priority})
    };
    prioritised.map(definition).collect()
}

macro_rules! row {
    ($($cell:expr),+) => { vec![$(cell($cell)),+] };
}

pub fn cells(object: &Object, now: Timestamp) -> Vec<String> {
    let name = &object.metadata().name;
    let ago = |time: Option<Timestamp>| optional(time.map(|time| roughly(now.since(time))));
    let age = ago(object.metadata().creation_timestamp);
    let (state, message) = state(object);
    match object {
        Object::Job(job) => {
            let spec = &job.spec;
            let status = &job.status;
            let ready = status.run.as_ref().map_or(status.ready, |run| status.ready.max(run.succeeded));
            let ready = ratio(ready, status.desired);
            let cron = optional(spec.schedule.as_ref().map(|it| &it.cron));
            row![
                name,
                spec.r#type,
                ready,
                status.updated,
                state,
                age,
                &status.version,
                cron,
                runs(&spec.tasks),
                message
            ]
        }
        Object::JobVersion(it) => {
            row![name, &it.spec.job, it.spec.revision, &it.spec.version, age, runs(&it.spec.tasks)]
        }
        Object::Allocation(allocation) => {
            let spec = &allocation.spec;
            let status = &allocation.status;
            let restarts: u64 = status.tasks.iter().map(|task| u64::from(task.restarts)).sum();
            let ports = list(status.ports.iter().filter_map(Port::on_node));
            let volumes = list(spec.volumes.iter().map(|used| &used.name));
            let job = &spec.job;
            let node = &spec.node;
            let address = &status.address;
            row![name, job, node, status.phase, state, restarts, age, address, ports, volumes, &spec.version, message]
        }
        Object::Plugin(plugin) => {
            let status = &plugin.status;
            let controllers = ratio(status.controllers_healthy, status.controllers_expected);
            let nodes = ratio(status.nodes_healthy, status.nodes_expected);
            let attach = optional(status.attach_required);
            let free = free_space(&status.pools);
            row![name, &status.provider, controllers, nodes, state, age, &status.version, attach, message, free]
        }
        Object::Volume(volume) => {
            let spec = &volume.spec;
            let status = &volume.status;
            let capacity = optional(status.capacity.or(spec.capacity).map(Size::rounded));
            let used =
                status.usage.map(|it| share(Size::from_bytes(it.used_bytes).rounded(), it.used_bytes, it.total_bytes));
            let inodes = status.usage.map(|it| share(it.used_inodes, it.used_inodes, it.total_inodes));
            let mut cells = row![name, &spec.plugin, capacity, optional(used), list(&status.nodes), state, age];
            let disk = optional(volume.disk());
            let allocations = list(&status.allocations);
            cells.extend(row![spec.access_mode, spec.mode, spec.reclaim, optional(inodes), disk, allocations, message]);
            cells.push(cell(whereabouts(volume)));
            cells.push(cell(ago(volume.last_good_backup())));
            cells
        }
        Object::Attachment(attachment) => {
            let AttachmentSpec { volume, node, plugin, external_id, .. } = &attachment.spec;
            let status = &attachment.status;
            row![name, volume, node, status.phase, state, age, plugin, external_id, status.call.retry.count, message]
        }
        Object::Snapshot(it) => {
            let volume = optional(it.spec.volume.as_ref());
            let size = optional(it.status.size.map(Size::rounded));
            let id = optional(it.status.external_id.as_ref());
            row![name, volume, size, state, age, optional(it.plugin()), it.spec.reclaim, id, message]
        }
        Object::Transfer(it) => {
            let previous = optional(it.status.previous.as_ref());
            row![name, &it.spec.volume, &it.spec.from, &it.spec.to, it.status.phase, state, age, previous, message]
        }
        Object::Backup(backup) => {
            let (spec, status) = (&backup.spec, &backup.status);
            let [size, added] = [status.size, status.added].map(|size| optional(size.map(Size::rounded)));
            let id = optional(status.id.as_ref().and_then(|id| id.get(..8)));
            let [taken, verified] = [status.taken_at, status.verified_at].map(ago);
            row![name, &spec.volume, &spec.repository, taken, size, verified, state, added, spec.reclaim, id, message]
        }
        Object::Repository(it) => {
            row![name, &it.spec.url, ago(it.status.last_records_time), state, age, it.secret(), message]
        }
        Object::FencePolicy(it) => {
            let power = optional(it.spec.power.as_ref().and_then(|power| power.command.last()));
            let watchdog = optional(it.spec.watchdog.as_ref().map(|watchdog| watchdog.lease));
            row![name, power, watchdog, it.status.nodes, it.status.armed, state, age, message]
        }
        Object::Secret(secret) => row![name, list(secret.spec.data.keys()), age],
        Object::Node(node) => {
            let Machine { address, capacity, drivers, agent_version, .. } = &node.status.machine;
            let healthy = list(node.status.plugins.iter().filter(|plugin| plugin.healthy).map(|plugin| &plugin.name));
            let cpu = optional(capacity.cpu);
            let memory = optional(capacity.memory.map(Size::rounded));
            row![
                name,
                node_state(node, state),
                address,
                healthy,
                age,
                cpu,
                memory,
                list(drivers),
                agent_version,
                message
            ]
        }
        Object::Event(event) => {
            let it = &event.spec;
            row![self::roughly(now.since(it.last_seen)), it.r#type, &it.reason, &it.about, &it.message, it.count, name]
        }
        Object::Token(token) => row![name, token.spec.role, age],
        Object::Epoch(_) => row![name, age],
    }
}

/// `Ready`, or the reason of the first condition that does not hold, with its message. What is wrong beside a true
/// `Ready` is appended, as in `Ready,DriverWarns`.
fn state(object: &Object) -> (String, &str) {
    let conditions = object.conditions();
    let unmet =
        conditions.iter().filter(|it| it.status == ConditionStatus::False && it.r#type != ConditionType::Drained);
    let is_ready = conditions.is_true(ConditionType::Ready);
    let (warnings, waits): (Vec<&Condition>, Vec<_>) =
        unmet.partition(|it| is_ready && BESIDE_READY.contains(&it.r#type));
    let waiting = waits.first().copied();
    let word = match waiting {
        Some(condition) => condition.reason.to_string(),
        None if conditions.is_true(ConditionType::Complete) => "Complete".into(),
        None if conditions.is_true(ConditionType::Ready) => "Ready".into(),
        None => "Pending".into(),
    };
    let word = match waiting {
        _ if !object.metadata().is_deleting() => word,
        Some(_) => format!("Deleting,{word}"),
        None => "Deleting".into(),
    };
    let word = warnings.iter().fold(word, |word, warning| format!("{word},{}", warning.reason));
    (word, waiting.or(warnings.first().copied()).map_or("", |condition| &condition.message))
}

/// Where the disk is, which `Nodes` does not say of an idle one.
fn whereabouts(volume: &Volume) -> String {
    match &volume.status.topology {
        _ if !volume.has_disk() => String::new(),
        places if reaches(&Topology::new(), places) => "anywhere".into(),
        places => list(places.iter().map(place)),
    }
}

/// The fullest pool of each place, the fullest first. They are not added up, because several may be the same space.
fn free_space(pools: &[Pool]) -> String {
    let figures: BTreeSet<_> = pools.iter().map(|pool| (pool.free, place(&pool.topology))).collect();
    let figure = |(free, place): (Size, String)| {
        if place.is_empty() { free.rounded() } else { format!("{place}={}", free.rounded()) }
    };
    let mut listed = BTreeSet::new();
    list(figures.into_iter().filter(|(_, place)| listed.insert(place.clone())).map(figure))
}

fn place(topology: &Topology) -> String {
    let values = topology.values().map(String::as_str).collect::<Vec<_>>().join("/");
    match values.char_indices().nth(PLACE_WIDTH) {
        Some((end, _)) => format!("{}...", &values[..end]),
        None => values,
    }
}

fn node_state(node: &Node, state: String) -> String {
    let mark = match &node.spec {
        spec if spec.fenced => "Fenced",
        _ if node.status.conditions.is_true(ConditionType::Drained) => "Drained",
        spec if spec.drain => "Draining",
        spec if spec.unschedulable => "Cordoned",
        _ => return state,
    };
    if state.contains(mark) { state } else { format!("{state},{mark}") }
}

/// Replaces control characters, so that a plugin's or a user's text can neither break the row nor control a terminal.
fn cell(value: impl Display) -> String {
    let text = value.to_string();
    if text.is_empty() { NONE.into() } else { text.replace(char::is_control, " ") }
}

fn optional(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

fn ratio(have: u32, want: u32) -> String {
    format!("{have}/{want}")
}

fn share(shown: impl Display, used: u64, total: u64) -> String {
    match (u128::from(used) * 100).checked_div(total.into()) {
        Some(percent) => format!("{shown} ({percent}%)"),
        None => shown.to_string(),
    }
}

fn list(values: impl IntoIterator<Item: Display>) -> String {
    let mut values = values.into_iter();
    let shown = values.by_ref().take(LISTED).map(|value| value.to_string()).collect::<Vec<_>>().join(",");
    match values.count() {
        0 => shown,
        more => format!("{shown},+{more}"),
    }
}

/// Each task's image or program.
fn runs(tasks: &[Task]) -> String {
    list(tasks.iter().filter_map(|task| task.image.as_ref().or(task.command.first())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_place_is_listed_once_with_its_fullest_pool() {
        let pool = |node: &str, free: &str| Pool {
            topology: [("node".into(), node.into())].into(),
            parameters: [("kind".into(), free.into())].into(),
            free: free.parse().unwrap(),
        };
        assert_eq!(free_space(&[pool("a", "3Gi"), pool("a", "2Gi"), pool("b", "1Gi")]), "b=1Gi,a=2Gi");
    }
}
