//! What the leader and an agent say to each other.
//!
//! Both directions are level-triggered. A link opens with the whole state and goes on with the parts that change, so
//! nothing depends on a message that an earlier link may have lost.
//!
//! Release 1 ignores a field that it does not know, but closes the link on an enum variant that it does not know. Send
//! a new variant only to a peer that has its [`Feature`].

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{
    AllocationId, AllocationPhase, AllocationSpec, AttachmentId, AttachmentPhase, AttachmentSpec, CallError, Claim,
    ControllerCall, EventType, Features, Key, Labels, Machine, MountFlags, Name, PauseReport, PluginHealth, PluginSpec,
    Promise, Reason, Renewal, Reply, SecretData, Sensitive, Size, Span, Strings, SwitchAnswer, SwitchOrder,
    TaskStatuses, Term, Uid, Usage, Wait, WatchdogOrder, is_default,
};

/// The agent's first message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub node: Name,
    /// The random key in the agent's data folder. The Node stores its hash.
    pub key: Sensitive,
    /// Differs after every restart of the machine. An agent of release 1 leaves it empty.
    #[serde(default, skip_serializing_if = "is_default")]
    pub boot: Name,
    /// The data folder was copied or moved after the journal was written, and no leader has yet welcomed the agent from
    /// the new location.
    #[serde(default, skip_serializing_if = "is_default")]
    pub displaced: bool,
    /// The data folder is displaced, but has the same path on the same running machine, as after a move to another disk.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replaced_in_place: bool,
    pub machine: Machine,
    /// The promise by which the agent is bound, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub promise: Option<Promise>,
    /// Every attachment in the journal. After a restore, the records may not know them.
    pub held: Vec<HeldVolume>,
    /// Every allocation in the journal.
    pub allocations: Vec<AllocationId>,
    /// The agent keeps all of those until the link's first orders, which may therefore name them in [`Orders::bare`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub keeps_specs: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeldVolume {
    pub uid: AttachmentId,
    pub key: Key,
    pub spec: AttachmentSpec,
}

/// From the agent to the leader. Large parts are boxed, since each link's queues hold room for dozens of messages.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Up {
    Heartbeat,
    /// The machine has changed since the hello, as when a container engine comes up.
    Machine(Box<Machine>),
    /// The reports that have changed. After a link's first orders, all of them.
    Reports {
        allocations: Vec<AllocationReport>,
        volumes: Vec<VolumeReport>,
    },
    /// Becomes an Event on the allocation.
    Event {
        allocation: Box<Key>,
        r#type: EventType,
        reason: Name,
        message: String,
    },
    Answer {
        id: u64,
        result: Box<Result<Reply, CallError>>,
    },
    /// Asks for this job's endpoints, now and whenever they change, for as long as the link lasts.
    Follow(Key),
    Renew(Renewal),
    /// The answer to `ReadClock`.
    Clock {
        id: u64,
        millis: u64,
    },
    /// The answer to `Switch`.
    Switched {
        id: u64,
        answer: Box<SwitchAnswer>,
    },
}

/// From the leader to the agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Down {
    /// The answer to a hello. The agent hangs up if it has seen a newer term, and stores this one before it obeys.
    Welcome {
        term: Term,
        heartbeat: Span,
        /// See [`Rhythm::tick`](super::Rhythm::tick).
        #[serde(default, skip_serializing_if = "is_default")]
        tick: Span,
        /// The leader's features. The agent's features are in its hello's `machine`.
        #[serde(default, skip_serializing_if = "is_default")]
        features: Features,
    },
    /// The other answer to a hello. The link closes after it.
    Refused(String),
    /// A refusal that also says that another machine is this node. The agent stops its tasks until it is welcomed.
    StandDown(String),
    /// Answers each heartbeat, so that the agent notices a leader that has hung.
    Heartbeat,
    /// Where the controllers are, as `host:port`, the leader first.
    Controllers(Vec<String>),
    Orders(Box<Orders>),
    Call {
        id: u64,
        call: Box<ControllerCall>,
    },
    /// Asks the agent to open a stream of its own under this id, so that output cannot hold up orders.
    Tunnel {
        id: Uid,
        request: Box<TunnelRequest>,
    },
    /// Grants what a `Renew` has asked for.
    Renewed(Renewal),
    /// Asks for the agent's clock, on which a `Switch` is then given its deadline.
    ReadClock {
        id: u64,
    },
    /// Runs a fence agent for another node.
    Switch {
        id: u64,
        order: Box<SwitchOrder>,
    },
    /// Never sent. The agent's end of the link puts this in place of a `Call` that this release cannot read.
    #[serde(skip)]
    UnreadableCall {
        id: u64,
    },
}

