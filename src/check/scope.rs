//! The check's own namespace: making records in it, waiting on them, and removing them all.

use std::cell::Cell;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::TaskTracker;

use super::outcome::{Outcome, Result, Stop, fail};
use crate::api::{Condition, ConditionStatus, Event, Kind, MAY_REMAIN, Name, Object, Reason, Record, Ref, Span, Spec};
use crate::client::{Client, Mirror, Query};
use crate::credentials;
use crate::words::cause;

/// The kinds that are watched. The nearer a kind is to the driver, the earlier it is asked what is wrong.
const KINDS: [Kind; 5] = [Kind::Attachment, Kind::Snapshot, Kind::Volume, Kind::Allocation, Kind::Job];
/// A mount or a start that has been failing for this long is not expected to succeed.
const PATIENCE: Duration = Duration::from_secs(20);
const REMOVAL_PAUSE: Duration = Duration::from_millis(100);

pub struct Scope {
    pub client: Client,
    pub namespace: Name,
    pub step_timeout: Span,
    /// The records of [`KINDS`], in that order.
    records: watch::Sender<Vec<Object>>,
    /// An interrupted creation runs to its end, so that it cannot land after the last removal.
    creations: TaskTracker,
    /// The last removal has ended, and left no record.
    pub is_empty: Cell<bool>,
}

/// The records whose names begin with one prefix.
pub struct Records<'a>(Vec<&'a Object>);

impl<'a> Records<'a> {
    fn among(all: &'a [Object], prefix: &str) -> Self {
        Self(all.iter().filter(|object| object.metadata().name.starts_with(prefix)).collect())
    }

    pub fn all<S: Spec>(&self) -> impl Iterator<Item = &'a Record<S>> {
        self.0.iter().filter_map(|object| S::find_in(object)).map(|record| &**record)
    }

    /// The record, if its status speaks of the generation that `written` has.
    pub fn since<S: Spec>(&self, written: &Record<S>) -> Option<&'a Record<S>> {
        let mut current = self.0.iter().filter(|object| object.observed_generation() >= written.metadata.generation);
        current.find(|object| object.metadata().uid == written.uid()).and_then(|it| S::find_in(it)).map(|it| &**it)
    }

    /// The first condition that is false for such a reason, with its record's name.
    pub fn wait(&self, has_reason: impl Fn(Reason) -> bool) -> Option<String> {
        self.0.iter().find_map(|object| Self::wait_of(object, &has_reason))
    }

    fn wait_of(object: &Object, has_reason: impl Fn(Reason) -> bool) -> Option<String> {
        let is_wait =
            |condition: &&Condition| condition.status == ConditionStatus::False && has_reason(condition.reason);
        let condition = object.conditions().iter().find(is_wait)?;
        Some(format!("{}: {}", object.reference(), cause(condition)))
    }

    /// A call that the driver has failed so often that it is not expected to succeed.
    fn lasting_failure(&self) -> Option<String> {
        let keeps_failing = |object: &&&Object| {
            let call = match object {
                Object::Volume(volume) => &volume.status.call,
                Object::Snapshot(snapshot) => &snapshot.status.call,
                Object::Attachment(attachment) => &attachment.status.call,
                _ => return false,
            };
            call.last.method().is_some_and(|method| call.keeps_failing(method))
        };
        self.0.iter().filter(keeps_failing).find_map(|object| Self::wait_of(object, |why| why == Reason::CallFailed))
    }

    fn likeliest_cause(&self) -> String {
        let is_drivers = |reason: Reason| matches!(reason, Reason::CallFailed | Reason::Refused) || reason.is_failure();
        self.wait(is_drivers).or_else(|| self.wait(|_| true)).unwrap_or_else(|| "no record says why".into())
    }
}

impl Scope {
    pub fn new(client: &Client, step_timeout: Span) -> anyhow::Result<Self> {
        let namespace = format!("check-{}", hex::encode(credentials::random::<4>()?)).into();
        let (records, creations, is_empty) = Default::default();
        Ok(Self { client: client.clone(), namespace, step_timeout, records, creations, is_empty })
    }

    fn query(&self, kind: Kind) -> Query {
        Query::all(kind).within(&self.namespace)
    }

