//! One run at one size: what is done, in order, and what is timed.

use std::path::Path;
use std::time::Duration;

use anyhow::ensure;
use berth::api::{API_VERSION, DEFAULT_NAMESPACE, JOB_LABEL, Key, Kind, Object, Ref};
use berth::client::{Call, Client, Query, Update, path_of};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::fleet::{Counts, Fleet};
use crate::rig::{Rig, revision, settle};

const PLUGIN: &str = "disks";
pub const COPIES_PER_JOB: usize = 50;
const REQUESTS_AT_ONCE: usize = 32;
const LATENCY_SAMPLES: usize = 300;
const VOLUME_CHURN: usize = 1000;
/// Longer than a busy leader puts off a job's status.
const STILL_FOR: Duration = Duration::from_secs(6);
const SETTLED_FOR: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub struct Scale {
    pub nodes: usize,
    pub allocations: usize,
    pub volumes: usize,
}

impl Scale {
    /// Kubernetes' published limit, divided by `by`.
    pub fn one_in(by: usize) -> Self {
        Self { nodes: 5000 / by, allocations: 150_000 / by, volumes: 50_000 / by }
    }
}

/// A figure's name with its unit, and its value.
pub type Figures = Vec<(&'static str, f64)>;

struct Trial {
    rig: Rig,
    client: Client,
    fleet: Fleet,
    figures: Figures,
}

pub async fn run(
    berth: &Path,
    scale: Scale,
    on_etcd: bool,
    patience: Duration,
) -> anyhow::Result<(Figures, Vec<Object>)> {
    let (rig, client) = Rig::start(berth, on_etcd).await?;
    let mut trial = Trial { rig, client, fleet: Fleet::new(), figures: Vec::new() };
    match tokio::time::timeout(patience, trial.all(scale)).await.unwrap_or_else(|_| Err(anyhow::anyhow!("out of time")))
    {
        Ok(samples) => Ok((trial.figures, samples)),
        Err(error) => Err(error.context(format!("{:?}\n{}", trial.fleet.now(), trial.rig.log()))),
    }
}

fn job(name: &str, mut spec: Value, task: Value) -> Value {
    let mut common = json!({
        "name": "main", "command": ["/usr/bin/server", "--listen", ":8080"], "env": {"MODE": "production"},
        "resources": {"cpu": "100m", "memory": "128Mi"},
    });
    json_patch::merge(&mut common, &task);
    spec["tasks"] = json!([common]);
    json!({"apiVersion": API_VERSION, "kind": "Job", "metadata": {"name": name}, "spec": spec})
}

fn volume(name: &str) -> Value {
    let spec = json!({"plugin": PLUGIN, "capacity": "10Gi", "reclaim": "Delete"});
    json!({"apiVersion": API_VERSION, "kind": "Volume", "metadata": {"name": name}, "spec": spec})
}

fn in_default(kind: Kind, name: &str) -> Ref {
    Ref::new(kind, &Key::new(DEFAULT_NAMESPACE, name))
}

impl Trial {
    /// Returns an Allocation, a Volume and an Attachment as they were stored.
    async fn all(&mut self, scale: Scale) -> anyhow::Result<Vec<Object>> {
        self.join(3).await?;
        self.run_plugin(3).await?;
        let (created, deleted) = self.churn_volumes().await?;
        self.note("1,000 volumes created, s", created);
        self.note("1,000 volumes deleted, s", deleted);
        let empty = self.one_more_job("early").await?;
        self.note("one more job with a volume, empty cluster, p99 ms", empty);
        self.remove(Kind::Job, [PLUGIN.to_owned()]).await?;

        self.join(scale.nodes).await?;
        let before = revision(&self.client).await?;
        let began = Instant::now();
        self.run_plugin(scale.nodes).await?;
        self.note("System plugin healthy on every node, s", began.elapsed().as_secs_f64());
        settle(&self.client).await?;
        self.note("  transactions for each node", (revision(&self.client).await? - before) as f64 / scale.nodes as f64);

        let plain = self.place(scale.allocations - scale.volumes - scale.nodes).await?;
        let with_volumes = self.attach(scale.volumes).await?;
        self.note("both of those, until settled, s", (plain + with_volumes).as_secs_f64());
        let full = self.one_more_job("late").await?;
        self.note("one more job with a volume, full cluster, p99 ms", full);
        self.rest().await?;
        let peak = self.rig.peak_memory()?;
        self.restart(scale.nodes).await?;
        self.note("controller's peak memory, MiB", peak.max(self.rig.peak_memory()?));

        let mut samples = Vec::new();
        for kind in [Kind::Allocation, Kind::Volume, Kind::Attachment] {
            let list = self.client.json(Query::all(kind).call().with("limit", 1)).await?;
            samples.extend(berth::client::items(list).pop().map(|item| berth::client::decode(kind, item)).transpose()?);
        }
        Ok(samples)
    }

    fn note(&mut self, figure: &'static str, value: f64) {
        eprintln!("  {value:10.2}  {figure}");
        self.figures.push((figure, value));
    }

    async fn create(&self, kind: Kind, records: impl IntoIterator<Item = Value>) -> anyhow::Result<()> {
        let path = Query::all(kind).within(&DEFAULT_NAMESPACE.into()).path();
        let posts = stream::iter(records).map(|record| self.client.json::<Value>(Call::post(&path).body(&record)));
        Ok(posts.buffer_unordered(REQUESTS_AT_ONCE).try_for_each(async |_| Ok(())).await?)
    }

    async fn delete(&self, kind: Kind, names: impl IntoIterator<Item = String>) -> anyhow::Result<()> {
        let deletes =
            stream::iter(names).map(|name| self.client.json::<Value>(Call::delete(path_of(&in_default(kind, &name)))));
        Ok(deletes.buffer_unordered(REQUESTS_AT_ONCE).try_for_each(async |_| Ok(())).await?)
    }

    async fn remove(&self, kind: Kind, names: impl IntoIterator<Item = String>) -> anyhow::Result<()> {
        self.delete(kind, names).await?;
        settle(&self.client).await
    }

    /// Starts a watch. Its future ends once `count` records have come to satisfy `is_done`, which gets none for a
    /// deleted one.
    async fn watch(
        &self,
        query: Query,
        count: usize,
        is_done: impl Fn(Option<&Value>) -> bool,
    ) -> anyhow::Result<impl Future<Output = anyhow::Result<()>>> {
        let mut updates = self.client.watch(query.call());
        updates.try_next().await?;
        Ok(async move {
            let mut done = std::collections::HashSet::new();
            while done.len() < count {
                let record = match updates.try_next().await? {
                    Some(Update::Changed(record)) if is_done(Some(&record)) => record,
                    Some(Update::Deleted(record)) if is_done(None) => record,
                    Some(Update::Listed(_)) | None => anyhow::bail!("a watch fell behind"),
                    _ => continue,
                };
                done.insert(record["metadata"]["name"].to_string());
            }
            Ok(())
        })
    }

    async fn join(&mut self, nodes: usize) -> anyhow::Result<()> {
        self.fleet.grow_to(nodes, &self.rig.server, &self.rig.data().join("join-token"), self.rig.folder.path())?;
        self.fleet.until(|counts| counts.linked == nodes).await;
        settle(&self.client).await
    }

    async fn run_plugin(&self, nodes: usize) -> anyhow::Result<()> {
        let is_healthy =
            |plugin: Option<&Value>| plugin.is_some_and(|plugin| plugin["status"]["nodesHealthy"] == nodes);
        let healthy = self.watch(Query::all(Kind::Plugin), 1, is_healthy).await?;
        let task = json!({"csiPlugin": {"name": PLUGIN, "type": "Monolith"}});
        self.create(Kind::Job, [job(PLUGIN, json!({"type": "System"}), task)]).await?;
        healthy.await
    }

    async fn create_volumes(&self, names: &[String]) -> anyhow::Result<()> {
        let has_disk = |volume: Option<&Value>| volume.is_some_and(|volume| volume["status"]["externalId"].is_string());
        let query = Query::all(Kind::Volume).labelled(format!("!{JOB_LABEL}"));
        let created = self.watch(query, names.len(), has_disk).await?;
        tokio::try_join!(self.create(Kind::Volume, names.iter().map(|name| volume(name))), created).map(drop)
    }

    async fn churn_volumes(&self) -> anyhow::Result<(f64, f64)> {
        let names: Vec<_> = (0..VOLUME_CHURN).map(|number| format!("churn-{number}")).collect();
        let began = Instant::now();
        self.create_volumes(&names).await?;
        let created = began.elapsed();
        let gone = self.watch(Query::all(Kind::Volume), names.len(), |volume| volume.is_none()).await?;
        let began = Instant::now();
        tokio::try_join!(self.delete(Kind::Volume, names), gone)?;
        Ok((created.as_secs_f64(), began.elapsed().as_secs_f64()))
    }

    /// From the request until the node has the volume attached, one job at a time. The 99th percentile, in ms.
    async fn one_more_job(&self, prefix: &str) -> anyhow::Result<f64> {
        let names: Vec<_> = (0..LATENCY_SAMPLES).map(|number| format!("{prefix}-{number}")).collect();
        self.create_volumes(&names).await?;
        settle(&self.client).await?;
        let mut times = Vec::new();
        for name in &names {
            let running = self.fleet.now().running;
            let began = Instant::now();
            self.create(Kind::Job, [job(name, json!({}), json!({"mounts": [{"volume": name, "path": "data"}]}))])
                .await?;
            self.fleet.until(|counts| counts.running > running).await;
            times.push(began.elapsed());
            sleep(Duration::from_millis(10)).await;
        }
        self.remove(Kind::Job, names.clone()).await?;
        self.remove(Kind::Volume, names).await?;
        times.sort();
        Ok(times[LATENCY_SAMPLES * 99 / 100 - 1].as_secs_f64() * 1000.0)
    }

    /// Returns the time until the store was still.
    async fn place(&mut self, count: usize) -> anyhow::Result<Duration> {
        let before = self.fleet.now();
        let began = Instant::now();
        let jobs = (0..count / COPIES_PER_JOB)
            .map(|number| job(&format!("web{number}"), json!({"count": COPIES_PER_JOB}), json!({})));
        self.create(Kind::Job, jobs).await?;
        self.fleet.until(|counts| counts.placed >= before.placed + count).await;
        self.note("allocations placed and stored, per s", count as f64 / began.elapsed().as_secs_f64());
        self.time_until_still(began).await
    }

    /// From the request until the node has the volume attached, its creation included.
    async fn attach(&mut self, count: usize) -> anyhow::Result<Duration> {
        let before = self.fleet.now();
        let began = Instant::now();
        let spec = json!({"count": COPIES_PER_JOB, "volumeTemplates": [{"name": "data", "spec": {"plugin": PLUGIN, "capacity": "10Gi"}}]});
        let task = json!({"mounts": [{"template": "data", "path": "data"}]});
        self.create(
            Kind::Job,
            (0..count / COPIES_PER_JOB).map(|number| job(&format!("db{number}"), spec.clone(), task.clone())),
        )
        .await?;
        self.fleet.until(|counts| counts.running >= before.running + count).await;
        self.note("volumes created and attached, per s", count as f64 / began.elapsed().as_secs_f64());
        self.time_until_still(began).await
    }

    async fn time_until_still(&self, began: Instant) -> anyhow::Result<Duration> {
        let mut last = 0;
        let mut changed = Instant::now();
        while changed.elapsed() < STILL_FOR {
            let now = revision(&self.client).await?;
            if std::mem::replace(&mut last, now) != now {
                changed = Instant::now();
            }
            sleep(Duration::from_millis(5)).await;
        }
        Ok(changed - began)
    }

    async fn rest(&mut self) -> anyhow::Result<()> {
        let writes = revision(&self.client).await?;
        let cpu = self.rig.cpu_time()?;
        sleep(SETTLED_FOR).await;
        self.note(
            "settled: controller's CPU, % of a core",
            (self.rig.cpu_time()? - cpu) / SETTLED_FOR.as_secs_f64() * 100.0,
        );
        self.note("settled: transactions", (revision(&self.client).await? - writes) as f64);
        Ok(())
    }

    /// From kill -9 until a job that is submitted to the new controller runs.
    async fn restart(&mut self, nodes: usize) -> anyhow::Result<()> {
        let before = self.fleet.now();
        let began = Instant::now();
        self.rig.restart()?;
        while let Err(error) = self.create(Kind::Job, [job("canary", json!({}), json!({}))]).await {
            if error.downcast_ref::<berth::client::Error>().is_some_and(berth::client::Error::is_conflict) {
                break;
            }
            sleep(Duration::from_millis(50)).await;
        }
        let time_until = async |is_reached: &dyn Fn(&Counts) -> bool| {
            self.fleet.until(is_reached).await;
            began.elapsed().as_secs_f64()
        };
        let (runs, back, briefed) = tokio::join!(
            async { time_until(&|counts| counts.running > before.running).await },
            async { time_until(&|counts| counts.linked == nodes).await },
            async { time_until(&|counts| counts.briefed >= before.briefed + nodes).await },
        );
        self.note("restart: until a new job runs, s", runs);
        self.note("restart: until every node is back, s", back);
        self.note("restart: until every node has its orders, s", briefed);
        // Long enough for a node that was wrongly judged to be declared lost.
        sleep(Duration::from_secs(11)).await;
        let after = self.fleet.now();
        ensure!(after.placed == before.placed + 1, "the restart placed {} allocations", after.placed - before.placed);
        self.note("restart: tasks disturbed", (after.stopped - before.stopped) as f64);
        Ok(())
    }
}