/// What should be on the node, as of one revision. An entry without a value withdraws the order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Orders {
    /// The orders list all of the node's allocations and volumes, so whatever else it holds is to be stopped and
    /// unmounted. The node starts no task with a volume until the link has brought complete orders once. The leader
    /// sends none while it is recovering from a restore.
    #[serde(skip_serializing_if = "is_default")]
    pub complete: bool,
    /// The orders list all of the node's allocations that neither mount a volume nor run a plugin, so any other of that
    /// sort is to be stopped. A leader that is recovering from a restore sends this in place of `complete`.
    #[serde(skip_serializing_if = "is_default")]
    pub complete_without_storage: bool,
    /// The node's labels, when they have changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub labels: Option<Labels>,
    /// What is asked of the watchdog, when that has changed. Complete orders without it ask for nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub watchdog: Option<WatchdogOrder>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allocations: Vec<(AllocationId, Option<AllocationOrder>)>,
    /// Further allocations, whose orders are [bare](AllocationOrder::bare) and whose specs the node has.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub bare: Vec<AllocationId>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<(AttachmentId, Option<VolumeOrder>)>,
    /// The endpoints of each job. A small cluster sends those of every job, and a large one only those of the jobs that
    /// the agent follows.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub endpoints: Vec<(Key, Vec<Endpoint>)>,
    /// Never sent. The agent's end of the link lists here the orders that this release cannot read.
    #[serde(skip)]
    pub unreadable_allocations: Vec<UnreadableOrder<AllocationId>>,
    #[serde(skip)]
    pub unreadable_volumes: Vec<UnreadableOrder<AttachmentId>>,
}

impl Orders {
    /// Whether they may change any of the node's allocations or volumes.
    pub fn bear_on_records(&self) -> bool {
        self.complete || !self.allocations.is_empty() || !self.bare.is_empty() || !self.volumes.is_empty()
    }

    /// Replaces each bare order of a `known` allocation by its id. Nearly all orders of a node that links again are such.
    pub fn abridge(&mut self, known: &BTreeSet<AllocationId>) {
        let is_bare = |(uid, order): &mut (_, Option<AllocationOrder>)| {
            known.contains(uid) && order.as_ref().is_some_and(AllocationOrder::is_bare)
        };
        self.bare.extend(self.allocations.extract_if(.., is_bare).map(|(uid, _)| uid));
    }
}

/// The record that an order is about, which is all that could be read of it.
#[derive(Clone, Debug, PartialEq)]
pub struct UnreadableOrder<Id> {
    pub uid: Id,
    pub key: Key,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AllocationOrder {
    pub key: Key,
    pub spec: AllocationSpec,
    /// Stop the tasks, unpublish the volumes, and then report a finished phase. An order to stop is never taken back.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stop: bool,
    /// A plugin instance that serves only undo calls.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retiring: bool,
    /// For a plugin instance: its Plugin's settings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plugin: Option<Box<PluginSpec>>,
    /// Those of the tasks' Secrets that exist. Never written to the journal.
    #[serde(default, skip_serializing_if = "is_default")]
    pub secrets: BTreeMap<Name, SecretData>,
    /// Run the tasks' `quiesce.before`, once for each number. Their `after` follows when this changes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pause: Option<u64>,
    /// The job has `startOffline`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub start_offline: bool,
}

impl AllocationOrder {
    /// The order to run the allocation, with nothing beside that.
    pub fn bare(key: Key, spec: AllocationSpec) -> Self {
        let secrets = BTreeMap::new();
        Self { key, spec, stop: false, retiring: false, plugin: None, secrets, pause: None, start_offline: false }
    }

