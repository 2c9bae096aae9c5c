//! Serves `/metrics`. The gauges are computed from the view at each scrape, so they cannot drift from the records.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Write};
use std::sync::Arc;
use std::time::Duration;

use axum::response::{IntoResponse, Response};
use http::header;

use super::error::{ApiError, Result};
use crate::api::{
    ConditionStatus, ConditionType, Job, Kind, Metadata, Node, Plugin, PluginStatus, Reason, Record, Repository,
    SCHEDULE_LABEL, Spec, Strings, Timestamp, Volume, VolumeStatus, next_occurrence,
};
use crate::cache::Cluster;
use crate::view::View;

pub const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const WITH_READINESS: [Kind; 11] = [
    Kind::FencePolicy,
    Kind::Transfer,
    Kind::Backup,
    Kind::Repository,
    Kind::Job,
    Kind::Allocation,
    Kind::Plugin,
    Kind::Volume,
    Kind::Attachment,
    Kind::Snapshot,
    Kind::Node,
];
/// How long a scheduled snapshot or backup may take before it is late, if the schedule's next time does not come sooner.
const GRACE: Duration = Duration::from_secs(12 * 60 * 60);

pub fn serve(cluster: &Cluster) -> Result<Response> {
    let reading = Reading::of(&cluster.view());
    let mut text = String::new();
    crate::metrics::render(&mut text).and_then(|()| reading.write(&mut text)).map_err(ApiError::internal)?;
    text.push_str("# EOF\n");
    Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], text).into_response())
}

/// What the gauges need from the view. It is taken out so that the view is not held while the text is written.
struct Reading {
    records: Vec<(Kind, usize)>,
    not_ready: BTreeMap<(Kind, Reason), usize>,
    /// The false conditions other than `Ready`.
    unmet: BTreeMap<(Kind, ConditionType, Reason), usize>,
    /// The volumes that have a snapshot schedule, each with the time at which it first asked for one, or will.
    schedules: Vec<(Arc<Volume>, Option<Timestamp>)>,
    plugins: Vec<Arc<Plugin>>,
    volumes: Vec<Arc<Volume>>,
    jobs: Vec<Arc<Job>>,
    nodes: Vec<Arc<Node>>,
    repositories: Vec<Arc<Repository>>,
}

