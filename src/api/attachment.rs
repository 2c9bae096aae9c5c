//! Attachment: a volume on a node, from the intent to attach until its undo is confirmed.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::*;

/// A Volume on a node. Made by Berth. It carries all that its undo needs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct AttachmentSpec {
    pub volume: Name,
    pub node: Name,
    pub volume_uid: Uid,
    pub plugin: Name,
    /// The disk's id.
    pub external_id: Name,
    /// The node's id, as the storage knows it.
    pub storage_node: Name,
    /// The plugin has an attach step.
    pub attach: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<Key>,
    pub shape: Shape,
    /// Tells whether the volume's mount flags have changed since, without repeating them.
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
    pub publish_context: Strings,
    /// The node has confirmed that nothing of the volume is mounted.
    #[serde(skip_serializing_if = "is_default")]
    pub unmounted: bool,
    #[serde(flatten)]
    pub call: Attempts,
    pub conditions: Conditions,
}

/// An Attachment never comes back from `Detaching`, so a node's word that it has unmounted stays true.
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
    pub uid: Uid,
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
}

impl Attachment {
    pub fn volume_key(&self) -> Key {
        self.key().sibling(&self.spec.volume)
    }

    pub fn is_claimed_by(&self, allocation: Uid) -> bool {
        self.status.claims.iter().any(|claim| claim.uid == allocation)
    }
}
