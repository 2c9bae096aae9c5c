//! `berth delete`.

use futures::{StreamExt, TryStreamExt};

use crate::api::{ConditionType, FINALIZER, JOB_LABEL, Object, Reclaim, Span, plugin_of};
use crate::cli::select::{self, PARALLEL_CALLS, Selection};
use crate::cli::terminal::exit::{self, bad_input};
use crate::cli::terminal::out::{note, say};
use crate::cli::terminal::progress::{self, Progress, Standing};
use crate::client::{Call, Mirror, path_of};

/// Delete records
///
/// A job goes at once, and its allocations wind down after it. A record that is still needed, such as a volume in use,
/// goes once it is not.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth delete job/db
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
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    if options.selection.says_all_kinds() {
        return Err(bad_input("`all` takes in volumes and nodes; name the kinds to delete, such as jobs,snapshots"));
    }
    let session = options.selection.cluster.session()?;
    let client = &session.client;
    let (mut found, missing) = options.selection.deliberate_targets(&session, options.all)?.fetch(&session).await?;
    if found.is_empty() && missing.is_empty() {
        note!("No records found.");
    }
    found.sort_by_key(stage);
    let mut lingering = Vec::new();
    for objects in found.chunk_by(|a, b| stage(a) == stage(b)) {
        let calls = futures::stream::iter(objects).map(|object| async move {
            let body = serde_json::json!({"preconditions": {"uid": object.metadata().uid}});
            let call = Call::delete(path_of(&object.reference())).body(&body).dry_run(options.dry_run);
            match client.json::<serde::de::IgnoredAny>(call).await {
                Err(error) if !error.is_not_found() => Err(error),
                _ => Ok(object),
            }
        });
        let mut answers = calls.buffered(PARALLEL_CALLS);
        while let Some(object) = answers.try_next().await? {
            let record = object.reference();
            match object.metadata().finalizers.is_empty() {
                _ if options.dry_run => say!("{record} deleted{} (dry run)", what_stays(object)),
                true => say!("{record} deleted{}", what_stays(object)),
                false if options.wait => lingering.push((record, object.clone())),
                false => say!("{record} is being deleted{}", what_stays(object)),
            }
        }
    }
    if !lingering.is_empty() {
        let mut mirror = Mirror::open(client, &select::covering(lingering.iter().map(|(record, _)| record))).await?;
        let judge = |mirror: &Mirror| {
            lingering.iter_mut().map(|(record, last)| (record.clone(), standing(mirror.object(record), last))).collect()
        };
        Progress::new(options.timeout).follow(&mut mirror, judge).await?;
    }
    exit::all_found(if options.ignore_not_found { Vec::new() } else { missing })
}

/// The order of deletion, lowest first. Plugins and their jobs come last, so that a plugin is told to stop only once
/// Berth knows which undos it still has to make.
fn stage(object: &Object) -> u8 {
    match object {
        Object::Job(job) if plugin_of(&job.spec.tasks).is_none() => 0,
        Object::Job(_) | Object::Plugin(_) | Object::Secret(_) | Object::Node(_) => 2,
        _ => 1,
    }
}

/// How far the deletion has come. `last` is updated to the latest state of the record, because a disk that was still
/// being created gets its id during the wait, and the final message names that id.
fn standing(now: Option<&Object>, last: &mut Object) -> Standing {
    let Some(object) = now.filter(|object| object.metadata().uid == last.metadata().uid) else {
        return Standing::Done(format!("deleted{}", what_stays(last)));
    };
    *last = object.clone();
    let finalizers = &object.metadata().finalizers;
    Standing::Waiting(match progress::unmet(object, ConditionType::Ready) {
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
        Object::Job(job) if job.spec.volume_templates.iter().any(|template| !template.ephemeral) => {
            Some(format!("; its volumes are kept, with the label {JOB_LABEL}={}", job.name()))
        }
        _ => None,
    };
    stays.unwrap_or_default()
}
