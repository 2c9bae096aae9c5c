//! `berth backup` and `berth refresh`.

use anyhow::bail;
use serde_json::json;

use super::ending::{self, End};
use crate::api::{
    Backup, BackupMethod, BackupPhase, BackupSpec, ConditionType, Kind, Name, Object, Repository, RepositorySpec, Size,
    Span, VolumeSpec, fitted, short_digest,
};
use crate::cli::connect::{Cluster, Session};
use crate::cli::select;
use crate::cli::terminal::out::{self, say};
use crate::cli::terminal::progress::{self, Progress, Standing};
use crate::cli::terminal::time::{after, now};
use crate::client::{Client, Mirror, Query};
use crate::words::counted;

/// Back up a volume to a repository
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth backup volume/db-data-0 --to offsite
  berth backup volume/files --to offsite --name before-upgrade --live")]
pub struct Options {
    /// volume/NAME, or just NAME
    volume: String,
    /// The Repository that keeps it
    #[arg(long, value_name = "REPOSITORY")]
    to: String,
    /// The Backup's name [default: the volume's, with the time]
    #[arg(long)]
    name: Option<Name>,
    /// Read the volume while it is in use, for a driver that takes no snapshots
    #[arg(long)]
    live: bool,
    /// How long to wait; 0 is no limit. The Backup goes on until it is deleted
    #[arg(long, default_value = "0s", value_name = "DURATION")]
    timeout: Span,
    #[command(flatten)]
    cluster: Cluster,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let Session { client, namespace } = options.cluster.session()?;
    let volume = client.get::<VolumeSpec>(&select::one(&[options.volume], &[Kind::Volume], &namespace)?.key()).await?;
    let repository = select::one(&[options.to], &[Kind::Repository], &namespace)?;
    client.object(&repository).await?;

    let name = options.name.unwrap_or_else(|| {
        let time = now().to_jiff().strftime("%Y%m%d-%H%M%S");
        fitted(volume.name(), &format!("{time}-{}", short_digest(&now(), 3)))
    });
    let method = if options.live { BackupMethod::Live } else { BackupMethod::Snapshot };
    let spec =
        BackupSpec { volume: volume.name().clone(), repository: repository.name, method, ..BackupSpec::default() };
    let mut progress = Progress::new(options.timeout);
    let backup = begin(&client, Backup::new(&volume.key().sibling(&name), spec), &mut progress).await?;

    for backup in ending::follow(&client, vec![backup], &mut progress, end_of).await? {
        if let Some(cause) = backup.status.conditions.unmet(ConditionType::Consistent) {
            out::warn(format_args!("{} is not consistent: {}", backup.reference(), cause.message));
        }
    }
    Ok(())
}

/// The same command can be given again: it follows a Backup that is under way, and replaces one that has failed.
async fn begin(client: &Client, wanted: Backup, progress: &mut Progress) -> anyhow::Result<Backup> {
    let record = wanted.reference();
    let mut mirror = Mirror::open(client, &[Query::one(&record)]).await?;
    match mirror.get::<BackupSpec>(&wanted.key()) {
        Some(present) if present.is_being_taken() && present.spec == wanted.spec => {
            say!("{record} is already under way");
            return Ok(present.clone());
        }
        Some(present) if present.status.failure.is_some() => {
            client.delete(&record).await?;
            let standing = |mirror: &Mirror| match mirror.object(&record) {
                Some(old) => vec![(
                    record.clone(),
                    Standing::Waiting(progress::unmet(old, ConditionType::Ready).unwrap_or_default()),
                )],
                None => Vec::new(),
            };
            progress.follow(&mut mirror, standing).await?;
        }
        Some(_) => bail!("{record} already exists; choose another --name, or leave it out"),
        None => {}
    }
    let backup = client.create(&wanted).await?;
    say!("{record} created");
    Ok(backup)
}

fn amount(size: Size) -> String {
    if size.bytes() < 1024 { counted(size.bytes() as usize, "byte") } else { size.rounded().to_string() }
}

fn end_of(backup: &Backup) -> End {
    let status = &backup.status;
    match (&status.failure, status.phase) {
        (Some(cause), phase) => End::Failed { cause: cause.clone(), is_cleaned_up: phase == BackupPhase::Failed },
        (None, BackupPhase::Done) => End::Done(match status.size.zip(status.added) {
            Some((size, added)) => {
                format!("is done: it holds {}, and has added {} to the repository", amount(size), amount(added))
            }
            None => "is done".into(),
        }),
        (None, _) => End::NotYet,
    }
}

/// List a repository's backups again
///
/// It finds those that another cluster has added, marks those that have gone, and tries a failing repository at once.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth refresh repository/offsite")]
pub struct Refresh {
    /// repository/NAME, or just NAME
    #[arg(value_name = "REPOSITORY", required = true, num_args = 1..=2)]
    words: Vec<String>,
    /// How long to wait; 0 is no limit
    #[arg(long, default_value = "0s", value_name = "DURATION")]
    timeout: Span,
    #[command(flatten)]
    cluster: Cluster,
}

pub async fn refresh(options: Refresh) -> anyhow::Result<()> {
    let Session { client, namespace } = options.cluster.session()?;
    let record = select::one(&options.words, &[Kind::Repository], &namespace)?;
    let before: Repository = client.get(&record.key()).await?;
    let patch = json!({"spec": {"refreshedAt": after(before.spec.refreshed_at)}});
    let written: Object = client.patch::<RepositorySpec>(&record.key(), &patch).await?.into();
    let mut mirror = Mirror::open(&client, &[Query::one(&record)]).await?;
    let judge = |mirror: &Mirror| vec![progress::after_write(mirror, &written, progress::readiness)];
    Progress::new(options.timeout).follow(&mut mirror, judge).await
}
