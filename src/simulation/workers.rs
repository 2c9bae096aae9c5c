//! Stands in for `berth worker`. It takes its time, believes its assignment, and reports through the server's own code.

use std::sync::Arc;

use tokio::time::{Instant, sleep};

use super::faults::Fault;
use super::machine::Task;
use super::manifests::target;
use super::mounts::MountState;
use super::process::Life;
use super::store::BY_USER;
use super::world::{Check, Milestone, Shared, World};
use crate::api::{Allocation, Assignment, Kind, Name, Reason, StoredBackup, Uid, Upkeep, Upload, Wait, WorkReport};
use crate::cache::Cluster;
use crate::server::work::store_report;
use crate::workload::TaskId;

type Outcome = Result<WorkReport, Wait>;

struct Worker {
    world: Shared,
    node: Name,
    task: Task,
}

/// Runs the task's assignment until the task ends.
pub fn spawn(world: &Shared, node: &Name, id: &TaskId) {
    let task = world.lock().machine(node).tasks[id].clone();
    let Some(work) = task.work.clone() else { return };
    let (ended, id) = (task.ended.clone(), id.clone());
    let worker = Worker { world: world.clone(), node: node.clone(), task };
    tokio::spawn(ended.run_until_cancelled_owned(async move {
        let outcome = worker.carry_out(&work.assignment).await;
        let code = i32::from(outcome.is_err());
        if work.assignment != Assignment::Visit {
            let report =
                outcome.unwrap_or_else(|failure| WorkReport { failure: Some(failure), ..WorkReport::default() });
            worker.report(WorkReport { is_final: true, ..report }).await;
        }
        worker.take_time().await;
        worker.world.lock().end_task(&worker.node, &id, Some(code));
    }));
}

impl World {
    /// The controller at whose desk the worker is known, and its record there.
    fn desk_for(&self, node: &Name, task: &Task) -> Option<(Arc<Cluster>, Life, Arc<Allocation>)> {
        let leader = &self.controllers[&self.leader()?];
        let is_linked = self.machines[node].cut_off_until <= Instant::now() && !leader.life.ended.is_cancelled();
        let cluster = leader.cluster.clone().filter(|_| is_linked)?;
        let record = cluster.view().allocations.get(&target(Kind::Allocation, &task.allocation).key())?.clone();
        Some((cluster, leader.life.clone(), record))
    }

    /// The worker's disk, or nothing while its mount hangs.
    fn disk_of(&self, node: &Name, task: &Task) -> Result<Option<Name>, Wait> {
        let (path, writes) = &task.mounts[0];
        match self.machines[node].mounts.get(path).filter(|mount| !mount.is_severed) {
            Some(mount) if mount.state == MountState::Hung => Ok(None),
            Some(mount) if mount.state == MountState::Sound && !(*writes && mount.read_only) => {
                Ok(Some(mount.disk.clone()))
            }
            Some(mount) if mount.state == MountState::ReadOnly && !writes => Ok(Some(mount.disk.clone())),
            _ => Err(Wait::new(Reason::WorkFailed, "input/output error")),
        }
    }

    /// The allocation and the disk of a sender that the leader would let the receiver meet, and whether it is live.
    fn sender_of(&self, wanted: Uid) -> Option<(Name, Name, bool)> {
        let mut tasks =
            self.machines.iter().flat_map(|(node, machine)| machine.running().map(move |task| (node, task)));
        tasks.find_map(|(node, task)| match task.work.as_ref()?.assignment {
            Assignment::Send { transfer, is_live }
                if transfer == wanted && self.desk_for(node, task)?.2.is_wanted() =>
            {
                Some((task.allocation.clone(), self.disk_of(node, task).ok()??, is_live))
            }
            _ => None,
        })
    }
}

impl Worker {
    async fn take_time(&self) {
        let time = {
            let mut world = self.world.lock();
            let longest = world.pick([30, 300, 3000]).unwrap();
            world.millis(10..=longest)
        };
        sleep(time).await;
    }

    async fn report(&self, report: WorkReport) {
        loop {
            let desk = self.world.lock().desk_for(&self.node, &self.task);
            if let Some((cluster, life, record)) = desk {
                let storing = BY_USER.scope((), store_report(&cluster, &record, report.clone()));
                if let Some(Ok(())) = life.ended.run_until_cancelled(storing).await {
                    return;
                }
            }
            self.take_time().await;
        }
    }

