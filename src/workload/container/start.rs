//! Creates and starts a task's next container.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::pin::pin;

use bollard::Docker;
use bollard::models::ContainerCreateBody;
use bollard::query_parameters::{ContainerArchiveInfoOptions, CreateContainerOptions, DownloadFromContainerOptions};
use futures::TryStreamExt;
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::engine::{QUICK, SLOW, call};
use super::runs::{Record, Run};
use super::{ContainerDriver, SECRETS, bind_lines, binds, image, load, remove_containers, request};
use crate::workload::folder::TaskFolder;
use crate::workload::{Context, Error, Image, Launch, Result, State, blocking, mount_table, ports};

const MAX_PASSWD_BYTES: usize = 1 << 20;

impl ContainerDriver {
    pub async fn start(
        &self,
        folder: &TaskFolder,
        launch: &Launch,
        image: &Image,
        interrupt: &CancellationToken,
    ) -> Result<Timestamp> {
        let docker = self.engine.client().await?;
        let first = || self.first_record(&launch.id, launch.container.title.as_deref(), launch.address);
        let mut record = load(folder).await?.unwrap_or_else(first);
        self.check_engine(folder, &record).await?;
        if let Some(run) = record.latest(docker).await? {
            let since = record.advance(&run);
            if run.is_running() {
                if std::mem::take(&mut record.starting) {
                    let folder = folder.clone();
                    blocking(move || binds::release(&folder).and(record.store(&folder))).await?;
                }
                return Ok(since);
            }
        }
        remove_containers(docker, &record, |run| run > record.run || run + 1 < record.run).await?;

        record.starting = true;
        record.address = launch.address;
        record.engine = self.engine.address().map(String::from);
        let start = interrupt.run_until_cancelled(create_and_start(self, folder, launch, image, &record));
        // An interrupted start counts as refused, so its container is removed by force and cannot start late.
        let outcome = match start.await.unwrap_or_else(|| Err(Error::interrupted())) {
            // The container may be running. The record is left as it is, so that the next inspection finds it.
            Err(unknown @ Error::Engine(_)) => return Err(unknown),
            Err(refusal) => {
                remove_containers(docker, &record, |run| run > record.run).await?;
                Err(refusal)
            }
            Ok(()) => {
                let run = record.latest(docker).await.map_err(|error| Error::Engine(error.to_string()))?;
                Ok(run.map_or_else(Timestamp::now, |run| record.advance(&run)))
            }
        };
        record.starting = false;
        let folder = folder.clone();
        let stored = record.clone();
        let failed = outcome.is_err();
        let tidied = blocking(move || {
            binds::release(&folder)?;
            if failed {
                folder.remove_secrets()?;
            }
            stored.store(&folder)
        });
        // The outcome stands either way, and the next stop, start or removal tidies again.
        if let Err(error) = tidied.await.and(remove_containers(docker, &record, |run| run + 1 < record.run).await) {
            tracing::warn!(task = %launch.id, "cannot tidy up after a start: {error}");
        }
        outcome
    }
}

impl Record {
    /// Notes that `run` has begun, and returns when.
    fn advance(&mut self, run: &Run) -> Timestamp {
        let started = match run.state {
            State::Running { since } => since,
            State::Exited(exit) => exit.started,
            State::Absent => Timestamp::default(),
        };
        self.run = run.number;
        self.started_micros = started.as_microsecond();
        started
    }
}

