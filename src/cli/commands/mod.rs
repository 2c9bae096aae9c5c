//! A file for each command or family of commands, and the few helpers that only they share.

pub mod abandon;
pub mod about;
pub mod agent;
pub mod apply;
pub mod controller;
pub mod create;
pub mod delete;
pub mod describe;
pub mod dev;
pub mod diff;
pub mod drain;
pub mod events;
pub mod exec;
pub mod get;
pub mod jobs;
mod jsonpath;
pub mod logs;
pub mod nodes;
pub mod store;
mod tail;
pub mod token;
pub mod ui;
pub mod wait;
pub mod why;
