//! Whether one allocation fits one node, going by what the node has reported.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use super::room::{Care, NewDisk, Promised};
use crate::api::{
    Allocation, Driver, Feature, Job, JobType, Name, Node, Port, Reason, Resources, Size, Task, Topology, VolumeUse,
    Wait, plugin_of, reaches,
};
use crate::reconcile::draft::Draft;
use crate::reconcile::retirement;
use crate::words::counted;

/// What an allocation asks of a node.
pub struct Needs<'a> {
    pub job: &'a Job,
    pub index: u32,
    pub volumes: Vec<VolumeNeed>,
    /// Nodes on which earlier allocations kept failing.
    pub avoid: &'a [Name],
    pub care: Care,
    /// The space that other disks are about to take.
    pub promised: &'a Promised,
}

pub struct VolumeNeed {
    pub used: VolumeUse,
    /// From where the disk can be reached, or may be made. Each list must be satisfied.
    pub topologies: [Vec<Topology>; 2],
    /// The node on which other allocations use the volume, if it can be shared only on a single node.
    pub shared_on: Option<Name>,
    /// Present if the disk is made where the allocation is placed.
    pub new_disk: Option<NewDisk>,
    /// The nodes on which a Transfer has stopped the volume's users. A cordon does not keep them from returning.
    pub returns_to: Vec<Name>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    Fenced,
    NotReady,
    Draining,
    Cordoned,
    NotSelected,
    NoDriver(Driver),
    TooOld(Feature),
    FailedHere,
    Uploading,
    NoPlugin(Name),
    OutOfReach(Name),
    Refused(Name),
    NoRoom(Name),
    SharedElsewhere(Name),
    VolumeLimit(Name),
    PluginTaken(Name),
    PortTaken(u16),
    Cpu,
    Memory,
    NoSpreadLabel(Name),
    Spread(Name),
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Fenced => f.write_str("fenced"),
            Self::NotReady => f.write_str("not ready"),
            Self::Draining => f.write_str("draining"),
            Self::Cordoned => f.write_str("cordoned"),
            Self::NotSelected => f.write_str("not matching nodeSelector"),
            Self::NoDriver(Driver::Container) => f.write_str("without a container engine"),
            Self::NoDriver(Driver::Process) => f.write_str("without the process driver"),
            Self::TooOld(feature) => write!(f, "with an agent that is too old for the feature {feature}"),
            Self::Uploading => f.write_str("busy with other backups"),
            Self::FailedHere => f.write_str("where it has failed"),
            Self::NoPlugin(plugin) => write!(f, "without a healthy plugin {plugin}"),
            Self::OutOfReach(volume) => write!(f, "outside the topology of volume {volume}"),
            Self::Refused(volume) => write!(f, "where the storage has refused volume {volume}"),
            Self::NoRoom(volume) => write!(f, "without room for volume {volume}"),
            Self::SharedElsewhere(volume) => write!(f, "away from the other users of volume {volume}"),
            Self::VolumeLimit(plugin) => write!(f, "at the volume limit of plugin {plugin}"),
            Self::PluginTaken(plugin) => write!(f, "already running a node instance of plugin {plugin}"),
            Self::PortTaken(port) => write!(f, "with port {port} taken"),
            Self::Cpu => f.write_str("short of CPU"),
            Self::Memory => f.write_str("short of memory"),
            Self::NoSpreadLabel(label) => write!(f, "without the label {label} to spread by"),
            Self::Spread(by) => write!(f, "ruled out by the required spread by {by}"),
        }
    }
}

/// The wait of an allocation that fits nowhere, such as
/// `no node can take copy 0: 2 nodes cordoned, 1 node short of memory`.
pub fn unplaceable(what: &str, obstacles: &BTreeMap<Obstacle, usize>) -> Wait {
    let reasons: Vec<_> =
        obstacles.iter().map(|(obstacle, nodes)| format!("{} {obstacle}", counted(*nodes, "node"))).collect();
    let reasons = if reasons.is_empty() { "no node has joined".into() } else { reasons.join(", ") };
    Wait::new(Reason::Unplaceable, format!("no node can take {what}: {reasons}"))
}

