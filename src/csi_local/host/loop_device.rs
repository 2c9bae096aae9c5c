//! Loop devices, which present an image file as a block device.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LO_FLAGS_READ_ONLY, LOOP_CLR_FD, LOOP_CONFIGURE, LOOP_CTL_GET_FREE, LOOP_GET_STATUS64,
    LOOP_SET_CAPACITY, loop_config, loop_info64,
};

use super::checked;

const CONTROL: &str = "/dev/loop-control";

/// The kernel reads zero as "not set" in every field.
fn empty_config() -> loop_config {
    // SAFETY: the struct holds only integers and arrays of them.
    unsafe { std::mem::zeroed() }
}

/// When the kernel lets go of the image.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Release {
    /// Once the device is neither open nor mounted, so that no crash can leak it.
    WhenUnused,
    OnDetach,
}

pub struct LoopDevice {
    pub path: PathBuf,
    pub read_only: bool,
    file: File,
}

pub fn available() -> bool {
    File::open(CONTROL).is_ok()
}

impl LoopDevice {
    /// The device is read-only if `image` was opened read-only. It keeps that open file alive, and
    /// with it any lock on the file.
    pub fn attach(image: &File, release: Release) -> io::Result<LoopDevice> {
        let control = File::open(CONTROL)?;
        let read_only = !rustix::fs::fcntl_getfl(image)?.contains(rustix::fs::OFlags::RDWR);
        let mut config = empty_config();
        config.fd = image.as_raw_fd() as u32;
        if release == Release::WhenUnused {
            config.info.lo_flags = LO_FLAGS_AUTOCLEAR as u32;
        }
        // Another process may take a free device before it is configured here, so this tries repeatedly.
        for _ in 0..1000 {
            // SAFETY: the descriptor is open, and the request takes no argument.
            let number = checked(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE as libc::Ioctl, 0) })?;
            let path = PathBuf::from(format!("/dev/loop{number}"));
            let file = File::options().read(true).write(true).open(&path).map_err(|error| {
                io::Error::other(format!("{}: {error}; a container needs the host's /dev", path.display()))
            })?;
            // SAFETY: the descriptor is open, and `loop_config` has the layout that the request reads.
            match checked(unsafe { libc::ioctl(file.as_raw_fd(), LOOP_CONFIGURE as libc::Ioctl, &config) }) {
                Ok(_) => return Ok(LoopDevice { path, read_only, file }),
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
                Err(error) => return Err(error),
            }
        }
        Err(io::Error::other("others keep taking the free loop device"))
    }

    /// This machine's devices that present `image`, whoever attached them.
    pub fn all_of(image: &Path) -> io::Result<Vec<LoopDevice>> {
        let wanted = fs::metadata(image)?;
        // The kernel shows the path as whoever attached it saw it, so only its end can be compared.
        let tail = image.strip_prefix(image.ancestors().nth(2).unwrap_or(image)).unwrap_or(image);
        let mut found = Vec::new();
        for entry in fs::read_dir("/sys/block")? {
            let entry = entry?;
            let backing = match fs::read(entry.path().join("loop/backing_file")) {
                Ok(backing) => String::from_utf8_lossy(&backing).into_owned(),
                // It is no loop device, or has been released.
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV | libc::ENXIO)) => {
                    continue;
                }
                Err(error) => return Err(error),
            };
            if !Path::new(backing.trim_end()).ends_with(tail) {
                continue;
            }
            let path = Path::new("/dev").join(entry.file_name());
            match open_with_info(&path) {
                Ok((file, info)) if (info.lo_device, info.lo_inode) == (wanted.dev(), wanted.ino()) => {
                    found.push(LoopDevice { path, read_only: info.lo_flags & LO_FLAGS_READ_ONLY as u32 != 0, file });
                }
                Err(error) if error.raw_os_error() != Some(libc::ENXIO) => return Err(error),
                // Another file, or released just now.
                _ => {}
            }
        }
        Ok(found)
    }

    pub fn find(image: &Path, read_only: bool) -> io::Result<Option<LoopDevice>> {
        Ok(Self::all_of(image)?.into_iter().find(|device| device.read_only == read_only))
    }

    /// Whether `path` is in the file system on this device.
    pub fn holds(&self, path: &Path) -> bool {
        matches!((fs::metadata(path), self.file.metadata()), (Ok(path), Ok(device)) if path.dev() == device.rdev())
    }

    /// Whether the device is mounted in any mount namespace.
    pub fn is_mounted(&self) -> bool {
        File::options().read(true).custom_flags(libc::O_EXCL).open(&self.path).is_err()
    }

    /// Writes what the device has cached through to the image.
    pub fn flush(&self) -> io::Result<()> {
        self.file.sync_all()
    }

    /// Makes the device take on the image's current size.
    pub fn refresh_size(&self) -> io::Result<()> {
        self.command(LOOP_SET_CAPACITY)
    }

    /// Takes effect when the last user closes the device.
    pub fn detach(self) -> io::Result<()> {
        self.command(LOOP_CLR_FD)
    }

    fn command(&self, request: u32) -> io::Result<()> {
        // SAFETY: the descriptor is open, and neither request that is passed here takes an argument.
        checked(unsafe { libc::ioctl(self.file.as_raw_fd(), request as libc::Ioctl, 0) }).map(drop)
    }
}

fn open_with_info(path: &Path) -> io::Result<(File, loop_info64)> {
    let file = File::open(path)?;
    let mut info = empty_config().info;
    // SAFETY: the descriptor is open, and `loop_info64` has the layout that the request writes.
    checked(unsafe { libc::ioctl(file.as_raw_fd(), LOOP_GET_STATUS64 as libc::Ioctl, &mut info) })?;
    Ok((file, info))
}
