//! Starts a supervisor and hands it a task. Blocks.

use crate::workload::launch::DEFAULT_PATH;
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fs, io};

use jiff::Timestamp;
use rustix::process::{Signal, getegid, geteuid};
use tokio_util::sync::CancellationToken;

use super::ProcessDriver;
use super::cgroup::Cgroups;
use super::layout::{self, Circumstances};
use super::orders::{self, Layout, Orders, Reply};
use super::pids::{self, Identity};
use super::record::{Header, MARKER_VARIABLE, Record};
use super::supervisor::PROCESS_NAME;
use super::user::User;
use crate::workload::folder::{FORMAT, TaskFolder, make_folder, replace_file};
use crate::workload::{Context, Error, Launch, Result, State, ports, signal};

/// Only a hung file system makes a start take this long.
const START_TIMEOUT: Duration = Duration::from_secs(60);

impl ProcessDriver {
    pub(super) fn start_blocking(
        &self,
        folder: &TaskFolder,
        launch: &Launch,
        interrupt: &CancellationToken,
    ) -> Result<Timestamp> {
        let mut last = Record::load(folder)?;
        if let Some(last) = &mut last {
            if let State::Running { since } = last.state()? {
                return Ok(since);
            }
            last.header.cgroups.remove();
        }
        let started = self.start_after(last, folder, launch, interrupt);
        if started.is_err() {
            folder.remove_secrets()?;
        }
        started
    }

    fn start_after(
        &self,
        last: Option<Record>,
        folder: &TaskFolder,
        launch: &Launch,
        interrupt: &CancellationToken,
    ) -> Result<Timestamp> {
        ports::check_free(launch)?;
        let stop_signal = launch.stop_signal.as_deref().map_or(Ok(Signal::TERM), signal::parse)?.as_raw();
        let run = last.as_ref().map_or(1, |last| last.header.run + 1);
        let started_micros = Timestamp::now().as_microsecond();
        let marker = format!("{}.{started_micros}", launch.id);
        let orders = self.orders(folder, launch, run, &marker)?;
        let boot = pids::boot_id().context(|| "cannot read the boot id".into())?;

        let check_wanted = || if interrupt.is_cancelled() { Err(Error::interrupted()) } else { Ok(()) };
        check_wanted()?;
        // Should this process die or return early, the supervisor reads no orders and exits.
        let (socket, supervisor) = self.spawn_supervisor(&marker).context(|| "cannot start a supervisor".into())?;
        let address = launch.address;
        let cgroups = orders.cgroups.clone();
        let header =
            Header { format: FORMAT, run, boot, marker, supervisor, started_micros, stop_signal, address, cgroups };
        let line = serde_json::to_vec(&header).context(|| "cannot record the task".into())?;
        replace_file(&folder.process_record(), &line, false)?;
        check_wanted()?;

        match orders::send(&socket, &orders).and_then(|()| orders::receive::<Reply>(&socket)) {
            Ok(Ok(())) => {
                remove_logs_before(folder, run - 1);
                Ok(Timestamp::from_microsecond(started_micros).unwrap_or_default())
            }
            // Nothing ran, so the last run's exit and log are still the latest.
            Ok(Err(cause)) => {
                // A supervisor that outlived its record would be taken for a run whose record has been lost.
                if let Ok(Some(supervisor)) = supervisor.open() {
                    supervisor.block_until_exit(START_TIMEOUT).context(|| cause.clone())?;
                }
                match last {
                    Some(last) => replace_file(&folder.process_record(), &last.text, false)?,
                    None => fs::remove_file(folder.process_record()).context(|| cause.clone())?,
                }
                Err(Error::Failed(cause))
            }
            Err(error) => {
                Record::load(folder)?.as_ref().map_or(Ok(()), super::kill_members)?;
                Err(Error::Failed(format!("the task's supervisor did not answer, and was killed: {error}")))
            }
        }
    }

    fn orders(&self, folder: &TaskFolder, launch: &Launch, run: u64, marker: &str) -> Result<Orders> {
        let command = [launch.command.as_slice(), &launch.args].concat();
        if launch.command.is_empty() {
            return Err(Error::Failed("a task without an image needs a command".into()));
        }
        let user = other_user(launch)?;
        let owner = user.as_ref().map(|user| (user.uid, user.gid));
        folder.create()?;
        make_folder(&folder.work(), 0o700, owner)?;
        make_folder(&folder.bin(), 0o755, None)?;
        if let Some(plugin) = &launch.plugin {
            make_folder(&plugin.socket_dir, 0o700, owner)?;
        }
        let files = folder.write_files(&launch.files, owner)?;
        let root = geteuid().is_root();
        let other_user = user.is_some();
        let layout = layout::choose(launch, Circumstances { root, other_user, files, volumes: &self.volumes })?;
        if let (Some(user), Layout::Links(_)) = (&user, &layout) {
            let needed = launch.plugin.iter().map(|plugin| plugin.socket_dir.clone()).chain([folder.work()]);
            for path in needed {
                if let Some(blocked) = user.blocked_at(&path) {
                    return Err(Error::Failed(format!(
                        "user {} cannot reach {path:?}; run chmod o+x {blocked:?}",
                        user.uid
                    )));
                }
            }
        }
        let env = environment(folder, launch, marker);
        let cgroups = Cgroups::plan(marker, launch.limits);
        let (working_dir, ulimits) = (launch.working_dir.clone(), launch.ulimits.clone());
        Ok(Orders { folder: folder.0.clone(), run, command, env, user, working_dir, ulimits, cgroups, layout })
    }

    fn spawn_supervisor(&self, marker: &str) -> io::Result<(UnixStream, Identity)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(START_TIMEOUT))?;
        ours.set_write_timeout(Some(START_TIMEOUT))?;
        let mut command = Command::new(&self.binary);
        command.arg0(PROCESS_NAME).arg(marker).env_clear().env(MARKER_VARIABLE, marker).current_dir("/");
        let child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let identity = Identity::of(child.id())?;
        tokio::spawn(reap(child, identity));
        Ok((ours, identity))
    }
}

async fn reap(mut child: Child, identity: Identity) {
    if let Ok(Some(process)) = identity.open() {
        let _ = process.exited().await;
    }
    let _ = child.try_wait();
}

/// The user to become, unless the agent is that user already.
fn other_user(launch: &Launch) -> Result<Option<User>> {
    let Some(name) = &launch.user else { return Ok(None) };
    let user = User::resolve(name)?;
    if (user.uid, user.gid) == (geteuid().as_raw(), getegid().as_raw()) {
        Ok(None)
    } else if geteuid().is_root() {
        Ok(Some(user))
    } else {
        Err(Error::Failed(format!("running as user {name:?} needs an agent that is root, or an image")))
    }
}

fn environment(folder: &TaskFolder, launch: &Launch, marker: &str) -> BTreeMap<String, String> {
    let mut env = launch.env.clone();
    let path = format!("{}:{}", folder.bin().display(), launch.path(None).as_deref().unwrap_or(DEFAULT_PATH));
    env.insert("PATH".into(), path);
    env.insert(MARKER_VARIABLE.into(), marker.into());
    env.entry("HOME".into()).or_insert_with(|| folder.work().display().to_string());
    env
}

/// A log that cannot be deleted now is deleted with the next run, or with the folder.
fn remove_logs_before(folder: &TaskFolder, kept: u64) {
    for (run, segment) in folder.log_segments().unwrap_or_default().into_iter().filter(|(run, _)| *run < kept) {
        let _ = fs::remove_file(folder.log_segment(run, segment));
    }
}
