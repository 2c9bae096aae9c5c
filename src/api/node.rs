//! Node: a machine with an agent.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Conditions, Driver, Features, FenceNote, Fencer, Labels, Name, Node, PowerOff, Promise, Reason, Resources,
    StorageNode, SwitchCheck, Timestamp, WatchdogCheck, WatchdogOrder, is_default, lenient,
};

/// A machine. It appears when its agent joins.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct NodeSpec {
    /// Place nothing new here. Running allocations stay, and System jobs are still placed.
    pub unschedulable: bool,
    /// Move everything away, plugins last.
    pub drain: bool,
    /// Declares that the machine is off. Its volumes may then be detached without its agent's confirmation, and another
    /// machine may take its name.
    pub fenced: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct NodeStatus {
    pub observed_generation: u64,
    /// A hash of the key in the agent's data folder. The node's name belongs to that folder until the node is fenced.
    #[serde(skip_serializing_if = "is_default")]
    pub identity: Name,
    /// Hashes that identify the cloned agents that were found. Each is refused until its machine restarts.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub refused_copies: Vec<Name>,
    #[serde(flatten)]
    pub machine: Machine,
    /// Whether the node's agent is being heard, fenced or not.
    pub heartbeating: bool,
    /// The agent dials, but no link lasts, so nothing is known of what runs on the node.
    #[serde(skip_serializing_if = "is_default")]
    pub mute: bool,
    /// Since when the node has been silent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub silent_since: Option<Timestamp>,
    /// Differs after every restart of the machine.
    #[serde(skip_serializing_if = "is_default")]
    pub boot: Name,
    /// Who has fenced the node, when, and which boot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fence: Option<Box<FenceNote>>,
    /// Present while Berth tries to switch the machine off.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub power_off: Option<Box<PowerOff>>,
    /// What the last check of the machine's power switch has found.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub switch: Option<Box<SwitchCheck>>,
    /// What the leader asks of the machine's watchdog.
    #[serde(skip_serializing_if = "is_default")]
    pub watchdog: WatchdogOrder,
    /// Present while the node has confirmed that its watchdog is armed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub armed: Option<Promise>,
    /// The node plugins that have answered here.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub plugins: Vec<NodePlugin>,
    pub conditions: Conditions,
}

/// What an agent says of its machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Machine {
    pub address: Name,
    pub capacity: Resources,
    #[serde(deserialize_with = "lenient::known_items")]
    pub drivers: Vec<Driver>,
    /// What tasks cannot have here, such as memory limits without cgroups.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub limitations: Vec<String>,
    /// Why the agent cannot do its work, such as a full disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
    /// The agent has begun to stop its tasks because the machine is going down. That is no proof that they have stopped.
    #[serde(skip_serializing_if = "is_default")]
    pub shutting_down: bool,
    /// What the agent has found of the watchdog device that a FencePolicy names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub watchdog_check: Option<Box<WatchdogCheck>>,
    /// From the agent's `--label` flags. They are copied to `metadata.labels`.
    #[serde(skip_serializing_if = "is_default")]
    pub agent_labels: Labels,
    pub agent_version: Name,
    /// A hash of where the agent's data folder is. It differs for a copy of the folder, and on another machine.
    #[serde(skip_serializing_if = "is_default")]
    pub place: Name,
    /// What the agent can do that one of release 1 cannot.
    #[serde(skip_serializing_if = "is_default")]
    pub features: Features,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodePlugin {
    pub name: Name,
    pub healthy: bool,
    #[serde(flatten)]
    pub storage: StorageNode,
}

/// What a leader last stored of whether a node is heard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// No leader has planned the record yet.
    Unjudged,
    NeverJoined,
    Heard,
    /// The node is heard, but its agent cannot do its work. Its tasks may still run.
    Failing,
    /// The node has been silent for the node timeout. Its tasks may still run.
    Lost,
    /// The node is silent along with most others, so nothing is moved.
    InMassSilence,
    /// The node is fenced, and has not been found silent.
    FencedButHeard,
    /// The node is fenced, and has been found silent. Release 1 stores this for every fenced node.
    Fenced,
}

impl Standing {
    const JUDGED: [Self; 7] = [
        Self::NeverJoined,
        Self::Heard,
        Self::Failing,
        Self::Lost,
        Self::InMassSilence,
        Self::FencedButHeard,
        Self::Fenced,
    ];

    /// A standing is stored as the reason of the Node's `Ready` condition, where leaders of every release look for it.
    pub fn stored_as(self) -> Reason {
        match self {
            Self::Unjudged => Reason::WaitingForAgent,
            Self::NeverJoined => Reason::NeverJoined,
            Self::Heard => Reason::AsWanted,
            Self::Failing => Reason::AgentFailing,
            Self::Lost => Reason::NodeLost,
            Self::InMassSilence => Reason::MassSilence,
            Self::FencedButHeard => Reason::FencedButHeard,
            Self::Fenced => Reason::Fenced,
        }
    }
}

impl Node {
    pub fn standing(&self) -> Standing {
        let stored = self.status.conditions.reason();
        Standing::JUDGED.into_iter().find(|standing| stored == Some(standing.stored_as())).unwrap_or(Standing::Unjudged)
    }

    pub fn plugin(&self, name: &str) -> Option<&NodePlugin> {
        self.status.plugins.iter().find(|plugin| plugin.name == name)
    }

    /// Deleting a Node drains it first.
    pub fn is_draining(&self) -> bool {
        self.spec.drain || self.is_deleting()
    }

    /// Whether Berth has set the fence, and so will lift it.
    pub fn is_fenced_by_policy(&self) -> bool {
        self.spec.fenced && self.status.fence.as_ref().is_some_and(|fence| fence.by != Fencer::Person)
    }

    pub fn is_fenced_by_person(&self) -> bool {
        self.spec.fenced && !self.is_fenced_by_policy()
    }

    pub fn is_lost(&self) -> bool {
        self.standing() == Standing::Lost
    }

    /// Whether the node is heard and not fenced, whether or not its agent can do its work.
    pub fn is_heard(&self) -> bool {
        matches!(self.standing(), Standing::Heard | Standing::Failing)
    }

    /// Whether a System job that selects the node should have an allocation on it.
    pub fn expects_system_jobs(&self) -> bool {
        !self.is_draining() && !self.spec.fenced && !self.status.identity.is_empty()
    }
}
