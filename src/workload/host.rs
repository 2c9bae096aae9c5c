//! The real [`Runtime`], which hands each task to the driver that runs it.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::container::ContainerDriver;
use super::folder::{TaskFolder, make_folder};
use super::process::{self, ProcessDriver};
use super::records::Records;
use super::{
    Context, Drivers, Error, Exec, ExecRequest, Expected, Launch, LogOptions, LogStream, PullProgress, Result, Runtime,
    State, TaskId, TaskKind, blocking,
};

pub struct HostRuntime {
    /// The starts that are under way, each with what interrupts it.
    starts: parking_lot::Mutex<std::collections::BTreeMap<TaskId, CancellationToken>>,
    tasks: PathBuf,
    processes: ProcessDriver,
    containers: ContainerDriver,
    records: Records,
}

enum Task {
    Process(TaskFolder),
    Container(TaskFolder),
}

impl HostRuntime {
    /// Keeps a folder for each task in `tasks`. Every staging and target path of this node lies below `volumes`.
    pub fn open(tasks: impl AsRef<Path>, volumes: impl AsRef<Path>) -> Result<Self> {
        let real = |path: &Path| {
            make_folder(path, 0o711, None)?;
            path.canonicalize().context(|| format!("cannot open {path:?}"))
        };
        let tasks = real(tasks.as_ref())?;
        let volumes = real(volumes.as_ref())?;
        process::mark_volumes_folder(&volumes);
        process::check_records(&tasks)?;
        // This path leads to the running binary even after an upgrade has replaced the file.
        let processes = ProcessDriver { binary: "/proc/self/exe".into(), volumes };
        Ok(Self {
            starts: Default::default(),
            containers: ContainerDriver::new(&tasks),
            processes,
            tasks,
            records: Records::default(),
        })
    }

    /// Sets the path of the `berth` binary, for use when the running program is another one.
    pub fn with_binary(mut self, binary: impl Into<PathBuf>) -> Self {
        self.processes.binary = binary.into();
        self
    }

    /// Names the container engine, in place of `DOCKER_HOST` and the usual sockets.
    pub fn with_engine(mut self, host: impl Into<String>) -> Self {
        self.containers.engine.host = Some(host.into());
        self
    }

    async fn find(&self, id: &TaskId) -> Result<Task> {
        let folder = self.folder(id);
        Ok(match self.records.kind(id, &folder, &self.containers).await? {
            TaskKind::Process => Task::Process(folder),
            TaskKind::Container => Task::Container(folder),
        })
    }

    async fn state(&self, kind: TaskKind, folder: &TaskFolder) -> Result<State> {
        match kind {
            TaskKind::Process => process::inspect(folder).await,
            TaskKind::Container => self.containers.inspect(folder).await,
        }
    }

    /// Deletes all that a task which does not run has left.
    async fn clear(&self, kind: TaskKind, folder: TaskFolder) -> Result<()> {
        match kind {
            TaskKind::Process => process::release(&folder).await?,
            TaskKind::Container => self.containers.release(&folder).await?,
        }
        blocking(move || folder.remove()).await
    }

    fn folder(&self, id: &TaskId) -> TaskFolder {
        TaskFolder(self.tasks.join(id.as_str()))
    }
}

#[async_trait]
impl Runtime for HostRuntime {
    async fn drivers(&self) -> Drivers {
        let processes = blocking(|| Ok(process::abilities())).await.unwrap_or_default();
        Drivers { container_engine: self.containers.engine.describe().await, ..processes }
    }

    async fn prepare(&self, launch: &Launch, progress: &(dyn Fn(PullProgress) + Send + Sync)) -> Result<()> {
        match &launch.image {
            Some(image) => self.containers.prepare(image, progress).await,
            None => Ok(()),
        }
    }

