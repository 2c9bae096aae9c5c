//! A volume for each copy, and where volumes let their jobs be placed.

use serde_json::{Value, json};

use crate::support::cloud::{Effect, Fault, Rpc};
use crate::support::cluster::{CONTROLLER, text};
use crate::support::records::{nodes_of, on, with};
use crate::support::site::{Site, until};

/// Each copy appends its index to the file `owners` on its own volume.
fn apply_db(site: &Site, template: Value, more: Value) {
    let task =
        with(site.idler("echo $BERTH_INDEX >> data/owners"), json!({"mounts": [{"template": "data", "path": "data"}]}));
    let template = with(json!({"name": "data", "spec": {"plugin": "disks", "capacity": "1Mi"}}), template);
    site.job("db", task, with(json!({"volumeTemplates": [template]}), more));
}

fn volume_names(site: &Site) -> Vec<String> {
    site.list("volumes").iter().map(|volume| text(&volume["metadata"]["name"])).collect()
}

#[test]
fn a_volume_follows_its_index_through_moves_updates_and_scale_downs() {
    let site = Site::with_disks(&["a", "b"], &[]);
    apply_db(&site, json!({}), json!({"count": 2}));
    site.running("db", 2);
    site.run("drain a --timeout 60s");
    site.run("rollout restart job/db");
    site.start_number("db", 5);
    site.running("db", 2);
    site.run("scale job/db --replicas 1");
    site.running("db", 1);

    apply_db(&site, json!({"spec": {"capacity": "2Mi"}}), json!({"count": 1}));
    until("both have grown", || site.cloud.disks().iter().all(|disk| disk.bytes == 2 << 20));
    site.run("scale job/db --replicas 2");
    site.start_number("db", 6);
    site.run("delete job/db");
    assert_eq!(volume_names(&site), ["db-data-0", "db-data-1"]);
    for index in 0..2 {
        let starts = site.starts("db").iter().filter(|start| start.index == index).count();
        assert_eq!(site.read(&format!("db-data-{index}"), "owners"), format!("{index}\n").repeat(starts));
    }
}

#[test]
fn a_system_job_has_a_volume_for_each_node() {
    let site = Site::with_disks(&["a", "b"], &[]);
    apply_db(&site, json!({}), json!({"type": "System"}));
    site.running("db", 2);
    for node in ["a", "b"] {
        assert_eq!(site.disk(&format!("db-data-{node}")).attached, [node.into()].into());
    }
}

#[test]
fn an_ephemeral_volume_goes_with_its_allocation() {
    let site = Site::with_disks(&["a"], &[]);
    apply_db(&site, json!({"ephemeral": true}), json!({}));
    let first = site.running("db", 1).remove(0);
    let old = site.cloud.disks().remove(0).id;
    site.berth(&["delete", "allocation", &first.allocation]);
    site.start_number("db", 2);
    until("the old disk is gone", || site.cloud.disk(&old).is_none());
    assert_eq!(site.read(&volume_names(&site)[0], "owners"), "0\n");
    site.run("delete job/db");
    until("nothing is left", || site.cloud.disks().is_empty() && site.list("volumes").is_empty());
}

#[test]
fn a_template_uses_a_volume_of_its_name_unless_another_jobs_template_has_it() {
    let site = Site::with_disks(&["a"], &[]);
    site.cloud.add_disk("brought-in", 1 << 20);
    site.volume("db-data-0", json!({"externalId": "brought-in"}));
    apply_db(&site, json!({}), json!({}));
    site.running("db", 1);
    assert_eq!(site.cloud.disks().len(), 1);

    let job = |name, template| {
        let task = with(site.idler(""), json!({"mounts": [{"template": template, "path": "data"}]}));
        let spec = json!({"tasks": [task], "volumeTemplates": [{"name": template, "spec": {"plugin": "disks"}}]});
        site.write_manifest(&format!("kind: Job\nmetadata: {{name: {name}}}\nspec: {spec}"))
    };
    site.berth(&["apply", "-f", job("x-y", "z")]);
    site.running("x-y", 1);
    site.refuses(&["apply", "-f", job("x", "y-z")], "job/x-y");
}

#[test]
fn a_disk_is_made_where_its_first_user_lands_and_then_keeps_it_in_that_zone() {
    let site = Site::cluster(&["a", "b", "d"]);
    site.cloud.set_zone("a", "west");
    site.run_plugin(&["--zone", "east"]);
    site.volume("data", json!({"createOn": "FirstUse"}));
    site.waits("volume/data", "WaitingForFirstUse");
    assert!(site.cloud.disks().is_empty());
    site.user("db", "data", on("b"));
    site.running("db", 1);
    assert_eq!(site.disk("data").zone.unwrap(), "east");

    site.user("db", "data", json!({}));
    site.run("drain b --timeout 60s");
    assert_eq!(nodes_of(&site.alive("db")), ["d"]);
    site.refuses(&["drain", "d"], "can reach its disk");
    site.run("drain d --force --timeout 60s");
    site.comes_to_say("job/db", "Unplaceable", &["2 nodes draining", "1 node outside the topology of volume data"]);
}

#[test]
fn calls_on_a_local_disk_go_to_the_instance_that_can_reach_it() {
    let site = Site::cluster(&["a", "b"]);
    ["a", "b"].iter().for_each(|node| site.cloud.set_zone(node, node));
    site.run_plugin(&["--zone", "none", "--local-disks"]);
    apply_db(&site, json!({"spec": {"reclaim": "Delete"}}), json!({"count": 2}));
    let copies = site.running("db", 2);
    for copy in &copies {
        let name = format!("copy-{}", copy.index);
        site.apply("Snapshot", &name, json!({"volume": format!("db-data-{}", copy.index), "reclaim": "Delete"}));
        site.volume(&name, json!({"source": {"snapshot": name}, "reclaim": "Delete"}));
        assert_eq!(site.disk(&name).zone.as_ref(), Some(&copy.node));
    }
    site.run("delete job/db");
    site.run("delete volumes,snapshots --all");
    assert!(site.cloud.disks().is_empty() && site.cloud.snapshots().is_empty());
}

#[test]
fn a_node_takes_no_more_volumes_than_its_limit_and_a_detaching_one_counts() {
    let mut site = Site::with_disks(&["a"], &["--max-volumes", "1"]);
    ["one", "two", "three"].iter().for_each(|name| site.volume(name, json!({})));
    site.user("one", "one", json!({}));
    site.running("one", 1);
    site.user("two", "two", json!({}));
    site.comes_to_say("job/two", "Unplaceable", &["1 node at the volume limit"]);

    site.cloud.inject(Fault::new(Rpc::ControllerUnpublishVolume, Effect::Hold));
    site.run("delete job/one");
    site.await_calls(Rpc::ControllerUnpublishVolume, 1);
    site.let_things_happen();
    assert_eq!(site.cloud.calls_of(Rpc::ControllerPublishVolume).len(), 1);
    site.cloud.clear_faults();
    site.running("two", 1);

    site.user("three", "three", json!({}));
    site.agent("b", CONTROLLER);
    assert_eq!(nodes_of(&site.running("three", 1)), ["b"]);
}
