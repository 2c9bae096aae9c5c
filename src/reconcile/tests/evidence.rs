//! Ready rests on evidence, and what holds up a schedule or an update is either passed or said.

use super::world::{World, answer};
use super::{TASK, mounting, running_version, with_template};
use crate::api::{
    Allocation, AllocationPhase, Capability, Code, ConditionType, JobSpec, Kind, Method, NodeSpec, PluginSpec, Reason,
    SnapshotSpec, TaskStatus, VolumeSpec, Wait,
};
use crate::reconcile::confirms_status;
use crate::reconcile::facts::{Details, Reported};

fn local_disks() -> World {
    let mut world = World::with_nodes(&["a:a", "b:b", "c:c"]);
    world.capabilities.extend([Capability::Topology, Capability::Snapshot, Capability::Clone]);
    world.run_plugin();
    world
}

#[test]
fn a_dead_instance_is_not_counted_as_healthy() {
    let mut world = local_disks();
    world.unplug("a");
    world.pass(10);
    let plugin = world.record::<PluginSpec>("disks").unwrap();
    assert_eq!((plugin.status.nodes_healthy, plugin.status.controllers_healthy, plugin.is_ready()), (2, 2, false));
}

#[test]
fn only_a_report_that_agrees_with_a_ready_status_needs_no_planning() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(Kind::Job, "web", TASK);
    let running = Allocation::clone(world.view.allocations.iter().next().unwrap());
    let report = world.facts.allocations[&running.id()].clone();
    assert!(confirms_status(&report, &running));

    let wait = || Wait::new(Reason::CheckFailing, "no answer");
    let news = [
        Reported { phase: AllocationPhase::Failed, ..report.clone() },
        Reported { details: Details { waiting: Some(wait().into()), ..Details::default() }.into(), ..report.clone() },
        Reported {
            tasks: [TaskStatus { restarts: 1, ..TaskStatus::default() }].into_iter().collect(),
            ..report.clone()
        },
        Reported { mount_refused: true, ..report.clone() },
    ];
    assert!(!news.iter().any(|report| confirms_status(report, &running)));
    let mut unready = running;
    unready.status.conditions.set(ConditionType::Ready, Err(wait()), Default::default());
    assert!(!confirms_status(&report, &unready));
}

#[test]
fn a_disk_and_its_snapshot_are_not_ready_once_their_only_node_has_gone() {
    let leavings: [fn(&mut World); 2] = [|world| world.unplug("a"), |world| world.delete::<NodeSpec>("a")];
    for leave in leavings {
        let mut world = local_disks();
        world.apply(Kind::Volume, "v", "plugin: disks, topology: {zone: a}");
        world.apply(Kind::Snapshot, "s", "volume: v");
        leave(&mut world);
        world.pass(10);
        let reasons = (world.reason_of::<VolumeSpec>("v"), world.reason_of::<SnapshotSpec>("s"));
        assert_eq!(reasons, (Some(Reason::Unreachable), Some(Reason::Unreachable)));
    }
}

#[test]
fn a_disk_is_not_ready_in_another_place_than_it_asked_for() {
    let mut world = local_disks();
    world.apply(Kind::Volume, "v", "plugin: disks, topology: {zone: a}");
    world.apply(Kind::Volume, "clone", "plugin: disks, source: {volume: v}, topology: {zone: b}");
    assert_eq!((world.reason_of::<VolumeSpec>("clone"), world.creations.len()), (Some(Reason::Refused), 1));

    world.makes_disks_in = Some("c".into());
    world.apply(Kind::Volume, "astray", "plugin: disks, topology: {zone: b}");
    assert_eq!(world.reason_of::<VolumeSpec>("astray"), Some(Reason::WrongPlace));
    world.correct("astray", |spec| spec.topology.clear()).unwrap();
    assert_eq!(world.reason_of::<VolumeSpec>("astray"), Some(Reason::AsWanted));
}

#[test]
fn a_node_whose_links_never_last_is_not_ready_and_serves_no_call() {
    let mut world = World::with_nodes(&["a", "b"]);
    world.run_plugin();
    world.facts.nodes.get_mut("a").unwrap().mute_links = 10;
    world.settle();
    world.apply(Kind::Job, "db", &format!("count: 4, {}", with_template("spec: {plugin: disks}")));
    assert_eq!(
        (world.reason_of::<NodeSpec>("a"), world.nodes_of("db")),
        (Some(Reason::AgentFailing), vec!["b".to_owned(); 4])
    );
    let on_a = world.allocations("csi").into_iter().find(|instance| instance.spec.node == "a").unwrap();
    assert!(world.requests.iter().all(|call| call.instance != on_a.id()));
}

