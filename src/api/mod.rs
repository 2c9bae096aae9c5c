//! Kinds, typed ids and validation. No I/O.
