//! Taking everything down when the machine shuts down, or when another machine turns out to be this node.

use std::time::Duration;

use super::index::Subject;
use super::node_state::NodeState;
use super::task::Doing;
use super::volume_state::VolumeState;

/// What a wind-down allows for unmounting, beside the time that tasks take to stop.
const UNMOUNT_ALLOWANCE: Duration = Duration::from_secs(60);

impl NodeState {
    /// How long a wind-down takes if every task uses its whole `stopTimeout`.
    pub fn time_to_wind_down(&self) -> Duration {
        self.longest_stop(false).saturating_add(UNMOUNT_ALLOWANCE).saturating_add(self.time_to_stop_plugins())
    }

    pub fn time_to_stop_plugins(&self) -> Duration {
        self.longest_stop(true)
    }

    fn longest_stop(&self, of_plugins: bool) -> Duration {
        let live = self.allocations.values().filter(|state| state.is_live());
        let chosen = live.filter(|state| state.order.spec.plugin().is_some() == of_plugins);
        let tasks = chosen.flat_map(|state| state.order.spec.tasks.iter());
        tasks.map(|task| task.stop_timeout().0).max().unwrap_or_default()
    }

    /// Stops and unmounts everything in order. No allocation is marked finished, so the next start
    /// brings them all back.
    pub fn wind_down(&mut self) {
        self.winding_down = true;
        self.keeps_plugins = true;
        self.woken.extend(self.subjects());
    }

    /// Ends a wind-down. The volumes may have moved to other nodes meanwhile, so none is mounted
    /// until complete orders have come.
    pub fn resume(&mut self) {
        self.winding_down = false;
        self.heard = false;
        for volume in self.volumes.values_mut() {
            volume.order = None;
        }
        self.release_plugins();
    }

    /// Whether a wind-down has got as far as it goes before [`NodeState::release_plugins`].
    pub fn has_only_plugins_left(&self) -> bool {
        self.keeps_plugins && self.has_wound_down()
    }

    pub fn is_winding_down(&self) -> bool {
        self.winding_down
    }

    /// Whether a wind-down has left nothing running or mounted but plugins.
    pub fn has_wound_down(&self) -> bool {
        self.winding_down
            && !self.volumes.values().any(VolumeState::holds_on)
            && self.allocations.values().all(|state| state.order.spec.plugin().is_some() || !state.is_live())
    }

    pub fn release_plugins(&mut self) {
        self.keeps_plugins = false;
        self.woken.extend(self.subjects());
    }

    pub fn pause(&mut self) {
        self.paused = true;
        let paused = self.allocations.iter().filter(|(_, state)| state.is_paused());
        self.woken.extend(paused.map(|(uid, _)| Subject::Allocation(*uid)));
    }

    /// Whether a start, a call or a pause is under way, or a wind-down is waiting for [`NodeState::release_plugins`].
    pub fn is_busy(&self) -> bool {
        let mut tasks = self.allocations.values().flat_map(|state| &state.tasks);
        self.keeps_plugins
            || self.allocations.values().any(|state| state.is_paused())
            || self.slots.values().any(|slots| slots.taken > 0)
            || tasks.any(|task| task.doing == Some(Doing::Start))
    }

    /// What is still running or mounted.
    pub fn remaining(&self) -> Vec<String> {
        let running = self.allocations.values().filter(|state| state.is_live());
        let mounted = self.volumes.values().filter(|volume| volume.entry.owes_undo());
        (running.map(|state| format!("allocation {}", state.order.key)))
            .chain(mounted.map(|volume| format!("volume {}", volume.volume_key())))
            .collect()
    }
}