impl Reading {
    fn of(view: &View) -> Self {
        let mut not_ready = BTreeMap::new();
        let mut unmet = BTreeMap::new();
        for object in WITH_READINESS.into_iter().flat_map(|kind| view.list(kind, None, None)) {
            for condition in object.conditions().iter().filter(|it| it.status == ConditionStatus::False) {
                *match condition.r#type {
                    ConditionType::Ready => not_ready.entry((object.kind(), condition.reason)).or_default(),
                    other => unmet.entry((object.kind(), other, condition.reason)).or_default(),
                } += 1;
            }
        }
        let scheduled = view.volumes.iter().filter(|volume| volume.spec.snapshots.is_some());
        Self {
            records: Kind::ALL.iter().map(|kind| (*kind, view.count(*kind))).collect(),
            not_ready,
            unmet,
            schedules: scheduled.map(|volume| (volume.clone(), first_snapshot_time(view, volume))).collect(),
            plugins: view.plugins.iter().cloned().collect(),
            volumes: view.volumes.iter().cloned().collect(),
            jobs: view.jobs.iter().cloned().collect(),
            nodes: view.nodes.iter().cloned().collect(),
            repositories: view.repositories.iter().cloned().collect(),
        }
    }

    // Names need no escaping, since none has a quote or a backslash.
    fn write(&self, out: &mut String) -> fmt::Result {
        let records = self.records.iter().map(|(kind, count)| (format!("kind=\"{kind}\""), count));
        gauge(out, "records", "Stored records", records)?;
        let waiting =
            self.not_ready.iter().map(|((kind, why), count)| (format!("kind=\"{kind}\",reason=\"{why}\""), count));
        gauge(out, "records_not_ready", "Records whose Ready condition is false, by its reason", waiting)?;
        let unmet = self.unmet.iter().map(|((kind, condition, why), count)| {
            (format!("kind=\"{kind}\",condition=\"{condition}\",reason=\"{why}\""), count)
        });
        gauge(out, "conditions_false", "Records with a false condition other than Ready, by its reason", unmet)?;
        self.write_plugins(out)?;
        self.write_pools(out)?;
        self.write_volumes(out)?;
        self.write_schedules(out)?;
        self.write_backups(out)?;
        self.write_jobs(out)?;
        self.write_nodes(out)
    }

    fn write_plugins(&self, out: &mut String) -> fmt::Result {
        let mut write = |name, help, counts: fn(&PluginStatus) -> [u32; 2]| {
            let samples = self.plugins.iter().flat_map(|plugin| {
                let labels = ["controller", "node"].map(|service| format!("{},service=\"{service}\"", labels(plugin)));
                labels.into_iter().zip(counts(&plugin.status))
            });
            gauge(out, name, help, samples)
        };
        write("plugin_instances_expected", "Instances that should run", |it| {
            [it.controllers_expected, it.nodes_expected]
        })?;
        write("plugin_instances_healthy", "Instances that answer", |it| [it.controllers_healthy, it.nodes_healthy])
    }

    fn write_pools(&self, out: &mut String) -> fmt::Result {
        // A map, because Prometheus refuses a series that is given twice.
        let mut samples = BTreeMap::new();
        for plugin in &self.plugins {
            for pool in &plugin.status.pools {
                let [topology, parameters] = [&pool.topology, &pool.parameters].map(label_value);
                let labels = format!("{},topology=\"{topology}\",parameters=\"{parameters}\"", labels(plugin));
                samples.insert(labels, pool.free.bytes());
            }
        }
        gauge(out, "pool_free_bytes", "Free space in a pool of a plugin, as last reported", samples.into_iter())
    }

    fn write_schedules(&self, out: &mut String) -> fmt::Result {
        let mut write = |name, help, time: fn(&Volume, Option<Timestamp>) -> Option<Timestamp>| {
            let schedules = self.schedules.iter();
            gauge(
                out,
                name,
                help,
                schedules.filter_map(|(it, first)| Some((labels(it), time(it, *first)?.millis() / 1000))),
            )
        };
        write(
            "volume_last_snapshot_timestamp_seconds",
            "When the last good scheduled snapshot was asked for",
            |it, _| it.status.last_snapshot_time,
        )?;
        write("volume_snapshot_deadline_timestamp_seconds", "When a newer good snapshot is late", snapshot_deadline)
    }

    fn write_backups(&self, out: &mut String) -> fmt::Result {
        let mut write = |name, help, time: fn(&Volume) -> Option<Timestamp>| {
            gauge(out, name, help, self.volumes.iter().filter_map(|it| Some((labels(it), time(it)?.millis() / 1000))))
        };
        write(
            "volume_last_backup_timestamp_seconds",
            "The moment that the newest good backup is from",
            Volume::last_good_backup,
        )?;
        write("volume_last_verification_timestamp_seconds", "When a backup was last restored and found whole", |it| {
            it.status.backups.as_ref()?.last_verified
        })?;
        write("volume_backup_deadline_timestamp_seconds", "When a newer good backup is late", |it| {
            let (schedule, times) = it.spec.backups.as_ref().zip(it.status.backups.as_ref())?;
            deadline(&schedule.cron, schedule.time_zone.as_deref(), times.last_good, times.first_due)
        })?;
        let saved =
            self.repositories.iter().filter_map(|it| Some((labels(it), it.status.last_records_time?.millis() / 1000)));
        gauge(
            out,
            "repository_last_records_timestamp_seconds",
            "When the cluster's records were last saved there",
            saved,
        )
    }

    fn write_volumes(&self, out: &mut String) -> fmt::Result {
        let mut write = |name, help, value: fn(&VolumeStatus) -> Option<u64>| {
            gauge(out, name, help, self.volumes.iter().filter_map(|it| Some((labels(it), value(&it.status)?))))
        };
        write("volume_capacity_bytes", "The disk's size", |it| Some(it.capacity?.bytes()))?;
        write("volume_used_bytes", "Bytes in use, as last reported", |it| Some(it.usage?.used_bytes))?;
        write("volume_size_bytes", "The file system's size, as last reported", |it| Some(it.usage?.total_bytes))?;
        write("volume_used_inodes", "Inodes in use, as last reported", |it| Some(it.usage?.used_inodes))?;
        write("volume_size_inodes", "The file system's inodes, as last reported", |it| Some(it.usage?.total_inodes))
    }

    fn write_jobs(&self, out: &mut String) -> fmt::Result {
        let mut write = |name, help, value: fn(&Job) -> Option<i64>| {
            let labelled = |job: &Job| format!("{},type=\"{}\"", labels(job), job.spec.r#type);
            gauge(out, name, help, self.jobs.iter().filter_map(|job| Some((labelled(job), value(job)?))))
        };
        write("job_copies_desired", "Copies that should exist", |job| Some(job.status.desired.into()))?;
        write("job_copies_ready", "Copies that pass their checks", |job| Some(job.status.ready.into()))?;
        write("job_last_success_timestamp_seconds", "When a Batch job last succeeded", |job| {
            Some(job.status.last_success_time?.millis() / 1000)
        })
    }

    fn write_nodes(&self, out: &mut String) -> fmt::Result {
        let count = |is: fn(&Node) -> bool| self.nodes.iter().filter(|node| is(node)).count();
        let states = [
            ("ready", count(Node::is_ready)),
            ("lost", count(Node::is_lost)),
            ("cordoned", count(|node| node.spec.unschedulable)),
            ("draining", count(Node::is_draining)),
            ("fenced", count(|node| node.spec.fenced)),
        ];
        let samples = states.into_iter().map(|(state, count)| (format!("state=\"{state}\""), count));
        gauge(out, "nodes", "Nodes in each state; one may be in several", samples)
    }
}

