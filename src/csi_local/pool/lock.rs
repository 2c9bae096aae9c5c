//! Locks between instances: single bytes of one file, so there are no lock files to clean up, and the kernel (or the
//! NFS server) releases what a dead process held.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::{Duration, Instant};

use super::id::hash;
use crate::csi_local::host::checked;

/// How long a call waits for another call's lock before it tells its caller to try again.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub enum Sharing {
    Shared,
    Exclusive,
}

/// Held until dropped.
pub struct Lock {
    file: File,
    byte: u64,
}

impl Lock {
    /// `None` if somebody else holds `key`.
    pub fn attempt(path: &Path, key: &str, sharing: Sharing) -> io::Result<Option<Lock>> {
        // The lock belongs to this opening of the file, so it also excludes other threads.
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let lock = Lock { file, byte: hash(key) >> 2 };
        let kind = match sharing {
            Sharing::Shared => libc::F_RDLCK,
            Sharing::Exclusive => libc::F_WRLCK,
        };
        match lock.set(kind) {
            Ok(()) => Ok(Some(lock)),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn set(&self, kind: libc::c_int) -> io::Result<()> {
        // SAFETY: `flock` is plain integers, for which zero is valid.
        let mut range: libc::flock = unsafe { std::mem::zeroed() };
        range.l_type = kind as _;
        range.l_start = self.byte as _;
        range.l_len = 1;
        // SAFETY: the descriptor is open, and F_OFD_SETLK only reads the `flock` it is given.
        checked(unsafe { libc::fcntl(self.file.as_raw_fd(), libc::F_OFD_SETLK, &range) }).map(drop)
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a child that is being started has a copy of the descriptor.
        let _ = self.set(libc::F_UNLCK);
    }
}

/// Repeats `attempt` until it yields something or [`PATIENCE`] runs out. It polls because a
/// blocking lock has no timeout.
pub fn patiently<T>(mut attempt: impl FnMut() -> io::Result<Option<T>>) -> io::Result<Option<T>> {
    let started = Instant::now();
    loop {
        let outcome = attempt()?;
        if outcome.is_some() || started.elapsed() > PATIENCE {
            return Ok(outcome);
        }
        std::thread::sleep((started.elapsed() / 4).max(Duration::from_millis(1)));
    }
}
