//! The leader's planners, case by case. The simulation covers them under faults.

mod clocks;
mod disks;
mod drivers;
mod world;

use world::{World, key};

use crate::api::*;

const TASK: &str = "tasks: [{name: t, command: [v1]}]";

fn mounting(volume: &str, read_only: bool) -> String {
    format!("tasks: [{{name: t, command: [v1], mounts: [{{volume: {volume}, path: d, readOnly: {read_only}}}]}}]")
}

fn running_version(world: &World, job: &str, command: &str) -> usize {
    world.copies(job).iter().filter(|copy| copy.is_ready() && copy.spec.tasks[0].command[0] == command).count()
}

#[test]
fn copies_spread_over_nodes_and_then_over_the_least_busy() {
    let mut world = World::with_nodes(&["a", "b", "c"]);
    world.apply(Kind::Job, "first", &format!("count: 4, {TASK}"));
    world.apply(Kind::Job, "second", &format!("count: 2, {TASK}"));
    assert_eq!(world.nodes_of("first"), ["a", "b", "c", "a"]);
    assert_eq!(world.nodes_of("second"), ["b", "c"]);
}

#[test]
fn a_required_spread_by_label_leaves_a_copy_unplaced() {
    let mut world = World::with_nodes(&["a:r1", "b:r1", "c:r2"]);
    world.apply(Kind::Job, "db", &format!("count: 3, spread: {{by: rack, required: true}}, {TASK}"));
    assert_eq!(world.nodes_of("db"), ["a", "c"]);
    assert_eq!(
        world.wait_of("db").message,
        "no node can take copy 2: 3 nodes ruled out by the required spread by rack"
    );
}

#[test]
fn a_job_that_cannot_be_placed_counts_nodes_by_reason() {
    let mut world = World::with_nodes(&["a:r1", "b:r1", "c:r2", "d:r1"]);
    world.apply(Kind::Node, "a", "unschedulable: true");
    world.apply(Kind::Job, "big", "nodeSelector: {rack: r1}, tasks: [{name: t, command: [v1], resources: {cpu: 5}}]");
    let expected = "no node can take copy 0: 1 node cordoned, 1 node not matching nodeSelector, 2 nodes short of CPU";
    assert_eq!(world.wait_of("big").message, expected);
}

#[test]
fn a_job_larger_than_a_transaction_is_placed_evenly_and_scaled_down() {
    let mut world = World::with_nodes(&["a", "b", "c"]);
    world.apply(Kind::Job, "many", &format!("count: 300, {TASK}"));
    assert_eq!(world.nodes_of("many").iter().filter(|node| *node == "b").count(), 100);
    let kept = world.copies("many")[0].uid();
    world.apply(Kind::Job, "many", &format!("count: 1, {TASK}"));
    assert_eq!(world.view.allocations.iter().map(|copy| copy.uid()).collect::<Vec<_>>(), [kept]);
}

#[test]
fn an_update_takes_down_no_more_than_its_budget_at_a_time() {
    let mut world = World::with_nodes(&["a", "b"]);
    world.apply(Kind::Job, "web", &format!("count: 5, {TASK}"));
    world.pass(1);
    world.apply(
        Kind::Job,
        "web",
        "count: 5, update: {maxUnavailable: 2, minReady: 1s}, tasks: [{name: t, command: [v2]}]",
    );
    for updated in [2, 4, 5] {
        assert_eq!((running_version(&world, "web", "v2"), world.job("web").is_ready()), (updated, updated == 5));
        world.pass(1);
    }
}

#[test]
fn a_bad_version_stalls_and_going_back_leaves_the_good_copies_alone() {
    let mut world = World::with_nodes(&["a", "b"]);
    world.broken.insert("v2".into());
    world.apply(Kind::Job, "web", &format!("count: 3, {TASK}"));
    world.pass(1);
    let untouched = world.copies("web")[2].uid();
    world.apply(Kind::Job, "web", "count: 3, tasks: [{name: t, command: [v2]}]");
    world.pass(60);
    assert_eq!((running_version(&world, "web", "v1"), world.wait_of("web").reason), (2, Reason::RolloutStalled));
    world.apply(Kind::Job, "web", &format!("count: 3, {TASK}"));
    assert_eq!((running_version(&world, "web", "v1"), world.copies("web")[2].uid()), (3, untouched));
    assert_eq!((world.job("web").status.revision, world.view.count(Kind::JobVersion)), (3, 2));
}

