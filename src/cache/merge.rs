//! Which transactions may be sent to the store as one.
//!
//! **Guarantee.** No member of a group writes a key that another member writes or guards. So a group that commits has
//! the effect of its members one after another, in any order.

use std::ops::Range;

use bytes::Bytes;
use foldhash::HashSet;

use crate::store::{Guard, Txn, Write};

/// One member of a group.
pub struct Part {
    pub txn: Txn,
    pub note: Option<Note>,
}

/// A line that is stored if its transaction is, under a new key that is no record's. A group's lines share the key of
/// the first, so that they cost the store one write.
#[derive(Clone)]
pub struct Note {
    pub key: String,
    pub line: Bytes,
}

/// What one transaction may hold.
#[derive(Clone, Copy, Default)]
pub struct Room {
    /// The number of guards, and also of writes.
    pub operations: usize,
    pub bytes: usize,
}

/// Cuts the list into runs that may each be merged. One that is too large by itself is a run of its own.
pub fn groups(parts: &[Part], room: Room) -> Vec<Range<usize>> {
    let mut groups: Vec<Range<usize>> = Vec::new();
    let mut open = Group::default();
    for (at, part) in parts.iter().enumerate() {
        match groups.last_mut().filter(|_| open.admits(part, room)) {
            Some(group) => group.end += 1,
            None => {
                groups.push(at..at + 1);
                open = Group::default();
            }
        }
        if at + 1 < parts.len() {
            open.add(part);
        }
    }
    groups
}

pub fn merged(parts: &[Part]) -> Txn {
    let notes = || parts.iter().filter_map(|part| part.note.as_ref());
    let lines: Vec<&[u8]> = notes().map(|note| &note.line[..]).collect();
    let noted = notes().next().map(|first| Write::Put { key: first.key.clone(), value: lines.join(&b'\n').into() });
    Txn {
        guards: parts.iter().flat_map(|part| part.txn.guards.iter().cloned()).collect(),
        writes: parts.iter().flat_map(|part| part.txn.writes.iter().cloned()).chain(noted).collect(),
    }
}

#[derive(Default)]
struct Group<'a> {
    written: HashSet<&'a str>,
    guarded: HashSet<&'a str>,
    used: Room,
}

impl<'a> Group<'a> {
    fn admits(&self, part: &Part, room: Room) -> bool {
        let (used, txn) = (self.used_with(part), &part.txn);
        used.operations <= room.operations
            && used.bytes <= room.bytes
            && !guarded_keys(txn).any(|key| self.written.contains(key))
            && !txn.writes.iter().map(Write::key).any(|key| self.written.contains(key) || self.guarded.contains(key))
    }

    fn add(&mut self, part: &'a Part) {
        self.used = self.used_with(part);
        self.guarded.extend(guarded_keys(&part.txn));
        self.written.extend(part.txn.writes.iter().map(Write::key));
    }

    fn used_with(&self, Part { txn, note }: &Part) -> Room {
        Room {
            operations: self.used.operations + txn.guards.len().max(txn.writes.len() + note.iter().len()),
            bytes: self.used.bytes + txn.bytes() + note.as_ref().map_or(0, |note| note.key.len() + note.line.len()),
        }
    }
}

fn guarded_keys(txn: &Txn) -> impl Iterator<Item = &str> {
    txn.guards.iter().filter_map(Guard::key)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a key.
    fn txn(guards: &str, writes: &str) -> Part {
        let txn = Txn {
            guards: guards.chars().map(|key| Guard::Absent { key: key.into() }).collect(),
            writes: writes.chars().map(|key| Write::Delete { key: key.into() }).collect(),
        };
        Part { txn, note: None }
    }

    #[test]
    fn two_transactions_are_merged_only_if_neither_writes_what_the_other_touches() {
        let room = Room { operations: 10, bytes: 100 };
        for (why, first, second, expected) in [
            ("they have nothing in common", txn("a", "a"), txn("b", "b"), 1),
            ("both only guard x", txn("ax", "a"), txn("bx", "b"), 1),
            ("both write x", txn("a", "ax"), txn("b", "bx"), 2),
            ("the second guards what the first writes", txn("", "a"), txn("a", "b"), 2),
            ("the second writes what the first guards", txn("b", "a"), txn("", "b"), 2),
        ] {
            assert_eq!(groups(&[first, second], room).len(), expected, "{why}");
        }
    }

    #[test]
    fn a_group_stays_within_the_limits_of_the_store() {
        let txns = [txn("ab", "a"), txn("c", "c"), txn("d", "d"), txn("efgh", "efgh"), txn("i", "i")];
        assert_eq!(groups(&txns, Room { operations: 3, bytes: 100 }), [0..2, 2..3, 3..4, 4..5]);
        assert_eq!(groups(&txns, Room { operations: 100, bytes: 7 }), [0..3, 3..4, 4..5]);
    }
}
