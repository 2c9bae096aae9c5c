//! Exit codes, and the errors that choose them.

use std::process::ExitCode;

use super::out::{self, Line, Tone};
use crate::client;

pub const HELP: &str = "\
Exit codes:
  0  Done
  1  Failed or refused. For diff: there are differences
  2  The command line or a manifest is wrong, and nothing was changed
  3  No cluster is known, or no controller answers
  4  The --timeout passed
  exec exits with the code of its command.";

/// An error with an exit code of its own. Any other exits with 1, or with 3 if the cluster was out of reach.
#[derive(Debug, thiserror::Error)]
pub enum Exit {
    #[error("{0}")]
    BadInput(String),
    #[error("{0}")]
    Deadline(String),
    /// Exits with this code and prints nothing further.
    #[error("exit code {0}")]
    Silent(u8),
}

pub fn bad_input(message: impl Into<String>) -> anyhow::Error {
    Exit::BadInput(message.into()).into()
}

pub fn code_of(error: &anyhow::Error) -> u8 {
    use client::Error::{Config, Interrupted, Unreachable};
    match (error.downcast_ref(), error.downcast_ref()) {
        (Some(Exit::BadInput(_)), _) => 2,
        (Some(Exit::Deadline(_)), _) => 4,
        (Some(Exit::Silent(code)), _) => *code,
        (None, Some(Config(_) | Unreachable(_) | Interrupted(_))) => 3,
        (None, _) => 1,
    }
}

pub fn complain(error: impl std::fmt::Display) {
    out::eprint(&Line::new(Tone::Bad, "error: ").and(Tone::Plain, format_args!("{error:#}")));
}

/// Reports the names that had no record, once the others have been dealt with.
pub fn all_found(missing: Vec<client::Error>) -> anyhow::Result<()> {
    missing.iter().for_each(complain);
    if missing.is_empty() { Ok(()) } else { Err(Exit::Silent(1).into()) }
}

pub fn conclude(outcome: anyhow::Result<()>) -> ExitCode {
    let lost_output = || out::failure().map(|error| anyhow::anyhow!("cannot write the output: {error}"));
    let Some(error) = outcome.err().or_else(lost_output) else { return ExitCode::SUCCESS };
    if !matches!(error.downcast_ref(), Some(Exit::Silent(_))) {
        complain(&error);
    }
    code_of(&error).into()
}
