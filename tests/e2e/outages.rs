//! Agents and controllers that restart, and machines that fall silent, reboot or are replaced.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::cloud::{Effect, Fault, Rpc};
use crate::support::cluster::CONTROLLER;
use crate::support::records::{Start, is_alive, mounting, nodes_of, on, send, with};
use crate::support::site::{Site, until};

/// The job `db` runs on `a` with the volume `data`, and may move. Silence is noticed within seconds.
fn database_on_a(others: &[&str], plugin_flags: &[&str]) -> (Site, Start) {
    let site = Site::cluster_with(&[&["a"], others].concat(), &["--node-timeout", "4s"]);
    site.run_plugin(plugin_flags);
    site.volume("data", json!({}));
    site.user("db", "data", on("a"));
    site.running("db", 1);
    site.user("db", "data", json!({}));
    let start = site.running("db", 1).remove(0);
    (site, start)
}

fn undo_calls(site: &Site) -> usize {
    let undos = [Rpc::NodeUnpublishVolume, Rpc::NodeUnstageVolume, Rpc::ControllerUnpublishVolume];
    site.cloud.calls().iter().filter(|call| undos.contains(&call.rpc)).count()
}

fn is_clean(site: &Site, node: &str) -> bool {
    let disk = site.disk("data");
    !disk.attached.contains(node) && !disk.staged.contains_key(node) && disk.published.iter().all(|at| at.node != node)
}

#[test]
fn a_restarted_agent_adopts_its_tasks_and_mounts() {
    let (mut site, user) = database_on_a(&[], &[]);
    let plugin = site.plugin_pid("a");
    for signal in [Signal::KILL, Signal::TERM] {
        site.end("a", signal);
        site.start_again("a");
        site.let_things_happen();
        site.plugin_reads("1/1", "1/1");
        assert_eq!((site.running("db", 1), site.plugin_pid("a"), undo_calls(&site)), (vec![user.clone()], plugin, 0));
    }
    site.run("delete job/db");
    until("the adopted mounts are undone", || is_clean(&site, "a"));
}

#[test]
fn an_exit_while_the_agent_is_down_is_reported_with_its_code() {
    let mut site = Site::cluster(&["a"]);
    site.job("web", site.traced("trap 'exit 7' USR1", "sleep 600 & wait"), json!({}));
    let first = site.running("web", 1).remove(0);
    site.end("a", Signal::KILL);
    send(first.pid, Signal::USR1);
    until("it has exited", || !is_alive(first.pid));
    site.start_again("a");
    site.once(&format!("allocation/{}", first.allocation), "shows the exit and the restart", |allocation| {
        let task = &allocation["status"]["tasks"][0];
        task["exitCode"] == 7 && task["restarts"] == 1 && task["state"] == "Running"
    });
}

#[test]
fn an_agent_killed_during_any_node_step_finishes_the_work() {
    let mut site = Site::with_disks(&["a"], &[]);
    site.tune(json!({"timeouts": {"default": "2s"}}));
    site.volume("data", json!({}));
    site.ready("volume/data");
    let steps = [Rpc::NodeStageVolume, Rpc::NodePublishVolume, Rpc::NodeUnpublishVolume, Rpc::NodeUnstageVolume];
    steps.iter().for_each(|step| site.cloud.inject(Fault::new(*step, Effect::HangAfter).times(1)));
    site.user("db", "data", json!({}));
    for step in steps {
        if step == Rpc::NodeUnpublishVolume {
            site.running("db", 1);
            site.run("delete job/db --wait=false");
        }
        site.await_calls(step, 1);
        site.restart("a");
    }
    until("all is undone", || is_clean(&site, "a") && site.list("attachments").is_empty());
    assert_eq!(site.starts("db").len(), 1);
}

#[test]
fn tasks_run_on_and_restart_while_the_controller_is_down() {
    let (mut site, first) = database_on_a(&["b"], &[]);
    site.end(CONTROLLER, Signal::KILL);
    send(first.pid, Signal::KILL);
    let second = site.start_number("db", 2);

    site.start_again(CONTROLLER);
    site.await_port(CONTROLLER);
    let record = format!("allocation/{}", first.allocation);
    site.once(&record, "shows the restart", |allocation| allocation["status"]["tasks"][0]["restarts"] == 1);
    assert_eq!((site.running("db", 1), undo_calls(&site)), (vec![second], 0));
}

