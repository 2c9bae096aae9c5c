//! What a reconciler is given, and what it hands back.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::budget::{Budget, Cost};
use super::{Call, Facts, Notice, SwitchCall};
use crate::api::{
    Allocation, ConditionType, EventType, FINALIZER, Key, Name, Object, Reason, Record, Ref, Spec, Status, Timestamp,
    Txn, Uid, Wait, digest,
};
use crate::view::View;

const LONGEST_COALESCING: Duration = Duration::from_secs(5);

/// One decision. The transaction comes first, and the call is made only if it commits, so the intent is stored before
/// the call can have any effect.
#[derive(Debug, Default)]
pub struct Step {
    pub txn: Txn,
    pub notices: Vec<Notice>,
    pub call: Option<Call>,
    /// A run of a fence agent. Like a call, it follows only if the transaction commits.
    pub switch: Option<Box<SwitchCall>>,
    /// Plan again when one of these changes.
    pub topics: Vec<Topic>,
    /// Plan again at this time, even if nothing changes.
    pub wake_at: Option<Timestamp>,
    /// Planning was costly, so let changes gather for this long before the next pass.
    pub rest: Duration,
    /// The step has not read the outcome of the subject's call, so the leader keeps it. After any other step it is forgotten.
    pub leaves_outcome: bool,
}

impl Step {
    /// It stores nothing and calls nothing, as every step of a settled cluster does.
    pub fn is_idle(&self) -> bool {
        self.txn.is_empty() && self.notices.is_empty() && self.call.is_none() && self.switch.is_none()
    }
}

/// Something that a record waits for. Only waiting records subscribe, so a change costs nothing for settled ones.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Topic {
    Record(Ref),
    /// The health or reachability of this plugin's controller instances.
    Controllers(Name),
    /// A change in which records have a disk, an attachment or a snapshot in this plugin's storage.
    Holdings(Name),
    /// Anything that could make room for an allocation.
    Capacity,
    /// A change to a node whose plugin has the topology segment with this index key.
    Reach(Key),
    /// The end of this record's call, which keeps a disk busy.
    Disk(Ref),
    /// A free place among this plugin's `maxConcurrentCalls`. Waiters are woken in turn, not all at once.
    CallSlot(Name),
}

/// A [`Step`] in the making.
pub struct Draft<'a> {
    pub view: &'a View,
    pub facts: &'a Facts,
    pub now: Timestamp,
    /// The record that is being planned.
    pub subject: &'a Ref,
    /// An allocation that is not in the view yet, and is stored in the same transaction as this step.
    pub newcomer: Option<&'a Arc<Allocation>>,
    seed: Uid,
    writes: BTreeMap<Ref, Object>,
    budget: Budget,
    /// Measured only if the budget needs it.
    subject_bytes: OnceCell<usize>,
    step: Step,
}

impl<'a> Draft<'a> {
    pub fn new(view: &'a View, facts: &'a Facts, subject: &'a Ref, now: Timestamp, seed: Uid) -> Self {
        Self {
            view,
            facts,
            now,
            subject,
            newcomer: None,
            seed,
            writes: BTreeMap::new(),
            budget: Budget::new(facts.txn_limit),
            subject_bytes: OnceCell::new(),
            step: Step::default(),
        }
    }

    pub fn finish(mut self) -> Step {
        self.writes.into_values().for_each(|object| self.step.txn.put(object));
        self.step
    }

    /// Whether the transaction can take this much more. Ask before each change of which a step may make many.
    pub fn has_room(&self, cost: Cost) -> bool {
        let measure = || self.view.object(self.subject).map_or(0, |subject| Cost::of(&subject).bytes);
        self.budget.fits(cost, || *self.subject_bytes.get_or_init(measure))
    }

    /// Counts a change that is made on a working copy, and written only at the end of the step.
    pub fn reserve(&mut self, cost: Cost) {
        self.budget.spend(cost);
    }

    /// As [`Self::write`], if there is room. Returns whether there was.
    pub fn try_write(&mut self, record: impl Into<Object>) -> bool {
        let object = record.into();
        let has_room = self.has_room(Cost::of(&object));
        if has_room {
            self.write(object);
        }
        has_room
    }

    /// As [`Self::delete`], if there is room. Returns whether there was.
    pub fn try_delete(&mut self, object: Object) -> bool {
        let has_room = self.has_room(Cost::of(&object));
        if has_room {
            self.delete(object);
        }
        has_room
    }

    /// A record as this step leaves it.
    pub fn latest(&self, record: &Ref) -> Option<Object> {
        self.writes.get(record).cloned().or_else(|| self.view.object(record))
    }

    pub fn has_writes(&self) -> bool {
        !self.writes.is_empty()
    }

    pub fn new_uid(&mut self) -> Uid {
        self.seed = Uid::from_random(digest(&self.seed));
        self.seed
    }

    /// A new record, ready for [`Self::write`].
    pub fn make<S: Spec>(&mut self, key: &Key, spec: S) -> Record<S> {
        let mut record = Record::new(key, spec);
        record.metadata.stamp(S::KIND, self.new_uid(), self.now);
        record
    }

    /// Stores `record`, unless it has changed since it was read.
    pub fn write(&mut self, record: impl Into<Object>) {
        let object = record.into();
        let record = object.reference();
        if record != *self.subject && !self.writes.contains_key(&record) {
            self.budget.spend(Cost::of(&object));
        }
        self.writes.insert(record, object);
    }

