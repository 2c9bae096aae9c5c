//! The gRPC server, and the calls in which the plugin describes itself.

use std::sync::Arc;

use tokio::net::UnixListener;
use tokio::sync::Semaphore;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status};

use super::Driver;
use super::error::{Doing, Result};
use crate::api::SNAPSHOT_COST_KEY;
use crate::proto::csi::{self, controller_server, identity_server, node_server};

const NAME: &str = "local.csi.berth.dev";

/// Each running call takes a thread. Calls beyond this number wait, at most until their deadline.
const MAX_CALLS: u32 = 64;

#[derive(Clone)]
struct Service {
    driver: Arc<Driver>,
    slots: Arc<Semaphore>,
}

pub async fn serve(driver: Arc<Driver>, listener: UnixListener, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    let service = Service { driver, slots: Arc::new(Semaphore::new(MAX_CALLS as usize)) };
    let server = tonic::transport::Server::builder()
        .add_service(identity_server::IdentityServer::new(service.clone()))
        .add_service(controller_server::ControllerServer::new(service.clone()))
        .add_service(node_server::NodeServer::new(service.clone()))
        .serve_with_incoming(UnixListenerStream::new(listener));
    tokio::select! {
        outcome = server => outcome?,
        () = stop => {}
    }
    // This waits for the running calls and not for clients to hang up, because a stalled client never would.
    let _all = service.slots.acquire_many(MAX_CALLS).await?;
    service.slots.close();
    Ok(())
}

impl Service {
    /// Runs `work` to its end even if the caller gives up, so that no step is left half taken.
    async fn run<Q: Send + 'static, A: Send + 'static>(
        &self,
        call: &'static str,
        request: Request<Q>,
        work: fn(&Driver, Q) -> Result<A>,
    ) -> Result<Response<A>> {
        let slot =
            self.slots.clone().acquire_owned().await.map_err(|_| Status::unavailable("the plugin is stopping"))?;
        let driver = self.driver.clone();
        let outcome = tokio::task::spawn_blocking(move || {
            let _slot = slot;
            work(&driver, request.into_inner())
                .inspect_err(|status| tracing::warn!(call, code = ?status.code(), error = status.message(), "refused"))
        });
        outcome.await.doing(call)?.map(Response::new)
    }
}

/// Implements each call of a service by the method of [`Driver`] that has its name. Those under `at_once` do no I/O,
/// and so never queue behind those that do.
macro_rules! service {
    (
        $service:path,
        at_once { $($quick:ident($quick_in:ident) -> $quick_out:ident;)* }
        blocking { $($call:ident($in:ident) -> $out:ident;)* }
    ) => {
        #[tonic::async_trait]
        impl $service for Service {
            $(async fn $quick(&self, _: Request<csi::$quick_in>) -> Result<Response<csi::$quick_out>> {
                Ok(Response::new(self.driver.$quick()))
            })*
            $(async fn $call(&self, request: Request<csi::$in>) -> Result<Response<csi::$out>> {
                self.run(stringify!($call), request, Driver::$call).await
            })*
        }
    };
}

service! {
    identity_server::Identity,
    at_once {
        get_plugin_info(GetPluginInfoRequest) -> GetPluginInfoResponse;
        get_plugin_capabilities(GetPluginCapabilitiesRequest) -> GetPluginCapabilitiesResponse;
        probe(ProbeRequest) -> ProbeResponse;
    }
    blocking {}
}

service! {
    controller_server::Controller,
    at_once {
        controller_get_capabilities(ControllerGetCapabilitiesRequest) -> ControllerGetCapabilitiesResponse;
    }
    blocking {
        create_volume(CreateVolumeRequest) -> CreateVolumeResponse;
        delete_volume(DeleteVolumeRequest) -> DeleteVolumeResponse;
        controller_publish_volume(ControllerPublishVolumeRequest) -> ControllerPublishVolumeResponse;
        controller_unpublish_volume(ControllerUnpublishVolumeRequest) -> ControllerUnpublishVolumeResponse;
        validate_volume_capabilities(ValidateVolumeCapabilitiesRequest) -> ValidateVolumeCapabilitiesResponse;
        list_volumes(ListVolumesRequest) -> ListVolumesResponse;
        get_capacity(GetCapacityRequest) -> GetCapacityResponse;
        create_snapshot(CreateSnapshotRequest) -> CreateSnapshotResponse;
        delete_snapshot(DeleteSnapshotRequest) -> DeleteSnapshotResponse;
        list_snapshots(ListSnapshotsRequest) -> ListSnapshotsResponse;
        controller_expand_volume(ControllerExpandVolumeRequest) -> ControllerExpandVolumeResponse;
        controller_modify_volume(ControllerModifyVolumeRequest) -> ControllerModifyVolumeResponse;
    }
}

