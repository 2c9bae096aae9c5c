//! The memory store as one controller sees it: slow, behind, out of reach, and unsure of what it has written.

use async_trait::async_trait;
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::faults::Fault;
use super::process::Process;
use super::world::{Check, Milestone, Shared, World};
use crate::api::{Backup, Controller, Features, Fencer, Kind, Node, Reclaim, Revision, Snapshot, Volume};
use crate::cache::{RECORDS, prefix_of};
use crate::store::{Batch, Entry, Leadership, Memory, Outcome, Page, Result, Store, StoreError, Txn, Write};

tokio::task_local! {
    /// Set around a user's request. Every other write is a leader's.
    pub static BY_USER: ();
}

pub struct Records {
    pub memory: Memory,
    /// The term whose lease has not run out.
    pub term: Option<u64>,
    pub last_write: (Instant, String),
}

impl Records {
    pub fn new() -> Self {
        Self { memory: Memory::new(), term: None, last_write: (Instant::now(), String::new()) }
    }
}

pub struct FaultyStore {
    process: Process,
    memory: Memory,
}

impl FaultyStore {
    pub fn new(process: &Process) -> Self {
        Self { memory: process.world.lock().records.memory.clone(), process: process.clone() }
    }

    async fn reach(&self) -> Result<()> {
        self.process.wait().await;
        if self.process.world.lock().controllers[&self.process.name].cut_off_until > Instant::now() {
            return Err(StoreError::Unavailable("the store is out of reach".into()));
        }
        Ok(())
    }

    fn strikes(&self, fault: Fault) -> bool {
        self.process.world.lock().strikes(fault, &self.process.name)
    }
}

#[async_trait]
impl Store for FaultyStore {
    async fn get(&self, key: &str) -> Result<Option<Entry>> {
        self.reach().await?;
        self.memory.get(key).await
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, Result<Page>> {
        let process = self.process.clone();
        let delay = move |page| {
            let process = process.clone();
            async move {
                process.wait().await;
                page
            }
        };
        self.memory.list(prefix).then(delay).boxed()
    }

    async fn commit(&self, txn: Txn) -> Result<Outcome> {
        let Process { world, name, .. } = &self.process;
        let term = BY_USER.try_get().is_err().then(|| world.lock().controllers[name].term);
        self.reach().await?;
        let unknown = Err(StoreError::Unknown("the reply was lost".into()));
        if self.strikes(Fault::WriteLost) {
            return unknown;
        }
        let landing = land(world.clone(), self.memory.clone(), name.to_string(), term, txn);
        if self.strikes(Fault::WriteLandsLate) {
            let delay = world.lock().millis(0..=2000);
            tokio::spawn(async move {
                sleep(delay).await;
                landing.await
            });
            return unknown;
        }
        let outcome = landing.await;
        if self.strikes(Fault::WriteAnsweredLate) {
            let delay = world.lock().millis(10..=7000);
            sleep(delay).await;
        }
        self.process.wait().await;
        if self.strikes(Fault::WriteReplyLost) { unknown } else { outcome }
    }

    fn watch(&self, prefix: &str, after: Revision) -> BoxStream<'static, Result<Batch>> {
        let next = |(mut batches, process): (BoxStream<'static, Result<Batch>>, Process)| async move {
            let batch = batches.next().await?;
            let held_until = {
                let mut world = process.world.lock();
                if batch == Err(StoreError::Compacted) {
                    world.count(&process.name, Milestone::Relisted);
                }
                let controller = &world.controllers[&process.name];
                controller.lags_until.max(controller.cut_off_until)
            };
            if held_until > Instant::now() {
                sleep_until(held_until).await;
            }
            Some((batch, (batches, process)))
        };
        stream::unfold((self.memory.watch(prefix, after), self.process.clone()), next).boxed()
    }

    fn max_operations(&self) -> usize {
        self.memory.max_operations()
    }

    fn max_bytes(&self) -> usize {
        self.memory.max_bytes()
    }

    fn shared(&self) -> bool {
        true
    }

    async fn campaign(&self, address: &str) -> Result<Leadership> {
        let Process { world, name, .. } = &self.process;
        let reachable_at = world.lock().controllers[name].cut_off_until;
        sleep_until(reachable_at).await;
        let leadership = self.memory.campaign(address).await?;
        self.process.step().await;
        let mut world = world.lock();
        world.note(name, format_args!("leads in term {}", leadership.term()));
        world.records.term = Some(leadership.term());
        world.controllers.get_mut(name).unwrap().term = leadership.term();
        Ok(leadership)
    }

    async fn controllers(&self) -> Result<Vec<Controller>> {
        let addresses = self.memory.candidates().borrow().clone();
        Ok(addresses.into_iter().map(|address| Controller { address, features: Features::ours() }).collect())
    }

    fn candidates(&self) -> watch::Receiver<Vec<String>> {
        self.memory.candidates()
    }
}

