//! Reads a request's body, within the limits on its size, its time and the memory of all bodies.

use axum::body::Body;
use http_body_util::BodyExt;
use hyper::body::Body as _;

use super::error::{ApiError, Result};
use super::shares::Share;
use crate::api::limits;

/// Each byte that is read is added to `room`, the caller's share of the memory for bodies.
pub async fn read_body(mut body: Body, room: &mut Share) -> Result<Vec<u8>> {
    let too_large = || ApiError::too_large(format_args!("a request may be {} MiB", limits::REQUEST_BYTES >> 20));
    if body.size_hint().lower() > limits::REQUEST_BYTES as u64 {
        return Err(too_large());
    }
    let read = async {
        let mut bytes = Vec::new();
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|error| ApiError::bad_request(format_args!("cannot read the body: {error}")))?;
            let Some(data) = frame.data_ref() else { continue };
            if bytes.len() + data.len() > limits::REQUEST_BYTES {
                return Err(too_large());
            }
            room.grow(data.len())?;
            bytes.extend_from_slice(data);
        }
        Ok(bytes)
    };
    let timely = tokio::time::timeout(limits::REQUEST_TIME, read).await;
    timely.map_err(|_| ApiError::too_slow("the body did not arrive in time"))?
}