async fn create_and_start(
    driver: &ContainerDriver,
    folder: &TaskFolder,
    launch: &Launch,
    image: &Image,
    record: &Record,
) -> Result<()> {
    let docker = driver.engine.client().await?;
    if launch.container.host_network {
        ports::check_free(launch)?;
    }
    let own_folder = folder.clone();
    let own_launch = launch.clone();
    let own_record = record.clone();
    let (files, binds) = blocking(move || {
        let folder = own_folder;
        let launch = own_launch;
        folder.create()?;
        binds::release(&folder)?;
        own_record.store(&folder)?;
        let files = {
            let _turn = SECRETS.lock();
            folder.write_files(&launch.files, None)?
        };
        binds::prepare(&folder, &launch, &files).map(|binds| (files, binds))
    })
    .await?;

    let defaults = image::inspect(docker, image).await?.ok_or_else(|| image::absent(image))?.config.unwrap_or_default();
    let working_dir =
        launch.working_dir.clone().unwrap_or(Path::new("/").join(defaults.working_dir.unwrap_or_default()));
    let setting = request::Setting {
        brand: driver.engine.brand().await?,
        name: &record.name,
        full_id: &driver.full_id(&launch.id),
        image: &image.reference,
        image_signal: defaults.stop_signal.as_deref(),
        image_path: defaults.env.iter().flatten().find_map(|variable| variable.strip_prefix("PATH=")),
        working_dir: &working_dir,
        binds: &binds,
    };
    let mut body = request::build(launch, &setting);
    let mounted = if driver.engine.uses_selinux().await? { mount_table::read()? } else { Vec::new() };
    bind_lines::restate(body.host_config.get_or_insert_default(), &binds, setting.brand, &mounted)?;
    let container = record.container(record.run + 1);
    create(docker, &container, body.clone()).await?;
    // musl asks all its name servers at once and believes the first answer, so another server could deny a job's name.
    // Only a container shows what its image holds, and its servers cannot be changed, so it is made again.
    if launch.container.dns.servers.len() > 1 && has_musl(docker, &container).await {
        remove_containers(docker, record, |run| run > record.run).await?;
        body.host_config.get_or_insert_default().dns.get_or_insert_default().truncate(1);
        create(docker, &container, body).await?;
    }

    let user = launch.user.clone().or(defaults.user).filter(|_| !files.is_empty() || launch.plugin.is_some());
    if let Some(user) = user.filter(|user| !user.is_empty())
        && let Some(uid) = user_id(docker, &container, &user).await
    {
        let socket_dir = launch.plugin.as_ref().map(|plugin| plugin.socket_dir.clone());
        blocking(move || hand_over(files, socket_dir, uid)).await?;
    }
    call(SLOW, docker.start_container(&container, None)).await.map_err(|failure| failure.during("start the container"))
}

async fn create(docker: &Docker, container: &str, body: ContainerCreateBody) -> Result<()> {
    let options = CreateContainerOptions { name: Some(container.into()), ..CreateContainerOptions::default() };
    let created = call(SLOW, docker.create_container(Some(options), body)).await;
    created.map(drop).map_err(|failure| failure.during("create the container"))
}

async fn has_musl(docker: &Docker, container: &str) -> bool {
    let options = ContainerArchiveInfoOptions { path: format!("/lib/ld-musl-{}.so.1", std::env::consts::ARCH) };
    call(QUICK, docker.get_container_archive_info(container, Some(options))).await.is_ok()
}

/// `None` if the image has no such user, which the engine then reports.
async fn user_id(docker: &Docker, container: &str, user: &str) -> Option<u32> {
    let name = user.split(':').next()?;
    if let Ok(uid) = name.parse() {
        return Some(uid);
    }
    let options = DownloadFromContainerOptions { path: "/etc/passwd".into() };
    let mut chunks = pin!(docker.download_from_container(container, Some(options)));
    let mut archive = Vec::new();
    while archive.len() < MAX_PASSWD_BYTES
        && let Some(chunk) = call(QUICK, chunks.try_next()).await.ok()?
    {
        archive.extend(chunk);
    }
    // It is a tar archive of one file, whose text lies between runs of zeros.
    let archive = String::from_utf8_lossy(&archive);
    let entry = archive.split(['\n', '\0']).find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    entry.split(':').nth(1)?.parse().ok()
}

/// Lets the container's user read its files and make its socket.
fn hand_over(files: Vec<PathBuf>, socket_dir: Option<PathBuf>, uid: u32) -> Result<()> {
    let agent = rustix::process::geteuid();
    if uid == 0 || uid == agent.as_raw() {
        return Ok(());
    }
    let failed = || format!("cannot hand the task's files to user {uid}");
    if agent.is_root() {
        return files.iter().chain(&socket_dir).try_for_each(|path| chown(path, Some(uid), None)).context(failed);
    }
    // Only root can give files away. On the host, the folder above them keeps others out.
    let open_up =
        |file| fs::set_permissions(file, Permissions::from_mode(fs::metadata(file)?.permissions().mode() | 0o004));
    files.iter().try_for_each(open_up).context(failed)
}
