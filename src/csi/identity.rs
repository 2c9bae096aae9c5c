//! Probe, and the calls that make up a fingerprint.

use super::grpc::Caller;
use super::{Result, count, wire};
use crate::api::{
    CallError, Capability, Code, Fingerprint, LaterCapability, PluginType, SNAPSHOT_COST_KEY, StorageNode,
    StorageNodeId,
};

/// CSI's limit on a node's id.
const MAX_NODE_ID_BYTES: usize = 256;

/// What one of a plugin's services advertises.
#[derive(Default)]
struct Advertised {
    capabilities: Vec<Capability>,
    later: Vec<LaterCapability>,
}

pub(super) async fn probe(caller: Caller<'_>) -> Result<bool> {
    let reply: wire::ProbeResponse = caller.call("Identity/Probe", wire::ProbeRequest {}).await?;
    Ok(reply.ready.unwrap_or(true))
}

pub(super) async fn fingerprint(caller: Caller<'_>, role: PluginType) -> Result<Fingerprint> {
    let info = caller.call::<wire::GetPluginInfoResponse>("Identity/GetPluginInfo", wire::GetPluginInfoRequest {});
    let own = async {
        let mut advertised = Advertised { capabilities: of_plugin(&caller).await?, later: Vec::new() };
        if role.serves_controller() && advertised.capabilities.contains(&Capability::ControllerService) {
            let controller = of_controller(&caller).await?;
            advertised.capabilities.extend(controller.capabilities);
            advertised.later = controller.later;
        }
        Ok(advertised)
    };
    let node = async {
        match role.serves_node() {
            true => futures::try_join!(of_node(&caller), storage_node(&caller)).map(Some),
            false => Ok(None),
        }
    };
    let (info, own, node) = futures::try_join!(info, own, node)?;
    let (of_node, node) = node.unzip();
    let of_node = of_node.unwrap_or_default();
    Ok(Fingerprint {
        provider: caller.quote(&info.name).into(),
        version: caller.quote(&info.vendor_version).into(),
        capabilities: own.capabilities.into_iter().chain(of_node.capabilities).collect(),
        later_capabilities: own.later.into_iter().chain(of_node.later).collect(),
        node,
        snapshot_cost: info.manifest.get(SNAPSHOT_COST_KEY).map(|cost| caller.quote(cost)).unwrap_or_default(),
    })
}

async fn of_plugin(caller: &Caller<'_>) -> Result<Vec<Capability>> {
    use wire::plugin_capability::{Type, service, volume_expansion};
    let reply: wire::GetPluginCapabilitiesResponse =
        caller.call("Identity/GetPluginCapabilities", wire::GetPluginCapabilitiesRequest {}).await?;
    let known = reply.capabilities.into_iter().filter_map(|capability| match capability.r#type? {
        Type::Service(service) => match service.r#type() {
            service::Type::ControllerService => Some(Capability::ControllerService),
            service::Type::VolumeAccessibilityConstraints => Some(Capability::Topology),
            _ => None,
        },
        Type::VolumeExpansion(expansion) => match expansion.r#type() {
            volume_expansion::Type::Online => Some(Capability::GrowOnline),
            volume_expansion::Type::Offline => Some(Capability::GrowOffline),
            volume_expansion::Type::Unknown => None,
        },
    });
    Ok(known.collect())
}

async fn of_controller(caller: &Caller<'_>) -> Result<Advertised> {
    use wire::controller_service_capability::{Type, rpc};
    let reply: wire::ControllerGetCapabilitiesResponse =
        caller.call("Controller/ControllerGetCapabilities", wire::ControllerGetCapabilitiesRequest {}).await?;
    let listed: Vec<_> =
        reply.capabilities.iter().filter_map(|listed| listed.r#type).map(|Type::Rpc(rpc)| rpc.r#type()).collect();
    let known = listed.iter().filter_map(|rpc| match rpc {
        rpc::Type::CreateDeleteVolume => Some(Capability::CreateDelete),
        rpc::Type::PublishUnpublishVolume => Some(Capability::Attach),
        rpc::Type::PublishReadonly => Some(Capability::AttachReadOnly),
        rpc::Type::CreateDeleteSnapshot => Some(Capability::Snapshot),
        rpc::Type::ListSnapshots => Some(Capability::ListSnapshots),
        rpc::Type::CloneVolume => Some(Capability::Clone),
        rpc::Type::ExpandVolume => Some(Capability::ControllerGrow),
        rpc::Type::SingleNodeMultiWriter => Some(Capability::ControllerMultiWriter),
        rpc::Type::ListVolumesPublishedNodes if listed.contains(&rpc::Type::ListVolumes) => {
            Some(Capability::ListPublishedNodes)
        }
        _ => None,
    });
    let later = listed.iter().filter_map(|rpc| match rpc {
        rpc::Type::GetCapacity => Some(LaterCapability::FreeSpace),
        rpc::Type::ModifyVolume => Some(LaterCapability::Modify),
        _ => None,
    });
    Ok(Advertised { capabilities: known.collect(), later: later.collect() })
}

async fn of_node(caller: &Caller<'_>) -> Result<Advertised> {
    use wire::node_service_capability::{Type, rpc};
    let reply: wire::NodeGetCapabilitiesResponse =
        caller.call("Node/NodeGetCapabilities", wire::NodeGetCapabilitiesRequest {}).await?;
    let listed: Vec<_> =
        reply.capabilities.iter().filter_map(|listed| listed.r#type).map(|Type::Rpc(rpc)| rpc.r#type()).collect();
    let known = listed.iter().filter_map(|rpc| match rpc {
        rpc::Type::StageUnstageVolume => Some(Capability::Stage),
        rpc::Type::GetVolumeStats => Some(Capability::Usage),
        rpc::Type::ExpandVolume => Some(Capability::NodeGrow),
        rpc::Type::SingleNodeMultiWriter => Some(Capability::NodeMultiWriter),
        _ => None,
    });
    let later = listed.contains(&rpc::Type::VolumeMountGroup).then_some(LaterCapability::MountGroup);
    Ok(Advertised { capabilities: known.collect(), later: later.into_iter().collect() })
}

async fn storage_node(caller: &Caller<'_>) -> Result<StorageNode> {
    let info: wire::NodeGetInfoResponse = match caller.call("Node/NodeGetInfo", wire::NodeGetInfoRequest {}).await {
        // Only a plugin with an attach step is required to implement NodeGetInfo.
        Err(CallError::Answered(Code::Unimplemented, _)) => return Ok(StorageNode::default()),
        reply => reply?,
    };
    if info.node_id.len() > MAX_NODE_ID_BYTES {
        return Err(CallError::unusable(&format!("the node's id is longer than {MAX_NODE_ID_BYTES} bytes")));
    }
    Ok(StorageNode {
        id: StorageNodeId::new(info.node_id),
        topology: info.accessible_topology.unwrap_or_default().segments,
        max_volumes: count(info.max_volumes_per_node),
    })
}
