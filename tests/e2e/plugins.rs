//! A plugin's health, its counts, and the order in which it comes and goes.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use crate::support::cloud::{Effect, Fault, Rpc};
use crate::support::cluster::text;
use crate::support::records::{is_alive, mounting, nodes_of, on, send, with};
use crate::support::site::{Site, until};

/// The steps that were taken on volumes, without repeats.
fn steps(site: &Site) -> Vec<Rpc> {
    let calls = site.cloud.calls().into_iter().filter(|call| !call.volume.is_empty());
    let mut steps: Vec<_> = calls.map(|call| call.rpc).filter(|rpc| *rpc != Rpc::NodeGetVolumeStats).collect();
    steps.dedup();
    steps
}

#[test]
fn health_follows_the_socket_and_the_process_without_waiting_for_a_probe() {
    let site = Site::cluster(&["a"]);
    site.tune(json!({"probeInterval": "1h", "timeouts": {"start": "1h"}}));
    site.plugin_job("disks", "Monolith", &["--gate", "socket"], json!({}));
    let pid = site.plugin_pid("a");
    site.copy_waits("disks", "PluginStarting");
    site.plugin_reads("0/1", "0/1");

    site.cloud.open_gate("socket");
    let plugin = site.plugin_reads("1/1", "1/1");
    assert_eq!(plugin["status"]["version"], "1.0.0", "the fingerprint comes with the health");
    assert_eq!(plugin["status"]["attachRequired"], true);

    // The restarted process stays behind the gate, so the unhealthy state lasts.
    site.cloud.edit_script(|script| script.open_gates.clear());
    send(pid, Signal::KILL);
    site.plugin_reads("0/1", "0/1");
    site.cloud.open_gate("socket");
    site.plugin_reads("1/1", "1/1");
}

#[test]
fn a_frozen_plugin_is_unhealthy_once_its_probe_times_out() {
    let site = Site::with_disks(&["a"], &[]);
    site.tune(json!({"probeInterval": "100ms", "timeouts": {"probe": "1s"}}));
    let pid = site.plugin_pid("a");
    send(pid, Signal::STOP);
    site.plugin_reads("0/1", "0/1");
    site.waits("plugin/disks", "PluginUnhealthy");
    send(pid, Signal::CONT);
    site.plugin_reads("1/1", "1/1");
    assert_eq!(site.plugin_pid("a"), pid);
}

#[test]
fn a_plugin_that_never_answers_is_restarted() {
    let site = Site::cluster(&["a"]);
    site.tune(json!({"timeouts": {"start": "1s"}}));
    site.plugin_job("disks", "Monolith", &["--gate", "socket"], json!({}));
    let first = site.plugin_pid("a");
    until("it is ended", || !is_alive(first));
    site.cloud.open_gate("socket");
    site.tune(json!({}));
    site.plugin_reads("1/1", "1/1");
}

#[test]
fn expected_counts_are_right_before_any_answer_and_a_plugin_goes_with_its_jobs() {
    let site = Site::cluster(&["a", "b", "d"]);
    site.plugin_job("controllers", "Controller", &["--gate", "never"], json!({"count": 2}));
    site.plugin_job("nodes", "Node", &["--gate", "never"], json!({}));
    let plugin = site.plugin_reads("0/2", "0/3");
    assert!(plugin["status"]["provider"].is_null());
    until("all five have started", || site.cloud.instances().len() == 5);

    site.run("delete jobs controllers nodes");
    site.gone("plugin/disks");
    until("no instance is left", || site.cloud.instances().is_empty());
    assert!(site.cloud.calls().is_empty());
}

