//! Tests that no client can write the fields on which a grant, an undo, a deletion or a node's liveness depends.

use serde_json::{Value, json};

use super::{APPLY, Api, JSON_PATCH, sample};
use crate::api::{FINALIZER, Kind, Object, Uid};

fn with_status(kind: Kind, status: &Value) -> Object {
    let mut record = json!(sample(kind, "a"));
    record["status"] = status.clone();
    Object::deserialize_as(kind, record).unwrap()
}

fn not_ready(reason: &str) -> Value {
    json!([{"type": "Ready", "status": "False", "reason": reason, "lastTransitionTime": "2026-01-01T00:00:00Z"}])
}

#[tokio::test]
async fn what_decisions_rest_on_can_be_neither_forged_nor_erased() {
    let creation = json!({"name": "d", "shape": {"accessMode": "SingleNodeWriter", "mode": "Filesystem"}});
    let cases = [
        (Kind::Attachment, "phase", json!("Detaching")),
        (Kind::Attachment, "unmounted", json!(true)),
        (Kind::Attachment, "claims", json!([{"allocation": "db-0", "uid": Uid::from_random(2)}])),
        (Kind::Attachment, "mayLandUntil", json!("2026-01-01T00:01:00Z")),
        (Kind::Allocation, "phase", json!("Succeeded")),
        (Kind::Allocation, "dismissed", json!(true)),
        (Kind::Volume, "externalId", json!("disk")),
        (Kind::Volume, "creation", creation),
        (Kind::Volume, "notACopy", json!(true)),
        (Kind::Node, "identity", json!("abc")),
        (Kind::Node, "conditions", not_ready("NodeLost")),
        (Kind::Plugin, "attachRequired", json!(false)),
        (Kind::Plugin, "provider", json!("other.example.com")),
        (Kind::Snapshot, "origin", json!({"plugin": "p"})),
        (Kind::Snapshot, "readyToUse", json!(true)),
        (Kind::Job, "revision", json!(7)),
        (Kind::Secret, "conditions", not_ready("StillNeeded")),
    ];
    for (kind, field, value) in cases {
        let status = json!({field: value});
        let path = format!("{}/a/status", kind.plural());
        let named = format!("status.{field}");

        let api = Api::new().await;
        api.plant([sample(kind, "a")]).await;
        api.merge(&path, json!({"status": status})).await.refused(422, &named);
        let applied = format!("{path}?fieldManager=test");
        api.send("PATCH", &applied, APPLY, json!({"status": status})).await.refused(422, &named);

        let api = Api::new().await;
        api.plant([with_status(kind, &status)]).await;
        let planted = api.revision();
        api.merge(&path, json!({"status": null})).await.refused(422, &named);
        api.send("PATCH", &path, JSON_PATCH, json!([{"op": "remove", "path": "/status"}])).await.refused(422, &named);
        let mut record = api.get(&path).await.ok();
        api.send("PUT", &path, "", record.clone()).await.ok();
        record["status"] = json!({});
        api.send("PUT", &path, "", record).await.refused(422, &named);
        assert_eq!(api.revision(), planted);
    }
}

#[tokio::test]
async fn a_summary_can_still_be_written() {
    let api = Api::new().await;
    api.plant([with_status(Kind::Volume, &json!({"externalId": "disk"}))]).await;
    let written = api.merge("volumes/a/status", json!({"status": {"usage": {"usedBytes": 5}}})).await.ok();
    assert_eq!(written["status"]["usage"]["usedBytes"], 5);
    assert_eq!(written["status"]["externalId"], "disk");
}

#[tokio::test]
async fn no_other_request_removes_an_attachment_or_reaches_the_epoch() {
    let api = Api::new().await;
    api.plant([sample(Kind::Attachment, "a"), sample(Kind::Epoch, "current")]).await;
    let planted = api.revision();
    api.delete("attachments/a").await.refused(403, "once its volume is detached");
    api.delete("attachments").await.refused(405, "not allowed");
    api.delete("attachments/a/status").await.refused(404, "no such path");
    api.merge("attachments/a/scale", json!({"spec": {"replicas": 0}})).await.refused(404, "no such path");
    api.merge("attachments/a", json!({"spec": {"attach": false}})).await.refused(422, "only Berth");
    let owner = json!({"apiVersion": "berth.dev/v1", "kind": "Job", "name": "gone", "uid": Uid::from_random(2)});
    api.merge("attachments/a", json!({"metadata": {"ownerReferences": [owner]}})).await.refused(422, "only Berth");
    let metadata = json!({"finalizers": null, "deletionTimestamp": "2026-01-01T00:00:00Z"});
    for path in ["attachments/a", "attachments/a/status"] {
        let kept = api.merge(path, json!({"metadata": metadata})).await.ok();
        assert_eq!(kept["metadata"]["finalizers"], json!([FINALIZER]));
    }
    for path in ["epochs/current", "epochs/current/status"] {
        api.merge(path, json!({"spec": {"recovering": true}})).await.refused(404, "no such path");
    }
    assert_eq!(api.revision(), planted);
}
