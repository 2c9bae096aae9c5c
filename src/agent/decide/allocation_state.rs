//! What an agent knows of one allocation.

use super::entry::{PauseEntry, Progress, TaskEntry};
use super::outbox::Outbox;
use super::plugin_state::{Health, PluginState};
use super::task::{Doing, TrackedTask};
use crate::api::{
    AllocationOrder, AllocationPhase, AllocationReport, Fingerprint, JobType, Kind, PluginSpec, Reason, Ref, Task,
    TaskStatus, Timestamp, Wait,
};

pub(super) struct AllocationState {
    pub order: AllocationOrder,
    /// This process has received the order from a leader, and it has not been withdrawn.
    pub ordered: bool,
    /// A later order has come, and could not be read.
    pub is_order_unreadable: bool,
    pub withdrawn: bool,
    pub stopping: bool,
    pub finished: Option<AllocationPhase>,
    pub tasks: Vec<TrackedTask>,
    pub plugin: PluginState,
    /// How many of the leader's calls this plugin instance is serving.
    pub controller_calls: usize,
    /// What holds back all of its tasks, as of the last plan.
    pub obstacle: Option<Wait>,
    /// A bad mount or a blocked task, as of the last plan.
    pub ailment: Option<Wait>,
    /// The plugin keeps failing to mount one of its volumes, as of the last plan.
    pub mount_refused: bool,
    /// This plugin instance has just unmounted a volume, and its helper processes are given a moment to finish.
    pub is_lingering: bool,
    pub pause: Option<PauseEntry>,
    /// For a pause that this process began: when it ends by itself, and which runs of the tasks it is of.
    pub pause_watch: Option<(Timestamp, Vec<u32>)>,
    pub is_running_hook: bool,
    pub outbox: Outbox<AllocationReport>,
    pub journalled: Progress,
}

impl AllocationState {
    pub fn new(order: AllocationOrder) -> Self {
        let task = |spec: &Task| {
            let status = TaskStatus { name: spec.name.clone(), ..TaskStatus::default() };
            TrackedTask { entry: TaskEntry { status, ..TaskEntry::default() }, ..TrackedTask::default() }
        };
        let mut state = Self {
            tasks: order.spec.tasks.iter().map(task).collect(),
            order,
            ordered: false,
            is_order_unreadable: false,
            withdrawn: false,
            stopping: false,
            finished: None,
            plugin: PluginState::default(),
            controller_calls: 0,
            obstacle: None,
            ailment: None,
            mount_refused: false,
            is_lingering: false,
            pause: None,
            pause_watch: None,
            is_running_hook: false,
            outbox: Outbox::default(),
            journalled: Progress::default(),
        };
        state.journalled = state.progress();
        state
    }

    pub fn resume(&mut self, progress: Progress) {
        self.withdrawn = progress.withdrawn;
        self.stopping = progress.stopping;
        self.finished = progress.finished;
        self.pause = progress.pause.clone();
        for (task, entry) in self.tasks.iter_mut().zip(&progress.tasks) {
            task.resume(entry.clone(), progress.finished.is_some());
        }
        self.journalled = progress;
    }

    /// After a reboot, a run whose end the agent has not seen may have exited with code 0 only because the shutdown told
    /// it to stop.
    pub fn distrust_unseen_ends(&mut self) {
        let is_batch = self.is_batch();
        for (spec, task) in self.order.spec.tasks.iter().zip(&mut self.tasks) {
            task.entry.interrupted |= (is_batch || spec.init) && !task.is_known() && task.entry.succeeded.is_none();
        }
    }

    pub fn progress(&self) -> Progress {
        Progress {
            withdrawn: self.withdrawn,
            stopping: self.stopping,
            finished: self.finished,
            tasks: self.tasks.iter().map(|task| task.entry.clone()).collect(),
            pause: self.pause.clone(),
        }
    }

    pub fn each_task(&self) -> impl Iterator<Item = (&Task, &TrackedTask)> {
        self.order.spec.tasks.iter().zip(&self.tasks)
    }

