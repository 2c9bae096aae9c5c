//! Copying a store's entries to a file, and loading them into an empty store of any back end.

mod file;
mod restore;
#[cfg(test)]
mod tests;

pub use file::{Backup, take};
pub(super) use restore::refuse_if_half_restored;
pub use restore::restore;
