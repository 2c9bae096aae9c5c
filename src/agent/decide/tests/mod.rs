//! The state machine against a runtime and a plugin that answer at once, unless a test holds or fails an action.

mod allocations;
mod borrowing;
mod health;
mod pauses;
mod recovery;
mod unreadable;
mod volumes;
mod waits;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::action::{Action, Hook};
use super::entry::Entry;
use super::mount_step::{CallFailure, Findings, MountStep, VolumeCall};
use super::node_state::NodeState;
use super::plugin_state::Health;
use super::task::{Exit, Seen, TaskNews, TaskRef};
use crate::api::{
    AllocationId, AllocationOrder, AllocationPhase, AllocationReport, AllocationSpec, AttachmentId, AttachmentPhase,
    AttachmentSpec, CallError, Capability, Claim, CsiAccessMode, CsiPlugin, DiskId, Fingerprint, Key, Name, Orders,
    PluginSpec, PluginType, Reason, Shape, StorageNode, StorageNodeId, Strings, Task, Term, Timestamp, Uid, Up, Usage,
    VolumeMode, VolumeOrder, VolumeReport, VolumeUse, landing_window,
};

const PLUGIN: u128 = 90;

fn uid(number: u128) -> AllocationId {
    AllocationId::new(Uid::from_random(number))
}

fn attachment_id(number: u128) -> AttachmentId {
    AttachmentId::new(Uid::from_random(number))
}

fn number(uid: Uid) -> u128 {
    uid.bits() & 0xff
}

fn task(name: &str) -> Task {
    Task { name: name.into(), ..Task::default() }
}

fn job(name: &str, tasks: Vec<Task>) -> AllocationOrder {
    let spec = AllocationSpec { job: name.into(), tasks: tasks.into(), ..AllocationSpec::default() };
    AllocationOrder::bare(Key::new("default", name), spec)
}

fn consumer(name: &str, volume: &str) -> AllocationOrder {
    let mut order = job(name, vec![task(name)]);
    let plugin = "disks".into();
    order.spec.volumes.push(VolumeUse {
        name: volume.into(),
        plugin,
        template: None,
        read_only: false,
        ephemeral: false,
    });
    order
}

