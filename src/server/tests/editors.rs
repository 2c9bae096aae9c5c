//! Tokens for one namespace.

use serde_json::{Value, json};

use super::{Api, job, names, sample};
use crate::api::{Kind, Role};

const OTHER: &str = "/apis/berth.dev/v1/namespaces/other";

impl Api {
    fn editor(&self) -> Self {
        Self { role: Some(Role::Editor), token: "editor", namespace: Some("default"), ..self.clone() }
    }
}

fn container(more: Value) -> Value {
    let mut task = json!({"name": "main", "image": "postgres:17"});
    json_patch::merge(&mut task, &more);
    json!({"tasks": [task]})
}

#[tokio::test]
async fn an_editor_runs_containers_with_volumes_and_secrets() {
    let editor = Api::new().await.editor();
    editor.create("secrets", "db", json!({"data": {"password": "x"}})).await.ok();
    editor.create("volumes", "data", json!({"plugin": "p", "capacity": "1Gi", "owner": "5:5"})).await.ok();
    let mut spec = container(json!({
        "secretEnv": {"P": {"secret": "db", "key": "password"}}, "mounts": [{"template": "wal", "path": "/wal"}],
        "ports": [{"port": 5432}], "readiness": {"tcp": 5432}, "resources": {"memory": "1Gi"}, "network": "Bridge",
    }));
    spec["volumeTemplates"] = json!([{"name": "wal", "spec": {"plugin": "p", "capacity": "1Gi"}}]);
    editor.create("jobs", "db", spec).await.ok();
    editor.merge("jobs/db/scale", json!({"spec": {"replicas": 2}})).await.ok();
    editor.merge("jobs/db", json!({"metadata": {"labels": {"tier": "data"}}})).await.ok();
    editor.create("snapshots", "s", json!({"volume": "data"})).await.ok();
    editor.create("backups", "b", json!({"volume": "data", "repository": "offsite"})).await.ok();
    editor.create("transfers", "t", json!({"volume": "data", "to": {"node": "n"}})).await.ok();
    editor.delete("jobs/db").await.ok();
}

#[tokio::test]
async fn no_field_takes_an_editor_to_the_host_or_to_other_data() {
    let editor = Api::new().await.editor();
    editor.create("jobs", "j", job()).await.refused(403, "only containers");
    for (field, value) in [
        ("privileged", json!(true)),
        ("capabilities", json!(["SYS_ADMIN"])),
        ("hostPID", json!(true)),
        ("hostIPC", json!(true)),
        ("network", json!("Host")),
        ("hostMounts", json!([{"source": "/etc"}])),
        ("devices", json!(["/dev/sda"])),
        ("csiPlugin", json!({"name": "p", "type": "Controller"})),
    ] {
        editor
            .create("jobs", "j", container(json!({field: value})))
            .await
            .refused(403, &format!("spec.tasks[0].{field}"));
    }
    for (field, value) in [
        ("externalId", json!("theirs")),
        ("parameters", json!({"subDir": "theirs"})),
        ("mutableParameters", json!({"iops": "9"})),
        ("secret", json!("other/keys")),
        ("nodeSecret", json!("other/keys")),
        ("mountFlags", json!(["bind"])),
        ("fsType", json!("nfs")),
        ("mode", json!("Block")),
        ("snapshots", json!({"cron": "0 2 * * *", "keep": 1, "parameters": {"a": "b"}})),
    ] {
        let volume = json!({"plugin": "p", field: value});
        editor.create("volumes", "v", volume.clone()).await.refused(403, &format!("spec.{field}"));
        let mut job = container(json!({}));
        job["volumeTemplates"] = json!([{"name": "t", "spec": volume}]);
        assert!(editor.create("jobs", "j", job).await.code >= 403, "{field}");
    }
    editor
        .create("snapshots", "s", json!({"plugin": "p", "externalId": "theirs"}))
        .await
        .refused(403, "spec.externalId");
    let transfer = json!({"volume": "v", "to": {"parameters": {"subDir": "theirs"}}});
    editor.create("transfers", "t", transfer).await.refused(403, "spec.to.parameters");
    editor.create("plugins", "p", json!({})).await.refused(403, "may change only");
    editor.create(&format!("{OTHER}/secrets"), "s", json!({})).await.refused(403, "only for the namespace default");

    editor.create("volumes", "v", json!({"plugin": "p"})).await.ok();
    editor.merge("volumes/v/status", json!({"status": {"nodes": ["n"]}})).await.refused(403, "status");
    let mark = json!({"metadata": {"annotations": {"berth.dev/skip-validation": "true"}}});
    editor.merge("volumes/v", mark).await.refused(403, "berth.dev/skip-validation");
}

