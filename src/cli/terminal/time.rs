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
