//! The machinery of level-triggered work: a live view of the store, guarded commits, a work queue and a clock.
//!
//! It uses `api`, `view`, `store` and tokio, and stays away from the meaning of records and from transports.

mod clock;
mod cluster;
mod codec;
mod follow;
mod gathering;
mod intake;
mod merge;
mod own_writes;
mod queue;

pub use clock::Clock;
pub use cluster::{Cluster, Observation, Update};
#[cfg(test)]
pub use codec::RECORDS;
pub use codec::{encode, prefix_of};
pub use intake::{Receipt, Submission};
pub use merge::Note;
pub use queue::{Lane, Next, Queue};
