//! Listings and watches of the keys under a root, which is cut from the keys returned.

use std::collections::VecDeque;
use std::sync::Arc;

use etcd_client::{EventType, GetOptions, KeyValue, WatchOptions, WatchResponse, WatchStream};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryFutureExt};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::connection::{Connection, Patience};
use super::fault::Fault;
use super::revision_of;
use crate::store::{Batch, Entry, Event, Page, Result, Revision, StoreError};

/// Pages are large, because etcd walks the index of all remaining keys for each page.
const PAGE_ENTRIES: i64 = 8000;

pub fn entry(root: &str, stored: KeyValue) -> Result<Entry> {
    let revision = stored.mod_revision().unsigned_abs();
    let (path, value) = stored.into_key_value();
    let key = path.strip_prefix(root.as_bytes()).and_then(|key| str::from_utf8(key).ok());
    let key = key.ok_or_else(|| {
        let path = path.escape_ascii();
        StoreError::Corrupt(format!("etcd's {path} was not written by Berth; delete it"))
    })?;
    Ok(Entry { key: key.to_owned(), value: value.into(), revision })
}

pub fn list(connection: Arc<Connection>, root: &str, prefix: &str) -> BoxStream<'static, Result<Page>> {
    let next = format!("{root}{prefix}");
    pages(Listing { connection, root: root.to_owned(), end: end_of(&next), next, revision: 0, limit: PAGE_ENTRIES })
}

/// etcd serves one range on one core, and waits for its disk at each page that is not in memory.
pub fn list_in_parts(
    connection: Arc<Connection>,
    root: &str,
    prefix: &str,
    cuts: &[String],
) -> BoxStream<'static, Result<Page>> {
    let starts: Vec<_> =
        [prefix].into_iter().chain(cuts.iter().map(String::as_str)).map(|it| format!("{root}{it}")).collect();
    let ends: Vec<_> = starts[1..].iter().map(|cut| cut.clone().into_bytes()).chain([end_of(&starts[0])]).collect();
    let root = root.to_owned();
    let parts = async move {
        let revision = connection.revision().await?;
        let part = |(next, end)| {
            pages(Listing {
                connection: connection.clone(),
                root: root.clone(),
                next,
                end,
                revision,
                limit: PAGE_ENTRIES,
            })
        };
        Ok(stream::select_all(starts.into_iter().zip(ends).map(part)))
    };
    parts.try_flatten_stream().boxed()
}

/// UTF-8 never contains the byte 0xff, so this sorts after every key that has the prefix.
fn end_of(prefix: &str) -> Vec<u8> {
    [prefix.as_bytes(), &[0xff]].concat()
}

fn pages(listing: Listing) -> BoxStream<'static, Result<Page>> {
    // Each page is asked for at once, so that another thread can fetch it while the caller works on the one before.
    let fetch = |mut listing: Listing| AbortOnDropHandle::new(tokio::spawn(async { (listing.page().await, listing) }));
    stream::try_unfold(Some(fetch(listing)), move |fetching| async move {
        let Some(fetching) = fetching else { return Ok(None) };
        let (page, listing) =
            fetching.await.map_err(|error| StoreError::Unavailable(format!("cannot read etcd: {error}")))?;
        let page = page?;
        let rest = page.more.then(|| fetch(listing));
        Ok(Some((page, rest)))
    })
    .boxed()
}

struct Listing {
    connection: Arc<Connection>,
    root: String,
    next: String,
    end: Vec<u8>,
    /// The revision that is listed. It is 0, which means the latest, until the first page has fixed it.
    revision: Revision,
    limit: i64,
}

impl Listing {
    async fn page(&mut self) -> Result<Page> {
        let mut reply = loop {
            let options = GetOptions::new()
                .with_range(self.end.clone())
                .with_revision(self.revision.cast_signed())
                .with_limit(self.limit);
            match self.connection.range(&self.next, Some(options)).await {
                // etcd limits a page by count alone, so large values need a shorter one.
                Err(StoreError::TooLarge(_)) if self.limit > 1 => self.limit = (self.limit / 8).max(1),
                reply => break reply?,
            }
        };
        self.limit = PAGE_ENTRIES.min(self.limit * 2);
        if self.revision == 0 {
            self.revision = revision_of(reply.header());
        }
        let entries = reply.take_kvs().into_iter().map(|stored| entry(&self.root, stored));
        let entries = entries.collect::<Result<Vec<_>>>()?;
        if let Some(last) = entries.last() {
            self.next = format!("{}{}\0", self.root, last.key);
        }
        Ok(Page { entries, revision: self.revision, more: reply.more() })
    }
}

