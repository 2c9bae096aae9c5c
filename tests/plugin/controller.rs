//! The controller service. Calls that change something run with the cloud locked.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;
use std::time::SystemTime;

use berth::proto::csi::volume_content_source::Type as Source;
use berth::proto::csi::{
    ControllerExpandVolumeRequest, ControllerExpandVolumeResponse, ControllerGetCapabilitiesRequest,
    ControllerGetCapabilitiesResponse, ControllerModifyVolumeRequest, ControllerModifyVolumeResponse,
    ControllerPublishVolumeRequest, ControllerPublishVolumeResponse, ControllerServiceCapability,
    ControllerUnpublishVolumeRequest, ControllerUnpublishVolumeResponse, CreateSnapshotRequest, CreateSnapshotResponse,
    CreateVolumeRequest, CreateVolumeResponse, DeleteSnapshotRequest, DeleteSnapshotResponse, DeleteVolumeRequest,
    DeleteVolumeResponse, GetCapacityRequest, GetCapacityResponse, ListSnapshotsRequest, ListSnapshotsResponse,
    ListVolumesRequest, ListVolumesResponse, Snapshot, TopologyRequirement, ValidateVolumeCapabilitiesRequest,
    ValidateVolumeCapabilitiesResponse, Volume, controller_service_capability, list_snapshots_response,
    list_volumes_response, validate_volume_capabilities_response,
};
use tonic::{Code, Status};

use crate::calls::{is_multi_node, mode_of};
use crate::cloud::{self, Disk, ZONE_KEY};
use crate::node::{NODE_ID_PREFIX, device_context, topology};
use crate::{Flaw, Plugin, Result};

pub fn disk_id(name: &str) -> String {
    if name.is_empty() { String::new() } else { format!("disk-{name}") }
}

pub fn snapshot_id(name: &str) -> String {
    if name.is_empty() { String::new() } else { format!("snap-{name}") }
}

