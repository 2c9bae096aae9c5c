//! The records of one kind.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::Arc;

use foldhash::HashMap;

use crate::api::{Key, Name, Record, Spec};

/// Planning is mostly look-ups, which are slow in a tree with string keys. So the records are in a hash map, and their
/// order is kept in a separate set.
pub struct Table<S: Spec> {
    records: HashMap<Key, Arc<Record<S>>>,
    order: BTreeSet<Key>,
}

impl<S: Spec> Default for Table<S> {
    fn default() -> Self {
        Self { records: HashMap::default(), order: BTreeSet::new() }
    }
}

impl<S: Spec> Table<S> {
    pub fn get(&self, key: &Key) -> Option<&Arc<Record<S>>> {
        self.records.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Record<S>>> {
        self.order.iter().filter_map(|key| self.get(key))
    }

    pub fn len(&self) -> usize {
        self.records.len()
    }

    /// The records in one namespace or all, whose keys come after `after`.
    pub fn range<'a>(
        &'a self,
        namespace: Option<&str>,
        after: Option<&Key>,
    ) -> impl Iterator<Item = &'a Arc<Record<S>>> + use<'a, S> {
        let namespace = namespace.map(Name::new);
        let first = Key::new(namespace.clone().unwrap_or_default(), "");
        let start = after.filter(|after| **after >= first).cloned().map_or(Bound::Included(first), Bound::Excluded);
        let keys = self.order.range((start, Bound::Unbounded));
        keys.take_while(move |key| namespace.as_ref().is_none_or(|n| key.namespace == *n))
            .filter_map(|key| self.get(key))
    }

    pub(super) fn replace(&mut self, key: Key, new: Option<Arc<Record<S>>>) -> Option<Arc<Record<S>>> {
        let Some(record) = new else {
            self.order.remove(&key);
            return self.records.remove(&key);
        };
        let old = self.records.insert(key.clone(), record);
        if old.is_none() {
            self.order.insert(key);
        }
        old
    }
}
