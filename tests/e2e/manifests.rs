//! Manifests: those that Berth ships, bad ones, and what `apply` and `diff` make of them.

use std::path::Path;

use serde_json::json;

use crate::cli_fixture::{BERTH, Home, command, job, manifest, run};

fn idle_job(name: &str, more: serde_json::Value) -> String {
    let mut spec = json!({"count": 0});
    json_patch::merge(&mut spec, &more);
    job(name, "sleep 600", spec)
}

#[test]
fn every_shipped_manifest_is_valid() {
    let mut pending = vec![Path::new(env!("CARGO_MANIFEST_DIR")).join("manifests")];
    let mut records = 0;
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "yaml") {
            records += run(command(BERTH, Path::new("/"), "validate -"), &std::fs::read_to_string(path).unwrap())
                .ok()
                .lines()
                .count();
        }
    }
    assert!(records > 3);
}

#[test]
fn bad_input_is_located_and_changes_no_record() {
    let home = Home::new();
    let _dev = home.dev("--nodes 1");
    home.feed("apply", &idle_job("kept", json!({}))).ok();
    let good = idle_job("kept", json!({"nodeSelector": {"changed": "yes"}})) + &manifest("Secret", "new", json!({}));
    std::fs::create_dir(home.path("in")).unwrap();
    std::fs::write(home.path("in/a.json"), good).unwrap();

    let head =
        "apiVersion: berth.dev/v1\nkind: Job\nmetadata: {name: bad}\nspec:\n  tasks: [{name: t, command: [c]}]\n";
    for (text, fault) in [
        (format!("{head}  count: 1: 2\n"), "in/b.yaml:6:11: not valid YAML"),
        (format!("{head}\tcount: 1\n"), "in/b.yaml:6:1: the line is indented with a tab"),
        (format!("{head}  replica: 1\n"), "in/b.yaml:6:3: job/bad: spec.replica: unknown field"),
        (head.replace("Job", "Chore"), "in/b.yaml:2:1: chore/bad: kind: unknown kind \"Chore\""),
        (
            format!("{head}  update: {{minReady: soon}}\n"),
            "in/b.yaml:6:12: job/bad: spec.update.minReady: \"soon\" is not a duration",
        ),
        (format!("{head}  count: -1\n"), "in/b.yaml:6:3: job/bad: spec.count: must not be negative"),
        (head.replace("bad", "kept"), "in/b.yaml:3:12: job/kept: metadata.name: the record is given twice"),
    ] {
        std::fs::write(home.path("in/b.yaml"), text).unwrap();
        assert_eq!(home.berth("apply -f in").fails(2, fault).out, "");
    }
    home.berth("apply -f in/a.json -f absent.yaml").fails(2, "absent.yaml: cannot be read");
    assert_eq!(home.field("jobs,secrets", ".items[*].metadata.generation"), "1");
}

#[test]
fn what_only_the_cluster_can_refuse_is_located_too_and_changes_no_record() {
    let home = Home::new();
    let _dev = home.dev("--nodes 1");
    home.feed("apply", &idle_job("db", json!({}))).ok();
    let retyped = "apiVersion: berth.dev/v1\nkind: Job\nmetadata: {name: db}\nspec:\n  type: Batch\n  tasks: [{name: t, command: [c]}]\n";
    let secret = "---\n{apiVersion: berth.dev/v1, kind: Secret, metadata: {name: new}}";
    home.feed("apply", &format!("{retyped}{secret}")).fails(2, "<stdin>:5:3: job/db: spec.type: cannot be changed");
    assert_eq!(home.berth("get secrets -o name").ok(), "");
}

#[test]
fn a_path_that_no_process_plugin_can_have_is_refused() {
    let validate = |more: serde_json::Value| {
        let mut task = json!({"name": "t", "command": ["c"], "csiPlugin": {"name": "p", "type": "Node"}});
        json_patch::merge(&mut task, &more);
        run(
            command(BERTH, Path::new("/"), "validate -"),
            &manifest("Job", "p", json!({"type": "System", "tasks": [task]})),
        )
    };
    let file = |path: &str| json!([{"path": path, "text": "x"}]);
    validate(json!({"files": file("/etc/p.json")})).fails(2, "files[0].path: \"/etc/p.json\" is absolute");
    validate(json!({"files": file("etc/p.json")})).ok();
    validate(json!({"files": file("/etc/p.json"), "image": "p"})).ok();
    validate(json!({"files": file("/etc/p.json"), "csiPlugin": null})).ok();
}

