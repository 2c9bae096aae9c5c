//! The node service: stages, publishes, measures and grows a volume where it is used.
//!
//! A stage or publish is recorded before it is done, and its undo afterwards, so the record never shows less than is
//! mounted. It may show more, as after a reboot, so the machine is checked before anything is refused or skipped.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tonic::Status;

use super::Driver;
use super::capture::claim_image;
use super::error::{Doing, Result};
use super::host::loop_device::{self, LoopDevice, Release};
use super::host::{Space, ext4, image, mount, tree};
use super::pool::{self, Attachment, Backing, Held, Id, Kind, Target, Volume};
use super::request::{Access, Range, absolute, required, signed};
use crate::proto::csi;
use crate::proto::csi::volume_capability::access_mode::Mode;
use crate::proto::csi::volume_usage::Unit;

/// The folder within an image that tasks see. It keeps `lost+found` out of view, as some databases
/// need an empty folder.
const CONTENTS: &str = "data";

impl Driver {
    pub(super) fn node_stage_volume(
        &self,
        request: csi::NodeStageVolumeRequest,
    ) -> Result<csi::NodeStageVolumeResponse> {
        let id = required("volume_id", &request.volume_id)?;
        let staging = absolute("staging_target_path", &request.staging_target_path)?;
        let access = Access::parse(request.volume_capability.as_ref())?;
        let (held, mut volume) = self.hold_for(id, &access)?;
        if volume.backing != Backing::Folder {
            let refuse = |why| Status::failed_precondition(format!("{id} is a disk image, out of reach here as {why}"));
            self.powers.loop_devices.map_err(refuse)?;
        }

        let attachment = self.attachment(id, &mut volume)?;
        if attachment.staged.as_deref() != Some(staging) || attachment.boot != self.pool.boot() {
            if let Some(other) = attachment.staged.as_ref().filter(|other| *other != staging)
                && (!attachment.targets.is_empty() || mount::is_mount(other).doing("inspect the staging path")?)
            {
                return Err(Status::failed_precondition(format!("{id} is already staged at {}", other.display())));
            }
            attachment.staged = Some(staging.to_owned());
            attachment.boot = self.pool.boot().into();
            held.write(&volume)?;
        }
        match volume.backing {
            Backing::Folder => {}
            Backing::Ext4 { .. } => self.mount_image(&held, &mut volume, staging, &access)?,
            Backing::Raw => {
                let image = volume.backing.data_in(&held.dir);
                if self.device_of(&image).doing("look for a loop device")?.is_none() {
                    attach_image(id, &image, volume.allocated, Release::OnDetach)?;
                }
            }
        }
        refill(&held, &volume);
        Ok(csi::NodeStageVolumeResponse {})
    }

    fn mount_image(&self, held: &Held, volume: &mut Volume, staging: &Path, access: &Access) -> Result<()> {
        let id = held.id.to_string();
        let image = volume.backing.data_in(&held.dir);
        // A device that exists is reused: mounting one device twice is safe, two devices over one image are not.
        let device = match self.device_of(&image).doing("look for a loop device")? {
            Some(device) => device,
            None => attach_image(&id, &image, volume.allocated, Release::WhenUnused)?,
        };
        if !access.read_only() && !device.holds(staging) {
            self.repair(held.id, &image, volume.capacity, &device)?;
        }
        // A reader's file system was not repaired above, and must not be for the sake of growth.
        let is_damaged = || ext4::state(&device.path).is_ok_and(|state| state == ext4::State::Damaged);
        if has_outgrown_file_system(volume) && !device.is_mounted() && !is_damaged() {
            device.refresh_size().doing(format_args!("grow the device of {id}"))?;
            ext4::check(&device.path).map_err(|error| self.beyond_repair(held.id, &image, &error))?;
            grow_file_system(held, volume, &device)?;
        }
        let action = format_args!("mount {id} at {}", staging.display());
        if !device.holds(staging) {
            let flags = if volume.allocated { access.flags.clone().keeping_blocks() } else { access.flags.clone() };
            mount::ext4(&device.path, staging, &flags).map_err(explain_flags).doing(action)?;
        }
        fs::create_dir_all(staging.join(CONTENTS)).doing(action)
    }

