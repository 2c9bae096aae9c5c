//! The storage system behind CSI's controller service. It carries out even an unsafe call, and reports which check that
//! call violated.

use std::collections::{BTreeMap, BTreeSet};

use tokio::time::Instant;

use super::manifests::{SNAPSHOTS_KEPT, TYPO};
use super::world::{Check, Milestone, World};
use crate::api::{
    AccessMode, CallError, Code, ControllerCall, Creation, DiskId, Method, Name, Reply, Request, Size, SnapshotId,
    StorageNodeId, Strings, Topology,
};

/// What kind of driver a run has.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    pub attaches: bool,
    pub stages: bool,
    pub is_monolith: bool,
    pub reach: Reach,
    /// A detach cuts a node off, and the Plugin says `onNodeLoss: Detach`.
    pub cuts_off: bool,
    pub grows_offline: bool,
    pub restarts_consumers: bool,
    pub needs_secret: bool,
    pub most_calls: u32,
}

/// From where a disk can be used.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    Anywhere,
    Zone,
    Node,
}

impl Traits {
    /// A cloud's block storage.
    pub const PLAIN: Self = Self {
        attaches: true,
        stages: true,
        is_monolith: false,
        reach: Reach::Anywhere,
        cuts_off: false,
        grows_offline: false,
        restarts_consumers: false,
        needs_secret: false,
        most_calls: 32,
    };

    pub fn random(dice: &mut fastrand::Rng) -> Self {
        let reach = [Reach::Zone, Reach::Node].get(dice.usize(..6)).copied().unwrap_or(Reach::Anywhere);
        let mut one_in = |count: u8| dice.u8(..count) == 0;
        let attaches = !one_in(4);
        Self {
            attaches,
            stages: !one_in(4),
            is_monolith: reach == Reach::Node || one_in(4),
            reach,
            cuts_off: attaches && one_in(2),
            grows_offline: one_in(4),
            restarts_consumers: one_in(6),
            needs_secret: one_in(3),
            most_calls: if one_in(4) { 1 } else { 32 },
        }
    }

    pub fn place_of(&self, node: &str) -> Topology {
        match self.reach {
            Reach::Anywhere => Topology::new(),
            Reach::Zone => [("zone".into(), if node == "n2" { "b" } else { "a" }.into())].into(),
            Reach::Node => [("node".into(), node.into())].into(),
        }
    }
}

pub struct Disk {
    pub name: Name,
    pub size: Size,
    /// Read from the parameters that the user wrote, so that no mistake of Berth's can change it.
    pub mode: AccessMode,
    pub is_ephemeral: bool,
    pub place: Topology,
    pub is_copy: bool,
    pub settings: crate::api::Strings,
    pub attached: BTreeSet<Name>,
    /// The nodes from which the disk was detached without their report of an unmount, and which may not know that yet.
    pub taken_from: BTreeSet<Name>,
    /// The nodes whose attachment Berth may rightly have forgotten, because neither a restored backup nor a node's
    /// report need mention it.
    pub forgotten_on: BTreeSet<Name>,
    pub last_used_on: Option<Name>,
}

impl Disk {
    pub fn is_single_node(&self) -> bool {
        use AccessMode::{SingleNodeMultiWriter, SingleNodeReader, SingleNodeWriter};
        matches!(self.mode, SingleNodeWriter | SingleNodeReader | SingleNodeMultiWriter)
    }
}

pub struct StoredSnapshot {
    pub name: Name,
    size: Size,
    /// The disk, if a schedule took the snapshot.
    scheduled_for: Option<Name>,
}

pub struct Storage {
    pub traits: Traits,
    pub disks: BTreeMap<Name, Disk>,
    pub snapshots: BTreeMap<Name, StoredSnapshot>,
    /// For a disk that a switch has given to a Volume, the first disk of that Volume.
    first_disks: BTreeMap<Name, Name>,
    /// The names of the snapshots that have been deleted.
    deleted_snapshots: BTreeSet<Name>,
    /// For each first disk, the scheduled snapshots that have ever been ready.
    scheduled: BTreeMap<Name, Vec<Name>>,
    /// The names or ids of what users have deleted with `reclaim: Delete`.
    pub given_up: BTreeSet<Name>,
    /// The names or ids of what may rightly outlive all records.
    pub kept: BTreeSet<Name>,
    /// The messages in which Berth has warned that something may remain.
    pub warnings: Vec<String>,
    /// The names of the snapshots that were deleted before Berth knew them to be ready.
    pub never_ready: BTreeSet<Name>,
    /// The time by which every call made so far has landed.
    pub quiet_at: Instant,
    pub was_restored: bool,
    /// A disk that the storage fails to detach.
    pub stuck: Option<Name>,
    made: u32,
}

