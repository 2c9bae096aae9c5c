//! The records of one store, as a view that is kept current and a way to change them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::gathering::Gathering;
use super::intake::Intake;
use super::merge::{self, Note, Part, Room};
use super::own_writes::OwnWrites;
use super::{Clock, codec, follow};
use crate::api::{Change, Object, Ref, Revision, Txn, Uid};
use crate::metrics;
use crate::store::{self, Fence, Guard, Outcome, Store, StoreError};
use crate::view::View;

/// How long a caller waits for the view to reach a revision that the store already has.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(10);

/// More than one, so that the store has the next group of users' writes at hand when it has finished with one.
const USERS_TURNS_AT_ONCE: usize = 3;

/// More writes than this are encoded on another thread, so that the leader can plan meanwhile. Fewer are not worth the wait.
const FEW_WRITES: usize = 32;

/// One advance of the view to a later revision.
pub struct Update<'a> {
    /// The view after the update.
    pub view: &'a View,
    pub changes: &'a [Change],
    /// The watch fell behind and the records were listed again, so `changes` spans revisions that were never seen.
    pub gap: bool,
}

type Observer = Box<dyn FnMut(&Update) + Send>;

pub struct Cluster {
    store: Arc<dyn Store>,
    clock: Clock,
    /// Where the cluster was opened.
    runtime: Handle,
    view: RwLock<View>,
    observers: Mutex<BTreeMap<u64, Observer>>,
    /// Callers that wait for the view to reach a revision.
    waiting: Mutex<BTreeMap<(Revision, u64), oneshot::Sender<()>>>,
    next_id: AtomicU64,
    pub(super) own_writes: OwnWrites,
    users_writes: Gathering<Part, Result<Outcome, StoreError>>,
    pub intake: Intake,
}

/// Dropping it ends the observation.
pub struct Observation(Weak<Cluster>, u64);

impl Drop for Observation {
    fn drop(&mut self) {
        if let Some(cluster) = self.0.upgrade() {
            let _observer = cluster.observers.lock().remove(&self.1);
        }
    }
}

impl Cluster {
    /// Loads every record. The future keeps the view current, and ends only with an error that retrying will not fix.
    pub async fn open(
        store: Arc<dyn Store>,
        clock: Clock,
    ) -> Result<(Arc<Self>, impl Future<Output = StoreError> + Send + 'static), StoreError> {
        let view = follow::load(&*store).await?;
        let cluster = Arc::new(Self {
            store,
            clock,
            runtime: Handle::current(),
            view: RwLock::new(view),
            observers: Mutex::default(),
            waiting: Mutex::default(),
            next_id: AtomicU64::new(0),
            own_writes: OwnWrites::default(),
            users_writes: Gathering::new(USERS_TURNS_AT_ONCE),
            intake: Intake::default(),
        });
        Ok((cluster.clone(), follow::follow(cluster)))
    }

    pub fn store(&self) -> &Arc<dyn Store> {
        &self.store
    }

    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    pub fn new_uid(&self) -> Uid {
        self.clock.new_uid()
    }

