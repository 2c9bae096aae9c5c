//! Tests with real processes, one module for each topic.

#![allow(clippy::unwrap_used)]

mod support;
mod test_plugin;
