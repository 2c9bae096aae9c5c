//! What one case works with: its volumes, snapshots and jobs, whose names all begin with its own.

use serde_json::json;

use super::outcome::Result;
use super::scope::{Records, Scope};
use super::survey::Survey;
use super::task::Task;
use crate::api::{
    self, AllocationSpec, AttachmentSpec, CreateOn, Job, JobSpec, Key, Mount, NODE_LABEL, Name, Reclaim, Snapshot,
    SnapshotSpec, Span, Volume, VolumeSpec,
};
use crate::client;

/// Where a task finds its volume, in its working folder.
pub const DATA: &str = "data";
/// The file that most cases write.
pub const FILE: &str = "data/file";

pub struct Rig<'a> {
    pub scope: &'a Scope,
    pub survey: &'a Survey,
    prefix: String,
}

impl<'a> Rig<'a> {
    pub fn new(scope: &'a Scope, survey: &'a Survey, case: &str) -> Self {
        Self { scope, survey, prefix: format!("{case}-") }
    }

    fn key(&self, name: &str) -> Key {
        Key::new(self.scope.namespace.clone(), format!("{}{name}", self.prefix))
    }

    pub async fn until<T>(&self, what: &str, find: impl Fn(&Records) -> Option<T>) -> Result<T> {
        self.scope.until(&self.prefix, what, find).await
    }

    pub async fn clear(&self) -> Result<()> {
        self.scope.remove(&self.prefix).await
    }

    /// An ordinary volume, whose disk is made where its first task is placed.
    pub fn volume_spec(&self) -> VolumeSpec {
        let Survey { settings, plugin, .. } = self.survey;
        let defaults = &plugin.spec.volume_defaults;
        VolumeSpec {
            plugin: settings.plugin.clone(),
            capacity: Some(settings.capacity),
            reclaim: Reclaim::Delete,
            create_on: Some(CreateOn::FirstUse),
            parameters: settings.parameters.clone(),
            secret: self.survey.secret(&defaults.secret),
            node_secret: defaults.node_secret.as_ref().and_then(|_| self.survey.secret(&defaults.node_secret)),
            ..VolumeSpec::default()
        }
    }

    pub async fn volume(&self, name: &str, change: impl FnOnce(&mut VolumeSpec)) -> Result<Volume> {
        let mut spec = self.volume_spec();
        change(&mut spec);
        self.scope.create(Volume::new(&self.key(name), spec)).await
    }

    /// Has the controller admit a volume without storing it.
    pub async fn check_may_write(&self) -> client::Result<()> {
        self.scope.client.try_create(&Volume::new(&self.key("data"), self.volume_spec())).await
    }

    pub async fn edit(&self, volume: &Volume, spec: serde_json::Value) -> Result<Volume> {
        Ok(self.scope.client.patch(&volume.key(), &json!({"spec": spec})).await?)
    }

    /// The volume as it is once it has a disk.
    pub async fn with_disk(&self, volume: &Volume) -> Result<Volume> {
        self.until("a disk", |records| records.since(volume).filter(|it| it.has_disk()).cloned()).await
    }

    pub async fn snapshot(&self, volume: &Volume) -> Result<Snapshot> {
        let secret = self.survey.secret(&self.survey.plugin.spec.snapshot_defaults.secret);
        let volume = Some(volume.name().clone());
        let spec = SnapshotSpec { volume, secret, reclaim: Reclaim::Delete, ..SnapshotSpec::default() };
        let asked = self.scope.create(Snapshot::new(&self.key("snapshot"), spec)).await?;
        self.until("the snapshot", |records| records.since(&asked).filter(|it| it.status.ready_to_use).cloned()).await
    }

    /// A job on the node, whose one task only waits. It is a process, so it needs no image.
    pub fn job(&self, name: &str, node: &Name, mounts: Vec<Mount>, change: impl FnOnce(&mut api::Task)) -> Job {
        let command = vec!["sleep".into(), "86400".into()];
        let stop_timeout = Some(Span::seconds(2));
        let mut task = api::Task { name: "main".into(), command, mounts, stop_timeout, ..api::Task::default() };
        change(&mut task);
        let node_selector = [(NODE_LABEL.into(), node.clone())].into();
        Job::new(&self.key(name), JobSpec { node_selector, tasks: vec![task].into(), ..JobSpec::default() })
    }

    /// Such a job, with the volume at [`DATA`].
    pub fn user(&self, name: &str, node: &Name, volume: &Volume) -> Job {
        self.job(name, node, vec![mount(volume, DATA)], |_| ())
    }

    pub async fn running(&self, job: &Job) -> Result<Task<'a>> {
        let find = |records: &Records| {
            let mut allocations = records.all::<AllocationSpec>();
            allocations.find(|it| it.spec.job == *job.name() && it.is_wanted() && it.is_ready()).cloned()
        };
        Ok(Task { scope: self.scope, allocation: self.until("a task to start", find).await? })
    }

    pub async fn start(&self, job: Job) -> Result<Task<'a>> {
        self.running(&self.scope.create(job).await?).await
    }

    /// Starts a task with the volume on the first node.
    pub async fn mount(&self, name: &str, volume: &Volume) -> Result<Task<'a>> {
        self.start(self.user(name, &self.survey.first.node, volume)).await
    }

    /// Ends the task, and returns once its allocation has gone and no volume is attached for nobody.
    pub async fn stop(&self, task: Task<'_>) -> Result<()> {
        let allocation = &task.allocation;
        let job = api::Ref::new(api::Kind::Job, &allocation.key().sibling(&allocation.spec.job));
        self.scope.delete(&job).await?;
        let is_over = |records: &Records| {
            let is_for_another =
                |it: &api::Attachment| it.status.claims.iter().any(|it| it.allocation != *allocation.name());
            records.all::<AllocationSpec>().all(|it| it.uid() != allocation.uid())
                && records.all::<AttachmentSpec>().all(is_for_another)
        };
        self.until("a volume to come off its node", |records| is_over(records).then_some(())).await
    }
}

pub fn mount(volume: &Volume, path: &str) -> Mount {
    Mount { volume: Some(volume.name().clone()), path: path.into(), ..Mount::default() }
}
