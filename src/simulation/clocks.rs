//! Each host's wall clock, which may be set to another time while its processes run.

use super::world::World;
use crate::api::Timestamp;
use crate::cache::Clock;

const MILLIS_PER_HOUR: i64 = 3_600_000;
/// How far a clock may be off. Any two values differ by more than the time that a cluster is given to converge.
const ERRORS_IN_HOURS: [i64; 5] = [-5, -2, 0, 2, 5];

#[derive(Default)]
pub struct WallClock {
    hours_ahead: i64,
    /// The clock that the host's latest process reads.
    in_use: Option<Clock>,
}

impl World {
    pub fn time_on(&self, host: &str) -> Timestamp {
        let hours_ahead = self.wall_clocks.get(host).map_or(0, |clock| clock.hours_ahead);
        Timestamp::from_millis(self.now().millis() + hours_ahead * MILLIS_PER_HOUR)
    }

    /// A clock for a new process. It has a new seed, so that the process does not repeat the uids of the one before.
    pub fn new_clock(&mut self, host: &str) -> Clock {
        let clock = Clock::simulated(self.time_on(host), self.dice.u64(..));
        self.wall_clocks.entry(host.into()).or_default().in_use = Some(clock.clone());
        clock
    }

    pub fn set_clock(&mut self, host: &str, hours_ahead: i64) {
        self.note(host, format_args!("has its clock set to {hours_ahead:+} h"));
        self.wall_clocks.entry(host.into()).or_default().hours_ahead = hours_ahead;
        if let Some(clock) = &self.wall_clocks[host].in_use {
            clock.set(self.time_on(host));
        }
    }

    /// Sets the host's clock forwards or back by some hours, at random.
    pub fn step_clock(&mut self, host: &str) {
        let before = self.wall_clocks.get(host).map_or(0, |clock| clock.hours_ahead);
        let after = self.pick(ERRORS_IN_HOURS.into_iter().filter(|hours| *hours != before)).unwrap();
        self.set_clock(host, after);
    }
}
