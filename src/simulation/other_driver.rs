//! Another driver under the plugin's name. Its storage is empty and has no room, and its answers are all correct.

use super::storage::refusal;
use crate::api::{CallError, Code, Reply, Request};
use crate::csi::{NodeRequest, Stats};

/// A plugin's task with this `VERSION` is the other driver.
pub const VERSION: &str = "other";
pub const PROVIDER: &str = "other.example";

pub fn serve_controller(request: &Request) -> Result<Reply, CallError> {
    match request {
        // In CSI, undoing something that does not exist succeeds.
        Request::DeleteVolume { .. } | Request::DeleteSnapshot { .. } | Request::Detach { .. } => Ok(Reply::Done),
        Request::CreateVolume(_) => Err(refusal(Code::ResourceExhausted, "the other storage is full")),
        Request::ListPublished { .. } => Ok(Reply::Published { disks: Vec::new(), next: String::new() }),
        _ => Err(refusal(Code::NotFound, "the other storage has no such thing")),
    }
}

pub fn serve_node(request: &NodeRequest) -> Result<Stats, CallError> {
    match request {
        NodeRequest::Unpublish { .. } | NodeRequest::Unstage => Ok(Stats::default()),
        _ => Err(refusal(Code::NotFound, "the other storage has no such disk")),
    }
}
