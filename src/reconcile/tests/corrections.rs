//! Every mistake can be corrected or deleted, and a driver is sent what it needs.

use serde::Deserialize;

use super::world::{World, answer, key};
use super::{mounting, with_template};
use crate::api::{
    Capability, Code, ConditionType, Kind, Method, Object, Reason, Request, Retained, SKIP_VALIDATION_ANNOTATION,
    SnapshotSpec, VolumeSpec,
};
use crate::reconcile::{Item, orders};

fn world() -> World {
    let mut world = World::with_nodes(&["a"]);
    world.capabilities.extend([Capability::Snapshot, Capability::ControllerGrow]);
    world.run_plugin();
    world
}

fn warns_of(world: &World, name: &str) -> bool {
    world.events.iter().any(|event| event.starts_with("MayRemain") && event.contains(name))
}

#[test]
fn a_creation_is_given_up_only_when_the_driver_keeps_failing_it() {
    for (code, goes) in [(Code::Internal, true), (Code::Unauthenticated, false), (Code::Unavailable, false)] {
        let mut world = world();
        world.apply(Kind::Volume, "source", "plugin: disks");
        let failures = |code| vec![(Method::CreateVolume, answer(code)), (Method::CreateSnapshot, answer(code))];
        world.failures = failures(Code::Internal);
        world.apply(Kind::Volume, "v", "plugin: disks, reclaim: Delete");
        world.apply(Kind::Snapshot, "s", "volume: source");
        let names = [world.creations[1].name.clone(), world.record::<SnapshotSpec>("s").unwrap().name_in_storage()];
        world.failures = failures(code);
        world.delete::<VolumeSpec>("v");
        world.delete::<SnapshotSpec>("s");
        world.pass(300);
        let gone = [world.record::<VolumeSpec>("v").is_none(), world.record::<SnapshotSpec>("s").is_none()];
        assert_eq!((gone, names.map(|name| warns_of(&world, &name))), ([goes; 2], [goes; 2]), "{code}");
    }
}

#[test]
fn a_correction_of_the_volume_its_template_or_the_defaults_reaches_the_driver() {
    let corrections: [fn(&mut World); 3] = [
        |world| world.correct("db-data-0", |spec| drop(spec.parameters.insert("pool".into(), "fast".into()))).unwrap(),
        |world| world.apply(Kind::Job, "db", &with_template("spec: {plugin: disks, parameters: {pool: fast}}")),
        |world| world.apply(Kind::Plugin, "disks", "volumeDefaults: {parameters: {pool: fast}}"),
    ];
    for correct in corrections {
        let mut world = world();
        world.apply(Kind::Plugin, "disks", "volumeDefaults: {parameters: {pool: fsat}}");
        world.failures = vec![(Method::CreateVolume, answer(Code::Internal))];
        world.apply(Kind::Job, "db", &with_template("spec: {plugin: disks}"));
        correct(&mut world);
        let corrected = world.creations.last().unwrap();
        assert_eq!(corrected.parameters["pool"], "fast");
        assert_ne!(corrected.name, world.creations[0].name);
    }
}

#[test]
fn a_growth_that_has_failed_is_taken_back_down_to_the_disks_size() {
    let mut world = world();
    let sized = |size: &str| with_template(&format!("spec: {{plugin: disks, capacity: {size}}}"));
    world.apply(Kind::Volume, "v", "plugin: disks, capacity: 2Gi");
    world.apply(Kind::Job, "db", &sized("2Gi"));
    world.failures = vec![(Method::ControllerExpandVolume, answer(Code::Internal))];
    world.apply(Kind::Volume, "v", "plugin: disks, capacity: 2Ti");
    world.apply(Kind::Job, "db", &sized("2Ti"));
    assert!(world.correct("v", |spec| spec.capacity = "1Gi".parse().ok()).is_err());
    world.correct("v", |spec| spec.capacity = "2Gi".parse().ok()).unwrap();
    world.apply(Kind::Job, "db", &sized("2Gi"));
    assert_eq!(["v", "db-data-0"].map(|name| world.unmet::<VolumeSpec>(name, ConditionType::Resized)), [None; 2]);
}

#[test]
fn a_refused_offline_growth_asks_for_another_size_and_only_then_for_a_restart() {
    let mut world = World::with_nodes(&["a"]);
    world.capabilities.extend([Capability::ControllerGrow, Capability::GrowOffline]);
    world.run_plugin();
    world.apply(Kind::Volume, "v", "plugin: disks, capacity: 2Gi");
    world.failures = vec![(Method::ControllerExpandVolume, answer(Code::OutOfRange))];
    world.apply(Kind::Volume, "v", "plugin: disks, capacity: 2Ti");
    world.apply(Kind::Job, "db", &mounting("v", false));
    assert!(world.job("db").is_ready());
    world.correct("v", |spec| spec.reclaim = crate::api::Reclaim::Delete).unwrap();
    assert_eq!(world.unmet::<VolumeSpec>("v", ConditionType::Resized), Some(Reason::Refused));

    world.correct("v", |spec| spec.capacity = "3Gi".parse().ok()).unwrap();
    assert_eq!(world.unmet::<VolumeSpec>("v", ConditionType::Resized), Some(Reason::GrowsOffline));
    assert_eq!(world.record::<VolumeSpec>("v").unwrap().status.call.retry.last_error, None);
}

