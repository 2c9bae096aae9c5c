//! What users do, in any order and with no regard for what is under way.

use serde_json::{Value, json};

use super::manifests::{self, CONTROLLER_JOB, NODE_JOB, mount, record, target, volume_spec};
use super::other_driver;
use super::site::{Request, Site};
use super::storage::Reach;
use super::world::{NODES, World};
use crate::api::{
    AccessMode, Job, JobType, Kind, Name, Node, NodeSpec, Object, Reclaim, Ref, Size, UNDELETE_ANNOTATION, Volume,
    short_digest,
};
use crate::view::View;

const JOBS: [&str; 3] = ["db", "web", "etl"];
const VOLUMES: [&str; 3] = ["v0", "v1", "v2"];
const SNAPSHOTS: [&str; 2] = ["s0", "s1"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    ApplyJob,
    ScaleJob,
    UpdateJob,
    DeleteJob,
    DeleteAllocation,
    ApplyVolume,
    CopyVolume,
    AdoptDisk,
    GrowVolume,
    EditVolume,
    DeleteVolume,
    /// Applies a volume with a parameter that the driver answers with INTERNAL.
    MistypeVolume,
    UndeleteVolume,
    TakeSnapshot,
    DeleteSnapshot,
    AdoptSnapshot,
    ScheduleSnapshots,
    /// Changes `reclaim` on a record that is being deleted.
    EditReclaim,
    /// Retains and adopts something whose delete has been sent, and lands late.
    TakeBackDeletion,
    WriteStatus,
    /// Runs another driver under the plugin's name.
    SwapDriver,
    ApplyPlugin,
    ScalePlugin,
    UpgradePlugin,
    DeletePlugin,
    Cordon,
    Drain,
    ReturnNode,
    DeleteNode,
    /// Takes back something that could never be satisfied.
    Correct,
    BackUp,
    MoveVolume,
    RestoreVolume,
    DeleteTransfer,
    BackUpVolume,
    ScheduleBackups,
    DeleteBackup,
    VisitVolume,
    ApplyFencePolicy,
}

/// Each action, with a weight that says how often it is picked.
pub const ACTIONS: [(Action, usize); 39] = [
    (Action::ApplyJob, 4),
    (Action::ScaleJob, 2),
    (Action::UpdateJob, 3),
    (Action::DeleteJob, 1),
    (Action::DeleteAllocation, 4),
    (Action::ApplyVolume, 3),
    (Action::CopyVolume, 2),
    (Action::AdoptDisk, 3),
    (Action::GrowVolume, 1),
    (Action::EditVolume, 2),
    (Action::DeleteVolume, 3),
    (Action::MistypeVolume, 1),
    (Action::UndeleteVolume, 2),
    (Action::TakeSnapshot, 1),
    (Action::DeleteSnapshot, 1),
    (Action::AdoptSnapshot, 2),
    (Action::ScheduleSnapshots, 2),
    (Action::EditReclaim, 2),
    (Action::TakeBackDeletion, 1),
    (Action::WriteStatus, 3),
    (Action::SwapDriver, 2),
    (Action::ApplyPlugin, 3),
    (Action::ScalePlugin, 1),
    (Action::UpgradePlugin, 1),
    (Action::DeletePlugin, 1),
    (Action::Cordon, 1),
    (Action::Drain, 12),
    (Action::ReturnNode, 3),
    (Action::Correct, 6),
    (Action::DeleteNode, 1),
    (Action::BackUp, 1),
    (Action::MoveVolume, 6),
    (Action::RestoreVolume, 4),
    (Action::DeleteTransfer, 1),
    (Action::BackUpVolume, 4),
    (Action::ScheduleBackups, 1),
    (Action::DeleteBackup, 1),
    (Action::VisitVolume, 1),
    (Action::ApplyFencePolicy, 1),
];

impl Site {
    /// Carries out the action. It is counted only if it was acknowledged.
    pub async fn act(&mut self, action: Action) {
        if action == Action::Drain {
            self.make_room().await;
        }
        if action == Action::AdoptSnapshot {
            self.retain_a_snapshot().await;
        }
        if matches!(action, Action::BackUpVolume | Action::ScheduleBackups) {
            for part in manifests::repository() {
                self.send(&Request::Apply(part)).await;
            }
        }
        let is_done = match action {
            Action::BackUp => self.back_up().await,
            Action::TakeBackDeletion => match self.read(|view, world| world.deletion_to_take_back(view)).await {
                Some((owner, id, adopter)) => self.take_back_deletion(&owner, &id, adopter).await,
                None => false,
            },
            _ => match self.read(|view, world| world.request(view, action)).await {
                Some(request) => self.send(&request).await,
                None => false,
            },
        };
        if is_done {
            self.world.lock().count("user", action);
        }
    }