impl Storage {
    pub fn new(traits: Traits) -> Self {
        Self {
            traits,
            disks: BTreeMap::new(),
            snapshots: BTreeMap::new(),
            scheduled: BTreeMap::new(),
            first_disks: BTreeMap::new(),
            deleted_snapshots: BTreeSet::new(),
            given_up: BTreeSet::new(),
            kept: BTreeSet::new(),
            warnings: Vec::new(),
            never_ready: BTreeSet::new(),
            quiet_at: Instant::now(),
            was_restored: false,
            stuck: None,
            made: 0,
        }
    }

    pub fn is_given_up(&self, id: &Name, name: &Name) -> bool {
        self.given_up.contains(id) || self.given_up.contains(name)
    }

    pub fn is_kept(&self, id: &Name, name: &Name) -> bool {
        self.kept.contains(id) || self.kept.contains(name)
    }

    /// Whether Berth has warned that it may have left the disk or snapshot. That excuses only what no task has used.
    pub fn is_warned_of(&self, id: &Name, name: &Name) -> bool {
        let is_unused = self.disks.get(id).is_none_or(|disk| disk.last_used_on.is_none());
        is_unused && self.warnings.iter().any(|warning| warning.contains(name.as_str()))
    }

    pub fn disk(&mut self, id: &Name) -> Result<&mut Disk, CallError> {
        self.disks.get_mut(id).ok_or_else(|| refusal(Code::NotFound, "no such disk"))
    }

    /// A schedule counts the snapshots of its Volume, whichever disk they are of.
    pub fn carry_on_schedule(&mut self, from: &Name, to: &Name) {
        self.first_disks.insert(to.clone(), self.first_disk(from));
    }

    fn first_disk(&self, disk: &Name) -> Name {
        self.first_disks.get(disk).unwrap_or(disk).clone()
    }

    fn new_id(&mut self, kind: &str) -> Name {
        self.made += 1;
        format!("{kind}{}", self.made).into()
    }
}

pub fn refusal(code: Code, why: &str) -> CallError {
    CallError::Answered(code, why.into())
}

impl World {
    /// A controller call takes effect, through the instance on `through`.
    pub fn serve_controller(&mut self, through: &Name, call: &ControllerCall) -> Result<Reply, CallError> {
        let traits = self.storage.traits;
        if traits.needs_secret
            && call.secret.is_empty()
            && ![Method::ListVolumes, Method::GetCapacity].contains(&call.request.method())
        {
            return Err(refusal(Code::Unauthenticated, "no secret"));
        }
        let disk = call.request.disk().and_then(|disk| self.storage.disks.get(disk.as_name()));
        if traits.reach == Reach::Node && disk.is_some_and(|disk| disk.place != traits.place_of(through)) {
            self.violate(Check::CsiOrder, format_args!("{through} is asked about a disk of another node"));
        }
        match &call.request {
            Request::CreateVolume(creation) => self.create(through, creation),
            Request::ValidateVolume { disk, .. } => {
                self.storage.disk(disk.as_name())?;
                self.count(through, Milestone::DiskAdopted);
                Ok(Reply::Done)
            }
            Request::DeleteVolume { disk } => self.delete(disk.as_name()),
            Request::Attach { disk, storage_node, .. } => self.attach(disk.as_name(), storage_node.as_name()),
            Request::Detach { disk, storage_node } => self.detach(disk.as_name(), storage_node.as_name()),
            Request::Grow { disk, capacity, .. } => {
                let disk = self.storage.disk(disk.as_name())?;
                if traits.grows_offline && disk.size < *capacity && !disk.attached.is_subset(&disk.forgotten_on) {
                    return Err(refusal(Code::FailedPrecondition, "the disk is attached"));
                }
                disk.size = disk.size.max(*capacity);
                let capacity = disk.size;
                self.count(through, Milestone::DiskGrown);
                Ok(Reply::Grown { capacity, node_must_grow: traits.stages })
            }
            Request::Modify { disk, parameters } => {
                self.storage.disk(disk.as_name())?.settings.extend(parameters.clone());
                Ok(Reply::Done)
            }
            Request::CreateSnapshot { name, disk, parameters } => self.take_snapshot(name, disk.as_name(), parameters),
            Request::FindSnapshot { .. } => Err(refusal(Code::Unimplemented, "snapshots are not listed")),
            Request::DeleteSnapshot { snapshot } => {
                self.delete_snapshot(snapshot.as_name());
                Ok(Reply::Done)
            }
            Request::FreeSpace { place, .. } => Ok(Reply::FreeSpace {
                free: Size::from_bytes(if self.is_pool_full(place) { 0 } else { 1 << 40 }),
                largest: None,
            }),
            Request::ListPublished { .. } => {
                let listed = |(id, disk): (&Name, &Disk)| {
                    (DiskId::new(id.clone()), disk.attached.iter().cloned().map(StorageNodeId::new).collect())
                };
                Ok(Reply::Published { disks: self.storage.disks.iter().map(listed).collect(), next: String::new() })
            }
        }
    }