    /// As [`Self::write`], for a new record whose cost is known. Measuring one takes about as long as placing it.
    pub fn write_new(&mut self, object: Object, cost: Cost) {
        self.budget.spend(cost);
        self.writes.insert(object.reference(), object);
    }

    /// Stores the result of planning a record, and stays silent when nothing differs.
    pub fn save<S: Spec>(&mut self, old: &Record<S>, mut new: Record<S>) {
        new.status.observe(new.metadata.generation);
        if new != *old {
            self.write(new);
        }
    }

    /// Asks for the deletion of a record, as a user would.
    pub fn delete(&mut self, mut object: Object) {
        if !object.metadata().is_deleting() {
            let time = self.view.deletion_time(&object.reference(), self.now);
            object.metadata_mut().deletion_timestamp = Some(time);
            self.write(object);
        }
    }

    /// The transaction fails if `record` has changed.
    pub fn rest_on<S: Spec>(&mut self, record: &Record<S>) {
        self.budget.spend(Cost::GUARD);
        self.step.txn.guards.push((record.reference(), record.metadata.resource_version));
    }

    /// Notes that the transaction starts to depend on `record`. If the record is being deleted, it is rewritten and not
    /// only guarded. A concurrent transaction that would remove it then fails.
    pub fn hold<S: Spec>(&mut self, record: &Record<S>) {
        if record.is_deleting() { self.write(record.clone()) } else { self.rest_on(record) }
    }

    pub fn set_ready<S: Spec>(&mut self, record: &mut Record<S>, verdict: Result<(), Wait>) {
        self.follow(&verdict);
        record.status.conditions_mut().set(ConditionType::Ready, verdict, self.now);
    }

    /// Plans again when what `verdict` waits for may have changed.
    pub fn follow<T>(&mut self, verdict: &Result<T, Wait>) {
        if let Err(wait) = verdict {
            self.follow_wait(wait);
        }
    }

    pub fn follow_wait(&mut self, wait: &Wait) {
        self.step.topics.extend(wait.waiting_for.as_deref().cloned().map(Topic::Record));
        if let Some(retry_at) = wait.retry_at.filter(|retry_at| *retry_at > self.now) {
            self.wake_at(retry_at);
        }
    }

    /// Chooses which of the `awaited` records the subject's status should name. The one that it already names is kept
    /// while it is among them, so that a further awaited record needs neither a wake-up nor a write.
    pub fn one_awaited(&mut self, awaited: impl Iterator<Item = Ref>) -> Option<Ref> {
        let stored = self.view.object(self.subject);
        let named =
            stored.as_ref().and_then(|stored| stored.conditions().get(ConditionType::Ready)?.waiting_for.as_deref());
        let mut first = None;
        for record in awaited {
            self.count_reads(1);
            if named.is_none_or(|named| *named == record) {
                return Some(record);
            }
            first.get_or_insert(record);
        }
        first
    }

    pub fn watch(&mut self, topic: Topic) {
        self.step.topics.push(topic);
    }

    pub fn wake_at(&mut self, time: Timestamp) {
        self.step.wake_at = Some(self.step.wake_at.map_or(time, |other| other.min(time)));
    }

    /// Notes that planning has read this many records. The subject then rests in proportion, so that a big job cannot
    /// take the leader's whole time.
    pub fn count_reads(&mut self, records: usize) {
        self.step.rest += Duration::from_micros(4).saturating_mul(u32::try_from(records).unwrap_or(u32::MAX));
    }

    /// Notes that the step changes only summary counts. While the leader is behind, the subject's next step is delayed,
    /// so that one write covers more changes.
    pub fn coalesce(&mut self) {
        let behind = self.facts.lag().saturating_sub(Duration::from_millis(16));
        self.step.rest = self.step.rest.max(behind.min(LONGEST_COALESCING));
    }

    pub fn note<S: Spec>(&mut self, about: &Record<S>, reason: &str, message: impl Into<String>) {
        self.step.notices.push(Notice::new(about, EventType::Normal, reason, message));
    }

    pub fn warn<S: Spec>(&mut self, about: &Record<S>, reason: &str, message: impl Into<String>) {
        self.step.notices.push(Notice::new(about, EventType::Warning, reason, message));
    }

    pub fn leave_outcome(&mut self) {
        self.step.leaves_outcome = true;
    }

    /// The call that this step makes, if one has been planned.
    pub fn call(&self) -> Option<&Call> {
        self.step.call.as_ref()
    }

    pub fn has_switch(&self) -> bool {
        self.step.switch.is_some()
    }

    pub(super) fn set_switch(&mut self, call: SwitchCall) {
        self.step.switch = Some(call.into());
    }

    /// For `call::attempt`, which has noted the intent.
    pub(super) fn set_call(&mut self, call: Call) {
        self.step.call = Some(call);
    }
}

/// Removes Berth's finalizer, since nothing is left to undo. That completes the deletion unless the record has other
/// finalizers, and the returned wait is for that case.
pub fn release<S: Spec>(record: &mut Record<S>) -> Wait {
    record.metadata.finalizers.retain(|finalizer| finalizer != FINALIZER);
    Wait::new(Reason::StillNeeded, "deletion waits for the finalizers in metadata.finalizers")
}

/// A number of records, as a status holds it.
pub fn as_count(count: usize) -> u32 {
    u32::try_from(count).unwrap_or(u32::MAX)
}
