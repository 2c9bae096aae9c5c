//! Asks a mounted file system how it is, without reading or writing any of its files.

use std::path::Path;

use rustix::fs::{
    AtFlags, CWD, FileType, StatVfsMountFlags, StatxAttributes, StatxFlags, major, minor, stat, statfs, statx,
};
use rustix::io::Errno;

use crate::agent::decide::MountCheck;

/// Whether a mount, a link or a device is there, rather than nothing or a plain file or folder.
pub fn is_mounted(path: &Path) -> bool {
    match statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE) {
        Ok(found) => {
            let is_plain =
                matches!(FileType::from_raw_mode(found.stx_mode.into()), FileType::Directory | FileType::RegularFile);
            !is_plain || found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
        }
        // Any other error comes from a dead mount.
        Err(error) => error != Errno::NOENT,
    }
}

/// Blocks for as long as the file system does.
pub fn examine(path: &Path) -> MountCheck {
    if !is_mounted(path) {
        return MountCheck::Gone;
    }
    // A network or FUSE file system asks its server for `statfs`, and XFS fails `stat` once it has shut itself down.
    let (file_system, file) = match statfs(path).and_then(|file_system| Ok((file_system, stat(path)?))) {
        Ok(found) => found,
        Err(
            error @ (Errno::NOTCONN | Errno::CONNABORTED | Errno::STALE | Errno::IO | Errno::NODEV | Errno::HOSTDOWN),
        ) => {
            return MountCheck::Dead(std::io::Error::from(error).to_string());
        }
        // Storage that squashes root may refuse the agent and still serve the task.
        Err(_) => return MountCheck::Unknown,
    };
    let flags = StatVfsMountFlags::from_bits_retain(file_system.f_flags as u64);
    let is_ext4 = u32::try_from(file_system.f_type) == Ok(linux_raw_sys::general::EXT4_SUPER_MAGIC);
    if flags.contains(StatVfsMountFlags::RDONLY) || is_ext4 && has_stopped_writing(file.st_dev) == Some(true) {
        MountCheck::ReadOnly
    } else {
        MountCheck::Writable
    }
}

/// After an error, ext4 in newer kernels refuses writes without marking the mount read-only. Only its options say so.
fn has_stopped_writing(device: u64) -> Option<bool> {
    let link = std::fs::read_link(format!("/sys/dev/block/{}:{}", major(device), minor(device))).ok()?;
    let options = std::fs::read_to_string(Path::new("/proc/fs/ext4").join(link.file_name()?).join("options")).ok()?;
    Some(options.lines().any(|option| option == "emergency_ro" || option == "shutdown"))
}
