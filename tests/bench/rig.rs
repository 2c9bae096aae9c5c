//! The processes under test: a real controller and, if asked for, a real etcd, both on loopback.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::Context;
use berth::api::Kind;
use berth::client::{Client, Config, Query};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde_json::Value;
use tokio::time::sleep;

/// Ends with the benchmark, however that ends.
pub struct Process(Child);

impl Process {
    pub fn start(command: &mut Command, log: &Path) -> anyhow::Result<Self> {
        let log = std::fs::File::options().create(true).append(true).open(log)?;
        // SAFETY: one system call, which takes no lock and allocates nothing.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let child = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn();
        Ok(Self(child.with_context(|| format!("cannot start {:?}", command.get_program()))?))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A folder under `TMPDIR`, which should be on the kind of disk that is to be measured.
pub struct Scratch(PathBuf);

impl Scratch {
    pub fn new() -> anyhow::Result<Self> {
        let path = std::env::temp_dir().join(format!("berth-bench-{}", std::time::UNIX_EPOCH.elapsed()?.as_nanos()));
        std::fs::create_dir(&path).with_context(|| format!("cannot make {}", path.display()))?;
        Ok(Self(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

pub struct Etcd {
    pub url: String,
    _process: Process,
}

fn free_address() -> anyhow::Result<String> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string())
}

impl Etcd {
    pub fn start(folder: &Path) -> anyhow::Result<Self> {
        let (url, peer) = (format!("http://{}", free_address()?), format!("http://{}", free_address()?));
        let mut command = Command::new("etcd");
        command.arg("--data-dir").arg(folder.join("etcd"));
        command.args(["--listen-client-urls", &url, "--advertise-client-urls", &url, "--listen-peer-urls", &peer]);
        Ok(Self { _process: Process::start(&mut command, &folder.join("etcd.log"))?, url })
    }
}

/// For the controller's environment.
type Variables = &'static [(&'static str, &'static str)];

pub struct Rig {
    pub server: String,
    berth: PathBuf,
    variables: Variables,
    controller: Option<Process>,
    etcd: Option<Etcd>,
    pub folder: Scratch,
}

impl Rig {
    pub async fn start(berth: &Path, on_etcd: bool) -> anyhow::Result<(Self, Client)> {
        Self::start_with(berth, on_etcd, &[]).await
    }

    pub async fn start_with(berth: &Path, on_etcd: bool, variables: Variables) -> anyhow::Result<(Self, Client)> {
        let folder = Scratch::new()?;
        let etcd = on_etcd.then(|| Etcd::start(folder.path())).transpose()?;
        let mut rig =
            Self { server: free_address()?, berth: berth.to_owned(), variables, controller: None, etcd, folder };
        rig.restart()?;
        let kubeconfig = rig.data().join("kubeconfig");
        while !kubeconfig.exists() || tokio::net::TcpStream::connect(&rig.server).await.is_err() {
            sleep(Duration::from_millis(10)).await;
        }
        let client = Client::new(&Config::load(&kubeconfig)?)?;
        Ok((rig, client))
    }

    pub fn data(&self) -> PathBuf {
        self.folder.path().join("controller")
    }

    /// Kills the controller, if one runs, and starts another on its data.
    pub fn restart(&mut self) -> anyhow::Result<()> {
        self.controller = None;
        let mut command = Command::new(&self.berth);
        command.args(["controller", "--listen", &self.server, "--data-dir"]).arg(self.data());
        command.envs(self.variables.iter().copied());
        command.args(self.etcd.iter().flat_map(|etcd| ["--etcd", &etcd.url]));
        self.controller = Some(Process::start(&mut command, &self.folder.path().join("controller.log"))?);
        Ok(())
    }

    fn proc(&self, file: &str) -> anyhow::Result<String> {
        let pid = self.controller.as_ref().context("no controller runs")?.0.id();
        Ok(std::fs::read_to_string(format!("/proc/{pid}/{file}"))?)
    }

    /// The controller's peak resident memory so far, in MiB.
    pub fn peak_memory(&self) -> anyhow::Result<f64> {
        let status = self.proc("status")?;
        let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
        Ok(kib.context("the controller has exited")?.parse::<f64>()? / 1024.0)
    }

    /// The controller's user and system time so far, in seconds.
    pub fn cpu_time(&self) -> anyhow::Result<f64> {
        let stat = self.proc("stat")?;
        let after_name = stat.rsplit_once(')').context("an unreadable stat")?.1;
        let ticks = after_name.split_whitespace().skip(11).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()?;
        Ok(ticks / rustix::param::clock_ticks_per_second() as f64)
    }

    /// The end of the controller's log, for a run that has failed.
    pub fn log(&self) -> String {
        let log = std::fs::read_to_string(self.folder.path().join("controller.log")).unwrap_or_default();
        log.lines().rev().take(20).collect::<Vec<_>>().into_iter().rev().collect::<Vec<_>>().join("\n")
    }
}

/// Rises by one with each transaction.
pub async fn revision(client: &Client) -> anyhow::Result<u64> {
    let list: Value = client.json(Query::all(Kind::Plugin).call()).await?;
    Ok(list["metadata"]["resourceVersion"].as_str().context("a list without a version")?.parse()?)
}

/// Returns once the store has been still for a second.
pub async fn settle(client: &Client) -> anyhow::Result<()> {
    let mut last = revision(client).await?;
    loop {
        sleep(Duration::from_secs(1)).await;
        let now = revision(client).await?;
        if std::mem::replace(&mut last, now) == now {
            return Ok(());
        }
    }
}
