//! Checks that once a bounded time has passed, whatever reads Ready or healthy is so. The records are judged by the
//! simulated machines and disks alone.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::sleep;

use super::faults::Incident;
use super::machine::{Machine, Task};
use super::manifests::{CONTROLLER_JOB, NODE_JOB};
use super::mounts::MountState;
use super::site::Site;
use super::world::{Check, World};
use crate::api::{JobType, Name, Volume};
use crate::view::View;

/// The longest outage of a controller or an agent, and then the time in which Berth must notice a fault. The slowest to
/// notice is a hung disk on an idle node.
const BOUND: Duration = Duration::from_secs(60 + 90);
/// A task may have exited a moment ago, so a claim counts as false only if it is so at each of a few looks.
const LOOKS: usize = 3;
const BETWEEN_LOOKS: Duration = Duration::from_millis(1700);

impl Site {
    /// Lets no new fault strike and repairs none, and then compares the records with the world.
    pub async fn check_truth(&self) {
        self.note("leaves everything as it is");
        self.world.lock().end_passing_faults();
        sleep(BOUND).await;
        let mut lasting = self.read(|view, world| world.false_claims(view)).await;
        for _ in 1..LOOKS {
            sleep(BETWEEN_LOOKS).await;
            let now = self.read(|view, world| world.false_claims(view)).await;
            lasting.retain(|claim| now.contains(claim));
        }
        if let Some(claim) = lasting.first() {
            self.world.lock().violate(Check::StatusIsTrue, claim);
            std::future::pending().await
        }
    }
}

impl Machine {
    /// Whether the task runs, and each of its mounts does what the task needs of it.
    fn is_working(&self, task: &Task) -> bool {
        task.is_running() && task.mounts.iter().all(|(path, writes)| self.is_sound(path, *writes))
    }

    fn is_sound(&self, path: &std::path::Path, writes: bool) -> bool {
        self.mounts.get(path).is_some_and(|mount| match mount.state {
            MountState::Sound => true,
            MountState::ReadOnly => !writes,
            MountState::Dead | MountState::Hung => false,
        })
    }
}

impl World {
    fn false_claims(&self, view: &View) -> BTreeSet<String> {
        let working = || self.machines.values().flat_map(|it| it.tasks.values().filter(|task| it.is_working(task)));
        let copies = |job: &str| working().filter(|task| task.job == job).count();
        let mut claims = BTreeSet::new();
        let mut require = |holds: bool, claim: String| {
            if !holds {
                claims.insert(claim);
            }
        };
        for node in view.nodes.iter() {
            let machine = &self.machines[node.name()];
            let is_failing =
                [Incident::AgentDiskFills, Incident::AgentDiskHangs].iter().any(|it| machine.ailments.has(*it));
            require(
                !node.is_ready() || machine.power.is_some() && !is_failing,
                format!("{} reads Ready", node.reference()),
            );
            let has_plugin = machine.running().any(|task| task.job == NODE_JOB);
            let says_so = node.status.plugins.iter().any(|plugin| plugin.healthy);
            require(!says_so || has_plugin, format!("{} says that its plugin is healthy", node.reference()));
        }
        for allocation in view.allocations.iter().filter(|it| it.is_ready() || it.is_healthy_plugin()) {
            let runs = working().any(|task| task.allocation == *allocation.name());
            require(runs, format!("{} reads Ready or healthy", allocation.reference()));
        }
        for job in view.jobs.iter().filter(|job| job.spec.r#type != JobType::Batch) {
            let claimed = if job.is_ready() { job.status.desired } else { job.status.ready };
            require(copies(job.name()) >= claimed as usize, format!("{} claims {claimed} copies", job.reference()));
        }
        for plugin in view.plugins.iter() {
            let status = &plugin.status;
            let controllers = copies(if self.storage.traits.is_monolith { NODE_JOB } else { CONTROLLER_JOB });
            let (claimed_controllers, claimed_nodes) = match plugin.is_ready() {
                true => (status.controllers_expected, status.nodes_expected),
                false => (status.controllers_healthy, status.nodes_healthy),
            };
            let holds = controllers >= claimed_controllers as usize && copies(NODE_JOB) >= claimed_nodes as usize;
            require(
                holds,
                format!("{} claims {claimed_controllers} controllers and {claimed_nodes} nodes", plugin.reference()),
            );
        }
        for attachment in view.attachments.iter().filter(|attachment| attachment.is_ready()) {
            let is_on = self.machines[&attachment.spec.node].power.is_some();
            require(is_on, format!("{} reads Ready", attachment.reference()));
        }
        for volume in view.volumes.iter().filter(|volume| volume.is_ready()) {
            require(self.can_be_used(volume), format!("{} reads Ready", volume.reference()));
        }
        claims
    }

    /// Whether a machine that is on can reach the volume's disk, and every task that uses it has a sound mount.
    fn can_be_used(&self, volume: &Volume) -> bool {
        let id: Name = volume.disk().map(|id| id.as_name().clone()).unwrap_or_default();
        // A restored record may name a disk that has been deleted since. Nothing but its next use can show that.
        let Some(disk) = self.storage.disks.get(&id) else { return self.storage.was_restored };
        let mut on = self.machines.values().filter(|machine| machine.power.is_some());
        let is_reached =
            disk.place.is_empty() || on.any(|machine| self.storage.traits.place_of(&machine.node) == disk.place);
        let has_sound_mounts = self.machines.values().all(|machine| {
            let used = machine.running().flat_map(|task| &task.mounts);
            let mut of_disk = used.filter(|(path, _)| machine.mounts.get(path).is_some_and(|mount| mount.disk == id));
            of_disk.all(|(path, writes)| machine.is_sound(path, *writes))
        });
        is_reached && has_sound_mounts
    }
}
