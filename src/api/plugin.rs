//! Plugin: a CSI driver, with its settings and the combined status of the jobs that run it.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Conditions, Name, Plugin, Span, StorageNodeId, Strings, is_default, lenient, shown_by_name};
use crate::api::Size;

/// A CSI driver. It appears when a Job names it; apply one only to tune it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct PluginSpec {
    /// The deadlines of calls to the plugin.
    pub timeouts: Timeouts,
    /// How often each instance is probed. An instance's start and exit are noticed at once, whatever this is.
    pub probe_interval: Span,
    /// How many calls may be under way to the controller instances together, and to each node instance.
    pub max_concurrent_calls: u32,
    /// With `Wait`, a lost node keeps its volumes until it is fenced. Use `Detach` only if the storage refuses a node's
    /// writes once the disk is detached.
    pub on_node_loss: OnNodeLoss,
    /// Under `Detach`: how long the node must have been silent.
    pub detach_after: Span,
    /// For FUSE mounts, which die with the plugin. Tasks are stopped and volumes unmounted before an instance is
    /// replaced, and both are brought back when it restarts.
    pub restart_consumers: bool,
    /// How often attachments are compared with the storage's own list, where the driver offers one.
    pub drift_interval: Span,
    /// Set it to false for a driver that is deployed without its controller.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attach_required: Option<bool>,
    /// Copied into each new Volume's `status.defaults`, and used for the fields that its `spec` does not set.
    #[serde(skip_serializing_if = "is_default")]
    pub volume_defaults: VolumeDefaults,
    /// Used for the fields that a Snapshot's `spec` does not set.
    #[serde(skip_serializing_if = "is_default")]
    pub snapshot_defaults: SnapshotDefaults,
}

impl PluginSpec {
    /// The Secrets that its volumes and snapshots get unless they name their own.
    pub fn default_secrets(&self) -> impl Iterator<Item = &Name> {
        [&self.volume_defaults.secret, &self.volume_defaults.node_secret, &self.snapshot_defaults.secret]
            .into_iter()
            .flatten()
    }
}

