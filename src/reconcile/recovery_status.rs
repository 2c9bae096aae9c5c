//! The status of the records that recovery from a restore holds still. They read Ready only on evidence from the nodes,
//! and never because the backup said so.

use super::draft::{Draft, Topic, as_count};
use super::{allocation, plugin, reach, recovery};
use crate::api::{
    AllocationPhase, Attachment, ConditionType, Job, JobType, Object, Record, Spec, Status, Timestamp, Volume, Wait,
};

pub fn plan(draft: &mut Draft, object: Option<Object>) {
    match object {
        Some(Object::Allocation(stored)) => allocation::update_status(draft, &stored),
        Some(Object::Plugin(stored)) => plugin::update_counts(draft, &stored),
        Some(Object::Job(stored)) => job(draft, &stored),
        Some(Object::Volume(stored)) => volume(draft, &stored),
        Some(Object::Snapshot(stored)) => {
            let is_reached = reach::of_snapshot(draft, &stored).is_ok();
            hold(draft, &stored, is_reached, None);
        }
        Some(Object::Transfer(stored)) if stored.is_under_way() => hold(draft, &stored, false, None),
        Some(Object::Backup(stored)) if stored.is_being_taken() => hold(draft, &stored, false, None),
        Some(Object::Repository(stored)) => hold(draft, &stored, false, None),
        _ => {}
    }
}

/// What holds up recovery.
fn wait(draft: &mut Draft) -> Wait {
    let Some(epoch) = draft.view.epoch() else { return recovery::repairing() };
    draft.watch(Topic::Record(epoch.reference()));
    epoch.status.conditions.unmet(ConditionType::Ready).unwrap_or_else(recovery::repairing)
}

/// A record that has work to do says what holds it up. `scheduled` is when its schedule next gives it some.
fn hold<S: Spec>(draft: &mut Draft, stored: &Record<S>, seems_fine: bool, scheduled: Option<Timestamp>) {
    let mut record = stored.clone();
    let is_current = !stored.is_deleting() && stored.status.observed_generation() == stored.metadata.generation;
    if !(seems_fine && stored.is_ready() && is_current) {
        let wait = wait(draft);
        draft.set_ready(&mut record, Err(wait));
    }
    match scheduled {
        Some(time) if time > draft.now => draft.wake_at(time),
        Some(_) => {
            let wait = wait(draft);
            record.status.conditions_mut().set(ConditionType::OnSchedule, Err(wait), draft.now);
        }
        None => {}
    }
    draft.save(stored, record);
}

fn job(draft: &mut Draft, stored: &Job) {
    if stored.spec.r#type == JobType::Batch {
        return hold(draft, stored, true, stored.status.next_run_time);
    }
    let all = draft.view.allocations_of_job(&stored.key());
    draft.count_reads(all.len());
    let wanted = || all.iter().filter(|it| it.is_wanted() && it.metadata.is_owned_by(stored.uid()));
    let version = stored.spec.version();
    let mut job = stored.clone();
    let status = &mut job.status;
    status.running = as_count(wanted().filter(|it| it.status.phase == AllocationPhase::Running).count());
    status.ready = as_count(wanted().filter(|it| it.is_ready()).count());
    status.updated = as_count(wanted().filter(|it| it.spec.version == version).count());
    let is_counted = stored.spec.r#type == JobType::Service;
    if is_counted {
        status.desired = stored.spec.count;
    }
    let is_whole = status.ready == status.desired && status.updated == status.desired;
    let verdict = if is_whole && (is_counted || status.desired > 0) { Ok(()) } else { Err(wait(draft)) };
    draft.set_ready(&mut job, verdict);
    draft.save(stored, job);
}

fn volume(draft: &mut Draft, stored: &Volume) {
    let attachments = draft.view.attachments_of_volume(&stored.key());
    for attachment in attachments.iter().filter(|attachment| attachment.is_ready()) {
        if let Some(absence) = reach::absence(draft.view, &attachment.spec.node) {
            let mut attachment = Attachment::clone(attachment);
            draft.set_ready(&mut attachment, Err(absence.wait));
            draft.try_write(attachment);
        }
    }
    let is_reached = reach::of_volume(draft, stored, attachments.iter().map(AsRef::as_ref)).is_ok();
    // A node reports on no volume during recovery, but an allocation with a bad mount is not ready.
    let users = draft.view.allocations_using_volume(&stored.key());
    users.iter().for_each(|user| draft.watch(Topic::Record(user.reference())));
    let is_in_order = users.iter().all(|user| user.is_ready() || !user.is_wanted());
    hold(draft, stored, is_reached && is_in_order, stored.status.next_snapshot_time);
}