    fn is_bare(&self) -> bool {
        let Self { key: _, spec: _, stop, retiring, plugin, secrets, pause, start_offline } = self;
        !stop && !retiring && plugin.is_none() && secrets.is_empty() && pause.is_none() && !start_offline
    }
}

/// An Attachment, as its node needs it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeOrder {
    pub key: Key,
    pub spec: AttachmentSpec,
    /// Mount only when `Attached`. When `Detaching`, unstage once nothing is published, and report `unmounted`.
    pub phase: AttachmentPhase,
    /// The allocations for which the volume may be published.
    pub claims: Vec<Claim>,
    /// The disk can be used on no other node.
    #[serde(default, skip_serializing_if = "is_default")]
    pub local: bool,
    /// The driver that the disk belongs to. A leader of release 1 leaves it empty.
    #[serde(default, skip_serializing_if = "is_default")]
    pub provider: Name,
    #[serde(default, skip_serializing_if = "is_default")]
    pub context: Strings,
    #[serde(default, skip_serializing_if = "is_default")]
    pub publish_context: Strings,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<Name>,
    /// Call NodeExpandVolume once it is mounted, and report `grown_to`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grow_to: Option<Size>,
    /// Never written to the journal.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mount_flags: MountFlags,
    /// The Secret whose data is in `secret`, where that is not `spec.secret`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_secret: Option<Key>,
    /// Absent if the Secret for the node's calls does not exist. Never written to the journal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<SecretData>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub index: u32,
    pub address: Name,
    pub ready: bool,
    /// The ports that have names.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<EndpointPort>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EndpointPort {
    pub name: Name,
    pub protocol: super::Protocol,
    pub on_node: u16,
}

/// Sent only for allocations that the node has an order for. A finished phase is final, so the agent writes it to the
/// journal before it sends it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AllocationReport {
    pub uid: AllocationId,
    pub key: Key,
    pub phase: AllocationPhase,
    /// Why the allocation is not ready; absent when it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting: Option<Box<Wait>>,
    #[serde(default, skip_serializing_if = "smallvec::SmallVec::is_empty")]
    pub tasks: TaskStatuses,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plugin: Option<Box<PluginHealth>>,
    /// A plugin instance whose images are pulled and whose secrets exist.
    #[serde(default, skip_serializing_if = "is_default")]
    pub prepared: bool,
    /// The node's plugin keeps failing to mount one of its volumes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mount_refused: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pause: Option<Box<PauseReport>>,
}

/// Sent only for volumes that the node has an order for: when there is something to say, and once on each link for every
/// volume in its first orders.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct VolumeReport {
    pub uid: AttachmentId,
    /// The Attachment's key.
    pub key: Key,
    /// The order says `Detaching`, nothing is mounted, and no call that would mount it can still land.
    #[serde(skip_serializing_if = "is_default")]
    pub unmounted: bool,
    /// The agent has noted that the attachment is abandoned.
    #[serde(skip_serializing_if = "is_default")]
    pub abandoned: bool,
    /// Why a `Detaching` volume is not yet unmounted, or why `grow_to` has failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting: Option<Box<Wait>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grown_to: Option<Size>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    /// A mount fails the agent's own check.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mount_fault: Option<Box<Wait>>,
    /// The driver says that the volume is abnormal, or fails to measure it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warning: Option<Box<Wait>>,
}

impl VolumeReport {
    /// The agent's wait, if its cause is that the agent cannot read the volume's order.
    pub fn unreadable_order(&self) -> Option<&Wait> {
        self.waiting.as_deref().filter(|wait| wait.reason == Reason::OrderUnreadable)
    }
}

/// A stream to or from one task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TunnelRequest {
    pub allocation: AllocationId,
    pub task: Name,
    pub purpose: TunnelPurpose,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum TunnelPurpose {
    Logs {
        follow: bool,
        tail: Option<u64>,
        previous: bool,
    },
    Exec {
        command: Vec<String>,
        tty: bool,
        stdin: bool,
    },
    /// A TCP connection to a port, as the task itself numbers it.
    Connect {
        port: u16,
    },
    /// A `Measurement`, as JSON. Like the next, it is about no one task, so the request names none.
    Measure {
        tasks: Vec<(AllocationId, Name)>,
    },
    /// The `LastLog`s of the job or the allocation with this name, as JSON.
    LastLogs {
        of: Key,
    },
}
