//! The measurements, written once for both systems. Each time ends at a moment that the driver or the task noted.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tonic::Code;

use crate::cloud::{Call, Cloud, Effect, Fault, Rpc};
use crate::cluster::{Cluster, GATE, NODES, Placement, Role, SOON, Site, until};

const ROUNDS: usize = 9;
const BURST: usize = 100;
const ATTACH_TIME: Duration = Duration::from_millis(200);
/// How long the plugin's instances take to open their sockets, as a real driver's do.
const PLUGIN_START: Duration = Duration::from_secs(1);
/// Lets the work that follows one measurement end before the next begins.
const REST: Duration = Duration::from_millis(500);
/// Nomad does not move a task until it has been healthy for 10 s.
const UNTIL_MOVABLE: Duration = Duration::from_secs(12);
/// The limit of a wait for something that can take minutes.
const EVENTUALLY: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Trial {
    /// A plugin's first mount, and the memory of an idle cluster
    Plugin,
    /// Submitting and removing one job whose task is a process
    Job,
    /// Submitting one job whose task is a container. It needs Docker
    Container,
    /// Draining a task's node
    Drain,
    /// Powering a task's node off. It takes minutes
    PowerOff,
    /// Submitting and removing 100 jobs, and the memory that they take
    Burst,
}

#[derive(Serialize, Deserialize)]
pub struct Figure {
    pub what: String,
    pub amount: Amount,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Amount {
    Time(Duration),
    Mebibytes(f64),
}

fn time(what: &str, time: Duration) -> Figure {
    Figure { what: format!("Time {what}"), amount: Amount::Time(time) }
}

/// One start of a task, as the task noted it.
struct Start {
    node: String,
    at: SystemTime,
}

/// The times of one job, from its submission or its removal.
struct Round {
    mounted: Duration,
    running: Duration,
    detached: Duration,
}

struct Bench<'a, C> {
    site: &'a Site,
    cloud: Cloud,
    cluster: C,
}

pub async fn run<C: Cluster>(trial: Trial, site: &Site) -> anyhow::Result<Vec<Figure>> {
    let bench = Bench { site, cloud: site.cloud(), cluster: C::start(site).await? };
    match trial {
        Trial::Plugin => bench.plugin().await,
        Trial::Job => bench.job().await,
        Trial::Container => bench.container().await,
        Trial::Drain => bench.drain().await,
        Trial::PowerOff => bench.power_off().await,
        Trial::Burst => bench.burst().await,
    }
}