    async fn disk(&self) -> Result<Name, Wait> {
        loop {
            self.take_time().await;
            if let Some(disk) = self.world.lock().disk_of(&self.node, &self.task)? {
                return Ok(disk);
            }
        }
    }

    async fn carry_out(&self, assignment: &Assignment) -> Outcome {
        self.take_time().await;
        if self.world.lock().strikes(Fault::WorkFails, &self.node) {
            let reasons = [Reason::NoSpace, Reason::ProgramMissing, Reason::WorkFailed, Reason::RepositoryUnreachable];
            let choices = if assignment.repository().is_some() { &reasons[..] } else { &reasons[..3] };
            return Err(Wait::new(*self.world.lock().pick(choices).unwrap(), "it has had a bad day"));
        }
        match assignment {
            Assignment::Send { .. } => std::future::pending().await,
            Assignment::Receive { transfer } => self.receive(*transfer).await,
            Assignment::BackUp(upload) => self.upload(upload).await,
            Assignment::Restore { id, .. } => self.restore(id).await,
            Assignment::Upkeep(upkeep) => Ok(self.keep_up(upkeep)),
            Assignment::Visit => {
                self.disk().await?;
                self.world.lock().write_through(&self.node, &self.task.mounts);
                Ok(WorkReport::default())
            }
        }
    }

    /// Each round copies the disk as it was when the round began.
    async fn receive(&self, transfer: Uid) -> Outcome {
        loop {
            let own = self.disk().await?;
            let (sender, content) = {
                let world = self.world.lock();
                let Some(sender) = world.desk_for(&self.node, &self.task).and(world.sender_of(transfer)) else {
                    continue;
                };
                let content = world.data.contents[&sender.1];
                (sender, content)
            };
            self.world.lock().data.write(&own);
            self.disk().await?;
            if self.world.lock().sender_of(transfer).as_ref() != Some(&sender) {
                continue;
            }
            self.world.lock().data.contents.insert(own, content);
            if !sender.2 {
                return Ok(WorkReport::default());
            }
            self.report(WorkReport { caught_up: true, ..WorkReport::default() }).await;
        }
    }

    async fn upload(&self, upload: &Upload) -> Outcome {
        while self.world.lock().data.is_repository_slow {
            self.take_time().await;
        }
        let disk = self.disk().await?;
        let mut world = self.world.lock();
        let earlier = world.data.repository.iter().find(|(_, label)| upload.is_repeat && label.uid == upload.label.uid);
        let id = earlier.map(|(id, _)| id.clone()).unwrap_or_else(|| {
            let id = Name::from(format!("{:08x}", world.data.stored.len()));
            world.data.copy(&disk, &id);
            world.data.repository.insert(id.clone(), upload.label.clone());
            world.data.stored.push((id.clone(), upload.label.clone()));
            world.count(&self.node, Milestone::BackupStored);
            id
        });
        let stored = StoredBackup { id, label: upload.label.clone(), size: None, added: None };
        Ok(WorkReport { backups: vec![stored], ..WorkReport::default() })
    }

    async fn restore(&self, id: &Name) -> Outcome {
        let disk = self.disk().await?;
        self.world.lock().data.write(&disk);
        self.disk().await?;
        let data = &mut self.world.lock().data;
        data.repository
            .get(id)
            .ok_or_else(|| Wait::new(Reason::BackupDamaged, "the repository has no such snapshot"))?;
        data.copy(id, &disk);
        Ok(WorkReport::default())
    }

    fn keep_up(&self, upkeep: &Upkeep) -> WorkReport {
        let mut world = self.world.lock();
        let is_upload = |task: &&Task| matches!(task.work.as_ref().map(|it| &it.assignment), Some(Assignment::BackUp(it)) if it.repository.uid == upkeep.repository.uid);
        let upload = world.machines.values().flat_map(|machine| machine.running()).find(is_upload);
        // Restored records may not know of an upload that is still running.
        if let Some(upload) = upload.filter(|_| upkeep.is_alone && !world.storage.was_restored).cloned() {
            world.violate(Check::OnlyStaleLocksAreCleared, format_args!("{} is still uploading", upload.allocation));
        }
        upkeep.forget.iter().for_each(|id| world.forget_backup(id));
        let listed =
            world.data.repository.iter().filter(|(id, _)| upkeep.list_after.as_ref().is_some_and(|after| *id > after));
        let backups =
            listed.map(|(id, label)| StoredBackup { id: id.clone(), label: label.clone(), size: None, added: None });
        WorkReport { backups: backups.collect(), ..WorkReport::default() }
    }
}
