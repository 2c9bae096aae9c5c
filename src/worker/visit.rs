//! The worker of `berth cp` and `berth exec`, and the commands that they run in it.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, TryLockError};
use std::io::{self, BufReader, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use super::failure::{Doing, Failure, Result};
use super::{Volume, jail};
use crate::api::VolumeMode;
use crate::archive;

/// In the working folder. Each visitor holds a shared lock on it, and its length says how far the visit is.
const VISITORS_FILE: &str = "visitors";
const VISITED: u64 = 1;
const CLOSED: u64 = 2;
/// An errand writes this first, once its worker is sure to stay.
pub const GREETING: &[u8] = b"+";
const FIRST_VISITOR_WITHIN: Duration = Duration::from_secs(30);
const LOOK_EVERY: Duration = Duration::from_millis(50);
const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// What a client runs in the worker.
pub enum Errand {
    Run(Vec<String>),
    /// Write an archive of this path.
    Pack(String),
    /// Read an archive of something with this name, and put it at this path.
    Unpack {
        path: String,
        name: String,
    },
}

impl Errand {
    pub fn command(self) -> Vec<String> {
        let (verb, words) = match self {
            Self::Run(words) => ("run", words),
            Self::Pack(path) => ("pack", vec![path]),
            Self::Unpack { path, name } => ("unpack", vec![path, name]),
        };
        ["berth", "worker", verb].into_iter().map(String::from).chain(words).collect()
    }
}

fn visitors() -> io::Result<File> {
    File::options().create(true).append(true).open(VISITORS_FILE)
}

/// Returns once the last visitor has left, or if none comes.
pub fn wait_for_visitors() -> Result<()> {
    let wait = || {
        let (visitors, began) = (visitors()?, Instant::now());
        loop {
            std::thread::sleep(LOOK_EVERY);
            if visitors.metadata()?.len() == 0 && began.elapsed() < FIRST_VISITOR_WITHIN {
                continue;
            }
            match visitors.try_lock() {
                Err(TryLockError::WouldBlock) => {}
                locked => return locked.map_err(io::Error::from).and_then(|()| visitors.set_len(CLOSED)),
            }
        }
    };
    wait().doing("wait for commands")
}

/// The worker stays for as long as the file is open.
fn arrive() -> io::Result<File> {
    let visitors = visitors()?;
    visitors.lock_shared()?;
    if visitors.metadata()?.len() == CLOSED {
        return Err(io::Error::other("the worker is ending"));
    }
    visitors.set_len(VISITED)?;
    stdout()?.write_all(GREETING)?;
    Ok(visitors)
}

pub fn run(volume: Volume, errand: &[OsString]) -> Result<()> {
    let presence = arrive().doing("begin")?;
    jail::enter(volume.path).doing("shut the command in with the volume, which takes root or user namespaces")?;
    match errand {
        [verb, program, arguments @ ..] if verb == "run" => {
            rustix::io::fcntl_setfd(&presence, rustix::io::FdFlags::empty()).doing("begin")?;
            Err(exec(volume, program, arguments)).doing(format_args!("run {program:?}"))
        }
        _ if volume.mode == VolumeMode::Block => {
            Err(Failure::new(format!("a Block volume has no files; use `berth exec` with dd and {}", jail::VOLUME)))
        }
        [verb, path] if verb == "pack" => {
            let packed = confine().and_then(|()| {
                archive::pack(&Path::new("/").join(path), BufWriter::with_capacity(64 << 10, stdout()?))
            });
            packed.map_err(|error| Failure::new(format!("cannot read {path:?}: {}", archive::describe(error))))
        }
        [verb, path, name] if verb == "unpack" => {
            let unpacked = confine().and_then(|()| unpack(&Path::new("/").join(path), Path::new(name).file_name()));
            unpacked.map_err(|error| Failure::new(format!("cannot write {path:?}: {}", archive::describe(error))))
        }
        _ => Err(Failure::new("this node's agent does not know that command; upgrade it")),
    }
}

/// Without the buffering by lines.
fn stdout() -> io::Result<File> {
    rustix::stdio::stdout().try_clone_to_owned().map(File::from)
}

fn exec(volume: Volume, program: &OsStr, arguments: &[OsString]) -> io::Error {
    let mut command = Command::new(program);
    command.args(arguments).env_clear().env("PATH", SEARCH_PATH).env("HOME", "/tmp");
    command.envs(std::env::var_os("TERM").map(|terminal| ("TERM", terminal)));
    command.current_dir(if volume.mode == VolumeMode::Block { "/" } else { jail::VOLUME });
    jail::give_up_powers().err().unwrap_or_else(|| command.exec())
}

/// Makes the volume the root, so that an absolute link leads where it does for a task that has it there.
fn confine() -> io::Result<()> {
    std::os::unix::fs::chroot(jail::VOLUME)?;
    std::env::set_current_dir("/")
}

fn unpack(path: &Path, name: Option<&OsStr>) -> io::Result<()> {
    let to = archive::destination(path, name)?;
    let folder = if to.is_dir() { &to } else { to.parent().unwrap_or(&to) };
    create_as_owner_of(&fs::metadata(folder)?)?;
    archive::unpack(BufReader::with_capacity(64 << 10, io::stdin()), &to)?;
    Ok(rustix::fs::syncfs(File::open("/")?)?)
}

/// A job that does not run as root must be able to use what is put in its folder.
fn create_as_owner_of(folder: &fs::Metadata) -> io::Result<()> {
    if !rustix::process::geteuid().is_root() {
        return Ok(());
    }
    let powers = rustix::thread::capabilities(None)?;
    // SAFETY: these calls take numbers, and change only whom this thread's new files belong to.
    unsafe {
        libc::setfsgid(folder.gid());
        libc::setfsuid(folder.uid());
    }
    // The change has taken away the power to write anywhere.
    Ok(rustix::thread::set_capabilities(None, powers)?)
}
