//! Creates, grows, lists and deletes volumes.

use std::collections::BTreeMap;
use std::fs;

use tonic::Status;

use super::Driver;
use super::error::{Doing, Result};
use super::host::{Space, copy, ext4, image};
use super::pool::{Backing, Held, Id, Kind, Snapshot, Volume};
use super::request::{Access, Range, missing, only_parameters, required, signed};
use crate::proto::csi::{self, volume_content_source as content};

const DEFAULT_CAPACITY: u64 = 1 << 30;
const TOPOLOGY_KEY: &str = "local.csi.berth.dev/node";

/// The parameter `backing`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum WantedBacking {
    Any,
    Folder,
    Image,
}

impl WantedBacking {
    fn parse(parameters: &BTreeMap<String, String>) -> Result<WantedBacking> {
        match parameters.get("backing").map(String::as_str) {
            None => Ok(WantedBacking::Any),
            Some("folder") => Ok(WantedBacking::Folder),
            Some("image") => Ok(WantedBacking::Image),
            Some(other) => Err(Status::invalid_argument(format!("backing is {other:?}; use folder or image"))),
        }
    }
}

/// What a caller wants of a volume, apart from its size.
struct Demands {
    accesses: Vec<Access>,
    wanted: WantedBacking,
    /// Whether the parameter `allocation` is `full`. Without it, a copy is as its source, and any other is sparse.
    allocated: Option<bool>,
}

impl Demands {
    fn parse(capabilities: &[csi::VolumeCapability], parameters: &BTreeMap<String, String>) -> Result<Demands> {
        let accesses = capabilities.iter().map(|capability| Access::parse(Some(capability))).collect::<Result<_>>()?;
        only_parameters(parameters, &["allocation", "backing"])?;
        let allocated = match parameters.get("allocation").map(String::as_str) {
            None => None,
            Some("sparse") => Some(false),
            Some("full") => Some(true),
            Some(other) => {
                return Err(Status::invalid_argument(format!("allocation is {other:?}; use sparse or full")));
            }
        };
        Ok(Demands { accesses, wanted: WantedBacking::parse(parameters)?, allocated })
    }

    fn met_by_volume(&self, volume: &Volume, per_node: bool) -> Result<(), &'static str> {
        self.met_by(volume.backing, per_node)?;
        match self.allocated.is_none_or(|wanted| wanted == volume.allocated) {
            true => Ok(()),
            false => Err("the parameter `allocation` differs from the one that the volume was made with"),
        }
    }

    fn met_by(&self, backing: Backing, per_node: bool) -> Result<(), &'static str> {
        match (self.wanted, backing) {
            (WantedBacking::Image, Backing::Folder) => {
                Err("the parameter `backing` asks for an image, but the data is a folder")
            }
            (WantedBacking::Folder, Backing::Ext4 { .. } | Backing::Raw) => {
                Err("the parameter `backing` asks for a folder, but the data is an image")
            }
            (_, Backing::Folder) if self.allocated == Some(true) => {
                Err("`allocation: full` needs an image, but the data is a folder")
            }
            _ => self.accesses.iter().try_for_each(|access| access.fits(backing, per_node)),
        }
    }
}

/// What a new volume is made as.
#[derive(Clone, Copy)]
struct Shape {
    backing: Backing,
    capacity: u64,
    allocated: bool,
}

