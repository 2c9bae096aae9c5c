//! Where Docker and Podman differ, or hide something, the runtime must give the same answer on both.

use std::fs;
use std::process::Command;
use std::time::Duration;

use berth::workload::{Dns, Launch, PluginPaths, Runtime, State};

use crate::workload_fixture::{
    DEADLINE, Fixture, exited, mount, mount_points, mounted_volume, on_both_engines, run, until,
};

on_both_engines!(
    the_engine_knows_the_stop_timeout_and_its_stop_is_no_success,
    a_kill_for_memory_is_named,
    a_titled_container_is_found_without_its_record,
    only_an_image_on_musl_gets_a_single_name_server,
    a_node_plugins_mounts_reach_other_containers,
    a_block_volume_can_be_opened_and_a_sub_path_leaves_no_mount_on_the_host,
);

fn titled(fixture: &Fixture, script: &str) -> (Launch, String) {
    let title = format!("test_db-{}_main", fastrand::u32(..));
    let mut launch = fixture.script("task", script);
    launch.container.title = Some(title.clone());
    (launch, title)
}

fn container_named(fixture: &Fixture, title: &str) -> String {
    let names = run(fixture.command("docker").args(["ps", "--format", "{{.Names}}"]));
    let ours: Vec<_> = names.lines().filter(|name| name.starts_with(title)).collect();
    assert_eq!(ours.len(), 1, "{names}");
    ours[0].into()
}

async fn the_engine_knows_the_stop_timeout_and_its_stop_is_no_success(fixture: Fixture) {
    let done = fixture.script("done", "true");
    fixture.runtime.start(&done).await.unwrap();
    let exit = fixture.exit(&done.id).await;
    assert_eq!((exit.code, exit.cut_short), (Some(0), false));

    let (mut launch, title) = titled(&fixture, "trap 'exit 0' TERM; echo up; sleep 600 & wait");
    launch.stop_timeout = Some(Duration::from_secs(77));
    launch.runs_to_end = true;
    fixture.first_line(&launch).await;
    assert_eq!(exited(fixture.runtime.stop(&launch.id, DEADLINE).await.unwrap()).code, Some(0));

    fixture.first_line(&launch).await;
    let container = container_named(&fixture, &title);
    let timeout = run(fixture.command("docker").args(["inspect", "--format", "{{.Config.StopTimeout}}", &container]));
    assert_eq!(timeout.trim(), "77");
    run(fixture.command("docker").args(["stop", &container]));
    let exit = exited(fixture.reopen().inspect(&launch.id).await.unwrap());
    assert!(exit.code != Some(0) || exit.cut_short, "{exit:?}");
}

async fn a_kill_for_memory_is_named(fixture: Fixture) {
    for (task, script, is_for_memory) in
        [("greedy", "x=$(head -c 200000000 /dev/zero | tr '\\0' x)", true), ("other", "exit 137", false)]
    {
        let mut launch = fixture.script(task, script);
        launch.limits.memory_bytes = Some(16 << 20);
        fixture.runtime.start(&launch).await.unwrap();
        let exit = fixture.exit(&launch.id).await;
        assert_eq!((exit.code, exit.out_of_memory), (Some(137), is_for_memory));
    }
}

async fn a_titled_container_is_found_without_its_record(fixture: Fixture) {
    let (launch, title) = titled(&fixture, "exec sleep 600");
    let since = fixture.runtime.start(&launch).await.unwrap();
    let container = container_named(&fixture, &title);
    std::fs::write(fixture.path(&format!("tasks/{}/container", launch.id)), "damaged").unwrap();

    let runtime = fixture.reopen();
    assert_eq!(runtime.inspect(&launch.id).await, Ok(State::Running { since }));
    assert_eq!(runtime.start(&launch).await, Ok(since));
    assert_eq!(container_named(&fixture, &title), container);
}

