//! What the agent waits for when a record is unreadable, a call may still land, or the wall clock has been set.

use std::time::Duration;

use super::{Fixture, PLUGIN, attached, consumer, detaching, job, plugin, stopped, task};
use crate::agent::decide::{Action, Entry, Exit, NodeState, Seen, TaskNews};
use crate::api::{AllocationPhase, CallError, Code, PluginSpec, Reason, Size, Task, Timestamp, VolumeOrder};

const TWO_HOURS: i64 = 2 * 3600 * 1000;

fn shifted(time: Timestamp, millis: i64) -> Timestamp {
    Timestamp::from_millis(time.millis() + millis)
}

/// Restarts the agent, which then cannot read the record of `db`.
fn restart_with_unreadable_db(fixture: &mut Fixture) {
    fixture.node = NodeState::from_journal(fixture.journal.clone(), "0");
    for action in fixture.node.plan(fixture.now).actions {
        match action {
            Action::Inspect(task) if fixture.spec(task).name == "db" => {
                fixture.node.observe_task(task, TaskNews::Unreadable("its record is damaged".into()), fixture.now);
            }
            action => fixture.answer(action),
        }
    }
    fixture.run();
}

#[test]
fn a_task_with_an_unreadable_record_keeps_its_volume_and_holds_up_no_other() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    restart_with_unreadable_db(&mut fixture);
    let csi = (PLUGIN, plugin("csi", PluginSpec::default()));
    let db = (1, stopped(consumer("db", "data")));
    let others = [(2, consumer("again", "data")), (3, consumer("other", "logs"))];
    fixture
        .complete(&[&[csi, db], &others[..]].concat(), &[(12, attached("data", &[2])), (13, attached("logs", &[3]))]);
    fixture.did(&["stage 13", "publish 13 for 3", "start other"]);
    assert_eq!(fixture.status(1), (AllocationPhase::Stopping, Some(Reason::TaskRecordUnreadable)));

    // The next inspection of the task succeeds.
    fixture.pass(1);
    fixture.did(&["stop db", "unpublish 11 for 1", "unstage 11", "stage 12", "publish 12 for 2", "start again"]);
}

fn with_plugin() -> Fixture {
    let mut fixture = Fixture::new();
    fixture.now = Timestamp::from_millis(10 * TWO_HOURS);
    fixture.order(PLUGIN, plugin("csi", PluginSpec::default()));
    fixture.order(1, consumer("db", "data"));
    fixture
}

#[test]
fn an_answer_that_lets_the_work_go_on_makes_the_opposite_wait() {
    let going_on = [Code::Cancelled, Code::DeadlineExceeded, Code::Unavailable, Code::Aborted, Code::ResourceExhausted];
    let over = [Code::Internal, Code::NotFound, Code::FailedPrecondition, Code::InvalidArgument];
    for code in going_on.into_iter().chain(over) {
        let mut fixture = with_plugin();
        fixture.faults.insert("stage 11", CallError::Answered(code, "no".into()));
        fixture.volume(11, attached("data", &[1]));
        fixture.volume(11, detaching("data"));
        fixture.pass(124);
        assert_eq!(fixture.is_unmounted(11), over.contains(&code), "{code}");
        fixture.pass(1);
        assert!(fixture.is_unmounted(11), "{code}");
    }
}

#[test]
fn growth_that_cannot_be_done_in_use_is_not_tried_again_until_something_changes() {
    let mut fixture = Fixture::mounted(PluginSpec::default());
    fixture.faults.insert("grow 11 to 2Gi", CallError::Answered(Code::FailedPrecondition, "in use".into()));
    fixture.volume(11, VolumeOrder { grow_to: Some(Size::from_bytes(2 << 30)), ..attached("data", &[1]) });
    fixture.pass(3600);
    fixture.did(&["grow 11 to 2Gi"]);
    assert_eq!(fixture.volume_reports[&11].waiting.as_ref().unwrap().reason, Reason::Refused);

    fixture.exit("csi", 1);
    fixture.pass(1);
    fixture.did(&["start csi", "grow 11 to 2Gi"]);
}

/// How many seconds after a restart a stage that was cut short 100 s before is undone.
fn seconds_until_undone(clock_step: i64, is_boot_time_noted: bool) -> u64 {
    let mut fixture = with_plugin();
    let booted_at = shifted(fixture.now, -1000);
    fixture.node.resume_waits(is_boot_time_noted.then_some(booted_at), fixture.now);
    fixture.holds.insert("stage 11");
    fixture.volume(11, attached("data", &[1]));
    let stored = serde_json::to_string(&fixture.node.entries()).unwrap();

    fixture.now = shifted(fixture.now + Duration::from_secs(100), clock_step);
    fixture.node = NodeState::from_journal(serde_json::from_str::<Vec<Entry>>(&stored).unwrap(), "0");
    fixture.node.resume_waits(Some(shifted(booted_at, clock_step)), fixture.now);
    fixture.run();
    fixture.complete(&[(PLUGIN, plugin("csi", PluginSpec::default()))], &[(11, detaching("data"))]);
    let mut seconds = 0;
    while !fixture.is_unmounted(11) && seconds < 1000 {
        fixture.pass(1);
        seconds += 1;
    }
    seconds
}

#[test]
fn a_window_keeps_its_length_across_a_restart_whatever_the_wall_clock_does() {
    for clock_step in [-TWO_HOURS, 0, TWO_HOURS] {
        assert_eq!(seconds_until_undone(clock_step, true), 25, "step {clock_step}");
        assert_eq!(seconds_until_undone(clock_step, false), 125, "an older journal, step {clock_step}");
    }
}

#[test]
fn a_crash_is_not_taken_for_a_long_run_because_the_clock_was_set_forward() {
    let mut fixture = Fixture::new();
    fixture.order(1, job("web", vec![task("web")]));
    let exit =
        Exit { code: Some(1), started: fixture.now, finished: shifted(fixture.now, TWO_HOURS), ..Exit::default() };
    fixture.world.insert("web".into(), Seen::Exited(exit));
    fixture.tell("web", TaskNews::Ended(Some(Seen::Exited(exit))));
    assert_eq!(fixture.reports[&1].tasks[0].failures, 1);
}

#[test]
fn a_run_that_the_journal_missed_counts_though_the_clock_was_set_back() {
    let mut fixture = with_plugin();
    let order = job("report", vec![Task { init: true, ..task("migrate") }, task("report")]);
    fixture.order(2, order);
    fixture.exit("migrate", 1);
    let earlier = shifted(fixture.now, -TWO_HOURS);
    let success = Exit { code: Some(0), started: earlier, finished: earlier, ..Exit::default() };
    fixture.world.insert("migrate".into(), Seen::Exited(success));
    fixture.log.clear();
    fixture.restart();
    fixture.pass(1);
    fixture.did(&["start report"]);
}