    fn create(&mut self, through: &Name, creation: &Creation) -> Result<Reply, CallError> {
        let storage = &self.storage;
        let is_local = storage.traits.reach == Reach::Node;
        let asked_for = creation.requisite.first().filter(|_| !is_local).cloned();
        let place = asked_for.unwrap_or_else(|| storage.traits.place_of(through));
        // Drivers check the request and the room before they look for what an earlier attempt made.
        if creation.parameters.contains_key(TYPO) {
            return Err(refusal(Code::Internal, "no such pool"));
        }
        if self.is_pool_full(&place) {
            self.count(through, Milestone::PlaceRefused);
            return Err(refusal(Code::ResourceExhausted, "not enough free space here"));
        }
        let storage = &mut self.storage;
        let is_same = |disk: &Disk| disk.name == creation.name && (!is_local || disk.place == place);
        let id = match storage.disks.iter().find(|(_, disk)| is_same(disk)) {
            Some((id, _)) => id.clone(),
            None => {
                creation.from_disk.as_ref().map(|source| storage.disk(source.as_name())).transpose()?;
                if creation
                    .from_snapshot
                    .as_ref()
                    .is_some_and(|source| !storage.snapshots.contains_key(source.as_name()))
                {
                    return Err(refusal(Code::NotFound, "no such snapshot"));
                }
                let id = storage.new_id("disk");
                let is_copy = creation.from_disk.is_some() || creation.from_snapshot.is_some();
                let disk = Disk {
                    name: creation.name.as_str().into(),
                    size: creation.capacity.unwrap_or_default(),
                    mode: serde_json::from_value(creation.parameters["mode"].as_str().into()).unwrap(),
                    settings: creation.mutable_parameters.clone(),
                    is_ephemeral: creation.parameters.contains_key("ephemeral"),
                    place,
                    is_copy,
                    attached: BTreeSet::new(),
                    taken_from: BTreeSet::new(),
                    forgotten_on: BTreeSet::new(),
                    last_used_on: None,
                };
                storage.disks.insert(id.clone(), disk);
                let from_snapshot = creation.from_snapshot.as_ref().map(SnapshotId::as_name);
                match from_snapshot.or(creation.from_disk.as_ref().map(DiskId::as_name)) {
                    Some(source) => self.data.copy(source, &id),
                    None => self.data.write(&id),
                }
                if is_copy {
                    self.count(through, Milestone::DiskCopied);
                }
                id
            }
        };
        let disk = &self.storage.disks[&id];
        let topology = [disk.place.clone()].into_iter().filter(|place| !place.is_empty()).collect();
        Ok(Reply::Volume {
            capacity: Some(disk.size),
            context: Strings::new(),
            topology,
            has_source: disk.is_copy,
            disk: DiskId::new(id),
        })
    }

    fn delete(&mut self, id: &Name) -> Result<Reply, CallError> {
        let Some(disk) = self.storage.disks.remove(id) else { return Ok(Reply::Done) };
        self.count("", Milestone::DiskDeleted);
        self.judge_destruction(id, &disk.name);
        if !disk.is_ephemeral && !self.data.is_temporary(id, &disk.name) && !self.storage.is_given_up(id, &disk.name) {
            self.violate(Check::NoUnaskedDeletion, format_args!("{id} is deleted"));
        }
        let attached_to = disk.attached.difference(&disk.forgotten_on).next().cloned();
        if let Some(node) = attached_to.or(self.nodes_mounting(id).pop_first()) {
            self.violate(Check::CsiOrder, format_args!("{id} is deleted while it is on {node}"));
        }
        Ok(Reply::Done)
    }

    fn attach(&mut self, id: &Name, node: &Name) -> Result<Reply, CallError> {
        let place = self.storage.traits.place_of(node);
        let disk = self.storage.disk(id)?;
        disk.attached.insert(node.clone());
        disk.taken_from.remove(node);
        disk.forgotten_on.remove(node);
        if disk.place != place {
            self.violate(Check::CsiOrder, format_args!("{id} is attached to {node}, which cannot reach it"));
        } else if disk.is_single_node() && disk.attached.difference(&disk.forgotten_on).count() > 1 {
            let nodes = disk.attached.clone();
            self.violate(Check::CsiOrder, format_args!("{id} is for one node, and is attached to {nodes:?}"));
        }
        Ok(Reply::Attached { publish_context: [("device".into(), format!("{id}@{node}"))].into() })
    }

