//! What is done to the cluster. Each fault heals itself, and counts only if its effect was seen.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::{Duration, Instant};

use berth::client::Call;
use fastrand::Rng;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use super::data;
use super::fleet::{CONTROLLERS, Fleet, NODES, holds, path_of, within};
use super::records::Writers;
use crate::support::site::until;

/// How long a run may go on past its time, for each kind of fault to count once.
const OVERTIME: Duration = Duration::from_secs(180);
/// Seconds that a fault is given to show its effect.
const PATIENCE: u64 = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillMember,
    PauseMember,
    CutFollowerFromPeers,
    LoseQuorum,
    KillLeader,
    PauseLeader,
    CutLeaderFromPeers,
    KillAllControllers,
    KillAgent,
    PauseAgent,
    CutAgent,
    KillPlugin,
    Drain,
    Reboot,
    PowerOff,
    CutUntilSwitchedOff,
    DeleteCopy,
    Transfer,
    BackUp,
}

use Fault::{
    BackUp, CutAgent, CutFollowerFromPeers, CutLeaderFromPeers, CutUntilSwitchedOff, DeleteCopy, Drain, KillAgent,
    KillAllControllers, KillLeader, KillMember, KillPlugin, LoseQuorum, PauseAgent, PauseLeader, PauseMember, PowerOff,
    Reboot, Transfer,
};

/// The faults of one lane follow each other, and the lanes run at once.
pub struct Lane {
    pub faults: &'static [Fault],
    /// Milliseconds before each. Where they stop the control plane, the rest is when volumes can move.
    rest: Range<u64>,
}

pub static LANES: [Lane; 7] = [
    Lane { faults: &[KillMember, PauseMember], rest: 1000..9000 },
    Lane {
        faults: &[KillLeader, PauseLeader, CutLeaderFromPeers, CutFollowerFromPeers, LoseQuorum, KillAllControllers],
        rest: 1000..9000,
    },
    Lane { faults: &[KillAgent, PauseAgent, CutAgent, KillPlugin], rest: 500..4000 },
    Lane { faults: &[Drain, Reboot, PowerOff, CutUntilSwitchedOff], rest: 500..4000 },
    Lane { faults: &[DeleteCopy], rest: 200..1500 },
    Lane { faults: &[Transfer], rest: 500..3000 },
    Lane { faults: &[BackUp], rest: 500..3000 },
];

pub struct Storm<'a> {
    fleet: &'a Fleet,
    writers: &'a Writers,
    began: Instant,
    length: Duration,
    /// The nodes that a lane is at work on.
    taken: Mutex<BTreeSet<&'static str>>,
    pub counts: Mutex<BTreeMap<Fault, u32>>,
}

impl<'a> Storm<'a> {
    pub fn new(fleet: &'a Fleet, writers: &'a Writers, length: Duration) -> Self {
        Self { fleet, writers, began: Instant::now(), length, taken: Mutex::default(), counts: Mutex::default() }
    }

    pub fn run_lane(&self, lane: &Lane, dice: &mut Rng) {
        loop {
            // Stopping at once keeps the cause among the last lines of the logs.
            assert_eq!(self.fleet.cloud.violations(), Vec::<String>::new());
            let mut owed = lane.faults.to_vec();
            owed.retain(|fault| !self.counts.lock().contains_key(fault));
            let (overtime, deck) = if owed.is_empty() { (Duration::ZERO, lane.faults) } else { (OVERTIME, &owed[..]) };
            if self.began.elapsed() > self.length + overtime {
                return;
            }
            linger(dice, lane.rest.clone());
            let fault = *dice.choice(deck).unwrap();
            if self.strike(fault, dice) {
                *self.counts.lock().entry(fault).or_default() += 1;
            }
        }
    }

    fn tell(&self, what: &str) {
        eprintln!("{:.3} {:6.1}s {what}", jiff::Timestamp::now(), self.began.elapsed().as_secs_f32());
    }

