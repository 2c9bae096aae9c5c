//! Restores a backup. Its records may be older than the real state of the nodes and disks, so they are always loaded
//! together with a new Epoch that is marked as recovering.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use bytes::Bytes;
use tokio::time::timeout;

use super::data_folder;
use crate::api::{Epoch, EpochSpec, Key, Object};
use crate::cache::{self, Clock};
use crate::store::Location;
use crate::store::backup::{self, Backup};

const OPEN_TIMEOUT: Duration = Duration::from_secs(60);

/// Fails unless the store is empty, or holds only an interrupted restore.
pub async fn restore(backup: &Backup, location: Location, data_dir: Option<&Path>) -> anyhow::Result<()> {
    // This comes first, so that a backup that cannot be restored leaves nothing behind.
    let epoch = next_epoch(backup.entries()?, &Clock::system())?;
    let _lock = data_dir.map(data_folder::lock).transpose()?;
    let opened = timeout(OPEN_TIMEOUT, location.open_for_restore()).await;
    let store = opened.map_err(|_| anyhow!("the store does not answer; nothing was restored"))??;
    backup::restore(&*store, backup.entries()?.chain([Ok(epoch)])).await?;
    Ok(())
}

/// The Epoch record to load with the backup. Its number is above both the backup's epoch and the clock. The cluster may
/// have been restored since this backup was taken, and only the clock is sure to be above the epoch of that restore.
fn next_epoch(
    entries: impl Iterator<Item = crate::store::Result<(String, Bytes)>>,
    clock: &Clock,
) -> anyhow::Result<(String, Bytes)> {
    let record = |number| {
        let mut epoch = Object::from(Epoch::new(&Key::global(EpochSpec::NAME), EpochSpec { number, recovering: true }));
        epoch.stamp(clock.new_uid(), clock.now());
        cache::encode(&epoch)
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
