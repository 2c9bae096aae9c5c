//! `berth move` and `berth restore`, which make Transfers and follow them to their end.

use std::collections::BTreeSet;

use anyhow::{Context, bail, ensure};

use super::ending::{self, End};
use super::evacuation::can_reach;
use crate::api::{
    Allocation, JobType, Kind, Name, Node, Object, Reclaim, Ref, Size, Span, Standing, Transfer, TransferPhase,
    TransferSource, TransferSpec, TransferTarget, Volume, fitted, short_digest,
};
use crate::cli::connect::{Cluster, Session};
use crate::cli::select;
use crate::cli::terminal::exit::bad_input;
use crate::cli::terminal::out::{note, say};
use crate::cli::terminal::progress::{self, Progress};
use crate::cli::terminal::time::now;
use crate::client::{Client, Mirror, Query};
use crate::words::listed;

/// How long a job that was ready gets to be ready again on its new disk.
const RESTART_WITHIN: Span = Span::seconds(300);

/// Move volumes to another node or plugin
///
/// The data is copied while the job runs. The job then stops for the last changes, and starts on the new disk. The old
/// disk stays as a Volume of its own. Volumes that one copy of a job uses together must be moved in one command.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth move volume/db-data-0 --to-node b
  berth move db-data-0 db-wal-0 --to-plugin ceph --parameter pool=fast")]
pub struct Move {
    /// volume/NAME, or just NAME
    #[arg(value_name = "VOLUME", required = true)]
    volumes: Vec<String>,
    #[command(flatten)]
    target: Target,
}

/// Give a volume the data of a backup or a snapshot
///
/// The data goes to a new disk, and the job stops only for the switch. The old disk stays as a Volume of its own.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth restore volume/db-data-0 --from snapshot/before-upgrade
  berth restore volume/db-data-0 --from backup/nightly --to-node b")]
