//! Prepares the host paths that a container mounts. These functions block.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use parking_lot::Mutex;
use rustix::fs::FileType;
use rustix::mount::{self, MountPropagationFlags, MoveMountFlags, UnmountFlags};

use super::request::Bind;
use crate::file_tree;
use crate::workload::folder::{TaskFolder, make_folder};
use crate::workload::mount_source::open_source;
use crate::workload::{CONTAINER_SOCKET_DIR, Context, Launch, Mount, Propagation, Result, mount_table};

/// `files` says where each of the launch's config files was written.
pub fn prepare(folder: &TaskFolder, launch: &Launch, files: &[PathBuf]) -> Result<Vec<Bind>> {
    let bind = |source: &Path, target: &Path, read_only, propagation| {
        let source = source.canonicalize().context(|| format!("cannot open {source:?} to mount it"))?;
        Ok(Bind { source, target: target.into(), read_only, propagation, device: None, may_relabel: false })
    };
    let own = |source: &Path, target: &Path| {
        Ok(Bind { may_relabel: true, ..bind(source, target, false, Propagation::None)? })
    };
    let mut binds = Vec::new();
    for (index, mount) in launch.mounts.iter().enumerate() {
        binds.push(volume(mount, &pins(folder).join(index.to_string()))?);
    }
    for (file, written) in launch.files.iter().zip(files) {
        binds.push(own(written, &file.path)?);
    }
    for mount in &launch.host_mounts {
        binds.push(bind(&mount.source, &mount.target, mount.read_only, mount.propagation)?);
    }
    let Some(plugin) = &launch.plugin else { return Ok(binds) };
    make_folder(&plugin.socket_dir, 0o700, None)?;
    binds.push(own(&plugin.socket_dir, CONTAINER_SOCKET_DIR.as_ref())?);
    if let Some(tree) = &plugin.staging_tree {
        make_folder(tree, 0o711, None)?;
        let staging = bind(tree, tree, false, Propagation::Bidirectional)?;
        share(&staging.source)?;
        binds.push(staging);
        let devices = Path::new("/dev");
        if !binds.iter().any(|bind| bind.target == devices) {
            binds.push(bind(devices, devices, false, Propagation::None)?);
        }
    }
    Ok(binds)
}

fn volume(mount: &Mount, pin: &Path) -> Result<Bind> {
    let opened = open_source(&mount.source, mount.sub_path.as_deref())?;
    let failed = || format!("cannot prepare the mount for {:?}", mount.target);
    // The engine takes a path, and another task on the volume could put a symlink along that path after it was checked.
    let source = match mount.sub_path.is_some() && rustix::process::geteuid().is_root() {
        true => hold(&opened, pin).map(|()| pin.into()),
        false => fs::read_link(file_tree::path_of(&opened)),
    };
    let stat = rustix::fs::fstat(&opened).context(failed)?;
    // A device file that a task made on its volume must not open that device to it.
    let is_device = mount.sub_path.is_none() && FileType::from_raw_mode(stat.st_mode).is_block_device();
    Ok(Bind {
        source: source.context(failed)?,
        target: mount.target.clone(),
        read_only: mount.read_only,
        propagation: Propagation::None,
        device: is_device.then(|| (rustix::fs::major(stat.st_rdev), rustix::fs::minor(stat.st_rdev))),
        may_relabel: !is_device,
    })
}

fn pins(folder: &TaskFolder) -> PathBuf {
    folder.0.join("pins")
}

/// Mounts `source` at `pin`, where no task can reach it, until [`release`].
fn hold(source: &OwnedFd, pin: &Path) -> io::Result<()> {
    let parent = pin.parent().unwrap_or(pin);
    make_folder(parent, 0o700, None).map_err(io::Error::other)?;
    if file_tree::is_folder(source)? { fs::create_dir(pin) } else { fs::write(pin, "") }?;
    Ok(mount::mount_bind(file_tree::path_of(source), pin)?)
}

/// Undoes [`hold`]. A container that has started has its own mounts, and no longer needs these.
pub fn release(folder: &TaskFolder) -> Result<()> {
    let pins = pins(folder);
    for entry in fs::read_dir(&pins).into_iter().flatten().flatten() {
        // If a pin stays mounted, the removal below reports it.
        let _ = mount::unmount(entry.path(), UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
    }
    file_tree::remove_tree(&pins).context(|| format!("cannot delete {pins:?}"))
}

/// Sees to it that mounts made below `tree` in a container appear on the host.
fn share(tree: &Path) -> Result<()> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let table = mount_table::read()?;
    let enclosing = table.iter().filter(|entry| tree.starts_with(&entry.point)).max_by_key(|entry| &entry.point);
    if enclosing.is_some_and(|enclosing| enclosing.shared) {
        return Ok(());
    }
    let make_shared = || {
        if enclosing.is_none_or(|enclosing| enclosing.point != tree) {
            mount_on_itself(tree, table.iter().map(|entry| entry.point.as_path()))?;
        }
        io::Result::Ok(mount::mount_change(tree, MountPropagationFlags::SHARED | MountPropagationFlags::REC)?)
    };
    make_shared().context(|| format!("cannot make {tree:?} a shared mount, which a node plugin needs and root can do"))
}

/// Bind-mounts `tree` on itself, and moves the mounts below it onto the new mount. Copying them would leave the
/// originals hidden, and their disks busy.
fn mount_on_itself<'a>(tree: &Path, points: impl Iterator<Item = &'a Path>) -> io::Result<()> {
    let mut below: Vec<_> = points.filter(|point| point.starts_with(tree)).collect();
    below.sort();
    below.dedup_by(|inner, outer| inner.starts_with(outer));
    let handles = below.iter().map(|point| file_tree::handle(point)).collect::<io::Result<Vec<_>>>()?;
    mount::mount_bind(tree, tree)?;
    for (handle, point) in handles.iter().zip(below) {
        mount::move_mount(handle, "", rustix::fs::CWD, point, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    }
    Ok(())
}
