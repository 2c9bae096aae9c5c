//! The leader's wall clock is stepped, and its uptime goes on as before.

use std::sync::Arc;

use super::world::World;
use super::{TASK, mounting, running_version};
use crate::api::{ConditionType, Kind, Object, Reason, SCHEDULE_LABEL, Snapshot, SnapshotSpec, Timestamp, Txn, Uid};
use crate::reconcile::draft::Draft;
use crate::reconcile::events::Notice;
use crate::reconcile::{self, volume};

const HOUR: i64 = 3600;

fn step_clock(world: &mut World, seconds: i64) {
    world.now = Timestamp::from_millis(world.now.millis() + seconds * 1000);
}

fn runs(world: &World) -> u64 {
    world.job("backup").status.run.as_ref().map_or(0, |run| run.number)
}

#[test]
fn min_ready_lasts_as_long_whichever_way_the_clock_steps() {
    for step in [-2 * HOUR, 2 * HOUR] {
        let mut world = World::with_nodes(&["a"]);
        world.apply(Kind::Job, "web", &format!("count: 2, {TASK}"));
        world.apply(Kind::Job, "web", "count: 2, tasks: [{name: t, command: [v2]}]");
        step_clock(&mut world, step);
        world.pass(9);
        assert_eq!(running_version(&world, "web", "v2"), 1, "{step}");
        world.pass(1);
        assert_eq!(running_version(&world, "web", "v2"), 2, "{step}");
    }
}

#[test]
fn a_new_leader_whose_clock_is_behind_waits_no_longer_than_min_ready() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(Kind::Job, "web", TASK);
    world.apply(Kind::Job, "web", "tasks: [{name: t, command: [v2]}]");
    world.facts.moments = Default::default();
    step_clock(&mut world, -2 * HOUR);
    world.pass(10);
    assert!(world.job("web").status.conditions.is_true(ConditionType::Updated));
}

#[test]
fn a_batch_jobs_back_off_ignores_the_clock() {
    for step in [-2 * HOUR, 2 * HOUR] {
        let mut world = World::with_nodes(&["a"]);
        world.broken.insert("v1".into());
        world.apply(Kind::Job, "migrate", &format!("type: Batch, retries: 2, {TASK}"));
        step_clock(&mut world, step);
        world.settle();
        assert_eq!(world.view.count(Kind::Allocation), 1, "{step}");
        world.pass(3);
        assert_eq!((world.view.count(Kind::Allocation), world.wait_of("migrate").reason), (3, Reason::RunFailed));
    }
}

#[test]
fn a_plugin_serves_on_beside_a_successor_that_looks_older() {
    let mut world = World::with_nodes(&["a"]);
    world.run_plugin();
    world.broken.insert("bad".into());
    step_clock(&mut world, -2 * HOUR);
    let bad = "type: System, tasks: [{name: p, command: [bad], csiPlugin: {name: disks, type: Monolith}}]";
    world.apply(Kind::Job, "csi", bad);
    // A new leader knows only the records.
    world.facts.moments = Default::default();
    world.pass(5);
    assert_eq!((running_version(&world, "csi", "p"), world.allocations("csi").len()), (1, 2));
}

#[test]
fn a_volume_goes_to_the_allocation_that_has_waited_longest() {
    let mut world = World::with_nodes(&["a"]);
    world.run_plugin();
    world.apply(Kind::Volume, "data", "plugin: disks");
    for job in ["holder", "first", "second"] {
        world.apply(Kind::Job, job, &mounting("data", false));
        step_clock(&mut world, -HOUR);
    }
    world.apply(Kind::Job, "holder", &format!("count: 0, {}", mounting("data", false)));
    assert_eq!((world.job("first").is_ready(), world.job("second").is_ready()), (true, false));
}

#[test]
fn a_small_step_back_does_not_run_a_schedule_twice() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(Kind::Job, "backup", &format!("type: Batch, schedule: {{cron: '1 0 * * *'}}, {TASK}"));
    world.pass(40);
    step_clock(&mut world, -30);
    world.pass(60);
    assert_eq!(runs(&world), 1);
    assert_eq!(world.job("backup").status.next_run_time.unwrap().to_string(), "2026-01-02T00:01:00Z");
}

#[test]
fn a_large_step_back_does_not_stop_a_schedule() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(Kind::Job, "backup", &format!("type: Batch, schedule: {{cron: '* * * * *'}}, {TASK}"));
    world.pass(60);
    step_clock(&mut world, -2 * HOUR);
    world.pass(180);
    assert_eq!(runs(&world), 4);
}