#[test]
fn a_key_of_a_storage_class_is_taken_with_one_warning() {
    let home = Home::new();
    let _dev = home.dev("--nodes 1");
    let parameters = json!({"csi.storage.k8s.io/fstype": "xfs", "pool": "fast"});
    let volume = manifest("Volume", "data", json!({"plugin": "disks", "parameters": parameters}));
    for line in ["validate", "apply"] {
        let ran = home.feed(line, &volume);
        assert!(ran.code == 0 && ran.err.contains("fstype") && ran.err.contains("set `fsType`"), "{ran:#?}");
        assert_eq!(ran.err.matches("does nothing here").count(), 1, "{ran:#?}");
    }
}

#[test]
fn apply_removes_what_was_dropped_and_keeps_what_others_set() {
    let home = Home::new();
    let _dev = home.dev("--nodes 1");
    let first = idle_job("db", json!({"nodeSelector": {"rack": "a"}}));
    let second = idle_job("db", json!({}));
    assert_eq!(home.feed("apply --dry-run", &first).ok(), "job/db created (dry run)\n");
    assert_eq!(home.feed("apply", &first).ok(), "job/db created\n");
    assert_eq!(home.feed("apply", &first).ok(), "job/db unchanged\n");
    home.berth("rollout restart job/db").ok();
    assert_eq!(home.feed("diff", &first).ok(), "");

    let differences = home.feed("diff", &second).fails(1, "").out;
    let changed: Vec<_> = differences.lines().filter(|line| line.starts_with(['-', '+'])).collect();
    assert_eq!(changed, ["--- live/job/default/db", "+++ applied/job/default/db", "-  nodeSelector:", "-    rack: a"]);
    assert_eq!(home.feed("apply", &second).ok(), "job/db configured\n");
    assert_eq!(home.field("job/db", ".spec.nodeSelector"), "");
    assert_ne!(home.field("job/db", ".spec.restartedAt"), "");
}

#[test]
fn what_get_prints_can_be_applied_again() {
    let home = Home::new();
    let _dev = home.dev("--nodes 1 -f demo");
    home.berth("create secret generic keys --from-literal a=no").ok();
    let generations = || home.field("jobs,volumes,secrets,nodes,plugins", ".items[*].metadata.generation");
    let before = generations();
    for notation in ["yaml", "json"] {
        home.feed("apply", &home.berth(&format!("get all,secrets -o {notation}")).ok()).ok();
    }
    assert_eq!(generations(), before);
}

#[test]
fn a_secret_reaches_its_task_and_shows_nowhere_else() {
    let home = Home::new();
    let _dev = home.dev("--nodes 1");
    let secret = |password| manifest("Secret", "db", json!({"data": {"password": password}}));
    home.feed("apply", &secret("first-word")).ok();
    assert_eq!(home.feed("apply", &secret("first-word")).ok(), "secret/db unchanged\n");
    let differences = home.feed("diff", &secret("second-word")).fails(1, "").out;
    assert_eq!(home.feed("apply", &secret("second-word")).ok(), "secret/db configured\n");
    std::fs::write(home.path("user"), "from a file").unwrap();
    home.berth("create secret db --from-file user").fails(1, "--overwrite");
    home.berth("create secret db --from-file user --overwrite").ok();
    let shown = differences + &home.berth("get secret db -o yaml").ok() + &home.berth("describe secret/db").ok();
    assert!(!shown.contains("-word") && !shown.contains("from a file"), "{shown}");

    let variables = json!({"P": {"secret": "db", "key": "password"}, "U": {"secret": "db", "key": "user"}});
    let task = json!({"name": "main", "command": ["/bin/sh", "-c", "echo $P $U"], "secretEnv": variables});
    home.feed("apply --wait", &manifest("Job", "show", json!({"type": "Batch", "tasks": [task]}))).ok();
    assert_eq!(home.berth("logs job/show").ok(), "second-word from a file\n");
}

#[test]
fn apply_with_wait_says_what_it_waits_for() {
    let home = Home::new();
    let _dev = home.dev("--nodes 1");
    home.berth("apply -f demo/writer.yaml --wait --timeout 300ms").fails(4, "job/writer: ");
    let mut waiting = home.start("apply -f demo/writer.yaml --wait");
    waiting.prints("journal does not exist");
    assert!(home.berth("apply -f demo --wait").ok().contains("volume/journal is ready"));
    assert_eq!(waiting.finish().ok(), "job/writer unchanged\njob/writer is ready\n");
}