/// `placed` are the allocations that this step has already put on the node.
pub fn fits(draft: &Draft, needs: &Needs, node: &Node, placed: &[Arc<Allocation>]) -> Result<(), Obstacle> {
    let spec = &needs.job.spec;
    refuse(node.spec.fenced, || Obstacle::Fenced)?;
    refuse(!node.is_ready(), || Obstacle::NotReady)?;
    refuse(node.is_draining() && !retirement::lacks_instance(draft, needs.job, node), || Obstacle::Draining)?;
    let returns = || needs.volumes.iter().any(|need| need.returns_to.contains(node.name()));
    refuse(node.spec.unschedulable && spec.r#type != JobType::System && !returns(), || Obstacle::Cordoned)?;
    refuse(!spec.selects(&node.metadata.labels), || Obstacle::NotSelected)?;
    for driver in spec.tasks.iter().map(Task::driver) {
        refuse(!node.status.machine.drivers.contains(&driver), || Obstacle::NoDriver(driver))?;
    }
    let can_pause = node.status.machine.features.has(Feature::Quiesce);
    refuse(!can_pause && spec.tasks.iter().any(|task| task.quiesce.is_some()), || Obstacle::TooOld(Feature::Quiesce))?;
    let has_options = || spec.tasks.iter().any(|task| task.later_option().is_some());
    refuse(!node.status.machine.features.has(Feature::TaskOptions) && has_options(), || {
        Obstacle::TooOld(Feature::TaskOptions)
    })?;
    refuse(needs.avoid.contains(node.name()), || Obstacle::FailedHere)?;

    let stored = draft.view.allocations_on_node(&node.key());
    let neighbours = stored.iter().chain(draft.facts.loads.assumed_on(node.name())).chain(placed).map(AsRef::as_ref);
    let neighbours = neighbours.filter(|other| !other.status.phase.is_finished());
    for need in &needs.volumes {
        reach(node, need)?;
        within_limit(draft, needs, need, node, neighbours.clone())?;
    }
    super::room::check(draft, needs, node)?;
    // The allocation that this one replaces stops before this one starts, so it does not compete with it.
    let is_predecessor = |other: &Allocation| {
        other.spec.job == *needs.job.name()
            && other.metadata.namespace == needs.job.metadata.namespace
            && (other.spec.index == needs.index || spec.r#type == JobType::System)
    };
    share(needs.job, node, neighbours.filter(|other| !is_predecessor(other)))
}

fn refuse(is_in_the_way: bool, obstacle: impl FnOnce() -> Obstacle) -> Result<(), Obstacle> {
    if is_in_the_way { Err(obstacle()) } else { Ok(()) }
}

fn reach(node: &Node, need: &VolumeNeed) -> Result<(), Obstacle> {
    let VolumeUse { name, plugin, .. } = &need.used;
    let instance =
        node.plugin(plugin).filter(|instance| instance.healthy).ok_or_else(|| Obstacle::NoPlugin(plugin.clone()))?;
    refuse(!need.topologies.iter().all(|places| reaches(&instance.storage.topology, places)), || {
        Obstacle::OutOfReach(name.clone())
    })?;
    refuse(need.shared_on.as_ref().is_some_and(|shared| shared != node.name()), || {
        Obstacle::SharedElsewhere(name.clone())
    })
}

/// Checks the driver's limit on the volumes of one node. A volume that is still detaching counts towards it.
fn within_limit<'a>(
    draft: &'a Draft,
    needs: &'a Needs,
    need: &VolumeNeed,
    node: &Node,
    neighbours: impl Iterator<Item = &'a Allocation>,
) -> Result<(), Obstacle> {
    let plugin = &need.used.plugin;
    let Some(limit) = node.plugin(plugin).map(|instance| instance.storage.max_volumes).filter(|limit| *limit > 0)
    else {
        return Ok(());
    };
    let attached = draft
        .view
        .attachments_on_node(&node.key())
        .iter()
        .map(|a| (&a.metadata.namespace, &a.spec.volume, &a.spec.plugin));
    let wanted =
        neighbours.flat_map(|a| a.spec.volumes.iter().map(|used| (&a.metadata.namespace, &used.name, &used.plugin)));
    let own = needs.volumes.iter().map(|need| (&needs.job.metadata.namespace, &need.used.name, &need.used.plugin));
    let volumes: BTreeSet<_> = attached.chain(wanted).chain(own).filter(|(_, _, of)| *of == plugin).collect();
    refuse(volumes.len() as u64 > limit, || Obstacle::VolumeLimit(plugin.clone()))
}

fn share<'a>(job: &Job, node: &Node, neighbours: impl Iterator<Item = &'a Allocation> + Clone) -> Result<(), Obstacle> {
    let tasks = &job.spec.tasks;
    // Allocations that are stopping are left out, since the agent makes a new allocation wait until their port or
    // plugin role is free.
    let staying = neighbours.clone().filter(|other| !other.is_deleting());
    if let Some(role) = plugin_of(tasks).filter(|role| role.r#type.serves_node()) {
        let mut roles = staying.clone().filter_map(|other| other.spec.plugin());
        refuse(roles.any(|other| other.name == role.name && other.r#type.serves_node()), || {
            Obstacle::PluginTaken(role.name.clone())
        })?;
    }
    let taken = || staying.clone().flat_map(|other| other.spec.tasks.iter()).flat_map(|task| &task.ports);
    for port in tasks.iter().flat_map(|task| &task.ports) {
        let Some(number) = port.on_node() else { continue };
        let clashes = |other: &Port| (other.on_node(), other.protocol) == (Some(number), port.protocol);
        refuse(taken().any(clashes), || Obstacle::PortTaken(number))?;
    }
    refuse(!super::ports::has_room(tasks, neighbours.clone()), || {
        Obstacle::PortTaken(super::ports::AUTOMATIC.end - 1)
    })?;
    let exceeds = |amount: fn(&Resources) -> Option<u64>| {
        let own = demand(tasks, amount);
        let used = || neighbours.clone().fold(own, |sum, other| sum.saturating_add(demand(&other.spec.tasks, amount)));
        own > 0 && amount(&node.status.machine.capacity).is_some_and(|capacity| used() > capacity)
    };
    refuse(exceeds(|resources| resources.cpu.map(|cpu| cpu.0.into())), || Obstacle::Cpu)?;
    refuse(exceeds(|resources| resources.memory.map(Size::bytes)), || Obstacle::Memory)
}

/// The most of a resource that the tasks need at once. Init tasks run one at a time, before the rest.
fn demand(tasks: &[Task], amount: fn(&Resources) -> Option<u64>) -> u64 {
    let amounts =
        |init: bool| tasks.iter().filter(move |task| task.init == init).filter_map(|task| amount(&task.resources));
    amounts(false).fold(0, u64::saturating_add).max(amounts(true).max().unwrap_or(0))
}
