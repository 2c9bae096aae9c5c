//! Transfers that carry over what a volume holds, or what a snapshot does.

use std::fs;

use berth::api::Reason;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::cluster::{CONTROLLER, text};
use crate::support::data::ODD_FILES;
use crate::support::records::{assert_says, mounting, send, with};
use crate::support::site::{Site, found, until};

/// Counts on from the volume's last line, and acknowledges each line outside the volume.
const COUNT: &str = r#"
number=$(tail -n 1 data/lines 2>/dev/null || true)
while number=$((number + 1)); do echo $number >> data/lines; echo $number >> $SITE/acknowledged; sleep 0.02; done"#;

/// Holds up each rsync but a check of its version, until the test lets it go on.
const GATE: &str =
    r#"[ "$1" = --version ] || { echo $PPID > $SITE/worker; until [ -e $SITE/open ]; do sleep 0.05; done; }"#;

fn transfer(site: &Site, to: Value) {
    site.apply("Transfer", "away", json!({"volume": "data", "to": to}));
}

fn await_phase(site: &Site, phase: &str) -> Value {
    site.once("transfer/away", &format!("is {phase}"), |transfer| transfer["status"]["phase"] == phase)
}

#[test]
#[ignore = "needs data"]
fn a_move_keeps_every_kind_of_file_and_leaves_the_other_copy_running() {
    let site = Site::with_local_disks(&["a", "b", "d"]);
    site.run("cordon d");
    let task = with(site.idler(""), json!({"mounts": [{"template": "data", "path": "data"}]}));
    let template = json!({"name": "data", "spec": {"plugin": "disks", "capacity": "32Mi", "reclaim": "Delete"}});
    site.job("db", task, json!({"count": 2, "volumeTemplates": [template]}));
    let before = site.running("db", 2);
    site.run("uncordon d");
    let first = format!("allocation/{}", before[0].allocation);
    site.inside(&first, ODD_FILES);
    let (files, uid) = (site.inventory(&first), site.get("volume/db-data-0")["metadata"]["uid"].take());

    let moved = site.command(&["move", "volume/db-data-0", "--to-node", "d"]).output().unwrap();
    let said = String::from_utf8_lossy(&moved.stderr);
    assert!(moved.status.success(), "{said}");

    let after = site.running("db", 2);
    assert_eq!((after[0].node.as_str(), &after[1]), ("d", &before[1]));
    assert_eq!(site.inventory(&format!("allocation/{}", after[0].allocation)), files);
    assert_eq!(site.get("volume/db-data-0")["metadata"]["uid"], uid);
    assert_eq!(site.run("apply -f manifest.json"), "job/db unchanged\n");

    let previous = text(&site.list("transfers")[0]["status"]["previous"]);
    assert_eq!(site.visit(&previous, "cat deep/er/*"), "text\n");
    site.run(said.lines().find_map(|line| line.strip_prefix("  berth ")).expect("it says how to delete the old disk"));
    site.has_only(&["db-data-0", "db-data-1"]);
}

#[test]
#[ignore = "needs data"]
fn what_a_job_writes_as_it_stops_arrives_even_with_its_old_size_and_time() {
    let site = Site::with_local_disks(&["a", "b"]);
    site.volume_on("data", "a", json!({}));
    let last_words = "echo new > data/same; touch -d 2001-01-01 data/same; rm -f data/doomed; exit";
    let task = site.traced(&format!("trap '{last_words}' TERM"), "sleep 600 & wait");
    site.job("db", with(task, mounting("data")), json!({}));
    site.running("db", 1);
    site.inside("job/db", "echo old > data/same; touch -d 2001-01-01 data/same data/doomed");
    site.run("move data --to-node b");
    assert_eq!(site.inside("job/db", "ls data; cat data/same"), "same\nnew\n");
}

