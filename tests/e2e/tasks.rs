//! What a task is given, how it is checked, and what is said when it cannot run.

mod clock;
mod damage;
mod secrets;

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::cluster::CONTROLLER;
use crate::support::records::{assert_says, is_alive, send, shell, with};
use crate::support::site::{Site, found, until};

fn named(name: &str, task: Value) -> Value {
    with(task, json!({"name": name}))
}

fn task_status(site: &Site, job: &str, holds: impl Fn(&Value) -> bool) -> Value {
    let look = || Some(site.allocations(job).first()?["status"]["tasks"][0].clone()).filter(&holds);
    found(&format!("the task of {job} shows it"), look)
}

#[test]
fn init_tasks_finish_in_order_before_the_others_start_and_run_once() {
    let site = Site::cluster(&["a"]);
    let init = |name, script| with(named(name, site.traced("", script)), json!({"init": true}));
    let tasks = [
        named("app", site.idler("echo app >> $SITE/order")),
        init("first", "test -e $SITE/go; echo first >> $SITE/order"),
        init("second", "echo second >> $SITE/order"),
        named("sidecar", site.idler("echo app >> $SITE/order")),
    ];
    site.apply("Job", "web", json!({"tasks": tasks}));
    assert_says(&site.copy_waits("web", "CrashLoop"), &["first", "code 1"]);
    site.touch("go");
    let starts = site.running("web", 2).len();
    let pid = site.alive("web")[0].pid;
    assert_eq!((starts, fs::read_to_string(site.path("order")).unwrap()), (2, "first\nsecond\napp\napp\n".into()));

    let before = site.starts("web").len();
    send(pid, Signal::KILL);
    site.start_number("web", before + 1);
    assert_eq!(fs::read_to_string(site.path("order")).unwrap(), "first\nsecond\napp\napp\napp\n");
}

#[test]
fn a_task_gets_its_files_secrets_and_variables_and_nothing_of_the_agents() {
    let mut site = Site::cluster(&[]);
    site.agent_with("a", CONTROLLER, &["--label", "rack=r7"]);
    let script =
        "cat conf/app.ini key; echo; stat -Lc %a key; echo $1 $URL $BERTH_LABEL_RACK [$BERTH_CONFIG]; command -v berth";
    let task = json!({
        "args": ["sh", "$(BERTH_JOB)-$(BERTH_INDEX)"],
        "env": {"URL": "db://$(PASSWORD)@$(BERTH_NODE_IP)/$(UNKNOWN)"},
        "secretEnv": {"PASSWORD": {"secret": "db", "key": "password"}},
        "files": [{"path": "conf/app.ini", "text": "mode = fast\n"}, {"path": "key", "secret": "db", "key": "key"}],
    });
    site.job("show", with(shell(script), task), json!({"type": "Batch"}));
    assert_says(&site.copy_waits("show", "SecretMissing"), &["db"]);
    site.run("create secret db --from-literal password=sesame");
    until("the missing key is named", || site.copy_waits("show", "SecretMissing").contains("\"key\""));
    site.run("create secret db --from-literal key=private --overwrite");
    site.wait("job/show", "condition=Complete");
    let log = site.run("logs job/show");
    let expected = "mode = fast\nprivate\n600\nshow-0 db://sesame@127.0.0.1/$(UNKNOWN) r7 []\n";
    assert!(log.starts_with(expected) && log.ends_with("/berth\n"), "{log}");
}

#[test]
fn readiness_follows_a_command_and_liveness_restarts() {
    let site = Site::cluster(&["a"]);
    let check = |test: &str| json!({"command": ["sh", "-c", test], "delay": "0s", "interval": "100ms", "failures": 2});
    let checks = json!({"readiness": check("test -e $SITE/warm"), "liveness": check("! rm $SITE/sick")});
    let checks = with(checks, json!({"liveness": {"failures": 1, "timeout": "1m"}}));
    site.job("web", with(site.idler(""), checks), json!({}));
    site.copy_waits("web", "CheckFailing");
    site.touch("warm");
    let first = site.running("web", 1);
    fs::remove_file(site.path("warm")).unwrap();
    site.once("job/web", "runs but is not ready", |job| job["status"]["ready"] == 0 && job["status"]["running"] == 1);
    assert_eq!(site.alive("web"), first);

    site.touch("sick");
    site.start_number("web", 2);
    assert!(!is_alive(first[0].pid));
    site.await_event(&format!("allocation/{}", first[0].allocation), "liveness");
}

#[test]
fn a_process_waits_for_a_port_that_another_program_has() {
    let mut site = Site::cluster(&["a"]);
    let address = site.address("web");
    let port = site.port("web");
    let squatter = TcpListener::bind(&address).unwrap();
    site.job("web", with(site.idler(""), json!({"ports": [{"port": port}]})), json!({}));
    assert_says(&site.copy_waits("web", "StartFailed"), &[&format!("{address} is in use")]);
    assert_eq!(site.starts("web"), []);
    drop(squatter);
    site.running("web", 1);
}

