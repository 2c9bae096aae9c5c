//! Power switches that are slow, fail or lie, and watchdogs on clocks that drift.

use std::io;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{Instant, sleep, sleep_until};

use super::faults::Fault;
use super::process::{Life, Process};
use super::site::{NODE_TIMEOUT, power_on};
use super::world::{Check, Milestone, Shared, World};
use crate::agent::{FenceAgentRun, Fencing};
use crate::api::{Name, Sensitive, Span};

/// A command that a switch has taken may be carried out this long after the fence agent has given up on it.
const LATEST_LANDING_MILLIS: u64 = 4000;
/// Once the faults have ended, an operator turns a machine on again this long after it was switched off.
const OPERATOR_COMES_AFTER: Duration = Duration::from_secs(20);

/// What a machine has for being fenced.
pub struct Hardware {
    /// How fast its monotonic clock and its watchdog run, beside the controllers' clocks.
    pub pace: f64,
    /// While the watchdog is armed, when it resets the machine.
    pub resets_at: Option<Instant>,
    timeout: Duration,
    /// The agent that has the device open.
    holder: Option<Life>,
    pub has_watchdog: bool,
    /// Its switch is another machine's, and that one is off.
    pub is_miswired: bool,
    /// Its agent is stopped until then, though its tasks run on.
    pub frozen_until: Instant,
    /// When the leader of the current term last took a message on its link.
    pub attended: Option<Instant>,
}

impl Hardware {
    pub fn new() -> Self {
        Self {
            pace: 1.0,
            resets_at: None,
            timeout: Duration::ZERO,
            holder: None,
            has_watchdog: true,
            is_miswired: false,
            frozen_until: Instant::now(),
            attended: None,
        }
    }

    fn feed(&mut self) {
        self.resets_at = self.resets_at.map(|_| Instant::now() + self.timeout.div_f64(self.pace));
    }

    pub fn lose_power(&mut self) {
        (self.resets_at, self.holder) = (None, None);
    }
}

impl Process {
    /// A point at which the agent may turn out to have been paused.
    pub async fn thaw(&self) {
        loop {
            let frozen_until = self.world.lock().machine(&self.name).hardware.frozen_until;
            if frozen_until <= Instant::now() {
                return self.step().await;
            }
            sleep_until(frozen_until).await;
        }
    }

    /// Resets the machine when its watchdog runs out. The kernel feeds the device once more when its holder dies.
    async fn run_watchdog(self) {
        let mut is_held = true;
        loop {
            let Some(resets_at) = self.world.lock().machine(&self.name).hardware.resets_at else { return };
            tokio::select! {
                biased;
                () = sleep_until(resets_at) => {}
                () = self.life.ended.cancelled(), if is_held => {
                    is_held = false;
                    self.world.lock().machine(&self.name).hardware.feed();
                }
            }
            {
                let mut world = self.world.lock();
                let hardware = &world.machine(&self.name).hardware;
                if hardware.holder.as_ref().is_none_or(|holder| !holder.is(&self.life)) {
                    return;
                }
                if hardware.resets_at.is_none_or(|at| at > Instant::now()) {
                    continue;
                }
                world.count(&self.name, Milestone::MachineReset);
                world.power_off(&self.name);
            }
            return power_on(&self.world, &self.name);
        }
    }

    async fn switch(&self, action: &str, plug: &Name) -> i32 {
        let strikes = |fault| self.world.lock().strikes(fault, &self.name);
        let longest = if strikes(Fault::SwitchIsSlow) { 30_000 } else { 300 };
        let delay = self.world.lock().millis(1..=longest);
        sleep(delay).await;
        self.step().await;
        if strikes(Fault::SwitchFails) {
            return 1;
        }
        let (is_on, is_miswired) = {
            let mut world = self.world.lock();
            let machine = world.machine(plug);
            (machine.power.is_some(), machine.hardware.is_miswired)
        };
        match action {
            "status" if is_on && !is_miswired => return 0,
            "status" => return 2,
            "off" if is_miswired || strikes(Fault::SwitchLies) => {}
            "off" if strikes(Fault::SwitchActsLate) => {
                let (world, plug) = (self.world.clone(), plug.clone());
                let delay = world.lock().millis(0..=LATEST_LANDING_MILLIS);
                tokio::spawn(async move {
                    sleep(delay).await;
                    cut_power(&world, &plug);
                });
                return 1;
            }
            "off" => cut_power(&self.world, plug),
            "on" => {
                self.world.lock().count(plug, Milestone::SwitchedOn);
                power_on(&self.world, plug);
            }
            _ => {}
        }
        0
    }
}

