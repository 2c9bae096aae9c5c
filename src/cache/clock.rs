//! Wall time and fresh uids. A simulation must replace both to be repeatable.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use ring::rand::{SecureRandom, SystemRandom};
use tokio::time::Instant;

use crate::api::{Timestamp, Uid, digest};

#[derive(Clone)]
pub struct Clock(Arc<Source>);

struct Source {
    /// Present only in a simulation, where wall time follows tokio's clock. It holds the readings of both clocks when
    /// the wall time was last set.
    origin: Option<Mutex<(Instant, Timestamp)>>,
    seed: u128,
    drawn: AtomicU64,
}

impl Clock {
    pub fn system() -> Self {
        let mut bytes = [0; 16];
        // Uids need to differ, not to be secret, so the time will do if the kernel has no randomness to give.
        let _ = SystemRandom::new().fill(&mut bytes);
        let seed = u128::from_le_bytes(bytes) ^ digest(&(std::time::SystemTime::now(), std::process::id()));
        Self(Arc::new(Source { origin: None, seed, drawn: AtomicU64::new(0) }))
    }

    /// Starts at `start` and moves with tokio's clock, paused or not. The same seed gives the same uids.
    #[cfg(test)]
    pub fn simulated(start: Timestamp, seed: u64) -> Self {
        let origin = Some(Mutex::new((Instant::now(), start)));
        Self(Arc::new(Source { origin, seed: seed.into(), drawn: AtomicU64::new(0) }))
    }

    /// Steps a simulated clock, as an operator or a time server steps a real one.
    #[cfg(test)]
    pub fn set(&self, now: Timestamp) {
        if let Some(origin) = &self.0.origin {
            *origin.lock() = (Instant::now(), now);
        }
    }

    pub fn now(&self) -> Timestamp {
        match &self.0.origin {
            Some(origin) => {
                let (instant, start) = *origin.lock();
                start + instant.elapsed()
            }
            None => std::time::SystemTime::now().into(),
        }
    }

    pub fn new_uid(&self) -> Uid {
        Uid::from_random(digest(&(self.0.seed, self.0.drawn.fetch_add(1, Ordering::Relaxed))))
    }
}
