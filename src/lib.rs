//! Berth runs jobs that need real storage. `docs/architecture.md` is the map of this crate.
//!
//! The folders are listed in import order: each uses only those above it.

pub mod api;

pub mod yaml;

pub mod manifest;

pub mod metrics;

pub mod view;

pub mod plan;

pub mod store;

pub mod reconcile;

pub mod proto;

pub mod csi;

pub mod workload;

pub mod link;

pub mod client;

pub mod server;

pub mod control;

pub mod agent;

pub mod local;

pub mod cli;

#[cfg(test)]
mod simulation;
