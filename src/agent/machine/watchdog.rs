//! Linux's watchdog device.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use libc::c_int;
use parking_lot::Mutex;
use rustix::fs::{major, minor};
use rustix::ioctl::{Opcode, opcode};

use crate::api::Span;

/// `struct watchdog_info`, whose first field holds the device's options.
type Info = [c_int; 10];
const GET_SUPPORT: Opcode = opcode::read::<Info>(b'W', 0);
const SET_OPTIONS: Opcode = opcode::read::<c_int>(b'W', 4);
const KEEP_ALIVE: Opcode = opcode::read::<c_int>(b'W', 5);
const SET_TIMEOUT: Opcode = opcode::read_write::<c_int>(b'W', 6);
const GET_TIMEOUT: Opcode = opcode::read::<c_int>(b'W', 7);
const CAN_SET_TIMEOUT: c_int = 0x80;
const HAS_MAGIC_CLOSE: c_int = 0x100;
const DISABLE_CARD: c_int = 1;
/// The numbers of `/dev/watchdog`, which stands for the first device.
const FIRST_DEVICE: (u32, u32) = (10, 130);

#[derive(Default)]
pub struct Device(Mutex<Option<File>>);

/// Fails unless the path is a watchdog that could be disarmed again. It does not open it.
pub fn check(path: &str) -> io::Result<()> {
    let found = fs::metadata(path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => io::Error::other("there is no such device; load its driver, or `softdog`"),
        _ => error,
    })?;
    let folder = match (major(found.rdev()), minor(found.rdev())) {
        FIRST_DEVICE => "/sys/class/watchdog/watchdog0".to_owned(),
        (major, minor) => format!("/sys/dev/char/{major}:{minor}"),
    };
    let is_watchdog = (major(found.rdev()), minor(found.rdev())) == FIRST_DEVICE
        || fs::read_link(format!("{folder}/subsystem")).is_ok_and(|class| class.ends_with("watchdog"));
    if !found.file_type().is_char_device() || !is_watchdog {
        return Err(io::Error::other("it is not a watchdog device"));
    }
    rustix::fs::access(path, rustix::fs::Access::WRITE_OK)?;
    let says =
        |file: &str, word: &str| fs::read_to_string(format!("{folder}/{file}")).is_ok_and(|text| text.trim() == word);
    if says("nowayout", "1") {
        return Err(io::Error::other("it could never be disarmed; load its driver with nowayout=0"));
    }
    if says("state", "active") {
        return Err(io::Error::other(IN_USE));
    }
    Ok(())
}

const IN_USE: &str = "another program has armed it, such as systemd with RuntimeWatchdogSec";

impl Device {
    pub fn arm(&self, path: &str, timeout: Span) -> io::Result<Span> {
        let mut held = self.0.lock();
        let file = open(&mut held, path)?;
        let options = control(file, GET_SUPPORT, 0)?;
        if options & HAS_MAGIC_CLOSE == 0 {
            return Err(io::Error::other("it stops when the agent dies, as its driver lacks the magic close"));
        }
        let wanted = c_int::try_from(timeout.0.as_secs()).map_err(io::Error::other)?;
        // Setting the timeout feeds the device, so it is left alone where it is right. One that refuses keeps its own.
        if control(file, GET_TIMEOUT, 0)? != wanted && options & CAN_SET_TIMEOUT != 0 {
            let _ = control(file, SET_TIMEOUT, wanted);
        }
        Ok(Span::seconds(control(file, GET_TIMEOUT, 0)?.max(1).unsigned_abs().into()))
    }

    pub fn feed(&self) -> io::Result<()> {
        self.0.lock().as_ref().map_or(Ok(()), |file| control(file, KEEP_ALIVE, 0).map(drop))
    }

    pub fn disarm(&self, path: &str) -> io::Result<()> {
        let mut held = self.0.lock();
        let mut file = open(&mut held, path)?;
        // A close cannot fail, so this is what shows whether the device has stopped.
        control(file, SET_OPTIONS, DISABLE_CARD)?;
        file.write_all(b"V")?;
        *held = None;
        Ok(())
    }
}

fn open<'a>(held: &'a mut Option<File>, path: &str) -> io::Result<&'a File> {
    let file = match held.take() {
        Some(file) => file,
        None => File::options().write(true).open(path).map_err(|error| match error.kind() {
            io::ErrorKind::ResourceBusy => io::Error::other(IN_USE),
            _ => error,
        })?,
    };
    Ok(held.insert(file))
}

/// Returns the first number that the kernel has written back.
fn control(file: &File, request: Opcode, value: c_int) -> io::Result<c_int> {
    let mut data: Info = [value; 10];
    // SAFETY: each request above reads or writes at most an `Info` at this address.
    let failed = unsafe { libc::ioctl(file.as_raw_fd(), request as _, data.as_mut_ptr()) } < 0;
    if failed { Err(io::Error::last_os_error()) } else { Ok(data[0]) }
}
