//! Makes the wait for a job cover the growth of its templates' volumes.

use std::collections::BTreeMap;

use crate::api::{JOB_LABEL, Job, JobSpec, Key, Object, Size, Spec, TEMPLATE_LABEL, Volume, VolumeSpec};
use crate::cli::terminal::progress::{self, Growth, Standing};
use crate::client::Mirror;
use crate::words::counted;

pub fn has_sized_templates(object: &Object) -> bool {
    JobSpec::find_in(object).is_some_and(|job| job.spec.volume_templates.iter().any(|it| it.spec.capacity.is_some()))
}

/// The template Volumes that have a disk, by their job.
pub struct TemplateVolumes<'a>(BTreeMap<Key, Vec<&'a Volume>>);

impl<'a> TemplateVolumes<'a> {
    pub fn of(mirror: &'a Mirror) -> Self {
        let mut by_job = BTreeMap::<_, Vec<_>>::new();
        for volume in mirror.all::<VolumeSpec>().filter(|volume| volume.has_disk() && !volume.is_deleting()) {
            if let Some(job) = volume.metadata.labels.get(JOB_LABEL) {
                by_job.entry(volume.key().sibling(job)).or_default().push(volume);
            }
        }
        Self(by_job)
    }

    /// As [`progress::readiness`], but a job is done only once its volumes have grown as far as they can for now.
    pub fn readiness(&self, object: &Object) -> Standing {
        let standing = progress::readiness(object);
        let (Standing::Done(how), Object::Job(job)) = (&standing, object) else { return standing };
        let mut deferred = Vec::new();
        for volume in self.0.get(&job.key()).into_iter().flatten() {
            match capacity_for(job, volume).map_or(Growth::Done, |wanted| growth_to(wanted, volume)) {
                Growth::Done => {}
                Growth::UnderWay(why) => return Standing::Waiting(format!("{} is growing: {why}", volume.reference())),
                Growth::Deferred(why) => deferred.push((volume.reference(), why)),
            }
        }
        match &deferred[..] {
            [] => standing,
            [(only, why)] => Standing::Done(format!("{how}, but {only} has not grown yet: {why}")),
            [(first, why), others @ ..] => {
                let others = counted(others.len(), "other");
                Standing::Done(format!("{how}, but {first} and {others} have not grown yet: {why}"))
            }
        }
    }
}

fn capacity_for(job: &Job, volume: &Volume) -> Option<Size> {
    job.spec.template(volume.metadata.labels.get(TEMPLATE_LABEL)?)?.spec.capacity
}

fn growth_to(wanted: Size, volume: &Volume) -> Growth {
    let status = &volume.status;
    // A growth beyond the template's capacity was asked of the Volume itself, and is not the job's concern.
    if status.capacity >= Some(wanted) && (status.growing_to.is_none() || volume.spec.capacity > Some(wanted)) {
        return Growth::Done;
    }
    if volume.spec.capacity < Some(wanted) || status.observed_generation < volume.metadata.generation {
        return Growth::UnderWay(progress::STALE.into());
    }
    match progress::growth(&status.conditions) {
        // A scale-down may have left the volume on a node that is gone.
        Growth::UnderWay(why) if status.nodes.is_empty() && !volume.is_ready() => Growth::Deferred(why),
        growth => growth,
    }
}
