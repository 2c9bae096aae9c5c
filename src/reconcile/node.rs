//! A Node's status: whether it is heard, which plugins have answered on it, and how far its drain has come.

use std::collections::BTreeMap;

use super::draft::{Draft, release};
use super::liveness::is_off;
use super::{Presence, Verdict, clones, fencing};
use crate::api::{
    ConditionStatus, ConditionType, Machine, NODE_LABEL, Name, Node, NodePlugin, Reason, Standing, Timestamp, Wait,
    check_label,
};
use crate::words::counted;

pub fn plan(draft: &mut Draft, stored: &Node) {
    let mut node = stored.clone();
    let presence = draft.facts.nodes.get(stored.name());
    if let Some(machine) = presence.and_then(|presence| presence.machine.as_ref()) {
        take_machine(&mut node, machine);
    }
    label_with_name(&mut node);
    if let Some(presence) = presence.filter(|presence| presence.machine.is_some()) {
        node.status.boot = presence.boot.clone();
    }
    let news = fencing::plan(draft, stored, &mut node);
    let verdict = liveness(draft, &mut node, presence).map_err(|mut wait| {
        wait.message.extend(news.map(|news| format!("; {news}")));
        wait
    });
    node.status.plugins = plugins(draft, stored);
    draft.set_ready(&mut node, verdict);
    clones::report(draft, &mut node, presence);

    if node.is_draining() {
        let drained = remains(draft, stored);
        if drained.is_ok() && node.is_deleting() && !draft.view.is_recovering() {
            release(&mut node);
        }
        node.status.conditions.set(ConditionType::Drained, drained, draft.now);
    } else {
        node.status.conditions.remove(ConditionType::Drained);
    }
    announce(draft, stored, &node);
    draft.save(stored, node);
}

/// A name may be longer than a label's value. Such a node goes without the label.
fn label_with_name(node: &mut Node) {
    let name = node.name().clone();
    if node.metadata.labels.get(NODE_LABEL) != Some(&name) && check_label(NODE_LABEL, &name).is_ok() {
        node.metadata.labels.insert(Name::new_static(NODE_LABEL), name);
    }
}

/// Copies what the agent says of its machine into the Node. Labels that the agent no longer passes are removed, and
/// those that users added stay.
pub fn take_machine(node: &mut Node, machine: &Machine) {
    if node.status.machine.agent_labels != machine.agent_labels {
        node.metadata.labels.retain(|label, _| !node.status.machine.agent_labels.contains_key(label));
        node.metadata.labels.extend(machine.agent_labels.clone());
    }
    let known_place = std::mem::take(&mut node.status.machine.place);
    node.status.machine = machine.clone();
    // An agent of release 1 sends no place. The stored one is kept, since it still distinguishes the node's agent from
    // a cloned one.
    if machine.place.is_empty() {
        node.status.machine.place = known_place;
    }
}

fn liveness(draft: &Draft, node: &mut Node, presence: Option<&Presence>) -> Result<(), Wait> {
    let name = node.name().clone();
    let has_joined = !node.status.identity.is_empty();
    let verdict = presence.map_or(Verdict::Alive, |presence| presence.verdict);
    node.status.heartbeating = has_joined && verdict == Verdict::Alive;
    node.status.mute = node.status.heartbeating && presence.is_some_and(Presence::is_mute);
    node.status.silent_since = presence.filter(|_| verdict != Verdict::Alive).map(|presence| {
        let silence = i64::try_from(draft.facts.uptime.saturating_sub(presence.heard).as_millis()).unwrap_or(0);
        node.status.silent_since.unwrap_or(Timestamp::from_millis(draft.now.millis() - silence))
    });
    // Until the agent has linked to this leader, what it told the previous one stands.
    let fault = presence.and_then(Presence::fault).or(node.status.machine.fault.as_deref());
    let standing = match verdict {
        _ if is_off(draft.facts, node) => Standing::Fenced,
        _ if node.spec.fenced => Standing::FencedButHeard,
        _ if !has_joined => Standing::NeverJoined,
        Verdict::Alive if fault.is_some() => Standing::Failing,
        Verdict::Alive => Standing::Heard,
        Verdict::Lost | Verdict::PresumedLost => Standing::Lost,
        Verdict::Held => Standing::InMassSilence,
    };
    let message = match standing {
        Standing::Heard => return Ok(()),
        Standing::Failing => fault.unwrap_or_default().to_owned(),
        Standing::Unjudged | Standing::NeverJoined => format!("no agent has joined as {name}"),
        Standing::Lost => {
            let before = if node.status.machine.shutting_down { "began to shut down, and " } else { "" };
            format!("node {name} {before}has been silent since {}", node.status.silent_since.unwrap_or_default())
        }
        Standing::InMassSilence => format!(
            "most nodes fell silent at once, {name} among them, so nothing is moved until they return or are fenced"
        ),
        Standing::FencedButHeard => format!(
            "node {name} is fenced but has not been found silent, so each volume stays until the node has \
             stopped its tasks and unmounted it"
        ),
        Standing::Fenced => match node.status.fence.as_ref().filter(|_| node.is_fenced_by_policy()) {
            Some(fence) => format!("node {name} is fenced {}", fence.how()),
            None => format!("node {name} is fenced"),
        },
    };
    Err(Wait::new(standing.stored_as(), message))
}

