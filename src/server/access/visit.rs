//! The state of one connection: which limit it counts against, and whether it must be closed.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

use crate::server::ApiError;
use crate::server::authorise::Caller;
use crate::server::shares::{Pool, Share};

pub(super) struct Visit {
    standing: Mutex<Standing>,
    clients: Arc<Pool>,
    /// Closes the connection, after a moment for replies that are under way.
    pub hang_up: CancellationToken,
}

enum Standing {
    Anonymous { _room: OwnedSemaphorePermit },
    Client { _room: Share },
    Agent,
}

impl Visit {
    pub fn new(room: OwnedSemaphorePermit, clients: Arc<Pool>) -> Self {
        Self { standing: Mutex::new(Standing::Anonymous { _room: room }), clients, hang_up: CancellationToken::new() }
    }

    pub fn is_anonymous(&self) -> bool {
        matches!(*self.standing.lock(), Standing::Anonymous { .. })
    }

    pub fn welcome_agent(&self) {
        *self.standing.lock() = Standing::Agent;
    }

    /// Counts the connection against the first token that it shows. If that token has too many connections, this one is
    /// closed, so that it does not keep its slot as an anonymous connection either.
    pub fn welcome_client(&self, caller: &Caller) -> Result<(), ApiError> {
        let mut standing = self.standing.lock();
        if !matches!(*standing, Standing::Anonymous { .. }) {
            return Ok(());
        }
        match self.clients.take(caller) {
            Ok(share) => {
                *standing = Standing::Client { _room: share };
                Ok(())
            }
            Err(refusal) => {
                self.hang_up.cancel();
                Err(refusal)
            }
        }
    }
}
