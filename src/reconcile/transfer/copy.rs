//! The two workers that copy a volume: a receiver on the new disk, and a sender on the old one.
//!
//! The receiver stays throughout, and remembers what it has compared. The sender is replaced whenever the way to the old
//! disk changes. Only a round with a sender that has the volume to itself proves the copy.

use crate::api::{Assignment, Name, Transfer, Volume, Wait, WorkerRole, short_digest};
use crate::reconcile::draft::Draft;
use crate::reconcile::halt::Halt;
use crate::reconcile::worker::{self, Disk, Order, Post, disk_in_use};

pub enum Copied {
    Behind(Wait),
    /// The receiver lacks only the latest changes.
    Nearly(Wait),
    /// The receiver has found the two disks equal, while nothing could write to either.
    Proven,
}

/// With `is_live`, others may be using `source`.
pub fn tend<'a>(
    draft: &mut Draft<'a>,
    transfer: &Transfer,
    source: &'a Volume,
    target: &'a Volume,
    is_live: bool,
) -> Result<Copied, Halt> {
    let receive = Assignment::Receive { transfer: transfer.uid() };
    let order = Order { assignment: receive, disk: Some(Disk::Claimed(target)), repository: None };
    let receiving = match worker::run(draft, Post::new(transfer, WorkerRole::Receive, Name::default()), |_| Ok(order)) {
        Ok(_) => {
            // It has done its part, whether or not it has stopped yet.
            let _ = worker::stop_all(draft, transfer.uid());
            return Ok(Copied::Proven);
        }
        Err(Halt::Wait(wait)) => wait,
        Err(failure) => return Err(failure),
    };
    let receiver = worker::current(draft.view, transfer.uid(), WorkerRole::Receive).filter(|it| it.is_wanted());
    let Some(receiver) = receiver else { return Ok(Copied::Behind(receiving)) };
    let has_caught_up = receiver.status.work.as_ref().is_some_and(|report| report.caught_up);

    let wait = match send(draft, transfer, source, is_live) {
        Err(Halt::Wait(sending)) if !is_sending(draft, transfer, is_live) => sending,
        Err(Halt::Fail(cause)) => return Err(Halt::Fail(cause)),
        _ => receiving,
    };
    Ok(if has_caught_up { Copied::Nearly(wait) } else { Copied::Behind(wait) })
}

fn is_sending(draft: &Draft, transfer: &Transfer, is_live: bool) -> bool {
    let wanted = Assignment::Send { transfer: transfer.uid(), is_live };
    let sender = worker::current(draft.view, transfer.uid(), WorkerRole::Send);
    sender.is_some_and(|sender| sender.is_ready() && sender.assignment() == Some(&wanted))
}

fn send<'a>(draft: &mut Draft<'a>, transfer: &Transfer, source: &'a Volume, is_live: bool) -> Result<(), Halt> {
    if is_live && worker::yield_to_job(draft, transfer.uid(), WorkerRole::Send, &source.key()) {
        return Ok(());
    }
    let post = Post::new(transfer, WorkerRole::Send, short_digest(&is_live, 6));
    let order = |draft: &mut Draft<'a>| {
        let disk = if is_live { disk_in_use(draft, source)? } else { Disk::Claimed(source) };
        Ok(Order {
            assignment: Assignment::Send { transfer: transfer.uid(), is_live },
            disk: Some(disk),
            repository: None,
        })
    };
    worker::run(draft, post, order).map(drop)
}
