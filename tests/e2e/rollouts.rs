//! Replacing the copies of a job with a new version.

use serde_json::{Value, json};

use crate::support::records::{assert_says, is_alive, mounting, with};
use crate::support::site::{Site, until};

/// Ready once the test has made a file of the version's name.
fn version(site: &Site, name: &str) -> Value {
    let check = json!({"command": ["test", "-e", site.path(name)], "interval": "100ms"});
    with(site.idler(""), json!({"readiness": check}))
}

#[test]
fn an_update_takes_down_no_more_than_its_budget_and_waits_for_readiness() {
    let site = Site::cluster(&["a", "b"]);
    let spec = json!({"count": 5, "update": {"maxUnavailable": 2}});
    site.touch("v1");
    site.job("web", version(&site, "v1"), spec.clone());
    let old = site.running("web", 5);
    let old_alive = || old.iter().filter(|copy| is_alive(copy.pid)).count();

    site.job("web", version(&site, "v2"), spec);
    site.start_number("web", 7);
    site.let_things_happen();
    assert_eq!((old_alive(), site.starts("web").len()), (3, 7));
    assert!(site.attempt(&["rollout", "status", "job/web", "--timeout", "200ms"]).is_err());

    site.touch("v2");
    site.run("rollout status job/web --timeout 60s");
    assert_eq!((old_alive(), site.running("web", 5).len(), site.starts("web").len()), (0, 5, 10));
}

#[test]
fn a_bad_version_costs_one_copy_and_an_undo_leaves_the_others_alone() {
    let site = Site::cluster(&["a"]);
    site.apply("Job", "web", json!({"count": 3, "tasks": [site.idler("")]}));
    let good = site.running("web", 3);
    site.apply("Job", "web", json!({"count": 3, "tasks": [site.idler("exit 1")]}));
    site.waits("job/web", "RolloutStalled");
    until("it has failed again and again", || {
        let copies = site.allocations("web");
        copies.iter().any(|copy| copy["status"]["tasks"][0]["restarts"].as_u64() >= Some(4))
    });
    let survivors = site.alive("web");
    assert_eq!(survivors, good[1..]);
    let stalls = site.list("events").into_iter().filter(|event| event["reason"] == "RolloutStalled");
    assert_eq!(stalls.map(|event| event["count"].as_u64().unwrap()).sum::<u64>(), 1);
    assert_says(&site.run("rollout history job/web"), &["1", "2"]);

    site.run("rollout undo job/web");
    site.run("rollout status job/web --timeout 60s");
    assert_eq!(site.running("web", 3)[1..], survivors);
}

#[test]
fn the_old_holder_of_an_exclusive_volume_exits_before_the_new_one_starts() {
    let site = Site::with_disks(&["a", "b"], &[]);
    site.volume("data", json!({}));
    site.job("db", with(site.lingerer(), mounting("data")), json!({}));
    let old = site.running("db", 1).remove(0);
    site.run("rollout restart job/db");
    site.await_file("stopping");
    site.let_things_happen();
    assert_eq!(site.starts("db").len(), 1);
    site.touch("may-stop");
    assert_eq!((site.start_number("db", 2).node, is_alive(old.pid)), (old.node, false));
}
