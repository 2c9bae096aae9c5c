//! Tests with real processes, one module for each topic.

#![allow(clippy::unwrap_used)]

mod access;
mod api;
mod backup;
mod controllers;
mod kubectl;
mod local;
mod support;
mod test_plugin;
mod workload_bench;
mod workload_container;
mod workload_contract;
mod workload_process;
