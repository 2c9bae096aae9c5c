//! Keeps etcd's history short, and notices when etcd does not allow that.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::sleep;

use super::connection::{Connection, Member};
use crate::metrics;
use crate::store::{Revision, StoreError};

/// From etcd 3.4.42, 3.5.28 and 3.6.9 on, only the root role may compact.
pub const REFUSED: &str = "etcd does not let Berth compact, so its history grows until writes fail; give Berth's etcd \
                           user the root role, or let etcd compact by itself and pass --etcd-compact-every 0s";

pub struct Compaction {
    connection: Arc<Connection>,
    interval: Duration,
    is_refused: AtomicBool,
}

impl Compaction {
    pub fn new(connection: Arc<Connection>, interval: Duration) -> Self {
        Self { connection, interval, is_refused: false.into() }
    }

    pub fn is_refused(&self) -> bool {
        self.is_refused.load(Ordering::Relaxed)
    }

    /// Discards the history that is more than one interval old, and writes nothing while there is none.
    pub async fn run(&self) {
        let mut compacted = 0;
        loop {
            let revision = self.connection.revision().await;
            sleep(self.interval).await;
            let Some(revision) = revision.ok().filter(|&revision| revision > compacted) else { continue };
            if self.compact(revision).await {
                compacted = revision;
            }
        }
    }

    /// Finds out whether etcd refuses, at the start and for as long as it does. Only the leader compacts, but any
    /// controller may be the one that a user talks to.
    pub async fn watch_permission(&self) {
        loop {
            // etcd checks the permission first, and then turns this revision down as one of the future.
            self.compact(i64::MAX.cast_unsigned()).await;
            while !self.is_refused() {
                sleep(self.interval).await;
            }
            sleep(self.interval).await;
        }
    }

    async fn compact(&self, revision: Revision) -> bool {
        let call = |mut member: Member| async move { member.kv.compact(revision.cast_signed(), None).await };
        let is_refused = match self.connection.repeatable(call).await {
            Ok(_) | Err(StoreError::Compacted) => false,
            Err(StoreError::Invalid(_)) => {
                tracing::error!("{REFUSED}");
                true
            }
            Err(error) => {
                tracing::warn!("cannot compact etcd, so its history grows: {error}");
                return false;
            }
        };
        self.is_refused.store(is_refused, Ordering::Relaxed);
        metrics::compaction_refused(is_refused);
        !is_refused
    }
}
