//! The machine that an agent runs on. Its tasks outlive the agent, and a power cut can cut its journal short.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::ailments::Ailments;
use super::faults::Fault;
use super::fencing::Hardware;
use super::manifests::DETACH_AFTER;
use super::mounts::{Mount, MountState};
use super::process::{Life, Process};
use super::world::{Check, Milestone, World};
use crate::agent::{Host, MountCheck, Resolver};
use crate::api::{Assignment, Name, Sensitive, WORK_VARIABLE, Work};
use crate::workload::{self, Drivers, Error, Exit, Launch, PullProgress, Runtime, State, TaskId};

/// A detach that a node's silence allowed may land this long after the node is back, which is the call's landing
/// window.
const DETACH_OUTLASTS_SILENCE: Duration = Duration::from_secs(15);

pub struct Machine {
    /// The name under which its agent joins.
    pub node: Name,
    /// Where its data folder is, which tells the original folder from a copy.
    pub place: Name,
    /// Present while the machine is on, and cancelled when it is turned off.
    pub power: Option<CancellationToken>,
    pub boots: u32,
    pub booted: Instant,
    /// How many machines have had this name before.
    pub predecessors: u32,
    pub agent: Life,
    /// Cancelling it stops the agent in good order.
    pub agent_told_to_leave: CancellationToken,
    /// If set, the machine's orders get a field that its agent does not know.
    pub agent_is_outdated: bool,
    pub cut_off_until: Instant,
    pub ailments: Ailments,
    pub hardware: Hardware,
    pub tasks: BTreeMap<TaskId, Task>,
    pub task_started: Arc<Notify>,
    pub mounts: BTreeMap<PathBuf, Mount>,
    pub journal: Vec<u8>,
    offline_kit: Vec<u8>,
    /// How many bytes of the journal are sure to survive a power cut.
    synced: usize,
    heard: Instant,
    may_be_detached_until: Instant,
}

#[derive(Clone)]
pub struct Task {
    pub state: State,
    pub ended: CancellationToken,
    pub job: Name,
    pub allocation: Name,
    pub version: String,
    /// Each target path that the task has mounted, and whether the task writes there.
    pub mounts: Vec<(PathBuf, bool)>,
    pub plugin: Option<workload::PluginPaths>,
    /// Present for a worker.
    pub work: Option<Work>,
    /// Present if the task's record is damaged. Until this time, the runtime cannot rebuild the record of a live run.
    unreadable_until: Option<Instant>,
}

impl Task {
    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running { .. })
    }

    pub fn damage_record(&mut self, unreadable_for: Duration) {
        self.unreadable_until = Some(Instant::now() + unreadable_for);
    }
}

impl Machine {
    pub fn new(node: &str, predecessors: u32) -> Self {
        Self {
            node: node.into(),
            place: node.into(),
            power: None,
            boots: 0,
            booted: Instant::now(),
            predecessors,
            agent: Life::default(),
            agent_told_to_leave: CancellationToken::new(),
            agent_is_outdated: false,
            cut_off_until: Instant::now(),
            ailments: Ailments::default(),
            hardware: Hardware::new(),
            tasks: BTreeMap::new(),
            task_started: Arc::default(),
            mounts: BTreeMap::new(),
            journal: Vec::new(),
            offline_kit: Vec::new(),
            synced: 0,
            heard: Instant::now(),
            may_be_detached_until: Instant::now(),
        }
    }

    /// Another machine, which is off. It has this one's key, journal and task records, and none of its processes.
    pub fn with_copied_data_folder(&self) -> Self {
        let mut tasks = self.tasks.clone();
        for task in tasks.values_mut() {
            if let State::Running { since } = task.state {
                let unseen = Exit {
                    code: None,
                    signal: None,
                    out_of_memory: false,
                    cut_short: false,
                    started: since,
                    finished: since,
                };
                task.state = State::Exited(unseen);
                task.ended = CancellationToken::new();
                task.ended.cancel();
            }
        }
        Self {
            tasks,
            place: format!("a copy of {}", self.place).into(),
            journal: self.journal.clone(),
            synced: self.journal.len(),
            ..Self::new(&self.node, self.predecessors)
        }
    }