    pub fn is_live(&self) -> bool {
        self.tasks.iter().any(TrackedTask::is_live)
    }

    pub fn has_unreadable_task(&self) -> bool {
        self.tasks.iter().any(TrackedTask::is_unreadable)
    }

    pub fn is_batch(&self) -> bool {
        self.order.spec.r#type == JobType::Batch
    }

    /// Whether the leader has told the allocation to stop, or has withdrawn it.
    pub fn is_dismissed(&self) -> bool {
        self.order.stop || self.withdrawn
    }

    pub fn is_prepared(&self) -> bool {
        self.each_task().all(|(spec, task)| {
            (spec.image.is_none() || task.pulled || task.entry.succeeded.is_some())
                && self.missing_secret(spec).is_none()
        })
    }

    /// Whether a Batch allocation has succeeded, or `None` if it has not ended.
    pub fn batch_success(&self) -> Option<bool> {
        let mut results = self.tasks.iter().map(|task| task.entry.succeeded);
        match results.clone().any(|result| result == Some(false)) {
            true => Some(false),
            false => (self.is_batch() && results.all(|result| result.is_some())).then_some(true),
        }
    }

    /// Whether every init task that comes before this one has finished.
    pub fn has_turn(&self, index: usize) -> bool {
        let mut tasks = self.each_task().enumerate();
        let first_init = tasks.find(|(_, (spec, task))| spec.init && task.entry.succeeded != Some(true));
        first_init.is_none_or(|(first, _)| first == index)
    }

    pub fn missing_secret(&self, task: &Task) -> Option<Wait> {
        let in_env = task.secret_env.values().map(|source| (&source.secret, Some(&source.key)));
        let in_files = task.files.iter().filter_map(|file| Some((file.secret.as_ref()?, file.key.as_ref())));
        let whole = task.pull_secret.iter().chain(task.env_from.iter().map(|source| &source.secret));
        let mut wanted = whole.map(|name| (name, None)).chain(in_env).chain(in_files);
        wanted.find_map(|(name, key)| {
            let message = match self.order.secrets.get(name) {
                None => format!("task {} needs secret/{name}, which does not exist", task.name),
                Some(data) => {
                    let key = key.filter(|key| !data.contains_key(*key))?;
                    format!("task {} needs the key {key:?}, which secret/{name} does not have", task.name)
                }
            };
            Some(Wait::new(Reason::SecretMissing, message).on(Ref::new(Kind::Secret, &self.order.key.resolve(name))))
        })
    }
}

impl AllocationState {
    pub fn settings(&self) -> PluginSpec {
        self.order.plugin.as_deref().cloned().unwrap_or_default()
    }

    pub fn plugin_task(&self) -> Option<&TrackedTask> {
        self.tasks.get(self.order.spec.tasks.iter().position(|task| task.csi_plugin.is_some())?)
    }

    /// The fingerprint of an instance that can take calls.
    pub fn healthy_fingerprint(&self) -> Option<&Fingerprint> {
        let is_up = self.plugin_task().is_some_and(|task| task.is_running() && task.doing != Some(Doing::Stop));
        match &self.plugin.health {
            Some(Health::Healthy(fingerprint)) if is_up && !self.stopping => Some(fingerprint),
            _ => None,
        }
    }

    pub fn plugin_verdict(&self) -> Result<(), Wait> {
        let (reason, message) = match &self.plugin.health {
            _ if self.order.spec.plugin().is_none() || self.healthy_fingerprint().is_some() => return Ok(()),
            Some(Health::NotReady) => (Reason::PluginStarting, "the plugin says that it is not ready yet"),
            Some(Health::Failing(why)) if self.plugin.was_healthy => (Reason::PluginUnhealthy, why.as_str()),
            Some(Health::Failing(why)) => (Reason::PluginStarting, why.as_str()),
            Some(Health::Healthy(_)) => (Reason::PluginUnhealthy, "the plugin is being stopped"),
            None => (Reason::PluginStarting, "the plugin has not answered yet"),
        };
        Err(Wait::new(reason, message))
    }
}
