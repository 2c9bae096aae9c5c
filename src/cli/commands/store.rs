//! `berth store`, and the flags that say where a store is.

use crate::server::access::Stage;
use crate::server::access::replacement::AUTHORITY_PATH;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use tokio::time::timeout;

use crate::api::Span;
use crate::cli::connect::Cluster;
use crate::cli::terminal::out::say;
use crate::client::Call;
use crate::credentials::PrivateFile;
use crate::roles::{self, data_folder};
use crate::server::access::BACKUP_PATH;
use crate::store::backup::Backup;
use crate::store::{EtcdOptions, Location};

const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const WHAT_FOLLOWS: &str =
    "Start a controller. No volume is granted, detached or deleted until every node has reported or is fenced.";

/// Back up, restore or recover the cluster's records (not the volumes' data), or replace its CA
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  berth store backup cluster.backup
  berth store restore cluster.backup --data-dir /var/lib/berth-new
  berth store restore cluster.backup --etcd http://e1:2379")]
pub struct Options {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Copy a running cluster's records, CA and tokens to a file
    Backup {
        /// Replaced only by a backup that is whole
        file: PathBuf,
        #[command(flatten)]
        cluster: Cluster,
    },
    /// Load a backup into a new data folder or an empty etcd prefix, while no controller runs on it
    #[command(mut_arg("data_dir", |arg| arg.required_unless_present("etcd")))]
    Restore {
        /// A file made by `berth store backup`
        file: PathBuf,
        #[command(flatten)]
        backend: Box<Backend>,
    },
    /// Take the next of the three steps that replace the cluster's CA
    ///
    /// After each, restart the controllers one at a time. No task is stopped.
    ReplaceCa {
        /// Go on although some nodes or controllers are away. They must then join again
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        cluster: Cluster,
    },
    /// Make a stopped controller a cluster by itself, after most controllers are lost for good
    ///
    /// Its etcd member forgets the others, and may lack their last writes. Never start those again with their old data
    /// folders; add them anew with --join.
    Recover {
        /// The data folder of the controller that is left
        #[arg(long, value_name = "DIR")]
        data_dir: PathBuf,
        /// The etcd to run [default: that on the PATH]
        #[arg(long, value_name = "FILE")]
        etcd_program: Option<PathBuf>,
    },
}

#[derive(Clone, Debug, clap::Args)]
pub struct Backend {
    /// The controller's folder: its kubeconfig, its join-token and, without --etcd, the store
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// Keep the records in etcd, which several controllers can share
    #[arg(long, value_name = "URL,...", value_delimiter = ',', help_heading = "etcd")]
    etcd: Vec<String>,
    /// The prefix of this cluster's keys [default: /berth]
    #[arg(long, value_name = "PREFIX", requires = "etcd", help_heading = "etcd")]
    etcd_prefix: Option<String>,
    /// The CA of etcd's certificates, for https:// URLs
    #[arg(long, value_name = "FILE", requires = "etcd", help_heading = "etcd")]
    etcd_ca_file: Option<PathBuf>,
    /// A client certificate
    #[arg(long, value_name = "FILE", requires_all = ["etcd", "etcd_key_file"], help_heading = "etcd")]
    etcd_cert_file: Option<PathBuf>,
    /// The client certificate's key
    #[arg(long, value_name = "FILE", requires = "etcd_cert_file", help_heading = "etcd")]
    etcd_key_file: Option<PathBuf>,
    /// A user to log in as
    #[arg(long, value_name = "NAME", requires_all = ["etcd", "etcd_password_file"], help_heading = "etcd")]
    etcd_user: Option<String>,
    /// The user's password
    #[arg(long, value_name = "FILE", requires = "etcd_user", help_heading = "etcd")]
    etcd_password_file: Option<PathBuf>,
    /// How often the leader compacts all of etcd's history; 0s leaves that to you [default: 1m]
    #[arg(long, value_name = "DURATION", requires = "etcd", help_heading = "etcd")]
    etcd_compact_every: Option<Span>,
}

