use super::{Fixture, PLUGIN, attached, consumer, plugin, stopped, task};
use crate::agent::decide::MountCheck;
use crate::api::{CallError, Code, PluginSpec, Reason};

impl Fixture {
    fn find(&mut self, found: MountCheck) {
        for target in self.node.mounts_to_check() {
            self.node.observe_mount(&target, found.clone());
        }
        self.run();
    }

    fn warning(&self) -> Option<Reason> {
        self.volume_reports[&11].warning.as_ref().map(|warning| warning.reason)
    }
}

#[test]
fn a_mount_that_was_never_writable_is_no_fault() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    fixture.find(MountCheck::ReadOnly);
    assert_eq!(fixture.status(1).1, None);
    fixture.find(MountCheck::Writable);
    fixture.find(MountCheck::ReadOnly);
    assert_eq!(fixture.status(1).1, Some(Reason::MountReadOnly));
    fixture.did(&[]);
}

#[test]
fn a_late_finding_does_not_count_against_a_fresh_mount() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    let old = fixture.node.mounts_to_check().remove(0);
    fixture.find(MountCheck::Dead("gone".into()));
    fixture.did(&["stop db", "unpublish 11 for 1", "unstage 11", "stage 11", "publish 11 for 1", "start db"]);
    fixture.node.observe_mount(&old, MountCheck::Dead("gone".into()));
    assert_eq!(fixture.status(1).1, None);
    fixture.did(&[]);
}

#[test]
fn a_publish_for_another_allocation_does_not_make_a_mount_count_as_fresh() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    let before = fixture.node.mounts_to_check().remove(0);
    fixture.order(2, consumer("web", "data"));
    fixture.volume(11, attached("data", &[1, 2]));
    fixture.did(&["publish 11 for 2", "start web"]);
    assert!(fixture.node.mounts_to_check().contains(&before));
}

#[test]
fn a_restart_stages_afresh_and_an_update_does_not() {
    for (is_update, between) in [(false, &["unstage 11", "stage 11"][..]), (true, &[])] {
        let mut fixture = Fixture::mounted(PluginSpec::default());
        let mut successor = consumer("db", "data");
        if is_update {
            successor.spec.tasks = vec![crate::api::Task { command: vec!["new".into()], ..task("db") }].into();
        }
        // The fixture's runtime knows tasks by name, and must not take the old one for the new.
        fixture.holds.insert("stop db");
        fixture.order(1, stopped(consumer("db", "data")));
        fixture.end("db", 0);
        fixture.order(2, successor);
        fixture.release();
        fixture.volume(11, attached("data", &[2]));
        fixture.pass(1);
        fixture.did(&[&["stop db", "unpublish 11 for 1"], between, &["publish 11 for 2", "start db"]].concat());
    }
}

#[test]
fn a_task_that_outlasts_its_kill_is_said_to_be_blocked_on_the_mount_that_hangs() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    fixture.find(MountCheck::Hung);
    fixture.holds.insert("stop db");
    fixture.order(1, stopped(consumer("db", "data")));
    fixture.pass(task("db").stop_timeout().0.as_secs());
    assert_eq!(fixture.status(1).1, Some(Reason::Stopping));
    fixture.pass(5);
    let wait = fixture.reports[&1].waiting.clone().unwrap();
    assert_eq!(wait.reason, Reason::TaskBlocked);
    assert!(wait.message.contains("volume/data does not answer"), "{}", wait.message);
}

#[test]
fn a_plugin_upgrade_does_not_wait_for_a_consumer_that_is_blocked() {
    let settings = PluginSpec { restart_consumers: true, ..PluginSpec::default() };
    let mut fixture = Fixture::mounted(settings.clone());
    fixture.holds.insert("stop db");
    fixture.order(91, plugin("new", settings.clone()));
    fixture.order(PLUGIN, stopped(plugin("csi", settings)));
    fixture.pass(task("db").stop_timeout().0.as_secs() + 5);
    fixture.did(&["stop db", "stop csi", "start new"]);
}

