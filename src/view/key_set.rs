//! Keys in order. Each namespace is kept once, which halves their memory.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use crate::api::{Key, Name};

#[derive(Default)]
pub struct KeySet(BTreeMap<Name, BTreeSet<Name>>);

impl KeySet {
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn insert(&mut self, key: Key) {
        self.0.entry(key.namespace).or_default().insert(key.name);
    }

    pub fn remove(&mut self, key: &Key) {
        if self.0.get_mut(&key.namespace).is_some_and(|rest| rest.remove(&key.name) && rest.is_empty()) {
            self.0.remove(&key.namespace);
        }
    }

    pub fn len(&self) -> usize {
        self.0.values().map(BTreeSet::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The namespace and name of each key that comes after `after`, in one namespace or all.
    pub fn range<'a>(
        &'a self,
        namespace: Option<&str>,
        after: Option<&Key>,
    ) -> impl Iterator<Item = (&'a Name, &'a Name)> + use<'a> {
        let only = namespace.map_or(Bound::Unbounded, Bound::Included);
        let after = after.cloned();
        self.0.range::<str, _>((only, only)).flat_map(move |(namespace, names)| {
            let rest = match &after {
                Some(after) if *namespace < after.namespace => None,
                Some(after) if *namespace == after.namespace => Some(Bound::Excluded(&after.name)),
                _ => Some(Bound::Unbounded),
            };
            let names = rest.map(|start| names.range::<Name, _>((start, Bound::Unbounded)));
            names.into_iter().flatten().map(move |name| (namespace, name))
        })
    }
}