impl Driver {
    pub(super) fn create_volume(&self, request: csi::CreateVolumeRequest) -> Result<csi::CreateVolumeResponse> {
        let name = required("name", &request.name)?;
        request.volume_capabilities.first().ok_or_else(|| missing("volume_capabilities"))?;
        let demands = Demands::parse(&request.volume_capabilities, &request.parameters)?;
        let range = Range::parse(request.capacity_range)?;
        let source = match request.volume_content_source.and_then(|source| source.r#type) {
            Some(content::Type::Snapshot(source)) => Some((Kind::Snapshot, source.snapshot_id)),
            Some(content::Type::Volume(source)) => Some((Kind::Volume, source.volume_id)),
            None => None,
        };
        let requisite = request.accessibility_requirements.unwrap_or_default().requisite;
        if !requisite.is_empty() && !requisite.iter().any(|topology| self.serves(topology)) {
            return Err(Status::resource_exhausted(format!("this instance has only the pool of node {}", self.node)));
        }

        let held = self.pool.hold(self.pool.id_for(Kind::Volume, name))?;
        let volume = match held.read::<Volume>()? {
            Some(found) => {
                let same = found.name == name
                    && range.contains(found.capacity)
                    && found.source == source.map(|(_, id)| id)
                    && demands.met_by_volume(&found, self.pool.is_per_node()).is_ok();
                if !same {
                    return Err(Status::already_exists(format!("{name:?} exists with another size, mode or source")));
                }
                found
            }
            None => held.create(|| {
                let Shape { backing, capacity, allocated } = match &source {
                    None => self.make_empty(&held, &demands, range)?,
                    Some((kind, id)) => self.make_copy(&held, &demands, range, *kind, id)?,
                };
                self.check_reserve()?;
                tracing::info!(id = %held.id, name, capacity, ?backing, allocated, "created a volume");
                let source = source.map(|(_, id)| id);
                Ok(Volume { name: name.to_owned(), capacity, backing, allocated, source, attachments: BTreeMap::new() })
            })?,
        };
        self.room.note_change();
        Ok(csi::CreateVolumeResponse { volume: Some(self.describe(held.id, &volume)) })
    }

    fn make_empty(&self, held: &Held, demands: &Demands, range: Range) -> Result<Shape> {
        let mut backing = self.choose_backing(demands)?;
        let smallest = if matches!(backing, Backing::Ext4 { .. }) { ext4::MIN_SIZE } else { 1 };
        let unasked = if range.least == 0 { DEFAULT_CAPACITY.min(range.most) } else { 0 };
        let capacity = self.size_for(range, smallest.max(unasked))?;
        let allocated = demands.allocated == Some(true);
        let _claim = self.claim(match backing {
            _ if allocated => capacity,
            Backing::Ext4 { .. } => ext4::cost_of_format(capacity),
            Backing::Folder | Backing::Raw => 0,
        })?;
        let data = backing.data_in(&held.dir);
        let action = format_args!("create {}", data.display());
        if backing == Backing::Folder {
            fs::create_dir(&data).doing(action)?;
        } else {
            copy::create_private(&data).and_then(|_| image::extend(&data, capacity)).doing(action)?;
        }
        if let Backing::Ext4 { formatted } = &mut backing {
            // mkfs fails in its own words when it runs out of space.
            ext4::format(&data).doing(action).or_else(|failure| self.check_reserve().and(Err(failure)))?;
            *formatted = capacity;
        }
        // This comes last, because mkfs discards the whole image.
        if allocated {
            image::fill_holes(&data).doing(action)?;
        }
        Ok(Shape { backing, capacity, allocated })
    }

    fn make_copy(&self, held: &Held, demands: &Demands, range: Range, kind: Kind, id: &str) -> Result<Shape> {
        let admit = |source: &Held, from: Shape, may_share| -> Result<_> {
            demands.met_by(from.backing, self.pool.is_per_node()).map_err(Status::invalid_argument)?;
            let capacity = self.size_for(range, from.capacity)?;
            let allocated = demands.allocated.unwrap_or(from.allocated);
            let cost = if allocated { capacity } else { self.cost_of_copy(source, from.backing, may_share, held)? };
            Ok((Shape { capacity, allocated, ..from }, self.claim(cost)?))
        };
        let (shape, _claim) = match kind {
            Kind::Snapshot => {
                let (source, Snapshot { backing, capacity, allocated, .. }) = self.pool.hold_existing(id)?;
                let admitted = admit(&source, Shape { backing, capacity, allocated }, true)?;
                self.copy_snapshot(&source, backing, held)?;
                admitted
            }
            Kind::Volume => {
                let (source, volume) = self.pool.hold_existing::<Volume>(id)?;
                let Volume { backing, capacity, allocated, .. } = volume;
                let admitted = admit(&source, Shape { backing, capacity, allocated }, !allocated)?;
                self.copy_volume(&source, &volume, held)?;
                admitted
            }
        };
        let data = shape.backing.data_in(&held.dir);
        if shape.backing != Backing::Folder {
            image::extend(&data, shape.capacity).doing(format_args!("grow {}", held.id))?;
        }
        if shape.allocated {
            image::unshare(&data)
                .and_then(|()| image::fill_holes(&data))
                .doing(format_args!("allocate {}", held.id))?;
        }
        Ok(shape)
    }

