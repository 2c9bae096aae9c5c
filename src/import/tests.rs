use std::path::Path;

use serde_json::{Value, json};

use super::{Assumptions, Converted, Input, Weight, convert};

fn attempt(name: &str, text: &str) -> Result<Converted, String> {
    let assumptions = Assumptions { plugin: "local".into(), capacity: "1Gi".into() };
    Ok(convert(&[Input { name, folder: Path::new("/srv"), bytes: text.as_bytes() }], &assumptions)?.remove(0))
}

/// The specs, and each loss as `LINE: TEXT`.
fn import(text: &str) -> (Vec<Value>, Vec<String>) {
    let Converted { records, notes } = attempt("file", text).unwrap();
    let lost =
        notes.iter().filter(|note| note.weight == Weight::Lost).map(|note| format!("{}: {}", note.line, note.text));
    (records.into_iter().map(|mut record| record["spec"].take()).collect(), lost.collect())
}

const NOMAD: &str = r#"variable "tag" { default = "17" }
job "db" {
  group "main" {
    count = 2
    network {
      port "sql" { to = 5432 }
    }
    task "postgres" {
      driver       = "docker"
      kill_timeout = "1m"
      config {
        image = "postgres:${var.tag}"
        args  = ["-p", "${NOMAD_PORT_sql}", "${node.unique.name}"]
        ports = ["sql"]
      }
      resources { memory = 512 }
      vault {}
    }
  }
}
"#;

#[test]
fn a_nomad_job_reads_the_same_from_hcl_and_from_the_apis_json() {
    let task = json!({
        "name": "postgres", "image": "postgres:17", "args": ["-p", "5432", "$(BERTH_NODE)"], "stopTimeout": "1m",
        "ports": [{"name": "sql", "port": 5432, "hostPort": "auto"}], "resources": {"memory": "512Mi"},
    });
    let spec = json!({"count": 2, "tasks": [task]});
    assert_eq!(import(NOMAD), (vec![spec.clone()], vec!["17: task.vault has no equal in Berth".into()]));
    assert_eq!(import(&format!("\u{feff}{}", NOMAD.replace('\n', "\r\n"))), import(NOMAD));

    let config =
        json!({"image": "postgres:17", "args": ["-p", "${NOMAD_PORT_sql}", "${node.unique.name}"], "ports": ["sql"]});
    let task = json!({"Name": "postgres", "Driver": "docker", "KillTimeout": 60_000_000_000u64, "Config": config, "User": "", "Resources": {"MemoryMB": 512}});
    let group = json!({"Name": "main", "Count": 2, "Tasks": [task], "Networks": [{"DynamicPorts": [{"Label": "sql", "Value": 0, "To": 5432}]}]});
    assert_eq!(
        import(&json!({"Job": {"ID": "db", "CreateIndex": 7, "TaskGroups": [group]}}).to_string()),
        (vec![spec], vec![])
    );
}

#[test]
fn a_nomad_plugin_is_pointed_at_berths_socket() {
    let (specs, lost) = import(
        r#"job "nfs" {
  type = "system"
  task "plugin" {
    driver = "docker"
    config {
      image = "nfs"
      args  = ["--endpoint=unix://sock/csi.sock"]
    }
    csi_plugin {
      id        = "nfs_0"
      type      = "monolith"
      mount_dir = "/sock"
    }
  }
}"#,
    );
    let task = json!({"name": "plugin", "image": "nfs", "args": ["--endpoint=$(CSI_ENDPOINT)"], "csiPlugin": {"name": "nfs-0", "type": "Monolith"}});
    assert_eq!((specs, lost), (vec![json!({"type": "System", "tasks": [task]})], vec![]));
}

#[test]
fn compose_keeps_addresses_and_names_what_it_cannot_know() {
    let (specs, lost) = import(
        "services:
  db:
    image: postgres:${TAG:-17}
    command: sh -c 'echo $$HOME'
    environment: [A=1, FROM_SHELL]
    ports: ['127.0.0.1:15432:5432', 9000-9010]
    volumes: ['./conf:/etc/db:ro']
    mem_limit: 1g
    oom_score_adj: -500
",
    );
    let task = json!({
        "name": "db", "image": "postgres:17", "args": ["sh", "-c", "echo $HOME"], "env": {"A": "1"}, "resources": {"memory": "1Gi"},
        "ports": [{"port": 5432, "hostPort": 15432, "hostIP": "127.0.0.1"}],
        "hostMounts": [{"source": "/srv/conf", "path": "/etc/db", "readOnly": true}],
    });
    assert_eq!(specs, [json!({"tasks": [task]})]);
    assert_eq!(lost.iter().map(|line| &line[..1]).collect::<Vec<_>>(), ["5", "6", "9"], "{lost:?}");
}

