//! This release beside the previous one, on one etcd. `hack/test previous` builds that release and runs these.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use berth::api::{AllocationReport, Down, Hello, Reason, Up, Wait};
use berth::link::{Dialer, Link, TlsDialer};
use rustix::process::Signal;
use serde_json::json;

use crate::support::https::{request, token_of};
use crate::support::image::Image;
use crate::support::records::{Start, assert_says, on, shell, with};
use crate::support::site::{Site, until};

const NODES: [&str; 3] = ["a", "b", "d"];

fn previous() -> OsString {
    std::env::var_os("BERTH_PREVIOUS").expect("BERTH_PREVIOUS must name the previous release; see hack/build-previous")
}

fn current() -> OsString {
    env!("CARGO_BIN_EXE_berth").into()
}

/// The controllers `c1`, which leads, and `c2`, both of the previous release. So is all that is started next.
fn previous_controllers() -> Site {
    let mut site = Site::new();
    site.program = previous();
    let etcd = site.etcd();
    let flags = ["--etcd", &etcd, "--node-timeout", "6s"];
    site.controller("c1", &flags);
    await_controllers(&mut site, &["c1"]);
    site.controller("c2", &flags);
    await_controllers(&mut site, &["c1", "c2"]);
    site
}

fn kubeconfig(site: &Site, controller: &str) -> PathBuf {
    site.path(&format!("{controller}/kubeconfig")).into()
}

/// Waits until exactly these stand for leader, in this order. Commands then go to the first, which leads.
fn await_controllers(site: &mut Site, names: &[&str]) {
    let addresses: Vec<_> = names.iter().map(|name| site.address(name)).collect();
    let expected = json!(addresses).to_string();
    for name in names {
        site.await_port(name);
    }
    let file = kubeconfig(site, names[0]);
    until(&format!("the controllers are {names:?}"), || {
        request(&file, Some(&token_of(&file)), "GET /berth/v1/controllers").text().contains(&expected)
    });
    site.kubeconfig = file;
}

fn upgrade(site: &mut Site, daemon: &str) {
    assert!(site.end(daemon, Signal::TERM).success());
    site.start_again_as(daemon, current());
}

fn upgrade_agent(site: &mut Site, node: &str) {
    upgrade(site, node);
    let job = format!("on-{node}");
    site.job(&job, site.idler(""), json!({"type": "System", "nodeSelector": {"name": node}}));
    site.running(&job, 1);
}

/// Kills the leader, and brings it back as a follower.
fn fail_over(site: &mut Site, from: &str, to: &str) {
    site.end(from, Signal::KILL);
    await_controllers(site, &[to]);
    site.start_again(from);
    await_controllers(site, &[to, from]);
}

fn await_move(site: &Site, before: &Start) -> Start {
    until("the job has moved", || site.alive("mover").iter().any(|start| start.node != before.node));
    site.running("mover", 1).remove(0)
}

/// Takes the job `mover` and its volume to another node by a drain, and back by the loss of that node.
fn drain_and_lose_a_node(site: &mut Site) {
    let first = site.running("mover", 1).remove(0);
    site.berth(&["drain", &first.node]);
    let second = await_move(site, &first);
    site.berth(&["uncordon", &first.node]);
    site.plugin_reads("3/3", "3/3");

    let lost = format!("node/{}", second.node);
    site.power_off(&second.node);
    site.waits(&lost, "NodeLost");
    site.berth(&["fence", &second.node]);
    let third = await_move(site, &second);
    assert!(site.read("moving", "nodes").ends_with(&format!("{}\n{}\n{}\n", first.node, second.node, third.node)));

    site.start_again(&second.node);
    site.once(&lost, "is heard", |node| node["status"]["heartbeating"] == true);
    site.berth(&["unfence", &second.node]);
    site.plugin_reads("3/3", "3/3");
}

#[test]
#[ignore = "needs the previous release and etcd"]
fn needs_previous_an_upgrade_stops_no_task_and_every_mixed_cluster_works() {
    let mut site = previous_controllers();
    for node in NODES {
        site.agent(node, "c1");
    }
    site.run_plugin(&[]);
    site.volume("data", json!({}));
    site.user("db", "data", on("a"));
    let db = site.running("db", 1);
    let plugin = site.plugin_pid("a");
    site.run("cordon a");
    site.volume("moving", json!({}));
    site.user("mover", "moving", json!({}));
    site.running("mover", 1);
    site.program = current();

    // Old agents under a new leader, with an old follower.
    upgrade(&mut site, "c2");
    await_controllers(&mut site, &["c1", "c2"]);
    fail_over(&mut site, "c1", "c2");
    assert_says(&site.run("describe node/a"), &["Agent lacks", "TolerantLink"]);
    drain_and_lose_a_node(&mut site);

    // New agents under an old leader, with a new follower. No step of this stops the job that moves either.
    let mover = site.running("mover", 1);
    upgrade_agent(&mut site, "b");
    fail_over(&mut site, "c2", "c1");
    upgrade_agent(&mut site, "a");
    upgrade_agent(&mut site, "d");
    assert_eq!(site.running("mover", 1), mover);
    drain_and_lose_a_node(&mut site);

    upgrade(&mut site, "c1");
    await_controllers(&mut site, &["c2", "c1"]);
    for node in NODES {
        site.once(&format!("node/{node}"), "has features", |node| node["status"]["features"].is_array());
    }
    site.prove_led("after");
    assert_eq!(site.running("db", 1), db);
    assert_eq!(site.starts("db"), db);
    assert_eq!(site.plugin_pid("a"), plugin);
}

