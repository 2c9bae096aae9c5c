//! Routes each gRPC call, with the fields to log, to the method of its name. Also the identity service.

use std::sync::Arc;

use berth::proto::csi::{
    ControllerExpandVolumeRequest, ControllerExpandVolumeResponse, ControllerGetCapabilitiesRequest,
    ControllerGetCapabilitiesResponse, ControllerModifyVolumeRequest, ControllerModifyVolumeResponse,
    ControllerPublishVolumeRequest, ControllerPublishVolumeResponse, ControllerUnpublishVolumeRequest,
    ControllerUnpublishVolumeResponse, CreateSnapshotRequest, CreateSnapshotResponse, CreateVolumeRequest,
    CreateVolumeResponse, DeleteSnapshotRequest, DeleteSnapshotResponse, DeleteVolumeRequest, DeleteVolumeResponse,
    GetCapacityRequest, GetCapacityResponse, GetPluginCapabilitiesRequest, GetPluginCapabilitiesResponse,
    GetPluginInfoRequest, GetPluginInfoResponse, ListSnapshotsRequest, ListSnapshotsResponse, ListVolumesRequest,
    ListVolumesResponse, NodeExpandVolumeRequest, NodeExpandVolumeResponse, NodeGetCapabilitiesRequest,
    NodeGetCapabilitiesResponse, NodeGetInfoRequest, NodeGetInfoResponse, NodeGetVolumeStatsRequest,
    NodeGetVolumeStatsResponse, NodePublishVolumeRequest, NodePublishVolumeResponse, NodeStageVolumeRequest,
    NodeStageVolumeResponse, NodeUnpublishVolumeRequest, NodeUnpublishVolumeResponse, NodeUnstageVolumeRequest,
    NodeUnstageVolumeResponse, PluginCapability, ProbeRequest, ProbeResponse, ValidateVolumeCapabilitiesRequest,
    ValidateVolumeCapabilitiesResponse, controller_server, identity_server, node_server, plugin_capability,
};
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response};

use crate::calls::Facts;
use crate::cloud::Rpc;
use crate::controller::{disk_id, snapshot_id};
use crate::{Plugin, Result};

#[derive(Clone)]
struct Routes(Arc<Plugin>);

pub async fn serve(plugin: Plugin, listener: UnixListener) -> anyhow::Result<()> {
    let routes = Routes(Arc::new(plugin));
    let server = tonic::transport::Server::builder()
        .add_service(node_server::NodeServer::new(routes.clone()))
        .add_service(controller_server::ControllerServer::new(routes.clone()))
        .add_service(identity_server::IdentityServer::new(routes));
    Ok(server.serve_with_incoming(UnixListenerStream::new(listener)).await?)
}

macro_rules! routes {
    ($service:path; $($rpc:ident $method:ident($in:ty) -> $out:ty: |$r:ident| { $($fact:ident: $value:expr),* })*) => {
        #[tonic::async_trait]
        impl $service for Routes {$(
            async fn $method(&self, request: Request<$in>) -> Result<Response<$out>> {
                let $r = request.get_ref().clone();
                #[allow(clippy::needless_update)]
                let facts = Facts { $($fact: $value.into(),)* ..Facts::default() };
                self.0.call(Rpc::$rpc, facts, request, Plugin::$method).await
            }
        )*}
    };
}

routes! {
    identity_server::Identity;
    GetPluginInfo get_plugin_info(GetPluginInfoRequest) -> GetPluginInfoResponse: |_r| {}
    GetPluginCapabilities get_plugin_capabilities(GetPluginCapabilitiesRequest) -> GetPluginCapabilitiesResponse: |_r| {}
    Probe probe(ProbeRequest) -> ProbeResponse: |_r| {}
}

