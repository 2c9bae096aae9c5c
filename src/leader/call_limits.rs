//! Enforces each plugin's `maxConcurrentCalls` on the calls that are actually sent. More than that may be planned
//! ahead.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::api::Name;
use crate::reconcile::Call;

#[derive(Default)]
pub struct CallLimits {
    by_plugin: HashMap<Name, Limit>,
}

struct Limit {
    calls: u32,
    turns: Arc<Semaphore>,
}

impl Limit {
    fn new(calls: u32) -> Self {
        Self { calls, turns: Arc::new(Semaphore::new(calls as usize)) }
    }
}

impl CallLimits {
    /// The call may be sent while it holds a permit of this semaphore.
    pub fn turns_for(&mut self, call: &Call) -> Arc<Semaphore> {
        let wanted = call.max_concurrent_calls;
        let limit = self.by_plugin.entry(call.plugin.clone()).or_insert_with(|| Limit::new(wanted));
        if limit.calls != wanted {
            *limit = Limit::new(wanted);
        }
        limit.turns.clone()
    }

    pub fn forget(&mut self, plugin: &Name) {
        self.by_plugin.remove(plugin);
    }
}
