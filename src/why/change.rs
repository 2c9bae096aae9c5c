//! Whether going back to a job's version before could end a wait.

use super::question::{Question, Records};
use super::walk::{Hop, Trail};
use crate::api::{AllocationSpec, ConditionType, Job, JobVersionSpec, Reason, Spec, Task};

/// Whether the job's latest change has yet to be rolled out, and touches the part of the tasks that the cause concerns.
pub fn may_be_the_cause(job: &Job, trail: &Trail, records: &mut Records) -> bool {
    let version = job.spec.version();
    let copy = trail.objects().rev().find_map(AllocationSpec::find_in);
    let is_same: fn(&Task, &Task) -> bool = match (trail.cause().and_then(Hop::reason), copy) {
        (_, Some(copy)) if copy.spec.version != version => return false,
        (Some(Reason::Unplaceable | Reason::RolloutStalled), None) => needs_the_same_node,
        (Some(Reason::ImagePullFailed), Some(_)) => pulls_the_same,
        (Some(Reason::SecretMissing), Some(_)) if trail.cause().is_some_and(is_allocation) => has_the_same_secrets,
        (
            Some(
                Reason::StartFailed
                | Reason::CrashLoop
                | Reason::CheckFailing
                | Reason::RolloutStalled
                | Reason::IdentityMismatch,
            ),
            Some(_),
        ) => Task::eq,
        _ => return false,
    };
    if job.status.revision < 2 || job.status.conditions.is_true(ConditionType::Updated) {
        return false;
    }
    // This is the version that `berth rollout undo` chooses.
    let versions = records.all::<JobVersionSpec>(Question::VersionsOf(job.key()));
    let earlier = versions.iter().filter(|it| it.metadata.is_owned_by(job.uid()) && it.spec.version != version);
    earlier.max_by_key(|it| it.spec.revision).is_some_and(|before| {
        let (old, new) = (&before.spec.tasks, &job.spec.tasks);
        old.len() != new.len() || !old.iter().zip(new.iter()).all(|(old, new)| is_same(old, new))
    })
}

fn is_allocation(hop: &Hop) -> bool {
    hop.record.kind == AllocationSpec::KIND
}

fn needs_the_same_node(old: &Task, new: &Task) -> bool {
    old.driver() == new.driver()
        && old.resources == new.resources
        && old.ports == new.ports
        && old.mounts == new.mounts
        && old.csi_plugin == new.csi_plugin
}

fn pulls_the_same(old: &Task, new: &Task) -> bool {
    old.image == new.image && old.pull_policy == new.pull_policy && old.pull_secret == new.pull_secret
}

fn has_the_same_secrets(old: &Task, new: &Task) -> bool {
    old.secret_env == new.secret_env
        && old.env_from == new.env_from
        && old.files == new.files
        && old.pull_secret == new.pull_secret
}
