//! The controller service's calls.

use super::grpc::Caller;
use super::{Result, at_least, capability, count, exposed, wire};
use crate::api::{
    CallError, Code, ControllerCall, Creation, DiskId, Name, Reply, Request, Size, SnapshotId, StorageNodeId, Strings,
};

const VOLUMES_PER_PAGE: i32 = 500;

pub(super) async fn call(caller: Caller<'_>, call: &ControllerCall) -> Result<Reply> {
    let method = &format!("Controller/{}", call.request.method());
    let volume_id = call.request.disk().map(DiskId::to_string).unwrap_or_default();
    let secrets = exposed(&call.secret);
    let capability = |shape| capability(shape, &call.mount_flags, None);
    match &call.request {
        Request::CreateVolume(creation) => {
            created(caller.call(method, create(creation, capability(&creation.shape), secrets)).await?)
        }
        Request::ValidateVolume { shape, context, parameters, .. } => {
            let request = wire::ValidateVolumeCapabilitiesRequest {
                volume_id,
                volume_context: context.clone(),
                volume_capabilities: vec![capability(shape)],
                parameters: parameters.clone(),
                secrets,
            };
            validated(&caller, &capability(shape), caller.call(method, request).await?)
        }
        Request::DeleteVolume { .. } => {
            caller.call(method, wire::DeleteVolumeRequest { volume_id, secrets }).await.map(|()| Reply::Done)
        }
        Request::Attach { storage_node, shape, read_only, context, .. } => {
            let request = wire::ControllerPublishVolumeRequest {
                volume_id,
                node_id: storage_node.to_string(),
                volume_capability: Some(capability(shape)),
                readonly: *read_only,
                secrets,
                volume_context: context.clone(),
            };
            let reply: wire::ControllerPublishVolumeResponse = caller.call(method, request).await?;
            Ok(Reply::Attached { publish_context: reply.publish_context })
        }
        Request::Detach { storage_node, .. } if storage_node.is_empty() => {
            Err(CallError::NotSent("a detach without a node's id would detach the disk from every node".into()))
        }
        Request::Detach { storage_node, .. } => {
            let request =
                wire::ControllerUnpublishVolumeRequest { volume_id, node_id: storage_node.to_string(), secrets };
            caller.call(method, request).await.map(|()| Reply::Done)
        }
        Request::Grow { capacity, shape, .. } => {
            let request = wire::ControllerExpandVolumeRequest {
                volume_id,
                capacity_range: Some(at_least(*capacity)),
                secrets,
                volume_capability: Some(capability(shape)),
            };
            let reply: wire::ControllerExpandVolumeResponse = caller.call(method, request).await?;
            let capacity = size(reply.capacity_bytes).unwrap_or(*capacity);
            Ok(Reply::Grown { capacity, node_must_grow: reply.node_expansion_required })
        }
        Request::Modify { parameters, .. } => {
            let request =
                wire::ControllerModifyVolumeRequest { volume_id, secrets, mutable_parameters: parameters.clone() };
            caller.call(method, request).await.map(|()| Reply::Done)
        }
        Request::CreateSnapshot { name, parameters, .. } => {
            let name = name.clone();
            let parameters = parameters.clone();
            let request = wire::CreateSnapshotRequest { source_volume_id: volume_id, name, secrets, parameters };
            let reply: wire::CreateSnapshotResponse = caller.call(method, request).await?;
            taken(reply.snapshot.unwrap_or_default())
        }
        Request::FindSnapshot { snapshot } => {
            let request =
                wire::ListSnapshotsRequest { snapshot_id: snapshot.to_string(), secrets, ..Default::default() };
            let reply: wire::ListSnapshotsResponse = caller.call(method, request).await?;
            let mut listed = reply.entries.into_iter().filter_map(|entry| entry.snapshot);
            let absent = || CallError::Answered(Code::NotFound, format!("the plugin lists no snapshot {snapshot}"));
            taken(listed.find(|listed| listed.snapshot_id == **snapshot).ok_or_else(absent)?)
        }
        Request::DeleteSnapshot { snapshot } => {
            let request = wire::DeleteSnapshotRequest { snapshot_id: snapshot.to_string(), secrets };
            caller.call(method, request).await.map(|()| Reply::Done)
        }
        Request::FreeSpace { place, parameters } => {
            let request = wire::GetCapacityRequest {
                volume_capabilities: Vec::new(),
                parameters: parameters.clone(),
                accessible_topology: (!place.is_empty()).then(|| wire::Topology { segments: place.clone() }),
            };
            let reply: wire::GetCapacityResponse = caller.call(method, request).await?;
            let bytes = |number| Size::from_bytes(count(number));
            Ok(Reply::FreeSpace {
                free: bytes(reply.available_capacity),
                largest: reply.maximum_volume_size.map(bytes),
            })
        }
        Request::ListPublished { token } => {
            let request = wire::ListVolumesRequest { max_entries: VOLUMES_PER_PAGE, starting_token: token.clone() };
            caller.expecting_a_list().call(method, request).await.map(published)
        }
    }
}

