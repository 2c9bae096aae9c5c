//! How a job's volumes bear on where its allocations may run, and on when they may move.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::allocations::{JobAllocations, Vacancy};
use super::fit::VolumeNeed;
use super::room::NewDisk;
use super::templates;
use crate::api::{
    AccessMode, Allocation, AllocationPhase, Attachment, AttachmentPhase, CreateOn, Feature, JobType, Key, Kind, Limit,
    Name, Need, Node, Reason, Ref, Volume, VolumeTemplate, VolumeUse, Wait, plugin_of, reaches,
};
use crate::reconcile::cause::waiting_on;
use crate::reconcile::cut_off::check_cut_off;
use crate::reconcile::draft::Draft;
use crate::reconcile::volume::{check_open, claim_of, has_usable_disk, is_meant_for, source_topology};
use crate::reconcile::{Cost, Topic};
use crate::view::global;

impl<'a> JobAllocations<'a> {
    pub(super) fn volumes(&self, draft: &mut Draft<'a>, vacancy: &Vacancy) -> Result<Vec<VolumeNeed>, Wait> {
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
            *known = known.or(template);
            *read_only = *read_only && mount.read_only;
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
        let view = draft.view;
        let key = self.job.key().sibling(&name);
        draft.watch(Topic::Record(Ref::new(Kind::Volume, &key)));
        template.map(|template| templates::ensure(draft, self.job, &self.digests, template, &key, None)).transpose()?;
        let is_ephemeral =
            |volume: &Volume| volume.metadata.owner_references.iter().any(|owner| owner.kind == Kind::Allocation);
        let volume = view.volumes.get(&key).filter(|volume| template.is_none() || !is_ephemeral(volume));
        let (spec, topology) = match (volume, template.map(templates::spec_of)) {
            (Some(volume), _) => {
                check_open(volume)?;
                let awaits_first_use = volume.spec.create_on == Some(CreateOn::FirstUse) && volume.disk().is_none();
                if volume.is_deleting() || !has_usable_disk(view, volume) && !awaits_first_use {
                    return Err(waiting_on(draft, volume, Reason::VolumeNotReady, "is not ready"));
                }
                (volume.spec.clone(), volume.topology().to_vec())
            }
            (None, Some(spec)) if spec.create_on == Some(CreateOn::FirstUse) => (spec.clone().into(), spec.topology),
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
            .then(|| self.shared_on.get(&name).cloned().or_else(|| self.shared_node(draft, &key, None)));
        let new_disk = match volume {
            Some(volume) if is_made || volume.disk_state().may_exist() => None,
            _ => Some(NewDisk::of(view, &spec, volume.map(|it| it.status.refused_in.to_vec()).unwrap_or_default())),
        };
        let used = VolumeUse {
            name,
            plugin: spec.plugin.clone(),
            template: template.map(|template| template.name.clone()),
            ephemeral: volume.is_none() && template.is_some_and(|template| template.ephemeral),
            read_only: read_only || access.writers == Limit::None,
        };
        let returns_to = volume.map(|volume| volume.status.stopped_on.to_vec()).unwrap_or_default();
        Ok(VolumeNeed {
            used,
            topologies: [topology, beside_source],
            shared_on: shared_on.flatten(),
            new_disk,
            returns_to,
        })
    }

    /// The node of another allocation that uses `volume`, which can be shared only on a single node. Only allocations
    /// that are staying on their node count, and one with a claim is preferred. If `other_than` is given, that
    /// allocation is left out and a claim is required.
    fn shared_node(&self, draft: &Draft, volume: &Key, other_than: Option<&Allocation>) -> Option<Name> {
        let allocations = draft.view.allocations_using_volume(volume).iter().filter(|allocation| {
            let stays =
                draft.view.node(&allocation.spec.node).is_some_and(|node| node.is_ready() && !node.is_draining());
            stays && self.is_wanted(allocation) && other_than.is_none_or(|other| other.uid() != allocation.uid())
        });
        let has_claim = |allocation: &Allocation| claim_of(draft.view, allocation, &volume.name).is_some();
        allocations
            .filter(|allocation| other_than.is_none() || has_claim(allocation))
            .max_by_key(|allocation| has_claim(allocation))
            .map(|allocation| allocation.spec.node.clone())
    }

    /// Makes the template Volumes that a placed allocation lacks: ephemeral ones, and any that was deleted before its
    /// use.
    pub fn supply(&self, draft: &mut Draft, allocation: &Allocation) {
        for used in &allocation.spec.volumes {
            let Some(template) = used.template.as_ref().and_then(|name| self.job.spec.template(name)) else { continue };
            if allocation.status.phase == AllocationPhase::Pending && draft.has_room(Cost::of(template)) {
                // A name that is taken was refused when the allocation was placed.
                let _ = templates::ensure(
                    draft,
                    self.job,
                    &self.digests,
                    template,
                    &allocation.key().sibling(&used.name),
                    Some(allocation),
                );
            }
        }
    }

    /// Whether the allocation still waits for a volume that turns out, since its placement, to be unusable on its node.
    pub fn is_misplaced(&self, draft: &mut Draft, allocation: &Allocation) -> bool {
        let view = draft.view;
        let Some(node) =
            view.node(&allocation.spec.node).filter(|_| allocation.status.phase == AllocationPhase::Pending)
        else {
            return false;
        };
        allocation.spec.volumes.iter().any(|used| {
            if let Some(attachment) = claim_of(view, allocation, &used.name) {
                // The driver has corrected its id for the node, and the attach to the old id has not succeeded.
                let id = node.plugin(&used.plugin).filter(|instance| instance.healthy).map(|it| &it.storage.id);
                return attachment.status.phase == AttachmentPhase::Attaching
                    && id.is_some_and(|id| *id != attachment.spec.storage_node);
            }
            let Some(volume) = view.volumes.get(&allocation.key().sibling(&used.name)) else { return false };
            let beside_source =
                volume.awaited_source().map_or(&[][..], |_| source_topology(view, &volume.key(), &volume.spec));
            let is_reached = node.plugin(&used.plugin).is_some_and(|instance| {
                [volume.topology(), beside_source].iter().all(|places| reaches(&instance.storage.topology, places))
            });
            let shared_on = is_shared_on_one_node(volume.spec.access_mode).then(|| {
                // Another node may get the claim, or come back into service, without any change to this allocation, so
                // nothing else would wake the job.
                draft.watch(Topic::Capacity);
                draft.watch(Topic::Record(volume.reference()));
                self.shared_node(draft, &volume.key(), Some(allocation))
            });
            is_meant_for(volume, allocation)
                && (volume.spec.plugin != used.plugin
                    || !is_reached
                    || shared_on.flatten().is_some_and(|at| at != allocation.spec.node))
        })
    }
}

pub(super) fn is_shared_on_one_node(mode: AccessMode) -> bool {
    mode.access().nodes == Limit::One && mode.access().allocations == Limit::Many
}

/// Whether the allocation must leave its node together with the other allocations that use one of its volumes.
pub fn must_move_with_others(draft: &Draft, allocation: &Allocation) -> bool {
    allocation.spec.volumes.iter().any(|used| {
        let Some(volume) = draft.view.volumes.get(&allocation.key().sibling(&used.name)) else { return false };
        let could_serve = |node: &Arc<Node>| {
            let instance = node.plugin(&used.plugin);
            !node.is_draining() && instance.is_none_or(|it| reaches(&it.storage.topology, volume.topology()))
        };
        let strands_every_allocation =
            || used.template.is_none() && !volume.topology().is_empty() && !draft.view.nodes.iter().any(could_serve);
        is_shared_on_one_node(volume.spec.access_mode) || strands_every_allocation()
    })
}

/// The Attachments that the allocation must give up before it could run on another node.
pub fn exclusive_claims<'a>(draft: &Draft<'a>, allocation: &Allocation) -> Vec<&'a Attachment> {
    let is_exclusive = |used: &&VolumeUse| {
        let volume = draft.view.volumes.get(&allocation.key().sibling(&used.name));
        volume.is_none_or(|volume| volume.spec.access_mode.is_exclusive(used.read_only))
    };
    allocation
        .spec
        .volumes
        .iter()
        .filter(is_exclusive)
        .filter_map(|used| claim_of(draft.view, allocation, &used.name))
        .collect()
}

