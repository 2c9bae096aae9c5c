//! As an index, for groups that may hold most of a table. A roster has only keys, so a change to a record that stays in
//! its group costs nothing.

use std::sync::Arc;

use foldhash::HashMap;

use super::key_set::KeySet;
use super::table::Table;
use crate::api::{Key, Record, Spec};

#[derive(Default)]
pub struct Roster(HashMap<Key, KeySet>);

/// One group, in key order.
pub struct Members<'a, S: Spec> {
    keys: &'a KeySet,
    table: &'a Table<S>,
}

impl Roster {
    pub fn get<'a, S: Spec>(&'a self, group: &Key, table: &'a Table<S>) -> Members<'a, S> {
        static NONE: KeySet = KeySet::new();
        Members { keys: self.0.get(group).unwrap_or(&NONE), table }
    }

    pub fn replace<S: Spec>(
        &mut self,
        old: Option<&Arc<Record<S>>>,
        new: Option<&Arc<Record<S>>>,
        group_of: impl Fn(&Record<S>) -> Option<Key>,
    ) {
        let [before, after] = [old, new].map(|record| group_of(record?));
        if before == after {
            return;
        }
        if let Some((group, old)) = before.zip(old)
            && let Some(rest) = self.0.get_mut(&group)
        {
            rest.remove(&old.key());
            if rest.is_empty() {
                self.0.remove(&group);
            }
        }
        if let Some((group, new)) = after.zip(new) {
            self.0.entry(group).or_default().insert(new.key());
        }
    }
}

impl<'a, S: Spec> Members<'a, S> {
    pub fn iter(&self) -> impl Iterator<Item = &'a Arc<Record<S>>> + use<'a, S> {
        self.after(None)
    }

    pub fn after(&self, key: Option<&Key>) -> impl Iterator<Item = &'a Arc<Record<S>>> + use<'a, S> {
        let table = self.table;
        self.keys.range(None, key).filter_map(move |key| table.find(key))
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }
}
