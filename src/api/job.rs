//! Job: what should run, and in how many allocations.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Conditions, Labels, Name, Schedule, Span, Task, Timestamp, VolumeSpec, is_default, short_digest, shown_by_name,
};

/// Runs a group of tasks in one or more allocations.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct JobSpec {
    /// `Service` keeps `count` allocations running, `System` one on every matching node, and `Batch` runs to
    /// completion.
    pub r#type: JobType,
    /// How many allocations to run; 0 is allowed. System jobs ignore it.
    pub count: u32,
    /// Labels that a node must have.
    #[serde(skip_serializing_if = "is_default")]
    pub node_selector: Labels,
    /// How the job's allocations are kept apart.
    #[serde(skip_serializing_if = "is_default")]
    pub spread: Spread,
    /// Batch only: when to run. Runs never overlap. Without it, the job runs once for each version.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schedule: Option<Schedule>,
    /// Batch only: how often a failed allocation is tried again in one run. The default is 3.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retries: Option<u32>,
    /// Batch only: a run that takes longer than this, with its waits and retries, is stopped and has failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Span>,
    /// The pace of updates and drains.
    #[serde(skip_serializing_if = "is_default")]
    pub update: UpdatePolicy,
    /// After a reboot, the node starts its allocation without a leader, if all its volumes are local to the node. The
    /// node then keeps the allocation's Secrets on its disk.
    #[serde(skip_serializing_if = "is_default")]
    pub start_offline: bool,
    /// One Volume for each allocation, named `JOB-TEMPLATE-INDEX`, or `JOB-TEMPLATE-NODE` for a System job.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volume_templates: Vec<VolumeTemplate>,
    /// What each allocation runs.
    pub tasks: Tasks,
    /// Changing it replaces every allocation, as `berth rollout restart` does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restarted_at: Option<Timestamp>,
    /// Batch only: changing it asks for one more run, as `berth run` does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run_requested_at: Option<Timestamp>,
}

/// The annotation on a template's Volume that holds digests of the template as it was last applied. They show which
/// fields the template has changed since, so that a user's edits to the other fields are left alone.
pub const TEMPLATE_DIGEST_ANNOTATION: &str = "berth.dev/template-digest";

/// Shared between a job and its allocations.
pub type Tasks = Arc<Vec<Task>>;

impl Default for JobSpec {
    fn default() -> Self {
        Self {
            r#type: JobType::Service,
            count: 1,
            node_selector: Labels::new(),
            spread: Spread::default(),
            schedule: None,
            retries: None,
            deadline: None,
            update: UpdatePolicy::default(),
            start_offline: false,
            volume_templates: Vec::new(),
            tasks: Tasks::default(),
            restarted_at: None,
            run_requested_at: None,
        }
    }
}

impl JobSpec {
    /// A digest that changes exactly when running allocations must be replaced. Defaults are left out of a task's JSON,
    /// so a release that adds a field restarts nothing.
    pub fn version(&self) -> Name {
        let mut ephemeral: Vec<_> = self.volume_templates.iter().filter(|t| t.ephemeral).map(|t| &t.name).collect();
        ephemeral.sort();
        short_digest(&(&self.tasks, ephemeral, self.restarted_at), 10)
    }

    pub fn template(&self, name: &str) -> Option<&VolumeTemplate> {
        self.volume_templates.iter().find(|template| template.name == name)
    }

    pub fn selects(&self, labels: &Labels) -> bool {
        self.node_selector.iter().all(|(label, value)| labels.get(label) == Some(value))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum JobType {
    #[default]
    Service,
    System,
    Batch,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Spread {
    /// `node`, or a node label such as `rack`.
    pub by: Name,
    /// Leave an allocation unplaced rather than put two together.
    pub required: bool,
}

impl Spread {
    pub const BY_NODE: &str = "node";
}

impl Default for Spread {
    fn default() -> Self {
        Self { by: Name::new_static(Self::BY_NODE), required: false }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct UpdatePolicy {
    /// How many allocations an update or drain may have down at once; at least 1.
    pub max_unavailable: u32,
    /// How long a new allocation must stay ready before an update or a drain stops the next old one, and before an
    /// update counts as done.
    pub min_ready: Span,
}

impl Default for UpdatePolicy {
    fn default() -> Self {
        Self { max_unavailable: 1, min_ready: Span::seconds(10) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeTemplate {
    /// What `mounts[].template` calls it.
    pub name: Name,
    /// The volume and its disk are deleted with the allocation. Otherwise they outlive scale-down and the Job.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ephemeral: bool,
    /// As a Volume's, but `createOn` defaults to `FirstUse`.
    pub spec: VolumeSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct JobStatus {
    pub observed_generation: u64,
    /// How many allocations should exist.
    pub desired: u32,
    /// How many allocations have their tasks running.
    pub running: u32,
    /// How many allocations are running and pass their checks.
    pub ready: u32,
    /// How many allocations are of the current version.
    pub updated: u32,
    /// Identifies the tasks as they are now.
    #[serde(skip_serializing_if = "is_default")]
    pub version: Name,
    /// The current version's number in `berth rollout history`.
    #[serde(skip_serializing_if = "is_default")]
    pub revision: u64,
    /// Batch only: the current or latest run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<Run>,
    /// Batch only: when a run last succeeded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_success_time: Option<Timestamp>,
    /// Batch only: when the schedule next starts a run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_run_time: Option<Timestamp>,
    /// Batch only: how many scheduled runs have been skipped because the current run has not ended.
    #[serde(skip_serializing_if = "is_default")]
    pub skipped_runs: u32,
    pub conditions: Conditions,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    /// Counts from 1.
    pub number: u64,
    pub phase: RunPhase,
    /// The job's version when the run began.
    pub version: Name,
    /// The job's `runRequestedAt` when the run began. A different value asks for another run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requested_at: Option<Timestamp>,
    pub started_at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Timestamp>,
    pub succeeded: u32,
    pub failed: u32,
    /// The nodes on which the storage has refused this run's volumes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refused_on: Vec<Name>,
    /// When the job's `deadline` ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deadline: Option<super::Timer>,
    /// The run was stopped at its deadline.
    #[serde(default, skip_serializing_if = "is_default")]
    pub timed_out: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RunPhase {
    Running,
    Succeeded,
    Failed,
}

shown_by_name!(JobType, RunPhase);

/// One version of a Job, kept for `berth rollout history` and `undo`. Made by Berth.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct JobVersionSpec {
    pub job: Name,
    /// Rises with each change. Going back to a version gives it the next number.
    pub revision: u64,
    pub version: Name,
    pub tasks: Tasks,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volume_templates: Vec<VolumeTemplate>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restarted_at: Option<Timestamp>,
}
