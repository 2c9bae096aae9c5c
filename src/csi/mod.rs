//! Calls to CSI plugins.
