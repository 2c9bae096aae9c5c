//! Backing up, restoring, and a repository's upkeep, all by restic.

mod label;
mod locks;
mod restic;
mod restore;
mod upkeep;
mod upload;

pub use locks::take_host_name;
pub use restore::restore;
pub use upkeep::keep_up;
pub use upload::upload;

/// The name under which a Block volume's contents are kept in a snapshot.
const DEVICE_FILE: &str = "disk";
