use AllocationPhase::{Pending, Running, Starting, Stopping, Succeeded};

use super::{Fixture, PLUGIN, attached, consumer, detaching, plugin, stopped};
use crate::api::{
    AllocationOrder, AllocationPhase, AttachmentPhase, CallError, Code, CsiAccessMode, PluginSpec, Reason, Sensitive,
    Size, StorageNodeId, VolumeOrder,
};

fn with_plugin(settings: PluginSpec) -> Fixture {
    let mut fixture = Fixture::new();
    fixture.order(PLUGIN, plugin("csi", settings));
    fixture.order(1, consumer("db", "data"));
    fixture.did(&["start csi"]);
    fixture
}

#[test]
fn a_task_starts_only_on_a_volume_that_is_granted_attached_and_mounted() {
    let mut fixture = with_plugin(PluginSpec::default());
    for order in [attached("data", &[7]), VolumeOrder { phase: AttachmentPhase::Attaching, ..attached("data", &[1]) }] {
        fixture.volume(11, order);
        assert_eq!(fixture.status(1), (Pending, Some(Reason::WaitingForAttachment)));
    }
    fixture.holds.insert("stage 11");
    fixture.volume(11, attached("data", &[1]));
    let synced = fixture.synced;
    assert_eq!(synced, fixture.journal.len(), "the intent is on disk before the call");
    fixture.release();
    fixture.did(&["stage 11", "publish 11 for 1", "start db"]);
    assert_eq!(fixture.synced, synced, "one sync serves all three steps");
    assert_eq!(fixture.calls[0].shape.access_mode, CsiAccessMode::SingleNodeWriter);
}

#[test]
fn each_step_down_waits_for_the_one_before() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    fixture.holds.insert("stop db");
    fixture.order(1, stopped(consumer("db", "data")));
    fixture.volume(11, detaching("data"));
    fixture.did(&["stop db"]);

    let stop = fixture.held.remove(0);
    fixture.holds.insert("unpublish 11 for 1");
    fixture.answer(stop);
    assert_eq!(fixture.status(1).0, Stopping);
    assert!(!fixture.is_unmounted(11));
    fixture.did(&["unpublish 11 for 1"]);

    fixture.release();
    fixture.did(&["unstage 11"]);
    assert!(fixture.is_unmounted(11) && fixture.status(1).0 == Succeeded && fixture.synced == fixture.journal.len());
}

#[test]
fn the_opposite_of_an_unanswered_call_waits_even_after_a_repeat_succeeded() {
    let mut fixture = with_plugin(PluginSpec::default());
    fixture.faults.insert("stage 11", CallError::NoAnswer("timed out".into()));
    fixture.volume(11, attached("data", &[1]));
    fixture.faults.clear();
    fixture.pass(1);
    fixture.order(1, stopped(consumer("db", "data")));
    fixture.volume(11, detaching("data"));
    fixture.pass(123);
    fixture.did(&["stage 11", "stage 11", "publish 11 for 1", "start db", "stop db", "unpublish 11 for 1"]);
    assert_eq!(fixture.volume_reports[&11].waiting.as_ref().unwrap().reason, Reason::Settling);
    fixture.pass(1);
    fixture.did(&["unstage 11"]);
    assert!(fixture.is_unmounted(11));
}

#[test]
fn a_refused_call_is_owed_its_undo_and_not_found_does_not_pay_it() {
    let mut fixture = with_plugin(PluginSpec::default());
    fixture.faults.insert("stage 11", CallError::Answered(Code::InvalidArgument, "bad".into()));
    fixture.faults.insert("unstage 11", CallError::Answered(Code::NotFound, "gone".into()));
    fixture.volume(11, attached("data", &[1]));
    fixture.pass(200);
    assert_eq!(fixture.status(1), (Starting, Some(Reason::MountFailed)));
    fixture.volume(11, detaching("data"));
    fixture.did(&["stage 11", "unstage 11"]);
    assert!(!fixture.is_unmounted(11));

    fixture.faults.clear();
    fixture.pass(1);
    assert!(fixture.is_unmounted(11));
}

#[test]
fn a_restarted_plugin_or_new_flags_end_the_wait_after_a_refusal() {
    let mut fixture = with_plugin(PluginSpec::default());
    fixture.faults.insert("publish 11 for 1", CallError::Answered(Code::InvalidArgument, "bad flag".into()));
    fixture.volume(11, attached("data", &[1]));
    fixture.exit("csi", 1);
    fixture.pass(1);
    fixture.did(&["stage 11", "publish 11 for 1", "start csi", "publish 11 for 1"]);

    fixture.faults.clear();
    fixture.volume(11, VolumeOrder { mount_flags: vec![Sensitive::new("noatime")], ..attached("data", &[1]) });
    fixture.did(&["unpublish 11 for 1", "unstage 11", "stage 11", "publish 11 for 1", "start db"]);
    assert!(!serde_json::to_string(&fixture.journal).unwrap().contains("noatime"));
}

#[test]
fn sharers_get_the_flags_that_the_volume_was_staged_with() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    fixture.order(2, consumer("reader", "data"));
    fixture.volume(11, VolumeOrder { mount_flags: vec![Sensitive::new("noatime")], ..attached("data", &[1, 2]) });
    fixture.did(&["publish 11 for 2", "start reader"]);
    assert_eq!(fixture.calls.last().unwrap().mount_flags, []);
}

