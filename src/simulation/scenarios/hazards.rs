//! Mistakes of operators and their machines, each of which once gave a volume two writers or lost a disk.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{DISK, database, play, seconds};
use crate::api::{JobType, Kind, Name, Reason, Reclaim};
use crate::simulation::faults::Fault;
use crate::simulation::manifests::{self, SNAPSHOTS_KEPT, record, target};
use crate::simulation::plugin::Fate;
use crate::simulation::site::{CONTROLLERS, Request, Site};
use crate::simulation::storage::Traits;
use crate::simulation::world::NODES;

/// Without an attach step, nothing but Berth keeps a second machine from mounting the disk.
pub(super) const UNATTACHED: Traits = Traits { attaches: false, ..Traits::PLAIN };

impl Site {
    fn set_controllers_clocks(&self, hours_ahead: i64) {
        for controller in CONTROLLERS {
            self.world.lock().set_clock(controller, hours_ahead);
        }
    }

    pub(super) fn restart_agent(&self, node: &str) {
        self.world.lock().machine(node).agent.ended.cancel();
    }

    /// Deletes the job, so that no allocation uses `v0`.
    async fn stop_database(&self) {
        self.delete(Kind::Job, "db").await;
        self.settle().await;
    }

    async fn until_script_is_played(&self) {
        self.until(|_, world| world.script.is_empty()).await;
    }

    /// A token that is cancelled when the task that writes to the disk ends.
    pub(super) fn writers_life(&self) -> CancellationToken {
        let node = self.writer();
        let mut world = self.world.lock();
        world.machine(&node).running().find(|task| task.job == "db").unwrap().ended.clone()
    }
}

#[test]
fn the_fence_of_a_live_node_moves_nothing_until_its_tasks_have_stopped() {
    for traits in [Traits::PLAIN, UNATTACHED] {
        play(traits, async |site| {
            let node = site.writer();
            site.world.lock().weather.insert(Fault::TaskIgnoresStop, 1.0);
            assert!(site.fence_live(&node).await);
            site.until(|_, world| world.users_of(&DISK).iter().any(|task| task.node != node)).await;
            assert!(site.world.lock().machine(&node).power.is_some());
        });
    }
}

#[test]
fn a_cloned_agent_runs_nothing_and_disturbs_nothing() {
    play(UNATTACHED, async |site| {
        let writer = site.writers_life();
        site.clone_machine(&site.writer(), seconds(60)).await.unwrap();
        sleep(seconds(70)).await;
        assert!(!writer.is_cancelled());
    });
}

#[test]
fn a_cloned_agent_does_not_take_over_when_the_leader_changes() {
    play(UNATTACHED, async |site| {
        site.clone_machine(&site.writer(), seconds(120)).await.unwrap();
        for _ in 0..4 {
            sleep(seconds(25)).await;
            let world = site.world.lock();
            if let Some(leader) = world.leader() {
                world.controllers[&leader].life.ended.cancel();
            }
        }
    });
}

#[test]
fn an_exact_image_of_a_machine_stays_refused_when_the_original_restarts_under_a_new_leader() {
    play(UNATTACHED, async |site| {
        let node = site.writer();
        let writer = site.writers_life();
        let clone = site.clone_machine(&node, seconds(200)).await.unwrap();
        let place = site.world.lock().machine(&node).place.clone();
        site.world.lock().machine(&clone).place = place;
        site.until(|view, _| !view.node(&node).unwrap().status.refused_copies.is_empty()).await;
        for _ in 0..4 {
            site.restart_agent(&node);
            {
                let world = site.world.lock();
                if let Some(leader) = world.leader() {
                    world.controllers[&leader].life.ended.cancel();
                }
            }
            sleep(seconds(40)).await;
        }
        assert!(!writer.is_cancelled());
        assert!(!site.world.lock().machine(&clone).is_in_use());
    });
}

#[test]
fn a_task_whose_record_is_damaged_is_not_started_again() {
    play(Traits::PLAIN, async |site| {
        let node = site.writer();
        let writer = site.writers_life();
        for task in site.world.lock().machine(&node).tasks.values_mut() {
            task.damage_record(seconds(120));
        }
        site.restart_agent(&node);
        site.until(|view, _| {
            view.allocations.iter().any(|it| it.status.conditions.reason() == Some(Reason::TaskRecordUnreadable))
        })
        .await;
        sleep(seconds(130)).await;
        assert!(!writer.is_cancelled());
    });
}

#[test]
fn a_late_delete_does_not_destroy_an_adopted_disk() {
    play(Traits::PLAIN, async |site| {
        site.stop_database().await;
        assert!(site.take_back_deletion(&target(Kind::Volume, "v0"), &DISK, "v1").await);
        sleep(seconds(20)).await;
    });
}

