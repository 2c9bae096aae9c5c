use super::*;

fn csi() -> (u128, AllocationOrder) {
    (PLUGIN, plugin("csi", PluginSpec::default()))
}

fn same_orders(bench: &mut Bench) {
    bench.complete(&[csi(), (1, consumer("db", "data"))], &[(11, attached("data", &[1]))]);
}

#[test]
fn a_restarted_agent_adopts_all_and_reports_what_it_did_before() {
    let mut bench = Bench::mounted(PluginSpec::default());
    let before = std::mem::take(&mut bench.reports);
    bench.restart();
    same_orders(&mut bench);
    bench.did(&[]);
    assert_eq!(bench.reports, before);
}

#[test]
fn a_task_with_a_volume_restarts_without_a_link_but_not_before_the_first() {
    let mut bench = Bench::mounted(PluginSpec::default());
    bench.restart();
    bench.exit("db", 1);
    bench.pass(60);
    bench.did(&[]);
    same_orders(&mut bench);
    bench.exit("db", 1);
    bench.pass(1);
    bench.did(&["start db", "start db"]);
}

#[test]
fn after_a_power_cut_plugins_start_and_volumes_are_mounted_again_before_their_tasks() {
    let mut bench = Bench::mounted(PluginSpec::default());
    bench.power_cut();
    bench.did(&["start csi"]);
    same_orders(&mut bench);
    bench.did(&["stage 11", "publish 11 for 1", "start db"]);
}

#[test]
fn a_plugin_that_mounts_nothing_after_a_power_cut_is_taken_through_the_undo_first() {
    let mut bench = Bench::mounted(PluginSpec::default());
    bench.synced = bench.journal.len();
    bench.power_cut();
    bench.did(&["start csi"]);
    bench.mounts_nothing = true;
    same_orders(&mut bench);
    bench.did(&["stage 11", "unpublish 11 for 1", "unstage 11", "stage 11", "publish 11 for 1", "start db"]);
}

#[test]
fn a_call_in_flight_at_a_crash_may_still_land_but_not_after_a_power_cut() {
    for is_power_cut in [false, true] {
        let mut bench = Bench::new();
        bench.holds.insert("publish 11 for 1");
        same_orders(&mut bench);
        if is_power_cut {
            bench.power_cut()
        } else {
            bench.restart()
        }
        bench.log.clear();
        bench.complete(&[csi()], &[(11, detaching("data"))]);
        assert_eq!(bench.is_unmounted(11), is_power_cut);
        bench.pass(125);
        bench.did(&["unpublish 11 for 1", "remove db", "unstage 11"]);
    }
}

#[test]
fn orphans_are_cleaned_up_in_order_with_their_plugin_last() {
    let mut bench = Bench::mounted(PluginSpec::default());
    bench.holds.insert("stop db");
    bench.complete(&[], &[]);
    bench.exit("csi", 1);
    bench.pass(1);
    bench.release();
    bench.did(&["stop db", "start csi", "unpublish 11 for 1", "remove db", "unstage 11", "stop csi", "remove csi"]);
    assert_eq!(Node::from_journal(bench.journal, "0").entries().len(), 1);
}

#[test]
fn a_node_that_comes_back_cleans_up_before_it_starts_a_task_with_a_volume() {
    let mut bench = Bench::mounted(PluginSpec::default());
    bench.holds.insert("stop db");
    let (again, other) = (consumer("again", "data"), consumer("other", "logs"));
    bench.complete(&[csi(), (2, again), (3, other)], &[(10, attached("data", &[2])), (13, attached("logs", &[3]))]);
    bench.did(&["stop db", "stage 13", "publish 13 for 3"]);
    bench.release();
    bench.did(&[
        "unpublish 11 for 1",
        "remove db",
        "unstage 11",
        "stage 10",
        "start other",
        "publish 10 for 2",
        "start again",
    ]);
}

#[test]
fn orders_that_are_not_complete_take_nothing_away() {
    let mut bench = Bench::mounted(PluginSpec::default());
    assert!(bench.node.welcome(Term { epoch: 1, leadership: 1 }));
    bench.volume(11, attached("data", &[5]));
    bench.did(&[]);
    bench.power_cut();
    assert!(!bench.node.welcome(Term { epoch: 0, leadership: 9 }), "an older leader is refused");
}

#[test]
fn a_volume_that_will_not_come_off_holds_up_its_disk_only_for_a_while() {
    for abandoned in [false, true] {
        let mut bench = Bench::mounted(PluginSpec::default());
        bench.faults.insert("unpublish 11 for 1", CallError::Answered(Code::NotFound, "gone".into()));
        bench.order(1, stopped(consumer("db", "data")));
        let mut order = detaching("data");
        order.spec.abandoned = abandoned;
        bench.volume(11, order);
        bench.volume(11, None);
        assert_eq!(bench.status(1).0.is_finished(), abandoned);
        bench.pass(3600);
        assert!(bench.status(1).0.is_finished() && bench.log.len() < 30, "{:?}", bench.log);

        bench.log.clear();
        bench.order(2, consumer("again", "data"));
        bench.volume(12, attached("data", &[2]));
        bench.pass(3600);
        bench.did(&["stage 12", "publish 12 for 2", "start again"]);
    }
}

#[test]
fn a_wind_down_goes_in_order_finishes_nothing_and_is_resumed() {
    let mut bench = Bench::mounted(PluginSpec::default());
    bench.node.wind_down();
    assert_eq!(bench.node.remaining(), ["allocation default/db", "allocation default/csi", "volume default/data"]);
    bench.run();
    bench.did(&["stop db", "unpublish 11 for 1", "unstage 11"]);
    assert!(bench.node.has_only_plugins_left());
    bench.node.release_plugins();
    bench.run();
    bench.did(&["stop csi"]);
    assert!(bench.node.remaining().is_empty() && !bench.node.is_busy());
    let [Up::Reports { allocations, .. }] = &bench.node.last_reports()[..] else { panic!("one message is enough") };
    assert_eq!(allocations.iter().map(|report| report.phase).collect::<Vec<_>>(), [AllocationPhase::Pending; 2]);

    bench.restart();
    same_orders(&mut bench);
    bench.did(&["start csi", "stage 11", "publish 11 for 1", "start db"]);
}

#[test]
fn a_node_that_stood_down_mounts_nothing_on_the_orders_from_before() {
    let mut bench = Bench::mounted(PluginSpec::default());
    bench.node.wind_down();
    bench.run();
    bench.did(&["stop db", "unpublish 11 for 1", "unstage 11"]);
    bench.node.resume();
    bench.run();
    bench.pass(60);
    bench.did(&[]);
    same_orders(&mut bench);
    bench.did(&["stage 11", "publish 11 for 1", "start db"]);
}
