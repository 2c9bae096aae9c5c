//! A whole cluster on one thread with a paused clock, under faults that a seed picks. `docs/testing.md` says what
//! it checks.
//!
//! Admission, `leader` and `agent` are the real code. The connection to the store, the links, machines, plugins and
//! disks are simulated behind their traits, and safety is judged from those alone. It uses no real I/O and no real
//! time.

mod ailments;
mod clocks;
mod clones;
mod codec;
mod data;
mod data_users;
mod ending;
mod faults;
mod fencing;
mod ledger;
mod live_fence;
mod machine;
mod manifests;
mod mounts;
mod network;
mod other_driver;
mod plugin;
mod process;
mod scenarios;
mod second_thoughts;
mod seeds;
mod site;
mod status_writes;
mod storage;
mod store;
mod truth;
mod users;
mod workers;
mod world;
