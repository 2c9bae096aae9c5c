//! Finds the files that have changed since the last round, in fixed memory and without a clock.
//!
//! rsync takes a file to be unchanged if its size and modification time are, and a program can keep both. Its change time
//! cannot be kept. So each file's path, inode and change time are hashed into one of a fixed number of buckets, and every
//! file in a bucket whose sum has changed is compared by content.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use super::Round;
use crate::file_walk::{Entry, Visit, walk_within};
use crate::worker::Volume;
use crate::worker::failure::Doing;

const BUCKETS: usize = 1 << 17;
/// How long after one change the next is sure to get another change time.
const FINE_TICK: Duration = Duration::from_millis(20);
const COARSE_TICK: Duration = Duration::from_secs(2);

pub struct Survey {
    sums: Vec<u64>,
    /// What the files take on the disk.
    pub bytes: u64,
    pub has_holes: bool,
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn bucket_of(path: &Path) -> usize {
    hash(path) as usize % BUCKETS
}

fn each_file(root: &Path, mut visit: impl FnMut(&Entry) -> io::Result<()>) -> io::Result<()> {
    walk_within(root, &mut |at, entry| {
        if at == Visit::Leaf && entry.metadata.is_file() { visit(entry) } else { Ok(()) }
    })
}

impl Survey {
    /// Also gives how long to wait until any later write is sure to show in the next survey.
    fn of(root: &Path) -> io::Result<(Self, Duration)> {
        let mut survey = Self { sums: vec![0; BUCKETS], bytes: 0, has_holes: false };
        let mut tick = None;
        each_file(root, |Entry { path, metadata, .. }| {
            let sum = &mut survey.sums[bucket_of(path)];
            *sum =
                sum.wrapping_add(hash((path, metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec())));
            let taken = metadata.blocks().saturating_mul(512);
            survey.bytes += taken.min(metadata.len()) / metadata.nlink().max(1);
            survey.has_holes |= taken.saturating_add(4096) <= metadata.len();
            tick = if metadata.ctime_nsec() == 0 { tick.or(Some(COARSE_TICK)) } else { Some(FINE_TICK) };
            Ok(())
        })?;
        Ok((survey, tick.unwrap_or_default()))
    }

    /// Writes the path of each file that may differ from `earlier`, and a NUL after each.
    fn list_changed(&self, earlier: &Self, root: &Path, to: &mut impl Write) -> io::Result<()> {
        if self.sums == earlier.sums {
            return Ok(());
        }
        each_file(root, |Entry { path, .. }| {
            let bucket = bucket_of(path);
            if self.sums[bucket] == earlier.sums[bucket] {
                Ok(())
            } else {
                to.write_all(&[path.as_os_str().as_bytes(), b"\0"].concat())
            }
        })
    }

    fn write(&self, to: &mut impl Write) -> io::Result<()> {
        let numbers = [self.bytes, self.has_holes.into()].into_iter().chain(self.sums.iter().copied());
        to.write_all(&numbers.flat_map(u64::to_le_bytes).collect::<Vec<_>>())
    }

    fn read(from: &mut impl Read) -> io::Result<Self> {
        let mut bytes = vec![0; 8 * (2 + BUCKETS)];
        from.read_exact(&mut bytes)?;
        let mut numbers = bytes.as_chunks().0.iter().map(|number| u64::from_le_bytes(*number));
        Ok(Self { bytes: numbers.next().unwrap_or(0), has_holes: numbers.next() == Some(1), sums: numbers.collect() })
    }
}

/// The sender's side. The list of changed files ends with an empty path.
pub fn answer(volume: Volume, is_live: bool, has_earlier: bool, mut line: &UnixStream) -> Round<()> {
    let earlier = has_earlier.then(|| Survey::read(&mut line)).transpose()?;
    if is_live {
        // A write through a memory map changes the file's times only if its page was clean.
        volume.sync().doing("sync the volume")?;
    }
    let (survey, tick) = Survey::of(volume.path).doing("read the volume")?;
    let mut line = BufWriter::new(line);
    survey.write(&mut line)?;
    if let Some(earlier) = earlier {
        survey.list_changed(&earlier, volume.path, &mut line)?;
    }
    if is_live {
        std::thread::sleep(tick);
    }
    line.write_all(b"\0")?;
    Ok(line.flush()?)
}

/// The receiver's side. It calls `changed` with each path.
pub fn ask(
    mut line: &UnixStream,
    earlier: Option<&Survey>,
    mut changed: impl FnMut(&[u8]) -> Round<()>,
) -> Round<Survey> {
    earlier.map_or(Ok(()), |earlier| earlier.write(&mut line))?;
    let mut line = BufReader::new(line);
    let survey = Survey::read(&mut line)?;
    loop {
        let mut path = Vec::new();
        line.by_ref().take(1 << 20).read_until(0, &mut path)?;
        match path.strip_suffix(b"\0") {
            Some([]) => return Ok(survey),
            Some(path) => changed(path)?,
            None => return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_change_that_keeps_the_size_and_the_modification_time_is_found() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        fs::create_dir(root.join("dir")).unwrap();
        for name in ["cold", "sly", "dir/moved"] {
            fs::write(root.join(name), "aaaa").unwrap();
        }
        let (before, tick) = Survey::of(root).unwrap();
        std::thread::sleep(tick);

        let modified = fs::metadata(root.join("sly")).unwrap().modified().unwrap();
        fs::write(root.join("sly"), "bbbb").unwrap();
        fs::File::open(root.join("sly")).unwrap().set_modified(modified).unwrap();
        fs::rename(root.join("dir"), root.join("renamed")).unwrap();

        let mut list = Vec::new();
        Survey::of(root).unwrap().0.list_changed(&before, root, &mut list).unwrap();
        let mut changed: Vec<_> = std::str::from_utf8(&list).unwrap().split_terminator('\0').collect();
        changed.sort_unstable();
        assert_eq!(changed, ["renamed/moved", "sly"]);
    }
}
