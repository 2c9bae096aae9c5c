//! Which records are due to be planned, and which wait for what.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use super::subscriptions::Subscriptions;
use super::walk::Walk;
use crate::api::{JOB_LABEL, Key, Kind, Name, Ref};
use crate::cache::{Lane, Queue};
use crate::fair_queue::FairQueue;
use crate::reconcile::{Topic, Wakes, subjects_of};
use crate::view::View;

/// How many inherited records are woken in one turn.
const INHERITED_AT_MOST: usize = 1024;
const INHERITED_AT_LEAST: usize = 32;
const INHERITED_BEFORE_PAUSING: usize = 10_000;
/// Jobs take turns at a plugin's call slots. While calls take no time, a turn has this many, since the records of one job
/// share pages of the store, and the job itself is then planned once for all of them.
const QUICK_CALLS_PER_TURN: usize = 64;

/// Records whose names have the same first word mostly come from one job. They share a lane, so that they wait for each
/// other and do not hold up other records.
impl Lane for Ref {
    fn lane(&self) -> u64 {
        foldhash::quality::FixedState::default().hash_one((self.kind, &self.namespace, self.name.split('-').next()))
    }
}

#[derive(Default)]
pub struct Agenda {
    pub queue: Queue<Ref>,
    subscriptions: Subscriptions,
    /// The records that wait for each plugin's call slots, job by job in turn. An entry whose record no longer
    /// subscribes is skipped.
    slot_queues: BTreeMap<Name, FairQueue<Ref>>,
    /// How far a new leader has come with the records that it found, until it has woken them all.
    inherited: Option<Walk>,
    inherited_woken: usize,
}

impl Agenda {
    /// A new leader plans every record, and needs no other start-up work. Most have nothing to do, so they are woken a
    /// few at a time, and new work does not wait behind them all.
    pub fn inherit(&mut self, view: &View) {
        view.list(Kind::Event, None, None).take(1).flat_map(|event| subjects_of(&event)).for_each(|all| self.plan(all));
        self.inherited = Some(Walk::default());
    }

    /// Wakes some more of the inherited records. A long queue slows that down, and never stops it. In a large cluster it
    /// pauses while nodes return, since their links need the processor and few records can go on without them.
    /// Returns whether it is pausing.
    pub fn take_up_inherited(&mut self, view: &View, are_nodes_returning: bool) -> bool {
        let must_pause = are_nodes_returning && self.inherited_woken >= INHERITED_BEFORE_PAUSING;
        let Some(walk) = self.inherited.as_mut().filter(|_| !must_pause) else { return must_pause };
        let mut batch = Vec::new();
        if walk.fill(view, &mut batch, INHERITED_AT_MOST.saturating_sub(self.queue.depth()).max(INHERITED_AT_LEAST)) {
            self.inherited = None;
        }
        self.inherited_woken += batch.len();
        batch.into_iter().for_each(|subject| self.plan(subject));
        false
    }

    pub fn has_inherited(&self) -> bool {
        self.inherited.is_some()
    }

    /// Replaces what `subject` waits for.
    pub fn subscribe(&mut self, view: &View, subject: &Ref, topics: Vec<Topic>) {
        self.subscriptions.replace(subject, topics, |topic| {
            if let Topic::CallSlot(plugin) = topic {
                self.slot_queues.entry(plugin.clone()).or_default().push(job_behind(view, subject), subject.clone());
            }
        });
    }

    /// Wakes the next `count` records that wait for one of the plugin's call slots.
    pub fn offer_slots(&mut self, plugin: &Name, count: usize, is_quick: bool) {
        let run = if is_quick { QUICK_CALLS_PER_TURN } else { 1 };
        let Some(line) = self.slot_queues.get_mut(plugin) else { return };
        let topic = Topic::CallSlot(plugin.clone());
        let in_turn = std::iter::from_fn(|| line.pop_in_runs_of(run));
        for subject in in_turn.filter(|subject| self.subscriptions.take_one(&topic, subject)).take(count) {
            self.queue.wake(subject);
        }
        if !self.subscriptions.is_awaited(&topic) {
            self.slot_queues.remove(plugin);
        }
    }

    /// Each plugin for whose call slots records are queued, and the length of that queue.
    pub fn slot_lines(&self) -> impl Iterator<Item = (&Name, usize)> {
        self.slot_queues.iter().map(|(plugin, line)| (plugin, line.len()))
    }
}

/// The job that a record's calls are made for. The records of no job count as one job of their kind and namespace.
fn job_behind(view: &View, subject: &Ref) -> Key {
    let key = subject.key();
    let volume = view.volumes.get(&key).filter(|_| subject.kind == Kind::Volume);
    let job = volume.and_then(|volume| {
        let user = || view.allocations_using_volume(&key).first().map(|allocation| &allocation.spec.job);
        volume.metadata.labels.get(JOB_LABEL).or_else(user)
    });
    key.sibling(&job.cloned().unwrap_or_else(|| subject.kind.to_string().into()))
}

impl Wakes for Agenda {
    fn plan(&mut self, subject: Ref) {
        self.queue.wake(subject);
    }

    fn hurry(&mut self, subject: Ref) {
        self.queue.hurry(subject);
    }

    fn publish(&mut self, topic: Topic) {
        self.subscriptions.take_all(&topic).for_each(|subject| self.queue.wake(subject.clone()));
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;
    use crate::api::{Object, Secret};
    use crate::cache::Next;

    fn secrets(count: usize) -> View {
        let mut view = View::default();
        for number in 0..count {
            let secret = Object::from(Secret::new(&Key::new("default", format!("s{number}")), Default::default()));
            view.apply(&secret.reference(), Some(secret));
        }
        view
    }

    #[test]
    fn new_work_passes_the_inherited_records_and_a_busy_leader_still_plans_them_all() {
        const RECORDS: usize = 5000;
        let view = secrets(RECORDS);
        let mut agenda = Agenda::default();
        agenda.inherit(&view);
        agenda.take_up_inherited(&view, false);

        // Twice as many jobs as the walk would wake are always due.
        (0..2 * INHERITED_AT_MOST)
            .for_each(|number| agenda.plan(Ref::new(Kind::Job, &Key::global(format!("j{number}")))));
        let mut planned = Vec::new();
        for _ in 0..1000 {
            agenda.take_up_inherited(&view, false);
            for _ in 0..64 {
                let subject = agenda.queue.pop(Instant::now()).unwrap();
                planned.push(subject.kind);
                agenda.queue.finish(subject.clone(), Next::default());
                if subject.kind == Kind::Job {
                    agenda.plan(subject);
                }
            }
        }
        assert_eq!(planned.iter().position(|kind| *kind == Kind::Job), Some(INHERITED_AT_MOST));
        assert_eq!(planned.iter().filter(|kind| **kind == Kind::Secret).count(), RECORDS);
        assert!(!agenda.has_inherited());
    }

    #[test]
    fn only_a_long_walk_waits_for_returning_nodes_and_it_then_goes_on() {
        let plan_all = |agenda: &mut Agenda, view: &View, are_nodes_returning| {
            let next = || {
                agenda.take_up_inherited(view, are_nodes_returning);
                agenda.queue.pop(Instant::now())
            };
            std::iter::from_fn(next).count()
        };
        for (records, is_held_up) in [(5000, false), (15_000, true)] {
            let view = secrets(records);
            let mut agenda = Agenda::default();
            agenda.inherit(&view);
            let first = plan_all(&mut agenda, &view, true);
            assert_eq!(first < records, is_held_up);
            assert_eq!(first + plan_all(&mut agenda, &view, false), records);
        }
    }
}
