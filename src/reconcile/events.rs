//! Events: a repeat raises a count, and the oldest go when there are too many.

use super::draft::Draft;
use crate::api::{
    DEFAULT_NAMESPACE, Event, EventSpec, EventType, Key, Kind, Name, Object, Record, Ref, Spec, Timestamp, Txn, Uid,
    Write, digest, fitted,
};
use crate::view::View;

pub const EVENTS_KEPT: usize = 5000;
/// Events are trimmed this many at a time, so that each new one does not cost a deletion of its own.
pub const EVENTS_SLACK: usize = 64;
const MESSAGE_LIMIT: usize = 1024;

/// An Event that is yet to be stored.
#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    pub about: Ref,
    pub about_uid: Uid,
    pub r#type: EventType,
    pub reason: Name,
    pub message: String,
}

impl Notice {
    pub fn new<S: Spec>(about: &Record<S>, r#type: EventType, reason: &str, message: impl Into<String>) -> Self {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(MESSAGE_LIMIT));
        let reason = reason.chars().take(64).collect();
        Self { about: about.reference(), about_uid: about.uid(), r#type, reason, message }
    }

    /// Adds the Event to `txn`, without a guard: a count that is one short is better than a failed transaction.
    pub fn record(self, view: &View, txn: &mut Txn, now: Timestamp) {
        let identity = digest(&(self.about_uid, &self.reason, &self.message));
        let namespace = if self.about.namespace.is_empty() { DEFAULT_NAMESPACE } else { &self.about.namespace };
        let key = Key::new(namespace, fitted(&self.about.name, &format!("{:012x}", identity >> 80)));
        if txn.writes.iter().any(|write| matches!(write, Write::Put(Object::Event(other)) if other.key() == key)) {
            return;
        }
        let earlier = view.events.get(&key);
        let Self { about, about_uid, r#type, reason, message } = self;
        let count = earlier.map_or(1, |earlier| earlier.spec.count.saturating_add(1));
        let mut event =
            Event::new(&key, EventSpec { about, about_uid, r#type, reason, message, count, last_seen: now });
        let first_seen = earlier.and_then(|earlier| earlier.metadata.creation_timestamp);
        event.metadata.stamp(Kind::Event, Uid::from_random(identity), first_seen.unwrap_or(now));
        txn.writes.push(Write::Put(event.into()));
    }
}

pub fn trim(draft: &mut Draft) {
    let view = draft.view;
    let surplus = view.count_passing_events().saturating_sub(EVENTS_KEPT);
    if surplus >= EVENTS_SLACK {
        for event in view.events_oldest_first().take(surplus) {
            if !draft.try_delete(Object::Event(event.clone())) {
                break;
            }
        }
    }
}
