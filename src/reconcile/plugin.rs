//! A Plugin's status. Every number is derived from Jobs, Nodes and Allocations, never counted up or down.

use std::sync::Arc;

use super::cause::waiting_on;
use super::draft::{Draft, as_count, release};
use super::{Topic, identity, pools, volume};
use crate::api::{
    Allocation, Capability, Job, JobType, Key, Kind, Name, Node, Plugin, PluginKnowledge, PluginSpec, PluginStatus,
    PluginType, Reason, Record, Ref, Service, Spec, Wait, plugin_of,
};
use crate::view::global;

pub fn plan(draft: &mut Draft, key: &Key) {
    let view = draft.view;
    let stored = view.plugins.get(key);
    let mut plugin = match stored {
        Some(stored) => Plugin::clone(stored),
        None if view.jobs_running_plugin(key).is_empty() && view.instances_of_plugin(key).is_empty() => return,
        None => {
            let mut plugin = draft.make(key, PluginSpec::default());
            plugin.status.implicit = true;
            plugin
        }
    };
    take_provider(draft, &mut plugin);
    let census = Census::take(draft, key, &plugin.status.provider);
    census.fill(&mut plugin.status);
    remember_fingerprints(draft, &mut plugin);

    let referrer = referrer(draft, key);
    let verdict = match referrer {
        None if plugin.status.implicit || plugin.is_deleting() => {
            plugin.metadata.deletion_timestamp.get_or_insert(draft.now);
            Err(release(&mut plugin))
        }
        Some(referrer) if plugin.is_deleting() => {
            Err(Wait::new(Reason::StillNeeded, format!("deletion waits: {referrer} refers to it")).on(referrer))
        }
        _ => {
            // No job runs the plugin, so only other records keep it. Plan it again when this referrer changes.
            if let Some(referrer) = referrer
                && view.jobs_running_plugin(key).is_empty()
            {
                draft.watch(Topic::Record(referrer));
            }
            census.verdict(&plugin)
        }
    };
    draft.set_ready(&mut plugin, verdict);
    volume::survey(draft, &plugin);
    pools::survey(draft, &mut plugin);
    match stored {
        Some(stored) => {
            announce(draft, stored, &plugin);
            draft.save(stored, plugin);
        }
        None => {
            plugin.status.observed_generation = plugin.metadata.generation;
            draft.write(plugin);
        }
    }
}

/// Updates the counts and takes no other step, for a cluster that is recovering from a restore.
pub fn update_counts(draft: &mut Draft, stored: &Plugin) {
    let mut plugin = stored.clone();
    let census = Census::take(draft, &stored.key(), &stored.status.provider);
    census.fill(&mut plugin.status);
    let verdict = census.verdict(&plugin);
    draft.set_ready(&mut plugin, verdict);
    draft.save(stored, plugin);
}

/// Updates which driver the plugin runs. If that changes, the previous driver's capabilities are forgotten.
fn take_provider(draft: &mut Draft, plugin: &mut Plugin) {
    let provider = identity::provider(draft.view, plugin);
    let instances = draft.view.instances_of_plugin(&plugin.key());
    if instances.iter().any(|instance| !identity::is_of_driver(instance, &provider)) {
        draft.watch(Topic::Holdings(plugin.name().clone()));
    }
    let before = std::mem::replace(&mut plugin.status.provider, provider);
    if !before.is_empty() && before != plugin.status.provider {
        plugin.status.capabilities.clear();
        plugin.status.set_knowledge(PluginKnowledge::Nothing);
        draft.note(plugin, "DriverChanged", format!("the driver is now {}, and was {before}", plugin.status.provider));
    }
}

