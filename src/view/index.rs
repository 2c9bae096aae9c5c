//! Records grouped by something that they refer to.

use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::table::key_of;
use crate::api::{Key, Record, Spec};

/// The largest group that is searched from end to end.
const SCANNED: usize = 512;

/// Each group is a vector in key order: most groups hold one record, and a tree for each would take more memory than
/// the records.
pub struct Index<S: Spec>(HashMap<Key, SmallVec<[Arc<Record<S>>; 1]>>);

impl<S: Spec> Default for Index<S> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<S: Spec> Index<S> {
    pub fn get(&self, key: &Key) -> &[Arc<Record<S>>] {
        self.0.get(key).map_or(&[], SmallVec::as_slice)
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
                self.remove(&key, old);
            }
        }
        let Some(new) = new else { return };
        for key in kept {
            let group = self.0.entry(key).or_default();
            // Comparing addresses reads no other record, and a search by name waits for memory at each step.
            let replaced =
                old.filter(|_| group.len() <= SCANNED).and_then(|old| group.iter().position(|it| Arc::ptr_eq(it, old)));
            match replaced.map_or_else(|| position(group, new), Ok) {
                Ok(at) => group[at] = new.clone(),
                Err(at) => group.insert(at, new.clone()),
            }
        }
    }

    fn remove(&mut self, key: &Key, record: &Record<S>) {
        let Some(group) = self.0.get_mut(key) else { return };
        if let Ok(at) = position(group, record) {
            group.remove(at);
        }
        if group.is_empty() {
            self.0.remove(key);
        }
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
                assert_eq!(index.get(&group), afresh, "step {step}");
            }
        }
    }
}
