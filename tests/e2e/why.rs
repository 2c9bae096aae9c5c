//! `berth why` on a real cluster: its advice, typed as printed, ends the wait.

use serde_json::{Value, json};
use tonic::Code;

use crate::support::cloud::{Effect, Fault, Rpc};
use crate::support::site::{Site, found};

/// The answer, once it has every phrase.
#[track_caller]
fn says(site: &Site, record: &str, phrases: &[&str]) -> String {
    let look = || Some(site.berth(&["why", record])).filter(|text| phrases.iter().all(|phrase| text.contains(phrase)));
    found(&format!("why {record} says {phrases:?}"), look)
}

#[track_caller]
fn follow_advice(site: &Site, answer: &str, command: &str) {
    let mut commands = answer.lines().filter_map(|line| line.trim().strip_prefix("berth "));
    site.run(commands.find(|line| line.starts_with(command)).expect(answer));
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
    let answer = says(&site, "job/second", &["VolumeInUse", "allocation/writer-0-"]);
    let data: Value = serde_json::from_str(&site.run("why job/second -o json")).unwrap();
    assert_eq!(data["chains"][0]["steps"][0]["record"]["name"], "second");
    follow_advice(&site, &answer, "scale");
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
    let answer = says(&site, "job/writer", &[&format!("Node {node} holds volume/data"), "onNodeLoss: Wait"]);
    follow_advice(&site, &answer, "fence");
    site.ready("job/writer");
    says(&site, &format!("node/{node}"), &[&format!("berth unfence {node}")]);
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