pub struct Restore {
    /// volume/NAME, or just NAME
    volume: String,
    /// backup/NAME or snapshot/NAME
    #[arg(long, value_name = "RECORD")]
    from: String,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
struct Target {
    /// Make the new disk within reach of this node
    #[arg(long, value_name = "NODE")]
    to_node: Option<Name>,
    /// Make the new disk with this plugin
    #[arg(long, value_name = "PLUGIN")]
    to_plugin: Option<Name>,
    /// A parameter for the new disk; may be repeated
    #[arg(long = "parameter", value_name = "KEY=VALUE", value_parser = parameter)]
    parameters: Vec<(String, String)>,
    /// The size of the new disk [default: that of the old one]
    #[arg(long, value_name = "SIZE")]
    capacity: Option<Size>,
    /// How long to wait; 0 is no limit. The Transfer goes on until it is deleted
    #[arg(long, default_value = "0s", value_name = "DURATION")]
    timeout: Span,
    #[command(flatten)]
    cluster: Cluster,
}

fn parameter(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write it as KEY=VALUE")
}

impl Target {
    /// A Transfer would wait for a misspelt name, so each is looked up first.
    async fn read(&self, client: &Client) -> anyhow::Result<TransferTarget> {
        let look_up = async |kind, word: &Option<Name>| match word {
            Some(word) => {
                let record = select::one(&[word.to_string()], &[kind], &Name::default())?;
                anyhow::Ok(Some(client.object(&record).await?.metadata().name.clone()))
            }
            None => Ok(None),
        };
        Ok(TransferTarget {
            node: look_up(Kind::Node, &self.to_node).await?,
            plugin: look_up(Kind::Plugin, &self.to_plugin).await?,
            parameters: self.parameters.iter().cloned().collect(),
            capacity: self.capacity,
        })
    }
}

/// What one Transfer is to do.
pub struct Wish {
    pub volume: Volume,
    pub from: TransferSource,
    pub to: TransferTarget,
}

pub async fn relocate(options: Move) -> anyhow::Result<()> {
    let Session { client, namespace } = options.target.cluster.session()?;
    let to = options.target.read(&client).await?;
    if to == TransferTarget::default() {
        return Err(bad_input("say where to, with --to-node or --to-plugin"));
    }
    let words = options.volumes.strip_prefix(&["volume".to_owned()]).filter(|rest| !rest.is_empty());
    let keys = words.unwrap_or(&options.volumes).chunks(1).map(|word| select::one(word, &[Kind::Volume], &namespace));
    let mut wishes = Vec::new();
    for record in keys.collect::<anyhow::Result<BTreeSet<_>>>()? {
        wishes.push(Wish { volume: client.get(&record.key()).await?, from: TransferSource::default(), to: to.clone() });
    }
    grant(&client, &wishes, options.target.timeout).await
}

pub async fn restore(options: Restore) -> anyhow::Result<()> {
    let Session { client, namespace } = options.target.cluster.session()?;
    let key = select::one(&[options.volume], &[Kind::Volume], &namespace)?.key();
    let source = select::one(&[options.from], &[Kind::Backup, Kind::Snapshot], &namespace)?;
    client.object(&source).await?;
    let volume = client.get(&key).await.map_err(|error| match error.is_not_found() {
        true => {
            let field = source.kind.singular();
            anyhow::anyhow!("{error}; to make it, apply a Volume with `source: {{{field}: {}}}`", source.name)
        }
        false => error.into(),
    })?;
    let name_if = |kind| (source.kind == kind).then(|| source.name.clone());
    let from = TransferSource { backup: name_if(Kind::Backup), snapshot: name_if(Kind::Snapshot) };
    let to = options.target.read(&client).await?;
    grant(&client, &[Wish { volume, from, to }], options.target.timeout).await
}

async fn grant(client: &Client, wishes: &[Wish], timeout: Span) -> anyhow::Result<()> {
    let nodes: Vec<Node> = client.list(&Query::all(Kind::Node)).await?;
    wishes.iter().try_for_each(|wish| check_within_reach(wish, &nodes))?;
    let jobs = ready_jobs(client, wishes).await?;
    let mut progress = Progress::new(timeout);
    let transfers = carry_out(client, wishes, &mut progress).await?;
    for (wish, transfer) in wishes.iter().zip(&transfers) {
        note_what_remains(wish, transfer);
    }
    let mut progress = if timeout.0.is_zero() { Progress::new(RESTART_WITHIN) } else { progress };
    let mut mirror = Mirror::open(client, &select::covering(&jobs)).await?;
    let judge =
        |mirror: &Mirror| jobs.iter().map(|job| (job.clone(), progress::recovery(mirror.object(job)))).collect();
    progress.follow(&mut mirror, judge).await.context("the new disk is in place, but not every job is ready")
}

/// A Transfer would wait for the volume's node to return, which is seldom what is meant.
fn check_within_reach(Wish { volume, from, to }: &Wish, nodes: &[Node]) -> anyhow::Result<()> {
    let homes: Vec<_> = nodes.iter().filter(|node| can_reach(node, volume)).collect();
    let is_out = |node: &&Node| node.spec.fenced || node.standing() == Standing::Lost;
    if homes.is_empty() || !homes.iter().all(is_out) {
        return Ok(());
    }
    let homes = listed(homes.iter().map(|node| node.reference().to_string()));
    let trouble = format!("the disk of {} is at {homes}, which is lost or fenced", volume.reference());
    if from.backup.is_none() {
        bail!("{trouble}; bring that back, or use `berth restore` with --from backup/NAME and --to-node");
    }
    ensure!(to.node.is_some() || to.plugin.is_some(), "{trouble}; say where the new one goes, with --to-node");
    Ok(())
}

/// The jobs that run on the volumes now, and that should therefore run afterwards.
async fn ready_jobs(client: &Client, wishes: &[Wish]) -> anyhow::Result<BTreeSet<Ref>> {
    let mut jobs = BTreeSet::new();
    for Wish { volume, .. } in wishes {
        for holder in &volume.status.allocations {
            let query = Query::one(&Ref::new(Kind::Allocation, &volume.key().sibling(holder)));
            let found: Vec<Allocation> = client.list(&query).await?;
            let lasting = found.iter().filter(|it| it.spec.r#type != JobType::Batch && it.is_ready());
            jobs.extend(lasting.map(|it| Ref::new(Kind::Job, &it.key().sibling(&it.spec.job))));
        }
    }
    Ok(jobs)
}

/// Returns the Transfers, in the order of `wishes`, once all are done.
pub async fn carry_out(client: &Client, wishes: &[Wish], progress: &mut Progress) -> anyhow::Result<Vec<Transfer>> {
    let mut transfers = Vec::new();
    for wish in wishes {
        transfers.push(prepare(client, wish).await?);
    }
    for transfer in &mut transfers {
        let is_new = transfer.metadata.resource_version == 0;
        if is_new {
            *transfer = client.create(transfer).await?;
        }
        say!("{} {}", transfer.reference(), if is_new { "created" } else { "is already under way" });
    }
    let end_of = |transfer: &Transfer| {
        let status = &transfer.status;
        match (&status.failure, status.phase) {
            (Some(cause), phase) => End::Failed { cause: cause.clone(), is_cleaned_up: phase == TransferPhase::Failed },
            (None, TransferPhase::Done) if status.switched_at.is_none() => End::Done("had nothing to change".into()),
            (None, TransferPhase::Done) => End::Done("is done".into()),
            (None, _) => End::NotYet,
        }
    };
    ending::follow(client, transfers, progress, end_of).await
}

/// The Transfer that is doing just this already, or else a new one that the cluster would accept.
async fn prepare(client: &Client, wish: &Wish) -> anyhow::Result<Transfer> {
    let volume = &wish.volume;
    let spec = TransferSpec { volume: volume.name().clone(), from: wish.from.clone(), to: wish.to.clone() };
    let query = Query::all(Kind::Transfer).within(&volume.metadata.namespace).field("spec.volume", volume.name());
    let present: Vec<Transfer> = client.list(&query).await?;
    if let Some(same) = present.into_iter().find(|it| it.is_under_way() && it.spec == spec) {
        return Ok(same);
    }
    let verb = if spec.from == TransferSource::default() { "move" } else { "restore" };
    let name = fitted(volume.name(), &format!("{verb}-{}", short_digest(&(now(), &spec), 5)));
    let transfer = Transfer::new(&volume.key().sibling(&name), spec);
    client.try_create(&transfer).await?;
    Ok(transfer)
}

/// The Volume that keeps the old disk, and the command that deletes it with its data.
pub fn old_disk(Wish { volume, .. }: &Wish, transfer: &Transfer) -> Option<(Ref, String)> {
    let record = Ref::new(Kind::Volume, &volume.key().sibling(transfer.status.previous.as_ref()?));
    let flag = if volume.spec.reclaim == Reclaim::Retain { " --with-data" } else { "" };
    Some((record.clone(), ending::command("delete", &record) + flag))
}

fn note_what_remains(wish: &Wish, transfer: &Transfer) {
    let volume = &wish.volume;
    if let Some((record, delete)) = old_disk(wish, transfer) {
        note!("The old disk stays as {record}. Once you have checked the new one, remove it:");
        note!("  {delete}");
    }
    if let Some(plugin) = wish.to.plugin.as_ref().filter(|plugin| **plugin != volume.spec.plugin) {
        let record = Object::from(volume.clone()).reference();
        note!("{record} now has plugin {plugin}. If a manifest declares it, make that agree with:");
        note!("  {} -o yaml", ending::command("get", &record));
    }
}
