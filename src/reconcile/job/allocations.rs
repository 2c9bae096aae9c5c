//! A job's allocations during one step: starting and stopping them, and asking where they may stay.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::fit::{Needs, Obstacle, VolumeNeed, unplaceable};
use super::placement::Placer;
use super::room::{Care, Promised};
use super::templates::{self, Digests};
use crate::api::{
    Allocation, AllocationSpec, AttachmentPhase, ConditionType, JOB_LABEL, Job, Key, Kind, Labels, Limit, Name, Node,
    Object, OwnerReference, Reason, Ref, Shared, Uid, Wait, fitted,
};
use crate::reconcile::cause::waiting_on;
use crate::reconcile::draft::Draft;
use crate::reconcile::{Cost, Topic, allocation};
use crate::words::counted;

/// On an Allocation: the nodes on which earlier allocations kept failing.
pub const FAILED_ON_ANNOTATION: &str = "berth.dev/failed-on";
/// On a plugin instance: the uid of its predecessor, which keeps serving until this instance is prepared.
const SUCCEEDS_ANNOTATION: &str = "berth.dev/succeeds";
/// Each stop is guarded by the Allocation's revision, and a transaction with very many guards would seldom commit.
const STOPS_PER_STEP: usize = 64;
/// How many nodes one step may read before it lets other jobs have a turn.
const NODES_PER_STEP: usize = 50_000;

/// An allocation that should exist.
#[derive(Clone, Default)]
pub struct Vacancy {
    pub index: u32,
    pub run: u64,
    /// The only node that will do.
    pub only_on: Option<Name>,
    /// The node to stay on, if it still fits.
    pub rather_on: Option<Name>,
    pub failed_on: Vec<Name>,
    /// A node whose storage has refused one of the disks is no better than the one that is being left.
    pub is_fleeing_refusal: bool,
    /// The allocation that the new one is placed beside, and takes over from.
    pub succeeds: Option<Uid>,
}

pub struct JobAllocations<'a> {
    pub job: &'a Job,
    pub version: Name,
    pub digests: Digests,
    /// The job is to make no Volumes for now.
    pub is_held_back: bool,
    /// Every Allocation of this job, finished and stopping ones included.
    pub all: Vec<&'a Arc<Allocation>>,
    stopped: HashSet<Uid>,
    started: Vec<Name>,
    /// Those of each new allocation.
    labels: Option<Shared<Labels>>,
    placer: Option<Placer<'a>>,
    promised: Promised,
    /// The node that this step chose for each volume, for volumes that can be shared only on a single node.
    pub shared_on: HashMap<Name, Name>,
    /// The most that stopping one allocation and starting another can add to the transaction.
    replacement_cost: Cost,
    cost_of_start: Option<Cost>,
}

impl<'a> JobAllocations<'a> {
    pub fn new(draft: &mut Draft<'a>, job: &'a Job, version: Name, digests: Digests) -> Self {
        let all = draft.view.allocations_of_job(&job.key());
        draft.count_reads(all.len());
        let all: Vec<_> = all.iter().filter(|allocation| allocation.metadata.is_owned_by(job.uid())).collect();
        // Each stop rewrites an allocation, and an allocation of an older version may be larger than a new one.
        let older: BTreeMap<_, _> = all
            .iter()
            .filter(|allocation| allocation.spec.version != version)
            .map(|allocation| (&allocation.spec.version, allocation))
            .collect();
        let new = Cost::of(&(&job.spec, &job.metadata.labels));
        let old = older.values().map(Cost::of).max_by_key(|cost| cost.bytes).unwrap_or(new);
        // The bytes of a template's Volume are counted with the job's spec.
        let template_volumes = Cost { records: job.spec.volume_templates.len(), bytes: 0 };
        Self {
            job,
            version,
            digests,
            is_held_back: super::backlog::holds_back(draft, job),
            all,
            stopped: HashSet::default(),
            started: Vec::new(),
            labels: None,
            placer: None,
            promised: Promised::default(),
            shared_on: HashMap::default(),
            replacement_cost: old + new + template_volumes,
            cost_of_start: None,
        }
    }

    pub fn is_wanted(&self, allocation: &Allocation) -> bool {
        allocation.is_wanted() && !self.stopped.contains(&allocation.uid())
    }