/// The trials.
impl<C: Cluster> Bench<'_, C> {
    async fn plugin(&self) -> anyhow::Result<Vec<Figure>> {
        let instances = self.start_plugin(Placement::OneNode).await?;
        self.add_disk("first")?;
        sleep(PLUGIN_START).await;
        self.cloud.open_gate(GATE);
        // Given a job any sooner, Nomad may skip the attach, and try again only 30 s later.
        self.healthy(instances).await?;
        self.cluster.add_volume("first").await?;
        self.cluster.run_job("first").await?;
        self.started("first", None, SOON).await?;
        let usable = self.last_call(Rpc::NodePublishVolume)?.duration_since(self.first_socket()?)?;

        self.cluster.remove_job("first").await?;
        self.all_detached(SOON).await?;
        sleep(REST).await;
        Ok(vec![
            time("from a driver opening its socket until it has mounted a first volume", usable),
            self.memory(&format!("{} nodes and {instances} plugin instances", NODES.len()))?,
        ])
    }

    async fn job(&self) -> anyhow::Result<Vec<Figure>> {
        let rounds = self.rounds().await?;
        Ok(vec![
            time("from submitting a job until its volume is mounted", median(&rounds, |round| round.mounted)),
            time("from submitting a job until its process runs", median(&rounds, |round| round.running)),
            time("from removing a job until its volume is detached", median(&rounds, |round| round.detached)),
        ])
    }

    async fn container(&self) -> anyhow::Result<Vec<Figure>> {
        let rounds = self.rounds().await?;
        Ok(vec![time("from submitting a job until its container runs", median(&rounds, |round| round.running))])
    }

    async fn drain(&self) -> anyhow::Result<Vec<Figure>> {
        let node = self.movable_job("app").await?;
        let began = SystemTime::now();
        self.cluster.drain(&node).await?;
        let moved = self.started("app", Some(&node), EVENTUALLY).await?.at.duration_since(began)?;
        Ok(vec![time("from draining a node until its task runs on another", moved)])
    }

    async fn power_off(&self) -> anyhow::Result<Vec<Figure>> {
        let node = self.movable_job("app").await?;
        let began = SystemTime::now();
        self.site.power_off(&node)?;
        let moved = self.started("app", Some(&node), EVENTUALLY).await?.at.duration_since(began)?;
        Ok(vec![time("from powering a node off until its task runs on another", moved)])
    }

    async fn burst(&self) -> anyhow::Result<Vec<Figure>> {
        self.deploy_plugin(Placement::OneNode).await?;
        let names: Vec<_> = (0..BURST).map(|number| format!("app-{number}")).collect();
        for name in &names {
            self.add_volume(name).await?;
        }
        for rpc in [Rpc::ControllerPublishVolume, Rpc::ControllerUnpublishVolume] {
            self.cloud.inject(Fault::new(rpc, Effect::Delay(ATTACH_TIME)));
        }
        sleep(REST).await;

        let began = SystemTime::now();
        for name in &names {
            self.cluster.run_job(name).await?;
        }
        let mut running = Duration::ZERO;
        for name in &names {
            running = running.max(self.started(name, None, EVENTUALLY).await?.at.duration_since(began)?);
        }
        sleep(REST).await;
        let memory = self.memory(&format!("{BURST} tasks"))?;

        let began = SystemTime::now();
        for name in &names {
            self.cluster.remove_job(name).await?;
        }
        let detached = self.all_detached(EVENTUALLY).await?.duration_since(began)?;
        let attach = ATTACH_TIME.as_millis();
        Ok(vec![
            time(&format!("until {BURST} jobs with volumes are running, when an attach takes {attach} ms"), running),
            time(&format!("to detach {BURST} volumes"), detached),
            memory,
        ])
    }
}

/// Their steps.
impl<C: Cluster> Bench<'_, C> {
    /// Returns how many instances there are, once all of them wait at the gate.
    async fn start_plugin(&self, controllers: Placement) -> anyhow::Result<usize> {
        self.cluster.run_plugin(Role::Controller, controllers).await?;
        self.cluster.run_plugin(Role::Node, Placement::EveryNode).await?;
        let count = NODES.len() + if controllers == Placement::EveryNode { NODES.len() } else { 1 };
        until("the plugin runs", SOON, async || Ok((self.cloud.instances().len() == count).then_some(count))).await
    }

    async fn healthy(&self, instances: usize) -> anyhow::Result<()> {
        let is_healthy = async || Ok((self.cluster.healthy_instances().await? == instances as u64).then_some(()));
        until("the plugin is healthy", SOON, is_healthy).await
    }

    async fn deploy_plugin(&self, controllers: Placement) -> anyhow::Result<()> {
        self.cloud.open_gate(GATE);
        self.healthy(self.start_plugin(controllers).await?).await
    }

    fn add_disk(&self, name: &str) -> anyhow::Result<()> {
        self.cloud.add_disk(name, 1 << 30);
        // Nomad's tasks run as nobody.
        Ok(fs::set_permissions(self.cloud.data(name), Permissions::from_mode(0o777))?)
    }

    async fn add_volume(&self, name: &str) -> anyhow::Result<()> {
        self.add_disk(name)?;
        self.cluster.add_volume(name).await
    }

    async fn rounds(&self) -> anyhow::Result<Vec<Round>> {
        self.deploy_plugin(Placement::OneNode).await?;
        let mut rounds = Vec::new();
        for name in (0..ROUNDS).map(|number| format!("app-{number}")) {
            self.add_volume(&name).await?;
            sleep(REST).await;
            let submitted = SystemTime::now();
            self.cluster.run_job(&name).await?;
            let running = self.started(&name, None, SOON).await?.at.duration_since(submitted)?;
            let mounted = self.last_call(Rpc::NodePublishVolume)?.duration_since(submitted)?;
            sleep(REST).await;
            let removed = SystemTime::now();
            self.cluster.remove_job(&name).await?;
            let detached = self.all_detached(SOON).await?.duration_since(removed)?;
            rounds.push(Round { mounted, running, detached });
        }
        Ok(rounds)
    }

    /// Returns the job's node. The plugin has a controller on every node, so that losing that one leaves some.
    async fn movable_job(&self, name: &str) -> anyhow::Result<String> {
        self.deploy_plugin(Placement::EveryNode).await?;
        self.add_volume(name).await?;
        self.cluster.run_job(name).await?;
        let start = self.started(name, None, SOON).await?;
        sleep(UNTIL_MOVABLE).await;
        Ok(start.node)
    }
}

