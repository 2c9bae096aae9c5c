//! Runs an allocation's `quiesce` commands around a snapshot.
//!
//! Once `before` may have run, `after` is owed. That is in the journal first, and is paid at the timeout whatever the
//! leader does, or at once by an agent that starts again.

use super::action::{Action, Hook};
use super::allocation_state::AllocationState;
use super::entry::{PauseEntry, PauseStage};
use super::index::Subject;
use super::node_state::NodeState;
use crate::api::{AllocationId, EventType, PauseReport, Span, Timestamp};

impl NodeState {
    pub(super) fn plan_pause(&mut self, uid: AllocationId, now: Timestamp) {
        let is_leaving = self.paused || self.winding_down || self.is_held_by_lease(uid);
        let Some(state) = self.allocations.get_mut(&uid).filter(|state| !state.is_running_hook) else { return };
        let wanted = state.order.pause.filter(|_| state.ordered);
        let stage = state.pause.as_ref().map_or(PauseStage::Ended, |pause| pause.stage);
        let interruption = state.interruption(is_leaving);
        let hook = match (stage, state.pause_watch.as_ref()) {
            (PauseStage::Ended, _) => {
                let Some(number) = wanted.filter(|it| state.pause.as_ref().is_none_or(|last| last.number != *it))
                else {
                    return;
                };
                let stage = if interruption.is_some() { PauseStage::Ended } else { PauseStage::Before };
                state.pause = Some(PauseEntry { number, stage, fault: interruption });
                if stage == PauseStage::Ended {
                    return;
                }
                state.pause_watch = Some((now + state.pause_limit().0, state.run_numbers()));
                Hook::Before(state.pause_limit())
            }
            (PauseStage::Held, Some((ends_at, runs))) => {
                let has_expired = self.timers.reached(Subject::Allocation(uid), *ends_at, now);
                let fault = has_expired.then(|| format!("its pause ended at its timeout of {}", state.pause_limit()));
                let restart =
                    (*runs != state.run_numbers()).then(|| "a task has restarted during the pause".to_owned());
                let fault = fault.or(interruption).or(restart);
                if fault.is_none() && wanted == state.pause.as_ref().map(|pause| pause.number) {
                    return;
                }
                state.end_pause(fault)
            }
            (PauseStage::Before | PauseStage::Held, _) => {
                state.end_pause(Some("the agent has restarted during the pause".into()))
            }
            (PauseStage::After, _) => Hook::After,
        };
        state.is_running_hook = true;
        self.next.actions.push(Action::Hook(uid, hook));
    }

    pub fn observe_hook(&mut self, uid: AllocationId, result: Result<(), String>) {
        let Some(state) = self.allocations.get_mut(&uid) else { return };
        state.is_running_hook = false;
        let Some(pause) = &mut state.pause else { return };
        match pause.stage {
            PauseStage::Before if result.is_ok() => pause.stage = PauseStage::Held,
            PauseStage::Before => drop(state.end_pause(result.clone().err())),
            PauseStage::Held | PauseStage::After | PauseStage::Ended => pause.stage = PauseStage::Ended,
        }
        self.note(uid, result.err().map(|why| (EventType::Warning, "QuiesceFailed", why)));
        self.touch(Subject::Allocation(uid));
    }
}

impl AllocationState {
    /// Whether `after` is still owed.
    pub fn is_paused(&self) -> bool {
        self.pause.as_ref().is_some_and(|pause| pause.stage != PauseStage::Ended)
    }

    pub fn pause_report(&self) -> Option<PauseReport> {
        let PauseEntry { number, stage, fault } = self.pause.clone()?;
        match stage {
            PauseStage::Held => Some(PauseReport { number, ended: false, fault: None }),
            PauseStage::Ended => Some(PauseReport { number, ended: true, fault }),
            // A failed pause is said at once, so that no snapshot is taken in the belief that it holds.
            PauseStage::After if fault.is_some() => Some(PauseReport { number, ended: true, fault }),
            PauseStage::Before | PauseStage::After => None,
        }
    }

    fn end_pause(&mut self, fault: Option<String>) -> Hook {
        if let Some(pause) = &mut self.pause {
            (pause.stage, pause.fault) = (PauseStage::After, fault);
        }
        Hook::After
    }

    fn pause_limit(&self) -> Span {
        self.order.spec.tasks.iter().filter_map(|task| Some(task.quiesce.as_ref()?.timeout())).min().unwrap_or_default()
    }

    fn run_numbers(&self) -> Vec<u32> {
        self.each_task().filter(|(spec, _)| spec.quiesce.is_some()).map(|(_, task)| task.run_number).collect()
    }

    /// What rules out a pause now.
    fn interruption(&self, is_agent_leaving: bool) -> Option<String> {
        if is_agent_leaving || self.stopping {
            return Some("it is stopping, or its agent is".into());
        }
        let down = self.each_task().find(|(spec, task)| spec.quiesce.is_some() && !task.is_running());
        down.map(|(spec, _)| format!("task {} is not running", spec.name))
    }
}
