//! Keeps a record's next scheduled time, on a wall clock that may be stepped either way.

use std::time::Duration;

use super::draft::Draft;
use crate::api::{Timestamp, next_occurrence};

/// Timers are monotonic, so a clock that is stepped forward is noticed only by looking at it.
const LOOK_AT_CLOCK_EVERY: Duration = Duration::from_secs(60);
/// After the clock is set back, scheduled times that have already been served are not served again. If that would pause
/// the schedule for longer than this, or skip more than [`MOST_TIMES_SKIPPED`] times, the schedule follows the new
/// clock instead.
const LONGEST_PAUSE: Duration = Duration::from_secs(3 * 3600);
const MOST_TIMES_SKIPPED: usize = 3;

pub struct Timetable<'a> {
    pub cron: &'a str,
    pub time_zone: Option<&'a str>,
    /// What the clock read when the latest run began, or the latest snapshot was taken.
    pub last_served: Option<Timestamp>,
}

impl Timetable<'_> {
    /// Returns whether `next` has come, and sets it to the next scheduled time. Times missed while no controller ran
    /// count as one.
    pub fn is_due(&self, draft: &mut Draft, next: &mut Option<Timestamp>) -> bool {
        let has_come = next.is_some_and(|next| next <= draft.now);
        // Once `next` has been moved to before the time last served, the schedule follows the new clock.
        let served = self.last_served.filter(|served| !has_come && next.is_some_and(|next| next > *served));
        let from = served.filter(|served| self.is_worth_waiting_for(*served, draft.now)).unwrap_or(draft.now);
        *next = self.after(from);
        if let Some(next) = *next {
            draft.wake_at(next.min(draft.now + LOOK_AT_CLOCK_EVERY));
        }
        has_come
    }

    /// Whether the clock has gone back to a little before `served`.
    fn is_worth_waiting_for(&self, served: Timestamp, now: Timestamp) -> bool {
        if served <= now || served.since(now) > LONGEST_PAUSE {
            return false;
        }
        let mut coming = std::iter::successors(self.after(now), |time| self.after(*time));
        coming.nth(MOST_TIMES_SKIPPED).is_none_or(|time| time > served)
    }

    fn after(&self, time: Timestamp) -> Option<Timestamp> {
        next_occurrence(self.cron, self.time_zone, time).ok()
    }
}
