//! Revisioned bytes with guarded transactions, watches and an election, with etcd's semantics.
//!
//! Holds the [`Store`] trait, its back ends, backups and encryption at rest. It touches bytes,
//! revisions, its own file and etcd, and stays away from the meaning of any record.

pub mod backup;
#[cfg(test)]
mod contract;
mod embedded;
mod error;
#[cfg(feature = "etcd")]
mod etcd;
#[cfg(test)]
mod fixtures;
mod history;
mod leadership;
mod location;
mod members;
mod memory;
mod sealed;
mod seats;
mod txn;

use async_trait::async_trait;
use bytes::Bytes;
pub use error::{Result, StoreError};
use futures::stream::BoxStream;
pub use leadership::{Fence, Leadership};
pub use location::{EtcdOptions, Location};
pub use members::{Member, Members};
pub use memory::{Expired, Memory};
pub use sealed::{Key, Sealed};
pub use txn::{Guard, Outcome, Txn, Write};

use crate::api::Controller;

/// Rises with every transaction that changes something, though not always by one. Never 0.
pub type Revision = u64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub key: String,
    pub value: Bytes,
    /// The revision that last wrote this key.
    pub revision: Revision,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Put(Entry),
    Delete { key: String },
}

impl Event {
    pub fn key(&self) -> &str {
        match self {
            Event::Put(Entry { key, .. }) | Event::Delete { key } => key,
        }
    }
}

/// All that one revision did under the watched prefix, in the order written. Never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    pub revision: Revision,
    pub events: Vec<Event>,
}

/// Part of a listing. Every page of one listing has the same revision.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Page {
    pub entries: Vec<Entry>,
    pub revision: Revision,
    pub more: bool,
}

#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// Sees every commit acknowledged before the call, by any controller.
    async fn get(&self, key: &str) -> Result<Option<Entry>>;

    /// One consistent snapshot in key order, as at least one page. An error ends the stream; after
    /// [`StoreError::Compacted`], list again.
    fn list(&self, prefix: &str) -> BoxStream<'static, Result<Page>>;

    /// As [`Self::list`], but the pages may come in any order, and their `more` says nothing. A back end that gains by it
    /// reads the keys before, between and after the `cuts` at once. Those are in order, and begin with the prefix.
    fn list_in_parts(&self, prefix: &str, _cuts: &[String]) -> BoxStream<'static, Result<Page>> {
        self.list(prefix)
    }

    /// Applies all writes at one revision if every guard holds, and returns once they are on disk.
    ///
    /// Only [`StoreError::Unknown`] and [`StoreError::Full`] leave it open whether they landed, as
    /// does dropping the future.
    async fn commit(&self, txn: Txn) -> Result<Outcome>;

    /// Every revision later than `after` that touches the prefix, in order and without gaps. It
    /// ends only with an error; after [`StoreError::Compacted`], list again.
    fn watch(&self, prefix: &str, after: Revision) -> BoxStream<'static, Result<Batch>>;

    /// The most guards, and the most writes, that one transaction may hold.
    fn max_operations(&self) -> usize;

    /// The most [`Txn::bytes`] that one transaction may hold.
    fn max_bytes(&self) -> usize;

    /// Whether other controllers may write too.
    fn shared(&self) -> bool;

    /// Resolves when this controller leads, riding out outages. Dropping the future withdraws.
    async fn campaign(&self, address: &str) -> Result<Leadership>;

    /// The addresses of all candidates in the election, with the leader's first.
    fn candidates(&self) -> tokio::sync::watch::Receiver<Vec<String>>;

    /// All current candidates, with their features. It is empty for a back end that no other release can share.
    async fn controllers(&self) -> Result<Vec<Controller>> {
        Ok(Vec::new())
    }

    /// A fault that will stop the store unless an operator acts. Users are told of it with each write.
    fn warning(&self) -> Option<&'static str> {
        None
    }
}
