//! The two ways in which a Transfer or a Backup can stop short of its end.

use crate::api::{Reason, Wait};

pub enum Halt {
    /// It goes on once this is over.
    Wait(Wait),
    /// It has failed for good, and cleans up.
    Fail(Wait),
}

impl From<Wait> for Halt {
    fn from(wait: Wait) -> Self {
        Self::Wait(wait)
    }
}

impl Halt {
    pub fn refused(message: impl Into<String>) -> Self {
        Self::Fail(Wait::new(Reason::Refused, message))
    }
}

/// A cause as it is kept after a failure. The record that it was about may be gone by the time it is read.
pub fn lasting(cause: Wait) -> Wait {
    Wait::new(cause.reason, cause.message)
}