#[test]
fn readiness_follows_a_port_or_an_http_status() {
    let mut site = Site::cluster(&["a"]);
    let address = site.address("web");
    let port = site.port("web");
    let checked = |check: Value| with(site.idler(""), json!({"readiness": with(check, json!({"interval": "100ms"}))}));
    let ports = json!({"ports": [{"name": "web", "port": port}]});
    site.job("tcp", with(checked(json!({"tcp": "web"})), ports), json!({}));
    site.job("http", checked(json!({"http": {"port": port, "path": "/health"}})), json!({}));
    site.copy_waits("tcp", "CheckFailing");

    // The test answers in the tasks' place.
    let listener = TcpListener::bind(address).unwrap();
    let status = Arc::new(AtomicU16::new(503));
    let answer = Arc::downgrade(&status);
    std::thread::spawn(move || {
        for (mut stream, status) in listener.incoming().flatten().map_while(|it| Some((it, answer.upgrade()?))) {
            let mut request = [0; 1024];
            let _ = stream.read(&mut request);
            let status = if request.starts_with(b"GET /health ") { status.load(Ordering::Relaxed) } else { 404 };
            let _ = stream.write_all(format!("HTTP/1.1 {status} X\r\ncontent-length: 0\r\n\r\n").as_bytes());
        }
    });
    site.ready("job/tcp");
    assert_eq!(site.allocations("tcp")[0]["status"]["ports"][0]["port"], port);
    until("the status is quoted", || site.copy_waits("http", "CheckFailing").contains("503"));
    status.store(200, Ordering::Relaxed);
    site.ready("job/http");
}

#[test]
fn status_shows_the_exit_code_or_the_signal_and_the_restarts() {
    let site = Site::cluster(&["a"]);
    site.job("crashing", shell("exit 3"), json!({}));
    assert_eq!(task_status(&site, "crashing", |task| task["restarts"].as_u64() >= Some(2))["exitCode"], 3);
    site.job("killed", site.idler(""), json!({}));
    send(site.start_number("killed", 1).pid, Signal::KILL);
    assert_eq!(task_status(&site, "killed", |task| task["restarts"] == 1)["signal"], 9);
}

#[test]
fn a_stop_uses_the_chosen_signal_and_leaves_no_stray() {
    let site = Site::cluster(&["a"]);
    let before = "trap 'touch $SITE/heard; exit' HUP; (setsid sleep 600 & echo $! > $SITE/stray)";
    site.job("web", with(site.traced(before, "sleep 600 & wait"), json!({"stopSignal": "SIGHUP"})), json!({}));
    site.running("web", 1);
    let stray = fs::read_to_string(site.path("stray")).unwrap().trim().parse().unwrap();
    site.run("delete job/web");
    until("the allocation is gone", || site.allocations("web").is_empty());
    assert!(fs::exists(site.path("heard")).unwrap() && !is_alive(stray));
}

#[test]
fn what_cannot_start_says_why_is_retried_and_harms_no_other_task() {
    let mut site = Site::without_docker();
    site.agent("a", CONTROLLER);
    site.job("bystander", site.idler(""), json!({}));
    let bystander = site.running("bystander", 1);

    site.job("binary", json!({"name": "main", "command": [site.path("late")]}), json!({}));
    site.job("user", with(site.idler(""), json!({"user": "no-such-user"})), json!({}));
    site.job("image", json!({"name": "main", "image": "berth-test"}), json!({}));
    assert_says(&site.copy_waits("binary", "StartFailed"), &["late"]);
    assert_says(&site.copy_waits("user", "StartFailed"), &["no-such-user"]);
    site.comes_to_say("job/image", "Unplaceable", &["without a container engine"]);
    assert_eq!(site.get("node/a")["status"]["drivers"], json!(["Process"]));

    std::os::unix::fs::symlink("/bin/sh", site.path("late")).unwrap();
    task_status(&site, "binary", |task| task["startedAt"].is_string());
    assert_eq!(site.alive("bystander"), bystander);
}

#[test]
fn logs_are_followed_tailed_capped_and_kept_through_an_agent_restart() {
    let mut site = Site::cluster(&["a"]);
    let flood = "seq -f %099g 300000";
    site.job(
        "loud",
        site.traced(flood, "until [ -e $SITE/more ]; do sleep 0.05; done; echo later; sleep 600"),
        json!({}),
    );
    site.start_number("loud", 1);
    site.restart("a");
    let tail = |site: &Site| site.attempt(&["logs", "job/loud", "--tail", "1"]);
    until("the last line shows", || tail(&site).is_ok_and(|line| line.trim_start_matches('0') == "300000\n"));
    let kept = site.run("logs job/loud").len();
    assert!((8 << 20..=16 << 20).contains(&kept), "{kept} bytes of 30 MB are kept");

    site.spawn("follower", &mut site.command(&["logs", "job/loud", "-f", "--tail", "1"]));
    until("it follows", || site.log("follower").ends_with("300000\n"));
    site.touch("more");
    until("the new line comes", || site.log("follower").ends_with("300000\nlater\n"));
}

#[test]
#[ignore = "needs root"]
fn needs_root_a_task_over_its_memory_is_reported_or_the_node_says_that_it_has_no_limits() {
    let site = Site::cluster(&["a"]);
    let greedy = with(shell("x=$(head -c 200M /dev/zero | tr '\\0' x)"), json!({"resources": {"memory": "16Mi"}}));
    site.job("greedy", greedy, json!({}));
    let task = task_status(&site, "greedy", |task| task["finishedAt"].is_string());
    let limitations = site.get("node/a")["status"]["limitations"].to_string();
    assert!(task["oomKilled"] == true || limitations.contains("memory"), "{task} {limitations}");
}
