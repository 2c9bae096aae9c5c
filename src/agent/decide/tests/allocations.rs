use AllocationPhase::*;

use super::*;

#[test]
fn init_tasks_finish_in_order_before_the_rest_start() {
    let init = |name| Task { init: true, ..task(name) };
    let mut bench = Bench::new();
    bench.order(1, job("web", vec![task("main"), init("first"), init("second"), task("side")]));
    bench.did(&["start first"]);
    bench.exit("first", 0);
    bench.exit("second", 1);
    bench.pass(1);
    bench.did(&["start second", "start second"]);
    bench.exit("second", 0);
    bench.did(&["start main", "start side"]);
    assert_eq!(bench.status(1), (Running, None));
    assert_eq!(bench.node.next_due(), None);
}

#[test]
fn restarts_back_off_until_the_order_changes_or_a_run_lasts() {
    let mut bench = Bench::new();
    let mut order = job("web", vec![task("web")]);
    bench.order(1, order.clone());
    for _ in 0..12 {
        bench.exit("web", 1);
        bench.now = bench.node.next_due().unwrap();
        bench.run();
    }
    bench.log.clear();
    bench.exit("web", 3);
    bench.pass(59);
    bench.did(&[]);
    assert_eq!(bench.status(1), (Starting, Some(Reason::CrashLoop)));
    let status = &bench.reports[&1].tasks[0];
    assert_eq!((status.restarts, status.failures, status.exit_code), (12, 13, Some(3)));

    order.secrets.insert("new".into(), SecretData::new());
    bench.order(1, order);
    bench.did(&["start web"]);
    bench.pass(10);
    assert_eq!(bench.reports[&1].tasks[0].failures, 0);
}

#[test]
fn a_batch_ends_with_its_tasks_and_one_failure_stops_the_others() {
    for (code, phase, steps) in [(0, Succeeded, &[][..]), (2, Failed, &["stop b"][..])] {
        let mut order = job("backup", vec![task("a"), task("b")]);
        order.spec.r#type = JobType::Batch;
        let mut bench = Bench::new();
        bench.order(1, order.clone());
        bench.did(&["start a", "start b"]);
        bench.exit("a", code);
        bench.exit("b", 0);
        bench.power_cut();
        bench.complete(&[(1, order)], &[]);
        bench.did(steps);
        assert_eq!(bench.status(1), (phase, Some(Reason::Finished)));
    }
}

#[test]
fn a_batch_that_cannot_start_fails_with_the_cause_while_a_service_keeps_trying() {
    for (r#type, phase) in [(JobType::Batch, Failed), (JobType::Service, AllocationPhase::Starting)] {
        let mut order = job("backup", vec![task("a")]);
        order.spec.r#type = r#type;
        let mut bench = Bench::new();
        bench.faults.insert("start a", CallError::NotSent("no".into()));
        bench.order(1, order);
        bench.pass(10);
        assert_eq!(bench.status(1), (AllocationPhase::Starting, Some(Reason::StartFailed)));
        bench.pass(5);
        assert_eq!(bench.status(1).0, phase);
        assert_eq!(bench.reports[&1].waiting.as_ref().unwrap().message, "task a could not be started: no");
    }
}

#[test]
fn a_plugin_that_is_told_to_stop_first_answers_the_leaders_calls() {
    let (mut bench, order) = (Bench::new(), plugin("csi", PluginSpec::default()));
    bench.order(PLUGIN, order.clone());
    bench.node.begin_controller_call(uid(PLUGIN));
    bench.order(PLUGIN, stopped(order));
    bench.pass(60);
    bench.did(&["start csi"]);
    bench.node.end_controller_call(uid(PLUGIN));
    bench.run();
    bench.did(&["stop csi"]);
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
        let mut bench = Bench::new();
        bench.order(2, old.clone());
        bench.order(1, image(new));
        bench.holds.insert("stop old");
        bench.order(2, stopped(old));
        bench.did(&["start old", "pull new", "stop old"]);
        assert_eq!(bench.status(1), (Pending, Some(Reason::WaitingForPredecessor)));
        assert_eq!(bench.status(2).0, Stopping);
        bench.release();
        bench.did(&["start new"]);
    }
}

#[test]
fn a_task_waits_for_its_secret_and_the_journal_never_holds_it() {
    let secret_env = [("PASSWORD".into(), SecretKey { secret: "db".into(), key: "password".into() })].into();
    let mut order = job("db", vec![Task { secret_env, ..task("db") }]);
    let mut bench = Bench::new();
    bench.order(1, order.clone());
    assert_eq!(bench.status(1).1, Some(Reason::SecretMissing));
    bench.did(&[]);
    order.secrets.insert("db".into(), [("password".into(), Sensitive::new("hunter2"))].into());
    bench.order(1, order);
    bench.did(&["start db"]);
    assert!(!serde_json::to_string(&(bench.node.entries(), bench.journal)).unwrap().contains("hunter2"));
}

#[test]
fn a_stop_finishes_what_never_started_and_cuts_a_pull_short() {
    let order = job("web", vec![Task { image: Some("image".into()), ..task("web") }]);
    let mut bench = Bench::new();
    bench.order(2, stopped(job("unknown", vec![task("unknown")])));
    bench.holds.insert("pull web");
    bench.order(1, order.clone());
    bench.order(1, stopped(order.clone()));
    bench.release();
    bench.order(1, order);
    bench.did(&["pull web", "cancel pull web"]);
    assert_eq!([bench.status(1).0, bench.status(2).0], [Succeeded; 2]);
}

#[test]
fn a_failed_start_is_shown_and_retried() {
    let mut bench = Bench::new();
    bench.faults.insert("start web", CallError::NotSent(String::new()));
    bench.order(1, job("web", vec![task("web")]));
    assert_eq!(bench.status(1), (Starting, Some(Reason::StartFailed)));
    bench.faults.clear();
    bench.pass(1);
    bench.did(&["start web", "start web"]);
    assert_eq!(bench.status(1), (Running, None));
}

#[test]
fn checks_decide_readiness_and_restarts() {
    let mut bench = Bench::new();
    bench.order(1, job("web", vec![Task { readiness: Some(Check::default()), ..task("web") }]));
    assert_eq!(bench.status(1), (Running, Some(Reason::Starting)));
    bench.tell("web", TaskNews::Readiness(Ok(())));
    assert_eq!(bench.status(1), (Running, None));
    bench.tell("web", TaskNews::Readiness(Err("refused".into())));
    assert_eq!(bench.status(1), (Running, Some(Reason::CheckFailing)));
    bench.tell("web", TaskNews::Dead("refused".into()));
    bench.pass(1);
    bench.did(&["start web", "stop web", "start web"]);
}

#[test]
fn a_silent_plugin_is_restarted_but_one_that_says_it_is_not_ready_is_left_be() {
    let mut bench = Bench::new();
    bench.order(PLUGIN, plugin("csi", PluginSpec::default()));
    bench.tell("csi", TaskNews::Plugin(Health::NotReady));
    bench.pass(600);
    bench.tell("csi", TaskNews::Plugin(Health::Failing("timed out".into())));
    assert_eq!(bench.status(PLUGIN), (Running, Some(Reason::PluginUnhealthy)));
    bench.pass(59);
    bench.did(&["start csi"]);
    bench.pass(2);
    bench.did(&["stop csi", "start csi"]);
    assert!(bench.reports[&PLUGIN].plugin.as_ref().unwrap().healthy);
}
