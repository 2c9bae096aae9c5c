//! Checks the identity of plugin instances. Any Job can use any plugin name, so the driver's own name and its id for
//! the node are compared with what Berth knew, and with the other instances.

use std::sync::Arc;

use super::Topic;
use super::draft::Draft;
use crate::api::{Allocation, Name, PROVIDER_ANNOTATION, Plugin, Reason, Ref, Wait};
use crate::view::{View, global, storage_node_key};

/// The first record that has a disk, an attachment or a snapshot in the plugin's storage. While there is one, the
/// plugin's driver cannot change.
pub fn first_holding(view: &View, plugin: &Name) -> Option<Ref> {
    let key = global(plugin);
    let mut volumes = view.volumes_of_plugin(&key).iter();
    if let Some(volume) = volumes.find(|volume| volume.disk_state().may_exist()) {
        return Some(volume.reference());
    }
    if let Some(attachment) = view.attachments_of_plugin(&key).iter().next() {
        return Some(attachment.reference());
    }
    let mut snapshots = view.snapshots_of_plugin(&key).iter();
    snapshots.find(|snapshot| snapshot.status.origin.is_some()).map(|snapshot| snapshot.reference())
}

fn provider_of(instance: &Allocation) -> Option<&Name> {
    instance.fingerprint().map(|fingerprint| &fingerprint.provider)
}

/// Whether the instance has not answered yet, or is of the driver `provider`. An empty `provider` is not known yet.
pub fn is_of_driver(instance: &Allocation, provider: &Name) -> bool {
    provider.is_empty() || provider_of(instance).is_none_or(|reported| reported == provider)
}

/// The driver that the plugin stands for from now on.
///
/// It changes only when no instance of the old driver is left. A call that makes something is stored under a guard on
/// its instance, so whatever the old driver made is in `view` by then.
pub fn provider(view: &View, plugin: &Plugin) -> Name {
    let known = &plugin.status.provider;
    let instances = view.instances_of_plugin(&plugin.key());
    let is_running = |name: &str| {
        let is_it = |instance: &Arc<Allocation>| provider_of(instance).is_some_and(|reported| reported == name);
        instances.iter().any(|instance| is_it(instance) && !instance.status.phase.is_finished())
    };
    if let Some(renamed) = plugin.metadata.annotations.get(PROVIDER_ANNOTATION).filter(|name| is_running(name)) {
        return renamed.into();
    }
    if !known.is_empty() && (is_running(known) || first_holding(view, plugin.name()).is_some()) {
        return known.clone();
    }
    let mut answers = instances.iter().filter(|instance| instance.is_wanted()).filter_map(|it| provider_of(it));
    answers.next().unwrap_or(known).clone()
}

/// Why an instance is not trusted with calls.
pub enum Doubt {
    /// The instance must not be used, and a rollout must not replace further instances with this version.
    Harmful(Wait),
    /// The instance runs another driver, and no record depends on the previous driver. It takes over when the last
    /// instance of the previous driver has gone.
    Early(Wait),
}

pub fn doubt(draft: &mut Draft, instance: &Allocation) -> Option<Doubt> {
    let plugin = draft.view.plugin(&instance.spec.plugin()?.name)?;
    let name = plugin.name();
    let known = &plugin.status.provider;
    let reported = provider_of(instance)?;
    if is_of_driver(instance, known) {
        return shared_node_id(draft, plugin, instance).map(Doubt::Harmful);
    }
    draft.watch(Topic::Holdings(name.clone()));
    let Some(holding) = first_holding(draft.view, name) else {
        let message = format!("it is the driver {reported}, and other instances of plugin {name} are {known}");
        return Some(Doubt::Early(Wait::new(Reason::IdentityMismatch, message)));
    };
    let message = format!("it is the driver {reported}, and {holding} of plugin {name} belongs to {known}");
    Some(Doubt::Harmful(Wait::new(Reason::IdentityMismatch, message)))
}

/// Returns a wait if an instance on another node reports the same storage node id. An attach for either node could then
/// go to the other machine, and a detach could cut the other off. Berth cannot tell whose id it really is, so it trusts
/// neither instance. A driver without an attach step is exempt, since the id is never used.
fn shared_node_id(draft: &mut Draft, plugin: &Plugin, instance: &Allocation) -> Option<Wait> {
    if plugin.attaches() != Some(true) {
        return None;
    }
    let view = draft.view;
    let id = storage_node_key(instance)?;
    let (rival, node) = view.instances_with_storage_node(&id).iter().find_map(|other| {
        let is_rival = other.spec.node != instance.spec.node
            && !other.status.phase.is_finished()
            && is_of_driver(other, &plugin.status.provider);
        // A fenced machine may have come back under another name.
        let node = view.node(&other.spec.node).filter(|node| is_rival && !node.spec.fenced)?;
        Some((other, node))
    })?;
    draft.watch(Topic::Record(rival.reference()));
    draft.watch(Topic::Record(node.reference()));
    let message =
        format!("the driver gives the id {} to both node {} and node {}", id.name, instance.spec.node, node.name());
    Some(Wait::new(Reason::IdentityMismatch, message))
}
