//! When a Transfer may stop the users of its volume, and letting them back in.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::api::{Allocation, JobType, Kind, Name, Object, Reason, Ref, Transfer, TransferPhase, Volume, Wait};
use crate::reconcile::cause::waiting_on;
use crate::reconcile::draft::{Draft, Topic};
use crate::reconcile::job::check_could_follow;
use crate::reconcile::liveness::is_off;
use crate::reconcile::reach;
use crate::reconcile::volume::claim_of;
use crate::view::{View, uid_key};
use crate::words::listed;

/// How many nodes `status.stoppedOn` holds.
const MOST_NODES_NOTED: usize = 16;

/// Those that want the volume, other than the Transfer's own workers.
fn users<'a>(view: &'a View, transfer: &Transfer, volume: &Volume) -> Vec<&'a Arc<Allocation>> {
    let all = view.allocations_using_volume(&volume.key()).iter();
    all.filter(|user| user.is_wanted() && !user.metadata.is_owned_by(transfer.uid())).collect()
}

/// The other Transfers without which the volume's users could not follow it. It fails if they could not even with them.
pub fn companions(draft: &mut Draft, transfer: &Transfer, volume: &Volume, target: &Volume) -> Result<Vec<Name>, Wait> {
    let view = draft.view;
    let neighbours = view.transfers.range(Some(&transfer.metadata.namespace), None);
    let mut companions: BTreeSet<_> = neighbours
        .filter(|other| other.is_under_way() && other.status.phase >= TransferPhase::Finishing)
        .filter(|other| other.status.companions.contains(transfer.name()))
        .map(|other| other.name().clone())
        .collect();
    for user in users(view, transfer, volume).into_iter().filter(|user| user.spec.r#type != JobType::Batch) {
        let mut new_disks = BTreeMap::from([(volume.name(), target)]);
        if check_could_follow(draft, user, &new_disks).is_ok() {
            continue;
        }
        let mut staying = Vec::new();
        for used in user.spec.volumes.iter().filter(|used| used.name != *volume.name() && !used.ephemeral) {
            let key = volume.key().sibling(&used.name);
            draft.watch(Topic::Record(Ref::new(Kind::Volume, &key)));
            match transfer_of(draft, &used.name, volume) {
                Some((other, its_target)) => {
                    new_disks.insert(&used.name, its_target);
                    companions.insert(other.name().clone());
                }
                None => staying.push(format!("volume/{}", used.name)),
            }
        }
        check_could_follow(draft, user, &new_disks).map_err(|wait| match staying.is_empty() {
            true => wait,
            false => Wait {
                message: format!("{}; it also uses {}, which may have to move too", wait.message, listed(staying)),
                ..wait
            },
        })?;
    }
    Ok(companions.into_iter().collect())
}

/// The Transfer that is under way for another volume, with its second disk.
fn transfer_of<'a>(draft: &mut Draft<'a>, name: &Name, beside: &Volume) -> Option<(&'a Transfer, &'a Volume)> {
    let view = draft.view;
    let turn = view.volumes.get(&beside.key().sibling(name))?.status.transfer.as_ref()?;
    let transfer = view.transfers.get(&beside.key().sibling(&turn.name)).filter(|it| it.is_under_way())?;
    draft.watch(Topic::Record(transfer.reference()));
    let target = view.volumes.get(&beside.key().sibling(transfer.status.target.as_ref()?))?;
    draft.watch(Topic::Record(target.reference()));
    Some((transfer, target))
}

/// Succeeds if each companion has come as far as `phase`, or has switched.
pub fn await_companions(draft: &mut Draft, transfer: &Transfer, phase: TransferPhase) -> Result<(), Wait> {
    for name in &transfer.status.companions {
        let record = Ref::new(Kind::Transfer, &transfer.key().sibling(name));
        draft.watch(Topic::Record(record.clone()));
        let is_there = draft.view.transfers.get(&record.key()).is_some_and(|other| {
            other.status.switched_at.is_some() || other.is_under_way() && other.status.phase >= phase
        });
        if !is_there {
            let message = format!("its job needs {record} too, and both switch together");
            return Err(Wait::new(Reason::Transferring, message).on(record));
        }
    }
    Ok(())
}

