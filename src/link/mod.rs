//! Both ends of the link between an agent and the leader, and the tunnels that carry a task's streams.
//!
//! To its callers a link is a pair of channels, so a simulation needs no network. This folder touches `api`, TLS, HTTP/2
//! and the agent's note of where the controllers are. It stays away from the store and from every decision.

pub mod desk;
mod dialer;
pub mod encoding;
#[cfg(test)]
mod golden;
mod hub;
mod line;
mod opening;
mod plain;
mod round;
mod tunnel;
mod wire;

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
pub use desk::{PASS_VARIABLE, Pass};
pub use dialer::{TlsDialer, address_of};
pub use hub::{Hub, TunnelError};
pub use line::Line;
use tokio::sync::mpsc;
pub use tunnel::{Frame, Tunnel};
pub use wire::{LEADER_HEADER, OPEN_PATH, Outgoing, Reader, TICKET_HEADER, TUNNEL_PATH, WireError};

use crate::api::{AllocationId, Down, Hello, Key, Uid, Up};
use crate::credentials::DialError;

/// A new link, as the leader sees it. The leader answers `Welcome` or `Refused`, and ends it by dropping both ends.
pub struct Arrival {
    /// It is boxed, since the task that serves the link has room for this for as long as it lives.
    pub hello: Box<Hello>,
    /// The agent showed a valid join token. A node that is already known needs none.
    pub invited: bool,
    /// The messages are boxed, because even an empty channel has room for dozens, and a leader has thousands of links.
    pub up: mpsc::Receiver<Box<Up>>,
    pub down: mpsc::Sender<Box<Down>>,
    pub pulse: Pulse,
}

/// Once the leader has set this, the link calls it for each heartbeat, and sends the answer if it returns true. Passing
/// a heartbeat to the leader's thread and back would cost more than all the rest of it.
pub type Pulse = Arc<OnceLock<Box<dyn Fn() -> bool + Send + Sync>>>;

/// A link, as the agent sees it. `down` opens with `Welcome` or `Refused`, and closes when the link breaks.
pub struct Link {
    pub up: mpsc::Sender<Up>,
    pub down: mpsc::Receiver<Down>,
}

/// How an agent reaches the leader.
#[async_trait]
pub trait Dialer: Send + Sync {
    /// Makes one bounded round of the known controllers. The caller paces the rounds.
    async fn dial(&self, hello: Hello) -> Result<Link, DialError>;

    /// Opens the stream that `Down::Tunnel` asked for, to the controller of the latest link.
    async fn tunnel(&self, id: Uid) -> Result<Tunnel, DialError>;

    /// What lets this worker of the node speak to the leader. There is none before the first link.
    fn pass(&self, _worker: Key, _uid: AllocationId) -> Option<Pass> {
        None
    }
}

/// On the answer that opens a link: the digests of the CAs to trust from now on, with commas between them.
pub const PINS_HEADER: &str = "berth-pins";
