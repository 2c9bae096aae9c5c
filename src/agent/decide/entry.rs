//! What the journal holds. Nothing here is a secret or a mount flag.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::*;

/// Each replaces the last of its kind and key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Entry {
    Node(NodeEntry),
    /// Apart from its progress, because it is large and seldom changes.
    Order(Uid, Box<AllocationOrder>),
    Progress(Uid, Progress),
    Volume(Uid, Box<VolumeEntry>),
    ForgetAllocation(Uid),
    ForgetVolume(Uid),
    /// The name server's, which [`Node`] passes over.
    Endpoints(Key, Vec<Endpoint>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeEntry {
    /// The start of the machine during which the entries were written.
    pub boot: String,
    /// The newest seen.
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
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The leader no longer has it.
    pub withdrawn: bool,
    /// No task starts again.
    pub stopping: bool,
    pub finished: Option<AllocationPhase>,
    /// In the order of the allocation's tasks.
    pub tasks: Vec<TaskEntry>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskEntry {
    pub status: TaskStatus,
    /// The agent is ending this run for no fault of the task's, so its exit is neither a failure nor a success.
    pub interrupted: bool,
    /// An init or Batch task has run to its end, with or without success, and does not start again.
    pub succeeded: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeEntry {
    /// The Attachment's.
    pub key: Key,
    pub spec: AttachmentSpec,
    /// The leader no longer has it.
    pub withdrawn: bool,
    /// Everything is to come off before anything is mounted again.
    pub remount: bool,
    /// Fixed from the first call until the last undo.
    pub setup: Option<Setup>,
    pub stage: MountPoint,
    /// By allocation.
    pub targets: BTreeMap<Uid, MountPoint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    pub has_stage: bool,
    pub access_mode: CsiAccessMode,
    /// The run of the plugin that began to mount it.
    pub run: PluginRun,
}

/// An instance, and how often it had restarted.
pub type PluginRun = (Uid, u32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MountPoint {
    pub state: MountState,
    /// A call that is in flight, or that got no answer.
    pub landing: Option<Landing>,
    /// The plugin put a mount, link or device there, so a plain folder means that it has been lost.
    #[serde(default)]
    pub is_visible: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum MountState {
    #[default]
    Absent,
    /// To be published once the stage is done. Noting it with the stage saves a second wait for the disk.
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

    /// Whether a power cut that brought back `old` would lose an undo that is owed, or the last undo's success.
    pub fn must_outlast(&self, old: &Self) -> bool {
        let noted = |point: Option<&MountPoint>| point.is_some_and(|point| point.state != MountState::Absent);
        let is_new = |(uid, target)| noted(Some(target)) && !noted(old.targets.get(uid));
        self.owes_undo() != old.owes_undo() || self.targets.iter().any(is_new)
    }
}

impl Node {
    /// The node as the journal left it. The first plan then does whatever that calls for.
    pub fn from_journal(entries: impl IntoIterator<Item = Entry>, boot: &str) -> Self {
        let mut node = Self::default();
        for entry in entries {
            match entry {
                Entry::Node(entry) => node.entry = entry,
                Entry::Order(uid, order) => node.admit_allocation(uid, *order),
                Entry::Progress(uid, progress) => {
                    node.allocations.entry(uid).and_modify(|state| state.resume(progress));
                }
                Entry::Volume(uid, entry) => node.admit_volume(uid, *entry),
                Entry::ForgetAllocation(uid) => node.forget_allocation(uid),
                Entry::ForgetVolume(uid) => node.forget_volume(uid),
                Entry::Endpoints(..) => {}
            }
        }
        if std::mem::replace(&mut node.entry.boot, boot.into()) != boot {
            // The mounts are gone and so are the calls in flight, but the plugin may remember what it was asked.
            for point in node.volumes.values_mut().flat_map(|volume| volume.entry.points_mut()) {
                let state = if point.state == MountState::Absent { point.state } else { MountState::Unsure };
                *point = MountPoint { state, landing: None, ..*point };
            }
        }
        node.next = Plan::default();
        node
    }

    /// Whether the journal was written in another place, and so may describe what another agent runs.
    pub fn is_from_elsewhere(&self, place: &Name) -> bool {
        !self.entry.place.is_empty() && self.entry.place != *place
    }

    /// The folder under which volumes may still be mounted, if the journal knows of any.
    pub fn folder_of_mounts(&self) -> Option<&str> {
        let has_mounts = self.volumes.values().any(|volume| volume.entry.owes_undo());
        Some(self.entry.volumes_folder.as_str()).filter(|folder| has_mounts && !folder.is_empty())
    }

    pub fn settle_in(&mut self, place: &Name, volumes_folder: &str) {
        self.entry.volumes_folder = volumes_folder.into();
        self.entry.place = place.clone();
    }

    /// Moves the windows that the journal holds onto this process's clock, on which the machine started at `booted_at`.
    /// The wall clock may have been set since they were written, so one that cannot be moved begins again.
    pub fn resume_waits(&mut self, booted_at: Option<Timestamp>, now: Timestamp) {
        let earlier = std::mem::replace(&mut self.entry.booted_at, booted_at);
        let step = earlier.zip(booted_at).map(|(old, new)| new.millis().saturating_sub(old.millis()));
        for uid in self.volumes.keys().copied().collect::<Vec<_>>() {
            let whole_window = now + landing_window(self.call_timeout(uid));
            let Some(volume) = self.volumes.get_mut(&uid) else { continue };
            for landing in volume.entry.points_mut().filter_map(|point| point.landing.as_mut()) {
                landing.until = match step {
                    Some(step) => Timestamp::from_millis(landing.until.millis().saturating_add(step)),
                    None => whole_window,
                };
            }
        }
    }

    /// The longest that any instance of the volume's plugin is given for a node call.
    fn call_timeout(&self, volume: Uid) -> Span {
        let topic = self.volumes.get(&volume).map(|volume| Topic::NodeRole(volume.entry.spec.plugin.clone()));
        let instances = topic.iter().flat_map(|topic| self.allocations_in(topic));
        let longest = instances.map(|(_, instance)| instance.settings().timeouts.default).max();
        longest.unwrap_or_else(|| PluginSpec::default().timeouts.default)
    }

    /// All that the journal should hold.
    pub fn entries(&self) -> Vec<Entry> {
        let mut entries = vec![Entry::Node(self.entry.clone())];
        for (uid, state) in &self.allocations {
            entries.extend([order_entry(*uid, &state.order), Entry::Progress(*uid, state.progress())]);
        }
        entries.extend(self.volumes.iter().map(|(uid, volume)| Entry::Volume(*uid, volume.entry.clone().into())));
        entries
    }
}

pub(super) fn order_entry(uid: Uid, order: &AllocationOrder) -> Entry {
    Entry::Order(uid, AllocationOrder { secrets: BTreeMap::new(), ..order.clone() }.into())
}
