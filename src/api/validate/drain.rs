//! Whether an allocation's volumes have anywhere to go when its node is drained. The caller supplies the other records.

use crate::api::{Allocation, Job, JobSpec, JobType, Key, Node, Volume, reaches};

/// With the value `true` on a Node, its drain or deletion is accepted even where a volume has nowhere else to go.
pub const FORCE_DRAIN_ANNOTATION: &str = "berth.dev/force-drain";

/// The volumes that the allocation's replacement will need. A drain replaces only the allocations of Service jobs.
pub fn movable_volumes(allocation: &Allocation) -> impl Iterator<Item = Key> {
    let is_replaced = allocation.spec.r#type == JobType::Service && !allocation.status.phase.is_finished();
    let volumes = allocation.spec.volumes.iter().filter(move |used| is_replaced && !used.ephemeral);
    volumes.map(|used| allocation.key().sibling(&used.name))
}

/// Why an allocation of `job` with these volumes could run on none of `nodes`.
pub fn why_stranded<'a>(job: &Job, volumes: impl Iterator<Item = &'a Volume>, nodes: Vec<&Node>) -> Option<String> {
    let (volume, why) = obstacle(&job.spec, volumes, nodes)?;
    Some(format!("{} of job/{}: {why}", volume.reference(), job.key()))
}

/// The first of an allocation's volumes that rules out the last of `nodes`, and why.
fn obstacle<'a>(
    job: &JobSpec,
    volumes: impl Iterator<Item = &'a Volume>,
    mut nodes: Vec<&Node>,
) -> Option<(&'a Volume, String)> {
    nodes.retain(|node| node.is_ready() && !node.spec.unschedulable && !node.spec.fenced && !node.is_draining());
    nodes.retain(|node| job.selects(&node.metadata.labels));
    for volume in volumes {
        if nodes.is_empty() {
            return Some((volume, "no other node that the job selects is ready and schedulable".into()));
        }
        let plugin = &volume.spec.plugin;
        nodes.retain(|node| node.plugin(plugin).is_some());
        if nodes.is_empty() {
            return Some((volume, format!("no other node that could take the job has plugin/{plugin}")));
        }
        nodes.retain(|node| {
            node.plugin(plugin).is_some_and(|there| reaches(&there.storage.topology, volume.topology()))
        });
        if nodes.is_empty() {
            return Some((volume, "no other node that could take the job can reach its disk".into()));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{ConditionType, NodePlugin, NodeSpec, StorageNode, Timestamp, Topology, VolumeSpec};

    fn zone(name: &str) -> Topology {
        [("zone".into(), name.into())].into()
    }

    fn why_not(change: impl Fn(&mut Node, &mut JobSpec)) -> Option<String> {
        let spec = VolumeSpec { plugin: "disks".into(), topology: vec![zone("a")], ..VolumeSpec::default() };
        let volume = Volume::new(&Key::new("default", "data"), spec);
        let mut node = Node::new(&Key::global("other"), NodeSpec::default());
        let mut job = JobSpec::default();
        node.status.conditions.set(ConditionType::Ready, Ok(()), Timestamp::default());
        let storage = StorageNode { topology: zone("a"), ..StorageNode::default() };
        node.status.plugins.push(NodePlugin { name: "disks".into(), healthy: true, storage });
        change(&mut node, &mut job);
        obstacle(&job, [&volume].into_iter(), vec![&node]).map(|(_, why)| why)
    }

    #[test]
    fn a_volume_needs_a_usable_node_that_has_its_plugin_and_reaches_it() {
        assert_eq!(why_not(|_, _| {}), None);
        assert!(why_not(|node, _| node.spec.unschedulable = true).unwrap().contains("schedulable"));
        assert!(
            why_not(|_, job| job.node_selector = [("rack".into(), "a".into())].into()).unwrap().contains("selects")
        );
        assert!(why_not(|node, _| node.status.plugins.clear()).unwrap().contains("plugin/disks"));
        assert!(why_not(|node, _| node.status.plugins[0].storage.topology = zone("b")).unwrap().contains("reach"));
    }
}