    /// Chooses an image if this machine can make one and the caller can use it, and otherwise a folder.
    fn choose_backing(&self, demands: &Demands) -> Result<Backing> {
        let (image, possible) = match demands.accesses.iter().any(|access| access.block) {
            true => (Backing::Raw, self.powers.loop_devices),
            false => (Backing::Ext4 { formatted: 0 }, self.powers.images),
        };
        let wants_folder = demands.wanted == WantedBacking::Folder || demands.accesses.iter().any(Access::multi_node);
        let needs_image = demands.wanted == WantedBacking::Image || demands.allocated == Some(true);
        let backing = if image == Backing::Raw || needs_image {
            possible
                .map_err(|why| Status::invalid_argument(format!("Block mode and images are out of reach, as {why}")))?;
            image
        } else if wants_folder || possible.is_err() {
            Backing::Folder
        } else {
            image
        };
        demands.met_by(backing, self.pool.is_per_node()).map_err(Status::invalid_argument)?;
        Ok(backing)
    }

    /// A pool may be promised more than it has, but no volume can be larger than the pool's whole disk.
    fn size_for(&self, range: Range, floor: u64) -> Result<u64> {
        let size = range.at_least(floor)?;
        let total = self.space()?.total;
        if size > total {
            return Err(Status::out_of_range(format!("{size} bytes is more than the pool's whole disk of {total}")));
        }
        Ok(size)
    }

    pub(super) fn delete_volume(&self, request: csi::DeleteVolumeRequest) -> Result<csi::DeleteVolumeResponse> {
        if let Some(id) = self.pool.parse(Kind::Volume, required("volume_id", &request.volume_id)?)? {
            let held = self.pool.hold(id)?;
            if let Some(node) = held.read::<Volume>()?.and_then(|volume| volume.attachments.into_keys().next()) {
                return Err(Status::failed_precondition(format!("{id} is still attached to node {node}")));
            }
            held.delete()?;
            self.room.note_change();
            tracing::info!(%id, "deleted a volume");
        }
        Ok(csi::DeleteVolumeResponse {})
    }

    pub(super) fn controller_modify_volume(
        &self,
        _: csi::ControllerModifyVolumeRequest,
    ) -> Result<csi::ControllerModifyVolumeResponse> {
        Err(Status::unimplemented("a volume of csi-local has no mutable parameters"))
    }

    pub(super) fn controller_expand_volume(
        &self,
        request: csi::ControllerExpandVolumeRequest,
    ) -> Result<csi::ControllerExpandVolumeResponse> {
        let id = required("volume_id", &request.volume_id)?;
        let range = Range::parse(Some(request.capacity_range.ok_or_else(|| missing("capacity_range"))?))?;
        let (held, mut volume) = self.pool.hold_existing::<Volume>(id)?;
        if range.least > volume.capacity {
            let staged = volume.attachments.values().any(|attachment| attachment.staged.is_some());
            if staged && matches!(volume.backing, Backing::Ext4 { .. }) && !self.grows_online() {
                return Err(Status::failed_precondition(format!(
                    "{id} is mounted, and without CAP_SYS_RESOURCE it can grow only while it is not"
                )));
            }
            volume.capacity = self.size_for(range, volume.capacity)?;
            let data = volume.backing.data_in(&held.dir);
            let action = format_args!("grow {id}");
            let cost = if volume.allocated { image::unallocated(&data, volume.capacity).doing(action)? } else { 0 };
            let _claim = self.claim(cost)?;
            if volume.allocated {
                image::extend_in_full(&data, volume.capacity).doing(action)?;
            } else if volume.backing != Backing::Folder {
                image::extend(&data, volume.capacity).doing(action)?;
            }
            held.write(&volume)?;
            self.room.note_change();
        }
        Ok(csi::ControllerExpandVolumeResponse {
            capacity_bytes: signed(volume.capacity),
            node_expansion_required: volume.backing != Backing::Folder,
        })
    }

