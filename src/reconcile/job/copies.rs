//! A job's copies during one step: starting and stopping them, and asking where they may stay.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::fit::{Needs, Obstacle, VolumeNeed, unplaceable};
use super::placement::Placer;
use super::templates;
use crate::api::*;
use crate::reconcile::draft::{Draft, fitted, waiting_on, weight};
use crate::reconcile::liveness::excuse;
use crate::reconcile::volume::{claim_of, source_topology};
use crate::reconcile::{Topic, allocation};
use crate::words::counted;

/// On an Allocation: the nodes on which earlier copies kept failing.
const FAILED_ON_ANNOTATION: &str = "berth.dev/failed-on";
/// On a plugin instance: the uid of the one that serves on until this one is prepared.
const SUCCEEDS_ANNOTATION: &str = "berth.dev/succeeds";
/// Each stop rests on the Allocation's revision, and a transaction with very many would seldom land.
const STOPS_PER_STEP: usize = 64;
/// How many nodes one step may read before it lets other jobs have a turn.
const NODES_PER_STEP: usize = 50_000;

/// A copy that should exist.
#[derive(Clone, Default)]
pub struct Vacancy {
    pub index: u32,
    pub run: u64,
    /// The only node that will do.
    pub only_on: Option<Name>,
    /// The node to stay on, if it still fits.
    pub rather_on: Option<Name>,
    pub failed_on: Vec<Name>,
    /// The copy that it is placed beside, and takes over from.
    pub succeeds: Option<Uid>,
}

pub struct Copies<'a> {
    pub job: &'a Job,
    pub version: Name,
    /// Every Allocation of this job, finished and stopping ones included.
    pub all: Vec<&'a Arc<Allocation>>,
    stopped: HashSet<Uid>,
    started: Vec<Name>,
    placer: Option<Placer<'a>>,
    /// The node that this step chose for each volume that its users must share on one.
    shared_on: HashMap<Name, Name>,
    most_starts: usize,
}

impl<'a> Copies<'a> {
    pub fn new(draft: &mut Draft<'a>, job: &'a Job, version: Name) -> Self {
        let all = draft.view.allocations_of_job(&job.key());
        draft.spend(all.len());
        let all: Vec<_> = all.iter().filter(|copy| copy.metadata.is_owned_by(job.uid())).collect();
        // Each stop rewrites a copy, and an older version's may be the larger.
        let older: BTreeMap<_, _> =
            all.iter().filter(|copy| copy.spec.version != version).map(|copy| (&copy.spec.version, copy)).collect();
        let weight = older.values().map(|copy| weight(&copy.spec)).fold(weight(&job.spec), usize::max);
        let most_starts =
            (draft.facts.txn_limit.bytes.saturating_sub(2 * weight + annotations(job)) / weight / 2).max(1);
        Self {
            job,
            version,
            all,
            stopped: HashSet::default(),
            started: Vec::new(),
            placer: None,
            shared_on: HashMap::default(),
            most_starts,
        }
    }

    pub fn is_wanted(&self, copy: &Allocation) -> bool {
        copy.is_wanted() && !self.stopped.contains(&copy.uid())
    }

