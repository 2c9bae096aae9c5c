//! Asks a driver for the free space of each of its pools in turn, and keeps the figures in the Plugin's status.

use std::collections::{BTreeMap, BTreeSet};

use super::figures::INTERVAL;
use crate::api::{
    Allocation, Attempts, Capability, Feature, LaterCapability, Name, Need, Plugin, Pool, Request, Size, Strings,
    Topology,
};
use crate::reconcile::call::{self, WantedCall};
use crate::reconcile::draft::Draft;
use crate::reconcile::moments;
use crate::reconcile::route::{Route, is_node_local, route};

/// How many pools of one plugin are measured. A disk in any other is placed without knowing whether it fits.
const MOST_POOLS: usize = 256;
const MOST_PARAMETER_SETS: usize = 8;
/// How many of the plugin's volumes are read for their parameters.
const SAMPLED_VOLUMES: usize = 1024;

pub fn survey(draft: &mut Draft, plugin: &mut Plugin) {
    if !draft.view.controllers_of_plugin(&plugin.key()).iter().any(|instance| can_measure(instance)) {
        return plugin.status.pools.clear();
    }
    moments::wake_after(draft, INTERVAL);
    if call::is_busy(draft) {
        return;
    }
    let places = places(draft, plugin);
    let parameter_sets = parameter_sets(draft, plugin);
    let pairs = parameter_sets.iter().flat_map(|parameters| places.iter().map(move |place| (place, parameters)));
    let mut pools = Vec::new();
    let mut due = Vec::new();
    for ((place, node), parameters) in pairs.take(MOST_POOLS) {
        let figure = draft.facts.pools.figure(plugin.name(), place, parameters);
        match figure.map(|figure| figure.due()) {
            Some(at) if at > draft.facts.uptime => moments::wake_after(draft, at - draft.facts.uptime),
            at => due.push((at, place, *node, parameters)),
        }
        let mut stored = plugin.status.pools.iter();
        let shown = stored.find(|pool| pool.topology == *place && pool.parameters == *parameters).map(|pool| pool.free);
        let free = match (figure.map(|figure| figure.free), shown) {
            (Some(Some(measured)), Some(shown)) if !is_worth_storing(shown, measured) => Some(shown),
            (Some(measured), _) => measured,
            // What the previous leader measured stands until this one has asked.
            (None, shown) => shown,
        };
        pools.extend(free.map(|free| Pool { topology: place.clone(), parameters: parameters.clone(), free }));
    }
    due.sort_by_key(|(at, ..)| *at);
    let asked = due.into_iter().find(|(_, place, node, parameters)| ask(draft, plugin, place, *node, parameters));
    // One write covers all the pools that are measured for the first time.
    if asked.is_none_or(|(measured_before, ..)| measured_before.is_some()) {
        plugin.status.pools = pools;
    }
}

fn can_measure(instance: &Allocation) -> bool {
    let has_it = instance.fingerprint().is_some_and(|it| it.later_capabilities.contains(&LaterCapability::FreeSpace));
    has_it && instance.is_wanted() && instance.is_healthy_plugin()
}

/// Free space changes all the time, so a write needs a change of 5% and of 16 MiB, or a pool that has filled up.
fn is_worth_storing(shown: Size, measured: Size) -> bool {
    let (shown, measured) = (shown.bytes(), measured.bytes());
    shown.abs_diff(measured) > (shown / 20).max(16 << 20) || (measured == 0 && shown != 0)
}

/// The places that can be measured, each with a node there if the plugin's disks are local to nodes.
fn places<'a>(draft: &Draft<'a>, plugin: &Plugin) -> BTreeMap<Topology, Option<&'a Name>> {
    if !plugin.can(Capability::Topology) {
        return [(Topology::new(), None)].into();
    }
    let is_local = is_node_local(draft.view, plugin.name());
    let mut places = BTreeMap::new();
    for instance in draft.view.instances_of_plugin(&plugin.key()).iter().filter(|instance| instance.is_wanted()) {
        let Some(storage) = instance.fingerprint().and_then(|fingerprint| fingerprint.node.as_ref()) else { continue };
        let can_be_asked = !is_local || can_measure(instance);
        if can_be_asked && places.len() < MOST_POOLS && !places.contains_key(&storage.topology) {
            places.insert(storage.topology.clone(), is_local.then_some(&instance.spec.node));
        }
    }
    places
}

/// The plugin's default parameters, and then each other set that its volumes have.
fn parameter_sets(draft: &mut Draft, plugin: &Plugin) -> Vec<Strings> {
    let defaults = &plugin.spec.volume_defaults.parameters;
    let volumes = draft.view.volumes_of_plugin(&plugin.key());
    draft.count_reads(volumes.len().min(SAMPLED_VOLUMES));
    let own: BTreeSet<_> = volumes.iter().take(SAMPLED_VOLUMES).map(|volume| &volume.spec.parameters).collect();
    let mut sets = vec![defaults.clone()];
    for own in own {
        let set: Strings = defaults.clone().into_iter().chain(own.clone()).collect();
        if sets.len() < MOST_PARAMETER_SETS && !sets.contains(&set) {
            sets.push(set);
        }
    }
    sets
}

/// Returns whether the pool is being asked about, or waits only for a call slot.
fn ask(draft: &mut Draft, plugin: &Plugin, place: &Topology, node: Option<&Name>, parameters: &Strings) -> bool {
    let topology = if place.is_empty() { &[] } else { std::slice::from_ref(place) };
    let to = Route { node, spread: 0, topology, is_undo: false };
    let need = Need { feature: Feature::FreeSpace, action: "asking for free space".into() };
    let serving = route(draft, plugin.name(), &to).ok().filter(|instance| can_measure(instance));
    let serving = serving.and_then(|instance| draft.view.node(&instance.spec.node));
    if serving.is_none_or(|node| need.check_agent(node).is_err()) {
        return false;
    }
    let wanted = WantedCall {
        subject: plugin.uid(),
        plugin: plugin.name(),
        request: Request::FreeSpace { place: place.clone(), parameters: parameters.clone() },
        secret: None,
        mount_flags: &[],
        route: to,
        is_replay: false,
    };
    call::attempt(draft, &mut Attempts::default(), wanted);
    true
}
