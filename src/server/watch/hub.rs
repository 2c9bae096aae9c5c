//! Wakes the watchers that a change concerns.
//!
//! A watcher has no queue, only the number of the first change that it has yet to send. So one that stops reading holds
//! no changes, and it is dropped when that number falls out of the history.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Position;
use super::history::{Entry, History};
use crate::api::{Kind, Name, Object, Revision};
use crate::cache::{Cluster, Observation, Update};
use crate::server::filter::Filter;
use crate::view::View;

/// How many records or changes a watcher takes at a time.
const BATCH: usize = 64;

pub struct Hub {
    state: Arc<Mutex<State>>,
    _observation: Observation,
}

struct State {
    history: History,
    watchers: HashMap<u64, Watcher>,
    routes: HashMap<Route, BTreeSet<u64>>,
    next_id: u64,
}

/// A kind, and the one name that is watched, if there is one.
type Route = (Kind, Option<Name>);

struct Watcher {
    filter: Arc<Filter>,
    /// The records from before the watch began, until they are sent. They are kept here so that they are freed when the
    /// hub drops the watcher.
    initial: Option<(Revision, std::vec::IntoIter<Object>)>,
    unsent: Option<u64>,
    wake: Arc<Notify>,
}

/// Where a watch begins.
pub enum Start {
    /// With the records as they are.
    Records,
    Now,
    At(Position),
}

pub enum Next {
    Records(Vec<Object>),
    /// All records as of this revision have been handed out.
    EndOfRecords(Revision),
    Changes(Vec<Arc<Entry>>),
    /// Nothing is left to send, up to this revision.
    Idle(Revision),
    /// The history no longer has what the watcher needs.
    Expired,
}

pub struct Subscription {
    hub: Arc<Hub>,
    id: u64,
    pub wake: Arc<Notify>,
}

impl Hub {
    pub fn following(cluster: &Arc<Cluster>) -> Arc<Self> {
        let view = cluster.view();
        let history = History::after(view.revision());
        let state =
            Arc::new(Mutex::new(State { history, watchers: HashMap::new(), routes: HashMap::new(), next_id: 0 }));
        let shared = state.clone();
        Arc::new(Self { state, _observation: cluster.observe(move |update| shared.lock().publish(update)) })
    }

    /// Adds a watcher. While the caller holds `view` no change is published, so the history matches the view.
    pub fn subscribe(self: &Arc<Self>, view: &View, filter: Arc<Filter>, start: Start) -> Subscription {
        let mut state = self.state.lock();
        state.next_id += 1;
        let subscription = Subscription { hub: self.clone(), id: state.next_id, wake: Arc::default() };
        let mut watcher =
            Watcher { filter: filter.clone(), initial: None, unsent: None, wake: subscription.wake.clone() };
        match start {
            Start::Records => {
                watcher.initial = Some((view.revision(), filter.select(view, None).collect::<Vec<_>>().into_iter()));
            }
            Start::Now => {}
            Start::At(position) => match state.resume(&filter, position) {
                Some(number) => watcher.unsent = Some(number),
                None => return subscription,
            },
        }
        state.routes.entry((filter.kind, filter.name().cloned())).or_default().insert(subscription.id);
        state.watchers.insert(subscription.id, watcher);
        subscription
    }
}

impl State {
    fn publish(&mut self, update: &Update) {
        let revision = update.view.revision();
        if update.gap {
            self.history = History::after(revision);
            self.routes.clear();
            self.watchers.drain().for_each(|(_, watcher)| watcher.wake.notify_one());
            return;
        }
        self.history.head = revision;
        for change in update.changes {
            let Some(object) = change.sides().next().filter(|object| object.kind() != Kind::Epoch) else { continue };
            let number = self.history.push(revision, change);
            let routes = [None, Some(object.metadata().name.clone())].map(|name| (object.kind(), name));
            let mut stalled = Vec::new();
            for id in routes.iter().filter_map(|route| self.routes.get(route)).flatten() {
                let Some(watcher) = self.watchers.get_mut(id) else { continue };
                match watcher.unsent {
                    Some(unsent) if !self.history.has(unsent) => stalled.push(*id),
                    None if change.sides().any(|side| watcher.filter.matches(side)) => {
                        watcher.unsent = Some(number);
                        watcher.wake.notify_one();
                    }
                    _ => {}
                }
            }
            stalled.into_iter().for_each(|id| self.remove(id));
        }
    }

    /// The number of the first change that a client at `position` may lack, if the history goes back that far.
    fn resume(&self, filter: &Filter, position: Position) -> Option<u64> {
        let history = &self.history;
        let (Position::After(revision) | Position::Within(revision)) = position;
        if !(history.floor..=history.head).contains(&revision) {
            return None;
        }
        let after = history.number_after(revision);
        if position == Position::After(revision) || filter.is_of_one_record() {
            return Some(after);
        }
        let within = history.number_after(revision.checked_sub(1).filter(|before| *before >= history.floor)?);
        let changes = history.starting_at(within).take_while(|(number, _)| *number < after);
        Some(if changes.filter(|(_, entry)| entry.concerns(filter)).count() > 1 { within } else { after })
    }

    fn remove(&mut self, id: u64) {
        let Some(watcher) = self.watchers.remove(&id) else { return };
        let route = (watcher.filter.kind, watcher.filter.name().cloned());
        if self.routes.get_mut(&route).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
            self.routes.remove(&route);
        }
    }
}

impl Subscription {
    pub fn next(&self) -> Next {
        let mut state = self.hub.state.lock();
        let State { history, watchers, .. } = &mut *state;
        let Some(watcher) = watchers.get_mut(&self.id) else { return Next::Expired };
        if let Some((revision, records)) = &mut watcher.initial {
            let revision = *revision;
            let batch = records.take(BATCH).collect::<Vec<_>>();
            if batch.is_empty() {
                watcher.initial = None;
                return Next::EndOfRecords(revision);
            }
            return Next::Records(batch);
        }
        let Some(unsent) = watcher.unsent else { return Next::Idle(history.head) };
        if !history.has(unsent) {
            return Next::Expired;
        }
        let mut concerning = history.starting_at(unsent).filter(|(_, entry)| entry.concerns(&watcher.filter));
        let batch: Vec<_> = concerning.by_ref().take(BATCH).map(|(_, entry)| entry.clone()).collect();
        watcher.unsent = concerning.next().map(|(number, _)| number);
        if batch.is_empty() { Next::Idle(history.head) } else { Next::Changes(batch) }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.hub.state.lock().remove(self.id);
    }
}
