//! Why a worker's assignment has failed.

use std::fmt::Display;
use std::io;

use crate::api::Reason;

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub reason: Reason,
    pub message: String,
}

impl Failure {
    pub fn new(message: impl Into<String>) -> Self {
        Self::because(Reason::WorkFailed, message)
    }

    pub fn because(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    pub fn to_start(program: &str, error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => {
                Self::because(Reason::ProgramMissing, format!("{program} is not installed, or not on the PATH"))
            }
            _ => Self::because(Reason::ProgramMissing, format!("cannot run {program}: {error}")),
        }
    }
}

pub trait Doing<T> {
    /// `action` follows "cannot" in the message.
    fn doing(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for std::result::Result<T, E> {
    fn doing(self, action: impl Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            let is_full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
            Failure::because(
                if is_full { Reason::NoSpace } else { Reason::WorkFailed },
                format!("cannot {action}: {error}"),
            )
        })
    }
}
