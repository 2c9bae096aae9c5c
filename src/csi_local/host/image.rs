//! Image files: their length, and how much of it has blocks of its own.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{FallocateFlags, SeekFrom};
use rustix::io::Errno;

pub fn length_for(capacity: u64) -> u64 {
    capacity.next_multiple_of(4096)
}

/// Never shortens the image. A crash may have left it longer than its record says, and a file
/// system may span all of it.
pub fn extend(path: &Path, capacity: u64) -> io::Result<()> {
    let image = File::options().write(true).open(path)?;
    image.set_len(length_for(capacity).max(image.metadata()?.len()))?;
    image.sync_all()
}

/// As [`extend`], with blocks for the new part. If that fails, the image is as long as it was.
pub fn extend_in_full(path: &Path, capacity: u64) -> io::Result<()> {
    let image = File::options().write(true).open(path)?;
    let length = image.metadata()?.len();
    if let Err(error) = allocate(&image, length..length_for(capacity)) {
        // A failed call keeps the blocks that it got, which may be all that the pool had.
        return image.set_len(length).and(Err(error));
    }
    image.sync_all()
}

/// Gives every hole blocks. It changes no data.
pub fn fill_holes(path: &Path) -> io::Result<()> {
    let image = File::options().read(true).write(true).open(path)?;
    let mut end = 0;
    // XFS wants room for all that it is asked to allocate, even for the parts that have blocks.
    for data in data_ranges(&image)? {
        allocate(&image, end..data.start)?;
        end = data.end;
    }
    allocate(&image, end..image.metadata()?.len())?;
    image.sync_all()
}

/// Copies the blocks that the image shares with another file, so that overwriting either takes no new space.
pub fn unshare(path: &Path) -> io::Result<()> {
    let image = File::options().read(true).write(true).open(path)?;
    for data in data_ranges(&image)? {
        match rustix::fs::fallocate(&image, FallocateFlags::UNSHARE_RANGE, data.start, data.end - data.start) {
            // The file system never shares blocks, or never overwrites in place.
            Err(Errno::OPNOTSUPP) => break,
            other => other?,
        }
    }
    image.sync_all()
}

/// How much more of the pool the image can take before it holds `capacity` bytes.
pub fn unallocated(path: &Path, capacity: u64) -> io::Result<u64> {
    Ok(capacity.saturating_sub(fs::metadata(path)?.blocks().saturating_mul(512)))
}

/// How much a copy has to write. Blocks that were allocated but never written do not count.
pub fn data_bytes(path: &Path) -> io::Result<u64> {
    Ok(data_ranges(&File::open(path)?)?.iter().map(|data| data.end - data.start).sum())
}

/// The parts of a file between its holes.
pub fn data_ranges(file: &File) -> io::Result<Vec<Range<u64>>> {
    let length = file.metadata()?.len();
    let mut ranges = Vec::new();
    let mut end = 0;
    while end < length {
        let data = rustix::fs::seek(file, SeekFrom::Data(end))
            .and_then(|start| Ok(start..rustix::fs::seek(file, SeekFrom::Hole(start))?));
        let data = match data {
            // Only a hole is left, or the file has just been truncated.
            Err(Errno::NXIO) => break,
            data => data?,
        };
        end = data.end;
        // A hole may have been punched between the two seeks.
        ranges.extend(Some(data).filter(|data| !data.is_empty()));
    }
    Ok(ranges)
}

fn allocate(image: &File, range: Range<u64>) -> io::Result<()> {
    if range.is_empty() {
        return Ok(());
    }
    match rustix::fs::fallocate(image, FallocateFlags::empty(), range.start, range.end - range.start) {
        Err(Errno::OPNOTSUPP) => Err(io::Error::new(
            io::ErrorKind::Unsupported,
            "the pool's file system cannot allocate space in advance; use `allocation: sparse`, or another pool",
        )),
        other => Ok(other?),
    }
}
