//! Copies a file or a tree as it is: holes, links, owners, modes, times and extended attributes.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;

use crate::file_walk::{Entry, Visit, walk};

/// The kernel's limit on one extended attribute, and on the list of their names.
const XATTR_MAX: usize = 64 << 10;

/// `to` must not exist, and nobody else may be writing where it goes. Syncs nothing.
pub fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let mut first_names = HashMap::<u64, PathBuf>::new();
    walk(from, &mut |visit, entry| {
        // Collecting drops the trailing slash that joining an empty path adds.
        let to: PathBuf = to.join(entry.path).components().collect();
        match visit {
            Visit::Enter => return fs::create_dir(&to),
            Visit::Leave => {}
            Visit::Leaf => {
                if let Some(first) = first_names.get(&entry.metadata.ino()) {
                    return fs::hard_link(first, &to);
                }
                copy_leaf(entry, &to)?;
                if entry.metadata.nlink() > 1 {
                    first_names.insert(entry.metadata.ino(), to.clone());
                }
            }
        }
        copy_attributes(entry, &to)
    })
}

/// Copies a file in one atomic step by sharing its blocks. If the file system cannot do that, it returns false and
/// leaves no file behind.
pub fn reflink(from: &Path, to: &Path) -> io::Result<bool> {
    let shared = rustix::fs::ioctl_ficlone(create_private(to)?, File::open(from)?).is_ok();
    if !shared {
        fs::remove_file(to)?;
    }
    Ok(shared)
}

/// Whether the file system of `dir`, which must be the caller's own, can share blocks between files.
pub fn shares_blocks(dir: &Path) -> io::Result<bool> {
    let [from, to] = ["probe.from", "probe.to"].map(|name| dir.join(name));
    create_private(&from)?;
    let shared = reflink(&from, &to)?;
    if shared {
        fs::remove_file(to)?;
    }
    fs::remove_file(from).map(|()| shared)
}

pub fn create_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

fn copy_leaf(entry: &Entry<'_>, to: &Path) -> io::Result<()> {
    match FileType::from_raw_mode(entry.metadata.mode()) {
        FileType::RegularFile => copy_contents(&entry.open()?, &create_private(to)?, entry.metadata.len()),
        FileType::Symlink => {
            let target = rustix::fs::readlinkat(entry.parent, entry.name, Vec::new())?;
            std::os::unix::fs::symlink(OsStr::from_bytes(target.as_bytes()), to)
        }
        special => Ok(rustix::fs::mknodat(CWD, to, special, Mode::RUSR, entry.metadata.rdev())?),
    }
}

fn copy_contents(mut from: &File, mut to: &File, length: u64) -> io::Result<()> {
    if rustix::fs::ioctl_ficlone(to, from).is_ok() {
        return Ok(());
    }
    for data in super::image::data_ranges(from)? {
        from.seek(io::SeekFrom::Start(data.start))?;
        to.seek(io::SeekFrom::Start(data.start))?;
        io::copy(&mut from.take(data.end - data.start), &mut to)?;
    }
    to.set_len(length)
}

fn copy_attributes(entry: &Entry<'_>, to: &Path) -> io::Result<()> {
    let metadata = &entry.metadata;
    // The owner goes first, as changing it clears set-id bits and file capabilities.
    if rustix::process::geteuid().is_root() {
        std::os::unix::fs::lchown(to, Some(metadata.uid()), Some(metadata.gid()))?;
    }
    if metadata.is_file() || metadata.is_dir() {
        copy_extended_attributes(&entry.open()?, to)?;
    }
    if !metadata.is_symlink() {
        fs::set_permissions(to, metadata.permissions())?;
    }
    Ok(rustix::fs::utimensat(CWD, to, &times(metadata), AtFlags::SYMLINK_NOFOLLOW)?)
}

fn copy_extended_attributes(from: &File, to: &Path) -> io::Result<()> {
    let mut names = vec![0; XATTR_MAX];
    let length = match rustix::fs::flistxattr(from, &mut names[..]) {
        Err(Errno::NOTSUP) => 0,
        length => length?,
    };
    for name in names[..length].split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
        let mut value = vec![0; XATTR_MAX];
        let copied = rustix::fs::fgetxattr(from, name, &mut value[..])
            .and_then(|length| rustix::fs::lsetxattr(to, name, &value[..length], XattrFlags::empty()));
        match copied {
            // The attribute has been removed meanwhile, or is a security label that only the system may set.
            Ok(()) | Err(Errno::NODATA | Errno::PERM | Errno::ACCESS | Errno::NOTSUP) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}

fn times(metadata: &Metadata) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: metadata.atime(), tv_nsec: metadata.atime_nsec() as _ },
        last_modification: Timespec { tv_sec: metadata.mtime(), tv_nsec: metadata.mtime_nsec() as _ },
    }
}
