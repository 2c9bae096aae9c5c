//! What the commands say and ask about disks: those in use, those left behind, those retained and those that grow.

use serde_json::{Value, json};

use crate::cli_fixture::{Home, Ran, Running, job, manifest, run};
use crate::support::cloud::{Effect, Fault, Rpc};
use crate::support::records::assert_says;
use crate::support::site::Site;

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

fn berth(site: &Site, line: &str) -> Ran {
    run(site.command(&words(line)), "")
}

fn apply_and_wait(site: &Site, manifests: &str) -> Running {
    std::fs::write(site.path("waited.json"), manifests).unwrap();
    Running::start(site.command(&words("apply -f waited.json --wait --timeout 1m")))
}

/// The job `db`, whose copies each have a volume `db-data-INDEX`.
fn database(count: u32, capacity: &str) -> String {
    let task = json!({"name": "main", "command": ["sleep", "600"], "mounts": [{"template": "data", "path": "data"}]});
    let template = json!({"name": "data", "spec": {"plugin": "disks", "capacity": capacity}});
    job("db", "", json!({"count": count, "tasks": [task], "volumeTemplates": [template]}))
}

fn is_deleting(site: &Site, record: &str) -> bool {
    site.get(record)["metadata"]["deletionTimestamp"].is_string()
}

#[test]
fn a_node_that_leaves_names_the_disks_that_stay_behind() {
    let site = Site::cluster(&["a", "b"]);
    ["a", "b"].iter().for_each(|node| site.cloud.set_zone(node, &format!("rack-{node}")));
    site.run_plugin(&["--zone", "none", "--local-disks"]);
    for node in ["a", "b"] {
        let plugin = |node: &Value| node["status"]["plugins"][0].clone();
        let found = site.once(&format!("node/{node}"), "has its plugin", |node| plugin(node)["healthy"] == true);
        site.volume(&format!("on-{node}"), json!({"topology": [plugin(&found)["topology"]]}));
        site.ready(&format!("volume/on-{node}"));
    }
    site.apply("Snapshot", "copy", json!({"volume": "on-a"}));
    site.ready("snapshot/copy");
    assert!(site.run("get volume on-a").contains(" rack-a "));

    for line in ["delete node/a --dry-run", "drain a", "delete node/a"] {
        let ran = berth(&site, line);
        assert_says(&ran.err, &["warning: ", "volume/on-a", "snapshot/copy"]);
        assert!(ran.code == 0 && !ran.err.contains("on-b"), "{line}: {ran:#?}");
    }
}

#[test]
fn deleting_a_volume_in_use_asks_first_and_can_be_taken_back() {
    const VOLUME: &str = "volume/db-data-0";
    let site = Site::with_disks(&["a"], &[]);
    apply_and_wait(&site, &database(1, "1Mi")).finish().ok();
    let on_terminal = |line: &str| Running::on_terminal(site.command(&words(line)));
    let answered = |answer: &str| {
        let mut asking = on_terminal("delete volume/db-data-0 --wait=false");
        assert_says(&asking.prints("[y/N]"), &["next stops", "job/db then comes up on an empty disk"]);
        asking.write(answer);
        asking.finish().code
    };
    assert_eq!((answered("\r"), is_deleting(&site, VOLUME)), (1, false));
    berth(&site, "undelete volume/db-data-0").fails(1, "is not being deleted");
    assert_eq!((answered("y\r"), is_deleting(&site, VOLUME)), (0, true));
    site.wait("job/db", "condition=VolumesKept=False");
    assert_says(&site.run("get job db"), &["Ready,VolumeBeingDeleted"]);
    assert_eq!(site.run("undelete db-data-0"), "volume/db-data-0 is no longer being deleted\n");
    site.wait("job/db", "condition=VolumesKept");

    on_terminal("delete volume/db-data-0 --wait=false --yes").finish().ok();
    site.run("undelete volume/db-data-0");
    let mut waiting = Running::start(site.command(&["delete", VOLUME]));
    waiting.prints("it is held by");
    site.run("undelete volume/db-data-0");
    assert_says(&waiting.finish().fails(1, "was taken back").err, &["warning: ", "empty disk"]);

    let together = on_terminal("delete job/db volume/db-data-0").finish().ok();
    assert!(!together.contains("in use"), "{together}");
    berth(&site, "undelete volume/db-data-0").fails(1, "berth get retained");
}

#[test]
fn a_deletion_names_a_disk_that_may_remain() {
    let site = Site::with_disks(&["a"], &[]);
    site.volume("data", json!({"externalId": "absent", "reclaim": "Delete"}));
    site.once("volume/data", "was refused", |volume| volume["status"]["lastError"].is_string());
    let ran = berth(&site, "delete volume/data");
    assert_says(&ran.err, &["warning: ", "volume/data: disk absent was never adopted"]);
    assert_eq!(ran.ok(), "volume/data deleted\n");
}

