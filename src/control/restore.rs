//! Restoring a backup. The records may be older than the world, so they never load without a new, recovering epoch.

use anyhow::Context;
use bytes::Bytes;

use crate::api::{Epoch, EpochSpec, Key, Object};
use crate::reconcile::{self, Clock};
use crate::store::Store;
use crate::store::backup::{self, Backup};

/// A backup together with the epoch that its restore begins.
pub struct Restoration<'a> {
    backup: &'a Backup,
    epoch: (String, Bytes),
}

impl<'a> Restoration<'a> {
    /// Touches no store, so a backup that cannot be restored leaves nothing behind.
    pub fn prepare(backup: &'a Backup, clock: &Clock) -> anyhow::Result<Self> {
        Ok(Self { backup, epoch: next_epoch(backup.entries()?, clock)? })
    }

    /// Fails unless the store is empty, or holds only an interrupted restore.
    pub async fn load_into(self, store: &dyn Store) -> crate::store::Result<()> {
        backup::restore(store, self.backup.entries()?.chain([Ok(self.epoch)])).await
    }
}

/// The cluster may have been restored since this backup was taken, and only the clock is sure to be above that epoch.
fn next_epoch(
    entries: impl Iterator<Item = crate::store::Result<(String, Bytes)>>,
    clock: &Clock,
) -> anyhow::Result<(String, Bytes)> {
    let record = |number| {
        let mut epoch = Object::from(Epoch::new(&Key::global(EpochSpec::NAME), EpochSpec { number, recovering: true }));
        epoch.stamp(clock.new_uid(), clock.now());
        reconcile::encode(&epoch)
    };
    let (epoch_key, _) = record(0);
    let mut highest = u64::try_from(clock.now().millis()).unwrap_or(0);
    for entry in entries {
        let (key, value) = entry?;
        if key == epoch_key {
            let old: Epoch =
                serde_json::from_slice(&value).context("cannot read the backup's epoch; use a newer berth")?;
            highest = highest.max(old.spec.number);
        }
    }
    Ok(record(highest.saturating_add(1)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Timestamp;

    #[tokio::test(start_paused = true)]
    async fn a_restore_begins_an_epoch_above_both_the_backup_and_the_clock() {
        let at = |millis| Clock::simulated(Timestamp::from_millis(millis), 0);
        let spec = |entry: &(String, Bytes)| serde_json::from_slice::<Epoch>(&entry.1).unwrap().spec;
        let first = next_epoch(std::iter::empty(), &at(500)).unwrap();
        assert_eq!(spec(&first), EpochSpec { number: 501, recovering: true });
        for (now, number) in [(100, 502), (900, 901)] {
            assert_eq!(spec(&next_epoch([Ok(first.clone())].into_iter(), &at(now)).unwrap()).number, number);
        }
    }
}
