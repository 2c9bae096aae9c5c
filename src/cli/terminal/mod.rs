//! All that reaches the terminal: lines, tables, progress, logs and exit codes.

pub mod exit;
pub mod logging;
pub mod out;
pub mod progress;
pub mod screen;
pub mod time;
