//! Checks that once the faults end, the cluster converges, stops writing, and leaves nothing behind when everything is
//! deleted.

use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep};

use super::manifests::{self, record, volume_spec};
use super::mounts::{MountState, admits};
use super::site::{PATIENCE, Request, Site};
use super::users::is_amiss;
use super::world::{Check, Milestone, NODES, World};
use crate::api::{
    AccessMode, BackupPhase, ConditionType, Job, JobType, Key, Kind, Name, Object, Reason, Reclaim, Ref, Snapshot,
    TransferPhase, Volume,
};
use crate::view::View;

/// How long the store must go without a write. It is longer than every back-off and the drift interval.
const SILENCE: Duration = Duration::from_secs(70);
const LOOK_EVERY: Duration = Duration::from_secs(5);

type Verdict = Result<(), String>;

fn require(holds: bool, complaint: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(complaint()) }
}

impl Site {
    pub async fn finish(&self) {
        self.note("ends the faults");
        {
            let mut world = self.world.lock();
            world.end_passing_faults();
            world.heal();
        }
        NODES.iter().for_each(|node| self.power_on(node));
        let next = |world: &mut World, view: &View| end_a_schedule(view).or_else(|| world.next_correction(view));
        self.pursue(Check::Converges, next, World::has_converged).await;
        let is_silent = |world: &World, view: &View| {
            let (at, key) = &world.records.last_write;
            require(at.elapsed() >= SILENCE, || format!("{key} is still being written"))?;
            world.has_converged(view)
        };
        self.pursue(Check::FallsSilent, next, is_silent).await;
        self.note("deletes everything");
        self.pursue(Check::LeaksNothing, World::next_deletion, World::is_empty).await;
    }

    /// Sends what `next` asks for, until it asks for nothing and `goal` is met.
    pub async fn pursue(
        &self,
        check: Check,
        next: impl Fn(&mut World, &View) -> Option<Request>,
        goal: impl Fn(&World, &View) -> Verdict,
    ) {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let (request, verdict) = self.read(|view, world| (next(world, view), goal(world, view))).await;
            let pause = match (request, verdict) {
                (None, Ok(())) => return,
                (_, verdict) if Instant::now() > deadline => {
                    self.world.lock().violate(check, verdict.err().unwrap_or("users' requests have no effect".into()));
                    return std::future::pending().await;
                }
                (Some(request), _) if self.send(&request).await => self.world.lock().millis(1..=300),
                _ => LOOK_EVERY,
            };
            sleep(pause).await;
        }
    }
}

impl World {
    pub fn end_passing_faults(&mut self) {
        self.weather.clear();
        self.faults_have_ended = true;
        self.controllers.values().for_each(|controller| controller.life.crash_after(0));
        self.machines.values().for_each(|machine| machine.agent.crash_after(0));
    }

    /// Corrects a mistyped parameter, or restarts an allocation whose mount has turned read-only.
    fn follow_advice(&mut self, view: &View) -> Option<Request> {
        let is_mistyped = |volume: &&std::sync::Arc<Volume>| volume.spec.parameters.contains_key(manifests::TYPO);
        if let Some(volume) = view.volumes.iter().filter(|volume| !volume.is_deleting()).find(is_mistyped) {
            self.count("user", Milestone::MistakeCorrected);
            return Some(Request::Patch(volume.reference(), json!({"parameters": {manifests::TYPO: null}})));
        }
        let mut wanted = view.allocations.iter().filter(|allocation| allocation.is_wanted());
        let stuck = wanted.find(|allocation| allocation.status.conditions.reason() == Some(Reason::MountReadOnly))?;
        Some(Request::Delete(stuck.reference()))
    }

    /// The next request that corrects something that could never be satisfied as it is written. Nothing else is
    /// touched, because a write could wake a record that is stuck, and so hide a bug.
    pub fn next_correction(&mut self, view: &View) -> Option<Request> {
        let traits = self.storage.traits;
        let plugin_part = manifests::plugin(&traits).into_iter().find(|part| is_amiss(view, part));
        let correction =
            plugin_part.map(Request::Apply).or_else(|| self.return_node(view)).or_else(|| self.follow_advice(view));
        let correction = correction.or_else(|| self.next_data_correction(view));
        correction.or_else(|| self.hopeless(view).map(Request::Delete)).or_else(|| {
            let mut mounts = view.jobs.iter().flat_map(|job| &job.spec.tasks[0].mounts);
            let is_missing = |name: &&Name| view.object(&manifests::target(Kind::Volume, name)).is_none();
            let missing = mounts.find_map(|mount| mount.volume.as_ref().filter(is_missing))?;
            let spec = volume_spec(&traits, AccessMode::SingleNodeWriter, Reclaim::Delete);
            Some(Request::Apply(record(Kind::Volume, missing, spec)))
        })
    }

