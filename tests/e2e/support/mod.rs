//! What the end-to-end tests share.

mod advice;
pub mod browser;
#[allow(dead_code, reason = "the test plugin uses the other half")]
pub mod cloud;
pub mod cluster;
pub mod data;
pub mod https;
pub mod image;

pub mod lone_plugin;
pub mod members;
pub mod podman;
pub mod records;
pub mod remains;
pub mod s3;
pub mod site;
pub mod switch;
mod test_plugin;
mod writer;
