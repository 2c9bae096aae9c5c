//! `berth drain`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, bail};
use serde_json::json;

use super::evacuation::{self, Evacuation};
use super::{left_behind, transfer};
use crate::api::{
    Allocation, ConditionType, FORCE_DRAIN_ANNOTATION, Job, JobSpec, JobType, Key, Kind, Node, NodeSpec, Object, Ref,
    Span, Spec, movable_volumes, why_stranded,
};
use crate::cli::connect::{Cluster, Session};
use crate::cli::select;
use crate::cli::terminal::out::{self, note, say};
use crate::cli::terminal::progress::{self, Progress, Standing};
use crate::client::{Client, Mirror, Query};

const DEFAULT_TIMEOUT: Span = Span::seconds(600);

/// Move everything off a node
///
/// It returns once the node's volumes are off and the jobs that ran there are ready elsewhere. At its deadline it fails
/// and kills nothing; the drain goes on until `berth uncordon`. It warns of the disks and snapshots that no other
/// node can reach.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth drain node-2 --timeout 30m
  berth drain node-2 --move-volumes
  berth uncordon node-2")]
pub struct Options {
    #[arg(value_name = "NODE")]
    name: String,
    /// How long to wait; 0 is no limit [default: 10m, after any moves]
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Span>,
    /// First move the volumes that no other node can reach, idle ones too
    #[arg(long)]
    move_volumes: bool,
    /// Even where a volume has nowhere else to go. Its job is then down until the node is back
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    cluster: Cluster,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let Session { client, namespace } = options.cluster.session()?;
    let key = select::one(&[options.name], &[Kind::Node], &namespace)?.key();
    let node = client.get::<NodeSpec>(&key).await?;
    let record = node.reference();
    let mut here = lasting_allocations(&client, &node).await?;
    let mut jobs: BTreeSet<_> = here.iter().map(|allocation| Ref::new(Kind::Job, &job_of(allocation))).collect();
    let mut progress = Progress::new(options.timeout.unwrap_or_default());
    if options.move_volumes {
        move_volumes(&client, &node, options.force, &mut progress).await?;
        here = lasting_allocations(&client, &node).await?;
    }
    if options.timeout.is_none() {
        progress = Progress::new(DEFAULT_TIMEOUT);
    }

    let volumes = here.iter().flat_map(movable_volumes).map(|key| Ref::new(Kind::Volume, &key));
    let mut queries = select::covering(&volumes.chain(jobs.iter().cloned()).collect::<BTreeSet<_>>());
    queries.push(Query::all(Kind::Node));
    let before = Mirror::open(&client, &queries).await?;
    let stranded = stranded(&before, &here);
    if !stranded.is_empty() && !options.force {
        let reasons: String = stranded.values().flatten().map(|reason| format!("\n  {reason}")).collect();
        bail!(
            "{record} was not drained, as a volume has nowhere else to go:{reasons}\n--move-volumes takes local volumes along, and --force stops these jobs until the node is back"
        );
    }
    stranded.values().flatten().for_each(out::warn);
    jobs.retain(|job| !stranded.contains_key(&job.key()) && before.get(&job.key()).is_some_and(should_recover));
    drop(before);
    left_behind::warn(&client, &[record.clone()].into()).await?;

    // Without --force the annotation is removed, so that one left by an earlier drain does not force this one.
    let force = options.force.then_some("true");
    let patch = json!({"metadata": {"annotations": {FORCE_DRAIN_ANNOTATION: force}}, "spec": {"drain": true}});
    let node: Object = client.patch::<NodeSpec>(&key, &patch).await?.into();
    say!("{record} draining");
    let mut mirror = Mirror::open(&client, &select::covering(jobs.iter().chain([&record]))).await?;
    let drained = |mirror: &Mirror| {
        progress::after_write(mirror, &node, |node| match progress::unmet(node, ConditionType::Drained) {
            _ if NodeSpec::find_in(node).is_some_and(|node| !node.is_draining()) => {
                Standing::Failed("was uncordoned".into())
            }
            why => why.map_or(Standing::Done("is empty".into()), Standing::Waiting),
        })
    };
    let still_draining = || format!("{record} is not drained yet, and nothing was killed");
    progress.follow(&mut mirror, |mirror| vec![drained(mirror)]).await.with_context(still_draining)?;
    if !jobs.is_empty() {
        // The jobs are listed again, so that none counts as ready by a status from before its allocation left the node.
        let mut mirror = Mirror::open(&client, &select::covering(&jobs)).await?;
        let judge =
            |mirror: &Mirror| jobs.iter().map(|job| (job.clone(), progress::recovery(mirror.object(job)))).collect();
        progress
            .follow(&mut mirror, judge)
            .await
            .with_context(|| format!("{record} is empty, but not every job is ready"))?;
    }
    say!("{record} drained");
    Ok(())
}

