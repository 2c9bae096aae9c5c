//! Turns failures of the machine into CSI errors.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use tonic::{Code, Status};

pub type Result<T, E = Status> = std::result::Result<T, E>;

pub trait Doing<T> {
    /// Words the error as "cannot `action`: cause".
    fn doing(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, action: impl Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            let code = match error.kind() {
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Code::ResourceExhausted,
                ErrorKind::Unsupported if error.raw_os_error().is_none() => Code::InvalidArgument,
                ErrorKind::FileTooLarge => Code::OutOfRange,
                ErrorKind::ResourceBusy | ErrorKind::PermissionDenied => Code::FailedPrecondition,
                _ => Code::Internal,
            };
            Status::new(code, format!("cannot {action}: {error}"))
        })
    }
}
