//! Limits the rate of Events, so that in a burst they do not double the store's work. Warnings are dropped last.

use std::time::Duration;

use super::allowance::Allowance;
use crate::api::EventType;
use crate::reconcile::Notice;

#[derive(Default)]
pub struct EventBudget(Allowance);

impl EventBudget {
    const PRICE: Duration = Duration::from_millis(10);
    const NORMAL_BURST: u32 = 1000;
    const WARNING_BURST: u32 = 2000;

    /// Whether the Event may be stored.
    pub fn spend(&mut self, notice: &Notice, uptime: Duration) -> bool {
        let burst = if notice.r#type == EventType::Warning { Self::WARNING_BURST } else { Self::NORMAL_BURST };
        self.0.spend(Self::PRICE, burst, uptime)
    }
}
