//! What is wrong with the volumes that are mounted, and with the allocations that use them.

use std::time::Duration;

use super::allocation_state::AllocationState;
use super::index::{Group, Subject};
use super::mount_check::{MountCheck, Target};
use super::mount_step::MountStep;
use super::node_state::NodeState;
use super::volume_state::VolumeState;
use crate::api::{AllocationId, AttachmentId, EventType, Reason, Timestamp, Wait};
use crate::words::listed;

/// A mount that has this many strikes, which take about six seconds, is tried on another node.
const STRIKES_BEFORE_MOVING: u32 = 6;
/// Usage is called out of date when a measurement is this late.
const STALE_AFTER: Duration = Duration::from_secs(60);
const FAILED_MEASUREMENTS_SHOWN: u32 = 2;

impl NodeState {
    /// The allocation's mount, if it is visible on the host and so can be checked.
    pub fn visible_mount(&self, attachment: AttachmentId, allocation: AllocationId) -> Option<Target> {
        let volume = self.volumes.get(&attachment)?;
        let plugin = volume.entry.spec.plugin.clone();
        let is_visible = volume.entry.targets.get(&allocation)?.is_visible;
        is_visible.then_some(Target { plugin, attachment, allocation, publish: volume.publish_of(allocation) })
    }

    pub fn mounts_to_check(&self) -> Vec<Target> {
        let mut targets = Vec::new();
        for (uid, volume) in &self.volumes {
            let mounted = volume.entry.targets.iter().filter(|(_, target)| target.is_mounted());
            targets.extend(mounted.filter_map(|(allocation, _)| self.visible_mount(*uid, *allocation)));
        }
        targets
    }

    pub fn observe_mount(&mut self, target: &Target, found: MountCheck) {
        let Target { attachment, allocation, .. } = *target;
        let Some(volume) =
            self.volumes.get(&attachment).filter(|volume| volume.publish_of(allocation) == target.publish)
        else {
            return;
        };
        if !volume.entry.targets.get(&allocation).is_some_and(|point| point.is_mounted()) {
            return;
        }
        let name = &volume.entry.spec.volume;
        let used = self.order(allocation).and_then(|order| order.spec.volume(name));
        let must_be_writable = volume.entry.was_writable && used.is_some_and(|used| !used.read_only);
        let fault = match &found {
            MountCheck::Dead(error) => Some((Reason::MountDead, format!("is dead: {error}"))),
            MountCheck::Hung => Some((Reason::MountHung, "does not answer".into())),
            MountCheck::ReadOnly if must_be_writable => Some((Reason::MountReadOnly, "has turned read-only".into())),
            MountCheck::Gone => Some((Reason::MountDead, "has been unmounted by something else".into())),
            // An answer of any kind shows only that the mount no longer hangs.
            MountCheck::Unknown if !matches!(volume.faults.get(&allocation), Some((MountCheck::Hung, _))) => return,
            MountCheck::ReadOnly | MountCheck::Writable | MountCheck::Unknown => None,
        };
        let fault = fault.map(|(reason, what)| Wait::new(reason, format!("the mount of volume/{name} {what}")));
        let Some(volume) = self.volumes.get_mut(&attachment) else { return };
        if found == MountCheck::Writable && !volume.entry.was_writable {
            volume.entry.was_writable = true;
            self.woken.insert(Subject::Volume(attachment));
        }
        if volume.faults.get(&allocation).map(|(_, wait)| wait) == fault.as_ref() {
            return;
        }
        match fault {
            Some(fault) => {
                let note = (EventType::Warning, "BadMount", fault.message.clone());
                volume.faults.insert(allocation, (found, fault));
                self.note(allocation, Some(note));
            }
            None => drop(volume.faults.remove(&allocation)),
        }
        self.touch(Subject::Volume(attachment));
    }

