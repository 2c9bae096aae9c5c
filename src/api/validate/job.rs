//! A Job's rules, and those that span its tasks.

use std::collections::BTreeSet;

use super::{Faults, at_most, names, schedule, storage, task, within};
use crate::api::{JobSpec, JobType, Schedule, VolumeTemplate, limits, plugin_of};

pub(super) fn spec(faults: &mut Faults, job: &JobSpec) {
    faults.check("spec.count", within(job.count, 0, limits::COUNT));
    names::labels(faults, "spec.nodeSelector", &job.node_selector);
    faults.check("spec.spread.by", names::qualified(&job.spread.by));
    faults.check("spec.update.maxUnavailable", within(job.update.max_unavailable, 1, limits::COUNT));
    batch_fields(faults, job);
    faults.unless(
        !job.start_offline || job.r#type != JobType::Batch,
        "spec.startOffline",
        "is not for jobs with `type: Batch`",
    );
    templates(faults, job);
    tasks(faults, job);
    plugin(faults, job);
    ports(faults, job);
    faults.unless(
        serde_json::to_vec(job).map_or(0, |json| json.len()) <= limits::JOB_SPEC_BYTES,
        "spec",
        format_args!("is larger than the limit of {} KiB; keep large files in a Secret", limits::JOB_SPEC_BYTES >> 10),
    );
}

fn batch_fields(faults: &mut Faults, job: &JobSpec) {
    let fields = [
        ("spec.schedule", job.schedule.is_some()),
        ("spec.retries", job.retries.is_some()),
        ("spec.deadline", job.deadline.is_some()),
        ("spec.runRequestedAt", job.run_requested_at.is_some()),
    ];
    for (field, is_set) in fields {
        faults.unless(!is_set || job.r#type == JobType::Batch, field, "is only for jobs with `type: Batch`");
    }
    if let Some(Schedule { cron, time_zone }) = &job.schedule {
        schedule(faults, "spec.schedule", cron, time_zone.as_deref());
    }
    faults.check("spec.deadline", job.deadline.map_or(Ok(()), |deadline| super::at_least(deadline, 1000)));
    faults.check("spec.retries", within(job.retries.unwrap_or(0), 0, limits::RETRIES));
}

fn templates(faults: &mut Faults, job: &JobSpec) {
    faults.check("spec.volumeTemplates", at_most(job.volume_templates.len(), limits::VOLUME_TEMPLATES, "templates"));
    let mut seen = BTreeSet::new();
    for (index, VolumeTemplate { name, spec, .. }) in job.volume_templates.iter().enumerate() {
        let at = format!("spec.volumeTemplates[{index}]");
        faults.check(format_args!("{at}.name"), names::dns_label(name));
        faults.unless(
            seen.insert(name),
            format_args!("{at}.name"),
            format_args!("another template is called {name:?}"),
        );
        faults.unless(
            spec.external_id.is_none(),
            format_args!("{at}.spec.externalId"),
            "every copy would adopt this one disk; apply a Volume with the name that the template gives instead",
        );
        storage::volume(faults, &format!("{at}.spec"), spec);
    }
}

fn tasks(faults: &mut Faults, job: &JobSpec) {
    faults.check("spec.tasks", at_most(job.tasks.len(), limits::TASKS, "tasks"));
    if job.tasks.is_empty() {
        faults.add("spec.tasks", "a job needs at least one task");
    } else if job.tasks.iter().all(|task| task.init) {
        faults.add("spec.tasks", "a job needs at least one task that is not an init task");
    }
    let mut seen = BTreeSet::new();
    for (index, task) in job.tasks.iter().enumerate().take(limits::TASKS) {
        let at = format!("spec.tasks[{index}]");
        let name = &task.name;
        faults.unless(seen.insert(name), format_args!("{at}.name"), format_args!("another task is called {name:?}"));
        task::check(faults, &at, task, job);
    }
    let mounts = job.tasks.iter().flat_map(|task| &task.mounts);
    let volumes: BTreeSet<_> = mounts.map(|mount| (&mount.volume, &mount.template)).collect();
    faults.check("spec.tasks", at_most(volumes.len(), limits::VOLUMES_PER_JOB, "volumes"));
}

fn plugin(faults: &mut Faults, job: &JobSpec) {
    let plugins =
        job.tasks.iter().enumerate().filter_map(|(index, task)| Some((index, task, task.csi_plugin.as_ref()?)));
    for (nth, (index, task, plugin)) in plugins.enumerate() {
        let at = format_args!("spec.tasks[{index}].csiPlugin");
        faults.check(format_args!("{at}.name"), names::dns_name(&plugin.name));
        faults.unless(nth == 0, at, "only one task of a job may be a plugin; use `type: Monolith`, or a second job");
        faults.unless(!task.init, at, "an init task exits, so it cannot be a plugin");
        faults.unless(job.r#type != JobType::Batch, at, "a Batch job ends, so it cannot be a plugin");
    }
    let Some(plugin) = plugin_of(&job.tasks) else { return };
    for (index, template) in job.volume_templates.iter().enumerate() {
        faults.unless(
            template.spec.plugin != plugin.name,
            format_args!("spec.volumeTemplates[{index}].spec.plugin"),
            "a plugin's job cannot use that plugin's own volumes",
        );
    }
}

/// The tasks of an allocation run on one node, so they cannot publish one port twice.
fn ports(faults: &mut Faults, job: &JobSpec) {
    let mut taken = BTreeSet::new();
    for (index, task) in job.tasks.iter().enumerate().filter(|(_, task)| !task.init) {
        for (nth, port) in task.ports.iter().enumerate() {
            let Some(on_node) = port.on_node() else { continue };
            faults.unless(
                taken.insert((on_node, port.protocol)),
                format_args!("spec.tasks[{index}].ports[{nth}]"),
                format_args!("the job already publishes port {on_node}"),
            );
        }
    }
}
