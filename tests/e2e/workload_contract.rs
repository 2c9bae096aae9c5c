//! What the runtime promises of every task, checked on processes and on both engines.
use std::time::Duration;

use berth::workload::{ExecRequest, LogOptions, Runtime, State, TaskId, TerminalSize};
use futures::TryStreamExt;
use tokio::io::AsyncWriteExt;

use crate::workload_fixture::{
    DEADLINE, FOLLOW, Fixture, exited, file, finish, is_on_disk, mount, shell, until, within_deadline,
};

macro_rules! on_every_driver {
    ($($behaviour:ident),* $(,)?) => {
        mod processes {
            $(#[tokio::test]
            async fn $behaviour() {
                super::$behaviour(super::Fixture::for_processes()).await;
            })*
        }

        crate::workload_fixture::on_both_engines!($($behaviour),*);
    };
}

on_every_driver!(
    exit_code_and_log_survive_a_new_agent,
    a_running_task_is_adopted_and_not_started_twice,
    stop_sends_the_stop_signal,
    stop_kills_a_task_that_ignores_its_signal,
    a_restart_keeps_one_previous_log,
    a_followed_log_ends_with_the_run,
    the_log_is_capped_and_keeps_its_end,
    a_failed_start_names_its_cause_and_keeps_the_last_exit,
    removal_spares_the_volume_and_refuses_a_running_task,
    a_sub_path_is_made_and_cannot_escape,
    secrets_are_gone_from_disk_once_the_task_is_stopped,
    exec_has_the_tasks_environment_and_its_own_streams,
    exec_on_a_terminal_can_be_resized,
    a_dropped_exec_is_killed,
);

const IDLE: &str = "echo up; exec sleep 600";

async fn exit_code_and_log_survive_a_new_agent(mut fixture: Fixture) {
    let launch = fixture.script("task", "echo out; echo err >&2; exit 3");
    assert_eq!(fixture.runtime.inspect(&launch.id).await, Ok(State::Absent));
    let since = fixture.runtime.start(&launch).await.unwrap();
    fixture.runtime = fixture.reopen();

    let exit = fixture.exit(&launch.id).await;
    assert_eq!((exit.code, exit.signal, exit.out_of_memory, exit.started), (Some(3), None, false, since));
    assert_eq!(fixture.reopen().inspect(&launch.id).await, Ok(State::Exited(exit)));
    let log = fixture.log(&launch.id, LogOptions::default()).await;
    assert!(log == "out\nerr\n" || log == "err\nout\n", "{log}");
}

async fn a_running_task_is_adopted_and_not_started_twice(fixture: Fixture) {
    let launch = fixture.script("task", IDLE);
    let since = fixture.runtime.start(&launch).await.unwrap();

    let restarted = fixture.reopen();
    assert_eq!(restarted.list().await.unwrap(), [TaskId::new("uid", "task")]);
    assert_eq!(restarted.inspect(&launch.id).await, Ok(State::Running { since }));
    assert_eq!(restarted.start(&launch).await, Ok(since));
}

async fn stop_sends_the_stop_signal(fixture: Fixture) {
    let mut launch = fixture.script("task", "trap 'exit 7' INT; echo up; sleep 600 & wait");
    launch.stop_signal = Some("SIGINT".into());
    fixture.first_line(&launch).await;

    let stopped = fixture.runtime.stop(&launch.id, DEADLINE).await.unwrap();
    assert_eq!(exited(stopped).code, Some(7));
    assert_eq!(fixture.runtime.stop(&launch.id, DEADLINE).await, Ok(stopped));
}

async fn stop_kills_a_task_that_ignores_its_signal(fixture: Fixture) {
    let launch = fixture.script("task", "trap '' TERM; echo up; sleep 600");
    fixture.first_line(&launch).await;

    let exit = exited(fixture.runtime.stop(&launch.id, Duration::from_millis(50)).await.unwrap());
    assert_eq!((exit.code, exit.signal), (Some(137), Some(9)));
}