fn plugin(name: &str, settings: PluginSpec) -> AllocationOrder {
    let csi_plugin = Some(CsiPlugin { name: "disks".into(), r#type: PluginType::Node });
    AllocationOrder { plugin: Some(settings.into()), ..job(name, vec![Task { csi_plugin, ..task(name) }]) }
}

fn stopped(order: AllocationOrder) -> AllocationOrder {
    AllocationOrder { stop: true, ..order }
}

fn attached(volume: &str, allocations: &[u128]) -> VolumeOrder {
    let shape =
        Shape { access_mode: CsiAccessMode::SingleNodeMultiWriter, mode: VolumeMode::Filesystem, fs_type: None };
    VolumeOrder {
        key: Key::new("default", format!("{volume}.n1")),
        spec: AttachmentSpec {
            volume: volume.into(),
            node: "n1".into(),
            volume_uid: Uid::default(),
            plugin: "disks".into(),
            external_id: DiskId::new(volume),
            storage_node: StorageNodeId::new("n1"),
            attach: true,
            secret: None.into(),
            shape,
            mount_flags_digest: Name::default(),
            abandoned: false,
        },
        phase: AttachmentPhase::Attached,
        local: false,
        claims: allocations
            .iter()
            .map(|allocation| Claim { allocation: "a".into(), uid: uid(*allocation), read_only: false })
            .collect(),
        provider: Name::default(),
        context: Strings::new(),
        publish_context: Strings::new(),
        owner: None,
        grow_to: None,
        mount_flags: Vec::new(),
        node_secret: None,
        secret: None,
    }
}

fn detaching(volume: &str) -> VolumeOrder {
    VolumeOrder { phase: AttachmentPhase::Detaching, ..attached(volume, &[]) }
}

#[derive(Default)]
struct Fixture {
    node: NodeState,
    now: Timestamp,
    journal: Vec<Entry>,
    /// How much of the journal would outlast a power cut.
    synced: usize,
    boots: u32,
    /// The runtime's tasks, by name.
    world: BTreeMap<Name, Seen>,
    watched: BTreeMap<Name, TaskRef>,
    /// Actions with these labels get no answer until they are released.
    holds: BTreeSet<&'static str>,
    held: Vec<Action>,
    faults: BTreeMap<&'static str, CallError>,
    /// The plugin says that it has mounted, and has not.
    mounts_nothing: bool,
    /// What the plugin says is wrong with every volume.
    abnormal: Option<String>,
    calls: Vec<VolumeCall>,
    log: Vec<String>,
    reports: BTreeMap<u128, AllocationReport>,
    volume_reports: BTreeMap<u128, VolumeReport>,
}

impl Fixture {
    fn new() -> Self {
        let mut fixture = Self::default();
        fixture.restart();
        fixture.complete(&[], &[]);
        fixture
    }

    /// The plugin, and allocation 1 running on attachment 11 of the volume `data`.
    fn mounted(settings: PluginSpec) -> Self {
        let mut fixture = Self::new();
        fixture.complete(
            &[(PLUGIN, plugin("csi", settings)), (1, consumer("db", "data"))],
            &[(11, attached("data", &[1]))],
        );
        fixture.did(&["start csi", "stage 11", "publish 11 for 1", "start db"]);
        fixture
    }

    fn restart(&mut self) {
        self.node = NodeState::from_journal(self.journal.clone(), &self.boots.to_string());
        self.journal = self.node.entries();
        self.synced = self.journal.len();
        self.holds.clear();
        self.held.clear();
        self.run();
    }

    fn power_cut(&mut self) {
        self.journal.truncate(self.synced);
        self.boots += 1;
        for seen in self.world.values_mut() {
            if let Seen::Running { since } = *seen {
                *seen = Seen::Exited(Exit { started: since, finished: self.now, ..Exit::default() });
            }
        }
        self.restart();
        self.pass(1);
    }

    fn complete(&mut self, allocations: &[(u128, AllocationOrder)], volumes: &[(u128, VolumeOrder)]) {
        let allocations = allocations.iter().map(|(number, order)| (uid(*number), Some(order.clone()))).collect();
        let volumes = volumes.iter().map(|(number, order)| (attachment_id(*number), Some(order.clone()))).collect();
        assert!(self.node.welcome(Term::default()));
        self.obey(Orders { complete: true, allocations, volumes, ..Orders::default() });
    }

    fn order(&mut self, number: u128, order: impl Into<Option<AllocationOrder>>) {
        self.obey(Orders { allocations: vec![(uid(number), order.into())], ..Orders::default() });
    }

    fn volume(&mut self, number: u128, order: impl Into<Option<VolumeOrder>>) {
        self.obey(Orders { volumes: vec![(attachment_id(number), order.into())], ..Orders::default() });
    }

    fn obey(&mut self, orders: Orders) {
        self.node.obey(orders);
        self.run();
    }

    fn pass(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        while let Some(due) = self.node.next_due().filter(|due| *due <= end) {
            assert!(due > self.now, "a timer is set for the past");
            self.now = due;
            self.run();
        }
        self.now = end;
    }

    fn tell(&mut self, task: &str, news: TaskNews) {
        self.node.observe_task(self.watched[task], news, self.now);
        self.run();
    }

    fn end(&mut self, task: &str, code: i32) -> Seen {
        let seen = self.world.get_mut(task).unwrap();
        if let Seen::Running { since } = *seen {
            *seen = Seen::Exited(Exit { code: Some(code), started: since, finished: self.now, ..Exit::default() });
        }
        *seen
    }

    fn exit(&mut self, task: &str, code: i32) {
        let seen = self.end(task, code);
        self.tell(task, TaskNews::Ended(Some(seen)));
    }

    fn release(&mut self) {
        self.holds.clear();
        for action in std::mem::take(&mut self.held) {
            self.answer(action);
        }
        self.run();
    }

    #[track_caller]
    fn did(&mut self, expected: &[&str]) {
        assert_eq!(std::mem::take(&mut self.log), expected);
    }

    /// Returns the reported status, after allowing time for reports of short waits to be sent.
    fn status(&mut self, number: u128) -> (AllocationPhase, Option<Reason>) {
        self.now = self.now + Duration::from_millis(50);
        self.run();
        let report = &self.reports[&number];
        (report.phase, report.waiting.as_ref().map(|wait| wait.reason))
    }

    fn is_unmounted(&self, number: u128) -> bool {
        self.volume_reports.get(&number).is_some_and(|report| report.unmounted)
    }

    fn run(&mut self) {
        loop {
            let plan = self.node.plan(self.now);
            self.journal.extend(plan.entries);
            if plan.sync {
                self.synced = self.journal.len();
            }
            while let Some(Up::Reports { allocations, volumes }) = self.node.take_reports(true, self.now) {
                self.reports.extend(allocations.into_iter().map(|report| (number(report.uid.uid()), report)));
                self.volume_reports.extend(volumes.into_iter().map(|report| (number(report.uid.uid()), report)));
            }
            if plan.actions.is_empty() {
                return;
            }
            for action in plan.actions {
                let label = self.label(&action);
                let is_held = label.as_deref().is_some_and(|label| self.holds.contains(label));
                self.log.extend(label);
                if is_held { self.held.push(action) } else { self.answer(action) }
            }
        }
    }

    fn spec(&self, task: TaskRef) -> Task {
        self.node.order(task.allocation).unwrap().spec.tasks[task.index].clone()
    }

    /// Names the action for the test's log. Actions that change nothing get no label.
    fn label(&self, action: &Action) -> Option<String> {
        let is_running = |task: &TaskRef| matches!(self.world.get(&self.spec(*task).name), Some(Seen::Running { .. }));
        let (verb, task) = match action {
            Action::Pull(task) => ("pull", task),
            Action::CancelPull(task) => ("cancel pull", task),
            Action::InterruptStart(task) => ("interrupt", task),
            Action::Start { task, .. } => ("start", task),
            Action::Stop(task) if is_running(task) => ("stop", task),
            Action::Remove(task) => ("remove", task),
            Action::Hook(_, Hook::Before(_)) => return Some("before".into()),
            Action::Hook(_, Hook::After) => return Some("after".into()),
            Action::Call(call) => {
                let attachment = number(call.attachment.uid());
                return match call.step {
                    MountStep::Stage => Some(format!("stage {attachment}")),
                    MountStep::Unstage => Some(format!("unstage {attachment}")),
                    MountStep::Publish(allocation) => {
                        Some(format!("publish {attachment} for {}", number(allocation.uid())))
                    }
                    MountStep::Unpublish(allocation) => {
                        Some(format!("unpublish {attachment} for {}", number(allocation.uid())))
                    }
                    MountStep::Grow(_, size) => Some(format!("grow {attachment} to {size}")),
                    MountStep::Measure(_) => None,
                };
            }
            _ => return None,
        };
        Some(format!("{verb} {}", self.spec(*task).name))
    }

    fn answer(&mut self, action: Action) {
        let is_measure = matches!(&action, Action::Call(call) if matches!(call.step, MountStep::Measure(_)));
        let label = if is_measure { Some("measure".into()) } else { self.label(&action) };
        let fault = label.and_then(|label| self.faults.get(label.as_str()).cloned());
        let (task, news) = match action {
            Action::Hook(uid, _) => return self.node.observe_hook(uid, fault.map_or(Ok(()), |_| Err("no".into()))),
            Action::Call(call) => {
                let may_land_until = self.now + landing_window(call.timeout);
                let usage = Ok(Findings {
                    usage: Some(Usage { total_bytes: 7, ..Usage::default() }),
                    is_visible: !self.mounts_nothing,
                    abnormal: self.abnormal.clone(),
                });
                let result = fault.map_or(usage, |error| Err(CallFailure::Plugin { error, may_land_until }));
                self.node.observe_call(call.attachment, result, self.now);
                return self.calls.push(*call);
            }
            Action::Pull(task) | Action::Start { task, .. } if fault.is_some() => (task, TaskNews::Failed("no".into())),
            Action::Pull(task) => (task, TaskNews::Pulled),
            Action::Inspect(task) => {
                (task, TaskNews::Found(self.world.get(&self.spec(task).name).copied().unwrap_or(Seen::Absent)))
            }
            Action::Start { task, .. } => {
                self.world.insert(self.spec(task).name, Seen::Running { since: self.now });
                (task, TaskNews::Found(Seen::Running { since: self.now }))
            }
            Action::Stop(task) => (task, TaskNews::Found(self.end(&self.spec(task).name, 0))),
            Action::Remove(task) => {
                self.world.remove(&self.spec(task).name);
                (task, TaskNews::Removed)
            }
            Action::Watch(task) => {
                let spec = self.spec(task);
                self.watched.insert(spec.name, task);
                if spec.csi_plugin.is_none() {
                    return;
                }
                let capabilities = [Capability::Stage, Capability::Usage, Capability::NodeGrow].into();
                let node = Some(StorageNode { id: StorageNodeId::new("n1"), ..StorageNode::default() });
                (task, TaskNews::Plugin(Health::Healthy(Fingerprint { capabilities, node, ..Fingerprint::default() })))
            }
            Action::CancelPull(_) | Action::InterruptStart(_) | Action::Retune(_) | Action::Event { .. } => return,
        };
        self.node.observe_task(task, news, self.now);
    }
}
