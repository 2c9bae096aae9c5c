//! Waits for records, and meanwhile shows what each of them waits for.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::anyhow;
use tokio::time::{Instant, sleep_until};

use super::exit::Exit;
use super::out::{self, Line, Tone};
use super::screen;
use crate::api::{
    BackupPhase, ConditionStatus, ConditionType, Conditions, Job, JobType, Object, Reason, Ref, Run, RunPhase, Span,
    TransferPhase,
};
use crate::client::Mirror;
use crate::words::cause;

/// Nothing is printed about a wait that ends within this time.
const GRACE: Duration = Duration::from_millis(200);
pub const STALE: &str = "its latest change has not been taken up";

#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    /// What to say after the record's name.
    Done(String),
    Waiting(String),
    /// Waiting longer would not help.
    Failed(String),
}

pub struct Progress {
    timeout: Option<Span>,
    started: Instant,
    is_quiet: bool,
    done: BTreeSet<Ref>,
    waiting: BTreeMap<Ref, String>,
}

impl Progress {
    /// A timeout of zero means no limit, as it does for kubectl.
    pub fn new(timeout: Span) -> Self {
        let timeout = Some(timeout).filter(|timeout| !timeout.0.is_zero());
        Self { timeout, started: Instant::now(), is_quiet: false, done: BTreeSet::new(), waiting: BTreeMap::new() }
    }

    /// For use in scripts. A timeout of zero checks once, and waits are shown only on a terminal.
    pub fn quiet(timeout: Span) -> Self {
        Self { timeout: Some(timeout), is_quiet: true, ..Self::new(timeout) }
    }

    /// Returns once `judge` has found each record done.
    pub async fn follow(
        &mut self,
        mirror: &mut Mirror,
        judge: impl FnMut(&Mirror) -> Vec<(Ref, Standing)>,
    ) -> anyhow::Result<()> {
        let outcome = self.run(mirror, judge).await;
        screen::show(&[]);
        outcome
    }

    async fn run(
        &mut self,
        mirror: &mut Mirror,
        mut judge: impl FnMut(&Mirror) -> Vec<(Ref, Standing)>,
    ) -> anyhow::Result<()> {
        let deadline = self.started + self.timeout.unwrap_or(Span::MAX).0;
        loop {
            let mut waiting = BTreeMap::new();
            for (record, standing) in judge(mirror) {
                match standing {
                    _ if self.done.contains(&record) => {}
                    Standing::Waiting(why) => drop(waiting.insert(record, why)),
                    Standing::Failed(why) => return Err(anyhow!("{record} {why}")),
                    Standing::Done(how) => {
                        out::print(&Line::from(format!("{record} ")).and(Tone::Good, how));
                        self.done.insert(record);
                    }
                }
            }
            if waiting.is_empty() {
                return Ok(());
            }
            if Instant::now() >= deadline {
                return Err(self.late(&waiting).into());
            }
            let mut wake = deadline.min(self.started + GRACE);
            if Instant::now() >= wake {
                self.show(waiting);
                wake = deadline;
            }
            tokio::select! {
                changed = mirror.changed() => drop(changed?),
                () = sleep_until(wake) => {}
            }
        }
    }

    fn show(&mut self, waiting: BTreeMap<Ref, String>) {
        let line =
            |(record, why)| Line::new(Tone::Waiting, "waiting for ").and(Tone::Plain, format_args!("{record}: {why}"));
        if out::is_styled() {
            screen::show(&waiting.iter().take(100).map(line).collect::<Vec<_>>());
        } else if !self.is_quiet {
            let news = waiting.iter().filter(|(record, why)| self.waiting.get(record) != Some(why));
            news.for_each(|news| out::eprint(&line(news)));
        }
        self.waiting = waiting;
    }

    fn late(&self, waiting: &BTreeMap<Ref, String>) -> Exit {
        const SHOWN: usize = 20;
        let mut message = format!("timed out after {}, waiting for", self.timeout.unwrap_or(Span::MAX));
        message.extend(waiting.iter().take(SHOWN).map(|(record, why)| format!("\n  {record}: {why}")));
        if waiting.len() > SHOWN {
            message += &format!("\n  and {} more", waiting.len() - SHOWN);
        }
        Exit::Deadline(message)
    }
}

/// A message if the status was written for an earlier spec than the present one.
pub fn staleness(object: &Object) -> Option<String> {
    (object.observed_generation() < object.metadata().generation).then(|| STALE.into())
}

