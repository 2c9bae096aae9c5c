//! `berth apply` and `berth validate`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::Context;
use futures::{StreamExt, TryStreamExt};
use serde_json::Value;

use super::events::Feed;
use super::growth::{TemplateVolumes, has_sized_templates};
use crate::api::{self, Event, EventSpec, EventType, Kind, Name, Object, PULLING, Ref, Span};
use crate::cli::connect::Cluster;
use crate::cli::select::{self, Files, PARALLEL_CALLS};
use crate::cli::terminal::out::{self, Line, Tone, note, say};
use crate::cli::terminal::progress::{self, Progress};
use crate::client::{self, Call, Client, Mirror, Query, path_of};
use crate::manifest::{self, Faults, Manifest};
use crate::words::counted;

/// The order in which kinds are written. A record comes before those that use it, because a new Volume takes its
/// Plugin's defaults, and a Job's template uses an existing Volume that has the template's name.
const ORDER: [Kind; 10] = [
    Kind::Secret,
    Kind::Node,
    Kind::FencePolicy,
    Kind::Plugin,
    Kind::Repository,
    Kind::Snapshot,
    Kind::Volume,
    Kind::Job,
    Kind::Backup,
    Kind::Transfer,
];

/// Create or update records from manifests
///
/// Every record is checked, here and by the cluster, before the first is written. A field that the last apply set and
/// this one leaves out is removed; one that something else has set stays.
#[derive(clap::Args)]
#[command(mut_arg("paths", |paths| paths.required(true)), after_help = "Examples:
  berth apply -f db.yaml
  berth apply -f manifests/ --wait --timeout 2m
  envsubst < db.yaml | berth apply -f - --dry-run")]
pub struct Options {
    #[command(flatten)]
    files: Files,
    /// Say what would change, and change nothing
    #[arg(long, value_enum, num_args = 0..=1, require_equals = true, default_missing_value = "server", default_value = "none")]
    dry_run: DryRun,
    /// Show progress until every record is ready, and volumes have grown as far as they can without a restart
    #[arg(long, conflicts_with = "dry_run")]
    wait: bool,
    /// How long to wait; 0 is no limit
    #[arg(long, default_value = "5m", requires = "wait", value_name = "DURATION")]
    timeout: Span,
    #[command(flatten)]
    cluster: Cluster,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum DryRun {
    None,
    /// Check the files alone
    Client,
    /// Have the cluster check them too
    Server,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let manifests = options.files.read(&options.cluster.for_manifests())?;
    if options.dry_run == DryRun::Client {
        warn_about(&manifests);
        manifests.iter().for_each(|manifest| say!("{} is valid (dry run)", manifest.reference()));
        return Ok(());
    }
    let client = options.cluster.client()?;
    let changes = rehearse(&client, &manifests).await?;
    if options.dry_run == DryRun::Server {
        changes.iter().for_each(|change| out::print(&change.line().and(Tone::Faint, " (dry run)")));
        return Ok(());
    }
    let report = |change: &Change| out::print(&change.line());
    if !options.wait {
        return commit(&client, changes, report).await.map(drop);
    }
    let records: BTreeSet<_> = changes.iter().map(|change| change.manifest.reference()).collect();
    let mut queries = select::covering(&records);
    let namespaces: BTreeSet<_> =
        records.iter().map(|record| &record.namespace).filter(|name| !name.is_empty()).collect();
    let only = namespaces.first().filter(|_| namespaces.len() == 1);
    let namespace = only.map(|name| Name::clone(name)).unwrap_or_default();
    queries.push(Query::all(Kind::Event).within(&namespace));
    if manifests.iter().any(|manifest| has_sized_templates(&manifest.object)) {
        queries.retain(|query| query.kind != Kind::Volume);
        queries.push(Query::all(Kind::Volume).within(&namespace));
    }
    let mut mirror = Mirror::open(&client, &queries).await?;
    let mut feed = Feed::default();
    feed.news(&mirror);
    let written = commit(&client, changes, report).await?;
    let mut told = BTreeMap::new();
    let judge = |mirror: &Mirror| {
        tell_events(&feed.news(mirror), &records, &mut told);
        let volumes = TemplateVolumes::of(mirror);
        written.iter().map(|written| progress::after_write(mirror, written, |it| volumes.readiness(it))).collect()
    };
    Progress::new(options.timeout).follow(&mut mirror, judge).await
}

/// Prints the image pulls and warnings that concern `records`. `told` holds the last message printed about each record,
/// so that a retry with the same message is not printed again.
fn tell_events(news: &[&Event], records: &BTreeSet<Ref>, told: &mut BTreeMap<Ref, String>) {
    let concerns = |about: &Ref| records.contains(about) || job_of(about).is_some_and(|job| records.contains(&job));
    for EventSpec { about, r#type, reason, message, .. } in news.iter().map(|event| &event.spec) {
        let is_shown = (*r#type == EventType::Warning || reason == PULLING) && concerns(about);
        if is_shown && told.insert(about.clone(), message.clone()).as_ref() != Some(message) {
            note!("{about}: {message}");
        }
    }
}

/// The job of an allocation, which is named `JOB-INDEX-SUFFIX`. The name has to do, as an event can outlive its record.
fn job_of(record: &Ref) -> Option<Ref> {
    let job = record.name.rsplitn(3, '-').nth(2).filter(|_| record.kind == Kind::Allocation)?;
    Some(Ref { kind: Kind::Job, name: job.into(), ..record.clone() })
}

/// What applying a manifest does, or would do.
pub struct Change<'a> {
    pub manifest: &'a Manifest,
    pub before: Option<Value>,
    pub after: Value,
}

impl Change<'_> {
    /// Whether any of these metadata fields changes. A change of `generation` also reveals a change to a value that
    /// reads do not show, such as a Secret's.
    pub fn alters(&self, fields: &[&str]) -> bool {
        let before = self.before.as_ref().unwrap_or(&Value::Null);
        fields.iter().any(|field| before["metadata"][field] != self.after["metadata"][field])
    }

