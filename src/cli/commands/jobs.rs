//! `berth scale`, `berth run` and `berth rollout`.

use anyhow::{Context, bail};
use serde_json::{Value, json};

use crate::api::{
    Job, JobSpec, JobType, JobVersion, JobVersionSpec, Kind, Object, Reason, RunPhase, Span, Spec, limits,
};
use crate::cli::connect::Cluster;
use crate::cli::select::{self, Selection};
use crate::cli::terminal::exit::{self, bad_input};
use crate::cli::terminal::out::{Table, say};
use crate::cli::terminal::progress::{self, Progress, Standing};
use crate::cli::terminal::time::{after, from_now};
use crate::client::{Call, Client, Mirror, Query, path_of};
use crate::words::{cause, listed};

/// Set how many allocations of a job run
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth scale job/web --replicas 3
  berth scale jobs -l tier=batch --count 0")]
pub struct Scale {
    #[command(flatten)]
    selection: Selection,
    /// The number of allocations; 0 stops them all and keeps their volumes
    #[arg(long, visible_alias = "count", value_name = "N", allow_negative_numbers = true,
          value_parser = clap::value_parser!(u32).range(..=i64::from(limits::COUNT)))]
    replicas: u32,
    /// Every job in the namespace
    #[arg(long)]
    all: bool,
}

pub async fn scale(options: Scale) -> anyhow::Result<()> {
    let session = options.selection.cluster.session()?;
    let (found, missing) = options.selection.deliberate_targets(&session, options.all)?.fetch(&session).await?;
    exit::all_found(missing)?;
    let is_scalable = |object: &&Object| JobSpec::find_in(object).is_some_and(|job| job.spec.r#type != JobType::System);
    if let Some(other) = found.iter().find(|object| !is_scalable(object)) {
        return Err(bad_input(format!(
            "{} has no count; only Service and Batch jobs can be scaled",
            other.reference()
        )));
    }
    if found.is_empty() {
        bail!("no job matches");
    }
    for record in found.iter().map(Object::reference) {
        let patch = json!({"spec": {"replicas": options.replicas}});
        session.client.json::<Value>(Call::merge_patch(path_of(&record) + "/scale", &patch)).await?;
        say!("{record} scaled to {}", options.replicas);
    }
    Ok(())
}

#[derive(clap::Args)]
pub struct OneJob {
    /// job/NAME, or just NAME
    #[arg(value_name = "JOB", required = true, num_args = 1..=2)]
    words: Vec<String>,
    #[command(flatten)]
    cluster: Cluster,
}

impl OneJob {
    async fn fetch(&self) -> anyhow::Result<(Client, Job)> {
        let session = self.cluster.session()?;
        let job = session.client.get(&select::one(&self.words, &[Kind::Job], &session.namespace)?.key()).await?;
        Ok((session.client, job))
    }
}

async fn follow(client: &Client, job: Job, timeout: Span, judge: impl Fn(&Job) -> Standing) -> anyhow::Result<()> {
    let mut mirror = Mirror::open(client, &[Query::one(&job.reference())]).await?;
    let standing = |mirror: &Mirror| match mirror.get::<JobSpec>(&job.key()) {
        Some(now) if now.uid() != job.uid() => Standing::Failed("has been replaced".into()),
        Some(now) if now.status.observed_generation >= job.metadata.generation.max(now.metadata.generation) => {
            judge(now)
        }
        Some(_) => Standing::Waiting(progress::STALE.into()),
        None => Standing::Failed("has been deleted".into()),
    };
    Progress::new(timeout).follow(&mut mirror, |mirror| vec![(job.reference(), standing(mirror))]).await
}

/// Run a Batch job now
///
/// Runs never overlap, so it starts once a run that is under way has ended.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth run job/backup --wait")]
pub struct RunJob {
    #[command(flatten)]
    job: OneJob,
    /// Wait for the run to end, and fail if it does
    #[arg(long)]
    wait: bool,
    /// How long to wait; 0 is no limit. The run goes on regardless
    #[arg(long, default_value = "0s", requires = "wait", value_name = "DURATION")]
    timeout: Span,
}

pub async fn run(options: RunJob) -> anyhow::Result<()> {
    let (client, job) = options.job.fetch().await?;
    if job.spec.r#type != JobType::Batch {
        bail!(
            "{} is a {} job, which always runs; `berth rollout restart` starts it afresh",
            job.reference(),
            job.spec.r#type
        );
    }
    let requested = Some(after(job.spec.run_requested_at));
    let job: Job = client.patch(&job.key(), &json!({"spec": {"runRequestedAt": requested}})).await?;
    say!("{} run requested", job.reference());
    if !options.wait {
        return Ok(());
    }
    let judge = |job: &Job| match &job.status.run {
        Some(run) if run.requested_at >= requested => progress::outcome(job, run),
        Some(run) if run.phase == RunPhase::Running => Standing::Waiting(format!("run {} has yet to end", run.number)),
        _ => Standing::Waiting("the run has not begun".into()),
    };
    follow(&client, job, options.timeout, judge).await
}

/// Follow, list, undo or repeat the updates of a job
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth rollout status job/web
  berth rollout history job/web
  berth rollout undo job/web --to-revision 2")]
