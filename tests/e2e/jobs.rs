//! Placing, scaling and moving the copies of a job.

use serde_json::json;

use crate::support::cluster::CONTROLLER;
use crate::support::records::{is_alive, nodes_of, on, with};
use crate::support::site::{Site, until};

#[test]
fn copies_spread_and_scaling_restarts_none_that_stay() {
    let site = Site::cluster(&["a", "b", "d"]);
    site.job("web", site.idler(""), json!({"count": 3}));
    let three = site.running("web", 3);
    assert_eq!(nodes_of(&three), ["a", "b", "d"]);

    site.run("scale job/web --replicas 6");
    let six = site.running("web", 6);
    assert_eq!((&six[..3], nodes_of(&six)), (&three[..], vec!["a", "a", "b", "b", "d", "d"]));
    site.run("scale job/web --replicas 1");
    assert_eq!(site.running("web", 1), three[..1]);
    site.run("scale job/web --replicas 0");
    site.running("web", 0);
    until("no allocation is left", || site.allocations("web").is_empty());
}

#[test]
fn a_selector_picks_nodes_and_a_new_one_moves_the_copy() {
    let mut site = Site::cluster(&["a", "b"]);
    site.job("web", site.idler(""), on("b"));
    assert_eq!(nodes_of(&site.running("web", 1)), ["b"]);
    site.job("web", site.idler(""), on("a"));
    assert_eq!(site.start_number("web", 2).node, "a");
    site.running("web", 1);

    site.job("early", site.idler(""), on("d"));
    site.comes_to_say("job/early", "Unplaceable", &["2 nodes not matching nodeSelector"]);
    site.agent("d", CONTROLLER);
    assert_eq!(nodes_of(&site.running("early", 1)), ["d"]);
}

#[test]
fn a_required_spread_over_a_label_leaves_a_copy_unplaced() {
    let mut site = Site::cluster(&[]);
    for (node, rack) in [("a", "rack=1"), ("b", "rack=1"), ("d", "rack=2")] {
        site.agent_with(node, CONTROLLER, &["--label", rack]);
    }
    site.job("db", site.idler(""), json!({"count": 3, "spread": {"by": "rack", "required": true}}));
    site.comes_to_say("job/db", "Unplaceable", &["3 nodes", "spread by rack"]);
    site.run("scale job/db --replicas 2");
    assert_eq!(nodes_of(&site.running("db", 2))[1], "d");
}

#[test]
fn a_system_job_follows_the_nodes() {
    let mut site = Site::cluster(&["a", "b"]);
    site.run("cordon b");
    site.job("monitor", site.idler(""), json!({"type": "System"}));
    assert_eq!(nodes_of(&site.running("monitor", 2)), ["a", "b"]);
    site.agent("d", CONTROLLER);
    site.running("monitor", 3);
    site.run("drain a --timeout 60s");
    assert_eq!(nodes_of(&site.alive("monitor")), ["b", "d"]);
    assert_eq!(site.get("job/monitor")["status"]["desired"], 2);
}

#[test]
fn a_changed_task_or_a_deleted_allocation_is_replaced() {
    let site = Site::cluster(&["a"]);
    site.job("web", site.idler("echo one"), json!({}));
    let first = site.running("web", 1).remove(0);
    site.job("web", site.idler("echo one"), json!({}));
    site.job("web", site.idler("echo two"), json!({}));
    let second = site.start_number("web", 2);
    assert!(!is_alive(first.pid) && second.allocation != first.allocation);

    site.berth(&["delete", "allocation", &second.allocation]);
    assert_ne!(site.start_number("web", 3).allocation, second.allocation);
    site.run("delete job/web");
    until("nothing is left", || site.alive("web").is_empty() && site.list("allocations").is_empty());
    assert_eq!(site.starts("web").len(), 3);
}