fn create(creation: &Creation, capability: wire::VolumeCapability, secrets: Strings) -> wire::CreateVolumeRequest {
    use wire::volume_content_source::{SnapshotSource, Type, VolumeSource};
    let snapshot =
        creation.from_snapshot.as_deref().map(|id| Type::Snapshot(SnapshotSource { snapshot_id: id.into() }));
    let disk = creation.from_disk.as_deref().map(|id| Type::Volume(VolumeSource { volume_id: id.into() }));
    let places: Vec<_> = creation.requisite.iter().cloned().map(|segments| wire::Topology { segments }).collect();
    wire::CreateVolumeRequest {
        name: creation.name.clone(),
        capacity_range: creation.capacity.map(at_least),
        volume_capabilities: vec![capability],
        parameters: creation.parameters.clone(),
        mutable_parameters: creation.mutable_parameters.clone(),
        secrets,
        volume_content_source: snapshot.or(disk).map(|source| wire::VolumeContentSource { r#type: Some(source) }),
        accessibility_requirements: (!places.is_empty())
            .then(|| wire::TopologyRequirement { requisite: places.clone(), preferred: places }),
    }
}

fn created(reply: wire::CreateVolumeResponse) -> Result<Reply> {
    let volume = reply.volume.unwrap_or_default();
    Ok(Reply::Volume {
        disk: DiskId::new(id(volume.volume_id)?),
        capacity: size(volume.capacity_bytes),
        context: volume.volume_context,
        topology: volume.accessible_topology.into_iter().map(|topology| topology.segments).collect(),
        has_source: volume.content_source.is_some_and(|source| source.r#type.is_some()),
    })
}

fn validated(
    caller: &Caller<'_>,
    asked: &wire::VolumeCapability,
    reply: wire::ValidateVolumeCapabilitiesResponse,
) -> Result<Reply> {
    // Some drivers confirm with the access mode alone, so only what they state is compared.
    let agrees = |stated: &wire::VolumeCapability| {
        let kind = |capability: &wire::VolumeCapability| capability.access_type.as_ref().map(std::mem::discriminant);
        stated.access_mode == asked.access_mode && (stated.access_type.is_none() || kind(stated) == kind(asked))
    };
    match reply.confirmed.map(|confirmed| confirmed.volume_capabilities) {
        Some(stated) if stated.is_empty() || stated.iter().any(agrees) => Ok(Reply::Done),
        _ if reply.message.is_empty() => {
            Err(CallError::Answered(Code::InvalidArgument, "the plugin does not confirm this mode for the disk".into()))
        }
        _ => Err(CallError::Answered(Code::InvalidArgument, caller.quote(&reply.message))),
    }
}

fn taken(snapshot: wire::Snapshot) -> Result<Reply> {
    Ok(Reply::Snapshot {
        snapshot: SnapshotId::new(id(snapshot.snapshot_id)?),
        size: size(snapshot.size_bytes),
        ready: snapshot.ready_to_use,
    })
}

fn published(reply: wire::ListVolumesResponse) -> Reply {
    let disks = reply.entries.into_iter().filter_map(|entry| {
        let nodes = entry.status.unwrap_or_default().published_node_ids;
        Some((DiskId::new(entry.volume?.volume_id), nodes.into_iter().map(StorageNodeId::new).collect()))
    });
    Reply::Published { disks: disks.collect(), next: reply.next_token }
}

fn id(text: String) -> Result<Name> {
    if text.is_empty() { Err(CallError::unusable("it has no id")) } else { Ok(text.into()) }
}

/// In CSI, a size of zero means that the size is unknown.
fn size(bytes: i64) -> Option<Size> {
    (bytes > 0).then(|| Size::from_bytes(count(bytes)))
}
