use super::{Fixture, PLUGIN, attached, consumer, detaching, job, plugin, stopped, task, uid};
use crate::agent::decide::node_state::NodeState;
use crate::api::{AllocationOrder, AllocationPhase, CallError, Code, Orders, PluginSpec, Term, Up};

fn csi() -> (u128, AllocationOrder) {
    (PLUGIN, plugin("csi", PluginSpec::default()))
}

fn same_orders(fixture: &mut Fixture) {
    fixture.complete(&[csi(), (1, consumer("db", "data"))], &[(11, attached("data", &[1]))]);
}

#[test]
fn a_restarted_agent_adopts_all_and_reports_what_it_did_before() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    let before = std::mem::take(&mut fixture.reports);
    fixture.restart();
    same_orders(&mut fixture);
    fixture.did(&[]);
    assert_eq!(fixture.reports, before);
}

#[test]
fn abridged_orders_leave_a_node_as_whole_ones_would() {
    let web = |name| job(name, vec![task(name)]);
    let offline = |name| AllocationOrder { start_offline: true, ..web(name) };
    let before = [(1, web("same")), (2, web("stops")), (3, web("goes")), (4, offline("loses")), (5, web("gains"))];
    let after =
        [(1, web("same")), (2, stopped(web("stops"))), (4, web("loses")), (5, offline("gains")), (6, web("new"))];
    let outcome = |is_abridged: bool| {
        let mut fixture = Fixture::new();
        fixture.complete(&before, &[]);
        fixture.restart();
        fixture.reports.clear();
        let allocations = after.iter().map(|(number, order)| (uid(*number), Some(order.clone()))).collect();
        let mut orders = Orders { complete: true, allocations, ..Orders::default() };
        if is_abridged {
            orders.abridge(&fixture.node.allocations().collect());
            assert_eq!(orders.bare, [uid(1), uid(4)]);
            assert!(Orders { bare: orders.bare.clone(), ..Orders::default() }.bear_on_records());
        }
        assert!(fixture.node.welcome(Term::default()));
        fixture.obey(orders);
        (fixture.node.entries(), fixture.reports, fixture.log)
    };
    assert_eq!(outcome(true), outcome(false));
}

#[test]
fn a_node_that_may_soon_forget_an_allocation_asks_for_whole_orders() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    assert!(fixture.node.keeps_specs());
    fixture.holds.insert("stop db");
    fixture.order(1, None);
    assert!(!fixture.node.keeps_specs());
}

#[test]
fn a_task_with_a_volume_restarts_without_a_link_but_not_before_the_first() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    fixture.restart();
    fixture.exit("db", 1);
    fixture.pass(60);
    fixture.did(&[]);
    same_orders(&mut fixture);
    fixture.exit("db", 1);
    fixture.pass(1);
    fixture.did(&["start db", "start db"]);
}

#[test]
fn after_a_power_cut_plugins_start_and_volumes_are_mounted_again_before_their_tasks() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    fixture.power_cut();
    fixture.did(&["start csi"]);
    same_orders(&mut fixture);
    fixture.did(&["stage 11", "publish 11 for 1", "start db"]);
}

#[test]
fn a_plugin_that_mounts_nothing_after_a_power_cut_is_taken_through_the_undo_first() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    fixture.synced = fixture.journal.len();
    fixture.power_cut();
    fixture.did(&["start csi"]);
    fixture.mounts_nothing = true;
    same_orders(&mut fixture);
    fixture.did(&["stage 11", "unpublish 11 for 1", "unstage 11", "stage 11", "publish 11 for 1", "start db"]);
}

#[test]
fn a_call_in_flight_at_a_crash_may_still_land_but_not_after_a_power_cut() {
    for is_power_cut in [false, true] {
        let mut fixture = Fixture::new();
        fixture.holds.insert("publish 11 for 1");
        same_orders(&mut fixture);
        if is_power_cut {
            fixture.power_cut()
        } else {
            fixture.restart()
        }
        fixture.log.clear();
        fixture.complete(&[csi()], &[(11, detaching("data"))]);
        assert_eq!(fixture.is_unmounted(11), is_power_cut);
        fixture.pass(125);
        fixture.did(&["unpublish 11 for 1", "remove db", "unstage 11"]);
    }
}