#[test]
fn a_cordon_keeps_what_runs_and_takes_nothing_new() {
    let site = Site::cluster(&["a"]);
    site.job("old", site.idler(""), json!({}));
    let old = site.running("old", 1);
    site.run("cordon a");
    site.job("new", site.idler(""), json!({}));
    site.comes_to_say("job/new", "Unplaceable", &["1 node cordoned"]);
    assert_eq!(site.alive("old"), old);
    site.run("uncordon a");
    site.running("new", 1);
}

#[test]
fn a_drain_moves_copies_within_the_budget_and_returns_when_they_are_ready() {
    let mut site = Site::cluster(&["a"]);
    let check = json!({"command": ["sh", "-c", "[ $BERTH_NODE = a ] || [ -e $SITE/warm ]"], "interval": "100ms"});
    site.job("web", with(site.idler(""), json!({"readiness": check})), json!({"count": 3}));
    site.running("web", 3);
    site.agent("b", CONTROLLER);

    site.refuses(&["drain", "a", "--timeout", "1s"], "nothing was killed");
    site.start_number("web", 4);
    site.let_things_happen();
    assert_eq!(nodes_of(&site.alive("web")), ["a", "a", "b"]);
    site.touch("warm");
    site.run("drain a --timeout 60s");
    assert_eq!(nodes_of(&site.alive("web")), ["b", "b", "b"]);
    assert_eq!(site.get("job/web")["status"]["ready"], 3);
}

#[test]
fn a_drain_refuses_to_strand_a_volume_unless_forced() {
    let site = Site::with_disks(&["a"], &[]);
    site.volume("data", json!({}));
    site.user("db", "data", json!({}));
    let user = site.running("db", 1);
    site.refuses(&["drain", "a"], "nowhere else to go");
    assert_eq!((site.alive("db"), &site.get("node/a")["spec"]["drain"]), (user, &json!(false)));

    site.run("drain a --force --timeout 60s");
    assert!(site.alive("db").is_empty() && site.disk("data").attached.is_empty());
    site.run("uncordon a");
    site.start_number("db", 2);
    assert_eq!(site.read("data", "nodes"), "a\na\n");
}

#[test]
fn cpu_memory_and_ports_are_reserved() {
    let mut site = Site::cluster(&[]);
    site.agent_with("a", CONTROLLER, &["--cpu", "1", "--memory", "1Gi"]);
    let port = site.port("web");
    let asking = |wish| with(site.idler(""), wish);
    let all = json!({"resources": {"cpu": "600m", "memory": "600Mi"}, "ports": [{"port": port}]});
    site.job("first", asking(all), json!({}));
    site.running("first", 1);

    let rivals = [
        ("cpu", json!({"resources": {"cpu": "600m"}}), "short of CPU"),
        ("memory", json!({"resources": {"memory": "600Mi"}}), "short of memory"),
        ("port", json!({"ports": [{"port": port}]}), "taken"),
    ];
    for (job, wish, why) in &rivals {
        site.job(job, asking(wish.clone()), json!({}));
        site.comes_to_say(&format!("job/{job}"), "Unplaceable", &[why]);
    }
    site.run("delete job/first");
    rivals.iter().for_each(|(job, ..)| drop(site.running(job, 1)));
}

#[test]
fn a_task_that_keeps_failing_moves_unless_it_holds_an_exclusive_volume() {
    let mut site = Site::with_disks(&["a"], &[]);
    let fails_on_a = site.traced("", "[ $BERTH_NODE != a ]; exec sleep 600");
    site.volume("data", json!({}));
    site.job("db", with(fails_on_a.clone(), json!({"mounts": [{"volume": "data", "path": "data"}]})), json!({}));
    site.start_number("db", 1);
    site.job("web", fails_on_a, json!({}));
    site.start_number("web", 1);
    site.agent("b", CONTROLLER);

    until("web has moved", || nodes_of(&site.alive("web")) == ["b"]);
    site.start_number("db", 5);
    assert!(site.starts("db").iter().all(|start| start.node == "a"));
}
