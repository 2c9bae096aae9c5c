//! Clients that write through the API all along, and hold it to what it acknowledged.

use std::collections::{BTreeMap, BTreeSet};

use berth::client::{Call, items};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::fleet::{CONTROLLERS, Fleet, path_of};
use crate::support::cluster::text;
use crate::support::site::found;

#[derive(Default)]
pub struct Ledger(Mutex<Acknowledged>);

#[derive(Default)]
struct Acknowledged {
    /// The values that a shared counter was raised to, each time from a version just read.
    counts: BTreeSet<u64>,
    /// By name, the UIDs of Secrets that nobody tried to delete.
    kept: BTreeMap<String, String>,
    deleted: BTreeSet<String>,
    writes: usize,
}

impl Ledger {
    pub fn open(fleet: &Fleet) -> Self {
        fleet.site.lock().apply("Secret", "counter", json!({"data": {}}));
        Self::default()
    }

    /// One round of one controller's client. A step that gets no answer ends it.
    pub fn write(&self, fleet: &Fleet, controller: usize, round: u64) -> Option<()> {
        let least = self.highest_count();
        let counter = fleet.ask(controller, Call::get(path_of("secrets/counter")))?;
        let count = count_of(&counter);
        assert!(count >= least, "{} read {count} after {least} was acknowledged", CONTROLLERS[controller]);
        let version = &counter["metadata"]["resourceVersion"];
        let raised = (count + 1).to_string();
        let patch = json!({"metadata": {"resourceVersion": version, "annotations": {"count": raised}}});
        fleet.ask(controller, Call::merge_patch(path_of("secrets/counter"), &patch))?;
        assert!(self.note(|so_far| so_far.counts.insert(count + 1)), "two clients raised the counter to {raised}");

        let name = format!("{}-{round}", CONTROLLERS[controller]);
        let secret = json!({"apiVersion": "berth.dev/v1", "kind": "Secret", "metadata": {"name": name}, "spec": {}});
        let uid = text(&fleet.ask(controller, Call::post(path_of("secrets")).body(&secret))?["metadata"]["uid"]);
        if round.is_multiple_of(2) {
            self.note(|so_far| so_far.kept.insert(name, uid));
        } else {
            fleet.ask(controller, Call::delete(path_of(&format!("secrets/{name}"))))?;
            self.note(|so_far| so_far.deleted.insert(name));
        }
        Some(())
    }

    fn note<T>(&self, write: impl FnOnce(&mut Acknowledged) -> T) -> T {
        let mut so_far = self.0.lock();
        so_far.writes += 1;
        write(&mut so_far)
    }

    fn highest_count(&self) -> u64 {
        self.0.lock().counts.last().copied().unwrap_or(0)
    }

    /// Asks every controller, and gives the number of writes that were checked.
    pub fn audit(&self, fleet: &Fleet) -> usize {
        let least = self.highest_count();
        let acknowledged = self.0.lock();
        assert!(!acknowledged.kept.is_empty() && !acknowledged.deleted.is_empty(), "too few writes were acknowledged");
        for (controller, asked) in CONTROLLERS.iter().enumerate() {
            let list = found(&format!("{asked} answers"), || fleet.ask(controller, Call::get(path_of("secrets"))));
            let stored: BTreeMap<_, _> =
                items(list).into_iter().map(|it| (text(&it["metadata"]["name"]), it)).collect();
            assert!(count_of(&stored["counter"]) >= least, "{asked} has lost a raise of the counter");
            for (name, uid) in &acknowledged.kept {
                assert!(stored.get(name).is_some_and(|it| it["metadata"]["uid"] == *uid), "{asked} has lost {name}");
            }
            for name in &acknowledged.deleted {
                // A Secret goes only once the leader has seen that nothing needs it.
                let lives = stored.get(name).is_some_and(|it| it["metadata"]["deletionTimestamp"].is_null());
                assert!(!lives, "{asked} has lost the deletion of {name}");
            }
        }
        acknowledged.writes
    }
}

fn count_of(counter: &Value) -> u64 {
    counter["metadata"]["annotations"]["count"].as_str().map_or(0, |count| count.parse().unwrap())
}