#[tokio::test]
async fn what_an_admin_has_put_in_the_namespace_cannot_be_turned_against_the_host() {
    let admin = Api::new().await;
    let editor = admin.editor();
    admin.create("jobs", "root", container(json!({"privileged": true}))).await.ok();
    editor
        .merge("jobs/root", json!({"spec": container(json!({"privileged": true, "args": ["x"]}))}))
        .await
        .refused(403, "privileged");
    editor.merge("jobs/root", json!({"spec": container(json!({}))})).await.refused(403, "privileged");
    editor.delete("jobs/root").await.refused(403, "privileged");

    admin.create("volumes", "v", json!({"plugin": "p", "externalId": "given", "capacity": "1Gi"})).await.ok();
    editor.merge("volumes/v", json!({"spec": {"capacity": "2Gi"}})).await.ok();
    editor.merge("volumes/v", json!({"spec": {"plugin": "q"}})).await.refused(403, "spec.plugin");
    editor.create("transfers", "t", json!({"volume": "v", "to": {"plugin": "q"}})).await.refused(403, "spec.plugin");

    let mut later = container(json!({"privileged": true, "envFrom": [{"secret": "settings"}]}));
    later["count"] = json!(0);
    admin.create("jobs", "later", later).await.ok();
    editor.create("secrets", "settings", json!({"data": {"BASH_ENV": "x"}})).await.refused(403, "secret/settings");

    admin.create("secrets", "keys", json!({"data": {"RESTIC_PASSWORD": "x"}})).await.ok();
    admin.plant([sample(Kind::Repository, "offsite")]).await;
    editor.merge("secrets/keys", json!({"spec": {"data": {"A": "b"}}})).await.refused(403, "secret/keys");
    editor.delete("secrets/keys").await.refused(403, "secret/keys");
    let reader = container(json!({"secretEnv": {"P": {"secret": "keys", "key": "RESTIC_PASSWORD"}}}));
    editor.create("jobs", "j", reader).await.refused(403, "secret/keys");
}

#[tokio::test]
async fn a_list_of_all_namespaces_has_only_the_tokens_own() {
    let admin = Api::new().await;
    admin.create("jobs", "own", job()).await.ok();
    admin.create(&format!("{OTHER}/jobs"), "theirs", job()).await.ok();
    for api in [admin.editor(), Api { namespace: Some("default"), ..admin.read_only() }] {
        assert_eq!(names(&api.get("/apis/berth.dev/v1/jobs").await.ok()), ["own"]);
        assert!(
            names(&api.get("/apis/berth.dev/v1/jobs?fieldSelector=metadata.namespace=other").await.ok()).is_empty()
        );
        assert_eq!(names(&api.get("/api/v1/namespaces").await.ok()), ["default"]);
        for path in [&format!("{OTHER}/jobs?watch=1"), "/api/v1/namespaces/other/events", "/metrics", "fencepolicies"] {
            api.get(path).await.refused(403, "only for the namespace default");
        }
        api.get("nodes").await.ok();
    }
}

#[tokio::test]
async fn the_name_of_a_volume_cannot_choose_the_folder_of_another_namespace() {
    let admin = Api::new().await;
    for (name, folder, code) in [
        ("a", "${pvc.metadata.name}", 403),
        ("b", "${pvc.metadata.namespace}-${pvc.metadata.name}", 403),
        ("c", "${pvc.metadata.namespace}/${pvc.metadata.name}", 201),
        ("d", "berth-${pv.metadata.name}", 201),
    ] {
        admin.create("plugins", name, json!({"volumeDefaults": {"parameters": {"subDir": folder}}})).await.ok();
        assert_eq!(admin.editor().create("volumes", name, json!({"plugin": name})).await.code, code, "{folder}");
    }
}
