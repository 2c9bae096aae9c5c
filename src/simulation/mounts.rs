//! Simulates CSI's node service, and tracks which tasks really use each disk.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use super::faults::Incident;
use super::storage::refusal;
use super::world::{Check, Milestone, World};
use crate::api::{AccessMode, Assignment, CallError, Code, Name, Usage, Work};
use crate::csi::{NodeCall, NodeRequest, Stats};

pub struct Mount {
    pub disk: Name,
    /// For a target path: the staging path that it comes from.
    pub staging: Option<PathBuf>,
    pub read_only: bool,
    /// The disk was detached while it was mounted here, so no write gets through.
    pub is_severed: bool,
    pub state: MountState,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MountState {
    Sound,
    Dead,
    Hung,
    ReadOnly,
}

/// A running task that can reach a disk.
pub struct User {
    pub node: Name,
    pub allocation: Name,
    pub writes: bool,
    pub work: Option<Work>,
}

impl fmt::Debug for User {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {} on {}", self.allocation, if self.writes { "writing" } else { "reading" }, self.node)
    }
}

impl World {
    pub fn serve_node(&mut self, node: &Name, call: &NodeCall) -> Result<Stats, CallError> {
        let disk = call.disk.as_name();
        let mounts = &self.machines[node].mounts;
        match (&call.request, &call.staging) {
            (NodeRequest::Stage, Some(staging)) => self.mount(node, staging, disk, None, false)?,
            (NodeRequest::Publish { target, read_only }, staging) => {
                if staging.as_ref().is_some_and(|staging| !mounts.contains_key(staging)) {
                    self.violate(Check::CsiOrder, format_args!("{disk} is published on {node} but not staged"));
                }
                self.mount(node, target, disk, staging.clone(), *read_only)?;
            }
            (NodeRequest::Unpublish { target }, _) => {
                let mounting =
                    self.machines[node].running().find(|task| task.mounts.iter().any(|(at, _)| at == target));
                if let Some(allocation) = mounting.map(|task| task.allocation.clone()) {
                    self.violate(Check::NoTeardownUnderUser, format_args!("{disk} is unpublished under {allocation}"));
                }
                self.machine(node).mounts.remove(target);
            }
            (NodeRequest::Unstage, Some(staging)) => {
                if mounts.values().any(|mount| mount.staging.as_ref() == Some(staging)) {
                    self.violate(Check::CsiOrder, format_args!("{disk} is unstaged on {node} while it is published"));
                }
                self.machine(node).mounts.remove(staging);
            }
            (NodeRequest::Stage | NodeRequest::Unstage, None) => {
                self.violate(Check::CsiOrder, format_args!("{disk} has no staging path on {node}"));
            }
            (NodeRequest::Grow { path, .. } | NodeRequest::Stats { path }, _) => {
                mounts.get(path).ok_or_else(|| refusal(Code::NotFound, "nothing is mounted there"))?;
                let usage = Usage { total_bytes: self.storage.disk(disk)?.size.bytes(), ..Usage::default() };
                return Ok(Stats {
                    usage: matches!(call.request, NodeRequest::Stats { .. }).then_some(usage),
                    abnormal: None,
                });
            }
        }
        Ok(Stats::default())
    }

