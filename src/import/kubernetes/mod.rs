//! Kubernetes' workloads, claims, StorageClasses and Secrets. A ConfigMap's text goes into the tasks that use it.

mod pod;

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::field::{Field, Source, Weight};
use super::records::Records;
use super::units::{self, push};
use crate::api::Kind;
use crate::manifest::Foreign;

/// The ConfigMaps and Secrets of all the files, by kind, namespace and name.
pub struct Known<'a>(BTreeMap<(&'a str, Option<&'a str>, &'a str), Field<'a>>);

impl<'a> Known<'a> {
    pub fn among(sources: &'a [Source]) -> Self {
        let documents =
            sources.iter().flat_map(Source::documents).filter(|(kind, _)| *kind == Some(Foreign::Kubernetes));
        let keyed = |(_, document): (_, Field<'a>)| {
            let kind = document.get("kind").short().filter(|kind| ["ConfigMap", "Secret"].contains(kind))?;
            Some(((kind, document.get("metadata.namespace").short(), document.get("metadata.name").short()?), document))
        };
        Self(documents.filter_map(keyed).collect())
    }
}

pub fn convert<'a>(document: Field<'a>, known: &Known<'a>, records: &mut Records) {
    document.pass_over(&["apiVersion", "status"]);
    let metadata = metadata(document.get("metadata"));
    let spec = document.get("spec");
    match document.get("kind").text().unwrap_or_default() {
        kind @ ("Deployment"
        | "ReplicaSet"
        | "ReplicationController"
        | "StatefulSet"
        | "DaemonSet"
        | "Job"
        | "CronJob"
        | "Pod") => {
            let made = workload(kind, spec, metadata["namespace"].as_str(), known, records);
            records.add(document, Kind::Job, metadata, made);
        }
        "PersistentVolumeClaim" => {
            let made = claim(spec, records);
            records.add(document, Kind::Volume, metadata, made);
        }
        "StorageClass" => records.add(document, Kind::Plugin, metadata, storage_class(document)),
        "Secret" => records.add(document, Kind::Secret, metadata, secret(document)),
        "Service" => service(document),
        "Namespace" => document.settle(),
        // The tasks that use it read its data. Whatever none uses is left unread, and so gets a note.
        "ConfigMap" => {}
        other => document.lose(format!("the kind {other} has no equal in Berth")),
    }
}

fn metadata(metadata: Field) -> Value {
    metadata.pass_over(&["uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink"]);
    let mut annotations = metadata.get("annotations").strings();
    annotations.remove(crate::api::LAST_APPLIED);
    let [name, namespace] = ["name", "namespace"].map(|key| metadata.get(key).text());
    json!({"name": name, "namespace": namespace, "labels": metadata.get("labels").strings(), "annotations": annotations})
}

fn workload<'a>(kind: &str, spec: Field<'a>, namespace: Option<&str>, known: &Known<'a>, records: &Records) -> Value {
    let mut made = json!({});
    let mut spec = spec;
    if kind == "CronJob" {
        made["schedule"] = json!({"cron": spec.get("schedule").text(), "timeZone": spec.get("timeZone").text()});
        spec.get("concurrencyPolicy").expect(&["Forbid"]);
        if spec.get("suspend").flag() {
            spec.get("suspend").lose(super::units::ALWAYS_SCHEDULED);
        }
        for key in ["successfulJobsHistoryLimit", "failedJobsHistoryLimit"] {
            spec.get(key).replace("the last three runs are kept");
        }
        spec.pass_over(&["jobTemplate.metadata"]);
        spec = spec.get("jobTemplate.spec");
    }
    if kind != "Pod" {
        spec.pass_over(&[
            "selector",
            "template.metadata.labels",
            "template.metadata.name",
            "template.metadata.creationTimestamp",
        ]);
        spec.get("serviceName").replace("each allocation is found as JOB-INDEX.JOB.NAMESPACE.berth");
        for key in
            ["strategy", "updateStrategy", "podManagementPolicy", "revisionHistoryLimit", "progressDeadlineSeconds"]
        {
            spec.get(key).replace("allocations start together, and are replaced at the pace of `update`");
        }
        made["count"] = json!(spec.get("replicas").or(spec.get("completions")).number());
        made["update"]["minReady"] = json!(seconds(spec.get("minReadySeconds")));
    }
    match kind {
        "DaemonSet" => made["type"] = json!("System"),
        "Job" | "CronJob" => {
            let batch = json!({"type": "Batch", "retries": spec.get("backoffLimit").number(), "deadline": seconds(spec.get("activeDeadlineSeconds"))});
            json_patch::merge(&mut made, &batch);
        }
        _ => {}
    }
    for template in spec.all("volumeClaimTemplates") {
        template.pass_over(&["apiVersion", "kind", "status", "metadata.labels", "metadata.creationTimestamp"]);
        let name = template.get("metadata.name").text().map(units::name);
        push(&mut made["volumeTemplates"], json!({"name": name, "spec": claim(template.get("spec"), records)}));
    }
    let pod = if kind == "Pod" { spec } else { spec.get("template.spec") };
    pod::Pod { spec: pod, namespace, known, records, job: &mut made }.convert();
    made
}

