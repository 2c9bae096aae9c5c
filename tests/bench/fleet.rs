//! Simulated nodes: they speak the real link over TLS, and their plugins and tasks take no time.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::pin::pin;
use std::time::{Duration, SystemTime};

use berth::api::{
    AllocationId, AllocationOrder, AllocationPhase, AllocationReport, AttachmentId, AttachmentPhase, Capability, Cpu,
    Creation, DiskId, Down, Driver, Fingerprint, Hello, Key, Machine, Name, Orders, PluginHealth, Reply, Request,
    Resources, Rhythm, Sensitive, Size, StorageNode, StorageNodeId, Strings, TaskState, TaskStatus, Timestamp, Up,
    VolumeReport, digest, short_digest,
};
use berth::link::{Dialer, Link, TlsDialer};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

/// What the nodes have seen, all told.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub linked: usize,
    /// How often a node has been sent all its orders, which happens once on each link.
    pub briefed: usize,
    /// Allocations that have been ordered. An order is sent only once its record is on disk.
    pub placed: usize,
    /// Allocations that have had all their volumes attached.
    pub running: usize,
    /// Allocations that were told to stop, or whose order was withdrawn while they ran.
    pub stopped: usize,
}

pub struct Fleet {
    pub counts: watch::Sender<Counts>,
    nodes: JoinSet<()>,
}

impl Fleet {
    pub fn new() -> Self {
        Self { counts: watch::Sender::default(), nodes: JoinSet::new() }
    }

    pub fn grow_to(&mut self, size: usize, server: &str, token: &Path, folder: &Path) -> anyhow::Result<()> {
        for number in self.nodes.len()..size {
            let name: Name = format!("node-{number}").into();
            let folder = folder.join(&*name);
            std::fs::create_dir_all(&folder)?;
            let dialer = TlsDialer::new(&[server.to_owned()], token.to_owned(), &folder)?;
            let node = SimulatedNode {
                name,
                number,
                counts: self.counts.clone(),
                allocations: HashMap::new(),
                volumes: HashMap::new(),
            };
            self.nodes.spawn(node.run(dialer));
        }
        Ok(())
    }

    pub fn now(&self) -> Counts {
        *self.counts.borrow()
    }

    pub async fn until(&self, is_reached: impl Fn(&Counts) -> bool) {
        let _ = self.counts.subscribe().wait_for(is_reached).await;
    }
}

/// Only what a report needs is kept of an order. Whole orders would take more memory than the controller does, and the time
/// that the machine needs to provide it would count against the controller.
struct HeldAllocation {
    key: Key,
    tasks: Vec<Name>,
    volumes: usize,
    is_plugin: bool,
    stop: bool,
    reported: Option<AllocationPhase>,
    has_run: bool,
}

impl HeldAllocation {
    fn new(AllocationOrder { key, spec, stop, .. }: AllocationOrder) -> Self {
        let tasks = spec.tasks.iter().map(|task| task.name.clone()).collect();
        let is_plugin = spec.plugin().is_some();
        Self { key, tasks, volumes: spec.volumes.len(), is_plugin, stop, reported: None, has_run: false }
    }
}

struct SimulatedNode {
    name: Name,
    number: usize,
    counts: watch::Sender<Counts>,
    allocations: HashMap<AllocationId, HeldAllocation>,
    /// The claims on each volume that is attached.
    volumes: HashMap<AttachmentId, Vec<AllocationId>>,
}

impl SimulatedNode {
    async fn run(mut self, dialer: TlsDialer) {
        loop {
            if let Ok(link) = dialer.dial(self.hello()).await {
                self.converse(link).await;
            }
            // As an agent does, it tries again within a second, and not in step with the others.
            sleep(Duration::from_millis(250 + self.number as u64 % 750)).await;
        }
    }

    fn hello(&self) -> Hello {
        let machine = Machine {
            address: format!("127.1.{}.{}", self.number / 256, self.number % 256).into(),
            capacity: Resources { cpu: Some(Cpu(64_000)), memory: Some(Size::from_bytes(256 << 30)) },
            drivers: vec![Driver::Process],
            ..Machine::default()
        };
        let key = Sensitive::new(format!("{:032x}", digest(&self.name)));
        Hello {
            boot: Name::default(),
            displaced: false,
            replaced_in_place: false,
            promise: None,
            node: self.name.clone(),
            key,
            machine,
            held: Vec::new(),
            allocations: self.allocations.keys().copied().collect(),
            keeps_specs: true,
        }
    }

    async fn converse(&mut self, Link { up, mut down }: Link) {
        let Some(Down::Welcome { heartbeat, tick, .. }) = down.recv().await else { return };
        self.counts.send_modify(|counts| counts.linked += 1);
        let pause = || sleep(Rhythm { interval: heartbeat.0, tick: tick.0 }.pause(SystemTime::now().into()));
        let mut beat = pin!(pause());
        loop {
            let message = tokio::select! {
                () = &mut beat => {
                    beat.set(pause());
                    Some(Up::Heartbeat)
                }
                message = down.recv() => match message {
                    Some(Down::Orders(orders)) => self.obey(*orders),
                    Some(Down::Call { id, call }) => Some(Up::Answer { id, result: Ok(answer(call.request)).into() }),
                    Some(_) => None,
                    None => break,
                },
            };
            if let Some(message) = message
                && up.send(message).await.is_err()
            {
                break;
            }
        }
        self.counts.send_modify(|counts| counts.linked -= 1);
    }

