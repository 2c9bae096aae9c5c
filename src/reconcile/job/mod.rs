//! Jobs to Allocations: how many allocations, where, and in what order the old give way to the new.

mod allocations;
mod backlog;
mod batch;
mod consumers;
mod fit;
mod history;
mod others;
mod placement;
mod ports;
mod refusal;
mod rollout;
mod room;
mod templates;
mod volumes;

pub use allocations::{FAILED_ON_ANNOTATION, failed_on};
pub use others::{check_could_follow, could_run_elsewhere, node_for_worker};
pub use volumes::exclusive_claims;

use super::draft::{Draft, as_count};
use crate::api::{AllocationPhase, ConditionType, Job, JobType};

pub fn plan<'a>(draft: &mut Draft<'a>, stored: &'a Job) {
    let mut job = stored.clone();
    job.status.version = stored.spec.version();
    history::record(draft, &mut job);
    let digests = templates::Digests::new(stored);
    templates::propagate(draft, stored, &digests);

    let mut allocations = allocations::JobAllocations::new(draft, stored, job.status.version.clone(), digests);
    let verdict = match stored.spec.r#type {
        JobType::Service | JobType::System => rollout::plan(draft, &mut allocations, &mut job.status),
        JobType::Batch => batch::plan(draft, &mut allocations, &mut job.status),
    };
    let wanted = || allocations.wanted();
    job.status.running =
        as_count(wanted().filter(|allocation| allocation.status.phase == AllocationPhase::Running).count());
    job.status.ready = as_count(wanted().filter(|allocation| allocation.is_ready()).count());
    job.status.updated = as_count(allocations.count_updated());
    let kept = volumes::check_kept(draft, &allocations);
    draft.follow(&kept);
    job.status.conditions.set_if_waiting(ConditionType::VolumesKept, kept, draft.now);
    let offline = volumes::check_starts_offline(draft, &allocations);
    job.status.conditions.set_if_waiting(ConditionType::StartsOffline, offline, draft.now);
    let is_held_back = allocations.is_held_back;
    allocations.finish(draft);
    draft.set_ready(&mut job, verdict);

    if draft.has_writes() {
        // A step with other writes also writes the Job. If its outcome is unknown and it is planned again, the guard on
        // the Job ensures that only one of the two transactions commits.
        draft.write(stored.clone());
    } else if !is_held_back {
        // A job that is held back does not rest, since it must look again before the leader runs out of work.
        draft.coalesce();
    }
    draft.save(stored, job);
}
