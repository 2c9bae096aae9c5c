//! The real [`Runtime`], which hands each task to the driver that runs it.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;

use super::folder::{TaskFolder, make_folder};
use super::process::{self, ProcessDriver};
use super::{
    Context, Drivers, Error, Exec, ExecRequest, Launch, LogOptions, LogStream, PullProgress, Result, Runtime, State,
    TaskId, blocking,
};

pub struct HostRuntime {
    tasks: PathBuf,
    processes: ProcessDriver,
}

impl HostRuntime {
    /// Keeps a folder for each task in `tasks`. Every staging and target path of this node lies below `volumes`.
    pub fn open(tasks: impl AsRef<Path>, volumes: impl AsRef<Path>) -> Result<Self> {
        let real = |path: &Path| {
            make_folder(path, 0o711, None)?;
            path.canonicalize().context(|| format!("cannot open {path:?}"))
        };
        let (tasks, volumes) = (real(tasks.as_ref())?, real(volumes.as_ref())?);
        process::mark_volumes_folder(&volumes);
        // This path leads to the running binary even after an upgrade has replaced the file.
        Ok(Self { tasks, processes: ProcessDriver { binary: "/proc/self/exe".into(), volumes } })
    }

    /// Names the `berth` binary, for a program that is not it.
    pub fn with_binary(mut self, binary: impl Into<PathBuf>) -> Self {
        self.processes.binary = binary.into();
        self
    }

    fn folder(&self, id: &TaskId) -> TaskFolder {
        TaskFolder(self.tasks.join(id.as_str()))
    }
}

#[async_trait]
impl Runtime for HostRuntime {
    async fn drivers(&self) -> Drivers {
        blocking(|| Ok(process::abilities())).await.unwrap_or_default()
    }

    async fn prepare(&self, launch: &Launch, _: &(dyn Fn(PullProgress) + Send + Sync)) -> Result<()> {
        launch.image.as_ref().map_or(Ok(()), |_| Err(Error::Engine("this node has no container driver".into())))
    }

    async fn start(&self, launch: &Launch) -> Result<Timestamp> {
        self.prepare(launch, &|_| ()).await?;
        self.processes.start(self.folder(&launch.id), launch).await
    }

    async fn inspect(&self, id: &TaskId) -> Result<State> {
        process::inspect(&self.folder(id)).await
    }

    async fn wait(&self, id: &TaskId) -> Result<State> {
        process::wait(&self.folder(id)).await
    }

    async fn stop(&self, id: &TaskId, grace: Duration) -> Result<State> {
        process::stop(&self.folder(id), grace).await
    }

    async fn remove(&self, id: &TaskId) -> Result<()> {
        if let State::Running { .. } = self.inspect(id).await? {
            return Err(Error::Failed(format!("task {id} is still running; stop it first")));
        }
        let folder = self.folder(id);
        process::release(&folder).await?;
        blocking(move || folder.remove()).await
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
        process::logs(self.folder(id), options).await
    }

    async fn exec(&self, id: &TaskId, request: ExecRequest) -> Result<Exec> {
        process::exec(self.folder(id), request).await
    }

    async fn check_address(&self, id: &TaskId, port: u16) -> Result<SocketAddr> {
        process::check_address(&self.folder(id), port).await
    }

    async fn container_gateway(&self) -> Result<Option<IpAddr>> {
        Ok(None)
    }
}
