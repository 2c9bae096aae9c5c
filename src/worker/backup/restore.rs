//! Puts a snapshot on an empty disk, and compares.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;

use ring::digest::{Context, SHA256};

use super::DEVICE_FILE;
use super::label::Root;
use super::restic::Restic;
use crate::api::{Reason, RepositoryAccess, Size, VolumeMode};
use crate::file_tree::remove_tree;
use crate::worker::Volume;
use crate::worker::failure::{Doing, Failure, Result};
use crate::worker::office::Office;

const CHUNK: usize = 1 << 20;

/// It takes no lock, so that it works on a repository that is full, read-only, or locked by a machine that is gone.
pub fn restore(office: &Office, repository: &RepositoryAccess, id: &str, volume: Volume) -> Result<()> {
    let restic = Restic::new(repository)?;
    office.begin("restoring");
    let mut found = None;
    restic.snapshots(&[id], |listed| found = Some(listed))?;
    let found =
        found.ok_or_else(|| Failure::because(Reason::BackupDamaged, format!("the repository has no snapshot {id}")))?;
    let restored = match volume.mode {
        VolumeMode::Filesystem => files(office, &restic, id, volume.path, found.root()),
        VolumeMode::Block => device(office, &restic, id, volume.path),
    };
    restored.map_err(|failure| match failure.reason {
        Reason::NoSpace => Failure::because(Reason::NoSpace, format!("the new disk is too small: {}", failure.message)),
        _ => failure,
    })?;
    volume.sync().doing("sync the new disk")
}

fn files(office: &Office, restic: &Restic, id: &str, to: &Path, root: Option<Root>) -> Result<()> {
    let to = to.canonicalize().doing("find the new disk")?;
    // An earlier worker may have left a part.
    for entry in fs::read_dir(&to).doing("read the new disk")? {
        entry.and_then(|entry| remove_tree(&entry.path())).doing("empty the new disk")?;
    }
    if root.is_none_or(|root| !root.is_empty) {
        let mut command = restic.command(&["restore", id, "--no-lock", "--verify", "--target"]);
        command.arg(&to).args(restic.is_at_least(15)?.then_some("--sparse"));
        let running = std::sync::atomic::AtomicBool::new(true);
        let ended = std::thread::scope(|threads| {
            let watcher = threads.spawn(|| show_growth(office, &to, &running));
            let ended = restic.start(&mut command, None, |output| restic.log(output));
            running.store(false, std::sync::atomic::Ordering::Relaxed);
            watcher.thread().unpark();
            ended
        });
        ended?.success()?;
    }
    root.map_or(Ok(()), |root| set_root(&to, root)).doing("give the volume's top folder its owner and mode")
}

/// Older versions of restic say nothing while they restore.
fn show_growth(office: &Office, volume: &Path, running: &std::sync::atomic::AtomicBool) {
    let used = || {
        rustix::fs::statvfs(volume)
            .map_or(0, |space| space.f_blocks.saturating_sub(space.f_bfree).saturating_mul(space.f_frsize))
    };
    let before = used();
    loop {
        std::thread::park_timeout(std::time::Duration::from_secs(2));
        if !running.load(std::sync::atomic::Ordering::Relaxed) {
            return;
        }
        office.progress(format!("restoring, {} so far", Size::from_bytes(used().saturating_sub(before)).rounded()));
    }
}

fn set_root(path: &Path, root: Root) -> io::Result<()> {
    let now = fs::metadata(path)?;
    // As restic does for the files, an agent that is not root leaves the owner alone.
    if rustix::process::geteuid().is_root() && (now.uid(), now.gid()) != (root.uid, root.gid) {
        std::os::unix::fs::chown(path, Some(root.uid), Some(root.gid))?;
    }
    if now.mode() & 0o7777 == root.mode { Ok(()) } else { fs::set_permissions(path, Permissions::from_mode(root.mode)) }
}

fn device(office: &Office, restic: &Restic, id: &str, to: &Path) -> Result<()> {
    let mut device = File::options().read(true).write(true).open(to).doing("open the new disk")?;
    let size = device.seek(SeekFrom::End(0)).doing("measure the new disk")?;
    let mut command = restic.command(&["dump", "--no-lock", id, &format!("/{DEVICE_FILE}")]);
    let ended = restic.start(&mut command, None, |output| write_changed(office, output, &device, size))?;
    // restic dies when nobody reads on, so an error of the disk comes first.
    let (length, written) = match ended.output {
        Err(error) => Err(error).doing("write to the new disk")?,
        Ok(_) => ended.success()?,
    };

    office.begin("verifying");
    device.sync_all().doing("sync the new disk")?;
    rustix::fs::fadvise(&device, 0, None, rustix::fs::Advice::DontNeed).doing("drop the new disk's cache")?;
    let mut found = Context::new(&SHA256);
    let mut chunk = vec![0; CHUNK];
    for offset in (0..length).step_by(CHUNK) {
        let chunk = &mut chunk[..CHUNK.min((length - offset) as usize)];
        device.read_exact_at(chunk, offset).doing("read the new disk")?;
        found.update(chunk);
    }
    if found.finish().as_ref() != written.finish().as_ref() {
        return Err(Failure::new("the new disk does not hold what was written to it"));
    }
    Ok(())
}

/// Returns the length and the digest of `from`. What the disk has already is not written, so that a thin one stays so.
fn write_changed(office: &Office, mut from: impl Read, device: &File, size: u64) -> io::Result<(u64, Context)> {
    let (mut new, mut old) = (Vec::with_capacity(CHUNK), vec![0; CHUNK]);
    let (mut offset, mut written) = (0, Context::new(&SHA256));
    while from.by_ref().take(CHUNK as u64).read_to_end(&mut new)? > 0 {
        if offset + new.len() as u64 > size {
            return Err(io::ErrorKind::StorageFull.into());
        }
        device.read_exact_at(&mut old[..new.len()], offset)?;
        if old[..new.len()] != new {
            device.write_all_at(&new, offset)?;
        }
        written.update(&new);
        offset += new.len() as u64;
        new.clear();
        office.progress(format!("restoring, {} so far", Size::from_bytes(offset).rounded()));
    }
    Ok((offset, written))
}
