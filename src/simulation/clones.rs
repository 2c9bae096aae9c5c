//! A copy of an agent's data folder, started on another machine.

use std::time::Duration;

use tokio::time::sleep;

use super::live_fence::stored_node;
use super::site::Site;
use super::world::World;
use crate::api::{Name, short_digest};

fn clone_of(node: &str) -> Name {
    format!("{node}+").into()
}

impl Site {
    /// Starts a cloned agent, and returns the name of its machine, which is thrown away after `lifetime`.
    pub async fn clone_machine(&self, node: &str, lifetime: Duration) -> Option<Name> {
        let stored = stored_node(&self.world, node).await?;
        let name = clone_of(node);
        let mut world = self.world.lock();
        let is_original = stored.status.identity == short_digest(&world.machine(node).key(), 32);
        let has_clone = world.machines.get(&name).is_some_and(|clone| clone.power.is_some());
        if !is_original || stored.spec.fenced || stored.is_deleting() || has_clone {
            return None;
        }
        let mut clone = world.machines[node].with_copied_data_folder();
        clone.boots = world.machines.get(&name).map_or(0, |earlier| earlier.boots);
        world.machines.insert(name.clone(), clone);
        drop(world);
        self.power_on(&name);

        let power = self.world.lock().machine(&name).power.clone()?;
        let world = self.world.clone();
        let node = Name::new(node);
        tokio::spawn(power.run_until_cancelled_owned(async move {
            sleep(lifetime).await;
            world.lock().throw_away_clone(&node);
        }));
        Some(name)
    }
}

impl World {
    /// Call this before anything that frees the node's name, or the cloned agent would rightly take over the node.
    pub fn throw_away_clone(&mut self, node: &str) {
        let clone = clone_of(node);
        if self.machines.contains_key(&clone) {
            self.power_off(&clone);
            self.machine(&clone).tasks.clear();
        }
    }
}
