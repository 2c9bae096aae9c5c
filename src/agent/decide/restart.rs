//! Restores the node's state from the journal, after a restart of the agent or of the machine.

use super::action::Plan;
use super::allocation_state::AllocationState;
use super::entry::{Entry, MountPoint, MountState, order_entry};
use super::index::Group;
use super::node_state::NodeState;
use crate::api::{AttachmentId, Name, PluginSpec, Span, Timestamp, landing_window};

impl NodeState {
    /// Rebuilds the node's state as the journal left it. The first plan then takes whatever steps that state needs.
    pub fn from_journal(entries: impl IntoIterator<Item = Entry>, boot: &str) -> Self {
        let mut node = Self::default();
        for entry in entries {
            match entry {
                Entry::Node(entry) => node.entry = entry,
                Entry::Order(uid, order) => node.admit_allocation(uid, *order),
                Entry::Progress(uid, progress) => {
                    if let Some(state) = node.allocations.get_mut(&uid) {
                        state.resume(progress);
                    }
                }
                Entry::Volume(uid, entry) => node.admit_volume(uid, *entry),
                Entry::ForgetAllocation(uid) => node.forget_allocation(uid),
                Entry::ForgetVolume(uid) => node.forget_volume(uid),
                Entry::Endpoints(..) => {}
            }
        }
        node.is_of_this_boot = std::mem::replace(&mut node.entry.boot, boot.into()) == boot;
        if !node.is_of_this_boot {
            // The reboot has ended every mount and every call in flight, but the plugin may remember what it was asked.
            for point in node.volumes.values_mut().flat_map(|volume| volume.entry.points_mut()) {
                let state = if point.state == MountState::Absent { point.state } else { MountState::Unsure };
                *point = MountPoint { state, landing: None, ..*point };
            }
            node.allocations.values_mut().for_each(AllocationState::distrust_unseen_ends);
            node.entry.lease.iter_mut().for_each(|lease| lease.ends_millis = 0);
        }
        node.next = Plan::default();
        node
    }

    /// Whether the journal was written in another place, and so may describe what another agent runs.
    pub fn is_from_elsewhere(&self, place: &Name) -> bool {
        !self.entry.place.is_empty() && self.entry.place != *place
    }

    /// Whether the journal was written under this path, and the machine has not restarted since.
    pub fn is_from_same_path_and_boot(&self, volumes_folder: &str) -> bool {
        self.is_of_this_boot && self.entry.volumes_folder == volumes_folder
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

    /// Converts the landing windows in the journal to this process's clock, on which the machine started at
    /// `booted_at`. The wall clock may have been set since they were written, so a window that cannot be converted
    /// begins again.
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
    fn call_timeout(&self, volume: AttachmentId) -> Span {
        let group = self.volumes.get(&volume).map(|volume| Group::NodeRole(volume.entry.spec.plugin.clone()));
        let instances = group.iter().flat_map(|group| self.allocations_in(group));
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
