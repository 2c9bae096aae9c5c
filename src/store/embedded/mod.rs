//! The store of a lone controller: one redb file, written by one thread.

mod disk;
mod listing;
#[cfg(test)]
mod tests;
mod writer;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use tokio::sync::watch;

use self::disk::Disk;
use self::writer::{Work, Writer};
use super::seats::Seats;
use super::{Batch, Entry, Leadership, Outcome, Page, Result, Revision, Store, StoreError, Txn};

/// Dropping it finishes the queued writes and closes the file.
pub struct Embedded {
    disk: Arc<Disk>,
    seats: Arc<Seats>,
    writer: Writer,
}

impl Embedded {
    pub async fn open(path: &Path) -> Result<Self> {
        let path = path.to_owned();
        let disk = Arc::new(blocking(move || Disk::open(path)).await?);
        let seats = Arc::<Seats>::default();
        let writer = Writer::start(disk.clone(), seats.clone())?;
        Ok(Self { disk, seats, writer })
    }
}

#[async_trait]
impl Store for Embedded {
    async fn get(&self, key: &str) -> Result<Option<Entry>> {
        let disk = self.disk.clone();
        let key = key.to_owned();
        blocking(move || disk.get(key)).await
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, Result<Page>> {
        listing::list(self.disk.clone(), prefix.to_owned())
    }

    async fn commit(&self, txn: Txn) -> Result<Outcome> {
        txn.validate(self)?;
        self.writer.submit(Work::Commit(txn)).await
    }

    fn watch(&self, prefix: &str, after: Revision) -> BoxStream<'static, Result<Batch>> {
        self.disk.history.watch(prefix, after)
    }

    fn max_operations(&self) -> usize {
        2048
    }

    fn max_bytes(&self) -> usize {
        8 << 20
    }

    fn shared(&self) -> bool {
        false
    }

    async fn campaign(&self, address: &str) -> Result<Leadership> {
        let place = self.seats.reach_front(address).await;
        loop {
            // An error is not logged here, because the writer logs why it cannot store a term.
            if let Ok(Outcome::Committed(term)) = self.writer.submit(Work::BeginTerm).await {
                return Ok(place.lead(term));
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    fn candidates(&self) -> watch::Receiver<Vec<String>> {
        self.seats.addresses()
    }
}

async fn blocking<T: Send + 'static>(read: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let finished = tokio::task::spawn_blocking(read).await;
    finished.map_err(|error| StoreError::Unavailable(format!("cannot read the store: {error}")))?
}