    /// A record to delete: it asks for something that is gone or taken, or it holds a volume that is being deleted.
    fn hopeless(&self, view: &View) -> Option<Ref> {
        let storage = &self.storage;
        let volume = |name: &Name| view.volumes.get(&manifests::target(Kind::Volume, name).key());
        let has_disk = |name: &Name| {
            volume(name).is_some_and(|it| {
                !it.is_deleting() && it.disk().is_some_and(|id| storage.disks.contains_key(id.as_name()))
            })
        };
        let is_taken = |name: &Name| {
            let snapshot = view.snapshots.get(&manifests::target(Kind::Snapshot, name).key());
            snapshot.is_some_and(|it| !it.is_deleting() && it.status.ready_to_use)
        };
        for volume in view.volumes.iter() {
            let lacks_source = volume.spec.source.as_ref().is_some_and(|source| {
                source.backup.is_none()
                    && !source.volume.as_ref().is_some_and(has_disk)
                    && !source.snapshot.as_ref().is_some_and(is_taken)
            });
            let rivals = volume
                .disk()
                .map(|id| view.volumes_with_disk(&Key::new(manifests::PLUGIN, id.as_name().clone())).len());
            let is_hopeless = match volume.disk() {
                Some(id) => !storage.disks.contains_key(id.as_name()) || rivals > Some(1) && !volume.is_ready(),
                None => lacks_source,
            };
            if is_hopeless && !volume.is_deleting() {
                return Some(volume.reference());
            }
            let claims = view.attachments_of_volume(&volume.key()).iter().flat_map(|it| &it.status.claims);
            let mut allocations =
                claims.filter_map(|claim| view.allocations.get(&volume.key().sibling(&claim.allocation)));
            if let Some(allocation) = allocations.find(|allocation| volume.is_deleting() && allocation.is_wanted()) {
                return Some(allocation.reference());
            }
            if let Some(job) = overbooker(view, volume) {
                return Some(job);
            }
        }
        let is_hopeless = |snapshot: &Snapshot| match &snapshot.status.external_id {
            Some(id) => !storage.snapshots.contains_key(id.as_name()),
            None => !snapshot.spec.volume.as_ref().is_some_and(has_disk),
        };
        view.snapshots.iter().find(|it| !it.is_deleting() && is_hopeless(it)).map(|it| it.reference())
    }

    /// Checks that the tasks that were asked for really run, that the records say so, and that nothing else is left.
    pub fn has_converged(&self, view: &View) -> Verdict {
        require(view.count(Kind::Node) == NODES.len(), || "a node has not joined".into())?;
        for kind in [
            Kind::Epoch,
            Kind::Node,
            Kind::Attachment,
            Kind::Volume,
            Kind::Snapshot,
            Kind::Allocation,
            Kind::Job,
            Kind::Repository,
        ] {
            view.list(kind, None, None).try_for_each(|object| is_settled(&object))?;
        }
        [Kind::Transfer, Kind::Backup]
            .into_iter()
            .flat_map(|kind| view.list(kind, None, None))
            .try_for_each(|it| has_ended(&it))?;
        let running = || self.machines.values().flat_map(|machine| machine.running());
        let mut expected = 0;
        for job in view.jobs.iter() {
            let version = &job.spec.tasks[0].env["VERSION"];
            let tasks = running().filter(|task| task.job == *job.name() && task.version == *version).count();
            let wanted = if job.spec.r#type == JobType::Batch { 0 } else { wanted_allocations(job) };
            require(tasks == wanted, || format!("{} has {tasks} tasks running, not {wanted}", job.reference()))?;
            expected += wanted;
        }
        require(running().count() == expected, || "a task runs that no job wants".into())?;
        for (node, machine) in &self.machines {
            for (path, mount) in &machine.mounts {
                let is_used = self.users_of(&mount.disk).iter().any(|task| task.node == *node);
                require(is_used && !mount.is_severed && mount.state != MountState::Dead, || {
                    format!("{} is idle on {node} at {path:?}", mount.disk)
                })?;
            }
        }
        for (id, disk) in &self.storage.disks {
            let mounting = self.nodes_mounting(id);
            let mut idle = disk.attached.difference(&disk.forgotten_on).filter(|node| !mounting.contains(*node));
            idle.next().map_or(Ok(()), |node| Err(format!("{id} is attached to {node} for nothing")))?;
        }
        view.volumes.iter().try_for_each(|volume| {
            let disk = volume.disk().and_then(|id| self.storage.disks.get(id.as_name()));
            let mut wanted = volume.spec.mutable_parameters.iter();
            let is_modified = disk.is_none_or(|disk| wanted.all(|(key, value)| disk.settings.get(key) == Some(value)));
            require(is_modified, || format!("{} lacks its mutable parameters", volume.reference()))?;
            let size = disk.map(|disk| disk.size);
            let must_wait = self.storage.traits.grows_offline && !view.attachments_of_volume(&volume.key()).is_empty();
            let has_grown = size.is_none() || size >= volume.spec.capacity || must_wait;
            require(has_grown, || format!("{} has not grown", volume.reference()))
        })
    }