/// Why the condition is not true for the present spec.
pub fn unmet(object: &Object, r#type: ConditionType) -> Option<String> {
    staleness(object).or_else(|| match object.conditions().get(r#type) {
        Some(condition) => (condition.status == ConditionStatus::False).then(|| cause(condition)),
        None => Some(format!("it has no {type} condition yet")),
    })
}

/// Whether a record has become all that its spec asks.
pub fn readiness(object: &Object) -> Standing {
    let done = |how: &str| Standing::Done(how.into());
    let conditions = object.conditions();
    match (object, staleness(object)) {
        (Object::Secret(_), _) => return done("is ready"),
        (_, Some(why)) => return Standing::Waiting(why),
        (Object::Job(job), _) if job.spec.r#type == JobType::Batch => {
            return match &job.status.run {
                _ if job.spec.schedule.is_some() => done("is scheduled"),
                Some(run) if run.version == job.spec.version() => outcome(job, run),
                _ => unmet(object, ConditionType::Ready).map_or(done("is ready"), Standing::Waiting),
            };
        }
        (Object::Transfer(_) | Object::Backup(_) | Object::Repository(_), _) if has_failed(object) => {
            return Standing::Failed(format!(
                "has failed: {}",
                unmet(object, ConditionType::Ready).unwrap_or_default()
            ));
        }
        _ if conditions.reason() == Some(Reason::Disarmed) => return done("is disarmed"),
        _ if conditions.reason() == Some(Reason::WaitingForFirstUse) => return done("gets its disk at first use"),
        _ => {}
    }
    let update = conditions.get(ConditionType::Updated).and_then(|_| unmet(object, ConditionType::Updated));
    let update = update.or_else(|| conditions.get(ConditionType::Modified).map(cause));
    match (update, growth(conditions), unmet(object, ConditionType::Ready)) {
        (Some(why), ..) | (_, Growth::UnderWay(why), _) | (.., Some(why)) => Standing::Waiting(why),
        (_, Growth::Deferred(why), _) => Standing::Done(format!("is ready, but has not grown yet: {why}")),
        (_, Growth::Done, _) => done("is ready"),
    }
}

fn has_failed(object: &Object) -> bool {
    match object {
        Object::Transfer(transfer) => transfer.status.phase == TransferPhase::Failed,
        Object::Backup(backup) => backup.status.phase == BackupPhase::Failed,
        _ => object.conditions().reason().is_some_and(Reason::is_failure_of_work),
    }
}

/// How a job stands whose copies have had to stop.
pub fn recovery(job: Option<&Object>) -> Standing {
    match job.map(|job| unmet(job, ConditionType::Ready)) {
        Some(why) => why.map_or(Standing::Done("is ready".into()), Standing::Waiting),
        None => Standing::Done("is gone".into()),
    }
}

pub enum Growth {
    Done,
    UnderWay(String),
    /// Nothing happens until the volume is next mounted or next detached, so waiting would not help.
    Deferred(String),
}

pub fn growth(conditions: &Conditions) -> Growth {
    let Some(resized) = conditions.get(ConditionType::Resized).filter(|it| it.status == ConditionStatus::False) else {
        return Growth::Done;
    };
    match resized.reason {
        Reason::GrowsOffline => Growth::Deferred(cause(resized)),
        // Where the volume is mounted, the condition names the Attachment.
        Reason::GrowsOnNode if resized.waiting_for.is_none() => Growth::Deferred(cause(resized)),
        _ => Growth::UnderWay(cause(resized)),
    }
}

/// How a run of a Batch job stands.
pub fn outcome(job: &Job, run: &Run) -> Standing {
    let conditions = [ConditionType::Ready, ConditionType::Complete].map(|r#type| job.status.conditions.get(r#type));
    let why = conditions.into_iter().flatten().find(|condition| condition.status == ConditionStatus::False).map(cause);
    match run.phase {
        RunPhase::Succeeded => Standing::Done(format!("run {} succeeded", run.number)),
        RunPhase::Running => Standing::Waiting(why.unwrap_or_else(|| format!("run {} is under way", run.number))),
        RunPhase::Failed => Standing::Failed(format!("run {} failed: {}", run.number, why.unwrap_or_default())),
    }
}

/// Judges the record that a write returned, once the mirror has caught up with that write.
pub fn after_write(mirror: &Mirror, written: &Object, judge: impl FnOnce(&Object) -> Standing) -> (Ref, Standing) {
    let record = written.reference();
    let written = written.metadata();
    let standing = match mirror.object(&record) {
        Some(object) if object.metadata().resource_version >= written.resource_version => judge(object),
        Some(_) => Standing::Waiting(STALE.into()),
        None => Standing::Waiting("it has not been listed yet, or has been deleted since".into()),
    };
    (record, standing)
}
