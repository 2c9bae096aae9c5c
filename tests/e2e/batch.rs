//! Jobs that run to completion.

use rustix::process::Signal;
use serde_json::json;

use crate::support::records::{mounting, with};
use crate::support::site::{Site, until};

const UNTIL_DONE: &str = "until [ -e $SITE/done ]; do sleep 0.05; done";

#[test]
fn a_run_happens_once_frees_its_volume_and_is_repeated_on_request() {
    let mut site = Site::with_disks(&["a"], &[]);
    site.volume("data", json!({}));
    let task = with(site.traced("", "echo run >> data/runs"), mounting("data"));
    site.job("backup", task, json!({"type": "Batch", "count": 2}));
    site.wait("job/backup", "condition=Complete");
    let first = site.get("job/backup")["status"]["lastSuccessTime"].clone();
    assert!(first.is_string());
    until("the volume is free", || site.list("attachments").is_empty());

    site.reboot("a");
    site.let_things_happen();
    assert_eq!(site.read("data", "runs"), "run\nrun\n");
    site.run("run job/backup --wait --timeout 60s");
    assert_eq!(site.read("data", "runs"), "run\n".repeat(4));
    assert_eq!(site.get("job/backup")["status"]["run"]["number"], 2);
}

#[test]
fn each_run_gets_a_fresh_ephemeral_volume_that_goes_when_it_ends() {
    let site = Site::with_disks(&["a"], &[]);
    let task = with(site.traced("", "mkdir data/once"), json!({"mounts": [{"template": "scratch", "path": "data"}]}));
    let template = json!({"name": "scratch", "ephemeral": true, "spec": {"plugin": "disks", "capacity": "1Mi"}});
    site.job("build", task, json!({"type": "Batch", "retries": 0, "volumeTemplates": [template]}));
    site.wait("job/build", "condition=Complete");
    site.run("run job/build --wait --timeout 60s");
    until("no disk is left", || site.cloud.disks().is_empty() && site.list("volumes").is_empty());
}

#[test]
fn a_failing_run_stops_at_its_retry_limit() {
    let site = Site::cluster(&["a"]);
    site.job("migrate", site.traced("", "exit 4"), json!({"type": "Batch", "retries": 1}));
    site.waits("job/migrate", "RunFailed");
    site.refuses(&["wait", "job/migrate", "--for=condition=Complete", "--timeout=60s"], "run 1 failed");
    assert_eq!(site.starts("migrate").len(), 2);
    assert!(site.get("job/migrate")["status"]["lastSuccessTime"].is_null());
}

#[test]
fn scheduled_runs_never_overlap_and_old_ones_are_cleared() {
    let site = Site::cluster(&["a", "b"]);
    site.job("tick", site.traced("", UNTIL_DONE), json!({"type": "Batch", "schedule": {"cron": "* * * * * *"}}));
    site.start_number("tick", 1);
    site.await_event("job/tick", "RunSkipped");
    assert_eq!(site.starts("tick").len(), 1);
    site.touch("done");
    site.start_number("tick", 5);
    assert!(site.allocations("tick").len() <= 4);
}

#[test]
fn a_drain_lets_a_run_finish() {
    let site = Site::cluster(&["a"]);
    site.job("backup", site.traced("", UNTIL_DONE), json!({"type": "Batch"}));
    let run = site.start_number("backup", 1);
    site.once("job/backup", "is running", |job| job["status"]["running"] == 1);
    site.refuses(&["drain", "a", "--timeout", "1s"], "nothing was killed");
    assert_eq!(site.alive("backup"), [run]);
    site.touch("done");
    site.run("drain a --timeout 60s");
    site.wait("job/backup", "condition=Complete");
    assert_eq!(site.starts("backup").len(), 1);
}

#[test]
fn a_drain_does_not_wait_for_a_run_that_cannot_start() {
    let site = Site::cluster(&["a"]);
    site.job(
        "backup",
        json!({"name": "main", "command": ["/no/such/program"]}),
        json!({"type": "Batch", "retries": 1000}),
    );
    site.copy_waits("backup", "StartFailed");
    site.run("drain a --timeout 60s");
    site.waits("job/backup", "Unplaceable");
    assert_eq!(site.get("job/backup")["status"]["run"]["failed"].as_u64().unwrap_or(0), 0);
}

#[test]
fn a_run_that_ends_while_its_agent_is_down_is_not_repeated() {
    let mut site = Site::cluster(&["a"]);
    site.job("backup", site.traced("", UNTIL_DONE), json!({"type": "Batch"}));
    site.start_number("backup", 1);
    site.end("a", Signal::KILL);
    site.touch("done");
    until("it has ended", || site.alive("backup").is_empty());
    site.start_again("a");
    site.wait("job/backup", "condition=Complete");
    assert_eq!(site.starts("backup").len(), 1);
}