#[test]
fn a_hung_call_takes_one_slot_and_no_more_are_made_than_the_plugin_allows() {
    let mut fixture = with_plugin(PluginSpec { max_concurrent_calls: 2, ..PluginSpec::default() });
    fixture.holds.extend(["stage 11", "publish 12 for 2"]);
    for (allocation, volume) in [(1, "data"), (2, "second"), (3, "third")] {
        fixture.order(allocation, consumer(if allocation == 1 { "db" } else { volume }, volume));
        fixture.volume(10 + allocation, attached(volume, &[allocation]));
    }
    fixture.did(&["stage 11", "stage 12", "publish 12 for 2"]);
    let publish = fixture.held.remove(1);
    fixture.answer(publish);
    fixture.run();
    fixture.did(&["start second", "stage 13", "publish 13 for 3", "start third"]);
}

#[test]
fn a_retiring_plugin_only_undoes_and_stays_until_that_is_done() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    fixture.order(PLUGIN, AllocationOrder { retiring: true, ..plugin("csi", PluginSpec::default()) });
    fixture.order(2, consumer("late", "data"));
    fixture.volume(11, attached("data", &[1, 2]));
    assert_eq!(fixture.status(2).1, Some(Reason::NodePluginUnavailable));
    fixture.order(PLUGIN, stopped(plugin("csi", PluginSpec::default())));
    fixture.did(&[]);
    fixture.volume(11, detaching("data"));
    fixture.did(&["stop db", "unpublish 11 for 1", "unstage 11", "stop csi"]);
}

#[test]
fn a_plugin_is_replaced_under_its_consumers_unless_their_mounts_die_with_it() {
    let unmount = ["stop db", "unpublish 11 for 1", "unstage 11"];
    let mount = ["stage 11", "publish 11 for 1", "start db"];
    for (restart_consumers, first, then) in [(false, &[][..], &[][..]), (true, &unmount[..], &mount[..])] {
        let settings = PluginSpec { restart_consumers, ..PluginSpec::default() };
        let mut fixture = Fixture::mounted(settings.clone());
        fixture.order(91, plugin("new", settings.clone()));
        fixture.order(PLUGIN, stopped(plugin("csi", settings)));
        if restart_consumers {
            // The old instance's helpers get a moment after the last unmount.
            fixture.pass(2);
            fixture.did(first);
            fixture.pass(1);
        }
        fixture.did(&[&["stop csi", "start new"], then].concat());
        assert_eq!((fixture.status(1), fixture.reports[&1].tasks[0].failures), ((Running, None), 0));
    }
}

#[test]
fn a_task_is_not_restarted_on_a_mount_that_died_with_its_plugin() {
    let mut fixture = Fixture::mounted(PluginSpec { restart_consumers: true, ..PluginSpec::default() });
    fixture.holds.insert("start csi");
    fixture.exit("csi", 1);
    fixture.exit("db", 1);
    fixture.pass(30);
    fixture.did(&["start csi"]);
    fixture.release();
    fixture.did(&["unpublish 11 for 1", "unstage 11", "stage 11", "publish 11 for 1", "start db"]);
}

#[test]
fn growth_and_usage_are_reported() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    let size = Size::from_bytes(2 << 30);
    fixture.pass(1);
    assert_eq!(fixture.volume_reports[&11].usage.unwrap().total_bytes, 7);
    fixture.volume(11, VolumeOrder { grow_to: Some(size), ..attached("data", &[1]) });
    assert_eq!(fixture.volume_reports.remove(&11).unwrap().grown_to, Some(size));
    let entries = fixture.journal.len();
    fixture.pass(3600);
    fixture.did(&["grow 11 to 2Gi"]);
    assert!(fixture.volume_reports.is_empty() && fixture.journal.len() == entries, "a settled node is silent");
}

#[test]
fn a_plugin_is_replaced_only_between_calls() {
    let mut fixture = with_plugin(PluginSpec::default());
    fixture.holds.insert("stage 11");
    fixture.volume(11, attached("data", &[1]));
    fixture.order(PLUGIN + 1, plugin("next", PluginSpec::default()));
    fixture.order(PLUGIN, stopped(plugin("csi", PluginSpec::default())));
    fixture.did(&["stage 11"]);
    fixture.release();
    fixture.did(&["stop csi", "start next", "publish 11 for 1", "start db"]);
}

#[test]
fn another_driver_is_asked_neither_to_mount_nor_to_unmount() {
    let mut fixture = with_plugin(PluginSpec::default());
    fixture.volume(11, VolumeOrder { provider: "other".into(), ..attached("data", &[1]) });
    fixture.did(&[]);
    assert_eq!(fixture.status(1).1, Some(Reason::IdentityMismatch));

    let mut fixture = Fixture::mounted(PluginSpec::default());
    fixture.volume(11, VolumeOrder { provider: "other".into(), ..attached("data", &[1]) });
    fixture.order(1, stopped(consumer("db", "data")));
    fixture.volume(11, VolumeOrder { provider: "other".into(), ..detaching("data") });
    fixture.did(&["stop db"]);
    assert!(!fixture.is_unmounted(11));
}

#[test]
fn a_mount_does_not_keep_an_instance_of_another_driver_from_making_way() {
    for (restart_consumers, done) in [(false, &["stop csi"][..]), (true, &["stop db", "stop csi"])] {
        let settings = PluginSpec { restart_consumers, ..PluginSpec::default() };
        let mut fixture = Fixture::mounted(settings.clone());
        fixture.volume(11, VolumeOrder { provider: "other".into(), ..attached("data", &[1]) });
        fixture.order(PLUGIN, stopped(plugin("csi", settings)));
        fixture.did(done);
    }
}

#[test]
fn a_disk_that_is_attached_under_another_id_for_the_node_is_not_mounted() {
    let mut fixture = with_plugin(PluginSpec::default());
    let mut order = attached("data", &[1]);
    order.spec.storage_node = StorageNodeId::new("another machine");
    fixture.volume(11, order);
    fixture.did(&[]);
    assert_eq!(fixture.status(1).1, Some(Reason::IdentityMismatch));
}