    pub fn wanted(&self) -> impl Iterator<Item = &'a Arc<Allocation>> {
        self.all.iter().copied().filter(|copy| self.is_wanted(copy))
    }

    /// Whether the step can take one more replacement. If not, its commit brings another step.
    pub fn has_room(&self, draft: &Draft) -> bool {
        draft.room() > 2 + self.job.spec.volume_templates.len()
            && self.started.len() < self.most_starts
            && self.stopped.len() < STOPS_PER_STEP.min(self.most_starts)
            && (!draft.has_writes() || self.placer.as_ref().is_none_or(|placer| placer.nodes_read < NODES_PER_STEP))
    }

    /// Whether a copy might fit where others have not, and there is time to find out: each has volumes of its own.
    pub fn may_differ(&self) -> bool {
        !self.job.spec.volume_templates.is_empty()
            && self.placer.as_ref().is_none_or(|placer| placer.nodes_read < NODES_PER_STEP)
    }

    pub fn stop(&mut self, draft: &mut Draft<'a>, copy: &Arc<Allocation>, why: &str) {
        if self.is_wanted(copy) {
            self.placer.iter_mut().for_each(|placer| placer.vacate(draft, copy));
            if self.stopped.len() < 2 {
                draft.note(self.job, "Stopping", format!("stopping {}: {why}", copy.name()));
            }
        }
        self.stopped.insert(copy.uid());
        draft.delete(Object::Allocation(copy.clone()));
    }

    fn placer(&mut self, draft: &Draft<'a>) -> &mut Placer<'a> {
        let wanted = self.all.iter().filter(|copy| copy.is_wanted() && !self.stopped.contains(&copy.uid()));
        self.placer.get_or_insert_with(|| Placer::new(draft, &self.job.spec.spread, wanted.map(|copy| &***copy)))
    }

    /// Finds a node for the copy. `beside` is a copy in the same place that it will replace, and that does not count.
    pub fn place(
        &mut self,
        draft: &mut Draft<'a>,
        vacancy: &Vacancy,
        beside: Option<&Allocation>,
    ) -> Result<Placed<'a>, Wait> {
        let needs = Needs {
            job: self.job,
            index: vacancy.index,
            volumes: self.volumes(draft, vacancy)?,
            avoid: &vacancy.failed_on,
        };
        let view = draft.view;
        let attached_on = needs.volumes.iter().find_map(|need| {
            let [only] = view.attachments_of_volume(&self.job.key().sibling(&need.used.name)) else { return None };
            let is_exclusive = view.volumes.get(&only.volume_key())?.spec.access_mode.access().nodes == Limit::One;
            (is_exclusive && only.status.phase != AttachmentPhase::Detaching).then_some(&only.spec.node)
        });
        let first_choice =
            vacancy.only_on.as_ref().or(vacancy.rather_on.as_ref()).or(attached_on).and_then(|name| view.node(name));
        let placer = self.placer(draft);
        beside.inspect(|copy| placer.vacate(draft, copy));
        let chosen = match first_choice.map(|node| placer.check(draft, &needs, node).map(|()| &**node)) {
            Some(Ok(node)) => Ok(node),
            Some(Err(obstacle)) if vacancy.only_on.is_some() => Err(BTreeMap::from([(obstacle, 1)])),
            _ => placer.choose(draft, &needs),
        };
        beside.and_then(|copy| view.node(&copy.spec.node)).inspect(|node| placer.reoccupy(node));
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

    /// Makes the copy, and returns what the job then waits for.
    pub fn start(&mut self, draft: &mut Draft<'a>, vacancy: &Vacancy, placed: Placed<'a>) -> Wait {
        let (job, node) = (self.job, placed.node.name());
        let spec = AllocationSpec {
            job: job.name().clone(),
            index: vacancy.index,
            node: node.clone(),
            r#type: job.spec.r#type,
            version: self.version.clone(),
            run: vacancy.run,
            tasks: job.spec.tasks.clone(),
            volumes: placed.volumes.into_iter().map(|need| need.used).collect(),
        };
        let mut copy = draft.make(&job.key(), spec);
        let suffix: String = copy.uid().to_string().chars().take(5).collect();
        copy.metadata.name = fitted(job.name(), &format!("{}-{suffix}", vacancy.index));
        copy.metadata.labels = job.metadata.labels.clone();
        copy.metadata.labels.insert(Name::new_static(JOB_LABEL), job.name().clone());
        copy.metadata.owner_references = vec![OwnerReference::new(Kind::Job, &job.metadata)];
        if !vacancy.failed_on.is_empty() {
            copy.metadata.annotations.insert(FAILED_ON_ANNOTATION.into(), vacancy.failed_on.join(","));
        }
        if let Some(predecessor) = vacancy.succeeds {
            copy.metadata.annotations.insert(SUCCEEDS_ANNOTATION.into(), predecessor.to_string());
        }
        copy.status.observed_generation = 1;
        let wait = allocation::initial_wait(draft, &copy);
        copy.status.conditions.set(ConditionType::Ready, Err(wait), draft.now);

        self.shared_on.extend(copy.spec.volumes.iter().map(|used| (used.name.clone(), node.clone())));
        self.started.push(node.clone());
        self.placer(draft).occupy(placed.node, copy.clone());
        let wait = not_ready(&copy);
        draft.write(copy);
        wait
    }

    pub fn fill(&mut self, draft: &mut Draft<'a>, vacancy: &Vacancy) -> Wait {
        self.place(draft, vacancy, None).map_or_else(|wait| wait, |placed| self.start(draft, vacancy, placed))
    }

    fn volumes(&self, draft: &mut Draft<'a>, vacancy: &Vacancy) -> Result<Vec<VolumeNeed>, Wait> {
        let job = self.job;
        let suffix = vacancy.only_on.as_ref().filter(|_| job.spec.r#type == JobType::System);
        let suffix = suffix.map_or(vacancy.index.to_string(), ToString::to_string);
        let mut uses: BTreeMap<Name, (Option<&VolumeTemplate>, bool)> = BTreeMap::new();
        for mount in job.spec.tasks.iter().flat_map(|task| &task.mounts) {
            let template = mount.template.as_ref().and_then(|name| job.spec.template(name));
            let name = template
                .map(|template| templates::volume_key(job, &template.name, &suffix).name)
                .or(mount.volume.clone());
            let (known, read_only) = uses.entry(name.unwrap_or_default()).or_insert((template, true));
            (*known, *read_only) = (known.or(template), *read_only && mount.read_only);
        }
        // All are looked at before any wait is returned, so that one step makes every template's Volume.
        let needs: Vec<_> = uses
            .into_iter()
            .map(|(name, (template, read_only))| self.volume(draft, name, template, read_only))
            .collect();
        needs.into_iter().collect()
    }

    fn volume(
        &self,
        draft: &mut Draft<'a>,
        name: Name,
        template: Option<&VolumeTemplate>,
        read_only: bool,
    ) -> Result<VolumeNeed, Wait> {
        let (view, key) = (draft.view, self.job.key().sibling(&name));
        draft.watch(Topic::Record(Ref::new(Kind::Volume, &key)));
        template.map(|template| templates::ensure(draft, self.job, template, &key, None)).transpose()?;
        let is_ephemeral =
            |volume: &Volume| volume.metadata.owner_references.iter().any(|owner| owner.kind == Kind::Allocation);
        let volume = view.volumes.get(&key).filter(|volume| template.is_none() || !is_ephemeral(volume));
        let (spec, topology) = match (volume, template.map(templates::spec_of)) {
            (Some(volume), _) => {
                let awaits_user = volume.spec.create_on == Some(CreateOn::FirstUse) && volume.disk().is_none();
                if volume.is_deleting() || !volume.is_ready() && !awaits_user {
                    return Err(waiting_on(volume, Reason::VolumeNotReady, "is not ready"));
                }
                (volume.spec.clone(), volume.topology().to_vec())
            }
            (None, Some(spec)) if spec.create_on == Some(CreateOn::FirstUse) => (spec.clone(), spec.topology),
            (None, _) => {
                return Err(Wait::new(Reason::VolumeMissing, format!("volume {name} does not exist"))
                    .on(Ref::new(Kind::Volume, &key)));
            }
        };
        if plugin_of(&self.job.spec.tasks).is_some_and(|role| role.name == spec.plugin) {
            let message = format!(
                "volume {name} belongs to plugin {}, which this job runs; it could never be unmounted",
                spec.plugin
            );
            return Err(Wait::new(Reason::OwnPluginVolume, message));
        }
        let is_made = volume.is_some_and(|volume| volume.disk().is_some());
        let beside_source = if is_made { Vec::new() } else { source_topology(view, &key, &spec).to_vec() };
        let access = spec.access_mode.access();
        let shared_on = is_shared_on_one_node(spec.access_mode)
            .then(|| self.shared_on.get(&name).cloned().or_else(|| self.sharer(draft, &key, None)));
        let used = VolumeUse {
            name,
            plugin: spec.plugin,
            template: template.map(|template| template.name.clone()),
            ephemeral: volume.is_none() && template.is_some_and(|template| template.ephemeral),
            read_only: read_only || access.writers == Limit::None,
        };
        Ok(VolumeNeed { used, topologies: [topology, beside_source], shared_on: shared_on.flatten() })
    }

    /// The node of the user with the best claim to a volume that is shared on one node, if it is staying there.
    fn sharer(&self, draft: &Draft, volume: &Key, other_than: Option<&Allocation>) -> Option<Name> {
        let users = draft.view.allocations_using_volume(volume).iter().filter(|user| {
            let stays = draft.view.node(&user.spec.node).is_some_and(|node| node.is_ready() && !node.is_draining());
            stays && self.is_wanted(user) && other_than.is_none_or(|other| other.uid() != user.uid())
        });
        let holds = |user: &Allocation| claim_of(draft.view, user, &volume.name).is_some();
        users
            .filter(|user| other_than.is_none() || holds(user))
            .max_by_key(|user| holds(user))
            .map(|user| user.spec.node.clone())
    }

    /// Makes the template Volumes that a placed copy lacks: ephemeral ones, and any that was deleted before its use.
    pub fn supply(&self, draft: &mut Draft, copy: &Allocation) {
        for used in &copy.spec.volumes {
            let Some(template) = used.template.as_ref().and_then(|name| self.job.spec.template(name)) else { continue };
            if copy.status.phase == AllocationPhase::Pending && draft.room() > 0 {
                // A name that is taken was refused when the copy was placed.
                let _ = templates::ensure(draft, self.job, template, &copy.key().sibling(&used.name), Some(copy));
            }
        }
    }

    /// Whether facts that came after its placement rule the copy's node out, before it got its volumes.
    pub fn is_misplaced(&self, draft: &mut Draft, copy: &Allocation) -> bool {
        let view = draft.view;
        let Some(node) = view.node(&copy.spec.node).filter(|_| copy.status.phase == AllocationPhase::Pending) else {
            return false;
        };
        copy.spec.volumes.iter().filter(|used| claim_of(view, copy, &used.name).is_none()).any(|used| {
            let Some(volume) = view.volumes.get(&copy.key().sibling(&used.name)) else { return false };
            let beside_source =
                volume.awaited_source().map_or(&[][..], |_| source_topology(view, &volume.key(), &volume.spec));
            let is_reached = node.plugin(&used.plugin).is_some_and(|instance| {
                [volume.topology(), beside_source].iter().all(|places| reaches(&instance.storage.topology, places))
            });
            let shared_on = is_shared_on_one_node(volume.spec.access_mode).then(|| {
                // The holder's node may come back into service, with nothing changed for this copy.
                draft.watch(Topic::Capacity);
                self.sharer(draft, &volume.key(), Some(copy))
            });
            crate::reconcile::volume::is_meant_for(volume, copy)
                && (volume.spec.plugin != used.plugin
                    || !is_reached
                    || shared_on.flatten().is_some_and(|at| at != copy.spec.node))
        })
    }

    pub fn finish(self, draft: &mut Draft) {
        draft.spend(self.placer.map_or(0, |placer| placer.nodes_read));
        match self.started.as_slice() {
            [] => {}
            [node] => draft.note(self.job, "Placed", format!("placed a copy on node {node}")),
            nodes => draft.note(self.job, "Placed", format!("placed {}", counted(nodes.len(), "allocation"))),
        }
    }
}

fn annotations(job: &Job) -> usize {
    job.metadata.annotations.values().map(String::len).sum()
}

pub struct Placed<'a> {
    node: &'a Node,
    volumes: Vec<VolumeNeed>,
}

