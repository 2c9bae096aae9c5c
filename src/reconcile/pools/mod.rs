//! The free space of each plugin's storage. A *pool* is what a driver measures for one place and one set of parameters.
//!
//! Free space is only a preference. Thin storage takes disks that are larger than its free space, and drivers report it
//! wrongly, so a disk that fits nowhere is still asked for, and the storage has the last word.

mod figures;
mod survey;

pub use figures::Pools;
pub use survey::survey;
