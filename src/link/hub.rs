//! The controller's end of every link.

use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::Arrival;

#[derive(Default)]
pub struct Hub {
    leader: Mutex<Option<mpsc::Sender<Arrival>>>,
}

impl Hub {
    /// While the receiver lives, this controller takes links. Otherwise it points agents to the leader.
    pub fn open(&self) -> mpsc::Receiver<Arrival> {
        let (sender, arrivals) = mpsc::channel(256);
        *self.leader.lock() = Some(sender);
        arrivals
    }
}
