//! A Repository's upkeep: opening it, listing it, removing backups from it, and saving the cluster's records there.
//!
//! Upkeep happens in rounds, each with one worker. A round never overlaps this cluster's backups and restores, so any lock
//! of this cluster that it finds is stale.

mod listing;

use std::time::Duration;

use super::cause::waiting_on;
use super::draft::{Draft, Topic, release};
use super::halt::{Halt, lasting};
use super::timetable::Timetable;
use super::worker::{self, Order, Post, use_repository};
use super::{moments, reach};
use crate::api::{
    Allocation, Assignment, Backup, Name, Reason, Repository, Upkeep, Wait, WorkerRole, backoff, short_digest,
};
use crate::view::{View, global};

const FORGOTTEN_PER_ROUND: usize = 200;

pub fn plan(draft: &mut Draft, stored: &Repository) {
    let mut repository = stored.clone();
    let verdict = if stored.is_deleting() && !stored.status.in_upkeep && owed(draft.view, stored).is_empty() {
        retire(draft, &mut repository)
    } else {
        tend(draft, &mut repository)
    };
    draft.set_ready(&mut repository, verdict);
    if draft.has_writes() {
        draft.write(stored.clone());
    }
    draft.save(stored, repository);
}

/// A digest of all that decides which repository is reached, and how. Restored records lack the latest backups.
pub fn settings(view: &View, repository: &Repository) -> Name {
    let secret = view.secrets.get(&repository.secret()).map(|secret| (secret.uid(), secret.metadata.generation));
    let spec = &repository.spec;
    short_digest(&(&spec.url, &spec.image, spec.read_only, spec.refreshed_at, secret, view.epoch_number()), 10)
}

/// The snapshots to remove.
fn owed(view: &View, repository: &Repository) -> Vec<Name> {
    let backups = view.backups_to_forget(&repository.key()).iter().filter(|_| !repository.spec.read_only);
    backups.filter_map(|backup| backup.status.id.clone()).take(FORGOTTEN_PER_ROUND).collect()
}

fn tend(draft: &mut Draft, repository: &mut Repository) -> Result<(), Wait> {
    follow_schedule(draft, repository);
    use_repository(draft, repository.name())?;
    let settings = settings(draft.view, repository);
    if repository.status.in_upkeep {
        match run_round(draft, repository, &settings) {
            Err(Halt::Wait(wait)) => {
                draft.follow_wait(&wait);
                return verdict(repository, &settings, wait);
            }
            Err(Halt::Fail(cause)) => {
                let cause = naming_lost_worker(draft.view, repository, cause);
                draft.warn(repository, "Failed", cause.message.clone());
                repository.status.failure = Some(lasting(cause));
                repository.status.failures = repository.status.failures.saturating_add(1);
            }
            Ok(()) => (repository.status.failure, repository.status.failures) = (None, 0),
        }
        repository.status.in_upkeep = false;
        repository.status.tried = settings.clone();
        // The backups that have waited for this round get their turn before the next one.
        return verdict(repository, &settings, Wait::new(Reason::Working, "it is being listed"));
    }

    let status = &repository.status;
    let has_work =
        status.listed != settings || status.records_due || status.prune_due || !owed(draft.view, repository).is_empty();
    if !has_work && status.failure.is_none() {
        return Ok(());
    }
    let wait = await_turn(draft, repository, &settings).err().unwrap_or_else(|| {
        let status = &mut repository.status;
        if status.tried != settings {
            status.cursor = Name::default();
        }
        status.in_upkeep = true;
        status.rounds += 1;
        Wait::new(Reason::Working, "it is being opened")
    });
    draft.follow_wait(&wait);
    verdict(repository, &settings, wait)
}

/// A Repository is ready once it has been listed, for as long as no round fails.
fn verdict(repository: &Repository, settings: &Name, wait: Wait) -> Result<(), Wait> {
    let status = &repository.status;
    match &status.failure {
        Some(failure) if status.tried == *settings => Err(failure.clone()),
        None if status.listed == *settings && !repository.is_deleting() => Ok(()),
        _ => Err(wait),
    }
}

