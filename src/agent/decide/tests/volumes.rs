use AllocationPhase::*;

use super::*;

fn with_plugin(settings: PluginSpec) -> Bench {
    let mut bench = Bench::new();
    bench.order(PLUGIN, plugin("csi", settings));
    bench.order(1, consumer("db", "data"));
    bench.did(&["start csi"]);
    bench
}

#[test]
fn a_task_starts_only_on_a_volume_that_is_granted_attached_and_mounted() {
    let mut bench = with_plugin(PluginSpec::default());
    for order in [attached("data", &[7]), VolumeOrder { phase: AttachmentPhase::Attaching, ..attached("data", &[1]) }] {
        bench.volume(11, order);
        assert_eq!(bench.status(1), (Pending, Some(Reason::WaitingForAttachment)));
    }
    bench.holds.insert("stage 11");
    bench.volume(11, attached("data", &[1]));
    let synced = bench.synced;
    assert_eq!(synced, bench.journal.len(), "the intent is on disk before the call");
    bench.release();
    bench.did(&["stage 11", "publish 11 for 1", "start db"]);
    assert_eq!(bench.synced, synced, "one sync serves all three steps");
    assert_eq!(bench.calls[0].shape.access_mode, CsiAccessMode::SingleNodeWriter);
}

#[test]
fn each_step_down_waits_for_the_one_before() {
    let mut bench = Bench::mounted(PluginSpec::default());
    bench.holds.insert("stop db");
    bench.order(1, stopped(consumer("db", "data")));
    bench.volume(11, detaching("data"));
    bench.did(&["stop db"]);

    let stop = bench.held.remove(0);
    bench.holds.insert("unpublish 11 for 1");
    bench.answer(stop);
    assert_eq!(bench.status(1).0, Stopping);
    assert!(!bench.is_unmounted(11));
    bench.did(&["unpublish 11 for 1"]);

    bench.release();
    bench.did(&["unstage 11"]);
    assert!(bench.is_unmounted(11) && bench.status(1).0 == Succeeded && bench.synced == bench.journal.len());
}

#[test]
fn the_opposite_of_an_unanswered_call_waits_even_after_a_repeat_succeeded() {
    let mut bench = with_plugin(PluginSpec::default());
    bench.faults.insert("stage 11", CallError::NoAnswer("timed out".into()));
    bench.volume(11, attached("data", &[1]));
    bench.faults.clear();
    bench.pass(1);
    bench.order(1, stopped(consumer("db", "data")));
    bench.volume(11, detaching("data"));
    bench.pass(123);
    bench.did(&["stage 11", "stage 11", "publish 11 for 1", "start db", "stop db", "unpublish 11 for 1"]);
    assert_eq!(bench.volume_reports[&11].waiting.as_ref().unwrap().reason, Reason::Settling);
    bench.pass(1);
    bench.did(&["unstage 11"]);
    assert!(bench.is_unmounted(11));
}

#[test]
fn a_refused_call_is_owed_its_undo_and_not_found_does_not_pay_it() {
    let mut bench = with_plugin(PluginSpec::default());
    bench.faults.insert("stage 11", CallError::Answered(Code::InvalidArgument, "bad".into()));
    bench.faults.insert("unstage 11", CallError::Answered(Code::NotFound, "gone".into()));
    bench.volume(11, attached("data", &[1]));
    bench.pass(200);
    assert_eq!(bench.status(1), (Starting, Some(Reason::MountFailed)));
    bench.volume(11, detaching("data"));
    bench.did(&["stage 11", "unstage 11"]);
    assert!(!bench.is_unmounted(11));

    bench.faults.clear();
    bench.pass(1);
    assert!(bench.is_unmounted(11));
}

#[test]
fn a_restarted_plugin_or_new_flags_end_the_wait_after_a_refusal() {
    let mut bench = with_plugin(PluginSpec::default());
    bench.faults.insert("publish 11 for 1", CallError::Answered(Code::InvalidArgument, "bad flag".into()));
    bench.volume(11, attached("data", &[1]));
    bench.exit("csi", 1);
    bench.pass(1);
    bench.did(&["stage 11", "publish 11 for 1", "start csi", "publish 11 for 1"]);

    bench.faults.clear();
    bench.volume(11, VolumeOrder { mount_flags: vec![Sensitive::new("noatime")], ..attached("data", &[1]) });
    bench.did(&["unpublish 11 for 1", "unstage 11", "stage 11", "publish 11 for 1", "start db"]);
    assert!(!serde_json::to_string(&bench.journal).unwrap().contains("noatime"));
}

#[test]
fn sharers_get_the_flags_that_the_volume_was_staged_with() {
    let mut bench = Bench::mounted(PluginSpec::default());
    bench.order(2, consumer("reader", "data"));
    bench.volume(11, VolumeOrder { mount_flags: vec![Sensitive::new("noatime")], ..attached("data", &[1, 2]) });
    bench.did(&["publish 11 for 2", "start reader"]);
    assert_eq!(bench.calls.last().unwrap().mount_flags, []);
}