    /// The identity in its data folder.
    pub fn key(&self) -> Sensitive {
        Sensitive::new(format!("{}-{}", self.node, self.predecessors))
    }

    /// Whether it has a mount, or a task that is not a plugin.
    pub fn is_in_use(&self) -> bool {
        !self.mounts.is_empty() || self.running().any(|task| task.plugin.is_none())
    }

    /// How long it is since the leader that holds the current term last heard this machine.
    pub fn silence(&self) -> Duration {
        self.heard.elapsed()
    }

    pub fn running(&self) -> impl Iterator<Item = &Task> {
        self.tasks.values().filter(|task| task.is_running())
    }

    pub fn end_silence(&mut self) {
        if self.heard.elapsed() >= DETACH_AFTER {
            self.may_be_detached_until = Instant::now() + DETACH_OUTLASTS_SILENCE;
        }
        self.heard = Instant::now();
    }

    pub fn has_been_silent(&self) -> bool {
        self.heard.elapsed() >= DETACH_AFTER || Instant::now() < self.may_be_detached_until
    }
}

impl World {
    pub fn power_off(&mut self, node: &str) {
        let Some(power) = self.machine(node).power.take() else { return };
        power.cancel();
        self.note(node, "is off");
        for id in self.machine(node).tasks.keys().cloned().collect::<Vec<_>>() {
            self.end_task(node, &id, None);
        }
        let machine = self.machines.get_mut(node).unwrap();
        machine.mounts.clear();
        machine.hardware.lose_power();
        machine.synced = self.dice.usize(machine.synced..=machine.journal.len());
        machine.journal.truncate(machine.synced);
    }

    /// Ends a running task. A `code` of `None` means that nothing observed its exit, as in a power cut.
    pub fn end_task(&mut self, node: &str, id: &TaskId, code: Option<i32>) {
        let finished = self.task_time(node);
        let Some(task) = self.machine(node).tasks.get_mut(id) else { return };
        let State::Running { since } = task.state else { return };
        task.state = State::Exited(Exit {
            code,
            signal: None,
            out_of_memory: false,
            cut_short: false,
            started: since,
            finished,
        });
        task.ended.cancel();
        let allocation = task.allocation.clone();
        let last_writes = if task.work.is_none() { task.mounts.clone() } else { Vec::new() };
        self.write_through(node, &last_writes);
        self.note(node, format_args!("task {allocation} exits with {code:?}"));
    }

    fn task_time(&self, node: &str) -> jiff::Timestamp {
        jiff::Timestamp::from_millisecond(self.time_on(node).millis()).unwrap()
    }

    /// Checks that the task is not running already. A plugin is checked only against its own machine, because a machine
    /// that boots starts its plugins before it hears from the leader, and so does an exact image of it.
    fn check_runs_once(&mut self, node: &Name, launch: &Launch) {
        let mut rivals = self.machines.iter().filter(|(name, _)| *name == node || launch.plugin.is_none());
        let rival = rivals.find(|(_, machine)| machine.tasks.get(&launch.id).is_some_and(Task::is_running));
        if let Some((other, _)) = rival {
            let what = format!("{} starts on {node} while it runs on {other}", launch.env["BERTH_ALLOC"]);
            self.violate(Check::RunsOnce, what);
        }
    }

    fn start_task(&mut self, node: &Name, launch: &Launch) -> jiff::Timestamp {
        let since = self.task_time(node);
        let env = &launch.env;
        self.check_runs_once(node, launch);
        let work: Option<Work> = env.get(WORK_VARIABLE).map(|work| serde_json::from_str(work).unwrap());
        let only_reads =
            work.as_ref().is_some_and(|it| matches!(it.assignment, Assignment::Send { .. } | Assignment::BackUp(_)));
        let task = Task {
            state: State::Running { since },
            ended: CancellationToken::new(),
            job: env["BERTH_JOB"].as_str().into(),
            allocation: env["BERTH_ALLOC"].as_str().into(),
            version: env.get("VERSION").cloned().unwrap_or_default(),
            mounts: launch.mounts.iter().map(|mount| (mount.source.clone(), !mount.read_only && !only_reads)).collect(),
            work,
            plugin: launch.plugin.clone(),
            unreadable_until: None,
        };
        self.note(node, format_args!("task {} starts", task.allocation));
        if task.work.is_none() {
            self.write_through(node, &task.mounts);
        }
        let machine = self.machine(node);
        machine.tasks.insert(launch.id.clone(), task);
        machine.task_started.notify_waiters();
        let serves_node = |task: &&Task| task.plugin.as_ref().is_some_and(|paths| paths.staging_tree.is_some());
        if machine.running().filter(serves_node).count() > 1 {
            self.violate(Check::OneNodePlugin, format_args!("two node plugins run on {node}"));
        }
        launch.mounts.iter().for_each(|mount| self.check_users(node, &mount.source));
        since
    }
}

