//! The agent of one node. It receives the leader's orders, runs `decide` on what it observes, and carries out the plan.
//!
//! It uses `csi`, `workload` and `link`, and stays away from `store`, `server` and `leader`.
//! Only `machine/` touches the real world. All the rest acts through [`Parts`], and ends with the future of [`run`].

mod calls;
mod checks;
mod clock;
mod context;
mod decide;
mod disk_watch;
mod event_loop;
mod examiner;
mod hooks;
mod host;
mod inputs;
mod journal;
mod last_logs;
mod launch;
mod layout;
pub mod machine;
mod measure;
mod monitor;
mod mount_watch;
mod names;
mod offline;
mod redacted_plugin;
mod resolver;
mod switches;
mod tasks;
mod tunnel;
mod uplink;
mod watchdog;

pub use context::{Config, Parts};
pub use event_loop::Shutdown;
pub use journal::JournalError;
#[cfg(test)]
pub use {
    decide::MountCheck,
    host::{FenceAgentRun, Fencing, Host},
    layout::Layout,
    resolver::Resolver,
};

/// Runs the node until `shutdown`, and names what a wind-down has left running or mounted at its deadline.
pub async fn run(
    config: Config,
    parts: Parts,
    shutdown: impl Future<Output = Shutdown>,
) -> Result<Vec<String>, JournalError> {
    Ok(event_loop::EventLoop::open(config, parts).await?.run(shutdown).await)
}