async fn a_restart_keeps_one_previous_log(fixture: Fixture) {
    let previous = LogOptions { previous: true, ..LogOptions::default() };
    let id = TaskId::new("uid", "task");
    fixture.output(&fixture.script("task", "echo first")).await;
    assert!(fixture.runtime.logs(&id, previous).await.is_err());
    fixture.output(&fixture.script("task", "echo second")).await;
    assert_eq!(fixture.output(&fixture.script("task", "seq 3")).await, "1\n2\n3\n");

    assert_eq!(fixture.log(&id, previous).await, "second\n");
    assert_eq!(fixture.log(&id, LogOptions { tail: Some(2), ..LogOptions::default() }).await, "2\n3\n");
}

async fn a_followed_log_ends_with_the_run(fixture: Fixture) {
    let launch = fixture.script("task", "trap 'echo down; exit' TERM; echo up; sleep 600 & wait");
    fixture.first_line(&launch).await;
    let mut log = fixture.runtime.logs(&launch.id, FOLLOW).await.unwrap();
    assert_eq!(log.try_next().await.unwrap().unwrap(), "up\n");

    let (rest, _) =
        tokio::join!(within_deadline(log.try_collect::<Vec<_>>()), fixture.runtime.stop(&launch.id, DEADLINE));
    assert_eq!(rest.unwrap().concat(), b"down\n");
}