impl Process {
    fn state(&self, id: &TaskId) -> (State, Option<CancellationToken>) {
        let mut world = self.world.lock();
        let task = world.machine(&self.name).tasks.get(id);
        task.map_or((State::Absent, None), |task| (task.state, Some(task.ended.clone())))
    }

    /// The state that the runtime reads from the task's record. If the record of an ended run is damaged, how the run
    /// ended is lost and the task reads as absent.
    fn read_record(&self, id: &TaskId) -> workload::Result<State> {
        let mut world = self.world.lock();
        let tasks = &mut world.machine(&self.name).tasks;
        let Some(task) = tasks.get_mut(id) else { return Ok(State::Absent) };
        let Some(unreadable_until) = task.unreadable_until else { return Ok(task.state) };
        if !task.is_running() {
            tasks.remove(id);
            return Ok(State::Absent);
        }
        if Instant::now() >= unreadable_until {
            task.unreadable_until = None;
            return Ok(task.state);
        }
        world.count(&self.name, Milestone::UnreadableRecordMet);
        Err(Error::Unreadable("the task's record is damaged".into()))
    }

    /// Ends the task after `delay`, even if the agent crashes meanwhile.
    fn end_task_in(&self, id: &TaskId, delay: Duration) {
        let (Self { world, name, .. }, id, (_, ended)) = (self.clone(), id.clone(), self.state(id));
        tokio::spawn(async move {
            ended?.run_until_cancelled(sleep(delay)).await?;
            world.lock().end_task(&name, &id, Some(0));
            Some(())
        });
    }

    fn engine(&self) -> workload::Result<()> {
        let fails = self.world.lock().strikes(Fault::EngineFails, &self.name);
        if fails { Err(Error::Engine("the engine does not answer".into())) } else { Ok(()) }
    }

    async fn write_journal(&self, write: impl FnOnce(&mut Machine)) -> io::Result<()> {
        self.wait().await;
        self.use_disk().await?;
        if self.world.lock().strikes(Fault::JournalFails, &self.name) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        write(self.world.lock().machine(&self.name));
        self.step().await;
        Ok(())
    }
}

fn no_streams<T>() -> workload::Result<T> {
    Err(Error::Failed("simulated tasks have no streams or ports".into()))
}

#[async_trait]
impl Runtime for Process {
    async fn drivers(&self) -> Drivers {
        Drivers { container_engine: Some("simulated".into()), root: true, ..Drivers::default() }
    }

    async fn prepare(&self, _: &Launch, _: &(dyn Fn(PullProgress) + Send + Sync)) -> workload::Result<()> {
        let pull = self.world.lock().millis(0..=200);
        sleep(pull).await;
        self.engine()
    }

    async fn start(&self, launch: &Launch) -> workload::Result<jiff::Timestamp> {
        self.wait().await;
        self.engine()?;
        if let State::Running { since } = self.read_record(&launch.id)? {
            return Ok(since);
        }
        let since = self.world.lock().start_task(&self.name, launch);
        super::workers::spawn(&self.world, &self.name, &launch.id);
        if let Some(seconds) = launch.env.get("RUNS_FOR") {
            self.end_task_in(&launch.id, Duration::from_secs(seconds.parse().unwrap()));
        }
        self.wait().await;
        self.engine().map(|()| since)
    }

    async fn inspect(&self, id: &TaskId) -> workload::Result<State> {
        self.wait().await;
        self.engine()?;
        self.read_record(id)
    }

    async fn wait(&self, id: &TaskId) -> workload::Result<State> {
        if let (_, Some(ended)) = self.state(id) {
            ended.cancelled().await;
        }
        self.inspect(id).await
    }

