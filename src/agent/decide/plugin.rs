//! Plugin instances: their health, which one serves a call, and when one may go.

use super::*;

/// What an instance's probes show.
#[derive(Clone, Debug, PartialEq)]
pub enum Health {
    Healthy(Fingerprint),
    /// It answers that it is not ready, and is left to get on with it.
    NotReady,
    /// It does not answer, or answers with an error.
    Failing(String),
}

#[derive(Default)]
pub(super) struct PluginState {
    /// Of the current run, once probed.
    pub health: Option<Health>,
    /// Kept while it is down.
    pub fingerprint: Option<Fingerprint>,
    pub was_healthy: bool,
    pub failing_since: Option<Timestamp>,
}

/// A healthy instance of a plugin's node role.
pub(super) struct Instance<'a> {
    pub run: PluginRun,
    pub settings: PluginSpec,
    pub retiring: bool,
    fingerprint: &'a Fingerprint,
}

impl Instance<'_> {
    pub fn can(&self, capability: Capability) -> bool {
        self.fingerprint.capabilities.contains(&capability)
    }

    /// Another driver would answer an unmount with OK and do nothing. And a mount under another id for the node would
    /// look for a disk that was attached to some other machine.
    pub fn check_identity(&self, order: &VolumeOrder, is_undo: bool) -> Result<(), Wait> {
        let (spec, provider) = (&order.spec, &self.fingerprint.provider);
        let node_id = self.fingerprint.node.as_ref().map(|node| &node.id);
        let cause = match node_id {
            _ if !order.provider.is_empty() && order.provider != *provider => {
                format!("belongs to the driver {}, and plugin/{} is now {provider}", order.provider, spec.plugin)
            }
            Some(id) if spec.attach && !is_undo && *id != spec.storage_node => {
                format!("is attached to {}, and plugin/{} now calls this node {id}", spec.storage_node, spec.plugin)
            }
            _ => return Ok(()),
        };
        Err(Wait::new(Reason::IdentityMismatch, format!("volume/{} {cause}", spec.volume)))
    }
}

impl AllocationState {
    pub fn settings(&self) -> PluginSpec {
        self.order.plugin.as_deref().cloned().unwrap_or_default()
    }

    pub fn plugin_task(&self) -> Option<&task::TaskState> {
        self.tasks.get(self.order.spec.tasks.iter().position(|task| task.csi_plugin.is_some())?)
    }

    /// The fingerprint of an instance that can take calls.
    pub fn healthy_fingerprint(&self) -> Option<&Fingerprint> {
        let is_up = self.plugin_task().is_some_and(|task| task.is_running() && task.doing != Some(task::Doing::Stop));
        match &self.plugin.health {
            Some(Health::Healthy(fingerprint)) if is_up && !self.stopping => Some(fingerprint),
            _ => None,
        }
    }

    pub fn plugin_verdict(&self) -> Result<(), Wait> {
        let (reason, message) = match &self.plugin.health {
            _ if self.order.spec.plugin().is_none() || self.healthy_fingerprint().is_some() => return Ok(()),
            Some(Health::NotReady) => (Reason::PluginStarting, "the plugin says that it is not ready yet"),
            Some(Health::Failing(why)) if self.plugin.was_healthy => (Reason::PluginUnhealthy, why.as_str()),
            Some(Health::Failing(why)) => (Reason::PluginStarting, why.as_str()),
            Some(Health::Healthy(_)) => (Reason::PluginUnhealthy, "the plugin is being stopped"),
            None => (Reason::PluginStarting, "the plugin has not answered yet"),
        };
        Err(Wait::new(reason, message))
    }
}

impl Node {
    pub(super) fn observe_health(&mut self, uid: Uid, health: Health, now: Timestamp) {
        let Some(AllocationState { plugin, .. }) = self.allocations.get_mut(&uid) else { return };
        plugin.failing_since = matches!(health, Health::Failing(_)).then(|| plugin.failing_since.unwrap_or(now));
        plugin.health = Some(health.clone());
        if let Health::Healthy(fingerprint) = health {
            (plugin.fingerprint, plugin.was_healthy) = (Some(fingerprint), true);
            self.end_backoffs_for(uid);
        }
    }

    /// An instance that has come back, or has new settings, may do what it could not before.
    pub(super) fn end_backoffs_for(&mut self, instance: Uid) {
        let Some(plugin) = self.order(instance).and_then(|order| order.spec.plugin()) else { return };
        let volumes: Vec<_> = self.volumes_in(&Topic::Dependants(plugin.name.clone())).map(|(uid, _)| uid).collect();
        for uid in volumes {
            self.volumes.entry(uid).and_modify(VolumeState::end_backoffs);
        }
    }

    pub(super) fn instance(&self, plugin: &Name) -> Option<Instance<'_>> {
        self.allocations_in(&Topic::NodeRole(plugin.clone())).find_map(|(uid, state)| {
            Some(Instance {
                fingerprint: state.healthy_fingerprint()?,
                run: (uid, state.plugin_task()?.entry.status.restarts),
                settings: state.settings(),
                retiring: state.order.retiring || state.is_dismissed(),
            })
        })
    }

    /// The name of the plugin, if this allocation is a healthy instance of its controller role.
    pub fn controller_instance(&self, uid: Uid) -> Option<&Name> {
        let state = self.allocations.get(&uid).filter(|state| state.healthy_fingerprint().is_some())?;
        state.order.spec.plugin().filter(|plugin| plugin.r#type.serves_controller()).map(|plugin| &plugin.name)
    }

    pub fn begin_controller_call(&mut self, instance: Uid) {
        self.allocations.entry(instance).and_modify(|state| state.controller_calls += 1);
    }

    pub fn end_controller_call(&mut self, uid: Uid) {
        let Some(state) = self.allocations.get_mut(&uid) else { return };
        state.controller_calls = state.controller_calls.saturating_sub(1);
        if state.controller_calls == 0 && (state.is_dismissed() || self.winding_down) {
            self.touch(Subject::Allocation(uid));
        }
    }

    /// Whether the volume's mounts may have died with the run of the plugin that made them.
    pub(super) fn may_have_died(&self, entry: &VolumeEntry) -> bool {
        let plugin = &entry.spec.plugin;
        let mut instances = self.allocations_in(&Topic::NodeRole(plugin.clone()));
        instances.any(|(_, state)| !state.stopping && state.settings().restart_consumers)
            && entry.setup.as_ref().map(|setup| setup.run) != self.instance(plugin).map(|instance| instance.run)
    }

    /// Whether an instance that is to stop must first stay for the node's mounts.
    pub(super) fn is_needed(&self, uid: Uid, state: &AllocationState) -> bool {
        let Some(plugin) = state.order.spec.plugin() else { return false };
        let can_take_over = |(peer, state): (Uid, &AllocationState)| {
            peer != uid && !state.is_dismissed() && !state.stopping && state.is_prepared()
        };
        // A call that is cut short has no answer, and would hold up its opposite for a whole timeout.
        let has_node_calls =
            plugin.r#type.serves_node() && self.slots.get(&plugin.name).is_some_and(|slots| slots.taken > 0);
        if (has_node_calls || state.controller_calls > 0) && state.healthy_fingerprint().is_some() {
            return true;
        }
        let mut volumes = self.volumes_in(&Topic::Dependants(plugin.name.clone()));
        volumes.any(|(_, volume)| volume.holds_on())
            && (self.winding_down
                || plugin.r#type.serves_node()
                    && !self.allocations_in(&Topic::NodeRole(plugin.name.clone())).any(can_take_over))
    }

    /// Condemns an instance that has not answered for too long.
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
