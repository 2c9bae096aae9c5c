//! `berth why` on a real cluster: the first command that it advises, typed as printed, ends the wait.

use berth::api::Reason;
use rustix::process::Signal;
use serde_json::{Value, json};
use tonic::Code;

use crate::support::cloud::{Effect, Fault, Rpc, ZONE_KEY};
use crate::support::records::{mounting, on, send, with};
use crate::support::site::{Site, found, until};

/// The answer, once it has every phrase.
#[track_caller]
fn says(site: &Site, record: &str, phrases: &[&str]) -> String {
    let look = || Some(site.berth(&["why", record])).filter(|text| phrases.iter().all(|phrase| text.contains(phrase)));
    found(&format!("why {record} says {phrases:?}"), look)
}

#[test]
fn a_stuck_job_is_traced_to_the_plugins_error_and_then_to_the_holder_of_its_volume() {
    let site = Site::cluster(&["a"]);
    site.run_plugin(&[]);
    site.cloud.inject(Fault::new(Rpc::ControllerPublishVolume, Effect::fail(Code::Internal)));
    site.apply_writer(None);
    says(&site, "job/writer", &["allocation/writer-0-", "attachment/data-a-", "CallFailed", "Internal", "next try"]);
    site.cloud.clear_faults();
    site.ready("job/writer");
    assert!(site.run("why job/writer").starts_with("job/writer  Ready"));

    let task = json!({"name": "main", "command": ["sleep", "600"], "mounts": [{"volume": "data", "path": "data"}]});
    site.apply("Job", "second", json!({"tasks": [task]}));
    says(&site, "job/second", &["VolumeInUse", "allocation/writer-0-"]);
    let data: Value = serde_json::from_str(&site.run("why job/second -o json")).unwrap();
    assert_eq!(data["chains"][0]["steps"][0]["record"]["name"], "second");
    site.follow_advice("job/second", Reason::VolumeInUse);
    site.ready("job/second");
    site.refuses(&["why", "job/absent"], "not found");
}

#[test]
fn a_lost_node_is_named_with_its_volume_and_the_fence_that_frees_it() {
    let mut site = Site::cluster_with(&["a", "b", "n"], &["--node-timeout", "5s"]);
    site.run_plugin(&[]);
    site.apply_writer(None);
    site.ready("job/writer");
    let (node, _) = site.writers().remove(0);
    site.power_off(&node);
    says(&site, "job/writer", &[&format!("Node {node} holds volume/data"), "onNodeLoss: Wait"]);
    site.follow_advice("job/writer", Reason::NodeLost);
    site.ready("job/writer");

    let record = format!("node/{node}");
    site.explained(&record, Reason::Fenced);
    site.start_again(&node);
    site.follow_advice(&record, Reason::FencedButHeard);
    site.waits_for_nothing(&record);
}

#[test]
fn a_deleted_job_is_explained_while_its_allocation_lingers() {
    let site = Site::cluster(&["a"]);
    site.run_plugin(&[]);
    site.apply_writer(None);
    site.ready("job/writer");
    site.cloud.inject(Fault::new(Rpc::NodeUnpublishVolume, Effect::fail(Code::Internal)));
    site.run("delete job/writer --wait=false");
    says(&site, "job/writer", &["deleted", "allocation/writer-0-", "NodeUnpublishVolume"]);
}

#[test]
fn a_change_that_breaks_a_job_is_undone() {
    let site = Site::cluster(&["a"]);
    let breakages = [
        ("absent", json!({"command": ["/no/such/program"]}), Reason::StartFailed),
        ("crashing", json!({"command": ["false"]}), Reason::CrashLoop),
        ("unready", json!({"readiness": {"command": ["false"]}}), Reason::CheckFailing),
        ("huge", json!({"resources": {"memory": "1000Ti"}}), Reason::RolloutStalled),
    ];
    for (name, breakage, cause) in breakages {
        let job = format!("job/{name}");
        site.job(name, site.idler(""), json!({}));
        site.ready(&job);
        site.job(name, with(site.idler(""), breakage), json!({"update": {"minReady": "1s"}}));
        site.follow_advice(&job, cause);
        site.waits_for_nothing(&job);
    }
}

