//! A steady rate with room for a burst.

use std::time::Duration;

#[derive(Default)]
pub struct Allowance {
    /// Each purchase moves this uptime forward by its price. None is allowed while it is a whole burst ahead of the real
    /// uptime.
    paid_until: Duration,
}

impl Allowance {
    /// Returns whether one more was allowed.
    pub fn spend(&mut self, price: Duration, burst: u32, uptime: Duration) -> bool {
        let is_affordable = self.paid_until < uptime + price * burst;
        if is_affordable {
            self.paid_until = self.paid_until.max(uptime) + price;
        }
        is_affordable
    }
}
