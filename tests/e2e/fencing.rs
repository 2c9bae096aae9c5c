//! FencePolicies with power switches, and those with watchdogs as far as a machine without one can show.

use std::fs;

use berth::api::Reason;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::records::{Start, assert_says, is_alive, with};
use crate::support::site::{Site, until};
use crate::support::switch::Switches;

const NODES: [&str; 3] = ["a", "b", "c3"];

/// The job `db` runs with the volume `data`, on storage that has no detach to cut a node off.
fn site_with_database() -> (Site, Start) {
    let site = Site::cluster_with(&NODES, &["--node-timeout", "4s"]);
    site.run_plugin(&["--no-attach"]);
    site.volume("data", json!({}));
    site.user("db", "data", json!({}));
    let start = site.running("db", 1).remove(0);
    (site, start)
}

fn guard_with(site: &Site, power: Value) {
    site.apply("FencePolicy", "all", json!({"power": power}));
}

#[test]
fn a_silent_node_is_switched_off_before_its_volume_moves_and_is_unfenced_when_it_is_back() {
    let (mut site, old) = site_with_database();
    let switches = Switches::install(site.path("switches"));
    let node = format!("node/{}", old.node);
    guard_with(&site, switches.power());
    site.ready("fencepolicy/all");
    let boot = site.get(&node)["status"]["boot"].clone();

    site.signal(&old.node, Signal::STOP);
    until("the switch is asked", || switches.take_request("off", &old.node));
    site.let_things_happen();
    assert_eq!(site.alive("db"), std::slice::from_ref(&old));
    assert_says(&site.explained("job/db", Reason::NodeLost), &["being switched off"]);

    site.power_off(&old.node);
    switches.set(&old.node, false);
    assert_ne!(site.start_number("db", 2).node, old.node);
    let fence = site.get(&node)["status"]["fence"].clone();
    assert_eq!((&fence["by"], &fence["policy"], &fence["boot"]), (&json!("Power"), &json!("all"), &boot));
    assert!(fence["at"].is_string() && boot.is_string() && fence["through"] != *old.node, "{fence}");
    assert_says(&site.run(&format!("describe {node}")), &["by fencepolicy/all, as its switch read off"]);

    switches.set(&old.node, true);
    site.start_again(&old.node);
    site.ready(&node);
    assert_eq!(site.alive("db").len(), 1);
}

#[test]
fn a_wrong_password_is_shown_before_it_is_needed_fences_nothing_and_is_never_quoted() {
    let (mut site, old) = site_with_database();
    let switches = Switches::install(site.path("switches"));
    switches.require_password("swordfish");
    guard_with(&site, with(switches.power(), json!({"secret": "default/bmc"})));
    site.waits("fencepolicy/all", "SecretMissing");
    site.apply("Secret", "bmc", json!({"data": {"password": "x\naction=reboot"}}));
    site.comes_to_say("fencepolicy/all", "SwitchFailed", &["must be one line"]);
    site.apply("Secret", "bmc", json!({"data": {"password": "hunter2"}}));
    site.comes_to_say("fencepolicy/all", "SwitchFailed", &["`monitor`", "Login with <redacted> has failed"]);

    site.power_off(&old.node);
    switches.set(&old.node, false);
    until("why quotes the fence agent", || {
        site.attempt(&["why", "job/db"]).is_ok_and(|why| why.contains("`off`") && why.contains("Login with"))
    });
    assert_eq!(site.starts("db").len(), 1);

    // As it comes from a file.
    site.apply("Secret", "bmc", json!({"data": {"password": "swordfish\n"}}));
    assert_ne!(site.start_number("db", 2).node, old.node);
    assert!(switches.input().contains("password=swordfish\n") && !switches.input().contains("reboot"));
    let logs = NODES.into_iter().chain(["c"]).map(|daemon| site.log(daemon));
    for text in logs.chain([switches.surroundings(), site.run("get nodes -o yaml"), site.run("events -A")]) {
        assert!(!text.contains("swordfish") && !text.contains("hunter2"), "{text}");
    }
}

