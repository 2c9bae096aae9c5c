//! Tests with real processes, one module for each topic.

#![allow(clippy::unwrap_used)]

mod access;
mod api;
mod backup;
mod batch;
mod chaos;
mod cli;
mod cli_fixture;
mod cli_storage;
mod containers;
mod controllers;
mod dev;
mod docs;
mod drivers;
mod formats;
mod install;
mod jobs;
mod kubectl;
mod limits;
mod local;
mod manifests;
mod modification;
mod mounts;
mod names;
mod nodes;
mod outages;
mod page;
mod plugins;
mod postgres;
mod rollouts;
mod shutdown;
mod snapshots;
mod support;
mod tasks;
mod templates;
mod test_plugin;
mod truth;
mod upgrade;
mod volumes;
mod why;
mod workload_container;
mod workload_contract;
mod workload_engines;
mod workload_fixture;
mod workload_process;
