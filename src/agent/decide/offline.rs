//! Starting without a leader, for jobs with `startOffline`.
//!
//! The journal holds no secret and no grant. What else such an allocation needs is kept in a kit of its own.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::allocation_state::AllocationState;
use super::index::Group;
use super::node_state::NodeState;
use crate::api::{AllocationId, AttachmentId, Name, Request, SecretData, Task, VolumeOrder};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OfflineKit {
    secrets: BTreeMap<AllocationId, BTreeMap<Name, SecretData>>,
    volumes: BTreeMap<AttachmentId, VolumeOrder>,
}

impl NodeState {
    /// The orders of the allocation's volumes, if it has been granted them all and none could be used on another node.
    fn local_volumes(&self, uid: AllocationId, state: &AllocationState) -> Option<Vec<(AttachmentId, &VolumeOrder)>> {
        let local = |name: &Name| {
            let attachment = self.granted(uid, &state.order.key.sibling(name)).ok()?;
            Some((attachment, self.volumes.get(&attachment)?.order.as_ref().filter(|order| order.local)?))
        };
        let is_wanted = state.order.start_offline && !state.is_dismissed() && !state.stopping;
        is_wanted.then(|| state.order.spec.volumes.iter().map(|used| local(&used.name)).collect())?
    }

    pub(super) fn may_run_offline(&self, uid: AllocationId, state: &AllocationState) -> bool {
        self.local_volumes(uid, state).is_some()
    }

    /// What to keep on disk. It is not known until a leader has sent complete orders.
    pub fn offline_kit(&self) -> Option<OfflineKit> {
        let mut kit = OfflineKit::default();
        for (uid, state) in &self.allocations {
            if let Some(volumes) = self.local_volumes(*uid, state) {
                kit.secrets.insert(*uid, state.order.secrets.clone());
                kit.volumes.extend(volumes.into_iter().map(|(attachment, order)| (attachment, order.clone())));
            }
        }
        for order in kit.volumes.values_mut() {
            order.claims.retain(|claim| kit.secrets.contains_key(&claim.uid));
        }
        self.heard.then_some(kit)
    }

    /// Goes on as if a leader had repeated what is in the kit. Returns a line for each allocation that waits for a
    /// leader, or no longer does.
    pub fn start_offline(&mut self, kit: &OfflineKit) -> Vec<String> {
        let mut lines = Vec::new();
        for (uid, state) in self.allocations.iter_mut().filter(|(_, state)| !state.is_dismissed() && !state.stopping) {
            let kept = kit.secrets.get(uid);
            if let Some(secrets) = kept.filter(|_| !state.ordered) {
                state.order.start_offline = true;
                state.order.secrets = secrets.clone();
            }
            let Some(need) = need_of(state).filter(|_| !state.is_live()) else { continue };
            let allocation = &state.order.key;
            lines.push(match kept {
                Some(_) => format!("no leader answers, so allocation {allocation} starts without one, as its job has startOffline"),
                None if state.order.start_offline => format!(
                    "allocation {allocation} waits for a leader despite startOffline, because {need} and that is not \
                     known to be local to this node"
                ),
                None => format!(
                    "allocation {allocation} waits for a leader, because {need}; a job with startOffline starts without one"
                ),
            });
        }
        for (attachment, order) in &kit.volumes {
            if let Some(volume) = self.volumes.get_mut(attachment).filter(|volume| !volume.is_leaving()) {
                volume.order.get_or_insert_with(|| order.clone());
            }
        }
        self.woken.extend(self.subjects());
        lines
    }

    /// Whether the call would take a disk from under an allocation that has run while the leader took the node to be off.
    pub fn is_still_used_offline(&self, plugin: &Name, request: &Request) -> bool {
        let (Request::DeleteVolume { disk } | Request::Detach { disk, .. }) = request else { return false };
        self.volumes_in(&Group::Disk(plugin.clone(), disk.clone())).any(|(_, volume)| {
            let mut users = volume.entry.targets.keys().filter_map(|uid| self.order(*uid));
            volume.entry.withdrawn && volume.holds_on() && users.any(|order| order.start_offline)
        })
    }
}

/// What the allocation needs that the journal does not hold.
fn need_of(state: &AllocationState) -> Option<String> {
    let spec = &state.order.spec;
    let volume = spec.volumes.first().map(|used| format!("it mounts volume/{}", used.name));
    volume.or_else(|| spec.tasks.iter().flat_map(Task::secrets).next().map(|name| format!("it needs secret/{name}")))
}
