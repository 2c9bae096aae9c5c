//! Berth runs jobs that need real storage. `docs/architecture.md` is the map of this crate.
//!
//! The library's only interface is [`main`]. The hidden modules are open to this repository's tests and benchmark, and
//! may change in any release.

// Each module imports only those above it. `layout_tests` reads this order and checks that.

#[doc(hidden)]
pub mod api;

mod redact;
mod spare_room;
mod words;

mod fair_queue;

#[doc(hidden)]
pub mod yaml;

mod manifest;

mod import;

mod metrics;

mod view;

#[doc(hidden)]
pub mod store;

#[doc(hidden)]
pub mod proto;

mod grpc_frame;

mod csi;

mod file_tree;
mod file_walk;

#[doc(hidden)]
pub mod workload;

#[doc(hidden)]
pub mod credentials;

#[doc(hidden)]
pub mod link;

#[doc(hidden)]
pub mod client;

mod reconcile;

mod cache;

mod server;

mod leader;

mod agent;

mod csi_local;

mod archive;

mod worker;

mod why;

mod check;

mod web;

mod roles;

mod cli;

#[cfg(test)]
mod simulation;

#[cfg(test)]
mod layout_tests;

/// Runs the `berth` program with this process's arguments.
pub fn main() -> std::process::ExitCode {
    workload::run_helper_if_asked();
    worker::run_if_asked().unwrap_or_else(cli::main)
}
