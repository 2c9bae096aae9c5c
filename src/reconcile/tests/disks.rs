//! No disk is lost to a late call, a shared folder or a clock, and none is left behind without a warning.

use super::mounting;
use super::world::{World, answer};
use crate::api::{
    ABANDON_ANNOTATION, CallError, Capability, Code, EXTRA_METADATA_ANNOTATION, JobSpec, Kind, Method, PluginSpec,
    Reason, Reclaim, SnapshotSpec, Strings, VolumeSpec,
};

/// Calls time out after 4 s, so one may land for 8 s.
fn world() -> World {
    let mut world = World::with_nodes(&["a"]);
    world.capabilities.extend([Capability::Snapshot, Capability::ControllerGrow]);
    world.apply(Kind::Plugin, "disks", "timeouts: {default: 4s, attach: 4s, detach: 4s}");
    world.run_plugin();
    world
}

fn silence() -> CallError {
    CallError::NoAnswer("timed out".into())
}

fn has_event(world: &World, reason: &str, text: &str) -> bool {
    world.events.iter().any(|event| event.starts_with(reason) && event.contains(text))
}

/// The volume `v`, whose delete has just failed with `error`, and which is now to be retained.
fn retained_after(error: CallError) -> World {
    let mut world = world();
    world.apply(Kind::Volume, "v", "plugin: disks, reclaim: Delete");
    world.failures = vec![(Method::DeleteVolume, error)];
    world.delete::<VolumeSpec>("v");
    world.edit::<VolumeSpec>("v", |volume| volume.spec.reclaim = Reclaim::Retain);
    world
}

fn assert_goes_after(world: &mut World, seconds: u64) {
    world.pass(seconds - 1);
    assert_eq!(world.reason_of::<VolumeSpec>("v"), Some(Reason::Settling));
    world.pass(1);
    assert_eq!(world.reason_of::<VolumeSpec>("v"), None);
}

#[test]
fn a_volume_keeps_its_disk_from_adopters_while_a_delete_may_land() {
    for error in [silence(), answer(Code::Aborted), answer(Code::Unavailable)] {
        let mut world = retained_after(error);
        assert_goes_after(&mut world, 8);
        assert_eq!(world.count_calls(Method::DeleteVolume), 1);
        assert!(has_event(&world, "Retained", "may be gone"), "{:?}", world.events);
    }
}

#[test]
fn a_delete_that_was_turned_down_holds_nothing_up() {
    assert_eq!(retained_after(answer(Code::FailedPrecondition)).reason_of::<VolumeSpec>("v"), None);
}

#[test]
fn an_abandoned_volume_waits_for_a_delete_that_may_land() {
    let mut world = world();
    world.apply(Kind::Volume, "v", "plugin: disks, reclaim: Delete");
    world.failures = vec![(Method::DeleteVolume, silence())];
    world.delete::<VolumeSpec>("v");
    world.edit::<VolumeSpec>("v", |volume| {
        volume.metadata.annotations.insert(ABANDON_ANNOTATION.into(), "true".into());
    });
    assert_goes_after(&mut world, 8);
}

#[test]
fn a_snapshot_keeps_its_id_from_adopters_while_a_delete_may_land() {
    let mut world = world();
    world.apply(Kind::Volume, "v", "plugin: disks");
    world.apply(Kind::Snapshot, "s", "volume: v, reclaim: Delete");
    world.failures = vec![(Method::DeleteSnapshot, silence())];
    world.delete::<SnapshotSpec>("s");
    world.edit::<SnapshotSpec>("s", |snapshot| snapshot.spec.reclaim = Reclaim::Retain);
    world.pass(7);
    assert_eq!(world.reason_of::<SnapshotSpec>("s"), Some(Reason::Settling));
    world.pass(1);
    assert_eq!(world.reason_of::<SnapshotSpec>("s"), None);
}

