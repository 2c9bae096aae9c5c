//! Puts mounts, files and the `berth` command within a task's reach by symlinks, which takes no privilege.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::AtFlags;
use rustix::io::Errno;

use crate::file_tree;
use crate::workload::folder::TaskFolder;
use crate::workload::mount_source::open_source;
use crate::workload::process::orders::{Placement, Source};
use crate::workload::{Context, Result};

pub fn make(folder: &TaskFolder, placements: Vec<Placement>) -> Result<()> {
    let work = file_tree::handle(&folder.work()).context(|| "cannot open the working folder".into())?;
    for Placement { source, target } in placements {
        if let Source::Path { path, sub_path, .. } = source {
            let source = open_source(&path, sub_path.as_deref())?;
            let linked = fs::read_link(file_tree::path_of(&source)).and_then(|real| link(&work, &target, &real));
            linked.context(|| format!("cannot put {target:?} in the working folder"))?;
        }
    }
    Ok(())
}

/// Links `berth` into the task's `PATH`. For another user, returns the file that the link leads to.
pub fn offer_binary(folder: &TaskFolder, other_user: bool) -> Result<Option<PathBuf>> {
    let offer = || {
        // This path survives an upgrade that replaces or deletes the file, but is closed to other users.
        let running = PathBuf::from(format!("/proc/{}/exe", std::process::id()));
        let on_disk = other_user.then(|| fs::read_link(&running)).transpose()?.map(|path| {
            path.to_str().and_then(|path| path.strip_suffix(" (deleted)")).map_or_else(|| path.clone(), PathBuf::from)
        });
        link(&file_tree::handle(&folder.bin())?, "berth".as_ref(), on_disk.as_ref().unwrap_or(&running))?;
        io::Result::Ok(on_disk.filter(|path| path.is_file()))
    };
    offer().context(|| "cannot put berth on the task's PATH".into())
}

/// Replaces what the last run left at `path`, unless that is a folder with something in it.
fn link(root: &OwnedFd, path: &Path, destination: &Path) -> io::Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    let parent = file_tree::make_beneath(root, parent, true)?;
    match rustix::fs::unlinkat(&parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => rustix::fs::unlinkat(&parent, name, AtFlags::REMOVEDIR)?,
        Err(Errno::NOENT) => {}
        other => other?,
    }
    Ok(rustix::fs::symlinkat(destination, &parent, name)?)
}
