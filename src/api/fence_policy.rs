//! FencePolicy: how Berth proves that a lost node can no longer write, with nobody's help.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Conditions, DEFAULT_NAMESPACE, Key, Labels, Name, Span, Strings, is_default};

/// Fences lost nodes by a power switch, by their watchdogs, or by both.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct FencePolicySpec {
    /// Labels that a node must have. Without any, the policy is for every node.
    #[serde(skip_serializing_if = "is_default")]
    pub node_selector: Labels,
    /// Switch a lost node off, by a ClusterLabs fence agent that runs on another node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub power: Option<Power>,
    /// Have a node stop its tasks, or be reset, when it cannot reach the leader. It needs several controllers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub watchdog: Option<Watchdog>,
    /// Switch nothing off, and arm no watchdog, as `berth disarm` asks.
    #[serde(skip_serializing_if = "is_default")]
    pub disarmed: bool,
}

impl FencePolicySpec {
    pub fn selects(&self, labels: &Labels) -> bool {
        self.node_selector.iter().all(|(label, value)| labels.get(label) == Some(value))
    }

    /// Whether nodes may come to depend on the controllers for their tasks.
    pub fn arms_watchdogs(&self) -> bool {
        self.watchdog.is_some() && !self.disarmed
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Power {
    /// The fence agent, such as `[fence_ipmilan]`. It is looked for on the agent's PATH and in /usr/sbin.
    pub command: Vec<String>,
    /// The fence agent's options. `$(BERTH_NODE)` and `$(BERTH_LABEL_NAME)` are those of the node to switch.
    #[serde(default, skip_serializing_if = "is_default")]
    pub options: Strings,
    /// `namespace/name` of a Secret whose keys are further options, such as `password`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<Name>,
    /// How long switching a node off and reading its status may take together.
    #[serde(default = "Power::default_timeout")]
    pub timeout: Span,
    /// Turn the machine on again once its volumes have left.
    #[serde(default, skip_serializing_if = "is_default")]
    pub power_on: bool,
}

impl Power {
    fn default_timeout() -> Span {
        Span::seconds(30)
    }

    pub fn secret(&self) -> Option<Key> {
        self.secret.as_ref().map(|secret| Key::new(DEFAULT_NAMESPACE, "").resolve(secret))
    }
}

/// Checks one line of a fence agent's input. No message quotes the value, which may be a Secret's.
pub fn check_fence_option(name: &str, value: &str) -> Result<(), String> {
    let is_plain = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit() || "_-".contains(letter);
    if !name.starts_with(|letter: char| letter.is_ascii_lowercase()) || !name.chars().all(is_plain) {
        return Err(format!("{name:?} is not an option's name; use lower-case letters, digits, '_' and '-'"));
    }
    // `option` is the old name of `action`, which some agents still take.
    if ["action", "option"].contains(&name) {
        return Err(format!("{name} is chosen by Berth; leave it out"));
    }
    if value.contains(char::is_control) {
        return Err(format!("the value of {name} must be one line, without control characters"));
    }
    Ok(())
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Watchdog {
    /// The device on each node.
    pub device: String,
    /// How long a node may go without the leader. It begins to stop its tasks after three quarters of this.
    pub lease: Span,
}

impl Watchdog {
    /// A shorter lease can run out during an ordinary change of leader.
    pub const USUAL_LEASE: Span = Span::seconds(20);
}

impl Default for Watchdog {
    fn default() -> Self {
        Self { device: "/dev/watchdog".into(), lease: Self::USUAL_LEASE }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct FencePolicyStatus {
    pub observed_generation: u64,
    /// How many nodes the policy is used for.
    pub nodes: u32,
    /// How many of those have confirmed that their watchdog is armed.
    pub armed: u32,
    pub conditions: Conditions,
}