    pub(super) fn node_unstage_volume(
        &self,
        request: csi::NodeUnstageVolumeRequest,
    ) -> Result<csi::NodeUnstageVolumeResponse> {
        let id = required("volume_id", &request.volume_id)?;
        let staging = absolute("staging_target_path", &request.staging_target_path)?;
        let action = format_args!("unstage {id} from {}", staging.display());
        let done = Ok(csi::NodeUnstageVolumeResponse {});
        let held = self.hold_for_undo(id)?;
        let Some(mut volume) = held.read::<Volume>()? else {
            // It was detached by force and deleted while this node was away.
            return mount::unmount(staging).doing(action).and(done);
        };
        let mut mine = volume.attachments.remove(&self.node);
        if let Some(mine) = &mut mine {
            if mine.staged.as_deref().is_some_and(|staged| staged != staging) {
                return done;
            }
            forget_lost_targets(mine)?;
            if let Some(target) = mine.targets.keys().next() {
                return Err(Status::failed_precondition(format!("{id} is still published at {}", target.display())));
            }
        }
        // Only the path is kept, as a device that is open is not released.
        let device = volume.allocated.then(|| self.device_of(&volume.backing.data_in(&held.dir)));
        let device = device.and_then(|found| Some(found.ok()??.path));
        match volume.backing {
            Backing::Folder => {}
            Backing::Ext4 { .. } => mount::unmount(staging).doing(action)?,
            // After a forced detach, another node on this same machine may have taken the device over.
            Backing::Raw if volume.attachments.values().any(|other| other.staged.is_some()) => {}
            Backing::Raw => {
                let devices = LoopDevice::all_of(&volume.backing.data_in(&held.dir)).doing(action)?;
                devices.into_iter().try_for_each(LoopDevice::detach).doing(action)?;
            }
        }
        if let Some(device) = device {
            // One that is left behind is used again for the next such image.
            let _ = pool::patiently(|| loop_device::retire(&device));
        }
        if let Some(mine) = mine.filter(|mine| mine.staged.is_some()) {
            volume.attachments.insert(self.node.clone(), Attachment { staged: None, ..mine });
            held.write(&volume)?;
        }
        done
    }

    pub(super) fn node_publish_volume(
        &self,
        request: csi::NodePublishVolumeRequest,
    ) -> Result<csi::NodePublishVolumeResponse> {
        let id = required("volume_id", &request.volume_id)?;
        let target = absolute("target_path", &request.target_path)?;
        let access = Access::parse(request.volume_capability.as_ref())?;
        let read_only = request.readonly || access.read_only();
        let (held, mut volume) = self.hold_for(id, &access)?;

        let staging = Path::new(&request.staging_target_path);
        let not_staged = || Status::failed_precondition(format!("{id} is not staged at {staging:?}; stage it first"));
        if self.attachment(id, &mut volume)?.staged.as_deref() != Some(staging) {
            return Err(not_staged());
        }
        admit_target(&volume, &self.node, target, &access, read_only)?;
        let action = format_args!("publish {id} at {}", target.display());
        let source = self.source(&held, volume.backing, staging, read_only).doing(action)?.ok_or_else(not_staged)?;
        if self.attachment(id, &mut volume)?.targets.insert(target.to_owned(), Target { read_only }).is_none() {
            held.write(&volume)?;
        }
        if self.powers.mounts {
            mount::bind(&source, target, &access.flags, read_only).doing(action)?;
        } else {
            mount::link(&source, target).doing(action)?;
            if read_only {
                tracing::warn!(id, "without the right to mount, nothing stops a task writing to a read-only volume");
            }
        }
        Ok(csi::NodePublishVolumeResponse {})
    }

    /// The folder or device to show at a target. `None` if what staging set up is gone.
    fn source(&self, held: &Held, backing: Backing, staging: &Path, read_only: bool) -> io::Result<Option<PathBuf>> {
        let data = backing.data_in(&held.dir);
        if backing == Backing::Folder {
            return fs::metadata(&data).map(|_| Some(data));
        }
        let Some(device) = self.device_of(&data)? else { return Ok(None) };
        Ok(match backing {
            // Mounting a device file read-only does not stop writes to the device, so readers get their own.
            Backing::Raw if read_only => Some(match LoopDevice::find(&data, true)? {
                Some(reader) => reader.path,
                None => device.flush().and_then(|()| LoopDevice::attach(&File::open(&data)?, Release::OnDetach))?.path,
            }),
            Backing::Raw => Some(device.path),
            _ => device.holds(staging).then(|| staging.join(CONTENTS)),
        })
    }

    pub(super) fn node_unpublish_volume(
        &self,
        request: csi::NodeUnpublishVolumeRequest,
    ) -> Result<csi::NodeUnpublishVolumeResponse> {
        let id = required("volume_id", &request.volume_id)?;
        let target = absolute("target_path", &request.target_path)?;
        let held = self.hold_for_undo(id)?;
        mount::withdraw(target).doing(format_args!("unpublish {id} from {}", target.display()))?;
        if let Some(mut volume) = held.read::<Volume>()?
            && volume.attachments.get_mut(&self.node).is_some_and(|mine| mine.targets.remove(target).is_some())
        {
            held.write(&volume)?;
        }
        Ok(csi::NodeUnpublishVolumeResponse {})
    }