/// The Volume's own age would not do, since a schedule may be added to an old one.
fn first_snapshot_time(view: &View, volume: &Volume) -> Option<Timestamp> {
    let next = volume.status.next_snapshot_time?;
    let mark = volume.uid().to_string();
    let all = view.snapshots_of_volume(&volume.key()).iter();
    let own = all.filter(|it| it.metadata.labels.get(SCHEDULE_LABEL).is_some_and(|label| *label == mark));
    own.filter_map(|snapshot| snapshot.metadata.creation_timestamp).chain([next]).min()
}

fn snapshot_deadline(volume: &Volume, first: Option<Timestamp>) -> Option<Timestamp> {
    let schedule = volume.spec.snapshots.as_ref()?;
    deadline(&schedule.cron, schedule.time_zone.as_deref(), volume.status.last_snapshot_time, first)
}

/// When the snapshot or backup that follows the last good one is late. It comes from the schedule, so one alert suits
/// them all.
fn deadline(
    cron: &str,
    time_zone: Option<&str>,
    last: Option<Timestamp>,
    first: Option<Timestamp>,
) -> Option<Timestamp> {
    let after = |time| next_occurrence(cron, time_zone, time).ok();
    let due = last.map_or(first, after)?;
    after(due).into_iter().chain([due + GRACE]).min()
}

/// Spells a map as `a=b,c=d`, escaped for a label. Separators in the text are percent-encoded, so that different maps
/// never read the same.
fn label_value(map: &Strings) -> String {
    let escaped = |text: &str| {
        let distinct = text.replace('%', "%25").replace(',', "%2C").replace('=', "%3D").replace('\r', "%0D");
        distinct.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
    };
    map.iter().map(|(key, value)| format!("{}={}", escaped(key), escaped(value))).collect::<Vec<_>>().join(",")
}

/// The labels that identify a record. Every kind uses `name`, because Prometheus reserves the label `job`.
fn labels<S: Spec>(record: &Record<S>) -> String {
    let Metadata { name, namespace, .. } = &record.metadata;
    if namespace.is_empty() { format!("name=\"{name}\"") } else { format!("namespace=\"{namespace}\",name=\"{name}\"") }
}

fn gauge(
    out: &mut String,
    name: &str,
    help: &str,
    samples: impl Iterator<Item = (String, impl Display)>,
) -> fmt::Result {
    writeln!(out, "# HELP berth_{name} {help}.\n# TYPE berth_{name} gauge")?;
    samples.into_iter().try_for_each(|(labels, value)| writeln!(out, "berth_{name}{{{labels}}} {value}"))
}
