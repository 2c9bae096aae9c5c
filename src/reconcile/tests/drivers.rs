//! What a driver says of itself is checked against what Berth knew, and against its other instances.

use super::world::World;
use super::{mounting, running_version};
use crate::api::{
    Capability, ConditionType, JobSpec, Kind, Method, NodeSpec, PROVIDER_ANNOTATION, PluginSpec, Reason, VolumeSpec,
};

fn run_driver(world: &mut World, driver: &str) {
    let tasks = format!("tasks: [{{name: p, command: [{driver}], csiPlugin: {{name: disks, type: Monolith}}}}]");
    world.apply(Kind::Job, "csi", &format!("type: System, update: {{minReady: 1s}}, {tasks}"));
    world.pass(10);
}

fn provider(world: &World) -> String {
    world.record::<PluginSpec>("disks").unwrap().status.provider.into()
}

fn with_a_disk_of_ceph(nodes: &[&str]) -> World {
    let mut world = World::with_nodes(nodes);
    run_driver(&mut world, "ceph");
    world.apply(Kind::Volume, "v", "plugin: disks, reclaim: Delete");
    world
}

#[test]
fn another_driver_gets_no_call_for_the_disks_of_the_one_before() {
    let mut world = with_a_disk_of_ceph(&["a"]);
    run_driver(&mut world, "nfs");
    world.delete::<VolumeSpec>("v");
    assert_eq!(world.reason_of::<PluginSpec>("disks"), Some(Reason::IdentityMismatch));
    assert_eq!((provider(&world).as_str(), world.count_calls(Method::DeleteVolume)), ("ceph", 0));

    run_driver(&mut world, "ceph");
    assert_eq!((world.reason_of::<VolumeSpec>("v"), world.count_calls(Method::DeleteVolume)), (None, 1));
}

#[test]
fn a_drain_under_another_driver_ends_once_the_job_is_corrected() {
    let mut world = with_a_disk_of_ceph(&["a"]);
    world.apply(Kind::Job, "db", &mounting("v", false));
    run_driver(&mut world, "nfs");
    world.edit::<NodeSpec>("a", |node| node.spec.drain = true);
    world.pass(10);
    assert_eq!(world.unmet::<NodeSpec>("a", ConditionType::Drained), Some(Reason::Draining));

    run_driver(&mut world, "ceph");
    world.pass(10);
    assert_eq!(world.unmet::<NodeSpec>("a", ConditionType::Drained), None);
    assert_eq!(world.count_calls(Method::ControllerUnpublishVolume), 1);
}

#[test]
fn a_rollout_of_another_driver_stops_at_its_first_instance() {
    let mut world = with_a_disk_of_ceph(&["a", "b", "c"]);
    run_driver(&mut world, "nfs");
    assert_eq!(running_version(&world, "csi", "ceph"), 2);
    assert_eq!(world.record::<PluginSpec>("disks").unwrap().status.nodes_healthy, 2);
}

#[test]
fn a_plugin_without_disks_may_become_another_driver() {
    let mut world = World::with_nodes(&["a", "b", "c"]);
    run_driver(&mut world, "ceph");
    run_driver(&mut world, "nfs");
    assert_eq!((provider(&world).as_str(), world.reason_of::<PluginSpec>("disks")), ("nfs", Some(Reason::AsWanted)));
}

#[test]
fn an_operator_can_say_that_a_driver_was_only_renamed() {
    let mut world = with_a_disk_of_ceph(&["a", "b"]);
    run_driver(&mut world, "rook-ceph");
    world.edit::<PluginSpec>("disks", |plugin| {
        plugin.metadata.annotations.insert(PROVIDER_ANNOTATION.into(), "rook-ceph".into());
    });
    world.pass(10);
    assert_eq!(
        (provider(&world).as_str(), world.reason_of::<PluginSpec>("disks")),
        ("rook-ceph", Some(Reason::AsWanted))
    );
}

#[test]
fn nothing_is_attached_to_nodes_that_share_an_id() {
    let mut world = World::with_nodes(&["a", "b", "c"]);
    world.node_ids = [("a".into(), "same".into()), ("b".into(), "same".into())].into();
    world.run_plugin();
    world.apply(Kind::Volume, "v", "plugin: disks");
    world.apply(Kind::Job, "db", &mounting("v", false));
    assert_eq!(world.reason_of::<PluginSpec>("disks"), Some(Reason::IdentityMismatch));
    assert_eq!(world.calls, ["CreateVolume", "ControllerPublishVolume c"]);
}

#[test]
fn nodes_may_share_an_id_where_nothing_is_attached() {
    let mut world = World::with_nodes(&["a", "b"]);
    world.capabilities.remove(&Capability::Attach);
    world.node_ids = [("a".into(), "same".into()), ("b".into(), "same".into())].into();
    world.run_plugin();
    assert_eq!(world.reason_of::<PluginSpec>("disks"), Some(Reason::AsWanted));
}

#[test]
fn a_disk_is_detached_from_the_id_that_it_was_attached_to() {
    let mut world = with_a_disk_of_ceph(&["a"]);
    world.apply(Kind::Job, "db", &mounting("v", false));
    world.node_ids.insert("a".into(), "new".into());
    world.settle();
    world.apply(Kind::Job, "db", &mounting("v", false).replace("v1", "v2"));
    world.pass(20);
    assert_eq!(
        world.calls[1..],
        ["ControllerPublishVolume a", "ControllerUnpublishVolume a", "ControllerPublishVolume new"]
    );
    assert_eq!(world.reason_of::<JobSpec>("db"), Some(Reason::AsWanted));
}
