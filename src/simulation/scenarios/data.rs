//! Transfers and Backups at their worst moments.

use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{DISK, database, play, seconds};
use crate::api::{
    AccessMode, BackupPhase, ConditionType, JobType, Kind, Name, Reason, Reclaim, TransferPhase, WorkerRole,
};
use crate::simulation::faults::{Fault, Incident};
use crate::simulation::manifests::{CONTROLLER_JOB, job_spec, record, repository, target, volume_spec};
use crate::simulation::plugin::Fate;
use crate::simulation::site::Site;
use crate::simulation::storage::Traits;
use crate::simulation::world::World;
use crate::view::{View, global};

impl Site {
    async fn begin_move(&self) {
        self.apply(record(Kind::Transfer, "away", json!({"volume": "v0", "to": {"parameters": {"tier": "fast"}}})))
            .await;
    }

    async fn schedule_backups(&self, to: &str) {
        let [secret, mut place] = repository();
        place.metadata_mut().name = to.into();
        self.apply(secret).await;
        self.apply(place).await;
        self.patch(
            Kind::Volume,
            "v0",
            json!({"backups": {"repository": to, "cron": "0 * * * * *", "keep": {"last": 1}}}),
        )
        .await;
    }

    async fn open_repository(&self) {
        for part in repository() {
            self.apply(part).await;
        }
        self.settle().await;
    }

    async fn back_up_live(&self, volume: &str) {
        self.apply(record(Kind::Backup, "b0", json!({"volume": volume, "repository": "offsite", "method": "Live"})))
            .await;
    }