service! {
    node_server::Node,
    at_once {
        node_get_capabilities(NodeGetCapabilitiesRequest) -> NodeGetCapabilitiesResponse;
        node_get_info(NodeGetInfoRequest) -> NodeGetInfoResponse;
    }
    blocking {
        node_stage_volume(NodeStageVolumeRequest) -> NodeStageVolumeResponse;
        node_unstage_volume(NodeUnstageVolumeRequest) -> NodeUnstageVolumeResponse;
        node_publish_volume(NodePublishVolumeRequest) -> NodePublishVolumeResponse;
        node_unpublish_volume(NodeUnpublishVolumeRequest) -> NodeUnpublishVolumeResponse;
        node_get_volume_stats(NodeGetVolumeStatsRequest) -> NodeGetVolumeStatsResponse;
        node_expand_volume(NodeExpandVolumeRequest) -> NodeExpandVolumeResponse;
    }
}

impl Driver {
    fn get_plugin_info(&self) -> csi::GetPluginInfoResponse {
        csi::GetPluginInfoResponse {
            name: NAME.into(),
            vendor_version: env!("CARGO_PKG_VERSION").into(),
            manifest: self.snapshot_cost().map(|cost| (SNAPSHOT_COST_KEY.into(), cost.into())).into_iter().collect(),
        }
    }

    fn get_plugin_capabilities(&self) -> csi::GetPluginCapabilitiesResponse {
        use csi::plugin_capability::{Service, Type, VolumeExpansion, service, volume_expansion};
        let offer = |kind: service::Type| Type::Service(Service { r#type: kind.into() });
        let growth = if self.grows_online() { volume_expansion::Type::Online } else { volume_expansion::Type::Offline };
        let offers = [
            Some(offer(service::Type::ControllerService)),
            Some(Type::VolumeExpansion(VolumeExpansion { r#type: growth.into() })),
            self.pool.is_per_node().then(|| offer(service::Type::VolumeAccessibilityConstraints)),
        ];
        let capabilities = offers.into_iter().flatten().map(|offer| csi::PluginCapability { r#type: Some(offer) });
        csi::GetPluginCapabilitiesResponse { capabilities: capabilities.collect() }
    }

    fn probe(&self) -> csi::ProbeResponse {
        csi::ProbeResponse { ready: Some(true) }
    }

    fn controller_get_capabilities(&self) -> csi::ControllerGetCapabilitiesResponse {
        use csi::controller_service_capability::rpc::Type as Can;
        use csi::controller_service_capability::{Rpc, Type};
        let capabilities = [
            Can::CreateDeleteVolume,
            Can::PublishUnpublishVolume,
            Can::ListVolumes,
            Can::ListVolumesPublishedNodes,
            Can::GetCapacity,
            Can::CreateDeleteSnapshot,
            Can::ListSnapshots,
            Can::CloneVolume,
            Can::ExpandVolume,
            Can::SingleNodeMultiWriter,
        ]
        .map(|can| csi::ControllerServiceCapability { r#type: Some(Type::Rpc(Rpc { r#type: can.into() })) });
        csi::ControllerGetCapabilitiesResponse { capabilities: capabilities.into() }
    }

    fn node_get_capabilities(&self) -> csi::NodeGetCapabilitiesResponse {
        use csi::node_service_capability::rpc::Type as Can;
        use csi::node_service_capability::{Rpc, Type};
        let capabilities = [
            Can::StageUnstageVolume,
            Can::GetVolumeStats,
            Can::VolumeCondition,
            Can::ExpandVolume,
            Can::SingleNodeMultiWriter,
        ]
        .map(|can| csi::NodeServiceCapability { r#type: Some(Type::Rpc(Rpc { r#type: can.into() })) });
        csi::NodeGetCapabilitiesResponse { capabilities: capabilities.into() }
    }

    fn node_get_info(&self) -> csi::NodeGetInfoResponse {
        csi::NodeGetInfoResponse {
            node_id: self.node.clone(),
            max_volumes_per_node: 0,
            accessible_topology: self.topology(),
        }
    }
}
