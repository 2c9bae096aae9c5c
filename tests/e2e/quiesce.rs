//! The commands that pause a task around the snapshots of its volumes.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::cloud::{Effect, Fault, Rpc};
use crate::support::cluster::CONTROLLER;
use crate::support::records::{assert_says, with};
use crate::support::site::{Site, until};

/// The job `db` on the volumes `data` and `wal`. Each has the file `paused` for as long as the pause lasts.
fn paused_by(before: &str, timeout: &str) -> Site {
    let site = Site::with_disks(&["a"], &[]);
    ["data", "wal"].iter().for_each(|volume| site.volume(volume, json!({})));
    let hook = |script: String| json!(["sh", "-ec", script]);
    let quiesce = json!({
        "before": hook(format!("echo before >> $SITE/hooks; touch data/paused wal/paused; {before}")),
        "after": hook("rm data/paused wal/paused; echo after >> $SITE/hooks".into()),
        "timeout": timeout,
    });
    let mounts = json!([{"volume": "data", "path": "data"}, {"volume": "wal", "path": "wal"}]);
    site.job("db", with(site.idler(""), json!({"quiesce": quiesce, "mounts": mounts})), json!({}));
    site.running("db", 1);
    site
}

fn hooks(site: &Site) -> String {
    fs::read_to_string(site.path("hooks")).unwrap_or_default()
}

fn verdict(site: &Site, snapshot: &str) -> Value {
    site.ready(&format!("snapshot/{snapshot}"));
    site.get(&format!("snapshot/{snapshot}"))["status"]["consistent"].take()
}

#[test]
fn the_snapshots_of_two_volumes_are_taken_within_one_pause() {
    let site = paused_by("until [ -e $SITE/both-asked ]; do sleep 0.02; done", "60s");
    ["data", "wal"].iter().for_each(|volume| site.apply("Snapshot", volume, json!({"volume": volume})));
    site.once("snapshot/wal", "has joined the pause", |it| it["status"]["pauses"].is_array());
    site.touch("both-asked");

    assert_eq!([verdict(&site, "data"), verdict(&site, "wal")], [true, true]);
    assert_eq!(hooks(&site), "before\nafter\n");
    assert_eq!(site.cloud.snapshots().iter().filter(|it| site.cloud.data(&it.id).join("paused").exists()).count(), 2);
}

#[test]
fn the_node_resumes_its_task_without_a_leader_and_the_late_snapshot_is_not_consistent() {
    let mut site = paused_by("true", "3s");
    site.cloud.inject(Fault::new(Rpc::CreateSnapshot, Effect::Delay(std::time::Duration::from_secs(5))).times(1));
    site.apply("Snapshot", "late", json!({"volume": "data"}));
    site.await_calls(Rpc::CreateSnapshot, 1);
    site.end(CONTROLLER, Signal::KILL);
    until("the task is resumed", || hooks(&site) == "before\nafter\n");

    site.start_again(CONTROLLER);
    site.await_port(CONTROLLER);
    assert_eq!(verdict(&site, "late"), false);
    assert_says(&site.waits("snapshot/late", "NotPaused"), &["timeout"]);
}

#[test]
fn a_failing_before_is_named_and_after_still_runs() {
    let site = paused_by("exit 3", "60s");
    site.apply("Snapshot", "unpaused", json!({"volume": "data"}));
    assert_eq!(verdict(&site, "unpaused"), false);
    assert_says(&site.waits("snapshot/unpaused", "NotPaused"), &["quiesce.before", "code 3"]);
    until("the task is resumed", || hooks(&site) == "before\nafter\n");
}

#[test]
fn an_agent_that_is_killed_during_a_pause_resumes_the_task_when_it_starts_again() {
    let mut site = paused_by("true", "10m");
    site.cloud.inject(Fault::new(Rpc::CreateSnapshot, Effect::Delay(std::time::Duration::from_secs(600))));
    site.apply("Snapshot", "interrupted", json!({"volume": "data"}));
    site.await_calls(Rpc::CreateSnapshot, 1);
    site.restart("a");
    until("the task is resumed", || hooks(&site).starts_with("before\nafter\n"));
}