#[test]
fn a_deletion_waits_for_a_growth_that_may_land() {
    let mut world = world();
    world.apply(Kind::Volume, "v", "plugin: disks, capacity: 1Gi");
    world.failures = vec![(Method::ControllerExpandVolume, silence())];
    world.apply(Kind::Volume, "v", "plugin: disks, capacity: 2Gi");
    world.delete::<VolumeSpec>("v");
    assert_goes_after(&mut world, 8);
}

#[test]
fn a_step_of_the_wall_clock_neither_shortens_nor_lengthens_a_window() {
    for hours in [2, -2] {
        let mut world = world();
        world.apply(Kind::Volume, "v", "plugin: disks");
        world.failures = vec![(Method::ControllerPublishVolume, silence())];
        world.apply(Kind::Job, "db", &mounting("v", false));
        world.step_clock(hours);
        world.delete::<JobSpec>("db");
        world.pass(7);
        assert_eq!(world.count_calls(Method::ControllerUnpublishVolume), 0, "{hours}");
        world.pass(1);
        assert_eq!(world.count_calls(Method::ControllerUnpublishVolume), 1, "{hours}");
    }
}

#[test]
fn a_new_leader_waits_out_a_whole_window_whatever_its_clock_says() {
    let mut world = retained_after(silence());
    world.pass(3);
    world.facts.term.leadership += 1;
    world.facts.uptime = Default::default();
    world.step_clock(2);
    assert_goes_after(&mut world, 8);
}

#[test]
fn a_window_that_release_1_has_rewritten_starts_afresh() {
    let mut world = retained_after(silence());
    world.step_clock(2);
    world.edit::<VolumeSpec>("v", |volume| volume.status.call.window.as_mut().unwrap().timer = None);
    assert_goes_after(&mut world, 8);
}

#[test]
fn a_clock_that_is_set_back_does_not_stall_a_retry() {
    let mut world = world();
    world.failures = vec![(Method::CreateVolume, answer(Code::Internal))];
    world.apply(Kind::Volume, "v", "plugin: disks");
    world.step_clock(-2);
    world.failures.clear();
    world.pass(1);
    assert_eq!(world.reason_of::<VolumeSpec>("v"), Some(Reason::AsWanted));
}

#[test]
fn a_source_stays_for_an_earlier_copy_though_the_clock_was_set_back() {
    let mut world = world();
    world.apply(Kind::Volume, "v", "plugin: disks");
    world.apply(Kind::Snapshot, "s", "volume: v, reclaim: Delete");
    world.apply(Kind::Volume, "copy", "plugin: disks, source: {snapshot: s}, createOn: FirstUse");
    world.step_clock(-2);
    world.delete::<SnapshotSpec>("s");
    assert_eq!(world.reason_of::<SnapshotSpec>("s"), Some(Reason::StillNeeded));
}

/// A creation that fails with each of `errors` in turn, and is then deleted. Returns whether the record stays.
fn outlasts_deletion<S: crate::api::Spec>(method: Method, spec: &str, errors: &[Code]) -> (bool, World) {
    let mut world = world();
    world.apply(Kind::Volume, "source", "plugin: disks");
    for (index, code) in errors.iter().enumerate() {
        world.failures = vec![(method, answer(*code))];
        if index == 0 {
            world.apply(S::KIND, "new", spec);
        }
        world.pass(2);
    }
    world.delete::<S>("new");
    (world.record::<S>("new").is_some(), world)
}

#[test]
fn a_record_stays_unless_an_answer_shows_that_nothing_was_made() {
    let cases: [(&[Code], bool); 9] = [
        (&[Code::InvalidArgument], false),
        (&[Code::ResourceExhausted], false),
        (&[Code::NotFound], false),
        (&[Code::AlreadyExists], true),
        (&[Code::Internal], true),
        (&[Code::Internal, Code::AlreadyExists], true),
        (&[Code::Internal, Code::ResourceExhausted], true),
        (&[Code::Internal, Code::NotFound], true),
        (&[Code::Internal, Code::Unimplemented], true),
    ];
    for (errors, stays) in cases {
        let volume = outlasts_deletion::<VolumeSpec>(Method::CreateVolume, "plugin: disks, reclaim: Delete", errors);
        let snapshot = outlasts_deletion::<SnapshotSpec>(Method::CreateSnapshot, "volume: source", errors);
        assert_eq!((volume.0, snapshot.0), (stays, stays), "{errors:?}");
    }
}

