//! Plans a Job in the transaction that creates it, which spares a small job one wait for the disk.

use super::draft::{Draft, Step};
use super::{Cost, Facts, job};
use crate::api::{Job, Timestamp, Uid, plugin_of};
use crate::view::View;

/// The step that a Job would take once it is stored. It writes the Job too, on condition that there is none of that name.
///
/// Returns none if the Job runs a plugin, or if a stored Job or a Volume's job label has its name, since planning would then
/// look for the Job in the view. Returns none too if it has an owner and during recovery, where [`super::plan`] decides first.
pub fn first_step(view: &View, facts: &Facts, job: &Job, now: Timestamp, seed: Uid) -> Option<Step> {
    let is_plain = plugin_of(&job.spec.tasks).is_none() && job.metadata.owner_references.is_empty();
    let is_name_unused = view.jobs.get(&job.key()).is_none() && view.volumes_of_job(&job.key()).is_empty();
    if !is_plain || !is_name_unused || job.is_deleting() || view.is_recovering() {
        return None;
    }
    let subject = job.reference();
    let mut draft = Draft::new(view, facts, &subject, now, seed);
    draft.reserve(Cost::of(job));
    job::plan(&mut draft, job);
    let step = draft.finish();
    #[cfg(test)]
    super::invariants::assert_hold(view, facts, &subject, &step);
    let writes_job = step.txn.puts().any(|object| object.reference() == subject);
    writes_job.then_some(step)
}