    pub fn wanted(&self) -> impl Iterator<Item = &'a Arc<Allocation>> {
        self.all.iter().copied().filter(|allocation| self.is_wanted(allocation))
    }

    /// How many allocations are of the job's version, with those that this step makes.
    pub fn count_updated(&self) -> usize {
        self.wanted().filter(|allocation| allocation.spec.version == self.version).count() + self.started.len()
    }

    /// Whether the step can take one more replacement. If not, the job is planned again once this step is committed.
    pub fn has_room(&self, draft: &Draft) -> bool {
        draft.has_room(self.replacement_cost)
            && self.stopped.len() < STOPS_PER_STEP
            && (!draft.has_writes() || self.placer.as_ref().is_none_or(|placer| placer.nodes_read < NODES_PER_STEP))
    }

    /// Whether to try another allocation after others have found no node. With volume templates each has volumes of its
    /// own, so it might fit. It is tried only while the step may still read more nodes.
    pub fn may_differ(&self) -> bool {
        !self.job.spec.volume_templates.is_empty()
            && self.placer.as_ref().is_none_or(|placer| placer.nodes_read < NODES_PER_STEP)
    }

    pub fn stop(&mut self, draft: &mut Draft<'a>, allocation: &Arc<Allocation>, why: &str) {
        if self.is_wanted(allocation) {
            self.placer.iter_mut().for_each(|placer| placer.vacate(draft, allocation));
            if self.stopped.len() < 2 {
                draft.note(self.job, "Stopping", format!("stopping {}: {why}", allocation.name()));
            }
        }
        self.stopped.insert(allocation.uid());
        draft.delete(Object::Allocation(allocation.clone()));
    }

    fn placer(&mut self, draft: &Draft<'a>) -> &mut Placer<'a> {
        let wanted =
            self.all.iter().filter(|allocation| allocation.is_wanted() && !self.stopped.contains(&allocation.uid()));
        self.placer
            .get_or_insert_with(|| Placer::new(draft, &self.job.spec.spread, wanted.map(|allocation| &***allocation)))
    }

    /// Finds a node for the vacancy. `beside` is the allocation that the new one will replace, which does not count
    /// towards the spread.
    pub fn place(
        &mut self,
        draft: &mut Draft<'a>,
        vacancy: &Vacancy,
        beside: Option<&Allocation>,
    ) -> Result<Placed<'a>, Wait> {
        let volumes = self.volumes(draft, vacancy)?;
        let mut promised = std::mem::take(&mut self.promised);
        promised.count_for(draft, &volumes);
        let needs = Needs {
            job: self.job,
            index: vacancy.index,
            volumes,
            avoid: &vacancy.failed_on,
            care: Care::HasRoom,
            promised: &promised,
        };
        let placed = self.choose_node(draft, vacancy, beside, needs);
        self.promised = promised;
        placed
    }

    fn choose_node(
        &mut self,
        draft: &mut Draft<'a>,
        vacancy: &Vacancy,
        beside: Option<&Allocation>,
        mut needs: Needs,
    ) -> Result<Placed<'a>, Wait> {
        let view = draft.view;
        let attached_on = needs.volumes.iter().find_map(|need| {
            let [only] = view.attachments_of_volume(&self.job.key().sibling(&need.used.name)) else { return None };
            let is_exclusive = view.volumes.get(&only.volume_key())?.spec.access_mode.access().nodes == Limit::One;
            (is_exclusive && only.status.phase != AttachmentPhase::Detaching).then_some(&only.spec.node)
        });
        let first_choice =
            vacancy.only_on.as_ref().or(vacancy.rather_on.as_ref()).or(attached_on).and_then(|name| view.node(name));
        let placer = self.placer(draft);
        if let Some(allocation) = beside {
            placer.vacate(draft, allocation);
        }
        let chosen = loop {
            let chosen = match first_choice.map(|node| placer.check(draft, &needs, node).map(|()| &**node)) {
                Some(Ok(node)) => Ok(node),
                Some(Err(obstacle)) if vacancy.only_on.is_some() => Err(BTreeMap::from([(obstacle, 1)])),
                _ => placer.choose(draft, &needs),
            };
            let Err(obstacles) = &chosen else { break chosen };
            if obstacles.keys().any(|obstacle| matches!(obstacle, Obstacle::NoRoom(_))) {
                needs.care = Care::HasNotRefused;
            } else if !vacancy.is_fleeing_refusal && obstacles.keys().any(|it| matches!(it, Obstacle::Refused(_))) {
                needs.care = Care::Any;
            } else {
                break chosen;
            }
        };
        if let Some(node) = beside.and_then(|allocation| view.node(&allocation.spec.node)) {
            placer.reoccupy(node);
        }
        match chosen {
            Ok(node) => Ok(Placed { node, volumes: needs.volumes }),
            Err(obstacles) => {
                draft.watch(Topic::Capacity);
                let what = vacancy
                    .only_on
                    .as_ref()
                    .map_or(format!("copy {}", vacancy.index), |node| format!("the copy for {node}"));
                let wait = unplaceable(&what, &obstacles);
                let plugin = obstacles
                    .keys()
                    .find_map(|obstacle| if let Obstacle::NoPlugin(name) = obstacle { Some(name) } else { None });
                Err(plugin.map_or(wait.clone(), |name| wait.on(Ref::new(Kind::Plugin, &Key::global(name.clone())))))
            }
        }
    }

    /// Makes the allocation, and returns what the job then waits for.
    pub fn start(&mut self, draft: &mut Draft<'a>, vacancy: &Vacancy, placed: Placed<'a>) -> Wait {
        let job = self.job;
        let node = placed.node.name();
        for need in &placed.volumes {
            if let Some(disk) = &need.new_disk {
                self.promised.add(&need.used.plugin, placed.node, disk.size);
                templates::expect_creation(draft, &job.key().sibling(&need.used.name));
            }
        }
        let spec = AllocationSpec {
            job: job.name().clone(),
            index: vacancy.index,
            node: node.clone(),
            r#type: job.spec.r#type,
            version: self.version.clone(),
            run: vacancy.run,
            tasks: job.spec.tasks.clone(),
            volumes: placed.volumes.into_iter().map(|need| need.used).collect(),
            work: None,
        };
        let mut allocation = draft.make(&job.key(), spec);
        let stored =
            draft.view.allocations_on_node(&placed.node.key()).iter().chain(draft.facts.loads.assumed_on(node));
        let (uid, neighbours) = (allocation.uid(), stored.chain(self.placer(draft).placed_on(node)).map(AsRef::as_ref));
        super::ports::assign(&mut allocation.spec.tasks, uid, neighbours);
        let suffix: String = allocation.uid().to_string().chars().take(5).collect();
        allocation.metadata.name = fitted(job.name(), &format!("{}-{suffix}", vacancy.index));
        allocation.metadata.labels = self.labels.get_or_insert_with(|| labels_for(job)).clone();
        allocation.metadata.owner_references = vec![OwnerReference::new(Kind::Job, &job.metadata)].into();
        if !vacancy.failed_on.is_empty() {
            allocation.metadata.annotations.insert(FAILED_ON_ANNOTATION.into(), vacancy.failed_on.join(","));
        }
        if let Some(predecessor) = vacancy.succeeds {
            allocation.metadata.annotations.insert(SUCCEEDS_ANNOTATION.into(), predecessor.to_string());
        }
        allocation.status.observed_generation = 1;
        let wait = allocation::initial_wait(draft, &allocation);
        allocation.status.conditions.set(ConditionType::Ready, Err(wait), draft.now);

        self.shared_on.extend(allocation.spec.volumes.iter().map(|used| (used.name.clone(), node.clone())));
        self.started.push(node.clone());
        let allocation = Arc::new(allocation);
        self.placer(draft).occupy(placed.node, allocation.clone());
        let wait = not_ready(draft, &allocation);
        let cost = *self.cost_of_start.get_or_insert_with(|| cost_of_any_like(&allocation));
        draft.write_new(Object::Allocation(allocation), cost);
        wait
    }

    pub fn fill(&mut self, draft: &mut Draft<'a>, vacancy: &Vacancy) -> Wait {
        self.place(draft, vacancy, None).map_or_else(|wait| wait, |placed| self.start(draft, vacancy, placed))
    }

    pub fn finish(self, draft: &mut Draft) {
        draft.count_reads(self.placer.map_or(0, |placer| placer.nodes_read));
        match self.started.as_slice() {
            [] => {}
            [node] => draft.note(self.job, "Placed", format!("placed a copy on node {node}")),
            nodes => draft.note(self.job, "Placed", format!("placed {}", counted(nodes.len(), "allocation"))),
        }
    }
}

