//! A machine that goes down without a drain. A socket and a script stand in for systemd; `hack/lab` has the real one.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::cloud::{Effect, Fault, Rpc};
use crate::support::cluster::CONTROLLER;
use crate::support::records::{assert_says, is_alive, mounting, send, with};
use crate::support::site::{Site, found_within, until};
use crate::workload_fixture::is_on_disk;

struct Systemd(UnixDatagram);

impl Systemd {
    /// It supervises the daemons that start from now on.
    fn start(site: &mut Site) -> Self {
        let socket = UnixDatagram::bind(site.path("notify")).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        fs::create_dir(site.path("bin")).unwrap();
        fs::write(site.path("bin/systemctl"), format!("#!/bin/sh\ncat {}\n", site.path("state"))).unwrap();
        fs::set_permissions(site.path("bin/systemctl"), fs::Permissions::from_mode(0o755)).unwrap();
        fs::write(site.path("state"), "running\n").unwrap();
        site.variables.push(("NOTIFY_SOCKET", site.path("notify")));
        site.variables.push(("PATH", format!("{}:{}", site.path("bin"), std::env::var("PATH").unwrap())));
        Self(socket)
    }

    #[track_caller]
    fn hears(&self, words: &str) {
        let mut message = [0; 256];
        let length = self.0.recv(&mut message).unwrap();
        assert_says(str::from_utf8(&message[..length]).unwrap(), &[words]);
    }
}

#[test]
fn a_controller_is_ready_once_its_kubeconfig_works() {
    let mut site = Site::new();
    let systemd = Systemd::start(&mut site);
    site.spawn_controller(CONTROLLER, &[]);
    systemd.hears("READY=1");
    assert!(site.kubeconfig.exists() && Path::new(&site.path("c/join-token")).exists());
    site.run("get nodes");
}

#[test]
fn a_shutdown_stops_tasks_then_unmounts_then_stops_plugins_and_a_restart_stops_nothing() {
    let mut site = Site::cluster(&[]);
    let systemd = Systemd::start(&mut site);
    site.agent("a", CONTROLLER);
    systemd.hears("READY=1");
    site.run_plugin(&[]);
    site.volume("data", json!({}));
    let farewell = "touch $SITE/stopping; until [ -e $SITE/may-stop ]; do sleep 0.05; done; echo bye > data/last; exit";
    let task = site.traced(&format!("trap '{farewell}' USR2"), "sleep 600 & wait");
    site.job(
        "db",
        with(with(task, mounting("data")), json!({"stopSignal": "SIGUSR2", "stopTimeout": "5m"})),
        json!({}),
    );
    let first = site.running("db", 1);
    site.job("web", site.idler(""), json!({}));
    site.ready("job/web");

    assert!(site.end("a", Signal::TERM).success());
    site.start_again("a");
    systemd.hears("READY=1");
    site.let_things_happen();
    assert_eq!(site.running("db", 1), first);

    fs::write(site.path("state"), "stopping\n").unwrap();
    let plugin = site.plugin_pid("a");
    site.signal("a", Signal::TERM);
    systemd.hears("EXTEND_TIMEOUT_USEC=");
    site.await_file("stopping");
    assert!(is_alive(plugin) && site.disk("data").published.len() == 1);
    site.comes_to_say("node/a", "AgentFailing", &["shutting down"]);
    let answer = String::from_utf8(site.command(&["why", "node/a"]).output().unwrap().stdout).unwrap();
    assert!(answer.contains("let it finish") && !answer.contains("turn the machine off"), "{answer}");
    site.once("job/web", "is not ready", |job| job["status"]["ready"] == 0);
    site.touch("may-stop");
    assert!(site.exit("a").success());
    let disk = site.disk("data");
    assert!(disk.published.is_empty() && disk.staged.is_empty() && !is_alive(plugin));
    assert_eq!(site.read("data", "last"), "bye\n");

    site.start_again("a");
    assert_eq!(site.start_number("db", 2).allocation, first[0].allocation);
    site.ready("job/db");
    site.ready("job/web");
}

#[test]
fn a_volume_that_will_not_come_off_keeps_no_other_plugin_from_being_stopped() {
    let site = Site::with_disks(&["a"], &[]);
    site.volume("data", json!({}));
    site.job("db", with(with(site.idler(""), mounting("data")), json!({"stopTimeout": "0s"})), json!({}));
    let driver = site.traced("", "exec berth csi-local --pool $SITE/pool");
    site.job("other", with(driver, json!({"csiPlugin": {"name": "other", "type": "Monolith"}})), json!({}));
    site.ready("job/db");
    site.ready("plugin/other");
    let (own, other) = (site.plugin_pid("a"), site.start_number("other", 1).pid);

    site.cloud.inject(Fault::new(Rpc::NodeUnpublishVolume, Effect::Hold));
    site.signal("a", Signal::USR1);
    // The volumes get a minute.
    found_within(Duration::from_secs(120), "the other plugin has stopped", || (!is_alive(other)).then_some(()));
    assert!(is_alive(own));
}

/// Runs a Batch task that exits with 0 on SIGTERM, and gives its process.
fn start_batch(site: &Site) -> u32 {
    let task = site.traced("trap 'exit 0' TERM", "sleep 600 & wait");
    site.job("report", task, json!({"type": "Batch", "retries": 0}));
    let is_running = |copy: &Value| copy["status"]["phase"] == "Running";
    until("it runs", || site.allocations("report").iter().any(is_running));
    site.start_number("report", 1).pid
}

#[test]
fn a_batch_run_that_the_agent_stops_for_a_shutdown_has_failed() {
    let mut site = Site::cluster_with(&["a"], &["--node-timeout", "6s"]);
    let task = start_batch(&site);
    assert!(site.end("a", Signal::USR1).success());
    assert!(!is_alive(task));
    // The node need not return to say so.
    site.comes_to_say("job/report", "RunFailed", &["cut short"]);
    site.comes_to_say("node/a", "NodeLost", &["began to shut down"]);
}

#[test]
fn a_batch_run_that_a_sweep_of_all_processes_ends_has_failed() {
    let site = Site::cluster(&["a"]);
    let task = start_batch(&site);
    let status = fs::read_to_string(format!("/proc/{task}/status")).unwrap();
    let supervisor = status.lines().find_map(|line| line.strip_prefix("PPid:")).unwrap().trim().parse().unwrap();
    send(supervisor, Signal::TERM);
    send(task, Signal::TERM);
    site.comes_to_say("job/report", "RunFailed", &["cut short"]);
}

#[test]
fn a_batch_run_whose_end_is_found_only_after_a_reboot_has_failed() {
    let mut site = Site::cluster(&["a"]);
    let task = start_batch(&site);
    site.signal("a", Signal::STOP);
    send(task, Signal::TERM);
    let has_ended = || is_on_disk(Path::new(&site.path("a/tasks")), r#""code":0"#);
    until("its exit code is recorded", has_ended);
    site.reboot("a");
    site.comes_to_say("job/report", "RunFailed", &["cut short"]);
}
