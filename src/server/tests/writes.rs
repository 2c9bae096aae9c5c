use async_trait::async_trait;
use futures::stream::BoxStream;
use parking_lot::Mutex;

use super::*;
use crate::api::{
    FINALIZER, JOB_LABEL, Key, Kind, Plugin, PluginSpec, PluginStatus, Revision, TEMPLATE_LABEL, Uid, limits,
    parse_with_status,
};
use crate::store::{self, StoreError};

#[tokio::test]
async fn only_a_change_of_spec_raises_the_generation_and_no_change_stores_nothing() {
    let api = Api::new().await;
    let made = api.create("jobs", "db", job()).await.ok();
    assert_eq!((&made["metadata"]["namespace"], &made["metadata"]["generation"]), (&json!("default"), &json!(1)));
    assert_eq!(api.merge("jobs/db", json!({"spec": {"count": 1}})).await.ok(), made);
    let labelled = api.merge("jobs/db", json!({"metadata": {"labels": {"a": "b"}, "generation": 9}})).await.ok();
    assert_eq!(labelled["metadata"]["generation"], 1);
    let scaled = api.merge("jobs/db", json!({"spec": {"count": 2}})).await.ok();
    assert_eq!(scaled["metadata"]["generation"], 2);
    assert_eq!(api.get("jobs/db").await.ok(), scaled);
    api.create("jobs", "db", job()).await.refused(409, "already exists");
    api.send("PUT", "jobs/db", "", made).await.refused(409, "has changed");
}

#[tokio::test]
async fn patches_that_race_all_land() {
    let api = Api::new().await;
    api.create("nodes", "n", json!({})).await.ok();
    let patches = (0..20).map(|n| api.merge("nodes/n", json!({"metadata": {"labels": {format!("l{n}"): "x"}}})));
    futures::future::join_all(patches).await.into_iter().for_each(|answer| drop(answer.ok()));
    assert_eq!(api.get("nodes/n").await.ok()["metadata"]["labels"].as_object().unwrap().len(), 20);
}

#[tokio::test]
async fn neither_half_can_write_the_other() {
    let api = Api::new().await;
    api.create("jobs", "db", job()).await.ok();
    let both = |n| json!({"spec": {"count": n}, "status": {"ready": n}});
    api.merge("jobs/db/status", both(2)).await.ok();
    assert_eq!(api.get("jobs/db").await.ok()["spec"]["count"], 1);
    assert_eq!(api.merge("jobs/db", both(3)).await.ok()["status"]["ready"], 2);
}

#[tokio::test]
async fn a_deleted_record_stays_while_it_has_finalizers_and_users_cannot_touch_berths() {
    let api = Api::new().await;
    let finalizers = |list: Value| json!({"metadata": {"finalizers": list}});
    api.create("jobs", "db", job()).await.ok();
    let held = api.merge("jobs/db", finalizers(json!(["a.io/hold", FINALIZER]))).await.ok();
    assert_eq!(held["metadata"]["finalizers"], json!(["a.io/hold"]));
    assert!(api.delete("jobs/db").await.ok()["metadata"]["deletionTimestamp"].is_string());
    api.merge("jobs/db", finalizers(json!(["a.io/hold", "a.io/more"]))).await.refused(422, "being deleted");
    api.merge("jobs/db", finalizers(Value::Null)).await.ok();
    api.get("jobs/db").await.refused(404, "job \"db\" not found");

    api.create("volumes", "data", json!({"plugin": "p"})).await.ok();
    api.delete("volumes/data").await.ok();
    assert!(api.merge("volumes/data", finalizers(Value::Null)).await.warnings.contains("berth why volume/data"));
    let edited = api.merge("volumes/data", json!({"spec": {"reclaim": "Delete"}})).await.ok();
    assert_eq!(edited["metadata"]["finalizers"], json!([FINALIZER]));
}