#[test]
fn a_cordon_that_holds_up_a_job_or_its_update_is_lifted() {
    let site = Site::cluster(&["a", "b"]);
    site.run("cordon a b");
    site.job("web", site.idler(""), on("b"));
    site.follow_advice("job/web", Reason::Unplaceable);
    site.running("web", 1);

    site.run("cordon b");
    site.job("web", site.idler("true"), on("b"));
    assert!(!site.explained("job/web", Reason::RolloutStalled).contains("rollout undo"));
    site.follow_advice("job/web", Reason::RolloutStalled);
    site.start_number("web", 2);
    site.waits_for_nothing("job/web");
}

#[test]
fn an_idle_disk_on_a_drained_node_comes_back_with_the_node() {
    let site = Site::cluster(&["a", "b"]);
    ["a", "b"].into_iter().for_each(|node| site.cloud.set_zone(node, node));
    site.run_plugin(&["--zone", "any", "--local-disks"]);
    site.volume("data", json!({"reclaim": "Delete", "topology": {ZONE_KEY: "b"}}));
    site.ready("volume/data");
    site.run("cordon a");

    site.run("drain b --force");
    site.follow_advice("volume/data", Reason::Unreachable);
    site.waits_for_nothing("volume/data");

    site.run("drain b --force");
    site.user("db", "data", json!({}));
    site.follow_advice("job/db", Reason::Unplaceable);
    site.running("db", 1);
    site.run("delete job/db");

    site.run("drain b --force");
    site.run("delete volume/data --wait=false");
    site.follow_advice("volume/data", Reason::NoController);
    site.gone("volume/data");
    assert!(site.cloud.disks().is_empty());
}

#[test]
fn the_deletion_of_a_volume_in_use_is_taken_back() {
    let site = Site::with_disks(&["a"], &[]);
    site.volume("data", json!({"reclaim": "Delete"}));
    site.user("db", "data", json!({}));
    let first = site.running("db", 1);
    for (record, cause) in [("job/db", Reason::VolumeBeingDeleted), ("volume/data", Reason::StillNeeded)] {
        site.run("delete volume/data --wait=false");
        site.follow_advice(record, cause);
        site.waits_for_nothing("volume/data");
        site.waits_for_nothing("job/db");
    }
    assert_eq!(site.alive("db"), first);
}

#[test]
fn a_restart_lets_a_disk_grow_offline() {
    let site = Site::with_disks(&["a"], &["--offline-growth"]);
    site.volume("data", json!({}));
    site.user("db", "data", json!({}));
    site.running("db", 1);
    site.volume("data", json!({"capacity": "2Mi"}));
    site.follow_advice("volume/data", Reason::GrowsOffline);
    site.waits_for_nothing("volume/data");
    assert_eq!(site.disk("data").usable_bytes, 2 << 20);
}

#[test]
fn a_missing_secret_is_created() {
    let site = Site::cluster(&["a"]);
    // The advice has these two words where the user puts a key and a file.
    site.touch("PATH");
    let needs = json!({"secretEnv": {"TOKEN": {"secret": "keys", "key": "KEY"}}});
    site.job("web", with(site.idler(""), needs), json!({}));
    site.follow_advice("job/web", Reason::SecretMissing);
    site.running("web", 1);
}

#[test]
fn a_batch_job_is_run_again_or_ahead_of_its_schedule() {
    let site = Site::cluster(&["a"]);
    site.job("leap", site.traced("", ""), json!({"type": "Batch", "schedule": {"cron": "0 0 29 2 *"}}));
    site.follow_advice("job/leap", Reason::NotRunYet);
    site.waits_for_nothing("job/leap");

    site.job("once", site.traced("", "test -e $SITE/mended"), json!({"type": "Batch", "retries": 0}));
    site.waits("job/once", "RunFailed");
    site.touch("mended");
    site.follow_advice("job/once", Reason::Finished);
    site.once("job/once", "has succeeded", |job| job["status"]["lastSuccessTime"].is_string());
}