fn referrer(draft: &mut Draft, plugin: &Key) -> Option<Ref> {
    fn all<S: Spec>(records: &[Arc<Record<S>>]) -> impl Iterator<Item = Ref> {
        records.iter().map(|record| record.reference())
    }
    let view = draft.view;
    let mut referrers = all(view.jobs_running_plugin(plugin))
        .chain(view.volumes_of_plugin(plugin).iter().map(|volume| volume.reference()))
        .chain(view.attachments_of_plugin(plugin).iter().map(|attachment| attachment.reference()))
        .chain(all(view.snapshots_of_plugin(plugin)))
        .chain(all(view.instances_of_plugin(plugin)));
    // Only the status of a Plugin that is being deleted names a referrer, so only then does the choice matter.
    if view.plugins.get(plugin).is_some_and(|plugin| plugin.is_deleting()) {
        draft.one_awaited(referrers)
    } else {
        referrers.next()
    }
}

#[derive(Clone, Copy, Default)]
struct Count {
    healthy: usize,
    expected: usize,
}

#[derive(Default)]
struct Census {
    controllers: Count,
    nodes: Count,
    /// The first instance or job that keeps a healthy count below the expected one.
    shortfall: Option<Wait>,
}

impl Census {
    fn take(draft: &mut Draft, plugin: &Key, provider: &Name) -> Self {
        let view = draft.view;
        let mut census = Self::default();
        for job in view.jobs_running_plugin(plugin) {
            let Some(role) = plugin_of(&job.spec.tasks).map(|plugin| plugin.r#type) else { continue };
            let is_system = job.spec.r#type == JobType::System;
            let expects = |node: &Node| node.expects_system_jobs() && job.spec.selects(&node.metadata.labels);
            let expected = if is_system {
                view.nodes.iter().filter(|node| expects(node)).count()
            } else {
                job.spec.count as usize
            };
            // A surplus instance is not counted, even if the job's reconciler has not told it to stop yet.
            let counts = |instance: &&Arc<Allocation>| {
                let node = || view.node(&instance.spec.node);
                let belongs = if is_system {
                    node().is_some_and(|node| expects(node))
                } else {
                    instance.spec.index < job.spec.count
                };
                instance.is_wanted() && instance.metadata.is_owned_by(job.uid()) && belongs
            };
            let instances = view.allocations_of_job(&job.key());
            draft.count_reads(instances.len() + if is_system { view.count(Kind::Node) } else { 0 });
            let (healthy, unhealthy): (Vec<_>, Vec<_>) =
                instances.iter().filter(counts).partition(|i| i.is_healthy_plugin());
            let healthy = healthy.len().min(expected);
            for (count, serves) in
                [(&mut census.controllers, role.serves_controller()), (&mut census.nodes, role.serves_node())]
            {
                if serves {
                    count.healthy += healthy;
                    count.expected += expected;
                }
            }
            if healthy < expected && census.shortfall.is_none() {
                census.shortfall = Some(match unhealthy.first() {
                    Some(new) if new.fingerprint().is_none() => {
                        waiting_on(draft, new, Reason::PluginStarting, "has not answered yet")
                    }
                    Some(instance) if instance.status.conditions.reason() == Some(Reason::IdentityMismatch) => {
                        waiting_on(draft, instance, Reason::IdentityMismatch, "is not trusted")
                    }
                    Some(instance) if !identity::is_of_driver(instance, provider) => {
                        let message = format!("{} is another driver than {provider}", instance.reference());
                        Wait::new(Reason::IdentityMismatch, message)
                    }
                    Some(instance) => waiting_on(draft, instance, Reason::PluginUnhealthy, "is not healthy"),
                    None => waiting_on(draft, job, Reason::PluginStarting, "is short of copies"),
                });
            }
        }
        census
    }

    fn fill(&self, status: &mut PluginStatus) {
        status.controllers_healthy = as_count(self.controllers.healthy);
        status.controllers_expected = as_count(self.controllers.expected);
        status.nodes_healthy = as_count(self.nodes.healthy);
        status.nodes_expected = as_count(self.nodes.expected);
    }

    fn verdict(self, plugin: &Plugin) -> Result<(), Wait> {
        let has_controller = matches!(
            plugin.status.knowledge(),
            PluginKnowledge::AwaitingController | PluginKnowledge::Controller { .. }
        );
        let needs_controller = has_controller && !plugin.is_deployed_without_controller();
        match self.shortfall {
            Some(wait) => Err(wait),
            None if self.controllers.expected + self.nodes.expected == 0 => {
                Err(Wait::new(Reason::PluginMissing, format!("no job runs an instance of plugin {}", plugin.name())))
            }
            None if needs_controller && self.controllers.expected == 0 => Err(Wait::new(
                Reason::NoController,
                format!("plugin {} needs a controller, and no job runs one", plugin.name()),
            )),
            None => Ok(()),
        }
    }
}

/// Which steps a volume needs must not depend on which instances happen to be running, so what was advertised is kept
/// until an instance in the same role says otherwise.
fn remember_fingerprints(draft: &Draft, plugin: &mut Plugin) {
    let view = draft.view;
    let key = global(plugin.name());
    let provider = plugin.status.provider.clone();
    let newest = |instances: &[Arc<Allocation>], serves: fn(PluginType) -> bool| {
        let in_role =
            instances.iter().filter(|instance| instance.spec.plugin().is_some_and(|role| serves(role.r#type)));
        let answered =
            in_role.filter(|instance| instance.fingerprint().is_some() && identity::is_of_driver(instance, &provider));
        answered
            .max_by_key(|instance| (instance.is_wanted(), draft.facts.moments.creation_order(instance)))?
            .fingerprint()
            .cloned()
    };
    let controller = newest(view.controllers_of_plugin(&key), PluginType::serves_controller);
    let node = newest(view.instances_of_plugin(&key), PluginType::serves_node);
    let status = &mut plugin.status;
    // Some drivers advertise a controller service only from the controller instance. So if a Job declares such an
    // instance, Berth waits for its answer.
    let runs_controller =
        |job: &Arc<Job>| plugin_of(&job.spec.tasks).is_some_and(|role| role.r#type.serves_controller());
    let awaits_controller = controller.is_none() && view.jobs_running_plugin(&key).iter().any(runs_controller);

    if let Some(node) = &node {
        status.capabilities.retain(|capability| capability.service() != Service::Node);
        status.capabilities.extend(&node.capabilities);
        status.version = node.version.clone();
        status.set_knowledge(match status.knowledge() {
            known @ PluginKnowledge::Controller { .. } => known,
            _ if awaits_controller || node.capabilities.contains(&Capability::ControllerService) => {
                PluginKnowledge::AwaitingController
            }
            _ => PluginKnowledge::NodeOnly,
        });
    }
    if let Some(controller) = controller {
        let from_controller = controller.capabilities.iter().filter(|capability| capability.service() != Service::Node);
        let from_node = node
            .iter()
            .flat_map(|node| &node.capabilities)
            .filter(|capability| capability.service() != Service::Controller);
        status.capabilities.retain(|capability| capability.service() == Service::Node);
        status.capabilities.extend(from_controller.chain(from_node));
        status.version = controller.version;
        status.set_knowledge(if status.capabilities.contains(&Capability::ControllerService) {
            PluginKnowledge::Controller { attaches: status.capabilities.contains(&Capability::Attach) }
        } else {
            PluginKnowledge::NodeOnly
        });
    }
}

fn announce(draft: &mut Draft, old: &Plugin, new: &Plugin) {
    let expected = |plugin: &Plugin| (plugin.status.controllers_expected, plugin.status.nodes_expected);
    if old.is_ready() == new.is_ready() && (!new.is_ready() || expected(old) == expected(new)) {
        return;
    }
    let PluginStatus { controllers_healthy, controllers_expected, nodes_healthy, nodes_expected, .. } = new.status;
    let counts =
        format!("controllers {controllers_healthy}/{controllers_expected}, nodes {nodes_healthy}/{nodes_expected}");
    if new.is_ready() { draft.note(new, "Healthy", counts) } else { draft.warn(new, "Unhealthy", counts) }
}