    pub(super) fn node_get_volume_stats(
        &self,
        request: csi::NodeGetVolumeStatsRequest,
    ) -> Result<csi::NodeGetVolumeStatsResponse> {
        let text = required("volume_id", &request.volume_id)?;
        let path = Path::new(required("volume_path", &request.volume_path)?);
        let (id, volume) = self.pool.get::<Volume>(text)?;
        self.expect_at(text, &volume, path)?;
        let usage = |unit: Unit, total, used, available| csi::VolumeUsage {
            total: signed(total),
            used: signed(used),
            available: signed(available),
            unit: unit.into(),
        };
        let action = format_args!("measure {id}");
        let usage = match volume.backing {
            Backing::Raw => vec![usage(Unit::Bytes, volume.capacity, 0, 0)],
            Backing::Ext4 { .. } => {
                let Space { total, used, available, inodes, free_inodes } = Space::of(path).doing(action)?;
                let used_inodes = inodes.saturating_sub(free_inodes);
                vec![usage(Unit::Bytes, total, used, available), usage(Unit::Inodes, inodes, used_inodes, free_inodes)]
            }
            Backing::Folder => {
                let used = tree::survey(&volume.backing.data_in(&self.pool.dir(id))).doing(action)?;
                let pool = self.space()?;
                let available = volume.capacity.saturating_sub(used.bytes).min(pool.available);
                vec![
                    usage(Unit::Bytes, volume.capacity, used.bytes, available),
                    usage(Unit::Inodes, used.inodes.saturating_add(pool.free_inodes), used.inodes, pool.free_inodes),
                ]
            }
        };
        let trouble = self.trouble(id, &volume, path)?;
        let condition =
            csi::VolumeCondition { abnormal: trouble.is_some(), message: trouble.unwrap_or_else(|| "healthy".into()) };
        Ok(csi::NodeGetVolumeStatsResponse { usage, volume_condition: Some(condition) })
    }

    /// The worst that is wrong with a volume. The caller stores each new message, so it holds no figures.
    fn trouble(&self, id: Id, volume: &Volume, path: &Path) -> Result<Option<String>> {
        let shortage = self.shortage(id, volume)?;
        if matches!(volume.backing, Backing::Ext4 { .. })
            && ext4::has_recorded_errors(fs::metadata(path).doing("inspect volume_path")?.dev())
        {
            return Ok(Some(format!(
                "its file system has errors, and may refuse writes; make sure that the pool {} has free space, and \
                 then restart the job, as the file system is repaired when it is next mounted for writing",
                self.pool.root().display()
            )));
        }
        Ok(shortage)
    }

    pub(super) fn node_expand_volume(
        &self,
        request: csi::NodeExpandVolumeRequest,
    ) -> Result<csi::NodeExpandVolumeResponse> {
        let id = required("volume_id", &request.volume_id)?;
        let path = Path::new(required("volume_path", &request.volume_path)?);
        let (held, mut volume) = self.pool.hold_existing::<Volume>(id)?;
        self.expect_at(id, &volume, path)?;
        if Range::parse(request.capacity_range)?.least > volume.capacity {
            return Err(Status::out_of_range(format!(
                "{id} has {} bytes; the controller grows it first",
                volume.capacity
            )));
        }
        if volume.backing != Backing::Folder {
            for device in LoopDevice::all_of(&volume.backing.data_in(&held.dir)).doing("look for a loop device")? {
                device.refresh_size().doing(format_args!("grow the device of {id}"))?;
                if !has_outgrown_file_system(&volume) {
                    continue;
                }
                if !self.powers.online_growth {
                    return Err(Status::failed_precondition(format!(
                        "without CAP_SYS_RESOURCE, {id} cannot grow while mounted; it will when it is next staged"
                    )));
                }
                grow_file_system(&held, &mut volume, &device)?;
                refill(&held, &volume);
            }
        }
        Ok(csi::NodeExpandVolumeResponse { capacity_bytes: signed(volume.capacity) })
    }

    fn hold_for(&self, id: &str, access: &Access) -> Result<(Held, Volume)> {
        let (held, mut volume) = self.pool.hold_existing::<Volume>(id)?;
        access.fits(volume.backing, self.pool.is_per_node()).map_err(Status::failed_precondition)?;
        forget_lost_targets(self.attachment(id, &mut volume)?)?;
        Ok((held, volume))
    }

