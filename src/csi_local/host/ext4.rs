//! Makes, checks, grows and freezes ext4 file systems.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use linux_raw_sys::ioctl::{FIFREEZE, FITHAW};

use super::tool;

/// Anything smaller has no room for a journal.
pub const MIN_SIZE: u64 = 16 << 20;

pub fn installed() -> bool {
    ["mkfs.ext4", "e2fsck", "resize2fs"].into_iter().all(|name| tool::locate(name).is_some())
}

/// This is quick at any size, because on a sparse file mkfs knows that the inode tables and the journal are zero.
pub fn format(image: &Path) -> io::Result<()> {
    run("mkfs.ext4", &["-q", "-F", "-b", "4096", "-m", "0"], image, 0)
}

/// About how much [`format`] allocates in an image of `size`. Nearly all of that is the journal.
pub fn cost_of_format(size: u64) -> u64 {
    match size >> 20 {
        ..128 => 4 << 20,
        128..1024 => 16 << 20,
        1024..2048 => 32 << 20,
        _ => (size / 128).clamp(64 << 20, 1 << 30),
    }
}

/// What a superblock says of its file system.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Clean,
    /// It was not unmounted, and its journal has yet to be replayed.
    Interrupted,
    /// It has errors, or is not recognisable as ext4.
    Damaged,
}

/// Reads the state of a file system that is not mounted.
pub fn state(device: &Path) -> io::Result<State> {
    const MAGIC: u16 = 0xef53;
    const UNMOUNTED_WITHOUT_ERRORS: u16 = 1;
    const NEEDS_RECOVERY: u16 = 4;
    let mut superblock = [0; 1024];
    File::open(device)?.read_exact_at(&mut superblock, 1024)?;
    let field = |at: usize| u16::from_le_bytes([superblock[at], superblock[at + 1]]);
    let (magic, state, incompatible_features, error_count) = (field(0x38), field(0x3a), field(0x60), field(0x194));
    Ok(if magic != MAGIC || state != UNMOUNTED_WITHOUT_ERRORS || error_count > 0 {
        State::Damaged
    } else if incompatible_features & NEEDS_RECOVERY != 0 {
        State::Interrupted
    } else {
        State::Clean
    })
}

/// Whether the file system that is mounted from the device with this number has met errors since its last check. It
/// asks the kernel, because a full pool may keep them from reaching the image.
pub fn has_recorded_errors(device: u64) -> bool {
    let link = format!("/sys/dev/block/{}:{}", rustix::fs::major(device), rustix::fs::minor(device));
    let count = fs::read_link(link).and_then(|device| {
        fs::read_to_string(Path::new("/sys/fs/ext4").join(device.file_name().unwrap_or_default()).join("errors_count"))
    });
    count.is_ok_and(|count| count.trim() != "0")
}

/// Replays the journal, and does as [`check`] only if the file system then turns out to have errors.
pub fn replay(device: &Path) -> io::Result<()> {
    run("e2fsck", &["-p"], device, 1)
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

fn run(tool: &str, args: &[&str], device: &Path, worst_good_status: i32) -> io::Result<()> {
    tool::run(tool, "e2fsprogs", args, device, worst_good_status)
}
