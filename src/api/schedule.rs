//! Cron schedules, for Batch jobs and snapshots.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Timestamp;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Schedule {
    /// Five cron fields, such as `0 3 * * *`, or six with seconds first.
    pub cron: String,
    /// An IANA name such as `Europe/Berlin`. The default is UTC.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_zone: Option<String>,
}

/// Why a schedule has no next time.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ScheduleError {
    #[error("{0:?} is not a schedule ({1}); write five cron fields, like \"0 3 * * *\"")]
    Cron(String, String),
    #[error("{0:?} is not a time zone; write an IANA name, like Europe/Berlin")]
    TimeZone(String),
}

/// The first time after `after` that `cron` names.
pub fn next_occurrence(cron: &str, time_zone: Option<&str>, after: Timestamp) -> Result<Timestamp, ScheduleError> {
    let zone = match time_zone {
        Some(name) => jiff::tz::TimeZone::get(name).map_err(|_| ScheduleError::TimeZone(name.into()))?,
        None => jiff::tz::TimeZone::UTC,
    };
    let refuse = |error: croner::errors::CronError| ScheduleError::Cron(cron.into(), error.to_string());
    let whole_second = Timestamp::from_millis(after.millis() - after.millis().rem_euclid(1000));
    let pattern: croner::Cron = cron.parse().map_err(refuse)?;
    let next = pattern.find_next_occurrence(&whole_second.to_jiff().to_zoned_datetime(zone), false).map_err(refuse)?;
    Ok(Timestamp::from_millis(next.timestamp().as_millisecond()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_time_honours_the_zone() {
        let now = "2026-07-01T03:00:00.250Z".parse().unwrap();
        let next = |zone| next_occurrence("0 3 * * *", zone, now).map(|time| time.to_string());
        assert_eq!(next(None).unwrap(), "2026-07-02T03:00:00Z");
        assert_eq!(next(Some("Europe/Berlin")).unwrap(), "2026-07-02T01:00:00Z");
        assert_eq!(next(Some("Mars/Olympus")), Err(ScheduleError::TimeZone("Mars/Olympus".into())));
    }
}
