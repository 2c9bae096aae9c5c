//! The time on which an agent plans.
//!
//! It reads as the wall clock did when the agent started, and from then on moves with the monotonic clock. Setting the
//! wall clock therefore neither lengthens nor shortens any wait.

use std::time::Duration;

use tokio::time::Instant;

use crate::api::{Timestamp, Up};

/// A smaller difference from the wall clock is rounding, and is not worth a change to a report.
const NOTICEABLE_MILLIS: i64 = 1000;

pub(super) struct SteadyClock {
    origin: Instant,
    start: Timestamp,
}

impl SteadyClock {
    pub fn starting_at(start: Timestamp) -> Self {
        Self { origin: Instant::now(), start }
    }

    pub fn now(&self) -> Timestamp {
        self.start + self.origin.elapsed()
    }

    pub fn instant_of(&self, time: Timestamp) -> Instant {
        self.origin + time.since(self.start)
    }

    /// What this clock would have read when the machine started.
    pub fn at_boot(&self, uptime: Duration) -> Timestamp {
        let uptime = i64::try_from(uptime.as_millis()).unwrap_or(i64::MAX);
        Timestamp::from_millis(self.now().millis().saturating_sub(uptime))
    }

    /// Converts the retry times in a report to the wall clock, because people read them.
    pub fn translate(&self, message: &mut Up, wall: Timestamp) {
        let Up::Reports { allocations, volumes, .. } = message else { return };
        let step = wall.millis().saturating_sub(self.now().millis());
        if step.saturating_abs() < NOTICEABLE_MILLIS {
            return;
        }
        let of_allocations = allocations.iter_mut().filter_map(|report| report.waiting.as_mut());
        let of_volumes = volumes.iter_mut().filter_map(|report| report.waiting.as_mut());
        for wait in of_allocations.chain(of_volumes) {
            wait.retry_at = wait.retry_at.map(|at| Timestamp::from_millis(at.millis().saturating_add(step)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{Reason, VolumeReport, Wait};

    #[tokio::test(start_paused = true)]
    async fn a_next_try_is_shown_on_the_wall_clock() {
        let clock = SteadyClock::starting_at(Timestamp::from_millis(10_000_000));
        let report = |retry_at| {
            let wait = Wait::new(Reason::MountFailed, "").until(Timestamp::from_millis(retry_at));
            let volume = VolumeReport { waiting: Some(wait.into()), ..VolumeReport::default() };
            Up::Reports { allocations: Vec::new(), volumes: vec![volume] }
        };
        let mut message = report(10_030_000);
        clock.translate(&mut message, Timestamp::from_millis(2_800_000));
        assert_eq!(message, report(2_830_000));
    }
}
