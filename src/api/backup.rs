//! Backup: a volume's data in a Repository, and the schedule that makes backups.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Backup, Conditions, Key, Name, Reclaim, Size, Timestamp, Uid, VolumeMode, Wait, is_default, shown_by_name,
};

/// A copy of a Volume's data in a Repository. It outlives the Volume.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct BackupSpec {
    /// The Volume to back up.
    pub volume: Name,
    /// The Repository that keeps it.
    pub repository: Name,
    /// `Delete` removes the data from the Repository with the record.
    #[serde(default)]
    pub reclaim: Reclaim,
    /// `Snapshot`, the default, reads a temporary copy. `Live` reads the volume while it is in use, and is for drivers
    /// that take no snapshots.
    #[serde(default, skip_serializing_if = "is_default")]
    pub method: BackupMethod,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum BackupMethod {
    #[default]
    Snapshot,
    Live,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct BackupStatus {
    pub observed_generation: u64,
    pub phase: BackupPhase,
    /// The id of restic's snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<Name>,
    /// The moment that the data is from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub taken_at: Option<Timestamp>,
    /// The size of the files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<Size>,
    /// How much of that was new to the Repository.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub added: Option<Size>,
    /// What a restore needs to know of the Volume, which may be gone by then.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<BackupOrigin>,
    /// As its Snapshot's `consistent`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub consistent: Option<bool>,
    /// The round of the Repository's upkeep that decides whether it can be opened.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub awaited_round: Option<u64>,
    /// The Repository's last listing did not have it.
    #[serde(skip_serializing_if = "is_default")]
    pub missing: bool,
    /// It is being restored to a scratch volume and compared.
    #[serde(skip_serializing_if = "is_default")]
    pub verifying: bool,
    /// When it was last restored and found whole.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verified_at: Option<Timestamp>,
    /// Why the last verification did not succeed.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<super::Opaque>")]
    pub verification_failure: Option<Wait>,
    /// Why the Backup has failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<super::Opaque>")]
    pub failure: Option<Wait>,
    pub conditions: Conditions,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum BackupPhase {
    #[default]
    Pending,
    Snapshotting,
    Uploading,
    CleaningUp,
    Done,
    Failed,
}

shown_by_name!(BackupMethod, BackupPhase);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BackupOrigin {
    pub volume_uid: Uid,
    pub mode: VolumeMode,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity: Option<Size>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct BackupSchedule {
    /// The Repository that keeps them.
    pub repository: Name,
    /// Five cron fields, such as `0 3 * * *`, or six with seconds first.
    pub cron: String,
    /// An IANA name such as `Europe/Berlin`. The default is UTC.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_zone: Option<String>,
    /// Which of this schedule's backups stay. Without it, all do.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keep: Option<Keep>,
    /// When to restore the newest backup to a scratch volume and compare it, as cron fields.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verify: Option<String>,
    /// As a Backup's `method`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub method: BackupMethod,
}

/// A backup stays if any of these rules keeps it. The newest good one always stays.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Keep {
    /// This many of the newest.
    #[serde(skip_serializing_if = "is_default")]
    pub last: u32,
    /// The newest of each day, for this many days that have one.
    #[serde(skip_serializing_if = "is_default")]
    pub daily: u32,
    /// Likewise for weeks, which begin on Monday.
    #[serde(skip_serializing_if = "is_default")]
    pub weekly: u32,
    /// Likewise for months.
    #[serde(skip_serializing_if = "is_default")]
    pub monthly: u32,
}

impl Keep {
    /// Says of each time whether its backup stays. The newest comes first.
    pub fn choose(&self, newest_first: &[Timestamp], time_zone: Option<&str>) -> Vec<bool> {
        let zone = time_zone.and_then(|name| jiff::tz::TimeZone::get(name).ok()).unwrap_or(jiff::tz::TimeZone::UTC);
        let dates: Vec<_> = newest_first.iter().map(|time| zone.to_datetime(time.to_jiff()).date()).collect();
        let mut kept: Vec<_> = (0..dates.len()).map(|age| age < self.last.max(1) as usize).collect();
        let mut keep_newest_of_each = |periods: u32, period_of: fn(jiff::civil::Date) -> (i16, i16)| {
            let mut seen = std::collections::BTreeSet::new();
            for (date, stays) in dates.iter().zip(&mut kept) {
                *stays |= seen.len() < periods as usize && seen.insert(period_of(*date));
            }
        };
        keep_newest_of_each(self.daily, |date| (date.year(), date.day_of_year()));
        keep_newest_of_each(self.weekly, |date| (date.iso_week_date().year(), date.iso_week_date().week().into()));
        keep_newest_of_each(self.monthly, |date| (date.year(), date.month().into()));
        kept
    }
}

impl Backup {
    pub fn volume_key(&self) -> Key {
        self.key().sibling(&self.spec.volume)
    }

    /// The id to restore it by, if it is whole as far as Berth knows.
    pub fn good_id(&self) -> Option<&Name> {
        let status = &self.status;
        status.id.as_ref().filter(|_| status.failure.is_none() && !status.missing && !self.is_damaged())
    }

    pub fn is_damaged(&self) -> bool {
        self.status.verification_failure.as_ref().is_some_and(|failure| failure.reason == super::Reason::BackupDamaged)
    }

    pub fn is_being_taken(&self) -> bool {
        self.status.phase < BackupPhase::CleaningUp && !self.is_deleting()
    }

    /// Whether its snapshot will have to be removed from the Repository, now or when the Backup is deleted.
    pub fn may_owe_removal(&self) -> bool {
        let has_data = self.status.id.is_some() || self.is_being_taken();
        self.is_to_be_forgotten() || has_data && self.spec.reclaim == Reclaim::Delete && !self.metadata.is_abandoned()
    }

    /// Whether its snapshot is to be removed from the Repository. That of a failed Backup lacks files.
    pub fn is_to_be_forgotten(&self) -> bool {
        let is_unwanted = self.is_deleting() && self.spec.reclaim == Reclaim::Delete || self.status.failure.is_some();
        self.status.id.is_some() && is_unwanted && !self.metadata.is_abandoned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept(keep: Keep, zone: Option<&str>, times: &[&str]) -> Vec<usize> {
        let times: Vec<Timestamp> = times.iter().map(|time| format!("2027-{time}:00Z").parse().unwrap()).collect();
        keep.choose(&times, zone).iter().enumerate().filter(|(_, stays)| **stays).map(|(age, _)| age).collect()
    }

    #[test]
    fn each_rule_keeps_the_newest_of_its_periods() {
        // 1 March 2027 is a Monday.
        let times = ["03-02T23:30", "03-02T03:00", "03-01T03:00", "02-28T03:00", "02-27T03:00", "01-05T03:00"];
        assert_eq!(kept(Keep::default(), None, &times), [0]);
        assert_eq!(kept(Keep { last: 2, ..Keep::default() }, None, &times), [0, 1]);
        assert_eq!(kept(Keep { daily: 3, ..Keep::default() }, None, &times), [0, 2, 3]);
        assert_eq!(kept(Keep { daily: 3, ..Keep::default() }, Some("Europe/Berlin"), &times), [0, 1, 2]);
        assert_eq!(kept(Keep { weekly: 2, ..Keep::default() }, None, &times), [0, 3]);
        assert_eq!(kept(Keep { last: 2, monthly: 12, ..Keep::default() }, None, &times), [0, 1, 3, 5]);
    }
}
