//! Admission, and the HTTP API that follows Kubernetes' conventions.
//!
//! It runs no reconciler, and never changes one record as a side effect of a write to another.
//! Every read is served from the view.

pub mod access;
pub mod admission;
pub mod audit;
mod authorise;
mod body;
mod columns;
pub mod desk;
mod discovery;
mod error;
mod filter;
mod gauges;
mod inspection;
mod list;
mod namespaces;
mod present;
mod protobuf;
mod records;
mod redact;
mod reply;
mod request;
mod review;
mod routes;
mod scale;
mod shares;
mod status;
pub mod streams;
mod targets;
#[cfg(test)]
mod tests;
mod watch;
pub mod work;

pub use error::ApiError;
pub use inspection::{LAST_LOGS_PATH, USAGE_PATH};
pub use routes::router;