#[test]
fn a_version_that_crashes_after_some_seconds_costs_one_copy_and_is_never_rolled_out() {
    for count in [1, 3] {
        let mut world = World::with_nodes(&["a", "b"]);
        let is_updated = |world: &World| world.job("web").status.conditions.is_true(ConditionType::Updated);
        world.apply(Kind::Job, "web", &format!("count: {count}, {TASK}"));
        world.apply(Kind::Job, "web", &format!("count: {count}, tasks: [{{name: t, command: [v2]}}]"));
        world.pass(8);
        assert_eq!((running_version(&world, "web", "v2"), is_updated(&world)), (1, false));
        world.broken.insert("v2".into());
        world.pass(60);
        assert_eq!(
            (running_version(&world, "web", "v1"), world.wait_of("web").reason),
            (count - 1, Reason::RolloutStalled)
        );
        world.broken.clear();
        world.pass(31);
        assert_eq!((running_version(&world, "web", "v2"), is_updated(&world)), (count, true));
    }
}

#[test]
fn a_plugin_serves_on_while_its_successor_cannot_start() {
    let mut world = World::with_nodes(&["a", "b"]);
    world.broken.insert("bad".into());
    world.run_plugin();
    world.pass(1);
    world.apply(
        Kind::Job,
        "csi",
        "type: System, tasks: [{name: p, command: [bad], csiPlugin: {name: disks, type: Monolith}}]",
    );
    world.pass(5);
    assert_eq!((running_version(&world, "csi", "p"), world.wait_of("csi").reason), (2, Reason::RolloutStalled));
    assert!(world.view.plugin(&"disks".into()).unwrap().is_ready());
}

#[test]
fn each_access_mode_admits_what_its_row_says() {
    // Of two writers and then two readers, where every job is pinned to `a` except the second of each kind.
    let expected = [
        (AccessMode::SingleNodeWriter, [true, false, false, false]),
        (AccessMode::SingleNodeReader, [true, false, false, false]),
        (AccessMode::SingleNodeMultiWriter, [true, false, true, false]),
        (AccessMode::MultiNodeReader, [true, true, true, true]),
        (AccessMode::MultiNodeSingleWriter, [true, false, true, true]),
        (AccessMode::MultiNodeMultiWriter, [true, true, true, true]),
    ];
    for (mode, admitted) in expected {
        let mut world = World::with_nodes(&["a:a", "b:b"]);
        world.run_plugin();
        world.apply(Kind::Volume, "v", &format!("plugin: disks, accessMode: {mode}"));
        let users = [("w1", "a", false), ("w2", "b", false), ("r1", "a", true), ("r2", "b", true)];
        for (job, rack, read_only) in users {
            world.apply(Kind::Job, job, &format!("nodeSelector: {{rack: {rack}}}, {}", mounting("v", read_only)));
        }
        assert_eq!(users.map(|(job, ..)| world.job(job).is_ready()), admitted, "{mode}");
    }
}

#[test]
fn a_template_volume_is_made_where_its_copy_lands_and_keeps_it_there() {
    let mut world = World::with_nodes(&["a:east", "b:west", "c:east"]);
    world.capabilities.insert(Capability::Topology);
    world.run_plugin();
    let template = "volumeTemplates: [{name: data, spec: {plugin: disks}}]";
    world.apply(
        Kind::Job,
        "db",
        &format!("{template}, tasks: [{{name: t, command: [v1], mounts: [{{template: data, path: d}}]}}]"),
    );
    assert_eq!(world.view.volumes.get(&key("db-data-0")).unwrap().status.topology[0]["zone"], "east");
    world.apply(Kind::Node, "a", "drain: true");
    assert_eq!(world.nodes_of("db"), ["c"]);
    assert_eq!(
        world.calls,
        ["CreateVolume", "ControllerPublishVolume a", "ControllerUnpublishVolume a", "ControllerPublishVolume c"]
    );
    assert!(world.view.node(&"a".into()).unwrap().status.conditions.is_true(ConditionType::Drained));
}

