//! Copies a volume as it was at one instant, or refuses: a torn copy of a database is worse than none.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use tonic::Status;

use super::Driver;
use super::error::{Doing, Result};
use super::host::loop_device::LoopDevice;
use super::host::{copy, ext4, image, tree};
use super::pool::{self, Backing, Held, Id, Kind, Volume};
use crate::file_tree::{if_present, remove_tree};

/// How often to start over on data that changed while it was being copied.
const ATTEMPTS: usize = 5;

impl Driver {
    /// How much of the pool a copy of `source` takes at once.
    pub(super) fn cost_of_copy(&self, source: &Held, backing: Backing, may_share: bool, to: &Held) -> Result<u64> {
        let action = format_args!("measure {}", source.id);
        let from = backing.data_in(&source.dir);
        if may_share && copy::shares_blocks(&to.dir).doing(action)? {
            return Ok(0);
        }
        match backing {
            Backing::Folder => tree::survey(&from).map(|used| used.bytes),
            Backing::Ext4 { .. } | Backing::Raw => image::data_bytes(&from),
        }
        .doing(action)
    }

    /// What someone who schedules snapshots should know of this pool.
    pub(super) fn snapshot_cost(&self) -> Option<&'static str> {
        match self.powers.images {
            Err(_) => Some("a snapshot copies the whole volume, and fails if the volume keeps changing meanwhile"),
            Ok(()) if self.pool.shares_blocks() => None,
            Ok(()) => Some(
                "each snapshot stops the volume's writers until all of its data is copied, which takes seconds for each \
                 GiB; a pool on XFS or made with --pool-image stops them for only a moment",
            ),
        }
    }

    pub(super) fn copy_snapshot(&self, source: &Held, backing: Backing, to: &Held) -> Result<()> {
        let to = backing.data_in(&to.dir);
        copy::copy(&backing.data_in(&source.dir), &to)
            .and_then(|()| make_durable(&to))
            .doing(format_args!("copy {}", source.id))
    }

    pub(super) fn copy_volume(&self, source: &Held, volume: &Volume, to: &Held) -> Result<()> {
        let id = source.id;
        let action = format_args!("copy {id}");
        let from = volume.backing.data_in(&source.dir);
        let to = volume.backing.data_in(&to.dir);
        let consistent = if volume.backing == Backing::Folder {
            copy_unchanged(&from, &to).doing(action)?
        } else if let Some(device) = self.device_of(&from).doing(action)? {
            let mut staged = volume.attachments.values().filter_map(|attachment| attachment.staged.as_deref());
            match staged.find(|path| device.holds(path)) {
                Some(mount) => self.while_frozen(id, mount, || copy::copy(&from, &to)).map(|()| true),
                None => device.flush().and_then(|()| Ok(copy::reflink(&from, &to)? || copy_unchanged(&from, &to)?)),
            }
            .doing(action)?
        } else if let Some(_unused) = claim_image(&from).doing(action)? {
            copy::copy(&from, &to).map(|()| true).doing(action)?
        } else if copy::reflink(&from, &to).doing(action)? {
            true
        } else {
            return Err(Status::failed_precondition(format!(
                "{id} is in use on another machine, where this instance cannot pause it; stop its job for the copy"
            )));
        };
        if !consistent {
            return Err(Status::failed_precondition(format!(
                "{id} kept changing while it was copied, and only a mounted image can be paused; stop its writer"
            )));
        }
        if volume.allocated {
            // While the copy shares its blocks, the source needs new ones for every write.
            image::unshare(&to).doing(action)?;
        }
        make_durable(&to).doing(action)
    }

    /// The writable device that presents `image` on this machine.
    pub(super) fn device_of(&self, image: &Path) -> io::Result<Option<LoopDevice>> {
        if self.powers.loop_devices.is_ok() { LoopDevice::find(image, false) } else { Ok(None) }
    }

    fn while_frozen(&self, id: Id, mount: &Path, work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let note = self.pool.frozen().join(id.to_string());
        thaw_noted(&note)?;
        let dir = File::open(mount)?;
        std::os::unix::fs::symlink(mount, &note)?;
        let outcome = match ext4::freeze(&dir) {
            Ok(()) => {
                let outcome = work();
                ext4::thaw(&dir)?;
                outcome
            }
            refused => refused,
        };
        fs::remove_file(&note).and(outcome)
    }

    /// Thaws the volumes that an instance left frozen when it was killed during a snapshot. A freeze outlasts the
    /// process that asked for it, so their writers are still blocked.
    pub(super) fn thaw_abandoned(&self) {
        for note in fs::read_dir(self.pool.frozen()).into_iter().flatten().flatten() {
            let Some(id) = Id::parse(Kind::Volume, &note.file_name().to_string_lossy()) else { continue };
            // If it is locked, another instance on this node is alive and will thaw it.
            let Ok(_held) = self.pool.hold(id) else { continue };
            match thaw_noted(&note.path()) {
                Ok(()) => tracing::warn!(%id, "thawed a volume that an interrupted copy had left frozen"),
                Err(error) => tracing::error!(%id, %error, "cannot thaw a volume; run fsfreeze -u on its mount"),
            }
        }
    }
}

/// Opens and locks an image, so that no loop device on any machine can be attached to write to it. Returns `None` if
/// such a device already exists.
pub fn claim_image(path: &Path) -> io::Result<Option<File>> {
    pool::patiently(|| {
        let image = File::options().read(true).write(true).open(path)?;
        match image.try_lock() {
            Ok(()) => Ok(Some(image)),
            Err(fs::TryLockError::WouldBlock) => Ok(None),
            Err(fs::TryLockError::Error(error)) => Err(error),
        }
    })
}

fn thaw_noted(note: &Path) -> io::Result<()> {
    // After a reboot the path is a plain folder of some other file system, or gone.
    if let Some(mount) = if_present(fs::read_link(note))? {
        if super::host::mount::is_mount(&mount)? {
            ext4::thaw(&File::open(&mount)?)?;
        }
        fs::remove_file(note)?;
    }
    Ok(())
}

/// Returns false if the data changed during every attempt to copy it.
fn copy_unchanged(from: &Path, to: &Path) -> io::Result<bool> {
    for _ in 0..ATTEMPTS {
        let before = tree::survey(from)?.fingerprint;
        let copied = copy::copy(from, to);
        if tree::survey(from)?.fingerprint == before {
            return copied.map(|()| true);
        }
        remove_tree(to)?;
    }
    Ok(false)
}

fn make_durable(data: &Path) -> io::Result<()> {
    // For a tree, one `syncfs` replaces a sync of each file.
    if data.is_dir() { Ok(rustix::fs::syncfs(File::open(data)?)?) } else { pool::sync(data) }
}