#[test]
fn a_changed_context_is_laid_over_the_drivers_and_can_be_undone() {
    let mut world = world();
    world.apply(Kind::Volume, "v", "plugin: disks");
    let from_driver: crate::api::Strings = [("server".into(), "old".into()), ("share".into(), "x".into())].into();
    world.edit::<VolumeSpec>("v", |volume| *volume.status.context = from_driver.clone());
    world.correct("v", |spec| drop(spec.context.insert("server".into(), "new".into()))).unwrap();
    let context = world.record::<VolumeSpec>("v").unwrap().status.context;
    assert_eq!([&context["server"], &context["share"]], ["new", "x"]);
    world.correct("v", |spec| spec.context.clear()).unwrap();
    assert_eq!(*world.record::<VolumeSpec>("v").unwrap().status.context, from_driver);
}

#[test]
fn a_restore_is_at_least_as_large_as_the_disk_that_was_copied() {
    let mut world = world();
    world.apply(Kind::Volume, "v", "plugin: disks, capacity: 2Gi");
    world.apply(Kind::Snapshot, "s", "volume: v");
    world.apply(Kind::Volume, "copy", "plugin: disks, capacity: 1Gi, source: {snapshot: s}");
    assert_eq!(world.creations[1].capacity, "2Gi".parse().ok());
}

#[test]
fn a_snapshot_takes_the_plugins_defaults() {
    let mut world = world();
    world.apply(Kind::Secret, "snap", "data: {for: snapshots}");
    world.apply(Kind::Plugin, "disks", "snapshotDefaults: {secret: snap, parameters: {cluster: c, tier: cold}}");
    world.apply(Kind::Volume, "v", "plugin: disks");
    world.apply(Kind::Snapshot, "s", "volume: v, parameters: {tier: hot}");
    let call = world.requests.last().unwrap();
    let Request::CreateSnapshot { parameters, .. } = &call.request else { panic!("{call:?}") };
    assert_eq!([&parameters["cluster"], &parameters["tier"], call.secret["for"].expose()], ["c", "hot", "snapshots"]);
}

#[test]
fn a_node_is_sent_the_node_secret_and_not_the_other() {
    let mut world = world();
    world.apply(Kind::Secret, "admin", "data: {key: admin-password}");
    world.apply(Kind::Secret, "user", "data: {key: user-password}");
    world.apply(Kind::Plugin, "disks", "volumeDefaults: {secret: admin, nodeSecret: user}");
    world.apply(Kind::Volume, "v", "plugin: disks");
    world.apply(Kind::Job, "db", &mounting("v", false));
    let sent = serde_json::to_string(&orders(&world.view, &world.facts, &"a".into(), [Item::Everything])).unwrap();
    assert!(sent.contains("user-password") && !sent.contains("admin-password"), "{sent}");
    assert!(!sent.contains("nodeSecret"), "an agent of release 1 cannot read that in a Plugin's settings");
}

#[test]
fn a_disk_that_the_driver_wrongly_denies_can_be_adopted() {
    let mut world = world();
    world.failures = vec![(Method::ValidateVolumeCapabilities, answer(Code::InvalidArgument))];
    world.apply(Kind::Volume, "v", "plugin: disks, externalId: d");
    assert_eq!(world.reason_of::<VolumeSpec>("v"), Some(Reason::Refused));
    world.edit::<VolumeSpec>("v", |it| {
        drop(it.metadata.annotations.insert(SKIP_VALIDATION_ANNOTATION.into(), "true".into()))
    });
    assert_eq!(world.reason_of::<VolumeSpec>("v"), Some(Reason::AsWanted));
}

#[test]
fn a_retained_disk_is_remembered_with_its_whole_manifest_until_it_is_adopted() {
    let mut world = world();
    world.apply(Kind::Volume, "v", "plugin: disks, capacity: 2Gi, fsType: xfs, mountFlags: [password=hunter2]");
    world.edit::<VolumeSpec>("v", |volume| *volume.status.context = [("mounter".into(), "fuse".into())].into());
    world.delete::<VolumeSpec>("v");
    let retained = Retained::of_event(world.view.events.iter().next().unwrap()).unwrap();
    assert_eq!((retained.size, world.view.count_passing_events()), ("2Gi".parse().ok(), 0));
    assert!(!retained.manifest.to_string().contains("hunter2"));
    world.apply_object(Object::from(crate::api::Volume::deserialize(&retained.manifest).unwrap()));
    let adopted = world.view.volumes.get(&key("v")).unwrap();
    assert_eq!((adopted.status.context["mounter"].as_str(), adopted.fs_type().as_deref()), ("fuse", Some("xfs")));
    assert_eq!((world.creations.len(), world.view.count(Kind::Event)), (1, 0));
}
