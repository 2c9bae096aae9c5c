//! Loop devices, which present an image file as a block device.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LO_FLAGS_DIRECT_IO, LO_FLAGS_READ_ONLY, LOOP_CLR_FD, LOOP_CONFIGURE, LOOP_CTL_ADD,
    LOOP_CTL_GET_FREE, LOOP_CTL_REMOVE, LOOP_GET_STATUS64, LOOP_SET_CAPACITY, loop_config, loop_info64,
};

use super::checked;

const CONTROL: &str = "/dev/loop-control";

/// The numbers of devices that refuse discards. The kernel cannot switch discards back on, so these are kept apart from
/// the low numbers that it hands out first, and are removed after use.
const WITHOUT_DISCARD: std::ops::Range<u32> = 2048..4096;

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
        // Another process may take a free device before it is configured here, so this tries repeatedly.
        for _ in 0..1000 {
            // SAFETY: the descriptor is open, and the request takes no argument.
            let number = checked(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE as libc::Ioctl, 0) })?;
            let path = PathBuf::from(format!("/dev/loop{number}"));
            let file = File::options().read(true).write(true).open(&path).map_err(|error| {
                io::Error::other(format!("{}: {error}; a container needs the host's /dev", path.display()))
            })?;
            if let Some(device) = Self::configure(path, file, image, release)? {
                return Ok(device);
            }
        }
        Err(io::Error::other("others keep taking the free loop device"))
    }

    /// As [`Self::attach`], but nothing that is done to the device punches holes in the image. It fails where devices
    /// cannot be added or `/sys` is read-only.
    pub fn attach_without_discard(image: &File, release: Release) -> io::Result<LoopDevice> {
        for number in WITHOUT_DISCARD {
            let is_new = match control(LOOP_CTL_ADD, number) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => false,
                added => added.map(|()| true)?,
            };
            let path = PathBuf::from(format!("/dev/loop{number}"));
            let opened = File::options().write(true).open(format!("/sys/block/loop{number}/queue/discard_max_bytes"));
            let opened = opened.and_then(|limit| Ok((limit, File::options().read(true).write(true).open(&path)?)));
            let (mut limit, file) = match opened {
                Ok(opened) => opened,
                Err(error) if is_new => return control(LOOP_CTL_REMOVE, number).and(Err(error)),
                // Its last user is removing it.
                Err(_) => continue,
            };
            let Some(device) = Self::configure(path, file, image, release)? else { continue };
            return match limit.write_all(b"0") {
                Ok(()) => Ok(device),
                Err(error) => device.detach().and(Err(error)),
            };
        }
        Err(io::Error::other("all the loop devices without discard are in use"))
    }

    /// `None` if the device is taken.
    fn configure(path: PathBuf, file: File, image: &File, release: Release) -> io::Result<Option<LoopDevice>> {
        let read_only = !rustix::fs::fcntl_getfl(image)?.contains(rustix::fs::OFlags::RDWR);
        let mut config = empty_config();
        config.fd = image.as_raw_fd() as u32;
        // What is on the device is cached above it, so the image need not be. The kernel ignores this where the pool's file
        // system cannot do it. The block size is stated, or the kernel would choose one that suits the pool.
        config.info.lo_flags = LO_FLAGS_DIRECT_IO as u32;
        config.block_size = 512;
        if release == Release::WhenUnused {
            config.info.lo_flags |= LO_FLAGS_AUTOCLEAR as u32;
        }
        // SAFETY: the descriptor is open, and `loop_config` has the layout that the request reads.
        match checked(unsafe { libc::ioctl(file.as_raw_fd(), LOOP_CONFIGURE as libc::Ioctl, &config) }) {
            Ok(_) => Ok(Some(LoopDevice { path, read_only, file })),
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Ok(None),
            Err(error) => Err(error),
        }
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

    /// The device's number, as `stat` gives it for the files on it.
    pub fn number(&self) -> u64 {
        self.file.metadata().map_or(0, |device| device.rdev())
    }

    /// Whether `path` is in the file system on this device.
    pub fn holds(&self, path: &Path) -> bool {
        matches!((fs::metadata(path), self.file.metadata()), (Ok(path), Ok(device)) if path.dev() == device.rdev())
    }

    /// Whether ext4 has the device mounted, in any mount namespace. An exclusive open would tell too, but a child that
    /// is being started could inherit it, and make the device look busy to the check or the mount that follows.
    pub fn is_mounted(&self) -> bool {
        self.path.file_name().is_some_and(|name| Path::new("/sys/fs/ext4").join(name).exists())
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

/// Removes the device at `path` if [`LoopDevice::attach_without_discard`] added it. `None` while it is in use.
pub fn retire(path: &Path) -> io::Result<Option<()>> {
    let number = path.to_str().and_then(|path| path.strip_prefix("/dev/loop")?.parse().ok());
    match number.filter(|number| WITHOUT_DISCARD.contains(number)).map(|number| control(LOOP_CTL_REMOVE, number)) {
        Some(Err(error)) if error.kind() == io::ErrorKind::ResourceBusy => Ok(None),
        other => other.unwrap_or(Ok(())).map(Some),
    }
}

fn control(request: u32, number: u32) -> io::Result<()> {
    let control = File::open(CONTROL)?;
    // SAFETY: the descriptor is open, and both requests that are passed here take a number.
    checked(unsafe { libc::ioctl(control.as_raw_fd(), request as libc::Ioctl, libc::c_ulong::from(number)) }).map(drop)
}

fn open_with_info(path: &Path) -> io::Result<(File, loop_info64)> {
    let file = File::open(path)?;
    let mut info = empty_config().info;
    // SAFETY: the descriptor is open, and `loop_info64` has the layout that the request writes.
    checked(unsafe { libc::ioctl(file.as_raw_fd(), LOOP_GET_STATUS64 as libc::Ioctl, &mut info) })?;
    Ok((file, info))
}