routes! {
    controller_server::Controller;
    ControllerGetCapabilities
        controller_get_capabilities(ControllerGetCapabilitiesRequest) -> ControllerGetCapabilitiesResponse: |_r| {}
    CreateVolume create_volume(CreateVolumeRequest) -> CreateVolumeResponse:
        |r| { volume: disk_id(&r.name), capability: r.volume_capabilities.into_iter().next(), secrets: r.secrets }
    DeleteVolume delete_volume(DeleteVolumeRequest) -> DeleteVolumeResponse:
        |r| { volume: r.volume_id, secrets: r.secrets }
    ControllerPublishVolume controller_publish_volume(ControllerPublishVolumeRequest) -> ControllerPublishVolumeResponse:
        |r| { volume: r.volume_id, node_id: r.node_id, capability: r.volume_capability, secrets: r.secrets }
    ControllerUnpublishVolume
        controller_unpublish_volume(ControllerUnpublishVolumeRequest) -> ControllerUnpublishVolumeResponse:
        |r| { volume: r.volume_id, node_id: r.node_id, secrets: r.secrets }
    ValidateVolumeCapabilities
        validate_volume_capabilities(ValidateVolumeCapabilitiesRequest) -> ValidateVolumeCapabilitiesResponse:
        |r| { volume: r.volume_id, capability: r.volume_capabilities.into_iter().next(), secrets: r.secrets }
    ListVolumes list_volumes(ListVolumesRequest) -> ListVolumesResponse: |_r| {}
    GetCapacity get_capacity(GetCapacityRequest) -> GetCapacityResponse: |_r| {}
    CreateSnapshot create_snapshot(CreateSnapshotRequest) -> CreateSnapshotResponse:
        |r| { volume: snapshot_id(&r.name), secrets: r.secrets }
    DeleteSnapshot delete_snapshot(DeleteSnapshotRequest) -> DeleteSnapshotResponse:
        |r| { volume: r.snapshot_id, secrets: r.secrets }
    ListSnapshots list_snapshots(ListSnapshotsRequest) -> ListSnapshotsResponse: |r| { secrets: r.secrets }
    ControllerExpandVolume controller_expand_volume(ControllerExpandVolumeRequest) -> ControllerExpandVolumeResponse:
        |r| { volume: r.volume_id, secrets: r.secrets }
    ControllerModifyVolume controller_modify_volume(ControllerModifyVolumeRequest) -> ControllerModifyVolumeResponse:
        |r| { volume: r.volume_id, secrets: r.secrets }
}

routes! {
    node_server::Node;
    NodeGetCapabilities node_get_capabilities(NodeGetCapabilitiesRequest) -> NodeGetCapabilitiesResponse: |_r| {}
    NodeGetInfo node_get_info(NodeGetInfoRequest) -> NodeGetInfoResponse: |_r| {}
    NodeStageVolume node_stage_volume(NodeStageVolumeRequest) -> NodeStageVolumeResponse:
        |r| { volume: r.volume_id, capability: r.volume_capability, secrets: r.secrets }
    NodeUnstageVolume node_unstage_volume(NodeUnstageVolumeRequest) -> NodeUnstageVolumeResponse:
        |r| { volume: r.volume_id }
    NodePublishVolume node_publish_volume(NodePublishVolumeRequest) -> NodePublishVolumeResponse:
        |r| { volume: r.volume_id, capability: r.volume_capability, secrets: r.secrets }
    NodeUnpublishVolume node_unpublish_volume(NodeUnpublishVolumeRequest) -> NodeUnpublishVolumeResponse:
        |r| { volume: r.volume_id }
    NodeGetVolumeStats node_get_volume_stats(NodeGetVolumeStatsRequest) -> NodeGetVolumeStatsResponse:
        |r| { volume: r.volume_id }
    NodeExpandVolume node_expand_volume(NodeExpandVolumeRequest) -> NodeExpandVolumeResponse:
        |r| { volume: r.volume_id, secrets: r.secrets }
}

impl Plugin {
    fn get_plugin_info(&self, _: GetPluginInfoRequest) -> Result<GetPluginInfoResponse> {
        let vendor_version = self.options.vendor_version.clone();
        Ok(GetPluginInfoResponse { name: "test.csi.berth.dev".into(), vendor_version, ..Default::default() })
    }

    /// Describes the whole plugin, whatever this instance's role.
    fn get_plugin_capabilities(&self, _: GetPluginCapabilitiesRequest) -> Result<GetPluginCapabilitiesResponse> {
        use plugin_capability::service::Type::{ControllerService, VolumeAccessibilityConstraints};
        use plugin_capability::volume_expansion::Type::{Offline, Online};
        use plugin_capability::{Service, Type, VolumeExpansion};
        let options = &self.options;
        let growth = if options.offline_growth { Offline } else { Online };
        let table = [
            (!options.no_controller, Type::Service(Service { r#type: ControllerService.into() })),
            (options.zone.is_some(), Type::Service(Service { r#type: VolumeAccessibilityConstraints.into() })),
            (!options.no_growth, Type::VolumeExpansion(VolumeExpansion { r#type: growth.into() })),
        ];
        let offered =
            table.into_iter().filter_map(|(offered, kind)| offered.then_some(PluginCapability { r#type: Some(kind) }));
        Ok(GetPluginCapabilitiesResponse { capabilities: offered.collect() })
    }

    fn probe(&self, _: ProbeRequest) -> Result<ProbeResponse> {
        Ok(ProbeResponse { ready: Some(true) })
    }
}
