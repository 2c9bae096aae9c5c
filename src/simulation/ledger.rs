//! Checks what happens to disks and snapshots in the storage against the records that stand for them.
//!
//! A record is judged by its metadata and its spec, because they say what users asked for. A status says only what Berth
//! believes.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use serde::Deserialize;

use super::world::{Check, Shared, World};
use crate::api::{Kind, Metadata, Name, Reclaim};
use crate::cache::prefix_of;
use crate::store::{Event, Memory, Store};

/// The stored Volumes and Snapshots, by key. They are parsed only when something is deleted.
pub type Ledger = BTreeMap<String, Bytes>;

/// What a Volume and a Snapshot have in common.
#[derive(Deserialize)]
struct Owner {
    metadata: Metadata,
    spec: OwnerSpec,
    #[serde(default)]
    status: OwnerStatus,
}

/// Only what says which disk it has.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct OwnerStatus {
    corrections: u32,
    transferred: bool,
    external_id: Option<Name>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct OwnerSpec {
    external_id: Option<Name>,
    reclaim: Reclaim,
}

impl Owner {
    fn parse(record: &[u8]) -> Self {
        serde_json::from_slice(record).unwrap()
    }

    /// Whether the disk or snapshot called `name` was made for this record. Berth ends such a name with the record's
    /// uid.
    fn made(&self, name: &str) -> bool {
        let uid = |corrections| crate::api::uid_after_corrections(self.metadata.uid, corrections);
        !self.status.transferred
            && (0..=self.status.corrections).any(|corrections| name.ends_with(&uid(corrections).to_string()))
    }

    fn adopts(&self, id: &Name) -> bool {
        let named = if self.status.transferred { &self.status.external_id } else { &self.spec.external_id };
        named.as_ref() == Some(id)
    }
}

/// Keeps the world's ledger in step with `memory`, without any of a controller's lag.
pub async fn follow(world: Shared, memory: Memory) {
    let mut batches = memory.watch("", memory.revision());
    let pages: Vec<_> = memory.list("").try_collect().await.unwrap();
    let prefixes = [prefix_of(Kind::Volume), prefix_of(Kind::Snapshot)];
    let is_owner = |key: &str| prefixes.iter().any(|prefix| key.starts_with(prefix));
    let entries: Vec<_> = pages.into_iter().flat_map(|page| page.entries).collect();
    world.lock().ledger.clear();
    entries.iter().for_each(|entry| world.lock().judge_data(&entry.key, &entry.value));
    let owners = entries.into_iter().filter(|entry| is_owner(&entry.key));
    world.lock().ledger = owners.map(|entry| (entry.key, entry.value)).collect();

    loop {
        let batch = batches.next().await.unwrap().expect("the ledger never falls behind the store");
        let mut world = world.lock();
        for event in &batch.events {
            if let Event::Put(entry) = event {
                world.note_warning_or_unready_snapshot(&entry.key, &entry.value);
                world.judge_data(&entry.key, &entry.value);
            }
        }
        // A switch removes one record of a disk as it writes another.
        let mut events = batch.events;
        events.sort_by_key(|event| matches!(event, Event::Delete { .. }));
        for event in events.into_iter().filter(|event| is_owner(event.key())) {
            match event {
                Event::Put(entry) => drop(world.ledger.insert(entry.key, entry.value)),
                Event::Delete { key } => world.judge_removed_record(&key),
            }
        }
    }
}

impl World {
    fn note_warning_or_unready_snapshot(&mut self, key: &str, record: &[u8]) {
        if key.starts_with(&prefix_of(Kind::Event)) {
            let event: crate::api::Event = serde_json::from_slice(record).unwrap();
            self.storage.warnings.extend((event.spec.reason == "MayRemain").then_some(event.spec.message));
        } else if key.starts_with(&prefix_of(Kind::Snapshot)) {
            let snapshot: crate::api::Snapshot = serde_json::from_slice(record).unwrap();
            if snapshot.is_deleting() && !snapshot.status.ready_to_use {
                self.storage.never_ready.insert(snapshot.name_in_storage().into());
            }
        }
    }

    fn owners(&self) -> Vec<Owner> {
        self.ledger.values().map(|record| Owner::parse(record)).collect()
    }

    /// The storage has just destroyed the disk or snapshot `id`, which it knew as `name`.
    pub fn judge_destruction(&mut self, id: &Name, name: &str) {
        let mut owners = self.owners();
        owners.retain(|owner| owner.made(name) || owner.adopts(id));
        if owners.iter().any(|owner| owner.metadata.is_deleting()) {
            return;
        }
        match owners.iter().find(|owner| owner.adopts(id)) {
            Some(adopter) => {
                let adopter = &adopter.metadata.name;
                self.violate(Check::AdopterKeepsItsDisk, format_args!("{id} is destroyed under its adopter {adopter}"));
            }
            None => self.violate(Check::NoUnaskedDeletion, format_args!("{id} is destroyed, and no record asks that")),
        }
    }

    fn judge_removed_record(&mut self, key: &str) {
        let Some(record) = self.ledger.remove(key) else { return };
        let gone = Owner::parse(&record);
        // Berth makes its own Snapshots with `Delete`, so a user has asked to keep this one, whoever deletes the record.
        if gone.spec.reclaim == Reclaim::Retain && key.starts_with(&prefix_of(Kind::Snapshot)) {
            self.storage.kept.insert(format!("berth-{}", gone.metadata.uid).into());
        }
        if gone.spec.reclaim == Reclaim::Retain || gone.metadata.is_abandoned() {
            return;
        }
        let disks = self.storage.disks.iter().map(|(id, disk)| (id, &disk.name));
        let snapshots = self.storage.snapshots.iter().map(|(id, snapshot)| (id, &snapshot.name));
        let Some((id, _)) =
            disks.chain(snapshots).find(|(id, name)| gone.made(name) && !self.storage.is_warned_of(id, name))
        else {
            return;
        };
        // The disk or snapshot may rightly remain if a restore made Berth forget it, or left it with two records.
        if self.storage.kept.contains(id) || self.owners().iter().any(|other| other.adopts(id)) {
            return;
        }
        let what = format!("{key} is gone with reclaim: Delete, and {id} remains");
        self.violate(Check::RecordOutlastsItsDisk, what);
    }
}