fn cut_power(shared: &Shared, node: &Name) {
    let mut world = shared.lock();
    world.check_is_given_up(node);
    world.count(node, Milestone::SwitchedOff);
    world.power_off(node);
    if world.faults_have_ended {
        let (shared, node) = (shared.clone(), node.clone());
        tokio::spawn(async move {
            sleep(OPERATOR_COMES_AFTER).await;
            power_on(&shared, &node);
        });
    }
}

impl World {
    fn check_is_given_up(&mut self, node: &Name) {
        let silence = self.machine(node).hardware.attended.map(|at| at.elapsed());
        if let Some(silence) = silence.filter(|silence| *silence < NODE_TIMEOUT - Duration::from_millis(100)) {
            self.violate(Check::OnlyLostNodesAreSwitchedOff, format_args!("{node} was in service {silence:?} ago"));
        }
    }
}

#[async_trait]
impl Fencing for Process {
    fn lease_clock(&self) -> Duration {
        let mut world = self.world.lock();
        let machine = world.machine(&self.name);
        Duration::from_secs(1) + machine.booted.elapsed().mul_f64(machine.hardware.pace)
    }

    async fn check_watchdog(&self, _: &str) -> io::Result<()> {
        let has_watchdog = self.world.lock().machine(&self.name).hardware.has_watchdog;
        if has_watchdog { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
    }

    async fn arm_watchdog(&self, device: &str, timeout: Span) -> io::Result<Span> {
        self.thaw().await;
        self.check_watchdog(device).await?;
        let mut world = self.world.lock();
        world.note(&self.name, "arms its watchdog");
        let hardware = &mut world.machine(&self.name).hardware;
        (hardware.timeout, hardware.resets_at, hardware.holder) =
            (timeout.0, Some(Instant::now()), Some(self.life.clone()));
        hardware.feed();
        tokio::spawn(self.clone().run_watchdog());
        Ok(timeout)
    }

    async fn feed_watchdog(&self) -> io::Result<()> {
        self.thaw().await;
        let mut world = self.world.lock();
        let hardware = &mut world.machine(&self.name).hardware;
        if hardware.holder.as_ref().is_some_and(|holder| holder.is(&self.life)) {
            hardware.feed();
        }
        Ok(())
    }

    async fn disarm_watchdog(&self, _: &str) -> io::Result<()> {
        self.thaw().await;
        let mut world = self.world.lock();
        let is_cut_off = world.machine(&self.name).silence() > NODE_TIMEOUT / 2;
        if world.machine(&self.name).hardware.resets_at.is_some() && is_cut_off {
            world.count(&self.name, Milestone::MachineSpared);
        }
        world.note(&self.name, "disarms its watchdog");
        world.machine(&self.name).hardware.lose_power();
        Ok(())
    }

    async fn run_fence_agent(&self, _: &[String], input: Sensitive, until: Duration) -> io::Result<FenceAgentRun> {
        self.thaw().await;
        let option = |name: &str| input.expose().lines().find_map(|line| line.strip_prefix(name)).unwrap();
        let left = until.checked_sub(self.lease_clock()).ok_or(io::ErrorKind::TimedOut)?;
        let left = left.div_f64(self.world.lock().machine(&self.name).hardware.pace);
        let code = tokio::time::timeout(left, self.switch(option("action="), &option("plug=").into())).await?;
        Ok(FenceAgentRun { code, output: String::new() })
    }
}
