//! A Transfer: make a second disk, fill it, hold back the volume's users, and swap the two disks.
//!
//! Until the swap the old disk is only ever read, so every failure before it ends the same way: the users are let back
//! in, and the second disk is deleted.

mod closing;
mod copy;
mod switch;
mod target;

use copy::Copied;

use super::cause::waiting_on;
use super::draft::{Draft, Topic, release};
use super::halt::{Halt, lasting};
use super::volume::has_usable_disk;
use super::{moments, reach, scratch, worker};
use crate::api::{DiskState, Kind, Reason, Reclaim, Ref, Transfer, TransferPhase, Turn, Volume, Wait, WorkerRole};

pub fn plan(draft: &mut Draft, stored: &Transfer) {
    let mut transfer = stored.clone();
    let verdict = if stored.is_under_way() {
        match advance(draft, &mut transfer) {
            Err(Halt::Wait(wait)) => Err(wait),
            Err(Halt::Fail(cause)) => {
                draft.warn(stored, "Failed", cause.message.clone());
                transfer.status.failure = Some(lasting(cause.clone()));
                transfer.status.phase = TransferPhase::CleaningUp;
                Err(lasting(cause))
            }
            Ok(()) => {
                transfer.status.phase = TransferPhase::CleaningUp;
                Err(Wait::new(Reason::Working, "it is cleaning up"))
            }
        }
    } else {
        conclude(draft, &mut transfer)
    };
    draft.set_ready(&mut transfer, verdict);
    if draft.has_writes() {
        // Nothing may be done for a Transfer that has been deleted meanwhile.
        draft.write(stored.clone());
    }
    draft.save(stored, transfer);
}

/// Succeeds in the step that switches the disks, or that finds nothing to do.
fn advance(draft: &mut Draft, transfer: &mut Transfer) -> Result<(), Halt> {
    draft.watch(Topic::Capacity);
    let volume = take_turn(draft, transfer)?;
    if transfer.status.target.is_none() && target::is_as_asked(draft, transfer, volume)? {
        draft.note(transfer, "Unneeded", format!("{} already is as asked", volume.reference()));
        return Ok(());
    }
    let target = target::provide(draft, transfer, volume)?;
    if volume.is_closed() {
        return finish(draft, transfer, volume, target);
    }

    transfer.status.phase = TransferPhase::Copying;
    // Nothing is copied for a job that could not follow.
    let companions = closing::companions(draft, transfer, volume, target)?;
    match target::origin(draft, transfer, volume, target)? {
        Some(origin) => match copy::tend(draft, transfer, origin, target, transfer.is_move())? {
            Copied::Nearly(wait) if !transfer.is_move() => return Err(wait.into()),
            Copied::Nearly(_) | Copied::Proven => {}
            Copied::Behind(wait) => return Err(wait.into()),
        },
        None => switch::await_rest(draft, target)?,
    }
    transfer.status.phase = TransferPhase::CaughtUp;
    closing::close(draft, transfer, volume, companions)?;
    transfer.status.phase = if transfer.is_move() { TransferPhase::Finishing } else { TransferPhase::Switching };
    Err(Wait::new(Reason::Working, format!("the users of {} are stopping", volume.reference())).into())
}

/// The part during which the volume's users are held back. Whatever would make it long lets them back in.
fn finish<'a>(
    draft: &mut Draft<'a>,
    transfer: &mut Transfer,
    volume: &'a Volume,
    target: &'a Volume,
) -> Result<(), Halt> {
    let mut nodes = draft.view.attachments_of_volume(&target.key()).iter().map(|attachment| &attachment.spec.node);
    let absence = nodes.find_map(|node| reach::absence(draft.view, node));
    if let Some(wait) =
        absence.map(|it| it.wait).or_else(|| closing::await_companions(draft, transfer, TransferPhase::CaughtUp).err())
    {
        return Err(closing::reopen(draft, transfer, volume, wait).into());
    }
    closing::stop_users(draft, transfer, volume);
    if transfer.status.phase == TransferPhase::Finishing {
        match copy::tend(draft, transfer, volume, target, false)? {
            Copied::Behind(wait) => return Err(closing::reopen(draft, transfer, volume, wait).into()),
            Copied::Nearly(wait) => return Err(wait.into()),
            Copied::Proven => transfer.status.phase = TransferPhase::Switching,
        }
    }
    if let Some(wait) = stuck_target(draft, transfer, target) {
        return Err(closing::reopen(draft, transfer, volume, wait).into());
    }
    closing::await_companions(draft, transfer, TransferPhase::Switching)?;
    closing::await_companions_disks(draft, transfer, volume)?;
    Ok(switch::switch(draft, transfer, volume, target)?)
}

