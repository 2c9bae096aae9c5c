//! Creating, adopting, deleting and growing volumes, and the calls' secrets.

use std::fs;

use serde_json::json;
use tonic::Code;

use crate::support::cloud::{Effect, Fault, Rpc};
use crate::support::cluster::{CONTROLLER, text};
use crate::support::https::{request, token_of};
use crate::support::records::{assert_says, mounting, on, with};
use crate::support::site::{Site, until};

const MI: i64 = 1 << 20;

#[test]
fn an_unanswered_creation_is_replayed_and_leaks_no_disk() {
    let site = Site::with_disks(&["a"], &[]);
    site.tune(json!({"timeouts": {"default": "1s"}}));
    site.cloud.inject(Fault::new(Rpc::CreateVolume, Effect::HangAfter).times(1));
    site.cloud.inject(Fault::new(Rpc::CreateVolume, Effect::fail_after(Code::Internal)).times(1));
    site.volume("kept", json!({}));
    site.ready("volume/kept");
    assert_eq!(site.cloud.disks().len(), 1);

    site.cloud.inject(Fault::new(Rpc::CreateVolume, Effect::HangAfter));
    site.volume("dropped", json!({"reclaim": "Delete"}));
    until("the second disk is made", || site.cloud.disks().len() == 2);
    site.run("delete volume/dropped --wait=false");
    site.cloud.clear_faults();
    site.gone("volume/dropped");
    assert_eq!(site.cloud.disks().into_iter().map(|disk| disk.id).collect::<Vec<_>>(), [site.disk_id("kept")]);
}

#[test]
fn an_id_over_the_limit_is_not_stored_and_its_volume_stays() {
    let site = Site::with_disks(&["a"], &[]);
    site.cloud.edit_script(|script| script.id_suffix = "x".repeat(5000));
    site.volume("data", json!({"reclaim": "Delete"}));
    site.comes_to_say("volume/data", "CallFailed", &["the limit is 1024"]);
    site.run("delete volume/data --wait=false");
    site.cloud.edit_script(|script| script.id_suffix.clear());
    site.gone("volume/data");
    assert!(site.cloud.disks().is_empty());
}

#[test]
fn a_disk_is_not_adopted_before_an_unanswered_delete_has_landed() {
    let site = Site::with_disks(&["a"], &[]);
    site.tune(json!({"timeouts": {"default": "3s"}}));
    site.volume("old", json!({"reclaim": "Delete"}));
    site.ready("volume/old");
    let id = site.disk_id("old");
    site.cloud.inject(Fault::new(Rpc::DeleteVolume, Effect::LandLate(std::time::Duration::from_secs(4))));
    site.run("delete volume/old --wait=false");
    site.await_calls(Rpc::DeleteVolume, 1);
    site.volume("old", json!({"reclaim": "Retain"}));
    site.volume("new", json!({"externalId": id}));
    site.comes_to_say("volume/new", "CallFailed", &["there is no disk"]);
    assert_says(&site.run("events"), &["may be gone"]);
}

#[test]
fn a_retained_disk_is_named_and_can_be_adopted_by_one_volume() {
    let site = Site::with_disks(&["a"], &[]);
    site.volume("data", json!({}));
    site.user("db", "data", json!({}));
    site.running("db", 1);
    let id = site.disk_id("data");
    site.run("delete volume/data --wait=false");
    site.comes_to_say("volume/data", "StillNeeded", &[&site.starts("db")[0].allocation]);
    site.run("delete job/db");
    site.gone("volume/data");
    assert_says(&site.run("events"), &[&format!("spec.externalId: {id}")]);

    site.volume("again", json!({"externalId": id, "reclaim": "Delete"}));
    site.user("db", "again", json!({}));
    site.start_number("db", 2);
    assert_eq!(site.read("again", "nodes"), "a\na\n");
    assert_eq!(site.cloud.calls_of(Rpc::ValidateVolumeCapabilities).len(), 1);

    // Neither refused nor left waiting may the second record take the disk with it.
    let rival =
        format!("kind: Volume\nmetadata: {{name: rival}}\nspec: {{plugin: disks, externalId: {id}, reclaim: Delete}}");
    match site.attempt(&["apply", "-f", site.write_manifest(&rival)]) {
        Err(refusal) => assert_says(&refusal, &["spec.externalId", "again"]),
        Ok(_) => {
            site.comes_to_say("volume/rival", "DiskTaken", &["again"]);
            site.run("delete volume/rival");
        }
    }
    assert!(site.cloud.calls_of(Rpc::DeleteVolume).is_empty());
    site.run("delete job/db volume/again");
    assert!(site.cloud.disks().is_empty());
}