#[test]
#[ignore = "needs data"]
fn a_move_loses_no_line_when_each_of_its_processes_is_killed() {
    let mut site = Site::with_local_disks(&["a", "b"]);
    // A call that a kill leaves without an answer holds its volume up for this long.
    site.tune(json!({"timeouts": {"default": "5s", "attach": "5s", "detach": "5s"}}));
    site.volume_on("data", "a", json!({}));
    let linger = "touch $SITE/stopping; until [ -e $SITE/may-stop ]; do sleep 0.05; done; exit";
    let task = site.traced(&format!("trap '{linger}' TERM"), COUNT);
    site.job("db", with(with(task, mounting("data")), json!({"stopTimeout": "5m"})), json!({}));
    site.running("db", 1);
    ["a", "b"].iter().for_each(|node| site.wrap(node, "rsync", GATE));
    transfer(&site, json!({"node": "b"}));

    let receiver = found("rsync runs", || fs::read_to_string(site.path("worker")).ok()?.trim().parse().ok());
    send(receiver, Signal::KILL);
    [CONTROLLER, "a", "b"].iter().for_each(|daemon| site.restart(daemon));
    assert_eq!(site.starts("db").len(), 1, "the job runs on while the copy is behind");
    site.touch("open");

    site.await_file("stopping");
    [CONTROLLER, "a", "b"].iter().for_each(|daemon| site.restart(daemon));
    site.touch("may-stop");
    site.await_port(CONTROLLER);
    await_phase(&site, "Done");
    until("db runs on b", || site.alive("db").iter().map(|start| &start.node).eq(["b"]));

    let acknowledged = fs::read_to_string(site.path("acknowledged")).unwrap();
    let lines = site.visit("data", "cat lines");
    assert!(lines.lines().count() >= acknowledged.lines().count());
    assert!(lines.lines().zip(1..).all(|(line, number)| line == number.to_string()), "{lines}");
    let mut numbers: Vec<u64> = acknowledged.lines().map(|line| line.parse().unwrap()).collect();
    numbers.dedup();
    assert!(numbers.is_sorted(), "the job began again from an older line");
}

#[test]
#[ignore = "needs data"]
fn deleting_the_transfer_before_the_switch_leaves_the_job_as_it_was() {
    let site = Site::with_local_disks(&["a", "b"]);
    site.volume_on("data", "a", json!({}));
    site.job("db", with(site.lingerer(), mounting("data")), json!({}));
    let (first, disk) = (site.running("db", 1), site.disk_id("data"));

    site.wrap("b", "rsync", GATE);
    transfer(&site, json!({"node": "b"}));
    site.await_file("worker");
    site.run("delete transfer/away");
    site.has_only(&["data"]);
    assert_eq!(site.running("db", 1), first);

    site.touch("open");
    transfer(&site, json!({"node": "b"}));
    site.await_file("stopping");
    site.run("delete transfer/away");
    site.touch("may-stop");
    assert_eq!(site.start_number("db", 2).node, "a");
    assert_eq!(site.disk_id("data"), disk);
    site.has_only(&["data"]);
}

#[test]
#[ignore = "needs data"]
fn a_block_volume_moves_and_cannot_shrink() {
    let site = Site::with_local_disks(&["a", "b"]);
    site.volume_on("data", "a", json!({"mode": "Block"}));
    site.job("db", with(site.idler(""), mounting("data")), json!({}));
    site.running("db", 1);
    site.inside("job/db", "dd if=/dev/urandom of=data bs=1M seek=7 count=3 conv=fsync,notrunc status=none");
    let digest = site.inside("job/db", "sha256sum data");

    site.refuses(&["move", "data", "--to-node", "b", "--capacity", "32Mi"], "cannot shrink");
    site.run("move data --to-node b");
    assert_eq!(site.running("db", 1)[0].node, "b");
    assert_eq!(site.inside("job/db", "sha256sum data"), digest);
}

