//! Points in time and lengths of time, as manifests spell them.

use std::fmt;
use std::num::NonZeroU64;
use std::ops::Add;
use std::str::FromStr;
use std::time::Duration;

/// Wall-clock time, in milliseconds since 1970. Spelled as RFC 3339.
///
/// It is kept as a count from the earliest time, which is never zero, so that an optional one takes no more room.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(NonZeroU64);

impl Default for Timestamp {
    fn default() -> Self {
        Self::from_millis(0)
    }
}

impl Timestamp {
    pub const fn from_millis(millis: i64) -> Self {
        match NonZeroU64::new(millis.abs_diff(i64::MIN)) {
            Some(count) => Self(count),
            None => Self(NonZeroU64::MIN),
        }
    }

    pub const fn millis(self) -> i64 {
        i64::MIN.wrapping_add_unsigned(self.0.get())
    }

    /// Zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.get().saturating_sub(earlier.0.get()))
    }

    pub fn to_jiff(self) -> jiff::Timestamp {
        jiff::Timestamp::from_millisecond(self.millis()).unwrap_or(jiff::Timestamp::MAX)
    }
}

impl From<std::time::SystemTime> for Timestamp {
    fn from(time: std::time::SystemTime) -> Self {
        Self::default() + time.duration_since(std::time::UNIX_EPOCH).unwrap_or_default()
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, length: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(length.as_millis()).unwrap_or(u64::MAX)))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.to_jiff())
    }
}

impl fmt::Debug for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Timestamp {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let time: jiff::Timestamp =
            text.parse().map_err(|_| format!("{text:?} is not a time; write it like 2026-01-31T12:00:00Z"))?;
        Ok(Self::from_millis(time.as_millisecond()))
    }
}

super::spelled_as_text!(Timestamp, "a time such as 2026-01-31T12:00:00Z");

/// A length of time, such as `90s` or `2m`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

impl Span {
    /// Longer than any real timeout, and short enough that adding it to a clock cannot overflow.
    pub const MAX: Self = Self::seconds(365 * 24 * 3600);

    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let millis = self.0.as_millis();
        let units = [(3_600_000, "h"), (60_000, "m"), (1000, "s")];
        match units.into_iter().find(|(size, _)| millis.is_multiple_of(*size)) {
            _ if millis == 0 => f.write_str("0s"),
            Some((size, unit)) => write!(f, "{}{unit}", millis / size),
            None => write!(f, "{millis}ms"),
        }
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let length = humantime::parse_duration(text)
            .map_err(|_| format!("{text:?} is not a duration; write a number and a unit, like 500ms, 90s, 2m or 1h"))?;
        if text.contains('M') {
            return Err(format!("{text:?} would mean months; write minutes with a small m"));
        }
        if length > Self::MAX.0 {
            return Err(format!("{text:?} is longer than the limit of one year"));
        }
        if !length.subsec_nanos().is_multiple_of(1_000_000) {
            return Err(format!("{text:?} is finer than a millisecond"));
        }
        Ok(Self(length))
    }
}

super::spelled_as_text!(Span, "a duration such as 90s or 2m");

/// The wait before another try: `first` after one failure, doubling up to `cap`.
pub fn backoff(failures: u32, first: Duration, cap: Duration) -> Duration {
    first.saturating_mul(1 << failures.saturating_sub(1).min(20)).min(cap)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_and_print_as_people_write_them() {
        for (text, shown) in [("90s", "90s"), ("120s", "2m"), ("1h30m", "90m"), ("1500ms", "1500ms"), ("0s", "0s")] {
            assert_eq!(text.parse::<Span>().unwrap().to_string(), shown);
        }
        for bad in ["", "30", "soon", "-1s", "5M", "2years", "10us"] {
            assert!(bad.parse::<Span>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_time_keeps_its_value_and_its_order_on_both_sides_of_1970() {
        let millis = [i64::MIN + 1, -1, 0, 1, 1_800_000_000_123, i64::MAX];
        let times = millis.map(Timestamp::from_millis);
        assert_eq!(times.map(Timestamp::millis), millis);
        assert!(times.is_sorted());
        assert_eq!((times[3].since(times[1]), times[1].since(times[3])), (Duration::from_millis(2), Duration::ZERO));
        assert_eq!(times[4] + Duration::MAX, times[5]);
        assert_eq!(size_of::<Option<Timestamp>>(), size_of::<i64>());
    }

    #[test]
    fn backoff_doubles_up_to_its_cap() {
        let waits =
            [1, 2, 3, 4, u32::MAX].map(|n| backoff(n, Duration::from_secs(1), Duration::from_secs(5)).as_secs());
        assert_eq!(waits, [1, 2, 4, 5, 5]);
    }
}
