//! `berth cordon`, `uncordon`, `fence` and `unfence`.

use anyhow::bail;
use serde_json::{Value, json};

use crate::api::{FORCE_DRAIN_ANNOTATION, Kind, Node, OWN_FENCE_ANNOTATION};
use crate::cli::connect::{Cluster, Session};
use crate::cli::select;
use crate::cli::terminal::out::{self, say};
use crate::client::Client;

#[derive(clap::Args)]
pub struct Nodes {
    #[arg(value_name = "NODE", required = true)]
    names: Vec<String>,
    #[command(flatten)]
    cluster: Cluster,
}

impl Nodes {
    /// Fetches every named node before any is changed, so that a misspelt name changes none.
    async fn fetch(&self) -> anyhow::Result<(Client, Vec<Node>)> {
        let (Session { client, namespace }, mut nodes) = (self.cluster.session()?, Vec::new());
        for name in self.names.chunks(1) {
            nodes.push(client.get(&select::one(name, &[Kind::Node], &namespace)?.key()).await?);
        }
        Ok((client, nodes))
    }

    async fn set(&self, patch: Value, verb: &str) -> anyhow::Result<Vec<Node>> {
        let (client, nodes) = self.fetch().await?;
        for node in &nodes {
            let patched: Node = client.patch(&node.key(), &patch).await?;
            let is_same = patched.spec == node.spec && patched.is_fenced_by_policy() == node.is_fenced_by_policy();
            say!("{} {}{verb}", node.reference(), if is_same { "already " } else { "" });
        }
        Ok(nodes)
    }
}

pub async fn cordon(nodes: Nodes) -> anyhow::Result<()> {
    nodes.set(json!({"spec": {"unschedulable": true}}), "cordoned").await.map(drop)
}

pub async fn uncordon(nodes: Nodes) -> anyhow::Result<()> {
    let patch = json!({
        "metadata": {"annotations": {FORCE_DRAIN_ANNOTATION: null}},
        "spec": {"unschedulable": false, "drain": false},
    });
    for node in nodes.set(patch, "uncordoned").await? {
        if node.spec.fenced {
            out::warn(format_args!("{} is still fenced; `berth unfence {}` ends that", node.reference(), node.name()));
        }
    }
    Ok(())
}

/// Declare that a machine is off, so that its volumes may move without its word
///
/// Power it off, or cut it from its storage, first. If it still runs and is not heard, a volume can get two writers.
/// A fenced node that is heard stops its tasks, and keeps each volume until it has unmounted it. This fence stays
/// until `berth unfence`, also where a FencePolicy had fenced the node first.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth fence node-2")]
pub struct Fence {
    #[command(flatten)]
    nodes: Nodes,
    /// Even though its agent is still heard. Its tasks are then stopped at once
    #[arg(long)]
    force: bool,
}

pub async fn fence(options: Fence) -> anyhow::Result<()> {
    let (_, nodes) = options.nodes.fetch().await?;
    if let Some(alive) = nodes.iter().find(|node| node.status.heartbeating && !node.spec.fenced && !options.force) {
        bail!(
            "{} still sends heartbeats, so it is not off, and a fence would stop all its tasks at once; \
             `berth drain {}` moves them in order, and --force fences it regardless",
            alive.reference(),
            alive.name()
        );
    }
    let patch = json!({"metadata": {"annotations": {OWN_FENCE_ANNOTATION: "true"}}, "spec": {"fenced": true}});
    options.nodes.set(patch, "fenced").await.map(drop)
}

pub async fn unfence(nodes: Nodes) -> anyhow::Result<()> {
    nodes.set(json!({"spec": {"fenced": false}}), "unfenced").await.map(drop)
}
