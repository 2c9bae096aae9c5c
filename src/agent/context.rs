//! What the agent's loop shares with the work that it spawns.

use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use super::clock::SteadyClock;
use super::examiner::Examiner;
use super::host::{Fencing, Host};
use super::inputs::Inbox;
use super::layout::Layout;
use crate::api::{Labels, Name, Resources, Sensitive};
use crate::cache::Clock;
use crate::{csi, link, workload};

#[derive(Clone, Debug)]
pub struct Config {
    pub name: Name,
    /// The node's identity.
    pub key: Sensitive,
    /// Distinguishes this data folder from a copy of it, as far as the machine allows.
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
    pub fencing: Arc<dyn Fencing>,
    pub clock: Clock,
}

pub(super) struct Shared {
    pub config: Config,
    pub parts: Parts,
    /// This clock times every wait. The clock in `parts` gives the times that people read.
    pub clock: SteadyClock,
    pub inbox: Inbox,
    pub examiner: Examiner,
    pub last_logs: parking_lot::Mutex<super::last_logs::LastLogs>,
    /// Something has failed that a full disk would explain.
    pub disk_in_doubt: tokio::sync::Notify,
    /// While the node has a lease, its link is watched at least this closely, so that it finds a new leader in time.
    pub longest_heartbeat: parking_lot::Mutex<Option<Duration>>,
    /// While the lease has lapsed, the most time that a guarded task is given to stop.
    pub grace_after_lapse: tokio::sync::watch::Sender<Option<Duration>>,
}

#[derive(Clone)]
pub(super) struct Context(Arc<Shared>);

impl Context {
    pub fn new(shared: Shared) -> Self {
        Self(Arc::new(shared))
    }
}

impl Deref for Context {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}