#[test]
fn the_user_of_a_clone_moves_to_where_its_source_comes_to_be() {
    let mut world = World::with_nodes(&["a:r1", "b:r2"]);
    world.capabilities.extend([Capability::Topology, Capability::Clone]);
    world.run_plugin();
    world.apply(Kind::Volume, "original", "plugin: disks, createOn: FirstUse");
    world.apply(Kind::Volume, "clone", "plugin: disks, source: {volume: original}, createOn: FirstUse");
    world.apply(Kind::Job, "user", &mounting("clone", false));
    assert_eq!(world.nodes_of("user"), ["a"]);
    world.apply(Kind::Job, "owner", &format!("nodeSelector: {{rack: r2}}, {}", mounting("original", false)));
    assert_eq!(world.nodes_of("user"), ["b"]);
}

#[test]
fn a_capacity_that_is_raised_while_an_adoption_waits_grows_the_disk() {
    let mut world = World::with_nodes(&["a"]);
    for capacity in ["1Gi", "2Gi"] {
        world.apply(Kind::Volume, "data", &format!("plugin: disks, externalId: d, capacity: {capacity}"));
    }
    world.run_plugin();
    let status = &world.view.volumes.get(&key("data")).unwrap().status;
    assert_eq!(status.capacity, "1Gi".parse().ok());
    assert!(status.conditions.verdict(ConditionType::Resized).unwrap_err().message.contains("cannot grow"));
}

#[test]
fn a_drain_does_not_wait_for_copies_that_share_a_volume_which_cannot_leave() {
    let mut world = World::with_nodes(&["a:r1", "b:r2"]);
    world.capabilities.insert(Capability::Topology);
    world.run_plugin();
    world.apply(Kind::Volume, "data", "plugin: disks, accessMode: MultiNodeMultiWriter, topology: [{zone: r1}]");
    world.apply(Kind::Job, "web", &format!("count: 2, {}", mounting("data", false)));
    assert_eq!(world.nodes_of("web"), ["a", "a"]);
    world.pass(10);
    world.apply(Kind::Node, "a", "drain: true");
    assert!(world.view.node(&"a".into()).unwrap().status.conditions.is_true(ConditionType::Drained));
}

#[test]
fn an_update_on_the_same_node_keeps_the_attachment() {
    let mut world = World::with_nodes(&["a", "b"]);
    world.run_plugin();
    world.apply(Kind::Volume, "v", "plugin: disks");
    world.apply(Kind::Job, "db", &mounting("v", false));
    world.pass(1);
    world.apply(Kind::Job, "db", &mounting("v", false).replace("v1", "v2"));
    assert_eq!(running_version(&world, "db", "v2"), 1);
    assert_eq!(world.calls, ["CreateVolume", "ControllerPublishVolume a"]);
}

#[test]
fn a_full_node_takes_no_further_volume() {
    let mut world = World::with_nodes(&["a"]);
    world.max_volumes = 1;
    world.run_plugin();
    for name in ["one", "two"] {
        world.apply(Kind::Volume, name, "plugin: disks");
        world.apply(Kind::Job, name, &mounting(name, false));
    }
    assert_eq!(world.wait_of("two").message, "no node can take copy 0: 1 node at the volume limit of plugin disks");
}

fn database_on_a_of(nodes: &[&str]) -> World {
    let mut world = World::with_nodes(nodes);
    world.run_plugin();
    world.apply(Kind::Volume, "v", "plugin: disks");
    world.apply(Kind::Job, "db", &mounting("v", false));
    assert_eq!(world.nodes_of("db"), ["a"]);
    world
}

#[test]
fn a_lost_node_keeps_its_volume_until_it_is_fenced() {
    let mut world = database_on_a_of(&["a", "b", "c"]);
    world.unplug("a");
    world.pass(600);
    assert_eq!((world.nodes_of("db"), world.wait_of("db").reason), (vec!["a".to_owned()], Reason::NodeLost));
    world.apply(Kind::Node, "a", "fenced: true");
    assert!(world.job("db").is_ready());
    assert_eq!(world.calls[2..], ["ControllerUnpublishVolume a", "ControllerPublishVolume b"]);
}

