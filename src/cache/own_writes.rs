//! The records that this process is storing, so that they need not be parsed when the watch brings them back.

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;

use crate::api::{self, Object};
use crate::store::{self, Entry};

#[derive(Default)]
pub struct OwnWrites(Mutex<HashMap<String, (Bytes, Object)>>);

/// Dropping it forgets those of its records that the watch has not delivered.
pub struct Expected<'a>(&'a OwnWrites, Vec<String>);

impl OwnWrites {
    /// Remembers records that are about to be stored. `encoded` holds the encoded form of `writes`, in the same order.
    pub fn expect(&self, writes: Vec<api::Write>, encoded: &[store::Write]) -> Expected<'_> {
        let mut keys = Vec::with_capacity(writes.len());
        let mut own_writes = self.0.lock();
        for pair in writes.into_iter().zip(encoded) {
            if let (api::Write::Put(object), store::Write::Put { key, value }) = pair {
                own_writes.insert(key.clone(), (value.clone(), object));
                keys.push(key.clone());
            }
        }
        Expected(self, keys)
    }

    /// The record that `entry` holds, if it is byte for byte one that is expected.
    pub fn take(&self, entry: &Entry) -> Option<Object> {
        let (_, mut object) = self.0.lock().remove(&entry.key).filter(|(bytes, _)| *bytes == entry.value)?;
        object.metadata_mut().resource_version = entry.revision;
        Some(object)
    }
}

impl Drop for Expected<'_> {
    fn drop(&mut self) {
        let mut own_writes = self.0.0.lock();
        self.1.iter().for_each(|key| drop(own_writes.remove(key)));
    }
}
