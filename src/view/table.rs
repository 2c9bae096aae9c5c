//! The records of one kind.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::RandomState;
use hashbrown::hash_table::{Entry, HashTable};

use super::key_set::KeySet;
use crate::api::{Key, Name, Record, Spec};

/// Planning is mostly look-ups, which are slow in a tree with string keys. So the records are in a hash table, and their
/// order is kept apart. The hash table has no keys, since each record has its own.
pub struct Table<S: Spec> {
    records: HashTable<Arc<Record<S>>>,
    hasher: RandomState,
    order: KeySet,
}

impl<S: Spec> Default for Table<S> {
    fn default() -> Self {
        Self { records: HashTable::new(), hasher: RandomState::default(), order: KeySet::new() }
    }
}

pub(super) fn key_of<S: Spec>(record: &Record<S>) -> (&Name, &Name) {
    (&record.metadata.namespace, &record.metadata.name)
}

impl<S: Spec> Table<S> {
    pub fn get(&self, key: &Key) -> Option<&Arc<Record<S>>> {
        self.find((&key.namespace, &key.name))
    }

    pub(super) fn find(&self, key: (&Name, &Name)) -> Option<&Arc<Record<S>>> {
        self.records.find(self.hasher.hash_one(key), |record| key_of(record) == key)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Record<S>>> {
        self.range(None, None)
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
        self.order.range(namespace, after).filter_map(|key| self.find(key))
    }

    /// `new` must have the key that it is stored under.
    pub(super) fn replace(&mut self, key: Key, new: Option<Arc<Record<S>>>) -> Option<Arc<Record<S>>> {
        let wanted = (&key.namespace, &key.name);
        let rehash = |record: &Arc<Record<S>>| self.hasher.hash_one(key_of(record));
        let entry = self.records.entry(self.hasher.hash_one(wanted), |record| key_of(record) == wanted, rehash);
        match (entry, new) {
            (Entry::Occupied(mut entry), Some(new)) => Some(std::mem::replace(entry.get_mut(), new)),
            (Entry::Occupied(entry), None) => {
                self.order.remove(&key);
                Some(entry.remove().0)
            }
            (Entry::Vacant(entry), Some(new)) => {
                entry.insert(new);
                self.order.insert(key);
                None
            }
            (Entry::Vacant(_), None) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::api::Secret;

    #[test]
    fn a_table_lists_what_a_sorted_map_would() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut any_key = || Key::new(random.u8(..4).to_string(), random.u8(..12).to_string());
        let mut table = Table::default();
        let mut keys = BTreeSet::new();
        for step in 0..1000 {
            let key = any_key();
            let new = (step % 3 > 0).then(|| Arc::new(Secret::new(&key, Default::default())));
            let was_there = if new.is_some() { !keys.insert(key.clone()) } else { keys.remove(&key) };
            assert_eq!(table.replace(key, new).is_some(), was_there);
            let (only, after) = (any_key().namespace, any_key());
            for (only, after) in [(None, None), (Some(&*only), None), (None, Some(&after)), (Some(&only), Some(&after))]
            {
                let is_listed = |key: &&Key| only.is_none_or(|it| key.namespace == it) && after < Some(*key);
                let listed = table.range(only, after).map(|record| record.key());
                assert!(listed.eq(keys.iter().filter(is_listed).cloned()), "step {step}");
            }
        }
    }
}
