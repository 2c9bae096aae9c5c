//! Observes one node, runs its planners and performs their effects.
