//! Starts the real roles in a world, restarts them when they crash, and carries users' requests to them.

use std::cell::RefCell;
use std::net::Ipv4Addr;
use std::sync::{Arc, Once};
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::ledger;
use super::manifests::target;
use super::network::LONGEST_CALL_DELAY;
use super::process::{Life, Process};
use super::storage::Traits;
use super::store::{BY_USER, FaultyStore, Records};
use super::world::{Check, Counts, NODES, Shared, Violation, World};
use crate::api::{
    ConditionType, Epoch, EpochSpec, Key, Kind, Labels, Name, OWN_FENCE_ANNOTATION, Object, Ref, Resources, Write,
    short_digest,
};
use crate::cache::{self, Cluster};
use crate::link::Arrival;
use crate::reconcile::Step;
use crate::server::admission::{self, Half, Options, Patch, Preconditions};
use crate::store::{Store, backup};
use crate::view::View;
use crate::words::listed;
use crate::{agent, leader};

pub const CONTROLLERS: [&str; 2] = ["c0", "c1"];
pub const NODE_TIMEOUT: Duration = Duration::from_secs(10);
/// The sweep's rest is much shorter than in production, to catch a missed wake-up before another change hides it.
const SWEEP_REST: Duration = Duration::from_secs(5);
/// How long the cluster is given to reach a goal. It is far longer than every fault, deadline and back-off.
pub const PATIENCE: Duration = Duration::from_secs(20 * 60);

pub struct Controller {
    pub life: Life,
    pub cluster: Option<Arc<Cluster>>,
    /// Where agents' new links arrive. It is open while the controller believes that it leads.
    pub arrivals: Option<mpsc::Sender<Arrival>>,
    /// The last term that the controller won.
    pub term: u64,
    pub lags_until: Instant,
    /// The controller cannot reach the store until this time.
    pub cut_off_until: Instant,
    /// Its links carry nothing until this time.
    pub frozen_until: Instant,
}

pub struct Report {
    pub violation: Option<Violation>,
    pub trace: Vec<String>,
    pub counts: Counts,
}

pub enum Request {
    /// Creates the record, or replaces its spec.
    Apply(Object),
    /// Replaces the record, unless it has changed since it was read.
    Update(Object),
    Patch(Ref, Value),
    /// Does what `berth fence` does.
    Fence(Ref),
    PatchStatus(Ref, Value),
    Delete(Ref),
    /// Has the volume mounted for a command.
    Visit(Ref),
}

pub struct Site {
    pub world: Shared,
    pub traits: Traits,
    pub backup: Option<Vec<(String, Bytes)>>,
    /// Cancelling it ends the controllers of the current store, as a restore does.
    era: CancellationToken,
}

thread_local! {
    static PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Notes any panic on this thread, because tokio catches a task's panic and a role may never check for it. Each run has
/// a thread to itself, so the panic belongs to that run.
fn remember_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let next = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANIC.set(Some(panic.to_string()));
            next(panic);
        }));
    });
    PANIC.set(None);
}

/// Plays `story` on a new site, until it ends or a check fails.
pub fn simulate(dice: fastrand::Rng, traits: Traits, is_traced: bool, story: impl AsyncFnOnce(&mut Site)) -> Report {
    remember_panics();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let world = World::new(dice, traits, is_traced);
        world.lock().note("", format_args!("{traits:?}"));
        let mut site = Site { world: world.clone(), traits, backup: None, era: CancellationToken::new() };
        site.start_controllers();
        NODES.iter().for_each(|node| site.power_on(node));
        let violated = world.lock().violated.clone();
        violated.run_until_cancelled(story(&mut site)).await;

        let mut world = world.lock();
        if let Some(panic) = PANIC.take() {
            world.violation = None;
            world.violate(Check::RolesKeepRunning, panic);
        }
        // The controllers refer back to the world, and that cycle would keep it from being freed.
        world.controllers.clear();
        let violation = world.violation.clone();
        let trace = world.trace.take().unwrap_or_default();
        Report { violation, trace, counts: world.counts.clone() }
    })
}

/// Runs one process after another for as long as their `host` lasts.
fn supervise<Role>(world: &Shared, name: &str, host: CancellationToken, role: fn(Process) -> Role)
where
    Role: Future<Output = String> + Send + 'static,
{
    let world = world.clone();
    let name = Name::new(name);
    tokio::spawn(async move {
        while !host.is_cancelled() {
            let process = Process::new(&world, &name, &host);
            process.run(role(process.clone())).await;
            let downtime = world.lock().downtime();
            sleep(downtime).await;
        }
    });
}

