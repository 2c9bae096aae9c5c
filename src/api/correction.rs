//! What a user's correction does to a record whose calls have failed.
//!
//! Real drivers answer a plain mistake with INTERNAL, which does not prove that nothing was made. Repeating the call
//! until the driver says more would hold the record for ever. So the creation is given up, and the record keeps the name
//! of what may have been left. Such a disk has never been mounted, so it holds no data of its own.

use super::{Creation, DiskState, LastCall, Method, Shared, Snapshot, SnapshotSpec, Uid, Volume, VolumeSpec, digest};

/// How many entries `status.mayRemain` keeps.
const MOST_REMEMBERED: usize = 16;

pub fn uid_after_corrections(uid: Uid, corrections: u32) -> Uid {
    if corrections == 0 { uid } else { Uid::from_random(digest(&(uid, corrections))) }
}

impl Creation {
    /// Says how to find in the storage what this creation may have made.
    pub fn description(&self) -> String {
        match self.requisite.as_slice() {
            [place] => {
                let segments: Vec<_> = place.iter().map(|(key, value)| format!("{key}={value}")).collect();
                format!("a disk named {} in {}", self.name, segments.join(","))
            }
            _ => format!("a disk named {}", self.name),
        }
    }
}

impl Volume {
    pub fn can_give_up_creation(&self) -> bool {
        matches!(self.disk_state(), DiskState::Creating(_)) && self.status.call.has_failed(Method::CreateVolume)
    }

    /// Stops repeating the creation. Returns a warning, unless it has been given before.
    pub fn give_up_creation(&mut self) -> Option<String> {
        let disk = self.status.creation.take()?.description();
        let known = &mut self.status.may_remain;
        if known.contains(&disk) {
            return None;
        }
        let warning = format!("CreateVolume failed and is given up, so {disk} may remain in the storage");
        if known.len() < MOST_REMEMBERED {
            known.push(disk);
        }
        Some(warning)
    }

    /// Gives the creation up for one with other arguments. That gets another name, since a driver would refuse the old
    /// name, or return a disk that was made from the old arguments.
    pub fn start_afresh(&mut self) -> Option<String> {
        self.status.corrections = self.status.corrections.saturating_add(1);
        self.give_up_creation()
    }

    /// The uid in the name under which the disk is asked for.
    pub fn disk_uid(&self) -> Uid {
        uid_after_corrections(self.uid(), self.status.corrections)
    }

    /// Brings the status in line with a valid change from `old`, and returns a warning for the user. It is stored with
    /// the change itself, so no call with the old arguments can follow the change.
    pub fn follow_edit(&mut self, old: &VolumeSpec) -> Option<String> {
        if self.has_disk() {
            self.follow_context(old);
        }
        let call = &mut self.status.call;
        if self.spec.capacity != old.capacity && call.last == LastCall::Refused(Method::ControllerExpandVolume) {
            // The refusal was of the old size.
            call.retry = Shared::default();
        }
        if !self.spec.asks_for_another_disk_than(old) {
            return None;
        }
        self.status.refused_in.clear();
        if self.can_give_up_creation() { self.start_afresh() } else { None }
    }

    fn follow_context(&mut self, old: &VolumeSpec) {
        let status = &mut self.status;
        for key in old.context.keys().filter(|key| !self.spec.context.contains_key(*key)) {
            match status.replaced_context.remove(key) {
                Some(from_driver) => status.context.insert(key.clone(), from_driver),
                None => status.context.remove(key),
            };
        }
        for (key, value) in self.spec.context.iter().filter(|(key, value)| old.context.get(*key) != Some(value)) {
            let replaced = status.context.insert(key.clone(), value.clone());
            if let Some(from_driver) = replaced.filter(|_| !old.context.contains_key(key)) {
                status.replaced_context.insert(key.clone(), from_driver);
            }
        }
    }
}

impl VolumeSpec {
    /// Whether a disk that was asked for under `old` would not do. A higher capacity is met by growing the disk.
    pub fn asks_for_another_disk_than(&self, old: &Self) -> bool {
        self.plugin != old.plugin
            || self.external_id != old.external_id
            || self.access_mode != old.access_mode
            || self.mode != old.mode
            || self.fs_type != old.fs_type
            || self.parameters != old.parameters
            || self.mutable_parameters != old.mutable_parameters
            || self.source != old.source
            || self.topology != old.topology
            || self.capacity < old.capacity
    }
}

impl Snapshot {
    pub fn can_give_up_creation(&self) -> bool {
        let status = &self.status;
        status.origin.is_some() && status.external_id.is_none() && status.call.has_failed(Method::CreateSnapshot)
    }

    /// Stops repeating the creation, and returns a warning.
    pub fn give_up_creation(&mut self) -> String {
        self.status.origin = None;
        self.status.may_remain = true;
        let name = self.name_in_storage();
        format!("CreateSnapshot failed and is given up, so a snapshot named {name} may remain in the storage")
    }

    /// As [`Volume::follow_edit`].
    pub fn follow_edit(&mut self, old: &SnapshotSpec) -> Option<String> {
        let same_snapshot = SnapshotSpec { reclaim: old.reclaim, secret: old.secret.clone(), ..self.spec.clone() };
        (same_snapshot != *old && self.can_give_up_creation()).then(|| self.give_up_creation())
    }
}
