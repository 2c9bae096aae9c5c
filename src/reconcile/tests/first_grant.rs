//! The grant that is stored with a placement.

use super::world::{World, key};
use super::{Kind, mounting};
use crate::api::{Job, Method, PluginSpec, Ref, Txn, Uid};
use crate::reconcile::{self, Cost, Step, TxnLimit};

fn with_volume() -> World {
    let mut world = World::with_nodes(&["a"]);
    world.run_plugin();
    world.apply(Kind::Volume, "data", "plugin: disks, capacity: 1Gi");
    world
}

/// The first transaction of a new job, which is not stored.
fn placing(world: &mut World, name: &str) -> Txn {
    world.apply(Kind::Job, name, &format!("count: 0, {}", mounting("data", false)));
    scaling_up(world, name, 1)
}

/// The transaction that gives a job its first allocation.
fn scaling_up(world: &mut World, name: &str, seed: u128) -> Txn {
    let mut job = Job::clone(world.job(name));
    job.spec.count = 1;
    world.put(job.into());
    reconcile::plan(&world.view, &world.facts, &Ref::new(Kind::Job, &key(name)), world.now, Uid::from_random(seed)).txn
}

fn grant_with(world: &World, placing: &Txn) -> Option<Step> {
    reconcile::first_grant(&world.view, &world.facts, placing, world.now).map(|(_, step)| step)
}

#[test]
fn a_free_volume_is_granted_and_one_that_is_held_is_not() {
    let mut world = with_volume();
    let txn = placing(&mut world, "db");
    assert_eq!(grant_with(&world, &txn).unwrap().call.unwrap().method(), Method::ControllerPublishVolume);
    world.settle();
    let txn = placing(&mut world, "rival");
    assert!(txn.writes.len() > 1 && grant_with(&world, &txn).is_none());
}

#[test]
fn a_volume_that_would_queue_for_a_call_slot_is_left_for_its_jobs_turn() {
    let mut world = with_volume();
    let txn = placing(&mut world, "db");
    let slots = world.facts.call_slots.entry("disks".into()).or_default();
    (0..PluginSpec::default().max_concurrent_calls).for_each(|_| slots.take(Method::CreateVolume));
    assert!(grant_with(&world, &txn).is_none());
}

#[test]
fn an_allocation_that_waits_already_is_not_passed() {
    let mut world = with_volume();
    world.apply(Kind::Job, "early", &format!("count: 0, {}", mounting("data", false)));
    let late = placing(&mut world, "late");
    assert!(grant_with(&world, &late).is_some());
    let early = scaling_up(&mut world, "early", 2);
    world.commit(early);
    assert!(grant_with(&world, &late).is_none());
}

#[test]
fn no_grant_is_added_to_a_transaction_that_has_no_room_for_it() {
    let mut world = with_volume();
    let txn = placing(&mut world, "db");
    // Either has room for the grant alone.
    for limit in [Cost { records: 11, bytes: 1 << 20 }, Cost { records: 100, bytes: 82 << 10 }] {
        world.facts.txn_limit = TxnLimit(limit);
        assert!(grant_with(&world, &txn).is_none(), "{limit:?}");
    }
}

#[test]
fn a_job_is_planned_before_it_is_stored_unless_its_name_is_taken_or_it_runs_a_plugin_or_has_an_owner() {
    let mut world = with_volume();
    world.apply(Kind::Job, "db", &format!("count: 0, {}", mounting("data", false)));
    let fresh = |like: &Job| Job { metadata: Job::new(&key("new"), like.spec.clone()).metadata, ..like.clone() };
    let step = |job: &Job| reconcile::first_step(&world.view, &world.facts, job, world.now, Uid::from_random(1));
    let mut job = fresh(world.job("db"));
    job.spec.count = 1;
    let txn = step(&job).unwrap().txn;
    assert!(txn.guards.contains(&(job.reference(), 0)));
    assert!(grant_with(&world, &txn).is_some());

    let taken = Job { metadata: Job::new(&key("db"), job.spec.clone()).metadata, ..job.clone() };
    let plugin = fresh(&world.view.jobs_running_plugin(&crate::api::Key::global("disks"))[0]);
    job.metadata.owner_references = vec![crate::api::OwnerReference::new(Kind::Job, &taken.metadata)].into();
    assert_eq!([taken, plugin, job].map(|job| step(&job).is_some()), [false; 3]);
}
