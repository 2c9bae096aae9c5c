//! Fences a machine that is still running and heard.

use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep};

use super::manifests::target;
use super::site::{NODE_TIMEOUT, Request, Site, power_on};
use super::world::{Shared, World};
use crate::api::{Kind, Name, Node};
use crate::cache::prefix_of;
use crate::store::Store;

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// No leader counts a node as silent before this much time without a message.
const NEARLY_SILENT: Duration = NODE_TIMEOUT.saturating_sub(Duration::from_secs(2));
/// After this long, a user's write has either been stored or never will be.
const LONGEST_WRITE: Duration = Duration::from_secs(20);

impl Site {
    /// Fences the node if it is steadily heard. Returns whether the fence was acknowledged.
    pub async fn fence_live(&self, node: &str) -> bool {
        let is_stored_as_heard = stored_node(&self.world, node).await.is_some_and(|node| node.status.heartbeating);
        if !is_stored_as_heard || !self.world.lock().is_steadily_heard(node) {
            return false;
        }
        self.world.lock().throw_away_clone(node);
        tokio::spawn(turn_off_if_silent(self.world.clone(), node.into()));
        self.send(&Request::Patch(target(Kind::Node, node), json!({"fenced": true}))).await
    }
}

impl World {
    fn is_steadily_heard(&self, node: &str) -> bool {
        let machine = &self.machines[node];
        machine.power.is_some() && machine.silence() < NODE_TIMEOUT / 2 && !machine.has_been_silent()
    }
}

pub async fn stored_node(world: &Shared, node: &str) -> Option<Node> {
    let memory = world.lock().records.memory.clone();
    let entry = memory.get(&format!("{}/{node}", prefix_of(Kind::Node))).await.unwrap()?;
    Some(serde_json::from_slice(&entry.value).unwrap())
}

/// Plays an operator who keeps the fence true. Berth trusts the fence of a silent node, so the machine is turned off if
/// it falls silent while it is fenced and still has tasks or mounts.
async fn turn_off_if_silent(world: Shared, node: Name) {
    let began = Instant::now();
    while began.elapsed() < LONGEST_WRITE || stored_node(&world, &node).await.is_some_and(|node| node.spec.fenced) {
        {
            let mut world = world.lock();
            if world.machine(&node).silence() >= NEARLY_SILENT && world.machine(&node).is_in_use() {
                world.power_off(&node);
            }
            if world.machine(&node).silence() >= NEARLY_SILENT && world.storage.was_restored {
                world.forget_idle_attachments();
            }
        }
        sleep(LOOK_EVERY).await;
    }
    // The other machines were turned on when the faults ended, so this one must not stay off.
    if world.lock().faults_have_ended {
        power_on(&world, &node);
    }
}