/// The node's plugins. What a plugin has reported of the node is kept through its restarts and upgrades, and is dropped
/// with its last instance there.
fn plugins(draft: &Draft, node: &Node) -> Vec<NodePlugin> {
    let mut plugins: BTreeMap<&Name, NodePlugin> = BTreeMap::new();
    for instance in draft.view.allocations_on_node(&node.key()) {
        let Some(role) = instance.spec.plugin().filter(|role| role.r#type.serves_node()) else { continue };
        let reported = instance.fingerprint().and_then(|fingerprint| fingerprint.node.as_ref());
        let Some(storage) = reported.or(node.plugin(&role.name).map(|known| &known.storage)) else { continue };
        let healthy = instance.is_wanted() && instance.is_healthy_plugin();
        if plugins.get(&role.name).is_none_or(|other| !other.healthy) {
            plugins.insert(&role.name, NodePlugin { name: role.name.clone(), healthy, storage: storage.clone() });
        }
    }
    plugins.into_values().collect()
}

/// Succeeds once the node is drained. Otherwise the wait names what must leave next: ordinary allocations, then
/// volumes, then plugin instances.
fn remains(draft: &Draft, node: &Node) -> Result<(), Wait> {
    let attachments = draft.view.attachments_on_node(&node.key());
    let unfinished = draft.view.allocations_on_node(&node.key()).iter().filter(|left| !left.status.phase.is_finished());
    let (plugins, ordinary): (Vec<_>, Vec<_>) = unfinished.partition(|left| left.spec.plugin().is_some());
    let next = ordinary.first().map(|allocation| allocation.reference());
    let next = next.or(attachments.first().map(|attachment| attachment.reference()));
    let Some(next) = next.or(plugins.first().map(|plugin| plugin.reference())) else { return Ok(()) };
    let message = format!(
        "{}, {} and {} remain",
        counted(ordinary.len(), "allocation"),
        counted(attachments.len(), "volume"),
        counted(plugins.len(), "plugin instance")
    );
    Err(Wait::new(Reason::Draining, message).on(next))
}

fn announce(draft: &mut Draft, old: &Node, new: &Node) {
    let ready = new.status.conditions.get(ConditionType::Ready);
    match ready.filter(|ready| old.status.conditions.reason() != Some(ready.reason)) {
        Some(ready) if ready.reason == Reason::AsWanted => draft.note(new, "NodeReady", "the node is ready"),
        Some(ready) => draft.warn(new, &ready.reason.to_string(), ready.message.clone()),
        None => {}
    }
    let drained = |node: &Node| node.status.conditions.get(ConditionType::Drained).map(|drained| drained.status);
    match (drained(old), drained(new)) {
        (before, after) if before == after => {}
        (_, Some(ConditionStatus::False)) => draft.note(new, "Draining", "the node is being drained"),
        (_, Some(ConditionStatus::True)) => draft.note(new, "Drained", "nothing is left on the node"),
        (_, None) => draft.note(new, "Uncordoned", "the node takes work again"),
    }
    for plugin in &new.status.plugins {
        let name = &plugin.name;
        match (old.plugin(name).is_some_and(|before| before.healthy), plugin.healthy) {
            (false, true) => draft.note(new, "PluginHealthy", format!("plugin {name} is healthy")),
            (true, false) if new.is_draining() => {
                draft.note(new, "PluginRetiring", format!("plugin {name} is retiring"))
            }
            (true, false) => draft.warn(new, "PluginUnhealthy", format!("plugin {name} is not healthy")),
            _ => {}
        }
    }
    for gone in old.status.plugins.iter().filter(|before| new.plugin(&before.name).is_none()) {
        draft.note(new, "PluginStopped", format!("plugin {} has left the node", gone.name));
    }
}
