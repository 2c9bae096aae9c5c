//! The stored end of a wait. The wall clock can be set at any moment, so the wait is measured on a leader's uptime.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Term, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Deadline {
    /// The end by the wall clock. It is shown to people, and controllers of release 1 go by it.
    pub at: Timestamp,
    /// Absent where a controller of release 1 has written the record.
    pub timer: Option<Timer>,
}

/// A wait on one leader's monotonic clock.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Timer {
    /// The term of the leader that set the timer.
    pub term: Term,
    /// That leader's uptime at which the wait ends.
    pub ends_millis: u64,
    /// The whole length of the wait. A later leader cannot tell how much has passed, and so waits for all of it.
    pub length_millis: u64,
}

impl Timer {
    pub fn start(term: Term, uptime: Duration, length: Duration) -> Self {
        let rounded_up = |time: Duration| u64::try_from(time.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX);
        Self { term, ends_millis: rounded_up(uptime + length), length_millis: rounded_up(length) }
    }

    /// The time that is left, as the leader of `term` sees it. An earlier leader's timer was set before this term
    /// began, so it is safe to count its whole length from the start of this term.
    pub fn remaining(self, term: Term, uptime: Duration) -> Duration {
        let ends = if self.term == term { self.ends_millis } else { self.length_millis };
        Duration::from_millis(ends).saturating_sub(uptime)
    }
}