pub fn watch(
    connection: Arc<Connection>,
    root: &str,
    prefix: &str,
    after: Revision,
) -> BoxStream<'static, Result<Batch>> {
    let watcher = Watcher {
        connection,
        root: root.to_owned(),
        path: format!("{root}{prefix}"),
        after,
        ready: VecDeque::new(),
        stream: None,
        patience: Patience::new("watching etcd"),
    };
    stream::try_unfold(watcher, |mut watcher| async move {
        loop {
            if let Some(batch) = watcher.ready.pop_front() {
                return Ok(Some((batch, watcher)));
            }
            match watcher.receive().await {
                Err(trouble @ StoreError::Unavailable(_)) => watcher.patience.pause(&trouble).await,
                other => other?,
            }
        }
    })
    .boxed()
}

struct Watcher {
    connection: Arc<Connection>,
    root: String,
    path: String,
    /// Everything up to here has been delivered or is in `ready`.
    after: Revision,
    ready: VecDeque<Batch>,
    stream: Option<(WatchStream, CancellationToken)>,
    patience: Patience,
}

impl Watcher {
    /// Takes in one message. After an error the next call connects afresh.
    async fn receive(&mut self) -> Result<()> {
        let (mut stream, abandoned) = match self.stream.take() {
            Some(open) => open,
            None => self.connect().await?,
        };
        let Some(message) = abandoned.run_until_cancelled(stream.message()).await else {
            return Ok(());
        };
        let why = match message.map_err(Fault::from) {
            Ok(Some(reply)) if reply.compact_revision() > 0 => return Err(StoreError::Compacted),
            Ok(Some(reply)) if reply.canceled() => reply.cancel_reason().to_owned(),
            Ok(Some(reply)) => {
                self.stream = Some((stream, abandoned));
                return self.accept(&reply);
            }
            Ok(None) => "the member ended the watch".to_owned(),
            // The watch is so far behind that it is cheaper to list again.
            Err(Fault::Final(StoreError::TooLarge(_))) => return Err(StoreError::Compacted),
            Err(Fault::Final(error)) => return Err(error),
            Err(Fault::Undelivered(why) | Fault::Unanswered(why)) => why,
        };
        abandoned.cancel();
        Err(StoreError::Unavailable(why))
    }

    async fn connect(&self) -> Result<(WatchStream, CancellationToken)> {
        // If etcd is behind a revision that this watch has seen, etcd was rolled back, and the caller must list again.
        if self.connection.revision().await? < self.after {
            return Err(StoreError::Compacted);
        }
        // Starting one revision early avoids a fault of older etcds, which omit the deletions of a
        // watch's first revision when it is also the one compacted.
        let start = self.after.max(1).cast_signed();
        let path = self.path.as_str();
        self.connection
            .repeatable(|mut member| async move {
                let options = WatchOptions::new().with_prefix().with_progress_notify();
                let stream = member.watch.watch(path, Some(options.with_start_revision(start))).await?;
                Ok((stream, member.abandoned))
            })
            .await
    }

    fn accept(&mut self, reply: &WatchResponse) -> Result<()> {
        if reply.events().is_empty() && !reply.created() {
            // A periodic progress mark, which keeps a quiet watch ahead of compaction.
            self.after = self.after.max(revision_of(reply.header()));
        }
        let seen = self.after;
        for event in reply.events() {
            let Some(stored) = event.kv() else { continue };
            let entry = entry(&self.root, stored.clone())?;
            let revision = entry.revision;
            if revision <= seen {
                continue;
            }
            let event = match event.event_type() {
                EventType::Put => Event::Put(entry),
                EventType::Delete => Event::Delete { key: entry.key },
            };
            match self.ready.back_mut() {
                Some(batch) if batch.revision == revision => batch.events.push(event),
                _ => self.ready.push_back(Batch { revision, events: vec![event] }),
            }
            self.after = revision;
        }
        Ok(())
    }
}
