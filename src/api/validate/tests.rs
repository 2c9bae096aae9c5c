use serde_json::{Value, json};

use super::*;
use crate::api::{Kind, limits};

fn record(spec: &str) -> Value {
    json!({"metadata": {"name": "db"}, "spec": serde_yaml::from_str::<Value>(spec).unwrap()})
}

fn lines(result: Result<(), Vec<FieldError>>) -> Vec<String> {
    result.err().iter().flatten().map(FieldError::to_string).collect()
}

fn faults(kind: Kind, record: Value) -> Vec<String> {
    lines(parse(kind, record).and_then(|object| validate(&object)))
}

/// Each case is a spec, and the start of the one fault that it must have.
#[track_caller]
fn check(kind: Kind, around: &str, cases: &[(&str, &str)]) {
    for (spec, expected) in cases {
        let found = faults(kind, record(&around.replace('%', spec)));
        assert!(found.len() == 1 && found[0].starts_with(expected), "{spec}: {found:?}");
    }
}

#[test]
fn a_job_that_uses_most_fields_is_accepted() {
    let spec = r#"
        count: 3
        nodeSelector: {example.com/rack: a}
        volumeTemplates: [{name: data, spec: {plugin: ebs.csi.aws.com, capacity: 10Gi, owner: "9:9", topology: {zone: a}}}]
        tasks:
          - {name: prepare, init: true, command: [sh], user: nobody, args: null}
          - name: postgres
            image: registry.example:5000/postgres:17
            pullPolicy: IfNotPresent
            secretEnv: {PASSWORD: {secret: db, key: password}}
            resources: {cpu: 0.5, memory: 1Gi}
            stopSignal: SIGINT
            ports: [{name: sql, port: 5432, hostPort: 15432}]
            readiness: {tcp: sql}
            liveness: {http: {port: 80, path: /up}}
            files: [{path: /etc/x.conf, text: "", mode: "0644"}]
            mounts: [{template: data, path: /data}, {volume: backups, path: backups, subPath: db}]
            hostMounts: [{source: /, path: /host}]"#;
    assert_eq!(faults(Kind::Job, record(spec)), [""; 0]);
}

#[test]
fn a_job_too_large_to_update_in_one_transaction_is_refused() {
    let with_file = |bytes: usize| {
        let task = json!({"name": "a", "command": ["a"], "files": [{"path": "big", "text": "x".repeat(bytes)}]});
        faults(Kind::Job, json!({"metadata": {"name": "db"}, "spec": {"tasks": [task]}}))
    };
    assert_eq!(with_file(250 << 10), [""; 0]);
    assert_eq!(with_file(257 << 10), ["spec: is larger than the limit of 256 KiB; keep large files in a Secret"]);
}

#[test]
fn the_output_of_get_reads_as_the_manifest() {
    let saved = json!({
        "apiVersion": "berth.dev/v1", "kind": "Node", "spec": null, "status": {"unheard": 1},
        "metadata": {"name": "db", "namespace": "x", "managedFields": [{}], "creationTimestamp": null},
    });
    assert_eq!(parse(Kind::Node, saved), parse(Kind::Node, record("{}")));
}

#[test]
fn a_wrong_shape_reads_plainly() {
    let cases = [
        ("count: -1", "spec.count: must not be negative, and is -1"),
        ("count: two", "spec.count: expected a whole number, found \"two\""),
        ("count: 1.5", "spec.count: expected a whole number, found 1.5"),
        ("cuont: 1", "spec.cuont: unknown field; did you mean \"count\"?"),
        ("replicas: 1", "spec.replicas: unknown field; did you mean \"count\"?"),
        ("maxUnavailable: 1", "spec.maxUnavailable: unknown field; did you mean \"update.maxUnavailable\"?"),
        ("zzz: 1", "spec.zzz: unknown field; the fields here are count, "),
        ("type: batch", "spec.type: \"batch\" is not one of Service, System, Batch; did you mean Batch?"),
        ("update: {minReady: 30}", "spec.update.minReady: \"30\" is not a duration"),
        ("nodeSelector: {a: 1}", "spec.nodeSelector.a: expected a string; put it in quotes"),
        ("volumeTemplates: [{nmae: a, spec: {plugin: p}}]", "spec.volumeTemplates[0].nmae: unknown field"),
        ("volumeTemplates: [{name: a}]", "spec.volumeTemplates[0].spec: is required"),
    ];
    check(Kind::Job, "{tasks: [{name: a, command: [x]}], %}", &cases);
    assert_eq!(faults(Kind::Job, json!([])), ["expected a map, found a list"]);
    assert_eq!(faults(Kind::Job, record("{count: -1, cont: 1, tasks: {}}")).len(), 3);
}

