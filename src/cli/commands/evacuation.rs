//! Chooses a node for each volume that a drain would leave behind.

use std::collections::BTreeMap;

use super::transfer::Wish;
use crate::api::{
    AllocationSpec, JOB_LABEL, Job, JobSpec, JobType, Key, Name, Node, NodeSpec, PREVIOUS_DISK_ANNOTATION, PluginSpec,
    Size, TransferSource, TransferSpec, TransferTarget, Volume, VolumeSpec, reaches,
};
use crate::client::Mirror;
use crate::words::listed;

#[derive(Default)]
pub struct Evacuation {
    pub moves: Vec<Wish>,
    /// Why the other volumes cannot move.
    pub obstacles: Vec<String>,
}

/// A job that mounts a volume, whether or not it runs now.
#[derive(Clone, Copy)]
struct User<'a> {
    job: &'a Job,
    /// The one copy that the volume is for, if it comes from a template.
    copy: Option<&'a str>,
}

impl User<'_> {
    fn shares_a_copy_with(self, other: Self) -> bool {
        self.job.uid() == other.job.uid() && self.copy.zip(other.copy).is_none_or(|(own, other)| own == other)
    }
}

/// Volumes that must end up on one node.
#[derive(Default)]
struct Party<'a> {
    volumes: Vec<&'a Volume>,
    users: Vec<User<'a>>,
}

/// `records` has all nodes, plugins, jobs, allocations, volumes and transfers.
pub fn plan(records: &Mirror, leaving: &Node) -> Evacuation {
    let is_in_service = |node: &&Node| node.is_ready() && !node.is_draining() && !node.spec.fenced;
    let others = records.all::<NodeSpec>().filter(|node| node.name() != leaving.name()).filter(is_in_service);
    let others: Vec<_> = others.filter(|node| !node.spec.unschedulable).collect();
    let is_stranded = |volume: &&Volume| {
        let is_for_use = volume.metadata.owner_references.is_empty() && !is_old_disk(records, volume);
        let is_here = volume.has_disk() && !volume.is_deleting() && can_reach(leaving, volume);
        is_for_use && is_here && !volume.topology().is_empty() && !others.iter().any(|node| can_reach(node, volume))
    };

    let mut evacuation = Evacuation::default();
    let mut arrivals = BTreeMap::<&Name, Vec<Party>>::new();
    for party in parties(records, records.all::<VolumeSpec>().filter(is_stranded)) {
        let fit = others.iter().copied().filter(|node| party.could_live_on(records, node, leaving));
        let best =
            fit.min_by_key(|node| party.rank(records, node, arrivals.get(node.name()).map_or(&[], Vec::as_slice)));
        let Some(node) = best else {
            let volumes = listed(party.volumes.iter().map(|volume| format!("volume/{}", volume.key())));
            evacuation.obstacles.push(format!("{volumes}: no other schedulable node has its plugin and suits its job"));
            continue;
        };
        evacuation.moves.extend(party.volumes.iter().map(|volume| Wish {
            volume: Volume::clone(volume),
            from: TransferSource::default(),
            to: TransferTarget { node: Some(node.name().clone()), ..TransferTarget::default() },
        }));
        arrivals.entry(node.name()).or_default().push(party);
    }
    evacuation
}

pub fn can_reach(node: &Node, volume: &Volume) -> bool {
    node.plugin(&volume.spec.plugin).is_some_and(|plugin| reaches(&plugin.storage.topology, volume.topology()))
}

/// What an earlier Transfer has left is not worth moving, unless a job has been given it.
fn is_old_disk(records: &Mirror, volume: &Volume) -> bool {
    volume.metadata.annotations.contains_key(PREVIOUS_DISK_ANNOTATION) && users_of(records, volume).is_empty()
}

