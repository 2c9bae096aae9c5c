//! Clears the locks that killed workers have left in a repository.
//!
//! restic's own `unlock` tests a lock from the same host by sending SIGHUP to the process id in it, which by then may
//! be a database's. So the locks are judged here, and are removed only if all are stale.

use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::Deserialize;

use super::restic::Restic;
use crate::api::{Reason, RepositoryAccess, Timestamp};
use crate::worker::failure::{Failure, Result};

/// restic renews a lock every five minutes, and takes one of this age to be stale itself.
const STALE_AFTER: Duration = Duration::from_secs(30 * 60);

#[derive(Deserialize)]
struct Lock {
    time: Timestamp,
    hostname: String,
    pid: u32,
}

/// restic puts the host's name in each lock. Under a name of the cluster's own, its locks are known on any node. Without
/// root the name stays, and a lock is known to be stale only on its own node or by its age.
pub fn take_host_name(repository: &RepositoryAccess) {
    // SAFETY: only the namespace of host names is unshared, so no file descriptor changes its meaning.
    if unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWUTS) }.is_ok() {
        let _ = rustix::system::sethostname(repository.lock_host().as_bytes());
    }
}

/// Runs `work`, and once more if it has met locks that turn out to be stale. With `is_alone`, no other worker of this
/// cluster is using the repository.
pub fn despite_stale_ones<T>(restic: &Restic, is_alone: bool, mut work: impl FnMut() -> Result<T>) -> Result<T> {
    match work() {
        Err(failure) if failure.reason == Reason::RepositoryLocked => clear(restic, is_alone).and_then(|()| work()),
        outcome => outcome,
    }
}

fn clear(restic: &Restic, is_alone: bool) -> Result<()> {
    let list = || restic.text(&["list", "locks", "--no-lock"], None);
    let ids = list()?;
    let own_host = restic.repository.lock_host();
    let this_host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    for id in ids.split_whitespace() {
        // One that cannot be read has been removed meanwhile, or was never written whole.
        let Some(lock) = restic
            .text(&["cat", "lock", id, "--no-lock"], None)
            .ok()
            .and_then(|it| serde_json::from_str::<Lock>(&it).ok())
        else {
            continue;
        };
        let is_stale = match () {
            () if Timestamp::from(SystemTime::now()).since(lock.time) > STALE_AFTER => true,
            () if lock.hostname == own_host => is_alone,
            () => lock.hostname == this_host && !Path::new("/proc").join(lock.pid.to_string()).exists(),
        };
        if !is_stale {
            let message = format!(
                "process {} on {:?} has had the repository locked since {}",
                lock.pid, lock.hostname, lock.time
            );
            return Err(Failure::because(Reason::RepositoryLocked, message));
        }
    }
    if list()?.split_whitespace().any(|id| !ids.contains(id)) {
        return Err(Failure::because(Reason::RepositoryLocked, "something has just locked the repository"));
    }
    restic.run(&["unlock", "--remove-all"])
}
