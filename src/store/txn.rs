//! Transactions, and the rules for them that every back end shares.

use std::collections::BTreeSet;

use bytes::Bytes;

use super::{Fence, Result, Revision, Store, StoreError};

pub(super) const MAX_KEY_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Guard {
    /// The key exists and was last written at this revision.
    Unchanged {
        key: String,
        revision: Revision,
    },
    Absent {
        key: String,
    },
    /// The leadership that gave this fence has not ended.
    Leader(Fence),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Write {
    Put {
        key: String,
        value: Bytes,
    },
    /// Deleting an absent key succeeds and makes no event.
    Delete {
        key: String,
    },
}

/// A key may be guarded more than once, but written only once.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Txn {
    pub guards: Vec<Guard>,
    pub writes: Vec<Write>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Outcome {
    /// A transaction that changed nothing gets the current revision, which a watch may never deliver.
    Committed(Revision),
    Conflict,
    /// A [`Guard::Leader`] failed, whatever the other guards say.
    Deposed,
}

impl Guard {
    pub fn key(&self) -> Option<&str> {
        match self {
            Guard::Unchanged { key, .. } | Guard::Absent { key } => Some(key),
            Guard::Leader(_) => None,
        }
    }
}

impl Write {
    pub fn key(&self) -> &str {
        match self {
            Write::Put { key, .. } | Write::Delete { key } => key,
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Write::Put { key, value } => key.len() + value.len(),
            Write::Delete { key } => key.len(),
        }
    }
}

impl Txn {
    /// The length of all keys and values.
    pub fn bytes(&self) -> usize {
        let guarded = self.guards.iter().filter_map(Guard::key).map(str::len);
        guarded.chain(self.writes.iter().map(Write::bytes)).sum()
    }

    /// Refuses what etcd would, so that every back end refuses alike.
    pub(super) fn validate(&self, store: &dyn Store) -> Result<()> {
        let first = self.writes.first().map_or("nothing", Write::key);
        let operations = self.guards.len().max(self.writes.len());
        let bytes = self.bytes();
        if operations > store.max_operations() || bytes > store.max_bytes() {
            return Err(StoreError::TooLarge(format!(
                "the transaction that writes {first:.100} has {operations} operations and {bytes} \
                 bytes, but the store takes {} and {}; write less at once",
                store.max_operations(),
                store.max_bytes(),
            )));
        }
        let mut written = BTreeSet::new();
        for key in self.writes.iter().map(Write::key) {
            if key.is_empty() || key.len() > MAX_KEY_BYTES {
                return Err(StoreError::Invalid(format!(
                    "the key \"{key:.100}\" must have 1 to {MAX_KEY_BYTES} bytes"
                )));
            }
            if !written.insert(key) {
                return Err(StoreError::Invalid(format!("one transaction writes {key} twice")));
            }
        }
        Ok(())
    }

    /// Why the guards refuse this transaction, if they do.
    pub(super) fn refusal<E>(
        &self,
        leads: impl Fn(Fence) -> bool,
        revision_of: impl Fn(&str) -> Result<Option<Revision>, E>,
    ) -> Result<Option<Outcome>, E> {
        if !self.fences().all(leads) {
            return Ok(Some(Outcome::Deposed));
        }
        for guard in &self.guards {
            let (key, expected) = match guard {
                Guard::Unchanged { key, revision } => (key, Some(*revision)),
                Guard::Absent { key } => (key, None),
                Guard::Leader(_) => continue,
            };
            if revision_of(key)? != expected {
                return Ok(Some(Outcome::Conflict));
            }
        }
        Ok(None)
    }

    pub(super) fn fences(&self) -> impl Iterator<Item = Fence> {
        self.guards.iter().filter_map(|guard| match guard {
            Guard::Leader(fence) => Some(*fence),
            _ => None,
        })
    }
}
