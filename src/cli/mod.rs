//! Arguments, output, and the wiring of each role.
