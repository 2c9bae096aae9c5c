//! Makes, grows and freezes ext4 file systems.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use linux_raw_sys::ioctl::{FIFREEZE, FITHAW};

/// Anything smaller has no room for a journal.
pub const MIN_SIZE: u64 = 16 << 20;

pub fn installed() -> bool {
    ["mkfs.ext4", "e2fsck", "resize2fs"].into_iter().all(|tool| locate(tool).is_some())
}

/// This is quick at any size, because on a sparse file mkfs knows that the inode tables and the journal are zero.
pub fn format(image: &Path) -> io::Result<()> {
    run("mkfs.ext4", &["-q", "-F", "-b", "4096", "-m", "0"], image, 0)
}

/// Repairs what is safe to repair. resize2fs requires this check first, unless the file system is mounted.
pub fn check(device: &Path) -> io::Result<()> {
    // Exit status 1 means "repaired".
    run("e2fsck", &["-f", "-p"], device, 1)
}

/// Grows the file system to fill its device.
pub fn grow(device: &Path) -> io::Result<()> {
    run("resize2fs", &[], device, 0)
}

/// Flushes the file system that `dir` is in, and blocks its writers until [`thaw`], even if this process dies.
pub fn freeze(dir: &File) -> io::Result<()> {
    // SAFETY: the descriptor is open, and FIFREEZE ignores its argument.
    super::checked(unsafe { libc::ioctl(dir.as_raw_fd(), FIFREEZE as libc::Ioctl, 0) }).map(drop)
}

pub fn thaw(dir: &File) -> io::Result<()> {
    // SAFETY: the descriptor is open, and FITHAW ignores its argument.
    match super::checked(unsafe { libc::ioctl(dir.as_raw_fd(), FITHAW as libc::Ioctl, 0) }) {
        // It was not frozen.
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
        other => other.map(drop),
    }
}

fn locate(tool: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let dirs = std::env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    dirs.map(|dir| dir.join(tool)).find(|candidate| candidate.is_absolute() && candidate.is_file())
}

fn run(tool: &str, args: &[&str], device: &Path, worst_good_status: i32) -> io::Result<()> {
    let program = locate(tool).ok_or_else(|| io::Error::other(format!("{tool} is missing; install e2fsprogs")))?;
    let output = Command::new(program).args(args).arg(device).stdin(Stdio::null()).output()?;
    if output.status.code().is_some_and(|code| code <= worst_good_status) {
        return Ok(());
    }
    let said = if output.stderr.is_empty() { output.stdout } else { output.stderr };
    let said = String::from_utf8_lossy(&said).split_whitespace().take(100).collect::<Vec<_>>().join(" ");
    Err(io::Error::other(format!("{tool} ended with {}: {said}", output.status)))
}