#[test]
fn a_step_forward_is_noticed_within_a_minute_and_runs_a_schedule_once() {
    let mut world = World::with_nodes(&["a"]);
    world.apply(Kind::Job, "backup", &format!("type: Batch, schedule: {{cron: '0 3 * * *'}}, {TASK}"));
    let step = reconcile::plan(&world.view, &world.facts, &world.job("backup").reference(), world.now, Uid::default());
    assert!(step.wake_at.unwrap().since(world.now).as_secs() <= 60);
    step_clock(&mut world, 72 * HOUR);
    world.pass(5);
    assert_eq!(runs(&world), 1);
}

#[test]
fn the_events_that_go_first_are_those_stored_first() {
    let mut world = World::with_nodes(&["a"]);
    for reason in ["First", "Second"] {
        let node = world.view.node(&"a".into()).unwrap();
        let mut txn = Txn::default();
        Notice::new(node, crate::api::EventType::Normal, reason, "").record(&world.view, &mut txn, world.now);
        world.commit(txn);
        step_clock(&mut world, -2 * HOUR);
    }
    let reasons: Vec<_> = world.view.events_oldest_first().map(|event| event.spec.reason.as_str()).collect();
    assert_eq!(reasons, ["First", "Second"]);
}

/// A volume that keeps two snapshots, taken each minute. Only its schedule is planned, and its snapshots are ready at
/// once.
struct Scheduled {
    world: World,
    /// Every snapshot, in the order of its taking.
    taken: Vec<Uid>,
}

impl Scheduled {
    fn new() -> Self {
        let mut world = World::with_nodes(&["a"]);
        world.run_plugin();
        world.apply(Kind::Volume, "data", "plugin: disks, snapshots: {cron: '* * * * *', keep: 2}");
        Self { world, taken: Vec::new() }
    }

    fn pass_minutes(&mut self, minutes: usize) {
        for _ in 0..minutes * 6 {
            step_clock(&mut self.world, 10);
            let stored = self.world.view.volumes.iter().next().unwrap().clone();
            let subject = stored.reference();
            let mut volume = (*stored).clone();
            let seed = Uid::from_random(self.world.view.revision().into());
            let mut draft = Draft::new(&self.world.view, &self.world.facts, &subject, self.world.now, seed);
            volume::take_snapshots(&mut draft, &mut volume);
            draft.save(&stored, volume);
            let txn = draft.finish().txn;
            self.world.commit(txn);
            self.carry_out();
        }
    }

    fn carry_out(&mut self) {
        for stored in self.world.view.snapshots.iter().cloned().collect::<Vec<_>>() {
            let mut snapshot = Arc::unwrap_or_clone(stored);
            if !snapshot.status.ready_to_use {
                self.taken.push(snapshot.uid());
            }
            snapshot.status.ready_to_use = true;
            snapshot.metadata.finalizers.clear();
            self.world.put(snapshot.into());
        }
    }

    /// Takes a snapshot as release 1 does, without a sequence number.
    fn take_unnumbered(&mut self, name: &str) {
        let spec = SnapshotSpec { volume: Some("data".into()), ..SnapshotSpec::default() };
        let mut snapshot = Snapshot::new(&super::key(name), spec);
        let volume = self.world.view.volumes.iter().next().unwrap().uid();
        snapshot.metadata.labels.insert(SCHEDULE_LABEL.into(), volume.to_string().into());
        let mut object = Object::from(snapshot);
        object.stamp(Uid::from_random(crate::api::digest(&name)), self.world.now);
        self.world.put(object);
        self.carry_out();
        step_clock(&mut self.world, 1);
    }

    #[track_caller]
    fn assert_keeps_the_last_two_of(&self, count: usize) {
        assert_eq!(self.taken.len(), count);
        let is_kept = |uid: &Uid| self.world.view.snapshots.iter().any(|snapshot| snapshot.uid() == *uid);
        let kept: Vec<_> = (0..count).filter(|at| is_kept(&self.taken[*at])).collect();
        assert_eq!(kept, [count - 2, count - 1]);
    }
}

#[test]
fn the_snapshots_that_are_kept_are_the_last_taken_whatever_their_times() {
    let mut scheduled = Scheduled::new();
    scheduled.pass_minutes(3);
    step_clock(&mut scheduled.world, -2 * HOUR);
    scheduled.pass_minutes(3);
    scheduled.assert_keeps_the_last_two_of(6);
}

#[test]
fn snapshots_of_the_previous_release_take_their_place_in_line() {
    let mut scheduled = Scheduled::new();
    scheduled.take_unnumbered("z");
    scheduled.take_unnumbered("y");
    step_clock(&mut scheduled.world, -2 * HOUR);
    scheduled.pass_minutes(1);
    scheduled.assert_keeps_the_last_two_of(3);
    // A controller of release 1 leads again for a while.
    scheduled.take_unnumbered("x");
    scheduled.pass_minutes(1);
    scheduled.assert_keeps_the_last_two_of(5);
}
