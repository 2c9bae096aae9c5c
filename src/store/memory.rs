//! A store for simulations and tests: no threads, I/O or clock, and the same order on every run.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::history::{History, Retention};
use super::seats::Seats;
use super::{Batch, Entry, Event, Leadership, Outcome, Page, Result, Revision, Store, Txn, Write};

/// Small, so that tests meet listings of several pages.
const PAGE_ENTRIES: usize = 16;

/// Clones of this value share one store, as controllers share one etcd. It has the same limits as etcd.
#[derive(Clone)]
pub struct Memory {
    entries: Arc<Mutex<BTreeMap<String, Entry>>>,
    history: Arc<History>,
    seats: Arc<Seats>,
}

/// A leader that no longer leads and has not been told.
pub struct Expired(CancellationToken);

impl Expired {
    /// Lets its [`Leadership::lost`] resolve.
    pub fn tell(self) {
        self.0.cancel();
    }
}

impl Default for Memory {
    fn default() -> Self {
        Self::new()
    }
}

impl Memory {
    pub fn new() -> Self {
        let everything = Retention { always: usize::MAX, at_most: usize::MAX };
        Self { entries: Arc::default(), history: History::new(1, everything), seats: Arc::default() }
    }

    pub fn revision(&self) -> Revision {
        self.history.head()
    }

    /// Ends every watch, now or later, that has yet to pass `revision`.
    pub fn compact(&self, revision: Revision) {
        self.history.compact(revision.min(self.revision()));
    }

    /// Ends the leader's lease without telling it, so that two controllers can believe that they lead.
    pub fn expire_leader(&self) -> Option<Expired> {
        self.seats.unseat().map(Expired)
    }
}

#[async_trait]
impl Store for Memory {
    async fn get(&self, key: &str) -> Result<Option<Entry>> {
        Ok(self.entries.lock().get(key).cloned())
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, Result<Page>> {
        let entries = self.entries.lock();
        let revision = self.revision();
        let from_prefix = entries.range(prefix.to_owned()..).map(|(_, entry)| entry);
        let mut rest = from_prefix.take_while(|entry| entry.key.starts_with(prefix)).peekable();
        let mut pages = Vec::new();
        while pages.is_empty() || rest.peek().is_some() {
            let entries = rest.by_ref().take(PAGE_ENTRIES).cloned().collect();
            pages.push(Ok(Page { entries, revision, more: rest.peek().is_some() }));
        }
        stream::iter(pages).boxed()
    }

    async fn commit(&self, txn: Txn) -> Result<Outcome> {
        txn.validate(self)?;
        let mut entries = self.entries.lock();
        let Ok(refusal) = txn.refusal::<Infallible>(
            |fence| self.seats.leads(fence),
            |key| Ok(entries.get(key).map(|entry| entry.revision)),
        );
        if let Some(outcome) = refusal {
            return Ok(outcome);
        }
        let revision = self.revision() + 1;
        let apply = |write| match write {
            Write::Put { key, value } => {
                let entry = Entry { key, value, revision };
                entries.insert(entry.key.clone(), entry.clone());
                Some(Event::Put(entry))
            }
            Write::Delete { key } => entries.remove(&key).map(|_| Event::Delete { key }),
        };
        let events: Vec<Event> = txn.writes.into_iter().filter_map(apply).collect();
        if !events.is_empty() {
            self.history.append(revision, [Batch { revision, events }]);
        }
        Ok(Outcome::Committed(self.revision()))
    }

    fn watch(&self, prefix: &str, after: Revision) -> BoxStream<'static, Result<Batch>> {
        self.history.watch(prefix, after)
    }

    fn max_operations(&self) -> usize {
        128
    }

    fn max_bytes(&self) -> usize {
        1408 << 10
    }

    fn shared(&self) -> bool {
        true
    }

    async fn campaign(&self, address: &str) -> Result<Leadership> {
        let place = self.seats.reach_front(address).await;
        // As on etcd, an election uses up a revision that no watch delivers.
        let _no_commits = self.entries.lock();
        let term = self.revision() + 1;
        self.history.append(term, []);
        Ok(place.lead(term))
    }

    fn candidates(&self) -> watch::Receiver<Vec<String>> {
        self.seats.addresses()
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;
    use crate::store::StoreError;
    use crate::store::contract::{contract, fenced, put};

    contract!(((), Arc::new(Memory::new())));

    #[tokio::test]
    async fn an_expired_leader_is_fenced_out_before_it_is_told() {
        let store = Memory::new();
        let old = store.campaign("a").await.unwrap();
        let expired = store.expire_leader().unwrap();
        let new = store.campaign("b").await.unwrap();
        assert_eq!(old.lost().now_or_never(), None);
        assert_eq!(fenced(&store, old.fence()).await, Outcome::Deposed);
        expired.tell();
        old.lost().await;
        drop(old);
        assert!(matches!(fenced(&store, new.fence()).await, Outcome::Committed(_)));
    }

    #[tokio::test]
    async fn compaction_ends_only_the_watches_that_are_behind_it() {
        let store = Memory::new();
        let first = put(&store, "a", "1").await;
        let mut behind = store.watch("", first - 1);
        let mut level = store.watch("", first);
        let second = put(&store, "a", "2").await;
        store.compact(first);
        assert_eq!(behind.next().await, Some(Err(StoreError::Compacted)));
        assert_eq!(level.next().await.unwrap().unwrap().revision, second);
    }
}
