//! When the leader saw each Allocation appear, turn ready or unready, and finish.
//!
//! The times in a record come from wall clocks, which can be stepped and differ between machines. Waits are measured on
//! the leader's uptime instead, and order comes from revisions.

use std::num::NonZero;
use std::time::Duration;

use foldhash::HashMap;

use super::draft::Draft;
use crate::api::{Allocation, AllocationSpec, Change, ConditionType, Revision, Spec, Timestamp, Uid};

#[derive(Default)]
pub struct Moments {
    seen: HashMap<Uid, Seen>,
    /// Kept apart, since few allocations are finished at any time.
    finished: HashMap<Uid, Uptime>,
}

/// The times are uptimes. Each is absent if it happened under an earlier leader, or has yet to happen.
#[derive(Clone, Copy, Default)]
struct Seen {
    placed_in: Option<NonZero<Revision>>,
    placed: Option<Uptime>,
    readiness_changed: Option<Uptime>,
}

/// In nanoseconds, counted from one. It takes half the room of a `Duration`, and there are two for each allocation.
#[derive(Clone, Copy)]
struct Uptime(NonZero<u64>);

impl Uptime {
    fn of(uptime: Duration) -> Self {
        Self(NonZero::<u64>::MIN.saturating_add(u64::try_from(uptime.as_nanos()).unwrap_or(u64::MAX)))
    }

    fn get(self) -> Duration {
        Duration::from_nanos(self.0.get() - 1)
    }
}

impl Moments {
    /// Takes in a change as it happens. The records that a new leader finds are not changes.
    pub fn observe(&mut self, change: &Change, uptime: Duration) {
        let old = change.old.as_ref().and_then(AllocationSpec::find_in);
        let new = change.new.as_ref().and_then(AllocationSpec::find_in);
        if let Some(old) = old
            && new.is_none_or(|new| new.uid() != old.uid())
        {
            self.seen.remove(&old.uid());
            self.finished.remove(&old.uid());
        }
        let Some(new) = new else { return };
        let old = old.filter(|old| old.uid() == new.uid());
        let uptime = Uptime::of(uptime);
        let seen = self.seen.entry(new.uid()).or_default();
        if old.is_none() {
            seen.placed_in = NonZero::new(new.metadata.resource_version);
            seen.placed = Some(uptime);
        }
        if old.is_none_or(|old| old.is_ready() != new.is_ready()) {
            seen.readiness_changed = Some(uptime);
        }
        if new.status.phase.is_finished() && old.is_none_or(|old| !old.status.phase.is_finished()) {
            self.finished.insert(new.uid(), uptime);
        }
    }

    /// A sort key that puts earlier placements first. Those of earlier leaders come before all of this leader's.
    pub fn creation_order(&self, allocation: &Allocation) -> (Option<Revision>, Option<Timestamp>) {
        (self.of(allocation).placed_in.map(NonZero::get), allocation.metadata.creation_timestamp)
    }

    fn of(&self, allocation: &Allocation) -> Seen {
        self.seen.get(&allocation.uid()).copied().unwrap_or_default()
    }
}

pub fn since_placed(draft: &Draft, allocation: &Allocation) -> Duration {
    since(draft, draft.facts.moments.of(allocation).placed, allocation.metadata.creation_timestamp)
}

/// How long ago the allocation last became ready, or stopped being ready.
pub fn since_readiness_changed(draft: &Draft, allocation: &Allocation) -> Duration {
    let recorded = allocation.status.conditions.get(ConditionType::Ready).map(|ready| ready.last_transition_time);
    since(draft, draft.facts.moments.of(allocation).readiness_changed, recorded)
}

pub fn since_finished(draft: &Draft, allocation: &Allocation) -> Duration {
    since(draft, draft.facts.moments.finished.get(&allocation.uid()).copied(), recorded_finish(allocation))
}

/// When a finished Allocation ended, by its node's clock.
pub fn recorded_finish(allocation: &Allocation) -> Option<Timestamp> {
    let last_exit = allocation.status.tasks.iter().filter_map(|task| task.finished_at).max();
    last_exit.or(allocation.metadata.creation_timestamp)
}

/// Plans again after `wait`. Timestamps count whole milliseconds, so it is rounded up.
pub fn wake_after(draft: &mut Draft, wait: Duration) {
    draft.wake_at(draft.now + wait + Duration::from_millis(1));
}

/// The time since `seen`, or else since `recorded`. Something that happened under an earlier leader is at least as old
/// as this leader's term, whatever its recorded time says.
fn since(draft: &Draft, seen: Option<Uptime>, recorded: Option<Timestamp>) -> Duration {
    match seen {
        Some(seen) => draft.facts.uptime.saturating_sub(seen.get()),
        None => draft.now.since(recorded.unwrap_or_default()).max(draft.facts.uptime),
    }
}
