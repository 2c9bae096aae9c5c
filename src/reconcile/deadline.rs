//! Sets and reads the stored deadlines of calls, by the leader's monotonic clock.

use std::time::Duration;

use super::draft::Draft;
use crate::api::{Deadline, Name, Timeouts, Timer, landing_window};

pub fn after(draft: &Draft, length: Duration) -> Deadline {
    Deadline { at: draft.now + length, timer: Some(Timer::start(draft.facts.term, draft.facts.uptime, length)) }
}

/// The time that is left. A deadline without a timer counts as endless until [`carry_on`] has given it one.
fn remaining(draft: &Draft, deadline: Deadline) -> Duration {
    match deadline.timer {
        Some(timer) => timer.remaining(draft.facts.term, draft.facts.uptime),
        None => Duration::MAX,
    }
}

pub fn is_ahead(draft: &Draft, deadline: Deadline) -> bool {
    !remaining(draft, deadline).is_zero()
}

pub fn later(draft: &Draft, one: Option<Deadline>, other: Option<Deadline>) -> Option<Deadline> {
    one.into_iter().chain(other).max_by_key(|deadline| remaining(draft, *deadline))
}

/// Plans the record again when the deadline has passed.
pub fn wake_after(draft: &mut Draft, deadline: Deadline) {
    if deadline.timer.is_some() {
        draft.wake_at(draft.now + remaining(draft, deadline) + Duration::from_millis(1));
    }
}

/// Brings the landing window of a call to `plugin` up to date. A window that has closed is dropped, so that the next
/// leader does not wait for it again. A window that another leader opened gets a timer on this leader's clock.
pub fn carry_on(draft: &Draft, window: Deadline, plugin: &Name) -> Option<Deadline> {
    match window.timer {
        None => Some(after(draft, longest_window(draft, plugin))),
        Some(_) if !is_ahead(draft, window) => None,
        Some(timer) if timer.term == draft.facts.term => Some(window),
        Some(_) => Some(after(draft, remaining(draft, window))),
    }
}

fn longest_window(draft: &Draft, plugin: &Name) -> Duration {
    let timeouts = draft.view.plugin(plugin).map_or_else(Timeouts::default, |plugin| plugin.spec.timeouts);
    landing_window(timeouts.default.max(timeouts.of_creation()).max(timeouts.attach).max(timeouts.detach))
}
