//! Walks a tree that a task may be changing, without ever following a link or entering a mount.

use std::ffi::OsStr;
use std::fs::{File, Metadata};

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;

use std::path::Path;

use rustix::fs::{Dir, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::file_tree::{MAX_DEPTH, if_present};

/// A folder is visited twice, around its contents.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Visit {
    Enter,
    Leave,
    Leaf,
}

pub struct Entry<'a> {
    pub parent: BorrowedFd<'a>,
    pub name: &'a OsStr,
    /// The path relative to the root of the walk. It is empty for the root itself.
    pub path: &'a Path,
    pub metadata: Metadata,
}

impl Entry<'_> {
    pub fn open(&self) -> io::Result<File> {
        // Without NONBLOCK, a file swapped for a FIFO would hang the walk.
        open_in(self.parent, self.name, OFlags::RDONLY | OFlags::NONBLOCK)
    }
}

type Visitor<'a> = dyn FnMut(Visit, &Entry<'_>) -> io::Result<()> + 'a;

/// Skips entries that vanish during the walk, and fails if it meets a mount.
pub fn walk(root: &Path, visitor: &mut Visitor<'_>) -> io::Result<()> {
    let (parent, name) = root.parent().zip(root.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    descend(File::open(parent)?.as_fd(), name, Path::new(""), 0, visitor)
}

/// As [`walk`], for a folder that may itself be a mount, or be reached by a link.
pub fn walk_within(root: &Path, visitor: &mut Visitor<'_>) -> io::Result<()> {
    descend(File::open(root)?.as_fd(), OsStr::new("."), Path::new(""), 0, visitor)
}

fn descend(
    parent: BorrowedFd<'_>,
    name: &OsStr,
    path: &Path,
    depth: usize,
    visitor: &mut Visitor<'_>,
) -> io::Result<()> {
    let Some(metadata) = if_present(open_in(parent, name, OFlags::PATH).and_then(|file| file.metadata()))? else {
        return Ok(());
    };
    let entry = Entry { parent, name, path, metadata };
    if !entry.metadata.is_dir() {
        return if_present(visitor(Visit::Leaf, &entry)).map(drop);
    }
    if depth == MAX_DEPTH {
        return Err(io::Error::other(format!("folders are nested more than {MAX_DEPTH} deep")));
    }
    let Some(dir) = if_present(visitor(Visit::Enter, &entry).and_then(|()| entry.open()))? else { return Ok(()) };
    // The names are taken as they come, so that a large folder takes no more memory than a small one.
    let mut dir = Dir::new(dir)?;
    while let Some(child) = dir.read().transpose()? {
        let name = OsStr::from_bytes(child.file_name().to_bytes());
        if name != "." && name != ".." {
            descend(dir.fd()?, name, &path.join(name), depth + 1, visitor)?;
        }
    }
    if_present(visitor(Visit::Leave, &entry)).map(drop)
}

fn open_in(parent: BorrowedFd<'_>, name: &OsStr, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    match rustix::fs::openat2(parent, name, flags, Mode::empty(), ResolveFlags::NO_XDEV) {
        Ok(fd) => Ok(fd.into()),
        Err(Errno::XDEV) => {
            Err(io::Error::new(io::ErrorKind::ResourceBusy, format!("{name:?} in it is a mount; unmount that first")))
        }
        Err(errno) => Err(errno.into()),
    }
}
