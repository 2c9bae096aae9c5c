//! gRPC's frame around a message: a flag for compression, which Berth never uses, and the message's length.

use bytes::{BufMut, Bytes};
use prost::Message;

pub const HEADER_BYTES: usize = 5;

pub fn encode(message: &impl Message) -> Bytes {
    let length = message.encoded_len();
    let mut frame = Vec::with_capacity(HEADER_BYTES + length);
    frame.put_u8(0);
    // Every reader's limit is far below the largest length, so a message that is longer still is refused.
    frame.put_u32(u32::try_from(length).unwrap_or(u32::MAX));
    // Encoding fails only for want of room, and a vector grows.
    let _ = message.encode(&mut frame);
    frame.into()
}

/// The length of the message in the frame that `bytes` begin with, if they hold a whole header and it is not compressed.
pub fn message_length(bytes: &[u8]) -> Option<usize> {
    match bytes.first_chunk::<HEADER_BYTES>()? {
        [0, length @ ..] => usize::try_from(u32::from_be_bytes(*length)).ok(),
        _ => None,
    }
}