#[test]
fn a_late_delete_does_not_destroy_an_adopted_snapshot() {
    play(Traits::PLAIN, async |site| {
        site.apply(record(Kind::Snapshot, "s0", json!({"volume": "v0", "reclaim": Reclaim::Delete}))).await;
        site.until(|view, _| view.snapshots.iter().any(|it| it.status.ready_to_use)).await;
        let id = site.world.lock().storage.snapshots.keys().next().unwrap().clone();
        assert!(site.take_back_deletion(&target(Kind::Snapshot, "s0"), &id, "s1").await);
        sleep(seconds(20)).await;
    });
}

#[test]
fn a_write_to_an_attachments_status_skips_no_undo() {
    play(Traits::PLAIN, async |site| {
        let attachment = site.read(|view, _| view.attachments.iter().next().unwrap().reference()).await;
        site.script("NodeUnstageVolume", Fate::Hangs);
        site.delete(Kind::Job, "db").await;
        site.until_script_is_played().await;
        site.send(&Request::PatchStatus(attachment, Value::Null)).await;
        site.settle().await;
    });
}

#[test]
fn another_driver_under_the_plugins_name_deletes_no_volume() {
    play(Traits::PLAIN, async |site| {
        site.stop_database().await;
        site.patch(Kind::Volume, "v0", json!({"reclaim": Reclaim::Delete})).await;
        for job in manifests::jobs_of_other_driver(&site.traits) {
            site.apply(job).await;
        }
        sleep(seconds(60)).await;
        site.delete(Kind::Volume, "v0").await;
        sleep(seconds(60)).await;
    });
}

#[test]
fn a_schedule_keeps_its_newest_snapshots_whichever_way_the_clock_is_set() {
    play(Traits::PLAIN, async |site| {
        site.patch(Kind::Volume, "v0", json!({"snapshots": manifests::snapshot_schedule()})).await;
        let mut earlier: Vec<Name> = Vec::new();
        for hours_ahead in [2, 0, -2, 5] {
            site.set_controllers_clocks(hours_ahead);
            site.until(|_, world| {
                let snapshots = &world.storage.snapshots;
                snapshots.len() == SNAPSHOTS_KEPT && snapshots.keys().all(|id| !earlier.contains(id))
            })
            .await;
            earlier = site.world.lock().storage.snapshots.keys().cloned().collect();
        }
    });
}

#[test]
fn a_controllers_clock_that_is_set_back_does_not_stall_a_retry() {
    play(Traits::PLAIN, async |site| {
        site.stop_database().await;
        for _ in 0..5 {
            site.script("ControllerPublishVolume", Fate::Fails);
        }
        site.apply(database("v0")).await;
        site.until_script_is_played().await;
        sleep(Duration::from_millis(300)).await;
        site.set_controllers_clocks(-2);
        site.settle().await;
    });
}

#[test]
fn a_controllers_clock_that_is_set_forward_does_not_cut_the_wait_for_a_late_attach_short() {
    play(Traits::PLAIN, async |site| {
        site.stop_database().await;
        site.script("ControllerPublishVolume", Fate::Lands(Duration::from_millis(12_500)));
        site.apply(database("v0")).await;
        site.until_script_is_played().await;
        site.set_controllers_clocks(2);
        site.stop_database().await;
        sleep(seconds(20)).await;
        site.settle().await;
    });
}

#[test]
fn an_agents_clock_that_is_set_back_does_not_stall_a_retry() {
    play(Traits::PLAIN, async |site| {
        site.stop_database().await;
        for _ in 0..5 {
            site.script("NodeStageVolume", Fate::Fails);
        }
        site.apply(database("v0")).await;
        site.until_script_is_played().await;
        sleep(Duration::from_millis(300)).await;
        for node in NODES {
            site.world.lock().set_clock(node, -2);
        }
        site.settle().await;
    });
}

#[test]
fn an_agents_clock_that_is_set_forward_does_not_cut_the_wait_for_a_late_mount_short() {
    play(Traits::PLAIN, async |site| {
        site.stop_database().await;
        site.script("NodePublishVolume", Fate::Lands(Duration::from_millis(7400)));
        site.apply(database("v0")).await;
        site.until_script_is_played().await;
        site.delete(Kind::Job, "db").await;
        sleep(Duration::from_millis(5200)).await;
        for node in NODES {
            site.world.lock().set_clock(node, 2);
        }
        // An agent reads its clock when it gets a message, so this job makes the leader send one to every agent.
        site.apply(record(Kind::Job, "web", manifests::job_spec(JobType::System, 1, Vec::new()))).await;
        sleep(seconds(20)).await;
        site.settle().await;
    });
}

#[test]
fn orders_that_an_agent_cannot_read_stop_nothing() {
    play(Traits::PLAIN, async |site| {
        let node = site.writer();
        let writer = site.writers_life();
        site.outdate_agent(&node, seconds(120));
        site.restart_agent(&node);
        sleep(seconds(200)).await;
        assert!(site.world.lock().counts.contains_key("OrderFromLaterRelease"));
        assert!(!writer.is_cancelled());
    });
}
