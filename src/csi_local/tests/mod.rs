//! Tests the driver's calls against a real pool. `folders` runs without root's privileges, and `needs_root` uses them.

mod folders;
mod needs_root;
mod room;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use rustix::mount::UnmountFlags;
use tempfile::TempDir;
use tonic::Code;

use super::Driver;
use super::error::Result;
use super::host::{Powers, mount};
use super::pool::Pool;
use super::room::Room;
use crate::proto::csi::volume_capability::access_mode::Mode;
use crate::proto::csi::volume_capability::{AccessMode, AccessType, BlockVolume, MountVolume};
use crate::proto::csi::{self, volume_content_source as content};

const MIB: i64 = 1 << 20;

const UNPRIVILEGED: Powers =
    Powers { mounts: false, loop_devices: Err("it is not root"), images: Err("it is not root"), online_growth: false };

/// A pool, and beside it the staging and target paths, which it unmounts when dropped.
struct Site(TempDir);

impl Site {
    fn new() -> Site {
        let site = Site(TempDir::new().expect("a temporary folder"));
        fs::create_dir(site.path("mounts")).expect("a folder for mounts");
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn node(&self, name: &str, powers: Powers) -> Node<'_> {
        self.node_in_boot(name, "first", powers)
    }

    fn node_in_boot(&self, name: &str, boot: &str, powers: Powers) -> Node<'_> {
        let pool = Pool::open(&self.path("pool"), name, boot, false).expect("the pool opens");
        Node {
            site: self,
            driver: Driver { pool, node: name.into(), powers, room: Room::default() },
            parameters: BTreeMap::new(),
            capability: filesystem(Mode::SingleNodeWriter, &[]),
        }
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        for entry in fs::read_dir(self.path("mounts")).into_iter().flatten().flatten() {
            // A child that another test is starting may have a file open here for a moment.
            let _ = rustix::mount::unmount(entry.path(), UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
        }
        for entry in fs::read_dir(self.path("pool/volumes")).into_iter().flatten().flatten() {
            let devices = super::host::loop_device::LoopDevice::all_of(&entry.path().join("disk.img"));
            devices.into_iter().flatten().for_each(|device| drop(device.detach()));
        }
        let _ = rustix::mount::unmount(self.path("pool"), UnmountFlags::DETACH);
    }
}

/// An instance, and an orchestrator's calls to it.
struct Node<'a> {
    site: &'a Site,
    driver: Driver,
    capability: csi::VolumeCapability,
    parameters: BTreeMap<String, String>,
}

fn capability(mode: Mode, access_type: AccessType) -> csi::VolumeCapability {
    csi::VolumeCapability { access_mode: Some(AccessMode { mode: mode.into() }), access_type: Some(access_type) }
}

fn filesystem(mode: Mode, flags: &[&str]) -> csi::VolumeCapability {
    let mount_flags = flags.iter().map(|flag| flag.to_string()).collect();
    capability(mode, AccessType::Mount(MountVolume { mount_flags, ..Default::default() }))
}

fn block(mode: Mode) -> csi::VolumeCapability {
    capability(mode, AccessType::Block(BlockVolume {}))
}

fn at_least(required_bytes: i64) -> Option<csi::CapacityRange> {
    Some(csi::CapacityRange { required_bytes, limit_bytes: 0 })
}

