//! A Secret, and what uses it.

use super::sheet::Sheet;
use crate::api::{Allocation, Kind, Name, Object, Secret, TaskState, Timestamp};
use crate::cli::terminal::out::{Line, Tone};
use crate::cli::terminal::time::from_now;
use crate::client::{self, Client, Query};
use crate::words::listed;

pub async fn describe(sheet: &mut Sheet, client: &Client, secret: &Secret) -> client::Result<()> {
    sheet.field("Keys", listed(secret.spec.data.keys()));
    sheet.optional("Changed", secret.status.changed_at.map(from_now));
    let of_namespace = [Kind::Job, Kind::Allocation].map(|kind| Query::all(kind).within(&secret.metadata.namespace));
    let of_cluster = [Kind::Volume, Kind::Snapshot, Kind::Plugin, Kind::Repository, Kind::FencePolicy].map(Query::all);
    let mut rows = Vec::new();
    for query in of_namespace.iter().chain(&of_cluster) {
        match client.objects(query).await {
            Ok(records) => rows.extend(records.iter().filter_map(|record| row(record, secret))),
            // A token for one namespace may not see every kind.
            Err(error) if error.code() == Some(403) => {}
            Err(error) => return Err(error),
        }
    }
    sheet.table("Used by", ["NAMESPACE", "RECORD", "VALUE"], rows);
    Ok(())
}

fn row(record: &Object, secret: &Secret) -> Option<[Line; 3]> {
    let key = secret.key();
    let is_it = |name: &Name| record.metadata().key().resolve(name) == key;
    let at_each_use = |uses: bool| uses.then(|| Line::from("read at each use"));
    let value = match record {
        Object::Job(job) => {
            job.spec.tasks.iter().flat_map(|task| task.secrets()).any(is_it).then(|| "read at each start".into())
        }
        Object::Allocation(allocation) => {
            let written = secret.status.changed_at.or(secret.metadata.creation_timestamp);
            let is_old = Some(earliest_start(allocation, is_it)?) < written;
            let advice = format!("old, until `berth rollout restart job/{}`", allocation.spec.job);
            Some(if is_old { Line::new(Tone::Waiting, advice) } else { Line::new(Tone::Good, "current") })
        }
        Object::Volume(volume) => at_each_use([volume.secret(), volume.node_secret()].contains(&Some(key.clone()))),
        Object::Snapshot(snapshot) => at_each_use(snapshot.secret().as_ref() == Some(&key)),
        Object::Plugin(plugin) => at_each_use(plugin.spec.default_secrets().any(|name| key.resolve(name) == key)),
        Object::Repository(repository) => at_each_use(repository.secret() == key),
        Object::FencePolicy(policy) => at_each_use(policy.spec.power.as_ref()?.secret().as_ref() == Some(&key)),
        _ => None,
    }?;
    Some([record.metadata().namespace.as_str().into(), record.reference().to_string().into(), value])
}

/// When the oldest of its running tasks that hold the Secret began. A `pullSecret` is not held.
fn earliest_start(allocation: &Allocation, is_it: impl Fn(&Name) -> bool) -> Option<Timestamp> {
    let holds = |name: &Name| {
        let task = allocation.spec.tasks.iter().find(|task| task.name == *name);
        task.is_some_and(|task| {
            task.secrets().filter(|name| is_it(name)).count()
                > task.pull_secret.iter().filter(|name| is_it(name)).count()
        })
    };
    let running = allocation.status.tasks.iter().filter(|task| task.state == TaskState::Running && holds(&task.name));
    running.filter_map(|task| task.started_at).min()
}
