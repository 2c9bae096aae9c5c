//! What a record remembers of its calls to a driver. It is stored before each call, so that a crash forgets none.

use schemars::JsonSchema;
use serde::de::IntoDeserializer;
use serde::de::value::Error as ValueError;
use serde::{Deserialize, Serialize};

use super::{Blank, CallError, Code, Deadline, Method, Name, Shared, Timer, Timestamp, is_default};

/// Safety rests on `last` and `window`, which say what may have happened in the storage. `retry` only paces the calls.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(from = "StoredAttempts", into = "StoredAttempts")]
#[schemars(with = "StoredAttempts")]
pub struct Attempts {
    pub last: LastCall,
    /// The end of the time in which an attempt that got no answer may still land.
    pub window: Shared<Option<Deadline>>,
    pub retry: Shared<Retry>,
}

/// After this many errors in a row, which take about 16 s, a call is not expected to succeed as it stands.
const LASTING_ERRORS: u32 = 7;

impl Attempts {
    /// The code with which the driver last failed `method`, if that is the record's present call.
    pub fn error_of(&self, method: Method) -> Option<Code> {
        self.retry.last_error.as_ref().filter(|_| self.last.is_of(method))?.code
    }

    /// Whether the driver has failed `method`, and no attempt is under way or can still land.
    pub fn has_failed(&self, method: Method) -> bool {
        self.error_of(method).is_some() && self.window.is_none()
    }

    pub fn keeps_failing(&self, method: Method) -> bool {
        self.last.is_of(method) && self.retry.errors_in_a_row >= LASTING_ERRORS
    }
}

/// The last call that was tried for a record, and what is known of its effect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LastCall {
    #[default]
    NeverCalled,
    /// The call is under way or has failed, so it may or may not have taken effect.
    Unconfirmed(Method),
    /// The driver has refused the request as it stands.
    Refused(Method),
    /// The call has taken effect. After a restore, that is assumed of every attach.
    Done(Method),
}

impl LastCall {
    pub fn method(self) -> Option<Method> {
        match self {
            Self::NeverCalled => None,
            Self::Unconfirmed(method) | Self::Refused(method) | Self::Done(method) => Some(method),
        }
    }

    pub fn is_of(self, method: Method) -> bool {
        self.method() == Some(method)
    }

    pub fn is_refused(self) -> bool {
        matches!(self, Self::Refused(_))
    }
}

/// When the last call is made again.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Retry {
    /// How often the call has been made without success.
    pub count: u32,
    /// How many attempts in a row the driver has answered with an error that may not pass by itself.
    pub errors_in_a_row: u32,
    pub last_error: Option<LastError>,
    /// The end of the back-off.
    pub at: Option<Deadline>,
    /// A digest of the last attempt's inputs. When they change, the back-off ends.
    pub inputs: Name,
}

impl Blank for Retry {
    fn blank() -> &'static Self {
        const { &Self { count: 0, errors_in_a_row: 0, last_error: None, at: None, inputs: Name::new_static("") } }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct LastError {
    /// Absent unless the driver answered.
    pub code: Option<Code>,
    /// The whole error, with its code.
    pub text: String,
}

impl From<&CallError> for LastError {
    fn from(error: &CallError) -> Self {
        Self { code: error.code(), text: error.to_string() }
    }
}

impl LastError {
    /// The store keeps an answered error as `Code: message`.
    fn from_stored(text: String) -> Self {
        let read_code = |name: &str| Code::deserialize(IntoDeserializer::<ValueError>::into_deserializer(name)).ok();
        Self { code: text.split_once(": ").and_then(|(name, _)| read_code(name)), text }
    }
}

/// The calls made so far for one step. This is stored before each call, so that a crash forgets none.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
struct StoredAttempts {
    /// The CSI call.
    #[serde(skip_serializing_if = "Option::is_none")]
    method: Option<Method>,
    /// How often the call has been made without success.
    #[serde(skip_serializing_if = "is_default")]
    attempts: u32,
    /// How many attempts in a row the driver has answered with an error that may not pass by itself.
    #[serde(skip_serializing_if = "is_default")]
    errors_in_a_row: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_error: Option<String>,
    /// The plugin refused the request as it stands.
    #[serde(skip_serializing_if = "is_default")]
    refused: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_timer: Option<Timer>,
    /// A digest of the last attempt's inputs. When they change, the back-off ends.
    #[serde(skip_serializing_if = "is_default")]
    inputs: Name,
    /// An attempt got no answer, and may still take effect until this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    may_land_until: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    landing_timer: Option<Timer>,
}

impl From<StoredAttempts> for Attempts {
    fn from(stored: StoredAttempts) -> Self {
        let last = match stored.method {
            None => LastCall::NeverCalled,
            Some(method) if stored.refused => LastCall::Refused(method),
            Some(method) if stored.attempts > 0 || stored.last_error.is_some() => LastCall::Unconfirmed(method),
            Some(method) => LastCall::Done(method),
        };
        let retry = Retry {
            count: stored.attempts,
            errors_in_a_row: stored.errors_in_a_row,
            last_error: stored.last_error.map(LastError::from_stored),
            at: stored.retry_at.map(|at| Deadline { at, timer: stored.retry_timer }),
            inputs: stored.inputs,
        };
        Self {
            last,
            window: stored.may_land_until.map(|at| Deadline { at, timer: stored.landing_timer }).into(),
            retry: retry.into(),
        }
    }
}

impl From<Attempts> for StoredAttempts {
    fn from(Attempts { last, window, retry }: Attempts) -> Self {
        let retry = retry.into_inner();
        Self {
            method: last.method(),
            attempts: retry.count,
            errors_in_a_row: retry.errors_in_a_row,
            last_error: retry.last_error.map(|error| error.text),
            refused: last.is_refused(),
            retry_at: retry.at.map(|retry| retry.at),
            retry_timer: retry.at.and_then(|retry| retry.timer),
            inputs: retry.inputs,
            may_land_until: window.map(|window| window.at),
            landing_timer: window.and_then(|window| window.timer),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_stored_form_reads_as_its_state_and_is_written_back_unchanged() {
        let method = Method::DeleteVolume;
        let cases = [
            (json!({}), LastCall::NeverCalled, None),
            (json!({"method": method}), LastCall::Done(method), None),
            (
                json!({"method": method, "attempts": 1, "mayLandUntil": "2026-01-01T00:00:00Z"}),
                LastCall::Unconfirmed(method),
                None,
            ),
            (
                json!({"method": method, "attempts": 2, "lastError": "no answer: NotFound: late"}),
                LastCall::Unconfirmed(method),
                None,
            ),
            (
                json!({"method": method, "attempts": 2, "lastError": "OutOfRange: too: big", "refused": true}),
                LastCall::Refused(method),
                Some(Code::OutOfRange),
            ),
        ];
        for (stored, last, code) in cases {
            let attempts = Attempts::deserialize(&stored).unwrap();
            assert_eq!(attempts.last, last);
            assert_eq!(attempts.retry.last_error.as_ref().and_then(|error| error.code), code);
            assert_eq!(json!(attempts), stored);
        }
    }
}