#[test]
fn orphans_are_cleaned_up_in_order_with_their_plugin_last() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    fixture.holds.insert("stop db");
    fixture.complete(&[], &[]);
    fixture.exit("csi", 1);
    fixture.pass(1);
    fixture.release();
    fixture.did(&["stop db", "start csi", "unpublish 11 for 1", "remove db", "unstage 11", "stop csi", "remove csi"]);
    assert_eq!(NodeState::from_journal(fixture.journal, "0").entries().len(), 1);
}

#[test]
fn a_node_that_comes_back_cleans_up_before_it_starts_a_task_with_a_volume() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    fixture.holds.insert("stop db");
    let again = consumer("again", "data");
    let other = consumer("other", "logs");
    fixture.complete(&[csi(), (2, again), (3, other)], &[(10, attached("data", &[2])), (13, attached("logs", &[3]))]);
    fixture.did(&["stop db", "stage 13", "publish 13 for 3"]);
    fixture.release();
    fixture.did(&[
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
    let mut fixture = Fixture::mounted(PluginSpec::default());
    assert!(fixture.node.welcome(Term { epoch: 1, leadership: 1 }));
    fixture.volume(11, attached("data", &[5]));
    fixture.did(&[]);
    fixture.power_cut();
    assert!(!fixture.node.welcome(Term { epoch: 0, leadership: 9 }), "an older leader is refused");
}

#[test]
fn a_volume_that_will_not_come_off_holds_up_its_disk_only_for_a_while() {
    for abandoned in [false, true] {
        let mut fixture = Fixture::mounted(PluginSpec::default());
        fixture.faults.insert("unpublish 11 for 1", CallError::Answered(Code::NotFound, "gone".into()));
        fixture.order(1, stopped(consumer("db", "data")));
        let mut order = detaching("data");
        order.spec.abandoned = abandoned;
        fixture.volume(11, order);
        fixture.volume(11, None);
        assert_eq!(fixture.status(1).0.is_finished(), abandoned);
        fixture.pass(3600);
        assert!(fixture.status(1).0.is_finished() && fixture.log.len() < 30, "{:?}", fixture.log);

        fixture.log.clear();
        fixture.order(2, consumer("again", "data"));
        fixture.volume(12, attached("data", &[2]));
        fixture.pass(3600);
        fixture.did(&["stage 12", "publish 12 for 2", "start again"]);
    }
}

#[test]
fn a_wind_down_goes_in_order_finishes_nothing_and_is_resumed() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    fixture.node.wind_down();
    assert_eq!(fixture.node.remaining(), ["allocation default/db", "allocation default/csi", "volume default/data"]);
    fixture.run();
    fixture.did(&["stop db", "unpublish 11 for 1", "unstage 11"]);
    assert!(fixture.node.has_only_plugins_left());
    fixture.node.release_plugins();
    fixture.run();
    fixture.did(&["stop csi"]);
    assert!(fixture.node.remaining().is_empty() && !fixture.node.is_busy());
    let Some(Up::Reports { allocations, .. }) = fixture.node.take_wind_down_reports(true) else {
        panic!("nothing is told")
    };
    assert!(fixture.node.take_wind_down_reports(true).is_none());
    assert_eq!(allocations.iter().map(|report| report.phase).collect::<Vec<_>>(), [AllocationPhase::Pending; 2]);

    fixture.restart();
    same_orders(&mut fixture);
    fixture.did(&["start csi", "stage 11", "publish 11 for 1", "start db"]);
}

#[test]
fn a_node_that_stood_down_mounts_nothing_on_the_orders_from_before() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    fixture.node.wind_down();
    fixture.run();
    fixture.did(&["stop db", "unpublish 11 for 1", "unstage 11"]);
    fixture.node.resume();
    fixture.run();
    fixture.pass(60);
    fixture.did(&[]);
    same_orders(&mut fixture);
    fixture.did(&["stage 11", "publish 11 for 1", "start db"]);
}
