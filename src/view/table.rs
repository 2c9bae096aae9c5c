//! The records of one kind.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use crate::api::{Key, Name, Record, Spec};

pub struct Table<S: Spec>(BTreeMap<Key, Arc<Record<S>>>);

impl<S: Spec> Default for Table<S> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<S: Spec> Table<S> {
    pub fn get(&self, key: &Key) -> Option<&Arc<Record<S>>> {
        self.0.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Record<S>>> {
        self.0.values()
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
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
        let records = self.0.range((start, Bound::Unbounded));
        records
            .take_while(move |(key, _)| namespace.as_ref().is_none_or(|n| key.namespace == *n))
            .map(|(_, record)| record)
    }

    pub(super) fn replace(&mut self, key: Key, new: Option<Arc<Record<S>>>) -> Option<Arc<Record<S>>> {
        match new {
            Some(record) => self.0.insert(key, record),
            None => self.0.remove(&key),
        }
    }
}
