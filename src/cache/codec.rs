//! How records are stored: JSON, under `records/PLURAL/NAMESPACE/NAME`.

use bytes::Bytes;

use crate::api::{Key, Kind, Object, Ref, Txn, Write};
use crate::store::{self, Entry, StoreError};

/// Every record's key starts with this.
pub const RECORDS: &str = "records/";
/// Written by every transaction, so that its revision is the one that a view must reach to be current.
pub(super) const HEAD: &str = "records/head";

pub fn prefix_of(kind: Kind) -> String {
    [RECORDS, kind.plural(), "/"].concat()
}

pub(super) fn key_of(target: &Ref) -> String {
    [RECORDS, target.kind.plural(), "/", &target.namespace, "/", &target.name].concat()
}

/// The record that a key stands for; none for [`HEAD`].
pub(super) fn target_of(key: &str) -> Result<Option<Ref>, StoreError> {
    if key == HEAD {
        return Ok(None);
    }
    let target = || {
        let (plural, rest) = key.strip_prefix(RECORDS)?.split_once('/')?;
        let (namespace, name) = rest.split_once('/')?;
        Some(Ref::new(Kind::from_plural(plural)?, &Key::new(namespace, name)))
    };
    target().map(Some).ok_or_else(|| unreadable(key, "this release knows no such kind"))
}

/// A record's key and stored bytes.
pub fn encode(object: &Object) -> (String, Bytes) {
    let mut json = Vec::with_capacity(1024);
    // Records have string keys and no fallible field, and a vector takes any write.
    let _ = serde_json::to_writer(&mut json, object);
    (key_of(&object.reference()), json.into())
}

pub(super) fn decode(target: &Ref, entry: &Entry) -> Result<Object, StoreError> {
    let text = std::str::from_utf8(&entry.value).map_err(|error| unreadable(&entry.key, error))?;
    let parsed = Object::deserialize_as(target.kind, &mut serde_json::Deserializer::from_str(text))
        .map_err(|error| unreadable(&entry.key, error))?;
    // Writing to a shared record clones it, and the clone drops the spare capacity that parsing leaves in each of its
    // lists.
    let mut object = parsed.clone();
    object.metadata_mut().resource_version = entry.revision;
    Ok(object)
}

/// Going on without the record could detach a volume that is in use, so this stops the controller.
fn unreadable(key: &str, cause: impl std::fmt::Display) -> StoreError {
    StoreError::Corrupt(format!(
        "cannot read the stored record {key}: {cause}; run the release that wrote it, or restore a backup"
    ))
}

pub(super) fn encode_txn(txn: &Txn) -> store::Txn {
    let guards = txn.guards.iter().map(|(target, revision)| match (key_of(target), *revision) {
        (key, 0) => store::Guard::Absent { key },
        (key, revision) => store::Guard::Unchanged { key, revision },
    });
    let writes = txn.writes.iter().map(|write| match write {
        Write::Put(object) => {
            let (key, value) = encode(object);
            store::Write::Put { key, value }
        }
        Write::Delete(target) => store::Write::Delete { key: key_of(target) },
    });
    store::Txn { guards: guards.collect(), writes: writes.collect() }
}