    /// The name of the first backup, once this many have been stored.
    async fn until_stored(&self, count: usize) -> Name {
        self.until(|_, world| world.data.stored.len() >= count).await;
        self.world.lock().data.stored[0].1.backup.name.clone()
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
            world.machine(&node).ailments.add(Incident::AgentDiskHangs);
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

#[test]
fn a_new_disk_that_does_not_come_off_its_node_does_not_keep_the_job_down() {
    play(Traits::PLAIN, async |site| {
        site.begin_move().await;
        site.until_move_is(TransferPhase::Finishing).await;
        site.until(|_, world| world.users_of(&DISK).iter().all(|user| user.work.is_some())).await;
        site.world.lock().storage.stuck = Some("disk2".into());
        site.until(|_, world| world.users_of(&DISK).iter().any(|user| user.work.is_none())).await;
        site.world.lock().storage.stuck = None;
    });
}

#[test]
fn a_schedule_prunes_nothing_in_a_repository_that_it_no_longer_names() {
    play(Traits::PLAIN, async |site| {
        site.schedule_backups("offsite").await;
        let first = site.until_stored(1).await;
        site.schedule_backups("nearby").await;
        site.until_stored(4).await;
        assert!(site.world.lock().data.repository.values().any(|label| label.backup.name == first));
    });
}

#[test]
fn a_backup_that_a_volume_has_yet_to_be_restored_from_is_not_pruned() {
    play(Traits::PLAIN, async |site| {
        site.schedule_backups("offsite").await;
        let first = site.until_stored(1).await;
        let mut spec = volume_spec(&site.traits, AccessMode::SingleNodeWriter, Reclaim::Delete);
        (spec["source"], spec["createOn"]) = (json!({"backup": first}), "FirstUse".into());
        site.apply(record(Kind::Volume, "v1", spec)).await;
        site.until_stored(3).await;
        assert!(site.world.lock().data.repository.values().any(|label| label.backup.name == first));
        site.delete(Kind::Volume, "v1").await;
        site.until(|_, world| world.data.repository.values().all(|label| label.backup.name != first)).await;
    });
}

#[test]
fn no_backup_is_restored_into_a_folder_that_may_hold_other_data() {
    play(Traits::PLAIN, async |site| {
        site.schedule_backups("offsite").await;
        let mut spec = volume_spec(&site.traits, AccessMode::SingleNodeWriter, Reclaim::Retain);
        spec["source"] = json!({"backup": site.until_stored(1).await});
        spec["parameters"]["subDir"] = "${pvc.metadata.name}".into();
        site.apply(record(Kind::Volume, "v1", spec)).await;
        site.until(|view, _| view.volumes.iter().any(|it| it.status.conditions.reason() == Some(Reason::Refused)))
            .await;
        site.delete(Kind::Volume, "v1").await;
    });
}

#[test]
fn a_live_backup_of_an_idle_volume_makes_way_for_a_job() {
    play(Traits::PLAIN, async |site| {
        site.delete(Kind::Job, "db").await;
        site.open_repository().await;
        site.world.lock().data.is_repository_slow = true;
        site.back_up_live("v0").await;
        site.until(|_, world| !world.users_of(&DISK).is_empty()).await;
        site.apply(database("v0")).await;
        site.until(|_, world| world.users_of(&DISK).iter().any(|user| user.work.is_none())).await;
        site.world.lock().data.is_repository_slow = false;
        site.until_stored(1).await;
    });
}

fn has_failed_backup(view: &View, _: &mut World) -> bool {
    view.backups.iter().any(|backup| backup.status.phase == BackupPhase::Failed)
}

#[test]
fn a_drain_moves_a_worker_that_has_yet_to_mount_its_volume() {
    play(Traits::PLAIN, async |site| {
        site.delete(Kind::Job, "db").await;
        site.open_repository().await;
        site.script("ControllerPublishVolume", Fate::Lands(seconds(3)));
        site.back_up_live("v0").await;
        site.until(|view, _| view.count(Kind::Attachment) == 1).await;
        let node = site.read(|view, _| view.attachments.iter().next().unwrap().spec.node.clone()).await;
        site.patch(Kind::Node, &node, json!({"drain": true})).await;
        site.until(|view, _| view.allocations_on_node(&global(&node)).iter().all(|it| it.status.phase.is_finished()))
            .await;
        site.until_stored(1).await;
    });
}

#[test]
fn a_backup_fails_if_its_volume_goes_before_its_worker_is_granted_it() {
    play(Traits::PLAIN, async |site| {
        site.open_repository().await;
        site.world.lock().weather.insert(Fault::TaskIgnoresStop, 1.0);
        site.delete(Kind::Job, "db").await;
        site.until(|view, _| view.allocations.iter().any(|it| it.is_deleting())).await;
        site.back_up_live("v0").await;
        site.until(|view, _| view.allocations.iter().any(|it| it.has_role(WorkerRole::Upload))).await;
        site.delete(Kind::Volume, "v0").await;
        site.until(has_failed_backup).await;
    });
}

#[test]
fn the_temporary_volume_of_a_move_is_not_backed_up() {
    play(Traits::PLAIN, async |site| {
        site.open_repository().await;
        site.world.lock().weather.insert(Fault::TaskIgnoresStop, 1.0);
        site.begin_move().await;
        let temporary = |view: &View| Some(view.volumes.iter().find(|it| it.scratch_owner().is_some())?.name().clone());
        site.until(|view, _| temporary(view).is_some()).await;
        site.back_up_live(&site.read(|view, _| temporary(view)).await.unwrap()).await;
        site.until(has_failed_backup).await;
        let failure = site.read(|view, _| view.backups.iter().next().unwrap().status.failure.clone()).await;
        assert!(failure.unwrap().message.contains("is a temporary volume of transfer/away"));
    });
}

#[test]
fn a_drain_does_not_forget_an_upload_that_is_cut_off_and_may_hold_a_lock() {
    play(Traits::PLAIN, async |site| {
        let node = site.writer();
        site.open_repository().await;
        site.world.lock().data.is_repository_slow = true;
        site.back_up_live("v0").await;
        site.until(|_, world| world.users_of(&DISK).iter().any(|user| user.work.is_some())).await;
        site.world.lock().machine(&node).cut_off_until = Instant::now() + seconds(90);
        site.until(|view, _| view.node(&node).unwrap().is_lost()).await;
        site.patch(Kind::Node, &node, json!({"drain": true})).await;
        sleep(seconds(30)).await;
        let worker = |view: &View| view.allocations_on_node(&global(&node)).iter().find(|it| it.is_worker()).cloned();
        let worker = site.read(|view, _| worker(view)).await.unwrap();
        let wait = worker.status.conditions.unmet(ConditionType::Ready).unwrap();
        assert!(wait.message.ends_with("it may still have repository offsite locked"), "{}", wait.message);
        site.world.lock().data.is_repository_slow = false;
    });
}
