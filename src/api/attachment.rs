//! Attachment: a volume on a node, from the intent to attach until its undo is confirmed.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    AllocationId, Attachment, AttachmentId, Attempts, Conditions, DiskId, Key, LastCall, Method, Name, Shape, Shared,
    StorageNodeId, Strings, Topology, Uid, is_default, shown_by_name,
};
use crate::api::Code;

/// A Volume on a node. Berth creates it, and stores in it everything that is needed to detach the disk again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct AttachmentSpec {
    pub volume: Name,
    pub node: Name,
    pub volume_uid: Uid,
    pub plugin: Name,
    /// The disk's id.
    pub external_id: DiskId,
    /// The node's id, as the storage knows it.
    pub storage_node: StorageNodeId,
    /// The plugin has an attach step.
    pub attach: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Shared<Option<Key>>,
    pub shape: Shape,
    /// A digest of the volume's mount flags. It shows whether they have changed since, without revealing them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mount_flags_digest: Name,
    /// Give up on the undo, as `berth abandon` asks. The only field that a user may set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub abandoned: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct AttachmentStatus {
    pub observed_generation: u64,
    pub phase: AttachmentPhase,
    /// The allocations that the volume is granted to on this node.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub claims: Vec<Claim>,
    /// What the attach returned, for the node's calls.
    #[serde(skip_serializing_if = "is_default")]
    pub publish_context: Shared<Strings>,
    /// The node has confirmed that nothing of the volume is mounted.
    #[serde(skip_serializing_if = "is_default")]
    pub unmounted: bool,
    /// The driver answered the last attach with NOT_FOUND: it does not know the disk or the node.
    #[serde(skip_serializing_if = "is_default")]
    pub not_found: bool,
    #[serde(flatten)]
    pub call: Attempts,
    pub conditions: Conditions,
}

/// An Attachment never leaves `Detaching`, so a node's report that it has unmounted the volume stays true.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum AttachmentPhase {
    #[default]
    Attaching,
    Attached,
    Detaching,
}

shown_by_name!(AttachmentPhase);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Claim {
    pub allocation: Name,
    pub uid: AllocationId,
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
}

/// What must be undone before an Attachment may go. An undo is owed from the moment that its call is first tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OwedUndo {
    Nothing,
    /// The node may have the volume mounted, and the driver has no attach step.
    Unmount,
    /// The node may have the volume mounted, and the disk may be attached.
    UnmountThenDetach,
    /// The node has released the volume, and the disk may be attached.
    Detach,
}

impl Attachment {
    pub fn id(&self) -> AttachmentId {
        AttachmentId::new(self.uid())
    }

    pub fn owed_undo(&self) -> OwedUndo {
        match (self.spec.attach, self.status.call.last) {
            // A node mounts only what has been attached.
            (true, LastCall::NeverCalled) => OwedUndo::Nothing,
            (true, _) if self.is_released_by_node() => OwedUndo::Detach,
            (true, _) => OwedUndo::UnmountThenDetach,
            (false, _) if self.is_released_by_node() => OwedUndo::Nothing,
            (false, _) => OwedUndo::Unmount,
        }
    }

    /// The node has reported that every allocation with a claim has finished, and that nothing is mounted.
    pub fn is_released_by_node(&self) -> bool {
        self.status.unmounted && self.status.claims.is_empty()
    }

    /// Records the attach as done, so that a detach is owed. A restored record cannot show whether the disk was
    /// attached after the backup was taken.
    pub fn assume_attached(&mut self) {
        if self.spec.attach && self.status.call.last == LastCall::NeverCalled {
            self.status.call.last = LastCall::Done(Method::ControllerPublishVolume);
        }
    }

    /// Whether the storage will not attach the disk to this node, though it might to another.
    pub fn is_refused_on_node(&self) -> bool {
        let attach = Method::ControllerPublishVolume;
        match self.status.call.error_of(attach) {
            _ if self.status.phase != AttachmentPhase::Attaching => false,
            Some(Code::ResourceExhausted) => true,
            Some(Code::NotFound | Code::Internal | Code::Unknown) => self.status.call.keeps_failing(attach),
            _ => false,
        }
    }

    /// Whether a disk in `places` can be used on no other node, now or later. A zone that has one node today is not
    /// enough, even if it has that node's name, so each place must name the node under a key that stands for hosts.
    pub fn is_local(&self, places: &[Topology]) -> bool {
        let is_this_node = |(key, value): (&String, &String)| {
            stands_for_hosts(key) && (self.spec.node == *value || self.spec.storage_node.as_name() == value)
        };
        !places.is_empty() && places.iter().all(|place| place.iter().any(is_this_node))
    }

    pub fn volume_key(&self) -> Key {
        self.key().sibling(&self.spec.volume)
    }

    pub fn is_claimed_by(&self, allocation: AllocationId) -> bool {
        self.status.claims.iter().any(|claim| claim.uid == allocation)
    }
}

/// CSI leaves the keys of a topology to each driver. Those of local storage end with one of these words.
fn stands_for_hosts(key: &str) -> bool {
    let word = key.rsplit('/').next().unwrap_or(key).to_ascii_lowercase();
    ["node", "nodename", "nodeid", "host", "hostname"].contains(&word.as_str())
}
