//! Keeps the pool's reserve, and notices when the pool is promised more than it has.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tonic::Status;

use super::Driver;
use super::error::{Doing, Result};
use super::host::{Space, image, tree};
use super::pool::{Backing, Id, Kind, Volume};
use crate::api::Size;

const MOST_DEFAULT_RESERVE: u64 = 1 << 30;
const SURVEY_INTERVAL: Duration = Duration::from_secs(30);
const LONGEST_SURVEY_INTERVAL: Duration = Duration::from_secs(600);

/// What an instance knows of its pool's space. None of it needs to outlive the process.
#[derive(Default)]
pub struct Room {
    /// `None` for the default.
    reserve: Option<u64>,
    /// The bytes that running calls are about to take.
    claimed: Mutex<u64>,
    in_reserve: AtomicBool,
    over_promised: AtomicBool,
    promises_changed: Mutex<bool>,
    wake: Condvar,
}

/// Keeps this instance's other calls from counting on the same free space, until it is dropped.
pub struct Claim<'a> {
    room: &'a Room,
    bytes: u64,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        *self.room.claimed.lock() -= self.bytes;
    }
}

impl Room {
    pub fn new(reserve: Option<u64>) -> Room {
        Room { reserve, ..Room::default() }
    }

    pub fn reserve(&self, space: &Space) -> u64 {
        self.reserve.unwrap_or((space.total / 20).min(MOST_DEFAULT_RESERVE))
    }

    /// The free space outside the reserve.
    pub fn free(&self, space: &Space) -> u64 {
        space.available.saturating_sub(self.reserve(space))
    }

    /// Asks for a survey soon, after a volume was made, grown or deleted.
    pub fn note_change(&self) {
        *self.promises_changed.lock() = true;
        self.wake.notify_one();
    }
}

impl Driver {
    pub(super) fn space(&self) -> Result<Space> {
        self.pool.check_is_there()?;
        Space::of(self.pool.root()).doing("measure the pool")
    }

