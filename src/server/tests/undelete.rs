//! Tests taking back the deletion of a Volume.

use serde_json::{Value, json};

use super::{Answer, Api, sample};
use crate::api::{Kind, Object, UNDELETE_ANNOTATION};

/// An attached Volume `data` that is being deleted.
async fn deleting(status: Value) -> Api {
    let api = Api::new().await;
    let mut volume = json!(sample(Kind::Volume, "data"));
    volume["status"] = status;
    api.plant([Object::deserialize_as(Kind::Volume, volume).unwrap(), sample(Kind::Attachment, "a")]).await;
    api.delete("volumes/data").await.ok();
    assert!(is_deleting(&api).await);
    api
}

async fn annotate(api: &Api, path: &str, value: &str) -> Answer {
    api.merge(path, json!({"metadata": {"annotations": {UNDELETE_ANNOTATION: value}}})).await
}

async fn is_deleting(api: &Api) -> bool {
    let metadata = api.get("volumes/data").await.ok()["metadata"].take();
    assert!(metadata["annotations"][UNDELETE_ANNOTATION].is_null(), "the annotation was stored: {metadata}");
    metadata["deletionTimestamp"].is_string()
}

#[tokio::test]
async fn a_deletion_is_taken_back_while_the_volume_is_held_and_a_later_one_stands() {
    let api = deleting(json!({"externalId": "d"})).await;
    annotate(&api, "volumes/data", "true").await.ok();
    assert!(!is_deleting(&api).await);
    annotate(&api, "volumes/data", "true").await.ok();
    assert!(!is_deleting(&api).await);
    api.delete("volumes/data").await.ok();
    api.merge("volumes/data", json!({"metadata": {"labels": {"a": "b"}}})).await.ok();
    assert!(is_deleting(&api).await);
}

#[tokio::test]
async fn it_is_too_late_once_the_plugin_was_asked_to_delete_the_disk() {
    let api = deleting(json!({"externalId": "d", "method": "DeleteVolume", "attempts": 1})).await;
    annotate(&api, "volumes/data", "true").await.refused(422, "too late");
    assert!(is_deleting(&api).await);
}

#[tokio::test]
async fn nothing_else_takes_a_deletion_back() {
    let api = deleting(json!({"externalId": "d"})).await;
    annotate(&api, "volumes/data", "yes").await.refused(422, "must be");
    annotate(&api, "volumes/data?dryRun=All", "true").await.ok();
    assert_eq!(annotate(&api.read_only(), "volumes/data", "true").await.code, 403);
    assert!(is_deleting(&api).await);
    api.plant([sample(Kind::Snapshot, "s")]).await;
    annotate(&api, "snapshots/s", "true").await.refused(422, "only the deletion of a volume");
}