#[test]
fn a_hung_call_takes_one_slot_and_no_more_are_made_than_the_plugin_allows() {
    let mut bench = with_plugin(PluginSpec { max_concurrent_calls: 2, ..PluginSpec::default() });
    bench.holds.extend(["stage 11", "publish 12 for 2"]);
    for (user, volume) in [(1, "data"), (2, "second"), (3, "third")] {
        bench.order(user, consumer(if user == 1 { "db" } else { volume }, volume));
        bench.volume(10 + user, attached(volume, &[user]));
    }
    bench.did(&["stage 11", "stage 12", "publish 12 for 2"]);
    let publish = bench.held.remove(1);
    bench.answer(publish);
    bench.run();
    bench.did(&["start second", "stage 13", "publish 13 for 3", "start third"]);
}

#[test]
fn a_retiring_plugin_only_undoes_and_stays_until_that_is_done() {
    let mut bench = Bench::mounted(PluginSpec::default());
    bench.order(PLUGIN, AllocationOrder { retiring: true, ..plugin("csi", PluginSpec::default()) });
    bench.order(2, consumer("late", "data"));
    bench.volume(11, attached("data", &[1, 2]));
    assert_eq!(bench.status(2).1, Some(Reason::NodePluginUnavailable));
    bench.order(PLUGIN, stopped(plugin("csi", PluginSpec::default())));
    bench.did(&[]);
    bench.volume(11, detaching("data"));
    bench.did(&["stop db", "unpublish 11 for 1", "unstage 11", "stop csi"]);
}

#[test]
fn a_plugin_is_replaced_under_its_consumers_unless_their_mounts_die_with_it() {
    let remount = ["stop db", "unpublish 11 for 1", "unstage 11", "stage 11", "publish 11 for 1", "start db"];
    for (restart_consumers, then) in [(false, &[][..]), (true, &remount[..])] {
        let settings = PluginSpec { restart_consumers, ..PluginSpec::default() };
        let mut bench = Bench::mounted(settings.clone());
        bench.order(91, plugin("new", settings.clone()));
        bench.order(PLUGIN, stopped(plugin("csi", settings)));
        bench.did(&[&["stop csi", "start new"], then].concat());
        assert_eq!((bench.status(1), bench.reports[&1].tasks[0].failures), ((Running, None), 0));
    }
}

#[test]
fn a_task_is_not_restarted_on_a_mount_that_died_with_its_plugin() {
    let mut bench = Bench::mounted(PluginSpec { restart_consumers: true, ..PluginSpec::default() });
    bench.holds.insert("start csi");
    bench.exit("csi", 1);
    bench.exit("db", 1);
    bench.pass(30);
    bench.did(&["start csi"]);
    bench.release();
    bench.did(&["unpublish 11 for 1", "unstage 11", "stage 11", "publish 11 for 1", "start db"]);
}

#[test]
fn growth_and_usage_are_reported() {
    let mut bench = Bench::mounted(PluginSpec::default());
    let size = Size::from_bytes(2 << 30);
    bench.pass(1);
    assert_eq!(bench.volume_reports[&11].usage.unwrap().total_bytes, 7);
    bench.volume(11, VolumeOrder { grow_to: Some(size), ..attached("data", &[1]) });
    assert_eq!(bench.volume_reports.remove(&11).unwrap().grown_to, Some(size));
    let entries = bench.journal.len();
    bench.pass(3600);
    bench.did(&["grow 11 to 2Gi"]);
    assert!(bench.volume_reports.is_empty() && bench.journal.len() == entries, "a settled node is silent");
}

#[test]
fn a_plugin_is_replaced_only_between_calls() {
    let mut bench = with_plugin(PluginSpec::default());
    bench.holds.insert("stage 11");
    bench.volume(11, attached("data", &[1]));
    bench.order(PLUGIN + 1, plugin("next", PluginSpec::default()));
    bench.order(PLUGIN, stopped(plugin("csi", PluginSpec::default())));
    bench.did(&["stage 11"]);
    bench.release();
    bench.did(&["stop csi", "start next", "publish 11 for 1", "start db"]);
}

#[test]
fn another_driver_is_asked_neither_to_mount_nor_to_unmount() {
    let mut bench = with_plugin(PluginSpec::default());
    bench.volume(11, VolumeOrder { provider: "other".into(), ..attached("data", &[1]) });
    bench.did(&[]);
    assert_eq!(bench.status(1).1, Some(Reason::IdentityMismatch));

    let mut bench = Bench::mounted(PluginSpec::default());
    bench.volume(11, VolumeOrder { provider: "other".into(), ..attached("data", &[1]) });
    bench.order(1, stopped(consumer("db", "data")));
    bench.volume(11, VolumeOrder { provider: "other".into(), ..detaching("data") });
    bench.did(&["stop db"]);
    assert!(!bench.is_unmounted(11));
}

#[test]
fn a_disk_that_is_attached_under_another_id_for_the_node_is_not_mounted() {
    let mut bench = with_plugin(PluginSpec::default());
    let mut order = attached("data", &[1]);
    order.spec.storage_node = "another machine".into();
    bench.volume(11, order);
    bench.did(&[]);
    assert_eq!(bench.status(1).1, Some(Reason::IdentityMismatch));
}