    /// The attachments of the volumes that the allocation mounts.
    pub(super) fn volumes_of(&self, state: &AllocationState) -> Vec<(AttachmentId, &VolumeState)> {
        let order = &state.order;
        order
            .spec
            .volumes
            .iter()
            .flat_map(|used| self.volumes_in(&Group::Volume(order.key.sibling(&used.name))))
            .collect()
    }

    /// What keeps the allocation from being ready or from stopping, whatever its tasks say.
    pub(super) fn ailment(&self, uid: AllocationId, state: &AllocationState) -> Option<Wait> {
        let volumes = self.volumes_of(state);
        let fault =
            volumes.iter().find_map(|(_, volume)| volume.faults.get(&uid)).or_else(|| self.borrowed_fault(state));
        let Some((spec, task)) = state.each_task().find(|(_, task)| task.is_blocked) else {
            return fault.map(|(_, wait)| wait.clone()).filter(|_| !state.stopping);
        };
        let killed = format!("task {} was killed and has not exited", spec.name);
        let message = match fault {
            Some((_, fault)) => format!("{killed}, as it is blocked in the kernel: {}", fault.message),
            // The runtime's own error says more.
            None if task.stuck.is_some() => return None,
            None if state.order.spec.volumes.is_empty() => format!("{killed}, so it is blocked in the kernel"),
            None => {
                let names = listed(state.order.spec.volumes.iter().map(|used| format!("volume/{}", used.name)));
                format!("{killed}, so it is blocked in the kernel, perhaps on {names}")
            }
        };
        Some(Wait::new(Reason::TaskBlocked, message))
    }

    pub(super) fn is_mount_refused(&self, uid: AllocationId, state: &AllocationState) -> bool {
        let keeps_failing = |volume: &VolumeState| {
            let retries = [MountStep::Stage, MountStep::Publish(uid)].map(|step| volume.retries.get(&step));
            volume.claim(uid).is_some() && retries.into_iter().flatten().any(|it| it.strikes >= STRIKES_BEFORE_MOVING)
        };
        !state.stopping && !state.is_live() && self.volumes_of(state).iter().any(|(_, volume)| keeps_failing(volume))
    }
}

impl VolumeState {
    pub(super) fn has_dead_mount(&self) -> bool {
        self.faults.values().any(|(found, _)| matches!(found, MountCheck::Dead(_) | MountCheck::Gone))
    }

    /// A mount that fails its check, or one that the plugin keeps failing to make.
    pub(super) fn mount_fault(&self) -> Option<Wait> {
        let mounts = self.retries.iter().filter(|(step, _)| matches!(step, MountStep::Stage | MountStep::Publish(_)));
        let failing = mounts.map(|(_, retry)| retry).find(|retry| retry.is_lasting).filter(|_| !self.is_leaving());
        let failing = failing.map(|retry| Wait { retry_at: None, ..retry.wait.clone() });
        self.faults.values().next().map(|(_, fault)| fault.clone()).or(failing)
    }

    /// When the usage will be out of date, unless it is measured before.
    pub(super) fn stale_at(&self) -> Option<Timestamp> {
        let is_mounted = self.entry.targets.values().any(|target| target.is_mounted());
        self.measure_at.filter(|_| self.usage.is_some() && is_mounted).map(|due| due + STALE_AFTER)
    }

    /// What the driver says is wrong, or fails to say. Drivers are often mistaken here, so nothing acts on it.
    pub(super) fn warning(&self, now: Timestamp) -> Option<Wait> {
        let is_stale = self.stale_at().is_some_and(|stale_at| now >= stale_at);
        let failing = |message| Some(Wait::new(Reason::StatsFailing, message));
        match (&self.measure_error, &self.abnormal) {
            (Some((count, error)), _) if *count >= FAILED_MEASUREMENTS_SHOWN => {
                failing(format!("its usage is out of date, as NodeGetVolumeStats fails: {error}"))
            }
            _ if is_stale => failing("its usage is out of date, as the plugin has not measured it for a minute".into()),
            (_, Some(message)) => Some(Wait::new(Reason::DriverWarns, format!("the driver says: {message}"))),
            (_, None) => None,
        }
    }
}