#[test]
fn sensitive_values_are_never_quoted() {
    let cases = [
        (Kind::Secret, "data: hunter2"),
        (Kind::Secret, "data: {a: 1234567, b: [hunter2], 'c d': hunter2}"),
        (Kind::Secret, "hunter2"),
        (Kind::Volume, "{plugin: p, mountFlags: hunter2}"),
        (Kind::Volume, "{plugin: p, mountFlags: [\"hunter2\\n\"]}"),
    ];
    for (kind, spec) in cases {
        let found = faults(kind, record(spec)).join("\n");
        assert!(!found.is_empty() && !found.contains("hunter2") && !found.contains("1234567"), "{found}");
    }
}

#[test]
fn no_name_can_steer_a_path() {
    for name in ["", ".", "..", "a/b", "../a", "a..b", "A", "-a", "a b", "a\0", "é", &"a".repeat(254)] {
        assert!(Kind::ALL.iter().all(|kind| check_name(*kind, name).is_err()), "{name}");
    }
    for name in ["a.b", &"a".repeat(64)] {
        assert!(check_name(Kind::Job, name).is_err() && check_name(Kind::Volume, name).is_ok(), "{name}");
    }
}

#[test]
fn a_jobs_rules_name_the_field() {
    let cases = [
        ("count: 10001", "spec.count: must be from 0 to 10000"),
        ("update: {maxUnavailable: 0}", "spec.update.maxUnavailable"),
        ("schedule: {cron: '0 3 * * *'}", "spec.schedule: is only for"),
        ("type: Batch, schedule: {cron: '0 3 30 2 *'}", "spec.schedule.cron"),
        ("type: Batch, schedule: {cron: '0 3 * * *', timeZone: Nowhere}", "spec.schedule.timeZone"),
        ("volumeTemplates: [{name: a, spec: {plugin: p, externalId: x}}]", "spec.volumeTemplates[0].spec.externalId"),
    ];
    check(Kind::Job, "{tasks: [{name: a, command: [x]}], %}", &cases);
    let cases = [
        ("name: a", "spec.tasks[1].name: another task"),
        ("name: b, ports: [{port: 80}]", "spec.tasks[1].ports[0]: the job already publishes"),
        ("name: b, csiPlugin: {name: q, type: Node}", "spec.tasks[1].csiPlugin: only one"),
    ];
    let first = "{name: a, command: [x], ports: [{port: 80}], csiPlugin: {name: p, type: Node}}";
    check(Kind::Job, &format!("tasks: [{first}, {{command: [x], %}}]"), &cases);
}

#[test]
fn a_tasks_rules_name_the_field() {
    let cases = [
        ("privileged: true", "privileged: is only for containers"),
        ("user: 'a b'", "user"),
        ("stopSignal: STOPP", "stopSignal"),
        ("resources: {memory: 512}", "resources.memory"),
        ("env: {'A=B': c}", "env.A=B"),
        ("ports: [{port: 0}]", "ports[0].port"),
        ("ports: [{port: 70000}]", "ports[0].port: 70000 is out of range"),
        ("ports: [{port: 1, hostPort: 2}]", "ports[0].hostPort"),
        ("readiness: {}", "readiness: needs exactly one"),
        ("readiness: {tcp: web}", "readiness.tcp"),
        ("files: [{path: a, secret: s}]", "files[0]: needs either"),
        ("files: [{path: a, text: b, mode: '4755'}]", "files[0].mode"),
        ("mounts: [{path: a}]", "mounts[0]: needs exactly one"),
        ("mounts: [{volume: v, path: a/../../b}]", "mounts[0].path"),
        ("mounts: [{volume: v, path: ./}]", "mounts[0].path"),
        ("mounts: [{volume: v, path: a}, {volume: w, path: ./a/}]", "mounts[1].path: something else"),
        ("mounts: [{volume: v, path: a, subPath: /b}]", "mounts[0].subPath"),
        ("mounts: [{template: raw, path: a, subPath: b}]", "mounts[0].subPath: a Block volume"),
        ("mounts: [{template: rwa, path: a}]", "mounts[0].template"),
    ];
    let around =
        "{volumeTemplates: [{name: raw, spec: {plugin: p, mode: Block}}], tasks: [{name: a, command: [x], %}]}";
    for (task, expected) in cases {
        check(Kind::Job, around, &[(task, &format!("spec.tasks[0].{expected}"))]);
    }
}