    /// Deletes the record of a snapshot and keeps the snapshot, so that there is one to adopt.
    async fn retain_a_snapshot(&self) {
        let pick = |view: &View, world: &mut World| {
            world.pick(view.snapshots.iter().filter(|it| it.status.ready_to_use)).map(|it| it.reference())
        };
        let Some(snapshot) = self.read(pick).await else { return };
        if self.send(&Request::Patch(snapshot.clone(), json!({"reclaim": Reclaim::Retain}))).await {
            self.send(&Request::Delete(snapshot)).await;
        }
    }

    /// Returns a node to service before another is taken out, so that volumes have somewhere to go.
    pub async fn make_room(&self) {
        if let Some(request) = self.read(|view, world| world.return_node(view)).await {
            self.send(&request).await;
        }
    }
}

impl World {
    fn request(&mut self, view: &View, action: Action) -> Option<Request> {
        let patch = |target: Ref, spec| Request::Patch(target, spec);
        let mut any = |kind| self.pick(view.list(kind, None, None).map(|object| object.reference()));
        Some(match action {
            Action::DeleteAllocation => Request::Delete(any(Kind::Allocation)?),
            Action::DeleteVolume => Request::Delete(any(Kind::Volume)?),
            Action::DeleteSnapshot => Request::Delete(any(Kind::Snapshot)?),
            Action::DeleteTransfer => Request::Delete(any(Kind::Transfer)?),
            Action::DeleteBackup => Request::Delete(any(Kind::Backup)?),
            Action::MoveVolume | Action::RestoreVolume => self.transfer(view, action == Action::MoveVolume)?,
            Action::BackUpVolume => self.backup(view)?,
            Action::ScheduleBackups => self.backup_schedule(view)?,
            Action::VisitVolume => Request::Visit(target(Kind::Volume, &self.some_volume(view)?)),
            Action::ApplyFencePolicy => Request::Apply(self.fence_policy()),
            Action::Cordon => patch(any(Kind::Node)?, json!({"unschedulable": true})),
            Action::Drain => patch(target(Kind::Node, self.busy_node()), json!({"drain": true})),
            Action::Correct => self.next_correction(view)?,
            Action::ReturnNode => self.return_node(view)?,
            // The first node is never deleted, or a detach might find no controller instance anywhere.
            Action::DeleteNode => Request::Delete(target(Kind::Node, self.pick(&NODES[1..])?)),

            Action::ApplyJob => Request::Apply(self.job(view)?),
            Action::DeleteJob => Request::Delete(self.consumer(view)?.reference()),
            Action::ScaleJob => {
                let job = self.consumer(view).filter(|job| job.spec.r#type == JobType::Service)?;
                patch(job.reference(), json!({"count": self.dice.u32(..3)}))
            }
            Action::UpdateJob => {
                let job = self.consumer(view)?;
                self.new_version(job)
            }

            Action::ApplyVolume | Action::CopyVolume | Action::MistypeVolume => {
                Request::Apply(self.volume(view, action)?)
            }
            Action::UndeleteVolume => {
                let mut volume = Volume::clone(self.pick(view.volumes.iter().filter(|volume| volume.is_deleting()))?);
                volume.metadata.annotations.insert(UNDELETE_ANNOTATION.into(), "true".into());
                Request::Update(volume.into())
            }
            Action::AdoptDisk => Request::Apply(self.adopt_spare(view, Kind::Volume)?),
            Action::AdoptSnapshot => Request::Apply(self.adopt_spare(view, Kind::Snapshot)?),
            Action::ScheduleSnapshots => {
                let volume = self.pick(view.volumes.iter().filter(|it| it.metadata.owner_references.is_empty()))?;
                patch(volume.reference(), json!({"snapshots": manifests::snapshot_schedule()}))
            }
            Action::EditReclaim => {
                let records = view.list(Kind::Volume, None, None).chain(view.list(Kind::Snapshot, None, None));
                let is_eligible =
                    |it: &Object| it.metadata().is_deleting() && it.metadata().owner_references.is_empty();
                let record = self.pick(records.filter(is_eligible))?;
                patch(record.reference(), json!({"reclaim": self.pick([Reclaim::Retain, Reclaim::Delete])}))
            }
            Action::WriteStatus => self.status_write(view)?,
            Action::SwapDriver => Request::Apply(self.pick(manifests::jobs_of_other_driver(&self.storage.traits))?),
            Action::GrowVolume => {
                let volume = self.pick(view.volumes.iter())?;
                patch(volume.reference(), json!({"capacity": Size::from_bytes(volume.spec.capacity?.bytes() * 2)}))
            }
            Action::EditVolume => {
                let volume = self.pick(view.volumes.iter().filter(|it| it.metadata.owner_references.is_empty()))?;
                let edits = [
                    json!({"reclaim": self.reclaim()}),
                    json!({"mountFlags": [self.dice.u8(..).to_string()]}),
                    json!({"mutableParameters": {"iops": self.dice.u8(..3).to_string()}}),
                ];
                patch(volume.reference(), self.pick(edits)?)
            }
            Action::TakeSnapshot => {
                let spec = json!({"volume": any(Kind::Volume)?.name, "reclaim": self.reclaim()});
                Request::Apply(record(Kind::Snapshot, self.free_name(view, Kind::Snapshot)?, spec))
            }

            Action::ApplyPlugin => {
                let parts = manifests::plugin(&self.storage.traits);
                Request::Apply(self.pick(parts.into_iter().filter(|part| is_amiss(view, part)))?)
            }
            Action::DeletePlugin => Request::Delete(self.pick(manifests::plugin(&self.storage.traits))?.reference()),
            Action::ScalePlugin => patch(target(Kind::Job, CONTROLLER_JOB), json!({"count": self.dice.u32(..3)})),
            Action::UpgradePlugin => {
                let job = target(Kind::Job, self.pick([CONTROLLER_JOB, NODE_JOB])?);
                self.new_version(view.jobs.get(&job.key())?)
            }
            Action::BackUp | Action::TakeBackDeletion => return None,
        })
    }

    /// A random node, which is usually one on which a volume is mounted.
    pub fn busy_node(&mut self) -> &'static str {
        let any = NODES[self.dice.usize(..NODES.len())];
        let is_aimed = self.chance(0.75);
        let busy: Vec<_> = NODES.into_iter().filter(|node| !self.machines[*node].mounts.is_empty()).collect();
        self.pick(busy).filter(|_| is_aimed).unwrap_or(any)
    }

