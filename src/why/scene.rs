//! The records and facts that decide which advice applies, and that fill in its placeholders.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::advice::{Advice, When};
use super::answer::Remedy;
use super::change;
use super::demand::Demand;
use super::held::{Held, held_on};
use super::question::{Question, Records};
use super::walk::{Hop, Trail, is_leaving};
use crate::api::{
    Allocation, AllocationPhase, AllocationSpec, AttachmentPhase, ConditionType, DiskState, FINALIZER, JobSpec,
    JobType, Key, Kind, Method, Name, NodeSpec, Object, Reason, Ref, Spec, VolumeSpec,
};
use crate::words::quoted;

pub(super) struct Scene<'a> {
    cause: &'a Hop,
    /// The record for each placeholder. For a kind, it is the record of that kind that is nearest to the cause.
    names: BTreeMap<&'static str, Ref>,
    is_batch: bool,
    /// What has been found to hold by reading records beside the trail.
    found: Vec<When>,
    pub held: Vec<Held>,
}

impl<'a> Scene<'a> {
    pub fn of(trail: &'a Trail, cause: &'a Hop, records: &mut Records) -> Self {
        let mut scene = Self { cause, names: BTreeMap::new(), is_batch: false, found: Vec::new(), held: Vec::new() };
        for hop in &trail.hops {
            scene.meet(&hop.record, hop.object.as_ref());
        }
        scene.names.insert("record", cause.record.clone());
        let other = trail.hops.last().filter(|last| last.record != cause.record && last.object.is_some());
        scene.names.extend(other.map(|other| ("other", other.record.clone())));
        scene.names.extend(trail.objects().rfind(|it| can_abandon(it)).map(|it| ("undone", it.reference())));

        scene.names.extend(trail.objects().rfind(|it| has_workers(it)).map(|it| ("worked", it.reference())));
        scene
            .note(When::ForTransfer, trail.objects().any(|it| matches!(it, Object::Transfer(it) if it.is_under_way())));
        let other = other.and_then(|other| other.object.as_ref());
        match cause.reason() {
            Some(Reason::VolumeInUse | Reason::StillNeeded | Reason::Retiring) => scene.find_blocker(other, records),
            Some(Reason::GrowsOffline | Reason::DriverWarns | Reason::StatsFailing) => {
                let user = other.or(cause.object.as_ref()).and_then(|it| allocation_behind(it, records));
                if let Some(user) = user.map(Object::Allocation) {
                    scene.meet(&user.reference(), Some(&user));
                }
            }
            Some(Reason::NodeLost) => scene.survey_lost_node(trail, records),
            Some(Reason::AgentFailing) => {
                let node = scene.names.get("node").and_then(|node| records.get::<NodeSpec>(&node.key()));
                scene.note(When::ShuttingDown, node.is_some_and(|node| node.status.machine.shutting_down));
            }
            // A rollout that names no allocation has stalled for want of a node.
            Some(Reason::Unplaceable | Reason::RolloutStalled) if other.is_none() => {
                scene.found.push(When::Unplaced);
                scene.find_node(trail, records);
            }
            Some(Reason::Unreachable | Reason::NoController) => scene.find_node(trail, records),
            _ => {}
        }
        if let Some(job) = scene.names.get("job").and_then(|job| records.get::<JobSpec>(&job.key())) {
            scene.note(When::Changed, change::may_be_the_cause(&job, trail, records));
            scene.note(When::LosesVolume, job.status.conditions.unmet(ConditionType::VolumesKept).is_some());
        }
        scene
    }

    fn note(&mut self, when: When, holds: bool) {
        self.found.extend(holds.then_some(when));
    }

