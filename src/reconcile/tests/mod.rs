//! The reconcilers, case by case. The simulation covers them under faults.
//!
//! A new test usually belongs in `cases/`. Those here loop over variants, or reach into the leader's facts.

mod cases;
mod clocks;
mod corrections;
mod disks;
mod drivers;
mod evidence;
mod first_grant;
mod invariants;
mod refusals;
mod transcript;
mod world;

use world::{World, key};

use crate::api::{Allocation, AllocationSpec, Capability, ConditionType, Kind, Reason, Reclaim, VolumeSpec, Wait};

const TASK: &str = "tasks: [{name: t, command: [v1]}]";

fn mounting(volume: &str, read_only: bool) -> String {
    format!("tasks: [{{name: t, command: [v1], mounts: [{{volume: {volume}, path: d, readOnly: {read_only}}}]}}]")
}

fn running_version(world: &World, job: &str, command: &str) -> usize {
    world
        .allocations(job)
        .iter()
        .filter(|allocation| allocation.is_ready() && allocation.spec.tasks[0].command[0] == command)
        .count()
}

#[test]
fn a_job_larger_than_a_transaction_is_placed_evenly_and_scaled_down() {
    let mut world = World::with_nodes(&["a", "b", "c"]);
    world.apply(Kind::Job, "many", &format!("count: 300, {TASK}"));
    assert_eq!(world.nodes_of("many").iter().filter(|node| *node == "b").count(), 100);
    let kept = world.allocations("many")[0].uid();
    world.apply(Kind::Job, "many", &format!("count: 1, {TASK}"));
    assert_eq!(world.view.allocations.iter().map(|allocation| allocation.uid()).collect::<Vec<_>>(), [kept]);
}

#[test]
fn a_link_outweighs_the_load_and_never_the_spread() {
    let mut world = World::with_nodes(&["a", "b"]);
    world.unplug("a");
    for (job, count, nodes) in [("first", 1, &["b"][..]), ("second", 1, &["b"]), ("pair", 2, &["b", "a"])] {
        world.apply(Kind::Job, job, &format!("count: {count}, {TASK}"));
        assert_eq!(world.nodes_of(job), nodes);
    }
}

#[test]
fn a_copy_whose_volume_is_attached_waits_for_its_silent_agent_and_not_for_the_volume() {
    let mut world = World::with_nodes(&["a", "b"]);
    world.run_plugin();
    world.apply(Kind::Volume, "data", "plugin: disks, capacity: 1Gi");
    world.unplug("a");
    world.apply(Kind::Job, "db", &format!("nodeSelector: {{berth.dev/node: a}}, {}", mounting("data", false)));
    world.pass(1);
    assert!(world.view.attachments.iter().all(|attachment| attachment.is_ready()) && world.view.attachments.len() == 1);
    assert_eq!(world.allocations("db")[0].status.conditions.reason(), Some(Reason::WaitingForAgent));

    // The same holds if the copy was last planned while its volume waited for something else.
    for reason in [Reason::SecretMissing, Reason::Transferring] {
        let (name, now) = (world.allocations("db")[0].name().clone(), world.now);
        world.edit::<AllocationSpec>(&name, |copy| {
            copy.status.conditions.set(ConditionType::Ready, Err(Wait::new(reason, "it has ended")), now)
        });
        assert_eq!(world.reason_of::<AllocationSpec>(&name), Some(Reason::WaitingForAgent), "after {reason}");
    }
}

#[test]
fn only_the_new_copies_of_a_job_with_many_disks_to_make_wait_for_a_long_backlog() {
    let mut world = World::with_nodes(&["a"]);
    world.run_plugin();
    let with_disks = |count: u32| {
        let task = "{name: main, command: [sleep], mounts: [{template: data, path: data}]}";
        format!("count: {count}, tasks: [{task}], volumeTemplates: [{{name: data, spec: {{plugin: disks}}}}]")
    };
    world.apply(Kind::Job, "old", &with_disks(10));
    world.facts.backlog = 10_000;
    let mut lost = Allocation::clone(&world.allocations("old")[0]);
    lost.metadata.deletion_timestamp = Some(world.now);
    world.put(lost.into());
    world.apply(Kind::Job, "old", &with_disks(20));
    assert_eq!(world.wait_of("old").reason, Reason::VolumeNotReady);
    world.apply(Kind::Job, "small", &with_disks(8));
    world.apply(Kind::Job, "plain", &format!("count: 9, {TASK}"));
    world.apply(Kind::Job, "large", &with_disks(9));
    assert_eq!(["old", "small", "plain", "large"].map(|job| world.allocations(job).len()), [10, 8, 9, 0]);

    let large = world.job("large").reference();
    let step = super::plan(&world.view, &world.facts, &large, world.now, Default::default());
    assert_eq!((step.wake_at.map(|at| at.since(world.now).as_secs()), step.rest.as_secs()), (Some(1), 0));
    world.facts.backlog = 0;
    world.pass(1);
    assert_eq!(world.allocations("large").len(), 9);
}

