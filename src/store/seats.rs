//! An election among candidates in one process: first come, first served.

use std::collections::VecDeque;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::leadership::Seat;
use super::{Fence, Leadership};

#[derive(Default)]
pub struct Seats {
    queue: Mutex<Queue>,
    addresses: watch::Sender<Vec<String>>,
}

#[derive(Default)]
struct Queue {
    candidates: VecDeque<Candidate>,
    next_seat: u64,
}

struct Candidate {
    seat: u64,
    address: String,
    term: Option<u64>,
    first: CancellationToken,
    lost: CancellationToken,
}

/// A place in the queue, given up when dropped.
pub struct Place {
    seats: Arc<Seats>,
    seat: u64,
    lost: CancellationToken,
}

impl Seats {
    /// Joins the queue and waits to be first in it.
    pub async fn reach_front(self: &Arc<Self>, address: &str) -> Place {
        let first = CancellationToken::new();
        let lost = CancellationToken::new();
        let seat = self.change(|queue| {
            queue.next_seat += 1;
            queue.candidates.push_back(Candidate {
                seat: queue.next_seat,
                address: address.to_owned(),
                term: None,
                first: first.clone(),
                lost: lost.clone(),
            });
            queue.next_seat
        });
        let place = Place { seats: self.clone(), seat, lost };
        first.cancelled().await;
        place
    }

    pub fn leads(&self, fence: Fence) -> bool {
        let queue = self.queue.lock();
        let leader = queue.candidates.front();
        leader.is_some_and(|leader| (leader.seat, leader.term) == (fence.seat, Some(fence.term)))
    }

    /// Unseats the leader, who learns of it only when the returned token is cancelled.
    pub fn unseat(&self) -> Option<CancellationToken> {
        self.change(|queue| {
            let leader = queue.candidates.pop_front_if(|first| first.term.is_some());
            leader.map(|leader| leader.lost)
        })
    }

    pub fn addresses(&self) -> watch::Receiver<Vec<String>> {
        self.addresses.subscribe()
    }

    fn change<T>(&self, edit: impl FnOnce(&mut Queue) -> T) -> T {
        let mut queue = self.queue.lock();
        let result = edit(&mut queue);
        if let Some(candidate) = queue.candidates.front() {
            candidate.first.cancel();
        }
        let addresses = queue.candidates.iter().map(|candidate| candidate.address.clone());
        self.addresses.send_replace(addresses.collect());
        result
    }
}

impl Place {
    pub fn lead(self, term: u64) -> Leadership {
        // A candidate at the front is never removed before it has a term, so the front is still this place.
        if let Some(candidate) = self.seats.queue.lock().candidates.front_mut() {
            candidate.term = Some(term);
        }
        Leadership { fence: Fence { seat: self.seat, term }, seat: Box::new(self) }
    }
}

#[async_trait]
impl Seat for Place {
    async fn lost(&self) {
        self.lost.cancelled().await;
    }

    async fn resign(self: Box<Self>) {}
}

impl Drop for Place {
    fn drop(&mut self) {
        self.seats.change(|queue| queue.candidates.retain(|other| other.seat != self.seat));
    }
}
