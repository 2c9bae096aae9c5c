//! The faults that the simulation injects. Each run has only some, so that one does not hide what another would show.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::machine::Machine;
use super::mounts::MountState;
use super::site::{CONTROLLERS, Site};
use super::world::{NODES, World};
use crate::api::{Kind, Name};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    WriteLost,
    WriteReplyLost,
    WriteLandsLate,
    WriteAnsweredLate,
    LinkBreaks,
    LinkStalls,
    CallFails,
    CallFailsAfterLanding,
    CallHangs,
    CallReplyLost,
    CallIsSlow,
    CallLandsLate,
    ProbeFails,
    EngineFails,
    JournalFails,
    TaskIgnoresStop,
    WorkFails,
    SwitchIsSlow,
    SwitchFails,
    /// The switch says that it has cut the power, and has not.
    SwitchLies,
    /// The fence agent fails, and the power goes off afterwards.
    SwitchActsLate,
}

const LONG_PARTITION: Duration = Duration::from_secs(55);

/// Each fault, with the highest chance that a run may give it of striking at each opportunity.
pub const WEATHER: [(Fault, f64); 21] = [
    (Fault::WriteLost, 0.04),
    (Fault::WriteReplyLost, 0.04),
    (Fault::WriteLandsLate, 0.04),
    (Fault::WriteAnsweredLate, 0.03),
    (Fault::LinkBreaks, 0.01),
    (Fault::LinkStalls, 0.03),
    (Fault::CallFails, 0.2),
    (Fault::CallFailsAfterLanding, 0.2),
    (Fault::CallHangs, 0.1),
    (Fault::CallReplyLost, 0.15),
    (Fault::CallIsSlow, 0.3),
    (Fault::CallLandsLate, 0.25),
    (Fault::ProbeFails, 0.2),
    (Fault::EngineFails, 0.05),
    (Fault::JournalFails, 0.03),
    (Fault::TaskIgnoresStop, 0.5),
    (Fault::WorkFails, 0.3),
    (Fault::SwitchIsSlow, 0.6),
    (Fault::SwitchFails, 0.4),
    (Fault::SwitchLies, 0.9),
    (Fault::SwitchActsLate, 0.9),
];

/// A fault that the run triggers at a time of its choosing, unlike a [`Fault`], which strikes during an operation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Incident {
    ControllerCrashes,
    AgentCrashes,
    WatchLags,
    WatchIsCompacted,
    StoreOutOfReach,
    TwoLeaders,
    Partition,
    Reboot,
    PowerOff,
    PowerOn,
    Fence,
    MachineReplaced,
    TaskCrashes,
    PluginCrashes,
    Restore,
    LiveNodeFenced,
    AgentCloned,
    AgentOutdated,
    TaskRecordDamaged,
    ControllerClockSteps,
    AgentClockSteps,
    AgentDiskFills,
    AgentDiskHangs,
    /// The storage at the node has no room for a new disk.
    PoolFills,
    /// The node lacks what the driver needs in order to mount.
    MountsFail,
    MountDies,
    MountHangs,
    MountTurnsReadOnly,
    /// The agent is stopped in good order, as for an upgrade.
    AgentLeaves,
    AgentFreezes,
    ControllerFreezes,
    /// A partition that outlasts a watchdog's lease.
    LongPartition,
}

impl Incident {
    pub const ALL: [Self; 32] = [
        Self::ControllerCrashes,
        Self::AgentCrashes,
        Self::WatchLags,
        Self::WatchIsCompacted,
        Self::StoreOutOfReach,
        Self::TwoLeaders,
        Self::Partition,
        Self::Reboot,
        Self::PowerOff,
        Self::PowerOn,
        Self::Fence,
        Self::MachineReplaced,
        Self::TaskCrashes,
        Self::PluginCrashes,
        Self::Restore,
        Self::LiveNodeFenced,
        Self::AgentCloned,
        Self::AgentOutdated,
        Self::TaskRecordDamaged,
        Self::ControllerClockSteps,
        Self::AgentClockSteps,
        Self::AgentDiskFills,
        Self::AgentDiskHangs,
        Self::PoolFills,
        Self::MountsFail,
        Self::MountDies,
        Self::MountHangs,
        Self::MountTurnsReadOnly,
        Self::AgentLeaves,
        Self::AgentFreezes,
        Self::ControllerFreezes,
        Self::LongPartition,
    ];
}

impl World {
    pub fn pick_weather(&mut self) {
        for node in NODES {
            self.machine(node).hardware.pace = 0.96 + 0.08 * self.dice.f64();
        }
        for (fault, most) in WEATHER {
            if self.chance(0.35) {
                self.weather.insert(fault, most * self.dice.f64());
            }
        }
    }

    pub fn leader(&self) -> Option<Name> {
        let mut controllers = self.controllers.iter();
        controllers.find(|(_, controller)| self.records.term == Some(controller.term)).map(|(name, _)| name.clone())
    }
}

