//! Which nodes could serve the record that was asked about, going by its job's selector and by where its disks are.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::question::{Question, Records};
use super::walk::Trail;
use crate::api::{AllocationSpec, Job, JobSpec, JobType, Name, Node, Object, Topology, Volume, VolumeSpec, reaches};

#[derive(Default)]
pub struct Demand {
    job: Option<Arc<Job>>,
    /// The disks and snapshots that only some nodes can reach.
    places: Vec<Place>,
}

struct Place {
    plugin: Name,
    topology: Vec<Topology>,
}

impl Place {
    fn is_reached_by(&self, node: &Node) -> bool {
        node.plugin(&self.plugin).is_some_and(|instance| reaches(&instance.storage.topology, &self.topology))
    }

    fn names(&self, node: &Node) -> bool {
        self.topology.iter().flat_map(|segments| segments.values()).any(|value| value.as_str() == node.name().as_str())
    }

    /// A drained node runs no plugin, so its record no longer says where it is. Most local drivers use the node's name.
    fn may_be_reached_by(&self, node: &Node, all: &[Arc<Node>]) -> bool {
        match node.plugin(&self.plugin) {
            Some(_) => self.is_reached_by(node),
            None if !node.is_draining() && !node.spec.fenced => false,
            None => self.names(node) || !all.iter().any(|other| self.names(other)),
        }
    }
}

impl Demand {
    pub fn of(trail: &Trail, records: &mut Records) -> Self {
        let mut demand = Self::default();
        // A Node that is asked about waits for what is on it. Further down, what follows a Node only happens to be on
        // it, and what follows a Plugin is that plugin's own job.
        let objects = trail.objects().skip_while(|it| matches!(it, Object::Node(_)));
        for object in objects.take_while(|it| !matches!(it, Object::Plugin(_) | Object::Node(_))) {
            let volumes = match object {
                Object::Job(job) if demand.job.is_none() => {
                    demand.job = Some(job.clone());
                    let has_copy = trail.objects().any(|it| matches!(it, Object::Allocation(_)));
                    if has_copy { Vec::new() } else { volumes_of_unready_copy(job, records) }
                }
                Object::Allocation(it) if demand.job.as_ref().is_none_or(|job| *job.name() == it.spec.job) => {
                    demand.job = records.get::<JobSpec>(&it.key().sibling(&it.spec.job));
                    let lasting = it.spec.volumes.iter().filter(|used| !used.ephemeral);
                    lasting.filter_map(|used| records.get::<VolumeSpec>(&it.key().sibling(&used.name))).collect()
                }
                Object::Attachment(it) => records.get::<VolumeSpec>(&it.volume_key()).into_iter().collect(),
                Object::Volume(volume) => vec![volume.clone()],
                Object::Snapshot(snapshot) => {
                    if let Some(origin) = snapshot.status.origin.as_ref().filter(|origin| origin.local) {
                        demand.add(&origin.plugin, &origin.topology);
                    }
                    Vec::new()
                }
                _ => Vec::new(),
            };
            volumes.iter().for_each(|volume| demand.add(&volume.spec.plugin, volume.topology()));
        }
        demand
    }

    fn add(&mut self, plugin: &Name, topology: &[Topology]) {
        if !topology.is_empty() {
            self.places.push(Place { plugin: plugin.clone(), topology: topology.to_vec() });
        }
    }

    pub fn has_places(&self) -> bool {
        !self.places.is_empty()
    }

    fn is_system_job(&self) -> bool {
        self.job.as_ref().is_some_and(|job| job.spec.r#type == JobType::System)
    }

    /// Whether it needs one of certain nodes. A System job makes do with whichever are in service.
    pub fn is_particular(&self) -> bool {
        let has_selector = self.job.as_ref().is_some_and(|job| !job.spec.node_selector.is_empty());
        !self.is_system_job() && (has_selector || self.has_places())
    }

    fn selects(&self, node: &Node) -> bool {
        self.job.as_ref().is_none_or(|job| job.spec.selects(&node.metadata.labels))
    }

    pub fn is_met_by(&self, node: &Node) -> bool {
        self.selects(node) && self.places.iter().all(|place| place.is_reached_by(node))
    }

    /// Whether one of the disks can be reached by no node that is in service.
    pub fn is_stranded(&self, nodes: &[Arc<Node>]) -> bool {
        let in_service = || nodes.iter().filter(|node| node.is_heard() && !node.is_draining());
        self.places.iter().any(|place| !in_service().any(|node| place.is_reached_by(node)))
    }

    /// A node that may meet the demand, and that is cordoned, drained or fenced. One that needs only an uncordon is
    /// preferred.
    pub fn withheld<'a>(&self, nodes: &'a [Arc<Node>]) -> Option<&'a Arc<Node>> {
        let is_cordoned = |node: &Node| node.is_draining() || node.spec.unschedulable && !self.is_system_job();
        nodes
            .iter()
            .filter(|node| !node.is_deleting() && (node.spec.fenced || node.is_ready() && is_cordoned(node)))
            .filter(|node| self.selects(node) && self.places.iter().all(|place| place.may_be_reached_by(node, nodes)))
            .min_by_key(|node| node.spec.fenced)
    }
}

/// The Volumes of the job's first copy that is missing or not ready, or else of its first copy.
fn volumes_of_unready_copy(job: &Job, records: &mut Records) -> Vec<Arc<Volume>> {
    let copies = records.all::<AllocationSpec>(Question::AllocationsOf(job.key()));
    let ready: BTreeSet<_> =
        copies.iter().filter(|it| it.is_wanted() && it.is_ready()).map(|it| it.spec.index).collect();
    let index = (0..job.spec.count).find(|index| !ready.contains(index)).unwrap_or(0);
    let mounts = job.spec.tasks.iter().flat_map(|task| &task.mounts);
    let names = mounts.filter_map(|mount| match &mount.template {
        Some(template) => Some(format!("{}-{template}-{index}", job.name()).into()),
        None => mount.volume.clone(),
    });
    names.filter_map(|name: Name| records.get::<VolumeSpec>(&job.key().sibling(&name))).collect()
}
