//! `berth logs`.

use crate::api::{LastLogs, check_name};
use crate::client::Call;
use crate::server::LAST_LOGS_PATH;
use anyhow::ensure;
use std::io::IsTerminal;

use anyhow::{anyhow, bail};
use futures::StreamExt;

use super::tail::{Follower, Reading, Source, has_started};
use crate::api::{Allocation, AllocationSpec, ConditionType, Kind, Name, Object, Ref, RunPhase, TaskStatus};
use crate::cli::connect::{Cluster, Session, warn_once};
use crate::cli::select;
use crate::cli::terminal::exit::{self, Exit, bad_input};
use crate::cli::terminal::out::{self, Line, Tone, note};
use crate::cli::terminal::progress;
use crate::client::{Mirror, Query};
use crate::words::listed;

const MAX_FOLLOWED: usize = 100;
/// The last four have workers.
const KINDS: [Kind; 6] = [Kind::Job, Kind::Allocation, Kind::Transfer, Kind::Backup, Kind::Repository, Kind::Volume];

/// Print what the tasks of a job or an allocation have written
///
/// For a transfer, a backup, a repository or a volume that is being restored, it prints the logs of the workers.
/// Where there are several allocations or tasks, each line begins with its source.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth logs job/db -f
  berth logs job/db -c postgres --tail 50
  berth logs job/db --previous    # the run before a crash
  berth logs backup/nightly")]
pub struct Options {
    /// KIND/NAME, or just the name of a job or an allocation
    #[arg(value_name = "RECORD", required = true, num_args = 1..=2)]
    words: Vec<String>,
    /// Only this task
    #[arg(short = 'c', long, alias = "container")]
    task: Option<Name>,
    /// Only the allocation with this index
    #[arg(long, value_name = "N")]
    index: Option<u32>,
    /// Go on printing, through restarts and moves
    #[arg(short, long)]
    follow: bool,
    /// Begin this many lines from the end of each log [default: all]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    tail: Option<i64>,
    /// The run before the latest
    #[arg(short, long, conflicts_with = "follow")]
    previous: bool,
    /// The last lines of allocations that were removed within the past hour
    #[arg(long, conflicts_with_all = ["follow", "previous"])]
    stopped: bool,
    /// Begin each line with its source even if there is only one
    #[arg(long)]
    prefix: bool,
    #[command(flatten)]
    cluster: Cluster,
}

/// A job's allocations, a record's workers, or one allocation.
pub struct Selection {
    pub record: Ref,
    query: Query,
    /// Sorted by the job's run, then by index, then by age.
    pub allocations: Vec<Allocation>,
}

impl Selection {
    pub async fn find(session: &Session, words: &[String], index: Option<u32>) -> anyhow::Result<Self> {
        let mut record = select::one(words, &KINDS, &session.namespace)?;
        let as_allocation = Ref { kind: Kind::Allocation, ..record.clone() };
        if words == [record.name.as_str()] && session.client.find(&as_allocation).await?.is_some() {
            record = as_allocation;
        }
        let query = match record.kind {
            Kind::Job => Query::allocations_of(&record.key()),
            Kind::Allocation => Query::one(&record),
            _ => Query::workers_of(&record),
        };
        let mut allocations: Vec<Allocation> = session.client.list(&query).await?;
        if allocations.is_empty() {
            session.client.object(&record).await?;
        }
        if let Some(index) = index.filter(|_| !allocations.is_empty()) {
            let indexes: std::collections::BTreeSet<_> =
                allocations.iter().map(|allocation| allocation.spec.index).collect();
            allocations.retain(|allocation| allocation.spec.index == index);
            ensure!(
                !allocations.is_empty(),
                "{record} has no allocation with the index {index}; it has {}",
                listed(indexes)
            );
        }
        allocations.sort_by_key(|allocation| {
            (allocation.spec.run, allocation.spec.index, allocation.metadata.creation_timestamp)
        });
        Ok(Self { record, query, allocations })
    }

    pub fn check_task(&self, name: Option<&Name>) -> anyhow::Result<()> {
        let tasks = self.allocations.iter().flat_map(|allocation| allocation.spec.tasks.iter());
        let names: std::collections::BTreeSet<_> = tasks.map(|task| &task.name).collect();
        match name.filter(|name| !names.is_empty() && !names.contains(name)) {
            Some(name) => Err(bad_input(format!("{} has no task {name:?}; it has {}", self.record, listed(names)))),
            None => Ok(()),
        }
    }

