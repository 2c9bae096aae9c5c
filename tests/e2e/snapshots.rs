//! Snapshots, restores and clones.

use std::fs;

use serde_json::json;

use crate::support::cloud::{Effect, Fault, Rpc};
use crate::support::cluster::text;
use crate::support::site::{Site, until};

/// The Volume `data` holds a file `rows`.
fn with_rows(flags: &[&str]) -> Site {
    let site = Site::with_disks(&["a"], flags);
    site.volume("data", json!({"reclaim": "Delete"}));
    fs::write(site.cloud.data(&site.disk_id("data")).join("rows"), "first").unwrap();
    site
}

#[test]
fn a_restore_waits_until_its_snapshot_is_ready_which_outlives_the_volume() {
    let site = with_rows(&["--slow-snapshots"]);
    site.volume("restored", json!({"source": {"snapshot": "nightly"}}));
    site.comes_to_say("volume/restored", "SourceNotReady", &["nightly"]);
    site.apply("Snapshot", "nightly", json!({"volume": "data", "reclaim": "Delete"}));
    site.waits("snapshot/nightly", "SnapshotPending");
    site.run("delete volume/data --wait=false");
    site.waits("volume/data", "StillNeeded");

    site.cloud.finish_snapshots();
    site.gone("volume/data");
    assert_eq!(site.read("restored", "rows"), "first");
    assert_eq!(site.get("snapshot/nightly")["status"]["size"], "1Mi");
    site.run("delete snapshot/nightly");
    assert!(site.cloud.snapshots().is_empty());
    site.user("db", "restored", json!({}));
    site.running("db", 1);
}

#[test]
fn a_retained_snapshot_can_be_adopted_and_restored() {
    let site = with_rows(&[]);
    site.apply("Snapshot", "nightly", json!({"volume": "data"}));
    site.ready("snapshot/nightly");
    let id = text(&site.get("snapshot/nightly")["status"]["externalId"]);
    site.run("delete snapshot/nightly volume/data");

    site.apply("Snapshot", "found", json!({"plugin": "disks", "externalId": "typo"}));
    site.comes_to_say("snapshot/found", "CallFailed", &["typo", "spec.externalId"]);
    site.apply("Snapshot", "found", json!({"plugin": "disks", "externalId": id}));
    site.volume("restored", json!({"source": {"snapshot": "found"}, "capacity": null}));
    assert_eq!((site.read("restored", "rows"), site.disk("restored").bytes), ("first".into(), 1 << 20));
}

#[test]
fn a_clone_is_a_copy_and_is_never_smaller() {
    let site = with_rows(&[]);
    site.volume("clone", json!({"source": {"volume": "data"}, "capacity": "1Ki"}));
    site.ready("volume/clone");
    let capacity = |name| site.berth(&["get", "volume", name, "-o", "jsonpath={.status.capacity}"]);
    assert_eq!(capacity("clone"), capacity("data"));
    site.run("delete volume/data");
    assert_eq!(site.read("clone", "rows"), "first");
}

#[test]
fn a_source_stays_for_a_copy_that_waits_for_its_first_user() {
    let site = with_rows(&[]);
    site.apply("Snapshot", "nightly", json!({"volume": "data", "reclaim": "Delete"}));
    site.ready("snapshot/nightly");
    let copies = [("restored", "snapshot", "nightly"), ("clone", "volume", "data")];
    for (copy, kind, name) in copies {
        site.volume(copy, json!({"source": {kind: name}, "createOn": "FirstUse"}));
        site.run(&format!("delete {kind}/{name} --wait=false"));
        site.comes_to_say(&format!("{kind}/{name}"), "StillNeeded", &[copy]);
        site.volume(&format!("late-{copy}"), json!({"source": {kind: name}}));
        site.waits(&format!("volume/late-{copy}"), "SourceNotReady");
    }
    for (copy, kind, name) in copies {
        site.user(copy, copy, json!({}));
        assert_eq!(site.read(copy, "rows"), "first");
        site.gone(&format!("{kind}/{name}"));
    }
}

#[test]
fn a_schedule_keeps_the_newest_snapshots_and_leaves_others_alone() {
    let site = with_rows(&[]);
    site.apply("Snapshot", "by-hand", json!({"volume": "data", "reclaim": "Delete"}));
    site.ready("snapshot/by-hand");
    site.volume("data", json!({"reclaim": "Delete", "snapshots": {"cron": "* * * * * *", "keep": 2}}));
    site.await_calls(Rpc::DeleteSnapshot, 2);
    site.volume("data", json!({"reclaim": "Delete", "snapshots": {"cron": "0 0 29 2 *", "keep": 2}}));
    site.ready("volume/data");
    until("two are kept, beside the other", || site.cloud.snapshots().len() == 3 && site.list("snapshots").len() == 3);

    let taken: Vec<_> = site.cloud.calls_of(Rpc::CreateSnapshot).into_iter().map(|call| call.volume).collect();
    let deleted = site.cloud.calls_of(Rpc::DeleteSnapshot);
    assert_eq!(deleted.len(), taken.len() - 3);
    let mut kept = site.cloud.snapshots();
    kept.sort_by_key(|snapshot| snapshot.taken);
    assert_eq!(site.get("snapshot/by-hand")["status"]["externalId"], kept[0].id);
    assert!(kept[1].taken > deleted[0].began - std::time::Duration::from_secs(1));
}

#[test]
fn a_snapshot_deleted_before_its_answer_leaks_nothing() {
    let site = with_rows(&[]);
    site.tune(json!({"timeouts": {"default": "1s"}}));
    site.cloud.inject(Fault::new(Rpc::CreateSnapshot, Effect::HangAfter));
    site.apply("Snapshot", "nightly", json!({"volume": "data", "reclaim": "Delete"}));
    until("it is taken", || site.cloud.snapshots().len() == 1);
    site.run("delete snapshot/nightly --wait=false");
    site.cloud.clear_faults();
    site.gone("snapshot/nightly");
    assert!(site.cloud.snapshots().is_empty());
}

#[test]
fn a_plugin_without_snapshots_is_not_asked_for_one() {
    let site = with_rows(&["--no-snapshots"]);
    site.apply("Snapshot", "nightly", json!({"volume": "data"}));
    site.volume("clone", json!({"source": {"volume": "data"}}));
    site.comes_to_say("snapshot/nightly", "Refused", &["spec.volume", "snapshots"]);
    site.comes_to_say("volume/clone", "Refused", &["spec.source.volume"]);
    site.run("delete snapshot/nightly volume/clone");
    assert_eq!((site.cloud.calls_of(Rpc::CreateSnapshot).len(), site.cloud.disks().len()), (0, 1));
}
