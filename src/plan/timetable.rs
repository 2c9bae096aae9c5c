//! Keeps a record's next scheduled time.

use super::draft::Draft;
use crate::api::{Timestamp, next_occurrence};

/// Whether `next` has come, and moves it on. Times missed while no controller ran count as one.
pub fn is_due(draft: &mut Draft, cron: &str, time_zone: Option<&str>, next: &mut Option<Timestamp>) -> bool {
    let has_come = next.is_some_and(|next| next <= draft.now);
    *next = next_occurrence(cron, time_zone, draft.now).ok();
    next.inspect(|next| draft.wake_at(*next));
    has_come
}
