//! What an agent knows of one plugin instance's health.

use super::entry::PluginRun;
use crate::api::{Capability, Fingerprint, PluginSpec, Reason, Timestamp, VolumeOrder, Wait};

/// What an instance's probes show.
#[derive(Clone, Debug, PartialEq)]
pub enum Health {
    Healthy(Fingerprint),
    /// It answers that it is not ready. It is not restarted for that.
    NotReady,
    /// It does not answer, or answers with an error.
    Failing(String),
}

#[derive(Default)]
pub(super) struct PluginState {
    /// The health of the current run, once it has been probed.
    pub health: Option<Health>,
    /// The last fingerprint, which is kept while the instance is down.
    pub fingerprint: Option<Fingerprint>,
    pub was_healthy: bool,
    pub failing_since: Option<Timestamp>,
}

/// A healthy instance of a plugin's node role.
pub(super) struct Instance<'a> {
    pub run: PluginRun,
    pub settings: PluginSpec,
    pub retiring: bool,
    pub fingerprint: &'a Fingerprint,
}

impl Instance<'_> {
    pub fn can(&self, capability: Capability) -> bool {
        self.fingerprint.capabilities.contains(&capability)
    }

    /// Checks that the driver and the node's id are those that the order expects. A different driver would answer an
    /// unmount with OK and do nothing. A mount under a different node id would look for a disk that was attached to
    /// some other machine.
    pub fn check_identity(&self, order: &VolumeOrder, is_undo: bool) -> Result<(), Wait> {
        let spec = &order.spec;
        let provider = &self.fingerprint.provider;
        let node_id = self.fingerprint.node.as_ref().map(|node| &node.id);
        let cause = match node_id {
            _ if is_other_driver(self.fingerprint, order) => {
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

/// A leader of release 1 does not say which driver a disk belongs to.
pub(super) fn is_other_driver(instance: &Fingerprint, order: &VolumeOrder) -> bool {
    !order.provider.is_empty() && order.provider != instance.provider
}
