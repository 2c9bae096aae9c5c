//! The envelope in which kubectl sends Kubernetes' own kinds. It does so for the few that Berth answers, whatever the
//! server says that it reads.

use prost::Message;

use super::error::{ApiError, Result};

#[derive(Message)]
struct Envelope {
    #[prost(bytes, tag = "2")]
    content: Vec<u8>,
}

/// Returns none if the body is not in that form.
pub fn unwrap<T: Message + Default>(body: &[u8]) -> Option<Result<T>> {
    let envelope = Envelope::decode(body.strip_prefix(b"k8s\0")?);
    Some(envelope.and_then(|envelope| T::decode(&*envelope.content)).map_err(ApiError::bad_request))
}
