//! The process's Prometheus metrics. What can be read off the records is computed when it is scraped, not kept here.

use std::sync::LazyLock;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

type Timings<Labels> = Family<Labels, Histogram, fn() -> Histogram>;

struct Metrics {
    registry: Registry,
    reconciles: Timings<[(&'static str, &'static str); 1]>,
    commits: Timings<[(&'static str, &'static str); 1]>,
    calls: Timings<[(&'static str, String); 3]>,
    missed_wake_ups: Family<[(&'static str, &'static str); 1], Counter>,
    queue_depth: Gauge,
    leader: Gauge,
    compaction_refused: Gauge,
}

static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let quick: fn() -> Histogram = || Histogram::new(exponential_buckets(0.000_025, 4.0, 10));
    let slow: fn() -> Histogram = || Histogram::new(exponential_buckets(0.001, 4.0, 10));
    let reconciles = Family::new_with_constructor(quick);
    let commits = Family::new_with_constructor(quick);
    let calls = Family::new_with_constructor(slow);
    let queue_depth = Gauge::default();
    let leader = Gauge::default();
    let compaction_refused = Gauge::default();
    let missed_wake_ups = Family::default();
    let mut registry = Registry::with_prefix("berth");
    registry.register("reconcile_duration_seconds", "Time spent planning one record", reconciles.clone());
    registry.register("store_commit_duration_seconds", "Time until a transaction is on disk", commits.clone());
    registry.register("csi_call_duration_seconds", "Calls to plugins, by method and gRPC code", calls.clone());
    registry.register("missed_wake_ups", "Records for which only the sweep found work", missed_wake_ups.clone());
    registry.register("queue_depth", "Records that wait to be planned", queue_depth.clone());
    registry.register("leader", "1 on the controller that leads", leader.clone());
    registry.register("store_compaction_refused", "1 while etcd refuses to compact", compaction_refused.clone());
    Metrics { registry, reconciles, commits, calls, missed_wake_ups, queue_depth, leader, compaction_refused }
});

pub fn reconcile(kind: &'static str, took: Duration) {
    METRICS.reconciles.get_or_create(&[("kind", kind)]).observe(took.as_secs_f64());
}

pub fn store_commit(took: Duration, outcome: &'static str) {
    METRICS.commits.get_or_create(&[("outcome", outcome)]).observe(took.as_secs_f64());
}

pub fn csi_call(plugin: &str, method: &str, code: &str, took: Duration) {
    let labels = [("plugin", plugin.into()), ("method", method.into()), ("code", code.into())];
    METRICS.calls.get_or_create(&labels).observe(took.as_secs_f64());
}

pub fn missed_wake_up(kind: &'static str) {
    METRICS.missed_wake_ups.get_or_create(&[("kind", kind)]).inc();
}

pub fn queue_depth(depth: usize) {
    METRICS.queue_depth.set(i64::try_from(depth).unwrap_or(i64::MAX));
}

pub fn leading(leading: bool) {
    METRICS.leader.set(leading.into());
}

#[cfg_attr(not(feature = "etcd"), allow(dead_code))]
pub fn compaction_refused(is_refused: bool) {
    METRICS.compaction_refused.set(is_refused.into());
}

/// Appends the metrics in OpenMetrics text, without the closing `# EOF`.
pub fn render(text: &mut String) -> std::fmt::Result {
    prometheus_client::encoding::text::encode_registry(text, &METRICS.registry)
}