#[test]
fn under_detach_a_lost_node_loses_its_volume_after_exactly_the_silence_asked_for() {
    let mut world = database_on_a_of(&["a", "b", "c"]);
    world.apply(Kind::Plugin, "disks", "onNodeLoss: Detach");
    world.unplug("a");
    world.pass(29);
    assert_eq!(world.calls.len(), 2);
    world.pass(1);
    assert_eq!((world.nodes_of("db"), world.job("db").is_ready()), (vec!["b".to_owned()], true));
}

#[test]
fn nothing_moves_when_most_nodes_vanish_at_once_but_it_does_when_they_go_one_by_one() {
    for (gap, moves) in [(0, false), (2, false), (20, true)] {
        let mut world = database_on_a_of(&["a", "b", "c"]);
        world.apply(Kind::Plugin, "disks", "onNodeLoss: Detach");
        world.unplug("b");
        world.pass(gap);
        world.unplug("a");
        world.pass(120);
        assert_eq!(world.nodes_of("db"), [if moves { "c" } else { "a" }], "{gap}");
        let reason = world.view.node(&"a".into()).unwrap().status.conditions.reason();
        assert_eq!(reason, Some(if moves { Reason::NodeLost } else { Reason::MassSilence }));
    }
}

#[test]
fn a_batch_run_is_tried_as_often_as_its_retries_allow() {
    let mut world = World::with_nodes(&["a"]);
    world.broken.insert("v1".into());
    world.apply(Kind::Job, "migrate", &format!("type: Batch, retries: 2, {TASK}"));
    world.pass(60);
    assert_eq!((world.view.count(Kind::Allocation), world.wait_of("migrate").reason), (3, Reason::RunFailed));
}

#[test]
fn a_batch_copy_that_never_started_is_tried_on_each_other_node_first() {
    let mut world = World::with_nodes(&["a", "b", "c"]);
    world.broken.insert("v1".into());
    world.apply(Kind::Job, "backup", &format!("type: Batch, retries: 3, {TASK}"));
    world.pass(10);
    let mut tries: Vec<_> = world.view.allocations.iter().collect();
    tries.sort_by_key(|copy| copy.metadata.creation_timestamp);
    assert_eq!(tries.iter().map(|copy| &*copy.spec.node).collect::<Vec<_>>(), ["a", "b", "c", "a"]);
}

#[test]
fn a_schedule_runs_once_for_each_time_and_keeps_the_last_runs() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(Kind::Job, "backup", &format!("type: Batch, schedule: {{cron: '* * * * *'}}, {TASK}"));
    assert_eq!(world.view.count(Kind::Allocation), 0);
    world.pass(5 * 60);
    let status = &world.job("backup").status;
    assert_eq!(status.last_success_time.unwrap().to_string(), "2026-01-01T00:05:00Z");
    assert_eq!((status.run.as_ref().unwrap().number, world.view.count(Kind::Allocation)), (5, 3));
}

#[test]
fn records_that_wait_for_each_other_fall_silent() {
    let mut world = World::with_nodes(&["a"]);
    world.capabilities.insert(Capability::Snapshot);
    world.run_plugin();
    world.apply(Kind::Volume, "v", "plugin: disks, source: {snapshot: s}");
    world.apply(Kind::Snapshot, "s", "volume: v");
    assert_eq!(world.view.volumes.get(&key("v")).unwrap().status.conditions.reason(), Some(Reason::SourceNotReady));
}

fn with_template(template: &str) -> String {
    format!(
        "volumeTemplates: [{{name: data, {template}}}], tasks: [{{name: t, command: [v1], mounts: [{{template: data, path: d}}]}}]"
    )
}

#[test]
fn a_template_passes_on_only_the_fields_that_it_changes() {
    let mut world = World::with_nodes(&["a"]);
    world.run_plugin();
    world.apply(Kind::Job, "db", &with_template("spec: {plugin: disks, capacity: 1Gi, reclaim: Delete}"));
    world.apply(Kind::Volume, "db-data-0", "plugin: disks, capacity: 1Gi, reclaim: Retain");
    world.apply(Kind::Job, "db", &with_template("spec: {plugin: disks, capacity: 2Gi, reclaim: Delete, owner: '1:1'}"));
    let spec = &world.view.volumes.get(&key("db-data-0")).unwrap().spec;
    assert_eq!(
        (spec.capacity, spec.owner.as_deref(), spec.reclaim),
        ("2Gi".parse().ok(), Some("1:1"), Reclaim::Retain)
    );
}

