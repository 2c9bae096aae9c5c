//! The volumes that a lost node holds, and what becomes of each.

use std::sync::Arc;

use super::question::{Question, Records};
use super::walk::Trail;
use crate::api::{AllocationId, Attachment, AttachmentSpec, Key, Name, OnNodeLoss, Plugin, PluginSpec, Record, Span};
use crate::words::listed;

/// A volume on a lost node.
pub struct Held {
    attachment: Arc<Attachment>,
    /// How long the node must be silent before the volume is detached without a fence, if its Plugin allows that.
    detach_after: Option<Span>,
}

impl Held {
    /// Whether `onNodeLoss: Detach` would move it, and is not set.
    pub fn could_detach(&self) -> bool {
        self.attachment.spec.attach && self.detach_after.is_none()
    }

    pub fn describe(&self) -> String {
        let Record { spec: AttachmentSpec { volume, node, plugin, attach, .. }, status, .. } = &*self.attachment;
        let allocations = listed(status.claims.iter().map(|claim| format!("allocation/{}", claim.allocation)));
        let allocations = if allocations.is_empty() { allocations } else { format!(" for {allocations}") };
        let fate = match self.detach_after {
            Some(silence) => {
                format!("Plugin {plugin} says onNodeLoss: Detach, so it is taken after {silence} of silence")
            }
            None if *attach => {
                format!("Plugin {plugin} says onNodeLoss: Wait, so it stays until the node returns or is fenced")
            }
            None => format!("Plugin {plugin} has no attach step, so it stays until the node returns or is fenced"),
        };
        format!("Node {node} holds volume/{volume}{allocations}. {fate}.")
    }
}

/// The volumes on a lost node. Those that the trail passes through come first.
pub fn held_on(node: Name, trail: &Trail, records: &mut Records) -> Vec<Held> {
    let mut attachments = records.all::<AttachmentSpec>(Question::AttachmentsOn(node));
    let is_involved = |attachment: &Attachment| {
        trail.objects().any(|object| {
            object.metadata().uid == attachment.uid()
                || attachment.is_claimed_by(AllocationId::new(object.metadata().uid))
        })
    };
    attachments.sort_by_key(|attachment| !is_involved(attachment));
    let held = |attachment: Arc<Attachment>| {
        let plugin = records.get::<PluginSpec>(&Key::global(attachment.spec.plugin.clone()));
        let detaches = |plugin: &Arc<Plugin>| plugin.spec.on_node_loss == OnNodeLoss::Detach && attachment.spec.attach;
        Held { detach_after: plugin.filter(detaches).map(|plugin| plugin.spec.detach_after), attachment }
    };
    attachments.into_iter().map(held).collect()
}
