//! Recent revisions, kept in memory to serve the watches of the back ends that live in one process.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Batch, Event, Result, Revision, StoreError};

#[derive(Clone, Copy)]
pub struct Retention {
    /// Bytes kept for a watcher that has yet to start.
    pub always: usize,
    /// Bytes kept for a reader that has fallen behind.
    pub at_most: usize,
}

pub struct History {
    log: Mutex<Log>,
    // Unlike a watch channel, `Notify` wakes its waiters in a fixed order, which the simulation needs.
    grown: Notify,
}

struct Log {
    retention: Retention,
    batches: VecDeque<Arc<Batch>>,
    bytes: usize,
    /// Every batch later than this is held.
    floor: Revision,
    head: Revision,
    /// How far each reader has come.
    cursors: BTreeMap<u64, Revision>,
    next_cursor: u64,
}

/// A reader's place in the history, which holds back trimming while it exists.
pub struct Cursor {
    history: Arc<History>,
    id: u64,
}

impl History {
    pub fn new(revision: Revision, retention: Retention) -> Arc<Self> {
        let log = Log {
            retention,
            batches: VecDeque::new(),
            bytes: 0,
            floor: revision,
            head: revision,
            cursors: BTreeMap::new(),
            next_cursor: 0,
        };
        Arc::new(Self { log: Mutex::new(log), grown: Notify::new() })
    }

    /// Adds what happened up to `head`.
    pub fn append(&self, head: Revision, batches: impl IntoIterator<Item = Batch>) {
        let mut log = self.log.lock();
        let known = log.head;
        let before = log.bytes;
        for batch in batches.into_iter().filter(|batch| batch.revision > known) {
            log.bytes += weight(&batch);
            log.batches.push_back(Arc::new(batch));
        }
        log.head = known.max(head);
        // Each append trims only a little, which gives a reader time to go from a long listing to its watch.
        let allowance = 2 * (log.bytes - before);
        log.trim(allowance);
        drop(log);
        self.grown.notify_waiters();
    }

    /// Forgets everything up to `revision`, so that readers who have not passed it must list again.
    pub fn compact(&self, revision: Revision) {
        let mut log = self.log.lock();
        while log.batches.front().is_some_and(|batch| batch.revision <= revision) {
            log.forget_oldest();
        }
        log.floor = log.floor.max(revision);
        log.head = log.head.max(revision);
        drop(log);
        self.grown.notify_waiters();
    }

    pub fn head(&self) -> Revision {
        self.log.lock().head
    }

    pub fn cursor(self: &Arc<Self>, after: Revision) -> Cursor {
        let mut log = self.log.lock();
        let id = log.next_cursor;
        log.next_cursor += 1;
        log.cursors.insert(id, after);
        Cursor { history: self.clone(), id }
    }

    pub fn watch(self: &Arc<Self>, prefix: &str, after: Revision) -> BoxStream<'static, Result<Batch>> {
        let start = (self.cursor(after), prefix.to_owned());
        stream::try_unfold(start, |(cursor, prefix)| async move {
            loop {
                let batch = cursor.next().await?;
                let wanted = batch.events.iter().filter(|event| event.key().starts_with(&prefix));
                let events: Vec<Event> = wanted.cloned().collect();
                if !events.is_empty() {
                    let batch = Batch { revision: batch.revision, events };
                    return Ok(Some((batch, (cursor, prefix))));
                }
            }
        })
        .boxed()
    }
}

impl Cursor {
    async fn next(&self) -> Result<Arc<Batch>> {
        loop {
            let grown = self.history.grown.notified();
            if let Some(batch) = self.history.log.lock().advance(self.id)? {
                return Ok(batch);
            }
            grown.await;
        }
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        self.history.log.lock().cursors.remove(&self.id);
    }
}

impl Log {
    fn advance(&mut self, cursor: u64) -> Result<Option<Arc<Batch>>> {
        let after = self.cursors.get(&cursor).copied().filter(|&after| after >= self.floor);
        let after = after.ok_or(StoreError::Compacted)?;
        let next = self.batches.partition_point(|batch| batch.revision <= after);
        let batch = self.batches.get(next).cloned();
        let reached = batch.as_ref().map_or(after.max(self.head), |batch| batch.revision);
        self.cursors.insert(cursor, reached);
        self.trim(usize::MAX);
        Ok(batch)
    }

    /// Drops about `allowance` bytes that nobody waits for, and whatever exceeds the hard limit.
    fn trim(&mut self, allowance: usize) {
        let live = self.cursors.values().copied().filter(|&after| after >= self.floor);
        let read_by_all = live.min().unwrap_or(Revision::MAX);
        let goal = self.retention.always.max(self.bytes.saturating_sub(allowance));
        while let Some(oldest) = self.batches.front() {
            let spare = self.bytes > goal && oldest.revision <= read_by_all;
            if !spare && self.bytes <= self.retention.at_most {
                break;
            }
            self.forget_oldest();
        }
    }

    fn forget_oldest(&mut self) {
        if let Some(batch) = self.batches.pop_front() {
            self.bytes -= weight(&batch);
            self.floor = batch.revision;
        }
    }
}

fn weight(batch: &Batch) -> usize {
    let events = batch.events.iter().map(|event| match event {
        Event::Put(entry) => size_of::<Event>() + entry.key.len() + entry.value.len(),
        Event::Delete { key } => size_of::<Event>() + key.len(),
    });
    size_of::<Batch>() + events.sum::<usize>()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Entry;

    fn history() -> Arc<History> {
        History::new(1, Retention { always: 5_000, at_most: 100_000 })
    }

    fn write(history: &History, count: u64) {
        for _ in 0..count {
            let revision = history.head() + 1;
            let entry = Entry { key: "k".into(), value: vec![0; 1000].into(), revision };
            history.append(revision, [Batch { revision, events: vec![Event::Put(entry)] }]);
        }
    }

    #[tokio::test]
    async fn a_burst_is_kept_until_the_watcher_has_read_it() {
        let history = history();
        let mut watch = history.watch("", 1);
        write(&history, 50);
        for revision in 2..=51 {
            assert_eq!(watch.next().await.unwrap().unwrap().revision, revision);
        }
        assert!(history.log.lock().bytes <= 5_000);
    }

    #[tokio::test]
    async fn a_watcher_that_stops_reading_is_cut_off_and_holds_no_memory() {
        let history = history();
        let mut watch = history.watch("", 1);
        write(&history, 500);
        assert!(history.log.lock().bytes <= 5_000);
        assert_eq!(watch.next().await, Some(Err(StoreError::Compacted)));
        assert_eq!(watch.next().await, None);
    }

    #[tokio::test]
    async fn a_listing_keeps_what_its_watch_will_need() {
        let history = history();
        let listing = history.cursor(1);
        write(&history, 50);
        drop(listing);
        assert_eq!(history.watch("", 1).next().await.unwrap().unwrap().revision, 2);
    }
}
