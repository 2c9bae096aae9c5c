//! Berth runs jobs that need real storage. `docs/architecture.md` is the map of this crate.
//!
//! The library's only interface is [`main`]. The hidden modules are open to this repository's tests and benchmark, and
//! may change in any release.

// In import order: each uses only those above it.

#[doc(hidden)]
pub mod api;

#[doc(hidden)]
pub mod yaml;

mod manifest;

mod metrics;

mod view;

mod plan;

#[doc(hidden)]
pub mod store;

mod reconcile;

#[doc(hidden)]
pub mod proto;

mod csi;

#[doc(hidden)]
pub mod workload;

#[doc(hidden)]
pub mod link;

#[doc(hidden)]
pub mod client;

mod server;

mod control;

mod agent;

mod local;

mod cli;

#[cfg(test)]
mod simulation;

/// Runs the `berth` program with this process's arguments.
pub fn main() -> std::process::ExitCode {
    workload::run_helper_if_asked();
    cli::main()
}
