//! Faults that do not pass by themselves. Status says so, and the work goes on wherever it can.

use serde_json::json;
use tokio::time::sleep;

use super::{DISK, database, play, seconds};
use crate::api::{AccessMode, JobType, Kind, Reason, Reclaim};
use crate::simulation::faults::Incident;
use crate::simulation::manifests::{TYPO, job_spec, record, target, volume_spec};
use crate::simulation::mounts::MountState;
use crate::simulation::site::Site;
use crate::simulation::storage::{Reach, Traits};
use crate::simulation::world::NODES;

const LOCAL: Traits = Traits { reach: Reach::Node, is_monolith: true, ..Traits::PLAIN };

impl Site {
    async fn until_reason(&self, kind: Kind, name: &str, reason: Reason) {
        let target = target(kind, name);
        self.until(|view, _| view.object(&target).is_some_and(|it| it.conditions().reason() == Some(reason))).await;
    }

    async fn until_running(&self, job: &str, count: usize) {
        self.until(|_, world| {
            let running = world.machines.values().flat_map(|machine| machine.running());
            running.filter(|task| task.job == job).count() == count
        })
        .await;
    }

    async fn apply_web(&self, count: u32) {
        self.apply(record(Kind::Job, "web", job_spec(JobType::Service, count, Vec::new()))).await;
    }

    fn afflict_all_but(&self, spared: &str, ailment: Incident) {
        for node in NODES.into_iter().filter(|node| *node != spared) {
            self.world.lock().machine(node).ailments.add(ailment);
        }
    }
}

#[test]
fn after_a_restore_a_dead_nodes_jobs_are_not_ready_and_those_without_volumes_move() {
    play(Traits::PLAIN, async |site| {
        site.apply_web(3).await;
        site.settle().await;
        assert!(site.back_up().await);
        let node = site.writer();
        site.world.lock().power_off(&node);
        site.restore().await;
        site.until_running("web", 3).await;
        site.until_reason(Kind::Job, "db", Reason::Recovering).await;
        site.until_reason(Kind::Job, "web", Reason::AsWanted).await;
        site.check_truth().await;
        assert!(site.read(|view, _| view.is_recovering()).await);
    });
}

#[test]
fn after_a_restore_a_copy_that_the_backup_does_not_know_gives_way() {
    play(Traits::PLAIN, async |site| {
        site.apply_web(3).await;
        site.settle().await;
        assert!(site.back_up().await);
        let mut update = job_spec(JobType::Service, 3, Vec::new());
        update["tasks"][0]["env"]["VERSION"] = "1".into();
        site.apply(record(Kind::Job, "web", update)).await;
        sleep(seconds(60)).await;
        let spare = NODES.into_iter().find(|node| *node != site.writer()).unwrap();
        site.world.lock().power_off(spare);
        site.restore().await;
        sleep(seconds(60)).await;
        let world = site.world.lock();
        let copies = world.machines.values().flat_map(|machine| machine.running()).filter(|task| task.job == "web");
        assert_eq!(copies.map(|task| task.version.as_str()).collect::<Vec<_>>(), ["0"; 3]);
    });
}

#[test]
fn a_node_whose_disk_hangs_or_is_full_is_not_ready_and_its_copies_start_elsewhere() {
    for ailment in [Incident::AgentDiskHangs, Incident::AgentDiskFills] {
        play(Traits::PLAIN, async |site| {
            let node = site.writer();
            site.world.lock().machine(&node).ailments.add(ailment);
            site.apply_web(3).await;
            site.until_reason(Kind::Node, &node, Reason::AgentFailing).await;
            site.until_running("web", 3).await;
            assert_eq!(site.writer(), node, "what ran there is left alone");
        });
    }
}

#[test]
fn nothing_reads_ready_on_a_node_that_reboots_with_a_full_disk_and_so_cannot_link() {
    play(Traits::PLAIN, async |site| {
        let node = site.writer();
        site.world.lock().machine(&node).ailments.add(Incident::AgentDiskFills);
        site.world.lock().power_off(&node);
        site.power_on(&node);
        site.check_truth().await;
    });
}

#[test]
fn an_idle_node_finds_out_by_itself_that_its_disk_is_full() {
    play(Traits::PLAIN, async |site| {
        site.world.lock().machine("n2").ailments.add(Incident::AgentDiskFills);
        site.until_reason(Kind::Node, "n2", Reason::AgentFailing).await;
    });
}

