//! Moves, backups and restores, with the real rsync and restic on real mounts.

mod backups;
mod bad_backups;
mod disaster;
mod moves;
mod pool_image;
mod visits;
