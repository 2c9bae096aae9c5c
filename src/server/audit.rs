//! The audit trail: who changed or ran what, and who was refused.
//!
//! It is kept in the store beside the records, so every controller adds to the same one, and it is in each backup. An
//! entry names a record and never holds its content.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::extract::{Query, State};
use axum::routing::get;
use axum::{Extension, Json, Router};
use futures::TryStreamExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::authorise::{Caller, Target, Verb, authorise};
use super::error::ApiError;
use crate::api::{Name, Object, Ref, Span, Timestamp, limits};
use crate::cache::{Cluster, Note};
use crate::store::{self, StoreError, Txn, Write};

pub const AUDIT_PATH: &str = "/berth/v1/audit";
const ACTIONS: &str = "audit/actions/";
const REFUSALS: &str = "audit/refusals/";
/// Anyone who reaches the port can cause these, so they push out no refusal of a token.
const STRANGERS: &str = "audit/strangers/";
/// A command must still be possible while the store is failing. Its entry is then only in the controller's log.
const STORE_TIMEOUT: Duration = Duration::from_secs(2);
/// Old entries are removed whenever a controller has added this many. Finding them means reading the whole trail.
const PRUNE_AFTER: usize = 25_000;
const TEXT_BYTES: usize = 300;

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Create,
    Update,
    Delete,
    Exec,
    Copy,
    PortForward,
    BackUp,
}

impl Action {
    pub fn of_write(old: Option<&Object>, new: &Object) -> Self {
        match old {
            None => Self::Create,
            Some(old) if new.metadata().is_deleting() && !old.metadata().is_deleting() => Self::Delete,
            Some(_) => Self::Update,
        }
    }

    fn verb(self) -> &'static str {
        match self {
            Self::Create => "create",
            Self::Update => "update",
            Self::Delete => "delete",
            Self::Exec => "exec",
            Self::Copy => "copy",
            Self::PortForward => "port-forward",
            Self::BackUp => "backup",
        }
    }
}

/// What an entry is about.
#[derive(Default)]
pub struct Subject {
    pub namespace: Name,
    /// Such as `job/db`.
    pub record: String,
}

impl Subject {
    pub fn named(record: impl fmt::Display) -> Self {
        Self { record: record.to_string(), ..Self::default() }
    }
}

impl From<&Ref> for Subject {
    fn from(record: &Ref) -> Self {
        Self { namespace: record.namespace.clone(), record: record.to_string() }
    }
}

/// The order of the fields is part of the stored format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Entry {
    pub time: Timestamp,
    /// Empty if the caller showed no valid token.
    pub token: Name,
    pub verb: Name,
    #[serde(skip_serializing_if = "Name::is_empty")]
    pub namespace: Name,
    pub record: String,
    /// The status of the refusal, if it was one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refused: Option<u16>,
    /// How many refusals before this one came too fast to be kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skipped: Option<u64>,
}

impl Entry {
    pub fn as_note(&self, cluster: &Cluster) -> Note {
        let prefix = match self.refused {
            None => ACTIONS,
            Some(_) if self.token.is_empty() => STRANGERS,
            Some(_) => REFUSALS,
        };
        // Keys that rise keep the store's writes to few pages.
        let key = format!("{prefix}{:x}-{:x}", self.time.millis(), cluster.new_uid().bits() as u64);
        // A list reads back as an `Entry` too. It is half as long, and the longer the trail is, the more each write costs.
        let Self { time, token, verb, namespace, record, refused, skipped } = self;
        let line = match refused {
            None => serde_json::to_vec(&(time, token, verb, namespace, record)),
            Some(_) => serde_json::to_vec(&(time, token, verb, namespace, record, refused, skipped)),
        };
        Note { key, line: line.unwrap_or_default().into() }
    }
}

pub struct Trail {
    cluster: Arc<Cluster>,
    added: AtomicUsize,
    has_grown: Notify,
    refusals: Mutex<RefusalRate>,
    strangers: Mutex<RefusalRate>,
}

struct RefusalRate {
    second_began: Instant,
    kept: u32,
    skipped: u64,
}

impl Trail {
    pub fn new(cluster: Arc<Cluster>) -> Arc<Self> {
        let rate = || RefusalRate { second_began: Instant::now(), kept: 0, skipped: 0 }.into();
        Arc::new(Self {
            cluster,
            added: AtomicUsize::new(0),
            has_grown: Notify::new(),
            refusals: rate(),
            strangers: rate(),
        })
    }

    pub async fn note_refusal(&self, token: Name, verb: &str, subject: &Subject, status: u16) {
        let skipped = {
            let mut rate = if token.is_empty() { &self.strangers } else { &self.refusals }.lock();
            if rate.second_began.elapsed() >= Duration::from_secs(1) {
                (rate.second_began, rate.kept) = (Instant::now(), 0);
            }
            if rate.kept >= limits::AUDITED_REFUSALS_PER_SECOND {
                return rate.skipped += 1;
            }
            rate.kept += 1;
            Some(std::mem::take(&mut rate.skipped)).filter(|skipped| *skipped > 0)
        };
        self.store(&Entry { refused: Some(status), skipped, ..self.entry(token, verb, subject) }).await;
    }

