//! What an agent knows of one attachment.

use std::collections::BTreeMap;

use super::entry::{Landing, VolumeEntry, context_digest};
use super::mount_check::MountCheck;
use super::mount_step::MountStep;
use super::outbox::Outbox;
use crate::api::{
    AllocationId, AttachmentPhase, Claim, Key, MountFlags, Size, Strings, Timestamp, Usage, VolumeOrder, VolumeReport,
    Wait,
};

pub(super) struct VolumeState {
    pub entry: VolumeEntry,
    /// This is `None` once the order is withdrawn, and after a restart until this process has received it.
    pub order: Option<VolumeOrder>,
    /// The flags with which the volume was first mounted.
    pub mount_flags: Option<MountFlags>,
    /// The context with which the volume was first mounted.
    pub context: Option<Strings>,
    /// How many publishes have begun.
    pub publishes: u32,
    /// For each mount, the value of `publishes` at its latest publish.
    pub last_publish: BTreeMap<AllocationId, u32>,
    /// The allocations whose mounts fail the agent's check, each with what was found and its wording.
    pub faults: BTreeMap<AllocationId, (MountCheck, Wait)>,
    /// The driver's message, while it calls the volume abnormal.
    pub abnormal: Option<String>,
    /// How many measurements in a row have failed, and the first one's error.
    pub measure_error: Option<(u32, String)>,
    /// The call in flight, with the landing window of any earlier call that was still open when it was made.
    pub calling: Option<(MountStep, Option<Landing>)>,
    pub retries: BTreeMap<MountStep, StepRetry>,
    /// The volume is withdrawn and its undo does not succeed. The undo is still retried, but nothing waits for it.
    pub lapsed: bool,
    pub grown_to: Option<Size>,
    pub usage: Option<Usage>,
    pub measure_at: Option<Timestamp>,
    pub outbox: Outbox<VolumeReport>,
    /// Since when the volume has been withdrawn or abandoned with no task using it.
    pub orphaned_at: Option<Timestamp>,
    pub journalled: VolumeEntry,
}

impl VolumeState {
    pub fn new(entry: VolumeEntry) -> Self {
        Self {
            journalled: entry.clone(),
            entry,
            order: None,
            mount_flags: None,
            context: None,
            publishes: 0,
            last_publish: BTreeMap::new(),
            faults: BTreeMap::new(),
            abnormal: None,
            measure_error: None,
            calling: None,
            retries: BTreeMap::new(),
            lapsed: false,
            grown_to: None,
            usage: None,
            measure_at: None,
            outbox: Outbox::default(),
            orphaned_at: None,
        }
    }

    pub fn volume_key(&self) -> Key {
        self.entry.key.sibling(&self.entry.spec.volume)
    }

    /// Whether the volume may still be mounted, and other work must wait for its undo.
    pub fn holds_on(&self) -> bool {
        self.entry.owes_undo() && !self.lapsed
    }

    /// Whether the leader has ordered the volume off this node.
    pub fn is_leaving(&self) -> bool {
        let is_detaching = self.order.as_ref().is_some_and(|order| order.phase == AttachmentPhase::Detaching);
        self.entry.withdrawn || self.entry.spec.abandoned || is_detaching
    }

    pub fn claim(&self, allocation: AllocationId) -> Option<&Claim> {
        self.order.as_ref().filter(|_| !self.is_leaving())?.claims.iter().find(|claim| claim.uid == allocation)
    }

    /// Whether the allocation must stop using the volume. Until a leader sends an order, the
    /// allocation keeps its mount.
    pub fn is_taken_from(&self, allocation: AllocationId) -> bool {
        self.entry.remount || self.is_leaving() || self.order.is_some() && self.claim(allocation).is_none()
    }

    /// Whether the order has another context than the one that the volume was mounted with.
    pub fn has_new_context(&self) -> bool {
        let Some(order) = &self.order else { return false };
        match self.entry.setup.as_ref().map(|setup| &setup.context).filter(|digest| !digest.is_empty()) {
            Some(digest) => *digest != context_digest(&order.context),
            // An older agent's journal has no digest.
            None => self.entry.setup.is_some() && self.context.as_ref().is_some_and(|sent| *sent != order.context),
        }
    }

    /// See [`super::Target::publish`].
    pub fn publish_of(&self, allocation: AllocationId) -> u32 {
        self.last_publish.get(&allocation).copied().unwrap_or_default()
    }

    pub fn is_attached(&self) -> bool {
        self.order.as_ref().is_some_and(|order| order.phase == AttachmentPhase::Attached)
    }

    pub fn end_backoffs(&mut self) {
        for retry in self.retries.values_mut() {
            retry.wait.retry_at = None;
            retry.needs_change = false;
        }
    }

    pub fn undo_has_failed(&self) -> bool {
        self.retries.keys().any(|step| step.is_undo())
    }
}

pub(super) struct StepRetry {
    pub failures: u32,
    /// Counts the failures that were the plugin's. One that took a whole timeout counts several times.
    pub strikes: u32,
    /// The step is not expected to succeed soon.
    pub is_lasting: bool,
    pub wait: Wait,
    /// CSI forbids repeating the call, so it waits until the order or the plugin changes, or the
    /// volume is mounted again.
    pub needs_change: bool,
}