fn follow_schedule(draft: &mut Draft, repository: &mut Repository) {
    let is_deleting = repository.is_deleting();
    let status = &mut repository.status;
    let Some(records) = repository.spec.records.as_ref().filter(|_| !is_deleting) else {
        (status.records_due, status.next_records_time) = (false, None);
        return;
    };
    let last_served = status.last_records_time;
    let timetable = Timetable { cron: &records.cron, time_zone: records.time_zone.as_deref(), last_served };
    status.records_due |= timetable.is_due(draft, &mut status.next_records_time);
}

fn other_workers<'a>(view: &'a View, repository: &Repository) -> impl Iterator<Item = &'a Allocation> + use<'a> {
    let all = view.workers_in_repository(&repository.key()).iter();
    all.map(AsRef::as_ref).filter(|worker| !worker.status.phase.is_finished())
}

/// A lock that a round could not clear may be that of a worker on a lost node.
fn naming_lost_worker(view: &View, repository: &Repository, mut cause: Wait) -> Wait {
    let lost = other_workers(view, repository).find(|worker| reach::absence(view, &worker.spec.node).is_some());
    if let Some(worker) = lost.filter(|_| cause.reason == Reason::RepositoryLocked) {
        let (worker, node) = (worker.reference(), &worker.spec.node);
        cause.message += &format!("; that may be {worker}, whose node {node} is lost");
    }
    cause
}

/// Succeeds if a round may begin.
fn await_turn(draft: &mut Draft, repository: &Repository, settings: &Name) -> Result<(), Wait> {
    let view = draft.view;
    let last = worker::current(view, repository.uid(), WorkerRole::Upkeep);
    if let Some(last) = last.filter(|_| repository.status.failure.is_some() && repository.status.tried == *settings) {
        let pause = backoff(repository.status.failures, Duration::from_secs(5), Duration::from_secs(900));
        let waited = if last.status.phase.is_finished() {
            moments::since_finished(draft, last)
        } else {
            moments::since_placed(draft, last)
        };
        if waited < pause {
            moments::wake_after(draft, pause - waited);
            return Err(Wait::new(Reason::Working, "it is tried again soon"));
        }
    }
    let is_in_the_way =
        |other: &&Allocation| !other.has_role(WorkerRole::Upkeep) && reach::absence(view, &other.spec.node).is_none();
    match other_workers(view, repository).find(is_in_the_way) {
        Some(other) => Err(waiting_on(draft, other, Reason::Working, "is using it, and its upkeep comes next")),
        None => Ok(()),
    }
}

fn run_round(draft: &mut Draft, repository: &mut Repository, settings: &Name) -> Result<(), Halt> {
    let view = draft.view;
    let mut post = Post::new(repository, WorkerRole::Upkeep, short_digest(&(settings, repository.status.rounds), 10));
    post.namespace = repository.secret().namespace;
    let report = worker::run(draft, post, |draft| {
        let (stored, access) = use_repository(draft, repository.name())?;
        let present = other_workers(view, stored).find(|it| reach::absence(view, &it.spec.node).is_none());
        if let Some(other) = present {
            return Err(worker::stop_all(draft, stored.uid())
                .err()
                .unwrap_or_else(|| waiting_on(draft, other, Reason::Working, "is using it"))
                .into());
        }
        let status = &repository.status;
        let upkeep = Upkeep {
            repository: access,
            may_initialise: !stored.spec.read_only && status.opened != stored.spec.url,
            is_read_only: stored.spec.read_only,
            is_alone: other_workers(view, stored).next().is_none(),
            forget: owed(view, stored),
            prunes: status.prune_due && !stored.spec.read_only,
            saves_records: status.records_due,
            records_kept: stored.spec.records.as_ref().and_then(|records| records.keep),
            list_after: (status.listed != *settings).then(|| status.cursor.clone()),
        };
        Ok(Order { assignment: Assignment::Upkeep(upkeep.into()), disk: None, repository: Some(stored) })
    })?;
    let done = worker::current(view, repository.uid(), WorkerRole::Upkeep).and_then(|worker| worker.assignment());
    let Some(Assignment::Upkeep(done)) = done else { return Ok(()) };

    listing::take_in(draft, repository, done, report)?;
    let status = &mut repository.status;
    status.opened = repository.spec.url.clone();
    status.prune_due &= !done.prunes && !done.is_read_only;
    if done.saves_records {
        (status.records_due, status.last_records_time) = (false, Some(draft.now));
    }
    match report.backups.last().filter(|_| report.has_more) {
        Some(last) => status.cursor = last.id.clone(),
        None if done.list_after.is_some() => (status.cursor, status.listed) = (Name::default(), settings.clone()),
        None => {}
    }
    Ok(())
}

