//! What only the process driver does.

use std::fs;
use std::time::Duration;

use berth::workload::{Runtime, State};
use rustix::process::{Pid, Signal};

use crate::workload_fixture::{DEADLINE, Fixture, exited, file, finish, mount, run, shell, until};

fn is_alive(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

fn send(pid: &str, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), signal).unwrap();
}

/// Leaves a process in a session of its own, without its parent or environment, whose pid is in `$stray`.
const STRAY: &str = "stray=$(setsid env -i sh -c 'sleep 600 >&2 & echo $!')";

#[tokio::test]
async fn no_stray_child_outlives_an_exit_or_a_stop() {
    let fixture = Fixture::for_processes();
    let stray = fixture.output(&fixture.script("exits", &format!("{STRAY}; echo $stray"))).await;
    assert!(!is_alive(stray.trim()));

    let launch = fixture.script("stopped", &format!("{STRAY}; echo $stray; exec sleep 600"));
    let stray = fixture.first_line(&launch).await;
    let exec = fixture.runtime.exec(&launch.id, shell("sleep 600")).await.unwrap();
    assert!(is_alive(&stray));
    assert_eq!(exited(fixture.runtime.stop(&launch.id, DEADLINE).await.unwrap()).signal, Some(15));
    assert!(!is_alive(&stray));
    assert_eq!(finish(exec).await.2, 137);
}

#[tokio::test]
async fn signals_meant_for_the_agent_stop_no_task() {
    let fixture = Fixture::for_processes();
    let launch = fixture.script("task", "echo $PPID; exec sleep 600");
    let supervisor = fixture.first_line(&launch).await;

    let pid = Pid::from_raw(supervisor.parse().unwrap());
    assert_eq!(rustix::process::getsid(pid).ok(), pid);
    for signal in [Signal::INT, Signal::TERM, Signal::HUP, Signal::TSTP] {
        send(&supervisor, signal);
    }
    assert_eq!(fixture.exec(&launch.id, "echo $PPID").await, (format!("{supervisor}\n"), 0));
}

#[tokio::test]
async fn a_task_whose_supervisor_was_killed_runs_until_its_last_process_is_gone() {
    let fixture = Fixture::for_processes();
    let launch = fixture.script("task", &format!("{STRAY}; echo $PPID $$ $stray; exec sleep 600"));
    let pids = fixture.first_line(&launch).await;
    let [supervisor, main, stray] = pids.split(' ').collect::<Vec<_>>()[..] else { panic!("{pids}") };

    for pid in [supervisor, main] {
        send(pid, Signal::KILL);
        until(async || !is_alive(pid)).await;
        assert!(matches!(fixture.reopen().inspect(&launch.id).await, Ok(State::Running { .. })));
    }
    assert_eq!(fixture.exit(&launch.id).await.code, None);
    assert!(!is_alive(stray));
}

#[tokio::test]
async fn a_paused_task_still_stops_cleanly() {
    let fixture = Fixture::for_processes();
    let launch = fixture.script("task", "trap 'exit 0' TERM; sleep 600 & echo $$; wait");
    send(&fixture.first_line(&launch).await, Signal::STOP);
    assert_eq!(exited(fixture.runtime.stop(&launch.id, DEADLINE).await.unwrap()).code, Some(0));
}

