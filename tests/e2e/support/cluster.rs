//! A ready-made cluster, what can happen to its machines, and ways to read its records.

use std::fs;
use std::path::Path;

use rustix::process::Signal;
use serde_json::Value;

use super::remains;
use super::site::{Site, found, until};

/// The name of a ready-made cluster's controller.
pub const CONTROLLER: &str = "c";

impl Site {
    /// One controller on the embedded store, and an agent for each name. Returns once all are ready.
    pub fn cluster(nodes: &[&str]) -> Self {
        Self::cluster_with(nodes, &["--node-timeout", "60s"])
    }

    pub fn cluster_with(nodes: &[&str], controller_flags: &[&str]) -> Self {
        let mut site = Self::new();
        site.controller(CONTROLLER, controller_flags);
        let token = site.path(&format!("{CONTROLLER}/join-token"));
        until("the join token is written", || Path::new(&token).exists());
        nodes.iter().for_each(|node| site.spawn_agent(node, CONTROLLER, &token));
        nodes.iter().for_each(|node| site.ready(&format!("node/{node}")));
        site
    }

    /// A controller, whose agents will find no container engine, and so serve no names on its bridge.
    pub fn without_docker() -> Self {
        let mut site = Self::cluster(&[]);
        site.variables.push(("DOCKER_HOST", format!("unix://{}", site.path("no-engine.sock"))));
        site
    }

    /// Writes the manifest to `manifest.yaml`. Documents that name no `apiVersion` are given Berth's.
    pub fn write_manifest(&self, yaml: &str) -> &'static str {
        let margin =
            yaml.lines().find(|line| !line.trim().is_empty()).map_or(0, |line| line.len() - line.trim_start().len());
        let lines: Vec<_> = yaml.lines().map(|line| line.get(margin..).unwrap_or_default()).collect();
        let version = |document: &str| if document.contains("apiVersion:") { "" } else { "apiVersion: berth.dev/v1\n" };
        let text = lines.join("\n");
        let documents: Vec<_> = text.split("\n---\n").map(|document| [version(document), document].concat()).collect();
        fs::write(self.path("manifest.yaml"), documents.join("\n---\n")).unwrap();
        "manifest.yaml"
    }

    #[track_caller]
    pub fn apply_yaml(&self, yaml: &str) {
        self.berth(&["apply", "-f", self.write_manifest(yaml)]);
    }

    /// Runs `berth` with the words of the line.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.berth(&line.split_whitespace().collect::<Vec<_>>())
    }

    /// Kills a daemon and starts it again. An agent's tasks live on.
    pub fn restart(&mut self, name: &str) {
        self.end(name, Signal::KILL);
        self.start_again(name);
    }

    /// Ends the agent with its tasks and mounts, as a loss of power does. [`Site::start_again`] boots it.
    pub fn power_off(&mut self, node: &str) {
        if self.is_running(node) {
            self.end(node, Signal::KILL);
        }
        remains::end_all(Path::new(&self.path(node)));
        self.cloud.reboot(node);
        forget_boot(Path::new(&self.path(&format!("{node}/journal"))));
    }

    pub fn reboot(&mut self, node: &str) {
        self.power_off(node);
        self.start_again(node);
    }

    #[track_caller]
    pub fn list(&self, kind: &str) -> Vec<Value> {
        let list: Value = serde_json::from_str(&self.berth(&["get", kind, "-o", "json"])).unwrap();
        list["items"].as_array().unwrap().clone()
    }

    /// Ordered by index.
    #[track_caller]
    pub fn allocations(&self, job: &str) -> Vec<Value> {
        let mut all = self.list("allocations");
        all.retain(|allocation| allocation["spec"]["job"] == job);
        all.sort_by_key(|allocation| allocation["spec"]["index"].as_u64());
        all
    }

    /// Gives the record, such as `job/db`, once `holds` is true of it.
    #[track_caller]
    pub fn once(&self, record: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        found(&format!("{record} {what}"), || Some(self.get(record)).filter(|now| !now.is_null() && holds(now)))
    }

    /// Waits for a condition with this reason, and gives its message.
    #[track_caller]
    pub fn waits(&self, record: &str, reason: &str) -> String {
        found(&format!("{record} says {reason}"), || message_of(&self.get(record), reason))
    }

    /// Waits for a condition with this reason, whose message includes every one of the parts.
    #[track_caller]
    pub fn comes_to_say(&self, record: &str, reason: &str, parts: &[&str]) {
        let has_all = |message: String| parts.iter().all(|part| message.contains(part));
        until(&format!("{record} says {reason}: {parts:?}"), || {
            message_of(&self.get(record), reason).is_some_and(has_all)
        });
    }

    /// Waits until some allocation of the job has a condition with this reason, and gives its message.
    #[track_caller]
    pub fn copy_waits(&self, job: &str, reason: &str) -> String {
        let look = || self.allocations(job).iter().find_map(|allocation| message_of(allocation, reason));
        found(&format!("a copy of {job} says {reason}"), look)
    }

    #[track_caller]
    pub fn gone(&self, record: &str) {
        self.wait(record, "delete");
    }
}

fn message_of(record: &Value, reason: &str) -> Option<String> {
    let condition =
        record["status"]["conditions"].as_array()?.iter().find(|condition| condition["reason"] == reason)?;
    Some(text(&condition["message"]))
}

/// A JSON string's contents.
#[track_caller]
pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| unreachable!("{value} is not a string")).into()
}

/// The kernel's boot id cannot be changed, so the one that the agent remembers is.
fn forget_boot(journal: &Path) {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let rewrite = |line: &str| match line.split_at_checked(16) {
        Some((_checksum, rest)) if rest.contains(boot.trim()) => {
            let rest = rest.replace(boot.trim(), "earlier");
            let digest = ring::digest::digest(&ring::digest::SHA256, rest.as_bytes());
            let checksum = hex::encode(&digest.as_ref()[..8]);
            format!("{checksum}{rest}\n")
        }
        _ => format!("{line}\n"),
    };
    let old = fs::read_to_string(journal).unwrap();
    assert!(old.contains(boot.trim()), "the journal does not name this boot");
    fs::write(journal, old.lines().map(rewrite).collect::<String>()).unwrap();
}