    /// Locks a volume that may be gone, since a node must always be able to clean up.
    fn hold_for_undo(&self, id: &str) -> Result<Held> {
        let unknown = || Status::not_found(format!("{id:?} is not the id of a csi-local volume"));
        self.pool.hold(self.pool.parse(Kind::Volume, id)?.ok_or_else(unknown)?)
    }

    fn attachment<'a>(&self, id: &str, volume: &'a mut Volume) -> Result<&'a mut Attachment> {
        let detached = || Status::failed_precondition(format!("{id} is not attached to node {}", self.node));
        volume.attachments.get_mut(&self.node).ok_or_else(detached)
    }

    fn expect_at(&self, id: &str, volume: &Volume, path: &Path) -> Result<()> {
        let mine = volume.attachments.get(&self.node);
        let is_staging = mine.is_some_and(|mine| mine.staged.as_deref() == Some(path));
        let recorded = is_staging || mine.is_some_and(|mine| mine.targets.contains_key(path));
        let leaves_no_trace = is_staging && !matches!(volume.backing, Backing::Ext4 { .. });
        if recorded && (leaves_no_trace || mount::is_exposed(path).doing("inspect volume_path")?) {
            return Ok(());
        }
        Err(Status::not_found(format!("{id} is neither staged nor published at {}", path.display())))
    }
}

/// Whether the access mode lets `node` publish at `target`, given where the volume is published already.
fn admit_target(volume: &Volume, node: &str, target: &Path, access: &Access, read_only: bool) -> Result<()> {
    for (other_node, attachment) in &volume.attachments {
        for (path, other) in &attachment.targets {
            let place = format_args!("at {} on node {other_node}", path.display());
            if other_node == node && path == target {
                if other.read_only != read_only {
                    return Err(Status::already_exists(format!("it is published {place} with another `readonly`")));
                }
            } else if !access.allows_several_targets() {
                return Err(Status::failed_precondition(format!("its access mode allows one user, who is {place}")));
            } else if access.mode == Mode::MultiNodeSingleWriter && !read_only && !other.read_only && other_node != node
            {
                return Err(Status::failed_precondition(format!("its access mode allows one writer, who is {place}")));
            }
        }
    }
    Ok(())
}

fn forget_lost_targets(attachment: &mut Attachment) -> Result<()> {
    for (path, target) in std::mem::take(&mut attachment.targets) {
        if mount::is_exposed(&path).doing(format_args!("inspect {}", path.display()))? {
            attachment.targets.insert(path, target);
        }
    }
    Ok(())
}

/// The device inherits the lock on the image, so no other machine can attach the image while the device exists.
fn attach_image(id: &str, image: &Path, allocated: bool, release: Release) -> Result<LoopDevice> {
    let busy = || Status::failed_precondition(format!("another machine still has the image of {id} attached"));
    let claimed = claim_image(image).doing(format_args!("open the image of {id}"))?.ok_or_else(busy)?;
    if allocated {
        match LoopDevice::attach_without_discard(&claimed, release) {
            Ok(device) => return Ok(device),
            Err(error) => tracing::warn!(id, %error, "cannot switch discards off; do not run fstrim on this volume"),
        }
    }
    LoopDevice::attach(&claimed, release).doing(format_args!("attach {id} to a loop device"))
}

/// Gives an image that is allocated in full any blocks that it has lost. It works without them, so this only warns.
fn refill(held: &Held, volume: &Volume) {
    let path = volume.backing.data_in(&held.dir);
    if volume.allocated
        && image::unallocated(&path, volume.capacity).is_ok_and(|lost| lost > 0)
        && let Err(error) = image::fill_holes(&path)
    {
        tracing::warn!(id = %held.id, %error, "cannot allocate an image in full again; free space in the pool");
    }
}

/// Whether the volume has outgrown its file system.
fn has_outgrown_file_system(volume: &Volume) -> bool {
    matches!(volume.backing, Backing::Ext4 { formatted } if formatted < volume.capacity)
}

fn grow_file_system(held: &Held, volume: &mut Volume, device: &LoopDevice) -> Result<()> {
    ext4::grow(&device.path).doing(format_args!("grow the file system of {}", held.id))?;
    volume.backing = Backing::Ext4 { formatted: volume.capacity };
    held.write(volume)
}

fn explain_flags(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::InvalidInput => io::Error::other("ext4 refused a mount flag or the image; dmesg says which"),
        _ => error,
    }
}
