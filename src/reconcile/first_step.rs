//! Plans a Job in the transaction that creates it, which spares a small job one wait for the disk.

use super::draft::{Draft, Step};
use super::{Cost, Facts, job};
use crate::api::{Job, Timestamp, Uid, plugin_of};
use crate::view::View;

/// The step that a Job would take once it is stored. It writes the Job too, on condition that there is none of that name.
///
/// Returns none where planning reads the Job from the view, or where the Job might not be planned at all.
pub fn first_step(view: &View, facts: &Facts, job: &Job, now: Timestamp, seed: Uid) -> Option<Step> {
    let is_plain = plugin_of(&job.spec.tasks).is_none() && job.metadata.owner_references.is_empty();
    if !is_plain || job.is_deleting() || view.is_recovering() || view.jobs.get(&job.key()).is_some() {
        return None;
    }
    let subject = job.reference();
    let mut draft = Draft::new(view, facts, &subject, now, seed);
    draft.reserve(Cost::of(job));
    job::plan(&mut draft, job);
    let step = draft.finish();
    #[cfg(test)]
    super::invariants::assert_hold(view, facts, &step);
    let writes_job = step.txn.puts().any(|object| object.reference() == subject);
    writes_job.then_some(step)
}
