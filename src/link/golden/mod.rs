//! Golden files of what is sent and stored. `release-1/` never changes, and `UPDATE_GOLDEN=1` rewrites `current/`.

mod messages;
mod shapes;
mod tolerance;