/// Succeeds if each companion that has yet to switch could do so now, so that the switches follow each other at once.
pub fn await_companions_disks(draft: &mut Draft, transfer: &Transfer, volume: &Volume) -> Result<(), Wait> {
    let view = draft.view;
    for other in transfer.status.companions.iter().filter_map(|name| view.transfers.get(&transfer.key().sibling(name)))
    {
        if let Some((own, (_, target))) =
            view.volumes.get(&other.volume_key()).zip(transfer_of(draft, &other.spec.volume, volume))
        {
            super::switch::await_both(draft, own, target)?;
        }
    }
    Ok(())
}

/// Holds back the volume's users, if this is a good moment.
pub fn close(draft: &mut Draft, transfer: &mut Transfer, volume: &Volume, companions: Vec<Name>) -> Result<(), Wait> {
    let view = draft.view;
    transfer.status.companions = companions;
    await_companions(draft, transfer, TransferPhase::CaughtUp)?;
    for node in view.attachments_of_volume(&volume.key()).iter().filter_map(|it| view.node(&it.spec.node)) {
        if let Some(absence) = reach::absence(view, node.name()).filter(|_| !is_off(draft.facts, node)) {
            let message =
                format!("{}; it may still write to the volume, so it must return or be fenced", absence.wait.message);
            return Err(Wait { message, ..absence.wait });
        }
    }
    let users = users(view, transfer, volume);
    for user in users.iter().filter(|user| !user.is_worker()) {
        if user.spec.r#type == JobType::Batch && claim_of(view, user, volume.name()).is_some() {
            return Err(waiting_on(draft, user, Reason::VolumeInUse, "of a Batch job is left to finish"));
        }
        if transfer.is_move() && user.is_ready() {
            check_can_spare(draft, user)?;
        }
    }

    let mut closed = volume.clone();
    closed.status.transfer.iter_mut().for_each(|turn| turn.closed = true);
    let nodes = users.iter().filter(|user| !user.is_worker()).map(|user| user.spec.node.clone());
    let nodes: BTreeSet<_> = nodes.chain(volume.status.stopped_on.iter().cloned()).collect();
    closed.status.stopped_on = nodes.into_iter().take(MOST_NODES_NOTED).collect();
    draft.write(closed);
    draft.note(transfer, "Closed", format!("stopping the users of {}", volume.reference()));
    stop_users(draft, transfer, volume);
    Ok(())
}

/// A move keeps to the job's `maxUnavailable`, as a drain does.
fn check_can_spare(draft: &mut Draft, user: &Allocation) -> Result<(), Wait> {
    let key = user.key().sibling(&user.spec.job);
    let Some(job) = draft.view.jobs.get(&key) else { return Ok(()) };
    let ready = draft.view.allocations_of_job(&key).iter().filter(|copy| copy.is_wanted() && copy.is_ready());
    let unavailable = (job.status.desired as usize).saturating_sub(ready.count());
    if unavailable >= job.spec.update.max_unavailable as usize {
        return Err(waiting_on(draft, job, Reason::WaitingForConsumers, "cannot spare a copy"));
    }
    // Of two Transfers that would each stop a copy, only one then does.
    draft.write(Object::Job(job.clone()));
    Ok(())
}

/// Also stops those that were placed before their Job knew that the volume is closed.
pub fn stop_users(draft: &mut Draft, transfer: &Transfer, volume: &Volume) {
    for user in users(draft.view, transfer, volume) {
        draft.reserve(crate::reconcile::Cost::GUARD);
        draft.try_delete(Object::Allocation(user.clone()));
    }
}

/// Lets the users back in. What the receiver of a move has proven is void from then on, so it goes in the same step.
pub fn reopen(draft: &mut Draft, transfer: &mut Transfer, volume: &Volume, why: Wait) -> Wait {
    let mut opened = volume.clone();
    opened.status.transfer.iter_mut().for_each(|turn| turn.closed = false);
    draft.write(opened);
    for worker in draft.view.workers_of(&uid_key(transfer.uid())).iter().filter(|_| transfer.is_move()) {
        draft.delete(Object::Allocation(worker.clone()));
    }
    transfer.status.phase = TransferPhase::Copying;
    draft.warn(transfer, "Reopened", format!("{} has its users again: {}", volume.reference(), why.message));
    why
}