#[tokio::test]
async fn a_record_from_before_a_reboot_names_no_process_of_this_boot() {
    let fixture = Fixture::for_processes();
    let rebooted = Fixture::for_processes();
    let launch = fixture.script("task", "echo $$; exec sleep 600");
    let bystander = fixture.first_line(&launch).await;
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let record = fs::read_to_string(fixture.path("tasks/uid.task/process")).unwrap().replace(boot.trim(), "earlier");
    fs::create_dir(rebooted.path("tasks/uid.task")).unwrap();
    fs::write(rebooted.path("tasks/uid.task/process"), &record).unwrap();

    assert_eq!(exited(rebooted.runtime.stop(&launch.id, Duration::ZERO).await.unwrap()).code, None);
    assert!(is_alive(&bystander));

    fs::write(rebooted.path("tasks/uid.task/process"), record.replace(r#""format":1"#, r#""format":2"#)).unwrap();
    assert!(rebooted.runtime.inspect(&launch.id).await.unwrap_err().to_string().contains("newer Berth"));
}

#[tokio::test]
async fn the_environment_is_clean_and_berth_outlasts_its_file() {
    let mut fixture = Fixture::for_processes();
    let renamed = fixture.path("berth-1.0");
    run(std::process::Command::new("cp").arg(env!("CARGO_BIN_EXE_berth")).arg(&renamed));
    fixture.runtime = fixture.reopen().with_binary(&renamed);
    let mut launch = fixture.script("task", r"echo $(tr '\0' '\n' < /proc/$$/environ | cut -d= -f1); exec sleep 600");
    launch.env.insert("GIVEN".into(), "1".into());
    assert_eq!(fixture.first_line(&launch).await, "BERTH_RUN GIVEN HOME PATH");

    fs::remove_file(&renamed).unwrap();
    let same = format!("cmp $(command -v berth) {}", env!("CARGO_BIN_EXE_berth"));
    assert_eq!(fixture.exec(&launch.id, &same).await, (String::new(), 0));
}

#[tokio::test]
async fn a_task_never_starts_on_a_plain_folder_in_its_volumes_place() {
    let fixture = Fixture::for_processes();
    let mut launch = fixture.script("task", "rm data; mkdir data; touch data/rows");
    launch.mounts = vec![mount(&fixture.volume("disk"), "data")];
    fixture.output(&launch).await;
    assert!(fixture.refusal(&launch).await.contains("\"data\""));
}

mod needs_root {
    use std::path::Path;

    use berth::workload::{HostMount, Limits, PluginPaths, Propagation, Tmpfs, remove_tree};

    use super::*;
    use crate::workload_fixture::{Fixture, mount, mount_points, mounted_volume};

    #[tokio::test]
    #[ignore = "needs root"]
    async fn absolute_paths_appear_only_to_the_task() {
        let fixture = Fixture::for_processes();
        let volume = mounted_volume(&fixture, "disk");
        let mut launch = fixture.script(
            "task",
            "set -e; echo row > /test-berth/data/rows; cat /etc/berth-test.conf /test-berth/ro/rows /var/berth-host/rows
             grep -c ^root: /etc/passwd; stat -fc %T scratch
             for closed in /test-berth/ro /test-berth /etc; do touch $closed/berth-new 2>/dev/null && exit 1; done; true",
        );
        launch.mounts = vec![mount(&volume, "/test-berth/data"), mount(&volume, "/test-berth/ro")];
        launch.mounts[1].read_only = true;
        launch.files = vec![file("/etc/berth-test.conf", "conf\n", false)];
        launch.tmpfs = vec![Tmpfs { target: "scratch".into(), size_bytes: Some(1 << 20) }];
        let source = volume.clone();
        let target = "/var/berth-host".into();
        launch.host_mounts = vec![HostMount { source, target, read_only: true, propagation: Propagation::None }];

        assert_eq!(fixture.output(&launch).await, "conf\nrow\nrow\n1\ntmpfs\n");
        assert!(volume.join("rows").exists());
        for litter in ["/test-berth", "/var/berth-host", "/etc/berth-test.conf"] {
            assert!(!Path::new(litter).exists(), "{litter}");
        }
    }

    #[tokio::test]
    #[ignore = "needs root"]
    async fn another_user_reaches_its_folder_mounts_files_and_berth() {
        let fixture = Fixture::for_processes();
        let volume = fixture.volume("disk");
        std::os::unix::fs::chown(&volume, Some(54321), Some(54322)).unwrap();
        let mut launch = fixture.script(
            "task",
            "set -e; touch $HOME/own $PWD/data/rows; test -x $(command -v berth); cat $PWD/key > /dev/stdout; id -u; id -G",
        );
        launch.user = Some("54321:54322".into());
        launch.mounts = vec![mount(&volume, "data")];
        launch.mounts[0].sub_path = Some("new".into());
        launch.files = vec![file("key", "key\n", true)];

        for _ in 0..2 {
            assert_eq!(fixture.output(&launch).await, "key\n54321\n54322\n");
        }
        assert!(volume.join("new/rows").exists());
    }

    #[tokio::test]
    #[ignore = "needs root"]
    async fn a_device_is_mounted_as_a_file() {
        let fixture = Fixture::for_processes();
        let mut launch = fixture.script("task", "head -c 3 /dev/berth-test | wc -c");
        launch.mounts = vec![mount("/dev/zero".as_ref(), "/dev/berth-test")];
        assert_eq!(fixture.output(&launch).await, "3\n");
    }

    #[tokio::test]
    #[ignore = "needs root"]
    async fn a_private_namespace_pins_no_other_volume() {
        let fixture = Fixture::for_processes();
        let other_agent = Fixture::for_processes();
        let others = [mounted_volume(&fixture, "other"), mounted_volume(&other_agent, "far")];
        let mut launch = fixture.script("task", "echo $$; exec sleep 600");
        launch.mounts = vec![mount(&mounted_volume(&fixture, "own"), "/mnt")];

        let seen = mount_points(&fixture.first_line(&launch).await);
        assert!(seen.contains(&"/mnt".into()));
        assert!(!others.iter().any(|other| seen.contains(other)), "{seen:?}");
        assert!(others.iter().all(|other| mount_points("self").contains(other)));
    }

    #[tokio::test]
    #[ignore = "needs root"]
    async fn a_plugins_mounts_are_seen_by_the_agent() {
        let fixture = Fixture::for_processes();
        let target = fixture.volume("target");
        let mut launch = fixture.script("plugin", &format!("mount -t tmpfs test {}", target.display()));
        launch.plugin =
            Some(PluginPaths { socket_dir: fixture.path("csi"), staging_tree: Some(fixture.path("volumes")) });
        launch.files = vec![file("config", "", false)];
        fixture.output(&launch).await;
        assert!(mount_points("self").contains(&target));
    }

    #[tokio::test]
    #[ignore = "needs root"]
    async fn removing_a_tree_stops_at_a_mount() {
        let fixture = Fixture::for_processes();
        let disk = fixture.volume("disk");
        let bound = fixture.volume("tree/deep/bound");
        fs::write(disk.join("rows"), "precious").unwrap();
        rustix::mount::mount_bind(&disk, &bound).unwrap();

        for path in [fixture.path("volumes/tree"), bound] {
            assert!(remove_tree(&path).unwrap_err().to_string().contains("is a mount point"));
        }
        assert!(disk.join("rows").exists());
    }

    #[tokio::test]
    #[ignore = "needs root"]
    async fn limits_are_enforced_and_running_out_of_memory_is_reported() {
        let fixture = Fixture::for_processes();
        let drivers = fixture.runtime.drivers().await;
        assert_eq!((drivers.cpu_unenforced, drivers.memory_unenforced), (None, None));
        let quota = r#"cd /sys/fs/cgroup; cd "$(dirname "$(find . -path "*$BERTH_RUN/cpu.stat" | head -n 1)")"
                       pwd; grep -cx $$ cgroup.procs; cat cpu.cfs_quota_us 2>/dev/null || cut -d' ' -f1 cpu.max"#;
        let mut launch = fixture.script("cpu", quota);
        launch.limits = Limits { cpu_millis: Some(500), memory_bytes: None };
        let log = fixture.output(&launch).await;
        let (cgroup, rest) = log.split_once('\n').unwrap();
        assert_eq!(rest, "1\n50000\n");
        assert!(!Path::new(cgroup).exists());

        let mut launch = fixture.script("memory", "exec dd if=/dev/zero of=/dev/null bs=128M count=1");
        launch.limits = Limits { cpu_millis: None, memory_bytes: Some(32 << 20) };
        fixture.runtime.start(&launch).await.unwrap();
        let exit = fixture.exit(&launch.id).await;
        assert_eq!((exit.signal, exit.out_of_memory), (Some(9), true));
    }
}
