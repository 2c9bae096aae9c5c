//! Workers: allocations without a Job, which a Transfer, Backup, Repository or Volume places to do one piece of work.
//!
//! Every assignment can be done twice without harm, so a worker that ends without a final report is simply replaced. One
//! that has reported is kept, for its log and as the memory of its outcome.

mod order;
mod visit;

use std::sync::Arc;
use std::time::Duration;

pub use order::{Disk, Order, disk_in_use, use_repository};
pub use visit::visit;

use super::cause::waiting_on;
use super::draft::Draft;
use super::halt::Halt;
use super::job::{FAILED_ON_ANNOTATION, failed_on};
use super::volume::claim_of;
use super::{moments, reach};
use crate::api::{
    Allocation, AllocationPhase, Key, Name, Object, OwnerReference, Reason, Record, Spec, Standing, Uid, Wait,
    WorkReport, WorkerRole, backoff,
};
use crate::view::{View, uid_key};

/// After this many workers have ended without a report, the work is taken to be what ends them.
const MOST_INTERRUPTIONS: u64 = 20;

/// A piece of work that needs one worker.
pub struct Post {
    /// The worker stays until all of them are gone.
    pub owners: Vec<OwnerReference>,
    pub namespace: Name,
    pub role: WorkerRole,
    /// A worker that was placed under other inputs is replaced.
    pub inputs: Name,
}

impl Post {
    pub fn new<S: Spec>(owner: &Record<S>, role: WorkerRole, inputs: Name) -> Self {
        let owners = vec![OwnerReference::new(S::KIND, &owner.metadata)];
        Self { owners, namespace: owner.metadata.namespace.clone(), role, inputs }
    }
}

/// The worker of `owner` in this role, unless it has been told to stop.
pub fn current(view: &View, owner: Uid, role: WorkerRole) -> Option<&Arc<Allocation>> {
    view.workers_of(&uid_key(owner)).iter().find(|worker| worker.has_role(role) && !worker.is_deleting())
}

pub fn final_report(worker: &Allocation) -> Option<&WorkReport> {
    worker.status.work.as_deref().filter(|report| report.is_final)
}

/// Keeps one worker at the post, and gives its report once it has succeeded. `order` is asked what a new worker is to
/// do, and may say what to wait for first.
pub fn run<'a>(
    draft: &mut Draft<'a>,
    post: Post,
    order: impl FnOnce(&mut Draft<'a>) -> Result<Order<'a>, Halt>,
) -> Result<&'a WorkReport, Halt> {
    let earlier = post.owners.first().and_then(|owner| current(draft.view, owner.uid, post.role));
    let mut unfit = Vec::new();
    let mut interruptions = 0;
    let mut failure_elsewhere = None;
    match earlier {
        Some(worker) if worker.spec.version != post.inputs => draft.delete(Object::Allocation(worker.clone())),
        Some(worker) => {
            unfit = failed_on(worker);
            interruptions = worker.spec.run;
            match judge(draft, worker)? {
                Ending::Succeeded(report) => return Ok(report),
                Ending::Interrupted => interruptions += 1,
                Ending::UnfitNode(failure) => {
                    unfit.push(worker.spec.node.clone());
                    failure_elsewhere = Some(failure);
                }
            }
        }
        None => {}
    }

    let order = order(draft)?;
    let mut worker = match (order::make(draft, &post, &order, &unfit), failure_elsewhere) {
        (Ok(worker), _) => worker,
        (Err(wait), Some(failure)) if wait.reason == Reason::Unplaceable => return Err(Halt::Fail(failure)),
        (Err(wait), _) => return Err(wait.into()),
    };
    worker.spec.run = interruptions;
    if !unfit.is_empty() {
        worker.metadata.annotations.insert(FAILED_ON_ANNOTATION.into(), unfit.join(","));
    }
    if let Some(earlier) = earlier {
        draft.delete(Object::Allocation(earlier.clone()));
    }
    // Rewriting the owner keeps two steps from each placing a worker. Rewriting the Repository does the same for this
    // step and one that begins its upkeep.
    let repository = order.repository.map(|repository| repository.reference());
    for record in [draft.subject.clone()].into_iter().chain(repository) {
        if let Some(object) = draft.latest(&record) {
            draft.write(object);
        }
    }
    let wait = at_work(draft, &worker);
    draft.write(worker);
    Err(wait.into())
}