#[test]
fn a_run_that_hangs_is_replaced_and_the_schedule_goes_on() {
    let site = Site::cluster(&["a"]);
    let hangs_once = site.traced("", "if mkdir $SITE/hung; then exec sleep 600; fi");
    site.job("tick", hangs_once, json!({"type": "Batch", "schedule": {"cron": "* * * * * *"}}));
    site.await_file("hung");
    site.follow_advice("job/tick", Reason::RunsSkipped);
    site.once("job/tick", "has begun another run", |job| job["status"]["run"]["number"].as_u64() > Some(1));
}

#[test]
fn a_snapshot_that_holds_up_its_schedule_is_deleted() {
    let site = Site::with_disks(&["a"], &["--slow-snapshots"]);
    let schedule = |cron| json!({"snapshots": {"cron": cron, "keep": 2}});
    site.volume("data", schedule("*/4 * * * * *"));
    site.waits("volume/data", "SnapshotsOverdue");
    // This storage would not finish the next one either.
    site.volume("data", schedule("0 0 29 2 *"));
    site.follow_advice("volume/data", Reason::SnapshotsOverdue);
    site.waits_for_nothing("volume/data");
}

#[test]
fn a_plugin_that_hangs_is_replaced() {
    let site = Site::cluster(&["a"]);
    site.tune(json!({"probeInterval": "1s", "timeouts": {"probe": "1s"}}));
    let role = json!({"name": "disks", "type": "Monolith"});
    let task =
        json!({"name": "plugin", "command": site.cloud.plugin_command(&[]), "csiPlugin": role, "stopTimeout": "1s"});
    site.job("disks", task, json!({"type": "System"}));
    site.ready("job/disks");
    let hung = site.plugin_pid("a");
    send(hung, Signal::STOP);
    site.follow_advice("plugin/disks", Reason::PluginUnhealthy);
    site.waits_for_nothing("plugin/disks");
    assert_ne!(site.plugin_pid("a"), hung);
}

#[test]
fn the_deletion_of_a_dead_node_with_a_local_disk_is_ended_by_giving_up_its_detach() {
    let mut site = Site::cluster_with(&["a", "b"], &["--node-timeout", "5s"]);
    ["a", "b"].into_iter().for_each(|node| site.cloud.set_zone(node, node));
    site.run_plugin(&["--zone", "any", "--local-disks"]);
    site.volume("data", json!({"topology": {ZONE_KEY: "b"}}));
    site.user("db", "data", json!({}));
    site.running("db", 1);
    site.power_off("b");
    site.waits("node/b", "NodeLost");
    site.run("fence b");
    site.run("delete node/b --wait=false");

    let answer = site.explained("node/b", Reason::NoController);
    assert!(!answer.contains("berth delete node") && !answer.contains("attachRequired"), "{answer}");
    let advised = answer.lines().find_map(|line| line.strip_prefix("    berth ")).unwrap();
    // Without a terminal, this stands for the answer to the command's question.
    site.run(&format!("{advised} --force"));
    site.gone("node/b");
}

#[test]
fn what_holds_up_a_drain_or_a_plugins_exit_is_stopped() {
    let site = Site::with_disks(&["a"], &[]);
    site.volume("data", json!({}));
    site.job("db", with(site.idler(""), mounting("data")), json!({}));
    site.running("db", 1);
    site.run("delete job/disks --wait=false");
    site.follow_advice("job/disks", Reason::Retiring);
    until("the plugin has exited", || site.allocations("disks").is_empty());

    site.job("long", site.idler(""), json!({"type": "Batch"}));
    site.start_number("long", 1);
    site.attempt(&["drain", "a", "--timeout", "1s"]).unwrap_err();
    site.follow_advice("node/a", Reason::Draining);
    site.wait("node/a", "condition=Drained");
}
