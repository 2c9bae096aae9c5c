use serde_json::json;

use super::*;

const JOB: &str = "\
apiVersion: berth.dev/v1
kind: Job
metadata:
  name: db
spec:
  count: 2
  tasks:
    - name: main
      command: [run]
";

fn default_namespace() -> Namespace {
    Namespace { name: "default".into(), is_required: false }
}

fn try_read(text: &str, namespace: &Namespace) -> Result<Vec<Manifest>, Faults> {
    let mut reader = Reader { namespace, manifests: Vec::new(), faults: Vec::new() };
    reader.file("f.yaml".into(), text.as_bytes());
    reader.finish()
}

fn one(text: &str) -> Manifest {
    let [manifest] = try_read(text, &default_namespace()).unwrap().try_into().unwrap();
    manifest
}

fn faults(text: &str) -> Vec<String> {
    try_read(text, &default_namespace()).unwrap_err().0.iter().map(Fault::to_string).collect()
}

#[track_caller]
fn check_fault(text: &str, start: &str, cause: &str) {
    let faults = faults(text);
    assert!(matches!(&faults[..], [fault] if fault.starts_with(start) && fault.contains(cause)), "{faults:?}");
}

#[test]
fn unquoted_text_keeps_its_spelling() {
    let more = "      args: [8080, 0755, 1.10, no, 1e3, 0x1F, 2026-01-01]\n      env: {A: no, 1: 1.10, EMPTY: }\n";
    let task = &one(&format!("{JOB}{more}")).written["spec"]["tasks"][0];
    assert_eq!(task["args"], json!(["8080", "0755", "1.10", "no", "1e3", "0x1F", "2026-01-01"]));
    assert_eq!(task["env"], json!({"A": "no", "1": "1.10", "EMPTY": ""}));
}

#[test]
fn booleans_and_numbers_read_as_kubectl_reads_them() {
    let spec = &one(&JOB.replace("count: 2", "count: 1_000\n  spread: {required: yes}")).written["spec"];
    assert_eq!((&spec["count"], &spec["spread"]["required"]), (&json!(1000), &json!(true)));
}

#[test]
fn every_way_of_saving_a_record_reads_the_same() {
    let clean = one(JOB);
    let mut stored = clean.creation();
    stored["status"] = json!({"ready": 1, "unheardOf": true});
    stored["metadata"]["resourceVersion"] = "12".into();
    stored["metadata"]["finalizers"] = json!([crate::api::FINALIZER]);
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [stored]});
    let anchored = JOB
        .replace("  name: db", "  <<: &shared {name: db}")
        .replace("- name: main", "- <<: *shared\n      name: main");
    for text in [
        JOB.replace('\n', "\r\n"),
        format!("\u{feff}# a comment\n---\n---\n{JOB}---\n"),
        anchored,
        JOB.replace("count: 2", "count: '2'"),
        list.to_string(),
        format!("{:#}", json!([stored])),
        yaml::write(&list),
    ] {
        assert_eq!(one(&text).written, clean.written, "{text}");
    }
}

#[test]
fn a_fault_names_the_file_the_place_and_the_field() {
    check_fault(&JOB.replace("count: 2", "count: -1"), "f.yaml:6:3: job/db: spec.count: ", "negative");
    check_fault(&JOB.replace("count: 2", "count: 010"), "f.yaml:6:3: job/db: spec.count: ", "octal");
    check_fault(&JOB.replace("count", "cuont"), "f.yaml:6:3: job/db: spec.cuont: ", "did you mean \"count\"");
    check_fault(&JOB.replace("count: 2", "cuont:"), "f.yaml:6:3: job/db: spec.cuont: ", "unknown field");
    check_fault(&JOB.replace("kind: Job", "kind: Jbo"), "f.yaml:2:1: jbo/db: kind: ", "did you mean Job");
    check_fault(&JOB.replace("berth.dev/v1", "batch/v1"), "f.yaml:1:1: job/db: apiVersion: ", "Kubernetes");
    check_fault(&JOB.replace("  name: db", "  labels: {}"), "f.yaml:3:1: metadata.name: ", "required");
    let task = |more| format!("{JOB}      {more}\n");
    check_fault(&task("stopTimeout: 30"), "f.yaml:10:7: job/db: spec.tasks[0].stopTimeout: ", "not a duration");
    check_fault(
        &task("resources: {memory: 10GB}"),
        "f.yaml:10:19: job/db: spec.tasks[0].resources.memory",
        "ambiguous",
    );
    check_fault(&task("env: {a: b, a.b: null}"), "f.yaml:10:19: job/db: spec.tasks[0].env.a.b: ", "quote it");
    check_fault("just words", "f.yaml:1:1: ", "expected a record");
}

