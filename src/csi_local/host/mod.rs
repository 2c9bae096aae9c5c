//! The machine: mounts, loop devices, ext4's tools and trees of files. It knows nothing of CSI or the pool's records.

pub mod copy;
pub mod ext4;
pub mod image;
pub mod loop_device;
pub mod mount;
pub mod tool;
pub mod tree;

use std::io;
use std::path::Path;

use rustix::thread::CapabilitySet;

/// What this process is able to do. An error gives the reason why it cannot, worded to follow "as" in a message.
#[derive(Clone, Debug)]
pub struct Powers {
    pub mounts: bool,
    pub loop_devices: Result<(), &'static str>,
    /// Making and mounting ext4 images.
    pub images: Result<(), &'static str>,
    /// Growing a mounted ext4.
    pub online_growth: bool,
}

impl Powers {
    pub fn detect() -> Powers {
        let held = rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
        let mounts = held.contains(CapabilitySet::SYS_ADMIN);
        let loop_devices = if !mounts {
            Err("the plugin may not mount (it needs root with CAP_SYS_ADMIN)")
        } else if !loop_device::available() {
            Err("/dev/loop-control cannot be opened")
        } else {
            Ok(())
        };
        let tools = || if ext4::installed() { Ok(()) } else { Err("e2fsprogs is not installed") };
        Powers {
            mounts,
            loop_devices,
            images: loop_devices.and_then(|()| tools()),
            online_growth: held.contains(CapabilitySet::SYS_RESOURCE),
        }
    }
}

/// The size of a file system.
#[derive(Default)]
pub struct Space {
    pub total: u64,
    pub used: u64,
    pub available: u64,
    pub inodes: u64,
    pub free_inodes: u64,
}

impl Space {
    pub fn of(path: &Path) -> io::Result<Space> {
        let stat = rustix::fs::statvfs(path)?;
        let bytes = |blocks: u64| blocks.saturating_mul(stat.f_frsize);
        Ok(Space {
            total: bytes(stat.f_blocks),
            used: bytes(stat.f_blocks.saturating_sub(stat.f_bfree)),
            available: bytes(stat.f_bavail),
            inodes: stat.f_files,
            free_inodes: stat.f_ffree,
        })
    }
}

/// The result of a raw system call.
pub fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
