//! YAML and JSON text: a reader that remembers where each value stood, and a writer.
//!
//! It is the only user of `saphyr-parser` and `serde_yaml`, and stays away from files and from what records mean.

mod read;
mod text;
mod tree;
mod write;

pub use read::read;
pub use text::decode;
pub use tree::{Content, Element, Entry, Place};
pub use write::write;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{place}: {message}")]
pub struct Error {
    pub place: Place,
    pub message: String,
}

impl Error {
    pub fn new(place: Place, message: impl Into<String>) -> Self {
        Self { place, message: message.into() }
    }
}

/// The first document of `bytes`, for a reader that has no schema.
pub fn to_json(bytes: &[u8]) -> Result<serde_json::Value, Error> {
    Ok(read(&decode(bytes)?)?.first().map(Element::to_json).unwrap_or_default())
}
