//! The invariants notice a step that breaks them.

use super::mounting;
use super::world::World;
use crate::api::{AllocationId, Attachment, Attempts, CallError, Claim, Kind, Method, Object, Uid, VolumeSpec};
use crate::reconcile::{self, Step, invariants};

/// The job `db` runs on node `a` with the volume `v`.
fn world() -> World {
    let mut world = World::with_nodes(&["a", "b", "c"]);
    world.run_plugin();
    world.apply(Kind::Volume, "v", "plugin: disks");
    world.apply(Kind::Job, "db", &mounting("v", false));
    world
}

fn attachment(world: &World) -> Attachment {
    Attachment::clone(world.view.attachments.iter().next().unwrap())
}

fn broken_rule(world: &World, records: Vec<Object>) -> Result<(), &'static str> {
    let mut step = Step::default();
    for record in records {
        step.txn.put(record);
    }
    invariants::check(&world.view, &world.facts, &step)
}

#[test]
fn a_second_writer_is_noticed() {
    let world = world();
    let mut shared = attachment(&world);
    shared.status.claims.push(Claim { allocation: "other".into(), uid: AllocationId::default(), read_only: false });
    let volume = world.record::<VolumeSpec>("v").unwrap();
    assert_eq!(broken_rule(&world, vec![shared.clone().into()]), Err("every grant rewrites its Volume"));
    assert_eq!(broken_rule(&world, vec![shared.into(), volume.into()]), Err("a grant keeps to the access mode"));
}

#[test]
fn a_forgotten_attach_is_noticed() {
    let world = world();
    let mut forgetful = attachment(&world);
    forgetful.status.call = Attempts::default();
    assert_eq!(broken_rule(&world, vec![forgetful.into()]), Err("an undo that is owed is never forgotten"));
}

#[test]
fn a_detach_without_its_guard_or_its_intent_is_noticed() {
    let mut world = world();
    world.unplug("a");
    world.pass(20);
    world.failures = vec![(Method::ControllerUnpublishVolume, CallError::NotSent("no link".into()))];
    world.apply(Kind::Node, "a", "fenced: true");
    world.facts.uptime += std::time::Duration::from_secs(60);
    let volume = world.record::<VolumeSpec>("v").unwrap().reference();
    let mut step = reconcile::plan(&world.view, &world.facts, &volume, world.now, Uid::default());
    let check = |step: &Step| invariants::check(&world.view, &world.facts, step);
    assert_eq!(check(&step), Ok(()));

    step.txn.guards.retain(|(record, _)| record.kind != Kind::Node);
    assert_eq!(check(&step), Err("a disk is detached only once its node has let go or is cut off"));
    step.txn.writes.clear();
    assert_eq!(check(&step), Err("a call's intent is stored with it"));
}
