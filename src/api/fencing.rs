//! What a Node remembers of fences, switches and watchdogs, and what the leader and the agents say about them.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Name, SecretData, Span, Strings, Timer, Timestamp, Uid, Watchdog, is_default};

/// Set on a Node by `berth fence`, and never stored. It makes a fence that Berth has set into a person's.
pub const OWN_FENCE_ANNOTATION: &str = "berth.dev/own-fence";

/// Who has fenced a node, when, and which boot of its machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FenceNote {
    pub by: Fencer,
    pub at: Timestamp,
    /// The boot of the machine that was last heard.
    #[serde(default, skip_serializing_if = "is_default")]
    pub boot: Name,
    /// The FencePolicy, unless a person has set the fence.
    #[serde(default, skip_serializing_if = "is_default")]
    pub policy: Name,
    /// The node that ran the fence agent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub through: Name,
    /// Berth has turned the machine on again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub powered_on: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Fencer {
    Person,
    Power,
    Watchdog,
}

impl FenceNote {
    /// Completes "fenced ...".
    pub fn how(&self) -> String {
        let Self { policy, through, .. } = self;
        match self.by {
            Fencer::Person => "by a person".into(),
            Fencer::Power => format!("by fencepolicy/{policy}, as its switch read off from node {through}"),
            Fencer::Watchdog => format!("by fencepolicy/{policy}, as its watchdog's lease ran out"),
        }
    }
}

/// The intent to switch a node off. It is stored before the fence agent runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PowerOff {
    /// The node that runs the fence agent.
    pub through: Name,
    /// The attempt whose outcome is awaited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempt: Option<Uid>,
    /// While this is present, an `off` may still land, so the node is not let back in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub may_land: Option<Timer>,
    /// Why the last attempt has failed.
    #[serde(skip_serializing_if = "is_default")]
    pub error: String,
}

/// What the last check of a node's switch has found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct SwitchCheck {
    /// A digest of the settings that were checked.
    pub settings: Name,
    /// The switch read off while the node was heard, so its "off" proves nothing.
    #[serde(skip_serializing_if = "is_default")]
    pub reads_off: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub error: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SwitchAction {
    Off,
    On,
    Status,
    Monitor,
}

impl std::fmt::Display for SwitchAction {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Runs a fence agent once for each action, until a run does not exit with 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SwitchOrder {
    pub command: Vec<String>,
    pub options: Strings,
    pub secret: SecretData,
    pub actions: Vec<SwitchAction>,
    /// No run begins or goes on after this time on the agent's own clock, however late the order arrives.
    pub until_millis: u64,
}

/// How the last run of a [`SwitchOrder`] has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SwitchAnswer {
    pub action: SwitchAction,
    /// Absent if the fence agent did not start, or did not exit by itself.
    pub code: Option<i32>,
    /// The end of what it wrote, without secrets, or else why it has no code.
    pub output: String,
}

/// What the leader asks of a node's watchdog.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct WatchdogOrder {
    /// With these the agent checks the device, whether or not it is to arm it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settings: Option<Watchdog>,
    /// The node holds an exclusive volume that could move.
    #[serde(skip_serializing_if = "is_default")]
    pub wanted: bool,
}

/// What an agent has found of its watchdog device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct WatchdogCheck {
    pub device: String,
    #[serde(skip_serializing_if = "is_default")]
    pub error: String,
}

/// A node's word that it stops writing when its lease runs out. It holds, through restarts of the agent and of the
/// machine, until a leader has stored that it no longer relies on it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Promise {
    pub lease: Span,
    /// How long the device waits after it was last fed.
    pub timeout: Span,
}

impl Promise {
    /// How long after its last message the node has certainly stopped writing.
    ///
    /// The agent last decides to feed the device at the end of the lease. It may be paused for almost a timeout before
    /// that feed, and again before it dies, when the kernel feeds the device once more. The third timeout is the one
    /// that resets the machine. The rest allows for clocks that differ by 5%, and for the reset itself.
    pub fn certain_after(self) -> Duration {
        let on_its_clock = self.lease.0.saturating_add(self.timeout.0.saturating_mul(3));
        on_its_clock.saturating_add(on_its_clock / 20).saturating_add(Duration::from_secs(1))
    }
}

/// Asks for a lease, or for release from the promise. The leader sends it back once it has stored `promise`, and has
/// made sure that it still leads.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Renewal {
    /// The agent's clock before it sent this. The lease is counted from here, so no delay can lengthen it.
    pub asked_millis: u64,
    /// Counts the agent's promises, so that a late answer is not taken for one about the next.
    pub round: u64,
    pub promise: Option<Promise>,
}

/// A reading of an agent's clock, as the link carries it. It is rounded down, which errs on the safe side.
pub fn whole_millis(time: Duration) -> u64 {
    u64::try_from(time.as_millis()).unwrap_or(u64::MAX)
}
