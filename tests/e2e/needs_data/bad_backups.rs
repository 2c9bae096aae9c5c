//! Each way in which a backup or a restore can fail names its cause, and leaves the job alone and nothing behind.

use std::fs;
use std::process::Command;

use berth::api::Reason;
use serde_json::json;

use crate::support::cluster::CONTROLLER;
use crate::support::data::PASSWORD;
use crate::support::records::{Start, assert_says};
use crate::support::s3::{ACCESS_KEY, SECRET_KEY};
use crate::support::site::{Site, until};

struct Day {
    site: Site,
    start: Vec<Start>,
    disk: String,
}

impl Day {
    fn new() -> Self {
        let site = Site::with_local_disks(&["a"]);
        site.wrap("a", "restic", r#"echo "$@" >> $SITE/arguments"#);
        site.idle_database("a");
        site.inside("job/db", "head -c 20M /dev/urandom > data/large");
        Self { start: site.running("db", 1), disk: site.disk_id("data"), site }
    }

    #[track_caller]
    fn fails(&self, line: &str, cause: Reason) -> String {
        let site = &self.site;
        let said = site.refuses(&line.split(' ').collect::<Vec<_>>(), &format!("{cause}: "));
        site.has_only(&["data"]);
        assert_eq!((&site.running("db", 1), &site.disk_id("data")), (&self.start, &self.disk));

        let mut shown = vec![said.clone(), site.log(CONTROLLER), site.log("a"), site.run("events")];
        shown.push(site.run("get allocations,backups,repositories,transfers,volumes -o json"));
        shown.push(fs::read_to_string(site.path("arguments")).unwrap_or_default());
        shown.extend(site.names("allocations").iter().filter_map(|name| site.attempt(&["logs", name]).ok()));
        for secret in [PASSWORD, "mistyped-word", ACCESS_KEY, SECRET_KEY] {
            assert_eq!(shown.iter().find(|text| text.contains(secret)), None);
        }
        said
    }
}

#[test]
#[ignore = "needs data"]
fn a_wrong_password_and_a_missing_restic_are_named_and_mended() {
    let day = Day::new();
    let site = &day.site;
    site.repository(&site.path("repository"), json!({}));
    site.ready("repository/offsite");

    site.repository_password("mistyped-word");
    day.fails("backup data --to offsite --name nightly", Reason::WrongPassword);
    assert_says(&site.explained("repository/offsite", Reason::WrongPassword), &["RESTIC_PASSWORD"]);
    site.repository_password(PASSWORD);
    site.ready("repository/offsite");

    site.uninstall("a", "restic");
    assert_says(&day.fails("backup data --to offsite --name nightly", Reason::ProgramMissing), &["restic", "node a"]);
    site.wrap("a", "restic", "true");
    site.run("backup data --to offsite --name nightly");
}

#[test]
#[ignore = "needs data"]
fn a_repository_that_is_out_of_reach_or_has_vanished_is_named_and_not_made_anew() {
    let mut day = Day::new();
    let closed = format!("rest:http://{}/", day.site.address("closed"));
    let site = &day.site;
    site.repository(&closed, json!({}));
    day.fails("backup data --to offsite", Reason::RepositoryUnreachable);

    site.repository(&site.path("repository"), json!({}));
    site.ready("repository/offsite");
    fs::rename(site.path("repository"), site.path("unmounted")).unwrap();
    day.fails("backup data --to offsite", Reason::RepositoryUnreachable);
    site.waits("repository/offsite", "RepositoryUnreachable");
    assert!(!fs::exists(site.path("repository")).unwrap());

    fs::rename(site.path("unmounted"), site.path("repository")).unwrap();
    site.run("refresh repository/offsite");
}

#[test]
#[ignore = "needs data"]
fn a_full_repository_is_named_and_takes_a_smaller_backup_afterwards() {
    let day = Day::new();
    let site = &day.site;
    fs::create_dir(site.path("small")).unwrap();
    assert!(
        Command::new("mount")
            .args(["-t", "tmpfs", "-o", "size=8m", "small", &site.path("small")])
            .status()
            .unwrap()
            .success()
    );
    site.repository(&site.path("small/repository"), json!({}));
    day.fails("backup data --to offsite", Reason::NoSpace);
    site.inside("job/db", "truncate -s 2M data/large");
    site.run("backup data --to offsite");
}

#[test]
#[ignore = "needs data"]
fn a_small_target_or_a_damaged_backup_replaces_nothing_and_a_verification_finds_the_damage() {
    let day = Day::new();
    let site = &day.site;
    site.repository(&site.path("repository"), json!({}));
    site.run("backup data --to offsite --name nightly");
    day.fails("restore data --from backup/nightly --capacity 16Mi", Reason::NoSpace);

    let schedule = |cron: &str, verify| json!({"backups": {"repository": "offsite", "cron": cron, "verify": verify}});
    site.volume_on("data", "a", schedule("*/4 * * * * *", None));
    until("the schedule has begun a backup", || site.names("backups").len() > 1);
    site.volume_on("data", "a", schedule("0 0 29 2 *", None));
    site.names("backups").iter().for_each(|name| site.ready(&format!("backup/{name}")));

    let spoil = "dd if=/dev/zero of=$(ls -S repository/data/*/* | head -n 1) bs=1k seek=500 count=1 conv=notrunc";
    assert!(Command::new("sh").args(["-c", spoil]).current_dir(site.path("")).output().unwrap().status.success());
    day.fails("restore data --from backup/nightly", Reason::BackupDamaged);

    site.volume_on("data", "a", schedule("0 0 29 2 *", Some("*/2 * * * * *")));
    assert_says(&site.waits("volume/data", "BackupDamaged"), &["verification"]);
}

#[test]
#[ignore = "needs data"]
fn a_snapshot_whose_worker_was_killed_before_it_could_report_counts_only_if_it_is_whole() {
    let day = Day::new();
    let site = &day.site;
    site.inside("job/db", "echo small > data/small");
    site.repository(&site.path("repository"), json!({}));
    let restic = crate::support::data::installed("restic").remove(0);
    let die_after_one_upload = |mark: &str, flags: &str| {
        let upload = format!(r#"touch $SITE/{mark}; {restic:?} "$@" {flags}; kill -9 $PPID $$"#);
        site.wrap("a", "restic", &format!(r#"[ "$1" != backup ] || [ -e $SITE/{mark} ] || {{ {upload}; }}"#));
    };

    die_after_one_upload("whole", "");
    site.run("backup data --to offsite --name whole");
    die_after_one_upload("partial", "--exclude large");
    assert_says(&day.fails("backup data --to offsite --name partial", Reason::WorkFailed), &["lacks 1 file"]);
    until("only the whole one is stored", || fs::read_dir(site.path("repository/snapshots")).unwrap().count() == 1);
}