    fn obey(&mut self, orders: Orders) -> Option<Up> {
        let mut seen = Counts { briefed: orders.complete.into(), ..Counts::default() };
        let mut touched: BTreeSet<_> = orders.allocations.iter().map(|(uid, _)| *uid).collect();
        for uid in orders.bare {
            touched.insert(uid);
            self.allocations.get_mut(&uid).expect("a bare order names an allocation of the hello").reported = None;
        }
        let withdrawn: Vec<_> =
            self.allocations.keys().filter(|uid| orders.complete && !touched.contains(uid)).copied().collect();
        for (uid, order) in orders.allocations.into_iter().chain(withdrawn.into_iter().map(|uid| (uid, None))) {
            let known = self.allocations.remove(&uid);
            seen.placed += usize::from(known.is_none() && order.is_some());
            let ends = order.as_ref().is_none_or(|order| order.stop);
            seen.stopped += usize::from(ends && known.as_ref().is_some_and(|known| !known.stop));
            let (reported, has_run) = known.map_or((None, false), |known| (known.reported, known.has_run));
            let reported = reported.filter(|_| !orders.complete);
            self.allocations
                .extend(order.map(|it| (uid, HeldAllocation { reported, has_run, ..HeldAllocation::new(it) })));
        }
        let mut volumes = Vec::new();
        for (uid, order) in orders.volumes {
            self.volumes.remove(&uid);
            let Some(order) = order else { continue };
            touched.extend(order.claims.iter().map(|claim| claim.uid));
            if order.phase == AttachmentPhase::Detaching {
                volumes.push(VolumeReport { uid, key: order.key.clone(), unmounted: true, ..VolumeReport::default() });
            }
            if order.phase == AttachmentPhase::Attached {
                self.volumes.insert(uid, order.claims.iter().map(|claim| claim.uid).collect());
            }
        }
        let allocations: Vec<_> = touched.into_iter().filter_map(|uid| self.report(uid, &mut seen)).collect();
        if seen.briefed + seen.placed + seen.running + seen.stopped > 0 {
            self.counts.send_modify(|all| {
                all.briefed += seen.briefed;
                all.placed += seen.placed;
                all.running += seen.running;
                all.stopped += seen.stopped;
            });
        }
        (!allocations.is_empty() || !volumes.is_empty()).then_some(Up::Reports { allocations, volumes })
    }

    fn report(&mut self, uid: AllocationId, seen: &mut Counts) -> Option<AllocationReport> {
        let copy = self.allocations.get_mut(&uid)?;
        let granted = self.volumes.values().filter(|claims| claims.contains(&uid));
        let (phase, state) = match copy.stop {
            true => (AllocationPhase::Succeeded, TaskState::Exited),
            false if copy.volumes > 0 && granted.count() < copy.volumes => return None,
            false => (AllocationPhase::Running, TaskState::Running),
        };
        if copy.reported.replace(phase) == Some(phase) {
            return None;
        }
        seen.running += usize::from(!copy.stop && !std::mem::replace(&mut copy.has_run, true));
        let started_at = Some(Timestamp::from_millis(1_800_000_000_123));
        let task = |name: &Name| TaskStatus {
            name: name.clone(),
            state,
            ready: !copy.stop,
            started_at,
            ..TaskStatus::default()
        };
        let plugin = copy.is_plugin.then(|| Box::new(plugin_health(&self.name)));
        let tasks = copy.tasks.iter().map(task).collect();
        Some(AllocationReport {
            mount_refused: false,
            pause: None,
            uid,
            key: copy.key.clone(),
            phase,
            waiting: None,
            tasks,
            prepared: plugin.is_some(),
            plugin,
        })
    }
}

fn plugin_health(node: &Name) -> PluginHealth {
    use Capability::{Attach, ControllerService, CreateDelete, Stage};
    let fingerprint = Fingerprint {
        later_capabilities: Default::default(),
        snapshot_cost: String::new(),
        provider: "instant.bench".into(),
        version: "1".into(),
        capabilities: [ControllerService, CreateDelete, Attach, Stage].into(),
        node: Some(StorageNode { id: StorageNodeId::new(node.clone()), ..StorageNode::default() }),
    };
    PluginHealth { healthy: true, message: String::new(), fingerprint: Some(fingerprint) }
}

fn answer(request: Request) -> Reply {
    match request {
        Request::CreateVolume(Creation { name, capacity, .. }) => {
            let disk = DiskId::new(format!("vol-{}", short_digest(&name, 17)));
            Reply::Volume { disk, capacity, context: Strings::new(), topology: Vec::new(), has_source: false }
        }
        Request::Attach { .. } => {
            Reply::Attached { publish_context: [("devicePath".into(), "/dev/xvdba".into())].into() }
        }
        _ => Reply::Done,
    }
}
