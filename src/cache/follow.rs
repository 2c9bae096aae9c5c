//! Keeps a view current: one watch over one prefix, applied a whole revision at a time.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;

use super::cluster::Cluster;
use super::codec::{self, RECORDS};
use crate::api::{Kind, Object, Ref, Revision};
use crate::store::{Event, Page, Store, StoreError};
use crate::view::{self, View};

const RETRY: Duration = Duration::from_millis(250);
const PAGES_AT_ONCE: usize = 3;

pub async fn load(store: &dyn Store) -> Result<View, StoreError> {
    loop {
        match load_once(store).await {
            Err(error @ (StoreError::Compacted | StoreError::Unavailable(_))) => pause(&error).await,
            result => return result,
        }
    }
}

async fn load_once(store: &dyn Store) -> Result<View, StoreError> {
    let mut view = View::default();
    // Parsing takes longer than reading or indexing, so it is spread over the cores.
    let parse = |page| async {
        let parsed = tokio::spawn(async { decode_page(page) }).await;
        parsed.map_err(|error| StoreError::Unavailable(format!("cannot read the store: {error}")))?
    };
    // Each part then has one of the three kinds that make up most of a large cluster.
    let cuts = [Kind::Attachment, Kind::Volume].map(codec::prefix_of);
    let mut pages = store.list_in_parts(RECORDS, &cuts).map_ok(parse).try_buffered(PAGES_AT_ONCE);
    while let Some((revision, records)) = pages.try_next().await? {
        for (target, object) in records {
            view.apply(&target, Some(object));
        }
        view.advance_to(revision);
    }
    Ok(view)
}

fn decode_page(page: Page) -> Result<(Revision, Vec<(Ref, Object)>), StoreError> {
    let mut records = Vec::with_capacity(page.entries.len());
    for entry in page.entries {
        if let Some(target) = codec::target_of(&entry.key)? {
            let mut object = codec::decode(&target, &entry)?;
            // The view would do this too. Here the copies are freed at once, and the next record is parsed into their room.
            if let Some((_, previous)) = records.last() {
                view::share(&mut object, previous);
            }
            records.push((target, object));
        }
    }
    Ok((page.revision, records))
}

pub async fn follow(cluster: Arc<Cluster>) -> StoreError {
    loop {
        let result = match watch(&cluster).await {
            Err(StoreError::Compacted) => relist(&cluster).await,
            Err(error) => Err(error),
        };
        match result {
            Ok(()) => {}
            Err(error @ (StoreError::Corrupt(_) | StoreError::NewerFormat(_))) => return error,
            Err(error) => pause(&error).await,
        }
    }
}

async fn pause(error: &StoreError) {
    tracing::warn!(%error, "cannot read the store; trying again");
    tokio::time::sleep(RETRY).await;
}

async fn watch(cluster: &Cluster) -> Result<Infallible, StoreError> {
    let seen = cluster.view().revision();
    let mut batches = cluster.store().watch(RECORDS, seen);
    while let Some(batch) = batches.try_next().await? {
        let mut records = Vec::with_capacity(batch.events.len());
        for event in &batch.events {
            let Some(target) = codec::target_of(event.key())? else { continue };
            let new = match event {
                Event::Put(entry) => {
                    Some(cluster.own_writes.take(entry).map_or_else(|| codec::decode(&target, entry), Ok)?)
                }
                Event::Delete { .. } => None,
            };
            records.push((target, new));
        }
        cluster.advance(batch.revision, records, false);
        tokio::task::consume_budget().await;
    }
    Err(StoreError::Unavailable("the store ended the watch".into()))
}

/// Lists again and applies the difference as one update, so that nobody plans on half a listing.
async fn relist(cluster: &Cluster) -> Result<(), StoreError> {
    let mut records: Vec<(Ref, Option<Object>)> = Vec::new();
    let mut listed = HashSet::new();
    let mut revision = 0;
    let mut pages = cluster.store().list(RECORDS);
    while let Some(page) = pages.try_next().await? {
        revision = page.revision;
        let view = cluster.view();
        for entry in &page.entries {
            let Some(target) = codec::target_of(&entry.key)? else { continue };
            if view.object(&target).is_none_or(|known| known.metadata().resource_version != entry.revision) {
                records.push((target.clone(), Some(codec::decode(&target, entry)?)));
            }
            listed.insert(target);
        }
    }
    let view = cluster.view();
    let known = Kind::ALL.iter().flat_map(|kind| view.list(*kind, None, None)).map(|object| object.reference());
    records.extend(known.filter(|target| !listed.contains(target)).map(|target| (target, None)));
    drop(view);
    cluster.advance(revision, records, true);
    Ok(())
}
