//! Named scenarios, each of which once failed a check. What a seed does changes with the code, while these stay the
//! same.

mod data;
mod failover;
mod hazards;
mod lasting_faults;

use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::faults::Fault;
use super::manifests::{self, job_spec, mount, record, target, volume_spec};
use super::plugin::Fate;
use super::site::{Request, Site, simulate};
use super::storage::{Reach, Traits};
use super::world::{Check, NODES, World};
use crate::api::{AccessMode, JobType, Kind, Name, Object, Reason, Reclaim};
use crate::cache::Cluster;
use crate::server::admission;
use crate::server::audit::{Trail, Witness};
use crate::view::View;

/// The id of the first disk that the storage makes.
const DISK: Name = Name::new_static("disk1");

/// Plays `story` under a few timings, on a site where the job `db` writes to the volume `v0`.
fn play(traits: Traits, story: impl AsyncFn(&mut Site)) {
    for timing in 0..3 {
        let report = simulate(fastrand::Rng::with_seed(timing), traits, true, async |site| {
            let volume =
                record(Kind::Volume, "v0", volume_spec(&traits, AccessMode::SingleNodeWriter, Reclaim::Retain));
            for object in manifests::plugin(&traits).into_iter().chain([volume, database("v0")]) {
                site.apply(object).await;
            }
            site.settle().await;
            story(site).await;
            site.finish().await;
        });
        if let Some(violation) = report.violation {
            panic!("{}\n{violation}", report.trace.join("\n"));
        }
    }
}