async fn only_an_image_on_musl_gets_a_single_name_server(fixture: Fixture) {
    let servers = ["127.0.0.153", "127.0.0.154"].map(|server| server.parse().unwrap()).into();
    let dns = Dns { servers, search: vec!["default.berth".into(), "lan".into()] };
    let mut launch = fixture.script("glibc", "cat /etc/resolv.conf");
    launch.container.dns = dns.clone();
    let settings = fixture.output(&launch).await;
    assert_eq!(settings.lines().filter(|line| line.starts_with("nameserver")).count(), 2, "{settings}");
    assert!(settings.contains("search default.berth lan\n") && settings.contains("ndots:2"), "{settings}");

    let musl = format!("{}-musl", fixture.image.as_ref().unwrap());
    let import = r#"
        set -e; cd "$1"; mkdir bin lib; cp "$(command -v busybox)" bin/sh; touch "lib/ld-musl-$(uname -m).so.1"
        tar c . | docker import - "$2""#;
    run(fixture.command("sh").args(["-c", import, "sh"]).arg(fixture.path("image")).arg(&musl));
    let mut launch = fixture.script("musl", "while read -r line; do echo \"$line\"; done </etc/resolv.conf");
    launch.container.dns = dns;
    launch.image.as_mut().unwrap().reference = musl.clone();
    let settings = fixture.output(&launch).await;
    fixture.runtime.remove(&launch.id).await.unwrap();
    run(fixture.command("docker").args(["rmi", &musl]));
    assert!(settings.contains("nameserver 127.0.0.153") && !settings.contains("nameserver 127.0.0.154"), "{settings}");
}

/// Podman 4 spends a whole core on each open wait.
#[tokio::test]
#[ignore = "needs podman"]
async fn needs_podman_an_end_is_awaited_through_events() {
    let fixture = Fixture::for_podman();
    let launch = fixture.script("task", "until [ -e /done ]; do sleep 0.1; done; exit 3");
    fixture.runtime.start(&launch).await.unwrap();
    let requests = || fixture.podman.as_ref().unwrap().requests();
    let (exit, _) = tokio::join!(fixture.exit(&launch.id), fixture.exec(&launch.id, "touch /done"));
    assert_eq!(exit.code, Some(3));
    until(async || requests().contains("/events")).await;
    assert!(!requests().contains("/wait"), "{}", requests());
}

async fn a_node_plugins_mounts_reach_other_containers(fixture: Fixture) {
    let earlier = mounted_volume(&fixture, "earlier");
    let target = fixture.volume("target");
    // Under Podman, only a privileged plugin may open devices.
    let open_device = if fixture.podman.is_some() { "true" } else { "true < /dev/loop-control" };
    let script = format!(
        "set -e; {open_device}; touch /csi/csi.sock; umount {0}; mount -t tmpfs test {1}; echo row > {1}/rows",
        earlier.display(),
        target.display()
    );
    let mut plugin = fixture.script("plugin", &script);
    plugin.plugin = Some(PluginPaths { socket_dir: fixture.path("csi"), staging_tree: Some(fixture.path("volumes")) });
    fixture.output(&plugin).await;

    let mut consumer = fixture.script("consumer", "cat /data/rows");
    consumer.mounts = vec![mount(&target, "/data")];
    assert_eq!(fixture.output(&consumer).await, "row\n");
    assert!(fixture.path("csi/csi.sock").exists());
    assert!(!mount_points("self").contains(&earlier));
}

async fn a_block_volume_can_be_opened_and_a_sub_path_leaves_no_mount_on_the_host(fixture: Fixture) {
    fs::write(fixture.path("disk.img"), "block\n".repeat(1024)).unwrap();
    let device = run(Command::new("losetup").args(["--find", "--show"]).arg(fixture.path("disk.img")));
    // Detaching an open device takes effect when it is closed, however this test ends.
    let _held = fs::File::open(device.trim()).unwrap();
    run(Command::new("losetup").args(["--detach", device.trim()]));
    let mut launch = fixture.script("task", "head -n 1 /dev/disk; exec sleep 600");
    launch.mounts = vec![mount(device.trim().as_ref(), "/dev/disk"), mount(&fixture.volume("files"), "/data")];
    launch.mounts[1].sub_path = Some("part".into());

    assert_eq!(fixture.first_line(&launch).await, "block");
    assert!(!mount_points("self").iter().any(|point| point.starts_with(fixture.path("tasks"))));
    fixture.runtime.stop(&launch.id, Duration::ZERO).await.unwrap();
}