async fn run_controller(process: Process) -> String {
    let Process { world, name, life } = &process;
    let life = life.clone();
    let now = Instant::now();
    let controller = Controller {
        life,
        cluster: None,
        arrivals: None,
        term: 0,
        lags_until: now,
        cut_off_until: now,
        frozen_until: now,
    };
    let clock = world.lock().new_clock(name);
    world.lock().controllers.insert(name.clone(), controller);
    let (cluster, following) = match Cluster::open(Arc::new(FaultyStore::new(&process)), clock).await {
        Ok(opened) => opened,
        Err(error) => return error.to_string(),
    };
    world.lock().controllers.get_mut(name).unwrap().cluster = Some(cluster.clone());
    let accept_links = || {
        let (sender, arrivals) = mpsc::channel(16);
        world.lock().controllers.get_mut(name).unwrap().arrivals = Some(sender);
        arrivals
    };
    let shared = world.clone();
    let fail = move |subject: &Ref, step: &Step| {
        shared.lock().violate(Check::NoMissedWakeUp, format_args!("nothing woke {subject} for {}", describe(step)));
    };
    let sweep = leader::SweepSettings { rest: SWEEP_REST, on_missed_wake_up: Arc::new(fail) };
    let settings = leader::Settings { advertise: name.to_string(), node_timeout: NODE_TIMEOUT, sweep };
    tokio::select! {
        biased;
        error = following => error.to_string(),
        result = leader::run(cluster, settings, accept_links, CancellationToken::new()) => format!("{result:?}"),
    }
}

fn describe(step: &Step) -> String {
    let writes = step.txn.writes.iter().map(|write| match write {
        Write::Put(object) => format!(
            "writing {} {:?}",
            object.reference(),
            object.conditions().verdict(ConditionType::Ready).map_err(|wait| wait.message)
        ),
        Write::Delete(record) => format!("removing {record}"),
    });
    let events = step.notices.iter().map(|notice| format!("the event {:?}", notice.message));
    listed(step.call.iter().map(|call| call.method().to_string()).chain(writes).chain(events))
}

async fn run_agent(process: Process) -> String {
    let clock = process.world.lock().new_clock(&process.name);
    let (name, key, place, told_to_leave) = {
        let mut world = process.world.lock();
        let machine = world.machine(&process.name);
        machine.agent = process.life.clone();
        machine.agent_told_to_leave = CancellationToken::new();
        (machine.node.clone(), machine.key(), machine.place.clone(), machine.agent_told_to_leave.clone())
    };
    let config = agent::Config {
        name,
        key,
        place,
        address: Ipv4Addr::LOCALHOST.into(),
        capacity: Resources::default(),
        labels: Labels::new(),
        layout: agent::Layout { volumes: "/volumes".into(), sockets: "/sockets".into(), shared: "/shared".into() },
    };
    let all = Arc::new(process);
    let parts = agent::Parts {
        runtime: all.clone(),
        connector: all.clone(),
        dialer: all.clone(),
        host: all.clone(),
        fencing: all.clone(),
        clock,
    };
    let shutdown = async {
        told_to_leave.cancelled().await;
        agent::Shutdown::Leave
    };
    let ended = agent::run(config, parts, shutdown).await;
    if told_to_leave.is_cancelled() {
        all.life.ended.cancel();
        all.step().await;
    }
    format!("{ended:?}")
}

pub fn power_on(shared: &Shared, node: &str) {
    let mut world = shared.lock();
    let machine = world.machine(node);
    if machine.power.is_none() {
        machine.boots += 1;
        machine.booted = Instant::now();
        supervise(shared, node, machine.power.insert(CancellationToken::new()).clone(), run_agent);
    }
}

impl Site {
    fn start_controllers(&self) {
        let memory = self.world.lock().records.memory.clone();
        tokio::spawn(ledger::follow(self.world.clone(), memory));
        CONTROLLERS.iter().for_each(|name| supervise(&self.world, name, self.era.clone(), run_controller));
    }

    pub fn power_on(&self, node: &str) {
        power_on(&self.world, node);
    }

    /// Waits until a controller is up, and returns its cluster and its [`Life`].
    async fn controller(&self) -> (Arc<Cluster>, Life) {
        loop {
            let found = {
                let mut world = self.world.lock();
                let up = world.controllers.values().filter(|controller| !controller.life.ended.is_cancelled());
                let up: Vec<_> = up.filter_map(|up| Some((up.cluster.clone()?, up.life.clone()))).collect();
                world.pick(up)
            };
            match found {
                Some(found) => return found,
                None => sleep(Duration::from_millis(100)).await,
            }
        }
    }

    /// The records as some controller has them, which may be behind.
    pub async fn read<T>(&self, read: impl FnOnce(&View, &mut World) -> T) -> T {
        let (cluster, _) = self.controller().await;
        read(&cluster.view(), &mut self.world.lock())
    }

