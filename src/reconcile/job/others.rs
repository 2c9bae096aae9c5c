//! Placement as other records than Jobs need it: a node for a worker, and whether a job could go elsewhere.

use std::collections::BTreeMap;

use super::fit::{Needs, Obstacle, VolumeNeed, fits, unplaceable};
use super::placement::Placer;
use super::room::{Care, Promised};
use super::volumes::is_shared_on_one_node;
use crate::api::{
    Allocation, Feature, Job, JobSpec, JobType, Key, Name, Node, Reason, Volume, VolumeUse, Wait, WorkerRole, limits,
};
use crate::reconcile::Topic;
use crate::reconcile::draft::Draft;
use crate::reconcile::volume::source_topology;

fn need(draft: &Draft, used: &VolumeUse, disk_of: &Volume) -> VolumeNeed {
    let beside_source =
        disk_of.awaited_source().map_or(&[][..], |_| source_topology(draft.view, &disk_of.key(), &disk_of.spec));
    VolumeNeed {
        used: VolumeUse { plugin: disk_of.spec.plugin.clone(), ..used.clone() },
        topologies: [disk_of.topology().to_vec(), beside_source.to_vec()],
        shared_on: None,
        new_disk: None,
        returns_to: Vec::new(),
    }
}

/// The least busy node that can run the worker. A cordoned one is the last choice.
pub fn node_for_worker(
    draft: &mut Draft,
    worker: &Allocation,
    only_on: Option<&Name>,
    unfit: &[Name],
) -> Result<Name, Wait> {
    let view = draft.view;
    // The rules for a System job are those for a worker: a cordon does not keep it out.
    let spec = JobSpec { r#type: JobType::System, tasks: worker.spec.tasks.clone(), ..JobSpec::default() };
    let job = Job::new(&Key::new(worker.metadata.namespace.clone(), ""), spec);
    let volume_of = |used: &VolumeUse| Some(need(draft, used, view.volumes.get(&job.key().sibling(&used.name))?));
    let volumes = worker.spec.volumes.iter().filter_map(volume_of).collect();
    let promised = Promised::default();
    let needs = Needs { job: &job, index: 0, volumes, avoid: unfit, care: Care::Any, promised: &promised };
    let check = |node: &Node| {
        if !node.status.machine.features.has(Feature::Workers) && node.is_ready() {
            return Err(Obstacle::TooOld(Feature::Workers));
        }
        fits(draft, &needs, node, &[])?;
        let is_upload = |it: &Allocation| it.has_role(WorkerRole::Upload) && it.is_wanted();
        let uploads = view.allocations_on_node(&node.key()).iter().filter(|other| is_upload(other)).count();
        if is_upload(worker) && uploads >= limits::UPLOADS_PER_NODE { Err(Obstacle::Uploading) } else { Ok(()) }
    };

    let mut obstacles = BTreeMap::new();
    let candidates = view.nodes.iter().filter(|node| only_on.is_none_or(|name| node.name() == name));
    let fitting = candidates.filter(|node| check(node).map_err(|it| *obstacles.entry(it).or_default() += 1).is_ok());
    let chosen = fitting.min_by_key(|node| (node.spec.unschedulable, view.allocations_on_node(&node.key()).len()));
    draft.count_reads(view.nodes.len());
    chosen.map(|node| node.name().clone()).ok_or_else(|| {
        draft.watch(Topic::Capacity);
        let wait = unplaceable("its worker", &obstacles);
        if obstacles.contains_key(&Obstacle::Uploading) { Wait { reason: Reason::Working, ..wait } } else { wait }
    })
}

/// Succeeds if some node could run the replacement of `allocation`, were each of the named volumes to have the disk of
/// the Volume beside it.
pub fn check_could_follow(
    draft: &mut Draft,
    allocation: &Allocation,
    new_disks: &BTreeMap<&Name, &Volume>,
) -> Result<(), Wait> {
    let view = draft.view;
    let key = allocation.key();
    let Some(job) = view.jobs.get(&key.sibling(&allocation.spec.job)) else { return Ok(()) };
    let kept = allocation.spec.volumes.iter().filter(|used| !used.ephemeral);
    let volumes = kept.filter_map(|used| {
        let own = view.volumes.get(&key.sibling(&used.name))?;
        let is_staying = |other: &&std::sync::Arc<Allocation>| {
            other.is_wanted()
                && !other.is_worker()
                && other.spec.volumes.iter().all(|it| !new_disks.contains_key(&it.name))
        };
        let sharer = view.allocations_using_volume(&own.key()).iter().find(is_staying);
        Some(VolumeNeed {
            shared_on: sharer.filter(|_| is_shared_on_one_node(own.spec.access_mode)).map(|it| it.spec.node.clone()),
            returns_to: vec![allocation.spec.node.clone()],
            ..need(draft, used, new_disks.get(&used.name).copied().unwrap_or(own))
        })
    });
    let promised = Promised::default();
    let index = allocation.spec.index;
    let needs = Needs { job, index, volumes: volumes.collect(), avoid: &[], care: Care::Any, promised: &promised };
    let mut placer = placer_without(draft, job, allocation);
    let chosen = match view.node(&allocation.spec.node).filter(|_| job.spec.r#type == JobType::System) {
        Some(node) => placer.check(draft, &needs, node).map_err(|obstacle| BTreeMap::from([(obstacle, 1)])),
        None => placer.choose(draft, &needs).map(drop),
    };
    draft.watch(Topic::Record(job.reference()));
    chosen
        .map_err(|obstacles| unplaceable(&format!("copy {index} of {} with the new disk", job.reference()), &obstacles))
}

/// Whether another node could run the replacement of `allocation` now, if its volumes were free.
pub fn could_run_elsewhere(draft: &mut Draft, allocation: &Allocation) -> bool {
    let view = draft.view;
    let key = allocation.key();
    let Some(job) = view.jobs.get(&key.sibling(&allocation.spec.job)).filter(|_| !allocation.is_worker()) else {
        return false;
    };
    let kept = allocation.spec.volumes.iter().filter(|used| !used.ephemeral);
    let volumes =
        kept.filter_map(|used| Some(need(draft, used, view.volumes.get(&key.sibling(&used.name))?))).collect();
    let avoid = std::slice::from_ref(&allocation.spec.node);
    let needs =
        Needs { job, index: allocation.spec.index, volumes, avoid, care: Care::Any, promised: &Promised::default() };
    let mut placer = placer_without(draft, job, allocation);
    let chosen = placer.choose(draft, &needs);
    draft.count_reads(placer.nodes_read);
    chosen.is_ok()
}

fn placer_without<'a>(draft: &Draft<'a>, job: &'a Job, allocation: &Allocation) -> Placer<'a> {
    let all = draft.view.allocations_of_job(&job.key()).iter();
    let others = all.filter(|other| other.is_wanted() && other.uid() != allocation.uid());
    Placer::new(draft, &job.spec.spread, others.map(AsRef::as_ref).collect::<Vec<_>>().into_iter())
}
