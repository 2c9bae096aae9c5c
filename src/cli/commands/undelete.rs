//! `berth undelete`.

use anyhow::{Context, bail};
use serde_json::json;

use crate::api::{Kind, UNDELETE_ANNOTATION, VolumeSpec};
use crate::cli::connect::{Cluster, Session};
use crate::cli::select;
use crate::cli::terminal::out::say;

/// Take back the deletion of a volume, while it still waits
///
/// A deletion waits while the volume is in use. It is too late once the plugin has been asked to delete the disk.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth undelete volume/db-data-0")]
pub struct Options {
    /// volume/NAME
    #[arg(value_name = "RECORD", required = true, num_args = 1..=2)]
    words: Vec<String>,
    #[command(flatten)]
    cluster: Cluster,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let Session { client, namespace } = options.cluster.session()?;
    let record = select::one(&options.words, &[Kind::Volume], &namespace)?;
    let key = record.key();
    let volume = match client.get::<VolumeSpec>(&key).await {
        Err(error) if error.is_not_found() => bail!("{error}; if its disk was kept, `berth get retained` lists it"),
        answer => answer?,
    };
    // This is an error because a template may have made a new, empty Volume under the name of the one that was meant.
    if !volume.is_deleting() {
        bail!("{record} is not being deleted, so there is nothing to take back");
    }
    let patch = |value| json!({"metadata": {"uid": volume.uid(), "annotations": {UNDELETE_ANNOTATION: value}}});
    let stored = client.patch::<VolumeSpec>(&key, &patch(Some("true"))).await?;
    if !stored.is_deleting() {
        say!("{record} is no longer being deleted");
        return Ok(());
    }
    // An older controller only stores the annotation, which would take effect by surprise after an upgrade.
    let too_old = format!("{record} is still being deleted, as the controller is too old to take a deletion back");
    client
        .patch::<VolumeSpec>(&key, &patch(None))
        .await
        .with_context(|| format!("{too_old}; remove its annotation {UNDELETE_ANNOTATION}, which this could not do"))?;
    bail!("{too_old}; upgrade the controllers, or keep the disk with reclaim: Retain and adopt it afterwards")
}