/// Why the new disk is still on its node, once that has taken longer than its plugin's calls may.
fn stuck_target(draft: &mut Draft, transfer: &Transfer, target: &Volume) -> Option<Wait> {
    let wait = switch::await_rest(draft, target).err()?;
    let receiver = worker::current(draft.view, transfer.uid(), WorkerRole::Receive).filter(|it| !it.is_ready())?;
    let timeouts = &draft.view.plugin(&target.spec.plugin)?.spec.timeouts;
    match (timeouts.default.0 + timeouts.detach.0).checked_sub(moments::since_readiness_changed(draft, receiver)) {
        Some(remaining) => {
            moments::wake_after(draft, remaining);
            None
        }
        None => Some(wait),
    }
}

/// The Volume, once it is this Transfer's turn to change it.
fn take_turn<'a>(draft: &mut Draft<'a>, transfer: &Transfer) -> Result<&'a Volume, Halt> {
    let record = Ref::new(Kind::Volume, &transfer.volume_key());
    draft.watch(Topic::Record(record.clone()));
    let has_begun = transfer.status.target.is_some();
    if has_begun && transfer.status.epoch != draft.view.epoch_number() {
        return Err(Halt::refused("the cluster's records were restored while it was under way"));
    }
    let volume = match draft.view.volumes.get(&record.key()) {
        Some(volume) if volume.is_deleting() => return Err(Halt::refused(format!("{record} is being deleted"))),
        Some(volume) if has_turn(volume, transfer) => return Ok(volume),
        _ if has_begun => return Err(Halt::refused(format!("{record} was deleted"))),
        None => return Err(Wait::new(Reason::VolumeMissing, format!("{record} does not exist")).on(record).into()),
        Some(volume) => volume,
    };
    if volume.scratch_owner().is_some() || volume.metadata.owner_references.iter().any(|it| it.kind == Kind::Allocation)
    {
        return Err(Halt::refused(format!("{record} is temporary")));
    }
    if let Some(turn) = &volume.status.transfer {
        let other = Ref::new(Kind::Transfer, &volume.key().sibling(&turn.name));
        return Err(Wait::new(Reason::Transferring, format!("{other} comes first")).on(other).into());
    }
    let can_be_filled = !transfer.is_move() && volume.disk_state() == DiskState::Absent;
    if !has_usable_disk(draft.view, volume) && !can_be_filled {
        return Err(waiting_on(draft, volume, Reason::VolumeNotReady, "has no disk yet").into());
    }
    let mut taken = Volume::clone(volume);
    taken.status.transfer = Some(Turn { name: transfer.name().clone(), uid: transfer.uid(), closed: false }.into());
    draft.write(taken);
    Err(Wait::new(Reason::Working, "it has begun").into())
}

fn has_turn(volume: &Volume, transfer: &Transfer) -> bool {
    volume.status.transfer.as_ref().is_some_and(|turn| turn.uid == transfer.uid())
}

/// Lets go of the Volume, and removes all that is temporary.
fn conclude(draft: &mut Draft, transfer: &mut Transfer) -> Result<(), Wait> {
    if let Some(volume) = draft.view.volumes.get(&transfer.volume_key()).filter(|it| has_turn(it, transfer)) {
        let mut freed = Volume::clone(volume);
        freed.status.transfer = None;
        draft.write(freed);
    }
    let cleaned = keep_doubtful_target(draft, transfer).and_then(|()| scratch::remove_all(draft, transfer));
    let failure = transfer.status.failure.clone();
    match cleaned {
        Ok(()) if transfer.is_deleting() => Err(release(transfer)),
        Ok(()) => {
            transfer.status.phase = if failure.is_some() { TransferPhase::Failed } else { TransferPhase::Done };
            failure.map_or(Ok(()), Err)
        }
        Err(wait) => Err(match failure.filter(|_| !transfer.is_deleting()) {
            Some(failure) => {
                Wait { message: format!("{}; {}", failure.message, wait.message), reason: failure.reason, ..wait }
            }
            None => wait,
        }),
    }
}

/// Restored records do not show whether the switch came later. If it did, the newest data is on the second disk.
fn keep_doubtful_target(draft: &mut Draft, transfer: &Transfer) -> Result<(), Wait> {
    let target = transfer.status.target.as_ref().and_then(|name| draft.view.volumes.get(&transfer.key().sibling(name)));
    let is_doubtful = |target: &&std::sync::Arc<Volume>| {
        transfer.status.epoch != draft.view.epoch_number()
            && target.metadata.is_owned_by(transfer.uid())
            && !target.is_deleting()
    };
    let Some(target) = target.filter(is_doubtful) else { return Ok(()) };
    let mut kept = Volume::clone(target);
    kept.metadata.owner_references.clear();
    kept.metadata.generation += 1;
    kept.spec.reclaim = Reclaim::Retain;
    let message = format!(
        "{} is kept: if the Transfer went on to switch after the records were saved, it has the newest data",
        kept.reference()
    );
    draft.warn(transfer, "TargetKept", message.clone());
    draft.watch(Topic::Record(kept.reference()));
    draft.write(kept);
    Err(Wait::new(Reason::Working, message))
}
