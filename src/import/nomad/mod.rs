//! Nomad's jobs and CSI volumes. Each group of a job becomes a Job.

mod json;
mod task;

use serde_json::{Value, json};

pub use self::json::as_in_hcl;
use super::field::{Field, Weight};
use super::records::Records;
use super::units::{self, push};
use crate::api::{Kind, NODE_LABEL};

/// The blocks that a job, a group and a task may each have, and what Berth does in their place.
const OWN_RULES: [(&str, &str); 7] = [
    ("restart", "a task that fails is restarted for ever, after a growing delay"),
    ("reschedule", "an allocation that keeps failing is tried on other nodes"),
    ("migrate", "a drain goes at the pace of `update`"),
    ("spread", "a job's allocations are kept apart by node, or by its `spread`"),
    ("ephemeral_disk", "a task's own folder has no limit, and goes with its allocation"),
    ("logs", "the last 16 MiB of a task's log are kept"),
    ("priority", "nothing is preempted"),
];

pub fn jobs(file: Field, records: &mut Records) {
    for declarations in ["variable", "variables", "locals"] {
        file.all(declarations)
            .into_iter()
            .for_each(|block| block.replace("its default is written out where it is used"));
    }
    for job in file.all("job") {
        for place in ["datacenters", "region", "node_pool"] {
            job.get(place).replace("the job runs on any node that its `nodeSelector` admits");
        }
        let name = job.get("name").text().or(job.label()).unwrap_or_default();
        job.pass_over(&["id"]);
        // A task outside any group is a group by itself.
        let groups: Vec<_> = job.all("group").into_iter().chain(job.all("task")).collect();
        for group in &groups {
            let name =
                if groups.len() == 1 { name.into() } else { format!("{name}-{}", group.label().unwrap_or_default()) };
            convert_group(job, *group, &name, records);
        }
    }
}

fn convert_group(job: Field, group: Field, name: &str, records: &mut Records) {
    let tasks = if group.key == "task" { vec![group] } else { group.all("task") };
    let r#type = match job.get("type").text() {
        Some("batch") => Some("Batch"),
        Some("system") => Some("System"),
        Some("sysbatch") => {
            job.get("type").lose("a Batch job runs `count` times, and not once on each node");
            Some("Batch")
        }
        _ => None,
    };
    let inherited = |path| group.get(path).or(job.get(path)).short();
    let periodic = job.get("periodic");
    periodic.get("prohibit_overlap").replace("runs never overlap");
    if periodic.get("enabled").text() == Some("false") {
        periodic.get("enabled").lose(super::units::ALWAYS_SCHEDULED);
    }
    let times: Vec<_> = periodic.all("cron").into_iter().chain(periodic.all("crons")).collect();
    times.iter().skip(1).for_each(|further| further.lose("a job has only one schedule"));
    let mut spec = json!({
        "type": r#type,
        "count": group.get("count").number(),
        "schedule": {"cron": times.first().and_then(|time| time.text()), "timeZone": periodic.get("time_zone").text()},
        "update": {
            "maxUnavailable": inherited("update.max_parallel").and_then(|count| count.parse::<u32>().ok()),
            "minReady": inherited("update.min_healthy_time"),
        },
    });
    for level in [job, group].iter().chain(&tasks) {
        OWN_RULES.iter().for_each(|(key, how)| level.all(key).into_iter().for_each(|block| block.replace(how)));
        level.get("update.canary").expect(&["0"]);
        level.get("update.auto_revert").expect(&["false"]);
        for key in ["health_check", "healthy_deadline", "progress_deadline", "stagger"] {
            level
                .get("update")
                .get(key)
                .replace("a rollout waits for each new allocation to be ready, however long that takes");
        }
        level.all("constraint").into_iter().for_each(|block| constraint(block, &mut spec));
    }
    let namespace = job.get("namespace").text();
    let mut setting = task::Setting { job, group, name, namespace, spec: &mut spec, records, placed_ports: Vec::new() };
    let made: Vec<_> = tasks.iter().filter_map(|task| setting.task(*task, &tasks)).collect();
    spec["tasks"] = json!(made);
    records.add(group, Kind::Job, json!({"name": name, "namespace": namespace}), spec);
}