fn code<T>(outcome: Result<T>) -> Code {
    outcome.map_or_else(|status| status.code(), |_| Code::Ok)
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

impl Node<'_> {
    fn using(self, capability: csi::VolumeCapability) -> Self {
        Node { capability, ..self }
    }

    fn with(mut self, parameter: &str, value: &str) -> Self {
        self.parameters.insert(parameter.into(), value.into());
        self
    }

    fn reserving(mut self, bytes: i64) -> Self {
        self.driver.room = Room::new(Some(bytes.unsigned_abs()));
        self
    }

    fn capacity(&self) -> Result<csi::GetCapacityResponse> {
        self.driver.get_capacity(csi::GetCapacityRequest { parameters: self.parameters.clone(), ..Default::default() })
    }

    /// The message of an abnormal condition, or nothing.
    fn warning(&self, id: &str, path: &Path) -> Result<String> {
        let request =
            csi::NodeGetVolumeStatsRequest { volume_id: id.into(), volume_path: text(path), ..Default::default() };
        let condition = self.driver.node_get_volume_stats(request)?.volume_condition.expect("a condition");
        Ok(if condition.abnormal { condition.message } else { String::new() })
    }

    fn clone_of(&self, name: &str, size: i64, id: &str) -> Result<String> {
        self.create_from(name, size, Some(content::Type::Volume(content::VolumeSource { volume_id: id.into() })))
    }

    fn create(&self, name: &str, size: i64) -> Result<String> {
        self.create_from(name, size, None)
    }

    fn restore(&self, name: &str, size: i64, snapshot_id: String) -> Result<String> {
        self.create_from(name, size, Some(content::Type::Snapshot(content::SnapshotSource { snapshot_id })))
    }

    fn create_from(&self, name: &str, size: i64, source: Option<content::Type>) -> Result<String> {
        let created = self.driver.create_volume(csi::CreateVolumeRequest {
            name: name.into(),
            capacity_range: at_least(size),
            volume_capabilities: vec![self.capability.clone()],
            parameters: self.parameters.clone(),
            volume_content_source: source.map(|source| csi::VolumeContentSource { r#type: Some(source) }),
            ..Default::default()
        })?;
        Ok(created.volume.expect("a volume").volume_id)
    }

    fn delete(&self, id: &str) -> Result<()> {
        self.driver.delete_volume(csi::DeleteVolumeRequest { volume_id: id.into(), ..Default::default() }).map(drop)
    }

    fn snapshot(&self, id: &str, name: &str) -> Result<String> {
        let request =
            csi::CreateSnapshotRequest { source_volume_id: id.into(), name: name.into(), ..Default::default() };
        Ok(self.driver.create_snapshot(request)?.snapshot.expect("a snapshot").snapshot_id)
    }

    fn grow(&self, id: &str, size: i64) -> Result<()> {
        let volume_id = id.into();
        let capacity_range = at_least(size);
        let request = csi::ControllerExpandVolumeRequest { volume_id, capacity_range, ..Default::default() };
        self.driver.controller_expand_volume(request).map(drop)
    }

    fn grow_on_node(&self, id: &str, path: &Path) -> Result<()> {
        let request =
            csi::NodeExpandVolumeRequest { volume_id: id.into(), volume_path: text(path), ..Default::default() };
        self.driver.node_expand_volume(request).map(drop)
    }

    fn attach(&self, id: &str) -> Result<()> {
        let request = csi::ControllerPublishVolumeRequest {
            volume_id: id.into(),
            node_id: self.driver.node.clone(),
            volume_capability: Some(self.capability.clone()),
            ..Default::default()
        };
        self.driver.controller_publish_volume(request).map(drop)
    }

    fn detach_from(&self, id: &str, node: &str) -> Result<()> {
        let volume_id = id.into();
        let node_id = node.into();
        let request = csi::ControllerUnpublishVolumeRequest { volume_id, node_id, ..Default::default() };
        self.driver.controller_unpublish_volume(request).map(drop)
    }

    fn mount_point(&self, id: &str, name: &str) -> PathBuf {
        self.site.path(&format!("mounts/{}-{id}-{name}", self.driver.node))
    }

    fn stage(&self, id: &str) -> Result<()> {
        fs::create_dir_all(self.mount_point(id, "staging"))?;
        let request = csi::NodeStageVolumeRequest {
            volume_id: id.into(),
            staging_target_path: text(&self.mount_point(id, "staging")),
            volume_capability: Some(self.capability.clone()),
            ..Default::default()
        };
        self.driver.node_stage_volume(request).map(drop)
    }

    fn unstage(&self, id: &str) -> Result<()> {
        let staging_target_path = text(&self.mount_point(id, "staging"));
        self.driver.node_unstage_volume(csi::NodeUnstageVolumeRequest { volume_id: id.into(), staging_target_path })?;
        Ok(())
    }

    fn publish(&self, id: &str, name: &str, readonly: bool) -> Result<PathBuf> {
        let target = self.mount_point(id, name);
        self.driver.node_publish_volume(csi::NodePublishVolumeRequest {
            volume_id: id.into(),
            staging_target_path: text(&self.mount_point(id, "staging")),
            target_path: text(&target),
            volume_capability: Some(self.capability.clone()),
            readonly,
            ..Default::default()
        })?;
        Ok(target)
    }

    fn unpublish(&self, id: &str, name: &str) -> Result<()> {
        let target_path = text(&self.mount_point(id, name));
        self.driver.node_unpublish_volume(csi::NodeUnpublishVolumeRequest { volume_id: id.into(), target_path })?;
        Ok(())
    }

    fn bytes(&self, id: &str, path: &Path) -> Result<csi::VolumeUsage> {
        let request =
            csi::NodeGetVolumeStatsRequest { volume_id: id.into(), volume_path: text(path), ..Default::default() };
        Ok(self.driver.node_get_volume_stats(request)?.usage[0])
    }

    fn bring_up(&self, id: &str) -> Result<PathBuf> {
        self.attach(id)?;
        self.stage(id)?;
        self.publish(id, "task", false)
    }

    fn take_down(&self, id: &str) -> Result<()> {
        self.unpublish(id, "task")?;
        self.unstage(id)?;
        self.detach_from(id, &self.driver.node)
    }
}