    /// Admits work that takes `bytes` now. A pool inside its reserve admits nothing, not even a new promise.
    pub(super) fn claim(&self, bytes: u64) -> Result<Claim<'_>> {
        let mut claimed = self.room.claimed.lock();
        let space = self.space()?;
        let free = self.room.free(&space);
        if free == 0 || bytes > free {
            return Err(self.no_room(&space));
        }
        // What the other calls have taken already is counted twice, so only a later try can tell.
        if bytes > free.saturating_sub(*claimed) {
            return Err(Status::aborted("other calls are taking the pool's free space; try again when they end"));
        }
        *claimed += bytes;
        Ok(Claim { room: &self.room, bytes })
    }

    /// Fails if what was just made reaches into the reserve. A claim is an estimate, and binds no other instance.
    pub(super) fn check_reserve(&self) -> Result<()> {
        let space = self.space()?;
        if self.room.free(&space) == 0 { Err(self.no_room(&space)) } else { Ok(()) }
    }

    fn no_room(&self, space: &Space) -> Status {
        Status::resource_exhausted(format!(
            "the pool {} has no room for this outside its reserve of {}; free space on its file system, or lower \
             csi-local's --reserve",
            self.pool.root().display(),
            Size::from_bytes(self.room.reserve(space)).rounded()
        ))
    }

    /// What threatens a volume's writes, in words that stay the same for as long as it does.
    pub(super) fn shortage(&self, id: Id, volume: &Volume) -> Result<Option<String>> {
        let pool = self.pool.root().display();
        if self.is_in_reserve(&self.space()?) {
            return Ok(Some(format!(
                "the pool {pool} is nearly full, so it takes no new volumes or snapshots, and writes may fail; free \
                 space on its file system, for example by deleting snapshots"
            )));
        }
        let is_exposed = || !volume.allocated || self.still_to_take(id, volume) > 0;
        Ok((self.room.over_promised.load(Ordering::Relaxed) && is_exposed()).then(|| {
            format!(
                "the volumes in the pool {pool} are promised more space than it has, so writes will fail if they \
                 all fill up; free or add space on its file system, or delete volumes or snapshots"
            )
        }))
    }

    /// Surveys the pool for ever. That reads every record and may walk folders, which no call should wait for.
    pub(super) fn watch_room(&self) {
        loop {
            let started = Instant::now();
            if let Err(status) = self.survey_room() {
                tracing::warn!(error = status.message(), "cannot tell whether the pool has room");
            }
            // The longer a survey takes, the rarer it is.
            let took = started.elapsed();
            std::thread::sleep((took * 20).clamp(Duration::from_millis(100), LONGEST_SURVEY_INTERVAL));
            let mut changed = self.room.promises_changed.lock();
            if !*changed {
                self.room.wake.wait_for(&mut changed, (took * 2000).clamp(SURVEY_INTERVAL, LONGEST_SURVEY_INTERVAL));
            }
            *changed = false;
        }
    }

    pub(super) fn survey_room(&self) -> Result<()> {
        let space = self.space()?;
        if !self.is_in_reserve(&space) {
            self.pool.keep_spare();
        }
        let margin = margin(&self.room.over_promised, &space);
        // A damaged record is reported by the calls for its own volume, and must not silence the warning.
        let ids = self.pool.ids(Kind::Volume)?;
        let volumes = ids.iter().filter_map(|id| self.pool.get::<Volume>(&id.to_string()).ok());
        let (folders, images): (Vec<_>, Vec<_>) = volumes.partition(|(_, volume)| volume.backing == Backing::Folder);
        let to_take = |volumes: &[(Id, Volume)]| {
            volumes.iter().map(|(id, volume)| self.still_to_take(*id, volume)).fold(0, u64::saturating_add)
        };
        let by_images = to_take(&images);
        let mut promised = folders.iter().map(|(_, volume)| volume.capacity).fold(by_images, u64::saturating_add);
        // What a folder holds takes a walk to learn, so it is asked only if it can change the verdict.
        let limit = space.available.saturating_sub(margin);
        if by_images <= limit && limit < promised {
            promised = by_images.saturating_add(to_take(&folders));
        }

        let is_over = promised > limit;
        if self.room.over_promised.swap(is_over, Ordering::Relaxed) != is_over {
            let pool = self.pool.root().display();
            let available = space.available;
            match is_over {
                true => tracing::warn!(%pool, promised, available, "the pool is promised more than it has; add space"),
                false => tracing::info!(%pool, "the pool has room again for all that it is promised"),
            }
        }
        Ok(())
    }

    /// How much more of the pool a volume takes if it fills up. One that cannot be measured counts as empty.
    fn still_to_take(&self, id: Id, volume: &Volume) -> u64 {
        let data = volume.backing.data_in(&self.pool.dir(id));
        let measured = match volume.backing {
            Backing::Folder => tree::survey(&data).map(|used| volume.capacity.saturating_sub(used.bytes)),
            Backing::Ext4 { .. } | Backing::Raw => image::unallocated(&data, volume.capacity),
        };
        measured.unwrap_or(volume.capacity)
    }

    fn is_in_reserve(&self, space: &Space) -> bool {
        let is_in = self.room.free(space) <= margin(&self.room.in_reserve, space);
        if self.room.in_reserve.swap(is_in, Ordering::Relaxed) != is_in {
            let pool = self.pool.root().display();
            let available = space.available;
            match is_in {
                true => tracing::warn!(%pool, available, "the pool is inside its reserve; free space"),
                false => tracing::info!(%pool, available, "the pool is outside its reserve again"),
            }
        }
        is_in
    }
}

/// How much room to spare it takes to end a warning, so that a pool near the line does not keep crossing it.
fn margin(warning: &AtomicBool, space: &Space) -> u64 {
    if warning.load(Ordering::Relaxed) { (space.total / 100).min(64 << 20) } else { 0 }
}
