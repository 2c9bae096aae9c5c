//! Records grouped by something that they refer to.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::RandomState;
use hashbrown::hash_table::{Entry, HashTable};
use smallvec::SmallVec;

use super::table::key_of;
use crate::api::{Key, Record, Spec};

/// The largest group that is searched from end to end.
const SCANNED: usize = 512;

/// Each method takes the function that gives a record's keys, which must always be the same one.
pub struct Index<S: Spec> {
    groups: HashTable<Group<S>>,
    hasher: RandomState,
}

enum Group<S: Spec> {
    /// One record that has no other key. Most groups are such, and a copy of the key would be most of their memory.
    Lone(Arc<Record<S>>),
    /// The records are in their own key order.
    Keyed(Box<(Key, Vec<Arc<Record<S>>>)>),
}

impl<S: Spec> Group<S> {
    fn with_key<Keys: IntoIterator<Item = Key>, T>(
        &self,
        keys_of: impl Fn(&Record<S>) -> Keys,
        read: impl FnOnce(&Key) -> T,
    ) -> T {
        match self {
            Self::Lone(record) => read(&keys_of(record).into_iter().next().unwrap_or_default()),
            Self::Keyed(group) => read(&group.0),
        }
    }

    fn records(&self) -> &[Arc<Record<S>>] {
        match self {
            Self::Lone(record) => std::slice::from_ref(record),
            Self::Keyed(group) => &group.1,
        }
    }

    fn of_one(key: Key, record: &Arc<Record<S>>, is_only_key: bool) -> Self {
        if is_only_key { Self::Lone(record.clone()) } else { Self::Keyed(Box::new((key, vec![record.clone()]))) }
    }
}

impl<S: Spec> Default for Index<S> {
    fn default() -> Self {
        Self { groups: HashTable::new(), hasher: RandomState::default() }
    }
}

impl<S: Spec> Index<S> {
    pub fn get<Keys: IntoIterator<Item = Key>>(
        &self,
        key: &Key,
        keys_of: impl Fn(&Record<S>) -> Keys,
    ) -> &[Arc<Record<S>>] {
        let is_it = |group: &Group<S>| group.with_key(&keys_of, |own| own == key);
        self.groups.find(self.hasher.hash_one(key), is_it).map_or(&[], Group::records)
    }

    pub fn replace<Keys: IntoIterator<Item = Key>>(
        &mut self,
        old: Option<&Arc<Record<S>>>,
        new: Option<&Arc<Record<S>>>,
        keys_of: impl Fn(&Record<S>) -> Keys,
    ) {
        let kept: SmallVec<[Key; 1]> = new.into_iter().flat_map(|new| keys_of(new)).collect();
        if let Some(old) = old {
            for key in keys_of(old).into_iter().filter(|key| !kept.contains(key)) {
                remove(self.entry(&key, &keys_of), old);
            }
        }
        let Some(new) = new else { return };
        let is_only_key = kept.len() == 1;
        for key in kept {
            match self.entry(&key, &keys_of) {
                Entry::Vacant(entry) => drop(entry.insert(Group::of_one(key, new, is_only_key))),
                Entry::Occupied(entry) => match entry.into_mut() {
                    Group::Keyed(group) => put(&mut group.1, old, new),
                    lone if key_of(&lone.records()[0]) == key_of(new) => *lone = Group::of_one(key, new, is_only_key),
                    lone => {
                        let mut records = lone.records().to_vec();
                        put(&mut records, None, new);
                        *lone = Group::Keyed(Box::new((key, records)));
                    }
                },
            }
        }
    }

    fn entry<Keys: IntoIterator<Item = Key>>(
        &mut self,
        key: &Key,
        keys_of: impl Fn(&Record<S>) -> Keys,
    ) -> Entry<'_, Group<S>> {
        let is_it = |group: &Group<S>| group.with_key(&keys_of, |own| own == key);
        let rehash = |group: &Group<S>| group.with_key(&keys_of, |own| self.hasher.hash_one(own));
        self.groups.entry(self.hasher.hash_one(key), is_it, rehash)
    }
}

fn put<S: Spec>(group: &mut Vec<Arc<Record<S>>>, old: Option<&Arc<Record<S>>>, new: &Arc<Record<S>>) {
    // Comparing addresses reads no other record, and a search by name waits for memory at each step.
    let replaced =
        old.filter(|_| group.len() <= SCANNED).and_then(|old| group.iter().position(|it| Arc::ptr_eq(it, old)));
    match replaced.map_or_else(|| position(group, new), Ok) {
        Ok(at) => group[at] = new.clone(),
        Err(at) => group.insert(at, new.clone()),
    }
}

fn remove<S: Spec>(entry: Entry<Group<S>>, record: &Record<S>) {
    let Entry::Occupied(mut entry) = entry else { return };
    let Ok(at) = position(entry.get().records(), record) else { return };
    match entry.get_mut() {
        Group::Keyed(group) if group.1.len() > 1 => drop(group.1.remove(at)),
        _ => drop(entry.remove()),
    }
}

fn position<S: Spec>(group: &[Arc<Record<S>>], record: &Record<S>) -> Result<usize, usize> {
    let wanted = key_of(record);
    // A listing and a job's new records mostly come in order.
    if group.last().is_none_or(|last| key_of(last) < wanted) {
        return Err(group.len());
    }
    group.binary_search_by(|other| key_of(other).cmp(&wanted))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::api::{SecretSpec, Sensitive};

    #[test]
    fn an_index_kept_step_by_step_equals_one_built_afresh() {
        let groups = |secret: &Record<SecretSpec>| secret.spec.data.keys().map(Key::global).collect::<Vec<_>>();
        let mut random = fastrand::Rng::with_seed(7);
        let mut index = Index::default();
        let mut records = BTreeMap::new();
        for step in 0..2000 {
            let key = Key::new(random.u8(..2).to_string(), random.u8(..12).to_string());
            let data = (0..random.u8(..3)).map(|_| (random.u8(..4).to_string(), Sensitive::new(step.to_string())));
            let spec = SecretSpec { data: data.collect() };
            let new = (random.u8(..4) > 0).then(|| Arc::new(Record::new(&key, spec)));
            let old = records.remove(&key);
            records.extend(new.clone().map(|new| (key, new)));
            index.replace(old.as_ref(), new.as_ref(), groups);
            for group in (0..4).map(|group| Key::global(group.to_string())) {
                let afresh: Vec<_> =
                    records.values().filter(|record| groups(record).contains(&group)).cloned().collect();
                assert_eq!(index.get(&group, groups), afresh, "step {step}");
            }
        }
    }
}