#[tokio::test]
async fn dry_runs_and_refusals_store_nothing() {
    let api = Api::new().await;
    api.create("jobs", "db", job()).await.ok();
    let before = api.revision();
    api.create("jobs?dryRun=All", "web", job()).await.ok();
    api.create("jobs?dryRun=true", "web", job()).await.refused(400, "dryRun");
    assert_eq!(api.merge("jobs/db?dryRun=All", json!({"spec": {"count": 5}})).await.ok()["spec"]["count"], 5);
    api.send("DELETE", "jobs/db", "", json!({"dryRun": ["All"]})).await.ok();
    api.send("DELETE", "jobs/db", "", json!({"preconditions": {"uid": Uid::from_random(7)}})).await.refused(409, "uid");
    api.send("DELETE", "jobs/db", "", json!({"propagationPolicy": "Orphan"})).await.refused(400, "orphan");
    api.merge("jobs/db", json!({"metadata": {"name": "web"}})).await.refused(400, "path names");
    api.merge("jobs/db", json!({"spec": {"type": "Batch"}})).await.refused(422, "spec.type");
    api.create("/apis/berth.dev/v1/namespaces/%2e%2e/jobs", "web", job()).await.refused(422, "metadata.namespace");
    api.read_only().delete("jobs/db").await.refused(403, "read-only");
    api.read_only().merge("jobs/db/scale", json!({"spec": {"replicas": 0}})).await.refused(403, "read-only");
    Api { role: None, ..api.clone() }.get("jobs").await.refused(401, "token");
    assert_eq!(api.revision(), before);
}

#[tokio::test]
async fn what_berth_makes_is_not_users_to_write() {
    let api = Api::new().await;
    api.plant([Kind::Allocation, Kind::Attachment, Kind::Token, Kind::Epoch].map(|kind| sample(kind, "a"))).await;
    api.send("POST", "allocations", "", json!(sample(Kind::Allocation, "b"))).await.refused(403, "only Berth");
    api.merge("allocations/a", json!({"spec": {"node": "m"}})).await.refused(422, "only Berth");
    api.delete("allocations/a").await.ok();
    api.delete("attachments/a").await.refused(403, "berth abandon");
    api.merge("attachments/a", json!({"spec": {"abandoned": true}})).await.ok();
    api.merge("attachments/a", json!({"spec": {"abandoned": false}})).await.refused(422, "only Berth");
    api.merge("tokens/a", json!({})).await.refused(405, "not allowed");
    api.read_only().get("tokens").await.refused(403, "admin");
    api.get("epochs/a").await.refused(404, "no such path");
}

#[tokio::test]
async fn any_write_makes_an_implicit_plugin_the_users() {
    let api = Api::new().await;
    let implicit = |name| Plugin {
        status: PluginStatus { implicit: true, nodes_expected: 3, ..Default::default() },
        ..Plugin::new(&Key::global(name), PluginSpec::default())
    };
    api.plant(["a", "b"].map(|name| implicit(name).into())).await;
    for plugin in [api.merge("plugins/a", json!({})).await.ok(), api.create("plugins", "b", json!({})).await.ok()] {
        assert!(plugin["status"]["implicit"].is_null() && plugin["status"]["nodesExpected"] == 3, "{plugin}");
    }
}

#[tokio::test]
async fn clashes_with_other_records_are_refused_or_warned_of() {
    let api = Api::new().await;
    let disk = json!({"plugin": "p", "externalId": "d"});
    api.create("volumes", "one", disk.clone()).await.ok();
    api.create("volumes", "two", disk.clone()).await.refused(422, "volume/one");

    let with = |field: &str, value: Value| json!({"tasks": job()["tasks"], field: value});
    let template = |name| with("volumeTemplates", json!([{"name": name, "spec": {"plugin": "p"}}]));
    api.create("jobs", "a", template("b-c")).await.ok();
    api.create("jobs", "a-b", template("c")).await.refused(422, "job/a already names");

    let mut mounting_job = with("count", json!(2));
    mounting_job["tasks"][0]["mounts"] = json!([{"volume": "one", "path": "data"}]);
    assert!(api.create("jobs", "two", mounting_job.clone()).await.warnings.contains("SingleNodeWriter"));
    mounting_job["tasks"][0]["csiPlugin"] = json!({"name": "p", "type": "Node"});
    api.create("jobs", "plugin", mounting_job).await.refused(422, "mounts[0].volume");

    api.merge("volumes/one", json!({"spec": {"reclaim": "Delete"}})).await.ok();
    api.delete("volumes/one").await.ok();
    api.create("volumes", "two", disk.clone()).await.refused(422, "about to delete it");
    api.merge("volumes/one", json!({"spec": {"reclaim": "Retain"}})).await.ok();
    api.create("volumes", "two", disk).await.ok();

    api.create("volumes", "kept-data-0", json!({"plugin": "q", "externalId": "e"})).await.ok();
    assert!(api.create("jobs", "kept", template("data")).await.warnings.contains("keeps its own plugin"));
}

