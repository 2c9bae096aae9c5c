//! A user deletes a Volume or a Snapshot, changes their mind while the call is in flight, and adopts what is left.

use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep};

use super::manifests::{self, record, volume_spec};
use super::plugin::Fate;
use super::site::{Request, Site};
use super::world::World;
use crate::api::{Kind, Name, Object, Reclaim, Ref};
use crate::view::View;

/// When the delete lands: after the call's timeout, but within its landing window.
const LATE: Duration = Duration::from_millis(7400);
const LONGEST_WAIT_FOR_CALL: Duration = Duration::from_secs(10);

impl Site {
    /// Deletes `owner`, and then retains and adopts `id` under the name `adopter`. Returns whether the delete call was
    /// sent, and so is due to land late.
    pub async fn take_back_deletion(&self, owner: &Ref, id: &Name, adopter: &str) -> bool {
        let method = if owner.kind == Kind::Volume { "DeleteVolume" } else { "DeleteSnapshot" };
        let set_reclaim = |reclaim: Reclaim| Request::Patch(owner.clone(), json!({"reclaim": reclaim}));
        if !self.send(&set_reclaim(Reclaim::Delete)).await {
            return false;
        }
        self.world.lock().script.push((method, Fate::Lands(LATE)));
        self.send(&Request::Delete(owner.clone())).await;

        let is_unsent = || self.world.lock().script.iter().any(|(scripted, _)| *scripted == method);
        let deadline = Instant::now() + LONGEST_WAIT_FOR_CALL;
        while is_unsent() && Instant::now() < deadline {
            sleep(Duration::from_millis(100)).await;
        }
        let was_sent = !is_unsent();
        let hesitation = self.world.lock().millis(0..=5000);
        sleep(hesitation).await;

        self.send(&set_reclaim(Reclaim::Retain)).await;
        let adoption = self.world.lock().adoption(id, adopter, Reclaim::Retain);
        if let Some(adoption) = adoption {
            self.send(&Request::Apply(adoption)).await;
        }
        was_sent
    }
}

impl World {
    /// A Volume that nothing uses, or a Snapshot, with its id in the storage.
    pub fn deletable(&mut self, view: &View) -> Option<(Ref, Name)> {
        let unused = view.volumes.iter().filter(|volume| view.allocations_using_volume(&volume.key()).is_empty());
        let volumes = unused.filter_map(|it| Some((it.reference(), it.status.external_id.as_ref()?.as_name().clone())));
        let snapshots = view
            .snapshots
            .iter()
            .filter_map(|it| Some((it.reference(), it.status.external_id.as_ref()?.as_name().clone())));
        self.pick(volumes.chain(snapshots))
    }

    /// The Volume or Snapshot that adopts `id`, if the storage still has that.
    pub fn adoption(&self, id: &Name, name: &str, reclaim: Reclaim) -> Option<Object> {
        let traits = &self.storage.traits;
        if self.storage.snapshots.contains_key(id) {
            let secret = traits.needs_secret.then_some(manifests::SECRET);
            let spec = json!({"plugin": manifests::PLUGIN, "externalId": id, "reclaim": reclaim, "secret": secret});
            return Some(record(Kind::Snapshot, name, spec));
        }
        let disk = self.storage.disks.get(id).filter(|disk| !disk.is_ephemeral)?;
        let mut spec = volume_spec(traits, disk.mode, reclaim);
        spec["externalId"] = json!(id);
        if !disk.place.is_empty() {
            spec["topology"] = json!([disk.place]);
        }
        Some(record(Kind::Volume, name, spec))
    }
}