#[test]
fn adopting_a_disk_that_does_not_exist_quotes_the_plugin_and_can_be_corrected() {
    let site = Site::with_disks(&["a"], &[]);
    site.cloud.add_disk("real", MI);
    site.volume("data", json!({"externalId": "typo"}));
    site.comes_to_say("volume/data", "CallFailed", &["there is no disk typo", "spec.externalId"]);
    site.volume("data", json!({"externalId": "real"}));
    assert_eq!(site.disk_id("data"), "real");
}

#[test]
fn defaults_fill_a_new_volume_and_reapplying_erases_nothing() {
    let site = Site::with_disks(&["a"], &[]);
    site.tune(json!({"volumeDefaults": {"parameters": {"pool": "slow", "tier": "1"}, "fsType": "xfs"}}));
    let spec = json!({"parameters": {"pool": "fast"}});
    site.volume("data", spec.clone());
    site.ready("volume/data");
    let made = site.get("volume/data")["status"].clone();
    assert_eq!(json!(site.disk("data").parameters), json!({"pool": "fast", "tier": "1"}));
    assert!(made["context"].is_object());

    site.tune(json!({"volumeDefaults": {"fsType": "ext4"}}));
    site.volume("data", spec);
    assert_eq!(site.get("volume/data")["status"], made);
    site.user("db", "data", json!({}));
    site.running("db", 1);
    assert_eq!(site.cloud.calls_of(Rpc::NodeStageVolume)[0].capability.as_ref().unwrap().fs_type, "xfs");
}

#[test]
fn a_refusal_quotes_the_plugin_names_the_field_and_waits_for_an_edit() {
    let site = Site::with_disks(&["a"], &[]);
    site.cloud.inject(Fault::new(Rpc::CreateVolume, Effect::fail(Code::OutOfRange)));
    site.volume("data", json!({"capacity": "1Pi"}));
    site.comes_to_say("volume/data", "Refused", &["spec.capacity", "injected"]);
    site.let_things_happen();
    assert!(site.cloud.calls_of(Rpc::CreateVolume).len() <= 2);

    site.cloud.clear_faults();
    site.cloud.inject(Fault::new(Rpc::CreateVolume, Effect::fail(Code::InvalidArgument)));
    site.volume("shared", json!({"accessMode": "MultiNodeMultiWriter"}));
    site.comes_to_say("volume/shared", "Refused", &["accessMode", "injected"]);

    site.cloud.clear_faults();
    site.volume("data", json!({}));
    assert_eq!(site.disk("data").bytes, MI);
}

#[test]
fn what_is_fixed_cannot_change_and_a_volume_cannot_shrink() {
    let site = Site::with_disks(&["a"], &[]);
    site.volume("data", json!({"capacity": "2Mi"}));
    site.ready("volume/data");
    let changes = [
        ("plugin", json!("other")),
        ("externalId", json!("other")),
        ("mode", json!("Block")),
        ("accessMode", json!("MultiNodeReader")),
        ("parameters", json!({"pool": "other"})),
        ("capacity", json!("1Mi")),
    ];
    for (field, value) in changes {
        let spec = with(json!({"plugin": "disks", "capacity": "2Mi"}), json!({field: value}));
        let manifest = site.write_manifest(&format!("kind: Volume\nmetadata: {{name: data}}\nspec: {spec}"));
        site.refuses(&["apply", "-f", manifest], &format!("spec.{field}"));
    }
    assert_eq!(site.get("volume/data")["metadata"]["generation"], 1);
}

#[test]
fn a_volume_grows_under_its_running_task_at_the_controller_and_then_on_the_node() {
    let site = Site::with_disks(&["a"], &[]);
    site.volume("data", json!({}));
    site.user("db", "data", json!({}));
    let user = site.running("db", 1);
    site.cloud.inject(Fault::new(Rpc::NodeExpandVolume, Effect::fail(Code::Internal)).times(1));
    site.volume("data", json!({"capacity": "3Mi"}));
    site.once("volume/data", "has grown", |volume| volume["status"]["capacity"] == "3Mi");
    assert_eq!((site.disk("data").usable_bytes, site.alive("db")), (3 * MI, user));
}

#[test]
fn offline_growth_waits_for_the_next_restart() {
    let site = Site::with_disks(&["a"], &["--offline-growth"]);
    site.volume("data", json!({}));
    site.user("db", "data", json!({}));
    let user = site.running("db", 1);
    site.volume("data", json!({"capacity": "3Mi"}));
    site.waits("volume/data", "GrowsOffline");
    assert_eq!((site.disk("data").bytes, site.alive("db")), (MI, user));

    site.run("rollout restart job/db");
    site.start_number("db", 2);
    site.once("volume/data", "has grown", |volume| volume["status"]["capacity"] == "3Mi");
    assert_eq!(site.disk("data").usable_bytes, 3 * MI);
}

