//! What a planner is given, and what it hands back.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Call, Facts, Notice};
use crate::api::*;
use crate::view::View;

/// Room for a plugin's whole error, and the chain of records that leads to it.
const LONGEST_WAIT: usize = 2048;
const LONGEST_COALESCING: Duration = Duration::from_secs(5);

/// One decision. The transaction comes first, and the call is made only if it commits: intent, then effect.
#[derive(Debug, Default)]
pub struct Step {
    pub txn: Txn,
    pub notices: Vec<Notice>,
    pub call: Option<Call>,
    /// Plan again when one of these changes.
    pub topics: Vec<Topic>,
    /// Plan again then, whatever happens.
    pub wake_at: Option<Timestamp>,
    /// Planning was costly, so let changes gather for this long before the next pass.
    pub rest: Duration,
}

/// Something that a record waits for. Only waiting records subscribe, so a change costs nothing for settled ones.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Topic {
    Record(Ref),
    /// The health or reachability of this plugin's controller instances.
    Controllers(Name),
    /// Anything that could make room for an allocation.
    Capacity,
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
    seed: Uid,
    writes: BTreeMap<Ref, Object>,
    step: Step,
}

impl<'a> Draft<'a> {
    pub fn new(view: &'a View, facts: &'a Facts, subject: &'a Ref, now: Timestamp, seed: Uid) -> Self {
        Self { view, facts, now, subject, seed, writes: BTreeMap::new(), step: Step::default() }
    }

    pub fn finish(mut self) -> Step {
        self.writes.into_values().for_each(|object| self.step.txn.put(object));
        self.step
    }

    /// How many more records fit in the transaction. A few places are kept for the subject and its guards.
    pub fn room(&self) -> usize {
        self.facts.txn_limit.records.saturating_sub(self.writes.len() + self.step.txn.guards.len() + 8)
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
        self.step.txn.guards.push((record.reference(), record.metadata.resource_version));
    }

    /// The transaction makes `record` needed. One that is being deleted is rewritten, so that a transaction that
    /// would let it go, planned before this one landed, fails.
    pub fn hold<S: Spec>(&mut self, record: &Record<S>) {
        if record.is_deleting() { self.write(record.clone()) } else { self.rest_on(record) }
    }

    pub fn set_ready<S: Spec>(&mut self, record: &mut Record<S>, verdict: Result<(), Wait>) {
        self.follow(&verdict);
        record.status.conditions_mut().set(ConditionType::Ready, verdict, self.now);
    }

    /// Plans again when what `verdict` waits for may have changed.
    pub fn follow<T>(&mut self, verdict: &Result<T, Wait>) {
        let Err(wait) = verdict else { return };
        self.step.topics.extend(wait.waiting_for.as_deref().cloned().map(Topic::Record));
        if let Some(retry_at) = wait.retry_at.filter(|retry_at| *retry_at > self.now) {
            self.wake_at(retry_at);
        }
    }

    pub fn watch(&mut self, topic: Topic) {
        self.step.topics.push(topic);
    }

    pub fn wake_at(&mut self, time: Timestamp) {
        self.step.wake_at = Some(self.step.wake_at.map_or(time, |other| other.min(time)));
    }

    /// Owns up to having read `records` records, so that a big job cannot take the leader's whole time.
    pub fn spend(&mut self, records: usize) {
        self.step.rest += Duration::from_micros(4).saturating_mul(u32::try_from(records).unwrap_or(u32::MAX));
    }

    /// The step changes no more than a summary. While the leader is behind, the next can wait for more to say.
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

    pub(super) fn planned_call(&mut self) -> &mut Option<Call> {
        &mut self.step.call
    }
}

/// Berth has nothing left to undo, so the deletion completes; or it waits for others' finalizers, as returned.
pub fn release<S: Spec>(record: &mut Record<S>) -> Wait {
    record.metadata.finalizers.retain(|finalizer| finalizer != FINALIZER);
    Wait::new(Reason::StillNeeded, "deletion waits for the finalizers in metadata.finalizers")
}

/// Waits for `other`, and repeats its reason, so that the first record a user looks at names the cause.
pub fn waiting_on<S: Spec>(other: &Record<S>, reason: Reason, state: &str) -> Wait {
    // A wait that only passes on a passing one has no cause to tell either.
    let is_telling = |ready: &&Condition| {
        !ready.reason.is_passing() && (ready.reason != Reason::WaitingForAttachment || ready.message.contains(':'))
    };
    let cause = other.status.conditions().get(ConditionType::Ready).filter(is_telling);
    let mut message = match cause {
        Some(cause) => format!("{} {state}: {}", other.reference(), cause.message),
        None => format!("{} {state}", other.reference()),
    };
    // Records that wait for each other would otherwise quote each other for ever.
    message.truncate(message.floor_char_boundary(LONGEST_WAIT));
    Wait::new(reason, message).on(other.reference())
}

/// About how many bytes a record with this `spec` takes in a transaction.
pub fn weight(spec: &impl serde::Serialize) -> usize {
    serde_json::to_vec(spec).map_or(0, |json| json.len()) + 2048
}

pub fn tally(count: usize) -> u32 {
    u32::try_from(count).unwrap_or(u32::MAX)
}

/// `stem-suffix`, with the stem cut short if the whole would be too long for a name.
pub fn fitted(stem: &str, suffix: &str) -> Name {
    let stem: String = stem.chars().take(240usize.saturating_sub(suffix.len())).collect();
    smol_str::format_smolstr!("{}-{suffix}", stem.trim_end_matches(['-', '.']))
}
