//! What the winner of an election holds.

use async_trait::async_trait;

/// Proof of one leadership, which the store checks inside a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fence {
    pub(super) seat: u64,
    pub(super) term: u64,
}

/// A back end's side of a leadership. Dropping it gives up the seat.
#[async_trait]
pub(super) trait Seat: Send + Sync {
    async fn lost(&self);
    async fn resign(self: Box<Self>);
}

/// A won election. Dropping it resigns, without waiting for the store to confirm that.
pub struct Leadership {
    pub(super) fence: Fence,
    pub(super) seat: Box<dyn Seat>,
}

impl Leadership {
    pub fn fence(&self) -> Fence {
        self.fence
    }

    /// Rises with every leadership of this store, across restarts too. A store restored from a
    /// backup counts afresh.
    pub fn term(&self) -> u64 {
        self.fence.term
    }

    /// Resolves once this controller knows that it may no longer lead. That can be late, so only
    /// the fence makes a write safe. Cancel safe.
    pub async fn lost(&self) {
        self.seat.lost().await;
    }

    /// Hands over to the next candidate. It returns in bounded time, even when the store does not answer.
    pub async fn resign(self) {
        self.seat.resign().await;
    }
}
