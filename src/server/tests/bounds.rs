//! Each limit of `docs/limits.md` on a record or a request: the limit itself passes, and one more does not.

use serde_json::{Map, Value, json};

use super::{Api, JSON_PATCH, job};
use crate::api::Uid;

fn text(length: usize) -> String {
    "a".repeat(length)
}

fn list(length: usize, item: impl Fn(usize) -> Value) -> Value {
    (0..length).map(item).collect()
}

/// A job's spec, with `fields` added to its task.
fn task(fields: Value) -> Value {
    let mut spec = job();
    json_patch::merge(&mut spec["tasks"][0], &fields);
    json!({"spec": spec})
}

fn spec(fields: Value) -> Value {
    json!({"spec": fields})
}

fn labels(count: usize) -> Value {
    let labels: Map<_, _> = (0..count).map(|n| (format!("l{n}"), json!("x"))).collect();
    json!({"metadata": {"labels": labels}})
}

fn owner(n: usize) -> Value {
    json!({"apiVersion": "berth.dev/v1", "kind": "Job", "name": "a", "uid": Uid::from_random(n as u128)})
}

/// A collection, the last size that passes, the first that does not, and the fields that have a given size.
type Case = (&'static str, usize, usize, fn(usize) -> Value);

const CASES: &[Case] = &[
    ("jobs", 63, 64, |n| json!({"metadata": {"name": text(n)}})),
    ("jobs", 63, 64, |n| task(json!({"name": text(n)}))),
    ("jobs", 63, 64, |n| task(json!({"ports": [{"name": text(n), "port": 80}]}))),
    ("jobs", 63, 64, |n| spec(json!({"volumeTemplates": [{"name": text(n), "spec": {"plugin": "p"}}]}))),
    ("volumes", 253, 254, |n| json!({"metadata": {"name": text(n)}})),
    ("jobs", 128, 129, labels),
    ("jobs", 63, 64, |n| json!({"metadata": {"labels": {"a": text(n)}}})),
    ("jobs", 63, 64, |n| json!({"metadata": {"labels": {format!("a.io/{}", text(n)): "a"}}})),
    ("jobs", 32, 33, |n| json!({"metadata": {"finalizers": list(n, |n| json!(format!("a.io/f{n}")))}})),
    ("jobs", 32, 33, |n| json!({"metadata": {"ownerReferences": list(n, owner)}})),
    ("jobs", 10_000, 10_001, |n| spec(json!({"count": n}))),
    ("jobs", 1000, 1001, |n| spec(json!({"type": "Batch", "retries": n}))),
    ("jobs", 32, 33, |n| spec(json!({"tasks": list(n, |n| json!({"name": format!("t{n}"), "command": ["x"]}))}))),
    ("jobs", 16, 17, |n| {
        spec(json!({"volumeTemplates": list(n, |n| json!({"name": format!("t{n}"), "spec": {"plugin": "p"}}))}))
    }),
    ("jobs", 32, 33, |n| {
        task(json!({"mounts": list(n, |n| json!({"volume": format!("v{n}"), "path": format!("p{n}")}))}))
    }),
    ("jobs", 1024, 1025, |n| task(json!({"mounts": [{"volume": "v", "path": text(n)}]}))),
    ("jobs", 127 << 10, (127 << 10) + 1, |n| task(json!({"command": ["x", text(n)]}))),
    ("jobs", 127 << 10, (127 << 10) + 1, |n| task(json!({"env": {"A": text(n)}}))),
    ("jobs", 365 * 24, 365 * 24 + 1, |n| spec(json!({"update": {"minReady": format!("{n}h")}}))),
    ("jobs", 10, 9, |n| task(json!({"readiness": {"command": ["x"], "interval": format!("{n}ms")}}))),
    ("jobs", 10, 9, |n| task(json!({"readiness": {"command": ["x"], "timeout": format!("{n}ms")}}))),
    ("jobs", 6 << 10, (6 << 10) - 1, |n| task(json!({"resources": {"memory": format!("{n}Ki")}}))),
    ("plugins", 10, 9, |n| spec(json!({"probeInterval": format!("{n}ms")}))),
    ("plugins", 10, 9, |n| spec(json!({"driftInterval": format!("{n}ms")}))),
    ("plugins", 1024, 1025, |n| spec(json!({"maxConcurrentCalls": n}))),
    ("volumes", 1000, 1001, |n| spec(json!({"snapshots": {"cron": "0 2 * * *", "keep": n}}))),
    ("volumes", 4096, 4097, |n| spec(json!({"parameters": {"k": text(n - 1)}}))),
    ("volumes", 4096, 4097, |n| spec(json!({"externalId": "d", "context": {"k": text(n - 1)}}))),
    ("volumes", 4096, 4097, |n| spec(json!({"mountFlags": ["k", text(n - 1)]}))),
    ("volumes", 32, 33, |n| {
        let segments: Map<_, _> = (0..n).map(|n| (format!("k{n:02}"), json!(text(125)))).collect();
        spec(json!({"topology": [segments]}))
    }),
    ("volumes", 128, 129, |n| spec(json!({"fsType": text(n)}))),
    ("volumes", 1024, 1025, |n| spec(json!({"externalId": text(n)}))),
];

#[tokio::test]
async fn each_limit_on_a_record_is_where_the_page_says() {
    let api = Api::new().await;
    for (number, (plural, within, past, fields)) in CASES.iter().enumerate() {
        for (size, code) in [(within, 201), (past, 422)] {
            let spec = match *plural {
                "jobs" => job(),
                "volumes" => json!({"plugin": "p"}),
                _ => json!({}),
            };
            let mut record = json!({"metadata": {"name": "a"}, "spec": spec});
            json_patch::merge(&mut record, &fields(*size));
            let answer = api.send("POST", &format!("{plural}?dryRun=All"), "", record).await;
            assert_eq!(answer.code, code, "case {number} at {size}: {}", answer.body["message"]);
        }
    }
}

#[tokio::test]
async fn a_record_is_told_at_most_50_faults() {
    let unknown: Map<_, _> = (0..60).map(|n| (format!("unknown{n}"), json!(1))).collect();
    let answer = Api::new().await.create("nodes", "n", unknown.into()).await;
    assert_eq!(answer.body["details"]["causes"].as_array().unwrap().len(), 50);
}

#[tokio::test]
async fn each_limit_on_a_request_is_where_the_page_says() {
    let api = Api::new().await;
    api.create("nodes", "n", json!({})).await.ok();

    let padded = |bytes: usize| format!("{{}}{}", " ".repeat(bytes - 2));
    for (bytes, code) in [(2 << 20, 200), ((2 << 20) + 1, 413)] {
        assert_eq!(api.open("PATCH", "nodes/n", super::MERGE, padded(bytes).into()).await.status(), code);
    }

    let tests = |count| list(count, |_| json!({"op": "test", "path": "/kind", "value": "Node"}));
    api.send("PATCH", "nodes/n", JSON_PATCH, tests(1000)).await.ok();
    api.send("PATCH", "nodes/n", JSON_PATCH, tests(1001)).await.refused(413, "1000 operations");

    let selecting = |count| format!("nodes?labelSelector={}", vec!["a"; count].join(","));
    api.get(&selecting(100)).await.ok();
    api.get(&selecting(101)).await.refused(400, "100 requirements");
}
