//! Whether any node that is in service can reach a disk or a snapshot.

use super::draft::{Draft, Topic};
use crate::api::{
    Attachment, ConditionType, Kind, Name, Node, Reason, Ref, Snapshot, Standing, Topology, Volume, Wait,
};
use crate::view::{View, global, place_keys};
use crate::words::pairs;

/// Why a node cannot report on what it holds.
#[derive(Clone)]
pub struct Absence {
    pub standing: Standing,
    pub wait: Wait,
}

pub fn absence(view: &View, node: &Name) -> Option<Absence> {
    let target = || Ref::new(Kind::Node, &global(node));
    let Some(node) = view.node(node) else {
        let wait = Wait::new(Reason::NeverJoined, format!("{} does not exist", target())).on(target());
        return Some(Absence { standing: Standing::NeverJoined, wait });
    };
    match node.standing() {
        Standing::Unjudged | Standing::Heard => None,
        Standing::Failing if !node.status.mute => None,
        // A fenced node that is still heard is not absent. It has to report that its tasks have stopped.
        Standing::Fenced | Standing::FencedButHeard if node.status.heartbeating && !node.status.mute => None,
        standing => Some(Absence { standing, wait: node.status.conditions.unmet(ConditionType::Ready)?.on(target()) }),
    }
}

/// Whether the node could mount a volume of `plugin` that is within its topology.
pub fn serves(node: &Node, plugin: &Name) -> bool {
    node.is_heard() && node.plugin(plugin).is_some_and(|instance| instance.healthy)
}

/// A volume that is in use is judged by the nodes that have it, since it stays mounted while its plugin restarts.
pub fn of_volume<'a>(
    draft: &mut Draft,
    volume: &Volume,
    attachments: impl Iterator<Item = &'a Attachment>,
) -> Result<(), Wait> {
    let mut first_absent = None;
    for attachment in attachments {
        let Some(absence) = absence(draft.view, &attachment.spec.node) else { return Ok(()) };
        first_absent.get_or_insert(absence.wait);
    }
    match first_absent {
        Some(wait) => {
            let message = format!("every node that has it is out of service: {}", wait.message);
            Err(Wait { reason: Reason::Unreachable, message, ..wait })
        }
        None => of_place(draft, &volume.spec.plugin, &volume.status.topology),
    }
}

pub fn of_snapshot(draft: &mut Draft, snapshot: &Snapshot) -> Result<(), Wait> {
    match &snapshot.status.origin {
        Some(origin) if origin.local => of_place(draft, &origin.plugin, &origin.topology),
        _ => Ok(()),
    }
}

/// Whether something in `places` can be reached. What has no topology depends on no particular node.
pub fn is_reached(view: &View, plugin: &Name, places: &[Topology]) -> bool {
    let is_anywhere = places.is_empty() || places.iter().any(Topology::is_empty);
    is_anywhere || view.nodes_within(plugin, places).any(|node| serves(node, plugin))
}

fn of_place(draft: &mut Draft, plugin: &Name, places: &[Topology]) -> Result<(), Wait> {
    if is_reached(draft.view, plugin, places) {
        return Ok(());
    }
    place_keys(plugin, places).into_iter().for_each(|segment| draft.watch(Topic::Reach(segment)));
    let place = spelled(places);
    let Some(node) = draft.view.nodes_within(plugin, places).next() else {
        return Err(Wait::new(
            Reason::Unreachable,
            format!("it is in {place}, and no node there runs plugin {plugin}"),
        ));
    };
    let (state, cause) = match node.is_heard() {
        true => (format!("has no healthy plugin {plugin}"), Ref::new(Kind::Plugin, &global(plugin))),
        false => ("is out of service".into(), node.reference()),
    };
    let cause = if node.is_draining() { node.reference() } else { cause };
    Err(Wait::new(Reason::Unreachable, format!("it is in {place}, where node {} {state}", node.name())).on(cause))
}

pub fn spelled(places: &[Topology]) -> String {
    places.iter().map(pairs).collect::<Vec<_>>().join(" or ")
}
