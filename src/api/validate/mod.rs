//! What makes a record acceptable: its shape, its rules, and what may change once it is stored.
//!
//! Everything here looks only at the records that it is given, so that it also works offline. No message quotes a
//! sensitive value.

mod data;
mod drain;
mod fence_policy;
mod job;
mod names;
mod shape;
mod storage;
mod storage_class;
mod task;
#[cfg(test)]
mod tests;
mod update;

use std::fmt::{self, Display};

pub use drain::{FORCE_DRAIN_ANNOTATION, movable_volumes, why_stranded};
pub use names::{check_label, check_name};
pub use shape::{parse, parse_with_status};
pub use storage_class::warnings;
pub use update::{lowered as check_lowered_capacity, validate_template_update, validate_update};

use super::{Object, ScheduleError, Span, Timestamp, limits, next_occurrence};

/// One fault in a record.
#[derive(Clone, Debug, PartialEq)]
pub struct FieldError {
    /// Such as `spec.tasks[0].mounts[1].path`. A key of a map follows a dot, as a field does.
    pub path: String,
    pub message: String,
}

impl FieldError {
    pub fn new(path: impl Display, message: impl Display) -> Self {
        Self { path: path.to_string(), message: message.to_string() }
    }
}

impl Display for FieldError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.path.is_empty() { f.write_str(&self.message) } else { write!(f, "{}: {}", self.path, self.message) }
    }
}

/// Checks the rules that hold for any record, new or changed. An empty namespace stands for the default one.
pub fn validate(object: &Object) -> Result<(), Vec<FieldError>> {
    let mut faults = Faults::default();
    names::metadata(&mut faults, object.kind(), object.metadata());
    match object {
        Object::Job(job) => job::spec(&mut faults, &job.spec),
        Object::Plugin(plugin) => storage::plugin(&mut faults, &plugin.spec),
        Object::Volume(volume) => storage::volume_record(&mut faults, volume),
        Object::Snapshot(snapshot) => storage::snapshot(&mut faults, &snapshot.spec),
        Object::Transfer(transfer) => data::transfer(&mut faults, &transfer.spec),
        Object::Backup(backup) => data::backup(&mut faults, &backup.spec),
        Object::Repository(repository) => data::repository(&mut faults, &repository.spec),
        Object::FencePolicy(policy) => fence_policy::spec(&mut faults, &policy.spec),
        Object::Secret(secret) => {
            for key in secret.spec.data.keys() {
                faults.check(format_args!("spec.data.{key}"), names::secret_key(key));
            }
        }
        Object::Token(token) => {
            let hash = &token.spec.hash;
            let is_hash = hash.len() == 64 && hash.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
            faults.unless(is_hash, "spec.hash", "must be a SHA-256, as 64 lower-case hex digits");
        }
        _ => {}
    }
    faults.check("", size(object));
    faults.finish()
}

fn size(object: &Object) -> Verdict {
    let mut written = object.clone();
    written.take_status_of(None);
    if serde_json::to_vec(&written).map_or(0, |json| json.len()) > limits::RECORD_BYTES {
        return Err(format!("the record is larger than the limit of {} KiB", limits::RECORD_BYTES >> 10));
    }
    Ok(())
}

/// A value is fine, or this is what is wrong with it.
type Verdict = Result<(), String>;

/// Gathers faults, so that one attempt reports them all.
#[derive(Default)]
struct Faults(Vec<FieldError>);

impl Faults {
    fn add(&mut self, path: impl Display, message: impl Display) {
        if self.0.len() < limits::FIELD_ERRORS {
            self.0.push(FieldError::new(path, message));
        }
    }

    fn unless(&mut self, holds: bool, path: impl Display, message: impl Display) {
        if !holds {
            self.add(path, message);
        }
    }

    fn check(&mut self, path: impl Display, verdict: Verdict) {
        if let Err(message) = verdict {
            self.add(path, message);
        }
    }

    /// Checks an optional field, if it is set.
    fn check_set(&mut self, path: impl Display, value: &Option<impl AsRef<str>>, rule: impl Fn(&str) -> Verdict) {
        if let Some(value) = value {
            self.check(path, rule(value.as_ref()));
        }
    }

    fn finish(self) -> Result<(), Vec<FieldError>> {
        if self.0.is_empty() { Ok(()) } else { Err(self.0) }
    }
}

fn at_most(count: usize, limit: usize, unit: &str) -> Verdict {
    if count > limit { Err(format!("has {count} {unit}, and the limit is {limit}")) } else { Ok(()) }
}

fn within(number: u32, least: u32, most: u32) -> Verdict {
    if (least..=most).contains(&number) { Ok(()) } else { Err(format!("must be from {least} to {most}, not {number}")) }
}

fn at_least(span: Span, millis: u64) -> Verdict {
    let least = Span(std::time::Duration::from_millis(millis));
    if span < least { Err(format!("must be at least {least}")) } else { Ok(()) }
}

/// A schedule is tried from a fixed day, which avoids reading the clock. The search also catches a schedule that never
/// comes, such as one for 30 February.
const SOME_DAY: Timestamp = Timestamp::from_millis(1_767_225_600_000);

fn schedule(faults: &mut Faults, at: impl Display, cron: &str, time_zone: Option<&str>) {
    match next_occurrence(cron, time_zone, SOME_DAY) {
        Ok(_) => {}
        Err(error @ ScheduleError::Cron(..)) => faults.add(format_args!("{at}.cron"), error),
        Err(error @ ScheduleError::TimeZone(_)) => faults.add(format_args!("{at}.timeZone"), error),
    }
}

/// The candidate that `written` is most likely a misspelling of.
fn nearest<'a>(written: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let plain = |text: &str| text.to_lowercase().replace(['_', '-'], "");
    let written = plain(written.get(..64).unwrap_or(written));
    let scored = candidates.into_iter().map(|name| (strsim::damerau_levenshtein(&written, &plain(name)), name));
    scored.min().filter(|(distance, name)| *distance <= (name.len() / 3).max(1)).map(|(_, name)| name)
}
