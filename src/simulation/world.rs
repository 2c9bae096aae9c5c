//! Everything that outlives a crash: disks, machines and the store, with the random generator, the trace and the first
//! violation of a check.

use std::collections::BTreeMap;
use std::fmt::{self, Debug, Display};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::clocks::WallClock;
use super::data::Data;
use super::faults::Fault;
use super::ledger::Ledger;
use super::machine::Machine;
use super::plugin::Fate;
use super::site::Controller;
use super::storage::{Storage, Traits};
use super::store::Records;
use crate::api::{Name, Timestamp};

pub const NODES: [&str; 3] = ["n0", "n1", "n2"];
const START: Timestamp = Timestamp::from_millis(1_800_000_000_000);

pub type Shared = Arc<Mutex<World>>;

/// The guarantees that the simulation checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    /// No more tasks use a disk, or write to it, than its access mode admits.
    OneWriter,
    /// Calls come in the order create, attach, stage, publish, and their undos in the reverse order.
    CsiOrder,
    /// Nothing is unpublished or detached under a running task, unless its node's silence allows that.
    NoTeardownUnderUser,
    TaskHasItsMounts,
    OneNodePlugin,
    /// No task of an allocation runs twice at once, on one machine or on two.
    RunsOnce,
    NoUnaskedDeletion,
    /// No call of an earlier owner destroys a disk or snapshot that has been adopted.
    AdopterKeepsItsDisk,
    /// A record goes before its disk or snapshot only if that is retained or abandoned.
    RecordOutlastsItsDisk,
    /// A schedule deletes a snapshot only once as many newer ones as it is to keep have been ready.
    NewestSnapshotsKept,
    /// A Volume gets another disk only if that holds what was asked for, and nothing can write to either.
    SwitchLosesNothing,
    /// A backup is removed only if a user has asked for that, or its schedule has made a later one.
    LastBackupKept,
    /// A round of upkeep is told that it is alone in the repository only if it is.
    OnlyStaleLocksAreCleared,
    /// A switch cuts no machine's power within a node timeout of its last being in service.
    OnlyLostNodesAreSwitchedOff,
    /// A message arrives as it was sent, and an order that cannot be read fails alone.
    MessagesAreRead,
    DeposedLeaderIsMute,
    /// No role panics, gives up, or spins.
    RolesKeepRunning,
    /// The sweep finds nothing to do, so every change has woken all the records that it bears on.
    NoMissedWakeUp,
    /// Once a bounded time has passed, whatever reads Ready or healthy is so.
    StatusIsTrue,
    Converges,
    FallsSilent,
    LeaksNothing,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Violation {
    pub check: Check,
    pub at: Duration,
    pub what: String,
}

impl Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?} at {:.3}s: {}", self.check, self.at.as_secs_f64(), self.what)
    }
}

/// What must happen now and then for the checks to mean anything.
#[derive(Clone, Copy, Debug)]
pub enum Milestone {
    VolumeMoved,
    VolumeShared,
    NodeCutOff,
    DiskDeleted,
    DiskGrown,
    DiskCopied,
    DiskAdopted,
    SnapshotDeleted,
    SnapshotPruned,
    OrderFromLaterRelease,
    OrderAbridged,
    UnreadableRecordMet,
    OtherDriverAnswered,
    DeposedCommitRefused,
    Relisted,
    PlaceRefused,
    MistakeCorrected,
    SwitchedAfterMove,
    SwitchedAfterRestore,
    BackupStored,
    BackupPruned,
    SwitchedOff,
    SwitchedOn,
    MachineReset,
    MachineSpared,
    FencedBySwitch,
    FencedByWatchdog,
}

impl Milestone {
    pub const ALL: [Self; 27] = [
        Self::VolumeMoved,
        Self::VolumeShared,
        Self::NodeCutOff,
        Self::DiskDeleted,
        Self::DiskGrown,
        Self::DiskCopied,
        Self::DiskAdopted,
        Self::SnapshotDeleted,
        Self::SnapshotPruned,
        Self::OrderFromLaterRelease,
        Self::OrderAbridged,
        Self::UnreadableRecordMet,
        Self::OtherDriverAnswered,
        Self::DeposedCommitRefused,
        Self::Relisted,
        Self::PlaceRefused,
        Self::MistakeCorrected,
        Self::SwitchedAfterMove,
        Self::SwitchedAfterRestore,
        Self::BackupStored,
        Self::BackupPruned,
        Self::SwitchedOff,
        Self::SwitchedOn,
        Self::MachineReset,
        Self::MachineSpared,
        Self::FencedBySwitch,
        Self::FencedByWatchdog,
    ];
}