#[test]
fn growth_that_the_plugin_lacks_leaves_the_volume_usable_and_can_be_taken_back() {
    let site = Site::with_disks(&["a"], &["--no-growth"]);
    site.volume("data", json!({}));
    site.ready("volume/data");
    site.volume("data", json!({"capacity": "3Mi"}));
    site.comes_to_say("volume/data", "Refused", &["spec.capacity"]);
    site.user("db", "data", json!({}));
    site.running("db", 1);
    site.volume("data", json!({}));
    site.once("volume/data", "waits for nothing", |volume| !volume["status"].to_string().contains("Refused"));
}

#[test]
fn a_secret_goes_with_every_call_that_takes_one_and_outlives_its_deletion() {
    let site = Site::with_disks(&["a"], &[]);
    site.volume("data", json!({"secret": "keys", "reclaim": "Delete", "mountFlags": ["password=hunter2"]}));
    site.waits("volume/data", "SecretMissing");
    fs::write(site.path("token"), "hunter2").unwrap();
    site.run("create secret keys --from-file token --from-literal region=eu");
    site.user("db", "data", json!({}));
    site.running("db", 1);
    site.volume(
        "data",
        json!({"secret": "keys", "reclaim": "Delete", "mountFlags": ["password=hunter2"], "capacity": "2Mi"}),
    );
    site.once("volume/data", "has grown", |volume| volume["status"]["capacity"] == "2Mi");
    site.apply("Snapshot", "copy", json!({"volume": "data", "reclaim": "Delete"}));
    site.ready("snapshot/copy");

    let shown =
        ["get secrets,attachments,allocations,events -o yaml", "describe volume/data"].map(|line| site.run(line));
    let journal = fs::read_to_string(site.path("a/journal")).unwrap();
    for text in shown.into_iter().chain([site.log("a"), site.log(CONTROLLER), journal]) {
        assert!(!text.contains("hunter2"), "{text}");
    }

    site.run("delete secret/keys --wait=false");
    site.waits("secret/keys", "StillNeeded");
    site.run("delete job/db volume/data snapshot/copy");
    site.gone("secret/keys");
    let up = [
        Rpc::CreateVolume,
        Rpc::ControllerPublishVolume,
        Rpc::NodeStageVolume,
        Rpc::NodePublishVolume,
        Rpc::CreateSnapshot,
    ];
    let rest = [
        Rpc::ControllerExpandVolume,
        Rpc::NodeExpandVolume,
        Rpc::ControllerUnpublishVolume,
        Rpc::DeleteVolume,
        Rpc::DeleteSnapshot,
    ];
    for rpc in [up, rest].concat() {
        assert_eq!(json!(site.cloud.calls_of(rpc)[0].secrets), json!({"token": "hunter2", "region": "eu"}), "{rpc:?}");
    }
}

#[test]
fn a_default_secret_of_another_namespace_is_read_anew_for_each_call() {
    let site = Site::with_disks(&["a"], &[]);
    site.run("create secret keys -n storage --from-literal token=stale");
    site.tune(json!({"volumeDefaults": {"secret": "storage/keys"}}));
    site.cloud.inject(Fault::new(Rpc::CreateVolume, Effect::fail(Code::InvalidArgument)));
    site.volume("data", json!({}));
    site.waits("volume/data", "Refused");
    site.run("create secret keys -n storage --from-literal token=fresh --overwrite");
    site.cloud.clear_faults();
    site.ready("volume/data");
    let tokens: Vec<_> =
        site.cloud.calls_of(Rpc::CreateVolume).iter().map(|call| call.secrets["token"].clone()).collect();
    assert_eq!(tokens.first().zip(tokens.last()), Some((&"stale".into(), &"fresh".into())));
}

#[test]
fn usage_shows_in_tables_descriptions_and_metrics() {
    let site = Site::with_disks(&["a"], &[]);
    site.cloud.add_disk("half-full", MI);
    fs::write(site.cloud.data("half-full").join("rows"), vec![0; 512 << 10]).unwrap();
    site.volume("data", json!({"externalId": "half-full"}));
    site.job("db", with(site.idler(""), mounting("data")), json!({}));
    site.once("volume/data", "shows its usage", |volume| volume["status"]["usage"]["usedBytes"] == 512 << 10);
    assert_says(&site.run("get volumes"), &["50%"]);
    assert_says(&site.run("describe volume/data").to_lowercase(), &["512ki", "inodes"]);
    let metrics = request(&site.kubeconfig, Some(&token_of(&site.kubeconfig)), "GET /metrics").text();
    assert_says(&metrics, &["volume_used_bytes", "} 524288", "volume_used_inodes"]);
}