    fn is_needed(&self) -> bool {
        self.alters(&["generation", "labels", "annotations", "finalizers", "ownerReferences"])
    }

    pub fn verb(&self) -> (Tone, &'static str) {
        match self.before {
            None => (Tone::Good, "created"),
            Some(_) if self.is_needed() => (Tone::Waiting, "configured"),
            Some(_) => (Tone::Faint, "unchanged"),
        }
    }

    fn line(&self) -> Line {
        let (tone, verb) = self.verb();
        Line::from(format!("{} ", self.manifest.reference())).and(tone, verb)
    }
}

async fn write<'a>(client: &Client, manifest: &'a Manifest, is_dry: bool) -> client::Result<Change<'a>> {
    let record = manifest.reference();
    let mut tries_left = 5;
    loop {
        let before = client.find(&record).await?;
        let call = match &before {
            Some(live) => Call::merge_patch(path_of(&record), &manifest.patch(live)),
            None => Call::post(Query::all(record.kind).within(&record.namespace).path()).body(&manifest.creation()),
        };
        match client.json(call.dry_run(is_dry)).await {
            // The record was created or deleted since it was read, so read it again.
            Err(error) if (error.is_conflict() || error.is_not_found()) && tries_left > 0 => tries_left -= 1,
            answer => return Ok(Change { manifest, before, after: answer? }),
        }
    }
}