#[test]
fn a_controller_killed_during_any_controller_call_finishes_the_work() {
    let mut site = Site::with_disks(&["a"], &[]);
    site.tune(json!({"timeouts": {"default": "2s", "attach": "2s", "detach": "2s"}}));
    let steps = [Rpc::CreateVolume, Rpc::ControllerPublishVolume, Rpc::ControllerUnpublishVolume, Rpc::DeleteVolume];
    steps.iter().for_each(|step| site.cloud.inject(Fault::new(*step, Effect::HangAfter).times(1)));
    site.volume("data", json!({"reclaim": "Delete"}));
    site.user("db", "data", json!({}));
    for step in steps {
        if step == Rpc::ControllerUnpublishVolume {
            site.running("db", 1);
            site.run("delete job/db volume/data --wait=false");
        }
        site.await_calls(step, 1);
        site.restart(CONTROLLER);
        site.await_port(CONTROLLER);
    }
    site.gone("volume/data");
    assert!(site.cloud.disks().is_empty());
}

#[test]
fn a_creation_has_a_deadline_of_its_own() {
    let site = Site::with_disks(&["a"], &[]);
    site.tune(json!({"timeouts": {"default": "20m", "create": "1s"}}));
    site.cloud.inject(Fault::new(Rpc::CreateVolume, Effect::HangAfter).times(1));
    site.volume("data", json!({}));
    site.await_calls(Rpc::CreateVolume, 2);
    site.ready("volume/data");
}

#[test]
fn a_lost_node_keeps_its_volume_and_runs_on_when_it_returns() {
    let (site, user) = database_on_a(&["b", "d"], &[]);
    site.job("web", site.idler(""), on("a"));
    let stateless = site.running("web", 1).remove(0);
    site.job("web", site.idler(""), json!({}));
    site.ready("job/web");

    site.signal("a", Signal::STOP);
    site.comes_to_say("job/db", "NodeLost", &["fenced"]);
    assert_ne!(site.start_number("web", 2).node, "a");
    site.plugin_reads("2/3", "2/3");
    assert_eq!(site.allocations("db")[0]["status"]["phase"], "Lost");

    site.signal("a", Signal::CONT);
    until("what was replaced is stopped", || !is_alive(stateless.pid));
    site.plugin_reads("3/3", "3/3");
    assert_eq!((site.running("db", 1), undo_calls(&site)), (vec![user], 0));
}

#[test]
fn deleting_a_lost_node_or_its_allocation_is_no_fence() {
    let (mut site, user) = database_on_a(&["b", "d"], &[]);
    site.end("a", Signal::KILL);
    site.waits("node/a", "NodeLost");
    site.berth(&["delete", "node/a", &format!("allocation/{}", user.allocation), "--wait=false"]);
    site.copy_waits("db", "VolumeInUse");
    site.let_things_happen();
    assert_eq!((site.starts("db").len(), undo_calls(&site)), (1, 0));

    site.start_again("a");
    assert_ne!(site.start_number("db", 2).node, "a");
    assert!(!is_alive(user.pid));
}

#[test]
fn a_fence_frees_the_volume_and_the_node_cleans_up_when_it_boots() {
    let (mut site, _) = database_on_a(&["b", "d"], &[]);
    site.refuses(&["fence", "a"], "still sends heartbeats");
    site.power_off("a");
    site.waits("node/a", "NodeLost");
    site.run("fence a");
    let moved = site.start_number("db", 2);
    assert_eq!(site.read("data", "nodes"), format!("a\n{}\n", moved.node));
    site.plugin_reads("2/2", "2/2");

    site.start_again("a");
    site.once("node/a", "is heard", |node| node["status"]["heartbeating"] == true);
    site.run("unfence a");
    site.plugin_reads("3/3", "3/3");
    site.user("db", "data", on("a"));
    assert_eq!(site.start_number("db", 3).node, "a");
    assert_eq!(site.read("data", "nodes"), format!("a\n{}\na\n", moved.node));
}

