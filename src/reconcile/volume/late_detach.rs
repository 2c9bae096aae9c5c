//! Detaches that got no answer. One could still land and undo the next attach to the same node, so the Volume remembers
//! it after the Attachment has gone.

use crate::api::{Attachment, Deadline, LateDetach, Name, Volume};
use crate::reconcile::deadline;
use crate::reconcile::draft::Draft;

/// Moves the landing window of an Attachment that is about to go onto its Volume.
pub fn remember(draft: &Draft, attachment: &Attachment, volume: &mut Volume) {
    let node = &attachment.spec.node;
    // After a restore, another Attachment on that node may have left a window already.
    let window = deadline::later(draft, window_on(volume, node), *attachment.status.call.window);
    volume.status.late_detaches.retain(|late| late.node != *node);
    if let Some(window) = window.and_then(|window| deadline::carry_on(draft, window, &volume.spec.plugin)) {
        volume.status.late_detaches.push(LateDetach::new(node.clone(), window));
    }
}

pub fn window_on(volume: &Volume, node: &Name) -> Option<Deadline> {
    volume.status.late_detaches.iter().find(|late| late.node == *node).map(LateDetach::window)
}

/// Keeps the windows of late detaches on this leader's clock, and drops those that have closed.
pub fn follow(draft: &mut Draft, volume: &mut Volume) {
    for late in std::mem::take(&mut volume.status.late_detaches).into_inner() {
        if let Some(window) = deadline::carry_on(draft, late.window(), &volume.spec.plugin) {
            deadline::wake_after(draft, window);
            volume.status.late_detaches.push(LateDetach::new(late.node, window));
        }
    }
}