    /// Sends a user's request to any controller, and returns whether it was acknowledged.
    pub async fn send(&self, request: &Request) -> bool {
        let ((cluster, life), options) = (self.controller().await, Options::default());
        let answer = async {
            let written = match request {
                Request::Apply(object) => {
                    self.note(format_args!("applies {} {}", object.reference(), serde_json::json!(object)["spec"]));
                    admission::edit(&cluster, &object.reference(), options, |_| Ok(object.clone())).await
                }
                Request::Update(object) => {
                    self.note(format_args!("updates {} {}", object.reference(), serde_json::json!(object)["spec"]));
                    admission::update(&cluster, object.clone(), options).await
                }
                Request::Patch(target, spec) => {
                    self.note(format_args!("patches {target} {spec}"));
                    admission::patch(&cluster, target, &Patch::Merge(serde_json::json!({"spec": spec})), options).await
                }
                Request::Fence(target) => {
                    self.note(format_args!("fences {target}"));
                    let patch = serde_json::json!({"metadata": {"annotations": {OWN_FENCE_ANNOTATION: "true"}}, "spec": {"fenced": true}});
                    admission::patch(&cluster, target, &Patch::Merge(patch), options).await
                }
                Request::PatchStatus(target, status) => {
                    self.note(format_args!("patches the status of {target} {status}"));
                    let patch = Patch::Merge(serde_json::json!({"status": status}));
                    admission::patch(&cluster, target, &patch, Options { half: Half::Status, ..options }).await
                }
                Request::Visit(target) => {
                    self.note(format_args!("visits {target}"));
                    return crate::server::work::begin_visit(&cluster, target).await.map(drop);
                }
                Request::Delete(target) => {
                    self.note(format_args!("deletes {target}"));
                    if target.kind == Kind::Node {
                        self.world.lock().throw_away_clone(&target.name);
                    }
                    admission::delete(&cluster, target, Preconditions::default(), options).await
                }
            };
            written.map(drop)
        };
        let answer = life.ended.run_until_cancelled(BY_USER.scope((), answer)).await;
        answer.is_some_and(|answer| answer.inspect_err(|error| self.note(format_args!("is told: {error}"))).is_ok())
    }

    pub fn note(&self, what: impl std::fmt::Display) {
        self.world.lock().note("user", what);
    }

    /// Turns the machine off and fences its node. The request is repeated until it is acknowledged, so that no fence
    /// can be stored late, after the machine is on again.
    pub async fn fence(&self, node: &str) {
        self.world.lock().power_off(node);
        self.world.lock().throw_away_clone(node);
        let target = target(Kind::Node, node);
        let request = Request::Fence(target.clone());
        if self.read(|view, _| view.object(&target).is_none()).await {
            return;
        }
        {
            let mut world = self.world.lock();
            if world.storage.was_restored {
                world.forget_idle_attachments();
            }
        }
        while !self.send(&request).await && self.read(|view, _| view.object(&target).is_some()).await {
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// Takes a backup, and returns whether it did. None is taken while a node is missing from the records, because a
    /// restore cannot wait for a node that the backup does not know.
    pub async fn back_up(&mut self) -> bool {
        let pages = self.world.lock().records.memory.list("");
        let pages: Vec<_> = pages.try_collect().await.unwrap();
        let entries: Vec<_> = pages.into_iter().flat_map(|page| page.entries).map(|it| (it.key, it.value)).collect();
        let is_known = |node: &str| {
            let identity = short_digest(&self.world.lock().machine(node).key(), 32);
            entries.iter().any(|(_, record)| mentions(record, "identity", &identity))
        };
        let is_whole = NODES.into_iter().all(is_known);
        if is_whole {
            self.backup = Some(entries);
        }
        is_whole
    }

    /// Stops the controllers, lets their last calls land, and starts others on a new store that holds the backup.
    pub async fn restore(&mut self) {
        let Some(entries) = self.backup.clone() else { return };
        std::mem::take(&mut self.era).cancel();
        sleep(LONGEST_CALL_DELAY * 2).await;
        let quiet_at = self.world.lock().storage.quiet_at;
        sleep_until(quiet_at + Duration::from_millis(10)).await;
        let (memory, epoch) = {
            let mut world = self.world.lock();
            world.note("user", "restores the backup");
            for node in NODES {
                world.throw_away_clone(node);
            }
            world.forget_idle_attachments();
            let storage = &mut world.storage;
            let is_known = |id: &&Name| entries.iter().any(|(_, record)| mentions(record, "externalId", id));
            let unknown = storage.disks.keys().chain(storage.snapshots.keys()).filter(|id| !is_known(id));
            storage.kept.extend(unknown.cloned());
            storage.was_restored = true;
            world.records = Records::new();
            let spec = EpochSpec { number: world.now().millis().unsigned_abs(), recovering: true };
            let mut epoch = Object::from(Epoch::new(&Key::global(EpochSpec::NAME), spec));
            epoch.stamp(world.new_clock("user").new_uid(), world.now());
            (world.records.memory.clone(), cache::encode(&epoch))
        };
        backup::restore(&memory, entries.into_iter().chain([epoch]).map(Ok)).await.unwrap();
        self.start_controllers();
    }
}

fn mentions(record: &[u8], field: &str, value: &str) -> bool {
    String::from_utf8_lossy(record).contains(&format!("{field:?}:{value:?}"))
}
