//! File operations that stay inside a folder, whatever symlinks or mounts a task has left in it.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

/// Each level costs a descriptor and a stack frame.
pub const MAX_DEPTH: usize = 512;
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// `None` where the file is not there.
pub fn if_present<T>(result: Result<T, impl Into<io::Error>>) -> io::Result<Option<T>> {
    match result.map_err(Into::into) {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// Opens `path` only to refer to it, which touches no device and needs no permission on the file itself.
pub fn handle(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, HANDLE, Mode::empty())?)
}

/// A short path that leads to `fd`'s file, even once that has been renamed or covered by a mount.
pub fn path_of(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

pub fn is_folder(fd: impl AsFd) -> io::Result<bool> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode).is_dir())
}

/// Deletes a folder and all in it. Follows no symlink, and fails at a mount without touching what is mounted.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(io::Error::other("it names no folder"));
    };
    ignore_missing(handle(parent).and_then(|parent| remove_entry(&parent, name, 0)))
}

fn remove_entry(parent: &OwnedFd, name: &OsStr, depth: usize) -> io::Result<()> {
    let mounted =
        || io::Error::new(io::ErrorKind::ResourceBusy, format!("{name:?} is a mount point; unmount it first"));
    match rustix::fs::unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) if depth < MAX_DEPTH => {}
        Err(Errno::ISDIR) => return Err(io::Error::other(format!("folders nest more than {MAX_DEPTH} deep"))),
        Err(Errno::BUSY) => return Err(mounted()),
        other => return Ok(other?),
    }
    let inside = ResolveFlags::NO_XDEV | ResolveFlags::NO_SYMLINKS;
    let folder = match rustix::fs::openat2(parent, name, HANDLE | OFlags::DIRECTORY, Mode::empty(), inside) {
        Err(Errno::XDEV) => return Err(mounted()),
        other => other?,
    };
    // Tasks leave read-only folders behind. If this fails and it matters, the next step says so.
    let mode = Mode::from_raw_mode(rustix::fs::fstat(&folder)?.st_mode);
    if !mode.contains(Mode::RWXU) {
        let _ = rustix::fs::chmod(path_of(&folder), mode | Mode::RWXU);
    }
    // The listing is closed first, so that each level holds only one descriptor.
    let names = fs::read_dir(path_of(&folder))?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    for name in names {
        ignore_missing(remove_entry(&folder, &name, depth + 1))?;
    }
    Ok(rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR)?)
}

pub fn ignore_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// The names along `path`, which may not climb with `..`.
pub fn names(path: &Path) -> io::Result<Vec<OsString>> {
    let name = |component| match component {
        Component::Normal(name) => Some(Ok(OsString::from(name))),
        Component::ParentDir => Some(Err(io::Error::other("`..` is not allowed in it"))),
        _ => None,
    };
    path.components().filter_map(name).collect()
}

/// Opens `path` inside `root`, making what is missing: folders, and at the end an empty file unless `folder`.
/// A new folder takes the owner and mode of the one that holds it. Symlinks are followed while they stay inside.
pub fn make_beneath(root: &OwnedFd, path: &Path, folder: bool) -> io::Result<OwnedFd> {
    if path.is_absolute() {
        return Err(io::Error::other("it must be a relative path"));
    }
    let names = names(path)?;
    let mut so_far = PathBuf::new();
    let mut current = root.try_clone()?;
    for (index, name) in names.iter().enumerate() {
        so_far.push(name);
        current = match open_beneath(root, &so_far) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                make_entry(&current, name, folder || index + 1 < names.len())?;
                open_beneath(root, &so_far)?
            }
            other => other?,
        };
    }
    Ok(current)
}

fn open_beneath(root: &OwnedFd, path: &Path) -> io::Result<OwnedFd> {
    let beneath = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
    // The kernel asks for another try when any rename or mount races with a symlink that holds `..`.
    for _ in 0..64 {
        match rustix::fs::openat2(root, path, HANDLE, Mode::empty(), beneath) {
            Err(Errno::AGAIN) => {}
            Err(Errno::XDEV) => return Err(io::Error::other(format!("{path:?} is a symlink that leads outside"))),
            other => return Ok(other?),
        }
    }
    Err(Errno::AGAIN.into())
}

fn make_entry(parent: &OwnedFd, name: &OsStr, folder: bool) -> io::Result<()> {
    let made = match folder {
        true => rustix::fs::mkdirat(parent, name, Mode::RWXU),
        false => rustix::fs::mknodat(parent, name, FileType::RegularFile, Mode::RUSR, 0),
    };
    match made {
        Err(Errno::EXIST) => return Ok(()),
        other => other?,
    }
    if folder {
        let model = rustix::fs::fstat(parent)?;
        let new = rustix::fs::openat(parent, name, HANDLE | OFlags::NOFOLLOW | OFlags::DIRECTORY, Mode::empty())?;
        // Only root may give a folder away, and some file systems have no owners or modes.
        let _ = std::os::unix::fs::chown(path_of(&new), Some(model.st_uid), Some(model.st_gid));
        let _ = rustix::fs::chmod(path_of(&new), Mode::from_raw_mode(model.st_mode));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn removing_a_tree_spares_what_its_symlinks_point_at() {
        let dir = tempfile::tempdir().unwrap();
        let tree = dir.path().join("tree");
        let volume = dir.path().join("volume");
        fs::create_dir_all(tree.join("locked/deeper")).unwrap();
        fs::create_dir(&volume).unwrap();
        fs::write(volume.join("rows"), "precious").unwrap();
        symlink(&volume, tree.join("locked/data")).unwrap();
        fs::set_permissions(tree.join("locked"), fs::Permissions::from_mode(0o500)).unwrap();

        remove_tree(&tree).unwrap();
        remove_tree(&tree).unwrap();

        assert!(!tree.exists());
        assert_eq!(fs::read_to_string(volume.join("rows")).unwrap(), "precious");
    }
}
