//! Loads entries in many transactions. A marker key shows that the restore is unfinished until the last one is stored.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures::TryStreamExt;

use crate::store::{Guard, Outcome, Result, Revision, Store, StoreError, Txn, Write};

const MARKER: &str = ".restoring";

/// Loads `entries` into a store that is empty, or that holds only an interrupted restore. Of two
/// entries with one key the later wins, so a caller adds or replaces entries by chaining its own.
pub async fn restore(store: &dyn Store, entries: impl IntoIterator<Item = Result<(String, Bytes)>>) -> Result<()> {
    let mut loader = Loader::claim(store).await?;
    for entry in entries {
        let (key, value) = entry?;
        if key == MARKER {
            return Err(StoreError::Invalid("this backup was taken of a half-restored store; use another".into()));
        }
        loader.push(Write::Put { key, value }).await?;
    }
    loader.finish().await
}

pub async fn refuse_if_half_restored(store: &dyn Store) -> Result<()> {
    match store.get(MARKER).await? {
        None => Ok(()),
        Some(_) => Err(StoreError::Corrupt(
            "a restore into this store has not finished; wait for it, or run `berth store restore` again".into(),
        )),
    }
}

struct Loader<'a> {
    store: &'a dyn Store,
    /// The marker's revision. Guarding on it stops this restore once another takes over.
    claim: Revision,
    pending: BTreeMap<String, Write>,
    bytes: usize,
}

impl<'a> Loader<'a> {
    async fn claim(store: &'a dyn Store) -> Result<Self> {
        let key = MARKER.to_owned();
        let interrupted = store.get(MARKER).await?;
        let guard = match &interrupted {
            Some(marker) => Guard::Unchanged { key: key.clone(), revision: marker.revision },
            None => {
                refuse_if_used(store).await?;
                Guard::Absent { key: key.clone() }
            }
        };
        let claim = commit(store, guard, vec![Write::Put { key, value: Bytes::new() }]).await?;
        let mut loader = Self { store, claim, pending: BTreeMap::new(), bytes: 0 };
        if interrupted.is_some() {
            loader.clear().await?;
        } else if let Err(error) = refuse_if_used(store).await {
            // A controller wrote to the store between the first check and the marker, so remove the marker and refuse.
            loader.finish().await?;
            return Err(error);
        }
        Ok(loader)
    }

    async fn clear(&mut self) -> Result<()> {
        let mut pages = self.store.list("");
        while let Some(page) = pages.try_next().await? {
            for entry in page.entries.into_iter().filter(|entry| entry.key != MARKER) {
                self.push(Write::Delete { key: entry.key }).await?;
            }
        }
        Ok(())
    }

    async fn push(&mut self, write: Write) -> Result<()> {
        if self.pending.len() == self.store.max_operations()
            || MARKER.len() + self.bytes + write.bytes() > self.store.max_bytes()
        {
            self.flush().await?;
        }
        self.bytes += write.bytes();
        self.pending.insert(write.key().to_owned(), write);
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        self.bytes = 0;
        let writes = std::mem::take(&mut self.pending).into_values().collect();
        let guard = Guard::Unchanged { key: MARKER.to_owned(), revision: self.claim };
        commit(self.store, guard, writes).await.map(drop)
    }

    async fn finish(mut self) -> Result<()> {
        self.push(Write::Delete { key: MARKER.to_owned() }).await?;
        self.flush().await
    }
}

async fn refuse_if_used(store: &dyn Store) -> Result<()> {
    let entries = store.list("").try_next().await?.into_iter().flat_map(|page| page.entries);
    match entries.map(|entry| entry.key).find(|key| key != MARKER) {
        None => Ok(()),
        Some(key) => Err(StoreError::Invalid(format!(
            "the store is not empty (it holds {key}); restore into a new data folder or etcd prefix"
        ))),
    }
}

async fn commit(store: &dyn Store, guard: Guard, writes: Vec<Write>) -> Result<Revision> {
    match store.commit(Txn { guards: vec![guard], writes }).await? {
        Outcome::Committed(revision) => Ok(revision),
        Outcome::Conflict | Outcome::Deposed => {
            Err(StoreError::Invalid("another restore has started on this store; let that one finish".into()))
        }
    }
}
