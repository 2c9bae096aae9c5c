//! The records that users write.

use std::time::Duration;

use serde_json::{Value, json};

use super::other_driver;
use super::storage::Traits;
use crate::api::{AccessMode, DEFAULT_NAMESPACE, JobType, Key, Kind, Object, PluginType, Reclaim, Ref, Span};

pub const PLUGIN: &str = "disks";
pub const CONTROLLER_JOB: &str = "ctl";
pub const NODE_JOB: &str = "csi";
pub const SECRET: &str = "keys";
pub const REPOSITORY: &str = "offsite";
/// A parameter to which the storage answers INTERNAL, as real drivers do to a mistake.
pub const TYPO: &str = "typo";
pub const DETACH_AFTER: Duration = Duration::from_secs(15);
pub const SNAPSHOTS_KEPT: usize = 2;

pub fn target(kind: Kind, name: &str) -> Ref {
    Ref::new(kind, &Key::new(if kind.is_namespaced() { DEFAULT_NAMESPACE } else { "" }, name))
}

pub fn record(kind: Kind, name: &str, spec: Value) -> Object {
    let metadata = json!({"name": name, "namespace": target(kind, name).namespace});
    Object::deserialize_as(kind, json!({"metadata": metadata, "spec": spec})).unwrap()
}

/// All the records that the plugin needs: its Plugin, its Jobs and perhaps a Secret.
pub fn plugin(traits: &Traits) -> Vec<Object> {
    let settings = json!({
        "timeouts": {"default": "5s", "attach": "10s", "detach": "10s"},
        "probeInterval": "30s",
        "maxConcurrentCalls": traits.most_calls,
        "onNodeLoss": if traits.cuts_off { "Detach" } else { "Wait" },
        "detachAfter": Span(DETACH_AFTER),
        "restartConsumers": traits.restarts_consumers,
    });
    let job = |name, r#type: JobType, role: PluginType| {
        let role = json!({"name": PLUGIN, "type": role});
        let task = json!({"name": "csi", "image": "csi", "env": {"VERSION": "0"}, "csiPlugin": role});
        record(Kind::Job, name, json!({"type": r#type, "tasks": [task]}))
    };
    let mut records = vec![record(Kind::Plugin, PLUGIN, settings)];
    if traits.is_monolith {
        records.push(job(NODE_JOB, JobType::System, PluginType::Monolith));
    } else {
        records.push(job(NODE_JOB, JobType::System, PluginType::Node));
        records.push(job(CONTROLLER_JOB, JobType::Service, PluginType::Controller));
    }
    records.extend(traits.needs_secret.then(|| record(Kind::Secret, SECRET, json!({"data": {"key": "open"}}))));
    records
}

/// The Repository and its Secret.
pub fn repository() -> [Object; 2] {
    let secret = record(Kind::Secret, "restic", json!({"data": {"RESTIC_PASSWORD": "open"}}));
    [secret, record(Kind::Repository, REPOSITORY, json!({"url": "/backups", "secret": "default/restic"}))]
}

/// The plugin's jobs, with another driver's image in place of the right one.
pub fn jobs_of_other_driver(traits: &Traits) -> Vec<Object> {
    let jobs = plugin(traits).into_iter().filter(|part| part.kind() == Kind::Job);
    let swap = |job: Object| {
        let mut spec = json!(job)["spec"].take();
        spec["tasks"][0]["env"]["VERSION"] = other_driver::VERSION.into();
        record(Kind::Job, &job.metadata().name, spec)
    };
    jobs.map(swap).collect()
}

/// A snapshot schedule. The simulated storage recognises a scheduled snapshot by its parameters.
pub fn snapshot_schedule() -> Value {
    json!({"cron": "*/15 * * * * *", "keep": SNAPSHOTS_KEPT, "parameters": {"scheduled": "true"}})
}

/// A Volume's spec. The access mode is repeated in the parameters, from which the simulated storage reads it.
pub fn volume_spec(traits: &Traits, mode: AccessMode, reclaim: Reclaim) -> Value {
    json!({
        "plugin": PLUGIN,
        "capacity": "1Gi",
        "accessMode": mode,
        "reclaim": reclaim,
        "parameters": {"mode": mode},
        "secret": traits.needs_secret.then_some(SECRET),
    })
}

pub fn job_spec(r#type: JobType, count: u32, mounts: Vec<Value>) -> Value {
    let mut task = json!({"name": "main", "command": ["serve"], "env": {"VERSION": "0"}, "mounts": mounts});
    task["stopTimeout"] = "20s".into();
    if r#type == JobType::Batch {
        task["env"]["RUNS_FOR"] = "3".into();
    }
    json!({"type": r#type, "count": count, "tasks": [task]})
}

pub fn mount(volume: &str, read_only: bool) -> Value {
    json!({"volume": volume, "path": volume, "readOnly": read_only})
}

/// A FencePolicy's `power`.
pub fn power(power_on: bool) -> Value {
    json!({"command": ["fence_simulated"], "options": {"plug": "$(BERTH_NODE)"}, "timeout": "10s", "powerOn": power_on})
}
