//! What the page is told of each record. `page/model.js` declares the same shapes.
//!
//! Arguments, environments, files and parameters may hold passwords, so they are not sent.

use serde_json::{Value, json};

use crate::api::{
    ConditionStatus, ConditionType, EventType, Key, Kind, Machine, Name, Object, Pool, Ref, Topology, reaches,
};
use crate::why::answer::Severity;
use crate::words::{listed, pairs};

pub const SHOWN: [Kind; 11] = [
    Kind::Plugin,
    Kind::Node,
    Kind::Job,
    Kind::Allocation,
    Kind::Volume,
    Kind::Attachment,
    Kind::Snapshot,
    Kind::Transfer,
    Kind::Backup,
    Kind::Repository,
    Kind::Event,
];

pub fn id_of(record: &Ref) -> String {
    format!("{}/{}/{}", record.kind, record.namespace, record.name)
}

pub fn row(object: &Object) -> Value {
    let metadata = object.metadata();
    let (severity, state, message) = state(object);
    let mut row = json!({
        "id": id_of(&object.reference()),
        "kind": object.kind(),
        "namespace": metadata.namespace,
        "name": metadata.name,
        "mood": severity,
        "state": state,
        "message": message,
        "time": metadata.creation_timestamp.unwrap_or_default().millis(),
        "parents": [],
    });
    json_patch::merge(&mut row, &particulars(object));
    row
}

fn state(object: &Object) -> (Severity, String, &str) {
    let waiting = object.conditions().iter().find(|condition| condition.status == ConditionStatus::False);
    let is_deleting = object.metadata().is_deleting();
    let (severity, word) = match (object, waiting.map(|condition| condition.reason)) {
        (Object::Allocation(it), _) if it.status.phase.is_finished() && !is_deleting => {
            (Severity::Resting, it.status.phase.to_string())
        }
        (_, Some(reason)) => (Severity::of(reason), reason.to_string()),
        _ if is_deleting => (Severity::Waiting, "Deleting".into()),
        (Object::Node(_), _) if object.conditions().is_true(ConditionType::Drained) => {
            (Severity::Resting, "Drained".into())
        }
        (Object::Node(node), _) if node.is_draining() => (Severity::Waiting, "Draining".into()),
        (Object::Node(node), _) if node.spec.unschedulable => (Severity::Resting, "Cordoned".into()),
        _ if object.conditions().is_true(ConditionType::Complete) => (Severity::Good, "Complete".into()),
        _ if object.conditions().is_true(ConditionType::Ready) => (Severity::Good, "Ready".into()),
        _ => (Severity::Waiting, "Pending".into()),
    };
    (severity, word, waiting.map_or("", |condition| &condition.message))
}