/// Succeeds unless a round is under way. Whoever then places a worker must rewrite the Repository.
pub fn await_upkeep(draft: &Draft, repository: &Repository) -> Result<(), Wait> {
    if !repository.status.in_upkeep {
        return Ok(());
    }
    let worker = worker::current(draft.view, repository.uid(), WorkerRole::Upkeep);
    let name = repository.reference();
    Err(match worker.filter(|worker| worker.is_wanted()) {
        Some(worker) => {
            Wait::new(Reason::RepositoryNotReady, format!("{name} is being listed or pruned by {}", worker.reference()))
                .on(name)
        }
        None => waiting_on(draft, repository, Reason::RepositoryNotReady, "is being listed or pruned"),
    })
}

/// Asks for a round of upkeep, if an upload's failure says that something is wrong with the Repository.
pub fn doubt(draft: &mut Draft, name: &Name, failure: &Wait) {
    let Some(repository) = draft.view.repositories.get(&global(name)).filter(|it| it.status.failure.is_none()) else {
        return;
    };
    if failure.reason.is_about_repository() {
        try_again(draft, repository);
    } else if failure.reason == Reason::NoSpace {
        let mut full = Repository::clone(repository);
        full.status.prune_due = true;
        draft.write(full);
    }
}

pub fn try_again(draft: &mut Draft, repository: &Repository) {
    let mut doubted = repository.clone();
    (doubted.status.listed, doubted.status.tried) = Default::default();
    draft.write(doubted);
}

/// Removes the records of the Repository's Backups. Their data stays, whatever their `reclaim` says.
fn retire(draft: &mut Draft, repository: &mut Repository) -> Result<(), Wait> {
    let mut remaining = None;
    for backup in draft.view.backups_in_repository(&repository.key()) {
        draft.watch(Topic::Record(backup.reference()));
        remaining = Some(waiting_on(draft, backup, Reason::StillNeeded, "goes first"));
        if !backup.is_deleting() {
            let mut retained = Backup::clone(backup);
            retained.spec.reclaim = crate::api::Reclaim::Retain;
            retained.metadata.generation += 1;
            if !draft.try_delete(retained.into()) {
                break;
            }
        }
    }
    Err(remaining.unwrap_or_else(|| release(repository)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{AllocationSpec, Key, Object, RepositoryAccess, RepositorySpec, Work};

    #[test]
    fn a_lock_is_put_down_to_a_lost_worker_only_while_there_is_one() {
        let repository = Repository::new(&Key::global("offsite"), RepositorySpec::default());
        let upkeep = Upkeep {
            repository: RepositoryAccess {
                name: "offsite".into(),
                uid: repository.uid(),
                url: "/offsite".into(),
                secrets: Default::default(),
            },
            may_initialise: false,
            is_read_only: false,
            is_alone: true,
            forget: Vec::new(),
            prunes: true,
            saves_records: false,
            records_kept: None,
            list_after: None,
        };
        let assignment = Assignment::Upkeep(upkeep.into());
        let work = Some(Work { assignment, path: None, mode: Default::default(), borrowed: None }.into());
        let spec = AllocationSpec { node: "a".into(), work, ..Default::default() };
        let worker = Object::from(Allocation::new(&Key::new("default", "prune"), spec));
        let said = |view: &View, reason| naming_lost_worker(view, &repository, Wait::new(reason, "no")).message;

        let mut view = View::default();
        assert_eq!(said(&view, Reason::RepositoryLocked), "no");
        view.apply(&worker.reference(), Some(worker));
        assert_eq!(said(&view, Reason::RepositoryLocked), "no; that may be allocation/prune, whose node a is lost");
        assert_eq!(said(&view, Reason::WrongPassword), "no");
    }
}