enum Ending<'a> {
    Succeeded(&'a WorkReport),
    Interrupted,
    /// Another node may do better.
    UnfitNode(Wait),
}

fn judge<'a>(draft: &mut Draft, worker: &'a Allocation) -> Result<Ending<'a>, Halt> {
    let on_its_node =
        |cause: &Wait| Wait::new(cause.reason, format!("on node {}: {}", worker.spec.node, cause.message));
    if let Some(report) = final_report(worker) {
        return match &report.failure {
            None => Ok(Ending::Succeeded(report)),
            Some(cause) if cause.reason == Reason::ProgramMissing => Ok(Ending::UnfitNode(on_its_node(cause))),
            Some(cause) => Err(Halt::Fail(cause.clone())),
        };
    }
    let trouble = || Wait::new(Reason::WorkFailed, waiting_on(draft, worker, Reason::WorkFailed, "has failed").message);
    let has_begun = worker.status.tasks.iter().any(|task| task.started_at.is_some());
    if !worker.status.phase.is_finished() {
        let mut claims = worker.spec.volumes.iter().filter_map(|used| claim_of(draft.view, worker, &used.name));
        let is_refused = worker.status.mount_refused || claims.any(|attachment| attachment.is_refused_on_node());
        return if is_refused && !has_begun {
            Ok(Ending::UnfitNode(trouble()))
        } else {
            Err(at_work(draft, worker).into())
        };
    }
    if !has_begun && worker.status.tasks.iter().any(|task| task.failures > 1) {
        return Ok(Ending::UnfitNode(on_its_node(&trouble())));
    }
    if worker.spec.run >= MOST_INTERRUPTIONS {
        let last = trouble().message;
        let message = format!("{MOST_INTERRUPTIONS} workers have ended without a result, and then {last}");
        return Err(Halt::Fail(Wait::new(Reason::WorkFailed, message)));
    }
    let pause = backoff(worker.spec.run as u32, Duration::from_millis(250), Duration::from_secs(30));
    let remaining = pause.saturating_sub(moments::since_finished(draft, worker));
    if !remaining.is_zero() {
        moments::wake_after(draft, remaining);
        return Err(waiting_on(draft, worker, Reason::Working, "was interrupted, and is replaced").into());
    }
    Ok(Ending::Interrupted)
}

fn at_work(draft: &Draft, worker: &Allocation) -> Wait {
    let name = worker.reference();
    match worker.status.work.as_deref() {
        Some(report) if worker.is_ready() => {
            Wait::new(Reason::Working, format!("{name} on node {} is {}", worker.spec.node, report.progress)).on(name)
        }
        _ => waiting_on(draft, worker, Reason::Working, "is starting"),
    }
}

/// Stops the owner's worker if it has claimed a volume that was idle, and a job wants that now. Returns whether it did.
pub fn yield_to_job(draft: &mut Draft, owner: Uid, role: WorkerRole, volume: &Key) -> bool {
    let has_job = draft.view.allocations_using_volume(volume).iter().any(|user| user.is_wanted() && !user.is_worker());
    let is_in_the_way =
        |it: &&Arc<Allocation>| has_job && it.spec.volume(&volume.name).is_some() && final_report(it).is_none();
    let worker = current(draft.view, owner, role).filter(is_in_the_way);
    worker.inspect(|worker| draft.delete(Object::Allocation(Arc::clone(worker)))).is_some()
}