fn constraint(block: Field, spec: &mut Value) {
    let (operator, value) = (block.get("operator").text().unwrap_or("="), block.get("value").text());
    let attribute = block.get("attribute").text().unwrap_or_default().trim_start_matches("${").trim_end_matches('}');
    let is_equal = ["=", "==", "is"].contains(&operator) && value.is_some();
    let label = match attribute {
        _ if operator == "distinct_hosts" || block.get("distinct_hosts").flag() => {
            return spec["spread"]["required"] = json!(value != Some("false"));
        }
        "attr.kernel.name" if is_equal && value == Some("linux") => return,
        "node.unique.name" | "attr.unique.hostname" => Some(NODE_LABEL),
        "node.class" | "node.datacenter" => attribute.strip_prefix("node."),
        _ => attribute.strip_prefix("meta."),
    };
    let Some(label) = label.filter(|_| is_equal) else {
        return block.lose("a `nodeSelector` can only require that a node's label has a value");
    };
    if label != NODE_LABEL {
        block.note(Weight::Differs, format!("the nodes need the label {label}; see `berth label`"));
    }
    spec["nodeSelector"][label] = json!(value);
}

/// Volume files are in the first version of HCL, where a block may have quoted keys. Now only a value may.
pub fn with_maps_as_values(text: &str) -> String {
    ["segments", "parameters", "context", "secrets"]
        .iter()
        .fold(text.to_owned(), |text, map| text.replace(&format!("{map} {{"), &format!("{map} = {{")))
}

pub fn volume(file: Field, records: &mut Records) {
    file.get("type").expect(&["csi"]);
    let name = file.get("id").or(file.get("name")).text().unwrap_or_default();
    let namespace = file.get("namespace").text();
    file.get("capacity_max").replace("the driver is asked for `capacity_min`");
    // Older files have these at the top.
    let capability = file.get("capability").or(file);
    file.all("capability")
        .into_iter()
        .skip(1)
        .for_each(|further| further.lose("a Volume has one access mode, which is taken from the first capability"));
    let access_mode = capability.get("access_mode").parsed("an access mode", |mode| match mode {
        "single-node-writer" => Some("SingleNodeWriter"),
        "single-node-reader-only" => Some("SingleNodeReader"),
        "multi-node-reader-only" => Some("MultiNodeReader"),
        "multi-node-single-writer" => Some("MultiNodeSingleWriter"),
        "multi-node-multi-writer" => Some("MultiNodeMultiWriter"),
        _ => None,
    });
    let secrets = file.get("secrets");
    let secret = (!secrets.entries().is_empty()).then(|| units::name(&format!("{name}-keys")));
    if secret.is_some() {
        records.add(
            secrets,
            Kind::Secret,
            json!({"name": secret, "namespace": namespace}),
            json!({"data": secrets.strings()}),
        );
    }
    let mut spec = json!({
        "plugin": file.get("plugin_id").text().map(units::name),
        "externalId": file.get("external_id").text(),
        "capacity": units::size(file.get("capacity_min"), 1000.0),
        "accessMode": access_mode,
        "mode": (capability.get("attachment_mode").text() == Some("block-device")).then_some("Block"),
        "fsType": file.get("mount_options.fs_type").text(),
        "mountFlags": file.get("mount_options.mount_flags").texts(),
        "secret": secret,
        "parameters": file.get("parameters").strings(),
        "context": file.get("context").strings(),
    });
    file.get("topology_request.required")
        .all("topology")
        .into_iter()
        .for_each(|place| push(&mut spec["topology"], json!(place.get("segments").strings())));
    if spec["externalId"].is_null() {
        file.note(
            Weight::Differs,
            "this makes a new disk; to keep the one that Nomad has made, set `externalId` to its External ID",
        );
    }
    records.add(file, Kind::Volume, json!({"name": name, "namespace": namespace}), spec);
}
