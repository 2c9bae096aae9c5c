//! Revisioned bytes with guarded transactions and watches.