    /// Keeps the records current while `work` runs.
    pub async fn watching<T>(&self, work: impl Future<Output = T>) -> anyhow::Result<T> {
        let mut mirror = Mirror::open(&self.client, &KINDS.map(|kind| self.query(kind))).await?;
        let follow = async {
            while mirror.changed().await.is_ok() {
                self.records.send_replace(mirror.objects().cloned().collect());
            }
            // The steps then run out of time, and the removal makes calls of its own, which say what is wrong.
            std::future::pending().await
        };
        tokio::select! {
            done = work => Ok(done),
            never = follow => never,
        }
    }

    pub async fn create<S: Spec>(&self, record: Record<S>) -> Result<Record<S>> {
        let client = self.client.clone();
        let created = self.creations.spawn(async move { client.create(&record).await }).await;
        Ok(created.map_err(|error| Stop::Failed(error.to_string()))??)
    }

    /// Waits until `find` finds something among the records with the prefix. It stops early if they show a lasting fault.
    pub async fn until<T>(&self, prefix: &str, what: &str, find: impl Fn(&Records) -> Option<T>) -> Result<T> {
        let mut changes = self.records.subscribe();
        let deadline = Instant::now() + self.step_timeout.0;
        let mut failing_since = None;
        loop {
            let wake = {
                let all = changes.borrow_and_update();
                let records = Records::among(&all, prefix);
                if let Some(found) = find(&records) {
                    return Ok(found);
                }
                if let Some(refusal) = records.wait(|reason| reason == Reason::Refused) {
                    return Err(Stop::Refused(refusal));
                }
                let failure = records.wait(Reason::is_failure);
                failing_since = failure.as_ref().and(failing_since.or(Some(Instant::now())));
                let patience = failing_since.map(|since| since + PATIENCE);
                let has_lasted = patience.is_some_and(|end| Instant::now() >= end);
                if let Some(failure) = records.lasting_failure().or(failure.filter(|_| has_lasted)) {
                    return fail(failure);
                }
                if Instant::now() >= deadline {
                    return fail(format!("waited {} for {what}; {}", self.step_timeout, records.likeliest_cause()));
                }
                patience.map_or(deadline, |end| end.min(deadline))
            };
            tokio::select! {
                _ = changes.changed() => {}
                () = sleep_until(wake) => {}
            }
        }
    }

    /// Deletes every record with the prefix, and returns once none is left.
    pub async fn remove(&self, prefix: &str) -> Result<()> {
        let deadline = Instant::now() + self.step_timeout.0;
        loop {
            let failure = match self.delete_all(prefix).await {
                Ok(left) if left.is_empty() => return Ok(()),
                Ok(left) => Records::among(&left, prefix).likeliest_cause(),
                Err(error) if error.is_transient() => error.to_string(),
                Err(error) => return Err(error.into()),
            };
            if Instant::now() >= deadline {
                return fail(format!("waited {} for the deletions; {failure}", self.step_timeout));
            }
            sleep(REMOVAL_PAUSE).await;
        }
    }

    /// Returns the records that there were.
    async fn delete_all(&self, prefix: &str) -> crate::client::Result<Vec<Object>> {
        let mut left = Vec::new();
        for kind in KINDS {
            left.extend(self.client.objects(&self.query(kind)).await?);
        }
        left.retain(|object| object.metadata().name.starts_with(prefix));
        // Berth removes the other kinds itself.
        let is_users = |object: &&Object| matches!(object.kind(), Kind::Job | Kind::Volume | Kind::Snapshot);
        for object in left.iter().rev().filter(is_users).filter(|object| !object.metadata().is_deleting()) {
            self.delete(&object.reference()).await?;
        }
        Ok(left)
    }

    pub async fn delete(&self, record: &Ref) -> crate::client::Result<()> {
        match self.client.delete(record).await {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(()),
        }
    }

    /// Empties the namespace, of its events too.
    pub async fn close(&self) -> Outcome {
        self.creations.close();
        self.creations.wait().await;
        self.remove("").await?;
        self.is_empty.set(true);
        let events: Vec<Event> = self.client.list(&self.query(Kind::Event)).await?;
        for event in &events {
            self.delete(&event.reference()).await?;
        }
        let mut warnings = events.iter().filter(|event| event.spec.reason == MAY_REMAIN).peekable();
        match warnings.peek() {
            None => Ok("the driver has confirmed every deletion".into()),
            Some(_) => fail(warnings.map(|event| event.spec.message.as_str()).collect::<Vec<_>>().join("; ")),
        }
    }
}
