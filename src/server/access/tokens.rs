//! Creates Token records, and identifies a caller by its token.

use crate::api::{Name, Timestamp};
use crate::server::authorise::Caller;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, watch};

use super::Authority;
use crate::api::{Key, Kind, Object, Role, Token, TokenSpec, Txn, Uid};
use crate::cache::{Cluster, Observation};
use crate::credentials::{Bearer, Digest, JoinToken};
use crate::store::{Outcome, StoreError};

/// A token that always exists: when it is revoked, the controllers make another and write it to their data folders.
#[derive(Clone, Copy)]
struct Standing(&'static str, Role);

const ADMIN: Standing = Standing("admin", Role::Admin);
const JOIN: Standing = Standing("join", Role::Join);

/// Callers with unknown tokens may cause this many reads of the store at a time.
const MAX_RECHECKS: usize = 8;
const RECHECK_TIMEOUT: Duration = Duration::from_secs(2);
/// A token expires by the wall clock, which may be set forward.
const LOOK_AT_CLOCK: Duration = Duration::from_secs(60);

/// What a token is for.
pub(super) struct Grant {
    pub role: Role,
    pub namespace: Option<Name>,
    pub expires: Option<Timestamp>,
}

impl From<Role> for Grant {
    fn from(role: Role) -> Self {
        Self { role, namespace: None, expires: None }
    }
}

pub struct Tokens {
    cluster: Arc<Cluster>,
    authority: Arc<Authority>,
    changed: watch::Receiver<()>,
    rechecks: Semaphore,
    _observation: Observation,
}

impl Tokens {
    pub fn new(cluster: Arc<Cluster>, authority: Arc<Authority>) -> Self {
        let (notice, changed) = watch::channel(());
        let _observation = cluster.observe(move |update| {
            if update.changes.iter().flat_map(|change| change.sides()).any(|side| side.kind() == Kind::Token) {
                notice.send_replace(());
            }
        });
        Self { cluster, authority, changed, rechecks: Semaphore::new(MAX_RECHECKS), _observation }
    }

    pub(super) fn authority(&self) -> &Authority {
        &self.authority
    }

    pub(super) fn changes(&self) -> watch::Receiver<()> {
        let mut changed = self.changed.clone();
        changed.mark_unchanged();
        changed
    }

    fn record(&self, name: &str) -> Option<Arc<Token>> {
        self.cluster.view().tokens.get(&Key::global(name)).cloned()
    }

    fn caller_in_view(&self, bearer: &Bearer) -> Option<Caller> {
        let record = self.record(bearer.name()).filter(|record| !record.is_deleting())?;
        let TokenSpec { role, hash, namespace, expires } = &record.spec;
        let is_valid =
            Digest::parse(hash)? == bearer.hash() && expires.is_none_or(|at| self.cluster.clock().now() < at);
        is_valid.then(|| Caller { token: bearer.name().clone(), role: *role, namespace: namespace.clone() })
    }

    pub(super) async fn caller(&self, bearer: &Bearer) -> Option<Caller> {
        if let Some(caller) = self.caller_in_view(bearer) {
            return Some(caller);
        }
        // Another controller may have made the token a moment ago, so catch up with the store and look again.
        let _recheck = self.rechecks.try_acquire().ok()?;
        tokio::time::timeout(RECHECK_TIMEOUT, self.cluster.catch_up()).await.ok()?.ok()?;
        self.caller_in_view(bearer)
    }

    /// Resolves when the token has been revoked or has expired.
    pub(super) async fn revoked(self: Arc<Self>, bearer: Bearer) {
        let mut changes = self.changes();
        while self.caller_in_view(&bearer).is_some() {
            let expires = self.record(bearer.name()).and_then(|record| record.spec.expires);
            let left = expires.map_or(Duration::MAX, |at| at.since(self.now()).min(LOOK_AT_CLOCK));
            if let Ok(Err(_)) = tokio::time::timeout(left, changes.changed()).await {
                return;
            }
        }
    }

    pub(super) fn now(&self) -> Timestamp {
        self.cluster.clock().now()
    }

    /// Stores a new token. Returns false if the name is taken.
    pub(super) async fn create(&self, bearer: &Bearer, grant: Grant) -> Result<bool, StoreError> {
        if [ADMIN.0, JOIN.0].contains(&bearer.name().as_str()) {
            return Ok(false);
        }
        self.commit(vec![self.new_record(bearer, grant, self.cluster.new_uid())]).await
    }

    /// The admin token and the join token. It first makes whichever is missing.
    pub(super) async fn standing(&self) -> Result<(Bearer, JoinToken), StoreError> {
        super::persist("store the admin and join tokens", || async {
            // The successor is built before the check that the token is missing. If another controller makes the token
            // meanwhile, the commit then conflicts instead of replacing it.
            let if_missing = |standing| self.successor(standing).filter(|_| self.current(standing).is_none());
            let fresh: Vec<_> = [ADMIN, JOIN].into_iter().filter_map(if_missing).collect();
            if !fresh.is_empty() {
                self.commit(fresh).await?;
            }
            let pin = self.authority.pin();
            Ok(self.current(ADMIN).zip(self.current(JOIN).map(|bearer| JoinToken { bearer, pin })))
        })
        .await
    }

    /// Replaces the join token. A conflict counts as success, because someone else has just revoked the same token.
    pub(super) async fn rotate_join(&self) -> Result<(), StoreError> {
        self.cluster.catch_up().await?;
        self.commit(self.successor(JOIN).into_iter().collect()).await.map(drop)
    }

    fn current(&self, Standing(name, role): Standing) -> Option<Bearer> {
        let secrets = self.authority.possible_secrets_of(self.record(name)?.uid());
        let mut bearers = secrets.filter_map(|secret| Bearer::new(name, secret));
        bearers.find(|bearer| self.caller_in_view(bearer).is_some_and(|caller| caller.role == role))
    }

    fn successor(&self, Standing(name, role): Standing) -> Option<Object> {
        let uid = self.cluster.new_uid();
        let mut record = self.new_record(&Bearer::new(name, self.authority.secret_of(uid))?, role.into(), uid);
        record.metadata_mut().resource_version = self.record(name).map_or(0, |old| old.metadata.resource_version);
        Some(record)
    }

    fn new_record(&self, bearer: &Bearer, Grant { role, namespace, expires }: Grant, uid: Uid) -> Object {
        let spec = TokenSpec { role, hash: bearer.hash().to_string(), namespace, expires };
        let mut record = Object::from(Token::new(&Key::global(bearer.name().clone()), spec));
        record.stamp(uid, self.cluster.clock().now());
        record
    }

    async fn commit(&self, records: Vec<Object>) -> Result<bool, StoreError> {
        let mut txn = Txn::default();
        records.into_iter().for_each(|record| txn.put(record));
        Ok(matches!(self.cluster.commit(txn, None).await?, Outcome::Committed(_)))
    }
}
