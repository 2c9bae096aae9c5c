//! The leader: runs the cluster's planners.
