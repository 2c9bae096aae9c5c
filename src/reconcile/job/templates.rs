//! The Volumes that a job's `volumeTemplates` stand for.

use std::collections::BTreeMap;

use crate::api::{
    Allocation, ConditionType, CreateOn, DiskState, JOB_LABEL, Job, Key, Kind, MAY_REMAIN, Method, Name, Object,
    OwnerReference, Reason, Reclaim, Ref, TEMPLATE_DIGEST_ANNOTATION, TEMPLATE_LABEL, Volume, VolumeSpec,
    VolumeTemplate, Wait, check_lowered_capacity, fitted, short_digest,
};
use crate::reconcile::draft::Draft;
use crate::reconcile::{Topic, call_wait};

/// `suffix` is the allocation's index, or its node in a System job.
pub fn volume_key(job: &Job, template: &Name, suffix: &str) -> Key {
    let name = format!("{}-{template}-{suffix}", job.name());
    job.key().sibling(&if name.len() <= 240 { name.into() } else { fitted(&name, &short_digest(&name, 8)) })
}

pub fn spec_of(template: &VolumeTemplate) -> VolumeSpec {
    let mut spec = template.spec.clone();
    spec.create_on.get_or_insert(CreateOn::FirstUse);
    if template.ephemeral {
        spec.reclaim = Reclaim::Delete;
        spec.create_on = Some(CreateOn::FirstUse);
    }
    spec
}

/// Makes the Volume, or marks one that already has its name as this template's. An ephemeral one needs its `owner`.
pub fn ensure(
    draft: &mut Draft,
    job: &Job,
    digests: &Digests,
    template: &VolumeTemplate,
    key: &Key,
    owner: Option<&Allocation>,
) -> Result<(), Wait> {
    let mut volume = match draft.view.volumes.get(key) {
        Some(volume) if is_marked(volume, job, template) => return Ok(()),
        Some(volume) => {
            if let Some(rival) = job_with_template_for(draft, volume) {
                let message = format!(
                    "{} belongs to a template of {}; rename this job or its template",
                    volume.reference(),
                    rival
                );
                draft.watch(Topic::Record(volume.reference()));
                return Err(Wait::new(Reason::VolumeNameTaken, message).on(rival));
            }
            // A restored Volume would otherwise go without backups, and nothing would say so.
            let mut taken = Volume::clone(volume);
            if taken.spec.backups.is_none() && template.spec.backups.is_some() {
                taken.spec.backups = template.spec.backups.clone();
                taken.metadata.generation += 1;
            }
            taken
        }
        None if template.ephemeral && owner.is_none() => return Ok(()),
        None => {
            let mut volume = draft.make(key, spec_of(template));
            let owner = owner.filter(|_| template.ephemeral);
            volume
                .metadata
                .owner_references
                .extend(owner.map(|owner| OwnerReference::new(Kind::Allocation, &owner.metadata)));
            volume
        }
    };
    let labels = [(JOB_LABEL, job.name()), (TEMPLATE_LABEL, &template.name)];
    volume.metadata.labels.extend(labels.map(|(label, value)| (Name::new_static(label), value.clone())));
    volume.metadata.annotations.insert(TEMPLATE_DIGEST_ANNOTATION.into(), digests.of(template).clone());
    draft.write(volume);
    Ok(())
}

/// Gives a Volume that this step makes, and has placed an allocation for, the status of one whose creation waits for its
/// turn. In a burst most do wait, and each would otherwise be written once more only to say so.
pub fn expect_creation(draft: &mut Draft, key: &Key) {
    let Some(Object::Volume(made)) = draft.latest(&Ref::new(Kind::Volume, key)) else { return };
    if made.metadata.resource_version != 0 || made.spec.source.is_some() {
        return;
    }
    let mut volume = Volume::clone(&made);
    let wait = call_wait::in_progress(&volume.status.call, Method::CreateVolume);
    volume.status.conditions.set(ConditionType::Ready, Err(wait), draft.now);
    volume.status.observed_generation = volume.metadata.generation;
    draft.write(volume);
}

/// The fields of a template that are applied to its Volumes one by one.
#[derive(Clone, Copy, PartialEq)]
enum Field {
    Reclaim,
    Secret,
    Owner,
    MountFlags,
    Snapshots,
    Source,
    Capacity,
    Plugin,
    AccessMode,
    Mode,
    FsType,
    Parameters,
    Context,
    Topology,
    CreateOn,
    NodeSecret,
    MutableParameters,
    Backups,
}