#[test]
fn every_record_is_checked_and_one_given_twice_is_refused() {
    assert_eq!(faults(&format!("{0}---\n{0}", JOB.replace("count", "cuont"))).len(), 2);
    check_fault(&format!("{JOB}---\n{JOB}"), "f.yaml:14:3: job/db: ", "given twice; the other is at f.yaml:1");
}

#[test]
fn a_namespace_that_was_asked_for_must_not_be_contradicted() {
    let asked = Namespace { name: "a".into(), is_required: true };
    assert_eq!(try_read(JOB, &asked).unwrap()[0].reference().namespace, "a");
    let elsewhere = JOB.replace("name: db", "name: db\n  namespace: b");
    assert!(try_read(&elsewhere, &asked).is_err());
    assert_eq!(one(&elsewhere).reference().namespace, "b");
}

#[test]
fn a_folder_is_read_in_order_without_hidden_or_other_files() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("inner")).unwrap();
    std::os::unix::fs::symlink("..", folder.path().join("inner/loop")).unwrap();
    for (file, name) in [("b.YML", "b"), ("a.yaml", "a"), (".c.yaml", "c"), ("d.txt", "d"), ("inner/e.json", "e")] {
        std::fs::write(folder.path().join(file), JOB.replace("db", name)).unwrap();
    }
    let names = |is_recursive| -> String {
        let manifests = read(&[folder.path().into()], is_recursive, &default_namespace()).unwrap();
        manifests.iter().map(|manifest| manifest.reference().name.to_string()).collect()
    };
    assert_eq!([names(false), names(true)], ["ab", "abe"]);
}

#[test]
fn a_patch_removes_what_the_manifest_dropped_and_keeps_what_others_set() {
    let before =
        JOB.replace("name: db", "name: db\n  labels: {mine: a}").replace("count: 2", "nodeSelector: {rack: a}");
    let mut live = one(&before).creation();
    live["metadata"]["labels"]["theirs"] = "b".into();
    live["spec"]["count"] = 5.into();
    let patch = one(&JOB.replace("  count: 2\n", "")).patch(&live);
    json_patch::merge(&mut live, &patch);
    assert_eq!(live["metadata"]["labels"], json!({"theirs": "b"}));
    assert_eq!(live["spec"], json!({"count": 5, "tasks": [{"name": "main", "command": ["run"]}]}));
}

#[test]
fn the_note_of_the_last_manifest_holds_no_secret() {
    let volume = "{plugin: p, capacity: 1Gi, mountFlags: [hunter2]}";
    let tasks = "[{name: t, command: [c], mounts: [{template: d, path: d}]}]";
    for (kind, spec) in [
        ("Secret", "{data: {password: hunter2}}".to_owned()),
        ("Volume", volume.to_owned()),
        ("Job", format!("{{tasks: {tasks}, volumeTemplates: [{{name: d, spec: {volume}}}]}}")),
    ] {
        let record =
            one(&format!("{{apiVersion: berth.dev/v1, kind: {kind}, metadata: {{name: a}}, spec: {spec}}}")).creation();
        assert!(record["spec"].to_string().contains("hunter2"));
        assert!(!record["metadata"].to_string().contains("hunter2"), "{record}");
    }
}
