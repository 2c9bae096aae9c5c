//! A pool inside one XFS image, which gives any host snapshots that share their blocks.
//!
//! The image is the file beside the pool's folder, with `.xfs` added to its name. Once it exists it is always mounted, so
//! that leaving out the flag cannot begin an empty pool in its place.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use rustix::mount::MountFlags;

use super::host::loop_device::{LoopDevice, Release};
use super::host::{Powers, copy, image, mount, tool};
use super::pool;
use crate::api::Size;

/// mkfs.xfs makes nothing smaller.
const LEAST_SIZE: u64 = 320 << 20;

fn beside(pool: &Path, extension: &str) -> PathBuf {
    pool.with_added_extension(extension)
}

/// Mounts the pool's image if it has one or is to get one, and grows it to `size`.
pub fn mount(pool: &Path, size: Option<Size>, powers: &Powers) -> anyhow::Result<()> {
    let pool: &Path = &std::path::absolute(pool)?.components().collect::<PathBuf>();
    let path = beside(pool, "xfs");
    if size.is_none() && !path.try_exists()? {
        return Ok(());
    }
    if let Err(why) = powers.loop_devices {
        bail!("{why}");
    }
    pool::make_dir(pool)?;
    // Instances on one machine may share the pool.
    let turn = File::create(beside(pool, "lock"))?;
    turn.lock()?;
    let size = size.map_or(0, Size::bytes);
    if !path.try_exists()? {
        create(pool, &path, size)?;
    }
    let device = attach(&path)?;
    if !device.holds(pool) {
        check_is_empty(pool)?;
        rustix::mount::mount(&device.path, pool, "xfs", MountFlags::NOATIME, None).context("cannot mount it as XFS")?;
    }
    if size > 0 {
        // A pool that cannot grow is still needed by the volumes in it.
        if let Err(error) = grow(pool, &path, &device, size) {
            tracing::error!("cannot grow {} to {}: {error:#}", path.display(), Size::from_bytes(size));
        }
    }
    Ok(())
}

fn check_is_empty(pool: &Path) -> anyhow::Result<()> {
    ensure!(
        !mount::is_mount(pool)? && fs::read_dir(pool)?.next().is_none(),
        "its folder is in use already; run a second plugin with --pool-image and another --pool, and bring the volumes \
         over with `berth move --to-plugin`"
    );
    Ok(())
}

/// The image gets its name only once it is whole.
fn create(pool: &Path, path: &Path, size: u64) -> anyhow::Result<()> {
    ensure!(size >= LEAST_SIZE, "--pool-image must be at least {}", Size::from_bytes(LEAST_SIZE));
    check_is_empty(pool)?;
    let draft = beside(pool, "xfs.new");
    crate::file_tree::ignore_missing(fs::remove_file(&draft))?;
    let made = copy::create_private(&draft)
        .and_then(|file| file.set_len(image::length_for(size)))
        .and_then(|()| tool::run("mkfs.xfs", "xfsprogs", &["-q", "-K", "-m", "reflink=1"], &draft, 0))
        // XFS shuts itself down if a write to its device fails, so the host must never run out of space under it.
        .and_then(|()| image::fill_holes(&draft))
        .and_then(|()| fs::rename(&draft, path));
    made.inspect_err(|_| drop(fs::remove_file(&draft)))?;
    Ok(path.parent().map_or(Ok(()), pool::sync)?)
}

/// An instance in another container may have it attached, and two devices on one image would destroy it.
fn attach(path: &Path) -> anyhow::Result<LoopDevice> {
    if let Some(device) = LoopDevice::find(path, false)? {
        return Ok(device);
    }
    let image = super::capture::claim_image(path)?.context("another machine has it mounted; only one may")?;
    Ok(LoopDevice::attach_without_discard(&image, Release::WhenUnused)
        .or_else(|_| LoopDevice::attach(&image, Release::WhenUnused))?)
}

fn grow(pool: &Path, path: &Path, device: &LoopDevice, size: u64) -> anyhow::Result<()> {
    image::extend_in_full(path, size)?;
    device.refresh_size()?;
    Ok(tool::run("xfs_growfs", "xfsprogs", &[], pool, 0)?)
}