impl Field {
    /// The annotation's format: a digest of the whole template and then one of each of these, joined by commas. Stored
    /// Volumes have this order, so a new field goes at the end.
    const STORED_ORDER: [Self; 18] = [
        Self::Reclaim,
        Self::Secret,
        Self::Owner,
        Self::MountFlags,
        Self::Snapshots,
        Self::Source,
        Self::Capacity,
        Self::Plugin,
        Self::AccessMode,
        Self::Mode,
        Self::FsType,
        Self::Parameters,
        Self::Context,
        Self::Topology,
        Self::CreateOn,
        Self::NodeSecret,
        Self::MutableParameters,
        Self::Backups,
    ];

    fn digest(self, job: &Job, spec: &VolumeSpec) -> Name {
        match self {
            Self::Reclaim => short_digest(&spec.reclaim, 6),
            Self::Secret => short_digest(&spec.secret, 6),
            Self::Owner => short_digest(&spec.owner, 6),
            Self::MountFlags => short_digest(&(job.key(), &spec.mount_flags), 6),
            Self::Snapshots => short_digest(&spec.snapshots, 6),
            Self::Source => short_digest(&spec.source, 6),
            Self::Capacity => short_digest(&spec.capacity, 6),
            Self::Plugin => short_digest(&spec.plugin, 6),
            Self::AccessMode => short_digest(&spec.access_mode, 6),
            Self::Mode => short_digest(&spec.mode, 6),
            Self::FsType => short_digest(&spec.fs_type, 6),
            Self::Parameters => short_digest(&spec.parameters, 6),
            Self::Context => short_digest(&spec.context, 6),
            Self::Topology => short_digest(&spec.topology, 6),
            Self::CreateOn => short_digest(&spec.create_on, 6),
            // These are empty while they are not set, so that Volumes made by release 1 are not rewritten.
            Self::NodeSecret => spec.node_secret.as_ref().map(|secret| short_digest(secret, 6)).unwrap_or_default(),
            Self::MutableParameters if spec.mutable_parameters.is_empty() => Name::default(),
            Self::MutableParameters => short_digest(&spec.mutable_parameters, 6),
            Self::Backups => spec.backups.as_ref().map(|backups| short_digest(backups, 6)).unwrap_or_default(),
        }
    }

    /// The digest of this field in an annotation.
    fn digest_in(self, annotation: &str) -> Option<&str> {
        let mut digests = Self::STORED_ORDER.into_iter().zip(annotation.split(',').skip(1));
        digests.find(|(field, _)| *field == self).map(|(_, digest)| digest)
    }
}

/// The annotation of each of a job's templates. One takes many hashes, and a step may need it for hundreds of Volumes.
pub struct Digests(BTreeMap<Name, String>);

impl Digests {
    pub fn new(job: &Job) -> Self {
        Self(job.spec.volume_templates.iter().map(|it| (it.name.clone(), template_digest(job, it))).collect())
    }

    fn of(&self, template: &VolumeTemplate) -> &String {
        static NONE: String = String::new();
        self.0.get(&template.name).unwrap_or(&NONE)
    }
}

/// The annotation in which a Volume records its template's fields as they were last applied to it.
fn template_digest(job: &Job, template: &VolumeTemplate) -> String {
    let mut digests = vec![short_digest(&(job.key(), &template.spec), 10)];
    digests.extend(Field::STORED_ORDER.map(|field| field.digest(job, &template.spec)));
    digests.join(",").trim_end_matches(',').to_owned()
}

fn is_marked(volume: &Volume, job: &Job, template: &VolumeTemplate) -> bool {
    let labels = &volume.metadata.labels;
    labels.get(JOB_LABEL) == Some(job.name()) && labels.get(TEMPLATE_LABEL) == Some(&template.name)
}

fn job_with_template_for(draft: &Draft, volume: &Volume) -> Option<Ref> {
    let labels = &volume.metadata.labels;
    let job = draft.view.jobs.get(&volume.key().sibling(labels.get(JOB_LABEL)?))?;
    job.spec.template(labels.get(TEMPLATE_LABEL)?).map(|_| job.reference())
}

/// Applies a change of a template to its Volumes, including those that a scale-down has left behind.
pub fn propagate(draft: &mut Draft, job: &Job, digests: &Digests) {
    let volumes = draft.view.volumes_of_job(&job.key());
    draft.count_reads(volumes.len());
    for template in &job.spec.volume_templates {
        let digest = digests.of(template);
        for stored in volumes.iter().filter(|volume| is_marked(volume, job, template) && !volume.is_deleting()) {
            let Some(mut volume) = updated(job, stored, template, digest) else { continue };
            let is_unanswered = matches!(stored.disk_state(), DiskState::Creating(_)) && !stored.can_give_up_creation();
            if is_unanswered && volume.spec.asks_for_another_disk_than(&stored.spec) {
                // The change applies if the creation fails, and not if it succeeds.
                draft.watch(Topic::Record(stored.reference()));
                continue;
            }
            let warning = volume.follow_edit(&stored.spec);
            if !draft.try_write(volume) {
                return;
            }
            if let Some(warning) = warning {
                draft.warn(stored, MAY_REMAIN, warning);
            }
        }
    }
}

