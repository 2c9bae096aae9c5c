//! The store that several controllers share.
//!
//! Under the prefix, `format` holds the version of this layout, `entries/` the caller's keys,
//! `candidates/` one leased key for each controller, and `features/` one for each that came after release 1.

#[cfg(test)]
mod cluster;
mod compaction;
mod connection;
mod election;
mod fault;
mod members;
#[cfg(test)]
mod needs_etcd;
mod reading;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use etcd_client::{Compare, CompareOp, ResponseHeader, TxnOp, TxnOpResponse};
use futures::stream::BoxStream;
use tokio::sync::watch;

use self::connection::{Connection, Patience};
use self::election::Election;
pub use self::members::EtcdMembers;
use super::{
    Batch, Entry, EtcdOptions, Guard, Leadership, Outcome, Page, Result, Revision, Store, StoreError, Txn, Write,
};
use crate::api::Controller;

const FORMAT: u64 = 1;
const MAX_PREFIX_BYTES: usize = 256;

pub struct Etcd {
    connection: Arc<Connection>,
    /// What goes before each of the caller's keys.
    root: String,
    election: Election,
}

impl Etcd {
    /// Waits for an etcd that does not answer, but not for one that refuses.
    pub async fn open(options: &EtcdOptions) -> Result<Self> {
        let prefix = options.prefix.trim_end_matches('/');
        if prefix.len() > MAX_PREFIX_BYTES {
            return Err(StoreError::Invalid(format!("the etcd prefix may have at most {MAX_PREFIX_BYTES} bytes")));
        }
        let format_key = format!("{prefix}/format");
        let connection = Arc::new(Connection::new(options, format_key.clone())?);
        let mut patience = Patience::new("waiting for etcd");
        loop {
            match check_format(&connection, &format_key).await {
                Ok(()) => break,
                Err(error @ (StoreError::Unavailable(_) | StoreError::Unknown(_))) => {
                    patience.pause(&error).await;
                }
                Err(error) => return Err(error),
            }
        }
        let election = Election::observe(connection.clone(), prefix, options.compact_every);
        Ok(Self { connection, root: format!("{prefix}/entries/"), election })
    }

    fn path(&self, key: &str) -> String {
        format!("{}{key}", self.root)
    }

    fn compare(&self, guard: &Guard) -> Compare {
        // In etcd, revision 0 matches an absent key, so an invalid revision becomes -1, which matches nothing.
        let exactly = |revision: u64| i64::try_from(revision).ok().filter(|&n| n > 0).unwrap_or(-1);
        match guard {
            Guard::Unchanged { key, revision } => {
                Compare::mod_revision(self.path(key), CompareOp::Equal, exactly(*revision))
            }
            Guard::Absent { key } => Compare::create_revision(self.path(key), CompareOp::Equal, 0),
            Guard::Leader(fence) => {
                let key = self.election.key(fence.seat);
                Compare::create_revision(key, CompareOp::Equal, exactly(fence.term))
            }
        }
    }

    fn request(&self, txn: &Txn) -> etcd_client::Txn {
        let guards: Vec<Compare> = txn.guards.iter().map(|guard| self.compare(guard)).collect();
        let operation = |write: &Write| match write {
            Write::Put { key, value } => TxnOp::put(self.path(key), value.to_vec(), None),
            Write::Delete { key } => TxnOp::delete(self.path(key), None),
        };
        let mut writes: Vec<TxnOp> = txn.writes.iter().map(operation).collect();
        if writes.is_empty() {
            // Without any operation, etcd would judge the guards on a member that may be behind.
            writes.push(TxnOp::get(self.path(""), None));
        }
        // If a guard fails, the same transaction reads the leader's key, which tells a deposed leader from a conflict.
        let seats: Vec<TxnOp> = txn.fences().map(|fence| TxnOp::get(self.election.key(fence.seat), None)).collect();
        etcd_client::Txn::new().when(guards).and_then(writes).or_else(seats)
    }
}

/// Checks the stored format, or stores it if there is none. It reads first, so that an etcd past its quota still opens.
async fn check_format(connection: &Connection, key: &str) -> Result<()> {
    loop {
        if let Some(stored) = connection.range(key, None).await?.kvs().first() {
            return match stored.value_str().ok().and_then(|text| text.parse().ok()) {
                Some(FORMAT) => Ok(()),
                Some(newer) if newer > FORMAT => {
                    Err(StoreError::newer_format(format_args!("etcd's {key}"), newer, FORMAT))
                }
                _ => Err(StoreError::Corrupt(format!("etcd's {key} was not written by Berth; choose another prefix"))),
            };
        }
        let create =
            || {
                etcd_client::Txn::new()
                    .when([Compare::create_revision(key, CompareOp::Equal, 0)])
                    .and_then([TxnOp::put(key, FORMAT.to_string(), None)])
            };
        connection.write(|mut member| async move { member.kv.txn(create()).await }).await?;
    }
}

fn revision_of(header: Option<&ResponseHeader>) -> Revision {
    header.map_or(0, |header| header.revision().unsigned_abs())
}

#[async_trait]
impl Store for Etcd {
    async fn get(&self, key: &str) -> Result<Option<Entry>> {
        let found = self.connection.range(&self.path(key), None).await?.take_kvs().pop();
        found.map(|stored| reading::entry(&self.root, stored)).transpose()
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, Result<Page>> {
        reading::list(self.connection.clone(), &self.root, prefix)
    }

    fn list_in_parts(&self, prefix: &str, cuts: &[String]) -> BoxStream<'static, Result<Page>> {
        reading::list_in_parts(self.connection.clone(), &self.root, prefix, cuts)
    }

    async fn commit(&self, txn: Txn) -> Result<Outcome> {
        txn.validate(self)?;
        let reply = self
            .connection
            .write(|mut member| {
                let request = self.request(&txn);
                async move { member.kv.txn(request).await }
            })
            .await?;
        if reply.succeeded() {
            return Ok(Outcome::Committed(revision_of(reply.header())));
        }
        let leads = txn.fences().zip(reply.op_responses()).all(|(fence, seat)| {
            matches!(seat, TxnOpResponse::Get(seat)
                if seat.kvs().iter().any(|key| key.create_revision().unsigned_abs() == fence.term))
        });
        Ok(if leads { Outcome::Conflict } else { Outcome::Deposed })
    }

    fn watch(&self, prefix: &str, after: Revision) -> BoxStream<'static, Result<Batch>> {
        reading::watch(self.connection.clone(), &self.root, prefix, after)
    }

    /// The default of etcd's `--max-txn-ops`.
    fn max_operations(&self) -> usize {
        128
    }

    /// The default of etcd's `--max-request-bytes`, less room for each key's prefix and framing.
    fn max_bytes(&self) -> usize {
        (1536 - 128) << 10
    }

    fn shared(&self) -> bool {
        true
    }

    async fn campaign(&self, address: &str) -> Result<Leadership> {
        self.election.campaign(address).await
    }

    fn candidates(&self) -> watch::Receiver<Vec<String>> {
        self.election.addresses.clone()
    }

    async fn controllers(&self) -> Result<Vec<Controller>> {
        self.election.controllers().await
    }

    fn warning(&self) -> Option<&'static str> {
        self.election.is_compaction_refused().then_some(compaction::REFUSED)
    }
}

/// How long to wait between tries at anything that etcd could not do.
const RETRY: Duration = Duration::from_millis(200);
