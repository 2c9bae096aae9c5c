//! `berth dev`, as a user other than root.

use rustix::process::Signal;
use serde_json::json;

use crate::cli_fixture::{Home, Running, job, manifest};

#[track_caller]
fn assert_in_order(text: &str, parts: &[&str]) {
    parts.iter().fold(text, |rest, part| {
        rest.split_once(part).unwrap_or_else(|| panic!("no {part:?} in its place:\n{text}")).1
    });
}

fn journal(home: &Home) -> String {
    home.berth("exec job/writer -- cat data/journal.txt").ok()
}

#[test]
fn the_demo_converges_in_plain_view_without_root() {
    let home = Home::new();
    let mut dev = home.dev("-f demo");
    let shown = dev.prints("| line 1, written on node-");
    assert_in_order(&shown, &["0/3 healthy", "3/3 healthy", "Ready in", "logs job/writer -f"]);
    assert_in_order(&shown, &["attached to node-", "Ready in"]);
    assert!(!shown.contains('\x1b'), "{shown}");
    assert_eq!(home.field("nodes", ".items[*].status.address"), "127.0.0.11 127.0.0.12 127.0.0.13");
    assert!(journal(&home).starts_with("line 1, written on node-"));

    dev.signal(Signal::INT);
    let stopped = dev.finish();
    assert_eq!((stopped.code, stopped.err.as_str()), (0, ""), "{stopped:#?}");
    home.berth("get jobs").fails(3, "no controller answers");
}

#[test]
fn the_next_start_resumes_with_the_same_nodes_and_data() {
    let home = Home::new();
    let mut dev = home.dev("--nodes 2 -f demo");
    dev.prints("| line 1,");
    let before = journal(&home);
    let disk = home.field("volume/journal", ".status.externalId");
    dev.signal(Signal::TERM);
    dev.finish().ok();

    let _dev = home.dev("-f demo");
    assert!(journal(&home).starts_with(&before));
    assert_eq!(home.field("volume/journal", ".status.externalId"), disk);
    assert_eq!(home.berth("get nodes -o name").ok(), "node/node-1\nnode/node-2\n");
}

#[test]
fn every_consumer_stops_with_its_volume_mounted_before_any_plugin_does() {
    let home = Home::new();
    let order = home.path("order");
    let note = |word: &str| format!("echo {word} >> {}", order.display());
    let plugin = format!("trap '{}; kill $!; exit' TERM; berth csi-local & wait", note("plugin"));
    let plugin = json!({"name": "main", "command": ["/bin/sh", "-c", plugin], "csiPlugin": {"name": "local", "type": "Monolith"}});
    let slow = format!(
        "trap 'sleep 1; test -e data/mark && {}; exit' TERM; touch data/mark; echo up; sleep 600 & wait",
        note("consumer")
    );
    let slow =
        json!({"name": "main", "command": ["/bin/sh", "-c", slow], "mounts": [{"volume": "journal", "path": "data"}]});
    std::fs::write(home.path("demo/plugin.yaml"), manifest("Job", "csi", json!({"type": "System", "tasks": [plugin]})))
        .unwrap();
    std::fs::write(home.path("demo/writer.yaml"), manifest("Job", "slow", json!({"tasks": [slow]}))).unwrap();

    let mut dev = home.dev("-f demo");
    dev.prints("| up");
    dev.signal(Signal::TERM);
    dev.finish().ok();
    assert_eq!(std::fs::read_to_string(order).unwrap(), "consumer\nplugin\nplugin\nplugin\n");
}

#[test]
fn at_its_deadline_a_stop_names_what_remains() {
    let home = Home::new();
    let mut dev = home.dev("--nodes 1 --stop-timeout 200ms");
    home.feed("apply", &job("stubborn", "trap '' TERM; echo deaf; exec sleep 600", json!({}))).ok();
    dev.prints("| deaf");
    dev.signal(Signal::TERM);
    dev.finish().fails(1, "allocation default/stubborn-");
}

#[test]
fn a_bad_manifest_starts_nothing() {
    let home = Home::new();
    std::fs::write(home.path("demo/z.yaml"), job("bad", "true", json!({"count": -1}))).unwrap();
    home.berth("dev --data-dir cluster --listen 127.0.0.1:0 -f demo").fails(2, "demo/z.yaml:");
    assert!(!home.path("cluster").exists());
}

#[test]
fn a_folder_or_port_in_use_gets_one_line() {
    let home = Home::new();
    let _dev = home.dev("--nodes 1");
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let same_port = format!("dev --data-dir other --listen {}", taken.local_addr().unwrap());
    for (line, cause) in [("dev --listen 127.0.0.1:0", "is in use"), (&same_port, "cannot listen on 127.0.0.1:")] {
        let refused = home.berth(line).fails(1, cause);
        assert_eq!((refused.out.as_str(), refused.err.lines().count()), ("", 1), "{refused:#?}");
    }
    home.berth("wait --for=condition=Ready node/node-1").ok();
}

#[test]
fn a_wait_that_lasts_is_explained() {
    let home = Home::new();
    let mut dev = home.start("dev --nodes 1 --listen 127.0.0.1:0 -f demo/writer.yaml");
    let shown = dev.prints("why job/writer");
    assert!(!shown.contains("Ready in"), "{shown}");
    dev.prints("journal does not exist");
}

#[test]
fn a_terminal_gets_a_live_panel_unless_colour_is_refused() {
    let home = Home::new();
    let line = "dev --nodes 1 --listen 127.0.0.1:0 -f demo";
    let shown = Running::on_terminal(home.command(line)).prints("line 1, written on node-1");
    assert!(shown.contains("\x1b[32m● ") && shown.contains("\x1b[J"), "{shown}");

    let mut plain = home.command(line);
    plain.env("NO_COLOR", "1");
    let shown = Running::on_terminal(plain).prints("Ready in");
    assert!(!shown.contains('\x1b'), "{shown}");
}
