//! The node service. Calls that change something run with the cloud locked.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use berth::proto::csi::volume_capability::AccessType;
use berth::proto::csi::volume_capability::access_mode::Mode;
use berth::proto::csi::{
    NodeExpandVolumeRequest, NodeExpandVolumeResponse, NodeGetCapabilitiesRequest, NodeGetCapabilitiesResponse,
    NodeGetInfoRequest, NodeGetInfoResponse, NodeGetVolumeStatsRequest, NodeGetVolumeStatsResponse,
    NodePublishVolumeRequest, NodePublishVolumeResponse, NodeServiceCapability, NodeStageVolumeRequest,
    NodeStageVolumeResponse, NodeUnpublishVolumeRequest, NodeUnpublishVolumeResponse, NodeUnstageVolumeRequest,
    NodeUnstageVolumeResponse, Topology, VolumeCondition, VolumeUsage, node_service_capability, volume_usage,
};
use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_remount, unmount};
use tonic::{Code, Status};

use crate::calls::{is_multi_node, mode_of};
use crate::cloud::{Disk, Mount, ZONE_KEY};
use crate::{Flaw, Plugin, Result};

/// Keeps node ids apart from Berth's node names, so that sending one for the other is noticed.
pub const NODE_ID_PREFIX: &str = "machine:";

type Context = BTreeMap<String, String>;

pub fn device_context(id: &str, node: &str) -> Context {
    [("device".into(), format!("{id}@{node}"))].into()
}

pub fn topology(zone: Option<String>) -> Option<Topology> {
    zone.map(|zone| Topology { segments: [(ZONE_KEY.into(), zone)].into() })
}