#[test]
fn attach_precedes_mount_after_a_scale_down_and_waits_while_no_controller_runs() {
    let site = Site::cluster(&["a", "b"]);
    site.plugin_job("controllers", "Controller", &[], json!({"count": 2}));
    site.plugin_job("nodes", "Node", &[], json!({}));
    site.plugin_reads("2/2", "2/2");
    site.volume("data", json!({}));
    site.ready("volume/data");

    site.run("scale job/controllers --replicas 1");
    site.plugin_reads("1/1", "2/2");
    until("the second has exited", || site.cloud.instances().len() == 3);
    site.user("first", "data", json!({}));
    site.running("first", 1);
    let up = [Rpc::ControllerPublishVolume, Rpc::NodeStageVolume, Rpc::NodePublishVolume];
    assert_eq!(steps(&site)[1..], up);
    site.run("delete job/first");
    until("the volume is free", || site.list("attachments").is_empty());

    site.run("scale job/controllers --replicas 0");
    assert_eq!(site.plugin_reads("0/0", "2/2")["status"]["attachRequired"], true);
    until("the last has exited", || site.cloud.instances().len() == 2);
    let before = steps(&site).len();
    site.user("second", "data", json!({}));
    until("the job says why it waits", || site.get("job/second")["status"].to_string().contains("controller"));
    site.let_things_happen();
    assert_eq!((steps(&site).len(), site.starts("second")), (before, vec![]));

    site.run("scale job/controllers --replicas 1");
    site.running("second", 1);
    assert_eq!(steps(&site)[before..], up);
}

#[test]
fn a_cordoned_node_still_serves_controller_calls() {
    let site = Site::cluster(&["a", "b"]);
    site.plugin_job("controllers", "Controller", &[], on("a"));
    site.plugin_job("nodes", "Node", &[], json!({}));
    site.plugin_reads("1/1", "2/2");
    site.run("cordon a");
    site.volume("data", json!({}));
    site.user("db", "data", json!({}));
    assert_eq!(nodes_of(&site.running("db", 1)), ["b"]);
    site.plugin_reads("1/1", "2/2");
}

#[test]
fn a_detach_that_never_answers_blocks_no_deletion_and_is_repeated() {
    let site = Site::with_disks(&["a", "b"], &[]);
    site.tune(json!({"timeouts": {"detach": "1s"}}));
    site.volume("data", json!({}));
    site.job("first", with(site.lingerer(), mounting("data")), on("a"));
    site.running("first", 1);
    site.cloud.inject(Fault::new(Rpc::ControllerUnpublishVolume, Effect::HangAfter));

    site.run("delete job/first --wait=false");
    site.await_file("stopping");
    site.let_things_happen();
    assert_eq!(steps(&site).last(), Some(&Rpc::NodePublishVolume), "nothing is undone under a live task");

    site.touch("may-stop");
    site.await_calls(Rpc::ControllerUnpublishVolume, 2);
    site.gone("job/first");
    let first = &site.cloud.calls_of(Rpc::ControllerUnpublishVolume)[0];
    assert!(first.deadline.is_some_and(|deadline| deadline <= Duration::from_secs(1)), "{first:?}");
    let status = &site.list("attachments")[0]["status"];
    assert_eq!(status["phase"], "Detaching");
    assert!(status["attempts"].as_u64() >= Some(1) && status["lastError"].is_string(), "{status}");

    site.cloud.clear_faults();
    site.user("second", "data", on("b"));
    site.running("second", 1);
    assert_eq!(site.disk("data").attached, ["b".into()].into());
}

#[test]
fn a_hung_call_holds_up_only_its_own_volume() {
    let site = Site::with_disks(&["a"], &[]);
    site.volume("stuck", json!({}));
    site.volume("free", json!({}));
    site.cloud.inject(Fault::new(Rpc::ControllerPublishVolume, Effect::Hold).on_volume(&site.disk_id("stuck")));
    site.user("waiting", "stuck", json!({}));
    site.await_calls(Rpc::ControllerPublishVolume, 1);
    site.user("working", "free", json!({}));
    site.running("working", 1);
    assert_eq!(site.starts("waiting"), []);
    site.cloud.clear_faults();
    site.running("waiting", 1);
}

#[test]
fn an_attach_that_lands_after_its_deadline_is_still_undone() {
    let site = Site::with_disks(&["a"], &[]);
    site.tune(json!({"timeouts": {"attach": "2s"}}));
    site.volume("data", json!({}));
    site.cloud.inject(Fault::new(Rpc::ControllerPublishVolume, Effect::LandLate(Duration::from_millis(2300))));
    site.user("db", "data", json!({}));
    site.await_calls(Rpc::ControllerPublishVolume, 1);
    site.run("delete job/db");
    until("the volume is free", || site.list("attachments").is_empty());
    let began = |rpc| site.cloud.calls_of(rpc).last().unwrap().began;
    assert!(began(Rpc::ControllerUnpublishVolume) > began(Rpc::ControllerPublishVolume) + Duration::from_millis(2300));
    assert!(site.disk("data").attached.is_empty());
}

