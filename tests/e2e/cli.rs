//! The commands that look at and change records.

use rustix::process::Signal;
use serde_json::json;

use crate::cli_fixture::{Home, Running, job, run};
use crate::support::site::Site;

const IDLE: &str = "echo copy $BERTH_INDEX; exec sleep 600";

#[test]
fn without_a_cluster_each_command_says_so_or_works_offline() {
    let home = Home::new();
    home.berth("get jobs").fails(3, "no cluster is known");
    home.berth("--kubeconfig absent get jobs").fails(3, "cannot use the kubeconfig absent");
    home.berth("scale job/db --replicas -1").fails(2, "--replicas");
    assert!(home.berth("version").ok().starts_with("client: "));
    assert!(home.berth("completions bash").ok().contains("uncordon"));
    assert!(home.berth("schema").ok().contains("volumeTemplates"));
    home.berth("man pages").ok();
    assert!(home.path("pages/berth-apply.1").exists());
}

#[test]
fn get_takes_records_and_formats_as_kubectl_does() {
    let home = Home::new();
    let _dev = home.dev("--nodes 1 -f demo");
    home.feed("-n other apply", &job("far", IDLE, json!({"count": 0}))).ok();
    assert_eq!(home.berth("get jobs -o name").ok(), "job/csi-local\njob/writer\n");
    assert_eq!(home.berth("get vol/journal no/node-1 -o name").ok(), "volume/journal\nnode/node-1\n");
    assert_eq!(home.field("allocs -l berth.dev/job=writer", ".items[*].spec.job"), "writer");

    let everywhere = home.berth("get job -A").ok();
    assert!(everywhere.starts_with("NAMESPACE ") && everywhere.contains("\nother "), "{everywhere}");
    let all = home.berth("get all").ok();
    assert!(
        ["node/node-1 ", "plugin/local ", "volume/journal ", "attachment/"].iter().all(|row| all.contains(row)),
        "{all}"
    );
    assert!(home.berth("get allocs -o wide").ok().len() > home.berth("get allocs").ok().len());
    assert!(home.berth("get job writer far").fails(1, "far").out.contains("writer"));
    assert_eq!(home.berth("get job far --ignore-not-found").ok(), "");
    home.berth("get jbos").fails(2, "did you mean jobs?");
}

#[test]
fn describe_shows_what_each_record_is_tied_to() {
    let home = Home::new();
    let _dev = home.dev("--nodes 1 -f demo");
    for (record, parts) in [
        ("job writer", &["1 desired, 1 running, 1 ready", "data from volume/journal", "node-1"][..]),
        ("volume journal", &["Held by:", "writer-0", "Attached", "64Mi"]),
        ("plugin local", &["1/1 healthy", "default/csi-local-", "Monolith"]),
        ("node node-1", &["127.0.0.11", "default/writer-0", "journal"]),
        ("allocations", &["Running, ready", "healthy"]),
        ("attachments", &["journal (disk "]),
    ] {
        let shown = home.berth(&format!("describe {record}")).ok();
        assert!(parts.iter().chain(&["Conditions:", "Events:"]).all(|part| shown.contains(part)), "{shown}");
    }
    home.start("events --for node/node-1 -w").prints("PluginHealthy");
}

#[test]
fn a_watch_goes_on_through_a_restart_of_the_controller() {
    let home = Home::new();
    let controller =
        |listen: &str| home.start(&format!("controller --data-dir .local/share/berth/dev --listen {listen}"));
    let mut first = controller("127.0.0.77:0");
    first.prints("serving on");
    home.feed("apply", &job("before", IDLE, json!({}))).ok();
    let mut watch = home.start("get jobs -w");
    watch.prints("before");

    first.signal(Signal::KILL);
    let log = first.finish().err;
    let mut second = controller(log.split_once("serving on https://").unwrap().1.split_once(';').unwrap().0);
    second.prints("serving on");
    home.feed("apply", &job("after", IDLE, json!({}))).ok();
    home.berth("delete job/before").ok();
    watch.prints("after");
    assert_eq!(watch.prints("(deleted)").matches("NAME").count(), 1);
}

