//! The file: its format, its lock, and opening it again after an I/O error.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use redb::backends::FileBackend;
use redb::{Database, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};

use crate::store::history::{History, Retention};
use crate::store::{Entry, Result, Revision, StoreError};

/// Each key's last revision and value.
pub const ENTRIES: TableDefinition<&[u8], (u64, &[u8])> = TableDefinition::new("entries");
pub const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
pub const FORMAT_KEY: &str = "format";
pub const REVISION_KEY: &str = "revision";
const FORMAT: u64 = 1;

/// Sized to hold the pages that a usual group of writes changes, which are otherwise written twice. It
/// holds only pages of the file, so a small cluster uses little of it.
const CACHE_BYTES: usize = 6 << 20;
const RETENTION: Retention = Retention { always: 2 << 20, at_most: 128 << 20 };

pub struct Disk {
    pub history: Arc<History>,
    path: PathBuf,
    /// A lock file that is separate from redb's own lock, which is released while the file is being opened again.
    lock: File,
    state: Mutex<State>,
}

enum State {
    Open(Database),
    /// After an I/O error redb serves nothing until it has been opened again.
    Failed,
    Closed,
}

impl Disk {
    pub fn open(path: PathBuf) -> Result<Self> {
        let explain = |error| explain(&path, error);
        let lock = lock(&path).map_err(explain)?;
        create_if_absent(&path).map_err(explain)?;
        let (database, revision) = load(&path)?;
        let history = History::new(revision, RETENTION);
        Ok(Self { history, path, lock, state: Mutex::new(State::Open(database)) })
    }

    pub fn close(&self) {
        *self.state.lock() = State::Closed;
        // Closing alone would leave the lock with any child that has forked and not yet exec'd.
        let _ = self.lock.unlock();
    }

    pub fn get(&self, key: String) -> Result<Option<Entry>> {
        let snapshot = self.begin_read()?;
        let read = || {
            let entries = snapshot.open_table(ENTRIES)?;
            Ok(entries.get(key.as_bytes())?.map(|stored| entry(key, stored.value())))
        };
        read().map_err(|error| self.failed(error))
    }

    pub fn begin_read(&self) -> Result<ReadTransaction> {
        self.with_database(Database::begin_read)?.map_err(|error| self.failed(error.into()))
    }

    pub fn begin_write(&self) -> Result<WriteTransaction> {
        self.with_database(Database::begin_write)?.map_err(|error| self.failed(error.into()))
    }

    /// Converts a redb error. After an I/O error, it also makes the next caller open the file again.
    pub fn failed(&self, error: redb::Error) -> StoreError {
        let mut state = self.state.lock();
        if matches!(error, redb::Error::Io(_) | redb::Error::PreviousIo) && matches!(*state, State::Open(_)) {
            *state = State::Failed;
        }
        explain(&self.path, error)
    }

    /// The free bytes on the file system, if it reports them.
    pub fn free_bytes(&self) -> Option<u64> {
        let space = rustix::fs::fstatvfs(&self.lock).ok().filter(|space| space.f_blocks > 0)?;
        Some(space.f_bavail.saturating_mul(space.f_frsize))
    }

    pub fn full(&self) -> StoreError {
        explain(&self.path, redb::Error::Io(ErrorKind::StorageFull.into()))
    }

    fn with_database<T>(&self, begin: impl FnOnce(&Database) -> T) -> Result<T> {
        let mut state = self.state.lock();
        if let State::Failed = *state {
            let (database, revision) = load(&self.path)?;
            if revision > self.history.head() {
                // The failed commit was stored after all, and no watcher got it, so watchers must list again.
                self.history.compact(revision);
            }
            *state = State::Open(database);
        }
        match &*state {
            State::Open(database) => Ok(begin(database)),
            _ => Err(explain(&self.path, redb::Error::DatabaseClosed)),
        }
    }
}

pub fn entry(key: String, (revision, value): (Revision, &[u8])) -> Entry {
    Entry { key, value: Bytes::copy_from_slice(value), revision }
}

pub fn number(meta: &impl ReadableTable<&'static str, u64>, key: &str) -> Result<u64, redb::Error> {
    let stored = meta.get(key)?.map(|number| number.value());
    stored.ok_or_else(|| redb::Error::Corrupted(format!("it records no {key}")))
}

fn private_file(path: &Path, suffix: &str) -> io::Result<(File, PathBuf)> {
    let path = path.with_added_extension(suffix);
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(true).mode(0o600);
    Ok((options.open(&path)?, path))
}

fn lock(path: &Path) -> Result<File, redb::Error> {
    let (file, _) = private_file(path, "lock")?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(redb::Error::DatabaseAlreadyOpen),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

/// The file gets its name only once it is whole, so an empty or partial one always means damage.
fn create_if_absent(path: &Path) -> Result<(), redb::Error> {
    if path.try_exists()? {
        return Ok(());
    }
    let (file, draft) = private_file(path, "new")?;
    let database = Database::builder().create_with_backend(FileBackend::new(file))?;
    let transaction = database.begin_write()?;
    transaction.open_table(ENTRIES)?;
    for (key, number) in [(FORMAT_KEY, FORMAT), (REVISION_KEY, 1)] {
        transaction.open_table(META)?.insert(key, number)?;
    }
    transaction.commit()?;
    database.close()?;
    fs::rename(draft, path)?;
    // The folder may be as new as the file, so its parent is synced too.
    for folder in fs::canonicalize(path)?.ancestors().skip(1).take(2) {
        match File::open(folder) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
            folder => folder?.sync_all()?,
        }
    }
    Ok(())
}

/// Reads the whole file to verify its checksums. That also repairs it after a crash, which spares
/// every commit the second fsync that redb's quick repair would cost.
fn load(path: &Path) -> Result<(Database, Revision)> {
    let explain = |error| explain(path, error);
    let open = || {
        let mut builder = Database::builder();
        let database = builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true).open(path)?;
        let meta = database.begin_read()?.open_table(META)?;
        Ok((database, meta))
    };
    let (database, meta) = open().map_err(explain)?;
    let format = number(&meta, FORMAT_KEY).map_err(explain)?;
    if format > FORMAT {
        return Err(StoreError::newer_format(path.display(), format, FORMAT));
    }
    Ok((database, number(&meta, REVISION_KEY).map_err(explain)?))
}

fn explain(path: &Path, error: redb::Error) -> StoreError {
    use redb::Error::{Corrupted, DatabaseAlreadyOpen, Io, TableDoesNotExist, TableTypeMismatch};

    let path = path.display();
    let damaged = || {
        StoreError::Corrupt(format!(
            "{path} is damaged or is not a Berth store ({error}); move it away and run `berth store restore`"
        ))
    };
    match &error {
        DatabaseAlreadyOpen => StoreError::Unavailable(format!(
            "{path} is in use by another process; stop that one, or choose another --data-dir"
        )),
        Corrupted(_) | TableDoesNotExist(_) | TableTypeMismatch(_) => damaged(),
        Io(cause) if matches!(cause.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof) => damaged(),
        Io(cause)
            if matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge) =>
        {
            StoreError::Full(format!("the disk that holds {path} is full; free some space and writes will resume"))
        }
        _ => StoreError::Unavailable(format!("cannot use {path}: {error}")),
    }
}
