//! `mutableParameters`.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::cloud::{Effect, Fault, Rpc};
use crate::support::records::with;
use crate::support::site::Site;

fn iops(value: &str) -> Value {
    json!({"mutableParameters": {"iops": value}})
}

#[track_caller]
fn comes_to_have(site: &Site, volume: &str, value: &str) {
    site.once(&format!("volume/{volume}"), "is modified", |it| it["status"]["mutableParameters"]["iops"] == value);
    assert_eq!(site.disk(volume).mutable_parameters["iops"], value);
}

#[test]
fn they_go_with_the_creation_and_a_change_or_its_correction_disturbs_no_task() {
    let site = Site::with_disks(&["a"], &["--modify"]);
    site.volume("data", iops("100"));
    site.user("db", "data", json!({}));
    let before = site.running("db", 1);
    comes_to_have(&site, "data", "100");
    assert!(site.cloud.calls_of(Rpc::ControllerModifyVolume).is_empty());

    site.volume("data", iops("many"));
    assert!(site.run("describe plugin/disks").contains("Modify"));
    site.comes_to_say("volume/data", "Refused", &["iops cannot be many", "spec.mutableParameters"]);
    site.ready("volume/data");
    site.volume("data", iops("200"));
    site.berth(&["apply", "-f", "manifest.json", "--wait"]);
    assert_eq!(site.disk("data").mutable_parameters["iops"], "200");
    assert_eq!(site.running("db", 1), before);
}

#[test]
fn a_change_that_lands_late_does_not_overwrite_the_next() {
    let site = Site::with_disks(&["a"], &["--modify"]);
    site.volume("data", iops("100"));
    site.ready("volume/data");
    site.tune(json!({"timeouts": {"default": "2s"}}));
    site.cloud.inject(Fault::new(Rpc::ControllerModifyVolume, Effect::LandLate(Duration::from_secs(3))).times(1));
    site.volume("data", iops("200"));
    site.await_calls(Rpc::ControllerModifyVolume, 1);
    site.volume("data", iops("100"));
    site.await_calls(Rpc::ControllerModifyVolume, 2);
    comes_to_have(&site, "data", "100");
    let calls = site.cloud.calls_of(Rpc::ControllerModifyVolume);
    assert!(calls[1].began >= calls[0].began + Duration::from_secs(3));
}

#[test]
fn a_template_passes_a_change_on() {
    let site = Site::with_disks(&["a"], &["--modify"]);
    for value in ["100", "200"] {
        let mut spec = iops(value);
        spec["plugin"] = "disks".into();
        let task = with(site.idler(""), json!({"mounts": [{"template": "data", "path": "data"}]}));
        site.job("db", task, json!({"volumeTemplates": [{"name": "data", "spec": spec}]}));
        comes_to_have(&site, "db-data-0", value);
    }
    assert_eq!(site.running("db", 1), site.starts("db"));
}

#[test]
fn a_driver_that_modifies_nothing_is_sent_none() {
    let site = Site::with_disks(&["a"], &[]);
    site.volume("new", iops("100"));
    site.comes_to_say("volume/new", "Refused", &["cannot modify disks"]);
    site.volume("new", json!({}));
    site.user("db", "new", json!({}));
    site.running("db", 1);

    site.volume("new", iops("100"));
    site.comes_to_say("volume/new", "Refused", &["cannot modify disks"]);
    site.volume("new", json!({}));
    site.wait("volume/new", "condition=Modified");
}
