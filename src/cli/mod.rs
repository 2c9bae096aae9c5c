//! Arguments, output, and the wiring of each role.
//!
//! It may use every other folder, and has no rules of its own.

mod abandon;
mod about;
pub mod agent;
mod apply;
mod command;
pub mod connect;
pub mod controller;
mod create;
mod delete;
mod describe;
mod dev;
mod diff;
mod drain;
mod events;
mod exec;
pub mod exit;
mod get;
mod jobs;
mod jsonpath;
mod logging;
mod logs;
#[cfg(test)]
mod manual;
mod nodes;
pub mod out;
mod progress;
mod screen;
mod select;
mod store;
mod tail;
mod token;
mod ui;
mod wait;
mod why;
mod words;

pub use command::main;
