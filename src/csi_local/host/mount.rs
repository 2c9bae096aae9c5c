//! Mounts, and the symbolic links that stand in for them without root.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, StatVfsMountFlags, StatxAttributes, StatxFlags};
use rustix::mount::{MountFlags, UnmountFlags};

use crate::file_tree::if_present;

/// Mount flags, split by who understands them. They may hold secrets, hence no `Debug`.
#[derive(Clone)]
pub struct Flags {
    generic: MountFlags,
    for_file_system: Vec<String>,
}

impl Flags {
    pub fn parse(flags: &[String]) -> Flags {
        let mut parsed = Flags { generic: MountFlags::empty(), for_file_system: Vec::new() };
        for flag in flags.iter().flat_map(|flags| flags.split(',')) {
            match flag {
                "" | "defaults" | "rw" | "suid" | "dev" | "exec" | "atime" => {}
                "ro" => parsed.generic |= MountFlags::RDONLY,
                "nosuid" => parsed.generic |= MountFlags::NOSUID,
                "nodev" => parsed.generic |= MountFlags::NODEV,
                "noexec" => parsed.generic |= MountFlags::NOEXEC,
                "noatime" => parsed.generic |= MountFlags::NOATIME,
                "nodiratime" => parsed.generic |= MountFlags::NODIRATIME,
                "relatime" => parsed.generic |= MountFlags::RELATIME,
                "strictatime" => parsed.generic |= MountFlags::STRICTATIME,
                other => parsed.for_file_system.push(other.to_owned()),
            }
        }
        parsed
    }

    /// These flags, without what makes ext4 punch holes in its image: discards, and the zeroing of inode tables, which
    /// are zero already. The last of two opposite flags wins.
    pub fn keeping_blocks(mut self) -> Flags {
        self.for_file_system.extend(["nodiscard".into(), "noinit_itable".into()]);
        self
    }

    pub fn needs_own_file_system(&self) -> bool {
        !self.for_file_system.is_empty()
    }

    pub fn read_only(&self) -> bool {
        self.generic.contains(MountFlags::RDONLY)
    }
}

/// Mounts the file system writable whatever the flags say. Each [`bind`] decides whether its own target is read-only.
pub fn ext4(device: &Path, at: &Path, flags: &Flags) -> io::Result<()> {
    let options = CString::new(flags.for_file_system.join(","))?;
    Ok(rustix::mount::mount(device, at, "ext4", flags.generic - MountFlags::RDONLY, options.as_c_str())?)
}

/// Makes `source`, a folder or a device, appear at `target`. Safe to repeat.
pub fn bind(source: &Path, target: &Path, flags: &Flags, read_only: bool) -> io::Result<()> {
    if !is_mount(target)? {
        remove_placeholder(target)?;
        if source.is_dir() { fs::create_dir(target) } else { File::create_new(target).map(drop) }?;
        rustix::mount::mount_bind(source, target)?;
    } else if !same_file(source, target) {
        return Err(io::Error::new(io::ErrorKind::ResourceBusy, "something else is mounted there"));
    }
    let mut wanted = flags.generic;
    wanted.set(MountFlags::RDONLY, read_only);
    if !wanted.is_empty() {
        // A remount replaces all flags, and must not shed the restrictions of the pool's own mount.
        let restrictions = StatVfsMountFlags::NOSUID | StatVfsMountFlags::NODEV | StatVfsMountFlags::NOEXEC;
        let kept = MountFlags::from_bits_retain((rustix::fs::statvfs(target)?.f_flag & restrictions).bits() as _);
        rustix::mount::mount_remount(target, MountFlags::BIND | wanted | kept, "")?;
    }
    Ok(())
}

/// Does the work of [`bind`] with a symbolic link, for a process that may not mount.
pub fn link(source: &Path, target: &Path) -> io::Result<()> {
    if same_file(source, target) {
        return Ok(());
    }
    remove_placeholder(target)?;
    std::os::unix::fs::symlink(source, target)
}

/// Whether [`bind`] or [`link`] is in effect at `target`. A reboot undoes a bind, but not a link.
pub fn is_exposed(target: &Path) -> io::Result<bool> {
    Ok(target.is_symlink() || is_mount(target)?)
}

/// Undoes [`bind`] or [`link`].
pub fn withdraw(target: &Path) -> io::Result<()> {
    unmount(target)?;
    remove_placeholder(target)
}

pub fn unmount(path: &Path) -> io::Result<()> {
    if !is_mount(path)? {
        return Ok(());
    }
    // A tool that another call is starting has copies of this process's open files for a moment.
    for _ in 0..20 {
        match rustix::mount::unmount(path, UnmountFlags::NOFOLLOW) {
            Err(rustix::io::Errno::BUSY) => std::thread::sleep(std::time::Duration::from_millis(25)),
            outcome => return Ok(outcome?),
        }
    }
    Ok(rustix::mount::unmount(path, UnmountFlags::NOFOLLOW)?)
}

pub fn is_mount(path: &Path) -> io::Result<bool> {
    let Some(stat) = if_present(rustix::fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty()))? else {
        return Ok(false);
    };
    Ok(stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

fn same_file(a: &Path, b: &Path) -> bool {
    match (fs::metadata(a), fs::metadata(b)) {
        // A restarted container has new files for the same devices.
        (Ok(a), Ok(b)) if a.file_type().is_block_device() => a.rdev() == b.rdev(),
        (Ok(a), Ok(b)) => (a.dev(), a.ino()) == (b.dev(), b.ino()),
        _ => false,
    }
}

/// Removes a link, an empty folder or an empty file, and fails on anything that holds data.
fn remove_placeholder(path: &Path) -> io::Result<()> {
    match if_present(fs::symlink_metadata(path))? {
        None => Ok(()),
        Some(found) if found.is_dir() => fs::remove_dir(path),
        Some(found) if found.is_symlink() || (found.is_file() && found.len() == 0) => fs::remove_file(path),
        Some(_) => Err(io::Error::other("it is a file that this plugin did not make")),
    }
}
