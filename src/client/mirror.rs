//! A live local copy of some records, for commands that wait or show progress.

use std::collections::BTreeMap;

use futures::stream::{BoxStream, SelectAll};
use futures::{FutureExt, StreamExt};

use super::{Client, Error, Query, Result, Update, decode, items};
use crate::api::{Key, Kind, Object, Record, Ref, Spec};

/// Each query has a watch of its own, so one kind may be a moment ahead of another.
pub struct Mirror {
    parts: Vec<(Kind, BTreeMap<Key, Object>)>,
    updates: SelectAll<BoxStream<'static, (usize, Result<Update>)>>,
}

/// A record as it is now, or as it last was.
pub struct Change {
    pub object: Object,
    pub is_gone: bool,
}

impl Mirror {
    /// Returns once every query has been listed. No record may match more than one of the queries.
    pub async fn open(client: &Client, queries: &[Query]) -> Result<Self> {
        let parts = queries.iter().map(|query| (query.kind, BTreeMap::new())).collect();
        let mut mirror = Self { parts, updates: SelectAll::new() };
        let watches = queries.iter().map(|query| client.watch(query.call()).into_future());
        for (part, (list, rest)) in futures::future::join_all(watches).await.into_iter().enumerate() {
            mirror.take(list.map(|list| (part, list)), &mut Vec::new())?;
            mirror.updates.push(rest.map(move |update| (part, update)).boxed());
        }
        Ok(mirror)
    }

    /// Waits for a change, and returns it with any others that have already arrived, oldest first. Safe to cancel.
    pub async fn changed(&mut self) -> Result<Vec<Change>> {
        const MAX_BATCH: usize = 1000;
        let first = self.updates.next().await;
        let mut changes = Vec::new();
        self.take(first, &mut changes)?;
        for _ in 0..MAX_BATCH {
            let Some(update) = self.updates.next().now_or_never() else { break };
            self.take(update, &mut changes)?;
        }
        changes.sort_by_key(|change| change.object.metadata().resource_version);
        Ok(changes)
    }

    fn take(&mut self, update: Option<(usize, Result<Update>)>, changes: &mut Vec<Change>) -> Result<()> {
        let (part, update) = update.ok_or_else(|| Error::Interrupted("every watch has ended".into()))?;
        let (kind, records) = &mut self.parts[part];
        let (present, mut gone) = match update? {
            Update::Listed(list) => (items(list), std::mem::take(records)),
            Update::Changed(record) => (vec![record], BTreeMap::new()),
            Update::Deleted(record) => {
                let object = decode(*kind, record)?;
                records.remove(&object.metadata().key());
                (Vec::new(), [(object.metadata().key(), object)].into())
            }
        };
        for record in present {
            let object = decode(*kind, record)?;
            gone.remove(&object.metadata().key());
            records.insert(object.metadata().key(), object.clone());
            changes.push(Change { object, is_gone: false });
        }
        changes.extend(gone.into_values().map(|object| Change { object, is_gone: true }));
        Ok(())
    }

    fn parts_of(&self, kind: Kind) -> impl Iterator<Item = &BTreeMap<Key, Object>> {
        self.parts.iter().filter(move |part| part.0 == kind).map(|part| &part.1)
    }

    pub fn object(&self, record: &Ref) -> Option<&Object> {
        let key = record.key();
        self.parts_of(record.kind).find_map(|records| records.get(&key))
    }

    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.parts.iter().flat_map(|part| part.1.values())
    }

    pub fn get<S: Spec>(&self, key: &Key) -> Option<&Record<S>> {
        Some(S::find_in(self.object(&Ref::new(S::KIND, key))?)?)
    }

    pub fn all<S: Spec>(&self) -> impl Iterator<Item = &Record<S>> {
        self.parts_of(S::KIND).flat_map(BTreeMap::values).filter_map(S::find_in).map(|record| &**record)
    }
}