#[test]
#[ignore = "needs data"]
fn a_volume_moves_to_a_strict_driver_and_back() {
    let site = Site::with_local_disks(&["a"]);
    let role = json!({"name": "cloud", "type": "Monolith"});
    let task = json!({"name": "plugin", "command": site.cloud.plugin_command(&[]), "csiPlugin": role});
    site.job("cloud", task, json!({"type": "System"}));
    site.ready("job/cloud");
    site.idle_database("a");
    site.inside("job/db", ODD_FILES);
    let files = site.inventory("job/db");

    for plugin in ["cloud", "disks"] {
        site.run(&format!("move data --to-plugin {plugin}"));
        assert_eq!(site.get("volume/data")["spec"]["plugin"], plugin);
        assert_eq!(site.inventory("job/db"), files);
    }
    assert_eq!(site.cloud.disks().len(), 1);
}

#[test]
#[ignore = "needs data"]
fn a_small_target_or_a_missing_rsync_fails_the_move_and_touches_nothing() {
    let site = Site::with_local_disks(&["a", "b"]);
    site.idle_database("a");
    site.inside("job/db", "head -c 20M /dev/urandom > data/large");
    let (first, disk) = (site.running("db", 1), site.disk_id("data"));

    site.refuses(&["move", "data", "--to-node", "nowhere"], "not found");
    transfer(&site, json!({"node": "nowhere"}));
    site.follow_advice("transfer/away", Reason::NeverJoined);
    assert!(site.names("transfers").is_empty());
    site.refuses(&["move", "data", "--to-node", "b", "--capacity", "16Mi"], "NoSpace");
    site.has_only(&["data"]);
    for node in ["a", "b"] {
        site.uninstall(node, "rsync");
        transfer(&site, json!({"node": "b"}));
        await_phase(&site, "Failed");
        assert_says(&site.explained("transfer/away", Reason::ProgramMissing), &["rsync", &format!("node {node}")]);
        site.has_only(&["data"]);
        site.run("delete transfer/away");
        site.wrap(node, "rsync", "true");
    }
    assert_eq!((site.running("db", 1), site.disk_id("data")), (first, disk));
}

#[test]
#[ignore = "needs data"]
fn a_drain_moves_idle_volumes_and_keeps_those_of_one_job_together() {
    let mut site = Site::with_local_disks(&["a", "b", "d"]);
    for volume in ["data", "wal", "idle"] {
        site.volume_on(volume, "a", json!({"reclaim": "Delete"}));
        site.visit(volume, &format!("echo {volume} > name"));
    }
    let mounts = json!({"mounts": [{"volume": "data", "path": "data"}, {"volume": "wal", "path": "wal"}]});
    site.job("db", with(site.idler(""), mounts), json!({}));
    site.running("db", 1);
    site.refuses(&["drain", "a"], "--move-volumes");

    site.run("drain a --move-volumes");
    assert_eq!(site.starts("db").len(), 2);
    site.power_off("a");
    assert_eq!(site.inside("job/db", "cat data/name wal/name"), "data\nwal\n");
    assert_eq!(site.visit("idle", "cat name"), "idle\n");
}

#[test]
#[ignore = "needs data"]
fn a_rollback_gives_the_snapshots_data_on_either_node_and_keeps_the_newer_disk() {
    let site = Site::with_local_disks(&["a", "b"]);
    site.idle_database("a");
    site.inside("job/db", "echo then > data/state");
    site.apply("Snapshot", "earlier", json!({"volume": "data"}));
    site.ready("snapshot/earlier");

    for node in ["a", "b"] {
        site.inside("job/db", "echo now > data/state");
        site.apply("Transfer", node, json!({"volume": "data", "from": {"snapshot": "earlier"}, "to": {"node": node}}));
        site.ready(&format!("transfer/{node}"));
        assert_eq!(site.running("db", 1)[0].node, node);
        assert_eq!(site.inside("job/db", "cat data/state"), "then\n");
        let previous = text(&site.get(&format!("transfer/{node}"))["status"]["previous"]);
        assert_eq!(site.visit(&previous, "cat state"), "now\n");
    }
    assert_eq!(site.names("volumes").len(), 3);
}
