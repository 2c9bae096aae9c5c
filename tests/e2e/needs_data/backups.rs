//! Backups to a repository in a folder, and their way back.

use std::fs;
use std::os::unix::fs::symlink;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::cluster::{CONTROLLER, text};
use crate::support::data::{ODD_FILES, installed};
use crate::support::image::Image;
use crate::support::records::{assert_says, mounting, send, with};
use crate::support::site::{Site, found, until};

fn with_repository(nodes: &[&str]) -> (Site, String) {
    let site = Site::with_local_disks(nodes);
    let folder = site.path("repository");
    site.repository(&folder, json!({}));
    (site, folder)
}

fn stored(site: &Site, folder: &str) -> Vec<Value> {
    serde_json::from_str(&site.restic(folder, &["snapshots", "--json", "--no-lock"])).unwrap()
}

#[test]
#[ignore = "needs data"]
fn each_installed_restic_backs_up_and_restores_every_kind_of_file() {
    for restic in installed("restic") {
        eprintln!("with {restic:?}");
        let site = Site::with_local_disks(&["a", "b"]);
        for node in ["a", "b"] {
            site.uninstall(node, "restic");
            symlink(&restic, site.path(&format!("{node}-programs/restic"))).unwrap();
        }
        let folder = site.path("repository");
        site.repository(&folder, json!({}));
        site.idle_database("a");
        // Before 0.17, restic garbles a name that is not UTF-8. Before 0.15, it fills holes.
        site.inside("job/db", &format!("{ODD_FILES}; rm line*"));
        let (files, first) = (site.inventory("job/db"), site.running("db", 1));

        site.run("backup volume/data --to offsite --name nightly");
        assert_eq!(site.running("db", 1), first);
        site.has_only(&["data"]);
        assert_says(&site.run("logs backup/nightly"), &["saved as snapshot"]);
        let tags = stored(&site, &folder)[0]["tags"].to_string();
        assert_says(&tags, &["berth.namespace=default", "berth.volume=data", "berth.backup=nightly"]);
        assert_eq!(site.restic(&folder, &["dump", "latest", "/deep/er/a name with spaces"]), "text\n");

        site.inside("job/db", "rm -r data/deep; echo later > data/later");
        site.run("restore volume/data --from backup/nightly --to-node b");
        assert_eq!(site.running("db", 1)[0].node, "b");
        assert_eq!(site.inventory("job/db"), files);
    }
}

#[test]
#[ignore = "needs data"]
fn a_block_volume_an_empty_one_and_one_that_is_read_live_come_back() {
    let (site, _) = with_repository(&["a"]);
    site.idle_database("a");
    site.inside("job/db", "echo live > data/file");
    site.volume_on("empty", "a", json!({}));
    site.volume_on("device", "a", json!({"mode": "Block"}));
    site.visit("device", "dd if=/dev/urandom of=/volume bs=1M seek=3 count=2 conv=fsync status=none");

    for (volume, flag, mode, look) in [
        ("data", "--live", "Filesystem", "cat file"),
        ("empty", "", "Filesystem", "ls -A"),
        ("device", "", "Block", "sha256sum /volume"),
    ] {
        site.run(&format!("backup {volume} --to offsite --name {volume} {flag}"));
        let copy = format!("{volume}-copy");
        site.volume(&copy, json!({"capacity": null, "mode": mode, "source": {"backup": volume}}));
        site.ready(&format!("volume/{copy}"));
        assert_eq!(site.visit(&copy, look), site.visit(volume, look));
    }
}

