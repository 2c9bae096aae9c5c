//! Restores a backup. Its records may be older than the real state of the nodes and disks, so they are always loaded
//! together with a new Epoch that is marked as recovering.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use tokio::time::timeout;

use super::{data_folder, member};
use crate::api::{Epoch, EpochSpec, Key, Object};
use crate::cache::{self, Clock};
use crate::store::Location;
use crate::store::backup::{self, Backup};

const OPEN_TIMEOUT: Duration = Duration::from_secs(60);

/// Fails unless the store is empty, or holds only an interrupted restore.
pub async fn restore(backup: &Backup, location: Location, data_dir: Option<&Path>) -> anyhow::Result<()> {
    // This comes first, so that a backup that cannot be restored leaves nothing behind.
    let epoch = next_epoch(backup.entries()?, &Clock::system(), Records::OutOfDate)?;
    let is_ignored = matches!(location, Location::Embedded(_)) && data_dir.is_some_and(member::exists_in);
    ensure!(
        !is_ignored,
        "this data folder has an etcd member; restore into a new one, and start that with --cluster-init"
    );
    let _lock = data_dir.map(data_folder::lock).transpose()?;
    let opened = timeout(OPEN_TIMEOUT, location.open_for_restore()).await;
    let store = opened.map_err(|_| anyhow!("the store does not answer; nothing was restored"))??;
    backup::restore(&*store, backup.entries()?.chain([Ok(epoch)])).await?;
    Ok(())
}

/// Whether records that go into another store say how the nodes and disks are now.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Records {
    Current,
    OutOfDate,
}

/// The Epoch record to load with the backup. Its number is above both the backup's epoch and the clock. The cluster may
/// have been restored since this backup was taken, and only the clock is sure to be above the epoch of that restore.
pub(super) fn next_epoch(
    entries: impl Iterator<Item = crate::store::Result<(String, Bytes)>>,
    clock: &Clock,
    records: Records,
) -> anyhow::Result<(String, Bytes)> {
    let record = |number, recovering| {
        let mut epoch = Object::from(Epoch::new(&Key::global(EpochSpec::NAME), EpochSpec { number, recovering }));
        epoch.stamp(clock.new_uid(), clock.now());
        cache::encode(&epoch)
    };
    let (epoch_key, _) = record(0, true);
    let mut recovering = records == Records::OutOfDate;
    let mut highest = u64::try_from(clock.now().millis()).unwrap_or(0);
    for entry in entries {
        let (key, value) = entry?;
        if key == epoch_key {
            let old: Epoch =
                serde_json::from_slice(&value).context("cannot read the backup's epoch; use a newer berth")?;
            highest = highest.max(old.spec.number);
            recovering |= old.spec.recovering;
        }
    }
    Ok(record(highest.saturating_add(1), recovering))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Timestamp;

    #[tokio::test(start_paused = true)]
    async fn a_restore_begins_an_epoch_above_both_the_backup_and_the_clock() {
        let at = |millis| Clock::simulated(Timestamp::from_millis(millis), 0);
        let spec = |entry: &(String, Bytes)| serde_json::from_slice::<Epoch>(&entry.1).unwrap().spec;
        let first = next_epoch(std::iter::empty(), &at(500), Records::OutOfDate).unwrap();
        assert_eq!(spec(&first), EpochSpec { number: 501, recovering: true });
        for (now, number) in [(100, 502), (900, 901)] {
            assert_eq!(
                spec(&next_epoch([Ok(first.clone())].into_iter(), &at(now), Records::OutOfDate).unwrap()).number,
                number
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn current_records_need_no_recovery_unless_one_was_under_way() {
        let clock = Clock::simulated(Timestamp::from_millis(500), 0);
        let is_recovering = |earlier: Option<(String, Bytes)>| {
            let (_, epoch) = next_epoch(earlier.into_iter().map(Ok), &clock, Records::Current).unwrap();
            serde_json::from_slice::<Epoch>(&epoch).unwrap().spec.recovering
        };
        assert!(!is_recovering(None));
        assert!(is_recovering(Some(next_epoch(std::iter::empty(), &clock, Records::OutOfDate).unwrap())));
    }
}
