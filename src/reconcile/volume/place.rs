//! Where a new disk is asked for. Places that have refused it come last, and those without room before them.

use crate::api::{
    Capability, Code, CreateOn, Creation, Key, Method, Plugin, Reason, Topology, Volume, VolumeSpec, Wait, digest,
    overlap, reaches,
};
use crate::reconcile::draft::Draft;
use crate::reconcile::reach;
use crate::reconcile::route::{Route, confinement, is_node_local, route};
use crate::view::{View, global};

/// How many node instances are sampled for their topology, when a disk is created without waiting for an allocation.
const SAMPLED_NODES: usize = 256;
const MOST_REQUISITES: usize = 16;
const MOST_REFUSALS_KEPT: usize = 256;
/// Once every place has refused, the others are tried again after this many attempts, which take about five minutes.
const ATTEMPTS_PER_ROUND: u32 = 16;
/// The same for a request that the driver calls wrong, which is repeated more slowly.
const REFUSED_ATTEMPTS_PER_ROUND: u32 = 5;

/// Where a copy must be made: beside its source, if the plugin's disks are local to nodes.
pub fn source_topology<'a>(view: &'a View, key: &Key, spec: &VolumeSpec) -> &'a [Topology] {
    let Some(source) = spec.source.as_ref().filter(|_| is_node_local(view, &spec.plugin)) else { return &[] };
    let snapshot =
        source.snapshot.as_ref().and_then(|name| view.snapshots.get(&key.sibling(name))?.status.origin.as_ref());
    let original = source.volume.as_ref().and_then(|name| view.volumes.get(&key.sibling(name)));
    snapshot.map(|origin| &origin.topology[..]).or(original.map(|volume| volume.topology())).unwrap_or_default()
}

/// The places for `creation`, the most preferred first.
pub fn requisite(
    draft: &mut Draft,
    volume: &Volume,
    plugin: &Plugin,
    creation: &Creation,
) -> Result<Vec<Topology>, Wait> {
    let view = draft.view;
    let name = plugin.name();
    let beside_source = source_topology(view, &volume.key(), &volume.spec);
    if !overlap(beside_source, &volume.spec.topology) {
        let [asked, source] = [&volume.spec.topology[..], beside_source].map(reach::spelled);
        let message = format!(
            "spec.topology asks for {asked}, but plugin {name} makes a copy only beside its source, in {source}"
        );
        return Err(Wait::new(Reason::Refused, message));
    }
    let allowed = if beside_source.is_empty() { &volume.spec.topology } else { beside_source };
    let place = if volume.spec.create_on == Some(CreateOn::FirstUse) {
        let all = view.allocations_using_volume(&volume.key());
        let placed = all.iter().filter(|allocation| allocation.is_wanted() && super::is_meant_for(volume, allocation));
        let mut places =
            placed.filter_map(|allocation| Some(&view.node(&allocation.spec.node)?.plugin(name)?.storage.topology));
        let unused = || Wait::new(Reason::WaitingForFirstUse, "the disk is made when a job that mounts it is placed");
        Some(places.find(|place| reaches(place, allowed)).ok_or_else(unused)?)
    } else if is_node_local(view, name) {
        // A repeat must reach the same instance, or a second disk is made on another node.
        local_place(draft, volume, creation, allowed)?
    } else {
        None
    };
    let mut places = match place {
        _ if !plugin.can(Capability::Topology) => Vec::new(),
        Some(place) if !place.is_empty() => vec![place.clone()],
        _ if !allowed.is_empty() => allowed.to_vec(),
        _ => wherever_nodes_are(view, volume, plugin)?,
    };
    places.sort_by_cached_key(|place| drawbacks(draft, volume, creation, place));
    if allowed.is_empty() {
        places.truncate(MOST_REQUISITES);
    }
    Ok(places)
}

/// What speaks against a place, the weightiest first.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct Drawbacks {
    has_refused: bool,
    /// Some drivers clone a disk only within its zone.
    is_away_from_source: bool,
    lacks_room: bool,
}

