//! Fences of nodes that are still heard, copies of an agent's data folder, and guards that no client can skip.

use std::fs;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::cloud::{Effect, Fault, Rpc};
use crate::support::cluster::CONTROLLER;
use crate::support::records::{Start, assert_says, is_alive, mounting, on, with};
use crate::support::site::{Site, until};

/// The job `db` runs on `a` with the volume `data`, may move, and outlives a stop until the test makes `may-stop`.
fn lingering_database_on_a(node_timeout: &str) -> (Site, Start) {
    let site = Site::cluster_with(&["a", "b", "d"], &["--node-timeout", node_timeout]);
    site.run_plugin(&[]);
    site.volume("data", json!({}));
    let task = with(site.lingerer(), mounting("data"));
    site.job("db", task.clone(), on("a"));
    site.running("db", 1);
    site.job("db", task, json!({}));
    let start = site.running("db", 1).remove(0);
    (site, start)
}

fn copy_folder(site: &Site, from: &str, to: &str) {
    assert!(Command::new("cp").args(["-a", &site.path(from), &site.path(to)]).status().unwrap().success());
}

/// Starts an agent for node `a` on the data folder of this name.
fn spawn_as_a(site: &mut Site, folder: &str) {
    let server = format!("https://{}", site.address(CONTROLLER));
    let mut agent = site.command(&["agent", "--name", "a", "--server", &server, "--label", "name=a"]);
    agent.args(["--token-file", &site.path("c/join-token"), "--data-dir", &site.path(folder)]);
    site.spawn(folder, agent.args(["--address", "127.0.0.2", "--dns", "off"]));
}

fn is_unique(node: &Value) -> bool {
    node["status"]["conditions"].as_array().unwrap().iter().all(|condition| condition["type"] != "Unique")
}

#[test]
fn a_fenced_node_that_is_heard_stops_its_task_before_the_volume_moves() {
    let (site, user) = lingering_database_on_a("60s");
    site.apply("Node", "a", json!({"fenced": true}));
    site.await_file("stopping");
    site.let_things_happen();
    assert!(site.cloud.calls_of(Rpc::ControllerUnpublishVolume).is_empty());
    assert_eq!(site.starts("db"), std::slice::from_ref(&user));
    site.waits("node/a", "FencedButHeard");

    site.touch("may-stop");
    assert_ne!(site.start_number("db", 2).node, "a");
    assert!(!is_alive(user.pid));
    site.plugin_reads("2/2", "2/2");
}

#[test]
fn a_fenced_node_that_returns_during_the_detach_is_waited_for() {
    let (site, user) = lingering_database_on_a("4s");
    site.signal("a", Signal::STOP);
    site.waits("node/a", "NodeLost");
    site.cloud.declare_dead("a");
    site.cloud.inject(Fault::new(Rpc::ControllerUnpublishVolume, Effect::Hold));
    site.run("fence a");
    site.await_calls(Rpc::ControllerUnpublishVolume, 1);

    site.signal("a", Signal::CONT);
    site.await_file("stopping");
    site.cloud.clear_faults();
    site.await_event("volume/data", "detached from node a");
    site.let_things_happen();
    assert_eq!(site.starts("db"), std::slice::from_ref(&user));

    site.touch("may-stop");
    assert_ne!(site.start_number("db", 2).node, "a");
    assert!(!is_alive(user.pid));
}

