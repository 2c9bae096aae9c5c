//! When an agent sends its heartbeats.

use std::time::Duration;

use super::Timestamp;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rhythm {
    /// The longest time between two heartbeats.
    pub interval: Duration,
    /// Heartbeats fall on multiples of this on the wall clock, unless it is zero. Those of many nodes then arrive
    /// together, and waking up costs the leader more than answering does.
    pub tick: Duration,
}

impl Rhythm {
    /// The wait until the next heartbeat. Whatever the wall clock says, it can shorten the wait only by a quarter.
    pub fn pause(self, now: Timestamp) -> Duration {
        let tick = u64::try_from(self.tick.min(self.interval / 4).as_millis()).unwrap_or_default();
        let past_tick = (now + self.interval).millis().unsigned_abs().checked_rem(tick).unwrap_or_default();
        self.interval - Duration::from_millis(past_tick)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pause(tick: u64, now: i64) -> u128 {
        let rhythm = Rhythm { interval: Duration::from_secs(4), tick: Duration::from_millis(tick) };
        rhythm.pause(Timestamp::from_millis(now)).as_millis()
    }

    #[test]
    fn a_heartbeat_comes_early_to_meet_the_tick_and_never_late() {
        assert_eq!([1000, 1001, 1099, 1100].map(|now| pause(100, now)), [4000, 3999, 3901, 4000]);
        assert_eq!(pause(0, 1099), 4000);
        for (tick, now) in [(u64::MAX, 1999), (100, i64::MIN), (100, i64::MAX), (5000, -1)] {
            assert!((3000..=4000).contains(&pause(tick, now)), "{tick} at {now}");
        }
    }
}
