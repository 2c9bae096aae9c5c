//! The node service's calls.

use std::path::Path;

use super::grpc::Caller;
use super::{NodeCall, NodeRequest, Result, at_least, capability, count, exposed, wire};
use crate::api::Usage;
use crate::csi::Stats;

pub(super) async fn call(caller: Caller<'_>, call: &NodeCall) -> Result<Stats> {
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let volume_id = call.disk.to_string();
    let staging_target_path = call.staging.as_deref().map(text).unwrap_or_default();
    let volume_capability = Some(capability(&call.shape, &call.mount_flags, call.mount_group));
    let secrets = exposed(&call.secret);
    match &call.request {
        NodeRequest::Stage => {
            let request = wire::NodeStageVolumeRequest {
                volume_id,
                publish_context: call.publish_context.clone(),
                staging_target_path,
                volume_capability,
                secrets,
                volume_context: call.context.clone(),
            };
            caller.call::<()>("Node/NodeStageVolume", request).await?;
        }
        NodeRequest::Unstage => {
            let request = wire::NodeUnstageVolumeRequest { volume_id, staging_target_path };
            caller.call::<()>("Node/NodeUnstageVolume", request).await?;
        }
        NodeRequest::Publish { target, read_only } => {
            let request = wire::NodePublishVolumeRequest {
                volume_id,
                publish_context: call.publish_context.clone(),
                staging_target_path,
                target_path: text(target),
                volume_capability,
                readonly: *read_only,
                secrets,
                volume_context: call.context.clone(),
            };
            caller.call::<()>("Node/NodePublishVolume", request).await?;
        }
        NodeRequest::Unpublish { target } => {
            let request = wire::NodeUnpublishVolumeRequest { volume_id, target_path: text(target) };
            caller.call::<()>("Node/NodeUnpublishVolume", request).await?;
        }
        NodeRequest::Grow { path, capacity } => {
            let request = wire::NodeExpandVolumeRequest {
                volume_id,
                volume_path: text(path),
                capacity_range: Some(at_least(*capacity)),
                staging_target_path,
                volume_capability,
                secrets,
            };
            caller.call::<()>("Node/NodeExpandVolume", request).await?;
        }
        NodeRequest::Stats { path } => {
            let request = wire::NodeGetVolumeStatsRequest { volume_id, volume_path: text(path), staging_target_path };
            return caller.call("Node/NodeGetVolumeStats", request).await.map(|reply| stats(&caller, &reply));
        }
    }
    Ok(Stats::default())
}

fn stats(caller: &Caller<'_>, reply: &wire::NodeGetVolumeStatsResponse) -> Stats {
    let abnormal = reply.volume_condition.as_ref().filter(|condition| condition.abnormal);
    Stats { usage: usage(reply), abnormal: abnormal.map(|condition| caller.quote(&condition.message)) }
}

fn usage(reply: &wire::NodeGetVolumeStatsResponse) -> Option<Usage> {
    use wire::volume_usage::Unit;
    let of = |unit| reply.usage.iter().find(|usage| usage.unit() == unit).copied().unwrap_or_default();
    let bytes = of(Unit::Bytes);
    let inodes = of(Unit::Inodes);
    (!reply.usage.is_empty()).then(|| Usage {
        used_bytes: count(bytes.used),
        total_bytes: count(bytes.total),
        used_inodes: count(inodes.used),
        total_inodes: count(inodes.total),
    })
}