/// Commits the transaction, and checks and traces it. `term` is the term in which a leader sent it, or `None` for a
/// user.
async fn land(world: Shared, memory: Memory, who: String, term: Option<u64>, txn: Txn) -> Result<Outcome> {
    let writes = txn.writes.clone();
    let fenced = newly_fenced(&memory, &writes).await;
    let outcome = memory.commit(txn).await;
    let mut world = world.lock();
    match &outcome {
        Ok(Outcome::Committed(_)) if writes.is_empty() => return outcome,
        Ok(Outcome::Committed(_)) => fenced.into_iter().for_each(|milestone| world.count(&who, milestone)),
        Ok(Outcome::Conflict) => return outcome,
        Ok(Outcome::Deposed) => {
            world.count(&who, Milestone::DeposedCommitRefused);
            return outcome;
        }
        Err(error) => {
            world.violate(Check::RolesKeepRunning, format_args!("the store refuses a write of {who}: {error}"));
            return outcome;
        }
    }
    world.records.last_write = (Instant::now(), writes[0].key().into());
    for write in &writes {
        if world.trace.is_some()
            && let Some(line) = describe(write)
        {
            world.note(if term.is_some() { &who } else { "user" }, &line);
        }
        if let (Write::Put { key, value }, None) = (write, term) {
            heed_user(&mut world, key, value);
        }
    }
    if term.is_some() && term != world.records.term {
        world.violate(Check::DeposedLeaderIsMute, format_args!("{who} wrote {}", writes[0].key()));
    }
    outcome
}

async fn newly_fenced(memory: &Memory, writes: &[Write]) -> Option<Milestone> {
    let (key, value) = writes.iter().find_map(|write| match write {
        Write::Put { key, value } if key.starts_with(&prefix_of(Kind::Node)) => Some((key, value)),
        _ => None,
    })?;
    let parse = |record: &[u8]| serde_json::from_slice::<Node>(record).unwrap();
    let milestone = match parse(value).status.fence?.by {
        Fencer::Person => return None,
        Fencer::Power => Milestone::FencedBySwitch,
        Fencer::Watchdog => Milestone::FencedByWatchdog,
    };
    (!parse(&memory.get(key).await.unwrap()?.value).spec.fenced).then_some(milestone)
}

/// Notes which disks and snapshots a user has given up, and which are to be kept.
fn heed_user(world: &mut World, key: &str, value: &[u8]) {
    let (metadata, adopted, reclaim, name) = if key.starts_with(&prefix_of(Kind::Volume)) {
        let volume: Volume = serde_json::from_slice(value).unwrap();
        let name = format!("pvc-{}", volume.disk_uid());
        let Volume { metadata, spec, status, .. } = volume;
        let adopted = if status.transferred { status.external_id } else { spec.external_id.clone() };
        (metadata, adopted.map(|id| id.as_name().clone()), spec.reclaim, name)
    } else if key.starts_with(&prefix_of(Kind::Snapshot)) {
        let Snapshot { metadata, spec, .. } = serde_json::from_slice(value).unwrap();
        let name = format!("berth-{}", metadata.uid);
        (metadata, spec.external_id.map(|id| id.as_name().clone()), spec.reclaim, name)
    } else {
        if key.starts_with(&prefix_of(Kind::Backup)) {
            let backup: Backup = serde_json::from_slice(value).unwrap();
            world.data.given_up.extend(backup.is_deleting().then(|| backup.name().clone()));
        }
        return;
    };
    if metadata.is_deleting() {
        let storage = &mut world.storage;
        let disks = if reclaim == Reclaim::Delete { &mut storage.given_up } else { &mut storage.kept };
        disks.insert(adopted.unwrap_or(name.into()));
    }
}

/// One line of the trace.
fn describe(write: &Write) -> Option<String> {
    let (plural, rest) = write.key().strip_prefix(RECORDS)?.split_once('/')?;
    let kind = Kind::from_plural(plural).filter(|kind| ![Kind::Event, Kind::JobVersion].contains(kind))?;
    let mut line = format!("{}/{}", kind.singular(), rest.split_once('/')?.1);
    let Write::Put { value, .. } = write else { return Some(line + " is gone") };
    let record: Value = serde_json::from_slice(value).ok()?;
    let shown = [
        "/metadata/deletionTimestamp",
        "/spec/node",
        "/spec/fenced",
        "/spec/drain",
        "/spec/unschedulable",
        "/status/phase",
        "/status/externalId",
        "/status/unmounted",
        "/status/dismissed",
        "/status/plugin/healthy",
        "/status/mayLandUntil",
        "/status/armed/lease",
        "/status/watchdog/wanted",
        "/status/fence/by",
    ];
    for path in shown {
        match (path.rsplit('/').next()?, record.pointer(path)) {
            ("deletionTimestamp", Some(_)) => line += " deleting",
            ("mayLandUntil", Some(_)) => line += " calling",
            (field, Some(Value::Bool(true))) => line += &format!(" {field}"),
            (_, Some(Value::String(text))) => line += &format!(" {text}"),
            _ => {}
        }
    }
    for claim in record["status"]["claims"].as_array().into_iter().flatten() {
        line += &format!(" +{}", claim["allocation"].as_str()?);
    }
    if let Some(ready) = record.pointer("/status/conditions/0") {
        line += &format!(" [{}] {}", ready["reason"].as_str()?, ready["message"].as_str()?);
    }
    Some(line)
}