#[test]
#[ignore = "needs the previous release and docker"]
fn needs_previous_needs_docker_a_container_is_adopted_restarted_and_removed() {
    let image = Image::busybox();
    let mut site = Site::new();
    site.program = previous();
    site.controller("c1", &[]);
    site.agent("a", "c1");
    let task = json!({"image": image.name, "pullPolicy": "Never", "stopTimeout": "0s"});
    site.job("web", with(shell("echo up; exec sleep 600"), task), json!({}));
    site.ready("job/web");
    let containers = || {
        let filter = format!("ancestor={}", image.name);
        let listed = Command::new("docker").args(["ps", "--quiet", "--filter", &filter]).output().unwrap();
        String::from_utf8(listed.stdout).unwrap()
    };
    let first = containers();
    assert_eq!(first.lines().count(), 1);

    site.program = current();
    upgrade(&mut site, "c1");
    site.await_port("c1");
    upgrade_agent(&mut site, "a");
    site.run("exec job/web -- true");
    assert_eq!((site.run("logs job/web"), containers()), ("up\n".to_owned(), first.clone()));

    assert!(Command::new("docker").args(["kill", first.trim()]).status().unwrap().success());
    until("it runs again", || ![String::new(), first.clone()].contains(&containers()));
    site.run("delete job/web");
    until("no container runs", || containers().is_empty());
    // An image goes only after its containers.
    drop(site);
}

#[test]
#[ignore = "needs the previous release and etcd"]
fn needs_previous_a_live_node_is_not_fenced_while_an_old_controller_may_lead() {
    let mut site = previous_controllers();
    site.agent("a", "c1");
    site.program = current();
    upgrade(&mut site, "c1");
    await_controllers(&mut site, &["c2", "c1"]);
    fail_over(&mut site, "c2", "c1");

    let refusal = site.refuses(&["fence", "a", "--force"], "PeerTooOld");
    assert_says(&refusal, &[&format!("the controller at {}", site.address("c2")), "node/a"]);
    assert_eq!(site.get("node/a")["spec"]["fenced"], false);

    upgrade(&mut site, "c2");
    await_controllers(&mut site, &["c1", "c2"]);
    site.run("fence a --force");
}

/// Stands in for an agent of this release, and reports a reason of this release for each allocation that it is given.
async fn report_a_later_reason(dialer: TlsDialer) {
    let machine = json!({"address": "127.0.0.1", "drivers": ["Process"]});
    let hello = json!({"node": "a", "key": "the key", "machine": machine, "held": [], "allocations": []});
    let hello: Hello = serde_json::from_value(hello).unwrap();
    let mut beats = tokio::time::interval(Duration::from_millis(200));
    loop {
        beats.tick().await;
        let Ok(Link { up, mut down }) = dialer.dial(hello.clone()).await else { continue };
        loop {
            let message = tokio::select! {
                _ = beats.tick() => Up::Heartbeat,
                message = down.recv() => match message {
                    Some(Down::Orders(orders)) => reports_on(*orders),
                    Some(_) => continue,
                    None => break,
                },
            };
            if up.send(message).await.is_err() {
                break;
            }
        }
    }
}

fn reports_on(orders: berth::api::Orders) -> Up {
    let mut allocations: Vec<AllocationReport> = Vec::new();
    for (uid, order) in orders.allocations {
        let Some(order) = order else { continue };
        let waiting = Wait::new(Reason::TaskRecordUnreadable, "the record is torn");
        let report = json!({"uid": uid, "key": order.key, "phase": "Starting", "waiting": waiting});
        allocations.push(serde_json::from_value(report).unwrap());
    }
    Up::Reports { allocations, volumes: Vec::new() }
}

/// What the previous release's command line prints. It must succeed.
fn ask_previous(site: &Site, arguments: &[&str]) -> String {
    let output = Command::new(previous()).args(arguments).env("BERTH_CONFIG", &site.kubeconfig).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "needs the previous release and etcd"]
fn needs_previous_a_later_reason_troubles_no_old_controller_or_client() {
    let mut site = previous_controllers();
    site.program = current();
    upgrade(&mut site, "c2");
    await_controllers(&mut site, &["c1", "c2"]);
    let servers = [site.address("c1"), site.address("c2")];
    let dialer = TlsDialer::new(&servers, site.path("c1/join-token").into(), Path::new(&site.path(""))).unwrap();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.spawn(report_a_later_reason(dialer));
    site.job("db", site.idler(""), json!({}));
    assert_eq!(site.copy_waits("db", "StartFailed"), "the record is torn");

    // The old controller starts again on a store that holds the reason.
    fail_over(&mut site, "c1", "c2");
    assert_eq!(site.copy_waits("db", "TaskRecordUnreadable"), "the record is torn");
    site.restart("c1");
    await_controllers(&mut site, &["c2", "c1"]);
    assert_says(&ask_previous(&site, &["describe", "allocations"]), &["StartFailed", "the record is torn"]);
    let as_kubectl = request(&site.kubeconfig, Some(&token_of(&site.kubeconfig)), "GET /apis/berth.dev/v1/allocations");
    assert_says(&as_kubectl.text(), &[r#""reason":"TaskRecordUnreadable""#]);

    fail_over(&mut site, "c2", "c1");
    site.job("other", site.idler(""), json!({}));
    for job in ["db", "other"] {
        assert_eq!(site.copy_waits(job, "StartFailed"), "the record is torn");
    }
}
