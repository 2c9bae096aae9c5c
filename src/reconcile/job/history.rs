//! The versions that a job has had, for `berth rollout history` and `undo`.

use crate::api::{JOB_LABEL, Job, JobVersionSpec, Kind, Name, Object, OwnerReference, fitted};
use crate::reconcile::draft::Draft;

const VERSIONS_KEPT: usize = 10;

pub fn record(draft: &mut Draft, job: &mut Job) {
    let all = draft.view.versions_of_job(&job.key());
    let mut own: Vec<_> = all.iter().filter(|version| version.metadata.is_owned_by(job.uid())).collect();
    own.sort_by_key(|version| std::cmp::Reverse(version.spec.revision));
    if own.first().is_some_and(|latest| latest.spec.version == job.status.version) {
        return;
    }
    job.status.revision += 1;
    let spec = JobVersionSpec {
        job: job.name().clone(),
        revision: job.status.revision,
        version: job.status.version.clone(),
        tasks: job.spec.tasks.clone(),
        volume_templates: job.spec.volume_templates.clone(),
        restarted_at: job.spec.restarted_at,
    };
    let key = job.key().sibling(&fitted(job.name(), &job.status.version));
    let mut version = draft.make(&key, spec);
    version.metadata.resource_version =
        draft.view.job_versions.get(&key).map_or(0, |old| old.metadata.resource_version);
    version.metadata.owner_references = vec![OwnerReference::new(Kind::Job, &job.metadata)].into();
    version.metadata.labels.insert(Name::new_static(JOB_LABEL), job.name().clone());
    draft.write(version);
    for old in own.into_iter().filter(|old| old.key() != key).skip(VERSIONS_KEPT - 1) {
        draft.delete(Object::JobVersion(old.clone()));
    }
}