    /// Advice to stop a job must name the job that is in the way, and never the job that waits.
    fn find_blocker(&mut self, other: Option<&Object>, records: &mut Records) {
        self.names.remove("job");
        let waiter = self.cause.object.as_ref().and_then(AllocationSpec::find_in).map(|waiter| job_of(waiter));
        let blocker = other.and_then(|other| allocation_behind(other, records));
        let job = blocker
            .filter(|blocker| blocker.spec.r#type != JobType::System && !blocker.is_worker())
            .map(|blocker| job_of(&blocker));
        self.names.extend(job.filter(|job| Some(job) != waiter.as_ref()).map(|job| ("job", job)));
    }

    fn survey_lost_node(&mut self, trail: &Trail, records: &mut Records) {
        let Some(lost) = self.names.get("node").map(|node| node.name.clone()) else { return };
        self.held = held_on(lost.clone(), trail, records);
        // A fence ends a deletion, a drain and a recovery whether or not anything can move.
        let is_recovering = trail.hops.iter().any(|hop| hop.reason() == Some(Reason::Recovering));
        let asked = trail.hops.first().and_then(|hop| hop.object.as_ref());
        if is_recovering || asked.is_none_or(|it| is_leaving(it) || it.kind() == Kind::Node) {
            return;
        }
        let demand = Demand::of(trail, records);
        if demand.is_particular() {
            let nodes = records.all::<NodeSpec>(Question::Nodes);
            let can_move = nodes.iter().any(|node| *node.name() != lost && demand.is_met_by(node));
            self.note(When::NowhereElse, !can_move);
        }
    }

    /// Looks for a node that an operator has taken out of service, and that could end the wait.
    fn find_node(&mut self, trail: &Trail, records: &mut Records) {
        let demand = Demand::of(trail, records);
        if !demand.has_places() && !self.holds(When::Unplaced) {
            return;
        }
        let nodes = records.all::<NodeSpec>(Question::Nodes);
        let is_stranded = demand.is_stranded(&nodes);
        self.note(When::Stranded, is_stranded);
        // A cordon holds back new allocations, and no calls.
        if let Some(node) = demand.withheld(&nodes).filter(|_| is_stranded || self.holds(When::Unplaced)) {
            self.found.push(if node.spec.fenced { When::Fenced } else { When::Cordoned });
            self.names.insert("node", node.reference());
        }
    }

    fn meet(&mut self, record: &Ref, object: Option<&Object>) {
        let global = |kind, name: &Name| Ref::new(kind, &Key::global(name.clone()));
        let mut met = vec![record.clone()];
        match object {
            Some(Object::Allocation(allocation)) => {
                let plugin = allocation.spec.plugin().map(|role| &role.name).or(allocation
                    .spec
                    .volumes
                    .first()
                    .map(|used| &used.plugin));
                met.push(global(Kind::Node, &allocation.spec.node));
                met.extend((!allocation.is_worker()).then(|| job_of(allocation)));
                met.extend(plugin.map(|plugin| global(Kind::Plugin, plugin)));
                self.is_batch = allocation.spec.r#type == JobType::Batch && !allocation.is_worker();
            }
            Some(Object::Attachment(it)) => met.extend([
                Ref::new(Kind::Volume, &it.volume_key()),
                global(Kind::Node, &it.spec.node),
                global(Kind::Plugin, &it.spec.plugin),
            ]),
            Some(Object::Volume(volume)) => {
                met.push(global(Kind::Plugin, &volume.spec.plugin));
                let turn = volume.status.transfer.as_ref();
                met.extend(turn.map(|turn| Ref::new(Kind::Transfer, &volume.key().sibling(&turn.name))));
            }
            Some(Object::Backup(backup)) => met.push(global(Kind::Repository, &backup.spec.repository)),
            Some(Object::Snapshot(snapshot)) => {
                met.extend(snapshot.plugin().map(|plugin| global(Kind::Plugin, plugin)))
            }
            _ => {}
        }
        self.names.extend(met.into_iter().map(|record| (record.kind.singular(), record)));
    }

    fn holds(&self, when: When) -> bool {
        let object = self.cause.object.as_ref();
        let allocation = object.and_then(AllocationSpec::find_in);
        match when {
            When::Always => true,
            When::Leaving => object.is_some_and(is_leaving),
            When::Undoing => object.is_some_and(can_abandon) && !self.holds(When::GivingUp),
            When::Creating => match object {
                Some(Object::Volume(it)) => it.spec.external_id.is_none() && it.status.external_id.is_none(),
                Some(Object::Snapshot(it)) => it.spec.external_id.is_none() && it.status.external_id.is_none(),
                _ => false,
            },
            When::GivingUp => {
                let has_failed =
                    |method| object.and_then(Object::attempts).is_some_and(|it| it.error_of(method).is_some());
                self.holds(When::Leaving) && (has_failed(Method::CreateVolume) || has_failed(Method::CreateSnapshot))
            }
            When::Validating => {
                object.and_then(Object::attempts).is_some_and(|it| it.last.is_of(Method::ValidateVolumeCapabilities))
            }
            When::Growing => self.cause.wait.as_ref().is_some_and(|wait| wait.r#type == ConditionType::Resized),
            When::Attaching => {
                matches!(object, Some(Object::Attachment(it)) if it.status.phase == AttachmentPhase::Attaching)
            }
            When::CanUndelete => object.and_then(VolumeSpec::find_in).is_some_and(|volume| {
                let is_whole = matches!(volume.disk_state(), DiskState::Present(_)) && !volume.metadata.is_abandoned();
                is_whole && volume.metadata.owner_references.is_empty() && !self.holds(When::Finalizers)
            }),
            When::Batch => self.is_batch,
            When::Succeeded => allocation.is_some_and(|it| it.status.phase == AllocationPhase::Succeeded),
            When::OutOfMemory => allocation.is_some_and(|it| it.status.tasks.iter().any(|task| task.oom_killed)),
            When::Finalizers => object.is_some_and(|it| !it.metadata().finalizers.iter().any(|name| name == FINALIZER)),
            When::CouldDetach => self.held.iter().any(Held::could_detach),
            When::Ended => matches!(object, Some(Object::Transfer(_) | Object::Backup(_))),
            When::Temporary => object.and_then(VolumeSpec::find_in).is_some_and(|it| it.scratch_owner().is_some()),
            When::HasFencePolicy => object.and_then(NodeSpec::find_in).is_some_and(|node| {
                node.status.power_off.is_some() || node.status.conditions.get(ConditionType::Fenceable).is_some()
            }),
            When::FencedByPolicy => object.and_then(NodeSpec::find_in).is_some_and(|node| node.is_fenced_by_policy()),
            When::HoldsVolumes => !self.held.is_empty(),
            When::Changed
            | When::ForTransfer
            | When::LosesVolume
            | When::Unplaced
            | When::Cordoned
            | When::Fenced
            | When::NowhereElse
            | When::ShuttingDown
            | When::Stranded => self.found.contains(&when),
        }
    }

    pub fn apply(&self, advice: &Advice, home: &Name) -> Option<Remedy> {
        if !self.holds(advice.when) || advice.unless.iter().any(|when| self.holds(*when)) {
            return None;
        }
        let command = match advice.command {
            Some(template) => Some(self.command(template, home)?),
            None => None,
        };
        Some(Remedy { text: advice.text.into(), command })
    }

    fn command(&self, template: &str, home: &Name) -> Option<String> {
        let lists_namespaced = template.strip_prefix("berth get ").and_then(|kinds| kinds.split([',', ' ']).next());
        let lists_namespaced = lists_namespaced.and_then(Kind::from_name).is_some_and(Kind::is_namespaced);
        let mut namespace = if lists_namespaced { self.cause.record.namespace.clone() } else { Name::default() };
        let command = fill(template, |word, is_bare| {
            let record = self.names.get(word)?;
            namespace = record.namespace.clone();
            Some(quoted(&if is_bare { record.name.to_string() } else { record.to_string() }))
        })?;
        Some(if namespace.is_empty() || namespace == *home {
            command
        } else {
            format!("{command} -n {}", quoted(&namespace))
        })
    }
}

/// Replaces each `{word}` and `{word-name}` with what `spell` returns. `spell` is given the word, and whether the
/// placeholder ended in `-name`.
pub fn fill(template: &str, mut spell: impl FnMut(&str, bool) -> Option<String>) -> Option<String> {
    let words = template.split(' ').map(|word| match word.strip_prefix('{').and_then(|word| word.strip_suffix('}')) {
        Some(word) => spell(word.trim_end_matches("-name"), word.ends_with("-name")),
        None => Some(word.to_owned()),
    });
    Some(words.collect::<Option<Vec<_>>>()?.join(" "))
}

fn job_of(allocation: &Allocation) -> Ref {
    Ref::new(Kind::Job, &allocation.key().sibling(&allocation.spec.job))
}

fn has_workers(object: &Object) -> bool {
    match object {
        Object::Transfer(_) | Object::Backup(_) | Object::Repository(_) => true,
        Object::Volume(volume) => volume.is_unrestored() && volume.scratch_owner().is_none(),
        _ => false,
    }
}

fn can_abandon(object: &Object) -> bool {
    match object {
        Object::Attachment(attachment) => is_leaving(object) && !attachment.spec.abandoned,
        Object::Volume(_) | Object::Snapshot(_) | Object::Backup(_) => {
            is_leaving(object) && !object.metadata().is_abandoned()
        }
        _ => false,
    }
}

fn allocation_behind(object: &Object, records: &mut Records) -> Option<Arc<Allocation>> {
    match object {
        Object::Allocation(allocation) => Some(allocation.clone()),
        Object::Attachment(it) => records.get(&it.key().sibling(&it.status.claims.first()?.allocation)),
        _ => None,
    }
}
