//! One node: it hears the leader, runs `plan::agent` on what it sees, and carries out the plan.
//!
//! It uses `plan`, `reconcile`, `csi`, `workload` and `link`, and stays away from `store`, `server` and `control`.
//! Only `machine/` touches the real world. All the rest acts through [`Parts`], and ends with the future of [`run`].

mod calls;
mod checks;
mod clock;
mod driver;
mod host;
mod journal;
mod launch;
mod layout;
pub mod machine;
mod monitor;
mod names;
mod redact;
mod redacted_plugin;
mod tasks;
mod tunnel;
mod uplink;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

pub use host::Host;
pub use journal::JournalError;
pub use layout::Layout;
pub use names::Resolver;

use crate::api::{Labels, Name, Resources, Sensitive};
use crate::reconcile::Clock;
use crate::{csi, link, workload};

#[derive(Clone, Debug)]
pub struct Config {
    pub name: Name,
    /// The node's identity.
    pub key: Sensitive,
    /// Tells this data folder from a copy of it, as far as the machine can.
    pub place: Name,
    pub address: IpAddr,
    pub capacity: Resources,
    pub labels: Labels,
    pub layout: Layout,
}

/// Every way in which an agent affects the world.
#[derive(Clone)]
pub struct Parts {
    pub runtime: Arc<dyn workload::Runtime>,
    pub connector: Arc<dyn csi::Connector>,
    pub dialer: Arc<dyn link::Dialer>,
    pub host: Arc<dyn Host>,
    pub clock: Clock,
}

#[derive(Clone, Debug)]
pub enum Shutdown {
    /// Leave every task running and every volume mounted, for the next agent to adopt.
    Leave,
    /// Stop the consumers, unmount, then stop the plugins. Nothing is finished: the next start brings it all back.
    /// The node stops its plugins only after it and all of its `peers` have unmounted.
    WindDown { within: Duration, peers: Arc<tokio::sync::Barrier> },
}

/// Runs the node until `shutdown`, and names what a wind-down has left running or mounted at its deadline.
pub async fn run(
    config: Config,
    parts: Parts,
    shutdown: impl Future<Output = Shutdown>,
) -> Result<Vec<String>, JournalError> {
    Ok(driver::Driver::open(config, parts).await?.run(shutdown).await)
}
