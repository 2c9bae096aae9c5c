//! Keeps a burst of new disks from outrunning the leader. Each that waits costs memory and plans, and comes no sooner.
//!
//! A job waits for as long as the backlog lasts. The calls of a slow plugin are no part of that backlog.

use std::time::Duration;

use super::templates::volume_key;
use crate::api::{Job, JobType, Reason, Wait};
use crate::reconcile::draft::Draft;

/// About a second of work for the leader, so that it still has some when the jobs that wait look again.
const LONG_BACKLOG: usize = 2000;
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(1);
/// A job that lacks no more disks than this never waits.
const FEW_DISKS: usize = 8;

/// Whether the job is to make no Volumes for now.
pub fn holds_back(draft: &Draft, job: &Job) -> bool {
    let wanted = (job.spec.count as usize).saturating_mul(job.spec.volume_templates.len());
    job.spec.r#type == JobType::Service
        && draft.facts.backlog > LONG_BACKLOG
        && wanted > draft.view.volumes_of_job(&job.key()).len() + FEW_DISKS
}

/// Whether the copy with this index has none of its Volumes yet. One that has is being replaced, and must not wait.
pub fn is_new(draft: &Draft, job: &Job, index: u32) -> bool {
    let mut volumes = job.spec.volume_templates.iter().map(|it| volume_key(job, &it.name, &index.to_string()));
    volumes.all(|key| draft.view.volumes.get(&key).is_none())
}

pub fn wait(draft: &mut Draft) -> Wait {
    draft.wake_at(draft.now + LOOK_AGAIN_AFTER);
    Wait::new(Reason::VolumeNotReady, "the volumes of further copies are made once the leader has caught up")
}
