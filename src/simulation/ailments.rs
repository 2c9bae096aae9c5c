//! Faults that last, as those of real machines and drivers do: a full disk, a full pool, a mount that has gone bad.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::faults::Incident;
use super::mounts::MountState;
use super::process::Process;
use super::world::World;
use crate::api::Topology;

/// Longer than any run, so that only the end of the faults ends the ailment.
const FOR_GOOD: Duration = Duration::from_secs(86_400);

/// A machine's ailments, each with the time at which it ends.
#[derive(Default)]
pub struct Ailments(Vec<(Incident, Instant)>);

impl Ailments {
    pub fn has(&self, ailment: Incident) -> bool {
        self.0.iter().any(|(own, until)| *own == ailment && Instant::now() < *until)
    }

    pub fn add(&mut self, ailment: Incident) {
        self.0.push((ailment, Instant::now() + FOR_GOOD));
    }

    pub fn heal(&mut self) {
        self.0.clear();
    }
}

impl World {
    /// Gives the machine an ailment, which half of the time ends by itself.
    pub fn afflict(&mut self, node: &str, ailment: Incident) {
        let length = if self.chance(0.5) { self.outage() } else { FOR_GOOD };
        self.machine(node).ailments.0.push((ailment, Instant::now() + length));
    }

    /// Makes every mount go bad of one disk that a task on the machine writes to.
    pub fn spoil_mount(&mut self, node: &str, state: MountState) -> Option<()> {
        let is_written =
            |disk: &&crate::api::Name| self.users_of(disk).iter().any(|user| user.node == node && user.writes);
        let disks: Vec<_> = self.storage.disks.keys().filter(is_written).cloned().collect();
        let disk = self.pick(disks)?;
        let mounts = self.machine(node).mounts.values_mut();
        mounts
            .filter(|mount| mount.disk == disk && mount.state != MountState::Dead)
            .for_each(|mount| mount.state = state);
        Some(())
    }

    pub fn is_pool_full(&self, place: &Topology) -> bool {
        let mut full = self.machines.values().filter(|machine| machine.ailments.has(Incident::PoolFills));
        full.any(|machine| self.storage.traits.place_of(&machine.node) == *place)
    }

    /// Ends the ailments that an operator can end. A mount that is dead or read-only stays so until it is mounted again.
    pub fn heal(&mut self) {
        for machine in self.machines.values_mut() {
            machine.ailments.heal();
            let hung = machine.mounts.values_mut().filter(|mount| mount.state == MountState::Hung);
            hung.for_each(|mount| mount.state = MountState::Sound);
        }
    }
}

impl Process {
    /// Waits for as long as the machine's own disk hangs, and then says whether it is full.
    pub async fn use_disk(&self) -> std::io::Result<()> {
        let has = |ailment| self.world.lock().machine(&self.name).ailments.has(ailment);
        while has(Incident::AgentDiskHangs) {
            sleep(Duration::from_secs(1)).await;
            self.step().await;
        }
        if has(Incident::AgentDiskFills) { Err(std::io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }
}
