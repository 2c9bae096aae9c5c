//! Who may reach a controller, and what it does with its data folder and its port.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use serde_json::json;

use crate::support::https::{request, token_of};
use crate::support::site::{Site, until};

const JOBS: &str = "GET /apis/berth.dev/v1/jobs";
const LOG: &str = "GET /apis/berth.dev/v1/namespaces/default/allocations/a/log";
const FOR_ADMINS: [&str; 7] = [
    "POST /apis/berth.dev/v1/namespaces/default/allocations/a/exec?command=id",
    "POST /apis/berth.dev/v1/namespaces/default/jobs",
    "GET /apis/berth.dev/v1/tokens",
    "DELETE /apis/berth.dev/v1/tokens/admin",
    "POST /berth/v1/tokens",
    "POST /berth/v1/join-token",
    "GET /berth/v1/backup",
];

fn site() -> Site {
    let mut site = Site::new();
    site.controller("c", &[]);
    site
}

fn status(site: &Site, token: &str, line: &str) -> u16 {
    request(&site.kubeconfig, Some(token), line).status
}

#[test]
fn no_route_but_health_answers_without_an_api_token() {
    let site = site();
    for line in ["GET /healthz", "GET /readyz"] {
        assert_eq!(request(&site.kubeconfig, None, line).status, 200, "{line}");
    }
    let wrong = format!("berth1_admin_{}", "0".repeat(64));
    let join_token = fs::read_to_string(site.path("c/join-token")).unwrap();
    let (join_bearer, _pin) = join_token.rsplit_once('_').unwrap();
    let others =
        [JOBS, LOG, "GET /", "GET /version", "GET /metrics", "GET /berth/v1/controllers", "GET /healthz/../apis"];
    for line in others.into_iter().chain(FOR_ADMINS) {
        assert_eq!(request(&site.kubeconfig, None, line).status, 401, "{line}");
        assert_eq!((status(&site, &wrong, line), status(&site, join_bearer, line)), (401, 403), "{line}");
    }
}

#[test]
fn a_read_only_token_reads_and_does_nothing_else() {
    let site = site();
    site.berth(&["token", "create", "viewer", "--write-kubeconfig", "viewer.yaml"]);
    site.berth(&["get", "jobs", "--kubeconfig", "viewer.yaml"]);
    let token = token_of(site.path("viewer.yaml"));
    assert!(request(&site.kubeconfig, Some(&token), LOG).status != 403);
    for line in FOR_ADMINS {
        assert_eq!(status(&site, &token, line), 403, "{line}");
    }
}

#[test]
fn tokens_are_listed_and_stored_only_as_hashes() {
    let site = site();
    let created = site.berth(&["token", "create", "ci", "--role", "admin"]);
    let listed = site.berth(&["token", "list"]);
    let rows: Vec<Vec<_>> = listed.lines().skip(1).map(|row| row.split_whitespace().take(2).collect()).collect();
    assert_eq!(rows, [["admin", "Admin"], ["ci", "Admin"], ["join", "Join"]]);
    let store = String::from_utf8_lossy(&fs::read(site.path("c/store.redb")).unwrap()).into_owned();
    assert!(store.contains(site.get("token/ci")["spec"]["hash"].as_str().unwrap()));
    for token in [created.trim(), &token_of(&site.kubeconfig)] {
        assert!(!store.contains(token.rsplit_once('_').unwrap().1));
    }
    site.refuses(&["token", "create", "ci"], "already exists");
    site.refuses(&["token", "create", "../ci"], "lower-case letters");
}

#[test]
fn revoking_a_token_refuses_it_and_ends_its_watches() {
    let site = site();
    let token = site.berth(&["token", "create", "viewer"]);
    let watch = request(&site.kubeconfig, Some(token.trim()), &format!("{JOBS}?watch=true"));
    assert_eq!(watch.status, 200);
    site.berth(&["token", "revoke", "viewer"]);
    assert_eq!(status(&site, token.trim(), JOBS), 401);
    watch.text();

    site.berth(&["token", "create", "viewer"]);
    assert_eq!(status(&site, token.trim(), JOBS), 401);
}

