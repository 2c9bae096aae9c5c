//! Admission, and the HTTP API that follows Kubernetes' conventions.
//!
//! It runs no reconciler, and never changes one record as a side effect of a write to another.
//! Every read is served from the view.

pub mod access;
pub mod admission;
mod authorise;
mod body;
mod columns;
pub mod desk;
mod discovery;
mod error;
mod filter;
mod gauges;
mod list;
mod present;
mod records;
mod redact;
mod reply;
mod request;
mod routes;
mod scale;
mod shares;
mod status;
pub mod streams;
#[cfg(test)]
mod tests;
mod watch;
pub mod work;

pub use error::ApiError;
pub use routes::router;
