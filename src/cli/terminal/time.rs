//! Times as commands show them, by this machine's clock.

use std::time::SystemTime;

use crate::api::Timestamp;
use crate::words;

pub fn now() -> Timestamp {
    SystemTime::now().into()
}

/// Such as `40s ago` or `in 3h`.
pub fn from_now(time: Timestamp) -> String {
    words::relative(time, now())
}

/// The present time, or just after `last` if that is later. `last` may come from a clock that is ahead of this one, and
/// the new time must differ from it.
pub fn after(last: Option<Timestamp>) -> Timestamp {
    last.map(|last| last + std::time::Duration::from_millis(1)).unwrap_or_default().max(now())
}
