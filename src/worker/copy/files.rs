//! One round of copying a file system.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, ResolveFlags};

use super::changes::{self, Survey};
use super::rsync::{Pass, Rsync};
use super::{Ask, Round, Sender, ask};
use crate::api::{Reason, Size};
use crate::worker::Volume;
use crate::worker::failure::{Doing, Failure, Result};
use crate::worker::office::Office;

/// In the working folder: the paths of the files to compare by content.
const CHANGED_FILE: &str = "changed";

#[derive(Default)]
pub struct Receiver {
    /// The sender's volume when the last whole round began. What has not changed since has been compared by content.
    compared: Option<Survey>,
}

impl Receiver {
    pub fn round(&mut self, office: &Office, volume: Volume) -> Round<Sender> {
        let (line, is_live) = ask(office, &Ask::Survey { has_earlier: self.compared.is_some() }, None)?;
        let mut list = BufWriter::new(File::create(CHANGED_FILE).doing("list the changed files")?);
        let mut has_changes = false;
        let survey = changes::ask(&line, self.compared.as_ref(), |path| {
            has_changes = true;
            unshare(volume.path, Path::new(OsStr::from_bytes(path))).doing("replace a file that has several names")?;
            Ok(list.write_all(&[path, b"\0"].concat()).doing("list the changed files")?)
        })?;
        drop(line);
        list.flush().doing("list the changed files")?;
        check_fits(volume.path, survey.bytes)?;

        let rsync = Rsync { office, to: volume.path, is_live, keeps_holes: survey.has_holes };
        if self.compared.is_none() {
            office.begin("copying");
            rsync.run(Pass::BySizeAndTime)?;
            office.begin("comparing the copy with the volume");
            // The disk writes while the processor compares.
            std::thread::scope(|threads| {
                let synced = threads.spawn(|| volume.sync());
                rsync.run(Pass::ByContent)?;
                Round::Ok(
                    synced.join().map_err(|_| Failure::new("cannot sync the new disk"))?.doing("sync the new disk")?,
                )
            })?;
        } else {
            office.progress("copying what has changed".into());
            if has_changes {
                rsync.run(Pass::Listed(Path::new(CHANGED_FILE)))?;
            }
            rsync.run(Pass::BySizeAndTime)?;
        }
        if !is_live {
            office.begin("verifying");
            rsync.run(Pass::Verify)?;
        }
        volume.sync().doing("sync the new disk")?;
        self.compared = Some(survey);
        Ok(if is_live { Sender::Live } else { Sender::Still })
    }
}

/// Fails early where the files cannot fit. A file system that compresses may report less than it holds, so only a
/// clear lack counts.
fn check_fits(target: &Path, bytes: u64) -> Result<()> {
    let space = rustix::fs::statvfs(target).doing("measure the new disk")?;
    let size = space.f_blocks.saturating_mul(space.f_frsize);
    if size == 0 || bytes / 2 <= size {
        return Ok(());
    }
    let [bytes, size] = [bytes, size].map(|bytes| Size::from_bytes(bytes).rounded());
    Err(Failure::because(Reason::NoSpace, format!("the files take {bytes}, and the new disk holds {size}")))
}

/// Removes a changed file that has other names in the copy. Files are updated in place, which would change those too,
/// although they may have become files of their own.
fn unshare(root: &Path, path: &Path) -> io::Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
    let within = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    // What cannot be reached so is not the copy of this file.
    let Ok(parent) = rustix::fs::openat2(
        File::open(root)?,
        Path::new(".").join(parent),
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        within,
    ) else {
        return Ok(());
    };
    match rustix::fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW) {
        Ok(found) if found.st_nlink > 1 && FileType::from_raw_mode(found.st_mode).is_file() => {
            Ok(rustix::fs::unlinkat(&parent, name, AtFlags::empty())?)
        }
        _ => Ok(()),
    }
}
