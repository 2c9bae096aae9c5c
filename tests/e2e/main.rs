//! Tests with real processes, one module for each topic.

#![allow(clippy::unwrap_used)]

mod access;
mod api;
mod backup;
mod chaos;
mod cli;
mod cli_bench;
mod controllers;
mod dev;
mod formats;
mod kubectl;
mod local;
mod manifests;
mod support;
mod test_plugin;
mod workload_bench;
mod workload_container;
mod workload_contract;
mod workload_process;
