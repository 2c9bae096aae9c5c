//! What a check is asked to do, and what it finds before it begins: the plugin, and the nodes that it can use.

use anyhow::{bail, ensure};

use super::outcome::Stop;
use crate::api::{
    Attachment, Capability, ConditionType, Key, Kind, NODE_LABEL, Name, Node, Plugin, Size, Span, StorageNode, Strings,
    Topology, reaches,
};
use crate::client::{Client, Query};

const CASES_AT_ONCE: usize = 4;
/// No case mounts more volumes than this at one time.
const VOLUMES_PER_CASE: u64 = 4;
/// Drivers fill this in with a name that no other disk has.
const OWN_FOLDER: &str = "${pv.metadata.name}";

pub struct Settings {
    pub plugin: Name,
    pub capacity: Size,
    pub parameters: Strings,
    pub mutable_parameters: Strings,
    /// Sent with every call, in place of the Plugin's default.
    pub secret: Option<Name>,
    /// Where a Secret is that is named without its namespace.
    pub secrets_namespace: Name,
    pub is_disruptive: bool,
    pub step_timeout: Span,
}

/// A node that can run the check's tasks.
pub struct Place {
    pub node: Name,
    pub storage: StorageNode,
    /// How many of the plugin's volumes it had when the check began.
    pub attached: u64,
}

pub struct Survey {
    pub settings: Settings,
    pub plugin: Plugin,
    /// Where most cases run.
    pub first: Place,
    pub others: Vec<Place>,
}

impl Survey {
    pub async fn take(client: &Client, settings: Settings) -> anyhow::Result<Self> {
        let plugin: Plugin = client.get(&Key::global(settings.plugin.clone())).await?;
        let name = plugin.reference();
        let not_ready = || {
            let why = plugin.status.conditions.unmet(ConditionType::Ready).map(|wait| format!(": {}", wait.message));
            format!("{}; `berth why {name}` says more", why.unwrap_or_default())
        };
        ensure!(plugin.status.knowledge().is_complete(), "{name} has not said what it can do yet{}", not_ready());
        ensure!(plugin.can(Capability::CreateDelete), "{name} cannot create disks, and the check uses none of yours");
        let mut parameters = plugin.spec.volume_defaults.parameters.clone();
        parameters.extend(settings.parameters.clone());
        if let Some((key, folder)) = borrowed_folder(&parameters) {
            bail!(
                "with {key} {folder:?}, the check could write to a folder that holds your data, and then delete it; \
                 add --parameter '{key}={OWN_FOLDER}'"
            );
        }

        let nodes: Vec<Node> = client.list(&Query::all(Kind::Node)).await?;
        let attachments: Vec<Attachment> = client.list(&Query::all(Kind::Attachment)).await?;
        let mut places = places(&plugin, &nodes, &attachments).into_iter();
        let Some(first) = places.next() else {
            ensure!(
                nodes.is_empty() || nodes.iter().any(has_label),
                "no node has the label {NODE_LABEL}; upgrade the controllers"
            );
            bail!("no node that is ready and not cordoned has a healthy instance of {name}{}", not_ready())
        };
        Ok(Self { settings, plugin, first, others: places.collect() })
    }

    /// Fails if the controllers do not answer, or if a node that the check uses is no longer ready.
    pub async fn confirm(&self, client: &Client) -> Result<(), Stop> {
        let nodes: Vec<Node> = client.list(&Query::all(Kind::Node)).await?;
        let is_down = |place: &&Place| !nodes.iter().any(|node| *node.name() == place.node && node.is_ready());
        match [&self.first].into_iter().chain(&self.others).find(is_down) {
            Some(Place { node, .. }) => Err(Stop::Outage(format!("node {node} is no longer ready"))),
            None => Ok(()),
        }
    }

    /// Another node than the first, from which a disk with this topology can be reached.
    pub fn second_node(&self, disk: &[Topology]) -> Option<&Name> {
        self.others.iter().find(|place| reaches(&place.storage.topology, disk)).map(|place| &place.node)
    }

    /// Cases that ran at once on a node with few free slots would wait for each other.
    pub fn cases_at_once(&self) -> usize {
        let has_room = |free: u64| free >= VOLUMES_PER_CASE * CASES_AT_ONCE as u64;
        if self.first.free_slots().is_none_or(has_room) { CASES_AT_ONCE } else { 1 }
    }

    /// A name alone would mean a Secret of the check's own namespace, which has none.
    pub fn secret(&self, default: &Option<Name>) -> Option<Name> {
        let name = self.settings.secret.as_ref().or(default.as_ref())?;
        Some(Key::new(self.settings.secrets_namespace.clone(), "").resolve(name).to_string().into())
    }
}

impl Place {
    pub fn free_slots(&self) -> Option<u64> {
        (self.storage.max_volumes > 0).then(|| self.storage.max_volumes.saturating_sub(self.attached))
    }
}

/// The parameter by which the NFS and SMB drivers name a volume's folder, unless only the check can have that folder.
fn borrowed_folder(parameters: &Strings) -> Option<(&String, &String)> {
    let is_own = |folder: &str| {
        folder.contains(OWN_FOLDER)
            || folder.contains("${pvc.metadata.namespace}") && folder.contains("${pvc.metadata.name}")
    };
    parameters.iter().find(|(key, folder)| key.eq_ignore_ascii_case("subDir") && !folder.is_empty() && !is_own(folder))
}

fn has_label(node: &Node) -> bool {
    node.metadata.labels.get(NODE_LABEL) == Some(node.name())
}

/// The best node comes first: one whose disks another node can reach, and then the one with the fewest volumes.
fn places(plugin: &Plugin, nodes: &[Node], attachments: &[Attachment]) -> Vec<Place> {
    let usable =
        nodes.iter().filter(|it| it.is_ready() && !it.spec.unschedulable && !it.is_draining() && has_label(it));
    let place = |node: &Node| {
        let storage = node.plugin(plugin.name()).filter(|instance| instance.healthy)?.storage.clone();
        let here = attachments.iter().filter(|it| it.spec.plugin == *plugin.name() && it.spec.node == *node.name());
        Some(Place { node: node.name().clone(), storage, attached: here.count() as u64 })
    };
    let mut places: Vec<_> = usable.filter_map(place).collect();
    let topologies: Vec<_> = places.iter().map(|place| place.storage.topology.clone()).collect();
    let is_alone = |place: &Place| topologies.iter().filter(|other| **other == place.storage.topology).count() == 1;
    places.sort_by_cached_key(|place| (is_alone(place), place.attached));
    places
}