#[test]
fn a_volume_without_a_disk_takes_its_templates_corrections_and_keeps_its_own_settings() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(Kind::Volume, "db-data-0", "plugin: typo, capacity: 4Gi, source: {snapshot: s}, owner: '5:5'");
    for wish in ["plugin: typo, capacity: 2Gi", "plugin: disks, capacity: 1Gi"] {
        let template = with_template(&format!("spec: {{{wish}, reclaim: Delete}}"));
        world.apply(Kind::Job, "other", &template);
        world.apply(Kind::Job, "db", &template);
    }
    let [own, made] = ["db-data-0", "other-data-0"].map(|name| &world.view.volumes.get(&key(name)).unwrap().spec);
    assert_eq!((&*own.plugin, own.capacity, own.reclaim), ("disks", "4Gi".parse().ok(), Reclaim::Retain));
    assert_eq!((own.owner.as_deref(), own.source.is_some()), (Some("5:5"), true));
    assert_eq!((&*made.plugin, made.capacity, made.reclaim), ("disks", "1Gi".parse().ok(), Reclaim::Delete));
}

#[test]
fn a_copy_with_an_ephemeral_volume_leaves_a_lost_node_under_detach() {
    let mut world = World::with_nodes(&["a", "b", "c"]);
    world.run_plugin();
    world.apply(Kind::Plugin, "disks", "onNodeLoss: Detach");
    world.apply(Kind::Job, "cache", &with_template("ephemeral: true, spec: {plugin: disks}"));
    world.unplug("a");
    world.pass(35);
    assert_eq!((world.nodes_of("cache"), world.job("cache").is_ready()), (vec!["b".to_owned()], true));
}

#[test]
fn nodes_that_cannot_take_a_system_job_do_not_keep_it_from_the_rest() {
    let names: Vec<_> = (0..20).map(|number| format!("full{number}:full")).chain(["last".to_owned()]).collect();
    let mut world = World::with_nodes(&names.iter().map(String::as_str).collect::<Vec<_>>());
    let hungry = "type: System, tasks: [{name: t, command: [v1], resources: {cpu: 3}}]";
    world.apply(Kind::Job, "first", &format!("nodeSelector: {{rack: full}}, {hungry}"));
    world.apply(Kind::Job, "second", hungry);
    assert_eq!(world.nodes_of("second"), ["last"]);
}

#[test]
fn a_fenced_node_keeps_the_only_instance_that_can_detach_its_disk() {
    let mut world = World::with_nodes(&["a:a", "b:b", "c:c"]);
    world.capabilities.insert(Capability::Topology);
    world.run_plugin();
    world.apply(Kind::Job, "db", &with_template("spec: {plugin: disks}"));
    world.apply(Kind::Node, "a", "drain: true, fenced: true");
    world.apply(Kind::Node, "a", "drain: true");
    assert!(world.view.node(&"a".into()).unwrap().status.conditions.is_true(ConditionType::Drained));
}

#[test]
fn the_first_node_back_from_a_mass_silence_gives_the_others_a_new_timeout() {
    let mut world = database_on_a_of(&["a", "b", "c"]);
    ["a", "b"].iter().for_each(|node| world.unplug(node));
    world.pass(60);
    world.facts.nodes.insert("b".into(), super::Presence { linked: true, ..Default::default() });
    world.facts.last_return = world.facts.uptime;
    for (seconds, reason) in [(9, Reason::MassSilence), (1, Reason::NodeLost)] {
        world.pass(seconds);
        assert_eq!(world.view.node(&"a".into()).unwrap().status.conditions.reason(), Some(reason));
    }
}

#[test]
fn a_new_leader_loses_no_node_while_others_are_still_arriving() {
    let mut world = database_on_a_of(&["a", "b", "c"]);
    world.facts.nodes.insert("a".into(), super::Presence::default());
    for _ in 0..3 {
        world.pass(9);
        assert!(world.job("db").is_ready());
        world.facts.last_return = world.facts.uptime;
    }
    world.pass(10);
    assert_eq!(world.wait_of("db").reason, Reason::NodeLost);
}
