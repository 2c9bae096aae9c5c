//! `berth cp` and `berth exec volume/NAME`.

use std::fs;

use serde_json::json;

use crate::support::site::{Site, until};

#[test]
#[ignore = "needs data"]
fn files_go_in_and_out_whether_or_not_a_job_holds_the_volume() {
    let site = Site::with_local_disks(&["a"]);
    site.volume_on("idle", "a", json!({"owner": "999:999"}));
    site.idle_database("a");
    let first = site.running("db", 1);
    let large: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(3 << 20).collect();
    fs::create_dir_all(site.path("site/deep")).unwrap();
    fs::write(site.path("site/deep/large"), &large).unwrap();
    fs::write(site.path("note"), "note").unwrap();

    for volume in ["idle", "data"] {
        site.run(&format!("cp site volume/{volume}:"));
        site.run(&format!("cp note volume/{volume}:site/deep/"));
        assert_eq!(site.visit(volume, "cat site/deep/note"), "note");
        site.run(&format!("cp volume/{volume}:/site {volume}-copy"));
        assert!(fs::read(site.path(&format!("{volume}-copy/deep/large"))).unwrap() == large);
        site.refuses(&["cp", &format!("volume/{volume}:absent"), "absent"], "No such file");
    }
    assert_eq!(site.visit("idle", "stat -c %u:%g site/deep/note"), "999:999\n");
    assert_eq!(site.command(&["exec", "volume/idle", "--", "sh", "-c", "exit 7"]).status().unwrap().code(), Some(7));
    assert_eq!(site.running("db", 1), first);
    until("nothing lasts", || site.list("allocations").len() == 2 && site.list("attachments").len() == 1);
}

#[test]
#[ignore = "needs data"]
fn no_path_or_link_leads_out_of_the_volume() {
    let site = Site::with_local_disks(&["a"]);
    site.idle_database("a");
    fs::create_dir(site.path("outside")).unwrap();
    fs::write(site.path("outside/private"), "private").unwrap();
    fs::write(site.path("note"), "note").unwrap();
    let outside = site.path("outside");
    let upward = format!("{}{outside}", "../".repeat(20));
    site.inside("job/db", &format!("ln -s {outside} data/absolute; ln -s {upward} data/relative"));

    for folder in ["absolute", "relative", &upward, &outside] {
        site.refuses(&["cp", &format!("volume/data:{folder}/private"), "fetched"], "No such file");
        site.refuses(&["cp", "note", &format!("volume/data:{folder}/private")], "No such file");
        site.refuses(&["exec", "volume/data", "--", "cat", &format!("{folder}/private")], "No such file");
    }
    site.refuses(&["exec", "volume/data", "--", "touch", "/usr/made-by-a-test"], "Read-only");
    assert_eq!(fs::read_to_string(site.path("outside/private")).unwrap(), "private");
}

#[test]
#[ignore = "needs data"]
fn a_file_that_does_not_fit_leaves_the_old_one_and_no_part_of_itself() {
    let site = Site::with_local_disks(&["a"]);
    site.volume_on("data", "a", json!({"capacity": "16Mi"}));
    site.visit("data", "echo old > file");
    fs::write(site.path("file"), vec![1; 20 << 20]).unwrap();
    site.refuses(&["cp", "file", "volume/data:file"], "No space left");
    assert_eq!(site.visit("data", "ls -A; cat file"), "file\nold\n");
}