#[test]
fn storage_rules_name_the_field() {
    let large = format!("parameters: {{a: {}}}", "x".repeat(4096));
    let cases = [
        ("capacity: 10GB", "spec.capacity: \"10GB\" is ambiguous"),
        ("mode: Block, fsType: ext4", "spec.fsType: is for a file system"),
        ("owner: postgres", "spec.owner"),
        ("source: {snapshot: a, volume: b}", "spec.source: needs exactly one"),
        ("source: {volume: db}", "spec.source.volume"),
        ("externalId: a, source: {snapshot: b}", "spec.source: is for a new disk"),
        ("snapshots: {cron: '0 2 * * *', keep: 0}", "spec.snapshots.keep"),
        ("secret: a/b/c", "spec.secret"),
        (&large, "spec.parameters: has 4097 bytes"),
    ];
    check(Kind::Volume, "{plugin: p, %}", &cases);
    check(Kind::Snapshot, "%", &[("{}", "spec: needs either"), ("{volume: a, externalId: b}", "spec: needs either")]);
    check(
        Kind::Plugin,
        "%",
        &[("timeouts: {attach: 0s}", "spec.timeouts.attach"), ("timeouts: {create: 0s}", "spec.timeouts.create")],
    );
    let huge = json!({"metadata": {"name": "a"}, "spec": {"data": {"a": "x".repeat(limits::RECORD_BYTES)}}});
    assert_eq!(faults(Kind::Secret, huge), ["the record is larger than the limit of 512 KiB"]);
}

/// The fields at which a change from `old`, with this status, is refused.
fn refused(kind: Kind, old: &str, status: Value, new: &str) -> Vec<String> {
    let mut stored = record(old);
    stored["status"] = status;
    let result = validate_update(&parse_with_status(kind, stored).unwrap(), &parse(kind, record(new)).unwrap());
    result.err().into_iter().flatten().map(|error| error.path).collect()
}

#[test]
fn a_volume_is_fixed_once_it_may_have_a_disk() {
    let change = |status, new| refused(Kind::Volume, "{plugin: p}", status, new);
    assert_eq!(change(json!({"externalId": "d"}), "{plugin: q, mode: Block}"), ["spec.plugin", "spec.mode"]);
    assert_eq!(change(json!({"externalId": "d"}), "{plugin: p, externalId: e}"), ["spec.externalId"]);
    assert_eq!(change(json!({"mayLandUntil": "2026-01-01T00:00:00Z"}), "{plugin: q}"), ["spec.plugin"]);
    assert!(change(json!({"externalId": "d"}), "{plugin: p, externalId: d, mountFlags: [ro]}").is_empty());
    assert!(change(json!({"refused": true}), "{plugin: q, mode: Block}").is_empty());
}

#[test]
fn a_growth_that_has_no_answer_yet_cannot_be_taken_back() {
    let change = |was_refused: bool, new| {
        let wait = json!({"type": "Resized", "status": "False", "reason": "CallFailed", "lastTransitionTime": "2026-01-01T00:00:00Z"});
        let status = json!({
            "externalId": "d", "capacity": "2Gi", "conditions": [wait],
            "method": "ControllerExpandVolume", "attempts": 1, "refused": was_refused,
        });
        refused(Kind::Volume, "{plugin: p, capacity: 9Gi}", status, new).is_empty()
    };
    assert!(change(true, "{plugin: p, capacity: 2Gi}") && change(false, "{plugin: p, capacity: 10Gi}"));
    assert!(!change(true, "{plugin: p, capacity: 1Gi}") && !change(true, "{plugin: p}"));
    assert!(!change(false, "{plugin: p, capacity: 2Gi}"));
}

#[test]
fn a_snapshot_is_fixed_once_it_may_be_taken() {
    let change = |status| refused(Kind::Snapshot, "{volume: a}", status, "{volume: b}");
    assert_eq!(change(json!({"origin": {"plugin": "p"}})), ["spec.volume"]);
    assert!(change(json!({"method": "CreateSnapshot", "refused": true})).is_empty());
}