#[test]
fn under_detach_a_silent_node_loses_its_volume_and_stops_its_task_when_it_returns() {
    let (site, user) = database_on_a(&["b", "d"], &[]);
    site.tune(json!({"onNodeLoss": "Detach", "detachAfter": "1h"}));
    site.signal("a", Signal::STOP);
    site.comes_to_say("job/db", "NodeLost", &["1h"]);
    assert_eq!(undo_calls(&site), 0);

    site.cloud.declare_dead("a");
    site.tune(json!({"onNodeLoss": "Detach", "detachAfter": "5s"}));
    let moved = site.start_number("db", 2);
    assert_eq!(site.disk("data").attached, [moved.node.clone()].into());

    site.signal("a", Signal::CONT);
    until("the old writer is stopped and unmounted", || !is_alive(user.pid) && is_clean(&site, "a"));
    assert_eq!(site.running("db", 1), [moved]);
    until("the lost allocation is gone", || site.allocations("db").len() == 1);
}

#[test]
fn detach_means_wait_for_a_plugin_without_an_attach_step() {
    let (site, user) = database_on_a(&["b", "d"], &["--no-attach"]);
    site.tune(json!({"onNodeLoss": "Detach", "detachAfter": "1s"}));
    site.signal("a", Signal::STOP);
    site.comes_to_say("job/db", "NodeLost", &["fenced"]);
    site.let_things_happen();
    assert_eq!(site.starts("db"), [user]);
}

#[test]
fn nothing_moves_when_most_nodes_fall_silent_at_once() {
    let (site, user) = database_on_a(&["b", "d"], &[]);
    site.tune(json!({"onNodeLoss": "Detach", "detachAfter": "1s"}));
    ["a", "b"].iter().for_each(|node| site.signal(node, Signal::STOP));
    ["node/a", "node/b"].iter().for_each(|node| drop(site.waits(node, "MassSilence")));
    site.let_things_happen();
    ["a", "b"].iter().for_each(|node| site.signal(node, Signal::CONT));
    site.plugin_reads("3/3", "3/3");
    assert_eq!((site.running("db", 1), undo_calls(&site)), (vec![user], 0));
}

#[test]
fn a_controller_that_was_frozen_blames_no_node() {
    let (site, user) = database_on_a(&[], &[]);
    // The task times the freeze, which is longer than the node timeout.
    site.job(
        "clock",
        site.traced("until [ -e $SITE/frozen ]; do sleep 0.1; done; sleep 6", "exec sleep 600"),
        json!({}),
    );
    site.ready("job/clock");
    site.signal(CONTROLLER, Signal::STOP);
    site.touch("frozen");
    site.start_number("clock", 1);
    site.signal(CONTROLLER, Signal::CONT);
    site.let_things_happen();
    assert!(!site.run("events --for node/a").contains("NodeLost"));
    assert_eq!(site.running("db", 1), [user]);
}

#[test]
fn a_rebooted_node_hears_from_the_leader_and_mounts_again_before_it_starts_a_task() {
    let (mut site, _) = database_on_a(&[], &[]);
    site.end(CONTROLLER, Signal::KILL);
    let probes = site.cloud.calls_of(Rpc::NodeGetInfo).len();
    site.reboot("a");
    site.await_calls(Rpc::NodeGetInfo, probes + 1);
    assert_eq!((site.starts("db").len(), site.cloud.calls_of(Rpc::NodeStageVolume).len()), (1, 1));

    site.cloud.inject(Fault::new(Rpc::NodePublishVolume, Effect::Hold));
    site.start_again(CONTROLLER);
    site.await_port(CONTROLLER);
    site.await_calls(Rpc::NodePublishVolume, 2);
    site.let_things_happen();
    assert_eq!(site.starts("db").len(), 1);
    site.cloud.clear_faults();
    site.start_number("db", 2);
    assert_eq!(site.read("data", "nodes"), "a\na\n");
}

