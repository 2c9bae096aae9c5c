//! Every decision of one node's agent.
//!
//! [`NodeState`] is a state machine without I/O. Orders and observations go in; [`NodeState::plan`] gives journal
//! entries and the actions to take once those are written. Each input wakes only the allocations and volumes that it
//! affects.

// These modules hold what the agent knows.
mod action;
mod allocation_state;
mod entry;
mod index;
mod mount_check;
mod mount_step;
mod node_state;
mod outbox;
mod plugin_state;
mod task;
mod volume_state;

// These modules make the decisions. Each adds methods to `NodeState`.
mod allocation;
mod borrowing;
mod health;
mod lease;
mod offline;
mod orders;
mod pause;
mod plugin;
mod report;
mod restart;
mod task_actions;
mod unreadable;
mod volume;
mod volume_calls;
mod wind_down;

#[cfg(test)]
mod tests;

pub use action::{Action, Hook, Plan};
pub use entry::{Entry, Lease};
use index::Subject;
pub use mount_check::{MountCheck, Target};
pub use mount_step::{CallFailure, Findings, MountStep, VolumeCall};
pub use node_state::NodeState;
pub use offline::OfflineKit;
pub use plugin_state::Health;
pub use task::{Exit, Seen, TaskNews, TaskRef};

use crate::api::Timestamp;

impl NodeState {
    /// Does all that is due. With no input in between, a second call gives nothing.
    pub fn plan(&mut self, now: Timestamp) -> Plan {
        self.woken.extend(self.timers.take_due(now));
        while let Some(subject) = self.woken.pop_first().or_else(|| self.next_in_queue()) {
            self.timers.clear(subject);
            match subject {
                Subject::Allocation(uid) => self.plan_allocation(uid, now),
                Subject::Volume(uid) => self.plan_volume(uid, now),
            }
        }
        self.has_unsynced_order &= !self.next.sync;
        std::mem::take(&mut self.next)
    }

    /// When [`NodeState::plan`] next has something to do without any input.
    pub fn next_due(&self) -> Option<Timestamp> {
        if self.woken.is_empty() { self.timers.first() } else { Some(Timestamp::default()) }
    }
}