impl Backend {
    pub fn location(self) -> anyhow::Result<Location> {
        if self.etcd.is_empty() {
            let folder = self.data_dir.context("give --data-dir or --etcd")?;
            return Ok(data_folder::embedded_store(&folder));
        }
        let mut etcd = EtcdOptions::new(self.etcd);
        etcd.ca_file = self.etcd_ca_file;
        etcd.cert_file = self.etcd_cert_file;
        etcd.key_file = self.etcd_key_file;
        etcd.prefix = self.etcd_prefix.unwrap_or(etcd.prefix);
        if let Some(Span(interval)) = self.etcd_compact_every {
            etcd.compact_every = (!interval.is_zero()).then_some(interval);
        }
        if let Some((user, file)) = self.etcd_user.zip(self.etcd_password_file) {
            let password = std::fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))?;
            etcd.login = Some((user, password.trim_end_matches(['\r', '\n']).into()));
        }
        Ok(Location::Etcd(etcd))
    }
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    match options.command {
        Command::Backup { file, cluster } => take(&file, &cluster).await,
        Command::Restore { file, backend } => restore(&file, *backend).await,
        Command::ReplaceCa { force, cluster } => replace_ca(&cluster, force).await,
        Command::Recover { data_dir, etcd_program } => {
            roles::member::recover(&data_dir, etcd_program.as_deref()).await?;
            say!("The controller of {} is now the only one.", data_dir.display());
            say!("{WHAT_FOLLOWS}");
            Ok(())
        }
    }
}

async fn take(path: &Path, cluster: &Cluster) -> anyhow::Result<()> {
    let unwritable = || format!("cannot write {}", path.display());
    // The rename at the end would replace a device or a pipe, not write to it.
    ensure!(path != "-" && !path.metadata().is_ok_and(|old| !old.is_file()), "{}: give an ordinary file", unwritable());
    let mut file = PrivateFile::create(path).with_context(unwritable)?;
    let mut download = cluster.client()?.stream(Call::get(BACKUP_PATH)).await?;
    let stalled = |_| anyhow!("the controller has stopped sending the backup; try again");
    while let Some(chunk) = timeout(STALL_TIMEOUT, download.chunk()).await.map_err(stalled)?? {
        file.append(&chunk).with_context(unwritable)?;
    }
    let backup = Backup::verify(file.draft())?;
    file.commit().with_context(unwritable)?;
    say!("Saved {} entries at revision {} to {}.", backup.count, backup.revision, path.display());
    Ok(())
}

async fn restore(path: &Path, backend: Backend) -> anyhow::Result<()> {
    let backup = Backup::verify(path)?;
    let data_dir = backend.data_dir.clone();
    roles::restore::restore(&backup, backend.location()?, data_dir.as_deref()).await?;
    say!("Restored {} entries from {}.", backup.count, path.display());
    say!("{WHAT_FOLLOWS}");
    Ok(())
}

async fn replace_ca(cluster: &Cluster, force: bool) -> anyhow::Result<()> {
    let (done, next) = match cluster.client()?.json(Call::post(AUTHORITY_PATH).with("force", force)).await? {
        Stage::NextIsTrusted => (
            "Step 1 of 3: a new CA is trusted beside the old one.",
            "give every kubeconfig the new certificate-authority-data of a controller's own, and run this again",
        ),
        Stage::NextSigns => (
            "Step 2 of 3: the new CA signs, and the old one's key is deleted.",
            "use the new join-token file for machines that join, and run this again",
        ),
        Stage::OneAuthority => {
            ("Step 3 of 3: the old CA is no longer trusted.", "update the kubeconfigs once more, and take a backup")
        }
    };
    say!("{done}\nRestart the controllers one at a time. Then {next}.");
    Ok(())
}