#[test]
fn another_machine_gets_a_nodes_name_only_after_a_fence() {
    let (mut site, _) = database_on_a(&[], &[]);
    site.power_off("a");
    fs::rename(site.path("a"), site.path("broken-disk")).unwrap();
    site.start_again("a");
    until("the newcomer is refused", || site.log("a").contains("berth fence a"));
    site.waits("node/a", "NodeLost");
    assert_eq!(site.starts("db").len(), 1);

    site.run("fence a");
    site.start_number("db", 2);
    assert_eq!((site.read("data", "nodes"), &site.get("node/a")["spec"]["fenced"]), ("a\na\n".into(), &json!(false)));
}

#[test]
fn a_node_whose_agent_is_down_is_drained_once_it_returns() {
    let (mut site, user) = database_on_a(&["b", "d"], &[]);
    site.end("a", Signal::KILL);
    site.waits("node/a", "NodeLost");
    site.refuses(&["drain", "a", "--timeout", "1s"], "nothing was killed");
    assert_eq!((site.alive("db"), undo_calls(&site)), (vec![user], 0));
    site.start_again("a");
    site.run("drain a --timeout 60s");
    assert!(is_clean(&site, "a") && site.running("db", 1)[0].node != "a");
}

#[test]
fn a_reboot_in_the_middle_of_an_unmount_still_frees_the_volume() {
    let (mut site, _) = database_on_a(&["b"], &[]);
    site.cloud.inject(Fault::new(Rpc::NodeUnstageVolume, Effect::Hang).times(1));
    site.user("db", "data", on("b"));
    site.await_calls(Rpc::NodeUnstageVolume, 1);
    site.reboot("a");
    assert_eq!(site.start_number("db", 2).node, "b");
    assert!(is_clean(&site, "a"));
}

#[test]
fn a_plugin_that_dies_in_a_call_is_restarted_and_asked_again() {
    let site = Site::with_disks(&["a"], &[]);
    let steps = [Rpc::CreateVolume, Rpc::ControllerPublishVolume, Rpc::NodeStageVolume, Rpc::NodePublishVolume];
    steps.iter().for_each(|step| site.cloud.inject(Fault::new(*step, Effect::HangAfter).times(1)));
    site.volume("data", json!({}));
    site.user("db", "data", json!({}));
    for step in steps {
        site.await_calls(step, 1);
        send(site.cloud.calls_of(step)[0].served_by.pid, Signal::KILL);
    }
    site.running("db", 1);
    assert_eq!(site.cloud.disks().len(), 1);
}

#[test]
fn a_task_that_ignores_its_signal_is_killed_before_its_volume_comes_off() {
    let site = Site::with_disks(&["a", "b"], &[]);
    site.volume("data", json!({}));
    let stubborn = with(with(site.lingerer(), mounting("data")), json!({"stopTimeout": "500ms"}));
    site.job("db", stubborn.clone(), on("a"));
    site.running("db", 1);
    site.job("db", stubborn, on("b"));
    site.start_number("db", 2);
    assert_eq!(nodes_of(&site.alive("db")), ["b"]);
}

#[test]
fn a_settled_cluster_writes_nothing() {
    let (site, _) = database_on_a(&["b"], &["--list-published"]);
    site.tune(json!({"probeInterval": "50ms", "driftInterval": "200ms"}));
    site.ready("plugin/disks");
    site.once("volume/data", "shows its usage", |volume| volume["status"]["usage"].is_object());
    let versions = || {
        let records =
            ["nodes", "plugins", "jobs", "allocations", "volumes", "attachments", "events"].map(|kind| site.list(kind));
        records.concat().iter().map(|record| record["metadata"]["resourceVersion"].clone()).collect::<Vec<Value>>()
    };
    // The probes time the quiet spell, which spans several heartbeats and surveys.
    let pass = |probes| site.await_calls(Rpc::Probe, site.cloud.calls_of(Rpc::Probe).len() + probes);
    pass(20);
    let before = versions();
    pass(120);
    assert_eq!(versions(), before);
}
