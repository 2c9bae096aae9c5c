//! Once `quiesce.before` may have run, `after` runs whatever else happens.

use super::{Fixture, job, stopped, task};
use crate::api::{AllocationOrder, Quiesce, Task};

fn database(pause: Option<u64>) -> AllocationOrder {
    AllocationOrder { pause, ..job("db", vec![Task { quiesce: Some(Quiesce::default()), ..task("db") }]) }
}

fn paused() -> Fixture {
    let mut fixture = Fixture::new();
    fixture.order(1, database(None));
    fixture.order(1, database(Some(1)));
    fixture.did(&["start db", "before"]);
    fixture
}

/// Why the pause, which must have ended, did not hold until its release.
fn fault(fixture: &mut Fixture) -> Option<String> {
    fixture.status(1);
    let report = fixture.reports[&1].pause.clone().unwrap();
    assert!(report.ended);
    report.fault
}

#[test]
fn a_pause_holds_until_it_is_released() {
    let mut fixture = paused();
    fixture.pass(29);
    fixture.did(&[]);
    fixture.order(1, database(None));
    fixture.did(&["after"]);
    assert_eq!(fault(&mut fixture), None);
}

#[test]
fn a_pause_ends_at_its_timeout_and_is_not_begun_again() {
    let mut fixture = paused();
    fixture.pass(100);
    fixture.order(1, database(Some(1)));
    fixture.did(&["after"]);
    assert!(fault(&mut fixture).unwrap().contains("timeout"));
}

#[test]
fn a_task_is_resumed_before_it_is_stopped() {
    let mut fixture = paused();
    fixture.order(1, stopped(database(Some(1))));
    fixture.did(&["after", "stop db"]);
}

#[test]
fn a_restarted_agent_resumes_the_task_without_a_leader() {
    let mut fixture = paused();
    fixture.restart();
    fixture.did(&["after"]);
}
