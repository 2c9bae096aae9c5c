//! `berth delete`.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt};
use serde_json::{Value, json};

use super::{controllers, in_use, left_behind, retained};
use crate::api::{
    ConditionType, Event, FINALIZER, JOB_LABEL, Kind, Object, Reclaim, Retained, Revision, Span, Spec, VolumeSpec,
    plugin_of,
};
use crate::cli::select::{self, PARALLEL_CALLS, Selection};
use crate::cli::terminal::exit::{self, bad_input};
use crate::cli::terminal::out::{self, note, say};
use crate::cli::terminal::progress::{self, Progress, Standing};
use crate::client::{self, Call, Client, Mirror, Query, path_of};

/// Delete records
///
/// A job goes at once, and its allocations wind down after it. A record that is still needed, such as a volume in use,
/// goes once it is not. On a terminal, the command asks before it deletes a volume that a job still uses.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth delete job/db
  berth delete controller/10.0.0.3
  berth delete -f manifests/ --ignore-not-found
  berth delete snapshots -l purpose=test --wait=false")]
pub struct Options {
    #[command(flatten)]
    selection: Selection,
    /// Every record of the kind in the namespace
    #[arg(long)]
    all: bool,
    /// A name that has no record is no error
    #[arg(long)]
    ignore_not_found: bool,
    /// Wait until the records have gone
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", default_value = "true", action = clap::ArgAction::Set)]
    wait: bool,
    /// How long to wait; 0 is no limit. The deletion goes on regardless
    #[arg(long, default_value = "0s", value_name = "DURATION")]
    timeout: Span,
    /// Say what would be deleted, and delete nothing
    #[arg(long)]
    dry_run: bool,
    /// Delete the data of volumes, snapshots and backups too, even if their `reclaim` is Retain
    #[arg(long)]
    with_data: bool,
    /// Do not ask before deleting a volume that is in use
    #[arg(short, long)]
    yes: bool,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    if options.selection.says_all_kinds() {
        return Err(bad_input("`all` takes in volumes and nodes; name the kinds to delete, such as jobs,snapshots"));
    }
    let session = options.selection.cluster.session()?;
    let client = &session.client;
    if let Some(names) = controllers::named_by(&options.selection) {
        return controllers::delete(client, &names, options.dry_run, options.ignore_not_found).await;
    }
    let (mut found, missing) = options.selection.deliberate_targets(&session, options.all)?.fetch(&session).await?;
    if found.is_empty() && missing.is_empty() {
        note!("No records found.");
    }
    if options.with_data
        && found.iter().any(|it| VolumeSpec::find_in(it).is_some_and(|it| !it.status.allocations.is_empty()))
    {
        anyhow::bail!("nothing was deleted: --with-data is refused for a volume that is in use");
    }
    in_use::confirm(client, &found, !options.yes && !options.dry_run).await?;
    left_behind::warn(client, &found.iter().map(Object::reference).collect()).await?;
    if options.with_data {
        for object in found.iter_mut().filter(|it| matches!(it.kind(), Kind::Volume | Kind::Snapshot | Kind::Backup)) {
            let patch = json!({"metadata": {"uid": object.metadata().uid}, "spec": {"reclaim": Reclaim::Delete}});
            let call = Call::merge_patch(path_of(&object.reference()), &patch).dry_run(options.dry_run);
            *object = client::decode(object.kind(), client.json(call).await?)?;
        }
    }
    found.sort_by_key(stage);
    let mut lingering = Vec::new();
    let mut deleted = Vec::new();
    for objects in found.chunk_by(|a, b| stage(a) == stage(b)) {
        let calls = futures::stream::iter(objects).map(|object| delete(client, object, options.dry_run));
        let mut answers = calls.buffered(PARALLEL_CALLS);
        while let Some(deletion) = answers.try_next().await? {
            let (record, stays) = (deletion.last.reference(), what_stays(&deletion.last));
            match deletion.last.metadata().finalizers.is_empty() {
                _ if options.dry_run => say!("{record} deleted{stays} (dry run)"),
                false if options.wait => lingering.push(deletion),
                is_gone => {
                    say!("{record} {}{stays}", if is_gone { "deleted" } else { "is being deleted" });
                    deleted.push(deletion.last);
                }
            }
        }
    }
    let waited = await_all(client, &mut lingering, options.timeout).await;
    // What has gone is reported even if the wait for the rest has failed.
    let warned = warn_of_remains(client, &lingering).await;
    deleted.extend(lingering.into_iter().filter(|deletion| deletion.is_gone).map(|deletion| deletion.last));
    retained::hints(&deleted).iter().for_each(|hint| note!("{hint}"));
    waited?;
    if let Err(error) = warned {
        out::warn(format_args!(
            "cannot check whether anything may remain in the storage ({error}); see `berth events`"
        ));
    }
    exit::all_found(if options.ignore_not_found { Vec::new() } else { missing })
}

/// A deletion that the cluster has accepted.
struct Deletion {
    /// The latest state of the record. A disk that was still being created gets its id during the wait, and the final
    /// message names that id.
    last: Object,
    /// From this revision on, a record that is not being deleted has had its deletion taken back.
    revision: Revision,
    is_gone: bool,
}

