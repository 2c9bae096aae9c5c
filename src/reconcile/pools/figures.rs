//! What the leader knows of each pool's free space, counting the disks that it is making.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::api::{CallError, Creation, Name, Reply, Request, Size, Strings, Topology, Uid, reaches};
use crate::reconcile::call::Call;

/// How often a pool is measured.
pub const INTERVAL: Duration = Duration::from_secs(30);
/// How soon a pool may be measured again, after Berth has itself changed what is in the storage.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Pools {
    by_plugin: BTreeMap<Name, PluginPools>,
}

#[derive(Default)]
struct PluginPools {
    figures: Vec<Figure>,
    /// The CreateVolume calls that are under way, by the uid of their Volume.
    being_made: BTreeMap<Uid, Creation>,
}

pub struct Figure {
    place: Topology,
    parameters: Strings,
    /// Absent if the driver did not answer.
    pub free: Option<Size>,
    largest: Option<Size>,
    /// The leader's uptime at the measurement.
    measured: Duration,
    is_outdated: bool,
    /// The node of the instance that was asked.
    asked_on: Name,
}

impl Figure {
    /// The uptime at which the pool is to be measured again.
    pub fn due(&self) -> Duration {
        self.measured + if self.is_outdated { SHORTEST_INTERVAL } else { INTERVAL }
    }

    /// Whether a disk with these parameters that is made in `place` may come from this pool.
    fn holds(&self, place: &Topology, parameters: &Strings) -> bool {
        reaches(place, std::slice::from_ref(&self.place))
            && self.parameters.iter().all(|(key, value)| parameters.get(key) == Some(value))
    }

    fn is_asked_for(&self, creation: &Creation) -> bool {
        self.holds(creation.requisite.first().unwrap_or(&Topology::new()), &creation.parameters)
    }
}

fn bytes_of(creation: &Creation) -> u64 {
    creation.capacity.map_or(0, Size::bytes)
}

impl Pools {
    pub fn is_measured(&self, plugin: &Name) -> bool {
        self.by_plugin.contains_key(plugin)
    }

    pub fn figure(&self, plugin: &Name, place: &Topology, parameters: &Strings) -> Option<&Figure> {
        let figures = &self.by_plugin.get(plugin)?.figures;
        figures.iter().find(|figure| figure.place == *place && figure.parameters == *parameters)
    }

    /// Whether a disk of `size` is known not to fit in `place`, beside `promised` bytes that are not asked for yet.
    pub fn lacks_room(&self, plugin: &Name, place: &Topology, parameters: &Strings, size: Size, promised: u64) -> bool {
        let Some(pools) = self.by_plugin.get(plugin) else { return false };
        let candidates = pools.figures.iter().filter(|figure| figure.free.is_some() && figure.holds(place, parameters));
        let Some(figure) = candidates.max_by_key(|figure| figure.parameters.len()) else { return false };
        let being_made = pools.being_made.values().filter(|creation| figure.is_asked_for(creation));
        let needed = being_made.map(bytes_of).chain([promised]).fold(size.bytes(), u64::saturating_add);
        figure.free.is_some_and(|free| needed > free.bytes()) || figure.largest.is_some_and(|largest| size > largest)
    }

    /// Notes that a call has been planned.
    pub fn reserve(&mut self, call: &Call) {
        if let (Some(pools), Request::CreateVolume(creation)) =
            (self.by_plugin.get_mut(&call.plugin), &call.call.request)
        {
            pools.being_made.insert(call.subject, creation.clone());
        }
    }

    /// Notes that a call has ended, or will not be made.
    pub fn release(&mut self, call: &Call) {
        if let Some(pools) = self.by_plugin.get_mut(&call.plugin) {
            pools.being_made.remove(&call.subject);
        }
    }

    /// Takes in the result of any call. Returns whether a measurement has become due sooner than it was.
    pub fn take_in(&mut self, call: &Call, result: &Result<Reply, CallError>, uptime: Duration) -> bool {
        if let Request::FreeSpace { place, parameters } = &call.call.request {
            let (free, largest) = match result {
                Ok(Reply::FreeSpace { free, largest }) => (Some(*free), *largest),
                _ => (None, None),
            };
            let figures = &mut self.by_plugin.entry(call.plugin.clone()).or_default().figures;
            // A pool that is no longer asked about is forgotten after a few rounds.
            let is_recent = |old: &Figure| uptime < old.measured + INTERVAL * 20;
            figures.retain(|old| is_recent(old) && (old.place != *place || old.parameters != *parameters));
            let (place, parameters) = (place.clone(), parameters.clone());
            figures.push(Figure {
                place,
                parameters,
                free,
                largest,
                measured: uptime,
                is_outdated: false,
                asked_on: call.node.clone(),
            });
            return false;
        }
        let Some(pools) = self.by_plugin.get_mut(&call.plugin).filter(|_| result.is_ok()) else { return false };
        let mut is_sooner = false;
        for figure in &mut pools.figures {
            match &call.call.request {
                Request::CreateVolume(creation) if figure.is_asked_for(creation) => {
                    let left = |free: Size| Size::from_bytes(free.bytes().saturating_sub(bytes_of(creation)));
                    figure.free = figure.free.map(left);
                }
                // These do not say which pool they change, but it is likely to be one that the same instance measures.
                Request::DeleteVolume { .. } | Request::Grow { .. } if figure.asked_on == call.node => {}
                _ => continue,
            }
            is_sooner |= !std::mem::replace(&mut figure.is_outdated, true);
        }
        is_sooner
    }

    pub fn forget(&mut self, plugin: &Name) {
        self.by_plugin.remove(plugin);
    }
}
