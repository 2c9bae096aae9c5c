//! What the end-to-end tests share.

#[allow(dead_code, reason = "the test plugin uses the other half")]
pub mod cloud;
pub mod https;
pub mod lone_plugin;
pub mod site;
mod test_plugin;
mod writer;
