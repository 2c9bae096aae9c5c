//! Reads the log segments that a supervisor writes.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, stream};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::record::Record;
use crate::workload::folder::TaskFolder;
use crate::workload::{Context, LogOptions, LogStream, Result, State, blocking, run_to_read};

const CHUNK_BYTES: usize = 64 << 10;

pub async fn logs(folder: TaskFolder, options: LogOptions) -> Result<LogStream> {
    let (reader, follower) = blocking(move || {
        let record = Record::load(&folder)?;
        let run = run_to_read(record.as_ref().map(|record| record.header.run), options)?;
        let followed = record.filter(|_| options.follow && !options.previous);
        let follower = followed.map(|record| Follower::new(&folder, record)).transpose();
        let follower =
            follower.context(|| "cannot follow the log (is fs.inotify.max_user_instances used up?)".into())?;
        Ok((Reader::open(folder, run, options.tail).context(unreadable)?, follower))
    })
    .await?;
    Ok(stream::try_unfold((reader, follower), next_chunk).boxed())
}

fn unreadable() -> String {
    "cannot read the log".into()
}

type Position = (Reader, Option<Follower>);

async fn next_chunk((mut reader, mut follower): Position) -> Result<Option<(Bytes, Position)>> {
    loop {
        let (chunk, handed_back) = blocking(move || Ok((reader.read().context(unreadable)?, reader))).await?;
        reader = handed_back;
        if !chunk.is_empty() {
            return Ok(Some((chunk, (reader, follower))));
        }
        let Some(Follower { changes, ended }) = &mut follower else { return Ok(None) };
        let mut events = [0; 1024];
        tokio::select! {
            read = changes.async_io(Interest::READABLE, |fd| Ok(rustix::io::read(fd, &mut events)?)) => {
                read.context(unreadable)?;
            }
            state = ended => {
                state?;
                follower = None;
            }
        }
    }
}

struct Follower {
    changes: AsyncFd<OwnedFd>,
    ended: BoxFuture<'static, Result<State>>,
}

impl Follower {
    fn new(folder: &TaskFolder, record: Record) -> io::Result<Self> {
        let changes = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        inotify::add_watch(&changes, &folder.0, WatchFlags::MODIFY)?;
        Ok(Self { changes: super::pids::watch(changes)?, ended: super::wait_for_run(record).boxed() })
    }
}

struct Reader {
    folder: TaskFolder,
    run: u64,
    current: Option<(u64, File)>,
}

impl Reader {
    fn open(folder: TaskFolder, run: u64, tail: Option<u64>) -> io::Result<Self> {
        let mut reader = Self { folder, run, current: None };
        if let Some(lines) = tail {
            reader.current = last_lines(reader.later_segments()?, lines)?;
        }
        Ok(reader)
    }

    /// Opens the segments after the current one that have not been rotated away.
    fn later_segments(&self) -> io::Result<Vec<(u64, File)>> {
        let first = self.current.as_ref().map_or(0, |(number, _)| number + 1);
        let open = |(run, number)| Some((number, File::open(self.folder.log_segment(run, number)).ok()?));
        match self.folder.log_segments() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            all => Ok(all?.into_iter().filter(|(run, n)| *run == self.run && *n >= first).filter_map(open).collect()),
        }
    }

    /// Empty when there is no more for now.
    fn read(&mut self) -> io::Result<Bytes> {
        let mut chunk = Vec::new();
        loop {
            // The next segment is looked for before reading, because once it exists the current one is complete.
            let next = self.later_segments()?.into_iter().next();
            if let Some((_, file)) = &self.current {
                file.take(CHUNK_BYTES as u64).read_to_end(&mut chunk)?;
            }
            if !chunk.is_empty() || next.is_none() {
                return Ok(chunk.into());
            }
            self.current = next;
        }
    }
}

/// Returns the segment in which the last `lines` lines begin, positioned there. Returns `None` if
/// they are the whole log.
fn last_lines(segments: Vec<(u64, File)>, lines: u64) -> io::Result<Option<(u64, File)>> {
    let mut buffer = vec![0; CHUNK_BYTES];
    let mut seen = 0;
    let mut at_end = true;
    for (number, mut file) in segments.into_iter().rev() {
        let mut end = file.metadata()?.len();
        while end > 0 {
            let start = end.saturating_sub(CHUNK_BYTES as u64);
            let chunk = &mut buffer[..(end - start) as usize];
            file.read_exact_at(chunk, start)?;
            for (index, byte) in chunk.iter().enumerate().rev() {
                // The last byte ends a line, whether or not it is a newline.
                if std::mem::take(&mut at_end) || *byte == b'\n' {
                    if seen == lines {
                        file.seek(SeekFrom::Start(start + index as u64 + 1))?;
                        return Ok(Some((number, file)));
                    }
                    seen += 1;
                }
            }
            end = start;
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tail(segments: &[&str], lines: u64) -> String {
        let dir = tempfile::tempdir().unwrap();
        let folder = TaskFolder(dir.path().into());
        std::fs::write(folder.log_segment(1, 0), "an earlier run\n").unwrap();
        for (number, text) in (9..).zip(segments) {
            std::fs::write(folder.log_segment(2, number), text).unwrap();
        }
        let mut reader = Reader::open(folder, 2, Some(lines)).unwrap();
        let chunks = std::iter::repeat_with(|| reader.read().unwrap()).take_while(|chunk| !chunk.is_empty());
        String::from_utf8(chunks.flatten().collect()).unwrap()
    }

    #[test]
    fn a_tail_counts_lines_across_segments() {
        assert_eq!(tail(&["a\nb", "b\nc\n", ""], 0), "");
        assert_eq!(tail(&["a\nb", "b\nc\n", ""], 1), "c\n");
        assert_eq!(tail(&["a\nb", "b\nc\n"], 2), "bb\nc\n");
        assert_eq!(tail(&["a\n", "b\nunfinished"], 2), "b\nunfinished");
        assert_eq!(tail(&["a\n", "b\n"], 99), "a\nb\n");
        assert_eq!(tail(&[], 1), "");
    }
}
