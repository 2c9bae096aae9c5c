//! Checks an image's file system before it is mounted. Nothing here ever formats one.

use std::path::Path;

use tonic::Status;

use super::Driver;
use super::error::{Doing, Result};
use super::host::ext4::{self, State};
use super::host::image;
use super::host::loop_device::LoopDevice;
use super::pool::Id;

/// The free space that a repair of a sparse image waits for.
const ROOM_TO_REPAIR: u64 = 16 << 20;

impl Driver {
    /// Leaves the file system fit to be mounted for writing, or fails.
    pub(super) fn repair(&self, id: Id, image: &Path, capacity: u64, device: &LoopDevice) -> Result<()> {
        let refuse = |why: String| Err(Status::failed_precondition(why));
        let path = image.display();
        if device.is_mounted() {
            // Mounting it again would hand out the same broken file system.
            if ext4::has_recorded_errors(device.number()) {
                return refuse(format!(
                    "{id} has errors, and cannot be checked while {} is mounted elsewhere; unmount it, or end the \
                     process that keeps it",
                    device.path.display()
                ));
            }
            return Ok(());
        }
        let state = ext4::state(&device.path).doing(format_args!("read {path}"))?;
        // The kernel can replay a journal too.
        if state == State::Clean || (state == State::Interrupted && !ext4::installed()) {
            return Ok(());
        }
        // A repair whose writes fail would do more damage.
        let needed = image::unallocated(image, capacity).doing(format_args!("measure {path}"))?.min(ROOM_TO_REPAIR);
        if self.space()?.available < needed {
            if state == State::Interrupted {
                return Ok(());
            }
            return refuse(format!(
                "{id} needs a repair, and the pool {} is too full for that; free at least 16Mi on its file system",
                self.pool.root().display()
            ));
        }
        tracing::info!(%id, ?state, "checking a file system before mounting it");
        // A replayed journal can reveal errors, and e2fsck then goes on to a full check.
        let checked = if state == State::Damaged { ext4::check(&device.path) } else { ext4::replay(&device.path) };
        checked.map_err(|error| self.beyond_repair(id, image, &error))
    }

    /// What e2fsck said goes only to the log, as it names a device that differs from try to try.
    pub(super) fn beyond_repair(&self, id: Id, image: &Path, error: &std::io::Error) -> Status {
        tracing::error!(%id, %error, "cannot repair a file system");
        let image = quoted(image);
        let install = if ext4::installed() { "" } else { "install e2fsprogs, " };
        // The lock keeps a repeated stage from mounting the image in the middle of the repair.
        Status::failed_precondition(format!(
            "the file system in {image} has damage that csi-local cannot repair; on node {}, {install}keep a copy of \
             that file, and run `flock {image} e2fsck -f {image}`",
            self.node
        ))
    }
}

/// The path as one word for a shell.
fn quoted(path: &Path) -> String {
    let text = path.to_string_lossy();
    match text.chars().all(|letter| letter.is_ascii_alphanumeric() || "/._-".contains(letter)) {
        true => text.into_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}
