//! Limits the rate of Events, so that in a burst they do not double the store's work. Warnings are dropped last.

use std::time::Duration;

use crate::api::EventType;
use crate::reconcile::Notice;

#[derive(Default)]
pub struct EventBudget {
    /// Each event moves this uptime forward by [`Self::PRICE`]. Events are dropped while it is a whole burst ahead of
    /// the real uptime.
    paid_until: Duration,
}

impl EventBudget {
    const PRICE: Duration = Duration::from_millis(10);
    const NORMAL_BURST: u32 = 1000;
    const WARNING_BURST: u32 = 2000;

    /// Whether the Event may be stored.
    pub fn spend(&mut self, notice: &Notice, uptime: Duration) -> bool {
        let burst = if notice.r#type == EventType::Warning { Self::WARNING_BURST } else { Self::NORMAL_BURST };
        let is_affordable = self.paid_until < uptime + Self::PRICE * burst;
        if is_affordable {
            self.paid_until = self.paid_until.max(uptime) + Self::PRICE;
        }
        is_affordable
    }
}
