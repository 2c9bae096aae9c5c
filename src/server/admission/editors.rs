//! What an editor may put in a record.
//!
//! **Guarantee.** An editor's tasks are containers without privileges, and its records name nothing outside their
//! namespace. The lists say what is allowed, so a new field is refused until it has been added to one.

use std::sync::LazyLock;

use serde_json::json;

use super::allowed::{Allowed, Fields};
use super::apply::APPLIED_FIELDS;
use crate::api::{GROUP, Key, Metadata, Name, Object, Role, Task, TokenSpec, VolumeTemplate};
use crate::reconcile;
use crate::server::error::{ApiError, Result};
use crate::view::View;

static TASK: LazyLock<Allowed> = LazyLock::new(|| {
    Allowed::of(
        "name init image pullPolicy pullSecret command args env secretEnv user resources.cpu resources.memory \
    stopTimeout stopSignal ports.name ports.port ports.hostPort ports.protocol readiness liveness quiesce \
    files.path files.text files.secret files.key files.mode \
    mounts.volume mounts.template mounts.path mounts.subPath mounts.readOnly network=Bridge tmpfs shmSize \
    envFrom.secret envFrom.prefix workingDir preStop dropCapabilities readOnlyRoot ports.hostIP=127.0.0.1",
    )
});
static JOB: LazyLock<Allowed> = LazyLock::new(|| {
    Allowed::of(
        "type count nodeSelector spread.by spread.required schedule.cron schedule.timeZone retries \
    deadline update.maxUnavailable update.minReady startOffline restartedAt runRequestedAt \
    volumeTemplates.name volumeTemplates.ephemeral",
    )
    .with("tasks", &TASK)
    .with("volumeTemplates.spec", &VOLUME)
});
/// `fsType` and `mountFlags` reach the host's `mount`, and with a raw device a task could write any file system for it.
static VOLUME: LazyLock<Allowed> = LazyLock::new(|| {
    Allowed::of(
        "plugin capacity accessMode mode=Filesystem reclaim createOn topology owner \
    source.snapshot source.volume source.backup snapshots.cron snapshots.timeZone snapshots.keep \
    backups.repository backups.cron backups.timeZone backups.keep backups.verify backups.method",
    )
});
static SNAPSHOT: LazyLock<Allowed> = LazyLock::new(|| Allowed::of("volume reclaim"));
static BACKUP: LazyLock<Allowed> = LazyLock::new(|| Allowed::of("volume repository reclaim method"));
static TRANSFER: LazyLock<Allowed> =
    LazyLock::new(|| Allowed::of("volume from.backup from.snapshot to.node to.plugin to.capacity"));
static SECRET: LazyLock<Allowed> = LazyLock::new(|| Allowed::of("data"));

pub fn check_write(view: &View, old: Option<&Object>, new: &Object) -> Result<()> {
    check_use(view, new)?;
    let is_spec_new = !old.is_some_and(|old| old.has_spec_of(new));
    if let Some(old) = old.filter(|_| is_spec_new) {
        check_use(view, old)?;
    }
    let known = old.map(plugins).unwrap_or_default();
    if let Some(plugin) = plugins(new).into_iter().find(|it| !known.contains(it) && mixes_namespaces(view, it)) {
        let what = format!(
            "may not use plugin/{plugin} until its default subDir has ${{pv.metadata.name}}, or a folder \
             ${{pvc.metadata.namespace}}, since namespaces could share a folder"
        );
        return Err(refusal(new, &what));
    }
    // An admin may have set more, as when adopting a disk for the namespace. That stays, and keeps its meaning.
    let settings = |object: &Object| match object {
        // `check_use` has found nothing unlisted in a Job.
        Object::Job(_) => marks(object),
        _ => unlisted_in_spec(object).into_iter().chain(marks(object)).collect(),
    };
    let (before, after) = (old.map(settings).unwrap_or_default(), settings(new));
    let changed = before.keys().chain(after.keys()).find(|path| before.get(*path) != after.get(*path));
    let is_repointed = match (old, new) {
        (Some(Object::Volume(old)), Object::Volume(volume)) => {
            old.spec.plugin != volume.spec.plugin && !unlisted_in_spec(new).is_empty()
        }
        // A move to another plugin drops the volume's settings.
        (_, Object::Transfer(transfer)) if transfer.is_move() => {
            let volume = view.volumes.get(&transfer.key().sibling(&transfer.spec.volume));
            volume.is_some_and(|volume| {
                transfer.spec.to.plugin.as_ref().is_some_and(|plugin| *plugin != volume.spec.plugin)
                    && !unlisted_in_spec(&Object::Volume(volume.clone())).is_empty()
            })
        }
        _ => false,
    };
    let changed =
        changed.map(String::as_str).or(is_repointed.then_some("spec.plugin on a volume with an admin's settings"));
    changed.map_or(Ok(()), |path| Err(refusal(new, &format!("may not set or change {path}"))))
}

/// The plugins that the record asks for disks.
fn plugins(object: &Object) -> Vec<&Name> {
    match object {
        Object::Volume(volume) => vec![&volume.spec.plugin],
        Object::Job(job) => job.spec.volume_templates.iter().map(|template| &template.spec.plugin).collect(),
        Object::Transfer(transfer) => transfer.spec.to.plugin.iter().collect(),
        _ => Vec::new(),
    }
}

fn mixes_namespaces(view: &View, plugin: &Name) -> bool {
    let plugin = view.plugins.get(&Key::global(plugin.clone()));
    plugin.is_some_and(|plugin| reconcile::mixes_namespaces(&plugin.spec.volume_defaults.parameters))
}