#[test]
fn what_is_retained_is_listed_and_its_manifests_adopt_it() {
    let site = Site::with_disks(&["a"], &[]);
    let make = |more: Value| {
        site.volume("data", more);
        site.ready("volume/data");
        site.disk_id("data")
    };
    let first = make(json!({"mountFlags": ["password=hunter2"]}));
    site.apply("Snapshot", "copy", json!({"volume": "data"}));
    site.ready("snapshot/copy");
    let hints = berth(&site, "delete snapshot/copy volume/data").err;
    assert_says(&hints, &["kind: Volume", "kind: Snapshot", &first, "mountFlags are left out"]);
    let second = make(json!({}));
    site.run("delete volume/data");
    let third = make(json!({}));

    assert_says(
        &site.run("get retained"),
        &["event/retained-", "volume/data", "snapshot/copy", &first, &second, "1Mi"],
    );
    assert_eq!(site.run("get retained -n other"), "");
    assert!(site.run("get retained -A -n other").starts_with("NAMESPACE "));
    berth(&site, "get retained absent").fails(1, "nothing called");
    berth(&site, "get retained -w").fails(2, "cannot watch");

    // All three disks have had the same name.
    for (notation, flag) in [("json", "--dry-run"), ("yaml", "--wait")] {
        let manifests = site.run(&format!("get retained -o {notation}"));
        assert!(!manifests.contains("hunter2"), "{manifests}");
        run(site.command(&["apply", "-f", "-", flag]), &manifests).ok();
    }
    assert_says(&site.run("get volumes -o wide"), &[&first, &second, &third]);
    assert_eq!(site.run("get retained"), "");

    site.run("delete volume/data");
    let event = site.run("get retained/data -o name");
    assert_says(&site.run(&format!("delete {event}")), &[&format!("{third} stays in the storage")]);
    assert_eq!((site.run("get retained").as_str(), site.cloud.disks().len()), ("", 3));
}

#[test]
fn apply_waits_while_a_mounted_file_system_grows() {
    let site = Site::with_disks(&["a"], &[]);
    let volume = |capacity| manifest("Volume", "data", json!({"plugin": "disks", "capacity": capacity}));
    apply_and_wait(&site, &volume("1Mi")).finish().ok();
    assert_says(&apply_and_wait(&site, &volume("2Mi")).finish().ok(), &["has not grown yet", "at the next mount"]);
    site.user("user", "data", json!({}));
    site.once("volume/data", "has grown", |it| it["status"]["growingTo"].is_null());
    apply_and_wait(&site, &database(1, "1Mi")).finish().ok();

    for (manifests, name, end) in
        [(volume("3Mi"), "data", "volume/data is ready\n"), (database(1, "3Mi"), "db-data-0", "job/db is ready\n")]
    {
        site.cloud.inject(Fault::new(Rpc::NodeExpandVolume, Effect::Hold));
        let mut applying = apply_and_wait(&site, &manifests);
        applying.prints("on node a");
        site.cloud.clear_faults();
        assert!(applying.finish().ok().ends_with(end));
        assert_eq!(site.disk(name).usable_bytes, 3 << 20);
    }
}

#[test]
fn apply_says_when_a_volume_can_grow_only_offline() {
    let site = Site::with_disks(&["a"], &["--offline-growth"]);
    apply_and_wait(&site, &database(2, "1Mi")).finish().ok();
    let said = apply_and_wait(&site, &database(2, "2Mi")).finish().ok();
    assert_says(&said, &["job/db is ready, but volume/db-data-0 and 1 other have not grown yet", "restart its job"]);
}

#[test]
fn describe_shows_the_defaults_for_nodes_and_snapshots() {
    let site = Site::with_disks(&["a"], &[]);
    let snapshots = json!({"parameters": {"tier": "cold"}, "secret": "copies"});
    site.tune(json!({"volumeDefaults": {"nodeSecret": "mounts"}, "snapshotDefaults": snapshots}));
    site.volume("data", json!({"nodeSecret": "own"}));
    assert_says(&site.run("describe plugin disks"), &["Default node secret:", "mounts", "tier=cold", "copies"]);
    assert_says(&site.run("describe volume data"), &["Node secret:", "default/own"]);
}

#[test]
fn describe_says_when_detach_cannot_cut_a_node_off() {
    for (flags, applies) in [(&[][..], true), (&["--no-attach"], false)] {
        let site = Site::with_disks(&["a"], flags);
        site.tune(json!({"onNodeLoss": "Detach"}));
        assert_eq!(site.run("describe plugin disks").contains("Detach does not apply"), !applies);
    }
}

#[test]
fn a_pools_free_space_is_shown() {
    let home = Home::new();
    let _dev = home.dev("--nodes 1 -f demo");
    home.berth("wait --for=jsonpath={.status.pools[0].free} plugin/local --timeout 1m").ok();
    let table = home.berth("get plugins").ok();
    assert!(table.contains(" FREE\n") && table.ends_with("i\n"), "{table}");
    assert_says(&home.berth("describe plugin local").ok(), &["Pools:", "WHERE", "FREE"]);
}
