//! Gives a task a private view of the host's files, with its mounts in place.
//!
//! A mount needs something to be mounted on. Where the host has nothing at that path, the folder above is covered by
//! a *stand-in*: a tmpfs into which each of the folder's entries is mounted again, with room for the new one. So the
//! host is left as it was. Stand-ins end up read-only, as anything written straight into one would be lost.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::XattrFlags;
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, FsPickFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags,
    UnmountFlags,
};
use rustix::thread::UnshareFlags;

use crate::file_tree;
use crate::workload::folder::TaskFolder;
use crate::workload::mount_source::open_source;
use crate::workload::process::orders::{Placement, Source};
use crate::workload::process::user::User;
use crate::workload::{Context, Result, mount_table};

/// Marks a folder below which some agent on this machine has its volumes mounted.
const VOLUMES_ATTRIBUTE: &str = "trusted.berth.volumes";
/// A folder with more entries gets no stand-in, and the mount point is made on the host instead.
const MAX_STAND_IN_ENTRIES: usize = 1024;

/// Lets the tasks of other agents on this machine keep clear of the mounts below `volumes`.
pub fn mark_volumes_folder(volumes: &Path) {
    // Fails without root, where there are no mounts either, and on a few file systems.
    let _ = rustix::fs::setxattr(volumes, VOLUMES_ATTRIBUTE, b"1", XattrFlags::empty());
}

pub fn enter(
    folder: &TaskFolder,
    mut placements: Vec<Placement>,
    binary: Option<PathBuf>,
    volumes: &Path,
    user: Option<&User>,
) -> Result<()> {
    unshare().context(|| "cannot make a private mount namespace".into())?;
    // These are mounted on their own paths, so that they stay visible if a later mount covers a folder above them.
    for path in [folder.work(), folder.bin()].into_iter().chain(binary) {
        placements
            .push(Placement { target: path.clone(), source: Source::Path { path, sub_path: None, read_only: false } });
    }
    let mut mounts = BTreeMap::new();
    for Placement { source, target } in placements {
        mounts.insert(folder.work().join(&target), detached_mount(source, &target)?);
    }
    drop_volume_mounts(volumes)?;

    let mut view = View { user, stand_ins: Vec::new(), placed: Vec::new() };
    // In order of path, so that an outer mount comes before those inside it.
    for (target, mount) in mounts {
        view.place(&mount, &target).context(|| format!("cannot mount at {target:?}"))?;
        view.placed.push(target);
    }
    view.stand_ins.iter().try_for_each(seal).context(|| "cannot finish the task's mount namespace".into())
}

