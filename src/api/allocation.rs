//! Allocation: one set of a Job's tasks on one node.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{
    Allocation, AllocationId, Borrowed, Conditions, CsiPlugin, Fingerprint, JobType, Mount, Name, Pause, PluginHealth,
    Port, Shared, Tasks, Timestamp, Work, WorkReport, is_default, plugin_of, shown_by_name,
};

/// One set of a Job's tasks on one node. Berth creates it, and replaces it if you delete it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct AllocationSpec {
    pub job: Name,
    pub index: u32,
    pub node: Name,
    pub r#type: JobType,
    /// The job's version that `tasks` came from.
    pub version: Name,
    /// Batch only: the run that it belongs to.
    #[serde(default, skip_serializing_if = "is_default")]
    pub run: u64,
    /// The Job's tasks, copied here so that the allocation can restart and stop without its Job.
    pub tasks: Tasks,
    /// Every volume that the tasks mount, once.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<VolumeUse>,
    /// Makes it a worker of a Transfer, Backup, Repository or Volume, which then owns it in place of a Job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<super::Opaque>")]
    pub work: Option<Box<Work>>,
}

impl AllocationSpec {
    pub fn plugin(&self) -> Option<&CsiPlugin> {
        plugin_of(&self.tasks)
    }

    pub fn volume(&self, name: &str) -> Option<&VolumeUse> {
        self.volumes.iter().find(|used| used.name == name)
    }

    pub fn borrowed(&self) -> Option<&Borrowed> {
        self.work.as_ref()?.borrowed.as_ref()
    }

    /// Whether it mounts no volume and is neither a plugin nor a worker, so that it can do no harm to any data.
    pub fn is_free_of_storage(&self) -> bool {
        self.volumes.is_empty() && self.plugin().is_none() && self.work.is_none()
    }

    /// The volume behind one of the tasks' mounts.
    pub fn volume_of(&self, mount: &Mount) -> Option<&VolumeUse> {
        match &mount.volume {
            Some(name) => self.volume(name),
            None => self.volumes.iter().find(|used| used.template == mount.template),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct VolumeUse {
    pub name: Name,
    pub plugin: Name,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub template: Option<Name>,
    /// No task of the allocation writes to the volume.
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
    /// The volume is created for this allocation, and is deleted with it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ephemeral: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct AllocationStatus {
    pub observed_generation: u64,
    pub phase: AllocationPhase,
    /// The node's address.
    #[serde(skip_serializing_if = "is_default")]
    pub address: Name,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ports: Shared<Vec<Port>>,
    #[serde(skip_serializing_if = "SmallVec::is_empty")]
    #[schemars(with = "Vec<TaskStatus>")]
    pub tasks: TaskStatuses,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plugin: Option<Box<PluginHealth>>,
    /// The plugin instance's images are pulled, so it can take over from the instance that it replaces.
    #[serde(skip_serializing_if = "is_default")]
    pub prepared: bool,
    /// A retiring plugin instance that nothing depends on any more, and that may exit.
    #[serde(skip_serializing_if = "is_default")]
    pub dismissed: bool,
    /// The node's plugin keeps failing to mount one of its volumes, so another node may do better.
    #[serde(skip_serializing_if = "is_default")]
    pub mount_refused: bool,
    /// The latest pause for a snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause: Option<Box<Pause>>,
    /// What a worker has reported.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<super::Opaque>")]
    pub work: Option<Box<WorkReport>>,
    pub conditions: Conditions,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum AllocationPhase {
    #[default]
    Pending,
    Starting,
    Running,
    Stopping,
    Succeeded,
    Failed,
    Lost,
}

impl AllocationPhase {
    /// Whether the tasks have exited for good and the volumes are unpublished. `Lost` promises neither.
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct TaskStatus {
    pub name: Name,
    pub state: TaskState,
    pub ready: bool,
    pub restarts: u32,
    /// How many starts have failed or ended early since the task last ran steadily.
    #[serde(skip_serializing_if = "is_default")]
    pub failures: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,
    /// When the task last exited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Timestamp>,
    /// The code with which the task last exited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    /// The signal that last ended the task.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<i32>,
    /// The task's last run was killed for lack of memory.
    #[serde(skip_serializing_if = "is_default")]
    pub oom_killed: bool,
}

/// Most allocations have one task, whose status then needs no block of memory of its own.
pub type TaskStatuses = Shared<SmallVec<[TaskStatus; 1]>>;

impl super::Blank for SmallVec<[TaskStatus; 1]> {
    fn blank() -> &'static Self {
        const { &SmallVec::new_const() }
    }

    fn trimmed(mut self) -> Self {
        self.shrink_to_fit();
        self
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum TaskState {
    #[default]
    Waiting,
    Running,
    Exited,
}

shown_by_name!(AllocationPhase, TaskState);

impl Allocation {
    pub fn id(&self) -> AllocationId {
        AllocationId::new(self.uid())
    }

    /// Neither told to stop nor finished.
    pub fn is_wanted(&self) -> bool {
        !self.is_deleting() && !self.status.phase.is_finished()
    }

    /// The number of the pause that its node is to keep.
    pub fn wanted_pause(&self) -> Option<u64> {
        self.status.pause.as_ref().filter(|pause| !pause.released).map(|pause| pause.number)
    }

    /// A plugin instance that answers its probes, retiring or not.
    pub fn is_healthy_plugin(&self) -> bool {
        self.status.plugin.as_ref().is_some_and(|plugin| plugin.healthy)
    }

    pub fn fingerprint(&self) -> Option<&Fingerprint> {
        self.status.plugin.as_ref()?.fingerprint.as_ref()
    }

    /// Whether the tasks should be stopped. A plugin instance that is being deleted keeps running until it is
    /// dismissed.
    pub fn must_stop(&self) -> bool {
        self.status.phase.is_finished() || self.is_deleting() && (self.spec.plugin().is_none() || self.status.dismissed)
    }
}