#[test]
fn a_command_passes_over_a_controller_that_is_silent() {
    let home = Home::new();
    let _dev = home.dev("--nodes 1");
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut config =
        berth::yaml::to_json(&std::fs::read(home.path(".local/share/berth/dev/kubeconfig")).unwrap()).unwrap();
    let cluster = &mut config["clusters"][0]["cluster"];
    cluster["extensions"] = json!([{"name": "berth.dev/controllers", "extension": {"servers": [cluster["server"]]}}]);
    cluster["server"] = format!("https://{}", silent.local_addr().unwrap()).into();
    std::fs::write(home.path("config"), config.to_string()).unwrap();
    let mut cordon = home.command("cordon node-1");
    cordon.env("BERTH_CONFIG", "config");
    assert_eq!(run(cordon, "").ok(), "node/node-1 cordoned\n");
}

#[test]
fn scale_and_wait_follow_the_present_spec() {
    let home = Home::new();
    let _dev = home.dev("--nodes 2");
    let mut early = home.start("wait --for=jsonpath={.status.ready}=3 job/web --timeout 1m");
    home.feed("apply", &job("web", IDLE, json!({}))).ok();
    assert_eq!(home.berth("scale job web --count 3").ok(), "job/web scaled to 3\n");
    assert_eq!(home.berth("wait --for=condition=Ready jobs --all --timeout 1m").ok(), "job/web condition met\n");
    assert_eq!(home.field("job/web", ".status.ready"), "3");
    early.finish().ok();
    home.berth("wait --for=condition=Ready=False job/web --timeout 0s").fails(4, "Ready is True");
    home.berth("wait --for=condition=Ready jobs -l no=such").fails(1, "no record matches");
    home.berth("wait --for=delete job/absent").ok();
}

#[test]
fn delete_waits_for_a_volume_in_use_and_names_the_disk_that_stays() {
    let home = Home::new();
    let _dev = home.dev("--nodes 1 -f demo");
    home.berth("delete jobs").fails(2, "--all");
    home.berth("delete all --all").fails(2, "name the kinds");
    home.berth("delete job/writer --dry-run").ok();
    let disk = home.field("volume/journal", ".status.externalId");
    let mut deleting = home.start("delete volume/journal");
    deleting.prints("writer");
    home.berth("abandon attachments").fails(1, "not found");
    assert_eq!(home.berth("delete job/writer").ok(), "job/writer deleted\n");
    assert!(deleting.finish().ok().ends_with(&format!("externalId: {disk}\n")));
    home.berth("delete -f demo").fails(1, "journal");
    home.berth("delete -f demo --ignore-not-found").ok();
    home.berth("wait --for=delete plugin/local --timeout 1m").ok();
}

#[test]
fn deleting_a_plugin_together_with_its_users_leaves_nothing() {
    let home = Home::new();
    let _dev = home.dev("-f demo");
    home.berth("delete -f demo --timeout 1m").ok();
    home.berth("wait --for=delete plugins,allocations,attachments --all --timeout 1m").ok();
}

#[test]
fn drain_returns_once_the_job_is_ready_elsewhere_with_its_data() {
    let home = Home::new();
    let mut dev = home.dev("--nodes 2 -f demo");
    dev.prints("| line 1,");
    let node = || home.field("allocs -l berth.dev/job=writer", ".items[*].spec.node");
    let first = node();
    let mut log = home.start("logs job/writer -f");
    log.prints(&format!("written on {first}"));
    assert!(
        home.berth(&format!("drain {first}")).ok().ends_with(&format!("job/writer is ready\nnode/{first} drained\n"))
    );
    let second = node();
    assert!(second != first && !second.contains(' '), "{second}");
    assert_eq!(log.prints(&format!("written on {second}")).matches("line 1,").count(), 1);

    home.berth(&format!("drain {second}")).fails(1, "volume/journal of job/default/writer: no other node");
    assert_eq!(home.field(&format!("node/{second}"), ".spec.drain"), "false");
    home.berth(&format!("drain {second} --force")).ok();
    home.berth(&format!("uncordon {first} {second}")).ok();
    home.berth("wait --for=condition=Ready jobs --all --timeout 1m").ok();
}

