//! An indexed snapshot of the records at one revision. No I/O, locks or decisions.
