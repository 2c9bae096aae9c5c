//! The fields that set up a task's surroundings, its ports and its end.

use std::collections::BTreeSet;
use std::fs;
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::support::image::Image;
use crate::support::records::{assert_says, shell, with};
use crate::support::site::{Site, until};

const REPORT: &str = "echo $(pwd) $(ulimit -Sn) $(ulimit -Hn) $DB_USER $DB_PASSWORD $PATH; exec sleep 600";

fn surroundings(site: &Site, more: Value) -> String {
    site.run("create secret db --from-literal USER=ann --from-literal PASSWORD=swordfish");
    let options = json!({
        "workingDir": "/tmp", "ulimits": {"nofile": "300:400"}, "envFrom": [{"secret": "db", "prefix": "DB_"}],
        "env": {"DB_USER": "own", "PATH": "/opt/bin:$(PATH)"}, "stopTimeout": "0s",
    });
    site.job("show", with(with(shell(REPORT), options), more), json!({}));
    site.ready("job/show");
    until("it has printed", || site.run("logs job/show").ends_with('\n'));
    site.run("logs job/show")
}

#[test]
fn a_process_gets_its_folder_limits_and_variables() {
    let site = Site::cluster(&["a"]);
    assert_says(&surroundings(&site, json!({})), &["/tmp 300 400 own swordfish ", ":/opt/bin:/usr/local/sbin:"]);
    site.job("lost", with(shell("true"), json!({"workingDir": "nowhere"})), json!({}));
    assert_says(&site.copy_waits("lost", "StartFailed"), &["workingDir", "nowhere"]);
}

#[test]
fn a_process_may_use_huge_pages_if_the_machine_has_them() {
    let site = Site::cluster(&["a"]);
    site.job("show", shell("grep THP_enabled /proc/self/status; exec sleep 600"), json!({}));
    site.ready("job/show");
    until("it has printed", || site.run("logs job/show").ends_with('\n'));
    let of_first_process = std::fs::read_to_string("/proc/1/status").unwrap();
    assert_says(&of_first_process, &[&site.run("logs job/show")]);
}

#[test]
#[ignore = "needs docker"]
fn needs_docker_a_container_gets_its_folder_limits_variables_and_restrictions() {
    let image = Image::busybox();
    let site = Site::cluster(&["a"]);
    let own = json!({
        "image": image.name, "readOnlyRoot": true, "dropCapabilities": ["ALL"], "sysctls": {"net.core.somaxconn": "777"},
    });
    assert_says(&surroundings(&site, own), &["/tmp 300 400 own swordfish /opt/bin:/"]);
    let inside = site
        .inside("job/show", "cat /proc/sys/net/core/somaxconn; grep CapBnd /proc/1/status; touch /new 2>&1 || true");
    assert_says(&inside, &["777\n", "0000000000000000", "Read-only file system"]);
    let used: Value = serde_json::from_str(&site.run("top -o json")).unwrap();
    assert!(used[0]["memoryBytes"].as_u64() > Some(0) && used[0]["diskBytes"].is_u64(), "{used}");
    drop(site);
}

#[test]
fn automatic_ports_let_allocations_share_a_node() {
    let site = Site::cluster(&["a"]);
    let task =
        with(shell("echo $BERTH_PORT_HTTP; exec sleep 600"), json!({"ports": [{"name": "http", "hostPort": "auto"}]}));
    site.job("web", task, json!({"count": 3}));
    site.ready("job/web");
    let chosen = site.allocations("web").into_iter().map(|it| it["status"]["ports"][0]["hostPort"].to_string());
    let chosen: BTreeSet<_> = chosen.collect();
    assert_eq!(chosen.len(), 3);
    let told = || {
        site.run("logs job/web")
            .lines()
            .map(|line| line.rsplit(' ').next().unwrap().to_owned())
            .collect::<BTreeSet<_>>()
    };
    until("each knows its port", || told() == chosen);
}

#[test]
#[ignore = "needs docker"]
fn needs_docker_a_port_is_published_only_on_its_host_ip() {
    let image = Image::busybox();
    let site = Site::cluster(&["a"]);
    let ports = json!([{"port": 80, "hostPort": "auto", "hostIP": "127.0.0.9"}]);
    let server = json!({"image": image.name, "ports": ports, "readiness": {"tcp": 80}, "stopTimeout": "0s"});
    site.job("web", with(shell("exec httpd -f"), server), json!({}));
    site.ready("job/web");
    let port = site.allocations("web")[0]["status"]["ports"][0]["hostPort"].to_string();
    assert_eq!(
        ["127.0.0.9", "127.0.0.1"].map(|host| TcpStream::connect(format!("{host}:{port}")).is_ok()),
        [true, false]
    );
    drop(site);
}

#[test]
fn pre_stop_runs_before_the_signal_and_cannot_hold_a_stop_up() {
    let site = Site::cluster(&["a"]);
    let task = site.traced("trap 'echo signal >> $SITE/order; exit' TERM", "sleep 600 & wait");
    let hook = json!({"preStop": ["sh", "-c", "echo hook >> $SITE/order; sleep 600"], "stopTimeout": "3s"});
    site.job("db", with(task, hook), json!({}));
    site.running("db", 1);
    site.run("delete job/db");
    until("it has gone", || site.list("allocations").is_empty());
    assert_eq!(fs::read_to_string(site.path("order")).unwrap(), "hook\nsignal\n");
}

#[test]
fn a_run_that_passes_its_deadline_is_stopped_and_its_last_lines_stay() {
    let site = Site::cluster(&["a"]);
    site.job("slow", shell("echo so far; exec sleep 600"), json!({"type": "Batch", "deadline": "5s"}));
    site.comes_to_say("job/slow", "RunFailed", &["deadline"]);
    until("its log is kept", || site.attempt(&["logs", "job/slow", "--stopped"]).is_ok_and(|log| log == "so far\n"));
    site.run("delete job/slow");
    until("the way to it is named", || {
        site.attempt(&["logs", "job/slow"]).is_err_and(|error| error.contains("--stopped"))
    });

    site.job("quick", shell("true"), json!({"type": "Batch", "deadline": "10m"}));
    site.wait("job/quick", "condition=Complete");
}

#[test]
fn a_secret_says_who_still_holds_its_old_value() {
    let site = Site::cluster(&["a"]);
    site.apply("Secret", "db", json!({"data": {"P": "one"}}));
    site.job("db", with(site.idler(""), json!({"envFrom": [{"secret": "db"}]})), json!({}));
    site.ready("job/db");
    assert_says(&site.run("describe secret/db"), &["job/db", "allocation/db-0-", "current"]);
    site.apply("Secret", "db", json!({"data": {"P": "two"}}));
    assert_says(&site.run("describe secret/db"), &["old, until `berth rollout restart job/db`"]);
    site.run("rollout restart job/db");
    until("none is old", || !site.run("describe secret/db").contains("old, until"));
}