    fn detach(&mut self, id: &Name, node: &Name) -> Result<Reply, CallError> {
        if self.storage.stuck.as_ref() == Some(id) {
            return Err(refusal(Code::Internal, "the disk is stuck"));
        }
        let is_cut_off = self.storage.traits.cuts_off && self.machines[node].has_been_silent();
        let Ok(disk) = self.storage.disk(id) else { return Ok(Reply::Done) };
        disk.attached.remove(node);
        disk.forgotten_on.remove(node);
        if is_cut_off {
            disk.taken_from.insert(node.clone());
        }
        if !self.nodes_mounting(id).contains(node) {
            return Ok(Reply::Done);
        }
        if is_cut_off {
            self.count(node, Milestone::NodeCutOff);
            let mounts = self.machine(node).mounts.values_mut();
            mounts.filter(|mount| mount.disk == *id).for_each(|mount| mount.is_severed = true);
        } else if let Some(task) = self.users_of(id).iter().find(|task| task.node == *node) {
            self.violate(Check::NoTeardownUnderUser, format_args!("{id} is detached under {task:?}"));
        } else {
            self.violate(Check::CsiOrder, format_args!("{id} is detached from {node} while it is mounted"));
        }
        Ok(Reply::Done)
    }

    /// Creates a snapshot that is not ready yet. It is ready when the same call is repeated.
    fn take_snapshot(&mut self, name: &str, disk: &Name, parameters: &Strings) -> Result<Reply, CallError> {
        let storage = &mut self.storage;
        if let Some((id, snapshot)) = storage.snapshots.iter().find(|(_, known)| known.name == name) {
            if let Some(disk) = &snapshot.scheduled_for {
                let series = storage.scheduled.entry(disk.clone()).or_default();
                if !series.contains(id) {
                    series.push(id.clone());
                }
            }
            return Ok(Reply::Snapshot {
                snapshot: SnapshotId::new(id.clone()),
                size: Some(snapshot.size),
                ready: true,
            });
        }
        let size = storage.disk(disk)?.size;
        let id = storage.new_id("snap");
        let scheduled_for = parameters.contains_key("scheduled").then(|| storage.first_disk(disk));
        if storage.was_restored && storage.deleted_snapshots.contains(name) {
            // A restored record asks after a snapshot that was deleted since, and so makes one that it does not know.
            storage.kept.insert(id.clone());
        }
        storage.snapshots.insert(id.clone(), StoredSnapshot { name: name.into(), size, scheduled_for });
        self.data.copy(disk, &id);
        Ok(Reply::Snapshot { snapshot: SnapshotId::new(id), size: Some(size), ready: false })
    }

    fn delete_snapshot(&mut self, id: &Name) {
        let Some(snapshot) = self.storage.snapshots.remove(id) else { return };
        self.count("", Milestone::SnapshotDeleted);
        self.storage.deleted_snapshots.insert(snapshot.name.clone());
        self.judge_destruction(id, &snapshot.name);
        if self.storage.is_given_up(id, &snapshot.name) || self.data.is_temporary(id, &snapshot.name) {
            return;
        }
        let Some(disk) = snapshot.scheduled_for else {
            return self.violate(Check::NoUnaskedDeletion, format_args!("{id} is deleted"));
        };
        if self.storage.never_ready.contains(&snapshot.name) {
            return;
        }
        self.count("", Milestone::SnapshotPruned);
        let series = self.storage.scheduled.get(&disk).into_iter().flatten();
        // Ids rise as snapshots are taken, which may not be the order in which they become ready.
        let newer = series.filter(|other| (other.len(), *other) > (id.len(), id)).count();
        if newer < SNAPSHOTS_KEPT {
            let what = format!("{id} is pruned, and {disk} has had only {newer} newer snapshots");
            self.violate(Check::NewestSnapshotsKept, what);
        }
    }

    /// Marks each attachment without a mount as one that Berth may forget. It is called before a restore, and when a
    /// node will not report of which the restored records may not know everything.
    pub fn forget_idle_attachments(&mut self) {
        for id in self.storage.disks.keys().cloned().collect::<Vec<_>>() {
            let mounting = self.nodes_mounting(&id);
            let disk = self.storage.disks.get_mut(&id).unwrap();
            disk.forgotten_on.extend(disk.attached.difference(&mounting).cloned());
        }
    }
}
