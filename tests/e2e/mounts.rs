//! Who may share a volume, and how it appears to a task.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use serde_json::{Value, json};

use crate::support::cloud::Rpc;
use crate::support::records::{assert_says, mounting, nodes_of, on, with};
use crate::support::site::Site;

fn with_volume(nodes: &[&str], spec: Value) -> Site {
    let site = Site::with_disks(nodes, &[]);
    site.volume("data", spec);
    site.ready("volume/data");
    site
}

fn mount(more: Value) -> Value {
    json!({"mounts": [with(json!({"volume": "data", "path": "data"}), more)]})
}

#[test]
fn a_single_writer_admits_the_next_user_only_when_the_first_has_gone() {
    let site = with_volume(&["a", "b"], json!({}));
    site.user("first", "data", on("a"));
    let first = site.running("first", 1).remove(0);
    for (job, node) in [("neighbour", "a"), ("stranger", "b")] {
        site.user(job, "data", on(node));
        assert_says(&site.copy_waits(job, "VolumeInUse"), &[&first.allocation]);
    }
    site.run("delete jobs first neighbour");
    site.running("stranger", 1);
}

#[test]
fn sharers_on_one_node_stage_once_and_move_together() {
    for flags in [&[][..], &["--no-single-node-modes"]] {
        let site = Site::with_disks(&["a", "b"], flags);
        site.volume("data", json!({"accessMode": "SingleNodeMultiWriter"}));
        site.user("web", "data", json!({"count": 3}));
        let node = site.running("web", 3).remove(0).node;
        assert_eq!(nodes_of(&site.alive("web")), [&node; 3]);
        assert_eq!((site.cloud.calls_of(Rpc::NodeStageVolume).len(), site.disk("data").published.len()), (1, 3));

        site.run("scale job/web --replicas 2");
        site.running("web", 2);
        assert!(site.cloud.calls_of(Rpc::NodeUnstageVolume).is_empty());
        site.berth(&["drain", &node, "--timeout", "60s"]);
        assert!(site.running("web", 2).iter().all(|copy| copy.node != node));
    }
}

#[test]
fn many_nodes_write_to_a_multi_writer_volume() {
    let site = with_volume(&["a", "b"], json!({"accessMode": "MultiNodeMultiWriter"}));
    site.user("web", "data", json!({"count": 4}));
    assert_eq!(nodes_of(&site.running("web", 4)), ["a", "a", "b", "b"]);
    assert_eq!((site.read("data", "nodes").lines().count(), site.list("attachments").len()), (4, 2));
}

#[test]
fn a_block_volume_is_a_device_at_the_mount_path() {
    let site = with_volume(&["a"], json!({"mode": "Block"}));
    site.job("raw", with(site.idler("printf sector > data"), mounting("data")), json!({}));
    site.running("raw", 1);
    assert_eq!(site.read("data", "device"), "sector");
    assert!(site.cloud.calls_of(Rpc::NodePublishVolume)[0].capability.as_ref().unwrap().block);
}

#[test]
fn edited_mount_flags_take_effect_at_the_next_mount() {
    let site = with_volume(&["a"], json!({"fsType": "xfs", "mountFlags": ["noatime"]}));
    site.user("db", "data", json!({}));
    let user = site.running("db", 1);
    site.volume("data", json!({"fsType": "xfs", "mountFlags": ["discard"]}));
    site.ready("volume/data");
    assert_eq!(site.alive("db"), user);
    site.run("rollout restart job/db");
    site.start_number("db", 2);
    for rpc in [Rpc::NodeStageVolume, Rpc::NodePublishVolume] {
        let asked = site.cloud.calls_of(rpc).into_iter().filter_map(|call| call.capability);
        let asked: Vec<_> = asked.map(|it| format!("{} {}", it.fs_type, it.mount_flags.join(","))).collect();
        assert_eq!(asked, ["xfs noatime", "xfs discard"]);
    }
}

#[test]
fn a_sub_path_is_made_and_cannot_leave_the_volume() {
    let site = with_volume(&["a"], json!({"accessMode": "SingleNodeMultiWriter"}));
    let writer = |sub_path: &str| with(site.idler("echo here > data/mark"), mount(json!({"subPath": sub_path})));
    site.job("inside", writer("deep/er"), json!({}));
    site.running("inside", 1);
    assert_eq!(site.read("data", "deep/er/mark"), "here\n");

    let manifest = format!("kind: Job\nmetadata: {{name: up}}\nspec: {}", json!({"tasks": [writer("../up")]}));
    site.refuses(&["apply", "-f", site.write_manifest(&manifest)], "subPath");
    fs::create_dir(site.path("outside")).unwrap();
    symlink(site.path("outside"), site.cloud.data(&site.disk_id("data")).join("link")).unwrap();
    site.job("linked", writer("link/sub"), json!({}));
    assert_says(&site.copy_waits("linked", "StartFailed"), &["link"]);
    assert_eq!(fs::read_dir(site.path("outside")).unwrap().count(), 0);
}

/// The test plugin's mounts are links, which only a mount namespace can make read-only.
mod needs_root {
    use super::*;

    fn reader(site: &Site, job: &str, read_only: bool, more: Value) {
        let task = site.idler("if touch data/written; then exit 1; fi; ls data");
        site.job(job, with(task, mount(json!({"readOnly": read_only}))), more);
    }

    #[test]
    #[ignore = "needs root"]
    fn reader_modes_are_read_only_whatever_the_task_asks() {
        let site = with_volume(&["a", "b"], json!({"accessMode": "MultiNodeReader"}));
        reader(&site, "readers", false, json!({"count": 2}));
        assert_eq!(nodes_of(&site.running("readers", 2)), ["a", "b"]);
        assert!(site.disk("data").published.iter().all(|mount| mount.read_only));

        let site = with_volume(&["a"], json!({"accessMode": "SingleNodeReader"}));
        reader(&site, "first", false, json!({}));
        site.running("first", 1);
        reader(&site, "second", true, json!({}));
        site.copy_waits("second", "VolumeInUse");
    }

    #[test]
    #[ignore = "needs root"]
    fn one_writer_shares_with_readers_but_not_with_a_second_writer() {
        let site = with_volume(&["a", "b"], json!({"accessMode": "MultiNodeSingleWriter"}));
        reader(&site, "readers", true, json!({"count": 2}));
        site.user("first", "data", on("a"));
        site.running("first", 1);
        let readers = site.running("readers", 2);
        site.user("second", "data", on("b"));
        site.copy_waits("second", "VolumeInUse");
        site.run("delete job/first");
        site.running("second", 1);
        assert_eq!(site.alive("readers"), readers);
    }

    #[test]
    #[ignore = "needs root"]
    fn the_owner_gets_the_root_folder_and_nothing_under_it() {
        let site = with_volume(&["a"], json!({"owner": "1234:1235"}));
        let root = site.cloud.data(&site.disk_id("data"));
        fs::write(root.join("old"), "").unwrap();
        let task = json!({
            "name": "main", "user": "1234:1235", "command": ["touch", "/berth-test-data/new"],
            "mounts": [{"volume": "data", "path": "/berth-test-data"}],
        });
        site.job("db", task, json!({"type": "Batch"}));
        site.wait("job/db", "condition=Complete");
        let owner = |name| root.join(name).metadata().map(|file| (file.uid(), file.gid())).unwrap();
        assert_eq!([".", "new", "old"].map(owner), [(1234, 1235), (1234, 1235), (0, 0)]);
    }
}
