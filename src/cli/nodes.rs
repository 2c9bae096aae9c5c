//! `berth cordon`, `uncordon`, `fence`, `unfence` and `abandon`.

use std::io::IsTerminal;

use anyhow::bail;
use serde_json::{Value, json};

use super::connect::{Cluster, Session};
use super::out::{self, note, say};
use super::select;
use super::words::{cause, listed};
use crate::api::*;
use crate::client::Client;

#[derive(clap::Args)]
pub struct Nodes {
    #[arg(value_name = "NODE", required = true)]
    names: Vec<String>,
    #[command(flatten)]
    cluster: Cluster,
}

impl Nodes {
    /// All of them, so that a misspelt name changes none.
    async fn fetch(&self) -> anyhow::Result<(Client, Vec<Node>)> {
        let (Session { client, namespace }, mut nodes) = (self.cluster.session()?, Vec::new());
        for name in self.names.chunks(1) {
            nodes.push(client.get(&select::one(name, &[Kind::Node], &namespace)?.key()).await?);
        }
        Ok((client, nodes))
    }

    async fn set(&self, spec: Value, verb: &str) -> anyhow::Result<Vec<Node>> {
        let (client, nodes) = self.fetch().await?;
        for node in &nodes {
            let patched: Node = client.patch(&node.key(), &json!({"spec": spec})).await?;
            say!("{} {}{verb}", node.reference(), if patched.spec == node.spec { "already " } else { "" });
        }
        Ok(nodes)
    }
}

pub async fn cordon(nodes: Nodes) -> anyhow::Result<()> {
    nodes.set(json!({"unschedulable": true}), "cordoned").await.map(drop)
}

pub async fn uncordon(nodes: Nodes) -> anyhow::Result<()> {
    for node in nodes.set(json!({"unschedulable": false, "drain": false}), "uncordoned").await? {
        if node.spec.fenced {
            out::warn(format_args!("{} is still fenced; `berth unfence {}` ends that", node.reference(), node.name()));
        }
    }
    Ok(())
}

/// Declare that a machine is off, so that its volumes may move without its word
///
/// Power it off, or cut it from its storage, first. If it still runs, a volume can get two writers.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth fence node-2")]
pub struct Fence {
    #[command(flatten)]
    nodes: Nodes,
    /// Even though its agent is still heard
    #[arg(long)]
    force: bool,
}

pub async fn fence(options: Fence) -> anyhow::Result<()> {
    let (_, nodes) = options.nodes.fetch().await?;
    if let Some(alive) = nodes.iter().find(|node| node.status.heartbeating && !node.spec.fenced && !options.force) {
        bail!(
            "{} still sends heartbeats, so it is not off, and a fence could give its volumes a second writer; \
             `berth drain {}` moves them safely, and --force fences it regardless",
            alive.reference(),
            alive.name()
        );
    }
    options.nodes.set(json!({"fenced": true}), "fenced").await.map(drop)
}

pub async fn unfence(nodes: Nodes) -> anyhow::Result<()> {
    nodes.set(json!({"fenced": false}), "unfenced").await.map(drop)
}

/// Give up on an unmount or detach that can never succeed
///
/// Berth forgets the attachment without having seen it undone. Check the node and the storage by hand first.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth get attachments
  berth abandon attachment/NAME")]
pub struct Abandon {
    #[arg(value_name = "ATTACHMENT", required = true, num_args = 1..=2)]
    words: Vec<String>,
    /// Do not ask
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    cluster: Cluster,
}

pub async fn abandon(options: Abandon) -> anyhow::Result<()> {
    let Session { client, namespace } = options.cluster.session()?;
    let record = select::one(&options.words, &[Kind::Attachment], &namespace)?;
    let attachment: Attachment = client.get(&record.key()).await?;
    risks(&attachment).iter().for_each(|line| note!("{line}"));
    if !options.force && !is_confirmed(&attachment.spec.volume)? {
        bail!("nothing was changed; confirm at a terminal, or pass --force");
    }
    let patch = json!({"metadata": {"uid": attachment.uid()}, "spec": {"abandoned": true}});
    client.patch::<AttachmentSpec>(&record.key(), &patch).await?;
    say!("{record} abandoned");
    Ok(())
}

fn risks(attachment: &Attachment) -> Vec<String> {
    let (AttachmentSpec { volume, node, external_id, storage_node, .. }, status) =
        (&attachment.spec, &attachment.status);
    let mut lines =
        vec![format!("{} holds volume/{volume} on node/{node}, and is {}.", attachment.reference(), status.phase)];
    let waiting = status.conditions.iter().find(|condition| condition.status == ConditionStatus::False);
    lines.extend(waiting.map(|condition| format!("It waits: {}", cause(condition))));
    lines.push("At risk if it is abandoned:".into());
    if !status.claims.is_empty() {
        let holders = listed(status.claims.iter().map(|claim| format!("allocation/{}", claim.allocation)));
        lines.push(format!("  - {holders} may still be writing to the volume."));
    }
    if !status.unmounted {
        lines.push(format!(
            "  - The volume may still be mounted on {node}. A second mount elsewhere can corrupt its data."
        ));
    }
    if attachment.spec.attach {
        lines.push(format!(
            "  - The storage may keep the disk {external_id} attached to {storage_node}. Berth will not detach it, and \
             the next attach may fail until you do."
        ));
    }
    if status.unmounted && !attachment.spec.attach {
        lines.push("  - Nothing: the node has unmounted it, and the plugin has no attach step.".into());
    }
    lines
}

fn is_confirmed(volume: &str) -> std::io::Result<bool> {
    let mut answer = String::new();
    if std::io::stdin().is_terminal() {
        note!("Type the volume's name, {volume}, to go on:");
        std::io::stdin().read_line(&mut answer)?;
    }
    Ok(answer.trim() == volume)
}