#[tokio::test]
async fn a_template_is_fixed_once_one_of_its_volumes_has_a_disk() {
    let api = Api::new().await;
    let spec = |plugin, capacity| json!({"plugin": plugin, "capacity": capacity});
    let templates = |spec| json!({"spec": {"volumeTemplates": [{"name": "data", "spec": spec}]}});
    api.create("jobs", "db", job()).await.ok();
    api.merge("jobs/db", templates(spec("typo", "3Gi"))).await.ok();
    api.merge("jobs/db", templates(spec("p", "2Gi"))).await.ok();
    let metadata =
        json!({"name": "db-data-0", "namespace": "default", "labels": {JOB_LABEL: "db", TEMPLATE_LABEL: "data"}});
    let made =
        json!({"metadata": metadata, "spec": spec("p", "2Gi"), "status": {"externalId": "d", "capacity": "2Gi"}});
    api.plant(parse_with_status(Kind::Volume, made)).await;
    api.merge("jobs/db", templates(spec("q", "2Gi"))).await.refused(422, "volumeTemplates[0].spec.plugin");
    api.merge("jobs/db", templates(spec("p", "1Gi"))).await.refused(422, "cannot shrink");
    api.merge("jobs/db", templates(spec("p", "4Gi"))).await.ok();
}

#[tokio::test]
async fn apply_removes_only_what_its_own_manager_dropped() {
    let api = Api::new().await;
    let apply = async |manager: &str, manifest| {
        api.send("PATCH", &format!("volumes/v?fieldManager={manager}"), APPLY, manifest).await
    };
    let first =
        json!({"spec": {"plugin": "p", "owner": "1:1", "source": {"snapshot": "s"}, "topology": {"zone": "a"}}});
    assert_eq!(apply("one", first).await.code, 201);
    apply("two", json!({"spec": {"owner": "1:1", "fsType": "xfs"}})).await.ok();
    apply("two", json!({"spec": {"plugin": "q"}})).await.refused(409, "spec.plugin is managed by \"one\"");
    let spec = apply("one", json!({"spec": {"plugin": "p"}})).await.ok()["spec"].take();
    assert!(spec["source"].is_null() && spec["topology"].is_null(), "{spec}");
    assert_eq!((&spec["owner"], &spec["fsType"]), (&json!("1:1"), &json!("xfs")));
    let spec = apply("two&force=true", json!({"spec": {"plugin": "q"}})).await.ok()["spec"].take();
    assert!(spec["plugin"] == "q" && spec["owner"].is_null(), "{spec}");
}

#[tokio::test]
async fn scale_reads_a_missing_count_as_zero() {
    let api = Api::new().await;
    api.create("jobs", "db", job()).await.ok();
    let mut scale = api.merge("jobs/db/scale", json!({"spec": {"replicas": 3}})).await.ok();
    api.merge("jobs/db/scale", json!({"spec": {"replicas": -1}})).await.refused(422, "negative");
    scale["spec"] = json!({});
    assert_eq!(api.send("PUT", "jobs/db/scale", "", scale.clone()).await.ok()["spec"]["replicas"], 0);
    api.send("PUT", "jobs/db/scale", "", scale).await.refused(409, "has changed");
}