/// Stops those of the owner's workers that have no outcome to remember. Succeeds once none is running.
pub fn stop_all(draft: &mut Draft, owner: Uid) -> Result<(), Wait> {
    let mut running = None;
    for worker in draft.view.workers_of(&uid_key(owner)).iter().filter(|it| !it.status.phase.is_finished()) {
        if final_report(worker).is_none() {
            draft.delete(Object::Allocation(worker.clone()));
        }
        // One on a lost node stays until the node is fenced, and holds up only the volume that it has.
        if reach::absence(draft.view, &worker.spec.node).is_none() {
            running = Some(waiting_on(draft, worker, Reason::Working, "is stopping"));
        }
    }
    running.map_or(Ok(()), Err)
}

/// Whether any of the records that own the worker still exists.
pub fn has_owner(view: &View, worker: &Allocation) -> bool {
    worker.metadata.owner_references.iter().any(|owner| {
        view.object(&owner.target(&worker.metadata.namespace)).is_some_and(|found| found.metadata().uid == owner.uid)
    })
}

/// Whether the worker is to stop whatever its owner wants. The owner then places another, if it can.
pub fn must_leave(view: &View, worker: &Allocation) -> bool {
    let Some(node) = view.node(&worker.spec.node) else { return true };
    if worker.status.phase.is_finished() {
        return worker.has_role(WorkerRole::Visit);
    }
    node.spec.fenced
        || node.standing() == Standing::Lost
        || node.is_draining() && may_outwait_drain(worker)
        || has_lost_to_a_job(view, worker)
        || has_lost_its_volume(view, worker)
}

/// Whether a drain could wait for ever if it let the worker finish. Each end of a Transfer waits for the other. And the
/// node's plugins retire without waiting for workers, after which they mount nothing.
fn may_outwait_drain(worker: &Allocation) -> bool {
    // A quick worker's own report can be stored before its agent's.
    let has_yet_to_start = matches!(worker.status.phase, AllocationPhase::Pending | AllocationPhase::Starting)
        && final_report(worker).is_none();
    let needs_mount = has_yet_to_start && !worker.spec.volumes.is_empty();
    needs_mount || worker.has_role(WorkerRole::Send) || worker.has_role(WorkerRole::Receive)
}

/// Whether a Volume was deleted before the worker was granted it.
fn has_lost_its_volume(view: &View, worker: &Allocation) -> bool {
    worker.spec.volumes.iter().any(|used| view.volumes.get(&worker.key().sibling(&used.name)).is_none())
}

/// Whether the worker was to claim an idle volume, and a job has got it first. Its successor borrows that job's mount.
fn has_lost_to_a_job(view: &View, worker: &Allocation) -> bool {
    let is_held_by_job = |volume: &Name| {
        let mut users = view.allocations_using_volume(&worker.key().sibling(volume)).iter();
        users.any(|user| !user.is_worker() && user.is_wanted() && claim_of(view, user, volume).is_some())
    };
    worker.has_role(WorkerRole::Visit)
        && worker.status.conditions.reason() == Some(Reason::VolumeInUse)
        && worker.spec.volumes.iter().any(|used| is_held_by_job(&used.name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{AllocationSpec, VolumeUse};

    #[test]
    fn a_drain_spares_a_worker_that_runs_or_has_done_its_work() {
        let (name, plugin) = ("data".into(), "disks".into());
        let volumes = vec![VolumeUse { name, plugin, template: None, read_only: false, ephemeral: false }];
        let waiting = Allocation::new(&Key::new("default", "upload"), AllocationSpec { volumes, ..Default::default() });
        let (mut running, mut done) = (waiting.clone(), waiting.clone());
        running.status.phase = AllocationPhase::Running;
        done.status.work = Some(WorkReport { is_final: true, ..WorkReport::default() }.into());
        assert_eq!([&waiting, &running, &done].map(may_outwait_drain), [true, false, false]);
    }
}
