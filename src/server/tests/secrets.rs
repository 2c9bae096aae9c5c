use super::*;
use crate::api::{Key, Kind, LAST_APPLIED, Object, REDACTED, TEMPLATE_DIGEST_ANNOTATION};

const PASSWORD: &str = "hunter2";

/// A manifest as `apply` sends it, with a copy of itself in an annotation.
fn applied(spec: Value) -> Value {
    let mut manifest = json!({"metadata": {"name": "a"}, "spec": spec});
    manifest["metadata"]["annotations"] = json!({LAST_APPLIED: manifest.to_string()});
    manifest
}

fn stored(api: &Api) -> String {
    json!(api.cluster.view().secrets.get(&Key::new("default", "a"))).to_string()
}

/// Every way to read the record called `a`.
async fn readings(api: &Api, plural: &str) -> Vec<String> {
    let mut readings = Vec::new();
    for api in [api.clone(), api.tables()] {
        for rest in ["", "/a", "/a/status", "?includeObject=Object", "?watch=1&timeoutSeconds=1&includeObject=Object"] {
            readings.push(api.get(&format!("{plural}{rest}")).await.ok().to_string());
        }
    }
    readings
}

#[tokio::test(start_paused = true)]
async fn no_answer_shows_a_secrets_value() {
    let api = Api::new().await;
    let manifest = applied(json!({"data": {"password": PASSWORD}}));
    let mut answers = vec![api.send("POST", "secrets?dryRun=All", "", manifest.clone()).await.ok().to_string()];
    answers.push(api.send("POST", "secrets", "", manifest).await.ok().to_string());
    let copy = json!([{"op": "copy", "from": "/spec/data/password", "path": "/metadata/annotations/x"}]);
    answers.push(api.send("PATCH", "secrets/a", JSON_PATCH, copy).await.ok().to_string());
    answers.extend(readings(&api, "secrets").await);
    answers.push(api.get("secrets?watch=1&timeoutSeconds=1&resourceVersion=01").await.ok().to_string());
    answers.push(api.delete("secrets/a").await.ok().to_string());
    for answer in answers {
        assert!(answer.contains(REDACTED) && !answer.contains(PASSWORD), "{answer}");
    }
    let guess = json!([{"op": "test", "path": "/spec/data/password", "value": PASSWORD}]);
    api.send("PATCH", "secrets/a", JSON_PATCH, guess).await.refused(422, "operation 0 failed");
    assert_eq!(stored(&api).matches(PASSWORD).count(), 1);
}

#[tokio::test]
async fn writing_redacted_keeps_a_value_and_cannot_invent_one() {
    let api = Api::new().await;
    let mut secret = api.create("secrets", "a", json!({"data": {"password": PASSWORD}})).await.ok();
    secret["spec"]["data"]["user"] = "root".into();
    api.send("PUT", "secrets/a", "", secret).await.ok();
    assert!(stored(&api).contains(&json!({"password": PASSWORD, "user": "root"}).to_string()));
    api.merge("secrets/a", json!({"spec": {"data": {"new": REDACTED}}})).await.refused(422, "spec.data.new");
    api.create("secrets", "b", json!({"data": {"password": REDACTED}})).await.refused(422, "no value to keep");
}

#[tokio::test(start_paused = true)]
async fn mount_flags_are_hidden_from_a_read_only_token() {
    let api = Api::new().await;
    let volume = json!({"plugin": "p", "mountFlags": [format!("password={PASSWORD}")]});
    let job = json!({"tasks": job()["tasks"], "volumeTemplates": [{"name": "data", "spec": volume}]});
    for (plural, spec) in [("volumes", volume), ("jobs", job)] {
        assert!(api.send("POST", plural, "", applied(spec)).await.ok().to_string().contains(PASSWORD));
        for reading in readings(&api.read_only(), plural).await {
            assert!(reading.contains(REDACTED) && !reading.contains(PASSWORD), "{reading}");
        }
    }
    let saved = api.read_only().get("volumes/a").await.ok();
    api.send("PUT", "volumes/a", "", saved).await.refused(422, "spec.mountFlags");
}

#[tokio::test(start_paused = true)]
async fn no_digest_of_mount_flags_reaches_a_read_only_token() {
    const DIGEST: &str = "0123456789ab";
    let api = Api::new().await;
    for kind in [Kind::Volume, Kind::Attachment, Kind::Snapshot] {
        let mut record = json!(sample(kind, "a"));
        record["status"]["inputs"] = DIGEST.into();
        match kind {
            Kind::Volume => record["metadata"]["annotations"] = json!({TEMPLATE_DIGEST_ANNOTATION: DIGEST}),
            Kind::Attachment => record["spec"]["mountFlagsDigest"] = DIGEST.into(),
            _ => {}
        }
        // The annotation holds the whole record, as it does after `get -o yaml` and `apply`.
        record["metadata"]["annotations"][LAST_APPLIED] = record.to_string().into();
        api.plant([Object::deserialize_as(kind, record).unwrap()]).await;
        assert!(readings(&api, kind.plural()).await[0].contains(DIGEST));
        for reading in readings(&api.read_only(), kind.plural()).await {
            assert!(!reading.contains(DIGEST), "{reading}");
        }
    }
}
