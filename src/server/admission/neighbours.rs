//! Checks a write against other records. This only gives the user an early answer: two writes may race, so the
//! reconcilers check again.

use crate::api::{
    ABANDON_ANNOTATION, Access, FORCE_DRAIN_ANNOTATION, FieldError, Job, JobSpec, JobType, Key, Limit, Name, Node,
    NodeSpec, Object, Reclaim, Record, Ref, Snapshot, Spec, TEMPLATE_LABEL, Volume, VolumeMode, VolumeSpec,
    VolumeTemplate, limits, movable_volumes, plugin_of, validate_template_update, why_stranded,
};
use crate::view::{View, disk_key, snapshot_key};

/// Refuses what can never work, and returns warnings about what will wait.
pub fn check(view: &View, old: Option<&Object>, new: &Object) -> Result<Vec<String>, Vec<FieldError>> {
    let mut faults = Vec::new();
    let mut warnings = Vec::new();
    faults.extend(early_abandon(old, new));
    if !old.is_some_and(|old| old.has_spec_of(new)) {
        warnings.extend(crate::api::warnings(new).iter().map(|warning| format!("{}: {warning}", new.reference())));
    }
    match new {
        _ if old.is_some_and(|old| old.has_spec_of(new)) => {}
        Object::Volume(volume) => {
            let was_told = old.and_then(VolumeSpec::find_in).is_some_and(|old| old.spec.schedules_snapshots());
            warnings.extend(cost_of_schedule(view, &volume.reference(), &volume.spec).filter(|_| !was_told));
            let adoption = |volume: &Volume| Some(disk_key(&volume.spec.plugin, volume.spec.external_id.as_ref()?));
            if let Some(disk) = newly_adopted(old, volume, adoption) {
                faults.extend(owned_by_another(volume, view.volumes_with_disk(&disk), |spec| spec.reclaim));
            }
        }
        Object::Snapshot(snapshot) => {
            let adoption = |it: &Snapshot| Some(snapshot_key(it.spec.plugin.as_ref()?, it.spec.external_id.as_ref()?));
            if let Some(id) = newly_adopted(old, snapshot, adoption) {
                faults.extend(owned_by_another(snapshot, view.snapshots_with_id(&id), |spec| spec.reclaim));
            }
        }
        Object::Node(node) => {
            if let Some(old) = old.and_then(NodeSpec::find_in) {
                faults.extend(stranded_by_drain(view, old, node));
            }
        }
        Object::Job(job) => {
            templates(view, old.and_then(JobSpec::find_in).map(|old| &old.spec), job, &mut faults);
            warnings.extend(job.spec.volume_templates.iter().filter_map(|template| overruled(view, job, template)));
            warnings.extend(
                job.spec.volume_templates.iter().find_map(|it| cost_of_schedule(view, &job.reference(), &it.spec)),
            );
            mounts(view, job, &mut faults, &mut warnings);
        }
        _ => {}
    }
    if faults.is_empty() { Ok(warnings) } else { Err(faults) }
}

/// Refuses the abandon annotation on a record that is not being deleted. Set ahead of time, it would make a later,
/// ordinary deletion leave the disk behind.
fn early_abandon(old: Option<&Object>, new: &Object) -> Option<FieldError> {
    let has_storage = matches!(new, Object::Volume(_) | Object::Snapshot(_) | Object::Backup(_));
    let is_newly_set = new.metadata().is_abandoned() && !old.is_some_and(|old| old.metadata().is_abandoned());
    if !has_storage || !is_newly_set || new.metadata().is_deleting() {
        return None;
    }
    let message = format!("{} is not being deleted, so there is nothing to give up on", new.reference());
    Some(FieldError::new(format_args!("metadata.annotations.{ABANDON_ANNOTATION}"), message))
}

fn cost_of_schedule(view: &View, record: &Ref, spec: &VolumeSpec) -> Option<String> {
    let cost = view.snapshot_cost(&spec.plugin).filter(|_| spec.schedules_snapshots())?;
    Some(format!("{record} has snapshots taken on a schedule, and plugin {} says: {cost}", spec.plugin))
}

/// The volumes that would have nowhere to go, if this write begins a drain and does not force it.
pub fn stranded_by_drain(view: &View, old: &Node, new: &Node) -> Vec<FieldError> {
    let is_forced = new.metadata.annotations.get(FORCE_DRAIN_ANNOTATION).is_some_and(|value| value == "true");
    // A fenced node is exempt, because the fence has stopped its jobs already.
    if old.is_draining() || !new.is_draining() || is_forced || new.spec.fenced {
        return Vec::new();
    }
    let path = if new.spec.drain { "spec.drain" } else { "metadata.deletionTimestamp" };
    let others: Vec<&Node> = view.nodes.iter().map(AsRef::as_ref).filter(|node| node.name() != new.name()).collect();
    let mut faults = Vec::new();
    for allocation in view.allocations_on_node(&new.key()) {
        if faults.len() == limits::FIELD_ERRORS {
            break;
        }
        let Some(job) = view.jobs.get(&allocation.key().sibling(&allocation.spec.job)) else { continue };
        let volumes: Vec<&Volume> =
            movable_volumes(allocation).filter_map(|key| view.volumes.get(&key)).map(AsRef::as_ref).collect();
        if volumes.is_empty() {
            continue;
        }
        if let Some(why) = why_stranded(job, volumes.into_iter(), others.clone()) {
            let message = format!(
                "a volume has nowhere else to go: {why}; to stop the job regardless, run `berth drain {} --force` or \
                 set the annotation {FORCE_DRAIN_ANNOTATION} to \"true\"",
                new.name()
            );
            faults.push(FieldError::new(path, message));
        }
    }
    faults
}

