//! Creates, grows, lists and deletes volumes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use tonic::Status;

use super::Driver;
use super::error::{Doing, Result};
use super::host::{Space, copy, ext4};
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
        only_parameters(parameters, &["backing"])?;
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
}

impl Demands {
    fn parse(capabilities: &[csi::VolumeCapability], parameters: &BTreeMap<String, String>) -> Result<Demands> {
        let accesses = capabilities.iter().map(|capability| Access::parse(Some(capability))).collect::<Result<_>>()?;
        Ok(Demands { accesses, wanted: WantedBacking::parse(parameters)? })
    }

    fn met_by(&self, backing: Backing, per_node: bool) -> Result<(), &'static str> {
        match (self.wanted, backing) {
            (WantedBacking::Image, Backing::Folder) => {
                Err("the parameter `backing` asks for an image, but the data is a folder")
            }
            (WantedBacking::Folder, Backing::Ext4 { .. } | Backing::Raw) => {
                Err("the parameter `backing` asks for a folder, but the data is an image")
            }
            _ => self.accesses.iter().try_for_each(|access| access.fits(backing, per_node)),
        }
    }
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
                    && demands.met_by(found.backing, self.pool.is_per_node()).is_ok();
                if !same {
                    return Err(Status::already_exists(format!("{name:?} exists with another size, mode or source")));
                }
                found
            }
            None => held.create(|| {
                let (backing, capacity) = match &source {
                    None => self.make_empty(&held, &demands, range)?,
                    Some((kind, id)) => self.make_copy(&held, &demands, range, *kind, id)?,
                };
                tracing::info!(id = %held.id, name, capacity, ?backing, "created a volume");
                let source = source.map(|(_, id)| id);
                Ok(Volume { name: name.to_owned(), capacity, backing, source, attachments: BTreeMap::new() })
            })?,
        };
        Ok(csi::CreateVolumeResponse { volume: Some(self.describe(held.id, &volume)) })
    }

    fn make_empty(&self, held: &Held, demands: &Demands, range: Range) -> Result<(Backing, u64)> {
        let mut backing = self.choose_backing(demands)?;
        let smallest = if matches!(backing, Backing::Ext4 { .. }) { ext4::MIN_SIZE } else { 1 };
        let unasked = if range.least == 0 { DEFAULT_CAPACITY.min(range.most) } else { 0 };
        let capacity = self.size_for(range, smallest.max(unasked))?;
        let data = backing.data_in(&held.dir);
        let action = format_args!("create {}", data.display());
        if backing == Backing::Folder {
            fs::create_dir(&data).doing(action)?;
        } else {
            copy::create_private(&data).and_then(|_| extend_image(&data, capacity)).doing(action)?;
        }
        if let Backing::Ext4 { formatted } = &mut backing {
            ext4::format(&data).doing(action)?;
            *formatted = capacity;
        }
        Ok((backing, capacity))
    }

    fn make_copy(&self, held: &Held, demands: &Demands, range: Range, kind: Kind, id: &str) -> Result<(Backing, u64)> {
        let admit = |backing, capacity| {
            demands.met_by(backing, self.pool.is_per_node()).map_err(Status::invalid_argument)?;
            self.size_for(range, capacity)
        };
        let (backing, capacity) = match kind {
            Kind::Snapshot => {
                let (source, Snapshot { backing, capacity, .. }) = self.pool.hold_existing(id)?;
                let capacity = admit(backing, capacity)?;
                self.copy_snapshot(&source, backing, held)?;
                (backing, capacity)
            }
            Kind::Volume => {
                let (source, volume) = self.pool.hold_existing::<Volume>(id)?;
                let capacity = admit(volume.backing, volume.capacity)?;
                self.copy_volume(&source, &volume, held)?;
                (volume.backing, capacity)
            }
        };
        if backing != Backing::Folder {
            extend_image(&backing.data_in(&held.dir), capacity).doing(format_args!("grow {}", held.id))?;
        }
        Ok((backing, capacity))
    }

    /// Chooses an image if this machine can make one and the caller can use it, and otherwise a folder.
    fn choose_backing(&self, demands: &Demands) -> Result<Backing> {
        let (image, possible) = match demands.accesses.iter().any(|access| access.block) {
            true => (Backing::Raw, self.powers.loop_devices),
            false => (Backing::Ext4 { formatted: 0 }, self.powers.images),
        };
        let wants_folder = demands.wanted == WantedBacking::Folder || demands.accesses.iter().any(Access::multi_node);
        let backing = if image == Backing::Raw || demands.wanted == WantedBacking::Image {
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

    /// Space is used only as data is written, so a volume is refused only if it is larger than the pool's whole disk.
    fn size_for(&self, range: Range, floor: u64) -> Result<u64> {
        let size = range.at_least(floor)?;
        let total = self.space()?.total;
        if size > total {
            return Err(Status::out_of_range(format!("{size} bytes is more than the pool's whole disk of {total}")));
        }
        Ok(size)
    }

    pub(super) fn space(&self) -> Result<Space> {
        Space::of(self.pool.root()).doing("measure the pool")
    }

    pub(super) fn delete_volume(&self, request: csi::DeleteVolumeRequest) -> Result<csi::DeleteVolumeResponse> {
        if let Some(id) = self.pool.parse(Kind::Volume, required("volume_id", &request.volume_id)?)? {
            let held = self.pool.hold(id)?;
            if let Some(node) = held.read::<Volume>()?.and_then(|volume| volume.attachments.into_keys().next()) {
                return Err(Status::failed_precondition(format!("{id} is still attached to node {node}")));
            }
            held.delete()?;
            tracing::info!(%id, "deleted a volume");
        }
        Ok(csi::DeleteVolumeResponse {})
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
            if volume.backing != Backing::Folder {
                extend_image(&volume.backing.data_in(&held.dir), volume.capacity).doing(format_args!("grow {id}"))?;
            }
            held.write(&volume)?;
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
            .and_then(|demands| Ok(demands.met_by(volume.backing, self.pool.is_per_node())?));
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
        let possible = demands.and_then(|demands| self.choose_backing(&demands)).is_ok()
            && request.accessible_topology.is_none_or(|topology| self.serves(&topology));
        let space = if possible { self.space()? } else { Space::default() };
        Ok(csi::GetCapacityResponse {
            available_capacity: signed(space.available),
            maximum_volume_size: Some(signed(space.total)),
        })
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

/// Never shortens the image. A crash may have left it longer than its record says, and a file
/// system may span all of it.
fn extend_image(path: &Path, capacity: u64) -> io::Result<()> {
    let image = File::options().write(true).open(path)?;
    image.set_len(capacity.next_multiple_of(4096).max(image.metadata()?.len()))?;
    image.sync_all()
}
