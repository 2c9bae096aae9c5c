//! Plugin instances: their health, which one serves a call, and when one may go.

use std::time::Duration;

use super::allocation_state::AllocationState;
use super::entry::VolumeEntry;
use super::index::{Group, Subject};
use super::node_state::NodeState;
use super::plugin_state::{Health, Instance, is_other_driver};
use super::task::TaskRef;
use super::volume_state::VolumeState;
use crate::api::{AllocationId, Name, Timestamp};

/// How long an instance whose mounts die with it stays after its last unmount. A FUSE helper that is killed before it has
/// closed its session can keep the next writer out for a minute.
const HELPERS_GRACE: Duration = Duration::from_secs(3);

impl NodeState {
    pub(super) fn observe_health(&mut self, uid: AllocationId, health: Health, now: Timestamp) {
        let Some(AllocationState { plugin, .. }) = self.allocations.get_mut(&uid) else { return };
        plugin.failing_since = matches!(health, Health::Failing(_)).then(|| plugin.failing_since.unwrap_or(now));
        plugin.health = Some(health.clone());
        if let Health::Healthy(fingerprint) = health {
            plugin.fingerprint = Some(fingerprint);
            plugin.was_healthy = true;
            self.end_backoffs_for(uid);
        }
    }

    /// Ends the back-offs of the plugin's volumes, because an instance that has come back or has new settings may
    /// succeed where it failed before.
    pub(super) fn end_backoffs_for(&mut self, instance: AllocationId) {
        let Some(plugin) = self.order(instance).and_then(|order| order.spec.plugin()) else { return };
        let volumes: Vec<_> = self.volumes_in(&Group::Dependants(plugin.name.clone())).map(|(uid, _)| uid).collect();
        for uid in volumes {
            self.volumes.entry(uid).and_modify(VolumeState::end_backoffs);
        }
    }

