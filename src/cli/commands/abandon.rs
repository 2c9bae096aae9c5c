//! `berth abandon`.

use std::io::IsTerminal;

use anyhow::bail;
use serde_json::{Value, json};

use crate::api::{ABANDON_ANNOTATION, Attachment, AttachmentSpec, ConditionType, Kind, Object};
use crate::cli::connect::{Cluster, Session};
use crate::cli::select;
use crate::cli::terminal::out::{note, say};
use crate::cli::terminal::progress;
use crate::client::{Call, path_of};
use crate::words::listed;

/// Give up on an unmount, detach or deletion that can never succeed
///
/// Berth forgets the record without having seen it undone. Check the node and the storage by hand first.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth abandon attachment/NAME
  berth abandon volume/data --force    # one whose deletion is stuck")]
pub struct Options {
    /// An attachment, or volume/NAME or snapshot/NAME once it is being deleted
    #[arg(value_name = "RECORD", required = true, num_args = 1..=2)]
    words: Vec<String>,
    /// Do not ask
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    cluster: Cluster,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let Session { client, namespace } = options.cluster.session()?;
    let record = select::one(&options.words, &[Kind::Attachment, Kind::Volume, Kind::Snapshot], &namespace)?;
    let object = client.object(&record).await?;
    let left_behind = |what, id: Option<&str>| {
        let id = id.map(|id| format!(" {id}")).unwrap_or_default();
        let patch = json!({"metadata": {"annotations": {ABANDON_ANNOTATION: "true"}}});
        (
            patch,
            vec![format!("The storage may keep the {what}{id}, with its data and its cost. Berth will not delete it.")],
        )
    };
    let (mut patch, risks) = match &object {
        Object::Attachment(attachment) => (json!({"spec": {"abandoned": true}}), risks(attachment)),
        Object::Volume(volume) if volume.is_deleting() => left_behind("disk", volume.disk().map(AsRef::as_ref)),
        Object::Snapshot(snapshot) if snapshot.is_deleting() => {
            left_behind("snapshot", snapshot.status.external_id.as_deref())
        }
        _ => bail!("{record} is not being deleted, so there is nothing to give up on"),
    };
    if let Some(why) = progress::unmet(&object, ConditionType::Ready) {
        note!("{record} is waiting: {why}");
    }
    note!("At risk if {record} is abandoned:");
    risks.iter().for_each(|risk| note!("  - {risk}"));
    if !options.force && !is_confirmed()? {
        bail!("nothing was changed; confirm at a terminal, or pass --force");
    }
    patch["metadata"]["uid"] = json!(object.metadata().uid);
    client.json::<Value>(Call::merge_patch(path_of(&record), &patch)).await?;
    say!("{record} abandoned");
    Ok(())
}

fn risks(attachment: &Attachment) -> Vec<String> {
    let (AttachmentSpec { volume, node, external_id, storage_node, .. }, status) =
        (&attachment.spec, &attachment.status);
    let mut risks = Vec::new();
    if !status.claims.is_empty() {
        let allocations = listed(status.claims.iter().map(|claim| format!("allocation/{}", claim.allocation)));
        risks.push(format!("{allocations} may still be writing to volume/{volume}."));
    }
    if !status.unmounted {
        risks.push(format!(
            "volume/{volume} may still be mounted on {node}. A second mount elsewhere can corrupt its data."
        ));
    }
    if attachment.spec.attach {
        risks.push(format!(
            "The storage may keep the disk {external_id} attached to {storage_node}. Berth will not detach it, and the \
             next attach may fail until you do."
        ));
    }
    if risks.is_empty() {
        risks.push(format!("Nothing: {node} has unmounted it, and the plugin has no attach step."));
    }
    risks
}

fn is_confirmed() -> std::io::Result<bool> {
    let mut answer = String::new();
    if std::io::stdin().is_terminal() {
        note!("Type \"abandon\" to go on:");
        std::io::stdin().read_line(&mut answer)?;
    }
    Ok(answer.trim() == "abandon")
}
