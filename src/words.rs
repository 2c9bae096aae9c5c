//! Small phrases that messages, tables and commands share.

use std::fmt::Display;
use std::time::Duration;

use crate::api::{Condition, Timestamp};

/// A length of time in one unit, such as `40s` or `3h`.
pub fn roughly(length: Duration) -> String {
    const MINUTE: u64 = 60;
    const HOUR: u64 = 60 * MINUTE;
    const DAY: u64 = 24 * HOUR;
    match length.as_secs() {
        seconds if seconds < 2 * MINUTE => format!("{seconds}s"),
        seconds if seconds < 3 * HOUR => format!("{}m", seconds / MINUTE),
        seconds if seconds < 2 * DAY => format!("{}h", seconds / HOUR),
        seconds => format!("{}d", seconds / DAY),
    }
}

/// Such as `40s ago` or `in 3h`.
pub fn relative(time: Timestamp, now: Timestamp) -> String {
    if time > now { format!("in {}", roughly(time.since(now))) } else { format!("{} ago", roughly(now.since(time))) }
}

pub fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

pub fn pairs<K: Display, V: Display>(map: impl IntoIterator<Item = (K, V)>) -> String {
    listed(map.into_iter().map(|(key, value)| format!("{key}={value}")))
}

/// Such as `1 node` or `3 nodes`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn cause(condition: &Condition) -> String {
    if condition.message.is_empty() { condition.reason.meaning().into() } else { condition.message.to_string() }
}

/// As a shell would need it.
pub fn quoted(word: &str) -> String {
    let is_plain = !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./=:,@+".contains(c));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