#[test]
#[ignore = "needs data"]
fn a_schedule_prunes_only_its_own_backups_verifies_and_shows_the_last_good_one() {
    let (site, folder) = with_repository(&["a"]);
    site.volume_on("data", "a", json!({}));
    site.visit("data", "echo kept > file");
    site.run("backup data --to offsite --name by-hand");
    let schedule =
        json!({"repository": "offsite", "cron": "*/5 * * * * *", "keep": {"last": 1}, "verify": "*/7 * * * * *"});
    site.volume_on("data", "a", json!({"backups": schedule}));

    let good = || {
        site.list("backups")
            .into_iter()
            .filter(|it| it["status"]["id"].is_string() && it["metadata"]["name"] != "by-hand")
    };
    let first = found("a scheduled backup is done", || good().next());
    site.gone(&format!("backup/{}", text(&first["metadata"]["name"])));
    assert!(good().next().is_some(), "the last good backup is gone");
    site.once("volume/data", "has been verified", |volume| volume["status"]["backups"]["lastVerified"].is_string());
    assert_says(&site.run("get volumes"), &["BACKUP"]);

    site.volume_on("data", "a", json!({}));
    site.has_only(&["data"]);
    let ids: Vec<_> = stored(&site, &folder).iter().map(|snapshot| snapshot["id"].clone()).collect();
    assert!(ids.contains(&site.get("backup/by-hand")["status"]["id"]) && !ids.contains(&first["status"]["id"]));
}

#[test]
#[ignore = "needs data"]
fn the_lock_of_a_killed_upload_does_not_stop_pruning_and_a_strangers_lock_does() {
    let (site, folder) = with_repository(&["a"]);
    site.volume_on("data", "a", json!({}));
    site.ready("repository/offsite");
    // The first upload reads for ever, so it has its lock when it is killed.
    let restic = installed("restic").remove(0);
    let stall = format!(
        r#"[ "$1" != backup ] || [ -e $SITE/worker ] || {{ echo $PPID > $SITE/worker; sleep 600 | {restic:?} backup --stdin; }}"#
    );
    site.wrap("a", "restic", &stall);
    site.apply("Backup", "nightly", json!({"volume": "data", "repository": "offsite", "reclaim": "Delete"}));
    let locks = || fs::read_dir(format!("{folder}/locks")).unwrap().count();
    let worker = found("it uploads", || fs::read_to_string(site.path("worker")).ok()?.trim().parse().ok());
    until("the repository is locked", || locks() > 0);
    send(worker, Signal::KILL);
    site.ready("backup/nightly");
    assert_eq!(locks(), 1);

    site.run("delete backup/nightly --timeout 60s");
    assert_eq!((locks(), stored(&site, &folder).len()), (0, 0));

    let mut site = site;
    site.apply("Backup", "second", json!({"volume": "data", "repository": "offsite", "reclaim": "Delete"}));
    site.ready("backup/second");
    let mut stranger = std::process::Command::new("sh");
    stranger.args(["-c", "sleep 600 | restic --no-cache --repo repository backup --stdin"]).current_dir(site.path(""));
    site.spawn("stranger", stranger.env("RESTIC_PASSWORD", crate::support::data::PASSWORD));
    until("the stranger has a lock", || locks() > 0);
    site.run("delete backup/second --wait=false");
    site.waits("repository/offsite", "RepositoryLocked");
    assert_eq!((locks(), stored(&site, &folder).len()), (1, 1));
}

#[test]
#[ignore = "needs data"]
fn a_restore_brings_back_a_volume_whose_node_is_dead_once_that_is_fenced() {
    let mut site = Site::cluster_with(&[], &["--node-timeout", "3s"]);
    ["a", "b"].iter().for_each(|node| site.agent_with_programs(node));
    site.local_plugin("disks", &["--per-node"]);
    site.repository(&site.path("repository"), json!({}));
    site.idle_database("a");
    site.inside("job/db", "echo saved > data/file");
    site.run("backup data --to offsite --name nightly");

    site.power_off("a");
    site.once("node/a", "is lost", |node| node["status"]["heartbeating"] == false);
    site.refuses(&["restore", "data", "--from", "backup/nightly"], "--to-node");
    site.apply("Transfer", "back", json!({"volume": "data", "from": {"backup": "nightly"}, "to": {"node": "b"}}));
    site.once("transfer/back", "waits for a fence", |it| it["status"]["conditions"].to_string().contains("be fenced"));
    assert_eq!(site.starts("db").len(), 1);

    site.run("fence a");
    site.ready("transfer/back");
    assert_eq!(site.running("db", 1)[0].node, "b");
    assert_eq!(site.inside("job/db", "cat data/file"), "saved\n");

    site.start_again("a");
    site.run("unfence a");
    site.ready("node/a");
    site.plugin_reads("2/2", "2/2");
    assert_eq!(site.visit(&text(&site.get("transfer/back")["status"]["previous"]), "cat file"), "saved\n");
}