pub fn unmount_all(target: &Path) {
    while unmount(target, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
}

impl Plugin {
    pub fn node_get_capabilities(&self, _: NodeGetCapabilitiesRequest) -> Result<NodeGetCapabilitiesResponse> {
        use node_service_capability::rpc::Type::{
            ExpandVolume, GetVolumeStats, SingleNodeMultiWriter, StageUnstageVolume, VolumeCondition, VolumeMountGroup,
        };
        use node_service_capability::{Rpc, Type};
        let offered = [
            Some(GetVolumeStats),
            Some(VolumeCondition),
            self.options.mount_group.then_some(VolumeMountGroup),
            (!self.options.no_stage).then_some(StageUnstageVolume),
            (!self.options.no_growth).then_some(ExpandVolume),
            (!self.options.no_single_node_modes).then_some(SingleNodeMultiWriter),
        ];
        let wrap = |kind| NodeServiceCapability { r#type: Some(Type::Rpc(Rpc { r#type: i32::from(kind) })) };
        Ok(NodeGetCapabilitiesResponse { capabilities: offered.into_iter().flatten().map(wrap).collect() })
    }

    pub fn node_get_info(&self, _: NodeGetInfoRequest) -> Result<NodeGetInfoResponse> {
        Ok(NodeGetInfoResponse {
            node_id: format!("{NODE_ID_PREFIX}{}", self.options.node),
            max_volumes_per_node: self.options.max_volumes.into(),
            accessible_topology: topology(self.options.zone.clone()),
        })
    }

    pub fn expect_context(&self, disk: &Disk, sent: &Context) -> Result<()> {
        let echoed = disk.context.iter().all(|(key, value)| sent.get(key) == Some(value));
        // A disk that is adopted again comes with no context at all.
        if echoed || sent.is_empty() {
            return Ok(());
        }
        Err(Status::invalid_argument(format!("{} needs the volume context {:?}", disk.id, disk.context)))
    }

    /// The disk, if the orchestrator has done all that comes before using it on this node.
    fn reach(&self, id: &str, mode: Mode, volume_context: &Context, publish_context: &Context) -> Result<Disk> {
        let disk = self.disk(id)?;
        let node = &self.options.node;
        let unmet = Code::FailedPrecondition;
        self.expect_context(&disk, volume_context)?;
        let near = disk.zone.is_none() || disk.zone == self.options.zone;
        self.demand(near, unmet, format_args!("{id} was mounted on {node}, outside its zone"))?;
        let attached = !self.attaches() || disk.attached.contains(node);
        self.demand(attached, unmet, format_args!("{id} was mounted on {node} without being attached"))?;
        let expected = if self.attaches() { device_context(id, node) } else { Context::new() };
        let echoed = *publish_context == expected;
        self.demand(echoed, Code::InvalidArgument, format_args!("{id} came to {node} with {publish_context:?}"))?;
        let dead = self.cloud.script().dead_nodes;
        let mut users = disk.staged.keys().chain(disk.published.iter().map(|mount| &mount.node));
        let alone = is_multi_node(mode) || users.all(|user| user == node || dead.contains(user));
        self.demand(alone, unmet, format_args!("{id} was mounted on {node} while another node had it"))?;
        Ok(disk)
    }

    pub fn node_stage_volume(&self, request: NodeStageVolumeRequest) -> Result<NodeStageVolumeResponse> {
        let id = &request.volume_id;
        let node = &self.options.node;
        let path = Path::new(&request.staging_target_path);
        let mode = mode_of(&request.volume_capability);
        let mut disk = self.reach(id, mode, &request.volume_context, &request.publish_context)?;
        let made = path.is_absolute() && path.is_dir();
        self.demand(made, Code::InvalidArgument, format_args!("the staging folder of {id} was not made"))?;
        let once = disk.staged.entry(node.clone()).or_insert_with(|| path.into()) == path;
        self.demand(once, Code::FailedPrecondition, format_args!("{id} was staged at two paths on {node}"))?;
        self.save(&disk);
        Ok(NodeStageVolumeResponse {})
    }

    pub fn node_unstage_volume(&self, request: NodeUnstageVolumeRequest) -> Result<NodeUnstageVolumeResponse> {
        let id = &request.volume_id;
        let node = &self.options.node;
        if let Some(mut disk) = self.cloud.disk(id) {
            let unused = disk.published.iter().all(|mount| mount.node != *node);
            self.demand(unused, Code::FailedPrecondition, format_args!("{id} was unstaged on {node} while published"))?;
            disk.abnormal = None;
            disk.staged.retain(|at, path| at != node || path != Path::new(&request.staging_target_path));
            self.save(&disk);
        }
        Ok(NodeUnstageVolumeResponse {})
    }

    pub fn node_publish_volume(&self, request: NodePublishVolumeRequest) -> Result<NodePublishVolumeResponse> {
        let id = &request.volume_id;
        let node = &self.options.node;
        let target = Path::new(&request.target_path);
        let mode = mode_of(&request.volume_capability);
        let unmet = Code::FailedPrecondition;
        let mut disk = self.reach(id, mode, &request.volume_context, &request.publish_context)?;
        let staged = self.options.no_stage
            || disk.staged.get(node).is_some_and(|at| at == Path::new(&request.staging_target_path));
        self.demand(staged, unmet, format_args!("{id} was published on {node} without being staged"))?;
        let made = target.is_absolute() && target.parent().is_some_and(Path::is_dir);
        self.demand(made, Code::InvalidArgument, format_args!("the folder above the target of {id} was not made"))?;

        let mount = Mount { node: node.clone(), path: target.into(), read_only: request.readonly };
        if let Some(existing) = disk.published.iter().find(|it| it.node == *node && it.path == target) {
            self.demand(
                *existing == mount,
                Code::AlreadyExists,
                format_args!("{id} was published again, differently"),
            )?;
        } else {
            self.admit(&disk, mode, &mount)?;
            disk.published.push(mount);
            self.save(&disk);
        }
        let is_block = matches!(request.volume_capability.and_then(|it| it.access_type), Some(AccessType::Block(_)));
        if self.options.bind_mounts && !is_block {
            unmount_all(target);
            fs::create_dir_all(target)?;
            mount_bind(self.cloud.data(id), target).map_err(std::io::Error::from)?;
            if request.readonly && !self.has(Flaw::IgnoresReadOnly) {
                mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, "").map_err(std::io::Error::from)?;
            }
        } else if !target.is_symlink() {
            let mut source = self.cloud.data(id);
            if is_block {
                source.push("device");
                fs::File::options().append(true).create(true).open(&source)?;
            }
            let _ = fs::remove_dir(target);
            std::os::unix::fs::symlink(source, target)?;
        }
        Ok(NodePublishVolumeResponse {})
    }

    fn admit(&self, disk: &Disk, mode: Mode, new: &Mount) -> Result<()> {
        let dead = self.cloud.script().dead_nodes;
        let mut others = disk.published.iter().filter(|other| other.node == new.node || !dead.contains(&other.node));
        let allowed = match mode {
            Mode::MultiNodeMultiWriter | Mode::SingleNodeMultiWriter => true,
            Mode::MultiNodeReaderOnly => new.read_only,
            Mode::MultiNodeSingleWriter => new.read_only || others.all(|it| it.read_only || it.node == new.node),
            Mode::SingleNodeReaderOnly => new.read_only,
            Mode::SingleNodeWriter if self.options.no_single_node_modes => true,
            _ => others.next().is_none(),
        };
        let what = format_args!("{} was published on {} against its mode, {mode:?}", disk.id, new.node);
        self.demand(allowed, Code::FailedPrecondition, what)
    }

    pub fn node_unpublish_volume(&self, request: NodeUnpublishVolumeRequest) -> Result<NodeUnpublishVolumeResponse> {
        let target = Path::new(&request.target_path);
        self.demand(target.is_absolute(), Code::InvalidArgument, "NodeUnpublishVolume names no target")?;
        if self.options.bind_mounts {
            unmount_all(target);
        }
        if target.is_symlink() {
            fs::remove_file(target)?;
        } else if target.exists() {
            let what = format_args!("a task wrote to the empty folder in the place of {}", request.volume_id);
            self.demand(fs::remove_dir(target).is_ok(), Code::Internal, what)?;
        }
        if let Some(mut disk) = self.cloud.disk(&request.volume_id) {
            disk.published.retain(|mount| mount.node != self.options.node || mount.path != target);
            self.save(&disk);
        }
        Ok(NodeUnpublishVolumeResponse {})
    }

    fn is_at(&self, disk: &Disk, path: &str) -> bool {
        let node = &self.options.node;
        let path = Path::new(path);
        disk.staged.get(node).is_some_and(|staged| staged == path)
            || disk.published.iter().any(|mount| mount.node == *node && mount.path == path)
    }

    /// Counts only the entries at the top of the disk, each by its length.
    pub fn node_get_volume_stats(&self, request: NodeGetVolumeStatsRequest) -> Result<NodeGetVolumeStatsResponse> {
        let disk = self.disk(&request.volume_id)?;
        if !self.is_at(&disk, &request.volume_path) {
            return Err(Status::not_found(format!("{} is not at that path", disk.id)));
        }
        let entries = fs::read_dir(self.cloud.data(&disk.id))?.flatten();
        let lengths: Vec<_> = entries.filter_map(|entry| Some(entry.metadata().ok()?.len() as i64)).collect();
        let usage = [
            (volume_usage::Unit::Bytes, disk.usable_bytes, lengths.iter().sum()),
            (volume_usage::Unit::Inodes, 1000, lengths.len() as i64),
        ]
        .map(|(unit, total, used)| VolumeUsage {
            unit: unit.into(),
            total,
            used,
            available: (total - used).max(0),
        });
        let condition =
            VolumeCondition { abnormal: disk.abnormal.is_some(), message: disk.abnormal.unwrap_or_default() };
        Ok(NodeGetVolumeStatsResponse { usage: usage.into(), volume_condition: Some(condition) })
    }

    pub fn node_expand_volume(&self, request: NodeExpandVolumeRequest) -> Result<NodeExpandVolumeResponse> {
        let id = &request.volume_id;
        let mut disk = self.disk(&request.volume_id)?;
        let mounted = self.is_at(&disk, &request.volume_path);
        self.demand(mounted, Code::NotFound, format_args!("{id} was grown at a path where it is not"))?;
        let room = request.capacity_range.unwrap_or_default().required_bytes <= disk.bytes;
        self.demand(room, Code::OutOfRange, format_args!("{id} was grown on the node before the controller"))?;
        if !self.has(Flaw::IdleGrowth) {
            disk.usable_bytes = disk.bytes;
        }
        self.save(&disk);
        Ok(NodeExpandVolumeResponse { capacity_bytes: disk.bytes })
    }
}
