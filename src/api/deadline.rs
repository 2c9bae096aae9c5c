//! The stored end of a wait. The wall clock can be set at any moment, so the wait is measured on a leader's uptime.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Term, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Deadline {
    /// For people, and for controllers of release 1.
    pub at: Timestamp,
    /// Absent where a controller of release 1 has written the record.
    pub timer: Option<Timer>,
}

/// A wait on one leader's monotonic clock.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Timer {
    /// The leader that set it.
    pub term: Term,
    /// That leader's uptime at which it ends.
    pub ends_millis: u64,
    /// Its whole length. A later leader cannot tell how much has passed, and so waits for all of it.
    pub length_millis: u64,
}

impl Timer {
    pub fn start(term: Term, uptime: Duration, length: Duration) -> Self {
        let rounded_up = |time: Duration| u64::try_from(time.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX);
        Self { term, ends_millis: rounded_up(uptime + length), length_millis: rounded_up(length) }
    }

    /// What is left, as the leader of `term` sees it. The timer was set before any later leader began.
    pub fn remaining(self, term: Term, uptime: Duration) -> Duration {
        let ends = if self.term == term { self.ends_millis } else { self.length_millis };
        Duration::from_millis(ends).saturating_sub(uptime)
    }
}