/// The fields of a row that depend on the kind. `parents` are the records under which the page lists this one.
fn particulars(object: &Object) -> Value {
    let key = object.metadata().key();
    let sibling = |kind, name: &Name| id_of(&Ref::new(kind, &key.sibling(name)));
    let global = |kind, name: &Name| id_of(&Ref::new(kind, &Key::global(name.clone())));
    match object {
        Object::Job(job) => json!({
            "type": job.spec.r#type,
            "ready": job.status.run.as_ref().map_or(job.status.ready, |run| job.status.ready.max(run.succeeded)),
            "desired": job.status.desired,
            "runs": listed(job.spec.tasks.iter().filter_map(|task| task.image.as_ref().or(task.command.first()))),
        }),
        Object::Allocation(it) => {
            let owner = it.metadata.owner_references.last().filter(|_| it.is_worker());
            let owner = owner.map_or(sibling(Kind::Job, &it.spec.job), |owner| id_of(&owner.target(&key.namespace)));
            let mut parents = vec![owner, global(Kind::Node, &it.spec.node)];
            parents.extend(it.spec.plugin().map(|role| global(Kind::Plugin, &role.name)));
            parents.extend(it.spec.volumes.iter().map(|used| sibling(Kind::Volume, &used.name)));
            json!({
                "parents": parents,
                "job": it.spec.job,
                "node": it.spec.node,
                "phase": it.status.phase,
                "tasks": listed(it.spec.tasks.iter().filter(|task| !task.init).map(|task| &task.name)),
                "restarts": it.status.tasks.iter().map(|task| u64::from(task.restarts)).sum::<u64>(),
                "plugin": it.spec.plugin().map(|role| &role.name),
                "role": it.spec.plugin().map(|role| role.r#type),
            })
        }
        Object::Plugin(plugin) => json!({
            "provider": format!("{} {}", plugin.status.provider, plugin.status.version).trim(),
            "controllers": [plugin.status.controllers_healthy, plugin.status.controllers_expected],
            "nodes": [plugin.status.nodes_healthy, plugin.status.nodes_expected],
            "pools": pools(&plugin.status.pools),
        }),
        Object::Volume(volume) => json!({
            "parents": [global(Kind::Plugin, &volume.spec.plugin)],
            "plugin": volume.spec.plugin,
            "disk": volume.disk(),
            "where": whereabouts(&volume.status.topology),
            "size": volume.status.capacity.or(volume.spec.capacity).map(|size| size.rounded().to_string()),
            "usage": volume.status.usage.map(|usage| [usage.used_bytes, usage.total_bytes]),
            "backedUp": volume.last_good_backup().map(|time| time.millis()),
        }),
        Object::Attachment(it) => json!({
            "parents": [sibling(Kind::Volume, &it.spec.volume), global(Kind::Node, &it.spec.node)],
            "volume": it.spec.volume,
            "node": it.spec.node,
            "phase": it.status.phase,
            "claims": it.status.claims.iter().map(|claim| &claim.allocation).collect::<Vec<_>>(),
        }),
        Object::Snapshot(it) => json!({
            "parents": it.spec.volume.iter().map(|volume| sibling(Kind::Volume, volume)).collect::<Vec<_>>(),
            "volume": it.spec.volume,
            "disk": it.status.external_id,
            "size": it.status.size.map(|size| size.rounded().to_string()),
        }),
        Object::Transfer(it) => json!({
            "parents": [sibling(Kind::Volume, &it.spec.volume)],
            "volume": it.spec.volume,
            "from": it.spec.from.to_string(),
            "to": it.spec.to.to_string(),
            "phase": it.status.phase,
            "previous": it.status.previous,
        }),
        Object::Backup(it) => json!({
            "parents": [sibling(Kind::Volume, &it.spec.volume), global(Kind::Repository, &it.spec.repository)],
            "volume": it.spec.volume,
            "repository": it.spec.repository,
            "taken": it.status.taken_at.map(|time| time.millis()),
            "verified": it.status.verified_at.map(|time| time.millis()),
            "size": it.status.size.map(|size| size.rounded()),
        }),
        Object::Repository(it) => json!({
            "url": it.spec.url,
            "records": it.status.last_records_time.map(|time| time.millis()),
        }),
        Object::Node(node) => {
            let Machine { address, capacity, .. } = &node.status.machine;
            let cores = capacity.cpu.map(|cpu| format!("{cpu} CPU"));
            json!({
                "address": address,
                "size": listed(cores.into_iter().chain(capacity.memory.map(|size| size.rounded().to_string()))),
                "labels": pairs(&*node.metadata.labels),
            })
        }
        Object::Event(event) => {
            let it = &event.spec;
            let about = &event.spec.about;
            let namespace = if about.kind.is_namespaced() { about.namespace.clone() } else { Name::default() };
            json!({
                "parents": [id_of(&Ref { namespace, ..about.clone() })],
                "mood": if it.r#type == EventType::Warning { Severity::Waiting } else { Severity::Resting },
                "state": it.reason,
                "message": it.message,
                "time": it.last_seen.millis(),
                "count": it.count,
            })
        }
        _ => json!({}),
    }
}

/// `None` if the disk can be reached from anywhere.
fn whereabouts(places: &[Topology]) -> Option<String> {
    (!reaches(&Topology::new(), places)).then(|| listed(places.iter().map(place)))
}

fn place(topology: &Topology) -> String {
    topology.values().map(String::as_str).collect::<Vec<_>>().join("/")
}

/// The fullest first. Pools that differ in their parameters are told apart by a number.
fn pools(pools: &[Pool]) -> Vec<Value> {
    let mut sets: Vec<_> = pools.iter().map(|pool| &pool.parameters).collect();
    sets.dedup();
    let mut sorted: Vec<_> = pools.iter().collect();
    sorted.sort_by_key(|pool| pool.free);
    let row = |pool: &Pool| {
        let set = sets.iter().position(|set| **set == pool.parameters).filter(|_| sets.len() > 1);
        let parts = [place(&pool.topology), set.map(|at| format!("parameter set {}", at + 1)).unwrap_or_default()];
        json!({"name": listed(parts.iter().filter(|part| !part.is_empty())), "free": pool.free.rounded()})
    };
    sorted.into_iter().map(row).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_has_nothing_of_a_task_but_its_program() {
        let task = json!({
            "name": "t", "command": ["serve", "hidden"], "args": ["hidden"], "env": {"A": "hidden"},
            "files": [{"path": "f", "text": "hidden"}],
        });
        let job = json!({"metadata": {"name": "db", "annotations": {"a": "hidden"}}, "spec": {"tasks": [task]}});
        let row = row(&Object::deserialize_as(Kind::Job, job).unwrap());
        assert_eq!(row["runs"], "serve");
        assert!(!row.to_string().contains("hidden"), "{row}");
    }

    #[test]
    fn a_pool_is_shown_without_its_parameters() {
        let pools = json!([
            {"topology": {"zone": "a"}, "free": "2Gi"},
            {"topology": {"zone": "a"}, "parameters": {"password": "hidden"}, "free": "1Gi"},
        ]);
        let plugin = json!({"metadata": {"name": "p"}, "spec": {}, "status": {"pools": pools}});
        assert_eq!(
            row(&Object::deserialize_as(Kind::Plugin, plugin).unwrap())["pools"],
            json!([{"name": "a, parameter set 2", "free": "1Gi"}, {"name": "a, parameter set 1", "free": "2Gi"}])
        );
    }
}
