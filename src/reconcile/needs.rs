//! What a step needs of other records. Each function returns the thing, or the wait for it.

use super::draft::Draft;
use crate::api::{
    Allocation, Capability, Feature, Key, Kind, LaterCapability, Name, Need, Plugin, PluginKnowledge, Reason, Ref,
    Secret, Wait,
};

pub fn plugin<'a>(draft: &Draft<'a>, name: &Name) -> Result<&'a Plugin, Wait> {
    draft.view.plugin(name).map(AsRef::as_ref).ok_or_else(|| {
        Wait::new(Reason::PluginMissing, format!("no job runs plugin {name}"))
            .on(Ref::new(Kind::Plugin, &Key::global(name.clone())))
    })
}

pub fn secret<'a>(draft: &Draft<'a>, key: &Key) -> Result<&'a Secret, Wait> {
    let missing =
        || Wait::new(Reason::SecretMissing, format!("secret {key} does not exist")).on(Ref::new(Kind::Secret, key));
    draft.view.secrets.get(key).map(AsRef::as_ref).ok_or_else(missing)
}

/// A wait for the plugin to say what it can do. A step is never skipped because a capability is not known yet.
pub fn answer_of(plugin: &Plugin) -> Wait {
    let name = plugin.name();
    match plugin.status.knowledge() {
        PluginKnowledge::AwaitingController | PluginKnowledge::Controller { .. } => {
            Wait::new(Reason::NoController, format!("no controller of plugin {name} has answered yet"))
        }
        PluginKnowledge::Nothing | PluginKnowledge::NodeOnly => {
            Wait::new(Reason::PluginStarting, format!("plugin {name} has not answered yet"))
        }
    }
    .on(plugin.reference())
}

/// Succeeds if the plugin's controller advertises `capability`, which `field` needs in order to do `what`.
pub fn capability(plugin: &Plugin, capability: Capability, field: &str, what: &str) -> Result<(), Wait> {
    if plugin.can(capability) {
        return Ok(());
    }
    if !plugin.status.knowledge().is_complete() {
        return Err(answer_of(plugin));
    }
    let name = plugin.name();
    let provider = &plugin.status.provider;
    Err(Wait::new(Reason::Refused, format!("{field}: plugin {name} ({provider}) cannot {what}")).on(plugin.reference()))
}

/// Succeeds if the instance takes mutable parameters. An older agent would drop them without a word, and so does not
/// report the capability.
pub fn modification(draft: &Draft, plugin: &Plugin, instance: &Allocation) -> Result<(), Wait> {
    if instance.fingerprint().is_some_and(|it| it.later_capabilities.contains(&LaterCapability::Modify)) {
        return Ok(());
    }
    if let Some(node) = draft.view.node(&instance.spec.node) {
        Need { feature: Feature::MutableParameters, action: "spec.mutableParameters".into() }.check_agent(node)?;
    }
    let (name, provider) = (plugin.name(), &plugin.status.provider);
    let message = format!("spec.mutableParameters: plugin {name} ({provider}) cannot modify disks");
    Err(Wait::new(Reason::Refused, message).on(plugin.reference()))
}