async fn the_log_is_capped_and_keeps_its_end(fixture: Fixture) {
    let log = fixture.output(&fixture.script("task", r#"yes "$(printf %07999d 0)" | head -n 3000; echo end"#)).await;
    // Podman has one file, which it empties when it is full.
    let least = if fixture.podman.is_some() { 1 } else { 8 << 20 };
    assert!((least..=16 << 20).contains(&log.len()), "{} bytes", log.len());
    assert!(log.ends_with("0\nend\n"));
}

async fn a_failed_start_names_its_cause_and_keeps_the_last_exit(fixture: Fixture) {
    let good = fixture.script("task", "echo fine");
    let mut no_binary = good.clone();
    let mut no_user = good.clone();
    let mut no_volume = good.clone();
    no_binary.command = vec!["no-such-binary".into()];
    no_user.user = Some("no-such-user".into());
    no_volume.mounts = vec![mount(&fixture.path("no-such-volume"), "data")];

    assert!(fixture.refusal(&no_binary).await.contains("no-such-binary"));
    assert_eq!(fixture.runtime.inspect(&good.id).await, Ok(State::Absent));
    fixture.output(&good).await;
    assert!(fixture.refusal(&no_binary).await.contains("no-such-binary"));
    assert!(fixture.refusal(&no_user).await.contains("no-such-user"));
    assert!(fixture.refusal(&no_volume).await.contains("no-such-volume"));
    assert!(!fixture.path("no-such-volume").exists());
    assert_eq!(fixture.exit(&good.id).await.code, Some(0));
    assert_eq!(fixture.log(&good.id, LogOptions::default()).await, "fine\n");
}

async fn removal_spares_the_volume_and_refuses_a_running_task(fixture: Fixture) {
    let volume = fixture.volume("disk");
    let link = fixture.path("volumes/link");
    std::os::unix::fs::symlink(&volume, &link).unwrap();
    let mut launch = fixture.script("task", &format!("echo row > var/data/rows; {IDLE}"));
    launch.mounts = vec![mount(&link, "var/data")];
    assert_eq!(fixture.first_line(&launch).await, "up");

    assert!(fixture.runtime.remove(&launch.id).await.unwrap_err().to_string().contains("still running"));
    fixture.runtime.stop(&launch.id, Duration::ZERO).await.unwrap();
    fixture.runtime.remove(&launch.id).await.unwrap();
    fixture.runtime.remove(&launch.id).await.unwrap();

    assert_eq!(fixture.runtime.inspect(&launch.id).await, Ok(State::Absent));
    assert_eq!(fixture.runtime.list().await.unwrap(), []);
    assert_eq!(std::fs::read_to_string(volume.join("rows")).unwrap(), "row\n");
}

async fn a_sub_path_is_made_and_cannot_escape(fixture: Fixture) {
    let volume = fixture.volume("disk");
    std::os::unix::fs::symlink(fixture.volume("other"), volume.join("out")).unwrap();
    let mut launch = fixture.script("task", "echo row > data/rows");
    launch.mounts = vec![mount(&volume, "data")];

    launch.mounts[0].sub_path = Some("db/one".into());
    fixture.output(&launch).await;
    assert!(volume.join("db/one/rows").exists());

    launch.mounts[0].sub_path = Some("out".into());
    assert!(fixture.refusal(&launch).await.contains("leads outside"));
}

async fn secrets_are_gone_from_disk_once_the_task_is_stopped(fixture: Fixture) {
    let mut launch = fixture.script("task", "echo $(cat conf/plain) $(wc -c < key) ${#PASSWORD}; exec sleep 600");
    launch.files = vec![file("conf/plain", "hello", false), file("key", "hunter2-file", true)];
    launch.env.insert("PASSWORD".into(), "hunter2-env".into());
    assert_eq!(fixture.first_line(&launch).await, "hello 12 11");
    assert!(is_on_disk(&fixture.path(""), "hunter2-file"));
    assert!(!is_on_disk(&fixture.path(""), "hunter2-env"));

    fixture.runtime.stop(&launch.id, Duration::ZERO).await.unwrap();
    assert!(!is_on_disk(&fixture.path(""), "hunter2"));
}

async fn exec_has_the_tasks_environment_and_its_own_streams(fixture: Fixture) {
    let mut launch = fixture.script("task", IDLE);
    launch.env.insert("COLOUR".into(), "teal".into());
    fixture.first_line(&launch).await;

    let request = ExecRequest { stdin: true, ..shell("cat; echo $COLOUR >&2; exit 4") };
    let mut exec = fixture.runtime.exec(&launch.id, request).await.unwrap();
    let mut stdin = exec.stdin.take().unwrap();
    stdin.write_all(b"typed").await.unwrap();
    stdin.shutdown().await.unwrap();
    drop(stdin);
    assert_eq!(finish(exec).await, ("typed".into(), "teal\n".into(), 4));
    assert_eq!(fixture.exec(&launch.id, "cat").await, (String::new(), 0));

    fixture.runtime.stop(&launch.id, Duration::ZERO).await.unwrap();
    let refusal = fixture.runtime.exec(&launch.id, shell("true")).await.err().unwrap();
    assert_eq!(refusal.to_string(), "the task is not running");
}

async fn exec_on_a_terminal_can_be_resized(fixture: Fixture) {
    let launch = fixture.script("task", IDLE);
    fixture.first_line(&launch).await;

    let tty = Some(TerminalSize { columns: 80, rows: 24 });
    let request = ExecRequest { stdin: true, tty, ..shell("read line; stty size < /dev/tty") };
    let mut exec = fixture.runtime.exec(&launch.id, request).await.unwrap();
    exec.control.resize(TerminalSize { columns: 132, rows: 50 }).await.unwrap();
    exec.stdin.as_mut().unwrap().write_all(b"\n").await.unwrap();

    let (screen, _, code) = finish(exec).await;
    assert_eq!((screen.trim(), code), ("50 132", 0));
}

async fn a_dropped_exec_is_killed(fixture: Fixture) {
    let launch = fixture.script("task", IDLE);
    fixture.first_line(&launch).await;
    let mut exec = fixture.runtime.exec(&launch.id, shell("echo $$ > pid; echo up; exec sleep 600")).await.unwrap();
    within_deadline(exec.output.try_next()).await.unwrap();
    let is_alive = async || fixture.exec(&launch.id, "kill -0 $(cat pid)").await.1 == 0;
    assert!(is_alive().await);

    drop(exec);
    until(async || !is_alive().await).await;
    assert!(matches!(fixture.runtime.inspect(&launch.id).await, Ok(State::Running { .. })));
}