#[test]
fn a_copy_of_a_data_folder_is_refused_and_touches_nothing() {
    let mut site = Site::with_disks(&["a"], &[]);
    site.job("web", site.idler(""), json!({}));
    let first = site.running("web", 1);
    let plugin = site.plugin_pid("a");
    copy_folder(&site, "a", "copy");
    spawn_as_a(&mut site, "copy");
    site.job("later", site.idler(""), json!({}));
    assert_says(&site.waits("node/a", "ClonedAgent"), &["127.0.0.2", "copied"]);
    until("the copy says why", || site.log("copy").contains("a --name of its own"));

    // It stays out while the original's agent is down, and at a new leader.
    site.end("a", Signal::KILL);
    site.restart(CONTROLLER);
    until("the new leader refuses the copy", || site.log(CONTROLLER).matches("refused a second agent").count() == 2);
    site.start_again("a");
    site.let_things_happen();
    assert!(!site.log("copy").contains("linked to the leader"));
    assert_eq!(site.running("web", 1), first);
    assert_eq!(site.starts("later").len(), 1);
    assert!(is_alive(plugin));

    site.end("copy", Signal::TERM);
    site.once("node/a", "is unique again", is_unique);
    assert_eq!(site.alive("web"), first);
}

#[test]
fn a_restarted_agent_is_not_taken_for_a_copy() {
    let mut site = Site::cluster(&["a"]);
    for _ in 0..5 {
        site.restart("a");
        site.let_things_happen();
    }
    assert!(!site.log("a").contains("refuses") && !site.log("a").contains("copied"), "{}", site.log("a"));
}

#[test]
fn a_moved_data_folder_gets_its_node_back_through_a_fence() {
    let mut site = Site::cluster_with(&["a"], &["--node-timeout", "4s"]);
    site.job("web", site.idler(""), json!({}));
    site.running("web", 1);
    site.power_off("a");
    // As `mv` does between file systems. A folder that is only renamed is still the same one.
    copy_folder(&site, "a", "moved");
    fs::remove_dir_all(site.path("a")).unwrap();
    spawn_as_a(&mut site, "moved");
    until("the agent names the way through", || site.log("moved").contains("berth fence a"));
    site.waits("node/a", "NodeLost");
    assert_eq!(site.starts("web").len(), 1);

    site.run("fence a");
    site.start_number("web", 2);
    site.ready("node/a");
    site.running("web", 1);
}

#[test]
fn a_data_folder_that_was_renamed_under_a_mounted_volume_is_refused_until_it_is_back() {
    let mut site = Site::with_disks(&["a"], &[]);
    site.volume("data", json!({}));
    site.user("db", "data", json!({}));
    let user = site.running("db", 1);
    site.end("a", Signal::TERM);
    fs::rename(site.path("a"), site.path("renamed")).unwrap();
    spawn_as_a(&mut site, "renamed");
    assert!(!site.exit("renamed").success());
    assert_says(&site.log("renamed"), &[&site.path("a/volumes"), "old name"]);

    fs::rename(site.path("renamed"), site.path("a")).unwrap();
    site.start_again("a");
    site.let_things_happen();
    assert_eq!(site.running("db", 1), user);
}

#[test]
fn no_client_strands_a_volume_or_abandons_a_disk_by_mistake() {
    let site = Site::with_disks(&["a"], &[]);
    site.volume("data", json!({}));
    site.user("db", "data", json!({}));
    let user = site.running("db", 1);
    let drain = site.write_manifest("{kind: Node, apiVersion: berth.dev/v1, metadata: {name: a}, spec: {drain: true}}");
    site.refuses(&["apply", "-f", drain], "nowhere else to go");
    site.refuses(&["delete", "node/a", "--wait=false"], "berth drain a --force");
    let abandon = site.write_manifest(
        "{kind: Volume, apiVersion: berth.dev/v1, spec: {plugin: disks, capacity: 1Mi},
          metadata: {name: data, annotations: {berth.dev/abandon: 'true'}}}",
    );
    site.refuses(&["apply", "-f", abandon], "is not being deleted");
    assert_eq!(site.alive("db"), user);

    site.run("drain a --force");
    assert!(site.alive("db").is_empty());
    site.run("uncordon a");
    site.running("db", 1);
    let drain = site.write_manifest("{kind: Node, apiVersion: berth.dev/v1, metadata: {name: a}, spec: {drain: true}}");
    site.refuses(&["apply", "-f", drain], "nowhere else to go");
}