    pub(super) fn grows_online(&self) -> bool {
        self.powers.online_growth || self.powers.images.is_err()
    }

    pub(super) fn validate_volume_capabilities(
        &self,
        request: csi::ValidateVolumeCapabilitiesRequest,
    ) -> Result<csi::ValidateVolumeCapabilitiesResponse> {
        let csi::ValidateVolumeCapabilitiesRequest {
            volume_id, volume_context, volume_capabilities, parameters, ..
        } = request;
        required("volume_id", &volume_id)?;
        volume_capabilities.first().ok_or_else(|| missing("volume_capabilities"))?;
        let (_, volume) = self.pool.get::<Volume>(&volume_id)?;
        let verdict = Demands::parse(&volume_capabilities, &parameters)
            .map_err(|refusal| refusal.message().to_owned())
            .and_then(|demands| Ok(demands.met_by_volume(&volume, self.pool.is_per_node())?));
        let confirmed =
            csi::validate_volume_capabilities_response::Confirmed { volume_context, volume_capabilities, parameters };
        Ok(csi::ValidateVolumeCapabilitiesResponse {
            confirmed: verdict.is_ok().then_some(confirmed),
            message: verdict.err().unwrap_or_default(),
        })
    }

    pub(super) fn list_volumes(&self, request: csi::ListVolumesRequest) -> Result<csi::ListVolumesResponse> {
        use csi::list_volumes_response::{Entry, VolumeStatus};
        let (page, next_token) = self.pool.page::<Volume>(&request.starting_token, request.max_entries, |_, _| true)?;
        let entries = page.into_iter().map(|(id, volume)| Entry {
            volume: Some(self.describe(id, &volume)),
            status: Some(VolumeStatus { published_node_ids: volume.attachments.into_keys().collect() }),
        });
        Ok(csi::ListVolumesResponse { entries: entries.collect(), next_token })
    }

    pub(super) fn get_capacity(&self, request: csi::GetCapacityRequest) -> Result<csi::GetCapacityResponse> {
        let demands = Demands::parse(&request.volume_capabilities, &request.parameters);
        let demands = demands.ok().filter(|demands| {
            self.choose_backing(demands).is_ok()
                && request.accessible_topology.is_none_or(|topology| self.serves(&topology))
        });
        let space = if demands.is_some() { self.space()? } else { Space::default() };
        let free = self.room.free(&space);
        let largest = if demands.is_some_and(|demands| demands.allocated == Some(true)) { free } else { space.total };
        Ok(csi::GetCapacityResponse { available_capacity: signed(free), maximum_volume_size: Some(signed(largest)) })
    }

    /// Where this instance's volumes can be used; `None` for anywhere.
    pub(super) fn topology(&self) -> Option<csi::Topology> {
        self.pool.is_per_node().then(|| csi::Topology { segments: [(TOPOLOGY_KEY.into(), self.node.clone())].into() })
    }

    fn serves(&self, topology: &csi::Topology) -> bool {
        !self.pool.is_per_node() || topology.segments.get(TOPOLOGY_KEY).is_none_or(|node| *node == self.node)
    }

    fn describe(&self, id: Id, volume: &Volume) -> csi::Volume {
        let source = volume.source.clone().map(|id| match Id::parse(Kind::Snapshot, &id) {
            Some(_) => content::Type::Snapshot(content::SnapshotSource { snapshot_id: id }),
            None => content::Type::Volume(content::VolumeSource { volume_id: id }),
        });
        let backing = if volume.backing == Backing::Folder { "folder" } else { "image" };
        csi::Volume {
            capacity_bytes: signed(volume.capacity),
            volume_id: id.to_string(),
            volume_context: [("backing".into(), backing.into())].into(),
            content_source: source.map(|source| csi::VolumeContentSource { r#type: Some(source) }),
            accessible_topology: self.topology().into_iter().collect(),
        }
    }
}
