//! What can go wrong, sorted by what the caller should do next.

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    /// The write may have landed, or may yet. Guards make it safe to repeat.
    #[error("the write may or may not have been stored: {0}")]
    Unknown(String),
    /// Nothing was written; try again later.
    #[error("{0}")]
    Unavailable(String),
    /// Out of space. The write that first meets the limit may still have landed.
    #[error("{0}")]
    Full(String),
    #[error("{0}")]
    TooLarge(String),
    /// The request or the configuration is wrong, so trying again will not help.
    #[error("{0}")]
    Invalid(String),
    #[error("the store no longer has that revision; list again")]
    Compacted,
    /// What is stored is damaged, or needs another key.
    #[error("{0}")]
    Corrupt(String),
    #[error("{0}")]
    NewerFormat(String),
}

impl StoreError {
    pub(super) fn newer_format(what: impl std::fmt::Display, found: u64, known: u64) -> Self {
        Self::NewerFormat(format!(
            "{what} has format {found}, but this berth reads only up to {known}; use a newer berth"
        ))
    }
}
