//! The list of cases. Each file beside this one holds a family of them.

mod copies;
mod disruption;
mod growth;
mod keeping;
mod mounting;
mod sharing;

use super::outcome::{Outcome, skip};
use super::rig::Rig;

#[derive(Clone, Copy)]
pub enum Case {
    Write,
    SameNode,
    OtherNode,
    Ephemeral,
    Topology,
    Block,
    MountFlags,
    SubPath,
    Owner,
    ReadOnly,
    Exclusion,
    SharedOnNode,
    SharedByNodes,
    Snapshot,
    Clones,
    OnlineGrowth,
    OfflineGrowth,
    Modification,
    AgentRestart,
    Limit,
    PluginRestart,
}

impl Case {
    /// These follow [`Case::Write`], and disturb nobody.
    pub const QUIET: &[Self] = &[
        Self::SameNode,
        Self::OtherNode,
        Self::Ephemeral,
        Self::Topology,
        Self::Block,
        Self::MountFlags,
        Self::SubPath,
        Self::Owner,
        Self::ReadOnly,
        Self::Exclusion,
        Self::SharedOnNode,
        Self::SharedByNodes,
        Self::Snapshot,
        Self::Clones,
        Self::OnlineGrowth,
        Self::OfflineGrowth,
        Self::Modification,
        Self::AgentRestart,
    ];
    /// These come last, one at a time.
    pub const DISRUPTIVE: &[Self] = &[Self::Limit, Self::PluginRestart];

    pub fn name(self) -> &'static str {
        match self {
            Self::Write => "write",
            Self::SameNode => "same-node",
            Self::OtherNode => "other-node",
            Self::Ephemeral => "ephemeral",
            Self::Topology => "topology",
            Self::Block => "block",
            Self::MountFlags => "mount-flags",
            Self::SubPath => "sub-path",
            Self::Owner => "owner",
            Self::ReadOnly => "read-only",
            Self::Exclusion => "exclusion",
            Self::SharedOnNode => "shared-on-node",
            Self::SharedByNodes => "shared-by-nodes",
            Self::Snapshot => "snapshot",
            Self::Clones => "clones",
            Self::OnlineGrowth => "online-growth",
            Self::OfflineGrowth => "offline-growth",
            Self::Modification => "mutable-parameters",
            Self::AgentRestart => "agent-restart",
            Self::Limit => "volume-limit",
            Self::PluginRestart => "plugin-restart",
        }
    }

    pub async fn run(self, rig: &Rig<'_>) -> Outcome {
        match self {
            Self::Write => keeping::write(rig).await,
            Self::SameNode => keeping::same_node(rig).await,
            Self::OtherNode => keeping::other_node(rig).await,
            Self::Ephemeral => keeping::ephemeral(rig).await,
            Self::Topology => keeping::topology(rig).await,
            Self::Block => mounting::block(rig).await,
            Self::MountFlags => mounting::flags(rig).await,
            Self::SubPath => mounting::sub_path(rig).await,
            Self::Owner => mounting::owner(rig).await,
            Self::ReadOnly => mounting::read_only(rig).await,
            Self::Exclusion => sharing::exclusion(rig).await,
            Self::SharedOnNode => sharing::on_one_node(rig).await,
            Self::SharedByNodes => sharing::by_two_nodes(rig).await,
            Self::Snapshot => copies::snapshot(rig).await,
            Self::Clones => copies::clones(rig).await,
            Self::OnlineGrowth => growth::online(rig).await,
            Self::OfflineGrowth => growth::offline(rig).await,
            Self::Modification => growth::modification(rig).await,
            Self::AgentRestart => skip("the API has no way to restart an agent"),
            Self::Limit => disruption::limit(rig).await,
            Self::PluginRestart => disruption::plugin_restart(rig).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A case finds and deletes its records by the start of their names.
    #[test]
    fn no_name_begins_with_another() {
        let names: Vec<_> =
            [&[Case::Write], Case::QUIET, Case::DISRUPTIVE].concat().into_iter().map(Case::name).collect();
        for name in &names {
            assert_eq!(names.iter().filter(|other| other.starts_with(name)).count(), 1, "{name}");
        }
    }
}
