//! Warns of the disks and snapshots that cannot be reached once a node is out of service.

use std::collections::BTreeSet;

use crate::api::{Kind, Name, Node, Ref, Snapshot, Topology, Volume, reaches};
use crate::cli::terminal::out;
use crate::client::{self, Client, Query};
use crate::words::pairs;

/// `going` has the nodes that leave, and any records that are deleted with them.
pub async fn warn(client: &Client, going: &BTreeSet<Ref>) -> client::Result<()> {
    if going.iter().all(|record| record.kind != Kind::Node) {
        return Ok(());
    }
    let nodes: Vec<Node> = client.list(&Query::all(Kind::Node)).await?;
    let volumes: Vec<Volume> = client.list(&Query::all(Kind::Volume)).await?;
    let snapshots: Vec<Snapshot> = client.list(&Query::all(Kind::Snapshot)).await?;
    warnings(going, &nodes, &volumes, &snapshots).into_iter().for_each(out::warn);
    Ok(())
}

/// A disk or a snapshot that only some nodes can reach.
struct Stored<'a> {
    record: Ref,
    plugin: &'a Name,
    places: &'a [Topology],
}

impl<'a> Stored<'a> {
    fn of_volume(volume: &'a Volume) -> Option<Self> {
        // A volume that has an owner goes with it.
        let stays = volume.has_disk() && !volume.is_deleting() && volume.metadata.owner_references.is_empty();
        stays.then(|| Self { record: volume.reference(), plugin: &volume.spec.plugin, places: &volume.status.topology })
    }

    fn of_snapshot(snapshot: &'a Snapshot) -> Option<Self> {
        let origin = snapshot.status.origin.as_ref().filter(|origin| origin.local && !snapshot.is_deleting())?;
        Some(Self { record: snapshot.reference(), plugin: &origin.plugin, places: &origin.topology })
    }

    fn is_anywhere(&self) -> bool {
        reaches(&Topology::new(), self.places)
    }

    fn is_reached_by(&self, node: &Node) -> bool {
        node.plugin(self.plugin).is_some_and(|plugin| reaches(&plugin.storage.topology, self.places))
    }
}

fn warnings(going: &BTreeSet<Ref>, nodes: &[Node], volumes: &[Volume], snapshots: &[Snapshot]) -> Vec<String> {
    let (leaving, others): (Vec<_>, Vec<_>) = nodes.iter().partition(|node| going.contains(&node.reference()));
    let is_in_service = |node: &Node| node.is_ready() && !node.is_draining() && !node.spec.fenced;
    let stored = volumes.iter().filter_map(Stored::of_volume).chain(snapshots.iter().filter_map(Stored::of_snapshot));
    let mut staying = Vec::new();
    let mut unplaced = Vec::new();
    for it in stored.filter(|it| !it.is_anywhere() && !going.contains(&it.record)) {
        let name = format!("{} in namespace {}", it.record, it.record.namespace);
        match leaving.iter().find(|node| it.is_reached_by(node)) {
            Some(_) if others.iter().any(|node| is_in_service(node) && it.is_reached_by(node)) => {}
            Some(node) => staying.push(format!("{name}, on {}", node.reference())),
            None => {
                // A node whose plugin has stopped, as after a drain, no longer says where it is.
                let may_have_it = |node: &&Node| !is_in_service(node) && node.plugin(it.plugin).is_none();
                if leaving.iter().any(may_have_it) && !others.iter().any(|node| it.is_reached_by(node)) {
                    let places: Vec<_> = it.places.iter().take(3).map(pairs).collect();
                    unplaced.push(format!("{name}, in {}", places.join(" or ")));
                }
            }
        }
    }
    let lists = [
        ("these disks and snapshots stay behind, and no other node in service can reach them", staying),
        ("no node can reach these disks and snapshots, so they may be on a node that is leaving", unplaced),
    ];
    let lists = lists.into_iter().filter(|(_, names)| !names.is_empty());
    lists.map(|(what, names)| format!("{what}:{}", out::indented(names))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::api::{ConditionType, Key, NodeSpec, SnapshotSpec, Timestamp};

    fn node(name: &str, zone: &str) -> Node {
        let mut node = Node::new(&Key::global(name), NodeSpec::default());
        let plugin = json!({"name": "p", "healthy": true, "id": name, "topology": {"zone": zone}});
        node.status.plugins.push(from_value(plugin).unwrap());
        node.status.conditions.set(ConditionType::Ready, Ok(()), Timestamp::default());
        node
    }

    fn volume(name: &str, topology: Value) -> Volume {
        let mut volume = Volume::new(&Key::new("default", name), from_value(json!({"plugin": "p"})).unwrap());
        volume.status = from_value(json!({"externalId": name, "topology": topology})).unwrap();
        volume
    }

    fn snapshot(name: &str, local: bool) -> Snapshot {
        let mut snapshot = Snapshot::new(&Key::new("default", name), SnapshotSpec::default());
        snapshot.status.origin =
            from_value(json!({"plugin": "p", "topology": [{"zone": "x"}], "local": local})).unwrap();
        snapshot
    }

    fn said(leaving: &[&Node], others: &[&Node], volumes: &[Volume], snapshots: &[Snapshot]) -> String {
        let going = leaving.iter().map(|node| node.reference()).collect();
        let nodes: Vec<_> = leaving.iter().chain(others).map(|node| Node::clone(node)).collect();
        warnings(&going, &nodes, volumes, snapshots).concat()
    }

    #[test]
    fn only_what_no_other_node_reaches_is_named() {
        let volumes = [
            volume("here", json!([{"zone": "x"}])),
            volume("both", json!([{"zone": "x"}, {"zone": "y"}])),
            volume("far", json!([{"zone": "z"}])),
            volume("anywhere", json!([])),
        ];
        let snapshots = [snapshot("local", true), snapshot("remote", false)];
        let said = said(&[&node("a", "x")], &[&node("b", "y")], &volumes, &snapshots);
        let names: Vec<_> = said.lines().skip(1).map(str::trim).collect();
        assert_eq!(
            names,
            ["volume/here in namespace default, on node/a", "snapshot/local in namespace default, on node/a"]
        );
    }

    #[test]
    fn a_neighbour_counts_only_while_it_stays_in_service() {
        let volumes = [volume("data", json!([{"zone": "x"}]))];
        let (a, mut b) = (node("a", "x"), node("b", "x"));
        assert_eq!(said(&[&a], &[&b], &volumes, &[]), "");
        assert!(said(&[&a, &b], &[], &volumes, &[]).contains("volume/data"));
        b.spec.drain = true;
        assert!(said(&[&a], &[&b], &volumes, &[]).contains("volume/data"));
    }

    #[test]
    fn a_drained_node_may_have_what_no_node_reaches() {
        let mut drained = node("a", "x");
        drained.spec.drain = true;
        drained.status.plugins.clear();
        let volumes = [volume("data", json!([{"zone": "x"}])), volume("other", json!([{"zone": "y"}]))];
        let said = said(&[&drained], &[&node("b", "y")], &volumes, &[]);
        assert!(said.ends_with("leaving:\n  volume/data in namespace default, in zone=x"), "{said}");
    }

    #[test]
    fn a_long_list_is_cut_short() {
        let volumes: Vec<_> = (0..500).map(|n| volume(&format!("v{n}"), json!([{"zone": "x"}]))).collect();
        let said = said(&[&node("a", "x")], &[], &volumes, &[]);
        assert!(said.lines().count() == 12 && said.ends_with("and 490 more"), "{said}");
    }
}
