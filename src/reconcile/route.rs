//! Which instance of a plugin serves a controller call. This comes from live health, never from what is remembered.

use super::draft::Draft;
use super::reach::spelled;
use super::{Call, Topic, identity};
use crate::api::{Allocation, Kind, Name, PluginType, Reason, Ref, Topology, Wait, digest, reaches};
use crate::view::{View, global};

pub struct Route<'a> {
    /// Calls for one node go to one instance, since attaches to a machine can race for device names.
    pub node: Option<&'a Name>,
    /// Chooses the instance for a call that concerns no particular node, so that such calls are spread out.
    pub spread: u128,
    /// Where the disk is. A Monolith with topology serves only disks that it can reach.
    pub topology: &'a [Topology],
    /// The call is an undo, so an instance that is retiring, or on a failing node, may serve it.
    pub is_undo: bool,
}

pub fn route<'a>(draft: &mut Draft<'a>, plugin: &Name, route: &Route) -> Result<&'a Allocation, Wait> {
    let view = draft.view;
    let facts = draft.facts;
    let instances = view.controllers_of_plugin(&global(plugin));
    let provider = view.plugin(plugin).map(|record| record.status.provider.clone()).unwrap_or_default();
    let serves = |instance: &Allocation, retiring: bool| {
        instance.is_deleting() == retiring
            && instance.is_healthy_plugin()
            && identity::is_of_driver(instance, &provider)
            && !instance.must_stop()
            && facts.is_linked(&instance.spec.node)
            && can_reach(instance, route.topology)
    };
    let on_node =
        route.node.map_or(&[][..], |node| view.allocations_on_node(&global(node))).iter().filter(|instance| {
            instance.spec.plugin().is_some_and(|role| role.name == *plugin && role.r#type == PluginType::Monolith)
        });
    let start = route.node.map_or(route.spread, digest) % instances.len().max(1) as u128;
    let (before, after) = instances.split_at(start as usize);
    let in_order = on_node.chain(after).chain(before).map(AsRef::as_ref);
    let working = in_order.clone().filter(|instance: &&Allocation| !facts.is_failing(&instance.spec.node));
    let mut found = working.clone().find(|instance| serves(instance, false));
    if route.is_undo {
        found = found.or_else(|| working.clone().find(|instance| serves(instance, true)));
        // A node whose disk is full can still delete, and that may be what frees the disk.
        found = found.or_else(|| in_order.clone().find(|instance| serves(instance, instance.is_deleting())));
    }
    found.ok_or_else(|| {
        draft.watch(Topic::Controllers(plugin.clone()));
        let out_of_reach = !route.topology.is_empty() && is_node_local(view, plugin);
        let place = if out_of_reach {
            format!(" that can reach the disk in {}", spelled(route.topology))
        } else {
            String::new()
        };
        Wait::new(Reason::NoController, format!("plugin {plugin} has no healthy controller{place}"))
            .on(Ref::new(Kind::Plugin, &global(plugin)))
    })
}

/// The topology of a Monolith instance, if it reports one. Such an instance serves only the disks that it can reach
/// from there.
pub fn confinement(instance: &Allocation) -> Option<&Topology> {
    let is_monolith = instance.spec.plugin()?.r#type == PluginType::Monolith;
    let topology = &instance.fingerprint()?.node.as_ref()?.topology;
    (is_monolith && !topology.is_empty()).then_some(topology)
}

/// The [`confinement`] of the instance that served `call`, as a list that is empty if it has none.
pub fn place_of(view: &View, call: &Call) -> Vec<Topology> {
    let instance = view.allocations_on_node(&global(&call.node)).iter().find(|it| it.id() == call.call.instance);
    instance.and_then(|instance| confinement(instance)).cloned().into_iter().collect()
}

pub fn can_reach(instance: &Allocation, disk: &[Topology]) -> bool {
    confinement(instance).is_none_or(|place| reaches(place, disk))
}

/// Whether each controller instance of the plugin sees only the disks within its own topology.
pub fn is_node_local(view: &View, plugin: &Name) -> bool {
    let answered = view.controllers_of_plugin(&global(plugin)).iter().find(|instance| instance.fingerprint().is_some());
    answered.is_some_and(|instance| confinement(instance).is_some())
}
