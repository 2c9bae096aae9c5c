//! The jobs, volumes and plugins that most tests apply, and the traces that their tasks leave.

use std::fs;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::cloud::{Disk, Rpc};
use super::cluster::text;
use super::site::{Site, found, until};

/// `base` with the fields of `more`, as a merge patch does it.
pub fn with(mut base: Value, more: Value) -> Value {
    json_patch::merge(&mut base, &more);
    base
}

pub fn shell(script: &str) -> Value {
    json!({"name": "main", "command": ["sh", "-c", script]})
}

pub fn on(node: &str) -> Value {
    json!({"nodeSelector": {"name": node}})
}

pub fn mounting(volume: &str) -> Value {
    json!({"mounts": [{"volume": volume, "path": "data"}]})
}

pub fn send(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

pub fn is_alive(pid: u32) -> bool {
    Path::new(&format!("/proc/{pid}/cwd")).exists()
}

/// One start of a task that ran [`Site::traced`].
#[derive(Clone, Debug, PartialEq)]
pub struct Start {
    pub index: u32,
    pub node: String,
    pub allocation: String,
    pub pid: u32,
}

pub fn nodes_of(starts: &[Start]) -> Vec<&str> {
    let mut nodes: Vec<_> = starts.iter().map(|start| start.node.as_str()).collect();
    nodes.sort_unstable();
    nodes
}

impl Site {
    /// The test plugin runs on every node, with these flags.
    pub fn with_disks(nodes: &[&str], flags: &[&str]) -> Self {
        let site = Self::cluster(nodes);
        site.run_plugin(flags);
        site
    }

    /// A task that runs `before`, records its start, and runs `after`. `$SITE` is the site's folder.
    pub fn traced(&self, before: &str, after: &str) -> Value {
        let trace = "echo $BERTH_INDEX $BERTH_NODE $BERTH_ALLOC $$ >> $SITE/$BERTH_JOB.starts";
        with(shell(&format!("set -e\n{before}\n{trace}\n{after}")), json!({"env": {"SITE": self.path("")}}))
    }

    pub fn idler(&self, before: &str) -> Value {
        self.traced(before, "exec sleep 600")
    }

    /// A task that, told to stop, makes the file `stopping` and lives until the test makes `may-stop`.
    pub fn lingerer(&self) -> Value {
        let linger = "touch $SITE/stopping; until [ -e $SITE/may-stop ]; do sleep 0.05; done; exit";
        let task = self.traced(&format!("trap '{linger}' TERM"), "sleep 600 & wait");
        with(task, json!({"stopTimeout": "5m"}))
    }

    pub fn touch(&self, file: &str) {
        fs::write(self.path(file), "").unwrap();
    }

    #[track_caller]
    pub fn await_file(&self, file: &str) {
        until(&format!("{file} exists"), || Path::new(&self.path(file)).exists());
    }

    #[track_caller]
    pub fn job(&self, name: &str, task: Value, more: Value) {
        self.apply("Job", name, with(json!({"tasks": [task], "update": {"minReady": "0s"}}), more));
    }

    /// A job that appends its node's name to the file `nodes` on the volume, at each start.
    #[track_caller]
    pub fn user(&self, job: &str, volume: &str, more: Value) {
        self.job(job, with(self.idler("echo $BERTH_NODE >> data/nodes"), mounting(volume)), more);
    }

    #[track_caller]
    pub fn volume(&self, name: &str, more: Value) {
        self.apply("Volume", name, with(json!({"plugin": "disks", "capacity": "1Mi"}), more));
    }

    /// Applies the Plugin `disks`.
    #[track_caller]
    pub fn tune(&self, spec: Value) {
        self.apply("Plugin", "disks", spec);
    }

    /// Runs the test plugin as a `Controller`, a `Node` or a `Monolith`, and does not wait for it.
    #[track_caller]
    pub fn plugin_job(&self, name: &str, role: &str, flags: &[&str], more: Value) {
        let command = self.cloud.plugin_command(&[&["--role", &role.to_lowercase()], flags].concat());
        let task = json!({"name": "plugin", "command": command, "csiPlugin": {"name": "disks", "type": role}});
        self.job(name, task, with(json!({"type": if role == "Controller" { "Service" } else { "System" }}), more));
    }

    /// Waits until the Plugin reads like `controllers 1/2, nodes 3/3`.
    #[track_caller]
    pub fn plugin_reads(&self, controllers: &str, nodes: &str) -> Value {
        self.once("plugin/disks", &format!("reads controllers {controllers}, nodes {nodes}"), |plugin| {
            let [healthy, expected] = ["Healthy", "Expected"];
            let status = &plugin["status"];
            let count = |of| format!("{}/{}", status[format!("{of}{healthy}")], status[format!("{of}{expected}")]);
            count("controllers") == controllers && count("nodes") == nodes
        })
    }

    /// The process of the test plugin on that node, which must have only one.
    #[track_caller]
    pub fn plugin_pid(&self, node: &str) -> u32 {
        let look = || self.cloud.instances().into_iter().find(|instance| instance.node == node);
        found(&format!("the plugin runs on {node}"), look).pid
    }

    /// Every start so far, the earliest first.
    pub fn starts(&self, job: &str) -> Vec<Start> {
        let lines = fs::read_to_string(self.path(&format!("{job}.starts"))).unwrap_or_default();
        let parse = |line: &str| {
            let [index, node, allocation, pid] = *line.split(' ').collect::<Vec<_>>() else { return None };
            let node = node.into();
            let allocation = allocation.into();
            Some(Start { index: index.parse().ok()?, node, allocation, pid: pid.parse().ok()? })
        };
        lines.lines().filter_map(parse).collect()
    }

    /// Ordered by index.
    pub fn alive(&self, job: &str) -> Vec<Start> {
        let mut starts = self.starts(job);
        starts.retain(|start| is_alive(start.pid));
        starts.sort_by_key(|start| start.index);
        starts
    }

    /// Waits until the job is ready, with exactly this many processes.
    #[track_caller]
    pub fn running(&self, job: &str, count: usize) -> Vec<Start> {
        self.ready(&format!("job/{job}"));
        found(&format!("{job} runs {count}"), || Some(self.alive(job)).filter(|alive| alive.len() == count))
    }

    /// Waits for the job's start with this number, counted from 1.
    #[track_caller]
    pub fn start_number(&self, job: &str, number: usize) -> Start {
        found(&format!("{job} has started {number} times"), || self.starts(job).into_iter().nth(number - 1))
    }

    /// Waits until the Volume has a disk, and gives its id.
    #[track_caller]
    pub fn disk_id(&self, volume: &str) -> String {
        let has_disk = |volume: &Value| volume["status"]["externalId"].is_string();
        text(&self.once(&format!("volume/{volume}"), "has a disk", has_disk)["status"]["externalId"])
    }

    #[track_caller]
    pub fn disk(&self, volume: &str) -> Disk {
        self.cloud.disk(&self.disk_id(volume)).unwrap()
    }

    /// A file on a volume of the test plugin.
    #[track_caller]
    pub fn read(&self, volume: &str, file: &str) -> String {
        fs::read_to_string(self.cloud.data(&self.disk_id(volume)).join(file)).unwrap()
    }

    #[track_caller]
    pub fn await_calls(&self, rpc: Rpc, count: usize) {
        until(&format!("{rpc:?} was called {count} times"), || self.cloud.calls_of(rpc).len() >= count);
    }

    /// Waits until the record's events include these words.
    #[track_caller]
    pub fn await_event(&self, record: &str, words: &str) {
        let has_event = || self.berth(&["events", "--for", record]).contains(words);
        until(&format!("{record} has an event with {words:?}"), has_event);
    }

    /// Runs a job from start to end. What has not happened after that is not about to.
    #[track_caller]
    pub fn let_things_happen(&self) {
        let name = format!("passing-{}", fastrand::u32(..));
        self.prove_led(&name);
        self.berth(&["delete", "job", &name]);
    }
}

/// Fails unless the text includes every one of the parts.
#[track_caller]
pub fn assert_says(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
}