    fn entry(&self, token: Name, verb: &str, subject: &Subject) -> Entry {
        let short = |text: &str| text[..text.floor_char_boundary(TEXT_BYTES)].to_owned();
        let (verb, namespace, record) = (short(verb).into(), short(&subject.namespace).into(), short(&subject.record));
        Entry { time: self.cluster.clock().now(), token, verb, namespace, record, refused: None, skipped: None }
    }

    async fn store(&self, entry: &Entry) {
        self.note_stored(entry);
        let Note { key, line } = entry.as_note(&self.cluster);
        let txn = Txn { guards: Vec::new(), writes: vec![Write::Put { key, value: line }] };
        if !matches!(timeout(STORE_TIMEOUT, self.cluster.store().commit(txn)).await, Ok(Ok(_))) {
            tracing::warn!("the store has not confirmed an entry of the audit trail, so it may be only in this log");
        }
    }

    fn note_stored(&self, entry: &Entry) {
        let Entry { token, verb, namespace, record, refused, skipped, .. } = entry;
        // Fields that are strings are written in quotes, so a name cannot forge a line.
        tracing::info!(
            token = token.as_str(),
            verb = verb.as_str(),
            namespace = namespace.as_str(),
            record,
            refused,
            skipped,
            "audit"
        );
        if self.added.fetch_add(1, Ordering::Relaxed) % PRUNE_AFTER == PRUNE_AFTER - 1 {
            self.has_grown.notify_one();
        }
    }

    /// Keeps the trail within its limits. It never returns.
    pub async fn keep_bounded(&self) {
        loop {
            let refusals = limits::AUDITED_REFUSALS;
            for (prefix, most) in [(ACTIONS, limits::AUDITED_ACTIONS), (REFUSALS, refusals), (STRANGERS, refusals)] {
                if let Err(error) = self.prune(prefix, most).await {
                    tracing::warn!("cannot remove the oldest entries of the audit trail yet: {error}");
                }
            }
            self.has_grown.notified().await;
        }
    }

    async fn prune(&self, prefix: &str, most: usize) -> Result<(), StoreError> {
        let store = self.cluster.store();
        let stored = self.oldest_first(prefix).await?;
        let mut newer = 0;
        let is_surplus = |value: &store::Entry| {
            let is_surplus = newer >= most;
            newer += lines(value).count();
            is_surplus
        };
        let surplus = stored.iter().rposition(is_surplus).map_or(0, |newest| newest + 1);
        for old in stored[..surplus].chunks(store.max_operations()) {
            let writes = old.iter().map(|entry| Write::Delete { key: entry.key.clone() }).collect();
            // With no guard, it cannot conflict.
            let _ = store.commit(Txn { guards: Vec::new(), writes }).await?;
        }
        Ok(())
    }

    /// The order is the store's, since the controllers' clocks may differ. Entries that were restored together are left
    /// in the order of their keys.
    async fn oldest_first(&self, prefix: &str) -> Result<Vec<store::Entry>, StoreError> {
        let mut entries: Vec<_> = self.cluster.store().list(prefix).map_ok(|page| page.entries).try_concat().await?;
        entries.sort_by_key(|entry| entry.revision);
        Ok(entries)
    }

    /// The whole trail, oldest first. Each sort of entry keeps the store's order. The sorts are interleaved by time,
    /// because a restore stores one sort after the other.
    async fn entries(&self) -> Result<Vec<Entry>, StoreError> {
        let mut all = Vec::new();
        for prefix in [ACTIONS, REFUSALS, STRANGERS] {
            let mut reached = Timestamp::default();
            for stored in self.oldest_first(prefix).await? {
                for entry in lines(&stored).filter_map(|line| serde_json::from_slice::<Entry>(line).ok()) {
                    reached = reached.max(entry.time);
                    all.push(((reached, stored.revision), entry));
                }
            }
        }
        all.sort_by_key(|(place, _)| *place);
        Ok(all.into_iter().map(|(_, entry)| entry).collect())
    }

    pub fn routes(self: Arc<Self>) -> Router {
        Router::new().route(AUDIT_PATH, get(list)).with_state(self)
    }
}

/// The entries under one key. Writes that were stored together share one.
fn lines(stored: &store::Entry) -> impl DoubleEndedIterator<Item = &[u8]> {
    stored.value.split(|byte| *byte == b'\n')
}

/// Notes what one caller does. The gate puts it among the request's extensions.
#[derive(Clone)]
pub struct Witness {
    pub trail: Arc<Trail>,
    pub token: Name,
}

impl fmt::Debug for Witness {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.token.fmt(f)
    }
}

impl Witness {
    /// For an action that is not a write to a record.
    pub async fn note(&self, action: Action, subject: &Subject) {
        self.trail.store(&self.entry(action, subject)).await;
    }

    pub fn entry(&self, action: Action, subject: &Subject) -> Entry {
        self.trail.entry(self.token.clone(), action.verb(), subject)
    }