    fn strike(&self, fault: Fault, dice: &mut Rng) -> bool {
        let Some(victims) = self.choose(fault, dice) else { return false };
        let fleet = self.fleet;
        let victim = victims[0];
        let what = format!("{fault:?} {}", victims.join(" "));
        self.tell(&what);
        let counts = match fault {
            KillMember => self.signal_member(victim, Signal::KILL),
            PauseMember => {
                self.signal_member(victim, Signal::STOP)
                    && linger(dice, 1500..4000)
                    && self.signal_member(victim, Signal::CONT)
            }
            CutFollowerFromPeers => self.cut(victim, &CONTROLLERS, || linger(dice, 2000..5000)),
            LoseQuorum => self.killed(&victims, || linger(dice, 1000..4000)),
            KillLeader => self.killed(&victims, || self.is_replaced(victim)),
            PauseLeader => self.paused(victim, || self.is_replaced(victim) && linger(dice, 0..1500)),
            CutLeaderFromPeers => self.cut(victim, &CONTROLLERS, || self.is_replaced(victim) && linger(dice, 0..1500)),
            KillAllControllers => self.killed(&victims, || linger(dice, 0..2000)),
            KillAgent => self.killed(&victims, || linger(dice, 0..4000)),
            PauseAgent => self.paused(victim, || linger(dice, 1000..5000)),
            CutAgent => self.cut(victim, &CONTROLLERS, || self.writes_while_lost(victim) && linger(dice, 500..2000)),
            KillPlugin => {
                let plugin = fleet.plugin_on(victim).and_then(|pid| Pid::from_raw(pid.cast_signed()));
                plugin.is_some_and(|pid| kill_process(pid, Signal::KILL).is_ok())
            }
            Drain => self.drain(victim),
            Reboot => self.power_cycle(victim, || linger(dice, 0..4000)),
            PowerOff => self.power_cycle(victim, || self.is_fenced_and_left(victim)),
            CutUntilSwitchedOff => self.cut(victim, &CONTROLLERS, || self.is_fenced_and_left(victim)),
            DeleteCopy => self.delete_copy(victim),
            Transfer => data::transfer(fleet, dice),
            BackUp => data::back_up(fleet, dice),
        };
        self.tell(&format!("{what} is over{}", if counts { "" } else { ", and does not count" }));
        if fault != DeleteCopy {
            self.taken.lock().remove(victim);
        }
        counts
    }