#[test]
fn a_refusal_after_an_unknown_outcome_leaves_the_name_to_look_for() {
    let errors = [Code::Internal, Code::InvalidArgument];
    let (stays, world) = outlasts_deletion::<VolumeSpec>(Method::CreateVolume, "plugin: disks", &errors);
    assert!(!stays);
    assert!(has_event(&world, "MayRemain", &world.creations[1].name), "{:?}", world.events);
}

#[test]
fn two_snapshots_that_were_given_one_id_do_not_delete_each_other() {
    let mut world = world();
    world.snapshot_id = Some("same".into());
    world.apply(Kind::Volume, "v", "plugin: disks");
    world.apply(Kind::Snapshot, "first", "volume: v");
    world.pass(1);
    world.apply(Kind::Snapshot, "second", "volume: v, reclaim: Delete");
    assert_eq!(world.reason_of::<SnapshotSpec>("second"), Some(Reason::DiskTaken));
    world.delete::<SnapshotSpec>("second");
    assert_eq!((world.reason_of::<SnapshotSpec>("second"), world.count_calls(Method::DeleteSnapshot)), (None, 0));
}

fn in_folder(folder: &str) -> String {
    format!("plugin: disks, reclaim: Delete, parameters: {{server: nas, subDir: '{folder}'}}")
}

#[test]
fn a_driver_gets_the_volumes_names_only_where_they_are_needed() {
    let mut world = world();
    world.apply(Kind::Volume, "plain", "plugin: disks");
    world.apply(Kind::Volume, "ported", &in_folder("${pvc.metadata.name}"));
    world.edit::<PluginSpec>("disks", |plugin| {
        plugin.metadata.annotations.insert(EXTRA_METADATA_ANNOTATION.into(), "true".into());
    });
    world.apply(Kind::Volume, "asked", "plugin: disks");

    let [plain, ported, asked] = &world.creations[..] else { panic!("{:?}", world.creations) };
    assert_eq!(plain.name, format!("pvc-{}", world.record::<VolumeSpec>("plain").unwrap().uid()));
    assert_eq!(plain.parameters, Strings::new());
    assert_eq!(ported.parameters["csi.storage.k8s.io/pvc/name"], "ported");
    assert_eq!(ported.parameters["csi.storage.k8s.io/pvc/namespace"], "default");
    assert_eq!(ported.parameters["csi.storage.k8s.io/pv/name"], ported.name);
    assert_eq!(asked.parameters["csi.storage.k8s.io/pvc/name"], "asked");
}

#[test]
fn a_creation_that_release_1_began_is_repeated_as_it_was() {
    let mut world = world();
    world.failures = vec![(Method::CreateVolume, silence())];
    world.apply(Kind::Volume, "v", &in_folder("${pvc.metadata.name}"));
    world.failures.clear();
    world.edit::<VolumeSpec>("v", |volume| {
        let creation = volume.status.creation.as_mut().unwrap();
        creation.name = "berth-old".into();
        creation.parameters = volume.spec.parameters.clone();
    });
    let repeat = world.creations.last().unwrap();
    assert_eq!((repeat.name.as_str(), repeat.parameters.len()), ("berth-old", 2));
    // Its placeholder was not filled, so its folder is that of every other volume of release 1.
    world.delete::<VolumeSpec>("v");
    world.pass(10);
    assert_eq!(
        (world.reason_of::<VolumeSpec>("v"), world.count_calls(Method::DeleteVolume)),
        (Some(Reason::SharedFolder), 0)
    );
    world.edit::<VolumeSpec>("v", |volume| volume.spec.reclaim = Reclaim::Retain);
    assert_eq!(world.reason_of::<VolumeSpec>("v"), None);
}

