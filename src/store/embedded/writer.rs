//! The one thread that writes. All writes that queued up during one fsync share the next, so many writes at once are
//! cheap, and a single write is not delayed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use bytes::Bytes;
use redb::{ReadableTable, Table, WriteTransaction};
use tokio::sync::{mpsc, oneshot};

use super::disk::{self, Disk, ENTRIES, META, REVISION_KEY};
use crate::store::seats::Seats;
use crate::store::{Batch, Entry, Event, Outcome, Result, Revision, StoreError, Txn, Write};

const QUEUE_LENGTH: usize = 4096;
/// A group takes no more work once its [`Work::cost`] reaches this.
const GROUP_COST: u64 = 40 << 20;
/// Left free for deletions, terms and redb's own pages.
const RESERVE_BYTES: u64 = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(30);

pub enum Work {
    Commit(Txn),
    /// Uses up a revision, to serve as a leader's term.
    BeginTerm,
}

struct Job {
    work: Work,
    reply: oneshot::Sender<Result<Outcome>>,
}

pub struct Writer {
    // Fields drop in order: the queue closes, which ends the thread.
    queue: mpsc::Sender<Job>,
    _thread: Joined,
}

struct Joined(Option<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}

impl Writer {
    pub fn start(disk: Arc<Disk>, seats: Arc<Seats>) -> Result<Self> {
        let (queue, jobs) = mpsc::channel(QUEUE_LENGTH);
        let thread = std::thread::Builder::new()
            .name("store-writer".into())
            .spawn(move || serve(&disk, &seats, jobs))
            .map_err(|error| StoreError::Unavailable(format!("cannot start the store's thread: {error}")))?;
        Ok(Self { queue, _thread: Joined(Some(thread)) })
    }

    pub async fn submit(&self, work: Work) -> Result<Outcome> {
        let stuck = || format!("the store's disk has not answered for {PATIENCE:?}; check its health");
        let (reply, outcome) = oneshot::channel();
        let queued = self.queue.send_timeout(Job { work, reply }, PATIENCE).await;
        queued.map_err(|_| StoreError::Unavailable(stuck()))?;
        match tokio::time::timeout(PATIENCE, outcome).await {
            Ok(Ok(outcome)) => outcome,
            _ => Err(StoreError::Unknown(stuck())),
        }
    }
}

impl Work {
    /// A generous guess at the disk space it takes, since each write may copy a page or two.
    fn cost(&self) -> u64 {
        match self {
            Work::Commit(txn) => (2 * txn.bytes() + 8192 * txn.writes.len()) as u64,
            Work::BeginTerm => 0,
        }
    }

    fn adds_data(&self) -> bool {
        let is_put = |write: &Write| matches!(write, Write::Put { .. });
        matches!(self, Work::Commit(txn) if txn.writes.iter().any(is_put))
    }
}

fn serve(disk: &Disk, seats: &Seats, mut jobs: mpsc::Receiver<Job>) {
    let mut alarm = Alarm::default();
    let mut held_over = None;
    while let Some(first) = held_over.take().or_else(|| jobs.blocking_recv()) {
        // Refusing before the disk is really full keeps reads and deletions working.
        let room = disk.free_bytes().map_or(u64::MAX, |free| free.saturating_sub(RESERVE_BYTES));
        let mut cost = first.work.cost();
        if cost > room && first.work.adds_data() {
            alarm.raise(disk.full());
            let _ = first.reply.send(Err(disk.full()));
            continue;
        }
        let mut group = vec![first.work];
        let mut replies = vec![first.reply];
        while let Ok(job) = jobs.try_recv() {
            cost += job.work.cost();
            if cost > room.min(GROUP_COST) || group.len() == QUEUE_LENGTH {
                held_over = Some(job);
                break;
            }
            group.push(job.work);
            replies.push(job.reply);
        }
        let adds_data = group.iter().any(Work::adds_data);
        let outcomes = match commit(disk, seats, group) {
            Ok(outcomes) => {
                if adds_data {
                    alarm.clear();
                }
                outcomes.into_iter().map(Ok).collect()
            }
            Err(error) => {
                alarm.raise(error.clone());
                vec![Err(error); replies.len()]
            }
        };
        for (reply, outcome) in replies.into_iter().zip(outcomes) {
            let _ = reply.send(outcome);
        }
    }
    disk.close();
}