#[test]
fn the_search_for_a_node_with_a_link_is_short() {
    let names: Vec<_> = (100..200).map(|number| format!("n{number}")).collect();
    let mut world = World::with_nodes(&names.iter().map(String::as_str).collect::<Vec<_>>());
    world.facts.nodes.iter_mut().for_each(|(node, presence)| presence.linked = node == "n199");
    world.apply(Kind::Job, "web", TASK);
    assert_eq!(world.nodes_of("web"), ["n100"]);
}

#[test]
fn a_bad_version_stalls_and_going_back_leaves_the_good_allocations_alone() {
    let mut world = World::with_nodes(&["a", "b"]);
    world.broken.insert("v2".into());
    world.apply(Kind::Job, "web", &format!("count: 3, {TASK}"));
    world.pass(1);
    let untouched = world.allocations("web")[2].uid();
    world.apply(Kind::Job, "web", "count: 3, tasks: [{name: t, command: [v2]}]");
    world.pass(60);
    assert_eq!((running_version(&world, "web", "v1"), world.wait_of("web").reason), (2, Reason::RolloutStalled));
    world.apply(Kind::Job, "web", &format!("count: 3, {TASK}"));
    assert_eq!((running_version(&world, "web", "v1"), world.allocations("web")[2].uid()), (3, untouched));
    assert_eq!((world.job("web").status.revision, world.view.count(Kind::JobVersion)), (3, 2));
}

#[test]
fn a_version_that_crashes_after_some_seconds_costs_one_allocation_and_is_never_rolled_out() {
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
fn the_allocation_that_mounts_a_clone_moves_to_where_its_source_comes_to_be() {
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
fn a_drain_does_not_wait_for_allocations_that_share_a_volume_which_cannot_leave() {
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

fn database_on_a_of(nodes: &[&str]) -> World {
    let mut world = World::with_nodes(nodes);
    world.run_plugin();
    world.apply(Kind::Volume, "v", "plugin: disks");
    world.apply(Kind::Job, "db", &mounting("v", false));
    assert_eq!(world.nodes_of("db"), ["a"]);
    world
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
fn a_node_that_was_lost_before_a_mass_silence_is_not_switched_off_during_it() {
    for (silent, is_switched_off) in [(&["b"][..], true), (&["b", "c"], false)] {
        let mut world = database_on_a_of(&["a", "b", "c", "d"]);
        world.unplug("a");
        world.pass(20);
        silent.iter().for_each(|node| world.unplug(node));
        world.pass(20);
        world.apply(Kind::FencePolicy, "all", "power: {command: [fence_dummy], options: {plug: $(BERTH_NODE)}}");
        assert_eq!(world.view.node(&"a".into()).unwrap().status.power_off.is_some(), is_switched_off);
    }
}

#[test]
fn a_zone_that_has_a_nodes_name_does_not_make_a_disk_local() {
    let world = database_on_a_of(&["a", "b"]);
    let attachment = world.view.attachments.iter().next().unwrap();
    let is_local = |key: &str, value: &str| attachment.is_local(&[[(key.into(), value.into())].into()]);
    assert!(is_local("local.csi.berth.dev/node", "a") && is_local("kubernetes.io/hostname", "a"));
    assert!(!is_local("topology.kubernetes.io/zone", "a") && !is_local("local.csi.berth.dev/node", "b"));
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
    for fields in ["plugin: typo, capacity: 2Gi", "plugin: disks, capacity: 1Gi"] {
        let template = with_template(&format!("spec: {{{fields}, reclaim: Delete}}"));
        world.apply(Kind::Job, "other", &template);
        world.apply(Kind::Job, "db", &template);
    }
    let [own, made] = ["db-data-0", "other-data-0"].map(|name| &world.view.volumes.get(&key(name)).unwrap().spec);
    assert_eq!((&*own.plugin, own.capacity, own.reclaim), ("disks", "4Gi".parse().ok(), Reclaim::Retain));
    assert_eq!((own.owner.as_deref(), own.source.is_some()), (Some("5:5"), true));
    assert_eq!((&*made.plugin, made.capacity, made.reclaim), ("disks", "1Gi".parse().ok(), Reclaim::Delete));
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

#[test]
fn large_records_are_spread_over_as_many_transactions_as_they_need() {
    let mut world = World::with_nodes(&["a"]);
    world.run_plugin();
    let padding = "x".repeat(100_000);
    let job = |owner: &str| {
        let template = format!("volumeTemplates: [{{name: data, spec: {{plugin: disks, owner: '{owner}'}}}}]");
        format!(
            "count: 12, {template}, tasks: [{{name: t, command: [v1], env: {{A: {padding}}}, mounts: [{{template: data, path: d}}]}}]"
        )
    };
    world.apply(Kind::Job, "db", &job("1:1"));
    for index in 0..12 {
        world.edit::<VolumeSpec>(&format!("db-data-{index}"), |volume| {
            volume.metadata.annotations.insert("notes".into(), padding.clone());
        });
    }
    world.apply(Kind::Job, "db", &job("2:2"));
    assert_eq!(world.view.volumes.iter().filter(|volume| volume.spec.owner.as_deref() == Some("2:2")).count(), 12);
}