    fn next_deletion(&mut self, view: &View) -> Option<Request> {
        let kinds = [
            Kind::Job,
            Kind::Volume,
            Kind::Snapshot,
            Kind::Plugin,
            Kind::Secret,
            Kind::Transfer,
            Kind::Backup,
            Kind::Repository,
            Kind::FencePolicy,
        ];
        let records = kinds.into_iter().flat_map(|kind| view.list(kind, None, None));
        // Berth itself must remove a Plugin that no user applied, and any record that is already being deleted.
        let is_implicit = |object: &Object| matches!(object, Object::Plugin(plugin) if plugin.status.implicit);
        let left = records.filter(|object| !object.metadata().is_deleting() && !is_implicit(object));
        self.pick(left).map(|object| Request::Delete(object.reference()))
    }

    fn is_empty(&self, view: &View) -> Verdict {
        let kinds = Kind::ALL.iter().rev().filter(|kind| ![Kind::Node, Kind::Event, Kind::Epoch].contains(kind));
        let records: Vec<_> = kinds.flat_map(|kind| view.list(*kind, None, None)).map(|it| describe(&it)).collect();
        require(records.is_empty(), || records.join("; "))?;
        let storage = &self.storage;
        require(storage.quiet_at < Instant::now(), || "a call may still land".into())?;
        for (id, disk) in &storage.disks {
            require(storage.is_kept(id, &disk.name) || storage.is_warned_of(id, &disk.name), || {
                format!("{id} is left")
            })?;
            require(disk.attached.is_subset(&disk.forgotten_on), || format!("{id} is left on {:?}", disk.attached))?;
        }
        for (id, snapshot) in &storage.snapshots {
            require(storage.is_kept(id, &snapshot.name) || storage.is_warned_of(id, &snapshot.name), || {
                format!("{id} is left")
            })?;
        }
        self.machines.iter().try_for_each(|(node, machine)| {
            let mounts = machine.mounts.values().map(|mount| &mount.disk);
            let left: Vec<_> = mounts.chain(machine.tasks.values().map(|task| &task.allocation)).collect();
            require(left.is_empty(), || format!("{left:?} is left on {node}"))
        })
    }
}

/// Removes one volume's schedules, because a cluster that has a schedule never stops writing.
fn end_a_schedule(view: &View) -> Option<Request> {
    let volume = view.volumes.iter().find(|volume| volume.spec.snapshots.is_some() || volume.spec.backups.is_some())?;
    Some(Request::Patch(volume.reference(), json!({"snapshots": null, "backups": null})))
}

fn wanted_allocations(job: &Job) -> usize {
    if job.spec.r#type == JobType::System { NODES.len() } else { job.spec.count as usize }
}

/// A job that takes the number of allocations using `volume` past what its access mode admits.
fn overbooker(view: &View, volume: &Volume) -> Option<Ref> {
    let mode = volume.spec.access_mode;
    let mut nodes = 1;
    let mut allocations = 0;
    let mut writers = 0;
    let overbooks = |job: &&std::sync::Arc<Job>| {
        for mount in job.spec.tasks[0].mounts.iter().filter(|mount| mount.volume.as_ref() == Some(volume.name())) {
            allocations += wanted_allocations(job);
            // If the access mode admits no writer, Berth makes the mounts read-only.
            writers += if mount.read_only || !admits(mode, 1, 1, 1) { 0 } else { wanted_allocations(job) };
            nodes = if job.spec.r#type == JobType::System { NODES.len() } else { nodes };
        }
        !admits(mode, nodes, allocations, writers)
    };
    view.jobs.iter().find(overbooks).map(|job| job.reference())
}

fn is_settled(object: &Object) -> Verdict {
    use Reason::{AsWanted, Finished, RunFailed, WaitingForFirstUse};
    let metadata = object.metadata();
    let is_at_rest = matches!(object.conditions().reason(), Some(AsWanted | Finished | RunFailed | WaitingForFirstUse));
    let is_current = !metadata.is_deleting() && object.observed_generation() == metadata.generation;
    require(is_at_rest && is_current, || describe(object))
}

/// A Transfer or a Backup may fail, but must then have cleaned up.
fn has_ended(object: &Object) -> Verdict {
    let is_over = match object {
        Object::Transfer(transfer) => transfer.status.phase >= TransferPhase::Done,
        Object::Backup(backup) => {
            backup.status.phase >= BackupPhase::Done && !backup.status.verifying && !backup.is_to_be_forgotten()
        }
        _ => true,
    };
    require(is_over && !object.metadata().is_deleting(), || describe(object))
}

fn describe(object: &Object) -> String {
    let deleting = if object.metadata().is_deleting() { " (deleting)" } else { "" };
    let wait = object.conditions().verdict(ConditionType::Ready).err();
    let why = wait.map_or("ready".into(), |wait| format!("{}, {}", wait.reason, wait.message));
    format!("{}{deleting}: {why}", object.reference())
}