async fn lasting_allocations(client: &Client, node: &Node) -> anyhow::Result<Vec<Allocation>> {
    let mut here: Vec<Allocation> = client.list(&Query::all(Kind::Allocation).field("spec.node", node.name())).await?;
    here.retain(|allocation| allocation.spec.r#type != JobType::Batch && !allocation.status.phase.is_finished());
    Ok(here)
}

/// The node is only cordoned meanwhile, because its plugin must go on serving the volumes that are being copied.
async fn move_volumes(client: &Client, node: &Node, force: bool, progress: &mut Progress) -> anyhow::Result<()> {
    let record = node.reference();
    if node.is_draining() || !node.is_ready() {
        bail!(
            "{record} is draining or not ready, so its volumes cannot be read; `berth uncordon {}` ends a drain, and \
             `berth restore --to-node` brings a volume back from a backup",
            node.name()
        );
    }
    let kinds = [Kind::Node, Kind::Plugin, Kind::Job, Kind::Allocation, Kind::Volume, Kind::Transfer];
    let Evacuation { moves, obstacles } = evacuation::plan(&Mirror::open(client, &kinds.map(Query::all)).await?, node);
    if !obstacles.is_empty() && !force {
        bail!(
            "{record} was not drained, as a volume cannot move:{}\n--force leaves these behind",
            out::indented(obstacles)
        );
    }
    client.patch::<NodeSpec>(&node.key(), &json!({"spec": {"unschedulable": true}})).await?;
    say!("{record} cordoned");
    let moved = transfer::carry_out(client, &moves, progress).await;
    let moved = moved.with_context(|| format!("{record} is cordoned and not drained; the same command carries on"))?;
    let old_disks: Vec<_> = moves.iter().zip(&moved).filter_map(|(wish, it)| transfer::old_disk(wish, it)).collect();
    if !old_disks.is_empty() {
        note!("The old disks stay on {record} as Volumes. A drain stops its plugin, so to erase them there, run:");
        note!("  berth uncordon {}", node.name());
        old_disks.iter().for_each(|(_, delete)| note!("  {delete}"));
        note!("If the machine is gone by then, delete each Volume, and follow `berth why` for any that waits.");
    }
    Ok(())
}

/// Whether the drain should wait for this job to be ready again. A System job's allocation is not replaced, so the
/// drain cannot make such a job ready, and may leave it no node at all.
fn should_recover(job: &Job) -> bool {
    job.spec.r#type != JobType::System || job.is_ready() && job.status.desired > 1
}

fn job_of(allocation: &Allocation) -> Key {
    allocation.key().sibling(&allocation.spec.job)
}

/// The jobs that cannot leave the node, each with the reasons. Admission refuses the drain by the same rule.
fn stranded(mirror: &Mirror, here: &[Allocation]) -> BTreeMap<Key, BTreeSet<String>> {
    let mut stranded = BTreeMap::<_, BTreeSet<_>>::new();
    for allocation in here {
        let Some(job) = mirror.get::<JobSpec>(&job_of(allocation)) else { continue };
        let volumes = movable_volumes(allocation).filter_map(|key| mirror.get(&key));
        let others = mirror.all::<NodeSpec>().filter(|node| *node.name() != allocation.spec.node);
        if let Some(why) = why_stranded(job, volumes, others.collect()) {
            stranded.entry(job.key()).or_default().insert(why);
        }
    }
    stranded
}
