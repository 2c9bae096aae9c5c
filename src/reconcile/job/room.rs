//! Whether the storage at a node is likely to make the disks that an allocation still needs.

use std::collections::BTreeMap;

use super::fit::{Needs, Obstacle, VolumeNeed};
use crate::api::{Allocation, Name, Node, Size, Strings, Topology, VolumeSpec, VolumeUse};
use crate::reconcile::draft::Draft;
use crate::view::{View, global};

/// How much a placement asks of the storage at a node. It asks less and less until some node fits.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Care {
    Any,
    HasNotRefused,
    HasRoom,
}

pub struct NewDisk {
    pub size: Size,
    pub parameters: Strings,
    pub refused_in: Vec<Topology>,
}

impl NewDisk {
    pub fn of(view: &View, spec: &VolumeSpec, refused_in: Vec<Topology>) -> Self {
        let defaults = view.plugin(&spec.plugin).map(|plugin| plugin.spec.volume_defaults.parameters.clone());
        let parameters = defaults.into_iter().flatten().chain(spec.parameters.clone()).collect();
        Self { size: spec.capacity.unwrap_or_default(), parameters, refused_in }
    }
}

/// By plugin and place: the bytes of the disks whose allocations are placed, and which are not asked for yet.
#[derive(Default)]
pub struct Promised(BTreeMap<Name, BTreeMap<Topology, u64>>);

impl Promised {
    /// Counts the promises of each plugin that `needs` has a new disk of, unless that has been done.
    pub fn count_for(&mut self, draft: &mut Draft, needs: &[VolumeNeed]) {
        for plugin in needs.iter().filter(|need| need.new_disk.is_some()).map(|need| &need.used.plugin) {
            if draft.facts.pools.is_measured(plugin) && !self.0.contains_key(plugin) {
                self.0.insert(plugin.clone(), BTreeMap::new());
                self.count(draft, plugin);
            }
        }
    }

    fn count(&mut self, draft: &mut Draft, plugin: &Name) {
        let view = draft.view;
        let volumes = view.volumes_awaiting_first_use(&global(plugin));
        draft.count_reads(volumes.len());
        for volume in volumes.iter() {
            let placed = view.allocations_using_volume(&volume.key()).iter().find(|it| it.is_wanted());
            if let Some(node) = placed.and_then(|allocation| view.node(&allocation.spec.node)) {
                self.add(plugin, node, volume.spec.capacity.unwrap_or_default());
            }
        }
        // Placements that other jobs have made a moment ago are not in the view yet, and neither are their volumes.
        for allocation in draft.facts.loads.assumed() {
            let Some(node) = view.node(&allocation.spec.node) else { continue };
            for used in allocation.spec.volumes.iter().filter(|used| used.plugin == *plugin) {
                self.add(plugin, node, size_to_make(view, allocation, used).unwrap_or_default());
            }
        }
    }

    pub fn add(&mut self, plugin: &Name, node: &Node, size: Size) {
        if let (Some(places), Some(instance)) = (self.0.get_mut(plugin), node.plugin(plugin)) {
            let bytes = places.entry(instance.storage.topology.clone()).or_default();
            *bytes = bytes.saturating_add(size.bytes());
        }
    }

    fn bytes(&self, plugin: &Name, place: &Topology) -> u64 {
        self.0.get(plugin).and_then(|places| places.get(place)).copied().unwrap_or(0)
    }
}

fn size_to_make(view: &View, allocation: &Allocation, used: &VolumeUse) -> Option<Size> {
    let key = allocation.key();
    match view.volumes.get(&key.sibling(&used.name)) {
        Some(volume) => volume.spec.capacity.filter(|_| !volume.disk_state().may_exist()),
        None => {
            view.jobs.get(&key.sibling(&allocation.spec.job))?.spec.template(used.template.as_ref()?)?.spec.capacity
        }
    }
}

pub fn check(draft: &Draft, needs: &Needs, node: &Node) -> Result<(), Obstacle> {
    let mut own = BTreeMap::<&Name, u64>::new();
    for need in &needs.volumes {
        let VolumeUse { name, plugin, .. } = &need.used;
        let (Some(disk), Some(instance)) = (&need.new_disk, node.plugin(plugin)) else { continue };
        let place = &instance.storage.topology;
        if needs.care >= Care::HasNotRefused && disk.refused_in.contains(place) {
            return Err(Obstacle::Refused(name.clone()));
        }
        let earlier = own.entry(plugin).or_default();
        let promised = needs.promised.bytes(plugin, place).saturating_add(*earlier);
        if needs.care >= Care::HasRoom
            && draft.facts.pools.lacks_room(plugin, place, &disk.parameters, disk.size, promised)
        {
            return Err(Obstacle::NoRoom(name.clone()));
        }
        *earlier = earlier.saturating_add(disk.size.bytes());
    }
    Ok(())
}
