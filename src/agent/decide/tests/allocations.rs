use AllocationPhase::{Failed, Pending, Running, Starting, Stopping, Succeeded};

use super::{Fixture, PLUGIN, job, plugin, stopped, task, uid};
use crate::agent::decide::plugin_state::Health;
use crate::agent::decide::task::TaskNews;
use crate::api::{
    AllocationOrder, AllocationPhase, CallError, Check, JobType, PluginSpec, Port, Reason, SecretData, SecretKey,
    Sensitive, Task,
};

#[test]
fn init_tasks_finish_in_order_before_the_rest_start() {
    let init = |name| Task { init: true, ..task(name) };
    let mut fixture = Fixture::new();
    fixture.order(1, job("web", vec![task("main"), init("first"), init("second"), task("side")]));
    fixture.did(&["start first"]);
    fixture.exit("first", 0);
    fixture.exit("second", 1);
    fixture.pass(1);
    fixture.did(&["start second", "start second"]);
    fixture.exit("second", 0);
    fixture.did(&["start main", "start side"]);
    assert_eq!(fixture.status(1), (Running, None));
    assert_eq!(fixture.node.next_due(), None);
}

#[test]
fn restarts_back_off_until_the_order_changes_or_a_run_lasts() {
    let mut fixture = Fixture::new();
    let mut order = job("web", vec![task("web")]);
    fixture.order(1, order.clone());
    for _ in 0..12 {
        fixture.exit("web", 1);
        fixture.now = fixture.node.next_due().unwrap();
        fixture.run();
    }
    fixture.log.clear();
    fixture.exit("web", 3);
    fixture.pass(59);
    fixture.did(&[]);
    assert_eq!(fixture.status(1), (Starting, Some(Reason::CrashLoop)));
    let status = &fixture.reports[&1].tasks[0];
    assert_eq!((status.restarts, status.failures, status.exit_code), (12, 13, Some(3)));

    order.secrets.insert("new".into(), SecretData::new());
    fixture.order(1, order);
    fixture.did(&["start web"]);
    fixture.pass(10);
    assert_eq!(fixture.reports[&1].tasks[0].failures, 0);
}

#[test]
fn a_batch_ends_with_its_tasks_and_one_failure_stops_the_others() {
    for (code, phase, steps) in [(0, Succeeded, &[][..]), (2, Failed, &["stop b"][..])] {
        let mut order = job("backup", vec![task("a"), task("b")]);
        order.spec.r#type = JobType::Batch;
        let mut fixture = Fixture::new();
        fixture.order(1, order.clone());
        fixture.did(&["start a", "start b"]);
        fixture.exit("a", code);
        fixture.exit("b", 0);
        fixture.power_cut();
        fixture.complete(&[(1, order)], &[]);
        fixture.did(steps);
        assert_eq!(fixture.status(1), (phase, Some(Reason::Finished)));
    }
}

#[test]
fn a_batch_that_cannot_start_fails_with_the_cause_while_a_service_keeps_trying() {
    for (r#type, phase) in [(JobType::Batch, Failed), (JobType::Service, AllocationPhase::Starting)] {
        let mut order = job("backup", vec![task("a")]);
        order.spec.r#type = r#type;
        let mut fixture = Fixture::new();
        fixture.faults.insert("start a", CallError::NotSent("no".into()));
        fixture.order(1, order);
        fixture.pass(10);
        assert_eq!(fixture.status(1), (AllocationPhase::Starting, Some(Reason::StartFailed)));
        fixture.pass(5);
        assert_eq!(fixture.status(1).0, phase);
        assert_eq!(fixture.reports[&1].waiting.as_ref().unwrap().message, "task a could not be started: no");
    }
}

#[test]
fn a_plugin_that_is_told_to_stop_first_answers_the_leaders_calls() {
    let mut fixture = Fixture::new();
    let order = plugin("csi", PluginSpec::default());
    fixture.order(PLUGIN, order.clone());
    fixture.node.begin_controller_call(uid(PLUGIN));
    fixture.order(PLUGIN, stopped(order));
    fixture.pass(60);
    fixture.did(&["start csi"]);
    fixture.node.end_controller_call(uid(PLUGIN));
    fixture.run();
    fixture.did(&["stop csi"]);
}