fn unshare() -> io::Result<()> {
    // SAFETY: the supervisor has one thread, and the table of descriptors is not among what is unshared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS)? };
    Ok(mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

fn detached_mount(source: Source, target: &Path) -> Result<OwnedFd> {
    let made = match source {
        Source::Tmpfs { size_bytes } => tmpfs(size_bytes.map(|size| ("size", size.to_string()))),
        Source::Path { path, sub_path, read_only } => {
            let copy = copy_mounts(&open_source(&path, sub_path.as_deref())?, "".as_ref());
            copy.and_then(|copy| if read_only { make_read_only(&copy).map(|()| copy) } else { Ok(copy) })
        }
    };
    made.context(|| format!("cannot prepare the mount for {target:?}"))
}

/// A new namespace holds a copy of every mount, and each copy would keep its volume's device busy after an unstage.
fn drop_volume_mounts(own: &Path) -> Result<()> {
    let mut known = BTreeMap::from([(own.to_path_buf(), true)]);
    for entry in mount_table::read()?.iter().rev() {
        let above: Vec<_> = entry.point.ancestors().skip(1).collect();
        // From the top down, so as not to look inside a volume, whose server may be gone.
        let is_volume = above.into_iter().rev().any(|folder| {
            let is_marked = || rustix::fs::lgetxattr(folder, VOLUMES_ATTRIBUTE, &mut [0; 8]).is_ok();
            *known.entry(folder.into()).or_insert_with(is_marked)
        });
        if is_volume {
            // It may have gone already, with its parent or from the host.
            let _ = mount::unmount(&entry.point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
        }
    }
    Ok(())
}

struct View<'a> {
    user: Option<&'a User>,
    stand_ins: Vec<OwnedFd>,
    placed: Vec<PathBuf>,
}

impl View<'_> {
    fn place(&mut self, mount: &OwnedFd, target: &Path) -> io::Result<()> {
        let folder = file_tree::is_folder(mount)?;
        // What lies inside the task's own mounts was written by a task, so no symlink there may lead out.
        let base = match self.placed.iter().rfind(|outer| target.starts_with(outer)) {
            Some(outer) => outer.clone(),
            None => self.make_room(target)?,
        };
        let rest = target.strip_prefix(&base).map_err(io::Error::other)?;
        let point = file_tree::make_beneath(&file_tree::handle(&base)?, rest, folder)?;
        if file_tree::is_folder(&point)? != folder {
            return Err(io::Error::other(if folder { "a file is in the way" } else { "a folder is in the way" }));
        }
        attach(mount, &point)
    }

    /// Returns the longest part of `target` that exists, having seen to it that the rest may be made there.
    fn make_room(&mut self, target: &Path) -> io::Result<PathBuf> {
        // The user could see nothing in that folder anyway, so an empty stand-in takes nothing away.
        if let Some(blocked) = self.user.and_then(|user| user.blocked_at(target)) {
            self.cover(blocked, [("mode", "755".into())])?;
        }
        let existing = target.ancestors().find(|path| path.exists()).unwrap_or(target);
        if existing != target && !self.is_stand_in(existing)? {
            self.mirror(existing)?;
        }
        Ok(existing.into())
    }

    fn is_stand_in(&self, path: &Path) -> io::Result<bool> {
        let device = path.metadata()?.dev();
        Ok(self.stand_ins.iter().any(|stand_in| rustix::fs::fstat(stand_in).is_ok_and(|stat| stat.st_dev == device)))
    }

    fn cover(&mut self, path: &Path, options: impl IntoIterator<Item = (&'static str, String)>) -> io::Result<OwnedFd> {
        let stand_in = tmpfs(options)?;
        attach(&stand_in, &file_tree::handle(path)?)?;
        self.stand_ins.push(stand_in.try_clone()?);
        Ok(stand_in)
    }

    fn mirror(&mut self, path: &Path) -> io::Result<()> {
        let original = file_tree::handle(path)?;
        let model = path.metadata()?;
        let entries = fs::read_dir(path)?.take(MAX_STAND_IN_ENTRIES + 1).collect::<io::Result<Vec<_>>>()?;
        // A world-writable folder such as /tmp gets no stand-in, because programs expect to write to it.
        if model.mode() & 0o002 != 0 || entries.len() > MAX_STAND_IN_ENTRIES {
            return Ok(());
        }
        let is_root = path.canonicalize()?.parent().is_none();
        let mode = format!("{:o}", model.mode() & 0o7777);
        let options = [("mode", mode), ("uid", model.uid().to_string()), ("gid", model.gid().to_string())];
        let stand_in = self.cover(path, options)?;
        for entry in entries {
            let name = PathBuf::from(entry.file_name());
            let kind = entry.file_type()?;
            let repeat = || {
                if kind.is_symlink() {
                    let destination = rustix::fs::readlinkat(&original, &name, Vec::new())?;
                    return Ok(rustix::fs::symlinkat(destination, &stand_in, &name)?);
                }
                let copy = copy_mounts(&original, &name)?;
                attach(&copy, &file_tree::make_beneath(&stand_in, &name, file_tree::is_folder(&copy)?)?)
            };
            file_tree::ignore_missing(repeat())?;
        }
        // A mount on top of the root does not move the processes that are already there.
        if is_root {
            rustix::process::fchdir(&stand_in)?;
            rustix::process::chroot(".")?;
        }
        Ok(())
    }
}

fn tmpfs(options: impl IntoIterator<Item = (&'static str, String)>) -> io::Result<OwnedFd> {
    let context = mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (name, value) in options {
        mount::fsconfig_set_string(&context, name, value)?;
    }
    mount::fsconfig_create(&context)?;
    let flags = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
    Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?)
}

/// Makes the file system read-only, and with it every copy of its mount.
fn seal(stand_in: &OwnedFd) -> io::Result<()> {
    let context = mount::fspick(stand_in, "", FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC)?;
    mount::fsconfig_set_flag(&context, "ro")?;
    Ok(mount::fsconfig_reconfigure(&context)?)
}

fn copy_mounts(base: &OwnedFd, name: &Path) -> io::Result<OwnedFd> {
    let copy = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    Ok(mount::open_tree(base, name, copy | OpenTreeFlags::AT_EMPTY_PATH | OpenTreeFlags::AT_NO_AUTOMOUNT)?)
}

fn attach(mount: &OwnedFd, point: &OwnedFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(mount, "", point, "", flags)?)
}

fn make_read_only(mount: &OwnedFd) -> io::Result<()> {
    let change = libc::mount_attr { attr_set: libc::MOUNT_ATTR_RDONLY, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    // SAFETY: the path is a C string, and `change` is as large as stated.
    let result = unsafe {
        libc::syscall(libc::SYS_mount_setattr, mount.as_raw_fd(), c"".as_ptr(), flags, &change, size_of_val(&change))
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
