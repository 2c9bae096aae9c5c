//! Transactions, and the rules for them that every back end shares.

use bytes::Bytes;

use super::{Fence, Revision};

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
    /// A transaction that changed nothing gets the current revision, which no watch need deliver.
    Committed(Revision),
    Conflict,
    /// A [`Guard::Leader`] failed, whatever the other guards say.
    Deposed,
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
        let guarded = self.guards.iter().map(|guard| match guard {
            Guard::Unchanged { key, .. } | Guard::Absent { key } => key.len(),
            Guard::Leader(_) => 0,
        });
        guarded.chain(self.writes.iter().map(Write::bytes)).sum()
    }
}