/// What the driver and the tasks saw.
impl<C> Bench<'_, C> {
    async fn started(&self, job: &str, not_on: Option<&str>, limit: Duration) -> anyhow::Result<Start> {
        let parse = |line: &str| {
            let (node, seconds) = line.split_once(' ')?;
            Some(Start { node: node.into(), at: UNIX_EPOCH + Duration::from_secs_f64(seconds.parse().ok()?) })
        };
        let find = async || {
            let starts = fs::read_to_string(self.cloud.data(job).join("starts")).unwrap_or_default();
            Ok(starts.lines().filter_map(parse).find(|start| Some(&*start.node) != not_on))
        };
        until(&format!("{job} runs"), limit, find).await
    }

    /// Returns when the last disk was detached. A call that is repeated afterwards does not count.
    async fn all_detached(&self, limit: Duration) -> anyhow::Result<SystemTime> {
        let disks = self.cloud.disks();
        for disk in &disks {
            let is_free = async || Ok(self.cloud.disk(&disk.id).filter(|disk| disk.attached.is_empty()));
            until(&format!("{} is detached", disk.id), limit, is_free).await?;
        }
        // A call is logged just after it has changed its disk.
        let find = async || {
            let calls = self.cloud.calls_of(Rpc::ControllerUnpublishVolume);
            let end_for = |id: &str| calls.iter().filter(|call| call.volume == id).find_map(succeeded_at);
            Ok(disks.iter().map(|disk| end_for(&disk.id)).collect::<Option<Vec<_>>>())
        };
        until("the detaches are logged", SOON, find).await?.into_iter().max().context("there is no disk")
    }

    fn last_call(&self, rpc: Rpc) -> anyhow::Result<SystemTime> {
        self.cloud.calls_of(rpc).iter().filter_map(succeeded_at).max().with_context(|| format!("no {rpc:?} succeeded"))
    }

    fn first_socket(&self) -> anyhow::Result<SystemTime> {
        let log = fs::read_to_string(self.cloud.dir().join("sockets"))?;
        log.lines().filter_map(|line| serde_json::from_str(line).ok()).min().context("no socket was opened")
    }

    fn memory(&self, with: &str) -> anyhow::Result<Figure> {
        Ok(Figure { what: format!("Memory with {with}"), amount: Amount::Mebibytes(self.site.memory()?) })
    }
}

fn succeeded_at(call: &Call) -> Option<SystemTime> {
    call.ended.filter(|_| call.code() == Some(Code::Ok)).map(|(at, _)| at)
}

fn median(rounds: &[Round], time: fn(&Round) -> Duration) -> Duration {
    let mut times: Vec<_> = rounds.iter().map(time).collect();
    times.sort();
    times[times.len() / 2]
}
