//! A job with one volume that leaves a trace of every start.

use serde_json::json;

use super::site::{Site, found};

impl Site {
    /// Applies the Volume `data` and the Job `writer`, on one node if it is given. It needs [`Site::run_plugin`].
    pub fn apply_writer(&self, node: Option<&str>) {
        let selector = node.map_or(json!({}), |node| json!({"name": node}));
        let script = "echo $BERTH_NODE $$ >> data/starts; echo writing; exec sleep 600";
        let task =
            json!({"name": "main", "command": ["sh", "-c", script], "mounts": [{"volume": "data", "path": "data"}]});
        self.apply("Volume", "data", json!({"plugin": "disks", "capacity": "1Mi"}));
        self.apply("Job", "writer", json!({"nodeSelector": selector, "tasks": [task]}));
    }

    /// The node of each start, and whether that process still runs. It waits for the first.
    pub fn writers(&self) -> Vec<(String, bool)> {
        let starts = found("a writer has started", || {
            let starts = std::fs::read_to_string(self.cloud.data(&self.cloud.disks().first()?.id).join("starts"));
            starts.ok().filter(|starts| starts.ends_with('\n'))
        });
        let runs = |pid| std::path::Path::new(&format!("/proc/{pid}/cwd")).exists();
        starts.lines().filter_map(|line| line.split_once(' ')).map(|(node, pid)| (node.into(), runs(pid))).collect()
    }

    /// Returns once a leader has got a new task running, which shows that an agent obeys it.
    #[track_caller]
    pub fn prove_led(&self, job: &str) {
        self.apply("Job", job, json!({"tasks": [{"name": "main", "command": ["sleep", "600"]}]}));
        self.ready(&format!("job/{job}"));
    }
}
