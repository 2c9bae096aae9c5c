//! Each candidate holds a leased key, and the oldest key leads. Its creation revision is the term.
//!
//! Release 1 reads the whole value of that key as an address, so a candidate's features are in a second key, under the
//! same lease.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use etcd_client::{GetOptions, PutOptions, Txn, TxnOp};
use futures::TryStreamExt;
use futures::future::OptionFuture;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;

use super::compaction::Compaction;
use super::connection::{Connection, Patience};
use super::fault::Fault;
use super::{RETRY, reading, revision_of};
use crate::api::{Controller, Features};
use crate::store::leadership::Seat;
use crate::store::{Fence, Leadership, Result, Revision, StoreError};

/// A dead leader is replaced after this, and up to half a second more until etcd notices.
const LEASE_SECONDS: i64 = 3;
const RENEW_EVERY: Duration = Duration::from_millis(500);
/// Leaves time to try another member before the lease runs out.
const RENEW_TIMEOUT: Duration = Duration::from_millis(1200);
const RESIGN_TIMEOUT: Duration = Duration::from_secs(LEASE_SECONDS.unsigned_abs());

pub struct Election {
    pub addresses: watch::Receiver<Vec<String>>,
    connection: Arc<Connection>,
    root: String,
    features_root: String,
    compaction: Option<Arc<Compaction>>,
    roll: watch::Receiver<Roll>,
    /// Where the store was opened. The lease is renewed there, since the thread that campaigns may be busy with planning.
    runtime: Handle,
    _observer: AbortOnDropHandle<()>,
}

/// The candidates' terms at one revision, the leader's first.
#[derive(Default)]
struct Roll {
    revision: Revision,
    terms: Vec<u64>,
}

impl Election {
    pub fn observe(connection: Arc<Connection>, prefix: &str, compact_every: Option<Duration>) -> Self {
        let root = format!("{prefix}/candidates/");
        let features_root = format!("{prefix}/features/");
        let observer = Observer {
            connection: connection.clone(),
            root: root.clone(),
            roll: watch::Sender::default(),
            addresses: watch::Sender::default(),
        };
        let roll = observer.roll.subscribe();
        let addresses = observer.addresses.subscribe();
        let compaction = compact_every.map(|interval| Arc::new(Compaction::new(connection.clone(), interval)));
        let asking = OptionFuture::from(compaction.clone().map(|it| async move { it.watch_permission().await }));
        let _observer = AbortOnDropHandle::new(tokio::spawn(async { _ = tokio::join!(observer.run(), asking) }));
        Self { addresses, connection, root, features_root, compaction, roll, runtime: Handle::current(), _observer }
    }

    pub fn is_compaction_refused(&self) -> bool {
        self.compaction.as_ref().is_some_and(|compaction| compaction.is_refused())
    }

    pub fn key(&self, seat: u64) -> String {
        format!("{}{seat:x}", self.root)
    }

    pub async fn controllers(&self) -> Result<Vec<Controller>> {
        let candidates = self.connection.range(&self.root, Some(GetOptions::new().with_prefix())).await?;
        let revision = revision_of(candidates.header()).cast_signed();
        let at_that_revision = GetOptions::new().with_prefix().with_revision(revision);
        let announcements = self.connection.range(&self.features_root, Some(at_that_revision)).await?;
        let mut controllers = Vec::new();
        for candidate in candidates.kvs() {
            let features = match announcements.kvs().iter().find(|key| key.lease() == candidate.lease()) {
                Some(announcement) => Features::parse(&String::from_utf8_lossy(announcement.value())),
                None => Features::NONE,
            };
            controllers.push(Controller { address: String::from_utf8_lossy(candidate.value()).into_owned(), features });
        }
        Ok(controllers)
    }

    pub async fn campaign(&self, address: &str) -> Result<Leadership> {
        let mut patience = Patience::new("standing for leader");
        loop {
            match self.stand(address).await {
                Ok(leadership) => return Ok(leadership),
                Err(refusal @ StoreError::Invalid(_)) => return Err(refusal),
                Err(trouble) => patience.pause(&trouble).await,
            }
        }
    }

    async fn stand(&self, address: &str) -> Result<Leadership> {
        let lease = Lease::grant(self.connection.clone(), &self.runtime).await?;
        let id = lease.id;
        let seat = lease.id.cast_unsigned();
        let key = &self.key(seat);
        let features_key = &format!("{}{seat:x}", self.features_root);
        let entered = self.connection.write(|mut member| async move {
            let leased = || Some(PutOptions::new().with_lease(id));
            let candidacy = TxnOp::put(key.as_str(), address, leased());
            let features = TxnOp::put(features_key.as_str(), Features::ours().to_string(), leased());
            member.kv.txn(Txn::new().and_then([candidacy, features])).await
        });
        let term = revision_of(entered.await?.header());

        // Someone else may also delete the key or revoke the lease. The list of candidates shows that before a renewal
        // fails.
        let mut roll = self.roll.clone();
        let lost = lease.lost.clone();
        let struck_off = async move {
            let _ = roll.wait_for(|roll| roll.revision >= term && !roll.terms.contains(&term)).await;
            lost.cancel();
        };
        tokio::spawn(lease.lost.clone().run_until_cancelled_owned(struck_off));

        let mut roll = self.roll.clone();
        let first = async { roll.wait_for(|roll| roll.terms.first() == Some(&term)).await.is_ok() };
        if lease.lost.run_until_cancelled(first).await != Some(true) {
            return Err(StoreError::Unavailable("this controller's lease in etcd ran out".into()));
        }
        if let Some(compaction) = self.compaction.clone() {
            tokio::spawn(lease.lost.clone().run_until_cancelled_owned(async move { compaction.run().await }));
        }
        Ok(Leadership { fence: Fence { seat, term }, seat: Box::new(lease) })
    }
}