impl Site {
    /// Makes the incident happen. It is counted only if it found something to hit.
    pub async fn strike(&mut self, incident: Incident) -> Option<()> {
        if matches!(incident, Incident::Fence | Incident::LiveNodeFenced | Incident::PowerOff) {
            // Bring one machine back first, or most runs would soon have no machine left.
            let spare = self.world.lock().pick(NODES)?;
            self.power_on(spare);
            self.make_room().await;
        }
        let node = self.world.lock().busy_node();
        let whom = match incident {
            Incident::Fence => {
                self.fence(node).await;
                node.into()
            }
            Incident::LiveNodeFenced => self.fence_live(node).await.then(|| node.into())?,
            Incident::AgentCloned => {
                let lifetime = self.world.lock().millis(1000..=60_000);
                self.clone_machine(node, lifetime).await?
            }
            Incident::AgentOutdated => {
                let outage = self.world.lock().millis(1000..=60_000);
                self.outdate_agent(node, outage);
                node.into()
            }
            Incident::MachineReplaced => {
                self.replace_machine(node).await?;
                node.into()
            }
            Incident::Restore => {
                self.backup.as_ref()?;
                self.restore().await;
                "user".into()
            }
            Incident::Reboot | Incident::PowerOn => {
                if incident == Incident::Reboot {
                    self.world.lock().power_off(node);
                }
                let is_off = |node: &&str| self.world.lock().machine(node).power.is_none();
                let node = [node].into_iter().chain(NODES).find(is_off)?;
                self.power_on(node);
                node.into()
            }
            _ => self.world.lock().strike(incident, node)?,
        };
        self.world.lock().count(&whom, incident);
        Some(())
    }

    /// Makes the leader act as a later release than the agent. After `upgraded_after` the agent is upgraded, which
    /// restarts it.
    pub fn outdate_agent(&self, node: &str, upgraded_after: Duration) {
        self.world.lock().machine(node).agent_is_outdated = true;
        let world = self.world.clone();
        let node = Name::new(node);
        tokio::spawn(async move {
            sleep(upgraded_after).await;
            let mut world = world.lock();
            let machine = world.machine(&node);
            machine.agent_is_outdated = false;
            machine.agent.ended.cancel();
        });
    }

    /// Another machine, with an empty data folder, takes the name.
    async fn replace_machine(&mut self, node: &str) -> Option<()> {
        self.fence(node).await;
        let target = super::manifests::target(Kind::Node, node);
        self.read(|view, _| view.object(&target)).await?;
        // The backup is dropped because it knows only the old machine. After a restore, the new machine could join only
        // through a fence that is not true.
        self.backup = None;
        let mut world = self.world.lock();
        let old = world.machine(node);
        *old = Machine::new(node, old.predecessors + 1);
        drop(world);
        self.power_on(node);
        Some(())
    }
}

impl World {
    /// Makes the incident happen, and returns the name of the controller or machine that it hit.
    fn strike(&mut self, incident: Incident, node: &str) -> Option<Name> {
        let outage = self.outage();
        let steps = self.dice.u32(1..=40);
        let until = Instant::now() + outage;
        let anyone = self.pick(CONTROLLERS)?.into();
        let name = self.leader().filter(|_| incident == Incident::TwoLeaders || self.chance(0.8)).unwrap_or(anyone);
        let memory = self.records.memory.clone();
        let controller = self.controllers.get_mut(&name)?;
        match incident {
            Incident::ControllerCrashes => controller.life.crash_after(steps),
            Incident::ControllerClockSteps => self.step_clock(&name),
            Incident::WatchLags => controller.lags_until = until,
            Incident::StoreOutOfReach => controller.cut_off_until = until,
            Incident::ControllerFreezes => (controller.cut_off_until, controller.frozen_until) = (until, until),
            Incident::WatchIsCompacted => {
                controller.lags_until = until;
                tokio::spawn(async move {
                    sleep(outage.mul_f64(0.9)).await;
                    // The ledger watches the same store, and must first see what was written in this instant.
                    let revision = memory.revision();
                    sleep(Duration::from_millis(1)).await;
                    memory.compact(revision);
                });
            }
            Incident::TwoLeaders => {
                let expired = memory.expire_leader()?;
                self.records.term = None;
                tokio::spawn(async move {
                    sleep(outage).await;
                    expired.tell();
                });
            }
            _ => return self.strike_machine(incident, node, until, steps).map(|()| node.into()),
        }
        Some(name)
    }

    fn strike_machine(&mut self, incident: Incident, node: &str, until: Instant, steps: u32) -> Option<()> {
        let machine = self.machine(node);
        machine.power.as_ref()?;
        match incident {
            Incident::AgentCrashes => machine.agent.crash_after(steps),
            Incident::AgentLeaves => machine.agent_told_to_leave.cancel(),
            Incident::AgentFreezes => machine.hardware.frozen_until = until,
            Incident::LongPartition => {
                machine.cut_off_until = machine.cut_off_until.max(Instant::now() + LONG_PARTITION)
            }
            Incident::Partition => machine.cut_off_until = machine.cut_off_until.max(until),
            Incident::PowerOff => self.power_off(node),
            Incident::AgentClockSteps => self.step_clock(node),
            Incident::AgentDiskFills | Incident::AgentDiskHangs | Incident::PoolFills | Incident::MountsFail => {
                self.afflict(node, incident)
            }
            Incident::MountDies => self.spoil_mount(node, MountState::Dead)?,
            Incident::MountHangs => self.spoil_mount(node, MountState::Hung)?,
            Incident::MountTurnsReadOnly => self.spoil_mount(node, MountState::ReadOnly)?,
            Incident::TaskRecordDamaged => {
                let tasks: Vec<_> = machine.tasks.keys().cloned().collect();
                let victim = self.pick(tasks)?;
                let unreadable_for = self.millis(0..=90_000);
                let restarts_agent = self.chance(0.7);
                let machine = self.machine(node);
                machine.tasks.get_mut(&victim)?.damage_record(unreadable_for);
                if restarts_agent {
                    machine.agent.ended.cancel();
                }
            }
            _ => {
                let running = machine.tasks.iter().filter(|(_, task)| task.is_running());
                let victims =
                    running.filter(|(_, task)| task.plugin.is_some() == (incident == Incident::PluginCrashes));
                let victims: Vec<_> = victims.map(|(id, _)| id.clone()).collect();
                let victim = self.pick(victims)?;
                self.end_task(node, &victim, Some(1));
            }
        }
        Some(())
    }
}
