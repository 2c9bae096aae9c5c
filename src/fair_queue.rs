//! A queue in which groups take turns, so that a large group does not hold up a small one.

use std::collections::{BTreeMap, VecDeque};
use std::hash::Hash;

use foldhash::HashSet;

use crate::api::Key;
use crate::spare_room;

/// Each item is queued at most once. Within a group, items leave in the order in which they came.
#[derive(Debug)]
pub struct FairQueue<Item> {
    groups: BTreeMap<Key, VecDeque<Item>>,
    turns: VecDeque<Key>,
    /// How many items the first group has had in this turn.
    served: usize,
    queued: HashSet<Item>,
}

impl<Item> Default for FairQueue<Item> {
    fn default() -> Self {
        Self { groups: BTreeMap::new(), turns: VecDeque::new(), served: 0, queued: HashSet::default() }
    }
}

impl<Item: Clone + Eq + Hash> FairQueue<Item> {
    pub fn len(&self) -> usize {
        self.queued.len()
    }

    pub fn is_empty(&self) -> bool {
        self.queued.is_empty()
    }

    pub fn push(&mut self, group: Key, item: Item) {
        if !self.queued.insert(item.clone()) {
            return;
        }
        let line = self.groups.entry(group.clone()).or_default();
        if line.is_empty() {
            self.turns.push_back(group);
        }
        line.push_back(item);
    }

    pub fn pop(&mut self) -> Option<Item> {
        self.pop_in_runs_of(1)
    }

    /// As [`Self::pop`], but a group's turn lasts for this many items.
    pub fn pop_in_runs_of(&mut self, run: usize) -> Option<Item> {
        let group = self.turns.front()?;
        let line = self.groups.get_mut(group)?;
        let item = line.pop_front()?;
        self.served += 1;
        if line.is_empty() {
            self.groups.remove(group);
            self.turns.pop_front();
            self.served = 0;
        } else if self.served >= run {
            self.turns.rotate_left(1);
            self.served = 0;
        }
        self.queued.remove(&item);
        if spare_room::is_wasted(self.queued.capacity(), self.queued.len()) {
            self.queued.shrink_to_fit();
        }
        Some(item)
    }
}

#[cfg(test)]
mod tests {
    use super::FairQueue;
    use crate::api::Key;

    #[test]
    fn a_small_group_leaves_after_one_item_of_a_large_one() {
        let mut queue = FairQueue::default();
        for item in [1, 2, 3, 2] {
            queue.push(Key::global("large"), item);
        }
        queue.push(Key::global("small"), 9);
        assert_eq!(queue.len(), 4);
        assert_eq!(std::iter::from_fn(|| queue.pop()).collect::<Vec<_>>(), [1, 9, 2, 3]);
    }

    #[test]
    fn a_run_delays_a_small_group_by_no_more_than_its_length() {
        let mut queue = FairQueue::default();
        (1..=5).for_each(|item| queue.push(Key::global("large"), item));
        queue.push(Key::global("small"), 9);
        assert_eq!(std::iter::from_fn(|| queue.pop_in_runs_of(2)).collect::<Vec<_>>(), [1, 2, 9, 3, 4, 5]);
    }
}