    /// An error that says that the record has no `what`, and what the record waits for.
    pub async fn lacks(&self, session: &Session, what: &str) -> anyhow::Error {
        let object = session.client.object(&self.record).await.ok();
        let why = object.and_then(|object| progress::unmet(&object, ConditionType::Ready));
        anyhow!("{} has no {what}{}", self.record, why.map(|why| format!(": {why}")).unwrap_or_default())
    }
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let session = options.cluster.session()?;
    if options.stopped {
        return print_stopped(&session, &options).await;
    }
    let selected = match Selection::find(&session, &options.words, options.index).await {
        // The record may have gone only a moment ago.
        Err(error) if error.downcast_ref().is_some_and(crate::client::Error::is_not_found) => {
            let has_stopped = last_logs(&session, &options).await.is_ok_and(|last| !last.logs.is_empty());
            return Err(if has_stopped { anyhow!("{error}; --stopped prints its last lines") } else { error });
        }
        found => found?,
    };
    selected.check_task(options.task.as_ref())?;
    let tail = options.tail.and_then(|lines| u64::try_from(lines).ok());
    if options.follow {
        return follow(&session, &selected, &options, tail).await;
    }
    let started = options.tasks(selected.allocations.iter()).filter(|(_, task)| has_started(task));
    // With --previous, tasks that have never restarted are skipped, as long as at least one task has restarted.
    let (restarted, fresh): (Vec<_>, Vec<_>) = started.partition(|(_, task)| !options.previous || task.restarts > 0);
    let tasks = if restarted.is_empty() { fresh } else { restarted };
    if tasks.is_empty() {
        return Err(selected.lacks(&session, "task that has started").await);
    }
    let has_prefix = options.prefix || options.tasks(selected.allocations.iter()).count() > 1;
    let mut outcome = Ok(());
    for source in tasks.iter().map(|(allocation, task)| Source::new(allocation, &task.name)) {
        let mut pieces = source.read(&session.client, Reading { follow: false, tail, previous: options.previous });
        while let Some(piece) = out::unless_closed(pieces.next()).await.flatten() {
            match piece {
                Ok(lines) => print(has_prefix.then_some(&source.label), &lines),
                Err(error) => outcome = Err(report(&source, &error)),
            }
        }
    }
    outcome
}

async fn last_logs(session: &Session, options: &Options) -> anyhow::Result<LastLogs> {
    let Ref { namespace, name, .. } = select::one(&options.words, &KINDS[..2], &session.namespace)?;
    [&namespace, &name].into_iter().try_for_each(|name| check_name(Kind::Allocation, name)).map_err(bad_input)?;
    let mut last: LastLogs = session.client.json(Call::get(format!("{LAST_LOGS_PATH}/{namespace}/{name}"))).await?;
    last.logs.retain(|log| {
        options.index.is_none_or(|index| log.index == index)
            && options.task.as_ref().is_none_or(|task| log.task == *task)
    });
    Ok(last)
}

async fn print_stopped(session: &Session, options: &Options) -> anyhow::Result<()> {
    let LastLogs { logs, missing } = last_logs(session, options).await?;
    missing.iter().for_each(out::warn);
    ensure!(!logs.is_empty(), "no node has such a log; each keeps them for an hour, or until its agent restarts");
    let tail = options.tail.and_then(|lines| usize::try_from(lines).ok()).unwrap_or(usize::MAX);
    for log in &logs {
        let label = (options.prefix || logs.len() > 1).then(|| format!("{}/{}", log.allocation, log.task));
        let lines: Vec<_> = log.text.split_inclusive('\n').collect();
        lines[lines.len().saturating_sub(tail)..].iter().for_each(|line| print(label.as_deref(), line.as_bytes()));
    }
    Ok(())
}

impl Options {
    fn tasks<'a>(
        &self,
        allocations: impl Iterator<Item = &'a Allocation>,
    ) -> impl Iterator<Item = (&'a Allocation, &'a TaskStatus)> {
        let allocations =
            allocations.filter(|allocation| self.index.is_none_or(|index| allocation.spec.index == index));
        let tasks =
            allocations.flat_map(|allocation| allocation.status.tasks.iter().map(move |task| (allocation, task)));
        tasks.filter(|(_, task)| self.task.as_ref().is_none_or(|wanted| *wanted == task.name))
    }
}