/// Succeeds if a replacement for an allocation on a lost node could get its volumes. Otherwise the allocation is left
/// as it is, and keeps running if the node returns.
pub fn can_be_given_up(draft: &mut Draft, allocation: &Allocation) -> Result<(), Wait> {
    for attachment in exclusive_claims(draft, allocation) {
        check_cut_off(draft, attachment)?;
    }
    Ok(())
}

/// The `VolumesKept` condition. A volume that is deleted while in use goes when its allocation next stops, and a
/// template then gives the replacement an empty disk.
pub fn check_kept(draft: &Draft, allocations: &JobAllocations) -> Result<(), Wait> {
    let job = allocations.job;
    if draft.view.volumes_being_deleted_in(&global(&job.metadata.namespace)).is_empty() {
        return Ok(());
    }
    for allocation in allocations.wanted() {
        for used in allocation.spec.volumes.iter().filter(|used| !used.ephemeral) {
            let Some(volume) = draft.view.volumes.get(&job.key().sibling(&used.name)) else { continue };
            if volume.is_deleting() {
                let then = if used.template.is_some() { "comes up on an empty disk" } else { "cannot start" };
                let message = format!(
                    "{} is being deleted, and goes when {} stops; the next copy then {then}",
                    volume.reference(),
                    allocation.reference()
                );
                return Err(Wait::new(Reason::VolumeBeingDeleted, message).on(volume.reference()));
            }
        }
    }
    Ok(())
}

/// The `StartsOffline` condition, so that nobody learns only in an outage that the field does nothing for this job.
pub fn check_starts_offline(draft: &Draft, allocations: &JobAllocations) -> Result<(), Wait> {
    let view = draft.view;
    for allocation in allocations.wanted().take_while(|_| allocations.job.spec.start_offline) {
        let need = Need { feature: Feature::StartOffline, action: "startOffline".into() };
        view.node(&allocation.spec.node).map_or(Ok(()), |node| need.check_agent(node))?;
        for volume in
            allocation.spec.volumes.iter().filter_map(|used| view.volumes.get(&allocation.key().sibling(&used.name)))
        {
            let mut attachments = view.attachments_of_volume(&volume.key()).iter();
            if attachments.any(|it| it.spec.node == allocation.spec.node && !it.is_local(&volume.status.topology)) {
                let message = format!(
                    "{} is not local to its node, so startOffline does nothing for its copy",
                    volume.reference()
                );
                return Err(Wait::new(Reason::VolumeNotLocal, message));
            }
        }
    }
    Ok(())
}
