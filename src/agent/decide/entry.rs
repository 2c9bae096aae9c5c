//! What the journal holds. Nothing here is a secret or a mount flag.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::api::{
    AllocationId, AllocationOrder, AllocationPhase, AttachmentId, AttachmentSpec, CsiAccessMode, Endpoint, Key, Labels,
    Name, Span, Strings, TaskStatus, Term, Timestamp, Watchdog, short_digest,
};

/// Each entry replaces the previous one of the same kind and key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Entry {
    Node(NodeEntry),
    /// An order is stored separately from its progress, because it is large and seldom changes.
    Order(AllocationId, Box<AllocationOrder>),
    Progress(AllocationId, Progress),
    Volume(AttachmentId, Box<VolumeEntry>),
    ForgetAllocation(AllocationId),
    ForgetVolume(AttachmentId),
    /// This entry belongs to the name server, and the state machine ignores it.
    Endpoints(Key, Vec<Endpoint>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeEntry {
    /// Identifies the boot of the machine during which the entries were written.
    pub boot: String,
    /// The newest term that the agent has seen.
    pub term: Term,
    pub labels: Labels,
    /// When the machine started, on the clock that the journal's other times are on. Older journals lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub booted_at: Option<Timestamp>,
    /// Where the data folder was. Older journals lack it.
    #[serde(default, skip_serializing_if = "Name::is_empty")]
    pub place: Name,
    /// The folder under which plugins were told to mount. Older journals lack it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub volumes_folder: String,
    /// Present from before the watchdog is first armed until a leader has released the node from its promise.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease: Option<Lease>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    pub settings: Watchdog,
    /// The timeout that the device has taken. Until it is known, nothing has been promised.
    pub timeout: Option<Span>,
    /// On the host's `lease_clock`, which begins again with each boot.
    pub ends_millis: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The leader has withdrawn the allocation's order.
    pub withdrawn: bool,
    /// No task starts again.
    pub stopping: bool,
    pub finished: Option<AllocationPhase>,
    /// In the order of the allocation's tasks.
    pub tasks: Vec<TaskEntry>,
    /// The latest pause for a snapshot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pause: Option<PauseEntry>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PauseEntry {
    pub number: u64,
    pub stage: PauseStage,
    /// Why it has not lasted until its release.
    pub fault: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PauseStage {
    Before,
    Held,
    After,
    Ended,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskEntry {
    pub status: TaskStatus,
    /// The agent or a reboot is ending this run for no fault of the task's, so its exit is no success whatever its code.
    pub interrupted: bool,
    /// An init or Batch task has run to its end, with or without success, and does not start again.
    pub succeeded: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeEntry {
    /// The key of the Attachment.
    pub key: Key,
    pub spec: AttachmentSpec,
    /// The leader has withdrawn the attachment's order.
    pub withdrawn: bool,
    /// The volume must be unpublished and unstaged completely before it is mounted again.
    pub remount: bool,
    /// A mount of the volume has been seen to be writable, so a read-only one is a fault.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_writable: bool,
    /// How the volume is mounted. This does not change between the first call and the last undo.
    pub setup: Option<Setup>,
    pub stage: MountPoint,
    /// The mount point at which the volume is published for each allocation.
    pub targets: BTreeMap<AllocationId, MountPoint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    pub has_stage: bool,
    pub access_mode: CsiAccessMode,
    /// The run of the plugin that began to mount it.
    pub run: PluginRun,
    /// The [`context_digest`] that it is mounted with. Older journals lack it.
    #[serde(default, skip_serializing_if = "Name::is_empty")]
    pub context: Name,
}

/// Identifies one run of a plugin by its instance and the number of times that the instance had restarted.
pub type PluginRun = (AllocationId, u32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MountPoint {
    pub state: MountState,
    /// A call that is in flight, or that got no answer.
    pub landing: Option<Landing>,
    /// The plugin put a mount, link or device at the path, so finding a plain folder there means that it has been lost.
    #[serde(default)]
    pub is_visible: bool,
    /// The plugin succeeded and left nothing at the path, so only the plugin can say that it has been undone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_hidden: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum MountState {
    #[default]
    Absent,
    /// The target will be published once the stage is done. Journalling that with the stage saves a second sync.
    Planned,
    /// A call has been made, so the undo is owed.
    Unsure,
    Mounted,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Landing {
    pub is_undo: bool,
    pub until: Timestamp,
}

impl MountPoint {
    pub fn owes_undo(&self) -> bool {
        matches!(self.state, MountState::Unsure | MountState::Mounted)
    }

    /// Notes that nothing is mounted. A call may still land.
    pub fn forget(&mut self) {
        *self = Self { landing: self.landing, ..Self::default() };
    }

    pub fn is_mounted(&self) -> bool {
        self.state == MountState::Mounted
    }
}

impl VolumeEntry {
    pub fn owes_undo(&self) -> bool {
        self.points().any(MountPoint::owes_undo)
    }

    pub fn points(&self) -> impl Iterator<Item = &MountPoint> {
        self.targets.values().chain([&self.stage])
    }

    pub fn points_mut(&mut self) -> impl Iterator<Item = &mut MountPoint> {
        self.targets.values_mut().chain([&mut self.stage])
    }

    /// Whether the change from `old` must be synced. It must if a power cut that brought back `old` would lose an undo
    /// that is owed, or the success of the last undo.
    pub fn must_outlast(&self, old: &Self) -> bool {
        let noted = |point: Option<&MountPoint>| point.is_some_and(|point| point.state != MountState::Absent);
        let is_new = |(uid, target)| noted(Some(target)) && !noted(old.targets.get(uid));
        self.owes_undo() != old.owes_undo() || self.targets.iter().any(is_new)
    }
}

pub(super) fn order_entry(uid: AllocationId, order: &AllocationOrder) -> Entry {
    Entry::Order(uid, AllocationOrder { secrets: BTreeMap::new(), ..order.clone() }.into())
}

pub fn context_digest(context: &Strings) -> Name {
    short_digest(context, 8)
}
