//! The test plugin as a binary. Building the example would build Berth again, with the dev-dependencies' features, and
//! Cargo warns if two targets name one file.

include!("../../plugin/root.rs");