    /// Uncordons and unfences one node. A node whose machine was replaced is fenced instead, because the new machine
    /// needs the fence in order to join under the old name.
    pub fn return_node(&mut self, view: &View) -> Option<Request> {
        let returned = |stored: &std::sync::Arc<Node>| {
            let key = self.machines[stored.name()].key();
            // Berth must lift its own fence.
            let fenced = stored.status.identity != short_digest(&key, 32) || stored.is_fenced_by_policy();
            let spec = NodeSpec { fenced, ..NodeSpec::default() };
            (spec != stored.spec).then(|| Node { spec, ..Node::clone(stored) })
        };
        let nodes: Vec<_> = view.nodes.iter().filter_map(returned).collect();
        self.pick(nodes).map(|node| Request::Update(node.into()))
    }

    pub fn fence_policy(&mut self) -> Object {
        let method = self.dice.usize(..5);
        let power = (method >= 2).then(|| manifests::power(self.chance(0.6)));
        let watchdog = (method <= 2).then(|| json!({"lease": self.pick(["8s", "12s", "20s"])}));
        record(Kind::FencePolicy, "all", json!({"power": power, "watchdog": watchdog, "disarmed": self.chance(0.1)}))
    }

    fn consumer<'a>(&mut self, view: &'a View) -> Option<&'a Job> {
        self.pick(view.jobs.iter().filter(|job| JOBS.contains(&job.name().as_str()))).map(AsRef::as_ref)
    }

    fn new_version(&mut self, job: &Job) -> Request {
        let mut tasks = json!(job.spec.tasks);
        tasks[0]["env"]["VERSION"] = self.dice.u16(..).to_string().into();
        Request::Patch(job.reference(), json!({"tasks": tasks}))
    }

    fn free_name(&mut self, view: &View, kind: Kind) -> Option<&'static str> {
        let names: &[&str] = if kind == Kind::Volume { &VOLUMES } else { &SNAPSHOTS };
        self.pick(names.iter().copied().filter(|name| view.object(&target(kind, name)).is_none()))
    }

    fn reclaim(&mut self) -> Reclaim {
        if self.chance(0.6) { Reclaim::Delete } else { Reclaim::Retain }
    }

    /// Adopts a disk or snapshot that has been retained, even if it was given up before or since.
    fn adopt_spare(&mut self, view: &View, kind: Kind) -> Option<Object> {
        let storage = &self.storage;
        let all: Vec<_> = match kind {
            Kind::Volume => storage.disks.iter().map(|(id, disk)| (id, &disk.name)).collect(),
            _ => storage.snapshots.iter().map(|(id, snapshot)| (id, &snapshot.name)).collect(),
        };
        let spare = all.into_iter().filter(|(id, name)| storage.is_kept(id, name));
        let spare: Vec<_> = spare.map(|(id, _)| id.clone()).collect();
        let id = self.pick(spare)?;
        let name = self.free_name(view, kind)?;
        let reclaim = self.reclaim();
        self.adoption(&id, name, reclaim)
    }

    /// The record, its id in the storage, and a name for the adopter.
    fn deletion_to_take_back(&mut self, view: &View) -> Option<(Ref, Name, &'static str)> {
        let (owner, id) = self.deletable(view)?;
        let adopter = self.free_name(view, owner.kind)?;
        Some((owner, id, adopter))
    }

    fn volume(&mut self, view: &View, action: Action) -> Option<Object> {
        let mode = if self.chance(0.4) { AccessMode::SingleNodeWriter } else { self.pick(AccessMode::ALL)? };
        let traits = self.storage.traits;
        let reclaim = self.reclaim();
        let mut spec = volume_spec(&traits, mode, reclaim);
        if self.chance(0.3) {
            spec["createOn"] = "FirstUse".into();
        }
        if action == Action::MistypeVolume {
            spec["parameters"][manifests::TYPO] = "true".into();
        }
        if action == Action::CopyVolume {
            let source = self.pick(
                [Kind::Volume, Kind::Snapshot, Kind::Backup]
                    .map(|kind| view.list(kind, None, None))
                    .into_iter()
                    .flatten(),
            )?;
            spec["source"] = json!({source.kind().singular(): source.metadata().name});
        }
        Some(record(Kind::Volume, self.free_name(view, Kind::Volume)?, spec))
    }

    /// A random Job. If disks have a topology, it mounts at most one volume that is not ephemeral, because two might be
    /// in different places.
    fn job(&mut self, view: &View) -> Option<Object> {
        let name = self.pick(JOBS)?;
        let traits = self.storage.traits;
        let types = [JobType::System, JobType::Batch];
        let r#type = view.jobs.get(&target(Kind::Job, name).key()).map(|job| job.spec.r#type);
        let r#type = r#type.or(types.get(self.dice.usize(..8)).copied()).unwrap_or(JobType::Service);
        let is_anywhere = traits.reach == Reach::Anywhere;
        let mut mounts = Vec::new();
        let mut templates = Vec::<Value>::new();
        if self.chance(0.7) && (is_anywhere || r#type != JobType::System) {
            let existing =
                self.pick(VOLUMES.into_iter().filter(|name| view.object(&target(Kind::Volume, name)).is_some()));
            let volume = existing.filter(|_| self.chance(0.9)).or(self.pick(VOLUMES))?;
            mounts.push(mount(volume, self.chance(0.25)));
        }
        if mounts.is_empty() || self.chance(0.2) {
            let is_ephemeral = self.chance(0.3) || !is_anywhere && !mounts.is_empty();
            let template = if is_ephemeral { "tmp" } else { "data" };
            let mut spec = volume_spec(&traits, AccessMode::SingleNodeWriter, self.reclaim());
            if is_ephemeral {
                spec["reclaim"] = "Delete".into();
                spec["parameters"]["ephemeral"] = "true".into();
            }
            templates.push(json!({"name": template, "ephemeral": is_ephemeral, "spec": spec}));
            mounts.push(json!({"template": template, "path": template}));
        }
        let count = if r#type == JobType::Service && self.chance(0.3) { 2 } else { 1 };
        let mut spec = manifests::job_spec(r#type, count, mounts);
        spec["volumeTemplates"] = templates.into();
        spec["startOffline"] = (r#type != JobType::Batch && self.chance(0.3)).into();
        Some(record(Kind::Job, name, spec))
    }
}

/// Whether one of the plugin's records is missing, has other settings, is scaled to 0 or runs the wrong driver.
pub fn is_amiss(view: &View, part: &Object) -> bool {
    match view.object(&part.reference()) {
        None => true,
        Some(Object::Job(job)) => job.spec.count == 0 || job.spec.tasks[0].env["VERSION"] == other_driver::VERSION,
        Some(stored) => !stored.has_spec_of(part),
    }
}