    async fn start(&self, launch: &Launch) -> Result<Timestamp> {
        let id = &launch.id;
        let folder = self.folder(id);
        let kind = if launch.image.is_some() { TaskKind::Container } else { TaskKind::Process };
        let expected =
            Expected { kind, has_started: false, stop_signal: launch.stop_signal.clone(), address: launch.address };
        self.records.expect(id, expected.clone());
        let lock = self.records.lock(id).await;
        let last_kind = self.records.mend(id, &folder, &self.containers, &lock).await?;
        // The task has changed between process and container, and neither driver would see a run that the other began.
        if last_kind != kind {
            match self.state(last_kind, &folder).await? {
                State::Running { since } => return Ok(since),
                _ => self.clear(last_kind, folder.clone()).await?,
            }
        }
        let interrupt = CancellationToken::new();
        self.starts.lock().insert(id.clone(), interrupt.clone());
        let started = match &launch.image {
            Some(image) => self.containers.start(&folder, launch, image, &interrupt).await,
            None => self.processes.start(folder, launch, &interrupt).await,
        };
        self.starts.lock().remove(id);
        let since = started?;
        self.records.expect(id, Expected { has_started: true, ..expected });
        Ok(since)
    }

    fn interrupt_start(&self, id: &TaskId) {
        if let Some(interrupt) = self.starts.lock().get(id) {
            interrupt.cancel();
        }
    }

    fn expect(&self, id: &TaskId, expected: Expected) {
        self.records.expect(id, expected);
    }

    async fn inspect(&self, id: &TaskId) -> Result<State> {
        let folder = self.folder(id);
        let kind = self.records.kind(id, &folder, &self.containers).await?;
        self.state(kind, &folder).await
    }

    async fn wait(&self, id: &TaskId) -> Result<State> {
        match self.find(id).await? {
            Task::Process(folder) => process::wait(&folder).await,
            Task::Container(folder) => self.containers.wait(&folder).await,
        }
    }

    async fn stop(&self, id: &TaskId, grace: Duration) -> Result<State> {
        match self.find(id).await? {
            Task::Process(folder) => process::stop(&folder, grace).await,
            Task::Container(folder) => self.containers.stop(&folder, grace).await,
        }
    }

    async fn remove(&self, id: &TaskId) -> Result<()> {
        let folder = self.folder(id);
        let lock = self.records.lock(id).await;
        let kind = self.records.mend(id, &folder, &self.containers, &lock).await?;
        if let State::Running { .. } = self.state(kind, &folder).await? {
            return Err(Error::Failed(format!("task {id} is still running; stop it first")));
        }
        self.clear(kind, folder).await?;
        self.records.forget(id);
        Ok(())
    }

    async fn list(&self) -> Result<Vec<TaskId>> {
        let tasks = self.tasks.clone();
        blocking(move || {
            let entries = std::fs::read_dir(&tasks).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
            let entries = entries.context(|| format!("cannot list {tasks:?}"))?;
            let mut ids: Vec<_> =
                entries.iter().filter_map(|entry| TaskId::parse(entry.file_name().to_str()?)).collect();
            ids.sort();
            Ok(ids)
        })
        .await
    }

    async fn logs(&self, id: &TaskId, options: LogOptions) -> Result<LogStream> {
        match self.find(id).await? {
            Task::Process(folder) => process::logs(folder, options).await,
            Task::Container(folder) => self.containers.logs(&folder, options).await,
        }
    }

    async fn exec(&self, id: &TaskId, request: ExecRequest) -> Result<Exec> {
        match self.find(id).await? {
            Task::Process(folder) => process::exec(folder, request).await,
            Task::Container(folder) => self.containers.exec(&folder, request).await,
        }
    }

    async fn usage(&self, id: &TaskId) -> Result<super::Usage> {
        match self.find(id).await? {
            Task::Process(folder) => process::usage(&folder).await,
            Task::Container(folder) => self.containers.usage(&folder).await,
        }
    }

    async fn disk_usage(&self, id: &TaskId) -> Result<u64> {
        match self.find(id).await? {
            Task::Process(folder) => process::disk_usage(folder).await,
            Task::Container(folder) => self.containers.disk_usage(&folder).await,
        }
    }

    async fn check_address(&self, id: &TaskId, port: u16) -> Result<SocketAddr> {
        match self.find(id).await? {
            Task::Process(folder) => process::check_address(&folder, port).await,
            Task::Container(folder) => self.containers.check_address(&folder, port).await,
        }
    }

    async fn container_gateway(&self) -> Result<Option<IpAddr>> {
        self.containers.gateway().await
    }
}