    async fn stop(&self, id: &TaskId, grace: Duration) -> workload::Result<State> {
        self.thaw().await;
        self.inspect(id).await?;
        let delay = {
            let mut world = self.world.lock();
            if world.strikes(Fault::TaskIgnoresStop, &self.name) { grace } else { world.millis(0..=300) }
        };
        self.end_task_in(id, delay);
        Runtime::wait(self, id).await
    }

    async fn remove(&self, id: &TaskId) -> workload::Result<()> {
        if let State::Running { .. } = self.inspect(id).await? {
            return Err(Error::Failed("the task is running".into()));
        }
        self.world.lock().machine(&self.name).tasks.remove(id);
        self.step().await;
        Ok(())
    }

    async fn list(&self) -> workload::Result<Vec<TaskId>> {
        Ok(self.world.lock().machine(&self.name).tasks.keys().cloned().collect())
    }

    async fn logs(&self, _: &TaskId, _: workload::LogOptions) -> workload::Result<workload::LogStream> {
        no_streams()
    }

    async fn exec(&self, _: &TaskId, _: workload::ExecRequest) -> workload::Result<workload::Exec> {
        no_streams()
    }

    async fn check_address(&self, _: &TaskId, _: u16) -> workload::Result<SocketAddr> {
        no_streams()
    }

    async fn container_gateway(&self) -> workload::Result<Option<IpAddr>> {
        Ok(None)
    }
}

#[async_trait]
impl Host for Process {
    fn boot_id(&self) -> String {
        let mut world = self.world.lock();
        let machine = world.machine(&self.name);
        format!("{}-{}-{}", self.name, machine.predecessors, machine.boots)
    }

    fn uptime(&self) -> Option<Duration> {
        Some(self.world.lock().machine(&self.name).booted.elapsed())
    }

    async fn read_journal(&self) -> io::Result<Vec<u8>> {
        Ok(self.world.lock().machine(&self.name).journal.clone())
    }

    async fn append_journal(&self, bytes: Vec<u8>, sync: bool) -> io::Result<()> {
        let append = |machine: &mut Machine| {
            machine.journal.extend_from_slice(&bytes);
            if sync {
                machine.synced = machine.journal.len();
            }
        };
        self.write_journal(append).await
    }

    async fn replace_journal(&self, bytes: Vec<u8>) -> io::Result<()> {
        self.write_journal(|machine| {
            machine.synced = bytes.len();
            machine.journal = bytes;
        })
        .await
    }

    async fn read_offline_kit(&self) -> io::Result<Vec<u8>> {
        Ok(self.world.lock().machine(&self.name).offline_kit.clone())
    }

    async fn replace_offline_kit(&self, bytes: Vec<u8>) -> io::Result<()> {
        self.write_journal(|machine| machine.offline_kit = bytes).await
    }

    async fn make_folder(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    async fn remove(&self, path: &Path) -> io::Result<()> {
        if self.is_mounted(path).await { Err(io::ErrorKind::ResourceBusy.into()) } else { Ok(()) }
    }

    async fn is_mounted(&self, path: &Path) -> bool {
        self.world.lock().machine(&self.name).mounts.contains_key(path)
    }

    async fn examine(&self, path: &Path) -> MountCheck {
        loop {
            let found = self.world.lock().machine(&self.name).mounts.get(path).map(|it| (it.state, it.read_only));
            match found {
                None => return MountCheck::Gone,
                Some((MountState::Dead, _)) => return MountCheck::Dead("its server has gone".into()),
                Some((MountState::Hung, _)) => sleep(Duration::from_secs(1)).await,
                Some((MountState::ReadOnly, _) | (_, true)) => return MountCheck::ReadOnly,
                Some((MountState::Sound, false)) => return MountCheck::Writable,
            }
        }
    }

    async fn try_disk(&self) -> io::Result<()> {
        self.use_disk().await
    }

    async fn set_owner(&self, _: &Path, _: u32, _: Option<u32>) -> io::Result<()> {
        Ok(())
    }

    async fn check(&self, _: SocketAddr, _: Option<&str>) -> Result<(), String> {
        Ok(())
    }

    async fn serve_names(&self, _: Resolver) {}

    async fn container_dns(&self, _: &str, _: bool) -> crate::workload::Dns {
        Default::default()
    }
}