impl Plugin {
    pub fn controller_get_capabilities(
        &self,
        _: ControllerGetCapabilitiesRequest,
    ) -> Result<ControllerGetCapabilitiesResponse> {
        use controller_service_capability::rpc::Type::{
            CloneVolume, CreateDeleteSnapshot, CreateDeleteVolume, ExpandVolume, GetCapacity, ListSnapshots,
            ListVolumes, ListVolumesPublishedNodes, ModifyVolume, PublishUnpublishVolume, SingleNodeMultiWriter,
        };
        use controller_service_capability::{Rpc, Type};
        let options = &self.options;
        let table = [
            (true, &[CreateDeleteVolume][..]),
            (!options.no_attach, &[PublishUnpublishVolume]),
            (options.list_published, &[ListVolumes, ListVolumesPublishedNodes]),
            (!options.no_snapshots, &[CreateDeleteSnapshot, ListSnapshots, CloneVolume]),
            (!options.no_growth, &[ExpandVolume]),
            (options.pools, &[GetCapacity]),
            (options.modify, &[ModifyVolume]),
            (!options.no_single_node_modes, &[SingleNodeMultiWriter]),
        ];
        let offered = table.into_iter().filter(|(offered, _)| *offered).flat_map(|(_, kinds)| kinds);
        let wrap = |kind: &_| ControllerServiceCapability { r#type: Some(Type::Rpc(Rpc { r#type: i32::from(*kind) })) };
        Ok(ControllerGetCapabilitiesResponse { capabilities: offered.map(wrap).collect() })
    }

    pub fn create_volume(&self, request: CreateVolumeRequest) -> Result<CreateVolumeResponse> {
        let id = disk_id(&request.name);
        self.vet_mutable(&request.mutable_parameters)?;
        let wanted = request.capacity_range.unwrap_or_default().required_bytes;
        let source = request.volume_content_source.clone().and_then(|source| source.r#type);
        let source_id = source.as_ref().map(|source| match source {
            Source::Snapshot(snapshot) => snapshot.snapshot_id.clone(),
            Source::Volume(volume) => volume.volume_id.clone(),
        });
        let disk = match self.cloud.disk(&id) {
            Some(disk) if disk.bytes >= wanted && disk.source == source_id && disk.parameters == request.parameters => {
                disk
            }
            Some(_) => return Err(self.foul(Code::AlreadyExists, format!("{id} was asked for again, differently"))),
            None => {
                let zone = self.zone_for(&id, request.accessibility_requirements)?;
                let flaw = if let Some(Source::Snapshot(_)) = source { Flaw::EmptyRestore } else { Flaw::EmptyClone };
                let least = source.map(|source| self.size_of(&source)).transpose()?;
                let bytes = if wanted > 0 { wanted } else { least.unwrap_or(1 << 30) };
                if Some(bytes) < least {
                    return Err(Status::out_of_range(format!("{id} would be smaller than its source")));
                }
                self.fill(&id, source_id.as_deref().filter(|_| !self.has(flaw)))?;
                if self.has(Flaw::SecondHand) {
                    fs::write(self.cloud.data(&id).join("ledger"), "precious")?;
                }
                let context = [("disk".into(), id.clone())].into();
                let source = source_id;
                let parameters = request.parameters;
                let disk =
                    Disk { id, bytes, usable_bytes: bytes, zone, source, parameters, context, ..Disk::default() };
                let disk = Disk { mutable_parameters: request.mutable_parameters, ..disk };
                self.save(&disk);
                disk
            }
        };
        let volume_id = format!("{}{}", disk.id, self.cloud.script().id_suffix);
        Ok(CreateVolumeResponse {
            volume: Some(Volume { volume_id, content_source: request.volume_content_source, ..volume(disk) }),
        })
    }

    fn vet_mutable(&self, parameters: &BTreeMap<String, String>) -> Result<()> {
        self.demand(parameters.is_empty() || self.options.modify, Code::InvalidArgument, "no parameter is mutable")?;
        match parameters.iter().find(|(key, value)| *key != "iops" || value.parse::<u32>().is_err()) {
            Some((key, value)) => Err(Status::invalid_argument(format!("{key} cannot be {value}"))),
            None => Ok(()),
        }
    }

    pub fn controller_modify_volume(
        &self,
        request: ControllerModifyVolumeRequest,
    ) -> Result<ControllerModifyVolumeResponse> {
        self.vet_mutable(&request.mutable_parameters)?;
        let mut disk = self.disk(&request.volume_id)?;
        disk.mutable_parameters.extend(request.mutable_parameters);
        self.save(&disk);
        Ok(ControllerModifyVolumeResponse {})
    }

    fn zone_for(&self, id: &str, requirement: Option<TopologyRequirement>) -> Result<Option<String>> {
        let Some(TopologyRequirement { requisite, preferred }) = requirement else {
            return Ok(self.options.zone.clone());
        };
        let invalid = Code::InvalidArgument;
        self.demand(self.options.zone.is_some(), invalid, format_args!("{id} has a topology, which is not offered"))?;
        let within = requisite.is_empty() || preferred.iter().all(|topology| requisite.contains(topology));
        self.demand(within, invalid, format_args!("{id} prefers a topology that it does not allow"))?;
        let mut zones = preferred.iter().chain(&requisite).filter_map(|topology| topology.segments.get(ZONE_KEY));
        let zone = zones.find(|zone| !self.options.local_disks || Some(*zone) == self.options.zone.as_ref());
        let unusable = || self.foul(Code::ResourceExhausted, format!("{id} names no zone that this instance serves"));
        zone.cloned().map(Some).ok_or_else(unusable)
    }

    fn size_of(&self, source: &Source) -> Result<i64> {
        self.demand(!self.options.no_snapshots, Code::InvalidArgument, "a content source is not offered")?;
        let id = match source {
            Source::Volume(volume) => return Ok(self.disk(&volume.volume_id)?.bytes),
            Source::Snapshot(snapshot) => &snapshot.snapshot_id,
        };
        let snapshot =
            self.cloud.snapshot(id).ok_or_else(|| Status::not_found(format!("there is no snapshot {id}")))?;
        self.demand(snapshot.ready, Code::Unavailable, format_args!("{id} was restored before it was ready"))?;
        Ok(snapshot.bytes)
    }

    fn fill(&self, id: &str, source: Option<&str>) -> Result<()> {
        let Some(source) = source else { return Ok(fs::create_dir_all(self.cloud.data(id))?) };
        let copied = Command::new("cp").arg("-aT").arg(self.cloud.data(source)).arg(self.cloud.data(id)).status()?;
        if copied.success() { Ok(()) } else { Err(Status::internal(format!("copying {source} failed"))) }
    }

    fn erase(&self, shelf: &str, id: &str) -> Result<()> {
        let record = self.cloud.dir().join(shelf).join(id);
        if record.exists() {
            fs::remove_file(record)?;
            fs::remove_dir_all(self.cloud.data(id))?;
        }
        Ok(())
    }

    /// The nodes that have `disk` staged or published, other than dead ones.
    fn users_of(&self, disk: &Disk) -> Vec<String> {
        let dead = self.cloud.script().dead_nodes;
        let nodes = disk.staged.keys().chain(disk.published.iter().map(|mount| &mount.node));
        nodes.filter(|node| !dead.contains(*node)).cloned().collect()
    }

    pub fn delete_volume(&self, request: DeleteVolumeRequest) -> Result<DeleteVolumeResponse> {
        let id = &request.volume_id;
        let idle = self.cloud.disk(id).is_none_or(|disk| disk.attached.is_empty() && self.users_of(&disk).is_empty());
        self.demand(idle, Code::FailedPrecondition, format_args!("{id} was deleted while in use"))?;
        self.erase("disks", id).map(|()| DeleteVolumeResponse {})
    }

    pub fn controller_publish_volume(
        &self,
        request: ControllerPublishVolumeRequest,
    ) -> Result<ControllerPublishVolumeResponse> {
        let id = &request.volume_id;
        let node = request.node_id.trim_start_matches(NODE_ID_PREFIX);
        let mut disk = self.disk(id)?;
        self.expect_context(&disk, &request.volume_context)?;
        self.demand(!request.readonly, Code::InvalidArgument, "a read-only attach is not offered")?;
        if !disk.attached.contains(node) {
            let free = disk.attached.is_empty() || is_multi_node(mode_of(&request.volume_capability));
            let others = &disk.attached;
            self.demand(free, Code::FailedPrecondition, format_args!("{id} was attached to {node} beside {others:?}"))?;
            let limit = usize::from(self.options.max_volumes);
            let room = limit == 0 || self.cloud.disks().iter().filter(|it| it.attached.contains(node)).count() < limit;
            self.demand(room, Code::ResourceExhausted, format_args!("{id} was attached to {node}, which is full"))?;
            disk.attached.insert(node.into());
            self.save(&disk);
        }
        Ok(ControllerPublishVolumeResponse { publish_context: device_context(id, node) })
    }

    pub fn controller_unpublish_volume(
        &self,
        request: ControllerUnpublishVolumeRequest,
    ) -> Result<ControllerUnpublishVolumeResponse> {
        let node = request.node_id.trim_start_matches(NODE_ID_PREFIX);
        if let Some(mut disk) = self.cloud.disk(&request.volume_id) {
            // Like a real cloud, it pulls the disk all the same.
            if disk.attached.remove(node) && self.users_of(&disk).iter().any(|user| user == node) {
                self.foul(Code::FailedPrecondition, format!("{} was detached from {node} while mounted", disk.id));
            }
            if self.has(Flaw::Forgetful) {
                fs::remove_dir_all(self.cloud.data(&disk.id))?;
                self.fill(&disk.id, None)?;
            }
            self.save(&disk);
        }
        Ok(ControllerUnpublishVolumeResponse {})
    }

    pub fn validate_volume_capabilities(
        &self,
        request: ValidateVolumeCapabilitiesRequest,
    ) -> Result<ValidateVolumeCapabilitiesResponse> {
        self.disk(&request.volume_id)?;
        let confirmed = validate_volume_capabilities_response::Confirmed {
            volume_context: request.volume_context,
            volume_capabilities: request.volume_capabilities,
            parameters: request.parameters,
        };
        Ok(ValidateVolumeCapabilitiesResponse { confirmed: Some(confirmed), message: String::new() })
    }

    /// Pages are short, so that a caller who ignores `next_token` is found out.
    pub fn list_volumes(&self, request: ListVolumesRequest) -> Result<ListVolumesResponse> {
        use list_volumes_response::{Entry, VolumeStatus};
        let mut rest = self.cloud.disks().into_iter().filter(|disk| disk.id >= request.starting_token);
        let entries = rest.by_ref().take(if request.max_entries == 1 { 1 } else { 2 }).map(|disk| {
            let published_node_ids = disk.attached.iter().map(|node| format!("{NODE_ID_PREFIX}{node}")).collect();
            Entry { volume: Some(volume(disk)), status: Some(VolumeStatus { published_node_ids }) }
        });
        Ok(ListVolumesResponse { entries: entries.collect(), next_token: rest.next().unwrap_or_default().id })
    }

    pub fn get_capacity(&self, request: GetCapacityRequest) -> Result<GetCapacityResponse> {
        let asked = request.accessible_topology.and_then(|mut topology| topology.segments.remove(ZONE_KEY));
        let zone = asked.or(self.options.zone.clone());
        let is_near = !self.options.local_disks || zone == self.options.zone;
        self.demand(is_near, Code::InvalidArgument, "GetCapacity went to another zone's instance")?;
        let size = zone.as_ref().and_then(|zone| self.cloud.script().pools.remove(zone)).unwrap_or(0);
        let used: i64 = self.cloud.disks().iter().filter(|disk| disk.zone == zone).map(|disk| disk.bytes).sum();
        Ok(GetCapacityResponse { available_capacity: (size - used).max(0), maximum_volume_size: None })
    }

    pub fn create_snapshot(&self, request: CreateSnapshotRequest) -> Result<CreateSnapshotResponse> {
        let id = snapshot_id(&request.name);
        let disk = request.source_volume_id;
        let taken = match self.cloud.snapshot(&id) {
            Some(taken) if taken.disk == disk => taken,
            Some(_) => return Err(self.foul(Code::AlreadyExists, format!("{id} was asked for again, of {disk}"))),
            None => {
                let bytes = self.disk(&disk)?.bytes;
                let ready = !self.options.slow_snapshots;
                self.fill(&id, Some(&disk))?;
                let taken = cloud::Snapshot { id, disk, bytes, taken: SystemTime::now(), ready };
                self.cloud.put("snapshots", &taken.id, &taken);
                taken
            }
        };
        Ok(CreateSnapshotResponse { snapshot: Some(snapshot(taken)) })
    }

    pub fn delete_snapshot(&self, request: DeleteSnapshotRequest) -> Result<DeleteSnapshotResponse> {
        self.erase("snapshots", &request.snapshot_id).map(|()| DeleteSnapshotResponse {})
    }

    pub fn list_snapshots(&self, request: ListSnapshotsRequest) -> Result<ListSnapshotsResponse> {
        let mut all = self.cloud.snapshots();
        all.retain(|it| request.snapshot_id.is_empty() || it.id == request.snapshot_id);
        all.retain(|it| request.source_volume_id.is_empty() || it.disk == request.source_volume_id);
        let entries = all.into_iter().map(|it| list_snapshots_response::Entry { snapshot: Some(snapshot(it)) });
        Ok(ListSnapshotsResponse { entries: entries.collect(), next_token: String::new() })
    }

    pub fn controller_expand_volume(
        &self,
        request: ControllerExpandVolumeRequest,
    ) -> Result<ControllerExpandVolumeResponse> {
        let id = &request.volume_id;
        let wanted = request.capacity_range.unwrap_or_default().required_bytes;
        self.demand(wanted > 0, Code::InvalidArgument, format_args!("{id} was grown to no size"))?;
        let mut disk = self.disk(id)?;
        if wanted > disk.bytes {
            let allowed = !self.options.offline_growth || (disk.attached.is_empty() && self.users_of(&disk).is_empty());
            self.demand(allowed, Code::FailedPrecondition, format_args!("{id} was grown while in use"))?;
            disk.bytes = wanted;
            self.save(&disk);
        }
        Ok(ControllerExpandVolumeResponse { capacity_bytes: disk.bytes, node_expansion_required: true })
    }
}

fn volume(disk: Disk) -> Volume {
    Volume {
        volume_id: disk.id,
        capacity_bytes: disk.bytes,
        volume_context: disk.context,
        accessible_topology: topology(disk.zone).into_iter().collect(),
        content_source: None,
    }
}

fn snapshot(taken: cloud::Snapshot) -> Snapshot {
    Snapshot {
        snapshot_id: taken.id,
        source_volume_id: taken.disk,
        size_bytes: taken.bytes,
        creation_time: Some(taken.taken.into()),
        ready_to_use: taken.ready,
    }
}
