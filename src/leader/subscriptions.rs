//! Which records wait for which topics.
//!
//! In a burst most records wait for several. The lists therefore hold numbers, which are smaller than names and quicker
//! to compare.

use std::collections::BTreeSet;

use foldhash::HashMap;
use slab::Slab;

use crate::api::Ref;
use crate::reconcile::Topic;
use crate::spare_room;

#[derive(Default)]
pub struct Subscriptions {
    numbers: HashMap<Ref, usize>,
    /// Each record with the topics of its last step. It may have been taken off the lists of some since.
    waiters: Slab<(Ref, Box<[Topic]>)>,
    lists: HashMap<Topic, BTreeSet<usize>>,
}

impl Subscriptions {
    /// Replaces what `subject` waits for, and calls `on_joining` for each list that it was not on.
    pub fn replace(&mut self, subject: &Ref, mut topics: Vec<Topic>, mut on_joining: impl FnMut(&Topic)) {
        topics.sort();
        topics.dedup();
        let number = match self.numbers.get(subject) {
            Some(number) => *number,
            None if topics.is_empty() => return,
            None => {
                let number = self.waiters.insert((subject.clone(), Box::default()));
                self.numbers.insert(subject.clone(), number);
                number
            }
        };
        for old in std::mem::take(&mut self.waiters[number].1).iter().filter(|old| topics.binary_search(old).is_err()) {
            self.leave(number, old);
        }
        for topic in &topics {
            if self.lists.entry(topic.clone()).or_default().insert(number) {
                on_joining(topic);
            }
        }
        if topics.is_empty() {
            self.forget(number);
        } else {
            self.waiters[number].1 = topics.into();
        }
    }

    /// Takes `subject` off the topic's list, and returns whether it was on it.
    pub fn take_one(&mut self, topic: &Topic, subject: &Ref) -> bool {
        self.numbers.get(subject).copied().is_some_and(|number| self.leave(number, topic))
    }

    /// Takes every record off the topic's list.
    pub fn take_all(&mut self, topic: &Topic) -> impl Iterator<Item = &Ref> {
        self.lists.remove(topic).into_iter().flatten().map(|number| &self.waiters[number].0)
    }

    pub fn is_awaited(&self, topic: &Topic) -> bool {
        self.lists.contains_key(topic)
    }

    fn leave(&mut self, number: usize, topic: &Topic) -> bool {
        let Some(list) = self.lists.get_mut(topic) else { return false };
        let was_listed = list.remove(&number);
        if list.is_empty() {
            self.lists.remove(topic);
        }
        was_listed
    }

    fn forget(&mut self, number: usize) {
        self.numbers.remove(&self.waiters.remove(number).0);
        if spare_room::is_wasted(self.numbers.capacity(), self.numbers.len()) {
            self.numbers.shrink_to_fit();
            self.waiters.shrink_to_fit();
            self.lists.shrink_to_fit();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{Key, Kind};

    #[test]
    fn the_lists_equal_a_plain_set_of_pairs_while_numbers_are_used_again() {
        let mut random = fastrand::Rng::with_seed(5);
        let mut subscriptions = Subscriptions::default();
        let mut pairs = BTreeSet::<(Topic, Ref)>::new();
        for step in 0..5000 {
            let subject = Ref::new(Kind::Job, &Key::global(random.u8(..6).to_string()));
            let topics: Vec<_> = (0..3).map(|_| Topic::Holdings(random.u8(..4).to_string().into())).collect();
            let topic = &topics[0];
            match random.u8(..4) {
                0 => {
                    let taken: BTreeSet<_> = subscriptions.take_all(topic).cloned().collect();
                    assert!(pairs.extract_if(.., |(it, _)| it == topic).map(|(_, it)| it).eq(taken), "step {step}");
                }
                1 => assert_eq!(subscriptions.take_one(topic, &subject), pairs.remove(&(topic.clone(), subject))),
                _ => {
                    let wanted = &topics[..random.usize(..3)];
                    let mut joined = BTreeSet::new();
                    subscriptions.replace(&subject, wanted.to_vec(), |topic| _ = joined.insert(topic.clone()));
                    pairs.retain(|(topic, it)| *it != subject || wanted.contains(topic));
                    let new = wanted.iter().filter(|it| pairs.insert(((*it).clone(), subject.clone())));
                    assert_eq!(joined, new.cloned().collect(), "step {step}");
                }
            }
            assert_eq!(subscriptions.is_awaited(topic), pairs.iter().any(|(it, _)| it == topic), "step {step}");
        }
    }
}
