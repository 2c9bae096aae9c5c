//! When a plugin instance that was told to stop may exit: once nothing depends on it, or a peer can take over.

use super::draft::Draft;
use super::route::{can_reach, confinement};
use super::{Topic, identity, snapshot};
use crate::api::*;
use crate::view::global;

pub fn may_exit(draft: &mut Draft, instance: &Allocation) -> Result<(), Wait> {
    let Some(role) = instance.spec.plugin() else { return Ok(()) };
    // Only once its retirement is stored: until then a peer may count on it, and a call may be planned for it.
    if draft.view.allocations.get(&instance.key()).is_some_and(|stored| !stored.is_deleting()) {
        return Err(Wait::new(Reason::Retiring, "it has been told to stop"));
    }
    // Another driver can undo nothing.
    if draft.view.plugin(&role.name).is_some_and(|plugin| !identity::is_of_driver(instance, &plugin.status.provider)) {
        return Ok(());
    }
    let here = draft.view.allocations_on_node(&global(&instance.spec.node));
    // A successor on the same node cannot answer before this one is dead, so being prepared has to do.
    let has_successor = |serves: fn(PluginType) -> bool| {
        let succeeds = |next: &CsiPlugin| next.name == role.name && serves(next.r#type);
        here.iter().any(|next| next.is_wanted() && next.status.prepared && next.spec.plugin().is_some_and(succeeds))
    };
    let mut dependent = None;
    if role.r#type.serves_node() && !has_successor(PluginType::serves_node) {
        let mut attachments = draft.view.attachments_on_node(&global(&instance.spec.node)).iter();
        dependent = attachments.find(|attachment| attachment.spec.plugin == role.name).map(|found| found.reference());
    }
    if dependent.is_none() && role.r#type.serves_controller() {
        draft.watch(Topic::Controllers(role.name.clone()));
        let is_relieved = has_successor(PluginType::serves_controller) || has_peer(draft, instance, &role.name);
        dependent = caller(draft, instance).or_else(|| owed_undo(draft, instance, &role.name).filter(|_| !is_relieved));
    }
    dependent.map_or(Ok(()), |record| {
        Err(Wait::new(Reason::Retiring, format!("it stays until {record} no longer needs it")).on(record))
    })
}

/// A call that it is serving would end without an answer, and hold up its opposite.
fn caller(draft: &Draft, instance: &Allocation) -> Option<Ref> {
    let in_flight = draft.facts.calls.iter().filter(|(_, state)| state.result.is_none());
    in_flight.filter(|(_, state)| state.call.call.instance == instance.uid()).map(|(subject, _)| subject).min().cloned()
}

fn has_peer(draft: &Draft, instance: &Allocation, plugin: &Name) -> bool {
    draft.view.controllers_of_plugin(&global(plugin)).iter().any(|peer| {
        let is_serving = peer.is_wanted() && peer.is_healthy_plugin() && draft.facts.is_linked(&peer.spec.node);
        is_serving && confinement(peer).is_none_or(|place| confinement(instance) == Some(place))
    })
}

/// A record whose undo needs a controller. A drain does not wait for deletions that nobody has asked for.
fn owed_undo(draft: &mut Draft, instance: &Allocation, plugin: &Name) -> Option<Ref> {
    let (view, key) = (draft.view, global(plugin));
    let is_draining = view.node(&instance.spec.node).is_some_and(|node| node.is_draining());
    let (attachments, volumes) = (view.attachments_of_plugin(&key), view.volumes_owing_deletion(&key));
    if confinement(instance).is_some() {
        draft.spend(attachments.len() + volumes.len());
    }
    let attachments = attachments.iter().filter(|attachment| {
        let volume = view.volumes.get(&attachment.volume_key());
        attachment.spec.attach && volume.is_none_or(|volume| can_reach(instance, volume.topology()))
    });
    let volumes = volumes
        .iter()
        .filter(|volume| (volume.is_deleting() || !is_draining) && can_reach(instance, volume.topology()));
    let snapshots = view.snapshots_of_plugin(&key).iter().filter(|record| {
        let is_in_reach = record.status.origin.as_ref().is_some_and(|origin| can_reach(instance, &origin.topology));
        snapshot::owes_deletion(record) && (record.is_deleting() || !is_draining) && is_in_reach
    });
    let attachments = attachments.map(|attachment| attachment.reference());
    attachments.chain(volumes.map(|volume| volume.reference())).chain(snapshots.map(|record| record.reference())).next()
}