#[test]
fn a_drain_keeps_the_counts_true_and_stops_the_plugin_last() {
    let site = Site::with_disks(&["a", "b", "d"], &[]);
    site.volume("data", json!({}));
    site.job("db", with(site.lingerer(), mounting("data")), json!({}));
    let node = site.running("db", 1).remove(0).node;
    let record = format!("node/{node}");
    let plugin = site.plugin_pid(&node);
    site.plugin_reads("3/3", "3/3");

    site.cloud.inject(Fault::new(Rpc::NodeUnstageVolume, Effect::Hold));
    site.refuses(&["drain", &node, "--timeout", "1s"], "nothing was killed");
    site.await_file("stopping");
    site.plugin_reads("2/2", "2/2");
    assert_eq!(site.alive("db").len(), 1);
    site.touch("may-stop");
    site.await_calls(Rpc::NodeUnstageVolume, 1);
    site.copy_waits("disks", "Retiring");
    assert!(is_alive(plugin));

    site.cloud.clear_faults();
    site.berth(&["drain", &node, "--timeout", "60s"]);
    assert!(!is_alive(plugin) && !site.disk("data").attached.contains(&node));
    assert_ne!(site.running("db", 1)[0].node, node);
    site.await_event("plugin/disks", "nodes 2/2");

    let healthy_events = || {
        let events = site.list("events").into_iter();
        let healthy =
            events.filter(|event| event["reason"] == "PluginHealthy" && event["involvedObject"]["name"] == node);
        healthy.filter_map(|event| event["count"].as_u64()).sum::<u64>()
    };
    let before = healthy_events();
    site.berth(&["uncordon", &node]);
    site.plugin_reads("3/3", "3/3");
    until("the node's events show the plugin healthy again", || healthy_events() > before);
    site.await_event(&record, "plugin disks is healthy");
}

#[test]
fn deleting_one_plugin_instance_replaces_it_under_its_consumers() {
    let site = Site::with_disks(&["a", "b"], &[]);
    site.volume("data", json!({}));
    site.user("db", "data", on("a"));
    let user = site.running("db", 1);
    let old = site.plugin_pid("a");
    let instance = site.allocations("disks").into_iter().find(|copy| copy["spec"]["node"] == "a").unwrap();
    site.berth(&["delete", "allocation", &text(&instance["metadata"]["name"]), "--timeout=60s"]);
    site.plugin_reads("2/2", "2/2");
    assert_ne!(site.plugin_pid("a"), old);
    assert_eq!(site.alive("db"), user);
}

#[test]
fn a_controller_without_attach_is_required_but_never_asked_to_attach() {
    let site = Site::with_disks(&["a"], &["--no-attach", "--no-stage"]);
    let status = &site.plugin_reads("1/1", "1/1")["status"];
    assert_eq!((&status["controllerRequired"], &status["attachRequired"]), (&json!(true), &json!(false)));
    site.volume("data", json!({}));
    site.user("db", "data", json!({}));
    site.running("db", 1);
    assert_eq!(steps(&site), [Rpc::CreateVolume, Rpc::NodePublishVolume]);
}

#[test]
fn a_plugin_without_a_controller_mounts_adopted_disks_and_creates_none() {
    let site = Site::cluster(&["a"]);
    site.plugin_job("nodes", "Node", &["--no-controller"], json!({}));
    site.cloud.add_disk("share", 1 << 20);
    site.volume("data", json!({"externalId": "share"}));
    site.user("db", "data", json!({}));
    site.running("db", 1);
    site.volume("new", json!({}));
    site.comes_to_say("volume/new", "Refused", &["spec.externalId"]);
}