    fn mount(
        &mut self,
        node: &Name,
        path: &Path,
        id: &Name,
        staging: Option<PathBuf>,
        read_only: bool,
    ) -> Result<(), CallError> {
        let traits = self.storage.traits;
        let mounts = &self.machines[node].mounts;
        if mounts.contains_key(path) {
            return Ok(());
        }
        if self.machines[node].ailments.has(Incident::MountsFail) {
            return Err(refusal(Code::Internal, "the mount helper is not installed"));
        }
        let state =
            staging.as_ref().and_then(|staging| mounts.get(staging)).map_or(MountState::Sound, |mount| mount.state);
        let is_severed = staging.as_ref().and_then(|staging| mounts.get(staging)).is_some_and(|mount| mount.is_severed);
        let disk = self.storage.disk(id)?;
        let is_single_node = disk.is_single_node();
        if traits.attaches && !disk.attached.contains(node) {
            if !disk.taken_from.contains(node) {
                self.violate(Check::CsiOrder, format_args!("{id} is mounted on {node} but not attached"));
            }
            return Err(refusal(Code::FailedPrecondition, "the disk is not attached"));
        }
        self.machine(node)
            .mounts
            .insert(path.into(), Mount { disk: id.clone(), staging, read_only, is_severed, state });
        let nodes = self.nodes_mounting(id);
        if is_single_node && nodes.len() > 1 {
            self.violate(Check::OneWriter, format_args!("{id} is for one node, and is mounted on {nodes:?}"));
        }
        Ok(())
    }

    pub fn nodes_mounting(&self, disk: &Name) -> BTreeSet<Name> {
        let is_of_disk = |mount: &Mount| mount.disk == *disk && !mount.is_severed;
        let nodes = self.machines.iter().filter(|(_, machine)| machine.mounts.values().any(is_of_disk));
        nodes.map(|(node, _)| node.clone()).collect()
    }

    pub fn users_of(&self, disk: &Name) -> Vec<User> {
        let mut tasks = Vec::new();
        for (node, machine) in &self.machines {
            for (task, (path, writes)) in machine.running().flat_map(|task| task.mounts.iter().map(move |m| (task, m)))
            {
                if let Some(mount) = machine.mounts.get(path).filter(|mount| mount.disk == *disk && !mount.is_severed) {
                    let node = node.clone();
                    let allocation = task.allocation.clone();
                    tasks.push(User { node, allocation, writes: *writes && !mount.read_only, work: task.work.clone() });
                }
            }
        }
        tasks
    }

    /// Checks the disk's access mode when a task has just started with a mount of `target`.
    pub fn check_users(&mut self, node: &Name, target: &Path) {
        let Some(id) = self.machines[node].mounts.get(target).map(|mount| mount.disk.clone()) else {
            return self.violate(Check::TaskHasItsMounts, format_args!("nothing is mounted on {node} at {target:?}"));
        };
        let mut tasks = self.users_of(&id);
        // A worker that borrows a mount is a guest of the task that has it.
        tasks.retain(|task| task.work.as_ref().is_none_or(|work| work.borrowed.is_none()));
        let Ok(disk) = self.storage.disk(&id) else { return };
        let fills = |work: &Work| matches!(work.assignment, Assignment::Receive { .. } | Assignment::Restore { .. });
        let is_being_filled = tasks.iter().any(|task| task.work.as_ref().is_some_and(fills));
        let mode = if is_being_filled { AccessMode::SingleNodeWriter } else { disk.mode };
        let last_node = disk.last_used_on.replace(node.clone());
        let nodes: BTreeSet<_> = tasks.iter().map(|task| &task.node).collect();
        if !admits(mode, nodes.len(), tasks.len(), tasks.iter().filter(|task| task.writes).count()) {
            self.violate(Check::OneWriter, format_args!("{id} is {mode}, and is used by {tasks:?}"));
        } else if tasks.len() > 1 {
            self.count(node, Milestone::VolumeShared);
        } else if last_node.is_some_and(|last| last != *node) {
            self.count(node, Milestone::VolumeMoved);
        }
    }
}

/// Whether the access mode admits this use. It does not call [`AccessMode::access`], so that a mistake there is caught.
pub fn admits(mode: AccessMode, nodes: usize, tasks: usize, writers: usize) -> bool {
    match mode {
        AccessMode::SingleNodeWriter => tasks <= 1,
        AccessMode::SingleNodeReader => tasks <= 1 && writers == 0,
        AccessMode::SingleNodeMultiWriter => nodes <= 1,
        AccessMode::MultiNodeReader => writers == 0,
        AccessMode::MultiNodeSingleWriter => writers <= 1,
        AccessMode::MultiNodeMultiWriter => true,
    }
}