struct Observer {
    connection: Arc<Connection>,
    root: String,
    roll: watch::Sender<Roll>,
    addresses: watch::Sender<Vec<String>>,
}

impl Observer {
    async fn run(self) {
        let mut patience = Patience::new("following the election");
        loop {
            match self.publish_until_change().await {
                Ok(()) | Err(StoreError::Compacted) => {}
                Err(trouble) => patience.pause(&trouble).await,
            }
        }
    }

    async fn publish_until_change(&self) -> Result<()> {
        let mut reply = self.connection.range(&self.root, Some(GetOptions::new().with_prefix())).await?;
        let revision = revision_of(reply.header());
        let mut keys = reply.take_kvs();
        keys.sort_by_key(|key| key.create_revision());
        let addresses: Vec<String> = keys.iter().map(|key| String::from_utf8_lossy(key.value()).into_owned()).collect();
        if *self.addresses.borrow() != addresses {
            self.addresses.send_replace(addresses);
        }
        let terms = keys.iter().map(|key| key.create_revision().unsigned_abs()).collect();
        self.roll.send_replace(Roll { revision, terms });
        reading::watch(self.connection.clone(), &self.root, "", revision).try_next().await.map(drop)
    }
}

/// A lease that is renewed until it is lost or dropped, and is then revoked.
struct Lease {
    id: i64,
    lost: CancellationToken,
    revoked: CancellationToken,
    _lose_on_drop: DropGuard,
}

impl Lease {
    async fn grant(connection: Arc<Connection>, runtime: &Handle) -> Result<Self> {
        // This call is safe to repeat, because a spare lease holds no key and soon expires.
        let (asked, granted) = connection
            .repeatable(
                |mut member| async move { Ok((Instant::now(), member.lease.grant(LEASE_SECONDS, None).await?)) },
            )
            .await?;
        // etcd may grant a longer lifetime than was asked for, if that is too short for its own election timeout.
        let id = granted.id();
        let lifetime = Duration::from_secs(granted.ttl().unsigned_abs());
        let lost = CancellationToken::new();
        let revoked = CancellationToken::new();
        let lease = Self { id, lost: lost.clone(), revoked: revoked.clone(), _lose_on_drop: lost.clone().drop_guard() };
        runtime.spawn(async move {
            let _revoked = revoked.drop_guard();
            let kept = async {
                // The lifetime is counted from when the request was sent, so it ends here no later than in etcd.
                let mut asked = asked;
                while let Ok(Some(renewed)) = timeout_at(asked + lifetime, renew(&connection, id)).await {
                    asked = renewed;
                }
            };
            lost.run_until_cancelled(kept).await;
            lost.cancel();
            let revoke = connection.repeatable(|mut member| async move {
                match member.lease.revoke(id).await {
                    Err(error) if !is_gone(&error) => Err(error),
                    _ => Ok(()),
                }
            });
            let _ = timeout(RESIGN_TIMEOUT, revoke).await;
        });
        Ok(lease)
    }
}

/// Tries until etcd answers. Gives the time of the request that succeeded, or nothing if the lease
/// is gone.
async fn renew(connection: &Connection, id: i64) -> Option<Instant> {
    sleep(RENEW_EVERY).await;
    loop {
        if let Ok(mut member) = connection.member().await {
            let asked = Instant::now();
            match timeout(RENEW_TIMEOUT, member.lease.keep_alive(id)).await {
                Ok(Ok(_)) => return Some(asked),
                Ok(Err(error)) if is_gone(&error) => return None,
                Ok(Err(error)) => tracing::debug!("renewing the lease: {:?}", Fault::from(error)),
                Err(_) => tracing::debug!("renewing the lease: no answer in time"),
            }
            member.abandoned.cancel();
        }
        sleep(RETRY / 4).await;
    }
}

fn is_gone(error: &etcd_client::Error) -> bool {
    error.to_string().contains("lease not found")
}

#[async_trait]
impl Seat for Lease {
    async fn lost(&self) {
        self.lost.cancelled().await;
    }

    async fn resign(self: Box<Self>) {
        self.lost.cancel();
        self.revoked.cancelled().await;
    }
}
