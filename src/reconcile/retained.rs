//! Remembers a disk or snapshot that is retained, until it is adopted again.

use super::draft::Draft;
use crate::api::{EventSpec, EventType, Object, Record, Retained, Spec};
use crate::view::global;

/// `about` is the record that goes.
pub fn remember<S: Spec>(draft: &mut Draft, about: &Record<S>, retained: Option<Retained>, what: &str) {
    let Some(retained) = retained else { return };
    let key = about.key().sibling(&format!("retained-{}", retained.mark()).into());
    let id = retained.id();
    let message = format!(
        "{what} {id} is kept; `berth get retained -o yaml` prints the manifest that adopts it with spec.externalId: {id}"
    );
    let spec = EventSpec {
        about: about.reference(),
        about_uid: about.uid(),
        r#type: EventType::Normal,
        reason: "Retained".into(),
        message,
        count: 1,
        last_seen: draft.now,
    };
    let earlier = draft.view.events.get(&key);
    // A record with a finalizer of someone else's is planned again after Berth has let go of it.
    if earlier.is_some_and(|earlier| earlier.spec.about_uid == about.uid()) {
        return;
    }
    let mut event = draft.make(&key, spec);
    event.metadata.resource_version = earlier.map_or(0, |earlier| earlier.metadata.resource_version);
    retained.write_to(&mut event.metadata);
    draft.write(event);
}

pub fn forget(draft: &mut Draft, adopted: Option<Retained>) {
    let Some(adopted) = adopted else { return };
    for event in draft.view.events_of_retained(&global(&adopted.mark())) {
        draft.try_delete(Object::Event(event.clone()));
    }
}