#[tokio::test]
async fn oversized_requests_and_patches_that_multiply_are_refused() {
    let api = Api::new().await;
    api.create("jobs", "db", job()).await.ok();
    api.create("jobs", "big", "x".repeat(limits::REQUEST_BYTES).into()).await.refused(413, "2 MiB");
    let endless = futures::stream::repeat(Ok::<_, std::convert::Infallible>(vec![b' '; 1 << 16]));
    assert_eq!(api.open("POST", "jobs", "", Body::from_stream(endless)).await.status(), 413);
    let doubling = (0..60).map(|n| json!({"op": "copy", "from": "/spec", "path": format!("/spec/{n}")}));
    api.send("PATCH", "jobs/db", JSON_PATCH, doubling.collect()).await.refused(413, "too large");
}

/// A store that can lose the answer to the next commit. The flag says whether that commit is stored all the same.
struct Forgetful(Memory, Mutex<Option<bool>>);

#[async_trait]
impl Store for Forgetful {
    async fn commit(&self, txn: store::Txn) -> store::Result<Outcome> {
        let Some(lands) = self.1.lock().take() else { return self.0.commit(txn).await };
        if lands {
            assert!(matches!(self.0.commit(txn).await, Ok(Outcome::Committed(_))));
        }
        Err(StoreError::Unknown("timed out".into()))
    }

    async fn get(&self, key: &str) -> store::Result<Option<store::Entry>> {
        self.0.get(key).await
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, store::Result<store::Page>> {
        self.0.list(prefix)
    }

    fn watch(&self, prefix: &str, after: Revision) -> BoxStream<'static, store::Result<store::Batch>> {
        self.0.watch(prefix, after)
    }

    fn max_operations(&self) -> usize {
        self.0.max_operations()
    }

    fn max_bytes(&self) -> usize {
        self.0.max_bytes()
    }

    fn shared(&self) -> bool {
        true
    }

    async fn campaign(&self, address: &str) -> store::Result<store::Leadership> {
        self.0.campaign(address).await
    }

    fn candidates(&self) -> tokio::sync::watch::Receiver<Vec<String>> {
        self.0.candidates()
    }
}

#[tokio::test]
async fn a_write_whose_answer_is_lost_takes_effect_once_and_is_acknowledged() {
    for lands in [true, false] {
        let store = Arc::new(Forgetful(Memory::new(), Mutex::default()));
        let api = Api::over(store.clone()).await;
        let lose = || *store.1.lock() = Some(lands);
        lose();
        assert_eq!(api.create("jobs", "db", job()).await.code, 201);
        lose();
        let append = json!([{"op": "add", "path": "/spec/tasks/0/command/-", "value": "x"}]);
        let patched = api.send("PATCH", "jobs/db", JSON_PATCH, append).await.ok();
        assert_eq!(patched["spec"]["tasks"][0]["command"], json!(["true", "x"]));
        assert_eq!(api.get("jobs/db").await.ok(), patched);
        lose();
        api.delete("jobs/db").await.ok();
        assert_eq!(api.get("jobs/db").await.code, 404);
    }
}

/// The store cannot say whose write it took, and a rival that read the same version may have been told that it won.
#[tokio::test]
async fn a_write_that_names_its_version_is_not_acknowledged_on_its_effect_alone() {
    let store = Arc::new(Forgetful(Memory::new(), Mutex::default()));
    let api = Api::over(store.clone()).await;
    let version = api.create("jobs", "db", job()).await.ok()["metadata"]["resourceVersion"].take();
    *store.1.lock() = Some(true);
    let raise = json!({"metadata": {"resourceVersion": version}, "spec": {"count": 2}});
    api.merge("jobs/db", raise).await.refused(504, "timed out");
}

#[tokio::test]
async fn one_controller_sees_at_once_what_another_acknowledged() {
    let store = Arc::new(Forgetful(Memory::new(), Mutex::default()));
    let one = Api::over(store.clone()).await;
    let two = Api::over(store.clone()).await;
    one.create("jobs", "db", job()).await.ok();
    two.merge("jobs/db", json!({"spec": {"count": 2}})).await.ok();
    one.merge("jobs/db", json!({"spec": {"count": 1}})).await.ok();
    assert_eq!(two.get("jobs/db").await.ok()["metadata"]["generation"], 3);
}