    /// A node is chosen only while a volume is attached to it.
    fn choose(&self, fault: Fault, dice: &mut Rng) -> Option<Vec<&'static str>> {
        let mut controllers = CONTROLLERS.to_vec();
        dice.shuffle(&mut controllers);
        let leader = self.fleet.leader_seen_by(dice.usize(..CONTROLLERS.len())).map(|leader| CONTROLLERS[leader]);
        let busy: BTreeSet<_> = self.fleet.cloud.disks().into_iter().flat_map(|disk| disk.attached).collect();
        let mut nodes: Vec<_> = NODES.into_iter().filter(|node| busy.contains(*node)).collect();
        Some(match fault {
            KillMember | PauseMember => controllers[..1].into(),
            CutFollowerFromPeers => vec![controllers.into_iter().find(|name| leader.is_some_and(|it| it != *name))?],
            LoseQuorum => controllers[..2].into(),
            KillLeader | PauseLeader | CutLeaderFromPeers => vec![leader?],
            KillAllControllers => CONTROLLERS.into(),
            DeleteCopy => vec![dice.choice(nodes)?],
            Transfer | BackUp => vec!["a volume"],
            KillAgent | PauseAgent | CutAgent | KillPlugin | Drain | Reboot | PowerOff | CutUntilSwitchedOff => {
                let mut taken = self.taken.lock();
                nodes.retain(|node| !taken.contains(node));
                let node = dice.choice(nodes)?;
                taken.insert(node);
                vec![node]
            }
        })
    }

    fn killed(&self, daemons: &[&str], meanwhile: impl FnOnce() -> bool) -> bool {
        daemons.iter().for_each(|daemon| self.fleet.kill(daemon));
        let counts = meanwhile();
        daemons.iter().for_each(|daemon| self.fleet.revive(daemon));
        counts
    }

    fn paused(&self, daemon: &str, meanwhile: impl FnOnce() -> bool) -> bool {
        self.fleet.signal(daemon, Signal::STOP);
        let counts = meanwhile();
        self.fleet.signal(daemon, Signal::CONT);
        counts
    }

    /// It is for the controller to start a member again that was killed.
    fn signal_member(&self, controller: &str, signal: Signal) -> bool {
        self.fleet.site.lock().member_of(controller).is_some_and(|member| kill_process(member, signal).is_ok())
    }

    fn cut(&self, machine: &str, others: &[&str], meanwhile: impl FnOnce() -> bool) -> bool {
        self.fleet.network.cut(machine, others);
        let counts = meanwhile();
        self.fleet.network.join(machine, others);
        counts
    }

    fn is_replaced(&self, leader: &str) -> bool {
        let witness = CONTROLLERS.iter().position(|name| *name != leader).unwrap();
        within(PATIENCE, || self.fleet.leader_seen_by(witness).is_some_and(|now| CONTROLLERS[now] != leader))
    }

    /// The case that matters most: Berth has given the node up, and its task has not.
    fn writes_while_lost(&self, node: &str) -> bool {
        let lost = within(PATIENCE, || self.fleet.node(node).is_some_and(|it| it["status"]["heartbeating"] == false));
        let before = self.writers.acknowledged_on(node);
        lost && within(2, || self.writers.acknowledged_on(node) > before)
    }

    fn drain(&self, node: &str) -> bool {
        self.fleet.edit_node(node, json!({"drain": true}));
        let drained = within(PATIENCE, || self.fleet.node(node).is_some_and(|node| holds(&node, "Drained")));
        self.fleet.edit_node(node, json!({"drain": false}));
        drained
    }

    /// Nobody types a fence, so this is the FencePolicy's work.
    fn is_fenced_and_left(&self, node: &str) -> bool {
        let is_fenced = || self.fleet.node(node).is_some_and(|node| node["status"]["fence"]["by"] == "Power");
        let is_left = || self.fleet.cloud.disks().iter().all(|disk| !disk.attached.contains(node));
        within(PATIENCE, is_fenced) && within(PATIENCE, is_left)
    }

    fn power_cycle(&self, node: &str, while_off: impl FnOnce() -> bool) -> bool {
        // Cut first, because a machine that loses power closes no connection.
        let counts = self.cut(node, &CONTROLLERS, || {
            self.fleet.assert_running(node);
            self.fleet.cut_power(node);
            while_off()
        });
        self.fleet.restore_power(node);
        until(&format!("{node} runs its plugin again"), || self.fleet.plugin_on(node).is_some());
        counts
    }

    /// Keeps volumes on the move, so that the other faults strike between the steps.
    fn delete_copy(&self, node: &str) -> bool {
        let all = self.fleet.list("allocations").unwrap_or_default();
        let copy = all.iter().find(|copy| copy["spec"]["job"] == "writer" && copy["spec"]["node"] == node);
        let name = copy.and_then(|copy| copy["metadata"]["name"].as_str());
        name.is_some_and(|name| self.fleet.ask_any(Call::delete(path_of(&format!("allocations/{name}")))).is_some())
    }
}

/// Lets some milliseconds pass, which is all that most faults need in order to count.
fn linger(dice: &mut Rng, milliseconds: Range<u64>) -> bool {
    std::thread::sleep(Duration::from_millis(dice.u64(milliseconds)));
    true
}