#[test]
fn a_dead_mount_is_mounted_afresh_and_a_read_only_one_when_its_job_is_restarted() {
    play(Traits::PLAIN, async |site| {
        let is_sound = |_: &crate::view::View, world: &mut crate::simulation::world::World| {
            let mut mounts = world.machines.values().flat_map(|machine| machine.mounts.values());
            mounts.all(|mount| mount.state == MountState::Sound) && world.users_of(&DISK).len() == 1
        };
        let node = site.writer();
        site.world.lock().spoil_mount(&node, MountState::Dead).unwrap();
        site.until(is_sound).await;

        site.settle().await;
        site.world.lock().spoil_mount(&node, MountState::ReadOnly).unwrap();
        site.until_reason(Kind::Volume, "v0", Reason::MountReadOnly).await;
        site.until_reason(Kind::Job, "db", Reason::AllocationNotReady).await;
        site.patch(Kind::Job, "db", json!({"restartedAt": "2027-01-01T00:00:00Z"})).await;
        site.until(is_sound).await;
    });
}

#[test]
fn a_hung_mount_is_shown_until_it_answers() {
    play(Traits::PLAIN, async |site| {
        let node = site.writer();
        site.world.lock().spoil_mount(&node, MountState::Hung).unwrap();
        site.until_reason(Kind::Volume, "v0", Reason::MountHung).await;
        site.world.lock().heal();
        site.until_reason(Kind::Volume, "v0", Reason::AsWanted).await;
    });
}

#[test]
fn a_copy_leaves_the_nodes_that_cannot_mount_its_volume() {
    for r#type in [JobType::Service, JobType::Batch] {
        play(Traits::PLAIN, async |site| {
            site.delete(Kind::Job, "db").await;
            site.until(|view, _| view.count(Kind::Attachment) == 0).await;
            site.afflict_all_but("n2", Incident::MountsFail);
            let mounts = vec![crate::simulation::manifests::mount("v0", false)];
            site.apply(record(Kind::Job, "etl", job_spec(r#type, 1, mounts))).await;
            site.until_running("etl", 1).await;
            assert_eq!(site.writer(), "n2");
        });
    }
}

#[test]
fn a_disk_is_made_on_the_one_node_that_has_room() {
    // The driver reports its free space only if it stages.
    for (stages, create_on) in [(false, "Apply"), (false, "FirstUse"), (true, "Apply"), (true, "FirstUse")] {
        for spared in NODES {
            play(Traits { stages, ..LOCAL }, async |site| {
                site.delete(Kind::Job, "db").await;
                site.afflict_all_but(spared, Incident::PoolFills);
                sleep(seconds(40)).await;
                let mut spec = volume_spec(&site.traits, AccessMode::SingleNodeWriter, Reclaim::Delete);
                spec["createOn"] = create_on.into();
                site.apply(record(Kind::Volume, "v1", spec)).await;
                site.apply(database("v1")).await;
                site.until_running("db", 1).await;
                let world = site.world.lock();
                assert_eq!(world.users_of(&"disk2".into())[0].node, spared);
                assert!(!stages || !world.counts.contains_key("PlaceRefused"), "a pool known to be full was asked");
            });
        }
    }
}

#[test]
fn an_idle_disk_is_not_ready_while_its_node_is_lost() {
    play(LOCAL, async |site| {
        let node = site.writer();
        site.delete(Kind::Job, "db").await;
        site.until(|view, _| view.count(Kind::Attachment) == 0).await;
        site.world.lock().power_off(&node);
        site.until_reason(Kind::Volume, "v0", Reason::Unreachable).await;
        site.power_on(&node);
        site.until_reason(Kind::Volume, "v0", Reason::AsWanted).await;
    });
}

#[test]
fn a_mistake_that_is_answered_with_internal_can_be_corrected_or_deleted() {
    play(Traits::PLAIN, async |site| {
        let mut spec = volume_spec(&site.traits, AccessMode::SingleNodeWriter, Reclaim::Delete);
        spec["parameters"][TYPO] = "true".into();
        for name in ["v1", "v2"] {
            site.apply(record(Kind::Volume, name, spec.clone())).await;
        }
        site.until_reason(Kind::Volume, "v1", Reason::CallFailed).await;
        site.patch(Kind::Volume, "v1", json!({"parameters": {TYPO: null}})).await;
        site.until_reason(Kind::Volume, "v1", Reason::AsWanted).await;
        let uid = site.read(|view, _| view.object(&target(Kind::Volume, "v2")).unwrap().metadata().uid).await;
        site.delete(Kind::Volume, "v2").await;
        site.until(|_, world| world.storage.warnings.iter().any(|warning| warning.contains(&uid.to_string()))).await;
        site.until(|view, _| view.count(Kind::Volume) == 2).await;
    });
}