fn newly_adopted<S: Spec>(
    old: Option<&Object>,
    new: &Record<S>,
    id: impl Fn(&Record<S>) -> Option<Key>,
) -> Option<Key> {
    id(new).filter(|new| old.and_then(S::find_in).and_then(|old| id(old)).as_ref() != Some(new))
}

/// Refuses to adopt a disk or snapshot that another record owns. An owner that is being deleted with `reclaim: Retain`
/// does not count, because it will release it and the new record can wait for that.
fn owned_by_another<S: Spec>(
    record: &Record<S>,
    owners: &[std::sync::Arc<Record<S>>],
    reclaim: fn(&S::Held) -> Reclaim,
) -> Option<FieldError> {
    let lets_go = |owner: &Record<S>| owner.is_deleting() && reclaim(&owner.spec) == Reclaim::Retain;
    let owner = owners.iter().find(|owner| owner.uid() != record.uid() && !lets_go(owner))?;
    let name = owner.reference();
    let namespace = &owner.metadata.namespace;
    let state =
        if owner.is_deleting() { "is about to delete it; first set its reclaim to Retain" } else { "already holds it" };
    Some(FieldError::new("spec.externalId", format_args!("{name} in the namespace {namespace} {state}")))
}

/// Warns if an existing Volume differs from the template. A template uses the Volume that has its name unchanged,
/// whatever the template says.
fn overruled(view: &View, job: &Job, template: &VolumeTemplate) -> Option<String> {
    let marked = view
        .volumes_of_job(&job.key())
        .iter()
        .find(|it| it.metadata.labels.get(TEMPLATE_LABEL) == Some(&template.name));
    let first = || view.volumes.get(&job.key().sibling(&format!("{}-{}-0", job.name(), template.name).into()));
    let volume = marked.or_else(first).filter(|volume| volume.disk().is_some() && !volume.is_deleting())?;
    let own = &volume.spec;
    let wanted = &template.spec;
    let what = match () {
        () if !volume.metadata.owner_references.is_empty() => return None,
        () if template.ephemeral => "its data, though the template is ephemeral",
        () if own.plugin != wanted.plugin => "its own plugin",
        () if own.mode != wanted.mode => "its own mode",
        () if own.access_mode != wanted.access_mode => "its own accessMode",
        () => return None,
    };
    Some(format!("{} exists and keeps {what}; delete it, or rename the template", volume.reference()))
}

fn templates(view: &View, old: Option<&JobSpec>, job: &Job, faults: &mut Vec<FieldError>) {
    for (index, template) in job.spec.volume_templates.iter().enumerate() {
        match old.and_then(|old| old.template(&template.name)) {
            Some(before) if before == template => {}
            Some(before) => {
                let volumes = view.volumes_of_job(&job.key()).iter();
                let mut made =
                    volumes.filter(|volume| volume.metadata.labels.get(TEMPLATE_LABEL) == Some(&template.name));
                let refusal = made.find_map(|made| validate_template_update(index, before, template, made).err());
                faults.extend(refusal.unwrap_or_default());
            }
            None => faults.extend(job_with_same_volume_names(view, job, &template.name).map(|other| {
                let message = format!("job/{other} already names its volumes {}-{}-…", job.name(), template.name);
                FieldError::new(format_args!("spec.volumeTemplates[{index}].name"), message)
            })),
        }
    }
}

/// Another job whose template gives its volumes the same names. For example, the job `a` with the template `b-c` gives
/// the same names as the job `a-b` with the template `c`.
fn job_with_same_volume_names(view: &View, job: &Job, template: &Name) -> Option<Name> {
    let prefix = format!("{}-{template}", job.name());
    prefix.match_indices('-').find_map(|(at, _)| {
        let other = view.jobs.get(&job.key().sibling(&prefix[..at].into()))?;
        (other.name() != job.name() && other.spec.template(&prefix[at + 1..]).is_some()).then(|| other.name().clone())
    })
}

fn mounts(view: &View, job: &Job, faults: &mut Vec<FieldError>, warnings: &mut Vec<String>) {
    let own_plugin = plugin_of(&job.spec.tasks).map(|plugin| &plugin.name);
    for (index, task) in job.spec.tasks.iter().enumerate() {
        for (nth, mount) in task.mounts.iter().enumerate() {
            let Some(volume) = mount.volume.as_ref().and_then(|name| view.volumes.get(&job.key().sibling(name))) else {
                continue;
            };
            let at = format!("spec.tasks[{index}].mounts[{nth}]");
            let name = volume.reference();
            if own_plugin == Some(&volume.spec.plugin) {
                let message = format_args!("{name} is of the plugin that this job runs, so neither could start first");
                faults.push(FieldError::new(format_args!("{at}.volume"), message));
            }
            if mount.sub_path.is_some() && volume.spec.mode == VolumeMode::Block {
                faults.push(FieldError::new(format_args!("{at}.subPath"), format_args!("{name} is a Block volume")));
            }
            let mode = volume.spec.access_mode;
            if !can_share(&job.spec, mode.access(), mount.read_only) {
                let warning =
                    format!("{name} is {mode}, so the other copies will wait; `volumeTemplates` gives each its own");
                warnings.extend((!warnings.contains(&warning)).then_some(warning));
            }
        }
    }
    faults.truncate(limits::FIELD_ERRORS);
}

fn can_share(job: &JobSpec, access: Access, read_only: bool) -> bool {
    let (allocations, nodes) = if job.r#type == JobType::System { (2, 2) } else { (job.count as usize, 1) };
    let writers = if read_only || access.writers == Limit::None { 0 } else { allocations };
    access.nodes.admits(nodes) && access.allocations.admits(allocations) && access.writers.admits(writers)
}
