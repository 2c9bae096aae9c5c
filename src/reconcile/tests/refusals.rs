//! What the storage refuses on one node is tried on another, and a disk goes where there is room.

use super::world::{World, answer};
use super::{mounting, with_template};
use crate::api::{CallError, Capability, Code, ConditionType, Kind, Method, PluginSpec, Reason, VolumeSpec};

fn local_disks() -> World {
    let mut world = World::with_nodes(&["a:a", "b:b", "c:c"]);
    world.capabilities.insert(Capability::Topology);
    world
}

#[test]
fn a_copy_moves_on_from_each_node_that_will_not_make_its_disk() {
    for (code, seconds) in [(Code::ResourceExhausted, 0), (Code::OutOfRange, 0), (Code::Internal, 60)] {
        for template in ["spec: {plugin: disks}", "ephemeral: true, spec: {plugin: disks}"] {
            let mut world = local_disks();
            world.run_plugin();
            world.refusals = ["a", "b"].map(|zone| (zone.into(), (Method::CreateVolume, answer(code)))).into();
            world.apply(Kind::Job, "db", &with_template(template));
            world.pass(seconds);
            assert!(world.job("db").is_ready() && world.nodes_of("db") == ["c"], "{code} {template}");
        }
    }
}

#[test]
fn when_every_node_is_full_the_calls_back_off_and_room_on_any_node_is_found() {
    for code in [Code::ResourceExhausted, Code::OutOfRange] {
        let mut world = local_disks();
        world.run_plugin();
        let full = (Method::CreateVolume, answer(code));
        world.refusals = ["a", "b", "c"].map(|zone| (zone.into(), full.clone())).into();
        world.apply(Kind::Job, "db", &with_template("spec: {plugin: disks}"));
        world.pass(120);
        assert!(world.count_calls(Method::CreateVolume) < 20, "{:?}", world.calls);
        let other = ["a", "b", "c"].into_iter().find(|node| world.nodes_of("db") != [*node]).unwrap();
        world.refusals.remove(other);
        world.pass(300);
        assert!(world.job("db").is_ready() && world.nodes_of("db") == [other], "{code}");
    }
}

#[test]
fn a_place_where_no_node_is_gets_named() {
    let mut world = local_disks();
    world.run_plugin();
    world.apply(Kind::Volume, "v", "plugin: disks, topology: [{zone: nowhere}]");
    let conditions = world.record::<VolumeSpec>("v").unwrap().status.conditions;
    let message = &conditions.unmet(ConditionType::Ready).unwrap().message;
    assert!(message.contains("zone=nowhere"), "{message}");
}

#[test]
fn a_copy_moves_on_from_a_node_that_cannot_attach_unless_the_fault_is_the_disks() {
    let cases = [
        (Code::ResourceExhausted, "b"),
        (Code::Internal, "b"),
        (Code::FailedPrecondition, "a"),
        (Code::Unavailable, "a"),
    ];
    for (code, node) in cases {
        let mut world = World::with_nodes(&["a", "b"]);
        world.run_plugin();
        world.refusals.insert("a".into(), (Method::ControllerPublishVolume, answer(code)));
        world.apply(Kind::Volume, "v", "plugin: disks");
        world.apply(Kind::Job, "db", &mounting("v", false));
        world.pass(60);
        assert_eq!(world.nodes_of("db"), [node], "{code}");
    }
}

#[test]
fn a_corrected_id_for_a_node_is_taken_up_though_the_old_one_cannot_be_detached() {
    let mut world = World::with_nodes(&["a"]);
    world.node_ids.insert("a".into(), "wrong".into());
    world.run_plugin();
    world.refusals.insert("wrong".into(), (Method::ControllerPublishVolume, answer(Code::NotFound)));
    world.failures = vec![(Method::ControllerUnpublishVolume, answer(Code::NotFound))];
    world.apply(Kind::Volume, "v", "plugin: disks");
    world.apply(Kind::Job, "db", &mounting("v", false));
    world.node_ids.clear();
    world.pass(2);
    assert!(world.job("db").is_ready());

    // This attach has succeeded, so NOT_FOUND does not show that it is undone.
    world.delete::<crate::api::JobSpec>("db");
    world.pass(60);
    assert_eq!(world.view.count(Kind::Attachment), 1);
}

fn with_free_space(free: [&str; 3]) -> World {
    let mut world = local_disks();

    world.free =
        ["a", "b", "c"].into_iter().zip(free).map(|(zone, free)| (zone.into(), free.parse().unwrap())).collect();
    world.run_plugin();
    world
}

#[test]
fn copies_go_where_their_disks_fit_counting_those_that_are_not_made_yet() {
    let mut world = with_free_space(["1Gi", "25Gi", "15Gi"]);
    world.failures = vec![(Method::CreateVolume, CallError::NotSent("not yet".into()))];
    world.apply(Kind::Job, "db", &format!("count: 3, {}", with_template("spec: {plugin: disks, capacity: 10Gi}")));
    assert_eq!(world.nodes_of("db"), ["b", "c", "b"]);
}

#[test]
fn a_disk_that_fits_nowhere_is_still_asked_for() {
    let mut world = with_free_space(["1Gi"; 3]);
    world.apply(Kind::Job, "db", &with_template("spec: {plugin: disks, capacity: 10Gi}"));
    world.apply(Kind::Volume, "v", "plugin: disks, capacity: 10Gi");
    assert!(world.job("db").is_ready());
    assert_eq!(world.reason_of::<VolumeSpec>("v"), Some(Reason::AsWanted));
}

#[test]
fn free_space_is_stored_only_when_it_has_changed_noticeably() {
    let mut world = with_free_space(["100Gi"; 3]);
    let shown = |world: &World| world.record::<PluginSpec>("disks").unwrap().status.pools[0].free.to_string();
    let revision = world.view.revision();
    world.free.insert("a".into(), "99Gi".parse().unwrap());
    world.pass(90);
    assert_eq!((shown(&world).as_str(), world.view.revision()), ("100Gi", revision));
    world.free.insert("a".into(), "50Gi".parse().unwrap());
    world.pass(30);
    assert_eq!(shown(&world), "50Gi");
    world.unplug("a");
    world.pass(10);
    assert_eq!(world.record::<PluginSpec>("disks").unwrap().status.pools.len(), 2);
}