#[test]
fn a_drain_that_runs_out_of_time_kills_nothing() {
    let home = Home::new();
    let mut dev = home.dev("--nodes 1");
    let script = format!("trap '' TERM; echo deaf; until test -e {}; do sleep 0.1; done", home.path("go").display());
    let task = json!({"name": "main", "command": ["/bin/sh", "-c", script], "stopTimeout": "1m"});
    home.feed("apply", &job("slow", "", json!({"tasks": [task]}))).ok();
    dev.prints("| deaf");
    let drained = home.berth("drain node-1 --timeout 300ms");
    let state = home.field("allocs", ".items[0].status.tasks[0].state");
    std::fs::write(home.path("go"), "").unwrap();
    drained.fails(4, "nothing was killed");
    assert_eq!(state, "Running");
}

#[test]
fn what_risks_a_second_writer_needs_force() {
    let home = Home::new();
    let _dev = home.dev("--nodes 1 -f demo");
    let attachment = home.berth("get attachments -o name").ok();
    let refused = home.berth(&format!("abandon {}", attachment.trim())).fails(1, "--force");
    assert!(refused.err.contains("may still be mounted on node-1"), "{refused:#?}");
    assert_eq!(home.field(attachment.trim(), ".spec.abandoned"), "");
    home.berth("abandon volume/journal --force").fails(1, "is not being deleted");

    home.berth("fence node-1").fails(1, "still sends heartbeats");
    home.berth("cordon node-1 node-9").fails(1, "node-9");
    assert_eq!(home.field("node/node-1", ".spec"), r#"{"drain":false,"fenced":false,"unschedulable":false}"#);
    assert_eq!(home.berth("fence node-1 --force").ok(), "node/node-1 fenced\n");
    assert_eq!(home.berth("unfence node-1").ok(), "node/node-1 unfenced\n");
}

#[test]
fn a_bad_update_stalls_and_is_undone() {
    let home = Home::new();
    let _dev = home.dev("--nodes 2");
    let two = || json!({"count": 2, "update": {"minReady": "2s"}});
    home.feed("apply --wait", &job("web", IDLE, two())).ok();
    home.berth("rollout undo job/web").fails(1, "no earlier version");
    home.feed("apply", &job("web", "exit 1", two())).ok();
    home.berth("rollout status job/web").fails(1, "has stalled");
    assert_eq!(home.berth("rollout history web").ok().lines().count(), 3);
    assert!(home.berth("rollout history web --revision 2").ok().contains("exit 1"));
    assert_eq!(home.berth("rollout undo job/web").ok(), "job/web rolled back to revision 1\n");
    assert_eq!(home.berth("rollout status job web").ok(), "job/web successfully rolled out (revision 3)\n");
}

#[test]
fn run_waits_for_its_own_run_and_fails_with_it() {
    let home = Home::new();
    let _dev = home.dev("--nodes 1");
    let batch = json!({"type": "Batch", "retries": 0, "update": null, "schedule": {"cron": "0 0 29 2 *"}});
    home.feed("apply --wait", &job("backup", &format!("echo ran; test ! -e {}", home.path("broken").display()), batch))
        .ok();
    assert!(home.berth("run job/backup --wait").ok().ends_with("run 1 succeeded\n"));
    assert_eq!(home.berth("logs job/backup -f").ok(), "ran\n");
    std::fs::write(home.path("broken"), "").unwrap();
    home.berth("run backup --wait").fails(1, "run 2 failed");
}

#[test]
fn logs_name_their_copy_and_reach_back_one_run() {
    let home = Home::new();
    let _dev = home.dev("--nodes 2");
    home.feed("apply --wait", &job("web", &format!("echo first; {IDLE}"), json!({"count": 2}))).ok();
    let mut following = home.start("logs job/web -f");
    let _ = (following.prints("] copy 0\n"), following.prints("] copy 1\n"));
    let last = home.berth("logs web --tail 1").ok();
    assert!(
        matches!(last.lines().collect::<Vec<_>>()[..], [a, b] if a.starts_with("[web-0") && b.ends_with("] copy 1")),
        "{last}"
    );
    home.berth("logs web -c other").fails(2, "it has main");
    home.berth("logs absent").fails(1, "not found");

    let once = format!("mkdir {} 2>/dev/null && echo crashed && exit 1; {IDLE}", home.path("once").display());
    home.feed("apply", &job("flaky", &once, json!({}))).ok();
    home.start("logs job/flaky -f").prints("copy 0");
    assert_eq!(home.berth("logs job/flaky --previous").ok(), "crashed\n");
}

#[test]
fn a_followed_log_is_taken_up_again_after_its_agent_restarts() {
    let mut site = Site::cluster(&["a"]);
    let ticks = format!("while true; do cat {} 2>/dev/null || echo before; sleep 0.1; done", site.path("word"));
    site.apply("Job", "ticker", json!({"tasks": [{"name": "main", "command": ["/bin/sh", "-c", ticks]}]}));
    let mut following = Running::start(site.command(&["logs", "job/ticker", "-f"]));
    following.prints("before");
    site.end("a", Signal::KILL);
    following.prints("are being missed");
    site.start_again("a");
    std::fs::write(site.path("word"), "afterwards\n").unwrap();
    following.prints("afterwards");
}

#[test]
fn exec_passes_input_output_and_the_exit_code() {
    let home = Home::new();
    let _dev = home.dev("--nodes 1");
    home.feed("apply --wait", &job("web", IDLE, json!({}))).ok();
    let shell = |flags: &str, script: &str| {
        let mut command = home.command(&format!("exec {flags} -- /bin/sh -c"));
        command.arg(script);
        command
    };
    let input = "a line\n".repeat(100_000);
    let ran = run(shell("-i job/web", "cat; echo $BERTH_JOB >&2; exit 7"), &input);
    assert!(ran.code == 7 && ran.err == "web\n" && ran.out == input, "{} {}", ran.code, ran.err);

    let mut interactive = Running::on_terminal(shell("-it web", "echo asks; read answer; echo got $answer; stty size"));
    interactive.prints("asks");
    interactive.write("this\r");
    assert!(interactive.finish().ok().ends_with("got this\r\n30 100\r\n"));
    home.berth("exec web -- /absent").fails(1, "/absent");
}

#[test]
fn control_characters_reach_a_pipe_but_never_a_terminal() {
    let home = Home::new();
    let _dev = home.dev("--nodes 1");
    let mut record: serde_json::Value =
        job("loud", r"printf '\033]0;title\007\n'; exec sleep 600", json!({})).parse().unwrap();
    record["metadata"]["annotations"] = json!({"note": "\x1b]0;title\x07\u{9b}"});
    home.feed("apply --wait", &record.to_string()).ok();
    home.start("logs loud -f").prints("\x1b]0;title\x07\n");
    for line in [
        "logs loud",
        "describe job/loud",
        "get job/loud -o yaml",
        "get job/loud -o json",
        "get jobs -o jsonpath={.items[*].metadata}",
    ] {
        let shown = Running::on_terminal(home.command(line)).finish().ok();
        assert!(
            shown.contains("]0;title") && !shown.contains("\x1b]") && !shown.contains(['\x07', '\u{9b}']),
            "{shown:?}"
        );
    }
}

#[test]
fn a_closed_pipe_ends_a_watch_and_halves_no_apply() {
    let home = Home::new();
    let _dev = home.dev("--nodes 1");
    for line in ["apply -f demo", "get all -w", "logs job/csi-local -f", "events -w", "schema", "completions zsh"] {
        let mut command = home.command(line);
        command.stdout(std::io::pipe().unwrap().1);
        let ran = Running::unheard(command).finish();
        assert!(ran.code == 0 && !ran.err.contains("error"), "{line}: {ran:#?}");
    }
    assert_eq!(home.berth("get -f demo -o name").ok().lines().count(), 3);

    let mut command = home.command("get jobs");
    command.stdout(std::fs::File::create("/dev/full").unwrap());
    Running::unheard(command).finish().fails(1, "cannot write the output");
}