#[test]
#[ignore = "needs data"]
fn a_second_cluster_lists_and_restores_and_a_site_comes_back_from_its_saved_records() {
    let (first, folder) = with_repository(&["a"]);
    first.volume_on("data", "a", json!({}));
    first.visit("data", "echo saved > file");
    first.run("backup data --to offsite --name nightly");
    first.repository(&folder, json!({"records": {"cron": "*/3 * * * * *", "keep": {"last": 2}}}));
    first.once("repository/offsite", "has the records", |it| it["status"]["lastRecordsTime"].is_string());
    first.repository(&folder, json!({}));
    first.once("repository/offsite", "rests", |it| {
        it["status"]["inUpkeep"].is_null() && it["status"]["nextRecordsTime"].is_null()
    });

    let second = Site::with_local_disks(&["x"]);
    second.repository(&folder, json!({"readOnly": true}));
    second.ready("repository/offsite");
    second.volume("data", json!({"capacity": "64Mi", "source": {"backup": "nightly"}}));
    second.job("db", with(second.idler(""), mounting("data")), json!({}));
    second.running("db", 1);
    assert_eq!(second.inside("job/db", "cat data/file"), "saved\n");
    second.refuses(&["backup", "data", "--to", "offsite"], "readOnly");

    let mut third = Site::new();
    third.restic(&folder, &["restore", "latest", "--tag", "berth.records", "--target", "."]);
    third.berth(&["store", "restore", "cluster.backup", "--data-dir", &third.path(CONTROLLER)]);
    third.controller(CONTROLLER, &[]);
    until("the records are back", || third.get("backup/nightly")["status"]["id"].is_string());
}

#[test]
#[ignore = "needs data and docker"]
fn needs_docker_restic_can_come_from_an_image() {
    let image = Image::with_restic();
    let mut site = Site::cluster(&[]);
    site.agent_with_programs("a");
    site.uninstall("a", "restic");
    site.local_plugin("disks", &["--per-node"]);
    fs::create_dir(site.path("repository")).unwrap();
    site.repository(&site.path("repository"), json!({"image": image.name}));
    site.idle_database("a");
    site.inside("job/db", "echo saved > data/file");
    site.run("backup data --to offsite --name nightly");
    site.inside("job/db", "echo later > data/file");
    site.run("restore data --from backup/nightly");
    assert_eq!(site.inside("job/db", "cat data/file"), "saved\n");
}

#[test]
#[ignore = "needs data"]
fn a_volume_that_a_template_takes_over_gets_its_schedule_and_says_that_the_repository_is_missing() {
    let site = Site::with_local_disks(&["a"]);
    site.volume_on("db-data-0", "a", json!({}));
    let schedule = json!({"repository": "offsite", "cron": "0 0 29 2 *"});
    let template = json!({"name": "data", "spec": {"plugin": "disks", "capacity": "64Mi", "backups": schedule}});
    let task = with(site.idler(""), json!({"mounts": [{"template": "data", "path": "data"}]}));
    site.job("db", task, json!({"volumeTemplates": [template]}));
    assert_says(&site.waits("volume/db-data-0", "RepositoryNotReady"), &["repository/offsite does not exist"]);
    site.repository(&site.path("repository"), json!({}));
    site.waits_for_nothing("volume/db-data-0");
}
