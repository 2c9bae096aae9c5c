//! Features: what a release can do that release 1 cannot. `docs/upgrades.md` says how to add one.
//!
//! Peers tell each other their features by name. A peer that names none is of release 1, and has none.

use std::collections::BTreeSet;
use std::fmt::Display;

use schemars::JsonSchema;
use serde::de::value::{Error as ValueError, StrDeserializer};
use serde::{Deserialize, Serialize};

use super::{Kind, Node, Object, Reason, Ref, Wait, lenient};

macro_rules! features {
    ($($(#[doc = $doc:literal])+ $feature:ident,)+) => {
        /// A feature's name is never changed or used again, since other releases know it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Feature {
            $($(#[doc = $doc])+ $feature),+
        }

        impl Feature {
            pub const ALL: &[Feature] = &[$(Feature::$feature),+];
        }
    };
}

features! {
    /// Reads reasons and condition types that came after release 1, and passes over those that it does not know.
    ExactConditions,
    /// Keeps the link when a message, order or report cannot be read, and fails only that one.
    TolerantLink,
    /// As the leader, moves nothing from a fenced node that is still heard until the node has let go.
    LiveFence,
    /// As an agent, stops its tasks when it is told that another machine is its node.
    StandDown,
    /// As an agent, asks a driver for its free space.
    FreeSpace,
    /// Reads `nodeSecret` in a Volume, in a volume template and in a Plugin's `volumeDefaults`.
    NodeSecret,
    /// Reads a Plugin's `snapshotDefaults`.
    SnapshotDefaults,
    /// Reads `mutableParameters` in a Volume and in a volume template. As an agent, sends them to a driver.
    MutableParameters,
    /// Reads a Plugin's `timeouts.create`.
    CreateTimeout,
    /// Reads Transfers, Backups, Repositories, and a Volume's `backups` and `source.backup`. As an agent, runs workers.
    Workers,
    /// Reads a task's `quiesce`. As an agent, runs its commands.
    Quiesce,
    /// Reads FencePolicies. As an agent, runs fence agents and keeps a watchdog.
    Fencing,
    /// Reads a Job's `startOffline`. As an agent, starts such jobs without a leader.
    StartOffline,
    /// Reads tokens with the role `Controller`.
    ControllerTokens,
    /// Reads tokens that have a namespace or expire, and keeps to those limits.
    ScopedTokens,
    /// Reads the task fields that [`Task::later_option`](super::Task::later_option) lists. As an agent, applies them.
    TaskOptions,
    /// Reads a Job's `deadline`.
    RunDeadline,
    /// As an agent, forwards ports, measures what tasks use, and keeps the last logs of tasks that are gone.
    Inspection,
    /// Trusts two CAs while the cluster's is being replaced.
    SecondAuthority,
}

super::shown_by_name!(Feature);

/// The features of one peer. Those that this release does not know are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Features(
    #[serde(deserialize_with = "lenient::known_items")]
    #[schemars(with = "Vec<String>")]
    BTreeSet<Feature>,
);

impl Features {
    /// The features of release 1.
    pub const NONE: Self = Self(BTreeSet::new());

    /// The features of this release.
    pub fn ours() -> Self {
        Feature::ALL.iter().copied().collect()
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.0.contains(&feature)
    }

    /// The features of this release that the peer does not have.
    pub fn lacking(&self) -> Vec<Feature> {
        Feature::ALL.iter().copied().filter(|feature| !self.has(*feature)).collect()
    }

    /// Reads what [`Display`] writes.
    pub fn parse(list: &str) -> Self {
        let known = |name: &str| Feature::deserialize(StrDeserializer::<ValueError>::new(name.trim())).ok();
        list.split(',').filter_map(known).collect()
    }
}

impl FromIterator<Feature> for Features {
    fn from_iter<I: IntoIterator<Item = Feature>>(features: I) -> Self {
        Self(features.into_iter().collect())
    }
}

/// The names, with commas between them.
impl Display for Features {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let names: Vec<_> = self.0.iter().map(Feature::to_string).collect();
        f.write_str(&names.join(","))
    }
}

/// The request header in which `berth` tells the API its features.
pub const FEATURES_HEADER: &str = "berth-features";

/// One of the controllers that share a store. Any of them may come to lead.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Controller {
    pub address: String,
    pub features: Features,
}

/// Something that must not be done until a peer has a feature.
#[derive(Clone, Debug, PartialEq)]
pub struct Need {
    pub feature: Feature,
    /// What is held back, as the subject of a sentence.
    pub action: String,
}

impl Need {
    /// What a user's write needs of every controller. Admission refuses the write while any controller lacks the
    /// feature.
    pub fn of_write(old: Option<&Object>, new: &Object) -> Vec<Self> {
        let mut needs = Vec::new();
        if let (Some(Object::Node(old)), Object::Node(new)) = (old, new)
            && new.spec.fenced
            && !old.spec.fenced
            && old.status.heartbeating
        {
            let action = format!("fencing {}, which still sends heartbeats,", new.reference());
            needs.push(Self { feature: Feature::LiveFence, action });
        }
        let is_of_workers = matches!(new.kind(), Kind::Transfer | Kind::Backup | Kind::Repository)
            || matches!(new, Object::Allocation(allocation) if allocation.is_worker());
        if old.is_none() && is_of_workers {
            needs.push(Self { feature: Feature::Workers, action: new.reference().to_string() });
        }
        if old.is_none() && new.kind() == Kind::FencePolicy {
            needs.push(Self { feature: Feature::Fencing, action: new.reference().to_string() });
        }
        let used_before = old.map(fields_of_later_releases).unwrap_or_default();
        for (feature, field) in fields_of_later_releases(new) {
            if !used_before.contains(&(feature, field)) {
                needs.push(Self { feature, action: format!("{field} in {}", new.reference()) });
            }
        }
        needs
    }