    /// The view cannot advance while this guard is held. Hold it briefly, never across an await, and never twice at
    /// once.
    pub fn view(&self) -> RwLockReadGuard<'_, View> {
        self.view.read()
    }

    /// Calls `observer` for each later update, before anyone else can see the updated view. The observer must be quick,
    /// and must not call [`Self::view`]. To miss nothing, register it while holding the view that it starts from.
    pub fn observe(self: &Arc<Self>, observer: impl FnMut(&Update) + Send + 'static) -> Observation {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        self.observers.lock().insert(id, Box::new(observer));
        Observation(Arc::downgrade(self), id)
    }

    /// Commits `txn`, as the leader if a fence is given. It returns once the view shows either the transaction or the
    /// write that it conflicted with.
    pub async fn commit(&self, txn: Txn, fence: Option<Fence>) -> Result<Outcome, StoreError> {
        let encoded = codec::encode_txn(&txn);
        let _expected = self.own_writes.expect(txn.writes, &encoded.writes);
        self.show(self.send(encoded, fence).await).await
    }

    /// As [`Self::commit`], for a user's write. Those that arrive while the store is busy are sent to it together.
    /// A new Job may be stored with the leader's first step, and then has a status already.
    pub async fn commit_for_user(&self, txn: Txn, note: Option<Note>) -> Result<Outcome, StoreError> {
        if let Some(outcome) = self.intake.offer(&txn, &note).await {
            return outcome;
        }
        let part = Part { txn: codec::encode_txn(&txn), note };
        let _expected = self.own_writes.expect(txn.writes, &part.txn.writes);
        let outcome = self.users_writes.join(part, |parts| self.send_each(parts, None)).await;
        outcome.unwrap_or_else(|| Err(StoreError::Unknown("the write was cut off on its way to the store".into())))
    }

    /// As [`Self::commit`] for each, in as few of the store's transactions as will hold them.
    pub async fn commit_each(&self, txns: Vec<(Txn, Option<Note>)>, fence: Fence) -> Vec<Result<Outcome, StoreError>> {
        let count = txns.len();
        let is_large = txns.iter().map(|(txn, _)| txn.writes.len()).sum::<usize>() > FEW_WRITES;
        let encode = async {
            let with_part = |(txn, note)| {
                let part = Part { txn: codec::encode_txn(&txn), note };
                (txn, part)
            };
            txns.into_iter().map(with_part).collect::<(Vec<_>, Vec<_>)>()
        };
        let encoded = if is_large { self.runtime.spawn(encode).await } else { Ok(encode.await) };
        let Ok((txns, parts)) = encoded else {
            return vec![Err(StoreError::Unavailable("the controller is stopping".into())); count];
        };
        let expect = |(txn, part): (Txn, &Part)| self.own_writes.expect(txn.writes, &part.txn.writes);
        let _expected: Vec<_> = txns.into_iter().zip(&parts).map(expect).collect();
        self.send_each(parts, Some(fence)).await
    }

    async fn send_each(&self, parts: Vec<Part>, fence: Option<Fence>) -> Vec<Result<Outcome, StoreError>> {
        // The rest is for the fence and the head.
        let room = Room {
            operations: self.store.max_operations().saturating_sub(1),
            bytes: self.store.max_bytes().saturating_sub(codec::HEAD.len()),
        };
        let groups = merge::groups(&parts, room).into_iter().map(|group| self.send_together(&parts[group], fence));
        join_all(groups).await.concat()
    }

    async fn send_together(&self, parts: &[Part], fence: Option<Fence>) -> Vec<Result<Outcome, StoreError>> {
        match self.send(merge::merged(parts), fence).await {
            // One of them may be the cause, and must not keep the others from being stored.
            Ok(Outcome::Conflict) | Err(StoreError::TooLarge(_) | StoreError::Invalid(_)) if parts.len() > 1 => {
                let alone = |part| async move { self.show(self.send(merge::merged(part), fence).await).await };
                join_all(parts.chunks(1).map(alone)).await
            }
            outcome => vec![self.show(outcome).await; parts.len()],
        }
    }

    async fn send(&self, mut encoded: store::Txn, fence: Option<Fence>) -> Result<Outcome, StoreError> {
        encoded.writes.push(store::Write::Put { key: codec::HEAD.into(), value: Bytes::new() });
        encoded.guards.extend(fence.map(Guard::Leader));
        let began = Instant::now();
        let outcome = self.store.commit(encoded).await;
        metrics::store_commit(began.elapsed(), label(&outcome));
        outcome
    }

    /// Passes the outcome on once the view shows its cause.
    async fn show(&self, outcome: Result<Outcome, StoreError>) -> Result<Outcome, StoreError> {
        match outcome {
            // A failure to catch up is ignored. The write is stored either way, and guards protect anyone who plans on
            // a stale view.
            Ok(Outcome::Committed(revision)) => drop(self.reach(revision).await),
            Ok(Outcome::Conflict) => self.reach_head().await?,
            _ => {}
        }
        outcome
    }

    /// Returns once the view has every write that any controller has acknowledged.
    pub async fn catch_up(&self) -> Result<(), StoreError> {
        if self.store.shared() { self.reach_head().await } else { Ok(()) }
    }

    /// Returns once the view has every write that the store has, acknowledged or not.
    pub async fn reach_head(&self) -> Result<(), StoreError> {
        let head = self.store.get(codec::HEAD).await?;
        self.reach(head.map_or(0, |head| head.revision)).await
    }

    async fn reach(&self, revision: Revision) -> Result<(), StoreError> {
        let (reached, wait) = oneshot::channel();
        let ticket = (revision, self.next_id.fetch_add(1, Ordering::Relaxed));
        {
            let view = self.view();
            if view.revision() >= revision {
                return Ok(());
            }
            self.waiting.lock().insert(ticket, reached);
        }
        if tokio::time::timeout(CATCH_UP_TIMEOUT, wait).await.is_err() {
            self.waiting.lock().remove(&ticket);
            return Err(StoreError::Unavailable(
                "this controller is behind the store; try again, or ask another".into(),
            ));
        }
        Ok(())
    }

    pub(super) fn advance(&self, revision: Revision, records: Vec<(Ref, Option<Object>)>, gap: bool) {
        let mut view = self.view.write();
        let changes = records.into_iter().map(|(target, new)| view.apply(&target, new));
        let changes: Vec<_> = changes.filter(|change| change.sides().next().is_some()).collect();
        view.advance_to(revision);
        for observer in self.observers.lock().values_mut() {
            observer(&Update { view: &view, changes: &changes, gap });
        }
        drop(view);
        let mut waiting = self.waiting.lock();
        while let Some(first) = waiting.first_entry().filter(|first| first.key().0 <= revision) {
            let _ = first.remove().send(());
        }
    }
}

fn label(outcome: &Result<Outcome, StoreError>) -> &'static str {
    match outcome {
        Ok(Outcome::Committed(_)) => "committed",
        Ok(Outcome::Conflict) => "conflict",
        Ok(Outcome::Deposed) => "deposed",
        Err(_) => "error",
    }
}
