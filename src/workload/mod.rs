//! Runs tasks as processes or containers.
