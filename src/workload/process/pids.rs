//! Finds and signals processes without ever mistaking one for another that later got its pid.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::time::Duration;
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal};
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Identifies a process uniquely within one boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub pid: u32,
    /// When it started, in clock ticks since boot.
    pub ticks: u64,
}

impl Identity {
    /// An identity that no process has.
    pub const NOBODY: Self = Self { pid: 0, ticks: 0 };

    /// Sorts the oldest first.
    pub fn age_order(self) -> (u64, u32) {
        (self.ticks, self.pid)
    }

    pub fn of(pid: u32) -> io::Result<Self> {
        Ok(stat(pid)?.ok_or(Errno::SRCH)?.identity)
    }

    /// A handle on the process, if it is still alive.
    pub fn open(self) -> io::Result<Option<Process>> {
        let Some(pid) = as_pid(self.pid) else { return Ok(None) };
        let fd = match rustix::process::pidfd_open(pid, PidfdFlags::empty()) {
            // The last two mean that the number now belongs to a thread.
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return Ok(None),
            other => other?,
        };
        // The identity is compared after opening, so that the handle cannot refer to a later process with the same pid.
        if stat(self.pid)?.is_none_or(|now| now.identity != self) {
            return Ok(None);
        }
        let mut exit = [PollFd::new(&fd, PollFlags::IN)];
        let exited = rustix::io::retry_on_intr(|| rustix::event::poll(&mut exit, Some(&Timespec::default())))? > 0;
        Ok((!exited).then_some(Process(fd)))
    }
}

pub fn as_pid(pid: u32) -> Option<Pid> {
    Pid::from_raw(pid.try_into().ok()?)
}

pub struct Process(OwnedFd);

impl Process {
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        match rustix::process::pidfd_send_signal(&self.0, signal) {
            Err(Errno::SRCH) => Ok(()),
            other => Ok(other?),
        }
    }

    /// Blocks until the process has exited, or `limit` has passed.
    pub fn block_until_exit(&self, limit: Duration) -> io::Result<()> {
        let limit = Timespec::try_from(limit).map_err(io::Error::other)?;
        let mut exit = [PollFd::new(&self.0, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut exit, Some(&limit)))?;
        Ok(())
    }

    pub async fn exited(self) -> io::Result<()> {
        watch(self.0)?.readable().await.map(drop)
    }
}

pub fn watch(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, on the same file, until it is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

pub struct Stat {
    pub identity: Identity,
    pub parent: u32,
}

fn stat(pid: u32) -> io::Result<Option<Stat>> {
    match fs::read(format!("/proc/{pid}/stat")) {
        Ok(line) => Ok(parse_stat(pid, &String::from_utf8_lossy(&line))),
        Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::NOENT | Errno::SRCH | Errno::PERM)) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

fn parse_stat(pid: u32, line: &str) -> Option<Stat> {
    // The name, in brackets, may hold anything; the state follows it.
    let mut fields = line.rsplit_once(") ")?.1.split(' ');
    let parent = fields.nth(1)?.parse().ok()?;
    let ticks = fields.nth(17)?.parse().ok()?;
    Some(Stat { identity: Identity { pid, ticks }, parent })
}

pub fn all() -> io::Result<Vec<Stat>> {
    let mut all = Vec::new();
    for entry in fs::read_dir("/proc")? {
        if let Some(pid) = entry?.file_name().to_str().and_then(|name| name.parse().ok()) {
            all.extend(stat(pid)?);
        }
    }
    Ok(all)
}

/// `None` where a process or cgroup has gone, or a process is another user's and so closed to the agent.
pub fn unless_gone<T>(read: io::Result<T>) -> io::Result<Option<T>> {
    match read {
        Ok(value) => Ok(Some(value)),
        Err(error) => match Errno::from_io_error(&error) {
            Some(Errno::NOENT | Errno::SRCH | Errno::NODEV | Errno::PERM | Errno::ACCESS) => Ok(None),
            _ => Err(error),
        },
    }
}

/// The oldest child of a supervisor is its task's main process.
pub fn oldest_child(parent: Identity) -> io::Result<Option<Identity>> {
    let children = all()?.into_iter().filter(|stat| stat.parent == parent.pid);
    Ok(children.map(|stat| stat.identity).min_by_key(|child| child.age_order()))
}

/// The processes that `belongs` picks, and all their descendants.
pub fn family(belongs: impl Fn(Identity) -> bool) -> io::Result<Vec<Identity>> {
    try_family(|process| Ok(belongs(process)))
}

/// As [`family`], for a `belongs` that can fail.
pub fn try_family(belongs: impl Fn(Identity) -> io::Result<bool>) -> io::Result<Vec<Identity>> {
    let mut family = Vec::new();
    let mut others = Vec::new();
    for stat in all()? {
        if belongs(stat.identity)? { family.push(stat) } else { others.push(stat) }
    }
    loop {
        let parents: BTreeSet<u32> = family.iter().map(|stat| stat.identity.pid).collect();
        family.extend(others.extract_if(.., |stat| parents.contains(&stat.parent)));
        if family.len() == parents.len() {
            return Ok(family.into_iter().map(|stat| stat.identity).collect());
        }
    }
}

pub fn boot_id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recycled_pid_is_not_the_same_process() {
        let this = Identity::of(std::process::id()).unwrap();
        assert!(this.open().unwrap().is_some());
        assert!(Identity { ticks: this.ticks + 1, ..this }.open().unwrap().is_none());
    }

    #[test]
    fn a_name_with_brackets_and_spaces_shifts_no_field() {
        let stat = parse_stat(9, "9 (a) S 1 (b) R 7 9 9 0 -1 4 0 0 0 0 0 0 0 0 20 0 1 0 555 1 2").unwrap();
        assert_eq!((stat.parent, stat.identity.ticks), (7, 555));
    }
}