/// Warns an admin who keeps a Secret of the cluster where an editor's task may have it already, or wait for it.
pub fn exposure(view: &View, object: &Object) -> Option<String> {
    let secret = match object {
        Object::Repository(repository) => Some(repository.secret()),
        Object::FencePolicy(policy) => policy.spec.power.as_ref()?.secret(),
        _ => None,
    }?;
    let is_editor = |spec: &TokenSpec| spec.role == Role::Editor && spec.namespace.as_ref() == Some(&secret.namespace);
    let editor = view.tokens.iter().find(|token| is_editor(&token.spec))?;
    Some(format!(
        "{}: the tasks of {} may get the Secret {secret}; keep it in a namespace without editors",
        object.reference(),
        editor.reference()
    ))
}

/// Succeeds if an editor may touch the record at all.
pub fn check_use(view: &View, object: &Object) -> Result<()> {
    let key = object.metadata().key();
    let (tasks, unlisted) = match object {
        Object::Job(job) => (&job.spec.tasks[..], unlisted_in_spec(object)),
        Object::Allocation(allocation) => (&allocation.spec.tasks[..], unlisted_in_tasks(&allocation.spec.tasks)),
        _ => (&[][..], Fields::new()),
    };
    if let Some(process) = tasks.iter().find(|task| task.image.is_none()) {
        return Err(refusal(object, &format!("runs only containers, and the task {} has no `image`", process.name)));
    }
    if let Some(path) = unlisted.keys().next() {
        return Err(refusal(object, &format!("may not write or use what has this {path}")));
    }
    let own = matches!(object, Object::Secret(_)).then(|| key.clone());
    let mut secrets = tasks.iter().flat_map(Task::secrets).map(|name| key.resolve(name)).chain(own);
    match secrets.find(|secret| is_used_outside(view, secret)) {
        Some(secret) => Err(refusal(
            object,
            &format!("may not use secret/{}, which serves more than this namespace's containers", secret.name),
        )),
        None => Ok(()),
    }
}

fn refusal(object: &Object, what: &str) -> ApiError {
    ApiError::forbidden_on(object.reference(), format_args!("an editor {what}; that needs an admin token"))
}

/// Whether a driver, a fence agent, restic or a task on the host is given the Secret. Its keys can steer those.
fn is_used_outside(view: &View, secret: &Key) -> bool {
    let is_wanted_outside = |owner: Key, tasks: &[Task], templates: &[VolumeTemplate]| {
        let is_it = |name: &Name| owner.resolve(name) == *secret;
        let is_confined = || tasks.iter().all(|task| task.image.is_some()) && unlisted_in_tasks(tasks).is_empty();
        templates.iter().flat_map(|it| [&it.spec.secret, &it.spec.node_secret]).flatten().any(is_it)
            || (tasks.iter().flat_map(Task::secrets).any(is_it) && !is_confined())
    };
    let is_a_default = view
        .plugins
        .iter()
        .flat_map(|plugin| plugin.spec.default_secrets())
        .any(|name| secret.resolve(name) == *secret);
    is_a_default
        || view
            .jobs_naming_secret(secret)
            .iter()
            .any(|it| is_wanted_outside(it.key(), &it.spec.tasks, &it.spec.volume_templates))
        || view
            .versions_naming_secret(secret)
            .iter()
            .any(|it| is_wanted_outside(it.key(), &it.spec.tasks, &it.spec.volume_templates))
        || view.allocations_using_secret(secret).iter().any(|it| is_wanted_outside(it.key(), &it.spec.tasks, &[]))
        || !view.volumes_using_secret(secret).is_empty()
        || !view.volumes_using_node_secret(secret).is_empty()
        || !view.snapshots_using_secret(secret).is_empty()
        || !view.repositories_using_secret(secret).is_empty()
        || !view.fence_policies_using_secret(secret).is_empty()
}

/// The metadata that only an admin or Berth may set.
fn marks(object: &Object) -> Fields {
    let mut fields = Fields::new();
    let Metadata { labels, annotations, owner_references, .. } = object.metadata();
    let is_berths =
        |name: &str| name.strip_prefix(GROUP).is_some_and(|rest| rest.starts_with('/')) && name != APPLIED_FIELDS;
    let labels = labels.iter().map(|(name, value)| ("labels", name.as_str(), value.as_str()));
    let annotations = annotations.iter().map(|(name, value)| ("annotations", name.as_str(), value.as_str()));
    let marks = labels.chain(annotations).filter(|(_, name, _)| is_berths(name));
    fields.extend(marks.map(|(field, name, value)| (format!("metadata.{field}.{name}"), json!(value))));
    fields.extend(owner_references.first().map(|_| ("metadata.ownerReferences".into(), json!(owner_references))));
    fields
}

fn unlisted_in_spec(object: &Object) -> Fields {
    let (spec, allowed) = match object {
        Object::Job(job) => (json!(job.spec), &*JOB),
        Object::Volume(volume) => (json!(volume.spec), &*VOLUME),
        Object::Snapshot(snapshot) => (json!(snapshot.spec), &*SNAPSHOT),
        Object::Backup(backup) => (json!(backup.spec), &*BACKUP),
        Object::Transfer(transfer) => (json!(transfer.spec), &*TRANSFER),
        Object::Secret(secret) => (json!(secret.spec), &*SECRET),
        other => (json!(other)["spec"].take(), &Allowed::default()),
    };
    allowed.unlisted(&spec, "spec")
}

fn unlisted_in_tasks(tasks: &[Task]) -> Fields {
    TASK.unlisted(&json!(tasks), "spec.tasks")
}