#[test]
fn a_policy_that_cannot_work_says_why() {
    let site = Site::cluster(&["a", "b"]);
    let plug = json!({"plug": "$(BERTH_NODE)"});
    for (power, says) in [
        (json!({"command": ["fence_missing"], "options": plug}), "it is not installed"),
        (json!({"command": ["fence_missing"], "options": {"ip": "$(BERTH_LABEL_BMC)"}}), "has no such label"),
        (json!({"command": ["fence_missing"], "options": {"ip": "192.0.2.1"}}), "would get the same options"),
        (json!({"command": ["sleep", "60"], "options": plug, "timeout": "2s"}), "within the timeout"),
    ] {
        guard_with(&site, power);
        site.comes_to_say("fencepolicy/all", "SwitchFailed", &[says]);
    }
    site.apply("FencePolicy", "all", json!({"nodeSelector": {"rack": "z"}, "power": {"command": ["true"]}}));
    site.follow_advice("fencepolicy/all", Reason::NoNodes);

    let manifest = site.write_manifest("kind: FencePolicy\nmetadata: {name: dog}\nspec: {watchdog: {}}");
    site.refuses(&["apply", "-f", manifest], "needs several controllers");
}

#[test]
fn a_disarmed_policy_switches_nothing_off_until_it_is_armed() {
    let (site, old) = site_with_database();
    let switches = Switches::install(site.path("switches"));
    guard_with(&site, switches.power());
    assert_says(&site.run("disarm"), &["is disarmed"]);
    // The manifest does not name the field, so it leaves it alone.
    guard_with(&site, with(switches.power(), json!({"timeout": "40s"})));

    site.signal(&old.node, Signal::STOP);
    site.comes_to_say(&format!("node/{}", old.node), "NodeLost", &["is disarmed"]);
    assert!(!switches.input().contains("action=off") && is_alive(old.pid));
    site.follow_advice("fencepolicy/all", Reason::Disarmed);
    until("the switch is asked", || switches.take_request("off", &old.node));
}

#[test]
#[ignore = "needs fence"]
fn needs_fence_clusterlabs_own_agent_fences_a_node_and_turns_it_on_again() {
    let (mut site, old) = site_with_database();
    NODES.iter().for_each(|node| fs::write(site.path(&format!("power-{node}")), "on").unwrap());
    let options = json!({"status_file": site.path("power-$(BERTH_NODE)")});
    guard_with(&site, json!({"command": ["fence_dummy"], "options": options, "powerOn": true}));
    site.ready("fencepolicy/all");

    site.power_off(&old.node);
    assert_ne!(site.start_number("db", 2).node, old.node);
    let node =
        site.once(&format!("node/{}", old.node), "is turned on", |it| it["status"]["fence"]["poweredOn"] == true);
    assert_eq!(node["status"]["fence"]["by"], "Power");
    assert_eq!(fs::read_to_string(site.path(&format!("power-{}", old.node))).unwrap(), "on");
}

#[test]
#[ignore = "needs etcd"]
fn needs_etcd_a_watchdog_policy_warns_of_its_cost_and_names_a_missing_device() {
    let mut site = Site::new();
    let etcd = site.etcd();
    ["c1", "c2"].iter().for_each(|name| site.controller(name, &["--etcd", &etcd]));
    site.controllers_read(&["Ready", "Ready"]);
    site.agent("a", "c1");
    let spec = json!({"watchdog": {"device": site.path("no-watchdog")}});
    let manifest = site.write_manifest(&format!("kind: FencePolicy\nmetadata: {{name: dog}}\nspec: {spec}"));
    let applied = site.command(&["apply", "-f", manifest]).output().unwrap();
    assert_says(&String::from_utf8_lossy(&applied.stderr), &["loss of every controller", "berth disarm"]);
    assert_says(&site.explained("fencepolicy/dog", Reason::WatchdogUnusable), &["no such device", "modprobe softdog"]);
}