    pub fn note_stored(&self, entry: &Entry) {
        self.trail.note_stored(entry);
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Wanted {
    token: Option<Name>,
    namespace: Option<Name>,
    record: Option<String>,
    since: Option<Span>,
    tail: Option<usize>,
}

async fn list(
    State(trail): State<Arc<Trail>>,
    Extension(caller): Extension<Caller>,
    uri: http::Uri,
) -> Result<Json<Vec<Entry>>, ApiError> {
    authorise(&caller, Verb::ReadAudit, Target::Cluster)?;
    let Query(wanted) =
        Query::<Wanted>::try_from_uri(&uri).map_err(|error| ApiError::bad_request(error.body_text()))?;
    let now = trail.cluster.clock().now();
    let is_wanted = |entry: &Entry| {
        wanted.token.as_ref().is_none_or(|token| *token == entry.token)
            && wanted.namespace.as_ref().is_none_or(|namespace| *namespace == entry.namespace)
            && wanted.record.as_ref().is_none_or(|record| *record == entry.record)
            && wanted.since.is_none_or(|since| now.since(entry.time) <= since.0)
    };
    let newest_first = trail.entries().await?.into_iter().rev();
    let mut entries: Vec<_> = newest_first.filter(is_wanted).take(wanted.tail.unwrap_or(usize::MAX)).collect();
    entries.reverse();
    Ok(Json(entries))
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;

    use super::*;
    use crate::api;
    use crate::cache::Clock;
    use crate::store::Memory;

    #[tokio::test(start_paused = true)]
    async fn a_flood_of_refusals_is_counted_and_pushes_out_no_action() {
        let trail = Trail::new(Cluster::open(Arc::new(Memory::new()), Clock::system()).await.unwrap().0);
        Witness { trail: trail.clone(), token: "ci".into() }.note(Action::Delete, &Subject::named("job/db")).await;
        for _ in 0..limits::AUDITED_REFUSALS_PER_SECOND + 7 {
            trail.note_refusal(Name::default(), "get", &Subject::named("/flood"), 401).await;
        }
        trail.note_refusal("ci".into(), "get", &Subject::named("job/theirs"), 403).await;
        tokio::time::advance(Duration::from_secs(1)).await;
        trail.note_refusal(Name::default(), "get", &Subject::named("/last"), 401).await;
        trail.prune(STRANGERS, 1).await.unwrap();

        let kept = trail.oldest_first("audit/").await.unwrap();
        let kept = kept.iter().map(|entry| serde_json::from_slice::<Entry>(&entry.value).unwrap());
        assert_eq!(
            kept.map(|it| (it.record, it.skipped)).collect::<Vec<_>>(),
            [("job/db".into(), None), ("job/theirs".into(), None), ("/last".into(), Some(7))]
        );
    }

    #[tokio::test]
    async fn refusals_that_are_restored_after_the_actions_keep_their_place_among_them() {
        let trail = Trail::new(Cluster::open(Arc::new(Memory::new()), Clock::system()).await.unwrap().0);
        // The clock was set back before `d`.
        for (record, millis, refused) in [("a", 1, None), ("c", 9, None), ("d", 2, None), ("b", 5, Some(403))] {
            let time = Timestamp::from_millis(millis);
            trail.store(&Entry { time, refused, ..trail.entry("ci".into(), "update", &Subject::named(record)) }).await;
        }
        assert_eq!(trail.entries().await.unwrap().into_iter().map(|entry| entry.record).collect::<String>(), "abcd");
    }

    #[tokio::test(start_paused = true)]
    async fn writes_that_are_stored_together_each_keep_their_entry_unless_they_lose() {
        let (cluster, follow) = Cluster::open(Arc::new(Memory::new()), Clock::system()).await.unwrap();
        tokio::spawn(follow);
        let witness = Witness { trail: Trail::new(cluster.clone()), token: "ci".into() };
        let create = async |name: &str| {
            let mut txn = api::Txn::default();
            txn.put(api::Job::new(&api::Key::new("default", name), Default::default()).into());
            let note = witness.entry(Action::Create, &Subject::named(name)).as_note(&cluster);
            matches!(cluster.commit_for_user(txn, Some(note)).await, Ok(store::Outcome::Committed(_)))
        };
        let kept = async || {
            let stored = witness.trail.oldest_first(ACTIONS).await.unwrap();
            let names =
                |value| lines(value).map(|line| serde_json::from_slice::<Entry>(line).unwrap().record).collect();
            stored.iter().map(names).collect::<Vec<String>>()
        };

        assert_eq!(join_all(["a", "b", "c", "d", "e", "f"].map(create)).await, [true; 6]);
        assert_eq!(kept().await, ["a", "b", "c", "def"]);

        // The second `a` conflicts, and takes neither of its neighbours with it.
        assert_eq!(join_all(["g", "h", "i", "j", "a", "k"].map(create)).await, [true, true, true, true, false, true]);
        assert_eq!(kept().await.concat(), "abcdefghijk");

        witness.trail.prune(ACTIONS, 7).await.unwrap();
        assert_eq!(kept().await.concat(), "defghijk");
    }
}