fn updated(job: &Job, stored: &Volume, template: &VolumeTemplate, digest: &String) -> Option<Volume> {
    let is_stale = stored.metadata.annotations.get(TEMPLATE_DIGEST_ANNOTATION) != Some(digest);
    if !is_stale && stored.spec.capacity >= template.spec.capacity {
        return None;
    }
    let mut volume = stored.clone();
    let mut wanted = spec_of(template);
    // Turning a template ephemeral, or back, must not change what becomes of a disk that exists.
    if template.ephemeral || !stored.metadata.owner_references.is_empty() {
        wanted.reclaim = stored.spec.reclaim;
    }
    // Every field is named, so that the compiler asks whether a new one is carried over. A template has no `externalId`.
    let VolumeSpec {
        reclaim,
        secret,
        owner,
        mount_flags,
        snapshots,
        source,
        capacity,
        plugin,
        access_mode,
        mode,
        fs_type,
        parameters,
        context,
        topology,
        create_on,
        node_secret,
        mutable_parameters,
        backups,
        external_id: _,
    } = wanted;
    let spec = &mut volume.spec;
    // Copy only the fields that the template has changed. Raising its capacity, for example, must not undo a Volume's
    // own `reclaim: Retain`.
    let copied = stored.metadata.annotations.get(TEMPLATE_DIGEST_ANNOTATION).map_or("", String::as_str);
    let has_changed = |field: Field| field.digest_in(copied).is_some_and(|was| Some(was) != field.digest_in(digest));
    copy_if(has_changed(Field::Reclaim), &mut spec.reclaim, reclaim);
    copy_if(has_changed(Field::Secret), &mut spec.secret, secret);
    copy_if(has_changed(Field::Owner), &mut spec.owner, owner);
    copy_if(has_changed(Field::MountFlags), &mut spec.mount_flags, mount_flags);
    copy_if(has_changed(Field::Snapshots), &mut spec.snapshots, snapshots);
    let later_has_changed =
        |field: Field| field.digest_in(copied).unwrap_or("") != field.digest_in(digest).unwrap_or("");
    copy_if(later_has_changed(Field::NodeSecret), &mut spec.node_secret, node_secret);
    copy_if(later_has_changed(Field::MutableParameters), &mut spec.mutable_parameters, mutable_parameters);
    copy_if(later_has_changed(Field::Backups), &mut spec.backups, backups);
    if stored.disk().is_none() {
        // A user who gave the Volume a source of its own is restoring data, so the template must not replace that
        // source.
        let own_source = spec.source.as_ref().map(|source| short_digest(source, 6));
        let has_own_source = own_source.is_some_and(|own| Field::Source.digest_in(copied) != Some(own.as_str()));
        copy_if(has_changed(Field::Source) && !has_own_source, &mut spec.source, source);
        copy_if(has_changed(Field::Capacity) && !has_own_source, &mut spec.capacity, capacity);
        copy_if(has_changed(Field::Plugin), &mut spec.plugin, plugin);
        copy_if(has_changed(Field::AccessMode), &mut spec.access_mode, access_mode);
        copy_if(has_changed(Field::Mode), &mut spec.mode, mode);
        copy_if(has_changed(Field::FsType), &mut spec.fs_type, fs_type);
        copy_if(has_changed(Field::Parameters), &mut spec.parameters, parameters);
        copy_if(has_changed(Field::Context), &mut spec.context, context);
        copy_if(has_changed(Field::Topology), &mut spec.topology, topology);
        copy_if(has_changed(Field::CreateOn), &mut spec.create_on, create_on);
    }
    // A growth that came from the template is taken back with it.
    let has_templates_capacity = Field::Capacity.digest_in(copied) == Some(&Field::Capacity.digest(job, &stored.spec));
    copy_if(has_templates_capacity && check_lowered_capacity(stored, capacity).is_ok(), &mut spec.capacity, capacity);
    spec.capacity = spec.capacity.max(capacity);
    volume.metadata.generation += u64::from(volume.spec != stored.spec);
    volume.metadata.annotations.insert(TEMPLATE_DIGEST_ANNOTATION.into(), digest.clone());
    Some(volume)
}

fn copy_if<T>(has_changed: bool, field: &mut T, value: T) {
    if has_changed {
        *field = value;
    }
}