pub struct Rollout {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Wait until every allocation runs the current version and is ready; fail if the update stalls
    Status {
        #[command(flatten)]
        job: OneJob,
        /// How long to wait; 0 is no limit
        #[arg(long, default_value = "0s", value_name = "DURATION")]
        timeout: Span,
    },
    /// List the versions that are kept
    History {
        #[command(flatten)]
        job: OneJob,
        /// Print the tasks of this revision
        #[arg(long, value_name = "N")]
        revision: Option<u64>,
    },
    /// Go back to an earlier version of the tasks
    Undo {
        #[command(flatten)]
        job: OneJob,
        /// The revision to go back to [default: the one before]
        #[arg(long, value_name = "N")]
        to_revision: Option<u64>,
    },
    /// Replace every allocation, at the pace of an update
    Restart(OneJob),
}

pub async fn rollout(options: Rollout) -> anyhow::Result<()> {
    use Action::{History, Restart, Status, Undo};
    let (Status { job, .. } | History { job, .. } | Undo { job, .. } | Restart(job)) = &options.action;
    let (client, job) = job.fetch().await?;
    match options.action {
        Status { timeout, .. } => follow(&client, job, timeout, rollout_standing).await?,
        History { revision: None, .. } => history(&job, &versions(&client, &job).await?).print(),
        History { revision, .. } => {
            let versions = versions(&client, &job).await?;
            crate::cli::terminal::out::Notation::Yaml
                .print(&serde_json::to_value(&chosen(&job, &versions, revision)?.spec)?);
        }
        Undo { to_revision, .. } => {
            let versions = versions(&client, &job).await?;
            let old = &chosen(&job, &versions, to_revision)?.spec;
            client.patch::<JobSpec>(&job.key(), &json!({"spec": rollback(&job.spec, old)})).await?;
            say!("{} rolled back to revision {}", job.reference(), old.revision);
        }
        Restart(_) => {
            client
                .patch::<JobSpec>(&job.key(), &json!({"spec": {"restartedAt": after(job.spec.restarted_at)}}))
                .await?;
            say!("{} restarted", job.reference());
        }
    }
    Ok(())
}

fn rollout_standing(job: &Job) -> Standing {
    if let Some(stalled) = job.status.conditions.iter().find(|condition| condition.reason == Reason::RolloutStalled) {
        return Standing::Failed(format!(
            "has stalled: {}; `berth why {}` says what to do",
            cause(stalled),
            job.reference()
        ));
    }
    match progress::readiness(&job.clone().into()) {
        Standing::Done(_) => Standing::Done(format!("successfully rolled out (revision {})", job.status.revision)),
        other => other,
    }
}

/// The job's stored versions, oldest first.
async fn versions(client: &Client, job: &Job) -> anyhow::Result<Vec<JobVersion>> {
    let query = Query::all(Kind::JobVersion).within(&job.metadata.namespace).field("spec.job", job.name());
    let mut versions: Vec<JobVersion> = client.list(&query).await?;
    versions.retain(|version| version.metadata.is_owned_by(job.uid()));
    versions.sort_by_key(|version| version.spec.revision);
    Ok(versions)
}

fn chosen<'a>(job: &Job, versions: &'a [JobVersion], revision: Option<u64>) -> anyhow::Result<&'a JobVersion> {
    let Some(revision) = revision else {
        let previous = versions.iter().rfind(|version| version.spec.version != job.spec.version());
        return previous.with_context(|| format!("{} has no earlier version", job.reference()));
    };
    versions.iter().find(|version| version.spec.revision == revision).with_context(|| {
        let kept = listed(versions.iter().map(|version| version.spec.revision));
        format!("{} has no revision {revision}; it has {kept}", job.reference())
    })
}

fn history(job: &Job, versions: &[JobVersion]) -> Table {
    let mut table = Table::new(["REVISION", "VERSION", "CREATED", "RUNS", "NOTE"]);
    for JobVersion { metadata, spec, .. } in versions {
        let runs = listed(spec.tasks.iter().filter_map(|task| task.image.as_ref().or(task.command.first())));
        let current = (spec.version == job.spec.version()).then(|| "current".to_owned());
        let restarted = spec.restarted_at.map(|time| format!("restarted {}", from_now(time)));
        let created = metadata.creation_timestamp.map(from_now).unwrap_or_default();
        let note = listed(current.into_iter().chain(restarted));
        table.row([spec.revision.to_string(), spec.version.to_string(), created, runs, note]);
    }
    table
}

/// The patch that takes the job back to `old`. A volume template that the job still has keeps its present spec, because
/// a disk that has grown cannot shrink.
fn rollback(now: &JobSpec, old: &JobVersionSpec) -> Value {
    let mut templates = old.volume_templates.clone();
    for template in &mut templates {
        if let Some(present) = now.template(&template.name) {
            template.spec = present.spec.clone();
        }
    }
    json!({"tasks": old.tasks, "volumeTemplates": templates, "restartedAt": old.restarted_at})
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::terminal::time::now;

    #[test]
    fn a_rollback_restores_the_version_but_shrinks_no_volume() {
        let spec = |program: &str, capacity: &str| -> JobSpec {
            let template = json!({"name": "data", "spec": {"plugin": "p", "capacity": capacity}});
            serde_json::from_value(
                json!({"tasks": [{"name": "t", "command": [program]}], "volumeTemplates": [template]}),
            )
            .unwrap()
        };
        let then = spec("old", "1Gi");
        let later = JobSpec { restarted_at: Some(now()), ..spec("new", "2Gi") };
        let old = JobVersionSpec {
            job: "db".into(),
            revision: 1,
            version: then.version(),
            tasks: then.tasks,
            volume_templates: then.volume_templates,
            restarted_at: None,
        };
        let mut patched = serde_json::to_value(&later).unwrap();
        json_patch::merge(&mut patched, &rollback(&later, &old));
        assert_eq!(serde_json::from_value::<JobSpec>(patched).unwrap(), spec("old", "2Gi"));
    }
}