/// Has the cluster check every write without storing it.
pub async fn rehearse<'a>(client: &Client, manifests: &'a [Manifest]) -> anyhow::Result<Vec<Change<'a>>> {
    let rank = |manifest: &Manifest| ORDER.iter().position(|kind| *kind == manifest.object.kind());
    let (mut manifests, derived): (Vec<_>, Vec<_>) = manifests.iter().partition(|manifest| rank(manifest).is_some());
    if let Some(first) = derived.first() {
        note!("skipping {} that only Berth writes, such as {}", counted(derived.len(), "record"), first.reference());
    }
    manifests.sort_by_key(|manifest| rank(manifest));
    let calls =
        futures::stream::iter(&manifests).map(|manifest| write(client, manifest, true)).buffered(PARALLEL_CALLS);
    let mut answers = calls.zip(futures::stream::iter(&manifests));
    let mut changes = Vec::new();
    let mut faults = Vec::new();
    while let Some((answer, manifest)) = answers.next().await {
        match answer {
            Err(client::Error::Refused(status)) if matches!(status.code, 400 | 409 | 413 | 422) => {
                match status.causes() {
                    [] => faults.push(manifest.fault("", &status.message)),
                    causes => faults.extend(causes.iter().map(|cause| manifest.fault(&cause.field, &cause.message))),
                }
            }
            answer => changes.push(answer?),
        }
    }
    for change in changes.iter().filter(|change| change.after["metadata"].get("deletionTimestamp").is_some()) {
        let record = change.manifest.reference();
        let remedy = if record.kind == Kind::Volume { "; `berth undelete` does" } else { "" };
        out::warn(format_args!(
            "{record} is being deleted; the change counts until it has gone, and does not bring it back{remedy}"
        ));
    }
    if faults.is_empty() { Ok(changes) } else { Err(select::refuse(Faults(faults))) }
}

/// Makes the writes that [`rehearse`] checked, and returns the records as they were stored.
pub async fn commit(
    client: &Client,
    changes: Vec<Change<'_>>,
    report: impl Fn(&Change),
) -> anyhow::Result<Vec<Object>> {
    let mut written = Vec::new();
    for kind in ORDER {
        let of_kind = changes.iter().filter(|change| change.manifest.object.kind() == kind);
        let calls = futures::stream::iter(of_kind).map(|change @ Change { manifest, before, .. }| async move {
            match before {
                Some(live) if !change.is_needed() => {
                    Ok(Change { manifest, before: before.clone(), after: live.clone() })
                }
                _ => write(client, manifest, false).await.with_context(|| {
                    format!("stopped at {}; applying the same files again is safe", manifest.reference())
                }),
            }
        });
        let mut answers = calls.buffered(PARALLEL_CALLS);
        while let Some(change) = answers.try_next().await? {
            report(&change);
            written.push(client::decode(kind, change.after)?);
        }
    }
    Ok(written)
}

/// Check manifests, without a cluster
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth validate -f manifests/ -R
  berth validate db.yaml -o json    # how the file was read")]
pub struct Validate {
    /// Manifests, as with -f
    #[arg(value_name = "PATH", required_unless_present = "paths")]
    more_paths: Vec<PathBuf>,
    #[command(flatten)]
    files: Files,
    /// Print the records as they were read, with their defaults
    #[arg(short, long, value_enum)]
    output: Option<out::Notation>,
    /// The namespace of records that name none
    #[arg(short, long)]
    namespace: Option<Name>,
}

pub fn validate(mut options: Validate) -> anyhow::Result<()> {
    options.files.paths.append(&mut options.more_paths);
    let manifests = options.files.read(&manifest::Namespace::new(options.namespace, None))?;
    warn_about(&manifests);
    let Some(notation) = options.output else {
        manifests.iter().for_each(|manifest| say!("{} is valid", manifest.reference()));
        return Ok(());
    };
    notation.print_list(manifests.iter().map(Manifest::as_read).collect());
    Ok(())
}

/// Gives the warnings that the cluster would.
fn warn_about(manifests: &[Manifest]) {
    for manifest in manifests {
        for warning in api::warnings(&manifest.object) {
            out::warn(manifest.fault(&warning.path, &warning.message));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Key;

    #[test]
    fn an_allocation_belongs_to_one_job_whatever_others_are_called() {
        let job = |kind, name| job_of(&Ref::new(kind, &Key::new("default", name))).map(|job| job.to_string());
        assert_eq!(job(Kind::Allocation, "db-0-1a2b3").unwrap(), "job/db");
        assert_eq!(job(Kind::Allocation, "db-backup-0-1a2b3").unwrap(), "job/db-backup");
        assert_eq!(job(Kind::Allocation, "db-0-12-1a2b3").unwrap(), "job/db-0");
        assert_eq!(job(Kind::Volume, "db-data-0"), None);
    }
}
