//! Jobs to Allocations: how many copies, where, and in what order the old give way to the new.

mod batch;
mod copies;
mod fit;
mod history;
mod placement;
mod rollout;
mod templates;

use super::draft::{Draft, tally};
use crate::api::*;

pub fn plan<'a>(draft: &mut Draft<'a>, stored: &'a Job) {
    let mut job = stored.clone();
    job.status.version = stored.spec.version();
    history::record(draft, &mut job);
    templates::propagate(draft, stored);

    let mut copies = copies::Copies::new(draft, stored, job.status.version.clone());
    let verdict = match stored.spec.r#type {
        JobType::Service | JobType::System => rollout::plan(draft, &mut copies, &mut job.status),
        JobType::Batch => batch::plan(draft, &mut copies, &mut job.status),
    };
    let wanted = || copies.wanted();
    job.status.running = tally(wanted().filter(|copy| copy.status.phase == AllocationPhase::Running).count());
    job.status.ready = tally(wanted().filter(|copy| copy.is_ready()).count());
    job.status.updated = tally(wanted().filter(|copy| copy.spec.version == job.status.version).count());
    copies.finish(draft);
    draft.set_ready(&mut job, verdict);

    if draft.has_writes() {
        // Placing always writes the Job, so a transaction whose outcome is unknown and its repeat cannot both land.
        draft.write(stored.clone());
    } else {
        draft.coalesce();
    }
    draft.save(stored, job);
}
