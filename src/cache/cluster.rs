//! The records of one store, as a view that is kept current and a way to change them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::own_writes::OwnWrites;
use super::{Clock, codec, follow};
use crate::api::{Change, Object, Ref, Revision, Txn, Uid};
use crate::metrics;
use crate::store::{Fence, Guard, Outcome, Store, StoreError};
use crate::view::View;

/// How long a caller waits for the view to reach a revision that the store already has.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(10);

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
    view: RwLock<View>,
    observers: Mutex<BTreeMap<u64, Observer>>,
    /// Callers that wait for the view to reach a revision.
    waiting: Mutex<BTreeMap<(Revision, u64), oneshot::Sender<()>>>,
    next_id: AtomicU64,
    pub(super) own_writes: OwnWrites,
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
            view: RwLock::new(view),
            observers: Mutex::default(),
            waiting: Mutex::default(),
            next_id: AtomicU64::new(0),
            own_writes: OwnWrites::default(),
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
        self.commit_with(txn, fence, Vec::new()).await
    }

    /// As [`Self::commit`], with further writes to keys that are not records.
    pub async fn commit_with(
        &self,
        txn: Txn,
        fence: Option<Fence>,
        beside: Vec<crate::store::Write>,
    ) -> Result<Outcome, StoreError> {
        let mut encoded = codec::encode_txn(&txn);
        let _expected = self.own_writes.expect(txn.writes, &encoded.writes);
        encoded.writes.extend(beside);
        encoded.guards.extend(fence.map(Guard::Leader));
        let began = Instant::now();
        let outcome = self.store.commit(encoded).await;
        metrics::store_commit(began.elapsed(), label(&outcome));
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
