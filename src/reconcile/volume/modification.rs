//! Giving a disk the `mutableParameters` of its Volume.

use super::{disk, growth};
use crate::api::{ConditionType, DiskState, LastCall, Method, Reason, Request, Shared, Volume, Wait};
use crate::reconcile::call::{self, Attempt};
use crate::reconcile::call_wait;
use crate::reconcile::draft::Draft;

pub fn modify(draft: &mut Draft, volume: &mut Volume) {
    let verdict = bring_in_line(draft, volume);
    draft.follow(&verdict);
    volume.status.conditions.set_if_waiting(ConditionType::Modified, verdict, draft.now);
}

fn bring_in_line(draft: &mut Draft, volume: &mut Volume) -> Result<(), Wait> {
    let DiskState::Present(disk) = volume.disk_state() else { return Ok(()) };
    let disk = disk.clone();
    let wanted = volume.spec.mutable_parameters.clone();
    if volume.is_deleting()
        || wanted.iter().all(|(key, value)| volume.status.mutable_parameters.get(key) == Some(value))
    {
        if volume.status.call.last == LastCall::Refused(Method::ControllerModifyVolume) {
            // What was refused has been taken back.
            volume.status.call.last = LastCall::NeverCalled;
            volume.status.call.retry = Shared::default();
        }
        return Ok(());
    }
    disk::check_unrivalled(draft.view, volume)?;
    // A Volume remembers one call. If two failing ones took turns, neither would ever back off.
    if growth::is_asked_of_disk(draft, volume) {
        return Err(Wait::new(Reason::CallInProgress, "spec.mutableParameters wait until the disk has grown"));
    }
    if call::is_busy(draft) {
        return Err(call_wait::in_progress(&volume.status.call, Method::ControllerModifyVolume));
    }
    // An earlier change that landed late would overwrite this one.
    let message = "an earlier call got no answer and may still land, so ControllerModifyVolume waits";
    call::await_window(draft, *volume.status.call.window, message)?;
    let attempt = disk::ask(draft, volume, Request::Modify { disk, parameters: wanted.clone() }, false);
    if let Attempt::Made(_) = attempt {
        // The call may fail half way, so the old values are no longer known to hold.
        volume.status.mutable_parameters.retain(|key, value| wanted.get(key).is_none_or(|new| new == value));
    }
    Err(attempt.wait())
}