fn drawbacks(draft: &Draft, volume: &Volume, creation: &Creation, place: &Topology) -> Drawbacks {
    let cloned = volume.spec.source.as_ref().and_then(|source| source.volume.as_ref());
    let original = cloned.and_then(|name| draft.view.volumes.get(&volume.key().sibling(name)));
    let size = creation.capacity.unwrap_or_default();
    Drawbacks {
        has_refused: volume.status.refused_in.contains(place),
        is_away_from_source: original.is_some_and(|original| !reaches(place, original.topology())),
        lacks_room: draft.facts.pools.lacks_room(&volume.spec.plugin, place, &creation.parameters, size, 0),
    }
}

/// The place of the instance that is to make the disk, where each instance has storage of its own.
fn local_place<'a>(
    draft: &mut Draft<'a>,
    volume: &Volume,
    creation: &Creation,
    allowed: &[Topology],
) -> Result<Option<&'a Topology>, Wait> {
    let plugin = &volume.spec.plugin;
    let anywhere = Route { node: None, spread: volume.uid().bits(), topology: allowed, is_undo: false };
    let Some(first) = confinement(route(draft, plugin, &anywhere)?) else { return Ok(None) };
    let to_beat = drawbacks(draft, volume, creation, first);
    if to_beat == Drawbacks::default() {
        return Ok(Some(first));
    }
    let instances = draft.view.controllers_of_plugin(&global(plugin));
    draft.count_reads(instances.len());
    let mut better: Vec<_> = instances
        .iter()
        .filter_map(|instance| Some((confinement(instance)?, &instance.spec.node)))
        .filter(|(place, _)| reaches(place, allowed))
        .map(|(place, node)| (drawbacks(draft, volume, creation, place), digest(&(volume.uid(), node)), place, node))
        .filter(|(drawbacks, ..)| *drawbacks < to_beat)
        .collect();
    better.sort();
    let served = better.into_iter().find(|(.., place, node)| {
        route(draft, plugin, &Route { node: Some(node), topology: std::slice::from_ref(place), ..anywhere }).is_ok()
    });
    Ok(Some(served.map_or(first, |(.., place, _)| place)))
}

/// Whether the last error of CreateVolume says that the disk may do better in another place. RESOURCE_EXHAUSTED means
/// just that. Where each node has storage of its own, so may OUT_OF_RANGE, since their pools differ in size, and any
/// error that lasts.
pub fn is_refused_here(view: &View, volume: &Volume) -> bool {
    let call = &volume.status.call;
    match call.error_of(Method::CreateVolume) {
        Some(Code::ResourceExhausted) => true,
        Some(Code::OutOfRange) => is_node_local(view, &volume.spec.plugin),
        Some(Code::Internal | Code::Unknown | Code::FailedPrecondition) => {
            call.keeps_failing(Method::CreateVolume) && is_node_local(view, &volume.spec.plugin)
        }
        _ => false,
    }
}

pub fn note_refusal(volume: &mut Volume, place: &Topology) {
    let call = &volume.status.call;
    let is_round_over = if call.last.is_refused() {
        call.retry.count >= REFUSED_ATTEMPTS_PER_ROUND
    } else {
        call.retry.count.is_multiple_of(ATTEMPTS_PER_ROUND)
    };
    let refused = &mut volume.status.refused_in;
    if !refused.contains(place) && refused.len() < MOST_REFUSALS_KEPT {
        refused.push(place.clone());
        // The next place starts with short pauses of its own.
        volume.status.call.retry.count = 0;
    } else if is_round_over {
        *refused = vec![place.clone()].into();
    }
}

fn wherever_nodes_are(view: &View, volume: &Volume, plugin: &Plugin) -> Result<Vec<Topology>, Wait> {
    let instances = view.instances_of_plugin(&global(plugin.name())).iter().filter(|instance| instance.is_wanted());
    let nodes = instances.filter_map(|instance| instance.fingerprint()?.node.as_ref()).take(SAMPLED_NODES);
    let mut places: Vec<_> = nodes.map(|node| node.topology.clone()).collect();
    if places.is_empty() && plugin.status.nodes_expected > 0 {
        let message = format!("no node of plugin {} has said where it is yet", plugin.name());
        return Err(Wait::new(Reason::PluginStarting, message).on(plugin.reference()));
    }
    places.retain(|place| !place.is_empty());
    // Drivers prefer the first topology, so each volume gets its own order to spread the disks.
    places.sort_by_cached_key(|place| digest(&(volume.uid(), place)));
    places.dedup();

    Ok(places)
}