#[test]
fn records_deleted_in_the_worst_order_still_unwind() {
    let site = Site::with_disks(&["a"], &[]);
    site.volume("data", json!({"reclaim": "Delete"}));
    site.user("db", "data", json!({}));
    let user = site.running("db", 1);
    site.run("delete job/disks plugin/disks volume/data --wait=false");
    site.copy_waits("disks", "Retiring");

    // A retiring instance restarts without its Job, and evicts nobody.
    let old = site.plugin_pid("a");
    send(old, Signal::KILL);
    until("it has restarted", || site.plugin_pid("a") != old);
    assert_eq!(site.alive("db"), user);

    site.run("delete job/db");
    site.gone("plugin/disks");
    assert!(site.cloud.disks().is_empty() && site.cloud.instances().is_empty());
}

#[test]
fn an_upgrade_replaces_the_plugin_under_running_consumers_and_calls_wait_through_the_gap() {
    let site = Site::with_disks(&["a"], &[]);
    site.volume("data", json!({}));
    site.user("db", "data", json!({}));
    let user = site.running("db", 1);
    let old = site.plugin_pid("a");

    site.plugin_job("disks", "Monolith", &["--vendor-version", "2.0.0", "--gate", "new"], json!({}));
    until("the new process has started", || {
        let instances = site.cloud.instances();
        assert!(instances.len() <= 1, "two at once: {instances:?}");
        instances.iter().any(|instance| instance.pid != old)
    });
    site.volume("late", json!({}));
    site.user("late", "late", json!({}));
    site.waits("volume/late", "NoController");
    site.cloud.open_gate("new");
    site.running("late", 1);
    assert_eq!(site.plugin_reads("1/1", "1/1")["status"]["version"], "2.0.0");
    assert_eq!(site.alive("db"), user);
    assert!(site.cloud.calls_of(Rpc::NodeUnpublishVolume).is_empty());
}

#[test]
fn restart_consumers_remounts_when_the_plugin_restarts() {
    let site = Site::with_disks(&["a"], &[]);
    site.tune(json!({"restartConsumers": true}));
    site.volume("data", json!({}));
    site.user("db", "data", json!({}));
    let old = site.running("db", 1).remove(0);
    send(site.plugin_pid("a"), Signal::KILL);
    site.start_number("db", 2);
    assert!(!is_alive(old.pid));
    assert_eq!((site.cloud.calls_of(Rpc::NodePublishVolume).len(), site.read("data", "nodes")), (2, "a\na\n".into()));
}

#[test]
fn a_plugins_job_cannot_mount_its_own_volume_whichever_comes_first() {
    let site = Site::with_disks(&["a"], &[]);
    let role = json!({"csiPlugin": {"name": "disks", "type": "Controller"}});
    site.job("circular", with(with(site.idler(""), role), mounting("data")), json!({}));
    std::fs::rename(site.path("manifest.json"), site.path("circular.json")).unwrap();
    site.volume("data", json!({}));
    site.waits("job/circular", "OwnPluginVolume");
    site.run("delete job/circular");
    site.refuses(&["apply", "-f", "circular.json"], "spec.tasks[0].mounts[0].volume");
}

#[test]
fn records_applied_last_first_and_deleted_all_at_once_leave_nothing() {
    let site = Site::cluster(&["a", "b", "d"]);
    site.user("db", "data", json!({}));
    site.waits("job/db", "VolumeMissing");
    site.volume("data", json!({"reclaim": "Delete"}));
    site.waits("volume/data", "PluginMissing");
    site.run_plugin(&[]);
    site.running("db", 1);

    site.run("delete job/db volume/data job/disks --wait=false");
    site.gone("plugin/disks");
    assert!(site.cloud.disks().is_empty() && site.cloud.instances().is_empty());
}

#[test]
fn calls_beyond_the_plugins_limit_wait_for_a_slot() {
    let site = Site::with_disks(&["a"], &[]);
    site.tune(json!({"maxConcurrentCalls": 2, "probeInterval": "50ms"}));
    site.cloud.inject(Fault::new(Rpc::CreateVolume, Effect::Hold));
    let names = ["one", "two", "three", "four"];
    names.iter().for_each(|name| site.volume(name, json!({})));
    site.await_calls(Rpc::CreateVolume, 2);
    site.await_calls(Rpc::Probe, site.cloud.calls_of(Rpc::Probe).len() + 5);
    assert_eq!(site.cloud.calls_of(Rpc::CreateVolume).len(), 2);
    site.cloud.clear_faults();
    names.iter().for_each(|name| site.ready(&format!("volume/{name}")));
}
