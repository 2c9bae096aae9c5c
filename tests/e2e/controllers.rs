//! Three controllers on one etcd.

use std::fs;

use rustix::process::Signal;

use crate::support::https::{request, token_of};
use crate::support::site::{Site, found, until};

const NAMES: [&str; 3] = ["c1", "c2", "c3"];

/// They start together, and with their etcd. Returns once each lists the other two in its kubeconfig.
fn three_controllers() -> Site {
    let mut site = Site::new();
    let etcd = site.etcd();
    NAMES.iter().for_each(|name| site.spawn_controller(name, &["--etcd", &etcd]));
    let addresses = NAMES.map(|name| site.address(name));
    for name in NAMES {
        site.await_port(name);
        let lists_all = |text: String| addresses.iter().all(|address| text.contains(address));
        until("the controllers know each other", || lists_all(fs::read_to_string(kubeconfig(&site, name)).unwrap()));
    }
    site
}

fn kubeconfig(site: &Site, controller: &str) -> String {
    site.path(&format!("{controller}/kubeconfig"))
}

/// Who leads, as `asked` sees it.
fn leader(site: &mut Site, asked: &str) -> &'static str {
    let file = kubeconfig(site, asked);
    found("a controller leads", || {
        let answer = request(&file, Some(&token_of(&file)), "GET /berth/v1/controllers").text();
        NAMES.into_iter().find(|name| answer.contains(&format!("[\"{}\"", site.address(name))))
    })
}

#[test]
#[ignore = "needs etcd"]
fn needs_etcd_a_leader_without_the_key_makes_way_once_another_controller_has_one() {
    let mut site = Site::new();
    let etcd = site.etcd();
    site.controller("c1", &["--etcd", &etcd]);
    site.apply("Secret", "db", serde_json::json!({"data": {"password": "swordfish"}}));
    site.ready("secret/db");
    fs::write(site.path("key"), [1; 32]).unwrap();
    site.controller("c2", &["--etcd", &etcd, "--secrets-key-file", "key"]);
    assert!(!site.exit("c1").success() && site.log("c1").contains("give the key file"));
    site.kubeconfig = kubeconfig(&site, "c2").into();
    site.apply("Secret", "later", serde_json::json!({}));
    site.ready("secret/later");
}

/// The agent and the command line are told only of the leader, which then gets the signal.
fn lose_the_leader(signal: Signal) -> (Site, &'static str) {
    let mut site = three_controllers();
    let old = leader(&mut site, "c1");
    site.kubeconfig = kubeconfig(&site, old).into();
    site.agent("a", old);
    site.run_plugin(&[]);
    site.apply_writer(None);
    site.ready("job/writer");

    if signal == Signal::STOP {
        site.signal(old, signal);
    } else {
        assert_eq!(site.end(old, signal).success(), signal == Signal::TERM);
    }
    site.prove_led("after");
    until("the log comes", || site.attempt(&["logs", "job/writer"]).is_ok_and(|log| log == "writing\n"));
    assert_eq!(site.writers(), [("a".into(), true)]);
    assert_eq!(site.cloud.violations(), Vec::<String>::new());
    (site, old)
}

#[test]
#[ignore = "needs etcd"]
fn needs_etcd_controllers_share_their_credentials_and_tokens() {
    let site = three_controllers();
    let join_tokens = || NAMES.map(|name| fs::read_to_string(site.path(&format!("{name}/join-token"))).unwrap());
    let admin_tokens = NAMES.map(|name| token_of(kubeconfig(&site, name)));
    for tokens in [admin_tokens, join_tokens()] {
        assert!(tokens.iter().all(|token| *token == tokens[0]));
    }
    let token = site.berth(&["token", "create", "viewer"]);
    let statuses = || NAMES.map(|name| request(kubeconfig(&site, name), Some(token.trim()), "GET /version").status);
    assert_eq!(statuses(), [200; 3]);
    site.berth(&["token", "revoke", "viewer"]);
    until("all refuse the token", || statuses() == [401; 3]);
    let rotated = site.berth(&["token", "rotate-join"]);
    until("all have written the new join token", || join_tokens().iter().all(|token| *token == rotated));
}

#[test]
#[ignore = "needs etcd"]
fn needs_etcd_joining_logs_and_exec_work_through_any_controller() {
    let mut site = three_controllers();
    let leading = leader(&mut site, "c1");
    site.agent("a", NAMES.into_iter().find(|name| *name != leading).unwrap());
    site.run_plugin(&[]);
    site.apply_writer(None);
    site.ready("job/writer");
    for name in NAMES {
        site.kubeconfig = kubeconfig(&site, name).into();
        until("the log has the line", || site.berth(&["logs", "job/writer"]) == "writing\n");
        assert_eq!(site.berth(&["exec", "job/writer", "--", "sh", "-c", "echo $BERTH_NODE"]), "a\n");
    }
}

#[test]
#[ignore = "needs etcd"]
fn needs_etcd_a_killed_leader_is_replaced_and_no_task_notices() {
    lose_the_leader(Signal::KILL);
}

#[test]
#[ignore = "needs etcd"]
fn needs_etcd_a_stopped_leader_hands_over_and_no_task_notices() {
    lose_the_leader(Signal::TERM);
}

#[test]
#[ignore = "needs etcd"]
fn needs_etcd_a_frozen_leader_is_replaced_and_wakes_as_a_follower() {
    let (mut site, old) = lose_the_leader(Signal::STOP);
    site.signal(old, Signal::CONT);
    until("the old leader follows", || leader(&mut site, old) != old);
    site.prove_led("awake");
    until("it passes logs on", || site.attempt(&["logs", "job/writer"]).is_ok_and(|log| log == "writing\n"));
    assert_eq!(site.writers(), [("a".into(), true)]);
}