#[test]
fn a_stop_interrupts_a_start_that_hangs() {
    let mut fixture = Fixture::new();
    fixture.holds.insert("start web");
    let order = super::job("web", vec![task("web")]);
    fixture.order(1, order.clone());
    fixture.pass(30);
    fixture.did(&["start web"]);
    fixture.order(1, stopped(order));
    fixture.pass(2);
    fixture.did(&["interrupt web"; 2]);
}

#[test]
fn the_drivers_warnings_are_reported_and_not_acted_on() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    fixture.abnormal = Some("the export is gone".into());
    fixture.pass(1);
    assert_eq!((fixture.warning(), fixture.status(1).1), (Some(Reason::DriverWarns), None));
    fixture.abnormal = None;
    fixture.faults.insert("measure", CallError::Answered(Code::Internal, "no".into()));
    fixture.pass(36);
    assert_eq!(fixture.warning(), Some(Reason::StatsFailing));
    fixture.faults.clear();
    fixture.pass(30);
    assert_eq!(fixture.warning(), None);
    fixture.did(&[]);

    fixture.holds.insert("start csi");
    fixture.exit("csi", 1);
    fixture.pass(90);
    assert_eq!(fixture.warning(), Some(Reason::StatsFailing), "nothing measures the volume any more");
}

#[test]
fn a_new_link_hears_that_a_fault_has_ended() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    fixture.restart();
    fixture.volume_reports.clear();
    let orders = [(PLUGIN, plugin("csi", PluginSpec::default())), (1, consumer("db", "data"))];
    fixture.faults.insert("measure", CallError::NotSent("no".into()));
    fixture.complete(&orders, &[(11, attached("data", &[1]))]);
    assert_eq!(fixture.volume_reports[&11].mount_fault, None);
}

#[test]
fn the_leader_hears_that_a_fault_has_ended_although_nothing_was_mounted_when_it_asked() {
    let orders = [(PLUGIN, plugin("csi", PluginSpec::default()))];
    let mut fixture = Fixture::new();
    fixture.complete(&orders, &[(11, attached("data", &[]))]);
    assert_eq!(fixture.volume_reports.remove(&11).unwrap().mount_fault, None, "the journal lacked the volume");
    fixture.node.report_all_again();
    fixture.run();
    assert_eq!(fixture.volume_reports[&11].mount_fault, None, "the journal takes writes again");
}

#[test]
fn a_mount_that_keeps_failing_is_a_fault_and_only_an_error_of_the_nodes_own_moves_its_copy() {
    for (code, moves) in [(Code::Internal, true), (Code::Unavailable, false), (Code::InvalidArgument, false)] {
        let mut fixture = Fixture::mounted(PluginSpec::default());
        fixture.faults.insert("stage 11", CallError::Answered(code, "no".into()));
        fixture.find(MountCheck::Gone);
        fixture.pass(60);
        let fault = fixture.volume_reports[&11].mount_fault.as_ref().map(|fault| fault.reason);
        assert_eq!((fault, fixture.reports[&1].mount_refused), (Some(Reason::MountFailed), moves), "{code}");
    }
}

#[test]
fn a_new_context_reaches_all_sharers_when_one_of_them_is_restarted() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    fixture.order(2, consumer("reader", "data"));
    fixture.volume(11, attached("data", &[1, 2]));
    fixture.did(&["publish 11 for 2", "start reader"]);
    let context: crate::api::Strings = [("server".into(), "new".into())].into();
    fixture.volume(11, crate::api::VolumeOrder { context: context.clone(), ..attached("data", &[1, 2]) });
    fixture.did(&[]);
    fixture.order(2, stopped(consumer("reader", "data")));
    assert_eq!((fixture.log.last().unwrap().as_str(), &fixture.calls.last().unwrap().context), ("start db", &context));
}