fn seconds(field: Field) -> Option<String> {
    field.number().map(|seconds| format!("{seconds}s"))
}

fn claim(spec: Field, records: &Records) -> Value {
    let modes = spec.get("accessModes").texts();
    let access_mode = match () {
        () if modes.contains(&"ReadWriteMany") => Some("MultiNodeMultiWriter"),
        () if modes == ["ReadOnlyMany"] => Some("MultiNodeReader"),
        () => None,
    };
    spec.get("volumeName")
        .lose("the claim's disk is not known; set `externalId` to the volumeHandle of its PersistentVolume");
    let class = spec.get("storageClassName").text().filter(|class| !class.is_empty());
    json!({
        "plugin": units::name(class.unwrap_or_else(|| records.plugin(spec))),
        "capacity": spec.get("resources.requests.storage").text(),
        "accessMode": access_mode,
        "mode": spec.get("volumeMode").text(),
        "createOn": "FirstUse",
    })
}

fn storage_class(class: Field) -> Value {
    const OF_SIDECARS: &str = "csi.storage.k8s.io/";
    class.pass_over(&["allowVolumeExpansion"]);
    class.get("provisioner").replace("run its driver as a job whose `csiPlugin` has this Plugin's name");
    class.get("volumeBindingMode").replace("each Volume has its own `createOn`");
    class.get("reclaimPolicy").replace("each Volume has its own `reclaim`, which is Retain unless you change it");
    let parameters = class.get("parameters");
    let secret = |of: &str| {
        let [name, namespace] =
            ["name", "namespace"].map(|part| parameters.child(&format!("{OF_SIDECARS}{of}-secret-{part}")).text());
        Some(format!("{}/{}", namespace?, name?))
    };
    let own = parameters.keys().into_iter().filter(|key| !key.starts_with(OF_SIDECARS));
    let own: BTreeMap<_, _> = own.map(|key| (key, parameters.child(key).text())).collect();
    let fs_type = parameters.child(&format!("{OF_SIDECARS}fstype")).text();
    json!({"volumeDefaults": {"parameters": own, "fsType": fs_type, "secret": secret("provisioner"), "nodeSecret": secret("node-stage")}})
}

fn secret(secret: Field) -> Value {
    secret.pass_over(&["type"]);
    let decode =
        |text: &str| String::from_utf8(BASE64_STANDARD.decode(text.split_whitespace().collect::<String>()).ok()?).ok();
    let encoded =
        secret.get("data").entries().into_iter().map(|entry| (entry.key, entry.parsed("text in base64", decode)));
    let plain = secret.get("stringData").strings().into_iter().map(|(key, value)| (key, Some(value.into())));
    json!({"data": encoded.chain(plain).collect::<BTreeMap<_, _>>()})
}

fn service(service: Field) {
    let spec = service.get("spec");
    let is_renumbered = |port: &Field| {
        port.get("targetPort")
            .short()
            .is_some_and(|target| target.parse::<u16>().is_ok() && port.get("port").short() != Some(target))
    };
    let is_plain =
        matches!(spec.get("type").short(), None | Some("ClusterIP")) && !spec.all("ports").iter().any(is_renumbered);
    service.settle();
    service.note(
        if is_plain { Weight::Differs } else { Weight::Lost },
        "the Service is left out: a job is found under its own name, on the ports of its tasks",
    );
}
