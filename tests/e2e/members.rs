//! Controllers that run etcd themselves: converting, joining, replacing one, and recovering from a lost quorum.

use std::fs;
use std::path::Path;

use rustix::process::{Signal, kill_process};
use serde_json::json;

use crate::support::cluster::CONTROLLER;
use crate::support::records::assert_says;
use crate::support::site::{Site, found, until};

fn spawn_member(site: &mut Site, name: &str, flags: &[&str]) {
    let ports = site.member_ports(name);
    let own = ["--name", name, "--node-timeout", "60s", &ports[0], &ports[1]];
    site.spawn_controller(name, &[&own, flags].concat());
}

fn spawn_joiner(site: &mut Site, name: &str, through: &str, token_file: &str, flags: &[&str]) {
    let server = format!("https://{}", site.address(through));
    spawn_member(site, name, &[&["--join", &server, "--token-file", token_file], flags].concat());
}

fn join(site: &mut Site, name: &str, through: &str) {
    spawn_joiner(site, name, through, "token", &[]);
    site.await_port(name);
}

/// A site on the embedded store, whose job `writer` runs with a volume on the node `a`.
fn embedded_site() -> Site {
    let site = Site::with_disks(&["a"], &[]);
    site.apply_writer(None);
    site.ready("job/writer");
    site
}

fn convert(site: &mut Site) {
    site.end(CONTROLLER, Signal::TERM);
    spawn_member(site, CONTROLLER, &["--cluster-init"]);
    site.await_port(CONTROLLER);
    fs::write(site.path("token"), site.run("token create peers --role controller")).unwrap();
}

/// The controllers are `c`, `d` and `e`.
fn three_controllers() -> Site {
    let mut site = embedded_site();
    convert(&mut site);
    join(&mut site, "d", CONTROLLER);
    join(&mut site, "e", "d");
    site.controllers_read(&["Ready"; 3]);
    site
}

fn use_controller(site: &mut Site, name: &str) {
    site.kubeconfig = site.path(&format!("{name}/kubeconfig")).into();
}

#[test]
#[ignore = "needs etcd"]
fn needs_etcd_a_dead_controller_is_replaced_and_no_task_notices() {
    let mut site = three_controllers();
    let member = site.member_of(CONTROLLER).unwrap();
    site.end(CONTROLLER, Signal::KILL);
    until("its member has gone with it", || !crate::support::records::is_alive(member.as_raw_pid().unsigned_abs()));
    use_controller(&mut site, "d");
    site.controllers_read(&["Down", "Ready", "Ready"]);
    site.prove_led("after");

    site.refuses(&["delete", "controller/e"], "the quorum would be lost");
    fs::rename(site.path(CONTROLLER), site.path("old-disk")).unwrap();
    spawn_joiner(&mut site, CONTROLLER, "d", "token", &[]);
    assert!(!site.exit(CONTROLLER).success());
    assert_says(&site.log(CONTROLLER), &["first run `berth delete controller/c`"]);

    // etcd refuses a change of members for some seconds after they have connected.
    until("it is removed", || site.attempt(&["delete", "controller/c"]).is_ok());
    join(&mut site, CONTROLLER, "d");
    site.controllers_read(&["Ready"; 3]);
    site.end("e", Signal::KILL);
    site.controllers_read(&["Ready", "Ready", "Down"]);
    site.prove_led("again");
    assert_eq!(site.writers(), [("a".into(), true)]);
}

#[test]
#[ignore = "needs etcd"]
fn needs_etcd_one_controller_recovers_from_a_lost_quorum() {
    let mut site = three_controllers();
    for lost in [CONTROLLER, "e"] {
        site.end(lost, Signal::KILL);
    }
    site.refuses(&["store", "recover", "--data-dir", "d"], "in use");
    site.end("d", Signal::TERM);
    site.run("store recover --data-dir d");
    site.start_again("d");
    site.await_port("d");
    use_controller(&mut site, "d");
    site.controllers_read(&["Ready"]);
    site.prove_led("after");
    join(&mut site, "f", "d");
    site.controllers_read(&["Ready", "Ready"]);
    site.ready("job/writer");
    assert_eq!(site.writers(), [("a".into(), true)]);
}