/// The allocations that one step makes differ only in their wait's message, a few names of nodes, their ports and
/// the names of their volumes.
fn cost_of_any_like(allocation: &Allocation) -> Cost {
    const MESSAGE_AND_NODES: usize = 6 << 10;
    const NAME: usize = 256;
    Cost::of(allocation) + Cost { records: 0, bytes: MESSAGE_AND_NODES + NAME * allocation.spec.volumes.len() }
}

fn labels_for(job: &Job) -> Shared<Labels> {
    let mut labels = job.metadata.labels.clone();
    labels.insert(Name::new_static(JOB_LABEL), job.name().clone());
    labels
}

pub struct Placed<'a> {
    node: &'a Node,
    volumes: Vec<VolumeNeed>,
}

pub fn not_ready(draft: &Draft, allocation: &Allocation) -> Wait {
    waiting_on(draft, allocation, Reason::AllocationNotReady, "is not ready")
}

/// Whether `allocation` was placed to take over from `other`.
pub fn succeeds(allocation: &Allocation, other: &Allocation) -> bool {
    allocation.metadata.annotations.get(SUCCEEDS_ANNOTATION).is_some_and(|uid| uid.parse() == Ok(other.uid()))
}

pub fn failed_on(allocation: &Allocation) -> Vec<Name> {
    allocation
        .metadata
        .annotations
        .get(FAILED_ON_ANNOTATION)
        .into_iter()
        .flat_map(|nodes| nodes.split(','))
        .map(Name::new)
        .collect()
}