#[test]
fn a_snapshot_schedule_says_that_it_is_stuck_and_goes_on() {
    let mut world = local_disks();
    world.failures = vec![(Method::CreateSnapshot, answer(Code::Unavailable))];
    world.apply(Kind::Volume, "v", "plugin: disks, snapshots: {cron: '*/10 * * * * *', keep: 2}");
    world.pass(20);
    assert_eq!(world.unmet::<VolumeSpec>("v", ConditionType::OnSchedule), Some(Reason::SnapshotsOverdue));
    world.pass(20);
    assert_eq!(world.view.count(Kind::Snapshot), 2);
    world.failures.clear();
    world.pass(60);
    let status = world.record::<VolumeSpec>("v").unwrap().status;
    assert_eq!((status.conditions.get(ConditionType::OnSchedule), status.last_snapshot_time), (None, Some(world.now)));
    assert_eq!(world.view.count(Kind::Snapshot), 2);
}

#[test]
fn a_scheduled_run_on_a_lost_node_says_that_it_blocks_later_ones() {
    let mut world = World::with_nodes(&["a", "b", "c"]);
    let cordon_others = |world: &mut World, is_cordoned: bool| {
        ["b", "c"].iter().for_each(|node| world.apply(Kind::Node, node, &format!("unschedulable: {is_cordoned}")));
    };
    world.unplug("a");
    cordon_others(&mut world, true);
    world.apply(Kind::Job, "backup", &format!("type: Batch, schedule: {{cron: '*/5 * * * * *'}}, {TASK}"));
    world.pass(5);
    cordon_others(&mut world, false);
    world.pass(15);
    let wait = world.job("backup").status.conditions.unmet(ConditionType::OnSchedule).unwrap();
    assert!(wait.message.starts_with("3 scheduled runs skipped") && wait.message.contains("node a"), "{wait:?}");
    world.apply(Kind::Node, "a", "fenced: true");
    assert_eq!(world.unmet::<JobSpec>("backup", ConditionType::OnSchedule), None);
}

#[test]
fn an_update_goes_on_one_at_a_time_beside_a_copy_that_is_stranded() {
    for is_fenced in [false, true] {
        let mut world = World::with_nodes(&["a", "b", "c"]);
        let version = |command| format!("count: 3, tasks: [{{name: t, command: [{command}], ports: [{{port: 80}}]}}]");
        world.apply(Kind::Job, "web", &version("v1"));
        world.unplug("c");
        world.pass(10);
        world.apply(Kind::Node, "c", &format!("fenced: {is_fenced}"));
        world.apply(Kind::Job, "web", &version("v2"));
        assert_eq!(running_version(&world, "web", "v2"), 1);
        world.pass(10);
        assert_eq!(running_version(&world, "web", "v2"), 2);
    }
}

#[test]
fn an_upgrade_that_restarts_consumers_waits_until_their_job_can_spare_them() {
    let mut world = World::with_nodes(&["a", "b"]);
    let plugin = |version| {
        format!(
            "type: System, update: {{maxUnavailable: 2}}, tasks: [{{name: p, command: [p, {version}], csiPlugin: {{name: disks, type: Monolith}}}}]"
        )
    };
    world.apply(Kind::Plugin, "disks", "restartConsumers: true");
    world.apply(Kind::Job, "csi", &plugin("old"));
    world.pass(10);
    world.apply(
        Kind::Job,
        "db",
        &format!("count: 2, update: {{minReady: 30s}}, {}", with_template("spec: {plugin: disks}")),
    );
    world.apply(Kind::Job, "csi", &plugin("new"));
    world.pass(29);
    assert_eq!((world.wait_of("csi").reason, world.allocations("csi").len()), (Reason::WaitingForConsumers, 4));
    world.pass(1);
    assert_eq!(world.allocations("csi").len(), 2);
}

#[test]
fn a_job_says_that_its_volume_is_being_deleted() {
    let mut world = local_disks();
    world.apply(Kind::Volume, "v", "plugin: disks");
    world.apply(Kind::Job, "db", &mounting("v", false));
    world.delete::<VolumeSpec>("v");
    assert_eq!(world.unmet::<JobSpec>("db", ConditionType::VolumesKept), Some(Reason::VolumeBeingDeleted));
    world.edit::<VolumeSpec>("v", |volume| volume.metadata.deletion_timestamp = None);
    assert_eq!(world.unmet::<JobSpec>("db", ConditionType::VolumesKept), None);
    assert_eq!(world.reason_of::<VolumeSpec>("v"), Some(Reason::AsWanted));
}

#[test]
fn a_volume_that_cannot_be_attached_anywhere_is_not_ready() {
    let mut world = World::with_nodes(&["a"]);
    world.run_plugin();
    world.failures = vec![(Method::ControllerPublishVolume, answer(Code::NotFound))];
    world.apply(Kind::Volume, "v", "plugin: disks");
    world.apply(Kind::Job, "db", &mounting("v", false));
    world.pass(30);
    assert_eq!(world.reason_of::<VolumeSpec>("v"), Some(Reason::CallFailed));
}

#[test]
fn a_failing_node_does_not_hold_up_a_system_jobs_update_elsewhere() {
    let mut world = World::with_nodes(&["a", "b"]);
    world.apply(Kind::Job, "logs", &format!("type: System, {TASK}"));
    world.facts.nodes.get_mut("a").unwrap().mute_links = 10;
    world.settle();
    world.apply(Kind::Job, "logs", "type: System, tasks: [{name: t, command: [v2]}]");
    assert_eq!(running_version(&world, "logs", "v2"), 1);
}