    pub(super) fn instance(&self, plugin: &Name) -> Option<Instance<'_>> {
        self.allocations_in(&Group::NodeRole(plugin.clone())).find_map(|(uid, state)| {
            Some(Instance {
                fingerprint: state.healthy_fingerprint()?,
                run: (uid, state.plugin_task()?.entry.status.restarts),
                settings: state.settings(),
                retiring: state.order.retiring || state.is_dismissed(),
            })
        })
    }

    /// The name of the plugin, if this allocation is a healthy instance of its controller role.
    pub fn controller_instance(&self, uid: AllocationId) -> Option<&Name> {
        let state = self.allocations.get(&uid).filter(|state| state.healthy_fingerprint().is_some())?;
        state.order.spec.plugin().filter(|plugin| plugin.r#type.serves_controller()).map(|plugin| &plugin.name)
    }

    pub fn begin_controller_call(&mut self, instance: AllocationId) {
        self.allocations.entry(instance).and_modify(|state| state.controller_calls += 1);
    }

    pub fn end_controller_call(&mut self, uid: AllocationId) {
        let Some(state) = self.allocations.get_mut(&uid) else { return };
        state.controller_calls = state.controller_calls.saturating_sub(1);
        if state.controller_calls == 0 && (state.is_dismissed() || self.winding_down) {
            self.touch(Subject::Allocation(uid));
        }
    }

    /// Whether the volume's mounts may have died with the run of the plugin that made them.
    pub(super) fn may_have_died(&self, entry: &VolumeEntry) -> bool {
        let plugin = &entry.spec.plugin;
        let mut instances = self.allocations_in(&Group::NodeRole(plugin.clone()));
        instances.any(|(_, state)| !state.stopping && state.settings().restart_consumers)
            && entry.setup.as_ref().map(|setup| setup.run) != self.instance(plugin).map(|instance| instance.run)
    }

    /// Whether the volume's mounts would die with a plugin instance that has been told to stop, and so must go first.
    pub(super) fn goes_with_leaving_plugin(&self, entry: &VolumeEntry) -> bool {
        let Some(instance) = self.instance(&entry.spec.plugin) else { return false };
        instance.settings.restart_consumers
            && entry.setup.as_ref().is_some_and(|setup| setup.run == instance.run)
            && self.allocations.get(&instance.run.0).is_some_and(AllocationState::is_dismissed)
    }

    /// Whether the volume is being unmounted for such an instance, and that can be expected to succeed.
    fn is_coming_off(&self, volume: &VolumeState) -> bool {
        let mut users = volume.entry.targets.keys().filter_map(|allocation| self.allocations.get(allocation));
        let is_held = users.any(|user| user.has_unreadable_task() || user.tasks.iter().any(|task| task.is_blocked));
        volume.holds_on() && self.goes_with_leaving_plugin(&volume.entry) && !volume.undo_has_failed() && !is_held
    }

    pub(super) fn consider_lingering(&mut self, uid: AllocationId, now: Timestamp) {
        let Some(state) = self.allocations.get_mut(&uid) else { return };
        let Some(plugin) = state.order.spec.plugin().filter(|plugin| plugin.r#type.serves_node()) else { return };
        let last_undo = self.slots.get(&plugin.name).and_then(|slots| slots.last_undo);
        state.is_lingering = (state.is_dismissed() || self.winding_down)
            && state.settings().restart_consumers
            && last_undo.is_some_and(|at| !self.timers.reached(Subject::Allocation(uid), at + HELPERS_GRACE, now));
    }

    /// Whether an instance that is due to stop must keep running for now, because calls or the node's mounts need it.
    pub(super) fn is_needed(&self, uid: AllocationId, state: &AllocationState) -> bool {
        let Some(plugin) = state.order.spec.plugin() else { return false };
        let can_take_over = |(peer, state): (AllocationId, &AllocationState)| {
            peer != uid && !state.is_dismissed() && !state.stopping && state.is_prepared()
        };
        // Another driver can undo nothing, and a draining node gets a better instance only once this one has gone.
        let can_undo = |volume: &VolumeState| {
            let known = state.plugin.fingerprint.as_ref().zip(volume.order.as_ref());
            !known.is_some_and(|(fingerprint, order)| is_other_driver(fingerprint, order))
        };
        let must_go_first =
            |volume: &VolumeState| self.is_coming_off(volume) && (can_undo(volume) || self.is_in_use(volume));
        // A call that is cut short gets no answer, so the opposite call would have to wait for a whole timeout.
        let has_node_calls =
            plugin.r#type.serves_node() && self.slots.get(&plugin.name).is_some_and(|slots| slots.taken > 0);
        let is_unmounting = plugin.r#type.serves_node()
            && self.volumes_in(&Group::Dependants(plugin.name.clone())).any(|(_, volume)| must_go_first(volume));
        if (has_node_calls || state.controller_calls > 0 || is_unmounting || state.is_lingering)
            && state.healthy_fingerprint().is_some()
        {
            return true;
        }
        let mut volumes = self.volumes_in(&Group::Dependants(plugin.name.clone()));
        volumes.any(|(_, volume)| volume.holds_on() && can_undo(volume))
            && (self.winding_down
                || plugin.r#type.serves_node()
                    && !self.allocations_in(&Group::NodeRole(plugin.name.clone())).any(can_take_over))
    }

    /// Marks an instance's task to be stopped if it has not passed a probe for too long.
    pub(super) fn supervise(&mut self, task: TaskRef, now: Timestamp) {
        let Some(state) = self.allocations.get_mut(&task.allocation) else { return };
        if state.plugin.health.is_none() {
            state.plugin.failing_since.get_or_insert(now);
        }
        let (Some(since), patience) = (state.plugin.failing_since, state.settings().timeouts.start) else { return };
        if self.timers.reached(Subject::Allocation(task.allocation), since + patience.0, now) {
            let why = format!("the plugin has not passed a probe for {patience}");
            let note = state.tasks.get_mut(task.index).and_then(|task| task.condemn(why));
            self.note(task.allocation, note);
        }
    }
}