impl Default for PluginSpec {
    fn default() -> Self {
        Self {
            timeouts: Timeouts::default(),
            probe_interval: Span::seconds(5),
            max_concurrent_calls: 32,
            on_node_loss: OnNodeLoss::Wait,
            detach_after: Span::seconds(30),
            restart_consumers: false,
            drift_interval: Span::seconds(60),
            attach_required: None,
            volume_defaults: VolumeDefaults::default(),
            snapshot_defaults: SnapshotDefaults::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Timeouts {
    /// Every call not named below.
    pub default: Span,
    /// CreateVolume and CreateSnapshot, in which some drivers copy a whole disk. Without it, `default` applies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub create: Option<Span>,
    /// ControllerPublishVolume.
    pub attach: Span,
    /// ControllerUnpublishVolume.
    pub detach: Span,
    /// Probe, and each of the calls that ask an instance for its identity and capabilities.
    pub probe: Span,
    /// How long an instance may fail to answer before it is restarted.
    pub start: Span,
}

impl Default for Timeouts {
    fn default() -> Self {
        let call = Span::seconds(120);
        let (probe, start) = (Span::seconds(5), Span::seconds(60));
        Self { default: call, create: None, attach: call, detach: call, probe, start }
    }
}

impl Timeouts {
    pub fn of_creation(&self) -> Span {
        self.create.unwrap_or(self.default)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OnNodeLoss {
    Wait,
    Detach,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct VolumeDefaults {
    /// A Volume's own `parameters` win, key by key.
    #[serde(skip_serializing_if = "is_default")]
    pub parameters: Strings,
    /// `namespace/name`, or `name` in each Volume's own namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<Name>,
    /// As a Volume's `nodeSecret`. It is used for a Volume that names neither a `secret` nor a `nodeSecret`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_secret: Option<Name>,
    /// The file system, as in a Volume's `fsType`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fs_type: Option<Name>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct SnapshotDefaults {
    /// A Snapshot's own `parameters` win, key by key.
    #[serde(skip_serializing_if = "is_default")]
    pub parameters: Strings,
    /// `namespace/name`, or `name` in each Snapshot's own namespace. It is used in place of the Volume's secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<Name>,
}

/// The free space in one part of a plugin's storage.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Pool {
    /// Where the pool is; none means the whole storage.
    #[serde(skip_serializing_if = "is_default")]
    pub topology: Topology,
    /// The volume parameters that the driver was asked about.
    #[serde(skip_serializing_if = "is_default")]
    pub parameters: Strings,
    /// It is updated only when it has changed noticeably.
    pub free: Size,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PluginStatus {
    pub observed_generation: u64,
    /// Nobody has applied this record, so it is removed when nothing refers to it.
    #[serde(skip_serializing_if = "is_default")]
    pub implicit: bool,
    /// The name that the driver gives itself.
    #[serde(skip_serializing_if = "is_default")]
    pub provider: Name,
    #[serde(skip_serializing_if = "is_default")]
    pub version: Name,
    /// The plugin has a controller service. Absent until that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub controller_required: Option<bool>,
    /// Its volumes are attached before they are mounted. Absent until that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attach_required: Option<bool>,
    /// What its instances last advertised, remembered while none is running.
    #[serde(skip_serializing_if = "is_default", deserialize_with = "lenient::known_items")]
    pub capabilities: BTreeSet<Capability>,
    pub controllers_expected: u32,
    pub controllers_healthy: u32,
    pub nodes_expected: u32,
    pub nodes_healthy: u32,
    /// The storage's free space, where the driver reports it. A pool that cannot be measured is left out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pools: Vec<Pool>,
    pub conditions: Conditions,
}

/// What Berth knows of the steps that a plugin's volumes need. While it is unknown whether a step is needed, Berth
/// waits and never skips the step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PluginKnowledge {
    /// No instance has answered.
    Nothing,
    /// A node instance has answered. The driver has a controller service too, but no controller instance has answered.
    AwaitingController,
    /// The driver has no controller service.
    NodeOnly,
    Controller {
        attaches: bool,
    },
}

impl PluginKnowledge {
    /// Whether a capability that has not been advertised is known to be missing.
    pub fn is_complete(self) -> bool {
        matches!(self, Self::NodeOnly | Self::Controller { .. })
    }
}

impl PluginStatus {
    /// Derives the state from the stored status. Only this and [`Self::set_knowledge`] should interpret those fields.
    pub fn knowledge(&self) -> PluginKnowledge {
        match (self.controller_required, self.attach_required) {
            (None, _) => PluginKnowledge::Nothing,
            (Some(false), _) => PluginKnowledge::NodeOnly,
            (Some(true), None) => PluginKnowledge::AwaitingController,
            (Some(true), Some(attaches)) => PluginKnowledge::Controller { attaches },
        }
    }

    pub fn set_knowledge(&mut self, knowledge: PluginKnowledge) {
        self.controller_required = match knowledge {
            PluginKnowledge::Nothing => None,
            PluginKnowledge::NodeOnly => Some(false),
            PluginKnowledge::AwaitingController | PluginKnowledge::Controller { .. } => Some(true),
        };
        self.attach_required = match knowledge {
            PluginKnowledge::Nothing | PluginKnowledge::AwaitingController => None,
            PluginKnowledge::NodeOnly => Some(false),
            PluginKnowledge::Controller { attaches } => Some(attaches),
        };
    }
}

impl Plugin {
    /// The operator has said that the driver is deployed without its controller.
    pub fn is_deployed_without_controller(&self) -> bool {
        self.spec.attach_required == Some(false)
    }

    /// Whether its volumes are attached before they are mounted, once that is known.
    pub fn attaches(&self) -> Option<bool> {
        match self.status.knowledge() {
            _ if self.is_deployed_without_controller() => Some(false),
            PluginKnowledge::Nothing | PluginKnowledge::AwaitingController => None,
            PluginKnowledge::NodeOnly => Some(false),
            PluginKnowledge::Controller { attaches } => Some(attaches),
        }
    }

    pub fn can(&self, capability: Capability) -> bool {
        self.status.capabilities.contains(&capability)
    }
}

/// What a CSI plugin may advertise, of the things that Berth uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Capability {
    ControllerService,
    Topology,
    GrowOnline,
    GrowOffline,
    CreateDelete,
    Attach,
    AttachReadOnly,
    Snapshot,
    ListSnapshots,
    Clone,
    ControllerGrow,
    ListPublishedNodes,
    ControllerMultiWriter,
    Stage,
    Usage,
    NodeGrow,
    NodeMultiWriter,
}

/// The capabilities that release 1 cannot read. They are kept in a field of their own, which it ignores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum LaterCapability {
    /// The controller service answers GetCapacity.
    FreeSpace,
    /// The node service gives a volume to the group that it is sent.
    MountGroup,
    /// The controller service takes mutable parameters.
    Modify,
}

/// The services of a CSI driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Identity,
    Controller,
    Node,
}

impl Capability {
    /// The service that advertises it. Every instance has the identity service.
    pub fn service(self) -> Service {
        match self {
            Self::ControllerService | Self::Topology | Self::GrowOnline | Self::GrowOffline => Service::Identity,
            Self::CreateDelete
            | Self::Attach
            | Self::AttachReadOnly
            | Self::Snapshot
            | Self::ListSnapshots
            | Self::Clone
            | Self::ControllerGrow
            | Self::ListPublishedNodes
            | Self::ControllerMultiWriter => Service::Controller,
            Self::Stage | Self::Usage | Self::NodeGrow | Self::NodeMultiWriter => Service::Node,
        }
    }
}

/// One instance's health, on its Allocation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PluginHealth {
    pub healthy: bool,
    /// Why the instance is not healthy.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// The identity and capabilities that the instance last reported. A healthy instance always has them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<Fingerprint>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Fingerprint {
    pub provider: Name,
    pub version: Name,
    #[serde(deserialize_with = "lenient::known_items")]
    pub capabilities: BTreeSet<Capability>,
    #[serde(skip_serializing_if = "is_default", deserialize_with = "lenient::known_items")]
    #[schemars(with = "Vec<String>")]
    pub later_capabilities: BTreeSet<LaterCapability>,
    /// Present for an instance with a node service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<StorageNode>,
    /// What the driver wants known before snapshots are scheduled, such as that each stops the volume's writers.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub snapshot_cost: String,
}

/// The key of [`Fingerprint::snapshot_cost`] in the manifest that GetPluginInfo returns.
pub const SNAPSHOT_COST_KEY: &str = "berth.dev/snapshot-cost";

/// A node as the storage knows it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct StorageNode {
    pub id: StorageNodeId,
    #[serde(skip_serializing_if = "is_default")]
    pub topology: Topology,
    /// How many of the plugin's volumes the node can hold; 0 is no limit.
    #[serde(skip_serializing_if = "is_default")]
    pub max_volumes: u64,
}

/// CSI's topology segments, such as `{zone: a}`.
pub type Topology = Strings;

/// Whether a node with the topology `node` can reach a volume that is accessible from any of the topologies in
/// `volume`. An empty list means that the volume is accessible from anywhere.
pub fn reaches(node: &Topology, volume: &[Topology]) -> bool {
    let has = |(key, value): (&String, &String)| node.iter().any(|(k, v)| k.eq_ignore_ascii_case(key) && v == value);
    volume.is_empty() || volume.iter().any(|segments| segments.iter().all(has))
}

/// Whether one node could be within both lists of alternatives. An empty list means anywhere.
pub fn overlap(one: &[Topology], other: &[Topology]) -> bool {
    let agree = |one: &Topology, other: &Topology| {
        one.iter().all(|(key, value)| other.iter().all(|(k, v)| !k.eq_ignore_ascii_case(key) || v == value))
    };
    one.is_empty() || other.is_empty() || one.iter().any(|one| other.iter().any(|other| agree(one, other)))
}

shown_by_name!(OnNodeLoss, Capability, LaterCapability);
