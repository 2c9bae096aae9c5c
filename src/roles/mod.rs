//! Wires the parts together into a controller, an agent, a whole cluster for `berth dev`, or a restore.
//!
//! Nothing here reads arguments or prints, and no role installs a signal handler.

pub mod agent;
pub mod controller;
pub mod data_folder;
pub mod dev;
pub mod member;
mod own_thread;
pub mod restore;
mod sealing;
pub mod systemd;