#[test]
fn drift_is_mended_where_an_attachment_is_wanted_and_reported_where_it_is_not() {
    let site = Site::with_disks(&["a"], &["--list-published"]);
    site.tune(json!({"driftInterval": "200ms"}));
    ["idle-1", "idle-2", "data"].iter().for_each(|name| site.volume(name, json!({})));
    site.user("db", "data", json!({}));
    let user = site.running("db", 1);

    site.cloud.edit_disk(&site.disk_id("data"), |disk| disk.attached.clear());
    until("it is attached again", || site.disk("data").attached.contains("a"));
    let idle = site.disk_id("idle-2");
    site.cloud.edit_disk(&idle, |disk| disk.attached = ["stranger".into()].into());
    site.comes_to_say("volume/idle-2", "UnknownAttachment", &["stranger"]);
    assert!(site.cloud.calls_of(Rpc::ControllerUnpublishVolume).is_empty());
    site.cloud.edit_disk(&idle, |disk| disk.attached.clear());
    site.once("volume/idle-2", "is in sync", |volume| !volume["status"].to_string().contains("UnknownAttachment"));
    assert_eq!(site.running("db", 1), user);
}

#[test]
fn an_attachment_that_cannot_be_undone_goes_only_when_abandoned() {
    let site = Site::with_disks(&["a", "b"], &[]);
    site.volume("data", json!({}));
    site.user("db", "data", on("a"));
    site.running("db", 1);
    site.cloud.inject(Fault::new(Rpc::ControllerUnpublishVolume, Effect::fail_after(Code::Internal)));
    site.user("db", "data", on("b"));
    site.await_calls(Rpc::ControllerUnpublishVolume, 2);
    let stuck = site.list("attachments").into_iter().find(|attachment| attachment["spec"]["node"] == "a").unwrap();
    let record = format!("attachment/{}", text(&stuck["metadata"]["name"]));

    let _ = site.attempt(&["delete", &record, "--wait=false"]);
    site.refuses(&["abandon", &record], "At risk");
    site.let_things_happen();
    assert_eq!((site.starts("db").len(), site.get(&record).is_null()), (1, false));
    site.berth(&["abandon", &record, "--force"]);
    assert_eq!(site.start_number("db", 2).node, "b");
    site.await_event("volume/data", "Abandoned");
}

#[test]
fn abandoning_an_unmount_that_keeps_failing_frees_its_allocation_and_its_plugin() {
    let site = Site::with_disks(&["a"], &[]);
    site.volume("data", json!({}));
    site.user("db", "data", json!({}));
    let user = site.running("db", 1).remove(0);
    site.cloud.inject(Fault::new(Rpc::NodeUnpublishVolume, Effect::fail(Code::Internal)));
    site.run("delete job/db --wait=false");
    site.await_calls(Rpc::NodeUnpublishVolume, 2);
    let record = format!("attachment/{}", text(&site.list("attachments")[0]["metadata"]["name"]));
    site.berth(&["abandon", &record, "--force"]);
    site.gone(&format!("allocation/{}", user.allocation));
    site.run("drain a --timeout 60s");
}

#[test]
fn a_failing_mount_or_unmount_quotes_the_plugin_and_deletes_no_data() {
    let site = Site::with_disks(&["a"], &[]);
    site.cloud.inject(Fault::new(Rpc::NodeStageVolume, Effect::fail(Code::Internal)));
    site.volume("data", json!({}));
    site.user("db", "data", json!({}));
    assert_says(&site.copy_waits("db", "MountFailed"), &["NodeStageVolume", "injected"]);
    site.cloud.clear_faults();
    site.running("db", 1);

    site.cloud.inject(Fault::new(Rpc::NodeUnpublishVolume, Effect::fail(Code::Internal)));
    site.run("delete job/db --wait=false");
    assert_says(&site.copy_waits("db", "MountFailed"), &["NodeUnpublishVolume", "injected"]);
    assert!(site.cloud.calls_of(Rpc::NodeUnstageVolume).is_empty());
    site.cloud.clear_faults();
    until("the volume is free", || site.list("attachments").is_empty());
    assert_eq!(site.read("data", "nodes"), "a\n");
}
