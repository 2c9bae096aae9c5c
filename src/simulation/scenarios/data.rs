//! Transfers and Backups at their worst moments.

use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{DISK, play, seconds};
use crate::api::{JobType, Kind, TransferPhase};
use crate::simulation::faults::{Fault, Incident};
use crate::simulation::manifests::{CONTROLLER_JOB, job_spec, record, target};
use crate::simulation::site::Site;
use crate::simulation::storage::Traits;

impl Site {
    async fn begin_move(&self) {
        self.apply(record(Kind::Transfer, "away", json!({"volume": "v0", "to": {"parameters": {"tier": "fast"}}})))
            .await;
    }

    async fn until_move_is(&self, phase: TransferPhase) {
        let key = target(Kind::Transfer, "away").key();
        self.until(|view, _| view.transfers.get(&key).is_some_and(|transfer| transfer.status.phase >= phase)).await;
    }
}

#[test]
fn a_move_carries_over_what_a_job_writes_while_it_is_slow_to_stop() {
    play(Traits::PLAIN, async |site| {
        site.world.lock().weather.insert(Fault::TaskIgnoresStop, 1.0);
        site.begin_move().await;
        site.until_move_is(TransferPhase::Done).await;
        assert!(site.world.lock().counts.contains_key("SwitchedAfterMove"));
    });
}

#[test]
fn a_move_does_not_switch_under_a_writer_that_is_cut_off_as_it_should_stop() {
    play(Traits::PLAIN, async |site| {
        let node = site.writer();
        site.world.lock().weather.insert(Fault::TaskIgnoresStop, 1.0);
        site.begin_move().await;
        site.until_move_is(TransferPhase::Finishing).await;
        site.world.lock().machine(&node).cut_off_until = Instant::now() + seconds(90);
        sleep(seconds(80)).await;
        let key = target(Kind::Volume, "v0").key();
        assert_eq!(
            site.read(|view, _| view.volumes.get(&key)?.disk().map(|id| id.as_name().clone())).await,
            Some(DISK)
        );
    });
}

#[test]
fn a_call_that_has_waited_for_an_agents_disk_is_not_made_after_its_window() {
    play(Traits::PLAIN, async |site| {
        {
            let mut world = site.world.lock();
            let mut machines = world.machines.iter();
            let (node, _) = machines.find(|(_, it)| it.running().any(|task| task.job == CONTROLLER_JOB)).unwrap();
            let node = node.clone();
            world.afflict(&node, Incident::AgentDiskHangs);
        }
        // Its order has the agent write to its journal.
        site.apply(record(Kind::Job, "web", job_spec(JobType::System, 1, Vec::new()))).await;
        sleep(seconds(1)).await;
        site.apply(record(Kind::Snapshot, "s0", json!({"volume": "v0", "reclaim": "Delete"}))).await;
        // The agent is held up for 10 s, and the call's timeout is 5 s.
        sleep(seconds(20)).await;
        assert!(site.world.lock().storage.snapshots.is_empty());
    });
}
