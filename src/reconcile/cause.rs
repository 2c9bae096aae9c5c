//! Passing a cause on from record to record, so that the first record a user looks at names it.

use super::draft::Draft;
use crate::api::{Condition, ConditionType, Conditions, Kind, Reason, Record, Spec, Status, Wait};

/// Room for a driver's whole error, and the chain of records that leads to it.
const LONGEST_MESSAGE: usize = 2048;

/// A wait for `other`, whose message says that `other` is in `state`. It also quotes the cause, unless that ends by
/// itself in moments.
pub fn waiting_on<S: Spec>(draft: &Draft, other: &Record<S>, reason: Reason, state: &str) -> Wait {
    let mut message = match cause(draft, other.status.conditions()) {
        Some(cause) => format!("{} {state}: {}", other.reference(), cause.message),
        None => format!("{} {state}", other.reference()),
    };
    // Records that wait for each other would otherwise quote each other for ever.
    message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
    Wait::new(reason, message).on(other.reference())
}

/// Whether the record that `wait` names is held up by something that does not end by itself in moments.
pub fn has_cause(draft: &Draft, wait: &Wait) -> bool {
    let awaited = wait.waiting_for.as_deref().and_then(|record| draft.latest(record));
    awaited.is_some_and(|awaited| cause(draft, awaited.conditions()).is_some())
}

/// The `Ready` condition, unless it is a wait that ends by itself in moments. Quoting those would cost a write to every
/// waiting record for each ordinary step of a start.
fn cause<'a>(draft: &Draft, conditions: &'a Conditions) -> Option<&'a Condition> {
    let ready = conditions.get(ConditionType::Ready)?;
    let is_short_lived = match (ready.reason, ready.waiting_for.as_deref()) {
        // A wait for an Attachment is short-lived exactly when the Attachment's own wait is.
        (Reason::WaitingForAttachment, Some(awaited)) if awaited.kind == Kind::Attachment => {
            let attachment = draft.view.attachments.get(&awaited.key());
            attachment.and_then(|attachment| attachment.status.conditions.reason()).is_none_or(Reason::is_short_lived)
        }
        (Reason::WaitingForAttachment, _) => true,
        (reason, _) => reason.is_short_lived(),
    };
    (!is_short_lived).then_some(ready)
}
