//! Runs the `etcd` program, and starts it again when it ends.

use super::folder::HOW_TO_REPLACE;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::folder::{Folder, Note};

/// Learners came with this release.
const OLDEST: (u32, u32) = (3, 4);
const VERSION_TIMEOUT: Duration = Duration::from_secs(30);
/// The member of a controller that has just been killed may hold its ports a moment longer.
const PORT_PATIENCE: Duration = Duration::from_secs(3);
const RESTART_AFTER: Duration = Duration::from_millis(500);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// An etcd that gives up this often in a row, each time within [`STEADY`], will not be mended by another start.
const MOST_FAILURES: u32 = 3;
const STEADY: Duration = Duration::from_secs(60);
/// The most that etcd's makers advise.
const QUOTA_BYTES: u64 = 8 << 30;

pub struct Program {
    path: PathBuf,
    version: (u32, u32),
}

impl Program {
    pub async fn find(given: Option<&Path>) -> anyhow::Result<Self> {
        let path = given.unwrap_or(Path::new("etcd")).to_owned();
        let unusable =
            || format!("cannot run {}; install etcd (Debian: etcd-server), or give --etcd-program", path.display());
        let asked = timeout(VERSION_TIMEOUT, command(&path).arg("--version").output()).await;
        let answer = asked.with_context(unusable)?.with_context(unusable)?;
        let answer = String::from_utf8_lossy(&answer.stdout);
        let mut numbers =
            answer.strip_prefix("etcd Version: ").unwrap_or_default().split('.').map(|it| it.parse().ok());
        let version = numbers.next().flatten().zip(numbers.next().flatten());
        let version = version.with_context(|| format!("{} is not etcd; correct --etcd-program", path.display()))?;
        ensure!(version >= OLDEST, "{} is etcd {}.{}; Berth needs 3.4 or later", path.display(), version.0, version.1);
        Ok(Self { path, version })
    }
}

/// etcd takes settings and proxies from its environment, so it gets none of the controller's.
fn command(program: &Path) -> Command {
    let mut command = Command::new(program);
    let kept = std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "ETCD_UNSUPPORTED_ARCH");
    command.env_clear().envs(kept).stdin(Stdio::null()).kill_on_drop(true);
    command
}

