//! Arguments, output, and the wiring of each role.
//!
//! It may use every other folder, and has no rules of its own.

mod about;
mod command;
pub mod connect;
pub mod exit;
mod logging;
pub mod out;

pub use command::main;