pub type Counts = BTreeMap<String, u64>;

pub struct World {
    pub dice: fastrand::Rng,
    pub storage: Storage,
    pub data: Data,
    /// The machines by name. Each has the name of its node, unless it runs a cloned agent.
    pub machines: BTreeMap<Name, Machine>,
    pub controllers: BTreeMap<Name, Controller>,
    pub records: Records,
    pub ledger: Ledger,
    pub wall_clocks: BTreeMap<Name, WallClock>,
    /// The faults that may strike, each with its chance at every opportunity.
    pub weather: BTreeMap<Fault, f64>,
    pub faults_have_ended: bool,
    /// How long a process stays down, if that is not left to chance.
    pub fixed_downtime: Option<Duration>,
    /// The fate of the next call of each method, which overrides the random faults in `weather`.
    pub script: Vec<(&'static str, Fate)>,
    pub counts: Counts,
    pub trace: Option<Vec<String>>,
    pub violation: Option<Violation>,
    pub violated: CancellationToken,
    began: Instant,
}

impl World {
    pub fn new(dice: fastrand::Rng, traits: Traits, is_traced: bool) -> Shared {
        Arc::new(Mutex::new(Self {
            dice,
            storage: Storage::new(traits),
            data: Data::default(),
            machines: NODES.map(|name| (name.into(), Machine::new(name, 0))).into(),
            controllers: BTreeMap::new(),
            records: Records::new(),
            ledger: Ledger::new(),
            wall_clocks: BTreeMap::new(),
            weather: BTreeMap::new(),
            faults_have_ended: false,
            fixed_downtime: None,
            script: Vec::new(),
            counts: Counts::new(),
            trace: is_traced.then(Vec::new),
            violation: None,
            violated: CancellationToken::new(),
            began: Instant::now(),
        }))
    }

    /// The true time, whatever the hosts' clocks say.
    pub fn now(&self) -> Timestamp {
        START + self.began.elapsed()
    }

    pub fn machine(&mut self, node: &str) -> &mut Machine {
        self.machines.get_mut(node).unwrap()
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.dice.f64() < probability
    }

    pub fn millis(&mut self, range: RangeInclusive<u64>) -> Duration {
        Duration::from_millis(self.dice.u64(range))
    }

    /// A random length for an outage, from a few milliseconds to longer than it takes to lose a node.
    pub fn outage(&mut self) -> Duration {
        let longest = [100, 3000, 15_000, 60_000][self.dice.usize(..4)];
        self.millis(longest / 4..=longest)
    }

    pub fn downtime(&mut self) -> Duration {
        self.fixed_downtime.unwrap_or_else(|| self.outage())
    }

    pub fn pick<T>(&mut self, choices: impl IntoIterator<Item = T>) -> Option<T> {
        self.dice.choice(choices.into_iter().collect::<Vec<_>>())
    }

    pub fn strikes(&mut self, fault: Fault, whom: &str) -> bool {
        let strikes = self.weather.get(&fault).copied().is_some_and(|rate| self.chance(rate));
        if strikes {
            self.count(whom, fault);
        }
        strikes
    }

    pub fn count(&mut self, who: &str, what: impl Debug) {
        self.note(who, format_args!("* {what:?}"));
        *self.counts.entry(format!("{what:?}")).or_default() += 1;
    }

    pub fn note(&mut self, who: &str, what: impl Display) {
        let at = self.began.elapsed().as_secs_f64();
        if let Some(trace) = self.trace.as_mut().filter(|_| self.violation.is_none()) {
            trace.push(format!("{at:9.3} {who:5} {what}"));
        }
    }

    pub fn violate(&mut self, check: Check, what: impl Display) {
        self.violation.get_or_insert_with(|| Violation { check, at: self.began.elapsed(), what: what.to_string() });
        self.violated.cancel();
    }
}
