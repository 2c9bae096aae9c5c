use bytes::Bytes;

use super::*;
use crate::store::contract::{backup_file, everything, put};
use crate::store::{Location, Memory, Result, StoreError};

fn entry(key: &str, value: &'static str) -> Result<(String, Bytes)> {
    Ok((key.into(), value.into()))
}

async fn two_entries() -> tempfile::NamedTempFile {
    let store = Memory::new();
    put(&store, "epoch", "1").await;
    put(&store, "job", "db").await;
    backup_file(&store).await
}

#[tokio::test]
async fn any_changed_missing_or_extra_byte_is_refused() {
    let file = two_entries().await;
    let whole = std::fs::read(file.path()).unwrap();
    let flipped = (0..whole.len()).map(|index| {
        let mut copy = whole.clone();
        copy[index] ^= 0x41;
        copy
    });
    let cut = (0..whole.len()).map(|length| whole[..length].to_vec());
    for damaged in flipped.chain(cut).chain([[&whole[..], b"\n"].concat()]) {
        std::fs::write(file.path(), &damaged).unwrap();
        let error = Backup::verify(file.path()).unwrap_err();
        assert!(matches!(error, StoreError::Corrupt(_) | StoreError::NewerFormat(_)), "{error}");
    }
}

#[test]
fn a_newer_backup_says_so() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), b"berth-backup\n\0\0\0\x02").unwrap();
    let error = Backup::verify(file.path()).unwrap_err().to_string();
    assert!(error.contains("has format 2"), "{error}");
}

#[tokio::test]
async fn later_entries_add_and_replace() {
    let file = two_entries().await;
    let entries = Backup::verify(file.path()).unwrap().entries().unwrap();
    let store = Memory::new();
    restore(&store, entries.chain([entry("epoch", "2"), entry("new", "")])).await.unwrap();
    let expected = [entry("epoch", "2"), entry("job", "db"), entry("new", "")];
    assert_eq!(everything(&store).await, expected.map(Result::unwrap));
}

#[tokio::test]
async fn a_store_that_holds_anything_is_left_untouched() {
    let store = Memory::new();
    let revision = put(&store, "job", "mine").await;
    let error = restore(&store, [entry("job", "theirs")]).await.unwrap_err().to_string();
    assert!(error.contains("not empty"), "{error}");
    assert_eq!(store.revision(), revision);
}

#[tokio::test]
async fn an_interrupted_restore_is_not_served_and_can_be_run_again() {
    let folder = tempfile::tempdir().unwrap();
    let location = Location::Embedded(folder.path().join("store.redb"));
    let store = location.open_for_restore().await.unwrap();
    let entries = (0..3000).map(|n| entry(&format!("first/{n}"), ""));
    restore(&*store, entries.chain([Err(StoreError::Compacted)])).await.unwrap_err();
    assert!(everything(&*store).await.len() > 1);
    drop(store);
    let error = location.open().await.err().unwrap().to_string();
    assert!(error.contains("has not finished"), "{error}");

    let store = location.open_for_restore().await.unwrap();
    restore(&*store, [entry("second", "")]).await.unwrap();
    drop(store);
    let store = location.open().await.unwrap();
    assert_eq!(everything(&*store).await, [entry("second", "").unwrap()]);
}