fn database(volume: &str) -> Object {
    record(Kind::Job, "db", job_spec(JobType::Service, 1, vec![mount(volume, false)]))
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

impl Site {
    async fn apply(&self, object: Object) {
        assert!(self.send(&Request::Apply(object)).await);
    }

    async fn patch(&self, kind: Kind, name: &str, spec: serde_json::Value) {
        assert!(self.send(&Request::Patch(target(kind, name), spec)).await);
    }

    async fn delete(&self, kind: Kind, name: &str) {
        assert!(self.send(&Request::Delete(target(kind, name))).await);
    }

    async fn settle(&self) {
        self.pursue(Check::Converges, |_, _| None, World::has_converged).await;
    }

    async fn until(&self, holds: impl Fn(&View, &mut World) -> bool) {
        let deadline = Instant::now() + seconds(300);
        while !self.read(&holds).await {
            assert!(Instant::now() < deadline, "{}", self.world.lock().trace.take().unwrap().join("\n"));
            sleep(Duration::from_millis(20)).await;
        }
    }

    /// Deletes the job and its volume, and starts it again on a volume that adopts the disk.
    async fn readopt_as(&self, volume: &str) {
        self.delete(Kind::Job, "db").await;
        self.delete(Kind::Volume, "v0").await;
        self.until(|view, _| view.count(Kind::Volume) == 0).await;
        let mut spec = volume_spec(&self.traits, AccessMode::SingleNodeWriter, Reclaim::Retain);
        spec["externalId"] = DISK.as_str().into();
        self.apply(record(Kind::Volume, volume, spec)).await;
        self.apply(database(volume)).await;
    }

    /// The node on which `db` runs.
    fn writer(&self) -> Name {
        self.world.lock().users_of(&DISK)[0].node.clone()
    }

    fn script(&self, method: &'static str, fate: Fate) {
        self.world.lock().script.push((method, fate));
    }

    fn leading_cluster(&self) -> Arc<Cluster> {
        let world = self.world.lock();
        world.controllers[&world.leader().unwrap()].cluster.clone().unwrap()
    }

    fn lag_leader(&self, lag: Duration) {
        let mut world = self.world.lock();
        let leader = world.leader().unwrap();
        world.controllers.get_mut(&leader).unwrap().lags_until = Instant::now() + lag;
    }
}

#[test]
fn one_transaction_places_a_copy_and_stores_its_grant_and_the_intent_to_attach() {
    play(Traits::PLAIN, async |site| {
        site.delete(Kind::Job, "db").await;
        site.settle().await;
        site.script("ControllerPublishVolume", Fate::Lands(seconds(1)));
        site.apply(database("v0")).await;
        site.until(|view, _| view.count(Kind::Attachment) == 1).await;
        let is_one_write = |view: &View, _: &mut World| {
            let attachment = view.attachments.iter().next().unwrap();
            let copy = &view.allocations_using_volume(&attachment.volume_key())[0];
            attachment.is_claimed_by(copy.id())
                && attachment.status.call.window.is_some()
                && attachment.metadata.resource_version == copy.metadata.resource_version
        };
        assert!(site.read(&is_one_write).await);
    });
}

#[test]
fn a_new_job_is_stored_with_its_first_step() {
    play(Traits::PLAIN, async |site| {
        site.delete(Kind::Job, "db").await;
        site.settle().await;
        site.script("ControllerPublishVolume", Fate::Lands(seconds(1)));
        let leader = site.leading_cluster();
        let witness = Witness { trail: Trail::new(leader.clone()), token: "ann".into() };
        let options = admission::Options { witness: Some(&witness), ..Default::default() };
        let answer = admission::create(&leader, database("v0"), options).await.unwrap().object;
        let trail = leader.store().list("audit/").try_collect::<Vec<_>>().await.unwrap();
        let noted_in: Vec<_> = trail.iter().flat_map(|page| &page.entries).map(|entry| entry.revision).collect();
        assert_eq!(noted_in, [answer.metadata().resource_version]);
        let view = leader.view();
        let attachment = view.attachments.iter().next().unwrap();
        assert_eq!(attachment.metadata.resource_version, answer.metadata().resource_version);
        assert_eq!(answer.conditions().reason(), Some(Reason::AllocationNotReady));
    });
}

#[test]
fn a_new_job_whose_first_write_fails_gets_one_copy() {
    for fault in [Fault::WriteLost, Fault::WriteLandsLate, Fault::WriteReplyLost] {
        play(Traits::PLAIN, async |site| {
            site.delete(Kind::Job, "db").await;
            site.settle().await;
            site.world.lock().weather.insert(fault, 1.0);
            let answer = admission::create(&site.leading_cluster(), database("v0"), Default::default()).await;
            assert!(fault != Fault::WriteLost || answer.is_err());
            site.world.lock().weather.remove(&fault);
            sleep(seconds(30)).await;
            site.apply(database("v0")).await;
            site.settle().await;
            assert!(
                site.read(
                    &|view: &View, _: &mut World| view.allocations_of_job(&target(Kind::Job, "db").key()).len() == 1
                )
                .await
            );
            assert_eq!(site.world.lock().users_of(&DISK).len(), 1);
        });
    }
}

#[test]
fn an_ephemeral_volume_whose_job_goes_during_a_quick_call_is_deleted_at_once() {
    for method in ["CreateVolume", "ControllerPublishVolume"] {
        play(Traits::PLAIN, async |site| {
            let mut disk = volume_spec(&site.traits, AccessMode::SingleNodeWriter, Reclaim::Delete);
            disk["parameters"]["ephemeral"] = "true".into();
            let mut spec = job_spec(JobType::Service, 1, vec![json!({"template": "tmp", "path": "tmp"})]);
            spec["volumeTemplates"] = json!([{"name": "tmp", "ephemeral": true, "spec": disk}]);
            for millis in (0..150).step_by(10) {
                site.script(method, Fate::Lands(Duration::from_millis(60)));
                site.apply(record(Kind::Job, "brief", spec.clone())).await;
                sleep(Duration::from_millis(millis)).await;
                site.delete(Kind::Job, "brief").await;
                let deleted = Instant::now();
                site.until(|view, _| view.count(Kind::Volume) == 1).await;
                assert!(deleted.elapsed() < seconds(5), "deleted after {millis} ms of {method}");
                site.world.lock().script.clear();
            }
        });
    }
}

#[test]
fn a_placement_whose_write_fails_leaves_its_volume_free_to_be_granted_later() {
    for fault in [Fault::WriteLost, Fault::WriteLandsLate, Fault::WriteReplyLost] {
        play(Traits::PLAIN, async |site| {
            site.patch(Kind::Job, "db", json!({"count": 0})).await;
            site.settle().await;
            // The leader sees the edit only once its own writes fail.
            site.lag_leader(seconds(1));
            site.patch(Kind::Job, "db", json!({"count": 1})).await;
            site.world.lock().weather.insert(fault, 1.0);
            sleep(seconds(3)).await;
            site.world.lock().weather.remove(&fault);
            site.until(|_, world| world.users_of(&DISK).len() == 1).await;
        });
    }
}

#[test]
fn a_fenced_machine_that_is_turned_on_starts_no_writer() {
    play(Traits::PLAIN, async |site| {
        let node = site.writer();
        site.world.lock().weather.insert(Fault::TaskIgnoresStop, 1.0);
        site.lag_leader(seconds(9));
        site.world.lock().power_off(&node);
        let fence = Request::Patch(target(Kind::Node, &node), json!({"fenced": true}));
        let turn_on = async {
            sleep(seconds(1)).await;
            site.power_on(&node);
        };
        assert!(tokio::join!(site.send(&fence), turn_on).0);
        sleep(seconds(60)).await;
    });
}

#[test]
fn a_restore_does_not_believe_the_fences_in_its_backup() {
    play(Traits::PLAIN, async |site| {
        let node = site.writer();
        let other = NODES.into_iter().find(|other| *other != node).unwrap();
        site.fence(other).await;
        assert!(site.back_up().await);
        site.patch(Kind::Node, other, json!({"fenced": false})).await;
        site.power_on(other);
        for elsewhere in NODES.into_iter().filter(|name| *name != other) {
            site.patch(Kind::Node, elsewhere, json!({"drain": true})).await;
        }
        site.until(|_, world| world.users_of(&DISK).iter().any(|task| task.node == other)).await;
        site.world.lock().machine(other).cut_off_until = Instant::now() + seconds(120);
        site.restore().await;
        sleep(seconds(120)).await;
    });
}

#[test]
fn a_late_detach_does_not_hit_the_volume_that_adopts_the_disk() {
    play(Traits::PLAIN, async |site| {
        let node = site.writer();
        for other in NODES.into_iter().filter(|other| *other != node) {
            site.patch(Kind::Node, other, json!({"unschedulable": true})).await;
        }
        site.script("ControllerUnpublishVolume", Fate::Lands(Duration::from_millis(12_500)));
        site.readopt_as("v0").await;
    });
}

#[test]
fn a_late_detach_is_remembered_when_a_restore_leaves_two_records_on_one_node() {
    play(Traits::PLAIN, async |site| {
        let node = site.writer();
        for other in NODES.into_iter().filter(|other| *other != node) {
            site.patch(Kind::Node, other, json!({"unschedulable": true})).await;
        }
        assert!(site.back_up().await);
        site.delete(Kind::Job, "db").await;
        site.settle().await;
        site.apply(database("v0")).await;
        site.settle().await;
        site.script("ControllerUnpublishVolume", Fate::Lands(Duration::from_millis(12_500)));
        site.restore().await;
        sleep(seconds(60)).await;
    });
}

#[test]
fn a_controller_stays_for_the_last_detach_when_all_are_deleted_at_once() {
    play(Traits { is_monolith: true, ..Traits::PLAIN }, async |site| {
        site.delete(Kind::Job, "db").await;
        site.delete(Kind::Job, manifests::NODE_JOB).await;
        site.until(|view, _| view.count(Kind::Attachment) + view.count(Kind::Allocation) == 0).await;
    });
}

#[test]
fn a_node_that_returns_before_the_leader_sees_it_lost_has_its_allocations_back() {
    play(Traits::PLAIN, async |site| {
        let node = site.writer();
        site.lag_leader(seconds(30));
        site.world.lock().machine(&node).cut_off_until = Instant::now() + seconds(15);
        sleep(seconds(40)).await;
    });
}

#[test]
fn a_node_that_redials_a_leader_who_is_behind_the_store_is_not_lost() {
    play(Traits { cuts_off: true, ..Traits::PLAIN }, async |site| {
        let node = site.writer();
        let allocation_uids =
            async || site.read(|view, _| view.allocations.iter().map(|it| it.uid()).collect::<Vec<_>>()).await;
        let before = allocation_uids().await;
        site.lag_leader(seconds(60));
        site.patch(Kind::Node, &node, json!({"unschedulable": true})).await;
        site.world.lock().machine(&node).cut_off_until = Instant::now() + seconds(6);
        sleep(seconds(90)).await;
        assert_eq!(allocation_uids().await, before);
    });
}

#[test]
fn an_allocation_that_shares_a_volume_follows_one_whose_node_has_come_back() {
    play(Traits::PLAIN, async |site| {
        let spec = volume_spec(&site.traits, AccessMode::SingleNodeMultiWriter, Reclaim::Delete);
        site.apply(record(Kind::Volume, "v1", spec)).await;
        site.apply(database("v1")).await;
        site.settle().await;
        let node = site.world.lock().users_of(&"disk2".into())[0].node.clone();
        site.world.lock().machine(&node).cut_off_until = Instant::now() + seconds(60);
        site.until(|view, _| view.node(&node).unwrap().is_lost()).await;
        site.apply(record(Kind::Job, "web", job_spec(JobType::Service, 1, vec![mount("v1", false)]))).await;
        sleep(seconds(90)).await;
    });
}

#[test]
fn a_restore_undoes_in_order_what_the_backup_does_not_know() {
    play(Traits::PLAIN, async |site| {
        assert!(site.back_up().await);
        site.readopt_as("v1").await;
        site.settle().await;
        site.world.lock().weather.insert(Fault::TaskIgnoresStop, 1.0);
        // The second restore finds the node with orders from the first.
        for _ in 0..2 {
            site.restore().await;
            sleep(seconds(10)).await;
        }
    });
}

#[test]
fn a_local_disk_that_the_backup_does_not_know_is_detached_only_through_its_own_node() {
    play(Traits { is_monolith: true, reach: Reach::Node, ..Traits::PLAIN }, async |site| {
        site.delete(Kind::Job, "db").await;
        site.settle().await;
        assert!(site.back_up().await);
        let spec = volume_spec(&site.traits, AccessMode::SingleNodeWriter, Reclaim::Retain);
        site.apply(record(Kind::Volume, "v1", spec)).await;
        site.apply(database("v1")).await;
        site.settle().await;
        let node = site.world.lock().users_of(&"disk2".into())[0].node.clone();
        site.script("ControllerUnpublishVolume", Fate::LandsAndFails);
        site.restore().await;
        site.until(|view, _| view.attachments.iter().any(|it| it.status.call.retry.last_error.is_some())).await;
        site.world.lock().machine(&node).cut_off_until = Instant::now() + seconds(60);
        sleep(seconds(60)).await;
    });
}

#[test]
fn a_disk_that_is_adopted_and_then_created_again_after_a_restore_has_one_writer() {
    play(Traits::PLAIN, async |site| {
        let mut spec = volume_spec(&site.traits, AccessMode::SingleNodeWriter, Reclaim::Delete);
        let mut lazy = spec.clone();
        lazy["createOn"] = "FirstUse".into();
        site.apply(record(Kind::Volume, "v1", lazy)).await;
        site.settle().await;
        assert!(site.back_up().await);
        site.apply(database("v1")).await;
        site.settle().await;
        site.restore().await;
        site.settle().await;

        spec["externalId"] = "disk2".into();
        site.apply(record(Kind::Volume, "twin", spec)).await;
        site.settle().await;
        site.apply(database("v1")).await;
        let twin = target(Kind::Volume, "twin").key();
        site.until(|view, _| view.volumes.get(&twin).unwrap().status.conditions.reason() == Some(Reason::DiskTaken))
            .await;
        site.delete(Kind::Volume, "twin").await;
        site.settle().await;
        assert_eq!(site.world.lock().users_of(&"disk2".into()).len(), 1);
    });
}

#[test]
fn a_detach_waits_for_an_attach_that_may_still_land() {
    play(Traits::PLAIN, async |site| {
        let waits = |reason| {
            move |view: &View, _: &mut World| {
                view.attachments.iter().any(|a| a.status.conditions.reason() == Some(reason))
            }
        };
        site.delete(Kind::Job, "db").await;
        site.until(|view, _| view.count(Kind::Attachment) == 0).await;
        site.script("ControllerPublishVolume", Fate::Lands(Duration::from_millis(12_500)));
        site.apply(database("v0")).await;
        site.until(waits(Reason::CallInProgress)).await;
        site.delete(Kind::Job, "db").await;
        site.until(waits(Reason::Settling)).await;
    });
}
