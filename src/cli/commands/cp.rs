//! `berth cp`.

use std::io::{self, BufReader, BufWriter};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::task::spawn_blocking;
use tokio_util::io::SyncIoBridge;

use super::channel::{self, Channel, Streams};
use crate::api::{Kind, Ref};
use crate::archive;
use crate::cli::connect::{Cluster, Session};
use crate::cli::select;
use crate::cli::terminal::exit::bad_input;
use crate::client::Client;
use crate::link::Frame;
use crate::worker::Errand;

const BUFFER: usize = 256 << 10;
const LONGEST_COMPLAINT: usize = 4096;

/// Copy a file or a folder into a volume, or out of it
///
/// It works whether or not a job holds the volume. A path in a volume starts at its top, and no `..` or link leads out of
/// it. As with `cp -r`, what is sent to an existing folder goes into that folder.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth cp dump.sql volume/db-data-0:import/
  berth cp volume/site:uploads ./uploads")]
pub struct Options {
    /// A path here, or volume/NAME:PATH
    from: String,
    /// volume/NAME:PATH, or a path here
    to: String,
    #[command(flatten)]
    cluster: Cluster,
}

/// Splits `volume/NAME:PATH`. Anything else is a path on this machine.
fn in_volume(word: &str) -> Option<(&str, &str)> {
    let (record, path) = word.split_once(':')?;
    (Kind::from_name(record.split_once('/')?.0) == Some(Kind::Volume)).then_some((record, path))
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let Session { client, namespace } = options.cluster.session()?;
    let volume = |record: &str| select::one(&[record.into()], &[Kind::Volume], &namespace);
    match (in_volume(&options.from), in_volume(&options.to)) {
        (None, Some((record, path))) => put(&client, options.from.as_str().into(), &volume(record)?, path).await,
        (Some((record, path)), None) => fetch(&client, &volume(record)?, path, Path::new(&options.to)).await,
        _ => Err(bad_input("write one side as volume/NAME:PATH, and the other as a path on this machine")),
    }
}

/// The last part of a path, or nothing for one such as `site/.` that stands for a folder's contents.
fn last_part(path: &str) -> &str {
    path.trim_end_matches('/').rsplit('/').next().filter(|name| !matches!(*name, "." | "..")).unwrap_or_default()
}

async fn put(client: &Client, from: PathBuf, volume: &Ref, path: &str) -> anyhow::Result<()> {
    let failed = format!("cannot read {from:?}");
    from.metadata().context(failed.clone())?;
    let errand = Errand::Unpack { path: path.into(), name: last_part(&from.to_string_lossy()).into() };
    let mut channel = Channel::to_volume(client, volume, errand, Streams { stdin: true, tty: false }).await?;

    let (reader, writer) = tokio::io::duplex(BUFFER);
    let writer = BufWriter::with_capacity(BUFFER, SyncIoBridge::new(writer));
    let packing = spawn_blocking(move || archive::pack(&from, writer));
    let input = channel.input.clone();
    let outcome = tokio::select! {
        outcome = await_exit(&mut channel, volume, tokio::io::sink()) => outcome,
        Err(error) = channel::feed(reader, &input) => Err(error.into()),
    };
    // Whichever end fails first makes the other fail too.
    match packing.await? {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => bail!("{failed}: {}", archive::describe(error)),
        _ => outcome,
    }
}

async fn fetch(client: &Client, volume: &Ref, path: &str, to: &Path) -> anyhow::Result<()> {
    let failed = format!("cannot write {to:?}");
    let to = archive::destination(to, Path::new(last_part(path)).file_name()).context(failed.clone())?;
    let streams = Streams { stdin: false, tty: false };
    let mut channel = Channel::to_volume(client, volume, Errand::Pack(path.into()), streams).await?;

    let (reader, writer) = tokio::io::duplex(BUFFER);
    let reader = BufReader::with_capacity(BUFFER, SyncIoBridge::new(reader));
    let unpacking = spawn_blocking(move || archive::unpack(reader, &to));
    let outcome = await_exit(&mut channel, volume, writer).await;
    let unpacked = unpacking.await?.map_err(|error| anyhow!("{failed}: {}", archive::describe(error)));
    match outcome {
        Err(error) if error.is::<io::Error>() => unpacked.and(Err(error)),
        outcome => outcome.and(unpacked),
    }
}

async fn await_exit(channel: &mut Channel, volume: &Ref, mut stdout: impl AsyncWrite + Unpin) -> anyhow::Result<()> {
    let mut complaint = Vec::new();
    loop {
        match channel.next().await? {
            Frame::Stdout(bytes) => stdout.write_all(&bytes).await?,
            Frame::Stderr(bytes) if complaint.len() < LONGEST_COMPLAINT => complaint.extend(bytes),
            Frame::Exit(0) => return Ok(()),
            Frame::Exit(code) if complaint.is_empty() => bail!("{volume}: the copy was cut short, with code {code}"),
            Frame::Exit(_) => {
                bail!("{volume}: {}", String::from_utf8_lossy(&complaint).trim().trim_start_matches("error: "))
            }
            _ => {}
        }
    }
}
