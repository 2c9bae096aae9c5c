//! Small phrases that several commands use.

use std::fmt::Display;
use std::time::SystemTime;

use crate::api::{Condition, Timestamp};

pub fn now() -> Timestamp {
    SystemTime::now().into()
}

/// Such as `40s ago` or `in 3h`.
pub fn relative(time: Timestamp) -> String {
    let seconds = (now().millis() - time.millis()) / 1000;
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds.abs() >= 2 * size).unwrap_or((1, 's'));
    if time > now() { format!("in {}{unit}", -seconds / size) } else { format!("{}{unit} ago", seconds / size) }
}

pub fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

pub fn pairs<K: Display, V: Display>(map: impl IntoIterator<Item = (K, V)>) -> String {
    listed(map.into_iter().map(|(key, value)| format!("{key}={value}")))
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn cause(condition: &Condition) -> String {
    if condition.message.is_empty() { condition.reason.meaning().into() } else { condition.message.clone() }
}

/// As a shell would need it.
pub fn quoted(word: &str) -> String {
    let is_plain = !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./=:,@+".contains(c));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
