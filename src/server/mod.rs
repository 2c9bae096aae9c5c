//! Admission and the HTTP API.
