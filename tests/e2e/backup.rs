//! Backing up a running cluster, and restoring it under nodes that kept running.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::process::Signal;
use serde_json::json;

use crate::support::site::{Site, until};

/// Replaces the controller `c` by one at the same address that knows only the backup.
fn restore(site: &mut Site, store: &[&str]) {
    site.end("c", Signal::TERM);
    fs::remove_dir_all(site.path("c")).unwrap();
    site.berth(&[&["store", "restore", "backup", "--data-dir", "c"], store].concat());
    site.controller("c", store);
}

#[test]
fn a_restore_brings_back_the_records_and_the_credentials() {
    let mut site = Site::new();
    site.controller("c", &[]);
    site.apply("Secret", "kept", json!({"data": {"a": "b"}}));
    site.berth(&["token", "create", "viewer", "--write-kubeconfig", "viewer.yaml"]);
    let uid = site.get("secret/kept")["metadata"]["uid"].clone();
    let join_token = fs::read(site.path("c/join-token")).unwrap();
    site.berth(&["store", "backup", "backup"]);
    assert_eq!(fs::metadata(site.path("backup")).unwrap().permissions().mode() & 0o777, 0o600);
    site.apply("Secret", "later", json!({"data": {"a": "b"}}));

    restore(&mut site, &[]);
    site.kubeconfig = site.path("viewer.yaml").into();
    let secrets = site.get("secrets");
    assert_eq!(
        Vec::from_iter(secrets["items"].as_array().unwrap().iter().map(|secret| &secret["metadata"]["uid"])),
        [&uid]
    );
    assert!(fs::read(site.path("c/join-token")).unwrap() == join_token);
}

#[test]
fn a_bad_backup_or_a_used_store_is_refused_and_nothing_is_overwritten() {
    let mut site = Site::new();
    site.controller("c", &[]);
    site.berth(&["store", "backup", "backup"]);
    site.apply("Secret", "later", json!({"data": {"a": "b"}}));
    let whole = fs::read(site.path("backup")).unwrap();
    let flipped = |at: usize| [&whole[..at], &[whole[at] ^ 2], &whole[at + 1..]].concat();
    for (bytes, why) in [
        (whole[..whole.len() - 1].to_vec(), "damaged"),
        (flipped(whole.len() / 2), "damaged"),
        (flipped("berth-backup\n".len() + 3), "use a newer berth"),
        (fs::read(&site.kubeconfig).unwrap(), "not a Berth backup"),
    ] {
        fs::write(site.path("bad"), bytes).unwrap();
        site.refuses(&["store", "restore", "bad", "--data-dir", "new"], why);
        assert!(!Path::new(&site.path("new")).exists());
    }

    site.refuses(&["store", "restore", "backup", "--data-dir", "c"], "in use");
    site.end("c", Signal::TERM);
    site.refuses(&["store", "restore", "backup", "--data-dir", "c"], "not empty");
    site.attempt(&["store", "backup", "backup"]).unwrap_err();
    assert!(fs::read(site.path("backup")).unwrap() == whole);
    assert!(
        !fs::read_dir(site.path("")).unwrap().any(|file| file
            .unwrap()
            .path()
            .extension()
            .is_some_and(|end| end == "partial"))
    );
    site.controller("c", &[]);
    site.berth(&["get", "secret/later"]);
}

#[test]
fn an_old_backup_starts_no_second_writer() {
    let mut site = Site::new();
    site.controller("c", &[]);
    site.agent("a", "c");
    site.agent("b", "c");
    // Without an attach step, nothing but Berth keeps a second node from mounting the disk.
    site.run_plugin(&["--no-attach"]);
    site.apply_writer(Some("a"));
    site.ready("job/writer");
    assert_eq!(site.writers(), [("a".into(), true)]);
    site.berth(&["store", "backup", "backup"]);
    site.apply_writer(Some("b"));
    until("the writer has moved", || site.writers().len() == 2);
    let moved = [("a".into(), false), ("b".into(), true)];
    assert_eq!(site.writers(), moved);

    // The backup says that the volume is on a. Only b knows better, and it is silent.
    site.end("b", Signal::KILL);
    restore(&mut site, &[]);
    until("the leader has given up on b", || site.get("node/b")["status"]["heartbeating"] == false);
    assert_eq!(site.get("node/a")["status"]["heartbeating"], true);
    assert_eq!(site.writers(), moved);

    site.agent("b", "c");
    until("the writer is back", || site.writers().len() == 3);
    assert_eq!(site.writers(), [("a".into(), false), ("b".into(), false), ("a".into(), true)]);
    assert_eq!(site.cloud.violations(), Vec::<String>::new());
}

#[test]
#[ignore = "needs etcd"]
fn needs_etcd_a_site_moves_from_the_embedded_store_with_its_tasks_running() {
    let mut site = Site::new();
    let etcd = site.etcd();
    site.controller("c", &[]);
    site.agent("a", "c");
    site.run_plugin(&[]);
    site.apply_writer(None);
    site.ready("job/writer");
    site.berth(&["store", "backup", "backup"]);

    restore(&mut site, &["--etcd", &etcd]);
    site.prove_led("after");
    site.ready("job/writer");
    assert_eq!(site.writers(), [("a".into(), true)]);
    assert_eq!(site.cloud.violations(), Vec::<String>::new());
    assert!(!Path::new(&site.path("c/store.redb")).exists());
}