#[test]
fn a_placeholder_that_nothing_fills_makes_no_disk() {
    let mut world = world();
    world.apply(Kind::Volume, "v", &in_folder("${pvc.name}"));
    assert_eq!((world.reason_of::<VolumeSpec>("v"), world.creations.len()), (Some(Reason::Refused), 0));
}

#[test]
fn a_disk_is_not_deleted_while_another_volume_is_in_its_folder() {
    let cases = [
        ("${pvc.metadata.name}", "${pvc.metadata.name}", false),
        ("data", "database", false),
        ("data", "data/", true),
        ("data", "data/inner", true),
        ("${pvc.metadata.namespace}", "${pvc.metadata.namespace}", true),
    ];
    for (first, second, is_held) in cases {
        let mut world = world();
        world.apply(Kind::Volume, "first", &in_folder(first));
        world.apply(Kind::Volume, "second", &in_folder(second));
        world.delete::<VolumeSpec>("first");
        assert_eq!(world.reason_of::<VolumeSpec>("first"), is_held.then_some(Reason::SharedFolder), "{first} {second}");
        world.delete::<VolumeSpec>("second");
        assert_eq!((world.view.count(Kind::Volume), world.count_calls(Method::DeleteVolume)), (0, 2));
    }
}

#[test]
fn a_disk_is_not_deleted_while_another_in_its_folder_is_being_cloned() {
    let mut world = world();
    world.capabilities.insert(Capability::Clone);
    world.settle();
    world.apply(Kind::Volume, "first", &in_folder("data"));
    world.apply(Kind::Volume, "second", &in_folder("data"));
    world.failures = vec![(Method::CreateVolume, silence())];
    world.apply(Kind::Volume, "clone", "plugin: disks, source: {volume: second}");
    world.delete::<VolumeSpec>("second");
    world.delete::<VolumeSpec>("first");
    assert_eq!(world.reason_of::<VolumeSpec>("first"), Some(Reason::SharedFolder));
    assert_eq!(world.count_calls(Method::DeleteVolume), 0);
}

#[test]
fn a_disk_is_not_deleted_with_the_retained_data_of_a_volume_that_has_gone() {
    let mut world = world();
    world.apply(Kind::Volume, "kept", &in_folder("data").replace("Delete", "Retain"));
    world.apply(Kind::Volume, "v", &in_folder("data"));
    world.delete::<VolumeSpec>("kept");
    world.delete::<VolumeSpec>("v");
    assert_eq!(
        (world.reason_of::<VolumeSpec>("v"), world.count_calls(Method::DeleteVolume)),
        (Some(Reason::SharedFolder), 0)
    );
}

#[test]
fn a_delete_that_juicefs_ignores_is_not_called_a_deletion() {
    let mut world = World::with_nodes(&["a"]);
    let tasks = "tasks: [{name: p, command: [csi.juicefs.com], csiPlugin: {name: disks, type: Monolith}}]";
    world.apply(Kind::Job, "csi", &format!("type: System, {tasks}"));
    world.apply(Kind::Volume, "old", "plugin: disks, reclaim: Delete, externalId: berth-old");
    world.apply(Kind::Volume, "new", "plugin: disks, reclaim: Delete");
    world.delete::<VolumeSpec>("old");
    world.delete::<VolumeSpec>("new");
    assert!(has_event(&world, "MayRemain", "berth-old remains"), "{:?}", world.events);
    assert!(has_event(&world, "Deleted", "pvc-") && !has_event(&world, "Deleted", "berth-old"), "{:?}", world.events);
}

#[test]
fn an_instance_that_stays_for_an_attachment_is_woken_by_its_volume() {
    let mut world = world();
    world.apply(Kind::Volume, "v", "plugin: disks");
    world.apply(Kind::Job, "db", &mounting("v", false));
    let instance = world.allocations("csi")[0].reference();
    world.delete::<JobSpec>("csi");
    let step = crate::reconcile::plan(&world.view, &world.facts, &instance, world.now, Default::default());
    let volume = world.record::<VolumeSpec>("v").unwrap().reference();
    assert!(step.topics.contains(&crate::reconcile::Topic::Record(volume)), "{:?}", step.topics);
}
