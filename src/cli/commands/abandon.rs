//! `berth abandon`.

use std::io::IsTerminal;

use anyhow::bail;
use serde_json::{Value, json};

use crate::api::{
    ABANDON_ANNOTATION, Attachment, AttachmentSpec, ConditionType, DiskState, Kind, Object, Snapshot, Volume,
};
use crate::cli::connect::{Cluster, Session};
use crate::cli::select;
use crate::cli::terminal::out::{note, say};
use crate::cli::terminal::progress;
use crate::client::{Call, Query, path_of};
use crate::words::listed;

/// Give up on an unmount, detach or deletion that can never succeed
///
/// Berth forgets the record without having seen it undone. Check the node and the storage by hand first.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth abandon attachment/NAME
  berth abandon volume/data --force    # one whose deletion is stuck")]
pub struct Options {
    /// An attachment, or volume/NAME, snapshot/NAME or backup/NAME once it is being deleted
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
    let record =
        select::one(&options.words, &[Kind::Attachment, Kind::Volume, Kind::Snapshot, Kind::Backup], &namespace)?;
    let object = client.object(&record).await?;
    let give_up = json!({"metadata": {"annotations": {ABANDON_ANNOTATION: "true"}}});
    let (mut patch, risks) = match &object {
        Object::Attachment(attachment) => (json!({"spec": {"abandoned": true}}), risks(attachment)),
        Object::Volume(volume) if volume.is_deleting() => (give_up, risks_of_keeping(disks_of(volume))),
        Object::Snapshot(snapshot) if snapshot.is_deleting() => {
            (give_up, risks_of_keeping(copy_of(snapshot).into_iter().collect()))
        }
        Object::Backup(backup) if backup.is_deleting() => {
            let stored = backup.status.id.iter().map(|id| format!("restic's snapshot {id}"));
            (give_up, risks_of_keeping(stored.collect()))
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
    if record.kind == Kind::Volume {
        let query = Query::all(Kind::Attachment).within(&record.namespace).field("spec.volume", &record.name);
        for attachment in client.list::<AttachmentSpec>(&query).await? {
            note!(
                "It stays while it is attached to node {}. If that machine is gone, give that up too:",
                attachment.spec.node
            );
            note!("  {}", super::ending::command("abandon", &attachment.reference()));
        }
    }
    Ok(())
}

/// What the storage may have of the volume.
fn disks_of(volume: &Volume) -> Vec<String> {
    let own = match volume.disk_state() {
        DiskState::Creating(creation) => Some(creation.description()),
        state => state.id().map(|id| format!("the disk {id}")),
    };
    own.into_iter().chain(volume.status.may_remain.iter().cloned()).collect()
}

fn copy_of(snapshot: &Snapshot) -> Option<String> {
    let status = &snapshot.status;
    let was_asked_for = status.origin.is_some() || status.may_remain;
    let named = || was_asked_for.then(|| format!("a snapshot named {}", snapshot.name_in_storage()));
    status.external_id.as_ref().map(|id| format!("the snapshot {id}")).or_else(named)
}

fn risks_of_keeping(stored: Vec<String>) -> Vec<String> {
    if stored.is_empty() {
        return vec!["Nothing: the storage holds nothing for it.".into()];
    }
    let risk = |it| format!("The storage may keep {it}, with its data and its cost. Berth will not delete it.");
    stored.iter().map(risk).collect()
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

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;
    use crate::api::Key;

    #[test]
    fn only_a_disk_that_may_exist_is_at_risk() {
        let risks = |status: Value| {
            let mut volume = Volume::new(&Key::new("default", "data"), from_value(json!({"plugin": "p"})).unwrap());
            volume.status = from_value(status).unwrap();
            risks_of_keeping(disks_of(&volume)).concat()
        };
        let creation = json!({"name": "d", "shape": {"accessMode": "SingleNodeWriter", "mode": "Filesystem"}});
        assert!(risks(json!({})).starts_with("Nothing"));
        assert!(risks(json!({"externalId": "d"})).contains("may keep the disk d,"));
        assert!(risks(json!({"creation": creation})).contains("may keep a disk named d,"));
        assert!(risks(json!({"mayRemain": ["a disk named e"]})).contains("may keep a disk named e,"));
    }
}