#[test]
fn compose_names_what_would_quietly_mean_something_else() {
    for (line, words) in [
        ("expose: [5432]", "open on the node"),
        ("ports: [9/sctp]", "only TCP and UDP"),
        ("entrypoint: []", "entrypoint will run"),
        ("environment: 5", "5 takes its value"),
        ("environment: {A: $$(B), B: b}", "replaces $(B)"),
    ] {
        let (_, lost) = import(&format!("services:\n  db:\n    image: a\n    {line}\n"));
        assert!(lost.iter().any(|note| note.contains(words)), "{lost:?}");
    }
}

#[test]
fn a_field_that_holds_something_back_is_never_left_out_alone() {
    let (specs, _) = import("services: {a: {image: a, ports: ['127.0.0.300:80:80', 81:81]}}");
    assert_eq!(specs[0]["tasks"][0]["ports"], json!([{"port": 81}]));
    let (specs, lost) = import(
        "{apiVersion: batch/v1, kind: CronJob, metadata: {name: a}, spec: {schedule: 0 25 * * *, suspend: true,
  jobTemplate: {spec: {template: {spec: {containers: [{name: a, image: a}]}}}}}}",
    );
    assert!(specs.is_empty() && lost.iter().any(|note| note.contains("cannot be switched off")), "{lost:?}");
}

#[test]
fn a_config_map_is_written_into_its_users_and_a_key_that_nobody_uses_is_named() {
    let (specs, lost) = import(
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {mode: fast,
  unused: x}}
---
{apiVersion: v1, kind: Secret, metadata: {name: keys}, data: {password: c3dvcmRmaXNo}}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: report}
spec:
  schedule: 0 3 * * *
  jobTemplate: {spec: {activeDeadlineSeconds: 60, template: {spec: {containers: [{name: main, image: report, env: [
    {name: MODE, valueFrom: {configMapKeyRef: {name: settings, key: mode}}}]}]}}}}
",
    );
    let task = json!({"name": "main", "image": "report", "env": {"MODE": "fast"}});
    let job = json!({"type": "Batch", "schedule": {"cron": "0 3 * * *"}, "deadline": "60s", "tasks": [task]});
    assert_eq!(specs, [json!({"data": {"password": "swordfish"}}), job]);
    assert_eq!(lost, ["2: data.unused has no equal in Berth"]);
}

#[test]
fn what_berth_would_refuse_is_left_out_and_named() {
    let (specs, lost) =
        import("services: {a: {image: a, stop_signal: SOON}, b: {image: 'not an image'}, A: {image: c}}");
    assert_eq!(specs, [json!({"tasks": [{"name": "a", "image": "a"}]})]);
    for words in ["\"SOON\" is not a signal", "job/b is left out", "an earlier record has that name"] {
        assert!(lost.iter().any(|line| line.contains(words)), "{words}: {lost:?}");
    }
}

#[test]
fn a_malformed_or_huge_file_gets_an_error_with_its_place() {
    for (text, start) in [
        (NOMAD.replace("count = 2", "count = = 2"), "f:4:"),
        (format!("job \"a\" {{\n  b = {}\n}}", "[".repeat(100_000)), "f:2:"),
        ("services:\n  a: [\n".into(), "f:3:"),
        ("# x\n".repeat(2 << 20), "f:1:1: the file is larger"),
        ("just: text".into(), "f:1:1: this is not"),
    ] {
        let error = attempt("f", &text).err().unwrap();
        assert!(error.starts_with(start), "{error}");
    }
    let doubling: String = (1..40).map(|n| format!("l{n} = \"${{local.l{0}}}${{local.l{0}}}\"\n", n - 1)).collect();
    let (_, lost) = import(&format!("locals {{\n{doubling}}}\n{}", NOMAD.replace("${var.tag}", "${local.l39}")));
    assert!(lost.iter().any(|line| line.contains("${local.l")), "{lost:?}");
}

/// No value of any type, in any place, may cause a panic.
#[test]
fn a_field_of_the_wrong_type_is_survived() {
    let compose = "services:\n  db:\n    image: a\n    ports: [80]\n    volumes: [a]\n    ulimits: {nofile: 1}\n    healthcheck: {test: a}\n";
    for (text, separator) in [(NOMAD, '='), (compose, ':')] {
        for (line, wrong) in
            text.lines().flat_map(|line| ["[]", "{}", "[[1]]", "[{}]", "\"\"", "-1", "null"].map(|wrong| (line, wrong)))
        {
            if let Some((key, _)) = line.split_once(separator) {
                let imported = attempt("f", &text.replace(line, &format!("{key}{separator} {wrong}")));
                assert!(
                    imported.is_err()
                        || imported.is_ok_and(|it| !it.records.is_empty() || !it.notes.is_empty())
                        || key == "services"
                        || key == "  db"
                );
            }
        }
    }
}
