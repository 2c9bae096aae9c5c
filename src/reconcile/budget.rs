//! How much one transaction may still take. A step that runs out of room stores what it has, and is then planned again.

use std::ops::Add;

use serde::Serialize;

/// How much of a transaction's limits something takes up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// Writes, and guards on records that are not written.
    pub records: usize,
    pub bytes: usize,
}

impl Cost {
    pub const GUARD: Self = Self { records: 1, bytes: 0 };
    /// Generous for a record that has no tasks and no annotations, such as an Attachment.
    pub const SMALL_RECORD: Self = Self { records: 1, bytes: 16 << 10 };

    /// The cost of writing a record with this content.
    pub fn of(content: &impl Serialize) -> Self {
        /// The record's key, which is sent with both its guard and its write, and what the store adds to the value.
        const OVERHEAD: usize = 1024;
        let mut json = Vec::with_capacity(1024);
        // Records have string keys and no fallible field, and a vector takes any write.
        let _ = serde_json::to_writer(&mut json, content);
        Self { records: 1, bytes: json.len() + OVERHEAD }
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { records: self.records + other.records, bytes: self.bytes + other.bytes }
    }
}

/// The most that the store takes in one transaction.
#[derive(Clone, Copy)]
pub struct TxnLimit(pub Cost);

impl Default for TxnLimit {
    fn default() -> Self {
        Self(Cost { records: 100, bytes: 1 << 20 })
    }
}

/// Reserved for what a step adds without checking for room: its subject, its events, and the guards that a call needs.
const KEPT_BACK: Cost = Cost { records: 8, bytes: 64 << 10 };

pub struct Budget {
    limit: Cost,
    spent: Cost,
}

impl Budget {
    pub fn new(limit: TxnLimit) -> Self {
        Self { limit: limit.0, spent: Cost::default() }
    }

    pub fn spend(&mut self, cost: Cost) {
        self.spent = self.spent + cost;
    }

    /// Whether `cost` still fits, beside a subject of `subject_bytes`. The bytes of a step's first change are not
    /// checked, so that every step makes progress. The limits on the sizes of records ensure that the store accepts
    /// that change.
    pub fn fits(&self, cost: Cost, subject_bytes: impl FnOnce() -> usize) -> bool {
        let total = self.spent + cost + KEPT_BACK;
        let is_first_change = self.spent.bytes == 0;
        total.records <= self.limit.records
            && (is_first_change || cost.bytes == 0 || total.bytes + subject_bytes() <= self.limit.bytes)
    }
}