#[test]
#[ignore = "needs etcd"]
fn needs_etcd_a_crash_at_any_stage_of_the_conversion_loses_nothing() {
    let mut site = embedded_site();
    site.apply("Secret", "db", json!({"data": {"password": "swordfish"}}));
    let records = |site: &Site| {
        let all =
            ["jobs", "volumes", "secrets", "allocations", "attachments"].into_iter().flat_map(|kind| site.list(kind));
        all.map(|record| (record["metadata"]["uid"].clone(), record["spec"].clone())).collect::<Vec<_>>()
    };
    let before = records(&site);
    site.end(CONTROLLER, Signal::KILL);
    for stage in ["etcd-member.draft", "etcd-member.draft/data/member/wal", "etcd-member"] {
        spawn_member(&mut site, CONTROLLER, &["--cluster-init"]);
        let has_come_to = |stage| Path::new(&site.path(&format!("c/{stage}"))).exists();
        until(stage, || has_come_to(stage) || has_come_to("etcd-member"));
        site.end(CONTROLLER, Signal::KILL);
        // Without the flag it goes on with whichever store is the true one.
        spawn_member(&mut site, CONTROLLER, &[]);
        site.await_port(CONTROLLER);
        assert_eq!(records(&site), before, "{stage}");
        site.end(CONTROLLER, Signal::KILL);
    }
    site.start_again(CONTROLLER);
    site.await_port(CONTROLLER);
    let member = found("its member runs", || site.member_of(CONTROLLER));
    kill_process(member, Signal::KILL).unwrap();
    until("another has taken its place", || site.member_of(CONTROLLER).is_some_and(|now| now != member));
    until("it takes writes", || site.attempt(&["cordon", "a"]).and(site.attempt(&["uncordon", "a"])).is_ok());
    site.prove_led("after");
    assert_eq!(site.writers(), [("a".into(), true)]);
}

#[test]
#[ignore = "needs etcd"]
fn needs_etcd_a_join_that_cannot_work_ends_with_one_line_and_adds_no_member() {
    let mut site = Site::cluster(&[]);
    let refused = |site: &mut Site, name: &str, token_file: &str, flags: &[&str], says: &str| {
        spawn_joiner(site, name, CONTROLLER, token_file, flags);
        assert!(!site.exit(name).success());
        assert_says(&site.log(name), &[says]);
        assert_eq!(site.log(name).lines().count(), 1, "{}", site.log(name));
    };
    fs::write(site.path("revoked"), site.run("token create early --role controller")).unwrap();
    refused(&mut site, "early", "revoked", &[], "with --cluster-init first");
    site.run("token revoke early");
    convert(&mut site);
    fs::write(site.path("nonsense"), "swordfish").unwrap();
    fs::write(site.path("key"), [1; 32]).unwrap();
    refused(&mut site, "j1", "revoked", &[], "unknown or was revoked");
    refused(&mut site, "j2", "c/join-token", &[], "--role controller");
    refused(&mut site, "j3", "nonsense", &[], "--role controller");
    refused(&mut site, "j4", "token", &["--secrets-key-file", "key"], "the same --secrets-key-file");
    site.controllers_read(&["Ready"]);
    site.refuses(&["delete", "controller/c"], "the last one");
}

#[test]
#[ignore = "needs etcd"]
fn needs_etcd_a_controller_that_has_lost_its_member_begins_no_empty_cluster() {
    let mut site = Site::cluster(&[]);
    convert(&mut site);
    site.end(CONTROLLER, Signal::TERM);
    fs::remove_dir_all(site.path("c/etcd-member")).unwrap();
    for flags in [&["--cluster-init"][..], &[]] {
        spawn_member(&mut site, CONTROLLER, flags);
        assert!(!site.exit(CONTROLLER).success());
        assert_says(site.log(CONTROLLER).lines().last().unwrap(), &["is missing", "--join"]);
    }
}

#[test]
#[ignore = "needs etcd"]
fn needs_etcd_the_ca_is_replaced_under_three_controllers_and_a_running_task() {
    let mut site = three_controllers();
    let pin = |site: &Site| {
        serde_json::from_slice::<serde_json::Value>(&fs::read(site.path("a/cluster.json")).unwrap()).unwrap()
    };
    let old = pin(&site)["pin"].clone();
    fs::copy(&site.kubeconfig, site.path("old-kubeconfig")).unwrap();
    for step in 1..=3 {
        until("the step is taken", || {
            site.attempt(&["store", "replace-ca"]).is_ok_and(|said| said.contains(&format!("Step {step} of 3")))
        });
        if step == 1 {
            site.refuses(&["store", "replace-ca"], "has not been restarted");
        }
        for name in [CONTROLLER, "d", "e"] {
            site.end(name, Signal::TERM);
            site.start_again(name);
            site.await_port(name);
            site.controllers_read(&["Ready"; 3]);
        }
    }
    site.prove_led("after");
    until("the node trusts only the new CA", || pin(&site)["pin"] != old && pin(&site)["otherPin"].is_null());
    assert_eq!(site.writers(), [("a".into(), true)]);
    site.refuses(&["get", "nodes", "--kubeconfig", "old-kubeconfig"], "copy certificate-authority-data");
    assert_eq!(fs::read_to_string(site.path("d/etcd-member/ca.pem")).unwrap().matches("BEGIN").count(), 1);
}

#[test]
fn a_missing_etcd_is_named_and_the_embedded_store_stays() {
    let mut site = Site::cluster(&[]);
    site.apply("Secret", "db", json!({}));
    site.end(CONTROLLER, Signal::TERM);
    for (program, says) in [("./no-etcd", "install etcd"), ("true", "is not etcd")] {
        spawn_member(&mut site, CONTROLLER, &["--cluster-init", "--etcd-program", program]);
        assert!(!site.exit(CONTROLLER).success());
        assert_says(site.log(CONTROLLER).lines().last().unwrap(), &[says]);
    }
    site.controller(CONTROLLER, &[]);
    assert_eq!(site.list("secrets").len(), 1);
}
