//! How a call fails.

use std::fmt;

use serde::Deserialize;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The kubeconfig is missing or unusable.
    #[error("{0}")]
    Config(String),
    /// The request was never sent.
    #[error("no controller answers: {0}")]
    Unreachable(String),
    /// The request was sent, so a write may have taken effect.
    #[error("the controller did not finish its answer: {0}")]
    Interrupted(String),
    #[error("{0}")]
    Refused(Box<Status>),
    #[error("the controller's answer cannot be read ({0}); check that `berth version` shows the same release twice")]
    Unreadable(String),
}

impl Error {
    pub fn code(&self) -> Option<u16> {
        if let Self::Refused(status) = self { Some(status.code) } else { None }
    }

    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    pub fn is_conflict(&self) -> bool {
        self.code() == Some(409)
    }

    /// Whether the call may succeed on another controller, or on the same one later.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Interrupted(_)) || matches!(self.code(), Some(429 | 502..=504))
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Unreadable(error.to_string())
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self::Refused(Box::new(status))
    }
}

/// The API's form of a refusal.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Status {
    pub code: u16,
    pub message: String,
    details: Details,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Details {
    causes: Vec<Cause>,
}

/// What is wrong with one field.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Cause {
    pub field: String,
    pub message: String,
}

impl Status {
    /// Parses the body of a refusal. It also accepts plain text, which is what a proxy sends.
    pub(super) fn read(code: http::StatusCode, body: &[u8]) -> Self {
        let mut status: Self = serde_json::from_slice(body).unwrap_or_default();
        if status.message.is_empty() {
            let text: String = String::from_utf8_lossy(body).trim().chars().take(200).collect();
            status.message = if text.is_empty() { code.to_string() } else { format!("{code}: {text}") };
        }
        Self { code: code.as_u16(), ..status }
    }

    pub fn causes(&self) -> &[Cause] {
        &self.details.causes
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}