pub async fn await_ports(note: &Note) -> anyhow::Result<()> {
    let give_up = Instant::now() + PORT_PATIENCE;
    for (address, flag) in [(note.client, "--etcd-client-port"), (note.listen, "--etcd-peer-port")] {
        while let Err(error) = std::net::TcpListener::bind(address) {
            ensure!(
                Instant::now() < give_up,
                "etcd cannot listen on {address} ({error}); choose another port with {flag}"
            );
            sleep(Duration::from_millis(50)).await;
        }
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    /// As the first member of a new cluster.
    New,
    /// With its data, or to fetch that from the others. It never begins an empty cluster.
    Existing,
    /// With its data, as the only member.
    Alone,
}

/// A running etcd. Dropping it kills etcd, as does the end of this process.
pub struct Etcd {
    supervisor: AbortOnDropHandle<anyhow::Result<()>>,
    stop: CancellationToken,
}

impl Etcd {
    pub(super) fn run(program: &Program, folder: &Folder, note: &Note, start: Start) -> Self {
        let mut command = command(&program.path);
        // In a group of its own, Ctrl-C does not reach etcd before the controller has resigned.
        command
            .args(arguments(program, folder, note, start))
            .process_group(0)
            .stdout(Stdio::null())
            .stderr(Stdio::piped());
        // SAFETY: this is one system call, and allocates nothing.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let stop = CancellationToken::new();
        let supervisor = tokio::spawn(supervise(command, folder.clone(), stop.clone()));
        Self { supervisor: AbortOnDropHandle::new(supervisor), stop }
    }

    /// Resolves only if etcd keeps failing. Cancel safe.
    pub async fn failure(&mut self) -> anyhow::Error {
        match (&mut self.supervisor).await {
            Ok(ended) => ended.err().unwrap_or_else(|| anyhow!("etcd has stopped")),
            Err(crash) => crash.into(),
        }
    }

    /// Does `work`, unless etcd fails first.
    pub async fn during<T>(&mut self, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        tokio::select! {
            outcome = work => outcome,
            error = self.failure() => Err(error),
        }
    }

    /// Lets etcd hand over its own leadership, and returns once it has exited.
    pub async fn stop(self) {
        self.stop.cancel();
        if !self.supervisor.is_finished() {
            let _ = self.supervisor.await;
        }
    }
}

fn arguments(program: &Program, folder: &Folder, note: &Note, start: Start) -> Vec<OsString> {
    let mut arguments: Vec<OsString> = [
        format!("--name={}", note.peer.name),
        format!("--listen-client-urls=https://{}", note.client),
        format!("--advertise-client-urls=https://{}", note.client),
        format!("--listen-peer-urls=https://{}", note.listen),
        format!("--initial-advertise-peer-urls={}", note.peer.peer_url),
        format!("--initial-cluster={}", note.members),
        format!("--initial-cluster-state={}", if start == Start::New { "new" } else { "existing" }),
        format!("--force-new-cluster={}", start == Start::Alone),
        format!("--quota-backend-bytes={QUOTA_BYTES}"),
        // The certificate proves a member. Its connections may come from any of its machine's addresses.
        format!("--{}peer-skip-client-san-verification", if program.version < (3, 6) { "experimental-" } else { "" }),
    ]
    .map(OsString::from)
    .into();
    // With pre-votes, a member that was cut off does not unseat etcd's leader when it returns.
    let fixed = ["--client-cert-auth", "--peer-client-cert-auth", "--pre-vote", "--logger=zap", "--log-level=warn"];
    arguments.extend(fixed.map(OsString::from));
    // Without this, a cluster that is restored at the same address would take the old one's members for its own.
    arguments.push(format!("--initial-cluster-token={}", note.cluster).into());
    // etcd keeps this many entries of its log in memory, and its own default takes hundreds of MiB.
    arguments.push("--snapshot-count=10000".into());
    for (flag, path) in [
        ("--data-dir", folder.data()),
        ("--trusted-ca-file", folder.authority()),
        ("--cert-file", folder.identity()),
        ("--key-file", folder.identity()),
        ("--peer-trusted-ca-file", folder.authority()),
        ("--peer-cert-file", folder.identity()),
        ("--peer-key-file", folder.identity()),
    ] {
        arguments.extend([flag.into(), path.into()]);
    }
    arguments
}

async fn supervise(mut command: Command, folder: Folder, stop: CancellationToken) -> anyhow::Result<()> {
    let mut failures = 0;
    loop {
        let began = Instant::now();
        let mut child = command.spawn().context("cannot start etcd")?;
        let mut last_words = LastWords::default();
        let Some(status) = stop.run_until_cancelled(watch(&mut child, &mut last_words)).await else {
            let _ =
                child.id().and_then(|id| Pid::from_raw(id.cast_signed())).map(|pid| kill_process(pid, Signal::TERM));
            if timeout(STOP_TIMEOUT, child.wait()).await.is_err() {
                child.kill().await?;
            }
            return Ok(());
        };
        let status = status?;
        if last_words.is_removed {
            bail!(
                "this controller was removed from its cluster; to join again, delete {}, and start it with --join",
                folder.path().display()
            );
        }
        // An etcd that was killed, as for lack of memory, has not given up.
        failures = if status.code().is_some() && began.elapsed() < STEADY { failures + 1 } else { 0 };
        ensure!(failures < MOST_FAILURES, "etcd keeps ending ({status}): {}; {HOW_TO_REPLACE}", last_words.line);
        tracing::warn!("etcd has ended ({status}); starting it again");
        sleep(RESTART_AFTER).await;
    }
}

#[derive(Default)]
struct LastWords {
    line: String,
    is_removed: bool,
}

/// Passes etcd's warnings on to the controller's log, until etcd ends.
async fn watch(child: &mut Child, last_words: &mut LastWords) -> std::io::Result<ExitStatus> {
    /// etcd repeats itself many times a second while a peer is away.
    const BETWEEN_WARNINGS: Duration = Duration::from_secs(10);
    let mut quiet_until = Instant::now();
    if let Some(log) = child.stderr.take() {
        let mut lines = BufReader::new(log).split(b'\n');
        while let Some(line) = lines.next_segment().await? {
            let entry: Value = serde_json::from_slice(&line).unwrap_or_default();
            let text = match entry["msg"].as_str() {
                Some(message) => format!("{message} {}", entry["error"].as_str().unwrap_or_default()),
                // After a panic come many lines of its stack, and the first says most.
                None if last_words.line.is_empty() || line.starts_with(b"panic") => {
                    String::from_utf8_lossy(&line).into_owned()
                }
                None => continue,
            };
            // That is about etcd's passwords, which Berth does not use.
            if text.starts_with("simple token is not cryptographically signed") {
                continue;
            }
            // etcd has no exit code for this.
            last_words.is_removed |= text.contains("permanently removed from the cluster");
            last_words.line = text.trim().replace(char::is_control, " ");
            if entry["level"] != "warn" || Instant::now() >= quiet_until {
                quiet_until = Instant::now() + BETWEEN_WARNINGS;
                tracing::warn!("etcd says: {}", last_words.line);
            }
        }
    }
    child.wait().await
}
