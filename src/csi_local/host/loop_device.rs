//! Loop devices, which present an image file as a block device.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::checked;

const CONTROL: &str = "/dev/loop-control";

// From <linux/loop.h>.
const LOOP_CLR_FD: libc::Ioctl = 0x4c01;
const LOOP_GET_STATUS64: libc::Ioctl = 0x4c05;
const LOOP_SET_CAPACITY: libc::Ioctl = 0x4c07;
const LOOP_CONFIGURE: libc::Ioctl = 0x4c0a;
const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4c82;
const LO_FLAGS_READ_ONLY: u32 = 1;
const LO_FLAGS_AUTOCLEAR: u32 = 4;

/// `struct loop_info64`, with names for the fields in use.
#[repr(C)]
#[derive(Default)]
struct Info {
    device: u64,
    inode: u64,
    before_flags: [u32; 9],
    flags: u32,
    after_flags: [u64; 22],
}

/// `struct loop_config`.
#[repr(C)]
#[derive(Default)]
struct Config {
    fd: u32,
    block_size: u32,
    info: Info,
    reserved: [u64; 8],
}

const _: () = assert!(size_of::<Info>() == 232 && size_of::<Config>() == 304);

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
    /// The device is read-only if `image` was opened so. It keeps that opening alive, and with it any lock on it.
    pub fn attach(image: &File, release: Release) -> io::Result<LoopDevice> {
        let control = File::open(CONTROL)?;
        let read_only = !rustix::fs::fcntl_getfl(image)?.contains(rustix::fs::OFlags::RDWR);
        let flags = if release == Release::WhenUnused { LO_FLAGS_AUTOCLEAR } else { 0 };
        let config =
            Config { fd: image.as_raw_fd() as u32, info: Info { flags, ..Info::default() }, ..Config::default() };
        // A free device is anyone's until it is configured.
        for _ in 0..1000 {
            // SAFETY: the descriptor is open, and the request takes no argument.
            let number = checked(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE, 0) })?;
            let path = PathBuf::from(format!("/dev/loop{number}"));
            let file = File::options().read(true).write(true).open(&path).map_err(|error| {
                io::Error::other(format!("{}: {error}; a container needs the host's /dev", path.display()))
            })?;
            // SAFETY: the descriptor is open, and `Config` has the layout that the request reads.
            match checked(unsafe { libc::ioctl(file.as_raw_fd(), LOOP_CONFIGURE, &config) }) {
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
                Ok((file, info)) if (info.device, info.inode) == (wanted.dev(), wanted.ino()) => {
                    found.push(LoopDevice { path, read_only: info.flags & LO_FLAGS_READ_ONLY != 0, file });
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

    /// In any mount namespace.
    pub fn is_mounted(&self) -> bool {
        File::options().read(true).custom_flags(libc::O_EXCL).open(&self.path).is_err()
    }

    /// Writes what the device has cached through to the image.
    pub fn flush(&self) -> io::Result<()> {
        self.file.sync_all()
    }

    /// Takes on the image's present size.
    pub fn refresh_size(&self) -> io::Result<()> {
        self.command(LOOP_SET_CAPACITY)
    }

    /// Takes effect when the last user closes the device.
    pub fn detach(self) -> io::Result<()> {
        self.command(LOOP_CLR_FD)
    }

    fn command(&self, request: libc::Ioctl) -> io::Result<()> {
        // SAFETY: the descriptor is open, and neither request that is passed here takes an argument.
        checked(unsafe { libc::ioctl(self.file.as_raw_fd(), request, 0) }).map(drop)
    }
}

fn open_with_info(path: &Path) -> io::Result<(File, Info)> {
    let file = File::open(path)?;
    let mut info = Info::default();
    // SAFETY: the descriptor is open, and `Info` has the layout that the request writes.
    checked(unsafe { libc::ioctl(file.as_raw_fd(), LOOP_GET_STATUS64, &mut info) })?;
    Ok((file, info))
}
