//! Walks a tree that a task may be changing, without ever following a link or entering a mount.

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Dir, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::csi_local::error::if_present;
use crate::file_tree::MAX_DEPTH;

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
    let children = Dir::read_from(&dir)?.collect::<Result<Vec<_>, _>>()?;
    for child in &children {
        let name = OsStr::from_bytes(child.file_name().to_bytes());
        if name != "." && name != ".." {
            descend(dir.as_fd(), name, &path.join(name), depth + 1, visitor)?;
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

#[derive(Default, PartialEq, Eq)]
pub struct Survey {
    pub bytes: u64,
    pub inodes: u64,
    /// Differs between two surveys if anything was written, added or removed between them.
    pub fingerprint: u64,
}

pub fn survey(root: &Path) -> io::Result<Survey> {
    let mut survey = Survey::default();
    walk(root, &mut |visit, Entry { metadata, path, .. }| {
        if visit != Visit::Leave {
            let names = if metadata.is_dir() { 1 } else { metadata.nlink().max(1) };
            survey.bytes += metadata.blocks() * 512 / names;
            survey.inodes += 1;
            let mut hasher = DefaultHasher::new();
            (path, metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec()).hash(&mut hasher);
            survey.fingerprint ^= hasher.finish();
        }
        Ok(())
    })?;
    Ok(survey)
}