    pub fn check_controllers(&self, controllers: &[Controller]) -> Result<(), Wait> {
        match controllers.iter().find(|controller| !controller.features.has(self.feature)) {
            Some(old) => Err(self.wait_for(format_args!("the controller at {}", old.address))),
            None => Ok(()),
        }
    }

    /// Succeeds if the node's agent has the feature. The wait names the Node, so a reconciler that follows the wait
    /// runs again when the agent has been upgraded.
    pub fn check_agent(&self, node: &Node) -> Result<(), Wait> {
        if node.status.machine.features.has(self.feature) {
            return Ok(());
        }
        let target = Ref::new(Kind::Node, &node.key());
        Err(self.wait_for(format_args!("the agent of {target}")).on(target))
    }

    fn wait_for(&self, peer: impl Display) -> Wait {
        let Self { feature, action } = self;
        let message =
            format!("{action} needs the feature {feature}, and {peer} is too old to have it; upgrade it first");
        Wait::new(Reason::PeerTooOld, message)
    }
}

/// The fields that the record sets and release 1 cannot read, each with its feature.
fn fields_of_later_releases(object: &Object) -> Vec<(Feature, &'static str)> {
    let volumes = match object {
        Object::Volume(volume) => vec![&*volume.spec],
        Object::Job(job) => job.spec.volume_templates.iter().map(|template| &template.spec).collect(),
        _ => Vec::new(),
    };
    let mut fields = Vec::new();
    if volumes.iter().any(|volume| volume.node_secret.is_some())
        || matches!(object, Object::Plugin(plugin) if plugin.spec.volume_defaults.node_secret.is_some())
    {
        fields.push((Feature::NodeSecret, "nodeSecret"));
    }
    if volumes.iter().any(|volume| !volume.mutable_parameters.is_empty()) {
        fields.push((Feature::MutableParameters, "mutableParameters"));
    }
    if matches!(object, Object::Plugin(plugin) if plugin.spec.snapshot_defaults != Default::default()) {
        fields.push((Feature::SnapshotDefaults, "snapshotDefaults"));
    }
    if matches!(object, Object::Plugin(plugin) if plugin.spec.timeouts.create.is_some()) {
        fields.push((Feature::CreateTimeout, "timeouts.create"));
    }
    if volumes.iter().any(|volume| volume.backups.is_some()) {
        fields.push((Feature::Workers, "backups"));
    }
    if volumes.iter().any(|volume| volume.source.as_ref().is_some_and(|source| source.backup.is_some())) {
        fields.push((Feature::Workers, "source.backup"));
    }
    if matches!(object, Object::Job(job) if job.spec.tasks.iter().any(|task| task.quiesce.is_some())) {
        fields.push((Feature::Quiesce, "quiesce"));
    }
    if let Object::Job(job) = object {
        fields.extend(
            job.spec.tasks.iter().find_map(|task| task.later_option()).map(|field| (Feature::TaskOptions, field)),
        );
        fields.extend(job.spec.deadline.map(|_| (Feature::RunDeadline, "deadline")));
    }
    if matches!(object, Object::Job(job) if job.spec.start_offline) {
        fields.push((Feature::StartOffline, "startOffline"));
    }
    fields
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{Key, NodeSpec};

    fn node(fenced: bool, heartbeating: bool) -> Node {
        let mut node = Node::new(&Key::global("a"), NodeSpec { fenced, ..NodeSpec::default() });
        node.status.heartbeating = heartbeating;
        node
    }

    fn live_fence() -> Need {
        Need::of_write(Some(&node(false, true).into()), &node(true, true).into()).remove(0)
    }

    #[test]
    fn features_of_a_later_release_are_passed_over() {
        let known = Features::from_iter([Feature::LiveFence]);
        assert_eq!(serde_json::from_str::<Features>(r#"["Teleport", "LiveFence"]"#).unwrap(), known);
        assert_eq!(Features::parse("Teleport, LiveFence"), known);
        assert_eq!(Features::parse(&Features::ours().to_string()), Features::ours());
        assert_eq!(Features::parse(""), Features::NONE);
    }

    #[test]
    fn only_the_fence_of_a_node_that_is_heard_needs_a_feature() {
        assert_eq!(live_fence().feature, Feature::LiveFence);
        let silent = (node(false, false), node(true, false));
        let fenced_already = (node(true, true), node(true, true));
        let lifted = (node(true, true), node(false, true));
        for (old, new) in [silent, fenced_already, lifted] {
            assert_eq!(Need::of_write(Some(&old.into()), &new.into()), []);
        }
    }

    #[test]
    fn the_controller_that_is_too_old_is_named() {
        let new = Controller { address: "c1:7443".into(), features: Features::ours() };
        let old = Controller { address: "c2:7443".into(), features: Features::NONE };
        assert_eq!(live_fence().check_controllers(std::slice::from_ref(&new)), Ok(()));
        let wait = live_fence().check_controllers(&[new, old]).unwrap_err();
        assert_eq!(wait.reason, Reason::PeerTooOld);
        assert!(wait.message.contains("the controller at c2:7443"), "{}", wait.message);
    }

    #[test]
    fn the_agent_that_is_too_old_is_named_and_waited_for() {
        let mut node = node(false, true);
        let wait = live_fence().check_agent(&node).unwrap_err();
        assert_eq!(wait.waiting_for.as_deref(), Some(&node.reference()));
        assert!(wait.message.contains("the agent of node/a"), "{}", wait.message);
        node.status.machine.features = Features::ours();
        assert_eq!(live_fence().check_agent(&node), Ok(()));
    }
}
