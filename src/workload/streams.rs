//! What `logs` and `exec` take and give.

use std::pin::Pin;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use tokio::io::AsyncWrite;

use super::Result;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogOptions {
    pub follow: bool,
    /// Begin this many lines from the end.
    pub tail: Option<u64>,
    /// Read the run before the latest.
    pub previous: bool,
}

/// Chunks of any size, which need not end at a line's end.
pub type LogStream = BoxStream<'static, Result<Bytes>>;

#[derive(Clone, Debug, Default)]
pub struct ExecRequest {
    pub command: Vec<String>,
    pub stdin: bool,
    /// Run on a terminal of this size. All output is then `Stdout`.
    pub tty: Option<TerminalSize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TerminalSize {
    pub columns: u16,
    pub rows: u16,
}

/// A running command. Read `output` to its end, then `wait`: a command blocks once its output is not read.
pub struct Exec {
    /// Present if it was asked for. Shut it down and drop it to send end of file.
    pub stdin: Option<Pin<Box<dyn AsyncWrite + Send>>>,
    pub output: BoxStream<'static, Result<ExecOutput>>,
    /// Dropping this kills the command.
    pub control: Box<dyn ExecControl>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ExecOutput {
    Stdout(Bytes),
    Stderr(Bytes),
}

#[async_trait]
pub trait ExecControl: Send + Sync {
    async fn resize(&mut self, size: TerminalSize) -> Result<()>;

    /// The exit code, or 128 plus the signal's number. Safe to cancel.
    async fn wait(&mut self) -> Result<i32>;
}