async fn follow(
    session: &Session,
    selected: &Selection,
    options: &Options,
    mut tail: Option<u64>,
) -> anyhow::Result<()> {
    let mut queries = vec![selected.query.clone()];
    queries.extend((selected.record.kind != Kind::Allocation).then(|| Query::one(&selected.record)));
    let mut mirror = Mirror::open(&session.client, &queries).await?;
    let mut follower = Follower::new(&session.client, MAX_FOLLOWED);
    let mut has_prefix = options.prefix;
    let mut outcome = Ok(());
    if options.tasks(mirror.all()).all(|(_, task)| !has_started(task)) && !is_over(&mirror, &selected.record) {
        note!("waiting for a task of {} to start", selected.record);
    }
    loop {
        // --tail applies only to the first pass, so a run that begins later is shown whole.
        if !follower.cover(options.tasks(mirror.all()), tail.take()) {
            bail!("{} has more than {MAX_FOLLOWED} tasks to follow; name an allocation or a task", selected.record);
        }
        has_prefix |= follower.open_streams() > 1 || options.tasks(mirror.all()).count() > 1;
        if follower.open_streams() == 0 && is_over(&mirror, &selected.record) {
            if let Some(source) = follower.cut_off() {
                bail!("the end of the log of {} was missed; read it without --follow", source.label);
            }
            return outcome;
        }
        let until_change = async {
            while !out::is_closed() {
                tokio::select! {
                    changed = mirror.changed() => return changed.map(drop),
                    next = follower.next() => match next {
                        Some((source, Ok(lines))) => print(has_prefix.then_some(&source.label), &lines),
                        Some((_, Err(error))) if error.is_not_found() => {}
                        Some((source, Err(error))) if error.is_transient() => {
                            warn_once(&format!("lines of {} are being missed until it can be reached: {error}", source.label));
                        }
                        Some((source, Err(error))) => outcome = Err(report(&source, &error)),
                        None => break,
                    },
                }
            }
            Ok(())
        };
        if out::unless_closed(until_change).await.transpose()?.is_none() {
            return Ok(());
        }
    }
}

/// Whether the record has finished or is gone, so that no more lines will come.
fn is_over(mirror: &Mirror, record: &Ref) -> bool {
    match mirror.object(record) {
        Some(Object::Allocation(allocation)) => allocation.status.phase.is_finished(),
        Some(Object::Job(job)) => {
            let has_run = job.status.run.as_ref().is_some_and(|run| {
                let is_latest = run.requested_at >= job.spec.run_requested_at && run.version == job.spec.version();
                is_latest && run.phase != RunPhase::Running
            });
            has_run && mirror.all::<AllocationSpec>().all(|allocation| allocation.status.phase.is_finished())
        }
        Some(Object::Transfer(transfer)) if transfer.is_under_way() => false,
        Some(Object::Backup(backup)) if backup.is_being_taken() => false,
        _ => mirror
            .all::<AllocationSpec>()
            .all(|allocation| allocation.status.phase.is_finished() || !allocation.is_worker()),
    }
}

fn report(source: &Source, error: &crate::client::Error) -> anyhow::Error {
    exit::complain(format_args!("the log of {}: {error}", source.label));
    Exit::Silent(1).into()
}

/// A file or a pipe gets the task's bytes as they are.
fn print(source: Option<&str>, lines: &[u8]) {
    let prefix = source.map(|source| format!("[{source}] ")).unwrap_or_default();
    if std::io::stdout().is_terminal() {
        for line in String::from_utf8_lossy(lines).lines() {
            out::print(&Line::new(Tone::Accent, &prefix).and(Tone::Plain, line));
        }
    } else if source.is_some() {
        let lines = lines.strip_suffix(b"\n").unwrap_or(lines).split(|byte| *byte == b'\n');
        out::raw(&lines.flat_map(|line| [prefix.as_bytes(), line, b"\n"]).collect::<Vec<_>>().concat());
    } else {
        out::raw(lines);
    }
}