#[test]
fn a_successor_pulls_but_does_not_start_while_its_predecessor_lives() {
    let with_port = |name| Task { ports: vec![Port { port: 80, ..Port::default() }], ..task(name) };
    let image = |mut order: AllocationOrder| {
        std::sync::Arc::make_mut(&mut order.spec.tasks)[0].image = Some("image".into());
        order
    };
    for (old, new) in [
        (job("web", vec![task("old")]), job("web", vec![task("new")])),
        (job("one", vec![with_port("old")]), job("other", vec![with_port("new")])),
        (plugin("old", PluginSpec::default()), plugin("new", PluginSpec::default())),
    ] {
        let mut fixture = Fixture::new();
        fixture.order(2, old.clone());
        fixture.order(1, image(new));
        fixture.holds.insert("stop old");
        fixture.order(2, stopped(old));
        fixture.did(&["start old", "pull new", "stop old"]);
        assert_eq!(fixture.status(1), (Pending, Some(Reason::WaitingForPredecessor)));
        assert_eq!(fixture.status(2).0, Stopping);
        fixture.release();
        fixture.did(&["start new"]);
    }
}

#[test]
fn a_task_waits_for_its_secret_and_the_journal_never_holds_it() {
    let secret_env = [("PASSWORD".into(), SecretKey { secret: "db".into(), key: "password".into() })].into();
    let mut order = job("db", vec![Task { secret_env, ..task("db") }]);
    let mut fixture = Fixture::new();
    fixture.order(1, order.clone());
    assert_eq!(fixture.status(1).1, Some(Reason::SecretMissing));
    fixture.did(&[]);
    order.secrets.insert("db".into(), [("password".into(), Sensitive::new("hunter2"))].into());
    fixture.order(1, order);
    fixture.did(&["start db"]);
    assert!(!serde_json::to_string(&(fixture.node.entries(), fixture.journal)).unwrap().contains("hunter2"));
}

#[test]
fn a_stop_finishes_what_never_started_and_cuts_a_pull_short() {
    let order = job("web", vec![Task { image: Some("image".into()), ..task("web") }]);
    let mut fixture = Fixture::new();
    fixture.order(2, stopped(job("unknown", vec![task("unknown")])));
    fixture.holds.insert("pull web");
    fixture.order(1, order.clone());
    fixture.order(1, stopped(order.clone()));
    fixture.release();
    fixture.order(1, order);
    fixture.did(&["pull web", "cancel pull web"]);
    assert_eq!([fixture.status(1).0, fixture.status(2).0], [Succeeded; 2]);
}

#[test]
fn a_failed_start_is_shown_and_retried() {
    let mut fixture = Fixture::new();
    fixture.faults.insert("start web", CallError::NotSent(String::new()));
    fixture.order(1, job("web", vec![task("web")]));
    assert_eq!(fixture.status(1), (Starting, Some(Reason::StartFailed)));
    fixture.faults.clear();
    fixture.pass(1);
    fixture.did(&["start web", "start web"]);
    assert_eq!(fixture.status(1), (Running, None));
}

#[test]
fn checks_decide_readiness_and_restarts() {
    let mut fixture = Fixture::new();
    fixture.order(1, job("web", vec![Task { readiness: Some(Check::default()), ..task("web") }]));
    assert_eq!(fixture.status(1), (Running, Some(Reason::Starting)));
    fixture.tell("web", TaskNews::Readiness(Ok(())));
    assert_eq!(fixture.status(1), (Running, None));
    fixture.tell("web", TaskNews::Readiness(Err("refused".into())));
    assert_eq!(fixture.status(1), (Running, Some(Reason::CheckFailing)));
    fixture.tell("web", TaskNews::Dead("refused".into()));
    fixture.pass(1);
    fixture.did(&["start web", "stop web", "start web"]);
}

#[test]
fn a_silent_plugin_is_restarted_but_one_that_says_it_is_not_ready_is_left_be() {
    let mut fixture = Fixture::new();
    fixture.order(PLUGIN, plugin("csi", PluginSpec::default()));
    fixture.tell("csi", TaskNews::Plugin(Health::NotReady));
    fixture.pass(600);
    fixture.tell("csi", TaskNews::Plugin(Health::Failing("timed out".into())));
    assert_eq!(fixture.status(PLUGIN), (Running, Some(Reason::PluginUnhealthy)));
    fixture.pass(59);
    fixture.did(&["start csi"]);
    fixture.pass(2);
    fixture.did(&["stop csi", "start csi"]);
    assert!(fixture.reports[&PLUGIN].plugin.as_ref().unwrap().healthy);
}