#[test]
fn the_data_folder_gets_a_new_admin_token_when_the_old_one_is_revoked() {
    let site = site();
    let old = token_of(&site.kubeconfig);
    site.berth(&["token", "revoke", "admin"]);
    until("the kubeconfig is rewritten", || token_of(&site.kubeconfig) != old);
    assert_eq!((status(&site, &old, JOBS), status(&site, &token_of(&site.kubeconfig), JOBS)), (401, 200));
}

#[test]
fn the_credentials_are_private_and_survive_a_restart() {
    let mut site = site();
    let files = [site.path("c/kubeconfig"), site.path("c/join-token")];
    let read =
        || files.each_ref().map(|file| (fs::read(file).unwrap(), fs::metadata(file).unwrap().permissions().mode()));
    let before = read();
    assert!(before.iter().all(|(_, mode)| mode & 0o777 == 0o600));
    assert!(site.end("c", Signal::TERM).success());
    files.iter().for_each(|file| fs::remove_file(file).unwrap());
    site.controller("c", &[]);
    assert!(read() == before);
    site.berth(&["get", "nodes"]);
}

#[test]
fn a_busy_folder_or_port_gets_one_line() {
    let mut site = site();
    let port = site.address("c");
    let folder = site.refuses(&["controller", "--data-dir", "c", "--listen", "127.0.0.1:0"], "data folder c is in use");
    let port =
        site.refuses(&["controller", "--data-dir", "other", "--listen", &port], &format!("cannot listen on {port}"));
    assert_eq!((folder.lines().count(), port.lines().count()), (1, 1));
    site.berth(&["get", "nodes"]);
}

#[test]
fn a_key_hides_secrets_in_the_store_and_in_backups_and_is_needed_from_then_on() {
    let mut site = Site::new();
    fs::write(site.path("key"), [1; 32]).unwrap();
    fs::write(site.path("wrong"), [2; 32]).unwrap();
    site.controller("c", &["--secrets-key-file", "key"]);
    site.apply("Secret", "db", json!({"data": {"password": "swordfish"}}));
    site.berth(&["store", "backup", "backup"]);
    site.end("c", Signal::TERM);
    for file in ["c/store.redb", "backup"] {
        let stored = String::from_utf8_lossy(&fs::read(site.path(file)).unwrap()).into_owned();
        assert!(
            stored.contains("secrets/default/db") && !stored.contains("swordfish") && !stored.contains("PRIVATE KEY")
        );
    }

    fs::remove_dir_all(site.path("c")).unwrap();
    site.berth(&["store", "restore", "backup", "--data-dir", "c"]);
    let start = ["controller", "--data-dir", "c", "--listen", "127.0.0.1:0"];
    site.refuses(&start, "key");
    site.refuses(&[&start[..], &["--secrets-key-file", "wrong"]].concat(), "key");
    site.controller("c", &["--secrets-key-file", "key"]);
    assert_eq!(site.get("secret/db")["spec"]["data"]["password"], "<redacted>");
}

#[test]
fn rotating_the_join_token_keeps_out_new_nodes_only() {
    let mut site = site();
    let old = site.path("old-token");
    let new = site.path("c/join-token");
    fs::copy(&new, &old).unwrap();
    site.spawn_agent("joined", "c", &old);
    site.ready("node/joined");
    assert_eq!(site.berth(&["token", "rotate-join"]), fs::read_to_string(&new).unwrap());

    site.end("joined", Signal::TERM);
    site.spawn_agent("joined", "c", &old);
    site.apply("Job", "work", json!({"tasks": [{"name": "main", "command": ["sleep", "600"]}]}));
    site.ready("job/work");

    site.spawn_agent("late", "c", &old);
    until("the new node is refused", || site.log("late").contains("join token"));
    assert!(site.get("node/late").is_null());
    fs::copy(&new, &old).unwrap();
    site.ready("node/late");
}

#[test]
fn a_second_machine_takes_a_name_only_once_its_node_is_fenced() {
    let mut site = site();
    site.agent("a", "c");
    let identity = |site: &Site| site.get("node/a")["status"]["identity"].clone();
    let first = identity(&site);
    site.end("a", Signal::TERM);
    fs::remove_dir_all(site.path("a")).unwrap();
    site.spawn_agent("a", "c", &site.path("c/join-token"));
    until("the second machine is refused", || site.log("a").contains("fence"));
    assert_eq!(identity(&site), first);
    site.berth(&["fence", "a", "--force"]);
    until("the second machine has the name", || identity(&site).as_str().is_some_and(|now| now != first));
}
