//! What tasks and nodes use, and the last logs of tasks that are gone. Nodes are asked for these, and nothing stores them.

use serde::{Deserialize, Serialize};

use super::{Name, Timestamp};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Consumption {
    /// Since the task or the machine started.
    pub cpu_seconds: f64,
    /// The rate while it was being measured, in thousandths of a core.
    pub cpu_millis: u64,
    pub memory_bytes: u64,
    /// For a task, what it has written outside its volumes. For a node, what is used of the file system that has the
    /// agent's data folder. Absent if it could not be measured in time.
    pub disk_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct MachineConsumption {
    #[serde(flatten)]
    pub used: Consumption,
    pub cores: u64,
    pub memory_size_bytes: u64,
    pub disk_size_bytes: Option<u64>,
}

/// An agent's answer.
#[derive(Debug, Serialize, Deserialize)]
pub struct Measurement {
    pub machine: MachineConsumption,
    /// In the order asked. A task that does not run has none.
    pub tasks: Vec<Option<Consumption>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskConsumption {
    pub namespace: Name,
    pub job: Name,
    pub allocation: Name,
    pub task: Name,
    pub node: Name,
    #[serde(flatten)]
    pub used: Consumption,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeConsumption {
    pub node: Name,
    #[serde(flatten)]
    pub machine: MachineConsumption,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ClusterConsumption {
    pub nodes: Vec<NodeConsumption>,
    pub tasks: Vec<TaskConsumption>,
    /// Why each node that is left out was not measured.
    pub missing: Vec<String>,
}

/// The end of the log of a task whose allocation has been removed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LastLog {
    pub namespace: Name,
    pub job: Name,
    pub allocation: Name,
    pub index: u32,
    pub task: Name,
    pub removed: Timestamp,
    pub text: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct LastLogs {
    /// The oldest first.
    pub logs: Vec<LastLog>,
    /// Why each node that is left out did not answer.
    pub missing: Vec<String>,
}
