//! Tests that every back end must pass, so that a simulation on one of them also holds for the others.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};

use super::{Entry, Event, Fence, Guard, Outcome, Page, Revision, Store, StoreError, Txn, Write};

/// Makes a test of each case. `$setup` gives something to keep alive, and an empty store.
macro_rules! contract {
    ($setup:expr $(, #[$attribute:meta])?) => {
        contract!(@each [$(#[$attribute])?] $setup;
            a_transaction_writes_all_its_keys_at_one_revision
            a_failed_guard_writes_nothing
            a_transaction_that_changes_nothing_makes_no_revision
            racing_increments_lose_no_update
            a_listing_is_one_snapshot_in_key_order
            a_listing_in_parts_has_each_key_once_at_one_revision
            a_watch_replays_then_follows_whole_revisions
            limits_are_usable_to_the_full_and_no_further
            candidates_lead_in_turn_and_old_fences_fail
            a_dropped_campaign_withdraws
            a_backup_restores_into_an_empty_store
        );
    };
    (@each $attributes:tt $setup:expr; $($case:ident)*) => {
        $(contract!(@one $attributes $setup; $case);)*
    };
    (@one [$(#[$attribute:meta])?] $setup:expr; $case:ident) => {
        #[tokio::test]
        $(#[$attribute])?
        async fn $case() {
            let (_keep, store) = $setup;
            $crate::store::contract::soon($crate::store::contract::$case(store)).await;
        }
    };
}
pub(crate) use contract;

pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(120), future).await.expect("it took too long")
}

pub fn set(key: &str, value: impl Into<Bytes>) -> Write {
    Write::Put { key: key.into(), value: value.into() }
}

pub fn delete(key: &str) -> Write {
    Write::Delete { key: key.into() }
}

pub fn unguarded(writes: impl IntoIterator<Item = Write>) -> Txn {
    Txn { guards: Vec::new(), writes: writes.into_iter().collect() }
}

pub async fn write(store: &dyn Store, writes: impl IntoIterator<Item = Write>) -> Revision {
    match store.commit(unguarded(writes)).await {
        Ok(Outcome::Committed(revision)) => revision,
        other => panic!("{other:?}"),
    }
}

pub async fn put(store: &dyn Store, key: &str, value: impl Into<Bytes>) -> Revision {
    write(store, [set(key, value)]).await
}

pub async fn value(store: &dyn Store, key: &str) -> Option<Bytes> {
    store.get(key).await.unwrap().map(|entry| entry.value)
}

pub async fn everything(store: &dyn Store) -> Vec<(String, Bytes)> {
    let pages: Vec<Page> = store.list("").try_collect().await.unwrap();
    pages.into_iter().flat_map(|page| page.entries).map(|entry| (entry.key, entry.value)).collect()
}

pub async fn fenced(store: &dyn Store, fence: Fence) -> Outcome {
    let txn = Txn { guards: vec![Guard::Leader(fence)], writes: vec![set("fenced", "")] };
    store.commit(txn).await.unwrap()
}

pub async fn candidates_become(store: &dyn Store, expected: &[&str]) {
    soon(store.candidates().wait_for(|addresses| addresses == expected)).await.unwrap();
}

pub async fn fill(store: &dyn Store, prefix: &str, count: usize) -> Revision {
    let writes: Vec<Write> = (0..count).map(|n| set(&format!("{prefix}{n:05}"), "old")).collect();
    let mut revision = 0;
    for chunk in writes.chunks(store.max_operations()) {
        revision = write(store, chunk.to_vec()).await;
    }
    revision
}

fn entry(key: &str, value: &'static str, revision: Revision) -> Entry {
    Entry { key: key.into(), value: value.into(), revision }
}

pub async fn a_transaction_writes_all_its_keys_at_one_revision(store: Arc<dyn Store>) {
    let first = put(&*store, "gone", "1").await;
    let second = write(&*store, [set("a", "1"), set("é/b", ""), delete("gone")]).await;
    assert!(second > first);
    assert_eq!(store.get("a").await, Ok(Some(entry("a", "1", second))));
    assert_eq!(store.get("é/b").await, Ok(Some(entry("é/b", "", second))));
    assert_eq!(store.get("gone").await, Ok(None));
}

pub async fn a_failed_guard_writes_nothing(store: Arc<dyn Store>) {
    let stale = put(&*store, "a", "1").await;
    let current = put(&*store, "a", "1").await;
    let unchanged = |key: &str, revision| Guard::Unchanged { key: key.into(), revision };
    let good = vec![unchanged("a", current), Guard::Absent { key: "b".into() }];
    for bad in [
        unchanged("a", stale),
        unchanged("a", u64::MAX),
        unchanged("b", current),
        unchanged("b", 0),
        Guard::Absent { key: "a".into() },
    ] {
        let guards = [good.clone(), vec![bad.clone()]].concat();
        let outcome = store.commit(Txn { guards, writes: vec![set("b", "2"), delete("a")] }).await;
        assert_eq!(outcome, Ok(Outcome::Conflict), "{bad:?}");
    }
    assert_eq!(everything(&*store).await, [("a".into(), "1".into())]);
    let outcome = store.commit(Txn { guards: good, writes: vec![set("b", "2")] }).await;
    assert!(matches!(outcome, Ok(Outcome::Committed(_))));
}

pub async fn a_transaction_that_changes_nothing_makes_no_revision(store: Arc<dyn Store>) {
    let revision = put(&*store, "a", "1").await;
    assert_eq!(write(&*store, []).await, revision);
    assert_eq!(write(&*store, [delete("absent")]).await, revision);
}

pub async fn racing_increments_lose_no_update(store: Arc<dyn Store>) {
    put(&*store, "n", "").await;
    let increment = async || loop {
        let Entry { key, value, revision } = store.get("n").await.unwrap().unwrap();
        tokio::task::yield_now().await;
        let writes = vec![set(&key, vec![0; value.len() + 1])];
        let txn = Txn { guards: vec![Guard::Unchanged { key, revision }], writes };
        if store.commit(txn).await.unwrap() != Outcome::Conflict {
            break;
        }
    };
    futures::future::join_all((0..20).map(|_| increment())).await;
    assert_eq!(value(&*store, "n").await.unwrap().len(), 20);
}

pub async fn a_listing_is_one_snapshot_in_key_order(store: Arc<dyn Store>) {
    write(&*store, [set("a", ""), set("a.", ""), set("a0", "")]).await;
    let revision = fill(&*store, "a/", 8500).await;
    let mut listing = store.list("a/");
    let mut pages = vec![listing.next().await.unwrap().unwrap()];
    let later = write(&*store, [set("a/08499", "new"), delete("a/08498"), set("a/z", "")]).await;
    pages.extend(listing.try_collect::<Vec<_>>().await.unwrap());

    assert!(pages.len() > 1);
    for (index, page) in pages.iter().enumerate() {
        assert_eq!((page.revision, page.more), (revision, index + 1 < pages.len()));
    }
    let listed = pages.into_iter().flat_map(|page| page.entries).map(|entry| (entry.key, entry.value));
    assert!(listed.eq((0..8500).map(|n| (format!("a/{n:05}"), "old".into()))));
    let empty: Vec<Page> = store.list("none/").try_collect().await.unwrap();
    assert_eq!(empty, [Page { entries: Vec::new(), revision: later, more: false }]);
}

pub async fn a_listing_in_parts_has_each_key_once_at_one_revision(store: Arc<dyn Store>) {
    write(&*store, [set("a", ""), set("a0", "")]).await;
    let revision = fill(&*store, "a/", 8500).await;
    // The first part is empty, and the third has two pages.
    let mut listing = store.list_in_parts("a/", &["a/0", "a/00100", "a/08400"].map(String::from));
    let mut pages = vec![listing.next().await.unwrap().unwrap()];
    write(&*store, [set("a/08399", "new"), delete("a/08499"), set("a/z", "")]).await;
    pages.extend(listing.try_collect::<Vec<_>>().await.unwrap());

    assert!(pages.iter().all(|page| page.revision == revision));
    let mut listed: Vec<_> = pages.into_iter().flat_map(|page| page.entries).map(|it| (it.key, it.value)).collect();
    listed.sort();
    assert!(listed.into_iter().eq((0..8500).map(|n| (format!("a/{n:05}"), "old".into()))));
}

pub async fn a_watch_replays_then_follows_whole_revisions(store: Arc<dyn Store>) {
    let start = put(&*store, "a/0", "").await;
    let first = write(&*store, [set("a/2", "x"), set("b", ""), set("a/1", "y")]).await;
    put(&*store, "b", "").await;
    let second = write(&*store, [delete("a/0"), delete("a/absent")]).await;
    let mut watch = store.watch("a/", start).map_ok(|batch| (batch.revision, batch.events));
    let both = vec![Event::Put(entry("a/2", "x", first)), Event::Put(entry("a/1", "y", first))];
    assert_eq!(watch.next().await, Some(Ok((first, both))));
    assert_eq!(watch.next().await, Some(Ok((second, vec![Event::Delete { key: "a/0".into() }]))));
    let (seen, third) = tokio::join!(watch.next(), put(&*store, "a/3", "z"));
    assert_eq!(seen, Some(Ok((third, vec![Event::Put(entry("a/3", "z", third))]))));
}

pub async fn limits_are_usable_to_the_full_and_no_further(store: Arc<dyn Store>) {
    let count = store.max_operations();
    let keys = || (0..count).map(|n| format!("{n:05}"));
    let value = Bytes::from(vec![7; store.max_bytes() / count - 10]);
    let largest = Txn {
        guards: keys().map(|key| Guard::Absent { key }).collect(),
        writes: keys().map(|key| set(&key, value.clone())).collect(),
    };
    let mut too_many = unguarded(keys().map(|key| delete(&key)));
    too_many.writes.push(delete("more"));
    for txn in [too_many, unguarded([set("k", vec![0; store.max_bytes()])])] {
        assert!(matches!(store.commit(txn).await, Err(StoreError::TooLarge(_))));
    }
    for txn in [unguarded([set("k", ""), delete("k")]), unguarded([set("", "")])] {
        assert!(matches!(store.commit(txn).await, Err(StoreError::Invalid(_))));
    }
    let mut watch = store.watch("", write(&*store, []).await);
    assert!(matches!(store.commit(largest).await, Ok(Outcome::Committed(_))));
    assert_eq!(watch.next().await.unwrap().unwrap().events.len(), count);
    assert_eq!(everything(&*store).await.len(), count);
}

pub async fn candidates_lead_in_turn_and_old_fences_fail(store: Arc<dyn Store>) {
    let first = store.campaign("a").await.unwrap();
    let fence = first.fence();
    let term = first.term();
    let rival = store.clone();
    let waiting = tokio::spawn(async move { rival.campaign("b").await });
    candidates_become(&*store, &["a", "b"]).await;
    assert!(matches!(fenced(&*store, fence).await, Outcome::Committed(_)));
    let guards = vec![Guard::Absent { key: "fenced".into() }, Guard::Leader(fence)];
    let conflicting = Txn { guards, writes: Vec::new() };
    assert_eq!(store.commit(conflicting.clone()).await, Ok(Outcome::Conflict));
    assert!(!waiting.is_finished());

    first.resign().await;
    assert_eq!(fenced(&*store, fence).await, Outcome::Deposed);
    assert_eq!(store.commit(conflicting).await, Ok(Outcome::Deposed));
    let second = waiting.await.unwrap().unwrap();
    assert!(second.term() > term);
    assert!(matches!(fenced(&*store, second.fence()).await, Outcome::Committed(_)));
    candidates_become(&*store, &["b"]).await;
    assert_eq!(everything(&*store).await.len(), 1, "an election is no entry");
}

pub async fn a_dropped_campaign_withdraws(store: Arc<dyn Store>) {
    let leader = store.campaign("a").await.unwrap();
    tokio::select! {
        _ = store.campaign("b") => panic!("two leaders"),
        () = candidates_become(&*store, &["a", "b"]) => {}
    }
    candidates_become(&*store, &["a"]).await;
    drop(leader);
    candidates_become(&*store, &[]).await;
}

pub async fn a_backup_restores_into_an_empty_store(store: Arc<dyn Store>) {
    let source = super::Memory::new();
    fill(&source, "small/", 2500).await;
    for n in 0..10 {
        put(&source, &format!("large/{n}"), vec![n; 1 << 20]).await;
    }
    let file = backup_file(&source).await;
    let backup = super::backup::Backup::verify(file.path()).unwrap();
    assert_eq!((backup.count, backup.revision), (2510, source.revision()));
    super::backup::restore(&*store, backup.entries().unwrap()).await.unwrap();
    assert!(everything(&*store).await == everything(&source).await);
}

pub async fn backup_file(store: &dyn Store) -> tempfile::NamedTempFile {
    let chunks: Vec<Bytes> = super::backup::take(store, "").try_collect().await.unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), chunks.concat()).unwrap();
    file
}