fn users_of<'a>(records: &'a Mirror, volume: &'a Volume) -> Vec<User<'a>> {
    let neighbours = records.all::<JobSpec>().filter(|job| job.metadata.namespace == volume.metadata.namespace);
    let user = |job: &'a Job| {
        if job.spec.tasks.iter().flat_map(|task| &task.mounts).any(|it| it.volume.as_ref() == Some(volume.name())) {
            return Some(User { job, copy: None });
        }
        let is_own = volume.metadata.labels.get(JOB_LABEL) == Some(job.name());
        is_own.then(|| User { job, copy: volume.name().rsplit('-').next() })
    };
    neighbours.filter_map(user).collect()
}

fn parties<'a>(records: &'a Mirror, volumes: impl Iterator<Item = &'a Volume>) -> Vec<Party<'a>> {
    let mut parties = Vec::<Party>::new();
    for volume in volumes {
        let users = users_of(records, volume);
        // A System job's volume belongs to its node, and is of no use on another.
        if users.iter().any(|user| user.job.spec.r#type == JobType::System && user.copy.is_some()) {
            continue;
        }
        let mut joined = Party { volumes: vec![volume], users: users.clone() };
        for party in parties.extract_if(.., |party| party.meets(&users)) {
            joined.volumes.extend(party.volumes);
            joined.users.extend(party.users);
        }
        parties.push(joined);
    }
    parties
}

impl Party<'_> {
    fn meets(&self, users: &[User]) -> bool {
        self.users.iter().any(|own| users.iter().any(|other| own.shares_a_copy_with(*other)))
    }

    fn size(&self) -> u64 {
        self.volumes.iter().filter_map(|volume| volume.status.capacity).map(Size::bytes).fold(0, u64::saturating_add)
    }

    fn could_live_on(&self, records: &Mirror, node: &Node, leaving: &Node) -> bool {
        let is_member = |volume: &Volume| self.volumes.iter().any(|own| own.uid() == volume.uid());
        let mut staying =
            records.all::<VolumeSpec>().filter(|it| it.has_disk() && !is_member(it) && can_reach(leaving, it));
        self.volumes.iter().all(|volume| node.plugin(&volume.spec.plugin).is_some())
            && self.users.iter().all(|user| user.job.spec.selects(&node.metadata.labels))
            && staying.all(|volume| can_reach(node, volume) || !self.meets(&users_of(records, volume)))
    }

    /// The lowest is the best. `arrivals` are the parties that have already chosen the node.
    fn rank(&self, records: &Mirror, node: &Node, arrivals: &[Party]) -> (bool, bool, usize, std::cmp::Reverse<u64>) {
        let is_on_its_way = records.all::<TransferSpec>().any(|transfer| {
            let is_own = self.volumes.iter().any(|volume| volume.key() == transfer.volume_key());
            is_own && transfer.is_under_way() && transfer.spec.to.node.as_ref() == Some(node.name())
        });
        let is_own_job = |job: Key| self.users.iter().any(|user| user.job.key() == job);
        let present = records.all::<AllocationSpec>().filter(|it| it.spec.node == *node.name() && it.is_wanted());
        let copies = present.filter(|it| is_own_job(it.key().sibling(&it.spec.job))).count()
            + arrivals.iter().filter(|party| party.users.iter().any(|user| is_own_job(user.job.key()))).count();
        let taken = arrivals.iter().map(Party::size).fold(0, u64::saturating_add);
        let free = self.volumes.iter().filter_map(|volume| free_space(records, node, volume)).min();
        let free = free.unwrap_or(u64::MAX).saturating_sub(taken);
        (!is_on_its_way, free < self.size(), copies, std::cmp::Reverse(free))
    }
}

fn free_space(records: &Mirror, node: &Node, volume: &Volume) -> Option<u64> {
    let place = &node.plugin(&volume.spec.plugin)?.storage.topology;
    let pools = records.get::<PluginSpec>(&Key::global(volume.spec.plugin.clone()))?.status.pools.iter();
    pools.filter(|pool| reaches(place, std::slice::from_ref(&pool.topology))).map(|pool| pool.free.bytes()).max()
}