/// Logs an error when it starts and when it ends, and not for each write that meets it.
#[derive(Default)]
struct Alarm(Option<StoreError>);

impl Alarm {
    fn raise(&mut self, error: StoreError) {
        if self.0.as_ref() != Some(&error) {
            tracing::error!("{error}");
            self.0 = Some(error);
        }
    }

    fn clear(&mut self) {
        if self.0.take().is_some() {
            tracing::info!("the store accepts writes again");
        }
    }
}

/// Commits a group with one fsync. No outcome is returned before that, because even a conflict may depend on an earlier
/// write of the same group.
fn commit(disk: &Disk, seats: &Seats, group: Vec<Work>) -> Result<Vec<Outcome>> {
    let transaction = disk.begin_write()?;
    let staged = match stage(&transaction, seats, group) {
        Ok(staged) => staged,
        Err(error) => {
            drop(transaction);
            return Err(disk.failed(error));
        }
    };
    if staged.revision > staged.base {
        transaction.commit().map_err(|error| match disk.failed(error.into()) {
            full @ StoreError::Full(_) => full,
            other => StoreError::Unknown(other.to_string()),
        })?;
        disk.history.append(staged.revision, staged.batches);
    }
    Ok(staged.outcomes)
}

#[derive(Default)]
struct Staged {
    base: Revision,
    revision: Revision,
    /// The final value of each key that the group changes, or `None` if the key is deleted.
    changes: BTreeMap<String, Option<(Revision, Bytes)>>,
    batches: Vec<Batch>,
    outcomes: Vec<Outcome>,
}

type Entries<'t> = Table<'t, &'static [u8], (u64, &'static [u8])>;

fn stage(transaction: &WriteTransaction, seats: &Seats, group: Vec<Work>) -> Result<Staged, redb::Error> {
    let mut meta = transaction.open_table(META)?;
    let mut entries = transaction.open_table(ENTRIES)?;
    let base = disk::number(&meta, REVISION_KEY)?;
    let mut staged = Staged { base, revision: base, ..Staged::default() };
    for work in group {
        let outcome = match work {
            Work::Commit(txn) => staged.apply(&entries, seats, txn)?,
            Work::BeginTerm => {
                staged.revision += 1;
                Outcome::Committed(staged.revision)
            }
        };
        staged.outcomes.push(outcome);
    }
    // Each key is written once, and in key order, so that neighbouring keys find their pages in the cache.
    for (key, change) in std::mem::take(&mut staged.changes) {
        match change {
            Some((revision, value)) => entries.insert(key.as_bytes(), (revision, &value[..]))?,
            None => entries.remove(key.as_bytes())?,
        };
    }
    meta.insert(REVISION_KEY, staged.revision)?;
    Ok(staged)
}

impl Staged {
    fn apply(&mut self, entries: &Entries, seats: &Seats, txn: Txn) -> redb::Result<Outcome> {
        let refusal = txn.refusal(|fence| seats.leads(fence), |key| self.revision_of(entries, key))?;
        if let Some(refusal) = refusal {
            return Ok(refusal);
        }
        let revision = self.revision + 1;
        let mut events = Vec::with_capacity(txn.writes.len());
        for write in txn.writes {
            match write {
                Write::Put { key, value } => {
                    self.changes.insert(key.clone(), Some((revision, value.clone())));
                    events.push(Event::Put(Entry { key, value, revision }));
                }
                Write::Delete { key } => {
                    if self.revision_of(entries, &key)?.is_some() {
                        self.changes.insert(key.clone(), None);
                        events.push(Event::Delete { key });
                    }
                }
            }
        }
        if !events.is_empty() {
            self.revision = revision;
            self.batches.push(Batch { revision, events });
        }
        Ok(Outcome::Committed(self.revision))
    }

    fn revision_of(&self, entries: &Entries, key: &str) -> redb::Result<Option<Revision>> {
        Ok(match self.changes.get(key) {
            Some(change) => change.as_ref().map(|(revision, _)| *revision),
            None => entries.get(key.as_bytes())?.map(|stored| stored.value().0),
        })
    }
}