async fn delete(client: &Client, object: &Object, is_dry: bool) -> client::Result<Deletion> {
    let metadata = object.metadata();
    let body = json!({"preconditions": {"uid": metadata.uid}});
    let answer = match client.json(Call::delete(path_of(&object.reference())).body(&body).dry_run(is_dry)).await {
        Err(error) if error.is_not_found() => Value::Null,
        answer => answer?,
    };
    let stored = answer["metadata"]["resourceVersion"].as_str().and_then(|revision| revision.parse().ok());
    Ok(Deletion { last: object.clone(), revision: stored.unwrap_or(Revision::MAX), is_gone: false })
}

async fn await_all(client: &Client, deletions: &mut [Deletion], timeout: Span) -> anyhow::Result<()> {
    if deletions.is_empty() {
        return Ok(());
    }
    let records: Vec<_> = deletions.iter().map(|deletion| deletion.last.reference()).collect();
    let mut mirror = Mirror::open(client, &select::covering(&records)).await?;
    let judge = |mirror: &Mirror| {
        let pairs = records.iter().zip(deletions.iter_mut());
        pairs.map(|(record, deletion)| (record.clone(), standing(mirror.object(record), deletion))).collect()
    };
    Progress::new(timeout).follow(&mut mirror, judge).await
}

/// Prints what the storage may still have of the records. Those events are stored with a record's last step.
async fn warn_of_remains(client: &Client, deletions: &[Deletion]) -> client::Result<()> {
    let stored = deletions.iter().filter(|it| matches!(it.last.kind(), Kind::Volume | Kind::Snapshot));
    let uids: BTreeSet<_> = stored.clone().map(|it| it.last.metadata().uid).collect();
    let mut remains = Vec::new();
    for namespace in stored.map(|it| &it.last.metadata().namespace).collect::<BTreeSet<_>>() {
        let query = Query::all(Kind::Event).within(namespace).field("reason", "MayRemain");
        let events: Vec<Event> = client.list(&query).await?;
        let own = events.iter().filter(|event| uids.contains(&event.spec.about_uid));
        remains.extend(own.map(|event| format!("{}: {}", event.spec.about, event.spec.message)));
    }
    if !remains.is_empty() {
        let remains = out::indented(remains);
        out::warn(format_args!("check the storage for these, which `berth events` lists as MayRemain:{remains}"));
    }
    Ok(())
}

/// The order of deletion, lowest first. Plugins and their jobs come last, so that a plugin is told to stop only once
/// Berth knows which undos it still has to make.
fn stage(object: &Object) -> u8 {
    match object {
        Object::Job(job) if plugin_of(&job.spec.tasks).is_none() => 0,
        Object::Repository(_) => 2,
        Object::Job(_) | Object::Plugin(_) | Object::Secret(_) | Object::Node(_) => 3,
        _ => 1,
    }
}

/// How far the deletion has come.
fn standing(now: Option<&Object>, deletion: &mut Deletion) -> Standing {
    let Some(object) = now.filter(|object| object.metadata().uid == deletion.last.metadata().uid) else {
        deletion.is_gone = true;
        return Standing::Done(format!("deleted{}", what_stays(&deletion.last)));
    };
    if !object.metadata().is_deleting() && object.metadata().resource_version >= deletion.revision {
        return Standing::Failed("was not deleted, as its deletion was taken back".into());
    }
    deletion.last = object.clone();
    let finalizers = &object.metadata().finalizers;
    // A Node may be lost or fenced, but what its deletion waits for is the drain.
    let is_drain = object.conditions().unmet(ConditionType::Drained).is_some();
    let awaited = if is_drain { ConditionType::Drained } else { ConditionType::Ready };
    Standing::Waiting(match progress::unmet(object, awaited) {
        _ if !finalizers.iter().any(|finalizer| finalizer == FINALIZER) => {
            format!("it has the finalizer {}", crate::words::listed(finalizers))
        }
        why => why.unwrap_or_else(|| "it is being cleaned up".into()),
    })
}

fn what_stays(object: &Object) -> String {
    let kept =
        |what, id: Option<&str>| id.map(|id| format!("; its {what} is kept, and can be adopted with externalId: {id}"));
    let stays = match object {
        Object::Volume(volume) if volume.spec.reclaim == Reclaim::Retain => {
            kept("disk", volume.status.external_id.as_deref())
        }
        Object::Snapshot(snapshot) if snapshot.spec.reclaim == Reclaim::Retain => {
            kept("copy in the storage", snapshot.status.external_id.as_deref())
        }
        Object::Backup(backup) if backup.spec.reclaim == Reclaim::Retain && backup.good_id().is_some() => Some(
            format!("; its data stays in repository {}, and `berth refresh` lists it again", backup.spec.repository),
        ),
        Object::Repository(_) => Some("; its data stays, and is listed again if it is applied again".into()),
        Object::Job(job) if job.spec.volume_templates.iter().any(|template| !template.ephemeral) => {
            Some(format!("; its volumes are kept, with the label {JOB_LABEL}={}", job.name()))
        }
        Object::Event(event) => Retained::of_event(event)
            .map(|kept| format!("; {} stays in the storage, and is no longer listed", kept.id())),
        _ => None,
    };
    stays.unwrap_or_default()
}
