//! The live view of the store, and the work queue.