pub fn not_ready(copy: &Allocation) -> Wait {
    waiting_on(copy, Reason::AllocationNotReady, "is not ready")
}

/// Whether `copy` was placed to take over from `other`.
pub fn succeeds(copy: &Allocation, other: &Allocation) -> bool {
    copy.metadata.annotations.get(SUCCEEDS_ANNOTATION).is_some_and(|uid| uid.parse() == Ok(other.uid()))
}

pub fn failed_on(copy: &Allocation) -> Vec<Name> {
    copy.metadata
        .annotations
        .get(FAILED_ON_ANNOTATION)
        .into_iter()
        .flat_map(|nodes| nodes.split(','))
        .map(Name::new)
        .collect()
}

fn is_shared_on_one_node(mode: AccessMode) -> bool {
    mode.access().nodes == Limit::One && mode.access().allocations == Limit::Many
}

/// Whether the copy must leave its node together with the other users of one of its volumes.
pub fn moves_in_company(draft: &Draft, copy: &Allocation) -> bool {
    copy.spec.volumes.iter().any(|used| {
        let Some(volume) = draft.view.volumes.get(&copy.key().sibling(&used.name)) else { return false };
        let could_serve = |node: &Arc<Node>| {
            let instance = node.plugin(&used.plugin);
            !node.is_draining() && instance.is_none_or(|it| reaches(&it.storage.topology, volume.topology()))
        };
        let strands_every_copy =
            || used.template.is_none() && !volume.topology().is_empty() && !draft.view.nodes.iter().any(could_serve);
        is_shared_on_one_node(volume.spec.access_mode) || strands_every_copy()
    })
}

/// The Attachments that the copy must give up before it could run on another node.
pub fn exclusive_claims<'a>(draft: &Draft<'a>, copy: &Allocation) -> Vec<&'a Attachment> {
    let is_exclusive = |used: &&VolumeUse| {
        let volume = draft.view.volumes.get(&copy.key().sibling(&used.name));
        volume.is_none_or(|volume| volume.spec.access_mode.is_exclusive(used.read_only))
    };
    copy.spec.volumes.iter().filter(is_exclusive).filter_map(|used| claim_of(draft.view, copy, &used.name)).collect()
}

/// Succeeds if a replacement for a copy on a lost node could get its volumes. Otherwise the copy is left as it is, and
/// if the node returns it simply runs on.
pub fn can_be_given_up(draft: &mut Draft, copy: &Allocation) -> Result<(), Wait> {
    exclusive_claims(draft, copy).into_iter().try_for_each(|attachment| excuse(draft, attachment))
}
