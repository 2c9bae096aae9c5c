//! What a trial asks of either system, and what both are run with.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use crate::cloud::Cloud;

pub const NODES: [&str; 3] = ["n1", "n2", "n3"];
pub const PLUGIN: &str = "disks";
/// The plugin's instances keep their sockets closed until this is opened.
pub const GATE: &str = "start";
/// Nomad limits every task's memory, so Berth's container gets the same limit.
pub const TASK_MEMORY_MIB: u32 = 128;

/// The limit of a wait for something that takes seconds.
pub const SOON: Duration = Duration::from_secs(60);
/// A wait pauses for a tenth of its age, within these bounds, so that it is prompt and yet takes little CPU.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(25);

/// Notes its start on its volume, and idles. As the first process of a container it would ignore an untrapped SIGTERM.
const TASK: &str = r#"echo "$BERTH_NODE $EPOCHREALTIME" >> "$1/starts"; trap 'kill $!' TERM; "$0" sleep 86400 & wait"#;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum System {
    Berth,
    Nomad,
}

#[derive(Clone, Copy)]
pub enum Role {
    Controller,
    Node,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Controller => "controller",
            Self::Node => "node",
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Placement {
    OneNode,
    EveryNode,
}

/// One server and an agent for each of [`NODES`]. Only `start` waits for more than the server's answer.
pub trait Cluster: Sized {
    async fn start(site: &Site) -> anyhow::Result<Self>;
    async fn run_plugin(&self, role: Role, placement: Placement) -> anyhow::Result<()>;
    /// Of both roles together, as the server reports it.
    async fn healthy_instances(&self) -> anyhow::Result<u64>;
    /// Registers the disk of this name, for one writer.
    async fn add_volume(&self, name: &str) -> anyhow::Result<()>;
    /// Its one task mounts the volume of the same name.
    async fn run_job(&self, name: &str) -> anyhow::Result<()>;
    async fn remove_job(&self, name: &str) -> anyhow::Result<()>;
    async fn drain(&self, node: &str) -> anyhow::Result<()>;
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Container {
    /// The engine's socket, as a URL.
    pub engine: String,
    pub image: String,
}

/// The folder and the programs of one cluster.
#[derive(Clone, Serialize, Deserialize)]
pub struct Site {
    /// Its name is short, since Nomad puts sockets deep inside it.
    pub folder: PathBuf,
    /// `berth` or `nomad`.
    pub program: PathBuf,
    pub plugin: PathBuf,
    pub busybox: PathBuf,
    /// Without it, tasks are processes.
    pub container: Option<Container>,
}

impl Site {
    pub fn cloud(&self) -> Cloud {
        Cloud::open(&self.folder.join("cloud"))
    }

    /// A cluster that runs no container is kept away from the machine's engine.
    pub fn engine(&self) -> String {
        let nowhere = || format!("unix://{}/no-engine", self.folder.display());
        self.container.as_ref().map_or_else(nowhere, |container| container.engine.clone())
    }

    pub fn plugin_command(&self, role: Role) -> Vec<String> {
        let (plugin, cloud) = (self.plugin.display().to_string(), self.cloud().dir().display().to_string());
        [&plugin, "--cloud", &cloud, "--role", role.name(), "--gate", GATE].map(String::from).into()
    }

    /// Starts the program in the folder, to run until the sandbox ends. Whatever it starts inherits its UTS namespace,
    /// which is how [`Self::power_off`] tells one node's processes from another's.
    pub fn start(&self, name: &str, arguments: &str) -> anyhow::Result<()> {
        let log = File::create(self.folder.join(format!("{name}.log")))?;
        let mut command = Command::new("unshare");
        command.arg("--uts").arg(&self.program).args(arguments.split(' '));
        command.current_dir(&self.folder).env("DOCKER_HOST", self.engine());
        let child = command.stdout(log.try_clone()?).stderr(log).spawn()?;
        Ok(fs::write(self.pid_file(name), child.id().to_string())?)
    }

    fn pid_file(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}.pid"))
    }

    /// Kills the node's agent, plugins and tasks.
    pub fn power_off(&self, node: &str) -> anyhow::Result<()> {
        let namespace_of = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/uts"));
        let namespace = namespace_of(&fs::read_to_string(self.pid_file(node))?).context("the agent has exited")?;
        let is_on_node = |pid: &Pid| namespace_of(&pid.to_string()).is_ok_and(|its| its == namespace);
        let victims: Vec<_> = processes()?.filter(is_on_node).collect();
        self.cloud().declare_dead(node);
        // All are stopped first, so that none can report the death of another.
        for signal in [Signal::STOP, Signal::KILL] {
            for &pid in &victims {
                let _ = kill_process(pid, signal);
            }
        }
        Ok(())
    }

    /// The proportional set size, in MiB, of all the processes that run the system's own program.
    pub fn memory(&self) -> anyhow::Result<f64> {
        let kib_of = |pid: Pid| {
            fs::read_link(format!("/proc/{pid}/exe")).ok().filter(|program| *program == self.program)?;
            let sizes = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
            sizes.lines().find_map(|line| line.strip_prefix("Pss:")?.split_whitespace().next()?.parse::<f64>().ok())
        };
        let sizes: Vec<_> = processes()?.filter_map(kib_of).collect();
        anyhow::ensure!(sizes.len() > NODES.len(), "only {} processes run {}", sizes.len(), self.program.display());
        Ok(sizes.iter().sum::<f64>() / 1024.0)
    }
}

/// Both paths are as the task sees them.
pub fn task_command(busybox: &Path, volume: &str) -> Vec<String> {
    let busybox = busybox.display().to_string();
    [&busybox, "sh", "-c", TASK, &busybox, volume].map(String::from).into()
}

/// Those of the sandbox, which has its own `/proc`.
fn processes() -> anyhow::Result<impl Iterator<Item = Pid>> {
    Ok(fs::read_dir("/proc")?.flatten().filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)))
}

/// Waits until `look` finds something. Its errors count as "not yet", and the last is reported at the limit.
pub async fn until<T>(
    what: &str,
    limit: Duration,
    mut look: impl AsyncFnMut() -> anyhow::Result<Option<T>>,
) -> anyhow::Result<T> {
    let began = Instant::now();
    loop {
        let cause = match look().await {
            Ok(Some(found)) => return Ok(found),
            Ok(None) => String::new(),
            Err(error) => format!(": {error:#}"),
        };
        ensure!(began.elapsed() < limit, "gave up after {limit:?} of waiting until {what}{cause}");
        tokio::time::sleep((began.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
    }
}
